"""A comparison as a PNG or SVG file: its summary, its changed graphs and the list of changes."""

import math
from pathlib import Path

from PySide6.QtCore import QBuffer, QPointF, QRect, QRectF, QSize
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgGenerator

from haibal_gui.core.errors import FileError
from haibal_gui.core.node_paths import format_path
from haibal_gui.diffing.merged_graph import iter_changed_graphs
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.rows import DiffSection, list_sections, list_totals, summarize_changes
from haibal_gui.serialization import atomic_write, referenced_files
from haibal_gui.ui.canvas.image_export import encode_png, require_font
from haibal_gui.ui.canvas.text import get_font, measure_text_width
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.panels.diff.change_list import ROW_HEIGHT, flatten_sections, paint_row
from haibal_gui.ui.panels.diff.drawing import GraphDrawing
from haibal_gui.ui.widgets import theme

_MARGIN = 24
_HEADER_HEIGHT = 96
_LIST_WIDTH = 520
_MAX_ROWS_PER_SECTION = 20
_MAX_GRAPH_COUNT = 8
_MAX_GRAPH_PIXELS = 4000  # For each side. A larger graph is drawn smaller.
_MAX_IMAGE_PIXELS = 32_000_000


class _ComparisonPage:
    """The layout of the image: a header, and below it the list beside a column of graphs."""

    def __init__(self, diff: ModelDiff, title: str) -> None:
        totals = "     ".join(f"{label}: {text}" for label, text in list_totals(diff))
        self._header = [
            (title, 16, True),
            (summarize_changes(diff), 13, False),
            (totals, 13, False),
        ]
        self._rows = []
        for name, rows in list_sections(diff):
            self._rows += flatten_sections([DiffSection(name, rows)])[: _MAX_ROWS_PER_SECTION + 1]
            if omitted_count := len(rows[_MAX_ROWS_PER_SECTION:]):
                self._rows.append(f"… and {omitted_count:,} more")
        self._graphs: list[tuple[GraphDrawing, ViewTransform, QRectF]] = []
        x, y = _LIST_WIDTH * bool(self._rows), float(_HEADER_HEIGHT)
        for path, graph_diff in list(iter_changed_graphs(diff))[:_MAX_GRAPH_COUNT]:
            drawing = GraphDrawing(diff, path, graph_diff)
            left, top, right, bottom = drawing.compute_bounds()
            zoom = min(1, _MAX_GRAPH_PIXELS / max(right - left, bottom - top))
            view = ViewTransform(left - _MARGIN / zoom, top - 2 * _MARGIN / zoom, zoom)
            width, height = (right - left) * zoom + 2 * _MARGIN, (bottom - top) * zoom + 3 * _MARGIN
            self._graphs.append((drawing, view, QRectF(x, y, width, math.ceil(height))))
            y += math.ceil(height)
        widths = [measure_text_width(*line) + _MARGIN for line in self._header]
        self.size = QSize(
            math.ceil(max(*widths, *(box.right() for _, _, box in self._graphs))),
            math.ceil(max(y, _HEADER_HEIGHT + len(self._rows) * ROW_HEIGHT + _MARGIN)),
        )

    def paint_page(self, painter: QPainter) -> None:
        colours, width, height = theme.load_theme("light"), self.size.width(), self.size.height()
        painter.fillRect(0, 0, width, height, colours.canvas)
        for drawing, view, box in self._graphs:
            painter.save()
            painter.translate(box.topLeft())
            drawing.paint_graph(painter, colours, view, (box.width(), box.height()))
            painter.restore()
            painter.fillRect(QRectF(0, box.top(), width, 1), colours.border)
            if drawing.path:
                caption = (
                    f"{drawing.graph.diff.new.analysis.graph_id}, in {format_path(drawing.path)}"
                )
                paint_row(painter, colours, QRectF(box.x(), box.y() - 8, width, 0), caption)
        if self._rows:
            painter.fillRect(0, _HEADER_HEIGHT + 1, _LIST_WIDTH, height, colours.panel)
            painter.fillRect(_LIST_WIDTH, _HEADER_HEIGHT, 1, height, colours.border)
        for index, row in enumerate(self._rows):
            box = QRectF(0, _HEADER_HEIGHT + index * ROW_HEIGHT, _LIST_WIDTH, ROW_HEIGHT)
            paint_row(painter, colours, box, row)
        painter.fillRect(0, 0, width, _HEADER_HEIGHT, colours.panel)
        for index, (text, pixels, is_bold) in enumerate(self._header):
            painter.setPen(colours.muted if index == 2 else colours.text)
            painter.setFont(get_font(pixels, is_bold))
            painter.drawText(QPointF(_MARGIN / 2, 30 + 24 * index), text)


def write_comparison_image(diff: ModelDiff, title: str, path: Path) -> None:
    """Write the comparison to `path`, whose extension selects PNG or SVG."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise FileError(f"{path} is not an image file name. End it with .png or .svg.")
    require_font(path)
    for analysis in (diff.old, diff.new):
        referenced_files.check_overwrite_allowed(analysis.diagram, path)
    page = _ComparisonPage(diff, title)
    render = _render_svg if path.suffix.lower() == ".svg" else _render_png
    atomic_write.write_bytes(path, render(page))


def _render_png(page: _ComparisonPage) -> bytes:
    ratio = min(1.5, math.sqrt(_MAX_IMAGE_PIXELS / (page.size.width() * page.size.height())))
    image = QImage(page.size * ratio, QImage.Format.Format_RGB32)
    with QPainter(image) as painter:
        painter.scale(ratio, ratio)
        page.paint_page(painter)
    return encode_png(image)


def _render_svg(page: _ComparisonPage) -> bytes:
    buffer, generator = QBuffer(), QSvgGenerator()
    generator.setOutputDevice(buffer)
    generator.setResolution(96)
    generator.setSize(page.size)
    generator.setViewBox(QRect(0, 0, page.size.width(), page.size.height()))
    generator.setTitle("haibal-gui comparison")
    with QPainter(generator) as painter:
        page.paint_page(painter)
    return bytes(buffer.data().data())
