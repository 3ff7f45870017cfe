"""The input of the layout: nodes, links, and nets, which are the links of one output."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


class LayoutNode(NamedTuple):
    """The size of a node in flow coordinates, and its role in the model."""

    width: int
    height: int
    label_width: int = 0  # The space that its shape label needs after it.
    label_bottom: int = 0  # Where that label ends across the flow, from the node's top.
    stage: int = 0  # Each stage starts a row.
    scale: Hashable = None  # The spatial size of its output, which identifies a level of a U.


class Link(NamedTuple):
    """A wire between two nodes, with each port's distance from its node's top."""

    source: int
    target: int
    source_y: float
    target_y: float


@dataclass(slots=True)
class Net:
    """The links of one output, and their route. Zero selects the default lane or channel."""

    source: int
    source_y: float
    links: list[Link]
    # Offsets from the output to the horizontal lanes for its own row and for later rows.
    forward_lane: int = 0
    return_lane: int = 0
    # Offsets of the vertical segments from the next column: at the source, and at distant targets.
    exit_channel: int = 0
    entry_channel: int = 0

    def serialize_route(self, column_pitch: int) -> tuple[int, ...]:
        """Return the values that `get_output_lanes` reads, or () if all are defaults."""
        route = (self.forward_lane, self.return_lane, self.exit_channel, self.entry_channel)
        return (-round(self.source_y), *route, column_pitch) if any(route) else ()


def group_into_nets(links: Iterable[Link]) -> list[Net]:
    """Group links by their output, in order of first appearance."""
    nets: dict[tuple[int, float], Net] = {}
    for link in links:
        output = link.source, link.source_y
        if output in nets:
            nets[output].links.append(link)
        else:
            nets[output] = Net(link.source, link.source_y, [link])
    return list(nets.values())
