"""Replacement of operators by layers. Nothing changes until every condition has held."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize, list_symbols
from haibal_gui.core.sizes.conditions import check_equal
from haibal_gui.core.sizes.traced import untrace_size
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec
from haibal_gui.importers.onnx.graph import (
    LAYER_DOMAIN,
    LayerDetails,
    Operator,
    OperatorGraph,
    Value,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.onnx_op.shape_rules import Sizes

T = TypeVar("T")


class NoMatchError(Exception):
    """A condition of a pattern does not hold, so the operators stay as they are."""


# The other errors mean that an operand count, an axis, a weight or an attribute does not fit.
MATCH_ERRORS = (NoMatchError, ValueError, LookupError, TypeError, ArithmeticError)


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def require_present(item: T | None) -> T:
    if item is None:
        raise NoMatchError
    return item


def get_operand(operator: Operator, index: int = 0) -> Value:
    """Return the input of `operator` at `index`. Decline if it is omitted."""
    return require_present(operator.get_input(index))


def get_shape(value: Value | None) -> Sizes:
    """Return the shape of `value`. Decline if it is absent or its rank is unknown."""
    return require_present(require_present(value).shape)


def get_elements(value: Value | None) -> list[Any]:
    """Return the elements of a small constant. Decline for any other value."""
    return require_present(require_present(value).elements)


def get_weight(value: Value | None, rank: int | None = None) -> StoredArray:
    """Return a float32 constant as a weight. Decline for any other value, or another `rank`."""
    value = require_present(value)
    require(value.dtype == "float32" and not value.is_symbolic and rank in (None, value.rank))
    return value.stored or StoredArray.from_values(require_present(value.array))


def get_producer(value: Value | None, *op_types: str) -> Operator:
    """Return the producer of `value`. Decline unless it is one of the ONNX `op_types`."""
    producer = require_present(require_present(value).producer)
    require(producer.is_onnx(*op_types))
    return producer


def to_json_value(value: Any) -> Any:
    """Return `value` with lists for tuples, and text for symbolic sizes."""
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    return str(value) if isinstance(value, SymbolicSize) else value


class Rewrite:
    """New layers for `graph`, which `commit` inserts. They default to the scope of `anchor`."""

    def __init__(self, graph: OperatorGraph, anchor: Operator) -> None:
        self.graph, self.anchor = graph, anchor
        self._layers: list[Operator] = []

    def add_layer(
        self,
        type_name: str,
        inputs: Value | Mapping[str, Value | Sequence[Value] | None] | None,
        params: Mapping[str, Any] | None = None,
        weights: Mapping[str, StoredArray | None] | None = None,
        scope: tuple[str, ...] | None = None,
    ) -> Value:
        """Add a layer and return its first output. Its `producer.outputs` has the others.

        A single input goes to the port `input`. Entries that are None, and parameters that have
        their default, are omitted. Decline unless the layer's shape inference accepts the inputs,
        and gives exactly the names and shapes of `weights`.
        """
        layer_class = LAYER_REGISTRY[type_name]
        raw_params = {
            name: value
            for name, value in to_json_value(dict(params or {})).items()
            if value is not None
            and (name not in layer_class.params or value != layer_class.params[name].default)
        }
        config = parse_config(layer_class, raw_params, {})
        require(not config.errors)
        wires: list[tuple[str, Value]] = []
        tensors: dict[str, Any] = {}
        by_port = {"input": inputs} if isinstance(inputs, Value) else inputs or {}
        for port, connected in by_port.items():
            if connected is not None:
                values = [connected] if isinstance(connected, Value) else connected
                wires += [(port, value) for value in values]
                specs = tuple(map(_describe_tensor, values))
                tensors[port] = specs if layer_class.ports[port].is_list else specs[0]
        require(all(name in tensors for name, port in layer_class.ports.items() if port.minimum))
        context = infer_layer_shapes(config, tensors)
        require(len(context.outputs) == len(config.outputs))
        stored = {name: array for name, array in (weights or {}).items() if array}
        expected_shapes = {weight.name: weight.sizes for weight in context.weights}
        require(expected_shapes == {name: array.shape for name, array in stored.items()})
        layer = Operator(
            OperatorSpec(type_name, raw_params, len(config.outputs), LAYER_DOMAIN),
            [value for _, value in wires],
            [Value("", x.dtype, tuple(map(untrace_size, x.shape))) for x in context.outputs],
            self.anchor.scope if scope is None else scope,
            self.anchor.position,
            LayerDetails(tuple(port for port, _ in wires), config.outputs, stored),
        )
        for value in layer.outputs:
            value.producer = layer
        self._layers.append(layer)
        return layer.output

    def insert_layers(self) -> None:
        """Add the layers to the graph, without consumers."""
        for layer in self._layers:
            self.graph.add_operator(layer)

    def commit(self, replacements: Mapping[Value, Value], removed: Iterable[Operator] = ()) -> None:
        """Replace each key of `replacements` by its value, and delete what is then unused.

        Decline if a dtype or a shape differs, or if an output of one of the `removed` operators is
        still needed afterwards.
        """
        removed = set(removed)
        layer_inputs = {value for layer in self._layers for value in layer.inputs}
        for value in (value for operator in removed for value in operator.outputs):
            is_internal = not value.is_output and removed.issuperset(value.consumers)
            require(value in replacements or (is_internal and value not in layer_inputs))
        for old, new in replacements.items():
            require(old not in layer_inputs and old.dtype == new.dtype and old.rank == new.rank)
            require(all(map(self._can_replace_size, get_shape(old), get_shape(new))))
        self.insert_layers()
        for old, new in replacements.items():
            if new.producer in self._layers:
                new.name, new.shape = old.name, old.shape
            self.graph.replace_uses(old, new)
        self.graph.remove_unused([*self._layers, *[old.producer for old in replacements]])

    def _can_replace_size(self, old: UntracedSize, new: UntracedSize) -> bool:
        """Return whether `new` can be the same size as `old`, written differently."""
        old_names, new_names = (set(list_symbols([size])) for size in (old, new))
        # Only the OnnxOp that introduces a data-dependent size can define it.
        if not self.graph.runtime_symbols.keys().isdisjoint(old_names - new_names):
            return False
        if 1 in (old, new):  # A layer may broadcast where the operator does not.
            return old == new
        is_comparable = old_names == new_names or not (old_names and new_names)
        return is_comparable and bool(check_equal(old, new))


def _describe_tensor(value: Value) -> TensorSpec:
    shape = get_shape(value)
    require(value.dtype in DTYPE_BYTES and 0 not in shape)
    # A layer would widen a large float16 weight in the export. An OnnxOp keeps it as it is.
    require(not (value.dtype == "float16" and value.stored and value.array is None))
    return TensorSpec(shape, value.dtype, is_batched=not value.is_constant)


class Pattern(NamedTuple):
    """A function that is tried on each operator of `op_types`, and commits or declines."""

    op_types: tuple[str, ...]  # An `OperatorSpec.title`, or a layer's type with `matches_layers`.
    rewrite: Callable[[Rewrite, Operator], None]
    matches_layers: bool = False


def apply_patterns(graph: OperatorGraph, patterns: Iterable[Pattern]) -> None:
    """Apply each pattern to the whole graph, in order."""
    for pattern in patterns:
        for operator in graph.iter_operators():
            title = operator.op_type if operator.layer else operator.spec.title
            if title in pattern.op_types and pattern.matches_layers == bool(operator.layer):
                try_rewrite(graph, operator, pattern.rewrite)


def try_rewrite(
    graph: OperatorGraph, operator: Operator, rewrite: Callable[[Rewrite, Operator], None]
) -> None:
    with suppress(*MATCH_ERRORS):
        rewrite(Rewrite(graph, operator), operator)
