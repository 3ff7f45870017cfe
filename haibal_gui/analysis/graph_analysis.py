"""The results of shape inference for a node and for a graph.

The two types are mutually recursive: the result of a subnet instance contains graph analyses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from haibal_gui.analysis.costs import (
    Cost,
    CostAccumulator,
    CostSum,
    count_per_sample,
    get_weight_element_bytes,
)
from haibal_gui.analysis.weight_tables import DefinitionTable, SourceValidation, WeightTie
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.inference import InferenceContext, explain_layer
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.algebra import SizeError, UntracedSize
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Size, multiply_sizes
from haibal_gui.core.tensors import DTYPE_BYTES, Inputs, TensorSpec, WeightSpec
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.graph import Graph
from haibal_gui.model.layer_classes import SubnetInstance
from haibal_gui.model.nodes import Node, Wire


@dataclass(slots=True, eq=False)
class NodeResult:
    """The inference result of one node. Equal nodes with equal inputs share one instance."""

    config: LayerConfig
    inputs: Inputs
    outputs: Sequence[TensorSpec] = ()  # Empty while the node has an error or is blocked.
    weights: Sequence[WeightSpec] = ()  # Those of an instance are in its graph analyses.
    diagnostics: Sequence[Diagnostic] = ()
    parameters: int = 0
    macs: Size = 0
    blocked_by: str | None = None  # The upstream node whose error blocks this one.
    subnet_analyses: Sequence[
        GraphAnalysis
    ] = ()  # The subnet of an instance, for each inferred repeat.
    is_subnet_port: bool = False  # An Input inside a subnet, which has its instance's tensor.
    cost: Cost | None = None  # Computed on first use.
    _explanation: InferenceContext | None = None

    @property
    def has_diagnostics(self) -> bool:
        return bool(self.diagnostics) or any(
            graph_analysis.nodes_with_diagnostics for graph_analysis in self.subnet_analyses
        )

    def get_output_index(self, output: str | None) -> int | None:
        names = self.config.outputs
        if output is None:
            return 0 if names else None
        return names.index(output) if output in names else None

    def explain_shapes(self) -> InferenceContext:
        """Return the inference result with formulas.

        Valid only for an inferred layer, not for a subnet instance.
        """
        if self._explanation is None:
            self._explanation = explain_layer(self.config, self.inputs)
        return self._explanation


class ResolvedNode(NamedTuple):
    """A node with its result in one graph analysis."""

    graph_analysis: GraphAnalysis
    node: Node
    result: NodeResult


class NodeLocator(Protocol):
    """The graph from which node paths are resolved."""

    def locate(self, path: NodePath) -> ResolvedNode | None: ...


class SharedContext(Protocol):
    """The state that all graph analyses of one diagram share. See `context.Context`."""

    diagram: Diagram
    variables_key: str
    scheduled_count: int
    source_validator: Callable[[Mapping[str, Any], NodePath, ResolvedNode], SourceValidation]

    def run_pass(self, progress: ProgressCallback = ...) -> AbstractContextManager[None]: ...
    def report_progress(self, batch_size: int) -> None: ...
    def list_subnet_analyses(self) -> Sequence[GraphAnalysis]: ...
    def get_layer_class(self, type_name: str) -> type[Layer]: ...
    def parse_instance_config(
        self, layer_class: type[Layer], raw_params: Mapping[str, Any], scope: Scope, /
    ) -> LayerConfig: ...
    def infer_instance(
        self, config: LayerConfig, inputs: Mapping[str, TensorSpec], /
    ) -> NodeResult: ...


class GraphAnalysis:
    """Inferred tensors, weights and diagnostics of one graph for a `scope` and `input_tensors`.

    `IncrementalAnalysis` computes them. No member refers back to the analysis, so reference
    counting frees it without the garbage collector.
    """

    def __init__(
        self,
        context: SharedContext,
        graph_id: GraphId,
        scope: Scope,
        input_tensors: Mapping[str, TensorSpec],
    ) -> None:
        self.context = context
        self.graph_id = graph_id
        self.graph = context.diagram.get_graph(graph_id)
        self.scope = scope
        self.input_tensors = input_tensors  # The tensors that an instance passes to its Inputs.
        self.results: dict[str, NodeResult] = {}
        self.instances: set[str] = set()
        self.nodes_with_diagnostics: set[str] = set()  # Including diagnostics inside instances.
        self.global_diagnostics: dict[
            str, list[Diagnostic]
        ] = {}  # Those that depend on the whole diagram.
        self.weight_tying = WeightTying(self.graph, self.results)
        self.definitions = DefinitionTable(self.graph)
        get_node_cost = partial(
            _get_node_cost, context.diagram, self.results, self.weight_tying.ties
        )
        self.costs = CostAccumulator(self.results, get_node_cost)
        self._unfolded_node_count: int | None = None

    def get_tensor(self, wire: Wire) -> TensorSpec | None:
        source = self.results.get(wire.node)
        if source is None or not source.outputs:
            return None
        index = 0 if wire.output is None else source.get_output_index(wire.output)
        return None if index is None else source.outputs[index]

    def get_diagnostics(self, name: str) -> list[Diagnostic]:
        """Return the diagnostics of node `name`, excluding those inside a subnet instance."""
        node_diagnostics = self.results[name].diagnostics
        weight_diagnostics = (
            *self.weight_tying.get_diagnostics(name),
            *self.definitions.get_diagnostics(name),
        )
        node = self.graph.nodes.get(name)
        key_diagnostics = (
            _diagnose_unknown_keys(node, self.results[name].config) if node and node.extra else ()
        )
        return [
            *key_diagnostics,
            *node_diagnostics,
            *weight_diagnostics,
            *self.global_diagnostics.get(name, ()),
        ]

    def count_unfolded_nodes(self) -> int:
        """Return the node count, including the nodes of every repeat of every instance."""
        if self._unfolded_node_count is None:
            inner = Counter(
                graph_analysis
                for name in self.instances
                for graph_analysis in self.results[name].subnet_analyses
            )
            self._unfolded_node_count = len(self.results) + sum(
                b.count_unfolded_nodes() * n for b, n in inner.items()
            )
        return self._unfolded_node_count

    def set_global_diagnostics(self, diagnostics: dict[str, list[Diagnostic]]) -> set[str]:
        """Replace the global diagnostics of the nodes in `diagnostics`.

        Return the changed nodes.
        """
        changed = {
            name
            for name in diagnostics
            if self.global_diagnostics.get(name, []) != diagnostics[name]
        }
        for name in changed:
            self.global_diagnostics[name] = diagnostics[name]
            if not diagnostics[name]:
                del self.global_diagnostics[name]
        self._update_node_indexes(changed)
        return changed

    def locate(self, path: NodePath) -> ResolvedNode | None:
        """Return the node at `path`, or None.

        A repeated instance needs a repeat index in `path`.
        """
        graph_analysis, segments = self, list(path)
        while (
            segments and isinstance(name := segments.pop(0), str) and name in graph_analysis.results
        ):
            result = graph_analysis.results[name]
            if not segments:
                return ResolvedNode(graph_analysis, graph_analysis.graph.nodes[name], result)
            index = segments.pop(0) if isinstance(segments[0], int) else None
            if index is None and result.config.values.get("repeat") == 1:
                index = 0
            if not isinstance(index, int) or not 0 <= index < len(result.subnet_analyses):
                break
            graph_analysis = result.subnet_analyses[index]
        return None

    def _update_node_indexes(self, names: set[str]) -> None:
        """Update `nodes_with_diagnostics` and `instances` for the nodes `names`."""
        for name in names:
            self.nodes_with_diagnostics.discard(name)
            self.instances.discard(name)
            if result := self.results.get(name):
                if result.has_diagnostics or self.get_diagnostics(name):
                    self.nodes_with_diagnostics.add(name)
                if issubclass(result.config.layer_class, SubnetInstance):
                    self.instances.add(name)


class WeightTying:
    """The weight ties of one graph, and the weights that each node owns."""

    def __init__(self, graph: Graph, results: Mapping[str, NodeResult]) -> None:
        self._graph, self._results = graph, results
        self.ties: dict[str, WeightTie] = {}
        self._owners: list[tuple[Node, list[WeightSpec], int]] | None = None
        self._weight_count = 0

    def list_owners(self) -> list[tuple[Node, list[WeightSpec], int]]:
        """Return each node that owns weights, with its own weights and its weight count.

        The count includes the weights inside an instance.
        """
        if self._owners is None:
            owners = []
            for node in self._graph.list_in_file_order():
                result, tie = self._results[node.name], self.ties.get(node.name)
                own_weights = [
                    w for w in result.weights if not (tie and w.name in tie.tied_weights)
                ]
                nested_count = (
                    count_instance_weights(result)
                    if result.subnet_analyses and not (tie and tie.is_valid)
                    else 0
                )
                if own_weights or nested_count:
                    owners.append((node, own_weights, len(own_weights) + nested_count))
            self._owners, self._weight_count = owners, sum(count for _, _, count in owners)
        return self._owners

    def count_weights(self) -> int:
        self.list_owners()
        return self._weight_count

    def get_diagnostics(self, name: str) -> tuple[Diagnostic, ...]:
        return self.ties[name].diagnostics if name in self.ties else ()

    def clear_ties(self) -> None:
        self._owners = None
        self.ties.clear()  # In place, because the cost accumulator reads this dictionary.


def count_instance_weights(instance: NodeResult) -> int:
    """Return the number of weights in all repeats of `instance`."""
    return sum(
        graph_analysis.weight_tying.count_weights() * repeat_count
        for graph_analysis, repeat_count in Counter(instance.subnet_analyses).items()
    )


def _diagnose_unknown_keys(node: Node, config: LayerConfig) -> Iterator[Diagnostic]:
    """Yield an error for each unknown key of `node` that looks like a misplaced setting."""
    for key, value in node.extra.items():
        if (
            key in config.layer_class.params
            and key not in node.params
            and value != config.values.get(key)
        ):
            message = f'The file has "{key}" outside "params", where it has no effect.'
            yield Diagnostic("error", message, "Move it inside, or set it here.", param=key)
        for expected_key, expected_value in (("params", node.params), ("shares", node.shares)):
            if key.lower().startswith(expected_key[:5]) and not expected_value:
                yield Diagnostic(
                    "error", f'The file has "{key}" for "{expected_key}".', "Rename that key."
                )


def _get_node_cost(
    diagram: Diagram, results: Mapping[str, NodeResult], ties: Mapping[str, WeightTie], name: str
) -> Cost:
    """Return the cost of node `name`. Tied weights count only for their owner."""
    result = results[name]
    if result.cost is None:
        result.cost = _compute_cost(result, diagram)
    tie = ties.get(name)
    if tie is None or not tie.is_valid:
        return result.cost
    own_weights = [weight for weight in result.weights if weight.name not in tie.tied_weights]
    trainable = sum(weight.element_count for weight in own_weights if weight.trainable)
    parameters = sum(weight.element_count for weight in own_weights)
    weight_bytes = parameters * get_weight_element_bytes(result.config, diagram.metadata)
    return result.cost._replace(
        parameters=parameters, trainable=trainable, weight_bytes=weight_bytes, inactive_parameters=0
    )


def _compute_cost(result: NodeResult, diagram: Diagram) -> Cost:
    if result.subnet_analyses:
        cost_sum = CostSum()
        for graph_analysis, repeat_count in Counter(result.subnet_analyses).items():
            cost_sum.add(graph_analysis.costs.get_total(), repeat_count)
        return cost_sum.get_total()
    layer_class = result.config.layer_class
    trainable = sum([weight.element_count for weight in result.weights if weight.trainable])
    weight_bytes = result.parameters * get_weight_element_bytes(result.config, diagram.metadata)
    cost = Cost(result.parameters, trainable, None, None, weight_bytes)
    if layer_class.is_sparse and result.weights:
        inactive_count = result.config.bind_inputs(result.inputs).count_inactive_parameters()
        cost = cost._replace(inactive_parameters=inactive_count)
    # A layer with weights and no ports outputs a weight, which is not an activation.
    has_activations = (
        layer_class.is_computational
        and not result.is_subnet_port
        and (layer_class.ports or not result.weights)
    )
    with suppress(SizeError):
        macs = count_per_sample(result.macs, result.outputs[0]) if result.outputs else 0
        cost = cost._replace(macs=macs)
        activations: UntracedSize = 0
        for tensor in result.outputs if has_activations else ():
            element_count = count_per_sample(multiply_sizes(tensor.shape[1:]), tensor)
            activations += element_count * DTYPE_BYTES[tensor.dtype]
        cost = cost._replace(activation_bytes=activations)
    return cost
