"""Pooling to a given output size."""

from typing import ClassVar

from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    SizeTupleParam,
)
from haibal_gui.core.lowering.code_builder import (
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    build_call,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.traced import (
    ceil_div,
)
from haibal_gui.layers.onnx_helpers import create_range
from haibal_gui.layers.pooling.windows import pool_windows
from haibal_gui.layers.spatial import DataFormatLayer


class AdaptivePooling(DataFormatLayer):
    """Base class of pooling to a given output size, with PyTorch's windows."""

    is_max: ClassVar[bool]
    feature_order = FeatureOrder.FORWARDS

    output_size = SizeTupleParam(
        "The output size of each spatial axis.", length="rank", is_static=True, palette_default=7
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        _, channels = self.split_input_shape(context)
        context.add_output(self.build_output_shape(self.output_size, channels))

    def get_proven_data_format(self) -> str | None:
        return self.data_format

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input)
        for axis, count in zip(self.spatial_axes, self.output_size, strict=True):
            size = self.input[axis]
            if size != count:
                products = create_range(builder, count) * builder.get_size(size)
                stops = (products + builder.get_size(size + count - 1)) / int(count)
                bounds, max_length = (products / int(count), stops), ceil_div(size, count) + 1
                x = pool_windows(
                    x, axis - self.input.rank, size, bounds, max_length, is_max=self.is_max
                )
        return x

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        options = {
            "is_max": omit_default(self.is_max, False),
            "data_format": self.get_keras_data_format(),
        }
        return code.wrap_function(
            build_call("adaptive_pool", code.get_input(), self.output_size, **options)
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        class_name = f"nn.Adaptive{'Max' if self.is_max else 'Avg'}Pool{self.rank}d"
        return code.add_module(class_name, collapse_uniform(self.output_size))(
            self.emit_torch_image(code)
        )


class AdaptiveMaxPooling(AdaptivePooling):
    is_max = True


class AdaptiveAveragePooling(AdaptivePooling):
    is_max = False


class AdaptiveMaxPooling1D(AdaptiveMaxPooling, category="Pooling"):
    """1D max pooling of a sequence to a given size."""

    aliases = ("AdaptiveMaxPool1d",)
    rank = 1


class AdaptiveMaxPooling2D(AdaptiveMaxPooling, category="Pooling"):
    """2D max pooling of an image to a given size."""

    aliases = ("AdaptiveMaxPool2d",)
    rank = 2


class AdaptiveMaxPooling3D(AdaptiveMaxPooling, category="Pooling"):
    """3D max pooling of a volume to a given size."""

    aliases = ("AdaptiveMaxPool3d",)
    rank = 3


class AdaptiveAveragePooling1D(AdaptiveAveragePooling, category="Pooling"):
    """1D average pooling of a sequence to a given size."""

    aliases = ("AdaptiveAvgPool1d",)
    rank = 1


class AdaptiveAveragePooling2D(AdaptiveAveragePooling, category="Pooling"):
    """2D average pooling of an image to a given size."""

    aliases = ("AdaptiveAvgPool2d",)
    rank = 2


class AdaptiveAveragePooling3D(AdaptiveAveragePooling, category="Pooling"):
    """3D average pooling of a volume to a given size."""

    aliases = ("AdaptiveAvgPool3d",)
    rank = 3
