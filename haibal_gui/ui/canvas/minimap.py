"""An overview of the graph, shown in a corner while part of the graph is outside the view."""

from PySide6.QtCore import QPointF, QRectF, Qt, QTimer
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap
from PySide6.QtWidgets import QWidget

from haibal_gui.editing.placement import contains_box
from haibal_gui.ui.canvas.painter import Highlights, SceneRenderer
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.widgets import theme

_WIDTH, _HEIGHT, _INSET = 168, 108, 10
_REDRAW_MS, _NEXT_FRAME_MS = 200, 60
_MAX_SYNC_NODE_COUNT = 2000


class Minimap(QWidget):
    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas)
        self.setObjectName("minimap")
        self.setFixedSize(_WIDTH, _HEIGHT)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.is_enabled = True
        self._canvas, self._pixmap = canvas, QPixmap()
        self._bounds: Box | None = None
        self._view = ViewTransform(0, 0, 1)
        # A redraw visits every node, so debounce it.
        self._redraw_timer = QTimer(self, singleShot=True)
        self._redraw_timer.timeout.connect(self.invalidate_pixmap)
        canvas.view_changed.connect(self.update_position)
        canvas.editor.graph_reset.connect(self._schedule_redraw)
        canvas.editor.graph_changed.connect(lambda: self._redraw_timer.start(_REDRAW_MS))
        self.hide()

    def _schedule_redraw(self) -> None:
        """Redraw now, or after the canvas's next frame if the graph is large."""
        self._redraw_timer.start(_NEXT_FRAME_MS) if len(
            self._canvas.scene.rows
        ) > _MAX_SYNC_NODE_COUNT else self.invalidate_pixmap()

    def invalidate_pixmap(self) -> None:
        self._bounds, self._pixmap = self._canvas.scene.compute_bounds(), QPixmap()
        self.update_position()

    def update_position(self) -> None:
        canvas, bounds = self._canvas, self._bounds
        self.move(canvas.width() - _WIDTH - _INSET, canvas.height() - _HEIGHT - _INSET)
        # On a short canvas the minimap would cover too much.
        useful = bounds is not None and not contains_box(canvas.get_visible_box(), bounds)
        self.setVisible(self.is_enabled and useful and canvas.height() > 4.5 * _HEIGHT)
        self.update()

    def _render_pixmap(self, bounds: Box) -> None:
        left, top, right, bottom = bounds
        zoom = min((_WIDTH - 16) / (right - left), (_HEIGHT - 16) / (bottom - top), 0.1)
        self._view = ViewTransform(
            (left + right - _WIDTH / zoom) / 2, (top + bottom - _HEIGHT / zoom) / 2, zoom
        )
        ratio, colours, scene = (
            self.devicePixelRatioF(),
            theme.get_current_theme(),
            self._canvas.scene,
        )
        self._pixmap = QPixmap(self.size() * ratio)
        self._pixmap.setDevicePixelRatio(ratio)
        self._pixmap.fill(colours.panel)
        with QPainter(self._pixmap) as painter:
            SceneRenderer(
                painter, scene, colours, self._view, (_WIDTH, _HEIGHT), scene.graph_analysis
            ).paint_scene(Highlights(), has_text=False)

    def paintEvent(self, event: QPaintEvent) -> None:
        if self._pixmap.isNull() and self._bounds:
            self._render_pixmap(self._bounds)
        colours, border = (
            theme.get_current_theme(),
            QRectF(self.rect()).adjusted(0.5, 0.5, -0.5, -0.5),
        )
        fill_colour = QColor(colours.accent)
        fill_colour.setAlphaF(0.12)
        with QPainter(self) as painter:
            painter.drawPixmap(QPointF(), self._pixmap)
            painter.setPen(QPen(colours.outline, 1))
            painter.drawRect(border)
            painter.setPen(QPen(colours.accent, 1))
            painter.setBrush(fill_colour)
            painter.drawRect(
                self._view.to_screen_rect(self._canvas.get_visible_box()).intersected(border)
            )

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._canvas.centre_on(*self._view.to_scene(event.position()), self._canvas.view.zoom)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons():
            self.mousePressEvent(event)
