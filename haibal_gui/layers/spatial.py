"""Base classes of layers with 1, 2 or 3 spatial axes, and sliding window arithmetic."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import LAYER_REGISTRY, Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import EnumParam, Param, SizeTupleParam, resolve_variable
from haibal_gui.core.lowering.code_builder import KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxValue
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_call,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import (
    Shape,
    Size,
    SizeOrigin,
    ceil_div,
    get_formula,
    get_static_value,
    max_size,
)
from haibal_gui.layers.code_helpers import to_torch_pads
from haibal_gui.layers.onnx_helpers import get_static_pads, move_axis, pad_tensor, to_ints

SPATIAL_AXES = {1: ("time",), 2: ("height", "width"), 3: ("depth", "height", "width")}

Pads = list[tuple[Size, Size]]  # Before and after, on each spatial axis.


def create_data_format_param() -> EnumParam:
    return EnumParam(
        "Whether the channel axis is last, or before the spatial axes.",
        ("channels_last", "channels_first"),
        default="channels_last",
    )


class PaddingParam(Param[str | Shape]):
    """A padding mode, or the amount to add at both ends of each spatial axis."""

    _amounts = SizeTupleParam("", length="rank", minimum=0, is_static=True)

    def __init__(self, doc: str, modes: Iterable[str] = ("valid", "same"), **options: Any) -> None:
        super().__init__(doc, default="valid", **options)
        self.choices = tuple(modes)

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> str | Shape | None:
        if raw in self.choices:
            return str(raw)
        value = resolve_variable(raw, scope)
        # A subnet argument such as `same` arrives as a symbol.
        if str(value) in self.choices or (isinstance(value, str) and value.isidentifier()):
            return EnumParam("", self.choices).parse_value(value, {}, rank)
        return PaddingParam._amounts.parse_value(value, scope, rank)

    def trace_value(self, value: str | Shape, origin: SizeOrigin) -> str | Shape:
        amounts = SizeTupleParam("")
        amounts.name = self.name
        return value if isinstance(value, str) else amounts.trace_value(value, origin)


class SpatialLayer(Layer):
    """A layer on `[batch, *spatial, channels]`."""

    leading_axes: ClassVar[tuple[str, ...]] = ("batch",)

    input = Port()

    @property
    def channels_first(self) -> bool:
        return False

    @property
    def channel_axis(self) -> int:
        return len(self.leading_axes) + (0 if self.channels_first else self.rank)

    @property
    def spatial_axes(self) -> range:
        first = len(self.leading_axes) + self.channels_first
        return range(first, first + self.rank)

    def split_input_shape(self, context: InferenceContext) -> tuple[Shape, Size]:
        """Check the input's axes, and return its spatial sizes and channel count."""
        names, shape = SPATIAL_AXES[self.rank], self.input.shape
        if self.channels_first:
            context.require_axes("input", (*self.leading_axes, "channels", *names))
            return shape[-self.rank :], shape[-self.rank - 1]
        context.require_axes("input", (*self.leading_axes, *names, "channels"))
        return shape[-self.rank - 1 : -1], shape[-1]

    def build_output_shape(self, sizes: Iterable[Size], channels: Size) -> Shape:
        """Return the shape with the input's batch size, `sizes` and `channels`, in
        `data_format`.
        """
        batch = self.input.shape[0]
        return (batch, channels, *sizes) if self.channels_first else (batch, *sizes, channels)

    def to_channels_first(self, x: OnnxValue) -> OnnxValue:
        """Transpose `x` to `[batch, channels, *spatial]`, as ONNX operators require."""
        return x if self.channels_first else move_axis(x, self.rank + 2, self.rank + 1, 1)

    def from_channels_first(self, x: OnnxValue) -> OnnxValue:
        return x if self.channels_first else move_axis(x, self.rank + 2, 1, self.rank + 1)

    def emit_torch_image(self, code: TorchCodeBuilder) -> SourceExpr:
        """Return the input as `[batch, channels, *spatial]`."""
        return code.get_input() if self.channels_first else code.get_channels_first_input()

    def get_keras_data_format(self) -> Any:
        """Return the `data_format` argument of an auxiliary Keras layer."""
        return "channels_first" if self.channels_first else OMITTED


def find_variant(layer_class: type[Layer], rank: int) -> type[Layer] | None:
    """Return the 1D, 2D or 3D variant of `layer_class` that has `rank` spatial axes, if there is
    one.

    Variants derive from the same first base class, and differ in `rank`.
    """
    if not layer_class.rank or rank < 1:
        return None
    siblings = (
        other for other in LAYER_REGISTRY.values() if other.__bases__[0] is layer_class.__bases__[0]
    )
    return (
        layer_class
        if rank == layer_class.rank
        else next((sibling for sibling in siblings if sibling.rank == rank), None)
    )


def get_input_rank(layer_class: type[Layer]) -> int | None:
    """Return the number of input axes that a spatial layer requires, or None for other layers."""
    return (
        len(layer_class.leading_axes) + layer_class.rank + 1
        if issubclass(layer_class, SpatialLayer)
        else None
    )


class DataFormatLayer(SpatialLayer):
    """Base class of spatial layers that have a `data_format`."""

    data_format = create_data_format_param()

    @property
    def channels_first(self) -> bool:
        return self.data_format == "channels_first"

    def get_feature_order(self) -> FeatureOrder:
        is_last_axis_spatial = self.channels_first and self.feature_order is FeatureOrder.FORWARDS
        return FeatureOrder.DEPENDS if is_last_axis_spatial else self.feature_order


class WindowedLayer(DataFormatLayer):
    """Base class of layers that slide a window along the spatial axes."""

    size_param: ClassVar[str]  # The parameter that sets the window's size.

    padding = PaddingParam(
        "valid adds no padding, same keeps the size at stride 1, and numbers add zeros at both "
        "ends.",
        is_main=True,
    )
    strides = SizeTupleParam(
        "The stride of the window.", length="rank", is_static=True, default=1, is_main=True
    )

    def get_window_extents(self) -> Shape:
        """Return the window's extent on each spatial axis, including dilation."""
        raise NotImplementedError

    def get_pads(self) -> Pads:
        """Return the (before, after) padding of each spatial axis. `same` can be asymmetric."""
        if not isinstance(self.padding, str):
            return [(amount, amount) for amount in self.padding]
        if self.padding != "same":
            return [
                (span - 1 if self.padding == "causal" else 0, 0)
                for span in self.get_window_extents()
            ]
        totals = [
            max_size(span - 1 - (self.input[axis] - 1) % stride, 0)
            for axis, span, stride in zip(
                self.spatial_axes, self.get_window_extents(), self.strides, strict=True
            )
        ]
        return [(amount // 2, amount - amount // 2) for amount in totals]

    def infer_output_sizes(self, context: InferenceContext, sizes: Shape) -> list[Size]:
        """Return the output size of each spatial axis for the input `sizes`."""
        padding, strides = self.padding, self.strides
        if padding == "same" or padding == "causal":
            return [
                size if stride == 1 else ceil_div(size, stride)
                for size, stride in zip(sizes, strides, strict=True)
            ]
        output_sizes = []
        for axis, span in enumerate(self.get_window_extents()):
            size = sizes[axis] if isinstance(padding, str) else sizes[axis] + 2 * padding[axis]
            if not context.can_be_at_least(size, span):
                raise ShapeError(
                    f"The window spans {span}, but {get_formula(size)} is only {size}.",
                    f'Use a smaller {self.size_param}, or set padding to "same".',
                    param=self.size_param,
                    sizes=(sizes[axis],),
                    quick_fixes=[SetParams("Use same padding", {"padding": "same"})],
                )
            remainder = size - span
            output_sizes.append(
                (remainder if strides[axis] == 1 else remainder // strides[axis]) + 1
            )
        return output_sizes

    def lower_window_op(
        self, op_type: str, x: OnnxValue, *others: OnnxValue | None, **attributes: Any
    ) -> OnnxValue:
        """Apply the ONNX operator `op_type` to channels-first `x`, with these strides and
        padding.
        """
        pads = get_static_pads(self.get_pads())
        if pads is None:
            x = pad_tensor(
                x, [(0, 0), (0, 0), *self.get_pads()], -math.inf if op_type == "MaxPool" else 0
            )
        else:
            attributes["pads"] = pads
        return x.graph.add_op(op_type, x, *others, strides=to_ints(self.strides), **attributes)

    def emit_keras_padded(
        self, code: KerasCodeBuilder, fill: float | None = 0.0
    ) -> tuple[SourceExpr, SourceExpr]:
        """Return the Keras layer and its input. Numeric padding needs a separate layer in Keras.

        A `fill` of None means zeros that count in an average, unlike those of "same".
        """
        x = code.get_input()
        if isinstance(self.padding, str):
            return code.build_declared_layer(), x
        is_centered = all(
            2 * a + 1 == span
            for a, span in zip(self.padding, self.get_window_extents(), strict=True)
        )
        if is_centered and any(self.padding) and set(self.strides) == {1} and fill is not None:
            return code.build_declared_layer(padding="same"), x
        pads_with_lowest = bool(fill) and not code.is_input_non_negative()
        if any(self.padding) and (pads_with_lowest or len(self.leading_axes) > 1):
            amounts = dict(zip(self.spatial_axes, self.padding, strict=True))
            axis_amounts = tuple(amounts.get(axis, 0) for axis in range(1, self.input.rank))
            padding = code.build_layer(
                "Padding",
                axis_amounts,
                lowest=omit_default(pads_with_lowest, False),
                part="padding",
            )
            x = code.emit_intermediate(padding(x))
        elif any(self.padding):
            padding_class, amount = (
                f"layers.ZeroPadding{self.rank}D",
                collapse_uniform(self.padding),
            )
            padding = code.build_layer(
                padding_class, amount, data_format=self.get_keras_data_format(), part="padding"
            )
            x = code.emit_intermediate(padding(x))
        return code.build_declared_layer(padding=OMITTED), x

    def get_symmetric_padding(self) -> Shape | None:
        """Return the padding of each axis if it is equal at both ends, else None."""
        sizes = [self.input[axis] for axis in self.spatial_axes]
        is_strided = self.strides.count(1) < self.rank
        if self.padding == "same" and not is_strided:
            is_odd = all(int(span) % 2 for span in self.get_window_extents())
            return tuple(span // 2 for span in self.get_window_extents()) if is_odd else None
        if self.padding == "same" and None in map(get_static_value, sizes):
            return None
        pads = self.get_pads()
        return tuple(a for a, _ in pads) if all(a == b for a, b in pads) else None

    def emit_torch_padded(
        self, code: TorchCodeBuilder, fill: float = 0.0
    ) -> tuple[SourceExpr, Any]:
        """Return the input, padded if necessary, and the module's `padding` argument."""
        x, value = self.emit_torch_image(code), omit_default(fill, 0.0)
        if (symmetric_padding := self.get_symmetric_padding()) is not None:
            return x, omit_default(collapse_uniform(symmetric_padding), 0)
        if self.padding == "same":
            return build_call(
                "pad_same", x, self.get_window_extents(), self.strides, value=value
            ), OMITTED
        return build_call("F.pad", x, to_torch_pads(self.get_pads()), value=value), OMITTED

    def get_proven_data_format(self) -> str | None:
        return self.data_format
