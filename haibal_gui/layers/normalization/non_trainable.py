"""Normalization layers without trainable weights."""

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, IntTupleParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    BinaryOp,
    build_call,
    build_infix,
    collapse_uniform,
    to_expr,
)
from haibal_gui.core.sizes.traced import Shape, format_shape, get_static_value
from haibal_gui.layers.array_param import ArrayParam, ConstantArray
from haibal_gui.layers.bases import ElementwiseLayer, TrainableLayer
from haibal_gui.layers.code_helpers import emit_broadcast_axes
from haibal_gui.layers.onnx_helpers import expand_for_broadcast, normalize_l2


def _check_broadcastable(
    context: InferenceContext, param: str, array: ConstantArray, shape: Shape
) -> None:
    """Raise ShapeError if the `array` in `param` does not broadcast to `shape`."""
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if len(array.shape) > len(shape) or not all(
        a == 1 or context.can_be_equal(a, b) for a, b in pairs
    ):
        raise ShapeError(
            f"{param} has the shape {format_shape(array.shape)}, which does not broadcast to "
            f"{format_shape(shape)}.",
            "Give a scalar, or one value per channel.",
            param=param,
            sizes=shape[-1:],
        )


class UnitNormalization(ElementwiseLayer, category="Normalization"):
    """L2 normalization: scales each vector to unit norm."""

    aliases = ("L2 normalize",)

    axis = IntTupleParam("The axes to normalize over.", default=-1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.normalize_axes(self.axis, self.input)
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return normalize_l2(builder.get_input(self.input), self.axis, 1e-12)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call(
            "F.normalize",
            code.get_aligned_input(),
            dim=collapse_uniform(map(code.map_axis, self.axis)),
        )


class Normalization(ElementwiseLayer, TrainableLayer, category="Normalization"):
    """Standardizes features with a fixed mean and variance."""

    aliases = ("standardize", "z-score")

    axis = IntTupleParam("The axes that have separate statistics; [] for none.", default=-1)
    mean = ArrayParam(
        "The mean. If unset, it is a non-trainable weight.", default=None, is_main=True
    )
    variance = ArrayParam(
        "The variance. If unset, it is a non-trainable weight.", default=None, is_main=True
    )
    invert = BoolParam("Whether to apply the inverse transformation.", default=False)

    def validate_params(self) -> None:
        if (self.mean is None) != (self.variance is None):
            missing = "mean" if self.mean is None else "variance"
            raise ShapeError(f"{missing} is unset.", "Set both or neither.", param=missing)

    def get_weight_axes(self) -> list[int]:
        """Return the input axes that have separate statistics, in ascending order."""
        return sorted(axis % self.input.rank for axis in self.axis)

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.axis:
            context.normalize_axes(self.axis, self.input)
        shape = tuple(self.input[axis] for axis in self.get_weight_axes())
        if self.mean is None:
            context.add_weight("mean", shape, "zeros", trainable=False)
            context.add_weight("variance", shape, "ones", trainable=False)
            context.add_weight("count", [], "zeros", trainable=False)
        else:
            _check_broadcastable(context, "mean", self.mean, shape)
            _check_broadcastable(context, "variance", self.variance, shape)
        context.add_output(self.input.shape)

    def get_feature_order(self) -> FeatureOrder:
        is_per_feature = self.input.rank - 1 in self.get_weight_axes()
        return FeatureOrder.DEPENDS if is_per_feature else self.feature_order

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        axes, statistics = self.get_weight_axes(), []
        for name, array in (("mean", self.mean), ("variance", self.variance)):
            value = (
                builder.get_weight(name)
                if array is None
                else builder.add_constant(array.values, array.shape)
            )
            array_axes = axes if array is None else axes[len(axes) - len(array.shape) :]
            statistics.append(expand_for_broadcast(value, array_axes, self.input.rank))
        mean, variance = statistics
        x, stddev = (
            builder.get_input(self.input),
            builder.add_op("Max", builder.add_op("Sqrt", variance), 1e-7),
        )
        return x * stddev + mean if self.invert else (x - mean) / stddev

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if any(get_static_value(self.input[axis]) is None for axis in self.axis):
            code.raise_unsupported(
                f"Keras needs a fixed size on axis in {self.input}. Give it a value."
            )
        return super().to_keras(code)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x, axes, rank = (
            code.assign_variable("signal", code.get_input()),
            self.get_weight_axes(),
            self.input.rank,
        )
        statistics = []
        for name, array in (("mean", self.mean), ("variance", self.variance)):
            value = (
                code.get_weight(name)
                if array is None
                else x.call_method("new_tensor", array.to_nested_list())
            )
            array_axes = axes if array is None else axes[len(axes) - len(array.shape) :]
            statistics.append(
                code.assign_variable(name, emit_broadcast_axes(value, array_axes, rank))
            )
        mean, variance = statistics
        scale = variance.call_method("sqrt").call_method("clamp", min=1e-7)
        if self.invert:
            return BinaryOp("+", (build_infix("*", [x, scale]), mean))
        return build_infix("/", [build_infix("-", [x, mean]), scale])


class Rescaling(ElementwiseLayer, category="Normalization"):
    """Computes input * scale + offset with fixed values."""

    scale = ArrayParam("The scale: a scalar, or one value per channel.", palette_default=1 / 255)
    offset = ArrayParam(
        "The offset: a scalar, or one value per channel.", default=0.0, is_main=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = self.input.shape
        for param, array in (("scale", self.scale), ("offset", self.offset)):
            if shape and shape[-1] == 1 and array.shape:
                # A single channel broadcasts to the array's last axis.
                shape = (*shape[:-1], array.shape[-1])
            _check_broadcastable(context, param, array, shape)
        context.add_output(shape)

    def get_feature_order(self) -> FeatureOrder:
        has_vector = any(x.shape[-1:] not in ((), (1,)) for x in (self.scale, self.offset))
        return FeatureOrder.DEPENDS if has_vector else self.feature_order

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        scale, offset = (builder.add_constant(x.values, x.shape) for x in (self.scale, self.offset))
        return builder.get_input(self.input) * scale + offset

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = (
            code.assign_variable("signal", code.get_input())
            if self.scale.shape or self.offset.shape
            else code.get_elementwise_input()
        )
        y = build_infix("*", [x, self.scale.emit_torch_operand(x)])
        offset = to_expr(self.offset.emit_torch_operand(x))
        return y if offset in (to_expr(0), to_expr(0.0)) else BinaryOp("+", (y, offset))
