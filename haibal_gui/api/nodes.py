"""Read-only views of a diagram's nodes."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from haibal_gui.model.nodes import Node


@dataclass(frozen=True, slots=True)
class WireSource:
    """The output that a wire comes from. `output` is None for the first output of `node`."""

    node: str
    output: str | None


@dataclass(frozen=True, slots=True)
class NodeView:
    """A copy of one node. `inputs` maps each connected port to its sources, in order."""

    name: str
    type: str
    params: dict[str, Any]
    inputs: dict[str, tuple[WireSource, ...]]


class NodeMapping(Mapping[str, NodeView]):
    """The nodes of one graph by name. It reflects later edits, and copies a node on access."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes

    def __getitem__(self, name: str) -> NodeView:
        node = self._nodes[name]
        inputs = {
            port: tuple(WireSource(wire.node, wire.output) for wire in wires)
            for port, wires in node.inputs.items()
        }
        return NodeView(node.name, node.type, deepcopy(node.params), inputs)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._nodes))

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return repr(dict(self))
