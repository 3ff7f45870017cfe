"""Edits to node positions: Clean Up, alignment, distribution and spacing."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from math import ceil, inf

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.layout.metrics import COLUMN_PITCH, GRID, MAX_NODE_WIDTH, estimate_text_width
from haibal_gui.layout.nets import LayoutNode, Link
from haibal_gui.layout.node_geometry import Box as Box
from haibal_gui.layout.node_geometry import get_node_box as get_node_box
from haibal_gui.layout.node_geometry import get_node_geometry
from haibal_gui.layout.node_text import format_tensor_label, has_new_shape
from haibal_gui.layout.stages import find_stages
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node, replace
from haibal_gui.model.view_options import (
    FLIPPED,
    has_flag,
    is_vertical,
    replace_direction,
    replace_flag,
)

Point = tuple[float, float]

DEFAULT_VIEWPORT = (860, 760)  # The usable canvas size on a typical screen.
_FRAME_MARGIN = 2 * GRID
_VERTICAL_PITCH = 7 * GRID  # Like COLUMN_PITCH, in a top-to-bottom graph.
_VERTICAL_LABEL_SPACE = 22
_MAX_LABEL_SPACE = 160
# Other graphs keep their direction: small ones fit anyway, and two layouts of large ones are slow.
_AUTOMATIC_DIRECTION_NODE_COUNTS = range(7, 1500)


def snap_to_grid(x: float, y: float) -> Point:
    return round(x / GRID) * GRID, round(y / GRID) * GRID


def to_flow(point: Point, vertical: bool) -> Point:
    """Convert `point` from scene coordinates to flow coordinates, or back."""
    return (point[1], point[0]) if vertical else point


def compute_bounding_box(boxes: Iterable[Box]) -> Box:
    """Return the bounding box of `boxes`."""
    left, top, right, bottom = zip(*(list(boxes) or [(0, 0, 0, 0)]), strict=True)
    return min(left), min(top), max(right), max(bottom)


def arrange_nodes(
    graph_analysis: GraphAnalysis,
    nodes: Sequence[Node],
    origin: Point,
    progress: ProgressCallback = ignore_progress,
    viewport: Point = DEFAULT_VIEWPORT,
) -> list[Node]:
    """Return copies of `nodes` laid out from `origin` to fit `viewport`, with long wires routed."""
    from haibal_gui.layout.auto_layout import compute_layout

    vertical = is_vertical(graph_analysis.context.diagram, graph_analysis.graph_id)
    with pause_garbage_collection():
        index_by_name = {node.name: node_index for node_index, node in enumerate(nodes)}
        geometries = [get_node_geometry(graph_analysis, node) for node in nodes]
        links = [
            Link(
                source,
                node_index,
                geometries[source].get_output_y(wire.output),
                geometries[node_index].get_input_y(port, slot),
            )
            for node_index, node in enumerate(nodes)
            for port, wires in node.inputs.items()
            for slot, wire in enumerate(wires)
            if (source := index_by_name.get(wire.node)) is not None
        ]
        stage_indexes = {
            name: index
            for index, stage in enumerate(find_stages(graph_analysis))
            for name in stage.node_names
        }
        layout_nodes = [
            LayoutNode(
                *geometry.flow_size,
                _measure_label_space(result, vertical),
                # In a graph with stages, captions replace the labels at the zoom that fits it.
                geometry.get_output_y(None) + _measure_label_width(result) - GRID
                if vertical and not stage_indexes
                else 0,
                stage_indexes.get(node.name, 0),
                result.outputs[0].shape[1:-1] if result.outputs else None,
            )
            for node, geometry in zip(nodes, geometries, strict=True)
            for result in [graph_analysis.results[node.name]]
        ]
        layout = compute_layout(layout_nodes, links, to_flow(viewport, vertical), progress)
        left, top = snap_to_grid(*origin)
        return [
            replace(
                replace_flag(node, FLIPPED, is_flipped), position=(left + x, top + y), lanes=lanes
            )
            for node, position, lanes, is_flipped in zip(nodes, *layout, strict=True)
            for x, y in [to_flow(position, vertical)]
        ]


def _measure_label_space(result: NodeResult, vertical: bool) -> int:
    """Return the wire length that the node's shape labels need. An unchanged shape gets none,
    except after a subnet.
    """
    if not (has_new_shape(result) or result.subnet_analyses):
        return 0
    return _VERTICAL_LABEL_SPACE if vertical else _measure_label_width(result)


def _measure_label_width(result: NodeResult) -> int:
    widths = [estimate_text_width(format_tensor_label(tensor)) for tensor in result.outputs]
    return min(round(max(widths, default=0)) + 12, _MAX_LABEL_SPACE)


def compute_clean_up(
    graph_analysis: GraphAnalysis,
    names: Collection[str] = (),
    progress: ProgressCallback = ignore_progress,
    viewport: Point = DEFAULT_VIEWPORT,
) -> list[Node]:
    """Return the repositioned nodes of a Clean Up of `names` (all nodes if empty).

    Frames are refitted around the nodes whose top left corner they contained, and notes move
    to a row above.
    """
    selected_nodes = graph_analysis.graph.list_in_file_order(names or None)
    layers = [node for node in selected_nodes if node.type not in ANNOTATION_TYPES]
    if not layers:
        return []
    boxes = {node.name: get_node_box(graph_analysis, node) for node in layers}
    left, top, _, _ = compute_bounding_box(boxes.values())
    moved = arrange_nodes(graph_analysis, layers, (left, top), progress, viewport)
    new_boxes = (
        {node.name: get_node_box(graph_analysis, node) for node in moved}
        if len(layers) < len(selected_nodes)
        else {}
    )
    names_by_x = sorted(new_boxes, key=lambda name: boxes[name][0])
    for node in selected_nodes:
        if node.type == "Frame":
            frame = get_node_box(graph_analysis, node)
            first, last = (
                bisect_left(names_by_x, x, key=lambda n: boxes[n][0]) for x in frame[::2]
            )
            if member_boxes := [
                new_boxes[name]
                for name in names_by_x[first:last]
                if contains_box(frame, boxes[name][:2] * 2)
            ]:
                moved.append(fit_frame(node, compute_bounding_box(member_boxes)))
        elif node.type == "Note":
            geometry = get_node_geometry(graph_analysis, node)
            moved.append(
                replace(node, position=snap_to_grid(left, top - geometry.height - 4 * GRID))
            )
            left += geometry.width + 2 * GRID
    return moved


def contains_box(outer: Box, inner: Box) -> bool:
    left, top, right, bottom = inner
    return outer[0] <= left and outer[1] <= top and right <= outer[2] and bottom <= outer[3]


def fit_frame(frame: Node, box: Box) -> Node:
    """Return `frame` resized to enclose `box` with a margin."""
    left, top = box[0] - _FRAME_MARGIN, box[1] - _FRAME_MARGIN - GRID
    size = {
        "width": ceil((box[2] + _FRAME_MARGIN - left) / GRID) * GRID,
        "height": ceil((box[3] + _FRAME_MARGIN - top) / GRID) * GRID,
    }
    return replace(frame, position=(left, top), params={**frame.params, **size})


def place_unpositioned_nodes(
    analysis: Analysis, progress: ProgressCallback = ignore_progress
) -> None:
    """Lay out the nodes that have no position, below the others. This bypasses the undo history.

    A graph without any position turns to run from top to bottom if the top level does, or if it
    then fits at a larger zoom.
    """
    diagram, context = analysis.diagram, analysis.context
    for graph_id in diagram.get_graph_ids():
        graph = diagram.get_graph(graph_id)
        missing = graph.list_in_file_order(
            n.name for n in graph.nodes.values() if n.position is None
        )
        if not missing:
            continue
        graph_analysis = analysis.top
        if graph_id is not None:
            config: LayerConfig = context.parse_instance_config(
                context.get_layer_class(graph_id), {}, context.scope
            )
            graph_analysis = context.get_subnet_analysis(config, {})
        placed = [
            get_node_box(graph_analysis, node) for node in graph.nodes.values() if node.position
        ]
        left, _, _, bottom = compute_bounding_box(placed)
        if not placed and graph_id is not None and is_vertical(diagram, None):
            diagram.metadata = replace_direction(diagram.metadata, graph_id, True)
        origin = left, bottom + 6 * GRID if placed else 0
        arranged = arrange_nodes(graph_analysis, missing, origin, progress)
        can_turn = not placed and len(missing) in _AUTOMATIC_DIRECTION_NODE_COUNTS
        if can_turn and not is_vertical(diagram, graph_id):
            zoom, metadata = _compute_fit_zoom(graph_analysis, arranged), diagram.metadata
            diagram.metadata = replace_direction(metadata, graph_id, True)
            turned = arrange_nodes(graph_analysis, missing, origin)
            if _compute_fit_zoom(graph_analysis, turned) > zoom:
                arranged = turned
            else:
                diagram.metadata = metadata
        for node in arranged:
            graph.put_node(node.name, node)


def _compute_fit_zoom(graph_analysis: GraphAnalysis, nodes: Iterable[Node]) -> float:
    left, top, right, bottom = compute_bounding_box(get_node_box(graph_analysis, n) for n in nodes)
    return min(DEFAULT_VIEWPORT[0] / (right - left), DEFAULT_VIEWPORT[1] / (bottom - top), 1)


def align_nodes(
    transaction: Transaction, boxes: Mapping[str, Box], axis: int, fraction: float
) -> None:
    """Align nodes on x (`axis` 0) or y.

    `fraction` is 0 for left or top, 0.5 for center, 1 for right or bottom.
    """
    bounds = compute_bounding_box(boxes.values())
    coordinate = bounds[axis] + fraction * (bounds[axis + 2] - bounds[axis])
    for name, box in boxes.items():
        _set_coordinate(
            transaction, name, axis, round(coordinate - fraction * (box[axis + 2] - box[axis]))
        )


def distribute_nodes(transaction: Transaction, boxes: Mapping[str, Box], axis: int) -> None:
    """Equalize the gaps between nodes along `axis`. The outermost two do not move."""
    if len(boxes) < 2:
        return
    sorted_boxes = sorted(boxes.items(), key=lambda item: item[1][axis])
    total_gap = sum(
        after[axis] - before[axis + 2] for (_, before), (_, after) in pairwise(sorted_boxes)
    )
    coordinate = sorted_boxes[0][1][axis]
    for name, box in sorted_boxes:
        _set_coordinate(transaction, name, axis, round(coordinate))
        coordinate += box[axis + 2] - box[axis] + total_gap / (len(sorted_boxes) - 1)


def _set_coordinate(transaction: Transaction, name: str, axis: int, coordinate: float) -> None:
    node = transaction.get_node(name)
    x, y = node.position or (0, 0)
    transaction.put_node(replace(node, position=(x, coordinate) if axis else (coordinate, y)))


def get_flow_pitch(vertical: bool) -> int:
    """Return the distance along the flow that clears a typical node and its shape label."""
    return _VERTICAL_PITCH if vertical else COLUMN_PITCH


def shift_overlapping_consumers(transaction: Transaction, name: str) -> None:
    """Move the descendants of the node `name` along the flow, to make space for it."""
    vertical = is_vertical(transaction.diagram, transaction.graph_id)
    pitch, is_flipped = get_flow_pitch(vertical), has_flag(transaction.nodes[name], FLIPPED)
    sign = -1 if is_flipped else 1

    def get_flow_position(node_name: str) -> Point:
        x, y = to_flow(transaction.nodes[node_name].position or (0, 0), vertical)
        return sign * x, y

    queue, old_xs = [name], {name: -inf}
    for current in queue:
        x, y = get_flow_position(current)
        for consumer in list(transaction.graph.get_consumers(current)):
            left, top = get_flow_position(consumer)
            # Nodes that were closer together than `pitch` keep their distance.
            new_x = x + min(pitch, left - old_xs[current])
            is_ahead = left > (x - pitch if current == name else old_xs[current])
            if (
                is_ahead
                and left < new_x
                and abs(top - y) < MAX_NODE_WIDTH
                and consumer not in old_xs
                and has_flag(transaction.nodes[consumer], FLIPPED) == is_flipped
            ):
                _set_coordinate(transaction, consumer, vertical, sign * new_x)
                old_xs[consumer] = left
                queue.append(consumer)
