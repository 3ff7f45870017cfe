"""The costs of nodes and graphs. MACs and activation bytes are per sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from haibal_gui.core.layer.config import DTYPE_POLICIES, DTYPE_POLICY, LayerConfig
from haibal_gui.core.sizes.algebra import (
    SizeError,
    SymbolicSize,
    Terms,
    UntracedSize,
    from_terms,
    get_terms,
    substitute_symbols,
)
from haibal_gui.core.sizes.traced import Size, ceil_div, multiply_sizes, untrace_size
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec
from haibal_gui.model.nodes import DiagramMetadata

WEIGHT_DTYPE = "weight_dtype"  # The file's key for the data type of weights without a policy.


class Cost(NamedTuple):
    """Parameter, MAC and memory counts. A symbolic count is None if it has too many terms."""

    parameters: int = 0
    trainable: int = 0
    macs: UntracedSize | None = 0
    activation_bytes: UntracedSize | None = 0
    weight_bytes: int = 0
    inactive_parameters: int = 0  # Those of the experts that a token is not routed to.

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses."""
        return self.parameters - self.inactive_parameters


def get_weight_element_bytes(config: LayerConfig, metadata: DiagramMetadata) -> int:
    """Return the bytes per weight, by the layer's dtype policy or else the diagram's dtype."""
    inner = config.values.get(config.layer_class.wrapped_param)
    if isinstance(inner, LayerConfig) and DTYPE_POLICY in inner.raw_params:
        return get_weight_element_bytes(inner, metadata)
    policy = config.raw_params.get(DTYPE_POLICY)
    dtype = policy if policy in DTYPE_POLICIES else metadata.extra.get(WEIGHT_DTYPE)
    return DTYPE_BYTES.get(str(dtype), DTYPE_BYTES["float32"])  # A mixed policy stores float32.


def count_per_sample(row_count: Size, tensor: TensorSpec) -> UntracedSize:
    """Convert `row_count`, a count for each index of axis 0 of `tensor`, to a count per sample."""
    if tensor.is_batched and tensor.moved_batch_size is None:
        return untrace_size(row_count)
    total = untrace_size(row_count * multiply_sizes(tensor.shape[:1]))
    batch_size = tensor.batch_size if tensor.is_batched else 1
    if isinstance(batch_size, SymbolicSize) and batch_size.text.isidentifier():
        return substitute_symbols(total, {batch_size.text: 1})
    return untrace_size(ceil_div(total, batch_size))


class CostSum:
    """A sum of costs. A negative multiplier subtracts a cost again."""

    def __init__(self) -> None:
        self._terms: list[Terms] = [{} for _ in Cost._fields]
        self._overflow_counts = [0] * len(Cost._fields)

    def add(self, cost: Cost, multiplier: int) -> None:
        for field_index, (terms, value) in enumerate(zip(self._terms, cost, strict=True)):
            if value is None:
                self._overflow_counts[field_index] += multiplier
            elif value != 0:
                for factors, count in get_terms(value).items():
                    terms[factors] = terms.get(factors, 0) + count * multiplier
                    if not terms[factors]:
                        del terms[factors]

    def get_total(self) -> Cost:
        totals: list[Any] = [self._get_field_total(index) for index in range(len(Cost._fields))]
        return Cost(*totals)

    def _get_field_total(self, field_index: int) -> UntracedSize | None:
        try:
            return (
                None if self._overflow_counts[field_index] else from_terms(self._terms[field_index])
            )
        except SizeError:
            return None


class CostAccumulator:
    """The total cost of one graph, updated incrementally from the costs of changed nodes."""

    def __init__(self, node_names: Collection[str], get_node_cost: Callable[[str], Cost]) -> None:
        self._node_names = node_names  # A live view, which follows edits.
        self.get_node_cost = get_node_cost
        self._counted_costs: dict[str, Cost] | None = None
        self._stale_nodes: set[str] = set()
        self._sum = CostSum()
        self._total: Cost | None = None

    def invalidate_nodes(self, names: Iterable[str]) -> None:
        """Mark the costs of the nodes `names` as stale."""
        if self._counted_costs is not None:
            self._stale_nodes.update(names)

    def get_total(self) -> Cost:
        if self._total is not None and not self._stale_nodes:
            return self._total
        node_names = self._node_names
        if self._counted_costs is None:
            self._counted_costs, self._stale_nodes = {}, set(node_names)
        counted_costs = self._counted_costs
        removed = Counter(
            counted_costs.pop(name) for name in self._stale_nodes if name in counted_costs
        )
        added = {name: self.get_node_cost(name) for name in self._stale_nodes if name in node_names}
        counted_costs.update(added)
        for sign, costs in ((-1, removed), (1, Counter(added.values()))):
            for cost, multiplier in costs.items():
                self._sum.add(cost, sign * multiplier)
        self._stale_nodes, self._total = set(), self._sum.get_total()
        return self._total
