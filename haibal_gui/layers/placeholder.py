"""A placeholder for a layer type that is not in the registry."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, ListPort
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import EnumParam, Param, ParamError, StringParam
from haibal_gui.core.lowering.code_builder import CodeBuilder, EmitResult
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Shape, SizeOrigin, start_trace
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.layers.interface import BatchShapeParam
from haibal_gui.layers.reshaping.axes import OutputCountParam


class ShapeListParam(Param[tuple[Shape, ...]]):
    """A list of shapes that include the batch size, or a single such shape."""

    _shape = BatchShapeParam("")

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[Shape, ...]:
        shapes = raw if isinstance(raw, list) and raw and isinstance(raw[0], list) else [raw]
        if len(shapes) > limits.MAX_OUTPUT_COUNT:
            raise ParamError(f"A layer has at most {limits.MAX_OUTPUT_COUNT} outputs.")
        return tuple(ShapeListParam._shape.parse_value(shape, scope, rank) for shape in shapes)

    def trace_value(self, value: tuple[Shape, ...], origin: SizeOrigin) -> tuple[Shape, ...]:
        return tuple(
            tuple(
                start_trace(size, f"{self.name}[{index}][{axis}]", origin)
                for axis, size in enumerate(shape)
            )
            for index, shape in enumerate(value)
        )


class Placeholder(Layer, category="Model"):
    """Represents a custom layer by its declared output shapes. It cannot be run."""

    aliases = ("Lambda", "custom layer", "unknown layer")
    is_keras_layer = False
    feature_order = FeatureOrder.DEPENDS

    inputs = ListPort("The inputs of the custom layer.", minimum=0)
    class_name = StringParam("The class name of the custom layer.", palette_default="Lambda")
    output_shapes = ShapeListParam("The shape of each output, the batch first.", default=None)
    outputs = OutputCountParam(
        "The number of outputs, if output_shapes is unset.", default=1, minimum=1
    )
    dtype = EnumParam("The output data type.", DTYPE_BYTES, default="float32")
    config = Param[Any](
        "The layer's original configuration, stored unchanged.", default=None, is_advanced=True
    )

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        return str(raw.get("class_name", ""))

    @classmethod
    def strip_instance_names(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(config := raw.get("config"), dict):
            return raw
        return raw | {"config": {key: value for key, value in config.items() if key != "name"}}

    def validate_params(self) -> None:
        if self.output_shapes is None:
            raise ShapeError(
                f"{self.class_name:.60} is not a known layer, so its output shape is unknown.",
                "Set output_shapes, such as [batch, 64].",
                param="output_shapes",
            )

    def get_output_names(self) -> tuple[str, ...]:
        count = len(self.output_shapes or ()) or self.outputs
        return ("output", *[f"output_{index}" for index in range(1, count)])

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_warning(
            f"{self.class_name:.60} is not a known layer: its output shapes are taken as given, "
            "the totals exclude its weights, and it cannot be run.",
            "Replace it with known layers, or keep output_shapes consistent with its inputs.",
            "output_shapes",
        )
        for shape in self.output_shapes:
            context.add_output(shape, dtype=self.dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.mark_unsupported(
            f"This is a placeholder for {self.class_name:.60}, which cannot be computed. "
            "Replace it with known layers."
        )

    def to_keras(self, code: CodeBuilder) -> EmitResult:
        code.raise_unsupported(
            f"{self.class_name:.60} is only a placeholder. Replace it with known layers."
        )

    to_torch = to_keras
