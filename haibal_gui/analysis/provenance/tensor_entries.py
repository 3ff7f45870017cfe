"""The inputs, outputs and weights of one node, as entries for display."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult, count_instance_weights
from haibal_gui.analysis.weights.tying import iter_instance_weights
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import Shape, format_shape, get_formula
from haibal_gui.core.tensors import TensorSpec, WeightSpec
from haibal_gui.model.nodes import Node, Wire


class TensorEntry(NamedTuple):
    """One input, output or weight of a node."""

    role: Literal["input", "output", "weight"]
    name: str
    spec: TensorSpec | WeightSpec
    path: NodePath  # The node that the entry belongs to, relative to the queried graph.
    result: NodeResult  # That node's result.
    tensor_index: int = 0  # The index in that node's outputs or weights.
    wire: Wire | None = None
    repeat_count: int = 1  # The number of equal weights that a grouped entry stands for.

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def parameters(self) -> int:
        return self.spec.element_count if isinstance(self.spec, WeightSpec) else 0

    @property
    def traced_shape(self) -> Shape | None:
        """The shape with formulas, or None if this node's shape rule did not compute it."""
        if self.role == "input" or self.result.subnet_analyses or self.result.is_subnet_port:
            return None
        explained = self.result.explain_shapes()
        return (explained.weights if self.role == "weight" else explained.outputs)[
            self.tensor_index
        ].shape

    @property
    def formula(self) -> str:
        if self.wire:
            return self.wire.node + (f".{self.wire.output}" if self.wire.output else "")
        traced = self.traced_shape
        formulas = [get_formula(size) for size in traced or ()]
        if formulas and self.role == "output":
            # A shape that is copied unchanged is displayed as the input's name.
            tensor_name = formulas[0].removesuffix("[0]")
            input_tensor = self.result.inputs.get(tensor_name.partition("[")[0])
            rank = (
                (input_tensor[0] if isinstance(input_tensor, tuple) else input_tensor).rank
                if input_tensor
                else len(formulas)
            )
            if formulas == [f"{tensor_name}[{axis}]" for axis in range(rank)]:
                return tensor_name
        return "" if traced is None else format_shape(formulas)

    def __str__(self) -> str:
        """`query_kernel = [query[2], num_heads, key_dim] = [2, 8, 5]`"""
        expressions = dict.fromkeys([self.formula, format_shape(self.shape)])
        return " = ".join([self.name, *filter(None, expressions)])


def iter_entries(graph_analysis: GraphAnalysis, name: str, start: int = 0) -> Iterator[TensorEntry]:
    """Yield the entries of node `name` from index `start`.

    An instance can have millions of weights, so entries are created lazily.
    """
    yield from iter_input_entries(graph_analysis, name, start)
    start = max(start - _count_inputs(graph_analysis, graph_analysis.graph.nodes[name]), 0)
    outputs = list_output_entries(graph_analysis, name)
    yield from outputs[start:]
    yield from iter_weight_entries(graph_analysis, name, max(start - len(outputs), 0))


def iter_input_entries(
    graph_analysis: GraphAnalysis, name: str, start: int = 0
) -> Iterator[TensorEntry]:
    node, result = graph_analysis.graph.nodes[name], graph_analysis.results[name]
    ports = result.config.layer_class.ports
    for port in dict.fromkeys([*ports, *node.inputs]):
        wires = node.inputs.get(port, ())
        is_variadic = ports[port].is_list if port in ports else len(wires) > 1
        slots = _list_slots_with_tensors(graph_analysis, result, wires)
        for slot in slots[start:]:
            if tensor := graph_analysis.get_tensor(wires[slot]):
                label = f"{port}[{slot}]" if is_variadic else port
                yield TensorEntry("input", label, tensor, (name,), result, wire=wires[slot])
        start = max(start - len(slots), 0)


def _list_slots_with_tensors(
    graph_analysis: GraphAnalysis, result: NodeResult, wires: Sequence[Wire]
) -> Sequence[int]:
    """Return the indexes of the `wires` that carry a tensor."""
    slots = range(len(wires))
    return (
        slots
        if result.outputs
        else [slot for slot in slots if graph_analysis.get_tensor(wires[slot])]
    )


def _count_inputs(graph_analysis: GraphAnalysis, node: Node) -> int:
    result, count = graph_analysis.results[node.name], 0
    for wires in node.inputs.values():
        count += len(_list_slots_with_tensors(graph_analysis, result, wires))
    return count


def list_output_entries(graph_analysis: GraphAnalysis, name: str) -> list[TensorEntry]:
    result = graph_analysis.results[name]
    if graph_analysis.graph.nodes[name].type == "Output":
        return []
    return [
        TensorEntry("output", output, tensor, (name,), result, index)
        for index, (output, tensor) in enumerate(
            zip(result.config.outputs, result.outputs, strict=False)
        )
    ]


def iter_weight_entries(
    graph_analysis: GraphAnalysis, name: str, start: int = 0
) -> Iterator[TensorEntry]:
    """Yield the weights of a layer, of a subnet instance, or of a Define Weights node's target."""
    path, result = find_weighted_node(graph_analysis, name)
    for index, weight in enumerate(result.weights[start:], start):
        yield TensorEntry("weight", weight.name, weight, path, result, index)
    for inner, resolved_node, weight in iter_instance_weights(result, start):
        index = resolved_node.result.weights.index(weight)
        label = format_path((*inner, weight.name))
        yield TensorEntry("weight", label, weight, (*path, *inner), resolved_node.result, index)


def find_weighted_node(graph_analysis: GraphAnalysis, name: str) -> tuple[NodePath, NodeResult]:
    definition = graph_analysis.definitions.by_node.get(name)
    if definition and definition.target and (layer := graph_analysis.locate(definition.target)):
        return definition.target, layer.result
    return (name,), graph_analysis.results[name]


def count_tensor_entries(graph_analysis: GraphAnalysis, node: Node) -> int:
    """Return the number of input and output entries of `node`."""
    output_count = len(graph_analysis.results[node.name].outputs) * (node.type != "Output")
    return _count_inputs(graph_analysis, node) + output_count


def count_entries(graph_analysis: GraphAnalysis, node: Node) -> int:
    """Return the number of entries of `node` without creating them."""
    tensors = count_tensor_entries(graph_analysis, node)
    result = find_weighted_node(graph_analysis, node.name)[1]
    return tensors + (
        count_instance_weights(result) if result.subnet_analyses else len(result.weights)
    )
