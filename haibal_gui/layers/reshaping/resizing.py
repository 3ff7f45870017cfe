"""Layers that resize or crop an image to a given height and width."""

from collections.abc import Sequence

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam, FloatParam, SizeParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import build_call, omit_default
from haibal_gui.core.sizes.traced import Shape, Size, get_static_value, max_size, min_size
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.layers.onnx_helpers import pad_tensor
from haibal_gui.layers.reshaping.resampling import (
    INTERPOLATIONS,
    PYTORCH_INTERPOLATIONS,
    resample_image,
)
from haibal_gui.layers.spatial import DataFormatLayer


class ResizingBase(DataFormatLayer):
    """A layer whose output image has a fixed `height` and `width`."""

    rank = 2
    feature_order = FeatureOrder.FORWARDS

    height = SizeParam("The output height.", palette_default=224, is_static=True)
    width = SizeParam("The output width.", palette_default=224, is_static=True)

    def get_output_dtype(self) -> str:
        return "float32"

    def infer_shapes(self, context: InferenceContext) -> None:
        _, channels = self.split_input_shape(context)
        context.add_output(
            self.build_output_shape([self.height, self.width], channels),
            dtype=self.get_output_dtype(),
        )

    def get_image_sizes(self) -> list[Size]:
        return [self.input[axis] for axis in self.spatial_axes]

    def compute_aspect_sizes(self) -> list[Size]:
        """Return the height and the width that would each give the input the output's ratio."""
        height, width = self.get_image_sizes()
        return [width * self.height // self.width, height * self.width // self.height]

    def compute_aspect_crop(self) -> list[Size]:
        """Return the sizes of the largest region that has the output's aspect ratio."""
        pairs = zip(self.get_image_sizes(), self.compute_aspect_sizes(), strict=True)
        return [max_size(min_size(size, limit), 1) for size, limit in pairs]

    def crop_center(self, image: OnnxValue, crop_sizes: Sequence[Size]) -> OnnxValue:
        """Slice the central region of `crop_sizes` out of the channels-first input `image`."""
        pairs = zip(self.get_image_sizes(), crop_sizes, strict=True)
        starts = [(size - crop_size) // 2 for size, crop_size in pairs]
        stops = [start + crop_size for start, crop_size in zip(starts, crop_sizes, strict=True)]
        return image.graph.add_op("Slice", image, starts, stops, [2, 3])

    def resample(
        self, image: OnnxValue, sizes: Sequence[Size], interpolation: str, **options: bool
    ) -> OnnxValue:
        """Resize a channels-first `image` of `sizes`, and restore the layer's axis order."""
        shape: Shape = (self.input[0], self.input[self.channel_axis], *sizes)
        target_sizes = [self.height, self.width]
        return self.from_channels_first(
            resample_image(image, shape, target_sizes, interpolation, **options)
        )


class Resizing(ResizingBase, category="Reshaping"):
    """Resizes an image to a given height and width."""

    aliases = ("Resize", "interpolate")

    height = SizeParam(
        "The output height, which may be an expression such as 2 * H.", palette_default=224
    )
    width = SizeParam("The output width.", palette_default=224)
    interpolation = EnumParam(
        "The resampling kernel.",
        (*INTERPOLATIONS, *PYTORCH_INTERPOLATIONS),
        default="bilinear",
        is_main=True,
    )
    crop_to_aspect_ratio = BoolParam("Whether cropping preserves the aspect ratio.", default=False)
    pad_to_aspect_ratio = BoolParam("Whether padding preserves the aspect ratio.", default=False)
    fill_mode = EnumParam(
        "How padding is filled.", ("constant",), default="constant", is_advanced=True
    )
    fill_value = FloatParam("The value of the padding.", default=0.0)
    antialias = BoolParam("Whether downsampling applies a low-pass filter.", default=False)
    align_corners = BoolParam(
        "Whether the centers of the corner pixels coincide, as in PyTorch.",
        default=False,
        keras_argument="absent",
    )
    round_integers = BoolParam(
        "Whether an integer image is rounded to its dtype. Keras before 3.6 outputs float32.",
        default=True,
        is_advanced=True,
        keras_argument="absent",
    )

    def validate_params(self) -> None:
        if self.crop_to_aspect_ratio and self.pad_to_aspect_ratio:
            raise ShapeError(
                "crop_to_aspect_ratio and pad_to_aspect_ratio are both true.",
                "Set only one of them.",
                param="pad_to_aspect_ratio",
            )
        if self.align_corners and (
            self.antialias or self.interpolation not in ("bilinear", "bicubic_pytorch")
        ):
            raise ShapeError(
                "align_corners is true with "
                f"{'antialias' if self.antialias else self.interpolation}.",
                "Use bilinear or bicubic_pytorch interpolation without antialias.",
                param="align_corners",
            )

    def get_output_dtype(self) -> str:
        return self.input.dtype if self.round_integers and "int" in self.input.dtype else "float32"

    def get_integer_range(self) -> tuple[int, int] | None:
        """Return the bounds that an integer output saturates at, or None for a float output."""
        dtype = self.get_output_dtype()
        if dtype == "float32":
            return None
        value_count = 2 ** (8 * DTYPE_BYTES[dtype])
        minimum = 0 if dtype.startswith("u") else -value_count // 2
        return minimum, minimum + value_count - 1

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        image, sizes = self.to_channels_first(builder.get_input(self.input)), self.get_image_sizes()
        if self.crop_to_aspect_ratio:
            sizes = self.compute_aspect_crop()
            image = self.crop_center(image, sizes)
        elif self.pad_to_aspect_ratio:
            pairs = zip(sizes, self.compute_aspect_sizes(), strict=True)
            margins = [(max_size(size, limit) - size) // 2 for size, limit in pairs]
            image = pad_tensor(image, [(size, size) for size in (0, 0, *margins)], self.fill_value)
            sizes = [size + 2 * margin for size, margin in zip(sizes, margins, strict=True)]
        output = self.resample(
            image,
            sizes,
            self.interpolation,
            antialias=self.antialias,
            align_corners=self.align_corners,
        )
        if bounds := self.get_integer_range():
            return builder.add_op("Clip", builder.add_op("Round", output), *map(float, bounds))
        return output

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        image, size = code.get_input(dtype=self.get_output_dtype()), (self.height, self.width)
        is_pytorch_mode = self.align_corners or self.interpolation in PYTORCH_INTERPOLATIONS
        if not is_pytorch_mode and None not in map(get_static_value, size):
            return code.build_declared_layer()(image)
        names = [
            name
            for name, param in self.params.items()
            if not param.is_required and not param.is_advanced
        ]
        return code.wrap_function(
            build_call("resize_image", image, size, **code.get_keyword_arguments(*names))
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        image, size = self.emit_torch_image(code), (self.height, self.width)
        if self.crop_to_aspect_ratio:
            image = build_call("crop_to_aspect_ratio", image, size)
        elif self.pad_to_aspect_ratio:
            image = build_call("pad_to_aspect_ratio", image, size, self.fill_value)
        antialias = omit_default(self.antialias, False)
        if self.interpolation == "nearest_pytorch":
            output = build_call("F.interpolate", image, size)
        elif self.interpolation in ("bilinear", "bicubic_pytorch"):
            mode = self.interpolation.removesuffix("_pytorch")
            output = build_call(
                "F.interpolate",
                image,
                size,
                mode=mode,
                antialias=antialias,
                align_corners=omit_default(self.align_corners, False),
            )
        else:
            output = build_call(
                "resize_image", image, size, self.interpolation, antialias=antialias
            )
        if bounds := self.get_integer_range():
            rounded = output.call_method("round").call_method("clamp", *bounds)
            return code.cast_tensor(rounded, self.get_output_dtype())
        return output


class CenterCrop(ResizingBase, category="Reshaping"):
    """Crops the center of an image. A smaller image is cropped to the aspect ratio and resized."""

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        height, width = self.get_image_sizes()
        # 1 if the crop fits in the input, else 0. Arithmetic selects, as sizes can be symbolic.
        fits = min_size(min_size(height // self.height, width // self.width), 1)
        pairs = zip((self.height, self.width), self.compute_aspect_crop(), strict=True)
        sizes = [fits * exact_size + (1 - fits) * aspect_size for exact_size, aspect_size in pairs]
        image = self.crop_center(self.to_channels_first(builder.get_input(self.input)), sizes)
        return self.resample(image, sizes, "bilinear")

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call("center_crop", self.emit_torch_image(code), (self.height, self.width))
