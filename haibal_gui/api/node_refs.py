"""Resolve the names and paths that callers give to the node of a graph. No shapes are needed."""

from collections.abc import Sequence
from typing import NamedTuple

from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_suggestion
from haibal_gui.model.diagram import Diagram, GraphId

NodeRef = str | Sequence[str | int]  # A node's name, "subnet/0/layer", or such a path as a list.


class NodeLocation(NamedTuple):
    graph_id: GraphId
    name: str
    instance_path: NodePath  # The path to the graph. It is empty for the top level.

    def get_sibling_path(self, name: str) -> str:
        """Return the path of the node `name` in the same graph."""
        return format_path((*self.instance_path, name))


def normalize_node_ref(node_ref: NodeRef) -> str | NodePath:
    if isinstance(node_ref, str):
        return str(node_ref)
    if not isinstance(node_ref, Sequence) or not all(isinstance(x, str | int) for x in node_ref):
        raise EditError(f"A name is text, and {node_ref!r:.40} is not. A path is a list of names.")
    return tuple(str(step) if isinstance(step, str) else step for step in node_ref)


def locate_node(diagram: Diagram, node_ref: NodeRef) -> NodeLocation:
    """Return where `node_ref` is defined. Every repeat of a subnet has the same nodes."""
    normalized = normalize_node_ref(node_ref)
    is_text = isinstance(normalized, str)
    steps = [str(step) for step in (str(normalized).split("/") if is_text else normalized)]
    graph_id, instance_path, nodes = None, list[str | int](), diagram.nodes
    while steps:
        # A node's name may itself contain slashes.
        if (name := "/".join(steps)) in nodes and (is_text or len(steps) == 1):
            return NodeLocation(graph_id, name, tuple(instance_path))
        if steps[0] not in nodes or nodes[steps[0]].type not in diagram.metadata.subnets:
            break
        instance_path.append(steps[0])
        graph_id = nodes[steps.pop(0)].type
        nodes = diagram.get_graph(graph_id).nodes
        if len(steps) > 1 and steps[0].isdecimal():
            instance_path.append(int(steps.pop(0)))
    name = "/".join(steps)
    path_text = format_path((*instance_path, name))
    raise EditError(f'There is no node named "{path_text}".{format_suggestion(name, nodes)}')


def locate_siblings(diagram: Diagram, node_refs: Sequence[NodeRef]) -> list[NodeLocation]:
    """Locate `node_refs`, which must all be in one graph."""
    locations = [locate_node(diagram, node_ref) for node_ref in node_refs]
    for location in locations:
        require_same_graph(locations[0], location)
    return locations


def require_same_graph(first: NodeLocation, second: NodeLocation) -> None:
    if first.graph_id != second.graph_id:
        first_path, second_path = (x.get_sibling_path(x.name) for x in (first, second))
        raise EditError(f"{first_path} and {second_path} are not in the same graph.")
