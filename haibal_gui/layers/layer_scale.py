"""A learned scale for each channel of a residual branch."""

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import FloatParam, IntParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import build_infix
from haibal_gui.layers.bases import ElementwiseLayer, TrainableLayer
from haibal_gui.layers.code_helpers import emit_broadcast_axes
from haibal_gui.layers.onnx_helpers import expand_for_broadcast


class LayerScale(ElementwiseLayer, TrainableLayer, category="Normalization"):
    """Multiplies each channel by a learned scale."""

    aliases = ("channel scale", "gamma")
    is_keras_layer = False

    axis = IntParam("The channel axis.", default=-1)
    init_value = FloatParam("The initial value of the scale.", default=1e-5)

    def get_channel_axis(self) -> int:
        return self.axis % self.input.rank

    def infer_shapes(self, context: InferenceContext) -> None:
        if context.normalize_axis(self.axis, self.input) == 0 and self.input.is_batched:
            raise ShapeError("axis is the batch axis.", "Choose another axis.", param="axis")
        initializer = {"class_name": "Constant", "config": {"value": self.init_value}}
        context.add_weight("scale", [self.input[self.axis]], initializer)
        context.add_output(self.input.shape)

    def get_indexed_axes(self) -> list[int]:
        return [self.get_channel_axis() - self.input.rank]

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("gamma", mapping["scale"].permute_features(mapping.order.input_features))

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        gamma, axes = builder.get_weight("scale"), [self.get_channel_axis()]
        return builder.get_input(self.input) * expand_for_broadcast(gamma, axes, self.input.rank)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.build_declared_layer(subclass=self.type_name)(code.get_input())

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_feature_input()
        gamma, axes = code.get_weight("gamma"), [self.get_channel_axis()]
        return build_infix("*", [x, emit_broadcast_axes(gamma, axes, self.input.rank)])
