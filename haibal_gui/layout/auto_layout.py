"""Clean Up Diagram: assign nodes to columns, wrap the columns into rows, and route the wires."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, floor, sqrt
from typing import NamedTuple

from haibal_gui.core.progress import ProgressCallback, ignore_progress, scale_progress
from haibal_gui.layout.alignment import LayoutElements
from haibal_gui.layout.channel_routing import assign_channels
from haibal_gui.layout.column_assignment import assign_columns
from haibal_gui.layout.metrics import GRID
from haibal_gui.layout.nets import LayoutNode, Link, Net, group_into_nets
from haibal_gui.layout.row_wrapping import MIN_GAP, ROW_SPACING, STAGE_SPACING, wrap_rows
from haibal_gui.layout.u_shape import align_halves, find_u_shape
from haibal_gui.layout.vertical_placement import VerticalPlacement

__all__ = ["LayoutNode", "LayoutResult", "Link", "compute_layout"]

_U_OPENING = 12 * GRID  # Additional space between the halves of a U.
_COMPONENT_SPACING = 6 * GRID


class LayoutResult(NamedTuple):
    """Each node's top left corner, its lanes for `get_output_lanes`, and whether it is flipped."""

    positions: list[tuple[int, int]]
    lanes: list[tuple[int, ...]]
    flipped: list[bool]


def compute_layout(
    nodes: Sequence[LayoutNode],
    links: Sequence[Link],
    viewport: tuple[float, float],
    progress: ProgressCallback = ignore_progress,
) -> LayoutResult:
    """Lay out `nodes` so that they fit `viewport` at a large zoom. All is in flow coordinates.

    A link that closes a cycle gets no lane, and is routed like one between manually positioned
    nodes.
    """
    if not nodes:
        return LayoutResult([], [], [])
    column, components = assign_columns(len(nodes), links)
    links = [link for link in links if column[link.source] < column[link.target]]
    u_shape = find_u_shape(nodes, column, links) if len(components) == 1 else None
    turn = u_shape.turn if u_shape else components[-1].stop
    nets = group_into_nets(
        [link for link in links if not column[link.source] < turn <= column[link.target]]
    )
    progress(0.1, "")
    rows_by_component = (
        [[range(turn), range(turn, components[0].stop)]]
        if u_shape
        else wrap_rows(nodes, column, components, nets, viewport)
    )
    column_rows = [row for rows in rows_by_component for row in rows for _ in row]
    placement = VerticalPlacement(
        LayoutElements(
            [max(node.height, node.label_bottom) for node in nodes],
            column,
            [r.stop for r in column_rows],
            nets,
        ),
        len(column_rows),
        scale_progress(progress, 0.2, 0.5),
    )
    ys, y_ranges = _stack_rows(nodes, column, rows_by_component, nets, placement)
    cells = [
        (index - column_rows[index].start, ys[index] + placement.top[node])
        for node, index in enumerate(column)
    ]
    assign_channels(nets, cells, scale_progress(progress, 0.5, 1))
    widths, gaps = _measure_columns(nodes, column, column_rows, nets)
    pitches = [ceil((width + gap) / 8) * 8 for width, gap in zip(widths, gaps, strict=True)]

    if u_shape:
        xs = align_halves(u_shape, widths, [p - w for p, w in zip(pitches, widths, strict=True)])
        ys[turn:] = [y + _U_OPENING for y in ys[turn:]]
    else:
        _align_crossed_rows(pitches, column, rows_by_component, column_rows, links)
        xs, sizes = [], []
        for rows, (top, bottom) in zip(rows_by_component, y_ranges, strict=True):
            edges = [[0, *accumulate(pitches[row.start : row.stop])] for row in rows]
            xs += [x for row_edges in edges for x in row_edges[:-1]]
            sizes.append((max(each[-1] for each in edges) + _COMPONENT_SPACING, bottom - top))
        corners = _pack_shelves(sizes, viewport[0] / viewport[1])
        for component, (left, top), y_range in zip(components, corners, y_ranges, strict=True):
            for index in component:
                xs[index] += left
                ys[index] += top - y_range[0]

    lanes: list[tuple[int, ...]] = [()] * len(nodes)
    for net in nets:
        lanes[net.source] += net.serialize_route(pitches[column[net.source]])
    flipped = [index >= turn for index in column]
    positions = [
        (xs[index] - nodes[node].width * flipped[node], ys[index] + placement.top[node])
        for node, index in enumerate(column)
    ]
    return LayoutResult(positions, lanes, flipped)


def _stack_rows(
    nodes: Sequence[LayoutNode],
    column: list[int],
    rows_by_component: list[list[range]],
    nets: list[Net],
    placement: VerticalPlacement,
) -> tuple[list[int], list[tuple[int, int]]]:
    """Stack all rows, and set the return lanes.

    Return the y of each column's origin, and the y range of each component.
    """
    row_end = [row.stop for rows in rows_by_component for row in rows for _ in row]
    stages = [0] * len(row_end)
    for node, index in zip(nodes, column, strict=True):
        stages[index] = max(stages[index], node.stage)
    outgoing_nets: dict[int, list[Net]] = {}
    for net in nets:
        end = row_end[column[net.source]]
        if any(column[link.target] >= end for link in net.links):
            outgoing_nets.setdefault(end, []).append(net)
    ys: list[int] = []
    y_ranges, y = [], 0
    for rows in rows_by_component:
        start_y = y
        for row in rows:
            y += STAGE_SPACING * (row is not rows[0] and stages[row.start] > stages[row.start - 1])
            y -= floor(min(placement.column_tops[row.start : row.stop]) / GRID + 1) * GRID
            ys += [y] * len(row)
            bottom = ceil(max(placement.column_bottoms[row.start : row.stop]) / GRID) * GRID
            y += _assign_return_lanes(outgoing_nets.get(row.stop, []), bottom, column, placement)
            y += ROW_SPACING
        y_ranges.append((start_y, y))
    return ys, y_ranges


def _assign_return_lanes(
    nets: list[Net], bottom: int, column: list[int], placement: VerticalPlacement
) -> int:
    """Give a lane under their row to the nets that leave it, and return the row's new bottom."""

    def get_output_y(net: Net) -> float:
        return placement.top[net.source] + net.source_y

    # The net whose source is furthest right gets the outermost lane.
    for net in sorted(nets, key=lambda net: (column[net.source], -get_output_y(net))):
        bottom += GRID
        net.return_lane = round(bottom - get_output_y(net))
    return bottom - GRID


def _measure_columns(
    nodes: Sequence[LayoutNode], column: list[int], column_rows: list[range], nets: list[Net]
) -> tuple[list[int], list[int]]:
    """Return the width of each column, and the gap after it that fits its labels and channels."""
    widths, label_ends, channels = ([0] * len(column_rows) for _ in range(3))
    for node, index in zip(nodes, column, strict=True):
        widths[index] = max(widths[index], node.width)
        label_ends[index] = max(label_ends[index], node.width + node.label_width)
    for net in nets:
        index = column[net.source]
        channels[index] = max(channels[index], net.exit_channel)
        for link in net.links if net.entry_channel else ():
            if (target := column[link.target]) > column_rows[target].start:
                channels[target - 1] = max(channels[target - 1], net.entry_channel)
    return widths, [
        max(MIN_GAP, max(label_end - width, 12) + max(channel + 2, 8))
        for width, label_end, channel in zip(widths, label_ends, channels, strict=True)
    ]


def _align_crossed_rows(
    pitches: list[int],
    column: list[int],
    rows_by_component: list[list[range]],
    column_rows: list[range],
    links: Sequence[Link],
) -> None:
    """Give equal `pitches` to the rows of each component in which a wire passes through a row."""
    crossed_starts = {
        end
        for source, target, _, _ in links
        if (end := column_rows[column[source]].stop) < column_rows[column[target]].start
    }
    for rows in rows_by_component:
        if any(row.start in crossed_starts for row in rows):
            for position in range(max(map(len, rows))):
                indexes = [row[position] for row in rows if position < len(row)]
                pitch = max(pitches[index] for index in indexes)
                for index in indexes:
                    pitches[index] = pitch


def _pack_shelves(sizes: list[tuple[int, int]], aspect: float) -> list[tuple[int, int]]:
    """Return the top left corner of each box, by shelf packing in order of decreasing size."""
    limit = sqrt(aspect * sum(width * height for width, height in sizes))
    limit = max(limit, *(width for width, _ in sizes))
    corners = [(0, 0)] * len(sizes)
    x = y = bottom = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        width, height = sizes[index]
        if x + width > limit:
            x, y = 0, bottom
        corners[index] = x, y
        x, bottom = x + width, max(bottom, y + height)
    return corners
