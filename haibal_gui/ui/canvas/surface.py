"""The drawing surface of one frame, in device pixels so that edges are sharp at any scale."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter
from shiboken6 import wrapInstance

from haibal_gui.core.progress import ProgressCallback
from haibal_gui.ui.canvas.pixmap_cache import MAX_CACHE_PIXELS, OVERHANG, PixmapCache
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.documents.geometry_table import FloatArray, IndexArray
from haibal_gui.ui.documents.scene import Scene
from haibal_gui.ui.widgets.theme import Theme

_BOX_BATCH_SIZE = 4096  # Per draw call, which holds the GIL.

DrawFunction = Callable[[float, float], None]


class Surface:
    """A painter with the scene, theme and view that it draws."""

    def __init__(
        self,
        painter: QPainter,
        scene: Scene,
        theme: Theme,
        view: ViewTransform,
        size: tuple[float, float],
        pixmap_cache: PixmapCache | None,
        progress: ProgressCallback,
    ) -> None:
        self.painter, self.scene, self.theme, self.view = painter, scene, theme, view
        self.size, self.pixmap_cache, self.progress = size, pixmap_cache, progress
        self.ratio = painter.device().devicePixelRatioF()
        self.scale = view.zoom * self.ratio
        self.origin: FloatArray = np.round(np.array([view.x, view.y]) * self.scale)
        self.visible_box = view.get_visible_box(*size)
        self.device_size = np.array(size) * self.ratio

    def to_pixels(self, points: FloatArray) -> FloatArray:
        return np.round(points * self.scale) - self.origin

    def get_pixel_boxes(self, rows: IndexArray) -> FloatArray:
        return self.to_pixels(self.scene.nodes.data[rows, :4].reshape(-1, 2, 2)).reshape(-1, 4)

    def fill_boxes(self, boxes: FloatArray, colour: QColor) -> None:
        """Fill many boxes in one call, straight from the array."""
        if not len(boxes):
            return
        rectangles = np.empty((len(boxes), 4))
        for axis in (0, 1):
            rectangles[:, axis] = boxes[:, axis]
            rectangles[:, axis + 2] = np.maximum(boxes[:, axis + 2] - boxes[:, axis], 1)
        for start in range(0, len(rectangles), _BOX_BATCH_SIZE):
            if start:
                self.progress(0, "")
            self.painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
            self.painter.setPen(Qt.PenStyle.NoPen)
            self.painter.setBrush(colour)
            batch = rectangles[start : start + _BOX_BATCH_SIZE]
            first: Any = wrapInstance(batch.ctypes.data, QRectF)
            self.painter.drawRects(first, len(batch))

    def prepare_drawing(
        self, scale: float, size: tuple[float, float], draw: Callable[..., None], *arguments: Any
    ) -> DrawFunction:
        """Return a function that runs `draw` with `arguments` at a pixel, magnified by `scale`."""
        painter, cache = self.painter, self.pixmap_cache
        if cache is None or size[0] * size[1] * scale * scale > MAX_CACHE_PIXELS / 8:
            return partial(self._draw_at, scale, draw, arguments)
        key = draw, arguments
        pixmap, cached_scale = cache.find_pixmap(key, scale) or cache.render_pixmap(
            key, scale, size, partial(_call_draw, draw, self.theme, arguments)
        )
        margin, draw_pixmap = math.ceil(OVERHANG * cached_scale), painter.drawPixmap
        if cached_scale == scale:
            return lambda x, y: draw_pixmap(int(x) - margin, int(y) - margin, pixmap)
        stretch = scale / cached_scale
        width, height, margin = (
            round(side * stretch) for side in (pixmap.width(), pixmap.height(), margin)
        )
        return lambda x, y: draw_pixmap(int(x) - margin, int(y) - margin, width, height, pixmap)

    def _draw_at(
        self,
        scale: float,
        draw: Callable[..., None],
        arguments: tuple[Any, ...],
        x: float,
        y: float,
    ) -> None:
        painter = self.painter
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.translate(x, y)
        painter.scale(scale, scale)
        draw(painter, self.theme, *arguments)
        painter.restore()


def _call_draw(
    draw: Callable[..., None], theme: Theme, arguments: tuple[Any, ...], painter: QPainter
) -> None:
    draw(painter, theme, *arguments)
