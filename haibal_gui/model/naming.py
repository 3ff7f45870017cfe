"""Node names, and updating the references to a renamed node."""

import re
from collections.abc import Callable, Collection, Iterable

from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, parse_node_path, path_to_json
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.model.diagram import Diagram, GraphId, Transaction
from haibal_gui.model.graph import Graph
from haibal_gui.model.matching_rules import map_rule_paths
from haibal_gui.model.nodes import Node, Wire, replace
from haibal_gui.model.original_paths import map_original_paths
from haibal_gui.model.run_setup import map_run_paths, rename_probed_output, set_run_setup


def to_snake_case(type_name: str) -> str:
    """Return Keras's default name for a class: `Conv2DTranspose` gives `conv2d_transpose`."""
    spaced = re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", type_name.replace("ReLU", "Relu")
    )
    return re.sub(r"[\s_-]+", "_", spaced).lower().replace("p_relu", "prelu")


class NodeNameGenerator(UniqueNameGenerator):
    """Generates names as Keras does: a collision on `dense_1` gives `dense_2`."""

    def __call__(self, preferred_name: str) -> str:
        return self.generate_name(preferred_name, re.sub(r"(?<=.)_\d{1,9}$", "", preferred_name))


def get_definition_target(node: Node) -> NodePath | None:
    """Return the path of the layer that a Define Weights node names, or None."""
    return parse_node_path(node.params.get("name")) if node.type == "DefineWeights" else None


def map_paths(node: Node, change: Callable[[NodePath], NodePath]) -> Node:
    """Return `node` with `change` applied to its weight owner and its Define Weights target."""
    if node.shares and (shares := change(node.shares)) != node.shares:
        node = replace(node, shares=shares)
    if (target := get_definition_target(node)) and (changed := change(target)) != target:
        node = replace(node, params={**node.params, "name": path_to_json(changed)})
    return node


def map_wires(node: Node, change: Callable[[Wire], Wire | None]) -> Node:
    """Return `node` with `change` applied to each wire. A result of None removes the wire."""
    inputs = {
        port: kept
        for port, wires in node.inputs.items()
        if (kept := type(wires)(new for wire in wires if (new := change(wire))))
    }
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def find_referencing_nodes(graph: Graph, names: Iterable[str]) -> list[Node]:
    """Return the nodes whose weight owner or Define Weights target contains one of `names`."""
    return graph.find_by_key(_get_referenced_names, names)


def _get_referenced_names(node: Node) -> NodePath:
    return (*(node.shares or ()), *(get_definition_target(node) or ()))


def rewrite_paths(
    transaction: Transaction, names: Collection[str], change: Callable[[NodePath], NodePath]
) -> None:
    """Apply `change` to every path, from any graph, that reaches `names` in the edited graph."""
    diagram = transaction.diagram
    for graph_id in diagram.get_graph_ids():
        for node in find_referencing_nodes(diagram.get_graph(graph_id), names):
            moved = map_paths(
                node, _build_path_rewriter(diagram, graph_id, transaction.graph_id, change)
            )
            if moved is not node:
                transaction.for_graph(graph_id).put_node(moved)
    from_top = _build_path_rewriter(diagram, None, transaction.graph_id, change)
    checkpoint = map_rule_paths(diagram.metadata.checkpoint, from_top)
    if checkpoint is not diagram.metadata.checkpoint:
        transaction.set_metadata(replace(diagram.metadata, checkpoint=checkpoint))
    transaction.set_metadata(map_original_paths(diagram.metadata, from_top))
    set_run_setup(transaction, map_run_paths(diagram.metadata.run_setup, from_top))


def _build_path_rewriter(
    diagram: Diagram, start: GraphId, goal: GraphId, change: Callable[[NodePath], NodePath]
) -> Callable[[NodePath], NodePath]:
    """Return a function that applies `change` to the suffix of a path inside graph `goal`."""

    def rewrite_path(path: NodePath) -> NodePath:
        graph_id = start
        for index, step in enumerate(path):
            if isinstance(step, str):
                if graph_id == goal:
                    return (*path[:index], *change(path[index:]))
                node = diagram.get_graph(graph_id).nodes.get(step)
                if node is None or node.type not in diagram.metadata.subnets:
                    break
                graph_id = node.type
        return path

    return rewrite_path


def rename_node(transaction: Transaction, old: str, new: str) -> None:
    """Rename a node, and update wires, ports and every path that refers to it."""
    node = transaction.get_node(old)
    if new == old:
        return
    if not new.strip():
        raise EditError("A node needs a name.")
    if new in transaction.nodes:
        raise EditError(f'There is already a node named "{new}".')
    transaction.remove_node(old)
    transaction.put_node(replace(node, name=new))
    for name in list(transaction.graph.get_consumers(old)):
        consumer = transaction.nodes[name]
        transaction.put_node(
            map_wires(consumer, lambda w: replace(w, node=new) if w.node == old else w)
        )
    rewrite_paths(transaction, [old], lambda path: (new, *path[1:]) if path[0] == old else path)
    if transaction.graph_id is not None:
        for outer in map(transaction.for_graph, transaction.diagram.get_graph_ids()):
            _rename_port(outer, transaction.graph_id, old, new)
        if node.type == "Output":
            rename_probed_output(transaction, old, new)


def update_automatic_name(transaction: Transaction, name: str, previous_type: str) -> str:
    """Rename node `name` after its type if `name` was generated from `previous_type`.

    Return the node's name.
    """
    old_stem, new_stem = map(to_snake_case, (previous_type, transaction.get_node(name).type))
    if old_stem == new_stem or not re.fullmatch(rf"{re.escape(old_stem)}(_\d+)?", name):
        return name
    new_name = NodeNameGenerator(transaction.nodes)(new_stem)
    rename_node(transaction, name, new_name)
    return new_name


def _rename_port(outer: Transaction, subnet: str, old: str, new: str) -> None:
    for instance in outer.graph.find_by_type(subnet):
        if old in instance.inputs:
            inputs = {new if port == old else port: w for port, w in instance.inputs.items()}
            outer.put_node(replace(outer.nodes[instance.name], inputs=inputs))
        before, after = Wire(instance.name, old), Wire(instance.name, new)
        for name in list(outer.graph.get_consumers(instance.name)):
            outer.put_node(map_wires(outer.nodes[name], _build_wire_replacer(before, after)))


def _build_wire_replacer(before: Wire, after: Wire) -> Callable[[Wire], Wire]:
    return lambda wire: after if wire == before else wire
