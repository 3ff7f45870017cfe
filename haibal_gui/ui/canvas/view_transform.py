"""Conversion between scene and screen coordinates."""

from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF

from haibal_gui.ui.documents.geometry_table import Box


class ViewTransform(NamedTuple):
    """A zoom factor and the scene position (`x`, `y`) of the top left corner of the screen."""

    x: float
    y: float
    zoom: float

    def to_scene(self, point: QPointF) -> tuple[float, float]:
        return self.x + point.x() / self.zoom, self.y + point.y() / self.zoom

    def to_screen(self, x: float, y: float) -> QPointF:
        return QPointF((x - self.x) * self.zoom, (y - self.y) * self.zoom)

    def to_screen_rect(self, box: Box) -> QRectF:
        return QRectF(self.to_screen(*box[:2]), self.to_screen(*box[2:]))

    def get_visible_box(self, width: float, height: float) -> Box:
        return self.x, self.y, self.x + width / self.zoom, self.y + height / self.zoom
