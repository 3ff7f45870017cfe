"""A cache of rendered pixmaps, because copying pixels is much faster than drawing text."""

import math
from collections.abc import Callable, Hashable

from PySide6.QtCore import Qt
from PySide6.QtGui import QPainter, QPixmap

OVERHANG = 10  # How far arrowheads and badges extend beyond a drawing's size.
MAX_CACHE_PIXELS = 12_000_000


class PixmapCache:
    """Pixmaps by key, each with the scale at which it was rendered."""

    def __init__(self) -> None:
        self.allows_scaling = False  # While zooming, accept pixmaps of a similar scale.
        self._pixmaps: dict[Hashable, tuple[QPixmap, float]] = {}
        self._pixel_count = 0

    def clear(self) -> None:
        self._pixmaps.clear()
        self._pixel_count = 0

    def find_pixmap(self, key: Hashable, scale: float) -> tuple[QPixmap, float] | None:
        entry = self._pixmaps.get(key)
        is_usable = entry and (
            entry[1] == scale or (self.allows_scaling and 0.6 < entry[1] / scale < 1.7)
        )
        return entry if is_usable else None

    def render_pixmap(
        self,
        key: Hashable,
        scale: float,
        size: tuple[float, float],
        draw: Callable[[QPainter], None],
    ) -> tuple[QPixmap, float]:
        margin = math.ceil(OVERHANG * scale)
        width, height = (math.ceil(side * scale) + 2 * margin for side in size)
        if self._pixel_count > MAX_CACHE_PIXELS:
            self.clear()
        pixmap = QPixmap(width, height)
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.translate(margin, margin)
            painter.scale(scale, scale)
            draw(painter)
        self._pixel_count += width * height
        self._pixmaps[key] = pixmap, scale
        return pixmap, scale
