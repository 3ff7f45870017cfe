"""Partition each row into aligned paths: nodes and lanes joined by horizontal wires."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from haibal_gui.layout.metrics import GRID
from haibal_gui.layout.nets import Link, Net

_EndpointGetter = Callable[[Link], int]
_SOURCE: _EndpointGetter = attrgetter("source")
_TARGET: _EndpointGetter = attrgetter("target")


class LayoutElements:
    """The elements that occupy space in a row: the nodes, then one lane for each net that crosses a
    column.

    An edge links elements in adjacent columns. A long wire consists of two edges and a lane.
    """

    def __init__(
        self, heights: Sequence[float], column: list[int], row_end: list[int], nets: list[Net]
    ) -> None:
        self.node_count = len(heights)
        self.start = list(column)
        self.stop = [index + 1 for index in column]
        # The vertical extent of each element with its margin, relative to its top.
        self.top_extent: list[float] = [-GRID] * len(heights)
        self.bottom_extent = [height + GRID for height in heights]
        self.lanes: dict[int, Net] = {}
        edges: list[Link] = []
        for net in nets:
            next_column = column[net.source] + 1
            end = row_end[next_column - 1]
            long_links = []
            for link in net.links:
                if next_column == column[link.target] < end:
                    edges.append(link)
                elif column[link.target] < end:
                    long_links.append(link)
            if long_links:
                lane, y = len(self.start), get_lane_offset(net)
                self.lanes[lane] = net
                self.start.append(next_column)
                self.stop.append(max([column[link.target] for link in long_links]))
                self.top_extent.append(y - GRID / 2)
                self.bottom_extent.append(y + GRID / 2)
                edges.append(Link(net.source, lane, net.source_y, y))
                edges += [Link(lane, link.target, y, link.target_y) for link in long_links]
        self.incoming: list[list[Link]] = [[] for _ in self.start]
        self.outgoing: list[list[Link]] = [[] for _ in self.start]
        for edge in edges:
            self.incoming[edge.target].append(edge)
            self.outgoing[edge.source].append(edge)


def get_lane_offset(net: Net) -> float:
    """Return how far below a grid line the net's lane runs, so that it can continue its output."""
    return net.source_y % GRID


class AlignedPath(NamedTuple):
    """A path of elements from left to right, and the horizontal edges between them."""

    elements: list[int]
    edges: list[Link]


def find_aligned_paths(elements: LayoutElements) -> list[AlignedPath]:
    """Partition `elements` into aligned paths, starting with those that have the most nodes."""
    start, stop = elements.start, elements.stop
    order = sorted(range(len(start)), key=start.__getitem__)
    upstream = _compute_path_lengths(order, elements.incoming, _SOURCE, elements.node_count)
    downstream = _compute_path_lengths(order[::-1], elements.outgoing, _TARGET, elements.node_count)
    is_assigned = bytearray(len(start))

    def extend_path(
        element: int, edges: list[list[Link]], get_neighbor: _EndpointGetter, length: list[int]
    ) -> list[Link]:
        path: list[Link] = []
        while True:
            best = None
            for edge in edges[element]:
                if (
                    not is_assigned[get_neighbor(edge)]
                    and stop[edge.source] == start[edge.target]
                    and (best is None or length[get_neighbor(edge)] > length[get_neighbor(best)])
                ):
                    best = edge
            if best is None:
                return path
            element = get_neighbor(best)
            is_assigned[element] = True
            path.append(best)

    paths = []
    path_lengths = [up + down for up, down in zip(upstream, downstream, strict=True)]
    for element in sorted(order, key=path_lengths.__getitem__, reverse=True):
        if not is_assigned[element]:
            is_assigned[element] = True
            edges = extend_path(element, elements.incoming, _SOURCE, upstream)[::-1]
            edges += extend_path(element, elements.outgoing, _TARGET, downstream)
            first = edges[0].source if edges else element
            paths.append(AlignedPath([first, *[edge.target for edge in edges]], edges))
    return paths


def _compute_path_lengths(
    order: list[int], edges: list[list[Link]], get_neighbor: _EndpointGetter, node_count: int
) -> list[int]:
    """Return the node count of the longest path to each element, following `get_neighbor`."""
    length = [0] * len(order)
    for element in order:
        longest = 0
        for edge in edges[element]:
            if length[get_neighbor(edge)] > longest:
                longest = length[get_neighbor(edge)]
        length[element] = longest + (element < node_count)
    return length
