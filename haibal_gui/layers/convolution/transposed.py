"""Transposed convolution layers."""

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import SizeTupleParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import OMITTED, collapse_uniform, omit_default
from haibal_gui.core.sizes.traced import (
    Size,
    format_shape,
    get_formula,
    get_static_value,
    max_size,
    multiply_sizes,
)
from haibal_gui.layers.activation_code import apply_torch_activation, emit_keras_activation
from haibal_gui.layers.bases import KernelBiasMixin
from haibal_gui.layers.code_helpers import emit_crop_slice
from haibal_gui.layers.convolution.base import ConvolutionBase, FiltersMixin
from haibal_gui.layers.onnx_helpers import to_ints
from haibal_gui.layers.spatial import PaddingParam, Pads


class ConvTranspose(ConvolutionBase, KernelBiasMixin, FiltersMixin):
    """Base class of transposed convolutions."""

    summary_terms = ("{kernel_size}", "↑{strides:uniform}", "→ {filters}", "{activation}")

    padding = PaddingParam(
        "valid crops nothing, same multiplies the size by the stride, and numbers crop both ends.",
        is_main=True,
    )
    output_padding = SizeTupleParam(
        "The extra size at the end of each output axis.",
        length="rank",
        minimum=0,
        is_static=True,
        default=None,
    )

    def validate_params(self) -> None:
        super().validate_params()
        pairs = zip(self.output_padding or (), self.strides, strict=False)
        if any(int(output_padding) >= int(stride) for output_padding, stride in pairs):
            raise ShapeError(
                f"output_padding is {format_shape(self.output_padding)}, but must be below "
                "strides, "
                f"{format_shape(self.strides)}.",
                "Reduce output_padding, or increase strides.",
                param="output_padding",
                quick_fixes=[SetParams("Unset output_padding", {"output_padding": None})],
            )

    def get_pads(self) -> Pads:
        """Return the crop at each end of the full output. A negative amount adds zeros."""
        crops: Pads = []
        for axis, (span, stride) in enumerate(
            zip(self.get_window_extents(), self.strides, strict=True)
        ):
            crop = span - self._compute_output_size(axis, 1, span, stride)
            if not isinstance(self.padding, str):
                before = self.padding[axis]
            else:
                before = max_size(crop // 2, 0) if self.padding == "same" else 0
            crops.append((before, crop - before))
        return crops

    def _compute_output_size(self, axis: int, size: Size, span: Size, stride: Size) -> Size:
        last_offset = size - 1 if stride == 1 else (size - 1) * stride
        if not isinstance(self.padding, str):
            output_size = last_offset + span - 2 * self.padding[axis]
        elif self.output_padding is not None:
            output_size = last_offset + (span % 2 if self.padding == "same" else span)
        elif self.padding == "same":
            return size if stride == 1 else size * stride
        else:
            return last_offset + span if int(span) >= int(stride) else size * stride
        return output_size + self.output_padding[axis] if self.output_padding else output_size

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        axes = zip(range(self.rank), sizes, self.get_window_extents(), self.strides, strict=True)
        output_sizes = [self._compute_output_size(*axis) for axis in axes]
        for axis, size in enumerate(output_sizes):
            minimum_size = self._compute_output_size(
                axis, 1, self.get_window_extents()[axis], self.strides[axis]
            )
            if (get_static_value(minimum_size) or 0) < 1 and not context.can_be_at_least(size, 1):
                raise ShapeError(
                    f"The output is empty: {get_formula(size)} is {size}.",
                    "Use less padding.",
                    param="padding",
                    sizes=(size,),
                    quick_fixes=[SetParams("Use valid padding", {"padding": "valid"})],
                )
        kernel = (*self.kernel_size, self.filters, channels)
        context.add_weight("kernel", kernel, self.kernel_initializer)
        self.add_bias_and_output(context, output_sizes, self.filters)
        context.add_macs(multiply_sizes((*sizes, *kernel)))

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("filters", mapping["kernel"].transpose_axes(-2, -1))
        mapping.rename_weights(bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("weight", mapping["kernel"].transpose_axes(-1, -2))

    def get_pytorch_padding(self) -> dict[str, list[int]]:
        crops = [(int(before), int(after)) for before, after in self.get_pads()]
        amounts = [max(crop) for crop in crops]
        if amounts == [before for before, _ in crops]:
            return {}
        output_padding = [2 * max(crop) - sum(crop) for crop in crops]
        return {"padding": amounts, "output_padding": output_padding}

    def lower_convolution(
        self, builder: OnnxBuilder, x: OnnxValue, bias: OnnxValue | None
    ) -> OnnxValue:
        before, after = (to_ints(end) for end in zip(*self.get_pads(), strict=True))
        return builder.add_op(
            "ConvTranspose",
            x,
            self.transpose_kernel(builder.get_weight("kernel")),
            bias,
            strides=to_ints(self.strides),
            dilations=to_ints(self.dilation_rate),
            pads=[*before, *[max(crop, 0) for crop in after]],
            output_padding=[max(-crop, 0) for crop in after],
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if isinstance(self.padding, str):
            return code.build_declared_layer()(code.get_input())
        output_padding = collapse_uniform(self.output_padding or [0])
        if not any(self.padding):
            return code.build_declared_layer(padding=OMITTED, output_padding=output_padding)(
                code.get_input()
            )
        # Crop first: an activation along the last axis must exclude the cropped elements.
        y = code.build_declared_layer(
            padding=OMITTED, output_padding=output_padding, activation=OMITTED
        )(code.get_input())
        crops = dict(zip(self.spatial_axes, self.padding, strict=True))
        slices = [
            emit_crop_slice(crops.get(axis, 0), crops.get(axis, 0))
            for axis in range(1, self.input.rank)
        ]
        y = code.emit_intermediate(y).get_item(..., *slices)
        if self.activation == "linear":
            return y
        function = emit_keras_activation(self.activation)
        return code.build_layer("layers.Activation", function, part="activation")(y)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        crops = self.get_pads()
        padding = omit_default(collapse_uniform(before for before, _ in crops), 0)
        sizes, options = self.get_torch_arguments(self.filters, padding)
        output_padding = omit_default(
            collapse_uniform(max(int(before) - int(after), 0) for before, after in crops), 0
        )
        module_class = f"nn.ConvTranspose{self.rank}d"
        y = code.add_module(module_class, *sizes, **options, output_padding=output_padding)(
            self.emit_torch_image(code)
        )
        if any(end_crops := [max(int(after) - int(before), 0) for before, after in crops]):
            y = y.get_item(..., *[emit_crop_slice(0, amount) for amount in end_crops])
        return apply_torch_activation(self.activation, y, code.map_axis(-1))


class Conv1DTranspose(ConvTranspose, category="Convolution"):
    """1D transposed convolution: upsamples a sequence with learned filters."""

    aliases = ("ConvTranspose1d", "Deconvolution1D")
    rank = 1


class Conv2DTranspose(ConvTranspose, category="Convolution"):
    """2D transposed convolution: upsamples an image with learned filters."""

    aliases = ("ConvTranspose2d", "Deconvolution2D")
    rank = 2


class Conv3DTranspose(ConvTranspose, category="Convolution"):
    """3D transposed convolution: upsamples a volume with learned filters."""

    aliases = ("ConvTranspose3d", "Deconvolution3D")
    rank = 3
