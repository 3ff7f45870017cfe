"""The immutable records of a diagram."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from haibal_gui.core.node_paths import NodePath


class Wire(msgspec.Struct, frozen=True, gc=False):
    """The output that a wire comes from. `output` is None for the node's first."""

    node: str
    output: str | None = None
    extra: str = ""  # Keys that this version does not know, as JSON.


class ListedWires(tuple[Wire, ...]):
    """Wires that the file stored as a list, so that a port of an unknown type round-trips."""

    __slots__ = ()


class InputRef(msgspec.Struct, frozen=True, gc=False):
    """The destination of a wire: a port, and the index among that port's wires."""

    node: str
    port: str
    slot: int = 0


class Node(msgspec.Struct, frozen=True, gc=False):
    """One layer, subnet instance or annotation, with its incoming wires."""

    name: str
    type: str  # A subnet of the diagram, or else a registered layer.
    params: dict[str, Any] = {}
    inputs: dict[str, tuple[Wire, ...]] = {}
    position: tuple[float, float] | None = None
    shares: NodePath | None = None
    lanes: tuple[int, ...] = ()  # Where a clean-up routed this node's long wires.
    order: float = 0  # Sorts nodes into file order.
    extra: dict[str, Any] = {}  # Keys that this version does not know.

    def iter_wires(self) -> Iterator[tuple[InputRef, Wire]]:
        for port, wires in self.inputs.items():
            for slot, wire in enumerate(wires):
                yield InputRef(self.name, port, slot), wire

    def list_wires(self) -> list[Wire]:
        return list(chain.from_iterable(self.inputs.values()))

    def count_wires(self) -> tuple[tuple[str, int], ...]:
        return tuple([(port, len(wires)) for port, wires in self.inputs.items()])

    def get_sources(self) -> list[str]:
        return [wire.node for wires in self.inputs.values() for wire in wires]

    def get_wire(self, port: str, slot: int = 0) -> Wire | None:
        wires = self.inputs.get(port, ())
        return wires[slot] if slot < len(wires) else None


class Subnet(msgspec.Struct, frozen=True):
    """A reusable subnet, apart from its nodes. Its Input and Output nodes are its ports."""

    params: dict[str, Any] = {}  # Each parameter's default.
    description: str = ""
    extra: dict[str, Any] = {}


class InputFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The file that feeds an Input. `key` names its array if that differs from the Input's name."""

    file: str
    key: str | None = None


# A node's path and one of its outputs. None is its first output.
ProbeRef = tuple[NodePath, str | None]


class RunSetup(msgspec.Struct, frozen=True):
    """The input files, by Input name, and the probes of the editor's runs."""

    inputs: dict[str, InputFile] = {}
    probes: tuple[ProbeRef, ...] = ()


class DiagramMetadata(msgspec.Struct, frozen=True):
    """Everything in a diagram but its nodes."""

    variables: dict[str, Any] = {}
    subnets: dict[str, Subnet] = {}
    checkpoint: dict[str, Any] | None = None  # `file`, and the saved matching.
    extra: dict[str, Any] = {}
    run_setup: RunSetup = RunSetup()


replace = msgspec.structs.replace
