"""Recognize an encoder and a decoder that nested skip connections join, as in a U-Net."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from haibal_gui.layout.nets import LayoutNode, Link

_CROSSING_WIDTH = 16  # The space that a skip connection needs between two columns.


class UShape(NamedTuple):
    """The first column of the decoder, and the columns that each wire between the halves joins."""

    turn: int
    crossings: list[tuple[int, int]]  # Outermost first. The last is the wire at the turn.


def find_u_shape(
    nodes: Sequence[LayoutNode], column: list[int], links: Sequence[Link]
) -> UShape | None:
    """Return the U of a connected graph with at least two nested skips at different scales."""
    column_count = max(column) + 1
    deltas = [0] * (column_count + 1)
    for source, target, _, _ in links:
        deltas[column[source] + 1] += 1
        deltas[column[target] + 1] -= 1
    cut_counts = list(accumulate(deltas))
    depth = max(cut_counts)
    deepest = [index for index, count in enumerate(cut_counts) if count >= max(depth - 1, 3)]
    for turn in sorted(
        deepest, key=lambda index: (-cut_counts[index], abs(2 * index - column_count))
    )[:16]:
        crossing = [link for link in links if column[link.source] < turn <= column[link.target]]
        crossing.sort(key=lambda link: column[link.source])
        spans = [(column[link.source], column[link.target]) for link in crossing]
        is_nested = all(a[0] < b[0] and a[1] > b[1] for a, b in pairwise(spans))
        scales = {nodes[link.source].scale for link in crossing[:-1]}
        if (
            is_nested
            and len(scales) == len(spans) - 1
            and spans[-1] == (turn - 1, turn)
            and 2 * (spans[0][1] - spans[0][0]) >= column_count
        ):
            return UShape(turn, spans)
    return None


def align_halves(shape: UShape, widths: list[int], gaps: list[int]) -> list[int]:
    """Return the x of each column's input edge, so that the ends of each skip are level.

    `gaps` follow their columns. The decoder runs backwards, so its input edges are on the right.
    """
    xs = [0] * len(widths)
    level, encoder_start, decoder_stop = 0, 0, len(widths)
    for source, target in shape.crossings:
        encoder, decoder = range(encoder_start, source + 1), range(target, decoder_stop)
        encoder_length = sum(widths[index] + gaps[index] for index in encoder) - gaps[source]
        decoder_length = sum(widths[index] + gaps[index] for index in decoder)
        decoder_length -= gaps[decoder_stop - 1]
        level += max(encoder_length, decoder_length)
        x = level
        for index in reversed(encoder):
            xs[index] = x = x - widths[index] - gaps[index] * (index < source)
        x = level
        for index in decoder:
            xs[index] = x
            x -= widths[index] + gaps[index]
        level += max(gaps[source], gaps[target - 1]) + _CROSSING_WIDTH
        encoder_start, decoder_stop = source + 1, target
    return xs
