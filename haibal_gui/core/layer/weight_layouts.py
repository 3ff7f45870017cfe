"""Other frameworks' names and axis orders for a layer's weights, as invertible transforms.

Keras's layout is the native one. Transforms call only array methods, so numpy is not imported.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from haibal_gui.core.layer.feature_order import CHANNELS_FIRST, UNPERMUTED
from haibal_gui.core.tensors import Permutation, WeightOrder, WeightSpec

if TYPE_CHECKING:
    from haibal_gui.core.layer.traits import BindableConfig
    from haibal_gui.core.tensors import Inputs

LAYOUTS = {"keras": "Keras", "haibal": "HAIBAL", "pytorch": "PyTorch"}
# The PyTorch form whose matrices are [in, out].
UNTRANSPOSED = "untransposed"

StaticShape = tuple[int, ...]


class LayoutError(Exception):
    """The layout cannot represent this layer's weights. The message is the reason."""


@dataclass(frozen=True, slots=True)
class TransposeTransform:
    axes: StaticShape
    description = "transposed"

    def apply_forward(self, array: Any) -> Any:
        return array.transpose(self.axes)

    def apply_inverse(self, array: Any) -> Any:
        return array.transpose(_invert_permutation(self.axes))


@dataclass(frozen=True, slots=True)
class ReshapeTransform:
    """Merge or split adjacent axes whose meaning the layer knows, such as heads."""

    input_shape: StaticShape
    output_shape: StaticShape
    description = "axes regrouped"

    def apply_forward(self, array: Any) -> Any:
        return array.reshape(self.output_shape)

    def apply_inverse(self, array: Any) -> Any:
        return array.reshape(self.input_shape)


@dataclass(frozen=True, slots=True)
class GateOrderTransform:
    """Reorder the equal blocks of the last axis."""

    order: StaticShape
    description = "gates reordered"

    def apply_forward(self, array: Any) -> Any:
        return self._reorder_blocks(array, self.order)

    def apply_inverse(self, array: Any) -> Any:
        return self._reorder_blocks(array, _invert_permutation(self.order))

    def _reorder_blocks(self, array: Any, order: StaticShape) -> Any:
        return array.reshape(-1, len(order), array.shape[-1] // len(order))[:, order].reshape(
            array.shape
        )


@dataclass(frozen=True, slots=True)
class ChannelsFirstTransform:
    """Order an axis as PyTorch flattens images."""

    permutation: Permutation
    axis: int = 0
    description = "reordered"

    def apply_forward(self, array: Any) -> Any:
        return self._transpose_segments(array, self.permutation)

    def apply_inverse(self, array: Any) -> Any:
        return self._transpose_segments(array, tuple(run[::-1] for run in self.permutation))

    def _transpose_segments(self, array: Any, permutation: Permutation) -> Any:
        array = array.swapaxes(0, self.axis)
        result, start = array.copy(), 0
        for outer, inner in permutation:
            segment = array[start : start + outer * inner]
            swapped = segment.reshape(outer, inner, -1).swapaxes(0, 1)
            result[start : start + len(segment)] = swapped.reshape(segment.shape)
            start += len(segment)
        return result.swapaxes(0, self.axis)


WeightTransform = (
    TransposeTransform | ReshapeTransform | GateOrderTransform | ChannelsFirstTransform
)


def _invert_permutation(order: StaticShape) -> StaticShape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


class WeightView(NamedTuple):
    """A Keras weight, or one row of it, with the transforms to apply to it."""

    weight: str
    shape: StaticShape
    transforms: tuple[WeightTransform, ...] = ()
    row: int | None = None

    def transpose_axes(self, *axes: int) -> WeightView:
        """Move `axes` to the front, or reverse all axes if none are given."""
        rank = len(self.shape)
        first = [axis % rank for axis in axes or reversed(range(rank))]
        order = (*first, *[axis for axis in range(rank) if axis not in first])
        return self._append_transform(
            TransposeTransform(order), tuple(self.shape[axis] for axis in order)
        )

    def reshape_to(self, *shape: int) -> WeightView:
        return (
            self
            if shape == self.shape
            else self._append_transform(ReshapeTransform(self.shape, shape), shape)
        )

    def to_matrix(self, input_rank: int = 1) -> WeightView:
        """Reshape to a matrix whose rows merge the given number of leading axes."""
        return self.reshape_to(
            math.prod(self.shape[:input_rank]), math.prod(self.shape[input_rank:])
        )

    def to_vector(self) -> WeightView:
        return self.reshape_to(math.prod(self.shape))

    def reorder_gates(self, order: StaticShape) -> WeightView:
        return self._append_transform(GateOrderTransform(order), self.shape) if order else self

    def permute_features(self, permutation: Permutation, axis: int = 0) -> WeightView:
        return (
            self._append_transform(ChannelsFirstTransform(permutation, axis), self.shape)
            if permutation
            else self
        )

    def split_rows(self) -> list[WeightView]:
        return [WeightView(self.weight, self.shape[1:], row=row) for row in range(self.shape[0])]

    def _append_transform(self, step: WeightTransform, shape: StaticShape) -> WeightView:
        return WeightView(self.weight, shape, (*self.transforms, step), self.row)


class LayoutArray(NamedTuple):
    """One array of a layout: the concatenation of `views` along `axis`."""

    name: str
    views: tuple[WeightView, ...]
    axis: int = 0
    is_addend: bool = False  # It is added to another slot's values, and is written as zeros.
    is_table: bool = False  # Files may give it leading axes of 1.

    @property
    def shape(self) -> StaticShape:
        first, axis = self.views[0].shape, self.axis
        if len(self.views) == 1:
            return first
        return (*first[:axis], sum(piece.shape[axis] for piece in self.views), *first[axis + 1 :])

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(piece.weight for piece in self.views)

    @property
    def conversion(self) -> str:
        """A short description of the conversion from Keras's weights. Empty if there is none."""
        words = [step.description for piece in self.views for step in piece.transforms]
        words += ["packed"] * (len(self.views) > 1) + ["summed"] * self.is_addend
        words += [f"row {piece.row}" for piece in self.views if piece.row is not None]
        return ", ".join(dict.fromkeys(words))

    def accepts_shape(self, shape: StaticShape) -> bool:
        """Return whether a stored array of `shape` fits."""
        extra = len(shape) - len(self.shape) if self.is_table else 0
        return shape == (1,) * extra + self.shape


class WeightMapping:
    """A layer's weights in one layout, as set by the layer's `map_*_weights` method.

    An unmapped weight keeps its Keras name and shape.
    """

    def __init__(
        self,
        config: BindableConfig,
        weights: Sequence[WeightSpec],
        layout: str,
        form: str,
        order: WeightOrder,
    ) -> None:
        self.config = config
        self.layout = layout
        self.form = form  # One of the layer's `pytorch_forms` or `haibal_forms`.
        self.order = order
        self.weights = {weight.name: weight for weight in weights}
        self.arrays: dict[str, LayoutArray] = {}

    def __getitem__(self, weight: str) -> WeightView:
        return WeightView(weight, self.weights[weight].sizes)

    def __contains__(self, weight: str) -> bool:
        return weight in self.weights

    def add_array(
        self,
        name: str,
        *pieces: WeightView,
        axis: int = 0,
        is_addend: bool = False,
        is_table: bool = False,
    ) -> None:
        self.arrays[name] = LayoutArray(name, pieces, axis, is_addend, is_table)

    def rename_weights(self, **names: str) -> None:
        """Map each Keras name in `names` to its new name, skipping absent weights."""
        for weight, name in names.items():
            if weight in self:
                self.add_array(name, self[weight])

    def map_elementwise_weights(self, **names: str) -> None:
        """Rename element-wise weights, and permute them as the input features are permuted."""
        for weight, name in names.items():
            if weight in self:
                piece = self[weight].permute_features(self.order.input_features)
                if self.form == CHANNELS_FIRST and len(set(piece.shape)) < 2:
                    raise LayoutError("its weights have the same shape with channels first")
                is_transposed = self.order.channels_first or self.form == CHANNELS_FIRST
                self.add_array(name, piece.transpose_axes(-1) if is_transposed else piece)

    def map_wrapped_layer(
        self, inner: BindableConfig, inputs: Inputs, prefix: str = "", name: str = "{}"
    ) -> None:
        """Adopt the mapping of `inner`, whose weights have `prefix`. `name` formats its arrays."""
        weights = [
            WeightSpec(weight.name.removeprefix(prefix), weight.shape)
            for weight in self.weights.values()
            if weight.name.startswith(prefix)
        ]
        mapping = build_weight_mapping(inner, inputs, weights, self.layout, self.form, self.order)
        for slot in mapping.arrays.values():
            pieces = tuple(piece._replace(weight=prefix + piece.weight) for piece in slot.views)
            renamed = name.format(slot.name)
            self.arrays[renamed] = slot._replace(name=renamed, views=pieces)

    def list_specs(self) -> list[WeightSpec]:
        """Return the arrays as `WeightSpec`s. One that is only renamed keeps its traced shape."""
        specs = []
        for slot in self.arrays.values():
            first = self.weights[slot.weights[0]]
            shape, parts = (slot.shape, None) if slot.conversion else (first.shape, first.parts)
            specs.append(WeightSpec(slot.name, shape, first.initializer, first.trainable, parts))
        return specs


def build_weight_mapping(
    config: BindableConfig,
    inputs: Inputs,
    weights: Sequence[WeightSpec],
    layout: str,
    form: str = "",
    order: WeightOrder = UNPERMUTED,
) -> WeightMapping:
    """Return the mapping of one layer's `weights` to `layout`, or raise LayoutError."""
    mapping = WeightMapping(config, weights, layout, form, order)
    if layout == "haibal" and weights:
        config.bind_inputs(inputs).map_haibal_weights(mapping)
    elif layout == "pytorch" and weights:
        config.bind_inputs(inputs).map_pytorch_weights(mapping)
    mapped_names = {weight for slot in mapping.arrays.values() for weight in slot.weights}
    mapping.rename_weights(**{name: name for name in mapping.weights if name not in mapped_names})
    return mapping


def list_forms(config: BindableConfig, layout: str) -> tuple[str, ...]:
    """Return the storage variants of a layer in `layout`. The first, "", is the standard one."""
    forms = {
        "haibal": config.layer_class.haibal_forms,
        "pytorch": config.layer_class.pytorch_forms,
    }.get(layout, ())
    wrapped_param = config.layer_class.wrapped_param
    inner_forms = list_forms(config.values[wrapped_param], layout) if wrapped_param else ("",)
    return (*inner_forms, *forms)
