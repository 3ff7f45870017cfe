"""Pooling over all spatial axes."""

from haibal_gui.core.layer.base import MaskPolicy
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_call,
    collapse_uniform,
    omit_default,
)
from haibal_gui.layers.code_helpers import emit_expand_axes
from haibal_gui.layers.spatial import DataFormatLayer


class GlobalPooling(DataFormatLayer):
    """Base class of layers that reduce all spatial axes."""

    feature_order = FeatureOrder.FORWARDS

    keepdims = BoolParam(
        "Whether to keep the pooled axes with size 1.", default=False, is_main=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        _, channels = self.split_input_shape(context)
        context.add_output(
            self.build_output_shape([1] * self.rank if self.keepdims else [], channels)
        )

    def emit_torch_reduction(self, code: TorchCodeBuilder, method: str) -> SourceExpr:
        x = code.get_aligned_input()
        axes = collapse_uniform(map(code.map_axis, self.spatial_axes))
        if self.channels_first and code.map_axis(-1) == 1:
            x, axes = code.get_input(), collapse_uniform(self.spatial_axes)
        return x.call_method(method, dim=axes, keepdim=omit_default(self.keepdims, False))

    def get_proven_data_format(self) -> str | None:
        return self.data_format


class GlobalMaxPooling(GlobalPooling):
    """Base class of global max pooling."""

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input).reduce(
            "Max", self.spatial_axes, keep_dims=self.keepdims
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return self.emit_torch_reduction(code, "amax")


class GlobalAveragePooling(GlobalPooling):
    """Base class of global average pooling."""

    is_vectorizer = True

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, axes, keepdims = builder.get_input(self.input), self.spatial_axes, self.keepdims
        mask = builder.get_mask(self.input, 2) if self.mask_policy is MaskPolicy.USE else None
        if mask is None:
            return x.reduce("Mean", axes, keep_dims=keepdims)
        mask = builder.add_op("Expand", mask, [1, self.input[axes[0]]]).unsqueeze(
            [self.channel_axis]
        )
        steps = mask.cast(x.dtype).reduce("Sum", axes, keep_dims=keepdims)
        return builder.add_op("Where", mask, x, 0).reduce("Sum", axes, keep_dims=keepdims) / steps

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        mask = code.get_mask() if self.mask_policy is MaskPolicy.USE else None
        return code.build_declared_layer()(code.get_input(), mask=mask or OMITTED)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.mask_policy is not MaskPolicy.USE or not (mask := code.get_mask()):
            return self.emit_torch_reduction(code, "mean")
        steps, keepdims = self.spatial_axes[0], omit_default(self.keepdims, False)
        return build_call(
            "masked_mean",
            code.get_input(),
            emit_expand_axes(mask, (0, steps), 3),
            dim=steps,
            keepdim=keepdims,
        )


class GlobalMaxPooling1D(GlobalMaxPooling, category="Pooling"):
    """1D global max pooling: the maximum of each channel of a sequence."""

    aliases = ("GlobalMaxPool1D", "AdaptiveMaxPool1d")
    rank = 1


class GlobalMaxPooling2D(GlobalMaxPooling, category="Pooling"):
    """2D global max pooling: the maximum of each channel of an image."""

    aliases = ("GlobalMaxPool2D", "AdaptiveMaxPool2d")
    rank = 2


class GlobalMaxPooling3D(GlobalMaxPooling, category="Pooling"):
    """3D global max pooling: the maximum of each channel of a volume."""

    aliases = ("GlobalMaxPool3D", "AdaptiveMaxPool3d")
    rank = 3


class GlobalAveragePooling1D(GlobalAveragePooling, category="Pooling"):
    """1D global average pooling: the mean of each channel over unmasked time steps."""

    aliases = ("GlobalAvgPool1D", "AdaptiveAvgPool1d", "mean pooling")
    mask_policy = MaskPolicy.USE
    rank = 1

    def infer_shapes(self, context: InferenceContext) -> None:
        super().infer_shapes(context)
        if self.channels_first and self.input.mask_rank > 1:
            fix = "The mask is on axis 1. Use channels_last, or Permute the input first."
            context.require_equal(self.input[1], self.input[2], fix)


class GlobalAveragePooling2D(GlobalAveragePooling, category="Pooling"):
    """2D global average pooling: the mean of each channel of an image."""

    aliases = ("GlobalAvgPool2D", "AdaptiveAvgPool2d")
    rank = 2


class GlobalAveragePooling3D(GlobalAveragePooling, category="Pooling"):
    """3D global average pooling: the mean of each channel of a volume."""

    aliases = ("GlobalAvgPool3D", "AdaptiveAvgPool3d")
    rank = 3
