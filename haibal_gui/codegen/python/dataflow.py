"""Dataflow analysis of one graph: live nodes, statement order and variable allocation."""

from collections.abc import Mapping
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import Node, Wire

TEMPORARY_NAMES = ("x", "y")
_MAX_RESIDUAL_STATEMENTS = 6  # Maximum statement distance for a residual held in `x` or `y`.
_PASS_THROUGH_TYPES = ("Output", "DefineWeights")


class NodeOutput(NamedTuple):
    """A reference to one output of a node."""

    node: str
    output: int


class Dataflow:
    """The inputs, outputs and live nodes of a graph, in topological order."""

    def __init__(self, graph_analysis: GraphAnalysis) -> None:
        self._graph_analysis = graph_analysis
        self._sources: dict[str, NodeOutput] = {}  # The source of each pass-through node.
        graph = graph_analysis.graph
        for node in graph.list_in_topological_order():
            if node.type in _PASS_THROUGH_TYPES:
                self._sources[node.name] = self.resolve_wire(next(node.iter_wires())[1])
        self.inputs = graph.find_by_type("Input")
        self.output_nodes = find_model_outputs(graph)
        self.outputs = [self.resolve_wire(Wire(node.name)) for node in self.output_nodes]
        live = {source.node for source in self.outputs}
        self.scheduled_nodes: list[Node] = []
        for node in reversed(graph.list_in_topological_order()):
            if node.name in live and node.type != "Input":
                self.scheduled_nodes.append(node)
                live.update(source.node for source in self.get_node_sources(node))
        self.scheduled_nodes.reverse()
        self.live_nodes = live

    def resolve_wire(self, wire: Wire) -> NodeOutput:
        """Return the output that `wire` reads, skipping pass-through nodes."""
        index = self._graph_analysis.results[wire.node].get_output_index(wire.output)
        return self._sources.get(wire.node) or NodeOutput(wire.node, index or 0)

    def get_node_sources(self, node: Node) -> list[NodeOutput]:
        return [self.resolve_wire(wire) for wires in node.inputs.values() for wire in wires]

    def allocate_variables(self, names: Mapping[str, str]) -> dict[str, str]:
        """Map each node to its variable: `x` or `y` if short-lived, else its entry in `names`."""
        last_use = {
            s.node: position
            for position, node in enumerate(self.scheduled_nodes)
            for s in self.get_node_sources(node)
        }
        last_use |= {source.node: len(self.scheduled_nodes) for source in self.outputs}
        variables = {node.name: names[node.name] for node in self.inputs}
        for output_node, source in zip(self.output_nodes, self.outputs, strict=True):
            if (
                output_node.type == "Output"
                and output_node.name.lower() != "output"
                and not source.output
            ):
                variables.setdefault(source.node, names[output_node.name])
        sum_indices = {
            index
            for index, node in enumerate(self.scheduled_nodes)
            if self._graph_analysis.results[node.name].config.layer_class.is_sum
        }
        live_until = {variables[node.name]: last_use.get(node.name, 0) for node in self.inputs}
        for position, node in enumerate(self.scheduled_nodes):
            result = self._graph_analysis.results[node.name]
            # A loop sets its variable before it has read its other inputs.
            read_position = position - (
                len(result.subnet_analyses) > 1 and len(self.get_node_sources(node)) > 1
            )
            free_variables = [
                name for name in TEMPORARY_NAMES if live_until.get(name, -1) <= read_position
            ]
            span = last_use[node.name] - position
            is_residual = (
                1 < span <= _MAX_RESIDUAL_STATEMENTS and last_use[node.name] in sum_indices
            )
            has_single_output = len(result.outputs) == 1 and result.outputs[0].is_batched
            is_short_lived = free_variables and has_single_output and (span == 1 or is_residual)
            name = variables.setdefault(
                node.name, free_variables[0] if is_short_lived else names[node.name]
            )
            live_until[name] = last_use[node.name]
        return variables
