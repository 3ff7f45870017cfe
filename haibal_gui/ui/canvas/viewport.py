"""The read-only base of the canvas: painting, scrolling, zooming and hit testing."""

from collections.abc import Collection

import numpy as np
from PySide6.QtCore import QEvent, QPointF, Qt, QTimer, Signal
from PySide6.QtGui import QNativeGestureEvent, QPainter, QPaintEvent, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from haibal_gui.core import limits
from haibal_gui.model.nodes import InputRef
from haibal_gui.ui.canvas.bounds import compute_painted_bounds
from haibal_gui.ui.canvas.legend import LEGEND_HEIGHT, draw_legend
from haibal_gui.ui.canvas.metric_colours import MetricColouring, NodeMetric
from haibal_gui.ui.canvas.node_painting import draw_hidden_ports
from haibal_gui.ui.canvas.painter import Highlights, SceneRenderer
from haibal_gui.ui.canvas.pixmap_cache import PixmapCache
from haibal_gui.ui.canvas.stage_painting import CAPTION_PIXELS
from haibal_gui.ui.canvas.text import MIN_DETAIL_ZOOM
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.documents.scene import PortHit, Scene
from haibal_gui.ui.widgets import theme

_ZOOM_RANGE = (0.002, 4.0)
_PORT_HIT_RADIUS_PIXELS = 9  # The hit radius of a port.
_FIT_MARGIN = 20
_MIN_READABLE_ZOOM = 0.5  # Nodes still show their names.
_RERENDER_DELAY_MS = 120
_MAX_SEARCHES_PER_FRAME = 2


class Viewport(QWidget):
    """Displays the scene of the current document."""

    view_changed = Signal()  # The view transform or the widget size changed.

    def __init__(self, editor: DocumentController) -> None:
        super().__init__()
        self.editor = editor
        self.scene = Scene(editor.graph_analysis)
        self.view = ViewTransform(0, 0, 1)
        self.snap_to_grid = True
        self.highlights = Highlights()
        self.pixmap_cache = PixmapCache()
        self.colour_metric: NodeMetric | None = None  # None colours nodes by category.
        self._colouring: MetricColouring | None = None
        self._is_auto_fit = False  # Refit on resize, until the user moves the view.
        self._rerender_timer = QTimer(self, singleShot=True, interval=_RERENDER_DELAY_MS)
        self._rerender_timer.timeout.connect(self._rerender_exact)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setMinimumSize(320, 200)
        editor.graph_reset.connect(self._reset_scene)
        editor.graph_changed.connect(self._apply_update)
        editor.selection_changed.connect(self.highlight_selection)
        editor.reveal_requested.connect(self._reveal_node)
        editor.highlight_changed.connect(self._highlight_trace)

    def get_visible_box(self) -> Box:
        return self.view.get_visible_box(self.width(), self.height())

    def get_centre(self) -> QPointF:
        return QPointF(self.width() / 2, self.height() / 2)

    def set_view(self, view: ViewTransform) -> None:
        if view.zoom != self.view.zoom:
            self.pixmap_cache.allows_scaling = True
            self._rerender_timer.start()
        x, y = (
            min(max(coordinate, -limits.MAX_COORDINATE / 2), limits.MAX_COORDINATE / 2)
            for coordinate in view[:2]
        )
        self.view, self._is_auto_fit = ViewTransform(x, y, view.zoom), False
        self.editor.document.saved_views[self.scene.graph_analysis.graph_id] = self.view
        self.update()
        self.view_changed.emit()

    def centre_on(self, x: float, y: float, zoom: float) -> None:
        self.set_view(
            ViewTransform(x - self.width() / 2 / zoom, y - self.height() / 2 / zoom, zoom)
        )

    def scroll_by(self, x: float, y: float) -> None:
        view = self.view
        self.set_view(ViewTransform(view.x + x / view.zoom, view.y + y / view.zoom, view.zoom))

    def zoom_by(self, factor: float, anchor: QPointF | None = None) -> None:
        anchor = self.get_centre() if anchor is None else anchor
        x, y = self.view.to_scene(anchor)
        zoom = min(max(self.view.zoom * factor, _ZOOM_RANGE[0]), _ZOOM_RANGE[1])
        zoom = 1 if abs(zoom - 1) < 1e-6 else zoom
        self.set_view(ViewTransform(x - anchor.x() / zoom, y - anchor.y() / zoom, zoom))

    def get_fit_size(self) -> tuple[float, float]:
        """Return the size in pixels that Fit fills."""
        return self.width() - 2 * _FIT_MARGIN, self.height() - 2 * _FIT_MARGIN

    def fit_view(self, names: Collection[str] = ()) -> None:
        """Fit the nodes `names`, or all nodes, into the view, at 100% zoom at most."""
        if not self.scene.rows:
            self.set_view(ViewTransform(0, 0, 1))
            return
        root, subnet_path = self.editor.analysis.top, self.editor.document.subnet_path
        left, top, right, bottom = compute_painted_bounds(self.scene, root, subnet_path, names)
        # Captions keep their size on the screen.
        header = CAPTION_PIXELS / 2 * bool(self.scene.stages and not names)
        footer = LEGEND_HEIGHT * bool(self.colour_metric)
        available_size = self.get_fit_size()[0], self.get_fit_size()[1] - header - footer
        zoom = max(
            min(available_size[0] / (right - left), available_size[1] / (bottom - top), 1),
            _ZOOM_RANGE[0],
        )
        self.centre_on((left + right) / 2, (top + bottom + (footer - header) / zoom) / 2, zoom)
        self._is_auto_fit = not names
        self._rerender_exact()

    def set_metric(self, metric: NodeMetric | None) -> None:
        """Colour the nodes by `metric`, or by category if it is None."""
        self.colour_metric, self._colouring = metric, None
        self.fit_view() if self._is_auto_fit else self.update()

    def get_colouring(self) -> MetricColouring | None:
        if self.colour_metric and self._colouring is None:
            self._colouring = MetricColouring(self.colour_metric, self.scene.graph_analysis)
        return self._colouring

    def find_port_at(self, point: QPointF) -> PortHit | None:
        # Limit the radius at low zoom, where ports would cover their node.
        radius = min(_PORT_HIT_RADIUS_PIXELS / self.view.zoom, 10)
        return self.scene.find_port_at(*self.view.to_scene(point), max(radius, 7))

    def find_wire_at(self, point: QPointF, pixels: float = 5) -> InputRef | None:
        (x, y), radius = self.view.to_scene(point), pixels / self.view.zoom
        return next(
            iter(self.scene.find_wires_in((x - radius, y - radius, x + radius, y + radius))), None
        )

    def highlight_selection(self) -> None:
        self.highlights.nodes = self.scene.get_node_rows(self.editor.selection)
        self.highlight_wire(self.editor.document.selected_wire)

    def highlight_wire(self, input_ref: InputRef | None) -> None:
        row = self.scene.find_wire_row(input_ref) if input_ref else None
        self.highlights.wires = np.array([] if row is None else [row], dtype=np.intp)
        self.update()

    def paint_hidden_ports(self, painter: QPainter, names: Collection[str]) -> None:
        """Draw the unconnected optional ports of the nodes `names`, at a legible zoom."""
        for name in names if self.view.zoom >= MIN_DETAIL_ZOOM else ():
            painter.save()
            painter.translate(self.view.to_screen(*self.scene.get_box(name)[:2]))
            painter.scale(self.view.zoom, self.view.zoom)
            draw_hidden_ports(painter, theme.get_current_theme(), self.scene.geometries[name])
            painter.restore()

    def paint_overlay(self, painter: QPainter) -> None:
        """Draw on top of the diagram."""

    def paintEvent(self, event: QPaintEvent) -> None:
        colours, document = theme.get_current_theme(), self.editor.document
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.canvas)
            size, root = (self.width(), self.height()), document.analysis.top
            painter.save()
            renderer = SceneRenderer(
                painter,
                self.scene,
                colours,
                self.view,
                size,
                root,
                document.subnet_path,
                self.pixmap_cache,
                colouring=self.get_colouring(),
            )
            renderer.paint_scene(
                self.highlights,
                grid=bool(self.scene.rows),
                max_search_count=_MAX_SEARCHES_PER_FRAME,
            )
            painter.restore()
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            if self.scene.rows and (colouring := self.get_colouring()):
                draw_legend(painter, colours, colouring, self.height())
            self.paint_overlay(painter)
        if renderer.has_pending_routes:
            self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        if self._is_auto_fit:
            self.fit_view()
        self.view_changed.emit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        angle_delta, modifiers = event.angleDelta(), event.modifiers()
        if modifiers & Qt.KeyboardModifier.ControlModifier:
            self.zoom_by(1.2 ** (angle_delta.y() / 120), event.position())
            return
        # A trackpad reports pixels; a wheel reports only an angle.
        step = (
            QPointF(event.pixelDelta())
            if not event.pixelDelta().isNull()
            else QPointF(angle_delta) * 0.6
        )
        is_horizontal = modifiers & Qt.KeyboardModifier.ShiftModifier and not step.x()
        self.scroll_by(*((-step.y(), 0) if is_horizontal else (-step.x(), -step.y())))

    def event(self, event: QEvent) -> bool:
        pinch = Qt.NativeGestureType.ZoomNativeGesture
        if isinstance(event, QNativeGestureEvent) and event.gestureType() == pinch:
            self.zoom_by(1 + event.value(), event.position())
            return True
        return super().event(event)

    def _rerender_exact(self) -> None:
        self.pixmap_cache.allows_scaling = False
        self.update()

    def _reset_scene(self) -> None:
        previous_analysis, graph_analysis = self.scene.graph_analysis, self.editor.graph_analysis
        document = self.editor.document
        if not document.scene.is_current(graph_analysis):
            document.scene = Scene(graph_analysis)
        self.scene, self.highlights = document.scene, Highlights()
        self._colouring = None
        self.highlight_selection()
        if previous_analysis.graph is not graph_analysis.graph:
            saved_view = document.saved_views.get(graph_analysis.graph_id)
            self.set_view(ViewTransform(*saved_view)) if saved_view else self.fit_view()

    def _apply_update(self, update: GraphUpdate) -> None:
        self._is_auto_fit, self._colouring = False, None
        self.scene.update_nodes(update.changed_nodes)
        self.scene.move_nodes(update.moved_nodes)
        self.highlights = Highlights()
        self.highlight_selection()

    def _reveal_node(self, name: str) -> None:
        """Scroll node `name` into view, zooming in only if its text would be unreadable."""
        left, top, right, bottom = self.scene.get_box(name)
        visible_box, zoom = self.get_visible_box(), self.view.zoom
        far = (
            right < visible_box[0] - 800
            or left > visible_box[2] + 800
            or bottom < visible_box[1] - 400
            or top > visible_box[3] + 400
        )
        if far or zoom < _MIN_READABLE_ZOOM:
            self.centre_on(
                (left + right) / 2, (top + bottom) / 2, 1 if zoom < _MIN_READABLE_ZOOM else zoom
            )
            return
        x = min(max(visible_box[0], visible_box[0] + right + 176 - visible_box[2]), left - 24)
        y = min(max(visible_box[1], visible_box[1] + bottom + 48 - visible_box[3]), top - 24)
        if (x, y) != visible_box[:2]:
            self.set_view(ViewTransform(x, y, zoom))

    def _highlight_trace(self, names: Collection[str]) -> None:
        rows = self.highlights.traced_nodes = self.scene.get_node_rows(names)
        self.highlights.traced_wires = self.scene.find_attached_wires(rows, both_ends=True)
        self.update()
