"""Badges on the canvas: a number for each probe, and ≠ on the first layer that differs."""

from collections import Counter
from collections.abc import Sequence

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.nodes import ProbeRef
from haibal_gui.ui.canvas import node_painting
from haibal_gui.ui.canvas.text import get_font
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.widgets import theme

_RADIUS_PX = 9
_STEM_LENGTH_PX = 16


def paint_badges(
    painter: QPainter, canvas: Viewport, probes: Sequence[ProbeRef], mismatch_path: NodePath | None
) -> None:
    """Draw each probe's badge on its wire, or below its node if this graph has no such wire."""
    colours, scene, view = theme.get_current_theme(), canvas.scene, canvas.view
    badge_counts: Counter[str] = Counter()
    painter.save()
    for number, (path, output) in enumerate(probes, 1):
        if (name := _find_displayed_node(canvas, path)) is None:
            continue
        left, top, right, bottom = scene.get_box(name)
        stem = QPointF(0, _STEM_LENGTH_PX)
        is_in_graph = len(path) == len(canvas.editor.document.subnet_path) + 1
        if is_in_graph and scene.graph_analysis.results[name].get_output_index(output) is not None:
            geometry = scene.geometries[name]
            x, y = geometry.get_port_offset(geometry.get_output_y(output), True)
            direction = node_painting.get_flow_direction(geometry)
            anchor = view.to_screen(left + x, top + y) + direction * 12 * view.zoom
            stem = QPointF(-_STEM_LENGTH_PX, 0) if geometry.is_vertical else stem
        else:
            anchor = view.to_screen(left + 24, bottom) + QPointF(
                badge_counts[name] * 2.4 * _RADIUS_PX, 0
            )
            badge_counts[name] += 1
        painter.setPen(QPen(colours.accent, 2))
        painter.setBrush(colours.accent)
        painter.drawEllipse(anchor, 2, 2)
        painter.drawLine(anchor, anchor + stem)
        _paint_badge(painter, anchor + stem, str(number), colours.accent)
    if mismatch_path and (name := _find_displayed_node(canvas, mismatch_path)) is not None:
        _, top, right, _ = scene.get_box(name)
        _paint_badge(painter, view.to_screen(right, top), "≠", colours.error)
    painter.restore()


def _find_displayed_node(canvas: Viewport, path: NodePath) -> str | None:
    """Return the node of the displayed graph that is or contains the node at `path`."""
    subnet_path = canvas.editor.document.subnet_path
    step = (
        path[len(subnet_path)]
        if len(path) > len(subnet_path) and path[: len(subnet_path)] == subnet_path
        else None
    )
    return step if isinstance(step, str) and step in canvas.scene.rows else None


def _paint_badge(painter: QPainter, centre: QPointF, text: str, colour: QColor) -> None:
    box = QRectF(centre.x() - _RADIUS_PX, centre.y() - _RADIUS_PX, 2 * _RADIUS_PX, 2 * _RADIUS_PX)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(colour)
    painter.drawEllipse(box)
    painter.setPen(theme.get_current_theme().on_accent)
    painter.setFont(get_font(11, bold=True))
    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
