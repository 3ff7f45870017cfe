"""The records of a diff. Each pair is (old, new), and `path` is the new one where both exist."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.tensors import TensorSpec

ChangeKind = Literal["added", "removed", "renamed", "changed", "rewired"]


class NodeChange(msgspec.Struct, frozen=True):
    """One kind of change to one node. A node that is renamed and changed has two records."""

    path: NodePath
    change: ChangeKind
    type: str
    old_path: NodePath | None = None  # None for an added node.
    old_type: str | None = None  # Set only if the type changed.
    params: Mapping[str, tuple[Any, Any]] = {}
    inputs: Mapping[str, tuple[list[str], list[str]]] = {}  # The sources of each rewired port.
    repeat_count: int = 1  # The number of repeats with this change. `path` is in the first.


class ShapeChange(msgspec.Struct, frozen=True):
    """An output whose shape or dtype changed. None stands for a tensor that an error blocks."""

    path: NodePath
    output: str
    tensors: tuple[TensorSpec | None, TensorSpec | None]
    repeat_count: int = 1


class WeightChange(msgspec.Struct, frozen=True):
    """One weight in both models. A shape is None in the model that lacks the weight."""

    path: NodePath
    name: str
    shapes: tuple[tuple[int, ...] | None, tuple[int, ...] | None]
    old_path: NodePath | None = None


class ValueDifference(msgspec.Struct, frozen=True):
    """The largest absolute difference among a layer's weights, and the weight that has it."""

    path: NodePath
    name: str
    max_difference: float  # Infinite if an element is NaN or infinite in only one model.
