"""Depthwise and depthwise separable convolutions."""

from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import KerasObjectParam, SizeParam
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping, WeightView
from haibal_gui.core.lowering.code_builder import TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call, build_reference
from haibal_gui.core.sizes.traced import Size, label_size, multiply_sizes
from haibal_gui.layers.convolution.base import ConvolutionBase, FiltersMixin


class DepthwiseBase(ConvolutionBase):
    """Base class of convolutions that start with a depthwise kernel."""

    depth_multiplier = SizeParam("The number of depthwise filters per input channel.", default=1)
    depthwise_initializer = KerasObjectParam(
        "The initializer of the depthwise kernel.", "glorot_uniform"
    )
    depthwise_regularizer = KerasObjectParam("The regularizer of the depthwise kernel.")
    depthwise_constraint = KerasObjectParam("The constraint on the depthwise kernel.")

    def validate_params(self) -> None:
        """Accept strides together with dilation, as Keras does for depthwise convolutions."""

    def infer_depthwise(self, context: InferenceContext, name: str) -> tuple[list[Size], Size]:
        """Add the depthwise kernel `name`. Return the output's spatial sizes and channels."""
        sizes, channels = self.split_input_shape(context)
        output_sizes = self.infer_output_sizes(context, sizes)
        kernel = (*self.kernel_size, channels, self.depth_multiplier)
        context.add_weight(name, kernel, self.depthwise_initializer)
        context.add_macs(multiply_sizes((*output_sizes, *kernel)))
        return output_sizes, label_size(channels * self.depth_multiplier, "channels")

    def map_depthwise_kernel(self, mapping: WeightMapping, name: str) -> WeightView:
        """Return the kernel `name` as `[channels * depth_multiplier, 1, *size]`."""
        if mapping.layout == "haibal" and self.depth_multiplier != 1:
            raise LayoutError("HAIBAL has one filter a channel, so depth_multiplier must be 1")
        kernel = mapping[name].transpose_axes(-2, -1)
        return kernel.reshape_to(kernel.shape[0] * kernel.shape[1], 1, *kernel.shape[2:])

    def lower_depthwise(self, x: OnnxValue, kernel: OnnxValue, bias: OnnxValue | None) -> OnnxValue:
        kernel = kernel.reshape([*self.kernel_size, 1, -1])
        return self.lower_conv_op(x, kernel, bias, self.input[self.channel_axis])


class DepthwiseConv(DepthwiseBase):
    """Base class of DepthwiseConv1D and DepthwiseConv2D."""

    def infer_shapes(self, context: InferenceContext) -> None:
        self.add_bias_and_output(context, *self.infer_depthwise(context, "kernel"))

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("filters_depthwise", self.map_depthwise_kernel(mapping, "kernel"))
        mapping.rename_weights(bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("weight", self.map_depthwise_kernel(mapping, "kernel"))

    def lower_convolution(
        self, builder: OnnxBuilder, x: OnnxValue, bias: OnnxValue | None
    ) -> OnnxValue:
        return self.lower_depthwise(x, builder.get_weight("kernel"), bias)

    def emit_torch_module(self, code: TorchCodeBuilder, padding: object) -> SourceExpr:
        channels = self.input[self.channel_axis]
        sizes, options = self.get_torch_arguments(channels * self.depth_multiplier, padding)
        return code.add_module(f"nn.Conv{self.rank}d", *sizes, **options, groups=channels)


class SeparableConv(DepthwiseBase, FiltersMixin):
    """Base class of SeparableConv1D and SeparableConv2D."""

    pointwise_initializer = KerasObjectParam(
        "The initializer of the pointwise kernel.", "glorot_uniform"
    )
    pointwise_regularizer = KerasObjectParam("The regularizer of the pointwise kernel.")
    pointwise_constraint = KerasObjectParam("The constraint on the pointwise kernel.")

    def infer_shapes(self, context: InferenceContext) -> None:
        output_sizes, channels = self.infer_depthwise(context, "depthwise_kernel")
        kernel = (*[1] * self.rank, channels, self.filters)
        context.add_weight("pointwise_kernel", kernel, self.pointwise_initializer)
        self.add_bias_and_output(context, output_sizes, self.filters)
        context.add_macs(multiply_sizes((*output_sizes, *kernel)))

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array(
            "filters_depthwise", self.map_depthwise_kernel(mapping, "depthwise_kernel")
        )
        mapping.add_array("filters_pointwise", mapping["pointwise_kernel"].transpose_axes(-1, -2))
        mapping.rename_weights(bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array(
            "depthwise.weight", self.map_depthwise_kernel(mapping, "depthwise_kernel")
        )
        mapping.add_array("pointwise.weight", mapping["pointwise_kernel"].transpose_axes(-1, -2))
        mapping.rename_weights(bias="pointwise.bias")

    def lower_convolution(
        self, builder: OnnxBuilder, x: OnnxValue, bias: OnnxValue | None
    ) -> OnnxValue:
        x = self.lower_depthwise(x, builder.get_weight("depthwise_kernel"), None)
        return builder.add_op(
            "Conv", x, self.transpose_kernel(builder.get_weight("pointwise_kernel")), bias
        )

    def emit_torch_module(self, code: TorchCodeBuilder, padding: object) -> SourceExpr:
        module_class, channels = (
            build_reference(f"nn.Conv{self.rank}d"),
            self.input[self.channel_axis],
        )
        sizes, options = self.get_torch_arguments(channels * self.depth_multiplier, padding)
        submodules = build_call(
            "OrderedDict",
            depthwise=module_class(*sizes, **options | {"bias": False}, groups=channels),
            pointwise=module_class(sizes[1], self.filters, 1, bias=options["bias"]),
        )
        return code.add_module("nn.Sequential", submodules)


class DepthwiseConv1D(DepthwiseConv, category="Convolution"):
    """1D depthwise convolution: filters each channel separately."""

    rank = 1


class DepthwiseConv2D(DepthwiseConv, category="Convolution"):
    """2D depthwise convolution: filters each channel separately."""

    rank = 2


class SeparableConv1D(SeparableConv, category="Convolution"):
    """1D depthwise separable convolution: depthwise, then pointwise."""

    aliases = ("SeparableConvolution1D",)
    rank = 1


class SeparableConv2D(SeparableConv, category="Convolution"):
    """2D depthwise separable convolution: depthwise, then pointwise."""

    aliases = ("SeparableConvolution2D",)
    rank = 2
