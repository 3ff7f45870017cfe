"""One graph of a comparison, drawn by the scene renderer with the marks of its changes on top."""

from itertools import product

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.diffing.graph_diff import GraphDiff
from haibal_gui.diffing.merged_graph import MergedGraph
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.rows import SYMBOLS
from haibal_gui.ui.canvas.bounds import compute_painted_bounds
from haibal_gui.ui.canvas.node_painting import CORNER_RADIUS
from haibal_gui.ui.canvas.painter import Highlights, SceneRenderer
from haibal_gui.ui.canvas.pixmap_cache import PixmapCache
from haibal_gui.ui.canvas.text import MIN_DETAIL_ZOOM, get_font, measure_text_width
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.canvas.wire_painting import draw_solid_wires
from haibal_gui.ui.documents import scene as layout
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.widgets.theme import Theme

BADGE_PIXELS = 16
_BADGE_FONT_PIXELS = 11
_BADGE_OVERHANG = 64
_COLOURS = {"added": "good", "removed": "error", "renamed": "accent", "shape": "muted"}
_COLOURS |= {"incompatible": "error", "values": "accent"}
_CONSEQUENCES = ("incompatible", "values", "shape")  # They have hollow badges and no outline.
_GLYPHS = SYMBOLS | {"removed": "−", "rewired": "→", "inside": "~", "shape": "↳"}


def get_kind_colour(theme: Theme, kind: str) -> QColor:
    colour: QColor = getattr(theme, _COLOURS.get(kind, "warning"))
    return colour


def measure_badge(kind: str, has_label: bool) -> float:
    text = f"{_GLYPHS[kind]} {kind}"
    return measure_text_width(text, _BADGE_FONT_PIXELS, True) + 12 if has_label else BADGE_PIXELS


def paint_badge(
    painter: QPainter, theme: Theme, corner: QPointF, kind: str, has_label: bool = False
) -> float:
    """Draw the symbol of `kind` with its top left at `corner`, and return its width."""
    box = QRectF(corner.x(), corner.y(), measure_badge(kind, has_label), BADGE_PIXELS)
    colour, is_hollow = get_kind_colour(theme, kind), kind in _CONSEQUENCES
    painter.setPen(QPen(colour, 1))
    painter.setBrush(theme.node if is_hollow else colour)
    painter.drawRoundedRect(box.adjusted(0.5, 0.5, -0.5, -0.5), 7.5, 7.5)
    painter.setPen(colour if is_hollow else theme.on_accent)
    painter.setFont(get_font(_BADGE_FONT_PIXELS, True))
    text = _GLYPHS[kind] + f" {kind}" * has_label
    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
    return box.width()


class GraphDrawing:
    """The scene and marks of the graph at `path`. A worker thread can construct it."""

    def __init__(
        self,
        model_diff: ModelDiff,
        path: NodePath,
        graph_diff: GraphDiff,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.path, self.graph = path, MergedGraph(graph_diff, progress)
        self.marks = self.graph.collect_marks(model_diff, path)
        self.scene = scene = layout.Scene(self.graph.analysis.top)
        self._added_wires, removed_wires = (
            np.array([scene.find_wire_row(wire) for wire in wires], np.intp)
            for wires in (self.graph.added_wires, self.graph.removed_wires)
        )
        # Only removed wires are dashed, although they give a port more wires than it accepts.
        states = scene.wires.data[:, layout.WIRE_STATE]
        states[states == layout.WIRE_BROKEN] = layout.WIRE_VALID
        states[removed_wires] = layout.WIRE_BROKEN

    def compute_bounds(self) -> Box:
        left, top, right, bottom = compute_painted_bounds(self.scene, self.graph.analysis.top)
        overhang = _BADGE_OVERHANG * self.scene.is_vertical
        return left - overhang, top - BADGE_PIXELS, right, bottom

    def paint_graph(
        self,
        painter: QPainter,
        theme: Theme,
        view: ViewTransform,
        size: tuple[float, float],
        selected_name: str | None = None,
        pixmap_cache: PixmapCache | None = None,
    ) -> None:
        scene = self.scene
        renderer = SceneRenderer(
            painter, scene, theme, view, size, scene.graph_analysis, pixmap_cache=pixmap_cache
        )
        painter.save()
        renderer.paint_scene(Highlights())  # It leaves the painter in device pixels.
        draw_solid_wires(renderer, self._added_wires, theme.good, 4)
        painter.restore()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        rows = scene.nodes.find_intersecting_rows(view.get_visible_box(*size)).tolist()
        names = [name for row in rows if (name := scene.names[row]) in self.marks]
        boxes = {name: view.to_screen_rect(scene.get_box(name)) for name in names}
        for name, box in boxes.items():
            _paint_outline(painter, theme, box, self.marks[name][0], view.zoom)
        if selected_name:
            box = view.to_screen_rect(scene.get_box(selected_name)).adjusted(-4, -4, 4, 4)
            painter.setPen(QPen(theme.text, 2))
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.drawRoundedRect(box, CORNER_RADIUS + 4, CORNER_RADIUS + 4)
        if view.zoom < MIN_DETAIL_ZOOM:
            _paint_overview_badges(painter, theme, [(boxes[x], self.marks[x][0]) for x in names])
            return
        for name, box in boxes.items():
            _paint_badges(painter, theme, box, self.marks[name], view.zoom, scene.is_vertical)


def _paint_overview_badges(
    painter: QPainter, theme: Theme, marks: list[tuple[QRectF, str]]
) -> None:
    """Draw a badge left of each node, except where it would overlap another of its kind."""
    occupied_cells: set[object] = set()
    for box, kind in marks:
        corner = QPointF(box.left() - BADGE_PIXELS, box.center().y() - BADGE_PIXELS / 2)
        column, row = (int(2 * x // BADGE_PIXELS) for x in (corner.x(), corner.y()))
        if (kind, column, row) not in occupied_cells:
            paint_badge(painter, theme, corner, kind)
            occupied_cells.update(product([kind], *(range(x - 1, x + 2) for x in (column, row))))


def _paint_outline(painter: QPainter, theme: Theme, box: QRectF, kind: str, zoom: float) -> None:
    """Outline a node that is a cause. A removed one is dashed and faded."""
    if kind in _CONSEQUENCES:
        return
    is_removed = kind == "removed"
    fill = QColor(theme.canvas if is_removed else get_kind_colour(theme, kind))
    fill.setAlphaF(0.4 if is_removed else 0.08)
    style = Qt.PenStyle.DashLine if is_removed else Qt.PenStyle.SolidLine
    painter.setPen(QPen(get_kind_colour(theme, kind), 2 if zoom >= MIN_DETAIL_ZOOM else 1, style))
    painter.setBrush(fill)
    painter.drawRoundedRect(box, CORNER_RADIUS * zoom, CORNER_RADIUS * zoom)


def _paint_badges(
    painter: QPainter, theme: Theme, box: QRectF, kinds: list[str], zoom: float, is_vertical: bool
) -> None:
    """Draw a node's badges above it, clear of its input wire. Only the first has a label."""
    has_labels = [not index and kind not in _CONSEQUENCES for index, kind in enumerate(kinds)]
    width = sum(map(measure_badge, kinds, has_labels)) + 2 * len(kinds)
    x = min(box.left(), box.center().x() - 16 * zoom - width) if is_vertical else box.left()
    for kind, has_label in zip(kinds, has_labels, strict=True):
        x += paint_badge(painter, theme, QPointF(x, box.top() - BADGE_PIXELS), kind, has_label) + 2
