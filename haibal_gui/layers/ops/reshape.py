"""A reshape of all axes, the batch axis included."""

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder, create_order_param
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import SizeTupleParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.sizes.traced import format_shape, multiply_sizes
from haibal_gui.layers.code_helpers import replace_unknown_size


class ReshapeTensor(Layer, category="Arithmetic"):
    """Reshapes all axes, including the batch axis, in row-major order."""

    aliases = ("ops.reshape", "merge batch", "split batch")
    is_keras_layer = False
    keeps_dtype = True
    feature_order = FeatureOrder.REGROUPS

    input = Port()
    shape = SizeTupleParam(
        "All output sizes, such as [batch * T, 64]. One may be -1, which is inferred.",
        minimum=-1,
        palette_default=["batch", -1],
    )
    pytorch_order = create_order_param()

    def validate_params(self) -> None:
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ShapeError(
                f"shape is {format_shape(self.shape)}.",
                "Use sizes of at least 1, and at most one -1.",
                param="shape",
            )

    def infer_shapes(self, context: InferenceContext) -> None:
        input_count = multiply_sizes(self.input.shape)
        explicit_count = multiply_sizes(size for size in self.shape if size != -1)
        is_compatible = context.can_divide if -1 in self.shape else context.can_be_equal
        if not is_compatible(explicit_count, input_count):
            raise ShapeError(
                f"The input {self.input} has {input_count} elements, but shape "
                f"{format_shape(self.shape)} requires "
                f"{'a multiple of ' if -1 in self.shape else ''}{explicit_count}.",
                "Use sizes whose product is the input's element count. A -1 is inferred.",
                param="shape",
                sizes=(input_count,),
            )
        context.add_output(
            [input_count // explicit_count if size == -1 else size for size in self.shape]
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input, self.input.dtype).reshape(self.shape)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.call_function(
            "reshape", code.get_input(dtype=None), tuple(replace_unknown_size(self.shape))
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.get_input(dtype=None).call_method(
            "reshape", tuple(replace_unknown_size(self.shape))
        )
