"""Search for repeated blocks in a graph's structure, regardless of names."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import chain, groupby

from haibal_gui.editing.folding.blocks import Block, GraphIndex
from haibal_gui.editing.folding.segments import Segment, iter_decompositions

MIN_BLOCK_SIZE = 3
_MIN_PAIR_COUNT = 4  # A block of two nodes is worth a subnet from this many consecutive copies.
_MAX_PERIOD = 16  # In segments.
_MAX_SEARCH_DEPTH = 8  # Bounds the work on nested skip connections.
_MIN_UNIQUE_SIZE, _MAX_UNIQUE_SIZE = 6, 64


def find_structural_blocks(index: GraphIndex, *, require_branch: bool) -> list[Block]:
    """Return disjoint candidate blocks. With `require_branch`, omit plain sequences of layers."""
    blocks: list[Block | None] = []
    regions = [index.movable_names]
    for _ in range(_MAX_SEARCH_DEPTH):
        decompositions = [x for region in regions for x in iter_decompositions(index, region)]
        size_counts = Counter(len(segment) for x in decompositions for segment in x.segments)
        sequences = [_SegmentSequence(index, x.segments, size_counts) for x in decompositions]
        counts = Counter(key for sequence in sequences for key in sequence.iter_prefix_keys())
        regions = [x.side_names for x in decompositions]
        for sequence in sequences:
            spans = list(sequence.iter_periodic_spans(require_branch))
            for start, stop in sequence.iter_remaining_units():
                if len(sequence.segments[start]) > 1:
                    while stop > start and counts[sequence.tokens[start:stop]] < 2:
                        stop -= 1
                    if stop == start:  # A unique segment may contain repeated ones.
                        regions.append(sequence.segments[start][:-1])
                elif require_branch:
                    continue
                if len(sequence.list_names(start, stop)) >= MIN_BLOCK_SIZE:
                    spans.append((start, stop))
            blocks += [index.get_block(sequence.list_names(*span)) for span in spans]
    return [block for block in blocks if block]


def find_unique_blocks(index: GraphIndex) -> list[Block]:
    """Return the remaining branched segments that consist of layers only."""
    blocks = []
    for decomposition in iter_decompositions(index, index.movable_names):
        sequence = _SegmentSequence(index, decomposition.segments, Counter())
        for start, stop in sequence.iter_remaining_units():
            segment = sequence.segments[start]
            is_sized = _MIN_UNIQUE_SIZE <= len(segment) <= _MAX_UNIQUE_SIZE
            if is_sized and not any(map(index.is_instance, segment)):
                blocks.append(index.get_block(sequence.list_names(start, stop)))
    return [block for block in blocks if block]


class _SegmentSequence:
    """Consecutive segments as a string of tokens, which are equal for equivalent segments."""

    def __init__(
        self, index: GraphIndex, segments: list[Segment], size_counts: Counter[int]
    ) -> None:
        """A segment is hashed only if `size_counts` has another one of its size."""
        self.segments = segments
        self.tokens = tuple(
            _get_token(index, segment)
            if size_counts[len(segment)] > 1 or len(segment) == 1
            else object()
            for segment in segments
        )
        self._is_trailing = [
            len(segment) == 1 and index.is_trailing(segment[0]) for segment in segments
        ]
        self._is_used = [False] * len(segments)

    def list_names(self, start: int, stop: int) -> list[str]:
        return list(chain.from_iterable(self.segments[start:stop]))

    def iter_periodic_spans(self, require_branch: bool) -> Iterator[tuple[int, int]]:
        """Yield each period of the tandem repeats, shortest periods first, and mark it as used."""
        tokens, is_used = self.tokens, self._is_used
        for period in range(1, min(_MAX_PERIOD, len(tokens) // 2) + 1):
            matches = [
                tokens[left] == tokens[left + period]
                and not (is_used[left] or is_used[left + period])
                for left in range(len(tokens) - period)
            ]
            stop = 0
            for is_match, run in groupby(matches):
                start, stop = stop, stop + len(list(run))
                if is_match and stop - start >= period:
                    yield from self._split_run(start, stop + period, period, require_branch)

    def _split_run(
        self, start: int, stop: int, period: int, require_branch: bool
    ) -> Iterator[tuple[int, int]]:
        while start < stop and self._is_used[start]:  # The previous run may overlap this one.
            start += 1
        count, remainder = divmod(stop - start, period)
        starts = range(start, start + remainder + 1)
        size = len(self.list_names(start, start + period))
        word = self.tokens[start : start + period]
        if (
            count < (2 if size >= MIN_BLOCK_SIZE else _MIN_PAIR_COUNT)
            or size < 2
            or (require_branch and size == period)
            or any(word == word[shift:] + word[:shift] for shift in range(1, period))
        ):
            return
        start = next((first for first in starts if not self._is_trailing[first]), start)
        self._is_used[start : start + count * period] = [True] * (count * period)
        for first in range(start, start + count * period, period):
            yield first, first + period

    def iter_remaining_units(self) -> Iterator[tuple[int, int]]:
        """Yield the span of each unused segment together with its trailing layers."""
        start = 0
        while start < len(self.tokens):
            stop = start + 1
            if not self._is_used[start]:
                stop = self._find_unit_end(start)
                yield start, stop
            start = stop

    def iter_prefix_keys(self) -> Iterator[tuple[Hashable, ...]]:
        """Yield the tokens of each branched segment with every prefix of its trailing layers."""
        for start, segment in enumerate(self.segments):
            for stop in range(start, self._find_unit_end(start)) if len(segment) > 1 else ():
                yield self.tokens[start : stop + 1]

    def _find_unit_end(self, start: int) -> int:
        stop, limit = start + 1, min(len(self.tokens), start + _MAX_PERIOD)
        while stop < limit and self._is_trailing[stop] and not self._is_used[stop]:
            stop += 1
        return stop


def _get_token(index: GraphIndex, segment: Segment) -> Hashable:
    if len(segment) == 1:
        return index.get_template(segment[0]).key, index.nodes[segment[0]].count_wires()
    block = index.get_block(segment)
    return block.signature if block else object()
