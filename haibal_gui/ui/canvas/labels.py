"""Place and draw stage captions, shape labels and status messages where they cover nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter

from haibal_gui.core.progress import iter_with_progress, scale_progress
from haibal_gui.layout.metrics import FONT_SIZE
from haibal_gui.ui.canvas.render_data import NodeDisplayData
from haibal_gui.ui.canvas.stage_painting import StageCaption
from haibal_gui.ui.canvas.surface import Surface
from haibal_gui.ui.canvas.text import (
    MIN_DETAIL_ZOOM,
    MIN_TEXT_PIXELS,
    draw_text,
    measure_text_width,
    truncate_text,
    wrap_text,
)
from haibal_gui.ui.documents import scene as layout
from haibal_gui.ui.documents.geometry_table import Box, IndexArray
from haibal_gui.ui.widgets.theme import Theme

MAX_MESSAGE_LENGTH = 32  # Longer ones are left to the tooltip, the inspector and Problems.
_MAX_OVERVIEW_NODE_COUNT = 100  # For shape labels among plain boxes.
_MIN_STAGE_LABEL_ZOOM = 0.45  # Below it, the captions of stages replace shape labels.
_CELL_PIXELS = 128
_MESSAGE_COLOURS = {layout.NODE_WARNING: "warning", layout.NODE_ERROR: "error"}

_Point = tuple[float, float]


class Label(NamedTuple):
    """Centred lines of text."""

    lines: tuple[str, ...]
    pixels: int
    colour: str = "text"  # The name of a theme colour.
    has_title: bool = False  # The first line is bold.

    def measure_size(self) -> _Point:
        widths = (
            measure_text_width(line, self.pixels, self.has_title and not index)
            for index, line in enumerate(self.lines)
        )
        return max(widths) + 4, (self.pixels + 2) * len(self.lines)


def draw_label(painter: QPainter, theme: Theme, label: Label) -> None:
    width, height = label.measure_size()
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(theme.canvas)
    painter.drawRoundedRect(QRectF(0, 0, width, height), 3, 3)
    for index, line in enumerate(label.lines):
        y, bold = (index + 0.5) * (label.pixels + 2) - 0.5, label.has_title and not index
        colour = getattr(theme, label.colour)
        draw_text(painter, line, (0, width), y, colour, pixels=label.pixels, bold=bold, align=0.5)


class OccupancyGrid:
    """A spatial hash of the boxes that are in use inside a region."""

    def __init__(self, size: Sequence[float], boxes: Iterable[Box] = ()) -> None:
        self._cells: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
        self._limits = [int(side // _CELL_PIXELS) + 4 for side in size]
        for box in boxes:
            self.add_box(box)

    def _iter_cells(self, box: Box) -> Iterator[tuple[int, int]]:
        left, top, right, bottom = [int(value // _CELL_PIXELS) for value in box]
        return product(
            range(max(left, -4), min(right, self._limits[0]) + 1),
            range(max(top, -4), min(bottom, self._limits[1]) + 1),
        )

    def add_box(self, box: Box) -> None:
        for cell in self._iter_cells(box):
            self._cells[cell].append(box)

    def is_free(self, box: Box) -> bool:
        left, top, right, bottom = box
        return not any(
            left < other[2] and other[0] < right and top < other[3] and other[1] < bottom
            for cell in self._iter_cells(box)
            for other in self._cells.get(cell, ())
        )


class LabelPainter:
    """Draws the labels of one frame in order of importance. One that finds no space is omitted."""

    def __init__(
        self, surface: Surface, rows: IndexArray, get_display_data: Callable[[int], NodeDisplayData]
    ) -> None:
        self._surface, self._rows, self._get_display_data = surface, rows, get_display_data
        self._is_detailed = surface.view.zoom >= MIN_DETAIL_ZOOM
        self._scale = surface.scale if self._is_detailed else surface.ratio
        self._occupancy = OccupancyGrid(surface.device_size.tolist())
        self._wires = OccupancyGrid(surface.device_size.tolist())

    def draw_labels(self, captions: list[StageCaption], draws_cards: bool) -> None:
        surface, rows = self._surface, self._rows
        for caption in captions:
            self._occupancy.add_box(caption.box)
        for caption in captions:
            self._draw_caption(caption)
        if (captions and surface.view.zoom < _MIN_STAGE_LABEL_ZOOM) or (
            not draws_cards and len(rows) > _MAX_OVERVIEW_NODE_COUNT
        ):
            return
        if not (self._is_detailed or surface.scene.nodes.data[rows, layout.HAS_NEW_SHAPE].any()):
            return
        boxes = dict(zip(rows.tolist(), surface.get_pixel_boxes(rows).tolist(), strict=True))
        self._occupancy = OccupancyGrid(surface.device_size.tolist(), boxes.values())
        self._add_wires()
        data = surface.scene.nodes.data[rows]
        is_new = data[:, layout.HAS_NEW_SHAPE] == 1
        is_layer = data[:, layout.SHAPE] == layout.LAYER
        progress = scale_progress(surface.progress, 0.7, 1)
        for row in iter_with_progress(rows[is_new & is_layer].tolist(), progress):
            self._draw_shapes(row, boxes[row], is_essential=self._is_detailed or not captions)
        if self._is_detailed:
            for row in rows[data[:, layout.STATE] != layout.NODE_OK].tolist():
                self._draw_message(row, boxes[row])
            for row in iter_with_progress(rows[~is_new & is_layer].tolist(), progress):
                self._draw_shapes(row, boxes[row], is_essential=False)

    def _add_wires(self) -> None:
        """Record the segments of the wires that turn. Labels lie beside straight ones anyway."""
        surface, wires = self._surface, self._surface.scene.wires
        rows = wires.find_intersecting_rows(surface.visible_box)
        rows = rows[(wires.data[rows, :2] < wires.data[rows, 2:4]).all(axis=1)]
        corners = surface.to_pixels(surface.scene.get_wire_corners(rows))
        starts, ends = corners[:, :-1].reshape(-1, 2), corners[:, 1:].reshape(-1, 2)
        segments = np.hstack([np.minimum(starts, ends) - 1, np.maximum(starts, ends) + 1])
        for box in segments[(starts != ends).any(axis=1)].tolist():
            self._wires.add_box(box)

    def _try_draw(
        self,
        label: Label,
        scale: float,
        anchor: _Point,
        alignment: _Point,
        covers_wires: bool = False,
    ) -> bool:
        """Draw `label` if it covers nothing. `alignment` is the point of it that is at `anchor`."""
        width, height = size = label.measure_size()
        left = round(anchor[0] - alignment[0] * width * scale)
        top = round(anchor[1] - alignment[1] * height * scale)
        box = left, top, left + width * scale, top + height * scale
        if is_free := self._occupancy.is_free(box) and (covers_wires or self._wires.is_free(box)):
            self._occupancy.add_box(box)
            self._surface.prepare_drawing(scale, size, draw_label, label)(left, top)
        return is_free

    def _draw_caption(self, caption: StageCaption) -> None:
        ratio, (left, top, right, _) = self._surface.ratio, caption.box
        title, shape = truncate_text(caption.title, 40), truncate_text(caption.shape, 40)
        width = (right - left) / ratio + 64 * self._surface.view.zoom
        candidates = [
            Label((title, shape), pixels, has_title=True) for pixels in (13, 12, 11, 10, 9)
        ]
        candidates = [label for label in candidates if label.measure_size()[0] <= width]
        wrapped = wrap_text(shape, width - 4, MIN_TEXT_PIXELS, 2, "(?=×)")
        candidates.append(Label((title, *wrapped), MIN_TEXT_PIXELS, has_title=True))
        anchor, alignment = ((left + right) / 2, top - 3 * ratio), (0.5, 1.0)
        if not self._surface.scene.is_vertical:
            candidates = [Label((f"{title}   {shape}",), size, has_title=True) for size in (13, 9)]
            anchor, alignment = (left, top - ratio), (0, 1)
        if any(self._try_draw(label, ratio, anchor, alignment) for label in candidates):
            return
        label, below = candidates[-1], (anchor[0], caption.box[3] + 3 * ratio)
        is_drawn = self._try_draw(label, ratio, below, (alignment[0], 0))
        if not is_drawn and caption.box[3] - top > 4 * label.measure_size()[1] * ratio:
            # The bands are too close together, so the caption covers a corner of its own.
            self._surface.prepare_drawing(ratio, label.measure_size(), draw_label, label)(left, top)

    def _draw_shapes(self, row: int, box: Box, is_essential: bool) -> None:
        """Draw the node's output shapes on their wires. An essential one may move or shorten."""
        data, scale = self._get_display_data(row), self._surface.scale
        geometry, is_new = (
            data.render_data.geometry,
            self._surface.scene.nodes.data[row, layout.HAS_NEW_SHAPE],
        )
        others: list[tuple[_Point, _Point]]
        anchors: list[tuple[_Point, _Point]]
        sign, backward = (-1, 1) if geometry.is_flipped else (1, 0)
        for port, text, short_text in zip(
            geometry.outputs, data.labels, data.short_labels, strict=False
        ):
            offset_x, offset_y = geometry.get_port_offset(port.y, True)
            x, y = box[0] + offset_x * scale, box[1] + offset_y * scale
            short_text = truncate_text(short_text, 40)
            if self._is_detailed:
                colour = "text" if is_new else "muted"
                labels = [Label((truncate_text(text, 60),), FONT_SIZE, colour)]
                if is_essential:
                    lines = wrap_text(text, 150, FONT_SIZE, 2, r"(?<=, )|(?<=\] )")
                    labels += [Label(lines, FONT_SIZE), Label((short_text,), FONT_SIZE)]
            else:
                sizes = (
                    (10, MIN_TEXT_PIXELS) if self._surface.view.zoom > 0.5 else (MIN_TEXT_PIXELS,)
                )
                labels = [Label((short_text,), pixels) for pixels in sizes]
            if geometry.is_vertical:
                y += sign * (4 + 2 * data.render_data.is_instance) * scale + sign
                gap = 6 * self._scale
                anchors = [((x + gap, y), (0, backward)), ((x - gap, y), (1, backward))]
                others = [
                    ((box[2] + 6, y), (0, 1 - backward)),
                    ((box[0] - 4, y), (1, 1 - backward)),
                ]
            else:
                anchors = [((x + sign * 6 * scale, y - 2 * self._scale), (backward, 1))]
                middle = (box[0] + box[2]) / 2
                others = [((middle, box[3] + 4), (0.5, 0)), ((middle, box[1] - 2), (0.5, 1))]
            candidates = [(*each, False) for each in product(labels[:1], anchors)]
            if is_essential:
                candidates += [(*each, False) for each in product(labels[1:], anchors)]
                candidates += product(labels, others, [False])
                candidates += product(labels, anchors + others, [True])
            for label, (anchor, alignment), covers_wires in candidates:
                if self._try_draw(label, self._scale, anchor, alignment, covers_wires):
                    break

    def _draw_message(self, row: int, box: Box) -> None:
        data, gap = self._get_display_data(row), 6 * self._scale
        if 0 < len(data.message) <= MAX_MESSAGE_LENGTH:
            colour = _MESSAGE_COLOURS.get(data.render_data.state, "muted")
            label = Label((data.message,), FONT_SIZE, colour)
            below = (box[0], box[3] + gap), (0, 0)
            beside = (box[2] + gap, (box[1] + box[3]) / 2), (0, 0.5)
            anchor = beside if self._surface.scene.is_vertical else below
            self._try_draw(label, self._scale, *anchor)
