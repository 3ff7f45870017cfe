"""Export a diagram as a PNG snippet or as SVG, without a display."""

import math
from pathlib import Path

import numpy as np
from PySide6.QtCore import QBuffer, QRect, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QFontMetrics, QImage, QPainter, QPen
from PySide6.QtSvg import QSvgGenerator

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.exports import ExportRequest
from haibal_gui.core.errors import FileError
from haibal_gui.core.progress import ProgressCallback, ignore_progress, scale_progress
from haibal_gui.core.text_format import format_list
from haibal_gui.editing.placement import place_unpositioned_nodes
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import atomic_write, diagram_json, png_snippets, referenced_files
from haibal_gui.ui.canvas.bounds import compute_painted_bounds
from haibal_gui.ui.canvas.painter import MIN_CARD_ZOOM, Highlights, SceneRenderer
from haibal_gui.ui.canvas.text import get_font, measure_text_width
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.documents.scene import Scene
from haibal_gui.ui.widgets import theme
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.temporary_files import persist_unsaved_arrays

_MARGIN = 24
_BADGE_TEXT = "haibal-gui snippet"
_MAX_IMAGE_PIXELS = 16_000_000
_MAX_SIDE_PIXELS = 16_000


def _build_scene(
    analysis: Analysis, progress: ProgressCallback = ignore_progress
) -> tuple[Scene, Box]:
    place_unpositioned_nodes(analysis, scale_progress(progress, 0, 0))
    scene = Scene(analysis.top)
    left, top, right, bottom = compute_painted_bounds(scene, analysis.top)
    return scene, (
        left - _MARGIN,
        top - _MARGIN,
        max(right, left + 120) + _MARGIN,
        bottom + _MARGIN,
    )


def render_thumbnail(analysis: Analysis, size: QSize, colours: theme.Theme, ratio: float) -> QImage:
    scene, (left, top, right, bottom) = _build_scene(analysis)
    zoom = min(size.width() / (right - left), size.height() / (bottom - top))
    x, y = (left + right - size.width() / zoom) / 2, (top + bottom - size.height() / zoom) / 2
    image = QImage(size * ratio, QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(ratio)
    image.fill(colours.canvas)
    with QPainter(image) as painter:
        image_size = size.width(), size.height()
        SceneRenderer(
            painter, scene, colours, ViewTransform(x, y, zoom), image_size, analysis.top
        ).paint_scene(Highlights(), has_text=False)
    return image


def render_snippet(
    analysis: Analysis, directory: Path | None = None, progress: ProgressCallback = ignore_progress
) -> bytes:
    """Return a PNG image with the diagram embedded. References are relative to `directory`."""
    scene, (left, top, right, bottom) = _build_scene(analysis, progress)
    colours, width, height = theme.load_theme("light"), right - left, bottom - top + _MARGIN
    zoom = min(
        1.5, math.sqrt(_MAX_IMAGE_PIXELS / (width * height)), _MAX_SIDE_PIXELS / max(width, height)
    )
    if zoom < MIN_CARD_ZOOM:  # Nodes will be plain boxes, which gain nothing from many pixels.
        zoom /= 2
    # The border and the badge keep their size however small the diagram is drawn.
    unit = max(zoom, 1)
    head = math.ceil(_MARGIN * unit)
    size = max(math.ceil(width * zoom), 160), math.ceil((bottom - top) * zoom) + head
    # Unlike Qt, numpy lets other threads run while it fills this much memory.
    pixels = np.full(size[::-1], colours.canvas.rgb(), np.uint32)
    image = QImage(pixels.data, *size, QImage.Format.Format_RGB32)
    with QPainter(image) as painter:
        view = ViewTransform(left, top - head / zoom, zoom)
        painting = SceneRenderer(
            painter, scene, colours, view, size, analysis.top, progress=progress
        )
        painting.paint_scene(Highlights())
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
        painter.scale(unit, unit)
        _draw_border(painter, QRectF(0, 0, size[0] / unit, size[1] / unit), colours)
    progress(1, "")
    for x, pixel in enumerate(png_snippets.MARKER_PIXELS):
        image.setPixelColor(x, 0, QColor(*pixel))
    return png_snippets.embed_diagram(
        encode_png(image), diagram_json.to_text(_strip_external_paths(analysis.diagram, directory))
    )


def encode_png(image: QImage) -> bytes:
    buffer = QBuffer()
    # Unlike QImageWriter, this lets other threads run. Light compression is three times as fast.
    image.save(buffer, "PNG", 70)  # type: ignore[call-overload]
    return bytes(buffer.data().data())


def _strip_external_paths(diagram: Diagram, directory: Path | None) -> Diagram:
    """Return `diagram` without file references to paths outside `directory`, for sharing."""
    moved = referenced_files.rebase_references(diagram, directory or diagram.directory)

    def strip_directory(reference: str) -> str:
        path = Path(reference)
        return path.name if path.is_absolute() or ".." in path.parts else reference

    return referenced_files.map_references(moved, strip_directory)


def _draw_border(painter: QPainter, box: QRectF, colours: theme.Theme) -> None:
    painter.setPen(QPen(colours.accent, 2, Qt.PenStyle.DashLine))
    painter.setBrush(Qt.BrushStyle.NoBrush)
    painter.drawRect(box.adjusted(1, 1, -1, -1))
    badge = QRectF(0, 0, measure_text_width(_BADGE_TEXT, 11, True) + 18, 20)
    painter.fillRect(badge, colours.accent)
    painter.setFont(get_font(11, True))
    painter.setPen(colours.on_accent)
    painter.drawText(badge, Qt.AlignmentFlag.AlignCenter, _BADGE_TEXT)


class _ChunkedSvgWriter:
    """Generates SVG in chunks, because Qt holds the GIL while it serializes a document."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._size, self.painter, self.chunks = size, QPainter(), list[bytes]()

    def begin_chunk(self) -> None:
        self._buffer, self._generator = QBuffer(), QSvgGenerator()
        svg = self._generator
        svg.setOutputDevice(self._buffer)
        svg.setResolution(96)
        svg.setSize(QSize(*self._size))
        svg.setViewBox(QRect(0, 0, *self._size))
        svg.setTitle("haibal-gui diagram")
        svg.setDescription("The layers of a neural network, with their shapes")
        self.painter.begin(svg)

    def end_chunk(self) -> None:
        self.painter.end()
        head, end_of_head, content = bytes(self._buffer.data().data()).partition(b"</defs>")
        self.chunks += [] if self.chunks else [head + end_of_head]
        self.chunks.append(content.rpartition(b"</svg>")[0])


def render_svg(analysis: Analysis, progress: ProgressCallback = ignore_progress) -> list[bytes]:
    """Return the diagram's SVG file as a list of chunks."""
    scene, (left, top, right, bottom) = _build_scene(analysis, progress)
    colours, size = theme.load_theme("light"), (math.ceil(right - left), math.ceil(bottom - top))
    svg, view = _ChunkedSvgWriter(size), ViewTransform(left, top, 1)

    def flush_chunk(fraction: float, description: str) -> None:
        progress(fraction, description)
        svg.end_chunk()
        svg.begin_chunk()

    svg.begin_chunk()
    try:
        svg.painter.fillRect(0, 0, *size, colours.canvas)
        painting = SceneRenderer(
            svg.painter, scene, colours, view, size, analysis.top, progress=flush_chunk
        )
        painting.paint_scene(Highlights())
    finally:
        svg.end_chunk()
    return [*svg.chunks, b"</svg>\n"]


def list_weight_file_notices(diagram: Diagram) -> list[str]:
    names = [file.name for file in referenced_files.list_referenced_files(diagram)]
    return (
        [f"The snippet refers to {format_list(names)}, which it does not contain."] if names else []
    )


def require_font(path: Path) -> None:
    if not QFontMetrics(get_font(11)).inFont("A"):
        raise FileError(
            f"{path} would have no text, as this machine has no font. "
            "On Debian or Ubuntu: sudo apt install fonts-dejavu-core"
        )


def export_svg(request: ExportRequest) -> list[str]:
    require_font(request.path)
    pieces = render_svg(request.analysis, request.progress)
    with (
        atomic_write.replace_atomically(request.path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.writelines(pieces)
    return []


def export_png(request: ExportRequest) -> list[str]:
    analysis, path, progress = request.analysis, request.path, request.progress
    require_font(path)
    real_path = referenced_files.resolve_file_link(path)
    exported_diagram = persist_unsaved_arrays(analysis.diagram, real_path)
    if referenced_files.list_referenced_files(
        exported_diagram
    ) != referenced_files.list_referenced_files(analysis.diagram):
        analysis = analyze_diagram(exported_diagram, analysis.size_overrides)
    png = render_snippet(analysis, real_path.parent, progress)
    progress(1, "")
    atomic_write.write_bytes(path, png)
    return list_weight_file_notices(analysis.diagram)
