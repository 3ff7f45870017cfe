"""Previews of a dataset's samples: images and signals as thumbnails, features as a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QPointF, QSize, Qt
from PySide6.QtGui import QIcon, QImage, QPainter, QPixmap
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QStackedWidget

from haibal_gui.runtime.training.fields import Field
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.ui.panels.arrays.series_plot import get_series_colour
from haibal_gui.ui.panels.training.tables import TextTable
from haibal_gui.ui.widgets.controls import escape_tooltip

MAX_SAMPLE_COUNT = 48
_MAX_TABLE_COLUMN_COUNT = 32
_MAX_CHANNEL_COUNT = 8
_THUMBNAIL_PX = 56


class Samples(NamedTuple):
    """Some samples of one Input, reduced to the resolution of a preview."""

    rows: Array
    values: Array
    captions: Sequence[str]
    column_names: Sequence[str]


def read_samples(field: Field, rows: Array, captions: Sequence[str]) -> Samples:
    """Read `rows` of `field`. This accesses files, so call it on a worker thread."""
    steps = [slice(None, None, max(size // (4 * _THUMBNAIL_PX), 1)) for size in field.sample_shape]
    values = [field.read_rows(rows[i : i + 1])[0][tuple(steps)] for i in range(len(rows))]
    return Samples(rows, np.array(values, np.float64), captions, field.names)


class SampleView(QStackedWidget):
    """Shows `Samples` in the form that suits their shape."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: Samples | None = None
        self.table, self.thumbnails = TextTable("Samples", 2), QListWidget()
        thumbnails = self.thumbnails
        thumbnails.setAccessibleName("Samples")
        thumbnails.setViewMode(QListWidget.ViewMode.IconMode)
        thumbnails.setMovement(QListWidget.Movement.Static)
        thumbnails.setResizeMode(QListWidget.ResizeMode.Adjust)
        thumbnails.setSelectionMode(QListWidget.SelectionMode.NoSelection)
        thumbnails.setIconSize(QSize(_THUMBNAIL_PX, _THUMBNAIL_PX))
        thumbnails.setGridSize(QSize(_THUMBNAIL_PX + 16, _THUMBNAIL_PX + 26))
        self.addWidget(thumbnails)
        self.addWidget(self.table)

    def show_samples(self, samples: Samples | None) -> None:
        self.samples = samples
        self.thumbnails.clear()
        self.setCurrentWidget(self.thumbnails)
        if samples is None or not len(samples.rows):
            return
        entries = zip(samples.rows, samples.captions, samples.values, strict=True)
        if (size := samples.values[0].size) <= _MAX_TABLE_COLUMN_COUNT:
            names = samples.column_names if len(samples.column_names) == size else range(size)
            self.table.table_model.set_rows(
                ["Row", "Target", *map(str, names)],
                [[str(row), text, *(f"{x:.4g}" for x in xs.ravel())] for row, text, xs in entries],
            )
            self.setCurrentWidget(self.table)
            return
        finite = np.nan_to_num(samples.values, nan=0, posinf=0, neginf=0)
        scaled = (finite - finite.min()) / (np.ptp(finite) or 1)  # One scale for all samples.
        for row, caption, sample in zip(samples.rows, samples.captions, scaled, strict=True):
            item = QListWidgetItem(QIcon(_draw_thumbnail(sample)), caption, self.thumbnails)
            item.setToolTip(escape_tooltip(f"Row {row}: {caption}"))


def _draw_thumbnail(sample: Array) -> QPixmap:
    """Draw `sample`, whose values are from 0 to 1, at twice the displayed size."""
    side = 2 * _THUMBNAIL_PX
    if sample.ndim == 1 or (sample.ndim == 2 and sample.shape[1] <= min(4, len(sample) // 4)):
        pixmap, channels = QPixmap(side, side), sample.reshape(len(sample), -1).T
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for index, channel in enumerate(channels):
                painter.setPen(get_series_colour(index))
                points = zip(np.linspace(0, side, len(channel)), (1 - channel) * side, strict=True)
                painter.drawPolyline([QPointF(x, y) for x, y in points])
        return pixmap
    while sample.ndim > 3:
        sample = sample[len(sample) // 2]
    pixels = np.atleast_3d(sample)
    if pixels.shape[0] in (1, 3) and pixels.shape[2] > _MAX_CHANNEL_COUNT:  # Channels first.
        pixels = np.moveaxis(pixels, 0, 2)
    pixels = pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., [0, 0, 0]]
    height, width, _ = pixels.shape
    content = (pixels * 255).astype(np.uint8).tobytes()
    image = QImage(content, width, height, 3 * width, QImage.Format.Format_RGB888)
    return QPixmap.fromImage(image.copy().scaled(side, side))
