"""Draw wires, their junction dots, and the arrows that link nodes."""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise

import numpy as np
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from haibal_gui.ui.canvas.surface import Surface
from haibal_gui.ui.documents import scene as layout
from haibal_gui.ui.documents.geometry_table import FloatArray, IndexArray
from haibal_gui.ui.widgets.theme import blend_colours

LINK_ARROW_HEIGHT = 32  # How far a link arrow extends beside its nodes.
_MAX_PATHS = 300
_MAX_ANTIALIASED_ARROWS = 40
_MAX_JUNCTION_WIRES = 32  # For each output.
_CLIP_MARGIN_PIXELS = 64  # Wires are clipped this far outside the view.
_MERGE_COLOUR = layout.COLOUR_CATEGORIES.index("Merging")

_Path = tuple[tuple[float, float], ...]


def draw_wires(surface: Surface, draws_cards: bool) -> None:
    theme, scene = surface.theme, surface.scene
    rows = scene.wires.find_intersecting_rows(surface.visible_box)
    states = scene.wires.data[rows, layout.WIRE_STATE]
    colour = theme.wire if surface.scale > 0.3 else blend_colours(theme.canvas, theme.wire, 0.6)
    draw_solid_wires(surface, rows[states == layout.WIRE_EMPTY], theme.outline, 1.2)
    valid = rows[states == layout.WIRE_VALID]
    if draws_cards:
        # A skip connection branches from an output and ends at a merge.
        sources, targets = scene.wires.data.T[layout.SOURCE : layout.TARGET + 1]
        wire_counts = np.bincount(
            sources[sources >= 0].astype(np.intp), minlength=len(scene.nodes.data)
        )
        is_skip = wire_counts[sources[valid].astype(np.intp)] > 1
        is_skip &= scene.nodes.data[targets[valid].astype(np.intp), layout.COLOUR] == _MERGE_COLOUR
        draw_solid_wires(surface, valid[is_skip], theme.get_category_colour("Merging"), 1.6)
        valid = valid[~is_skip]
    draw_solid_wires(surface, valid, colour, 1.6)
    # A masked wire is a double line.
    masked = rows[states == layout.WIRE_MASKED]
    draw_solid_wires(surface, masked, colour, 4 if surface.scale > 0.7 else 1.6)
    if surface.scale > 0.7:
        draw_solid_wires(surface, masked, theme.canvas, 1.2 if round(4 * surface.scale) % 2 else 2)
    broken = rows[states == layout.WIRE_BROKEN]
    if draws_cards and len(broken) <= _MAX_PATHS:
        _draw_dashed_wires(surface, broken, theme.error)
    else:
        draw_solid_wires(surface, broken, theme.error, 2)
    if draws_cards:
        rows = rows[states != layout.WIRE_BROKEN]
        _draw_junctions(surface, rows[wire_counts[sources[rows].astype(np.intp)] > 1], colour)


def draw_solid_wires(surface: Surface, rows: IndexArray, colour: QColor, width: float) -> None:
    """Draw the wires `rows`. Axis-aligned segments are filled as boxes, which is faster."""
    for group in surface.scene.partition_wires(rows):
        _fill_wire_segments(surface, group, colour, width)


def _fill_wire_segments(surface: Surface, rows: IndexArray, colour: QColor, width: float) -> None:
    thickness, far = (
        max(round(width * surface.scale), 1),
        surface.device_size.max() + _CLIP_MARGIN_PIXELS,
    )
    # Each array has a row for x or y of every wire, since numpy is slow along short axes.
    corners = surface.scene.get_wire_corners(rows).transpose(1, 2, 0) * surface.scale
    np.round(corners, out=corners)
    corners -= surface.origin[:, np.newaxis]
    np.clip(corners, -_CLIP_MARGIN_PIXELS, far, out=corners)
    axis = int(surface.scene.is_vertical)
    x, y = corners[:, axis], corners[:, 1 - axis]
    top, left, right = _merge_segments(y[::2], x[::2], x[1::2])
    column, high, low = _merge_segments(x[1:-1:2], y[1:-1:2], y[2::2])
    boxes = np.hstack([[left, top, right, top], [column, high, column, low]]).T
    boxes = boxes[:, [1, 0, 3, 2]] if axis else boxes
    surface.fill_boxes(boxes + np.repeat([-(thickness // 2), (thickness + 1) // 2], 2), colour)


def _draw_dashed_wires(surface: Surface, rows: IndexArray, colour: QColor) -> None:
    pen = QPen(colour, max(2 * surface.scale, 1), Qt.PenStyle.DashLine, Qt.PenCapStyle.FlatCap)
    surface.painter.setPen(pen)
    corners = np.clip(
        surface.to_pixels(surface.scene.get_wire_corners(rows)), -16, surface.device_size + 16
    )
    for points in corners.tolist():
        surface.painter.drawPolyline(QPolygonF([QPointF(*point) for point in points]))


def _merge_segments(
    lines: FloatArray, starts: FloatArray, ends: FloatArray
) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Merge overlapping collinear segments and drop empty ones.

    At low zoom most wires overlap.
    """
    long = starts != ends
    line, start, end = (values[long].astype(np.intp) for values in (lines, starts, ends))
    if not len(line):
        return line, start, end
    # Concatenate the lines on one axis. A gap is where all earlier segments have ended.
    length = max(start.max(), end.max()) + _CLIP_MARGIN_PIXELS + 1
    offset = line * length + _CLIP_MARGIN_PIXELS
    low, high = (np.sort(pick(start, end) + offset) for pick in (np.minimum, np.maximum))
    gaps = np.flatnonzero(low[1:] > high[:-1])
    low, high = low[np.append(0, gaps + 1)], high[np.append(gaps, -1)]
    return low // length, low % length - _CLIP_MARGIN_PIXELS, high % length - _CLIP_MARGIN_PIXELS


def _draw_junctions(surface: Surface, rows: IndexArray, colour: QColor) -> None:
    """Draw a dot wherever the wires `rows` of one output branch."""
    if not 0 < len(rows) <= 2 * _MAX_PATHS:
        return
    corners = surface.scene.get_wire_corners(rows)
    paths_by_start: defaultdict[tuple[float, ...], list[_Path]] = defaultdict(list)
    for start, path in zip(
        corners[:, 0].tolist(), (corners - corners[:, :1]).tolist(), strict=True
    ):
        paths_by_start[tuple(start)].append(tuple(map(tuple, path)))
    points = [
        (x + offset_x, y + offset_y)
        for (x, y), paths in paths_by_start.items()
        for offset_x, offset_y in find_junctions(tuple(paths[:_MAX_JUNCTION_WIRES]))
    ]
    painter, radius = surface.painter, max(3.4 * surface.scale, 1.8)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(colour)
    centring = max(round(1.6 * surface.scale), 1) % 2 / 2
    for x, y in (surface.to_pixels(np.reshape(points, (-1, 2))) + centring).tolist():
        painter.drawEllipse(QPointF(x, y), radius, radius)


@lru_cache(maxsize=1024)
def find_junctions(paths: tuple[_Path, ...]) -> list[tuple[float, float]]:
    """Return the corners of `paths` from which their segments lead in at least three directions."""
    segments = {(a, b) if a < b else (b, a) for path in paths for a, b in pairwise(path) if a != b}

    def count_directions(x: float, y: float) -> int:
        return len(
            {
                ((end_x > x) - (end_x < x), (end_y > y) - (end_y < y))
                for low, high in segments
                if low[0] <= x <= high[0] and low[1] <= y <= high[1]
                for end_x, end_y in (low, high)
            }
            - {(0, 0)}
        )

    corners = {corner for path in paths for corner in path}
    return sorted(corner for corner in corners if count_directions(*corner) > 2)


def draw_links(surface: Surface) -> None:
    """Draw dotted arrows from Define Weights nodes to their layers, and dashed ones for ties."""
    data, painter = surface.scene.nodes.data, surface.painter
    rows = np.flatnonzero(data[:, layout.LINK] >= 0)
    if not len(rows):
        return
    target_rows = data[rows, layout.LINK].astype(np.intp)
    visible_rows = surface.scene.nodes.find_intersecting_rows(surface.visible_box)
    shown = np.flatnonzero(
        surface.scene.build_row_mask([rows, target_rows], visible_rows).any(axis=0)
    )[:_MAX_PATHS]
    # Dotted, antialiased lines are slow, so simplify them when there are many.
    is_simplified = len(shown) > _MAX_ANTIALIASED_ARROWS and surface.pixmap_cache is not None
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, not is_simplified)
    ends = zip(
        surface.get_pixel_boxes(rows[shown]).tolist(),
        surface.get_pixel_boxes(target_rows[shown]).tolist(),
        strict=True,
    )
    for row, (start, end) in zip(rows[shown].tolist(), ends, strict=True):
        family = layout.COLOUR_CATEGORIES[int(data[row, layout.COLOUR])]
        style = Qt.PenStyle.DotLine if family == "Weights" else Qt.PenStyle.DashLine
        colour = surface.theme.get_category_colour(family)
        pen = QPen(colour, 0) if is_simplified else QPen(colour, max(1.6 * surface.scale, 1), style)
        _draw_arrow(surface, start, end, pen)


def _draw_arrow(surface: Surface, start: list[float], end: list[float], pen: QPen) -> None:
    """Draw an arc between the top edges of two boxes, or the left edges in a vertical graph.

    Boxes that are side by side across the flow are joined by their facing edges.
    """
    unit, max_distance = surface.scale, 4 * surface.device_size.max()
    axis = int(surface.scene.is_vertical)

    def to_point(x: float, y: float) -> QPointF:
        return QPointF(y, x) if axis else QPointF(x, y)

    is_below, is_above = start[1 - axis] > end[3 - axis], start[3 - axis] < end[1 - axis]
    # Dotted lines are slow, so clamp endpoints that are far outside the view.
    (x, y), (to_x, to_y) = np.clip(
        [
            [(box[axis] + box[axis + 2]) / 2, box[1 - axis + 2 * is_far_edge]]
            for box, is_far_edge in ((start, is_above), (end, is_below))
        ],
        -max_distance,
        max_distance,
    ).tolist()
    edge = min(y, to_y)
    if abs(y - to_y) < 8 * LINK_ARROW_HEIGHT * unit:  # The arc clears the nodes between its ends.
        corners = (np.array([start[:2], start[2:], end[:2], end[2:]]) + surface.origin) / unit
        between = surface.scene.nodes.find_intersecting_rows(
            (*corners.min(axis=0), *corners.max(axis=0))
        )
        between = between[surface.scene.nodes.data[between, layout.SHAPE] == layout.LAYER]
        edge = surface.get_pixel_boxes(between)[:, 1 - axis].min(initial=edge)
    # A cubic curve reaches three quarters of the way to its control points.
    head, apex = (
        max(7 * unit, 4),
        (4 * (edge - 0.9 * LINK_ARROW_HEIGHT * unit) - (y + to_y) / 2) / 3,
    )
    if is_below or is_above:
        head, apex = -head if is_below else head, (y + to_y) / 2
    path = QPainterPath(to_point(x, y))
    path.cubicTo(to_point(x, apex), to_point(to_x, apex), to_point(to_x, to_y - head))
    surface.painter.strokePath(path, pen)
    tip = [(to_x, to_y), (to_x - 0.6 * head, to_y - head), (to_x + 0.6 * head, to_y - head)]
    surface.painter.setPen(Qt.PenStyle.NoPen)
    surface.painter.setBrush(pen.color())
    surface.painter.drawPolygon(QPolygonF([to_point(*point) for point in tip]))
