"""A* search for an orthogonal route with any number of corners, in flow coordinates.

It is the fallback for wires that `detours.find_detour` cannot route with six corners. The search
grid has a line beside each obstacle edge and through each port.
"""

from heapq import heappop, heappush
from math import inf

import numpy as np

from haibal_gui.layout.detours import FloatArray, find_nearby_obstacles

_MAX_EXPANSIONS = 3000  # For each margin.
_TURN_COST = 48
_HEURISTIC_WEIGHT = 1.5  # Above 1, A* expands fewer states and may return a longer route.
_MIN_MARGIN = 1.5  # The margin of the second attempt, which fits between nodes 3 units apart.

# The x index, the y index, and the axis of the segment that leads there (0 for x, 1 for y).
_State = tuple[int, int, int]


def search_route(
    ports: FloatArray, signs: tuple[float, float], boxes: FloatArray
) -> FloatArray | None:
    """Return the corners [n, 2] of a route between the `ports` [2, 2] that avoids `boxes` [m, 4].

    Segments alternate between horizontal and vertical, and the first and last are horizontal.
    `signs` are -1 where the source and the target are flipped. Return None if a port is enclosed,
    or if the search exceeds `_MAX_EXPANSIONS` or the obstacle limit.
    """
    region, obstacles = find_nearby_obstacles(ports, boxes)
    if obstacles is None:
        return None
    # The margin varies with the source, which keeps the routes of different outputs apart.
    for margin in (8 + 2 * (float(ports[0].sum()) // 16 % 4), _MIN_MARGIN):
        start, end = ports + np.array([[signs[0] * margin, 0], [-signs[1] * margin, 0]])
        if points := _search_grid(start, end, region, obstacles, margin):
            return _extract_corners([ports[0].tolist(), *points, ports[1].tolist()])
    return None


def _build_grid_axis(
    endpoints: FloatArray, limits: FloatArray, spans: FloatArray, margin: float
) -> tuple[list[float], list[int]]:
    """Return the grid coordinates on one axis, and bit masks of the obstacles that cover them.

    `spans` [2, m] are the obstacles' extents on the axis. Mask `2 * i` is for coordinate `i`, and
    mask `2 * i + 1` for the interval between coordinates `i` and `i + 1`.
    """
    lines = np.unique(np.concatenate([endpoints, spans[0] - margin, spans[1] + margin]))
    lines = lines[(lines > limits[0]) & (lines < limits[1])]
    bounds = np.repeat(lines, 2)[:, np.newaxis]
    clearance = margin * 0.6
    is_covered = (spans[0] - clearance < bounds[1:]) & (bounds[:-1] < spans[1] + clearance)
    return lines.tolist(), [int.from_bytes(row.tobytes()) for row in np.packbits(is_covered, 1)]


def _search_grid(
    start: FloatArray, end: FloatArray, region: FloatArray, obstacles: FloatArray, margin: float
) -> list[list[float]] | None:
    """Return the grid points of a path from `start` to `end`, or None if none is found."""
    (xs, x_masks), (ys, y_masks) = (
        _build_grid_axis(
            np.array([start[axis], end[axis]]), region[axis::2], obstacles[axis::2], margin
        )
        for axis in (0, 1)
    )
    start_i, start_j = xs.index(start[0]), ys.index(start[1])
    end_i, end_j = xs.index(end[0]), ys.index(end[1])
    if x_masks[2 * start_i] & y_masks[2 * start_j] or x_masks[2 * end_i] & y_masks[2 * end_j]:
        return None
    costs: dict[_State, float] = {(start_i, start_j, 0): 0}
    parents: dict[_State, _State] = {}
    expanded: set[_State] = set()
    queue = [(0.0, (start_i, start_j, 0))]
    while queue and len(expanded) < _MAX_EXPANSIONS:
        i, j, axis = state = heappop(queue)[1]
        if i == end_i and j == end_j:
            path = [state]
            while path[-1] in parents:
                path.append(parents[path[-1]])
            return [[xs[i], ys[j]] for i, j, _ in reversed(path)]
        if state in expanded:
            continue
        expanded.add(state)
        for successor in ((i + 1, j, 0), (i - 1, j, 0), (i, j + 1, 1), (i, j - 1, 1)):
            next_i, next_j, next_axis = successor
            if (
                not (0 <= next_i < len(xs) and 0 <= next_j < len(ys))
                or x_masks[i + next_i] & y_masks[j + next_j]
                or successor in expanded
            ):
                continue
            x, y = xs[next_i], ys[next_j]
            cost = costs[state] + abs(x - xs[i]) + abs(y - ys[j]) + _TURN_COST * (axis != next_axis)
            if cost < costs.get(successor, inf):
                costs[successor], parents[successor] = cost, state
                distance = abs(x - xs[end_i]) + abs(y - ys[end_j])
                heappush(queue, (cost + _HEURISTIC_WEIGHT * distance, successor))
    return None


def _extract_corners(points: list[list[float]]) -> FloatArray:
    """Return the first and last of `points`, and those at which the path changes its axis."""
    path = np.array(points)
    is_vertical = path[1:, 1] != path[:-1, 1]
    is_corner = np.concatenate([[True], is_vertical[1:] != is_vertical[:-1], [True]])
    return path.compress(is_corner, axis=0)
