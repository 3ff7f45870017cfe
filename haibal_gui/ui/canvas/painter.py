"""The scene renderer, shared by the canvas, the minimap and PNG and SVG export."""

import math
from dataclasses import dataclass, field

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import (
    ProgressCallback,
    ignore_progress,
    iter_with_progress,
    scale_progress,
)
from haibal_gui.layout.metrics import GRID, PORT_PITCH
from haibal_gui.layout.node_geometry import EXPANDED_MARGIN, compute_content_box
from haibal_gui.ui.canvas import node_painting, overview_painting, wire_painting
from haibal_gui.ui.canvas.labels import LabelPainter
from haibal_gui.ui.canvas.metric_colours import MetricColouring
from haibal_gui.ui.canvas.pixmap_cache import PixmapCache
from haibal_gui.ui.canvas.render_data import NodeDisplayData, NodeRenderData, get_display_data
from haibal_gui.ui.canvas.stage_painting import draw_stage_bands
from haibal_gui.ui.canvas.surface import Surface
from haibal_gui.ui.canvas.text import MIN_DETAIL_ZOOM
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.documents import scene as layout
from haibal_gui.ui.documents.geometry_table import IndexArray
from haibal_gui.ui.documents.scene import Scene
from haibal_gui.ui.widgets.theme import Theme, blend_colours

MIN_CARD_ZOOM = 0.25  # Below it, nodes are plain boxes.
_MAX_CARDS = 600
_MAX_OUTLINES = 300
_GRID_STEP = 64
_LABEL_REACH = 200  # How far labels and messages extend beyond their node.


def _create_empty_rows() -> IndexArray:
    return np.empty(0, dtype=np.intp)


@dataclass
class Highlights:
    """The scene rows that are selected or highlighted."""

    nodes: IndexArray = field(default_factory=_create_empty_rows)
    wires: IndexArray = field(default_factory=_create_empty_rows)
    traced_nodes: IndexArray = field(default_factory=_create_empty_rows)
    traced_wires: IndexArray = field(default_factory=_create_empty_rows)


def get_inner_origin(scene: Scene, name: str) -> tuple[float, float]:
    """Return the position in `scene` of the origin of the expanded instance `name`'s graph."""
    left, _, right, bottom = scene.get_box(name)
    content, geometry = (
        compute_content_box(scene.inner_scenes[name].graph_analysis),
        scene.geometries[name],
    )
    footer = PORT_PITCH * (geometry.is_vertical and len(geometry.outputs) > 1)
    return (
        left + right - content[0] - content[2]
    ) / 2, bottom - footer - EXPANDED_MARGIN - content[3]


class SceneRenderer(Surface):
    """Renders one frame, with as much detail as the zoom leaves legible."""

    def __init__(
        self,
        painter: QPainter,
        scene: Scene,
        theme: Theme,
        view: ViewTransform,
        size: tuple[float, float],
        root: GraphAnalysis,
        subnet_path: NodePath = (),
        pixmap_cache: PixmapCache | None = None,
        progress: ProgressCallback = ignore_progress,
        colouring: MetricColouring | None = None,
    ) -> None:
        super().__init__(painter, scene, theme, view, size, pixmap_cache, progress)
        self.root, self.subnet_path, self.colouring = root, subnet_path, colouring
        self.has_pending_routes = False  # Whether a further frame is needed to route all wires.

    def paint_scene(
        self,
        marks: Highlights,
        *,
        grid: bool = False,
        has_text: bool = True,
        max_search_count: int | None = None,
    ) -> None:
        """Draw the scene. The QPainter's state is not restored.

        `max_search_count` limits the route searches in each scene; see `has_pending_routes`.
        """
        scene, zoom, theme = self.scene, self.view.zoom, self.theme
        left, top, right, bottom = self.visible_box
        rows = scene.nodes.find_intersecting_rows(
            (left - _LABEL_REACH, top - 4 * GRID, right + _LABEL_REACH, bottom + 4 * GRID)
        )
        shapes = scene.nodes.data[rows, layout.SHAPE]
        layers = rows[shapes == layout.LAYER]
        is_detailed = has_text and zoom >= MIN_DETAIL_ZOOM
        draws_cards = is_detailed or (
            has_text and zoom >= MIN_CARD_ZOOM and len(layers) <= _MAX_CARDS
        )
        if draws_cards:
            self.has_pending_routes = not scene.complete_detours(self.visible_box, max_search_count)
        self.painter.scale(1 / self.ratio, 1 / self.ratio)
        if grid and is_detailed:
            self._draw_grid()
        captions = draw_stage_bands(self) if has_text else []
        for shape in (layout.FRAME, layout.NOTE):
            self._draw_annotations(rows[shapes == shape], draws_cards)
        for wires, colour in ((marks.traced_wires, theme.lit), (marks.wires, theme.accent)):
            wire_painting.draw_solid_wires(
                self, wires, blend_colours(theme.canvas, colour, 0.55), 8
            )
        wire_painting.draw_wires(self, draws_cards)
        if draws_cards:
            wire_painting.draw_links(self)
        for marked, colour in ((marks.traced_nodes, theme.lit), (marks.nodes, theme.accent)):
            self._draw_highlights(marked[scene.build_row_mask(marked, rows)], colour, draws_cards)
        if draws_cards:
            self._draw_cards(layers, is_detailed)
            self._draw_inner_scenes(layers, max_search_count)
        else:
            self._draw_node_boxes(layers)
        if has_text:
            label_rows = rows[shapes != layout.FRAME]
            LabelPainter(self, label_rows, self._get_display_data).draw_labels(
                captions, draws_cards
            )

    def _draw_grid(self) -> None:
        for axis in (0, 1):
            steps = np.arange(
                math.ceil(self.visible_box[axis] / _GRID_STEP),
                self.visible_box[axis + 2] / _GRID_STEP,
            )
            lines = np.tile([0.0, 0.0, *self.device_size], (len(steps), 1))
            lines[:, axis] = lines[:, axis + 2] = (
                np.round(steps * _GRID_STEP * self.scale) - self.origin[axis]
            )
            self.fill_boxes(lines, self.theme.grid)

    def _draw_highlights(self, rows: IndexArray, colour: QColor, draws_cards: bool) -> None:
        gap = max(3 * self.scale, 1.5 * self.ratio)
        boxes = self.get_pixel_boxes(rows) + np.array([-gap, -gap, gap, gap])
        stacked = self.scene.nodes.data[rows, layout.COLOUR] == layout.COLOUR_CATEGORIES.index(
            "Subnets"
        )
        boxes[stacked, 3] += node_painting.STACK_OFFSET * self.scale
        if not draws_cards or len(rows) > 40:
            layers = self.scene.nodes.data[rows, layout.SHAPE] == layout.LAYER
            self.fill_boxes(boxes[layers], colour)
            boxes = boxes[~layers][:_MAX_OUTLINES]
        radius = node_painting.CORNER_RADIUS * self.scale + gap
        self.painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        self.painter.setPen(QPen(colour, max(2 * self.scale, self.ratio)))
        self.painter.setBrush(Qt.BrushStyle.NoBrush)
        for left, top, right, bottom in boxes.tolist():
            self.painter.drawRoundedRect(
                QRectF(left, top, right - left, bottom - top), radius, radius
            )

    def _get_display_data(self, row: int) -> NodeDisplayData:
        return get_display_data(self.scene, self.scene.names[row], self.root, self.subnet_path)

    def _get_render_data(self, row: int) -> NodeRenderData:
        render_data = self._get_display_data(row).render_data
        if self.colouring is None:
            return render_data
        level, text = self.colouring.get_level(self.scene.graph_analysis, render_data.name)
        return render_data._replace(metric_level=level, cost=text)

    def _draw_annotations(self, rows: IndexArray, draws_cards: bool) -> None:
        boxes = self.get_pixel_boxes(rows)
        if not draws_cards:
            self.fill_boxes(boxes, blend_colours(self.theme.canvas, self.theme.wire, 0.15))
            return
        # Below the detail zoom, the annotation is drawn smaller instead of scaled, so text rewraps.
        scale = max(self.scale, MIN_DETAIL_ZOOM * self.ratio)
        for row, (left, top, right, bottom) in zip(rows.tolist(), boxes.tolist(), strict=True):
            text = self.scene.graph_analysis.results[self.scene.names[row]].config.values["text"]
            size = (right - left) / scale, (bottom - top) / scale
            is_frame = self.scene.nodes.data[row, layout.SHAPE] == layout.FRAME
            self.prepare_drawing(scale, size, node_painting.draw_annotation, size, text, is_frame)(
                left, top
            )

    def _draw_cards(self, rows: IndexArray, is_detailed: bool) -> None:
        placed = list(zip(rows.tolist(), self.get_pixel_boxes(rows).tolist(), strict=True))
        for row, (x, y, _, _) in iter_with_progress(placed, scale_progress(self.progress, 0, 0.7)):
            data = self._get_render_data(row)
            if is_detailed:
                draw = self.prepare_drawing(
                    self.scale, data.geometry[:2], node_painting.draw_node, data
                )
            else:
                card = overview_painting.build_card(data, self.view.zoom)
                draw = self.prepare_drawing(
                    self.ratio, card.size, overview_painting.draw_card, card
                )
            draw(x, y)

    def _draw_inner_scenes(self, visible_rows: IndexArray, max_search_count: int | None) -> None:
        for name, inner in self.scene.inner_scenes.items():
            if self.scene.rows[name] in visible_rows:
                (x, y), view = get_inner_origin(self.scene, name), self.view
                result = self.scene.graph_analysis.results[name]
                path = (*self.subnet_path, name, *[0] * (result.config.values["repeat"] > 1))
                self.painter.save()
                self.painter.scale(self.ratio, self.ratio)
                renderer = SceneRenderer(
                    self.painter,
                    inner,
                    self.theme,
                    ViewTransform(view.x - x, view.y - y, view.zoom),
                    self.size,
                    self.root,
                    path,
                    self.pixmap_cache,
                    colouring=self.colouring,
                )
                renderer.paint_scene(Highlights(), max_search_count=max_search_count)
                self.has_pending_routes |= renderer.has_pending_routes
                self.painter.restore()

    def _draw_node_boxes(self, rows: IndexArray) -> None:
        data, boxes, theme = self.scene.nodes.data, self.get_pixel_boxes(rows), self.theme
        if self.colouring:
            graph_analysis, names = self.scene.graph_analysis, self.scene.names
            keys = np.array(
                [self.colouring.get_level(graph_analysis, names[row])[0] for row in rows.tolist()]
            )
        else:
            keys = data[rows, layout.COLOUR]
        for key in np.flatnonzero(np.bincount(keys.astype(np.intp))).tolist():
            colour = (
                node_painting.get_metric_colour(theme, key)
                if self.colouring
                else theme.get_category_colour(layout.COLOUR_CATEGORIES[key])
            )
            self.fill_boxes(boxes[keys == key], blend_colours(theme.canvas, colour, 0.8))
        # Enlarge nodes with errors, so that they are visible at low zoom.
        is_faulty = data[rows, layout.STATE] == layout.NODE_ERROR
        self.fill_boxes(boxes[is_faulty] + np.array([-3, -3, 3, 3]) * self.ratio, theme.error)
