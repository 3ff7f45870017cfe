"""Position the aligned paths of each row above and below its longest path."""

from heapq import heappop, heappush
from math import ceil, floor, inf

from haibal_gui.core.progress import ProgressCallback, iter_with_progress
from haibal_gui.layout.alignment import (
    AlignedPath,
    LayoutElements,
    find_aligned_paths,
    get_lane_offset,
)
from haibal_gui.layout.metrics import GRID
from haibal_gui.layout.nets import Link

_CROSSING_COST_PIXELS = 400  # The cost of one crossing, in pixels of wire length.
# Only the latest wires of a gap are checked for crossings, which keeps the time linear.
_MAX_COMPARED_WIRES = 16


class VerticalPlacement:
    """The y of every element and the vertical extent of every column, relative to their row."""

    def __init__(
        self, elements: LayoutElements, column_count: int, progress: ProgressCallback
    ) -> None:
        self._elements = elements
        self.top = [0] * len(elements.start)
        self.column_tops = [inf] * column_count
        self.column_bottoms = [-inf] * column_count
        # The height at which each wire enters and leaves the gap before a column.
        self._wires: list[list[tuple[float, float]]] = [[] for _ in range(column_count)]
        self._position_paths(find_aligned_paths(elements), progress)
        for lane, net in elements.lanes.items():
            output = self.top[net.source] + net.source_y
            net.forward_lane = round(self.top[lane] + get_lane_offset(net) - output)

    def _position_paths(self, paths: list[AlignedPath], progress: ProgressCallback) -> None:
        """Position paths outward from the longest, shorter neighbors first, so that branches
        nest.
        """
        elements = self._elements
        path_indexes = [0] * len(self.top)
        straight_port = [0.0] * len(self.top)
        for index, path in enumerate(paths):
            for element in path.elements:
                path_indexes[element] = index
            for source, target, source_y, target_y in path.edges:
                self.top[target] = self.top[source] + round(source_y - target_y)
                straight_port[target] = target_y
        cross_edges: list[list[Link]] = [[] for _ in paths]
        for edges in elements.outgoing:
            for edge in edges:
                if path_indexes[edge.source] != path_indexes[edge.target]:
                    cross_edges[path_indexes[edge.source]].append(edge)
                    cross_edges[path_indexes[edge.target]].append(edge)

        def get_priority(index: int) -> tuple[int, float, int]:
            first, last = paths[index].elements[0], paths[index].elements[-1]
            # Branches that meet in one node are stacked in the order of its ports.
            ports = [
                abs(edge.target_y - straight_port[edge.target]) for edge in elements.outgoing[last]
            ]
            return elements.stop[last] - elements.start[first], min(ports, default=0), index

        queued, placed = bytearray(len(paths)), bytearray(len(paths))
        steps = iter_with_progress(paths, progress)
        for root in range(len(paths)):
            queue = [] if queued[root] else [(0, 0.0, root)]
            queued[root] = True
            while queue:
                next(steps)
                index = heappop(queue)[2]
                incoming: list[Link] = []
                outgoing: list[Link] = []
                for edge in cross_edges[index]:
                    is_incoming = path_indexes[edge.target] == index
                    other = path_indexes[edge.source if is_incoming else edge.target]
                    if placed[other]:
                        (incoming if is_incoming else outgoing).append(edge)
                    elif not queued[other]:
                        queued[other] = True
                        heappush(queue, get_priority(other))
                path = paths[index]
                self._position_path(
                    path, self._find_best_shift(path, incoming, outgoing), incoming + outgoing
                )
                placed[index] = True

    def _find_best_shift(
        self, path: AlignedPath, incoming: list[Link], outgoing: list[Link]
    ) -> int:
        """Return the y offset of `path`: the ideal one, or the nearest free one above or below."""
        elements, top = self._elements, self.top
        up, down = inf, -inf
        for element in path.elements:
            span = slice(elements.start[element], elements.stop[element])
            up = min(
                up, min(self.column_tops[span]) - top[element] - elements.bottom_extent[element]
            )
            down = max(
                down, max(self.column_bottoms[span]) - top[element] - elements.top_extent[element]
            )
        # For each edge: its gap, its two y coordinates, and which of them moves with the path.
        cross_edges = [(*self._get_edge_coordinates(edge), 0, 1) for edge in incoming]
        cross_edges += [(*self._get_edge_coordinates(edge), 1, 0) for edge in outgoing]
        ideal_shifts = sorted([(left - right) * (b - a) for _, left, right, a, b in cross_edges])
        ideal_shift = round(ideal_shifts[len(ideal_shifts) // 2]) if ideal_shifts else 0
        if not down > ideal_shift > up:
            return ideal_shift

        def compute_cost(shift: int) -> float:
            total = 0.0
            for gap, left, right, left_moves, right_moves in cross_edges:
                left += shift * left_moves
                right += shift * right_moves
                total += abs(left - right)
                for other_left, other_right in self._wires[gap][-_MAX_COMPARED_WIRES:]:
                    if (left - other_left) * (right - other_right) < 0:
                        total += _CROSSING_COST_PIXELS
            return total

        return min(ceil(down / GRID) * GRID, floor(up / GRID) * GRID, key=compute_cost)

    def _position_path(self, path: AlignedPath, shift: int, cross_edges: list[Link]) -> None:
        elements = self._elements
        for element in path.elements:
            top = self.top[element] = self.top[element] + shift
            above, below = top + elements.top_extent[element], top + elements.bottom_extent[element]
            start = elements.start[element]
            for column_index in range(start, elements.stop[element]):
                if above < self.column_tops[column_index]:
                    self.column_tops[column_index] = above
                if below > self.column_bottoms[column_index]:
                    self.column_bottoms[column_index] = below
                if column_index > start:
                    self._wires[column_index].append(((above + below) / 2,) * 2)
        for edge in path.edges + cross_edges:
            gap, left, right = self._get_edge_coordinates(edge)
            self._wires[gap].append((left, right))

    def _get_edge_coordinates(self, edge: Link) -> tuple[int, float, float]:
        source, target, source_y, target_y = edge
        return (
            self._elements.start[target],
            self.top[source] + source_y,
            self.top[target] + target_y,
        )
