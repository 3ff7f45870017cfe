"""Edits to wires, and validation of connections."""

from collections.abc import Iterable

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.errors import EditError
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.graph import Graph
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, UnknownLayer, get_layer_class
from haibal_gui.model.naming import map_wires
from haibal_gui.model.nodes import InputRef, Node, Wire, replace


def validate_connection(graph: Graph, wire: Wire, target: str) -> str | None:
    """Return why `wire` cannot connect to the node `target`, or None if it can."""
    if wire.node == target:
        return f"{target} cannot feed itself."
    if graph.nodes[wire.node].type in ANNOTATION_TYPES:
        return f"{wire.node} has no output."
    may_have_path = graph.nodes[wire.node].inputs and graph.get_consumers(target)
    if may_have_path and graph.has_path(target, wire.node):
        return f"That would make a cycle: {wire.node} already depends on {target}."
    return None


def replace_input_wire(node: Node, input_ref: InputRef, wire: Wire) -> Node:
    """Return `node` with `wire` at `input_ref`, replacing any existing wire."""
    wires = list(node.inputs.get(input_ref.port, ()))
    wires[input_ref.slot : input_ref.slot + 1] = [wire]
    sequence_type = type(node.inputs.get(input_ref.port, ()))
    return replace(node, inputs={**node.inputs, input_ref.port: sequence_type(wires)})


def connect_wire(transaction: Transaction, wire: Wire, input_ref: InputRef) -> None:
    transaction.get_node(wire.node)
    node = transaction.get_node(input_ref.node)
    layer_class = get_layer_class(transaction.diagram, node.type)
    port = layer_class.ports.get(input_ref.port)
    if (
        port is None
        and input_ref.port not in node.inputs
        and not issubclass(layer_class, UnknownLayer)
    ):
        ports = format_list(layer_class.ports) or "none"
        raise EditError(f'{node.name} has no port "{input_ref.port}". It has {ports}.')
    if port and input_ref.slot >= port.maximum:
        raise EditError(
            f"{input_ref.port} of {node.name} takes only {format_count(port.maximum, 'wire')}."
        )
    if reason := validate_connection(transaction.graph, wire, input_ref.node):
        raise EditError(reason)
    transaction.put_node(replace_input_wire(node, input_ref, wire))


def disconnect_inputs(transaction: Transaction, input_refs: Iterable[InputRef]) -> None:
    for input_ref in sorted(input_refs, key=lambda input_ref: -input_ref.slot):
        node = transaction.get_node(input_ref.node)
        wires = node.inputs.get(input_ref.port, ())
        kept = type(wires)(wire for slot, wire in enumerate(wires) if slot != input_ref.slot)
        inputs = {**node.inputs, input_ref.port: kept}
        transaction.put_node(
            replace(node, inputs={port: wires for port, wires in inputs.items() if wires})
        )


def connect_to_node(transaction: Transaction, wire: Wire, name: str) -> None:
    """Connect `wire` to the first port of the node `name`, and to its unconnected required ports.

    One wire therefore sets up self-attention, or becomes the next operand of a merge layer.
    """
    node = transaction.get_node(name)
    ports = list(get_layer_class(transaction.diagram, node.type).ports.values())
    if not ports:
        raise EditError(f"{name} has no input.")
    first = ports[0]
    slot = min(len(node.inputs.get(first.name, ())), first.maximum - 1)
    connect_wire(transaction, wire, InputRef(name, first.name, slot))
    for port in ports[1:]:
        if port.minimum and not port.is_list and port.name not in node.inputs:
            connect_wire(transaction, wire, InputRef(name, port.name))


def splice_node(transaction: Transaction, name: str, input_refs: Iterable[InputRef]) -> None:
    """Insert the node `name` into the wires that end at `input_refs`, which share one source."""
    for index, input_ref in enumerate(input_refs):
        wire = transaction.get_node(input_ref.node).get_wire(input_ref.port, input_ref.slot)
        if wire and index == 0:
            connect_to_node(transaction, wire, name)
        connect_wire(transaction, Wire(name), input_ref)


def delete_nodes(transaction: Transaction, names: Iterable[str], rejoin: bool = False) -> None:
    """Remove the nodes `names`. With `rejoin`, connect each one's first source to its consumers."""
    removed_nodes = {name: transaction.get_node(name) for name in names}
    bypass: dict[str, Wire | None] = {}
    for name in (
        sorted(removed_nodes, key=transaction.graph.topological_index.__getitem__) if rejoin else ()
    ):
        node = removed_nodes[name]
        ports = [*get_layer_class(transaction.diagram, node.type).ports, *node.inputs]
        wire = next((node.get_wire(port) for port in ports if node.get_wire(port)), None)
        bypass[name] = bypass.get(wire.node) if wire and wire.node in removed_nodes else wire

    def rewire(wire: Wire) -> Wire | None:
        if wire.node not in removed_nodes:
            return wire
        return bypass.get(wire.node) if wire.output is None else None

    consumers = {
        c: None
        for name in removed_nodes
        for c in transaction.graph.get_consumers(name)
        if c not in removed_nodes
    }
    for name in removed_nodes:
        transaction.remove_node(name)
    for name in consumers:
        transaction.put_node(map_wires(transaction.nodes[name], rewire))


def is_broken(graph_analysis: GraphAnalysis, input_ref: InputRef, wire: Wire) -> bool:
    """Return whether `wire` has a missing endpoint or is part of a cycle."""
    source = graph_analysis.results.get(wire.node)
    if source is None or {wire.node, input_ref.node} <= graph_analysis.graph.cyclic_nodes:
        return True
    if source.get_output_index(wire.output) is None and not issubclass(
        source.config.layer_class, UnknownLayer
    ):
        return True
    return not _has_input_slot(graph_analysis, input_ref)


def has_valid_inputs(graph_analysis: GraphAnalysis, node: Node) -> bool:
    """Return whether `node` is outside any cycle and has a port slot for each of its wires."""
    last = (InputRef(node.name, port, count - 1) for port, count in node.count_wires())
    return node.name not in graph_analysis.graph.cyclic_nodes and all(
        _has_input_slot(graph_analysis, end) for end in last
    )


def _has_input_slot(graph_analysis: GraphAnalysis, input_ref: InputRef) -> bool:
    layer_class = graph_analysis.results[input_ref.node].config.layer_class
    port = layer_class.ports.get(input_ref.port)
    return input_ref.slot < port.maximum if port else issubclass(layer_class, UnknownLayer)


def find_broken_wires(graph_analysis: GraphAnalysis) -> list[InputRef]:
    """Return the inputs that have a broken wire. Of a cycle, only the back edges are included."""
    graph, rank = graph_analysis.graph, graph_analysis.graph.topological_index
    return [
        input_ref
        for node in graph.list_in_file_order(graph_analysis.nodes_with_diagnostics)
        for input_ref, wire in node.iter_wires()
        if is_broken(graph_analysis, input_ref, wire)
        and not ({wire.node, node.name} <= graph.cyclic_nodes and rank[wire.node] < rank[node.name])
    ]
