"""The read-only canvas of a comparison."""

from PySide6.QtCore import QEvent, QPointF, Qt, Signal
from PySide6.QtGui import (
    QMouseEvent,
    QNativeGestureEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QWidget

from haibal_gui.ui.canvas.pixmap_cache import PixmapCache
from haibal_gui.ui.canvas.text import MIN_DETAIL_ZOOM
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.panels.diff.drawing import GraphDrawing
from haibal_gui.ui.widgets import theme

_ZOOM_RANGE = (0.002, 4.0)
_FIT_MARGIN = 24


class ComparisonView(QWidget):
    """Shows one `GraphDrawing`. Dragging and the wheel scroll, and Ctrl with the wheel zooms."""

    node_clicked = Signal(str)
    node_activated = Signal(str)

    def __init__(self, drawing: GraphDrawing) -> None:
        super().__init__()
        self.drawing, self.view = drawing, ViewTransform(0, 0, 1)
        self.selected_name: str | None = None
        self._is_auto_fit, self._drag_position = True, QPointF()
        self._pixmap_cache, self._cached_theme = PixmapCache(), theme.get_current_theme()
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAccessibleName("Both models")
        self.setMinimumSize(320, 200)

    def set_drawing(self, drawing: GraphDrawing) -> None:
        if drawing is not self.drawing:
            self.drawing, self.selected_name = drawing, None
            self.fit_view()

    def fit_view(self) -> None:
        left, top, right, bottom = self.drawing.compute_bounds()
        width, height = self.width() - 2 * _FIT_MARGIN, self.height() - 2 * _FIT_MARGIN
        zoom = max(min(width / (right - left), height / (bottom - top), 1), _ZOOM_RANGE[0])
        self._centre_on((left + right) / 2, (top + bottom) / 2, zoom)
        self._is_auto_fit = True

    def reveal_node(self, name: str | None) -> None:
        """Select node `name`, and move the view unless the node is visible and legible."""
        self.selected_name = name
        self.update()
        if name is None:
            return
        left, top, right, bottom = box = self.drawing.scene.get_box(name)
        is_legible = self.view.zoom >= MIN_DETAIL_ZOOM
        visible_box = self.rect().toRectF().adjusted(*[_FIT_MARGIN] * 2, *[-_FIT_MARGIN] * 2)
        if not (is_legible and visible_box.contains(self.view.to_screen_rect(box))):
            zoom = self.view.zoom if is_legible else 1
            self._centre_on((left + right) / 2, (top + bottom) / 2, zoom)

    def zoom_by(self, factor: float, anchor: QPointF | None = None) -> None:
        anchor = self.rect().toRectF().center() if anchor is None else anchor
        x, y = self.view.to_scene(anchor)
        zoom = min(max(self.view.zoom * factor, _ZOOM_RANGE[0]), _ZOOM_RANGE[1])
        self._set_view(ViewTransform(x - anchor.x() / zoom, y - anchor.y() / zoom, zoom))

    def _centre_on(self, x: float, y: float, zoom: float) -> None:
        half_size = self.rect().toRectF().center() / zoom
        self._set_view(ViewTransform(x - half_size.x(), y - half_size.y(), zoom))

    def _scroll_by(self, offset: QPointF) -> None:
        self._set_view(ViewTransform(*self.view.to_scene(offset), self.view.zoom))

    def _set_view(self, view: ViewTransform) -> None:
        self.view, self._is_auto_fit = view, False
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if (colours := theme.get_current_theme()) is not self._cached_theme:
            self._pixmap_cache, self._cached_theme = PixmapCache(), colours
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.canvas)
            size = self.width(), self.height()
            self.drawing.paint_graph(
                painter, colours, self.view, size, self.selected_name, self._pixmap_cache
            )

    def resizeEvent(self, event: QResizeEvent) -> None:
        if self._is_auto_fit:
            self.fit_view()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._drag_position = event.position()
        if name := self.drawing.scene.find_node_at(*self.view.to_scene(event.position())):
            self.selected_name = name
            self.node_clicked.emit(name)
            self.update()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._scroll_by(self._drag_position - event.position())
        self._drag_position = event.position()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if name := self.drawing.scene.find_node_at(*self.view.to_scene(event.position())):
            self.node_activated.emit(name)

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.zoom_by(1.2 ** (event.angleDelta().y() / 120), event.position())
        elif event.pixelDelta().isNull():
            self._scroll_by(QPointF(event.angleDelta()) * -0.6)
        else:
            self._scroll_by(-QPointF(event.pixelDelta()))

    def event(self, event: QEvent) -> bool:
        pinch = Qt.NativeGestureType.ZoomNativeGesture
        if isinstance(event, QNativeGestureEvent) and event.gestureType() == pinch:
            self.zoom_by(1 + event.value(), event.position())
            return True
        return super().event(event)
