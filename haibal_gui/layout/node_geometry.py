"""The size of a node, and the positions of its ports and text lines."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import ceil
from typing import NamedTuple
from weakref import ref

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.core.layer.base import Layer
from haibal_gui.layout.metrics import (
    FONT_SIZE,
    GRID,
    HEADER_HEIGHT,
    MAX_NODE_WIDTH,
    PADDING,
    PORT_PITCH,
    estimate_text_width,
)
from haibal_gui.layout.node_text import NodeText, build_node_text
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, SubnetInstance
from haibal_gui.model.nodes import Node
from haibal_gui.model.view_options import EXPANDED, FLIPPED, has_flag, is_vertical

Box = tuple[float, float, float, float]  # Left, top, right, bottom.

MAX_WEIGHT_ROWS = 12
BADGE_PADDING = 12
EXPANDED_MARGIN = 2 * GRID  # Around the nodes inside an expanded instance.
_OUTPUT_PITCH = 2 * PORT_PITCH  # Space for a shape label between two wires.
_COMPACT_PORT_PITCH = 10
_COUNT_WIDTH = 48  # Space for the parameter count.
_MAX_ANNOTATION_PIXELS = 100_000


class PortGeometry(NamedTuple):
    """The position and label of a port, or of one slot of a variadic port."""

    port: str
    slot: int
    label: str
    y: int  # In flow coordinates: from the top edge, or from the left in a top-to-bottom graph.
    is_required: bool = True
    is_hidden: bool = False  # Optional and unconnected. It lies beside the node, shown on hover.


class _NodeDimensions(NamedTuple):
    width: int
    height: int
    inputs: tuple[PortGeometry, ...] = ()
    outputs: tuple[PortGeometry, ...] = ()
    summary_y: int = 0  # The middle of the line of main parameters; weights follow it.
    header_y: int = 0  # The top of the name and type.
    is_compact: bool = False
    is_vertical: bool = False
    is_flipped: bool = False


class NodeGeometry(_NodeDimensions):
    """The dimensions of a node. It is a tuple for fast hashing, subclassed to allow caching."""

    @property
    def flow_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.is_vertical else (self.width, self.height)

    def get_input_y(self, port: str, slot: int) -> int:
        return self._input_ys.get((port, slot), GRID)

    def get_output_y(self, output: str | None) -> int:
        default = self.outputs[0].y if self.outputs else GRID
        return self._output_ys.get(output, default) if output else default

    def get_port_offset(self, y: float, is_output: bool) -> tuple[float, float]:
        """Return the scene offset from the top left corner of the port at flow coordinate `y`."""
        x = self.flow_size[0] * (is_output != self.is_flipped)
        return (y, x) if self.is_vertical else (x, y)

    @cached_property
    def _input_ys(self) -> dict[tuple[str, int], int]:
        return {(port.port, port.slot): port.y for port in self.inputs}

    @cached_property
    def _output_ys(self) -> dict[str, int]:
        return {port.port: port.y for port in self.outputs}


def get_node_geometry(
    graph_analysis: GraphAnalysis,
    node: Node,
    result: NodeResult | None = None,
    vertical: bool | None = None,
) -> NodeGeometry:
    """Return the geometry of `node`. `result` and `vertical` override those of the graph."""
    result = result or graph_analysis.results[node.name]
    config, layer_class = result.config, result.config.layer_class
    if node.type in ANNOTATION_TYPES:
        width, height = config.values["width"], config.values["height"]
        return NodeGeometry(min(width, _MAX_ANNOTATION_PIXELS), min(height, _MAX_ANNOTATION_PIXELS))
    if vertical is None:
        vertical = is_vertical(graph_analysis.context.diagram, graph_analysis.graph_id)
    text, content_height = build_node_text(node, result), 0
    row_count, width = int(bool(text.summary)), _measure_text(node.name, text, layer_class)
    if definition := graph_analysis.definitions.by_node.get(node.name):
        row_count = 1 + min(len(definition.validation.layout_weights), MAX_WEIGHT_ROWS)
        width = MAX_NODE_WIDTH
    elif inner := get_expanded_analysis(node, result):
        left, top, right, bottom = compute_content_box(inner)
        # Shape labels and skip connections lie beside the nodes of a vertical graph.
        margin = EXPANDED_MARGIN * (3 if is_vertical(inner.context.diagram, inner.graph_id) else 1)
        width = max(width, _round_up(right - left + 2 * margin, 2 * GRID))
        content_height = _round_up(bottom - top + 2 * EXPANDED_MARGIN, GRID)
    # A weak reference: each subnet edit creates a class, which the cache must not keep alive.
    return _compute_geometry(
        ref(layer_class),
        config.outputs,
        node.count_wires(),
        width,
        row_count,
        content_height,
        _find_main_slot(graph_analysis, node) if layer_class.is_compact() else 0,
        vertical,
        has_flag(node, FLIPPED),
    )


def get_expanded_analysis(node: Node, result: NodeResult) -> GraphAnalysis | None:
    """Return the graph that is drawn inside `node`, or None if the node is collapsed."""
    return (
        result.subnet_analyses[0] if result.subnet_analyses and has_flag(node, EXPANDED) else None
    )


def get_node_box(graph_analysis: GraphAnalysis, node: Node) -> Box:
    (x, y), geometry = node.position or (0, 0), get_node_geometry(graph_analysis, node)
    return x, y, x + geometry.width, y + geometry.height


def compute_content_box(graph_analysis: GraphAnalysis) -> Box:
    """Return the bounding box of the graph's nodes."""
    nodes = graph_analysis.graph.nodes
    boxes = [get_node_box(graph_analysis, nodes[n]) for n in graph_analysis.results if n in nodes]
    left, top, right, bottom = zip(*boxes or [(0, 0, 0, 0)], strict=True)
    return min(left), min(top), max(right), max(bottom)


def _measure_badges(badges: Sequence[str]) -> float:
    return sum([estimate_text_width(badge, bold=True) + BADGE_PADDING for badge in badges])


def _round_up(length: float, step: int) -> int:
    return ceil(length / step) * step


def _measure_text(name: str, text: NodeText, layer_class: type[Layer]) -> int:
    """Return the node width that fits the text. Its half is a multiple of the grid."""
    badge_width = _measure_badges(text.badges) if text.badges else 0
    if layer_class.is_compact():
        width = estimate_text_width(text.compact_line) + badge_width
    else:
        has_count = "trainable" in layer_class.params or issubclass(layer_class, SubnetInstance)
        width = max(
            estimate_text_width(name, FONT_SIZE, True) + badge_width,
            estimate_text_width(text.title) + _COUNT_WIDTH * has_count,
            estimate_text_width(text.summary),
        )
    return min(max(_round_up(width + 2 * PADDING, 2 * GRID), 4 * GRID), MAX_NODE_WIDTH)


def _find_main_slot(graph_analysis: GraphAnalysis, node: Node) -> int:
    """Return the input that is in line with the output: the later of two, or the middle one."""
    sources, nodes = node.get_sources(), graph_analysis.graph.nodes
    if len(sources) == 2 and sources[0] in nodes and sources[1] in nodes:
        return int(nodes[sources[1]].order > nodes[sources[0]].order)
    return max(len(sources) - 1, 0) // 2


def _list_input_slots(layer_class: type[Layer], counts: dict[str, int]) -> list[PortGeometry]:
    """Return the input ports without positions. A variadic port always has one free slot."""
    slots: list[PortGeometry] = []
    for name in dict.fromkeys([*layer_class.ports, *counts]):
        port, count = layer_class.ports.get(name), counts.get(name, 0)
        minimum = port.minimum if port else 0
        slot_count = max(count, min(max(count + 1, minimum), port.maximum)) if port else count
        for slot in range(slot_count):
            is_hidden = slot >= max(count, minimum) and bool(slots)
            label = (port.label if port else name) if is_hidden or not slot else ""
            slots.append(PortGeometry(name, slot, label, 0, slot < minimum, is_hidden))
    return slots


@lru_cache(maxsize=1024)
def _compute_geometry(
    layer_class_ref: ref[type[Layer]],
    output_names: tuple[str, ...],
    wire_counts: tuple[tuple[str, int], ...],
    width: int,
    row_count: int,
    content_height: int,
    main_slot: int,
    vertical: bool,
    is_flipped: bool,
) -> NodeGeometry:
    layer_class = layer_class_ref()
    assert layer_class is not None
    slots = _list_input_slots(layer_class, dict(wire_counts))
    inputs = [slot for slot in slots if not slot.is_hidden]
    outputs = [
        PortGeometry(name, 0, name * (len(output_names) > 1), 0)
        for name in (() if layer_class.type_name == "Output" else output_names)
    ]
    is_compact = layer_class.is_compact() and len(outputs) < 2
    if is_compact or len({port.port for port in inputs}) < 2:
        inputs = [port._replace(label="") for port in inputs]
    body_height = (row_count and row_count * PORT_PITCH + 8) + content_height
    header_y = 0
    if is_compact:
        pitch = PORT_PITCH if vertical or len(inputs) > 3 else _COMPACT_PORT_PITCH
        reach = pitch * max(main_slot, len(inputs) - 1 - main_slot) + 6
        breadth = max(width if vertical else HEADER_HEIGHT, _round_up(2 * reach, 2 * GRID))
        width, height = (breadth, HEADER_HEIGHT - 8) if vertical else (width, breadth)
        input_ys = [breadth // 2 + pitch * (index - main_slot) for index in range(len(inputs))]
        output_ys, body_y = [breadth // 2] * len(outputs), height
    elif vertical:
        input_ys, output_ys = _spread_ports(inputs, 0), _spread_ports(outputs, 8 * GRID)
        span = max(ys[-1] + ys[0] for ys in (input_ys or [0], output_ys or [0]))
        width = max(width, _round_up(span + PADDING, 2 * GRID))
        input_ys, output_ys = (
            [y + (width - ys[0] - ys[-1]) // 2 for y in ys] for ys in (input_ys, output_ys)
        )
        upper, lower = (outputs, inputs) if is_flipped else (inputs, outputs)
        header_y = PORT_PITCH * any(port.label for port in upper)
        # Without a body, the header needs margins that keep its text off the ports.
        margin = 4 * (not body_height and not header_y)
        header_y, body_y = header_y + margin, header_y + HEADER_HEIGHT + 2 * margin
        height = body_y + body_height + PORT_PITCH * any(port.label for port in lower)
    else:
        label_widths = [
            max([estimate_text_width(port.label) for port in ports], default=0)
            for ports in (inputs, outputs)
        ]
        width = max(width, min(_round_up(sum(label_widths) + 3 * PADDING, GRID), MAX_NODE_WIDTH))
        first_y = HEADER_HEIGHT // 2 + HEADER_HEIGHT * any(label_widths)
        input_ys = [first_y + index * PORT_PITCH for index in range(len(inputs))]
        output_ys = [first_y + index * _OUTPUT_PITCH for index in range(len(outputs))]
        body_y = max(HEADER_HEIGHT, *[y + 6 for y in (0, *input_ys[-1:], *output_ys[-1:])])
        height = body_y + max(body_height, 6 * (body_y > HEADER_HEIGHT))
    hidden = [slot for slot in slots if slot.is_hidden]
    hidden_ys = (
        [width + y for y in _spread_ports(hidden, 0)]
        if vertical
        else [height + 12 + index * PORT_PITCH for index in range(len(hidden))]
    )
    return NodeGeometry(
        width,
        height,
        _position_ports(inputs + hidden, input_ys + hidden_ys),
        _position_ports(outputs, output_ys),
        body_y + 12,
        header_y,
        is_compact,
        vertical,
        is_flipped,
    )


def _spread_ports(ports: list[PortGeometry], minimum_width: int) -> list[int]:
    """Return the centres of equal cells side by side, each wide enough for any port's label."""
    widths = [estimate_text_width(port.label[:16]) + 8 for port in ports]
    pitch = _round_up(max([*widths, minimum_width * (len(ports) > 1)]), GRID)
    return [pitch // 2 + index * pitch for index in range(len(ports))]


def _position_ports(ports: list[PortGeometry], ys: list[int]) -> tuple[PortGeometry, ...]:
    return tuple([port._replace(y=y) for port, y in zip(ports, ys, strict=True)])
