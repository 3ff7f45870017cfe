"""Pooling over a sliding window."""

import math
from collections.abc import Mapping
from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, SizeTupleParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    SourceExpr,
    build_call,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.traced import Shape, Size, ceil_div, max_size, min_size
from haibal_gui.layers.code_helpers import to_torch_pads
from haibal_gui.layers.onnx_helpers import create_filled, create_range, get_static_pads, to_ints
from haibal_gui.layers.pooling.windows import pool_windows
from haibal_gui.layers.spatial import PaddingParam, Pads, WindowedLayer

_POOL_SIZE_DESCRIPTION = "The size of the pooling window."


class PoolingBase(WindowedLayer):
    """Base class of pooling over a sliding window."""

    summary_terms = ("{pool_size}", "/{strides:uniform}")

    size_param = "pool_size"
    feature_order = FeatureOrder.FORWARDS

    pool_size = SizeTupleParam(
        _POOL_SIZE_DESCRIPTION, length="rank", is_static=True, palette_default=2
    )
    strides = SizeTupleParam(
        "The stride of the window.", length="rank", is_static=True, fallback="pool_size"
    )
    padding = PaddingParam(
        "valid adds no padding, same covers every element, and numbers pad both ends."
    )

    ceil_mode = BoolParam(
        "Whether to keep a last window that extends past the input, as in PyTorch.",
        default=False,
        keras_argument="absent",
    )

    def get_window_extents(self) -> Shape:
        return self.pool_size

    @property
    def has_partial_windows(self) -> bool:
        """Whether `ceil_mode` applies. `same` padding covers every element already."""
        return self.ceil_mode and self.padding != "same"

    def get_padding_amounts(self) -> Shape:
        return (0,) * self.rank if isinstance(self.padding, str) else self.padding

    def compute_ceil_sizes(self) -> list[Size]:
        """Return the output sizes for `ceil_mode`. No window starts in the trailing padding."""
        output_sizes = []
        for axis, amount, span, stride in zip(
            self.spatial_axes, self.get_padding_amounts(), self.pool_size, self.strides, strict=True
        ):
            count = ceil_div(self.input[axis] + 2 * amount - span, stride) + 1
            if int(stride) + int(amount) > int(span):
                count = min_size(count, ceil_div(self.input[axis] + amount, stride))
            output_sizes.append(count)
        return output_sizes

    def infer_output_sizes(self, context: InferenceContext, sizes: Shape) -> list[Size]:
        if not self.has_partial_windows:
            return super().infer_output_sizes(context, sizes)
        output_sizes = self.compute_ceil_sizes()
        if all(context.can_be_at_least(size, 1) for size in output_sizes):
            return output_sizes
        return super().infer_output_sizes(context, sizes)  # It reports the window as too large.

    def get_pads(self) -> Pads:
        if not self.has_partial_windows:
            return super().get_pads()
        return [
            (amount, max_size((count - 1) * stride + span - self.input[axis] - amount, 0))
            for axis, amount, span, stride, count in zip(
                self.spatial_axes,
                self.get_padding_amounts(),
                self.pool_size,
                self.strides,
                self.compute_ceil_sizes(),
                strict=True,
            )
        ]

    def emit_keras_pooling(self, code: KerasCodeBuilder, *, is_max: bool) -> SourceExpr:
        if not self.has_partial_windows:
            layer, x = self.emit_keras_padded(code, -math.inf if is_max else None)
            return layer(x)
        window = self.pool_size, self.strides, self.get_padding_amounts()
        options = {
            "is_max": omit_default(is_max, False),
            "data_format": self.get_keras_data_format(),
        }
        return code.wrap_function(build_call("ceil_pool", code.get_input(), *window, **options))

    def emit_torch_ceil_pooling(self, code: TorchCodeBuilder, pooling_type: str) -> SourceExpr:
        padding = omit_default(collapse_uniform(self.get_padding_amounts()), 0)
        module = self.emit_torch_module(code, pooling_type, padding=padding, ceil_mode=True)
        return module(self.emit_torch_image(code))

    def validate_params(self) -> None:
        if not isinstance(self.padding, str):
            for amount, size in zip(self.padding, self.pool_size, strict=True):
                if 2 * int(amount) > int(size):
                    raise ShapeError(
                        f"padding is {amount}, which is more than half of pool_size, {size}.",
                        f"Use at most {size // 2}.",
                        param="padding",
                    )

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        context.add_output(
            self.build_output_shape(self.infer_output_sizes(context, sizes), channels)
        )

    def get_pytorch_params(self, raw_params: Mapping[str, Any]) -> dict[str, Any]:
        amounts = [(int(size) - 1) // 2 for size in self.pool_size]
        return (
            {"padding": amounts}
            if self.padding == "same" and self.is_padding_different(amounts)
            else {}
        )

    def is_padding_different(self, amounts: list[int]) -> bool:
        """Return whether `same` gives other values than PyTorch's symmetric padding `amounts`."""
        return [before for before, _ in self.get_pads()] != amounts

    def emit_torch_module(
        self, code: TorchCodeBuilder, pooling_type: str, **options: object
    ) -> SourceExpr:
        size = collapse_uniform(self.pool_size)
        stride = omit_default(collapse_uniform(self.strides), size)
        return code.add_module(f"nn.{pooling_type}Pool{self.rank}d", size, stride=stride, **options)


class MaxPooling(PoolingBase):
    """Base class of max pooling. Padding counts as negative infinity."""

    pool_size = SizeTupleParam(
        _POOL_SIZE_DESCRIPTION, length="rank", is_static=True, default=2, is_main=True
    )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = self.to_channels_first(builder.get_input(self.input))
        return self.from_channels_first(
            self.lower_window_op("MaxPool", x, kernel_shape=to_ints(self.pool_size))
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return self.emit_keras_pooling(code, is_max=True)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.has_partial_windows:
            return self.emit_torch_ceil_pooling(code, "Max")
        x, padding = self.emit_torch_padded(code, -math.inf)
        return self.emit_torch_module(code, "Max", padding=padding)(x)


class AveragePooling(PoolingBase):
    """Base class of average pooling.

    `same` padding is excluded from the mean. Numeric padding counts as zeros, as in PyTorch.
    """

    def is_padding_different(self, amounts: list[int]) -> bool:
        return any(amounts)

    def _lower_partial_windows(self, builder: OnnxBuilder) -> OnnxValue:
        x = builder.get_input(self.input)
        for axis, amount, span, stride in zip(
            self.spatial_axes, self.get_padding_amounts(), self.pool_size, self.strides, strict=True
        ):
            starts = create_range(builder, builder.outputs[0][axis]) * int(stride) - int(amount)
            stops = builder.add_op(
                "Min", starts + int(span), builder.get_size(self.input[axis] + amount)
            )
            x = pool_windows(
                x, axis - self.input.rank, self.input[axis], (starts, stops), span, is_max=False
            )
        return x

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        if self.has_partial_windows:
            return self._lower_partial_windows(builder)
        window = {
            "kernel_shape": to_ints(self.pool_size),
            "count_include_pad": int(self.padding != "same"),
        }
        y = self.lower_window_op(
            "AveragePool", self.to_channels_first(builder.get_input(self.input)), **window
        )
        if get_static_pads(self.get_pads()) is None:
            # Symbolic padding is added as zeros, so divide by the unpadded fraction.
            ones = create_filled(
                builder, [1, 1, *[self.input[axis] for axis in self.spatial_axes]], 1
            )
            y = y / self.lower_window_op("AveragePool", ones, **window)
        return self.from_channels_first(y)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return self.emit_keras_pooling(code, is_max=False)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.has_partial_windows:
            return self.emit_torch_ceil_pooling(code, "Avg")
        symmetric_padding, x = self.get_symmetric_padding(), self.emit_torch_image(code)
        if symmetric_padding is not None and not any(symmetric_padding):
            return self.emit_torch_module(code, "Avg")(x)
        # AvgPool3d rejects an input that is smaller than the window before padding.
        if symmetric_padding is not None and self.rank < 3:
            count_include_pad = omit_default(self.padding != "same", True)
            padding = collapse_uniform(symmetric_padding)
            return self.emit_torch_module(
                code, "Avg", padding=padding, count_include_pad=count_include_pad
            )(x)
        if self.padding != "same":
            return self.emit_torch_module(code, "Avg")(
                build_call("F.pad", x, to_torch_pads(self.get_pads()))
            )
        return build_call(
            "average_same",
            code.add_module(f"nn.AvgPool{self.rank}d", self.pool_size, self.strides),
            x,
        )


class MaxPooling1D(MaxPooling, category="Pooling"):
    """1D max pooling over a sequence."""

    aliases = ("MaxPool1D",)
    rank = 1


class MaxPooling2D(MaxPooling, category="Pooling"):
    """2D max pooling over an image."""

    aliases = ("MaxPool2D",)
    search_priority = 40
    rank = 2


class MaxPooling3D(MaxPooling, category="Pooling"):
    """3D max pooling over a volume."""

    aliases = ("MaxPool3D",)
    rank = 3


class AveragePooling1D(AveragePooling, category="Pooling"):
    """1D average pooling over a sequence."""

    aliases = ("AvgPool1D",)
    rank = 1


class AveragePooling2D(AveragePooling, category="Pooling"):
    """2D average pooling over an image."""

    aliases = ("AvgPool2D",)
    rank = 2


class AveragePooling3D(AveragePooling, category="Pooling"):
    """3D average pooling over a volume."""

    aliases = ("AvgPool3D",)
    rank = 3
