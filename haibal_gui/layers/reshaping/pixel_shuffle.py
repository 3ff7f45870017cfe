"""Layers that move image elements between the channel axis and the spatial axes."""

from typing import ClassVar

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    EnumParam,
    SizeParam,
)
from haibal_gui.core.lowering.code_builder import (
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    build_call,
)
from haibal_gui.core.sizes.traced import (
    Size,
    get_formula,
)
from haibal_gui.layers.onnx_helpers import create_range
from haibal_gui.layers.spatial import DataFormatLayer


class PixelRearrangement(DataFormatLayer):
    """Base class of PixelShuffle and PixelUnshuffle."""

    function_name: ClassVar[str]
    rank = 2
    is_keras_layer = False
    keeps_dtype = True
    feature_order = FeatureOrder.DEPENDS

    factor = SizeParam("The side of the square block of pixels.", palette_default=2, is_static=True)
    channel_order = EnumParam(
        "How channels pack a block: crd is (channel, row, column) as in PyTorch, and dcr is (row, "
        "column, channel) as in TensorFlow.",
        ("crd", "dcr"),
        default="crd",
    )

    def require_multiple(self, context: InferenceContext, size: Size, divisor: Size) -> Size:
        """Return `size // divisor`, or raise ShapeError if there is a remainder."""
        if not context.can_divide(divisor, size):
            raise ShapeError(
                f"{get_formula(size)} is {size}, which is not a multiple of {divisor}.",
                "Change factor, or that size.",
                param="factor",
                sizes=(size,),
            )
        return size // divisor

    def get_proven_data_format(self) -> str | None:
        return self.data_format

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        options = code.get_keyword_arguments("channel_order", "data_format")
        return code.wrap_function(
            build_call(self.function_name, code.get_input(dtype=None), self.factor, **options)
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        function = (
            f"F.{self.function_name}"
            if self.channel_order == "crd"
            else f"{self.function_name}_dcr"
        )
        y = build_call(function, self.emit_torch_image(code), self.factor)
        return y if self.input.dtype == "float32" else code.cast_tensor(y, self.input.dtype)


class PixelShuffle(PixelRearrangement, category="Reshaping"):
    """Upsamples an image by moving channels into blocks of pixels."""

    aliases = ("depth_to_space", "DepthToSpace", "subpixel")
    function_name = "pixel_shuffle"

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        channels = self.require_multiple(context, channels, self.factor * self.factor)
        context.add_output(
            self.build_output_shape([size * self.factor for size in sizes], channels)
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = self.to_channels_first(builder.get_input(self.input))
        mode = self.channel_order.upper()
        return self.from_channels_first(
            builder.add_op("DepthToSpace", x, blocksize=int(self.factor), mode=mode)
        )


class PixelUnshuffle(PixelRearrangement, category="Reshaping"):
    """Downsamples an image by moving blocks of pixels into channels."""

    aliases = ("space_to_depth", "SpaceToDepth")
    function_name = "pixel_unshuffle"

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        output_sizes = [self.require_multiple(context, size, self.factor) for size in sizes]
        context.add_output(
            self.build_output_shape(output_sizes, channels * self.factor * self.factor)
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = self.to_channels_first(builder.get_input(self.input))
        y = builder.add_op("SpaceToDepth", x, blocksize=int(self.factor))
        if self.channel_order == "crd":
            count = builder.outputs[0][self.channel_axis]
            indices = create_range(builder, count).reshape([self.factor * self.factor, -1])
            y = builder.add_op("Gather", y, indices.transpose([1, 0]).reshape([-1]), axis=1)
        return self.from_channels_first(y)
