"""Wrap long sequences of columns into rows that fill the viewport."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, sqrt

from haibal_gui.layout.metrics import GRID
from haibal_gui.layout.nets import LayoutNode, Net

MAX_UNWRAPPED_COLUMNS = 4
ROW_SPACING = 3 * GRID
STAGE_SPACING = 4 * GRID  # Additional space before a stage, for its caption.
MIN_GAP = 24  # Between two columns.
_MIN_ROW_FRACTION = 0.5  # Relative to the maximum. Rows end early where fewer wires cross.
_WIDTH_FACTORS = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0)
_CUT_NET_PENALTY = 0.06  # The relative zoom penalty for one more wire between every two rows.


def wrap_rows(
    nodes: Sequence[LayoutNode],
    column: list[int],
    components: list[range],
    nets: list[Net],
    viewport: tuple[float, float],
) -> list[list[range]]:
    """Return the rows of each component that fit `viewport` at the largest zoom, up to 100%."""
    column_count = components[-1].stop
    cut_deltas = [0] * (column_count + 1)
    start_counts = cut_deltas.copy()
    for net in nets:
        start_counts[column[net.source] + 1] += 1
        cut_deltas[column[net.source] + 1] += 1
        cut_deltas[max([column[link.target] for link in net.links]) + 1] -= 1
    cut_counts = list(accumulate(cut_deltas))  # The nets that a break before each column cuts.
    cumulative_starts = list(accumulate(start_counts))
    heights, pitches, stages = ([0] * column_count for _ in range(3))
    for node, index in zip(nodes, column, strict=True):
        heights[index] += max(node.height, node.label_bottom) + 2 * GRID
        pitches[index] = max(pitches[index], node.width + max(node.label_width + 8, MIN_GAP))
        stages[index] = max(stages[index], node.stage)
    offsets = [0, *accumulate(pitches)]
    sections = [_split_at_stages(component, stages) for component in components]

    def estimate_size(row: range) -> tuple[float, float]:
        """Return the estimated size of `row`. Only nets that start in it have lanes in it."""
        lanes = max(cut_counts[row.start : row.stop]) + cut_counts[row.stop] - 2
        lanes = min(lanes, cumulative_starts[row.stop] - cumulative_starts[row.start])
        height = max(heights[row.start : row.stop]) + GRID * max(lanes, 0) + ROW_SPACING - GRID
        return offsets[row.stop] - offsets[row.start], height

    def split_rows(width: int) -> list[list[range]]:
        return [
            [row for section in each for row in _split_into_rows(section, width, cut_counts)]
            for each in sections
        ]

    def compute_width_cost(width: int) -> float:
        """Return the reciprocal of the zoom that fits all rows, with a penalty for cut nets."""
        rows = [row for each in split_rows(width) for row in each]
        sizes = list(map(estimate_size, rows))
        longest = max(length for length, _ in sizes)
        # Single-row components can be packed side by side.
        area = sum(
            height * (longest if cut_counts[row.start] or cut_counts[row.stop] else length)
            for row, (length, height) in zip(rows, sizes, strict=True)
        )
        area += longest * STAGE_SPACING * (sum(map(len, sections)) - len(sections))
        cost = max(longest / viewport[0], area / longest / viewport[1], 1)
        return cost * (1 + _CUT_NET_PENALTY * sum(cut_counts[row.stop] for row in rows) / len(rows))

    longest_component = max(map(len, components))
    if longest_component <= 40:
        widths = set(range(MAX_UNWRAPPED_COLUMNS, longest_component + 1))
    else:
        width, pitch = MAX_UNWRAPPED_COLUMNS, offsets[-1] / column_count
        # Longer rows are also taller, as each is as tall as its tallest column.
        for _ in range(2):
            sizes = [estimate_size(row) for rows in split_rows(width) for row in rows]
            area = sum(length * height for length, height in sizes)
            width = max(width, round(sqrt(area * viewport[0] / viewport[1]) / pitch))
        widths = {max(MAX_UNWRAPPED_COLUMNS, round(width * factor)) for factor in _WIDTH_FACTORS}
    return split_rows(
        min(sorted(widths, reverse=True), key=compute_width_cost, default=MAX_UNWRAPPED_COLUMNS)
    )


def _split_at_stages(component: range, stages: list[int]) -> list[range]:
    starts = [index for index in component[1:] if stages[index] > stages[index - 1]]
    return [range(*ends) for ends in pairwise([component.start, *starts, component.stop])]


def _split_into_rows(component: range, width: int, cut_counts: list[int]) -> list[range]:
    rows = []
    start = component.start
    while (remaining := component.stop - start) > width:
        even_length = remaining / ceil(remaining / width)
        # Avoid a very short last row.
        longest = min(width, remaining - width // 3)
        lengths = range(longest, ceil(width * _MIN_ROW_FRACTION) - 1, -1)
        costs = [
            cut_counts[start + length] + 2 * abs(length / even_length - 1) for length in lengths
        ]
        rows.append(range(start, start + lengths[costs.index(min(costs))]))
        start = rows[-1].stop
    return [*rows, range(start, component.stop)]
