"""Move the neighbours of a node whose size an edit changed, as when a subnet is expanded."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.editing.placement import Box, Point, get_node_box, to_flow
from haibal_gui.layout.node_geometry import get_node_geometry
from haibal_gui.model.diagram import Edit, GraphId, Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node, replace
from haibal_gui.model.view_options import EXPANDED, has_flag

_MAX_CHANGE_COUNT = 16  # Larger edits position their own nodes.
_MAX_NODE_COUNT = 2000
_CLEARANCE = 12


class NodeExtent(NamedTuple):
    """A node's position, and its size and output port in flow coordinates."""

    position: Point | None
    width: int
    height: int
    port_y: int
    is_expanded: bool


InstanceExtents = dict[tuple[GraphId, str], NodeExtent]  # By graph and node name.


def _measure_node(graph_analysis: GraphAnalysis, node: Node) -> NodeExtent:
    geometry = get_node_geometry(graph_analysis, node)
    port_y = geometry.flow_size[1] // 2 if geometry.is_vertical else geometry.get_output_y(None)
    return NodeExtent(node.position, *geometry.flow_size, port_y, has_flag(node, EXPANDED))


def measure_edited_nodes(graph_analysis: GraphAnalysis, edit: Edit) -> dict[float, NodeExtent]:
    """Return the extents before `edit` of the nodes that it may resize, by their `order`."""
    if len(edit.changes) > _MAX_CHANGE_COUNT or len(graph_analysis.results) > _MAX_NODE_COUNT:
        return {}
    return {
        change.before.order: _measure_node(graph_analysis, change.before)
        for change in edit.changes
        if change.graph_id == graph_analysis.graph_id
        and change.before
        and change.before.type not in ANNOTATION_TYPES
        and not change.is_layout_only
    }


def find_resized_nodes(
    graph_analysis: GraphAnalysis, edit: Edit, old_extents: Mapping[float, NodeExtent]
) -> dict[str, NodeExtent]:
    """Return the old extents of the nodes that `edit` resized and did not move, by name."""
    nodes = graph_analysis.graph.nodes
    return {
        node.name: old
        for change in edit.changes
        if change.graph_id == graph_analysis.graph_id
        and (node := nodes.get(change.name))
        and (old := old_extents.get(node.order))
        and old.position == node.position
        and old != _measure_node(graph_analysis, node)
    }


def _iter_expanded_instances(top: GraphAnalysis) -> Iterator[tuple[GraphAnalysis, Node]]:
    """Yield the expanded instances of each graph in use, breadth first from `top`."""
    queue, visited_ids = [top], {top.graph_id}
    for graph_analysis in queue:
        if len(graph_analysis.results) > _MAX_NODE_COUNT:
            continue
        for name, result in graph_analysis.results.items():
            if result.subnet_analyses and (node := graph_analysis.graph.nodes.get(name)):
                if has_flag(node, EXPANDED):
                    yield graph_analysis, node
                if (inner := result.subnet_analyses[0]).graph_id not in visited_ids:
                    visited_ids.add(inner.graph_id)
                    queue.append(inner)


def measure_expanded_instances(top: GraphAnalysis, edit: Edit) -> InstanceExtents:
    """Return the extents before `edit` of the expanded instances, if it changes a subnet."""
    if all(change.graph_id is None for change in edit.changes):
        return {}
    edited_nodes = {(change.graph_id, change.name) for change in edit.changes}
    return {
        key: _measure_node(graph_analysis, node)
        for graph_analysis, node in _iter_expanded_instances(top)
        if (key := (graph_analysis.graph_id, node.name)) not in edited_nodes
    }


def find_resized_instances(
    top: GraphAnalysis, old_extents: InstanceExtents
) -> list[tuple[GraphAnalysis, str, NodeExtent]]:
    """Return the graph, name and old extent of each instance that differs from `old_extents`."""
    return [
        (graph_analysis, node.name, old)
        for graph_analysis, node in (_iter_expanded_instances(top) if old_extents else ())
        if (old := old_extents.get((graph_analysis.graph_id, node.name)))
        and old != _measure_node(graph_analysis, node)
    ]


def fit_resized_node(
    transaction: Transaction, graph_analysis: GraphAnalysis, name: str, old: NodeExtent
) -> None:
    """Keep node `name` on its wire, and move the other nodes if it would touch one.

    Expanding always moves them, so that collapsing can move them back.
    """
    node = transaction.get_node(name)
    new, vertical = (
        _measure_node(graph_analysis, node),
        get_node_geometry(graph_analysis, node).is_vertical,
    )
    boxes: dict[str, Box] = {}
    for other in transaction.nodes.values():
        if other.type != "Frame" and other.name != name:
            box = get_node_box(graph_analysis, other)
            boxes[other.name] = (*to_flow(box[:2], vertical), *to_flow(box[2:], vertical))
    x, y = to_flow(node.position or (0, 0), vertical)
    growth_above = new.port_y - old.port_y
    new_box = (x, y - growth_above, x + new.width, y - growth_above + new.height)
    offsets: dict[str, Point] = {}
    if new.is_expanded != old.is_expanded or any(_is_near(new_box, b) for b in boxes.values()):
        offsets = _compute_offsets(boxes, (x, y, x + old.width, y + old.height), new_box)
        moved_boxes = [_translate(boxes[other], offset) for other, offset in offsets.items()]
        # The nodes may have been rearranged since the expansion, into the space that it frees.
        if old.is_expanded and _has_overlap([new_box, *moved_boxes]):
            offsets = {}
    for moved_name, offset in {**offsets, name: (0, -growth_above)}.items():
        moved_node, (delta_x, delta_y) = transaction.get_node(moved_name), to_flow(offset, vertical)
        if delta_x or delta_y:
            left, top = moved_node.position or (0, 0)
            transaction.put_node(replace(moved_node, position=(left + delta_x, top + delta_y)))


def _compute_offsets(boxes: Mapping[str, Box], old: Box, new: Box) -> dict[str, Point]:
    """Return how far each box moves: aside, and along the flow if it follows in the same row."""
    offsets_y = {
        name: new[1] - old[1] if box[3] <= old[1] else new[3] - old[3] if box[1] >= old[3] else 0
        for name, box in boxes.items()
    }
    # The row is found where the node is small, so that both directions agree on it.
    is_shrinking = new[3] - new[1] < old[3] - old[1]
    _, top, _, bottom = new if is_shrinking else old
    spans = {
        name: _translate(box, (0, offsets_y[name] * is_shrinking))[1::2]
        for name, box in boxes.items()
    }
    for low, high in sorted(spans.values()):
        bottom = max(bottom, high) if low < bottom else bottom
    for low, high in sorted(spans.values(), key=lambda span: -span[1]):
        top = min(top, low) if high > top else top
    return {
        name: (
            (new[2] - old[2]) * (boxes[name][0] >= old[2] and top <= low < bottom),
            offsets_y[name],
        )
        for name, (low, _) in spans.items()
    }


def _translate(box: Box, offset: Point) -> Box:
    return box[0] + offset[0], box[1] + offset[1], box[2] + offset[0], box[3] + offset[1]


def _is_near(first: Box, second: Box, clearance: float = _CLEARANCE) -> bool:
    return all(
        first[axis] < second[axis + 2] + clearance and second[axis] < first[axis + 2] + clearance
        for axis in (0, 1)
    )


def _has_overlap(boxes: list[Box]) -> bool:
    active_boxes: list[Box] = []
    for box in sorted(boxes):
        active_boxes = [other for other in active_boxes if other[2] > box[0]]
        if any(_is_near(box, other, 0) for other in active_boxes):
            return True
        active_boxes.append(box)
    return False
