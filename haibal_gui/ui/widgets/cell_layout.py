"""Horizontal layout of a table row in which a cell may use the space that its neighbours leave."""

from collections.abc import Sequence
from typing import NamedTuple

GAP_PX = 8
_MIN_CELL_WIDTH_PX = 56


class CellSpan(NamedTuple):
    left: int
    width: int


def fit_cells(
    cells: Sequence[CellSpan], row_span: CellSpan, shrink_order: Sequence[int]
) -> list[CellSpan]:
    """Return the spans nearest to the preferred `cells` that fit `row_span` without overlap.

    Only if the row is too narrow are cells narrowed, in `shrink_order`. The first may disappear.
    """
    widths = [cell.width for cell in cells]
    for index in shrink_order:
        excess = sum(width + GAP_PX for width in widths if width) - GAP_PX - row_span.width
        if excess <= 0:
            break
        if widths[index] - excess >= _MIN_CELL_WIDTH_PX:
            widths[index] -= excess
        else:
            widths[index] = (
                0 if index == shrink_order[0] else min(widths[index], _MIN_CELL_WIDTH_PX)
            )
    lefts = [cell.left for cell in cells]
    indices = [index for index, width in enumerate(widths) if width]
    # Later cells keep their column if earlier ones can make room, and move right otherwise.
    edge = row_span.left + row_span.width
    for index in reversed(indices):
        lefts[index] = min(lefts[index], edge - widths[index])
        edge = lefts[index] - GAP_PX
    edge = row_span.left
    for index in indices:
        lefts[index] = max(lefts[index], edge)
        edge = lefts[index] + widths[index] + GAP_PX
    return [CellSpan(*span) for span in zip(lefts, widths, strict=True)]
