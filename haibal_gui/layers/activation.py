"""Activation functions as layers."""

from typing import ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import FloatParam, IntTupleParam, KerasObjectParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_call,
    build_infix,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.layers.activation_code import AXIS_ACTIVATIONS, apply_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import (
    ElementwiseLayer,
    TrainableLayer,
    create_activation_param,
    infer_activation_shape,
)
from haibal_gui.layers.code_helpers import emit_expand_axes


class Activation(ElementwiseLayer, category="Activation"):
    """Element-wise activation function, such as relu, gelu or sigmoid."""

    is_titled_by_summary = True

    aliases = ("GELU", "Swish", "SiLU", "Sigmoid", "Tanh", "SELU", "Mish", "SoftPlus", "SoftSign")

    activation = create_activation_param("The activation function.", palette_default="relu")

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.activation == "glu":
            context.require_axes("input", ("...", "features"))
        context.add_output(infer_activation_shape(context, self.activation, self.input.shape))

    def get_feature_order(self) -> FeatureOrder:
        return FeatureOrder.DEPENDS if self.activation == "glu" else self.feature_order

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return ONNX_ACTIVATIONS[self.activation](builder.get_input(self.input))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = (
            code.get_aligned_input()
            if self.activation in AXIS_ACTIVATIONS
            else code.get_elementwise_input()
        )
        return apply_torch_activation(self.activation, x, code.map_axis(-1))


class ReLU(ElementwiseLayer, category="Activation"):
    """Rectified linear unit, with an optional maximum, negative slope and threshold."""

    summary_terms = ("≤ {max_value}",)

    aliases = ("rectifier", "ReLU6")
    alias_params: ClassVar = {"ReLU6": {"max_value": 6}}

    max_value = FloatParam(
        "The maximum output value. Unbounded if unset.", default=None, minimum=0, is_main=True
    )
    negative_slope = FloatParam("The slope below the threshold.", default=0.0, minimum=0)
    threshold = FloatParam(
        "The value below which inputs are zeroed or scaled.", default=0.0, minimum=0
    )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input)
        y = (
            builder.add_op("ThresholdedRelu", x, alpha=self.threshold)
            if self.threshold
            else builder.add_op("Relu", x)
        )
        if self.max_value is not None:
            y = builder.add_op("Clip", y, 0, self.max_value)
        if self.negative_slope:
            y = y + builder.add_op("Min", x - self.threshold, 0) * self.negative_slope
        return y

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x, slope, threshold = code.get_elementwise_input(), self.negative_slope, self.threshold
        if not slope and not threshold and self.max_value in (None, 6):
            return build_call("F.relu" if self.max_value is None else "F.relu6", x)
        return build_call(
            "damped_relu",
            x,
            max_value=omit_default(self.max_value, None),
            negative_slope=omit_default(slope, 0.0),
            threshold=omit_default(threshold, 0.0),
        )


class LeakyReLU(ElementwiseLayer, category="Activation"):
    """Leaky rectified linear unit: scales negative values by a fixed slope."""

    negative_slope = FloatParam(
        "The slope below zero.", default=0.3, pytorch_default=0.01, minimum=0, is_main=True
    )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("LeakyRelu", builder.get_input(self.input), alpha=self.negative_slope)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call("F.leaky_relu", code.get_elementwise_input(), self.negative_slope)


class ELU(ElementwiseLayer, category="Activation"):
    """Exponential linear unit: x if x > 0, else alpha * (exp(x) - 1)."""

    alpha = FloatParam(
        "The scale of the negative branch, which saturates at -alpha.", default=1.0, is_main=True
    )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("Elu", builder.get_input(self.input), alpha=self.alpha)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call(
            "F.elu", code.get_elementwise_input(), alpha=omit_default(self.alpha, 1.0)
        )


class ThresholdedReLU(ElementwiseLayer, category="Activation"):
    """Thresholded rectified linear unit: x if x > theta, else 0."""

    aliases = ("Threshold",)

    theta = FloatParam("The threshold.", default=1.0, minimum=0, is_main=True)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("ThresholdedRelu", builder.get_input(self.input), alpha=self.theta)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.build_layer("layers.ReLU", threshold=self.theta)(code.get_input())

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call("F.threshold", code.get_elementwise_input(), self.theta, 0.0)


class PReLU(ElementwiseLayer, TrainableLayer, category="Activation"):
    """Parametric rectified linear unit: scales negative values by learned slopes."""

    shared_axes = IntTupleParam(
        "The axes along which one slope is shared.", default=None, is_main=True
    )
    alpha_initializer = KerasObjectParam("The initializer of the slopes.", "zeros")
    alpha_regularizer = KerasObjectParam("The regularizer of the slopes.")
    alpha_constraint = KerasObjectParam("The constraint on the slopes.")

    def infer_shapes(self, context: InferenceContext) -> None:
        non_batch_axes = range(1, self.input.rank)
        shared_axis_set = set(self.shared_axes or ())
        if not shared_axis_set <= set(non_batch_axes):
            raise ShapeError(
                f"shared_axes is {sorted(shared_axis_set)}, but the input is {self.input}.",
                f"Choose axes from 1 to {self.input.rank - 1}.",
                param="shared_axes",
            )
        if (
            symbolic_axes := {
                axis for axis in non_batch_axes if get_static_value(self.input[axis]) is None
            }
            - shared_axis_set
        ):
            axes = sorted(shared_axis_set | symbolic_axes)
            raise ShapeError(
                f"The size of alpha must be fixed, but the input is {self.input}.",
                "Add the symbolic axes to shared_axes, or give their sizes a value.",
                param="shared_axes",
                sizes=[self.input[axis] for axis in sorted(symbolic_axes)],
                quick_fixes=[SetParams(f"Set shared_axes to {axes}", {"shared_axes": axes})],
            )
        shape = [1 if axis in shared_axis_set else self.input[axis] for axis in non_batch_axes]
        context.add_weight("alpha", shape, self.alpha_initializer)
        context.add_output(self.input.shape)

    def get_indexed_axes(self) -> list[int]:
        rank, shared_axes = self.input.rank, self.shared_axes or ()
        axes = [axis for axis in range(1, rank) if axis not in shared_axes]
        return [axis - rank for axis in axes if self.input[axis] != 1]

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        """Map `alpha` to nn.PReLU's weight if it has one slope or one per channel."""
        alpha = mapping["alpha"]
        if sum(size > 1 for size in alpha.shape) <= 1:
            mapping.add_array(
                "weight", alpha.to_vector().permute_features(mapping.order.input_features)
            )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("PRelu", builder.get_input(self.input), builder.get_weight("alpha"))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        axes = [axis + self.input.rank for axis in self.get_indexed_axes()]
        if len(axes) > 1:
            x = code.assign_variable("signal", code.get_input())
            return build_call(
                "torch.where",
                build_infix(">", [x, 0]),
                x,
                build_infix("*", [code.get_weight("alpha"), x]),
            )
        module = code.add_module("nn.PReLU", self.input[axes[0]] if axes else 1, init=0.0)
        return (
            code.apply_channels_first(module, axes[0])
            if axes
            else module(code.get_elementwise_input())
        )


class Softmax(ElementwiseLayer, category="Activation"):
    """Softmax: normalizes logits to probabilities that sum to 1."""

    axis = IntTupleParam("The axes to normalize over.", default=-1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.normalize_axes(self.axis, self.input)
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        """Masked positions get probability 0 if a normalized axis is masked."""
        x, axes = builder.get_input(self.input), [axis % self.input.rank for axis in self.axis]
        mask = (
            builder.get_mask(self.input, self.input.rank)
            if min(axes) < self.input.mask_rank
            else None
        )
        if mask:
            x = builder.add_op("Where", mask, x, -1e9)
        if len(axes) == 1:
            y = builder.add_op("Softmax", x, axis=axes[0])
        else:
            exponentials = builder.add_op("Exp", x - x.reduce("Max", axes))
            y = exponentials / exponentials.reduce("Sum", axes)
        return builder.add_op("Where", mask, y, 0) if mask else y

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x, mask = code.get_input(), self._emit_padding_mask(code)
        if mask or not self.input.mask_rank:
            return code.build_declared_layer()(x, mask=mask or OMITTED)
        # The Keras layer would read the mask attached to the tensor, and misalign it.
        return code.call_function("softmax", x, axis=collapse_uniform(self.axis))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        mask = self._emit_padding_mask(code)
        x = (
            build_call("torch.where", mask, code.get_input(), -1e9)
            if mask
            else code.get_aligned_input()
        )
        axes = tuple(map(code.map_axis, self.axis))
        if len(axes) == 1:
            y = build_call("F.softmax", x, dim=axes[0])
        else:
            x = code.assign_variable("logits", x)
            y = build_call(
                "torch.exp", build_infix("-", [x, x.call_method("logsumexp", axes, keepdim=True)])
            )
        return build_call("torch.where", mask, y, 0) if mask else y

    def _emit_padding_mask(self, code: CodeBuilder) -> SourceExpr | None:
        """Return the broadcastable mask, or None if it covers no normalized axis."""
        rank, mask_rank, mask = self.input.rank, self.input.mask_rank, code.get_mask()
        is_masked = mask and min(axis % rank for axis in self.axis) < mask_rank
        return emit_expand_axes(mask, range(mask_rank), rank) if mask and is_masked else None
