"""Base classes of convolution layers."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, SizeParam, SizeTupleParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, collapse_uniform, omit_default
from haibal_gui.core.sizes.traced import Shape, Size, format_shape
from haibal_gui.layers.activation_code import apply_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import BiasMixin, create_activation_param, infer_activation_shape
from haibal_gui.layers.onnx_helpers import to_ints
from haibal_gui.layers.spatial import WindowedLayer


# Quick Drop fills parameters from the last base class to the first, so `filters`, `kernel_size`
# and `activation` have classes of their own, which go after `WindowedLayer`.
class FiltersMixin(Layer):
    """Mixin that declares the `filters` parameter."""

    filters = SizeParam(
        "The number of output channels.",
        palette_default=32,
        axis_meaning="channels",
        keras_argument="positional",
    )


class KernelSizeMixin(BiasMixin):
    """Mixin that declares `kernel_size`, `activation` and `use_bias`."""

    kernel_size_param = "kernel_size"

    kernel_size = SizeTupleParam(
        "The size of the convolution kernel.",
        length="rank",
        is_static=True,
        palette_default=3,
        keras_argument="positional",
    )
    activation = create_activation_param(default="linear", is_main=True)
    use_bias = BoolParam("Whether to add a bias to each output channel.", default=True)


class ConvolutionBase(WindowedLayer, KernelSizeMixin):
    """Base class of convolutions."""

    summary_terms: ClassVar[tuple[str, ...] | None] = (
        "{kernel_size}",
        "/{strides:uniform}",
        "→ {filters}",
        "{activation}",
    )

    size_param = "kernel_size"
    feature_order = FeatureOrder.DEPENDS

    dilation_rate = SizeTupleParam(
        "The spacing between kernel elements.", length="rank", is_static=True, default=1
    )

    def get_window_extents(self) -> Shape:
        if self.dilation_rate.count(1) == self.rank:
            return self.kernel_size
        return tuple(
            size if rate == 1 else rate * (size - 1) + 1
            for size, rate in zip(self.kernel_size, self.dilation_rate, strict=True)
        )

    def validate_params(self) -> None:
        if self.dilation_rate.count(1) < self.rank and self.strides.count(1) < self.rank:
            raise ShapeError(
                f"strides is {format_shape(self.strides)} and dilation_rate is "
                f"{format_shape(self.dilation_rate)}, but only one of them can be above 1.",
                "Set strides or dilation_rate to 1.",
                param="dilation_rate",
                quick_fixes=[
                    SetParams(f"Set {name} to 1", {name: None})
                    for name in ("dilation_rate", "strides")
                ],
            )

    def add_bias_and_output(
        self, context: InferenceContext, sizes: Iterable[Size], channels: Size
    ) -> None:
        """Add the bias, and the output with spatial `sizes` and `channels`."""
        if self.use_bias:
            context.add_weight("bias", (channels,), self.bias_initializer)
        context.add_output(
            infer_activation_shape(
                context, self.activation, self.build_output_shape(sizes, channels)
            )
        )

    def get_pytorch_padding(self) -> dict[str, list[int]]:
        """Return the parameters for PyTorch's padding, or {} if strided `same` equals it."""
        amounts = [(int(span) - 1) // 2 for span in self.get_window_extents()]
        return {} if self.get_pads() == [(n, n) for n in amounts] else {"padding": amounts}

    def get_pytorch_params(self, raw_params: Mapping[str, Any]) -> dict[str, Any]:
        is_strided_same = self.padding == "same" and self.strides.count(1) < self.rank
        padding = self.get_pytorch_padding() if is_strided_same else {}
        return super().get_pytorch_params(raw_params) | padding

    def transpose_kernel(self, kernel: OnnxValue) -> OnnxValue:
        """Transpose `kernel` from `[*size, a, b]` to `[b, a, *size]`."""
        return kernel.transpose([self.rank + 1, self.rank, *range(self.rank)])

    def lower_conv_op(
        self, x: OnnxValue, kernel: OnnxValue, bias: OnnxValue | None, groups: Size = 1
    ) -> OnnxValue:
        """Apply ONNX Conv to channels-first `x`, with `kernel` in Keras layout."""
        dilations = to_ints(self.dilation_rate)
        kernel = self.transpose_kernel(kernel)
        return self.lower_window_op("Conv", x, kernel, bias, dilations=dilations, group=int(groups))

    def lower_convolution(
        self, builder: OnnxBuilder, x: OnnxValue, bias: OnnxValue | None
    ) -> OnnxValue:
        """Return the output before the activation. It and `x` are channels-first."""
        raise NotImplementedError

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = self.to_channels_first(builder.get_input(self.input))
        y = self.lower_convolution(
            builder, x, builder.get_weight("bias") if self.use_bias else None
        )
        return ONNX_ACTIVATIONS[self.activation](self.from_channels_first(y))

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        layer, x = self.emit_keras_padded(code)
        return layer(x)

    def emit_torch_module(self, code: TorchCodeBuilder, padding: object) -> SourceExpr:
        raise NotImplementedError

    def get_torch_arguments(
        self, filters: Size, padding: object
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments that all PyTorch convolutions take."""
        return [self.input[self.channel_axis], filters, collapse_uniform(self.kernel_size)], {
            "stride": omit_default(collapse_uniform(self.strides), 1),
            "padding": padding,
            "dilation": omit_default(collapse_uniform(self.dilation_rate), 1),
            "bias": omit_default(self.use_bias, True),
        }

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x, padding = self.emit_torch_padded(code)
        return apply_torch_activation(
            self.activation, self.emit_torch_module(code, padding)(x), code.map_axis(-1)
        )
