"""The orthogonal path of each wire in flow coordinates, computed for many wires at once.

Every wire leaves its output, turns to a lane, follows it, and turns to its input.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haibal_gui.layout.metrics import GRID

LANE_FIELD_COUNT = 5
NO_LANES = (0,) * LANE_FIELD_COUNT
_MAX_LANE_OFFSET = 10**8
_CHANNEL_PITCH = 6
_STUB_LENGTH = 13  # Odd, so that it differs from every channel that Clean Up assigns.
_TURN_LENGTH = 36  # Between a flipped node and one that is not. It clears a shape label's height.

FloatArray = NDArray[np.float64]


class WireEnds(NamedTuple):
    """The nodes at one end of n wires."""

    boxes: FloatArray  # [4, n]: left, top, right, bottom.
    port_y: FloatArray  # From the top.
    signs: FloatArray  # -1 for a flipped node, otherwise 1.


@lru_cache(maxsize=1024)
def get_output_lanes(lanes: tuple[int, ...], source_y: float) -> tuple[int, ...]:
    """Return the entry of a node's saved `lanes` for the output at `source_y`.

    Each entry has six numbers: `-source_y`, then the forward lane, return lane, exit channel and
    entry channel of `nets.Net`, and the distance to the next column. Others are ignored.
    """
    for start in range(0, len(lanes) - LANE_FIELD_COUNT, LANE_FIELD_COUNT + 1):
        if lanes[start] == -round(source_y) and lanes[0] < 0:
            row = tuple(lanes[start + 1 : start + 1 + LANE_FIELD_COUNT])
            if max(map(abs, row)) <= _MAX_LANE_OFFSET and min(row[2:]) >= 0:
                return row
    return NO_LANES


def route_wires(
    source: WireEnds, target: WireEnds, lanes: FloatArray, port_index: FloatArray
) -> FloatArray:
    """Return the six corners of each wire, as [n, 6, 2]. Corners may coincide or be in line.

    `lanes` is [5, n], with a `get_output_lanes` for each wire. `port_index` counts the target's
    inputs. No wire depends on another, or on a third node.
    """
    forward_lane, return_lane, exit_channel, entry_channel, column_pitch = lanes
    # Mirror x for wires from flipped nodes, so that every wire starts to the right.
    sign, turns = source.signs, source.signs != target.signs
    source_left, start_x = _mirror_edges(source.boxes, sign)
    end_x = np.where(turns, *_mirror_edges(target.boxes, sign)[::-1])
    source_top, source_bottom = source.boxes[1::2]
    target_top, target_bottom = target.boxes[1::2]
    start_y, end_y = source_top + source.port_y, target_top + target.port_y
    gap, next_column = end_x - start_x, source_left + column_pitch

    # A saved lane is followed only while the target is still on the side that it leads to.
    returns = (return_lane > 0) & (target_top > start_y + return_lane)
    is_separated = (target_top > source_bottom) | (source_top > target_bottom)
    backward = ~returns & (gap < np.where(is_separated, GRID, 0))
    passes = ~returns & (column_pitch > 0) & (end_x >= next_column + 3 * GRID)
    direct = ~(returns | backward | passes)

    stagger = _CHANNEL_PITCH * port_index
    between = (np.minimum(source_bottom, target_bottom) + np.maximum(source_top, target_top)) / 2
    clearance = np.maximum(target_top - source_bottom, source_top - target_bottom)
    backward_lane = np.where(
        clearance >= GRID,
        between + np.sign(start_y - end_y) * np.minimum(stagger, clearance / 2 - GRID / 4),
        np.maximum(source_bottom, target_bottom) + 1.5 * GRID - stagger % (1.25 * GRID),
    )
    lane = np.select(
        [turns, returns, backward, passes],
        [start_y, start_y + return_lane, backward_lane, start_y + forward_lane],
        start_y,
    )

    channel = np.where(direct, exit_channel, entry_channel)
    channel = np.where(
        (channel > 0) & ~backward, channel, _compute_port_channel(port_index, lane > end_y)
    )
    entry_x = end_x - channel * np.where(direct, np.minimum(gap / (channel + 8), 1), 1)
    exit_x = np.where(
        exit_channel > 0, next_column - exit_channel, start_x + _STUB_LENGTH + stagger
    )
    exit_x = np.where(direct, entry_x, np.maximum(exit_x, start_x + GRID / 2))
    turn_x = np.maximum(start_x, end_x) + _TURN_LENGTH
    exit_x, entry_x = np.where(turns, turn_x, [exit_x, entry_x])

    xs = np.array([start_x, exit_x, exit_x, entry_x, entry_x, end_x]) * sign
    ys = np.array([start_y, start_y, lane, lane, end_y, end_y])
    return np.stack([xs, ys], axis=1).transpose(2, 0, 1)


def _mirror_edges(boxes: FloatArray, sign: FloatArray) -> tuple[FloatArray, FloatArray]:
    left, right = boxes[0] * sign, boxes[2] * sign
    return np.minimum(left, right), np.maximum(left, right)


def _compute_port_channel(port: FloatArray, rising: NDArray[np.bool_]) -> FloatArray:
    """Return a distinct distance from the node for each input, so that wires from one side nest.

    Rising wires run halfway between falling ones. From the sixth port on, channels are further out.
    """
    rank: FloatArray = np.where(rising, np.where(port < 5, 4 - port, port) + 0.5, port)
    return 12 + _CHANNEL_PITCH * rank
