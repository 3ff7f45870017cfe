"""Diagnostics, and the quick fixes that they offer."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from haibal_gui.core.sizes.traced import Size

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class SetParams(NamedTuple):
    """A quick fix that changes parameters of this node, or of the one at the path `node`."""

    label: str
    params: Mapping[str, Any]
    node: tuple[str | int, ...] = ()


class InsertLayer(NamedTuple):
    """A quick fix that inserts a layer before `port`, or after the node if `port` is empty."""

    label: str
    type: str
    params: Mapping[str, Any]
    port: str = "input"
    slot: int = 0


class SetType(NamedTuple):
    """A quick fix that changes the node's type."""

    label: str
    type: str


class SetOwner(NamedTuple):
    """A quick fix that ties the node's weights to `owner`, or unties them if it is None."""

    label: str
    owner: tuple[str | int, ...] | None


class SetVariables(NamedTuple):
    """A quick fix that changes diagram variables."""

    label: str
    values: Mapping[str, Any]


class SetFingerprint(NamedTuple):
    """A quick fix that saves `fingerprint` on every reference to `file`."""

    label: str
    file: str
    fingerprint: str


class SetCheckpointRule(NamedTuple):
    """A quick fix that excludes `layer` from the checkpoint, so that it is reinitialized."""

    label: str
    layer: tuple[str | int, ...]


class SetDefaults(NamedTuple):
    """A quick fix that saves which `framework`'s defaults the PyTorch weights assume."""

    label: str
    framework: str


class CompositeFix(NamedTuple):
    """A sequence of quick fixes, each paired with the path of its node."""

    label: str
    steps: "tuple[tuple[tuple[str | int, ...], QuickFix], ...]"


QuickFix = (
    SetParams
    | InsertLayer
    | SetType
    | SetOwner
    | SetVariables
    | SetFingerprint
    | SetCheckpointRule
    | SetDefaults
    | CompositeFix
)


class RankMismatch(NamedTuple):
    """The tensor on `port` should have `expected_rank` axes.

    A layer lists this among its quick fixes. The analysis, which can see the upstream layers,
    replaces it with the quick fixes that apply.
    """

    expected_rank: int
    port: str
    slot: int = 0


QuickFixCandidate = QuickFix | RankMismatch


class Diagnostic(NamedTuple):
    """An error, warning or note that is not yet associated with a node path."""

    severity: Severity
    message: str
    hint: str = ""
    param: str | None = None
    sizes: tuple[Size, ...] = ()  # The offending sizes, to trace to their upstream cause.
    quick_fixes: tuple[QuickFixCandidate, ...] = ()  # Each is validated before it is offered.
    is_unconnected: bool = False  # Only a wire is missing, so the editor de-emphasizes it.
    port: str | None = None  # The port whose wire is broken.
    file: str | None = None  # A missing or invalid file, for which Locate is offered.


class ShapeError(Exception):
    """Shape inference failed. `message` names the values, and the hint says how to fix them."""

    def __init__(
        self,
        message: str,
        hint: str = "",
        *,
        param: str | None = None,
        sizes: Iterable[Size] = (),
        quick_fixes: Iterable[QuickFixCandidate] = (),
    ) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic(
            "error", message, hint, param, tuple(sizes), tuple(quick_fixes)
        )
