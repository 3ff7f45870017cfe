"""Assign vertical wire segments to channels between columns, minimizing overlaps and crossings."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

from haibal_gui.core.progress import ProgressCallback, iter_with_progress, scale_progress
from haibal_gui.layout.nets import Net

_CHANNEL_PITCH = 6
_CHANNEL_OFFSETS = range(14, 206, _CHANNEL_PITCH)  # Distances before the next column.
_CROSSING_COST, _OVERLAP_COST = 10, 1000
# The first pass leaves channels free next to the column, so that later passes can reorder wires.
_BASE_COSTS_BY_PASS = [
    [abs(index - preferred_index) / 4 for index in range(len(_CHANNEL_OFFSETS))]
    for preferred_index in (2, 0, 0)
]


@dataclass(slots=True, eq=False)
class _Channel:
    """The channel to assign: a net's exit channel, or the entry channel of its distant targets."""

    net: Net
    is_exit: bool
    index: int = -1
    # Each vertically overlapping channel, with the costs of being left and right of it.
    neighbors: list[tuple["_Channel", int, int]] = field(default_factory=list)


@dataclass(slots=True)
class _VerticalSegment:
    """A vertical wire segment, with the y coordinates of its source and of the wires on each
    side.
    """

    channel: _Channel
    origin: float
    left: list[float]
    right: list[float]
    top: float
    bottom: float


def assign_channels(
    nets: list[Net], positions: list[tuple[int, int]], progress: ProgressCallback
) -> None:
    """Set the exit and entry channel of every net that is not straight. Lanes must be set.

    `positions` holds each node's column index within its row, and its y.
    """
    gaps: defaultdict[int, list[_VerticalSegment]] = defaultdict(list)
    for net in nets:
        _add_segments(net, positions, gaps)
    for segments in iter_with_progress(gaps.values(), scale_progress(progress, 0, 0.4)):
        _find_neighbors(segments)
    all_segments = sorted(
        [segment for segments in gaps.values() for segment in segments], key=_get_sort_key
    )
    channels = list(dict.fromkeys([segment.channel for segment in all_segments]))
    for pass_index, base_costs in enumerate(_BASE_COSTS_BY_PASS):
        preferred_index = base_costs.index(min(base_costs))
        for channel in iter_with_progress(
            channels, scale_progress(progress, 0.4 + pass_index / 5, 0.6 + pass_index / 5)
        ):
            channel.index = (
                _select_channel(channel, base_costs) if channel.neighbors else preferred_index
            )
    for channel in channels:
        if channel.is_exit:
            channel.net.exit_channel = _CHANNEL_OFFSETS[channel.index]
        else:
            channel.net.entry_channel = _CHANNEL_OFFSETS[channel.index]
        channel.neighbors.clear()  # Break reference cycles, so that no collection is needed.


def _add_segments(
    net: Net, positions: list[tuple[int, int]], gaps: dict[int, list[_VerticalSegment]]
) -> None:
    """Add the vertical segments of `net` to `gaps`, which is keyed by the next column's index."""
    x, y = positions[net.source]
    own_gap, output = x + 1, y + net.source_y
    left, right = [output], []
    entries: dict[tuple[int, float], list[float]] = {}
    for _, target, _, target_y in net.links:
        gap, target_top = positions[target]
        if net.return_lane and target_top > output + net.return_lane:
            lane = output + net.return_lane
        elif gap > own_gap:
            lane = output + net.forward_lane
        else:
            right.append(target_top + target_y)
            continue
        (left if gap < own_gap else right).append(lane)
        entries.setdefault((gap, lane), []).append(target_top + target_y)
    if (top := min(left + right)) < (bottom := max(left + right)):
        gaps[own_gap].append(
            _VerticalSegment(_Channel(net, True), output, left, right, top, bottom)
        )
    if entries:
        entry = _Channel(net, False)
        for (gap, lane), ports in entries.items():
            if (top := min(lane, *ports)) < (bottom := max(lane, *ports)):
                left, right = ([], [lane, *ports]) if gap < own_gap else ([lane], ports)
                gaps[gap].append(_VerticalSegment(entry, lane, left, right, top, bottom))


def _find_neighbors(segments: list[_VerticalSegment]) -> None:
    active_segments: list[_VerticalSegment] = []
    for segment in sorted(segments, key=lambda segment: segment.top):
        # Segments beyond the channel count cannot be separated, so they are skipped.
        active_segments = [
            other
            for other in active_segments[-len(_CHANNEL_OFFSETS) :]
            if other.bottom + _CHANNEL_PITCH >= segment.top
        ]
        for other in active_segments:
            if other.channel.net is not segment.channel.net:
                left, right = (
                    _compute_order_cost(segment, other),
                    _compute_order_cost(other, segment),
                )
                segment.channel.neighbors.append((other.channel, left, right))
                other.channel.neighbors.append((segment.channel, right, left))
        active_segments.append(segment)


def _compute_order_cost(left: _VerticalSegment, right: _VerticalSegment) -> int:
    """Return the crossing and overlap cost of placing segment `left` to the left of `right`."""
    cost = 0
    for y in right.left:
        if left.top <= y <= left.bottom:
            cost += _OVERLAP_COST // 2 if y in left.right else _CROSSING_COST
    for y in left.right:
        if right.top <= y <= right.bottom:
            cost += _CROSSING_COST
    return cost


def _get_sort_key(segment: _VerticalSegment) -> tuple[bool, float]:
    """Return a sort key: of two wires in one direction, the one that starts further back turns
    later.
    """
    descends = segment.bottom - segment.origin > segment.origin - segment.top
    # A return lane comes from the other side, which reverses the order.
    return descends, segment.origin if descends == bool(segment.left) else -segment.origin


def _select_channel(channel: _Channel, base_costs: list[float]) -> int:
    """Return the channel index with the lowest cost, given the neighbors that are assigned."""
    # A difference array: its prefix sums are the costs.
    cost_deltas = [0] * (len(_CHANNEL_OFFSETS) + 2)
    for neighbor, left, right in channel.neighbors:
        if (index := neighbor.index) >= 0:
            cost_deltas[index] += _OVERLAP_COST
            cost_deltas[index + 1] += left - right - _OVERLAP_COST
    costs = list(map(add, accumulate(cost_deltas), base_costs))
    return costs.index(min(costs))
