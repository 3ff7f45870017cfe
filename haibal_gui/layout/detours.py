"""Find the wires that pass under a node, and route them around it. All is in flow coordinates."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

REACH = 480  # How far a detour may lead from the bounding box of its two ports.
_BATCH_SIZE = 128
_CLEARANCE = 3
_MAX_CANDIDATES = 48
_MAX_OBSTACLES = 400


def find_blocked_wires(corners: FloatArray, boxes: FloatArray) -> NDArray[np.bool_]:
    """Return which of the wires `corners` [n, k, 2] enter any of the `boxes` [m, 4]."""
    is_blocked = np.zeros(len(corners), bool)
    points = corners.transpose(2, 1, 0)
    low, high = np.minimum(points[:, :-1], points[:, 1:]), np.maximum(points[:, :-1], points[:, 1:])
    bounds = np.vstack([low.min(axis=1), high.max(axis=1)])
    inner_boxes = np.ascontiguousarray((boxes + np.array([1, 1, -1, -1])).T)
    # Consecutive wires are usually close together, so a batch is near few boxes.
    for start in range(0, len(corners), _BATCH_SIZE):
        batch = bounds[:, start : start + _BATCH_SIZE]
        union = np.hstack([batch[:2].min(axis=1), batch[2:].max(axis=1)])
        nearby = inner_boxes[:, _intersect(union, inner_boxes)]
        wires, hits = np.nonzero(_intersect(batch[:, :, np.newaxis], nearby))
        wires += start
        segments = np.concatenate([low[:, :, wires], high[:, :, wires]])
        is_blocked[wires[_intersect(segments, nearby[:, hits]).any(axis=0)]] = True
    return is_blocked


def _intersect(first: FloatArray, second: FloatArray) -> NDArray[np.bool_]:
    """Return whether boxes overlap. The first axis holds left, top, right and bottom."""
    overlaps: NDArray[np.bool_] = (first[0] < second[2]) & (second[0] < first[2])
    overlaps &= (first[1] < second[3]) & (second[1] < first[3])
    return overlaps


def find_nearby_obstacles(
    ports: FloatArray, boxes: FloatArray
) -> tuple[FloatArray, FloatArray | None]:
    """Return the region within `REACH` of the `ports` [2, 2], and the `boxes` in it as [4, m].

    The boxes are None if their count exceeds `_MAX_OBSTACLES`.
    """
    region = np.hstack([ports.min(axis=0) - REACH, ports.max(axis=0) + REACH])
    obstacles = boxes[_intersect(region, boxes.T)].T
    return region, obstacles if obstacles.shape[1] <= _MAX_OBSTACLES else None


def find_detour(
    corners: FloatArray, signs: tuple[float, float], boxes: FloatArray
) -> FloatArray | None:
    """Return a short route with the ports of `corners` that avoids `boxes`, or None.

    `signs` are -1 where the source and the target are flipped.
    """
    (start_x, start_y), (exit_x, _), _, (entry_x, _), _, (end_x, end_y) = corners.tolist()
    region, obstacles = find_nearby_obstacles(corners[[0, -1]], boxes)
    if obstacles is None:
        return None
    # The margin varies with the source, which keeps the detours of different outputs apart.
    margin = 11 + 4 * ((start_x + start_y) // 16 % 3)
    lanes = np.unique([start_y, end_y, *(obstacles[1] - margin), *(obstacles[3] + margin)])
    lanes = lanes[(lanes > region[1]) & (lanes < region[3])]
    lengths = np.abs(lanes - start_y) + np.abs(lanes - end_y)
    lanes = lanes[np.lexsort((np.abs(lanes - end_y), lengths))[:_MAX_CANDIDATES], np.newaxis]
    obstacles = obstacles + np.array([[0], [-_CLEARANCE], [0], [_CLEARANCE]])
    exits = _find_turns(start_x, start_y, signs[0], exit_x, lanes, obstacles)
    entries = _find_turns(end_x, end_y, -signs[1], entry_x, lanes, obstacles)
    routes: list[tuple[int, int, float, float]] = []
    for (exit_x, exit_lanes), (entry_x, entry_lanes) in product(exits, entries):
        left, right = sorted((exit_x, entry_x))
        in_span = obstacles[:, (obstacles[0] < right) & (left < obstacles[2])]
        is_free = ~((in_span[1] < lanes) & (lanes < in_span[3])).any(axis=1)
        if len(free_indexes := np.flatnonzero(is_free & exit_lanes & entry_lanes)):
            routes.append((int(free_indexes[0]), len(routes), exit_x, entry_x))
    if not routes:
        return None
    index, _, exit_x, entry_x = min(routes)
    lane = lanes[index, 0]
    # A lane at a port's y needs no turn there, which could otherwise overshoot and reverse.
    if lane == end_y:
        entry_x = exit_x
    elif lane == start_y:
        exit_x = entry_x
    xs = start_x, exit_x, exit_x, entry_x, entry_x, end_x
    return np.array([xs, (start_y, start_y, lane, lane, end_y, end_y)]).T


def _find_turns(
    x: float, y: float, sign: float, preferred_x: float, lanes: FloatArray, obstacles: FloatArray
) -> list[tuple[float, NDArray[np.bool_]]]:
    """Return where a wire from the port (`x`, `y`) can turn, with the `lanes` that it reaches."""
    left, top, right, bottom = obstacles
    distances = np.unique((right - x if sign > 0 else x - left) + 11)
    candidates = [(preferred_x - x) * sign, 13, *distances[distances > 13][:3].tolist()]
    turns = []
    for turn_x in dict.fromkeys(x + sign * length for length in candidates if length >= 8):
        is_in_line = (top < y) & (y < bottom)
        if (is_in_line & (left < max(x, turn_x)) & (min(x, turn_x) < right)).any():
            continue
        is_beside = (left - _CLEARANCE < turn_x) & (turn_x < right + _CLEARANCE)
        is_crossed = (top[is_beside] < np.maximum(lanes, y)) & (
            np.minimum(lanes, y) < bottom[is_beside]
        )
        turns.append((turn_x, ~is_crossed.any(axis=1)))
    return turns
