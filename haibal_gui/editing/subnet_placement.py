"""Canvas positions for the nodes that subnet extraction creates without one."""

from collections.abc import Iterable

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.editing.placement import (
    Box,
    compute_bounding_box,
    get_flow_pitch,
    get_node_box,
    snap_to_grid,
    to_flow,
)
from haibal_gui.layout.metrics import GRID, MAX_NODE_WIDTH
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node, replace
from haibal_gui.model.view_options import is_vertical, replace_direction

_PORT_SPACING = 6 * GRID
_MAX_CANDIDATES = 32  # Each one is tested against every node of the graph.


def place_extracted_subnet(
    transaction: Transaction, analysis: Analysis, instance_path: NodePath
) -> None:
    """Position the instance that `extract_subnet` created, and the new Input and Output nodes.

    `analysis` is of the diagram after the extraction. The extracted nodes must have positions.
    """
    outer, inner = (
        analysis.get_graph_analysis(instance_path[:-1]),
        analysis.get_graph_analysis(instance_path),
    )
    assert outer is not None and inner is not None
    if is_vertical(transaction.diagram, outer.graph_id):
        transaction.set_metadata(
            replace_direction(transaction.diagram.metadata, inner.graph_id, True)
        )
    _place_instance(transaction, outer, inner, transaction.nodes[str(instance_path[-1])])
    _place_ports(transaction, outer)  # Extraction may have added Outputs to the enclosing graph.
    _place_ports(transaction.for_graph(inner.graph_id), inner)


def _place_instance(
    transaction: Transaction, outer: GraphAnalysis, inner: GraphAnalysis, instance: Node
) -> None:
    """Use the first position vacated by an extracted layer where `instance` overlaps no node."""
    obstacles = [
        get_node_box(outer, node)
        for node in transaction.nodes.values()
        if node.position and node.type != "Frame"
    ]
    candidates = [
        replace(instance, position=snap_to_grid(*node.position))
        for node in inner.graph.list_in_topological_order()
        if node.position and node.type not in ANNOTATION_TYPES
    ]
    for candidate in candidates[:_MAX_CANDIDATES]:
        if not _overlaps_any(get_node_box(outer, candidate), obstacles):
            transaction.put_node(candidate)
            return
    # The instance is larger than every vacated area, so it moves down past the obstacles.
    left, top, right, bottom = get_node_box(outer, candidates[0])
    height = bottom - top
    for obstacle in sorted(obstacles, key=lambda box: box[1]):
        if _overlaps_any((left, top, right, top + height), [obstacle]):
            top = snap_to_grid(left, obstacle[3] + 2 * GRID)[1]
    transaction.put_node(replace(instance, position=(left, top)))


def _overlaps_any(box: Box, others: Iterable[Box]) -> bool:
    left, top, right, bottom = box
    return any(
        left < other[2] and other[0] < right and top < other[3] and other[1] < bottom
        for other in others
    )


def _place_ports(transaction: Transaction, graph_analysis: GraphAnalysis) -> None:
    """Stack unpositioned Inputs before the positioned nodes, and Outputs after them."""
    vertical = is_vertical(transaction.diagram, transaction.graph_id)
    box = compute_bounding_box(
        get_node_box(graph_analysis, node) for node in transaction.nodes.values() if node.position
    )
    (left, top), (right, _) = to_flow(box[:2], vertical), to_flow(box[2:], vertical)
    pitch = get_flow_pitch(vertical)
    spacing = MAX_NODE_WIDTH + 2 * GRID if vertical else _PORT_SPACING
    for type_name, x in (
        ("Input", left - pitch),
        ("Output", right + (3 if vertical else 10) * GRID),
    ):
        ports = [
            node for node in transaction.graph.find_by_type(type_name) if node.position is None
        ]
        for index, node in enumerate(ports):
            transaction.put_node(
                replace(node, position=snap_to_grid(*to_flow((x, top + index * spacing), vertical)))
            )
