"""Ordinary and grouped convolution."""

import math

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import SizeParam
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping
from haibal_gui.core.lowering.code_builder import TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, omit_default
from haibal_gui.core.sizes.traced import Size, get_formula, multiply_sizes
from haibal_gui.layers.bases import KernelBiasMixin
from haibal_gui.layers.convolution.base import ConvolutionBase, FiltersMixin
from haibal_gui.layers.spatial import PaddingParam


class Conv(ConvolutionBase, KernelBiasMixin, FiltersMixin):
    """Base class of standard and grouped convolutions."""

    groups = SizeParam(
        "The number of channel groups that are convolved separately.", default=1, is_static=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        output_sizes = self.infer_output_sizes(context, sizes)
        if self.groups != 1:
            self._check_groups(context, channels)
            channels = channels // self.groups
        kernel = (*self.kernel_size, channels, self.filters)
        context.add_weight("kernel", kernel, self.kernel_initializer)
        self.add_bias_and_output(context, output_sizes, self.filters)
        context.add_macs(multiply_sizes((*output_sizes, *kernel)))

    def _check_groups(self, context: InferenceContext, channels: Size) -> None:
        counts = [
            context.require_static(size, "The size of kernel") for size in (channels, self.filters)
        ]
        valid_groups = math.gcd(*counts, int(self.groups))
        for size in (channels, self.filters):
            if not context.can_divide(self.groups, size):
                raise ShapeError(
                    f"{get_formula(size)} is {size}, which does not divide into {self.groups} "
                    "groups.",
                    "Set groups to a common divisor of the input channels and filters.",
                    param="groups",
                    sizes=(size,),
                    quick_fixes=[
                        SetParams(f"Set groups to {valid_groups}", {"groups": valid_groups})
                    ],
                )

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        if self.groups != 1:
            raise LayoutError("HAIBAL's filters span all channels, so groups must be 1")
        mapping.add_array("filters", mapping["kernel"].transpose_axes(-1, -2))
        mapping.rename_weights(bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("weight", mapping["kernel"].transpose_axes(-1, -2))

    def lower_convolution(
        self, builder: OnnxBuilder, x: OnnxValue, bias: OnnxValue | None
    ) -> OnnxValue:
        return self.lower_conv_op(x, builder.get_weight("kernel"), bias, self.groups)

    def emit_torch_module(self, code: TorchCodeBuilder, padding: object) -> SourceExpr:
        sizes, options = self.get_torch_arguments(self.filters, padding)
        return code.add_module(
            f"nn.Conv{self.rank}d", *sizes, **options, groups=omit_default(self.groups, 1)
        )


class Conv1D(Conv, category="Convolution"):
    """1D convolution over a sequence."""

    aliases = ("Convolution1D",)
    rank = 1

    padding = PaddingParam(
        "valid adds no padding, same keeps the length at stride 1, causal does so by padding the "
        "start only, and a number adds zeros at both ends.",
        ("valid", "same", "causal"),
        is_main=True,
    )


class Conv2D(Conv, category="Convolution"):
    """2D convolution over an image."""

    aliases = ("Convolution2D",)
    search_priority = 70
    rank = 2


class Conv3D(Conv, category="Convolution"):
    """3D convolution over a volume."""

    aliases = ("Convolution3D",)
    rank = 3
