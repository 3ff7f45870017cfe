"""Draw a node, annotation or message in scene units, relative to its top left corner."""

from bisect import bisect
from collections.abc import Iterable

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from haibal_gui.layout.metrics import FONT_SIZE, HEADER_HEIGHT, LINE_HEIGHT, PADDING, PORT_PITCH
from haibal_gui.layout.node_geometry import BADGE_PADDING, NodeGeometry, PortGeometry
from haibal_gui.ui.canvas.metric_colours import LEVEL_COUNT
from haibal_gui.ui.canvas.render_data import NodeRenderData, NodeTextRow
from haibal_gui.ui.canvas.text import draw_text, fit_terms, measure_text_width, wrap_text
from haibal_gui.ui.documents.scene import (
    NODE_ERROR,
    NODE_INFO,
    NODE_UNCONNECTED,
    NODE_WAITING,
    NODE_WARNING,
)
from haibal_gui.ui.widgets.theme import Theme, blend_colours

CORNER_RADIUS = 7
STACK_OFFSET = 4  # The offset of the second card behind a subnet instance.
STATE_BADGES = {
    NODE_INFO: ("note", "i"),
    NODE_WARNING: ("warning", "!"),
    NODE_ERROR: ("error", "×"),
}

_PORT_RADIUS = 4
_MESSAGE_WIDTH = 300
_MAX_MESSAGE_LINES = 7
_NO_PEN, _NO_BRUSH = Qt.PenStyle.NoPen, Qt.BrushStyle.NoBrush


def get_metric_colour(theme: Theme, level: int) -> QColor:
    """Return the colour of a metric's `level`. Level 0 is for nodes without a value."""
    if not level:
        return theme.outline
    return blend_colours(theme.metric_low, theme.metric_high, (level - 1) / (LEVEL_COUNT - 1))


def get_node_colours(
    theme: Theme, category: str, state: int, metric_level: int | None
) -> tuple[QColor, QPen]:
    """Return a node's fill colour and outline pen."""
    if metric_level is None:
        colour = theme.get_category_colour(category)
        strength = 0.08 if state in (NODE_WAITING, NODE_UNCONNECTED) else 0.22
    else:
        colour, strength = get_metric_colour(theme, metric_level), 0.7 if metric_level else 0.15
    if state >= NODE_WARNING:
        pen = QPen(getattr(theme, STATE_BADGES[state][0]), 1.8)
    elif state == NODE_UNCONNECTED:
        pen = QPen(theme.wire, 1, Qt.PenStyle.DashLine)
    elif metric_level is not None:
        pen = QPen(blend_colours(theme.wire, colour, 0.5), 1)
    else:
        pen = QPen(blend_colours(theme.node, colour, 0.75), 1)
    return blend_colours(theme.node, colour, strength), pen


def draw_node(painter: QPainter, theme: Theme, data: NodeRenderData) -> None:
    geometry = data.geometry
    fill_colour, pen = get_node_colours(theme, data.category, data.state, data.metric_level)
    box = QRectF(0.5, 0.5, geometry.width - 1, geometry.height - 1)
    radius = 12 if geometry.is_compact else CORNER_RADIUS
    painter.setPen(pen)
    painter.setBrush(theme.node)
    if data.is_instance and not data.is_expanded:
        painter.drawRoundedRect(box.translated(STACK_OFFSET, STACK_OFFSET), radius, radius)
    outline, header = QPainterPath(), QPainterPath()
    outline.addRoundedRect(box, radius, radius)
    header.addRect(0, 0, geometry.width, geometry.header_y + HEADER_HEIGHT + 0.5)
    painter.fillPath(outline, theme.canvas if data.is_expanded else theme.node)
    has_body = not geometry.is_compact and geometry.height > geometry.header_y + HEADER_HEIGHT + 4
    painter.fillPath(outline.intersected(header) if has_body else outline, fill_colour)
    painter.strokePath(outline, pen)

    right: float = geometry.width - PADDING
    if geometry.is_compact:
        y = geometry.height / 2
        right -= _draw_badges(painter, theme, data, y)
        draw_text(
            painter, data.text.compact_line, (PADDING - 4, right + 4), y, theme.text, align=0.5
        )
    else:
        _draw_card_text(painter, theme, data)
    _draw_ports(painter, theme, data)
    if data.state in STATE_BADGES:
        role, symbol = STATE_BADGES[data.state]
        painter.setPen(QPen(theme.canvas, 1.5))
        painter.setBrush(getattr(theme, role))
        painter.drawEllipse(QPointF(geometry.width - 2, 0), 8, 8)
        span = geometry.width - 10, geometry.width + 6
        draw_text(painter, symbol, span, -0.5, theme.canvas, bold=True, align=0.5)


def _draw_card_text(painter: QPainter, theme: Theme, data: NodeRenderData) -> None:
    geometry, right = data.geometry, data.geometry.width - PADDING
    y = geometry.header_y + 9.5
    badge_width = _draw_badges(painter, theme, data, y + 0.5)
    draw_text(painter, data.name, (PADDING, right - badge_width), y, theme.text, bold=True)
    colour = theme.text if data.metric_level else theme.get_category_colour(data.category)
    colour = blend_colours(colour, theme.text, 0.55)
    left = PADDING + draw_text(painter, data.text.title, (PADDING, right), y + 14, colour) + 6
    if measure_text_width(data.cost) <= right - left:
        draw_text(painter, data.cost, (left, right), y + 14, colour, align=1)
    if not data.lines:
        summary = fit_terms(data.text.summary, right + 4 - PADDING)
        draw_text(painter, summary, (PADDING, right + 4), geometry.summary_y, theme.text)
    for index, line in enumerate(data.lines):
        _draw_weight_row(painter, theme, line, geometry.summary_y + index * PORT_PITCH, right)


def _draw_badges(painter: QPainter, theme: Theme, data: NodeRenderData, y: float) -> float:
    """Draw the badges from the node's right edge, and return their width."""
    right = start = data.geometry.width - 4.0
    for badge in data.text.badges:
        left = right - measure_text_width(badge, bold=True) - BADGE_PADDING + 2
        painter.setPen(_NO_PEN)
        painter.setBrush(blend_colours(theme.get_category_colour(data.category), theme.text, 0.3))
        painter.drawRoundedRect(QRectF(left, y - 7, right - left, 14), 5, 5)
        draw_text(painter, badge, (left, right), y, theme.node, bold=True, align=0.5)
        right = left - 2
    return max(start - right - 4, 0)


def _draw_weight_row(
    painter: QPainter, theme: Theme, line: NodeTextRow, y: float, right: float
) -> None:
    if not line.mark:
        draw_text(painter, line.left, (PADDING, right), y, theme.muted)
        return
    colour = theme.error if line.mark == "faulty" else theme.text
    if line.mark == "faulty":
        draw_text(painter, "×", (PADDING - 4, PADDING + 8), y, colour, bold=True, align=0.5)
    else:
        painter.setPen(QPen(theme.good if line.mark == "defined" else theme.faint, 1))
        painter.setBrush(theme.good if line.mark == "defined" else _NO_BRUSH)
        painter.drawEllipse(QPointF(PADDING + 2, y), 2.5, 2.5)
    right += 4
    used_width = draw_text(painter, line.right, (right - 100, right), y, theme.muted, align=1)
    draw_text(painter, line.left, (PADDING + 9, right - used_width - 4), y, colour)


def _find_visible_ports(painter: QPainter, geometry: NodeGeometry) -> Iterable[PortGeometry]:
    """Return the inputs inside the painter's viewport. A merge can have thousands."""
    rect = painter.transform().inverted()[0].mapRect(QRectF(painter.viewport()))
    ends = (rect.left(), rect.right()) if geometry.is_vertical else (rect.top(), rect.bottom())
    first, last = (bisect(geometry.inputs, y, key=lambda port: port.y) for y in ends)
    return [port for port in geometry.inputs[max(first - 1, 0) : last + 1] if not port.is_hidden]


def draw_arrowhead(painter: QPainter, colour: QColor, tip: QPointF, direction: QPointF) -> None:
    """Draw a triangle that ends at `tip`. The length of `direction` is its size."""
    base, side = tip - direction, QPointF(direction.y(), direction.x()) * 0.55
    painter.setPen(_NO_PEN)
    painter.setBrush(colour)
    painter.drawPolygon(QPolygonF([tip, base + side, base - side]))


def get_flow_direction(geometry: NodeGeometry) -> QPointF:
    sign = -1 if geometry.is_flipped else 1
    return QPointF(0, sign) if geometry.is_vertical else QPointF(sign, 0)


def _draw_ports(painter: QPainter, theme: Theme, data: NodeRenderData) -> None:
    geometry, counts = data.geometry, dict(data.wire_counts)
    colour = (
        theme.wire if data.metric_level is not None else theme.get_category_colour(data.category)
    )
    for port in _find_visible_ports(painter, geometry):
        centre = QPointF(*geometry.get_port_offset(port.y, False))
        if port.slot < counts.get(port.port, 0):
            draw_arrowhead(painter, theme.wire, centre, get_flow_direction(geometry) * 7.5)
        else:
            painter.setPen(QPen(colour, 1.3))
            painter.setBrush(theme.node)
            painter.drawEllipse(centre, _PORT_RADIUS, _PORT_RADIUS)
        _draw_port_label(painter, theme, geometry, port.label, centre)
    for port in geometry.outputs:
        centre = QPointF(*geometry.get_port_offset(port.y, True))
        painter.setPen(_NO_PEN)
        painter.setBrush(colour)
        painter.drawEllipse(centre, _PORT_RADIUS - 1, _PORT_RADIUS - 1)
        _draw_port_label(painter, theme, geometry, port.label, centre)


def _draw_port_label(
    painter: QPainter, theme: Theme, geometry: NodeGeometry, label: str, port: QPointF
) -> None:
    if not label:
        return
    if geometry.is_vertical:
        y = port.y() - 11 if port.y() else 8
        draw_text(painter, label, (port.x() - 60, port.x() + 60), y, theme.muted, align=0.5)
    else:
        span = PADDING, geometry.width - PADDING
        draw_text(painter, label, span, port.y() - 1, theme.muted, align=bool(port.x()))


def draw_hidden_ports(painter: QPainter, theme: Theme, geometry: NodeGeometry) -> None:
    """Draw the unconnected optional ports, each with its label on a tab beside the node."""
    for port in geometry.inputs[-8:]:
        if port.is_hidden:
            x, y = geometry.get_port_offset(port.y, False)
            label = "+" if port.slot else port.label[:16]
            width = measure_text_width(label) + 8
            if geometry.is_vertical:
                tab = QRectF(x - width / 2, y - 21 if y else 5, width, PORT_PITCH)
            else:
                tab = QRectF(x - width - 6 if x else 6, y - 8, width, PORT_PITCH)
            painter.setPen(QPen(theme.outline, 1))
            painter.setBrush(theme.node)
            painter.drawRoundedRect(tab, 4, 4)
            painter.setPen(QPen(theme.wire, 1.3))
            painter.drawEllipse(QPointF(x, y), _PORT_RADIUS, _PORT_RADIUS)
            draw_text(
                painter, label, (tab.left(), tab.right()), tab.center().y(), theme.muted, align=0.5
            )


def _wrap_message(message: str) -> tuple[str, ...]:
    return wrap_text(message, _MESSAGE_WIDTH - 2 * PADDING, FONT_SIZE, _MAX_MESSAGE_LINES)


def measure_message(message: str) -> tuple[float, float]:
    lines = _wrap_message(message)
    return max(map(measure_text_width, lines)) + 2 * PADDING, len(lines) * LINE_HEIGHT + 14


def draw_message(painter: QPainter, theme: Theme, message: str, state: int) -> None:
    """Draw an error or a warning as a callout."""
    width, height = measure_message(message)
    colour = getattr(theme, STATE_BADGES[state][0])
    shape, pointer = QPainterPath(), QPainterPath(QPointF(16, 2))
    shape.addRoundedRect(QRectF(0.5, 0.5, width - 1, height - 1), 6, 6)
    pointer.lineTo(23, -6)
    pointer.lineTo(30, 2)
    painter.setPen(QPen(colour, 1))
    painter.setBrush(blend_colours(theme.node, colour, 0.09))
    painter.drawPath(shape.united(pointer))
    for index, line in enumerate(_wrap_message(message)):
        draw_text(painter, line, (PADDING, width), 7 + (index + 0.5) * LINE_HEIGHT, theme.text)


def draw_annotation(
    painter: QPainter, theme: Theme, size: tuple[float, float], text: str, is_frame: bool
) -> None:
    width, height = size
    fill_colour = QColor(theme.wire)
    fill_colour.setAlphaF(0.08)
    painter.setPen(
        QPen(theme.outline if is_frame else blend_colours(theme.paper, theme.text, 0.2), 1)
    )
    painter.setBrush(fill_colour if is_frame else theme.paper)
    painter.drawRoundedRect(QRectF(0.5, 0.5, width - 1, height - 1), CORNER_RADIUS, CORNER_RADIUS)
    for inset in (7, 11):
        painter.drawLine(QPointF(width - inset, height - 3), QPointF(width - 3, height - inset))
    if is_frame:
        draw_text(painter, text, (PADDING, width - PADDING), 14, theme.muted, pixels=14, bold=True)
    elif (max_lines := min(int(height - 6) // LINE_HEIGHT, 200)) > 0:
        top = min(16, (height - (max_lines - 1) * LINE_HEIGHT) / 2)
        for index, line in enumerate(wrap_text(text, width - 2 * PADDING, FONT_SIZE, max_lines)):
            draw_text(painter, line, (PADDING, width), top + LINE_HEIGHT * index, theme.text)
