"""Layers that crop, pad or upsample the spatial axes."""

from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    EnumParam,
    Param,
    SizeTupleParam,
    parse_list,
    resolve_variable,
)
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import build_call, collapse_uniform
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Size, SizeOrigin, get_formula, start_trace
from haibal_gui.layers.code_helpers import emit_crop_slice, to_torch_pads
from haibal_gui.layers.onnx_helpers import (
    SLICE_END,
    get_numeric_dtype,
    pad_tensor,
    repeat_elements,
    to_ints,
)
from haibal_gui.layers.reshaping.resampling import resample_image
from haibal_gui.layers.spatial import DataFormatLayer, Pads, SpatialLayer

_MARGIN_SYNTAX = "One number, one for each axis, or a [before, after] for each axis."
_MARGIN_SYNTAX_1D = "One number, or [before, after]."
_RESIZE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    "bicubic_pytorch": {"mode": "cubic", "cubic_coeff_a": -0.75},
}


class MarginsParam(Param[Pads]):
    """A (before, after) pair for each spatial axis."""

    _pair = SizeTupleParam("", length=2, minimum=0, is_static=True)

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Pads:
        raw = resolve_variable(raw, scope)
        if rank == 1 and isinstance(raw, list) and len(raw) == 2:
            raw = [raw]
        pairs = [
            MarginsParam._pair.parse_value(item, scope, rank)
            for item in parse_list(raw, scope, rank)
        ]
        return [(before, after) for before, after in pairs]

    def trace_value(self, value: Pads, origin: SizeOrigin) -> Pads:
        def trace_amount(size: Size, axis: int, end: int) -> Size:
            subscript = f"[{axis}][{end}]" if len(value) > 1 else f"[{end}]"
            return size if size == 0 else start_trace(size, self.name + subscript, origin)

        return [
            (trace_amount(a, axis, 0), trace_amount(b, axis, 1))
            for axis, (a, b) in enumerate(value)
        ]


class Cropping(SpatialLayer):
    """Base class of layers that crop the spatial axes."""

    keeps_dtype = True
    feature_order = FeatureOrder.FORWARDS

    cropping = MarginsParam(f"The amount to crop. {_MARGIN_SYNTAX}", default=1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        output_sizes = []
        for size, (before, after) in zip(sizes, self.cropping, strict=True):
            if not context.can_be_at_least(size, before + after + 1):
                raise ShapeError(
                    f"Cropping {before} and {after} leaves nothing: {get_formula(size)} is {size}.",
                    "Reduce cropping.",
                    param="cropping",
                    sizes=(size,),
                )
            output_sizes.append(size - before - after)
        context.add_output(self.build_output_shape(output_sizes, channels))

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        starts = [before for before, _ in self.cropping]
        stops = [-int(after) or SLICE_END for _, after in self.cropping]
        return builder.add_op(
            "Slice",
            builder.get_input(self.input, self.input.dtype),
            starts,
            stops,
            self.spatial_axes,
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_aligned_input(dtype=None)
        crops = dict(zip(map(code.map_axis, self.spatial_axes), self.cropping, strict=True))
        return x.get_item(
            *[emit_crop_slice(*crops.get(axis, (0, 0))) for axis in range(max(crops) + 1)]
        )


class ZeroPadding(DataFormatLayer):
    """Base class of layers that pad the spatial axes with zeros."""

    keeps_dtype = True
    feature_order = FeatureOrder.FORWARDS

    padding = MarginsParam(f"The amount of zero padding. {_MARGIN_SYNTAX}", default=1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        pairs = zip(sizes, self.padding, strict=True)
        context.add_output(
            self.build_output_shape(
                [size + before + after for size, (before, after) in pairs], channels
            )
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        pads = dict(zip(self.spatial_axes, self.padding, strict=True))
        x = builder.get_input(self.input, get_numeric_dtype(self.input.dtype))
        return pad_tensor(x, [pads.get(axis, (0, 0)) for axis in range(self.input.rank)])

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_aligned_input(dtype=None)
        pads = dict(zip(map(code.map_axis, self.spatial_axes), self.padding, strict=True))
        axis_pads = [pads.get(axis, (0, 0)) for axis in range(min(pads), self.input.rank)]
        return build_call("F.pad", x, to_torch_pads(axis_pads))


class UpSampling(SpatialLayer):
    """Base class of upsampling by an integer factor."""

    summary_terms = ("×{size:uniform}",)

    keeps_dtype = True
    feature_order = FeatureOrder.FORWARDS

    size = SizeTupleParam(
        "The upsampling factor.", length="rank", is_static=True, default=2, is_main=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        pairs = zip(sizes, self.size, strict=True)
        context.add_output(
            self.build_output_shape([size * factor for size, factor in pairs], channels)
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, shape = builder.get_input(self.input, self.input.dtype), self.input.shape
        for axis, factor in zip(self.spatial_axes, self.size, strict=True):
            x = repeat_elements(x, shape, axis, factor)
        return x

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        y = build_call(
            "F.interpolate", self.emit_torch_image(code), scale_factor=collapse_uniform(self.size)
        )
        return y if self.input.dtype == "float32" else code.cast_tensor(y, self.input.dtype)


class Cropping1D(Cropping, category="Reshaping"):
    """Crops the borders of a sequence."""

    rank = 1

    cropping = MarginsParam(f"The amount to crop. {_MARGIN_SYNTAX_1D}", default=1, is_main=True)


class Cropping2D(Cropping, DataFormatLayer, category="Reshaping"):
    """Crops the borders of an image."""

    rank = 2

    cropping = MarginsParam(
        f"The amount to crop. {_MARGIN_SYNTAX}", default=0, palette_default=1, is_main=True
    )


class Cropping3D(Cropping, DataFormatLayer, category="Reshaping"):
    """Crops the borders of a volume."""

    rank = 3


class ZeroPadding1D(ZeroPadding, category="Reshaping"):
    """Pads a sequence with zeros."""

    aliases = ("ZeroPad1d",)
    rank = 1

    padding = MarginsParam(
        f"The amount of zero padding. {_MARGIN_SYNTAX_1D}", default=1, is_main=True
    )


class ZeroPadding2D(ZeroPadding, category="Reshaping"):
    """Pads an image with zeros."""

    aliases = ("ZeroPad2d",)
    rank = 2


class ZeroPadding3D(ZeroPadding, category="Reshaping"):
    """Pads a volume with zeros."""

    aliases = ("ZeroPad3d",)
    rank = 3


class UpSampling1D(UpSampling, category="Reshaping"):
    """Upsamples a sequence by repeating its elements."""

    aliases = ("Upsample",)
    rank = 1


class UpSampling2D(UpSampling, DataFormatLayer, category="Reshaping"):
    """Upsamples an image by an integer factor, with nearest or other interpolation."""

    aliases = ("Upsample",)
    rank = 2

    interpolation = EnumParam(
        "The interpolation method.",
        ("nearest", "bilinear", "bicubic", "bicubic_pytorch", "lanczos3", "lanczos5"),
        default="nearest",
        is_main=True,
    )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        if self.interpolation == "nearest":
            return super().to_onnx(builder)
        x, factors = self.to_channels_first(builder.get_input(self.input)), to_ints(self.size)
        if self.interpolation.startswith("lanczos"):
            shape = tuple(self.input[axis] for axis in (0, self.channel_axis, *self.spatial_axes))
            sizes = [builder.outputs[0][axis] for axis in self.spatial_axes]
            return self.from_channels_first(resample_image(x, shape, sizes, self.interpolation))
        attributes = _RESIZE_ATTRIBUTES[self.interpolation]
        scales = builder.add_constant([1, 1, *factors], [4])
        return self.from_channels_first(builder.add_op("Resize", x, None, scales, **attributes))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.interpolation == "nearest":
            return super().to_torch(code)
        x = self.emit_torch_image(code)
        if self.interpolation in ("bilinear", "bicubic_pytorch"):
            mode = self.interpolation.removesuffix("_pytorch")
            return build_call(
                "F.interpolate", x, scale_factor=collapse_uniform(self.size), mode=mode
            )
        return build_call("upsample_image", x, self.size, self.interpolation)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if self.interpolation != "bicubic_pytorch":
            return super().to_keras(code)
        data_format = self.get_keras_data_format()
        return code.wrap_function(
            build_call("upsample_bicubic", code.get_input(), self.size, data_format=data_format)
        )


class UpSampling3D(UpSampling, DataFormatLayer, category="Reshaping"):
    """Upsamples a volume by repeating its elements."""

    aliases = ("Upsample",)
    rank = 3
