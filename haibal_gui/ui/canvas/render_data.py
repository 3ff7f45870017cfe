"""The text and state that are drawn for a node. Equal render data shares one cached pixmap."""

from typing import NamedTuple

from haibal_gui.analysis.diagram_analysis import Problem, iter_node_diagnostics
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.cost_format import format_count
from haibal_gui.core.layer.feature_order import ORDER_PARAM
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.layout.node_geometry import MAX_WEIGHT_ROWS, NodeGeometry
from haibal_gui.layout.node_text import (
    NodeText,
    build_node_text,
    format_short_shape,
    format_tensor_label,
)
from haibal_gui.model.layer_classes import SubnetInstance
from haibal_gui.ui.documents.scene import NODE_UNCONNECTED, NODE_WAITING, NODE_WARNING, STATE, Scene
from haibal_gui.ui.widgets.theme import get_colour_category


class NodeTextRow(NamedTuple):
    """A row of a node's body, such as one weight of a Define Weights block."""

    left: str
    right: str = ""
    mark: str = ""  # "defined", "faulty", "open" or none.


class NodeRenderData(NamedTuple):
    name: str
    text: NodeText
    category: str
    state: int
    geometry: NodeGeometry
    cost: str = ""  # The parameter count, or the value of the metric that colours the canvas.
    lines: tuple[NodeTextRow, ...] = ()
    wire_counts: tuple[tuple[str, int], ...] = ()  # How many wires each port has.
    is_instance: bool = False  # An instance of a subnet.
    is_expanded: bool = False
    metric_level: int | None = None  # See `MetricColouring`. None selects the category's colour.


class NodeDisplayData(NamedTuple):
    """A node's render data, with its output labels and diagnostic message."""

    render_data: NodeRenderData
    labels: tuple[str, ...]  # For each output.
    short_labels: tuple[str, ...]
    message: str


def get_display_data(
    scene: Scene, name: str, root: GraphAnalysis, subnet_path: NodePath
) -> NodeDisplayData:
    """Return the cached display data of node `name`.

    `root` and `subnet_path` locate the scene's graph in the diagram, to trace a problem's cause.
    """
    if name not in scene.render_data:
        graph_analysis, state = scene.graph_analysis, int(scene.nodes.data[scene.rows[name], STATE])
        node, result = graph_analysis.graph.nodes[name], graph_analysis.results[name]
        layer_class, count = (
            result.config.layer_class,
            graph_analysis.costs.get_node_cost(name).parameters,
        )
        render_data = NodeRenderData(
            name,
            build_node_text(node, result),
            get_colour_category(layer_class),
            state,
            scene.geometries[name],
            format_count(count) if count else "",
            _build_text_rows(graph_analysis, name),
            node.count_wires(),
            issubclass(layer_class, SubnetInstance),
            name in scene.inner_scenes,
        )
        labels = tuple(map(format_tensor_label, result.outputs))
        scene.render_data[name] = NodeDisplayData(
            render_data,
            labels,
            tuple(map(format_short_shape, result.outputs)),
            _build_message(graph_analysis, name, state, root, subnet_path),
        )
    display_data: NodeDisplayData = scene.render_data[name]
    return display_data


def _build_text_rows(graph_analysis: GraphAnalysis, name: str) -> tuple[NodeTextRow, ...]:
    block = graph_analysis.definitions.by_node.get(name)
    if block is None:
        return ()
    review = block.validation
    target = f"defines {format_path(block.target)}" if block.target else "no layer chosen"
    is_reordered = any(
        note.param == ORDER_PARAM for note in graph_analysis.global_diagnostics.get(name, ())
    )
    lines = [NodeTextRow(f"reordered · {target}" if is_reordered else target)]
    for weight in review.layout_weights[:MAX_WEIGHT_ROWS]:
        mark = "defined" if weight.name in review.source_descriptions else "open"
        mark = "faulty" if weight.name in review.invalid_names else mark
        lines.append(NodeTextRow(weight.name, format_shape(weight.shape), mark))
    if len(review.layout_weights) > MAX_WEIGHT_ROWS:
        lines[-1] = NodeTextRow(f"and {len(review.layout_weights) - MAX_WEIGHT_ROWS + 1} more")
    return tuple(lines)


def list_node_problems(
    graph_analysis: GraphAnalysis, name: str, root: GraphAnalysis, subnet_path: NodePath
) -> list[Problem]:
    """Return the problems of node `name` and of nodes inside it, most severe first."""
    problems = [
        Problem((*subnet_path, *path), diagnostic, root)
        for path, diagnostic in iter_node_diagnostics(graph_analysis, name)
    ]
    return sorted(
        problems,
        key=lambda p: (p.severity != "error", p.diagnostic.is_unconnected, p.severity == "note"),
    )


def _build_message(
    graph_analysis: GraphAnalysis, name: str, state: int, root: GraphAnalysis, subnet_path: NodePath
) -> str:
    if state == NODE_WAITING:
        return f"waiting for {graph_analysis.results[name].blocked_by}"
    if state != NODE_UNCONNECTED and state < NODE_WARNING:
        return ""
    problem = list_node_problems(graph_analysis, name, root, subnet_path)[0]
    inner = problem.path[len(subnet_path) + 1 :]
    return (f"In {format_path(inner)}: " if inner else "") + problem.message
