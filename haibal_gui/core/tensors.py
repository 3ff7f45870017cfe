"""Static descriptions of tensors and weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, overload

import msgspec

from haibal_gui.core.sizes.traced import Shape, Size, format_shape

DTYPE_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float64": 8,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "bool": 1,
}


class TensorSpec(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """A shape, a dtype and an optional padding mask. Indexing it indexes the shape."""

    shape: Shape
    dtype: str = "float32"
    mask_rank: int = 0  # How many leading axes the padding mask covers; 0 without one.
    is_batched: bool = True  # False for a Constant, and for what is computed from constants alone.
    # The model's batch size, if an operator has merged, moved or removed the batch axis.
    moved_batch_size: Size | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def batch_size(self) -> Size:
        """The number of samples that the tensor was computed from."""
        if self.moved_batch_size is not None:
            return self.moved_batch_size
        return self.shape[0] if self.shape else 1

    @overload
    def __getitem__(self, axis: int) -> Size: ...
    @overload
    def __getitem__(self, axis: slice) -> Shape: ...
    def __getitem__(self, axis: int | slice) -> Size | Shape:
        return self.shape[axis]

    def __str__(self) -> str:
        return format_shape(self.shape)


class AxisPartition(msgspec.Struct, frozen=True, gc=False):
    """The equal blocks that one axis of a weight packs, such as gates or heads."""

    axis: int
    part_label: str  # In the singular: "gate", "head".
    names: tuple[str, ...] = ()  # If empty, each index along the axis is one part.


class WeightSpec(msgspec.Struct, frozen=True, gc=False):
    """The name, shape and initializer of one weight."""

    name: str
    shape: Shape  # Never symbolic.
    initializer: Any = "zeros"  # A Keras name, or {"class_name": ..., "config": ...}.
    trainable: bool = True
    parts: AxisPartition | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape))

    @property
    def element_count(self) -> int:
        return math.prod(map(int, self.shape))


# The tensors on a layer's wired ports; a tuple on a port that takes several.
Inputs = Mapping[str, TensorSpec | tuple[TensorSpec, ...]]


# The consecutive segments of a feature axis, each as (position count, channel count). It is empty
# if PyTorch's order equals the diagram's.
Permutation = tuple[tuple[int, int], ...]


class WeightOrder(NamedTuple):
    """How one layer's PyTorch weights are ordered, relative to the diagram."""

    input_features: Permutation = ()
    output_features: Permutation = ()
    channels_first: bool = False  # Weights that span an image have the channel axis first.
