"""Base classes and parameters that several layer categories share."""

from collections.abc import Sequence
from typing import Any

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    EnumParam,
    IntParam,
    KerasObjectParam,
    Param,
    parse_integer,
    parse_list,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Size, SizeOrigin, start_trace

ACTIVATIONS = (
    "linear",
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "sigmoid",
    "tanh",
    "softmax",
    "celu",
    "elu",
    "exponential",
    "glu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_sigmoid_keras2",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "leaky_relu_pytorch",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu6",
    "selu",
    "soft_shrink",
    "softplus",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sparsemax",
    "squareplus",
    "swish",
    "tanh_shrink",
)


class PartialShapeParam(Param[tuple[Size | None, ...]]):
    """A shape in which null means the input's size."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[Size | None, ...]:
        return tuple(
            x if x is None else parse_integer(x, scope, 1, False) for x in parse_list(raw, scope)
        )

    def trace_value(
        self, value: tuple[Size | None, ...], origin: SizeOrigin
    ) -> tuple[Size | None, ...]:
        return tuple(
            size if size is None else start_trace(size, f"{self.name}[{index}]", origin)
            for index, size in enumerate(value)
        )


def create_activation_param(
    doc: str = "The activation function applied to the output.", **options: Any
) -> EnumParam:
    return EnumParam(doc, ACTIVATIONS, null_value="linear", **options)


def create_seed_param() -> IntParam:
    return IntParam("The random seed used in training.", default=None, is_advanced=True)


def infer_activation_shape(
    context: InferenceContext, activation: str, shape: Sequence[Size]
) -> Sequence[Size]:
    """Return the shape after `activation`. Only `glu` changes it."""
    if activation == "glu":
        if not context.can_divide(2, shape[-1]):
            raise ShapeError(
                f"glu halves the last axis, but its size is {shape[-1]}.",
                "Make that size even.",
                param="activation",
                sizes=shape[-1:],
            )
        return [*shape[:-1], shape[-1] // 2]
    if activation == "softmax" and shape and shape[-1] == 1:
        context.add_warning(
            "softmax over a single value is always 1.",
            "Use sigmoid for one probability.",
            "activation",
            [SetParams("Use sigmoid", {"activation": "sigmoid"})],
        )
    return shape


class ElementwiseLayer(Layer):
    """A layer whose output has the shape and the mask of its input."""

    mask_policy = MaskPolicy.PASS
    feature_order = FeatureOrder.PRESERVES

    input = Port()

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.input.shape)

    def get_feature_order(self) -> FeatureOrder:
        axes = self.get_indexed_axes()
        return FeatureOrder.DEPENDS if -1 in axes and len(axes) > 1 else self.feature_order


class TrainableLayer(Layer):
    """Base class of layers with weights."""

    trainable = BoolParam("Whether training updates the weights.", default=True, is_advanced=True)


class BiasMixin(TrainableLayer):
    """Keras's training settings for a layer with a bias."""

    bias_initializer = KerasObjectParam("The initializer of the bias.", "zeros")
    bias_regularizer = KerasObjectParam("The regularizer of the bias.")
    bias_constraint = KerasObjectParam("The constraint on the bias.")
    activity_regularizer = KerasObjectParam("The regularizer of the output.")


class KernelBiasMixin(BiasMixin):
    """Keras's training settings for a layer with a kernel and a bias."""

    kernel_initializer = KerasObjectParam("The initializer of the kernel.", "glorot_uniform")
    kernel_regularizer = KerasObjectParam("The regularizer of the kernel.")
    kernel_constraint = KerasObjectParam("The constraint on the kernel.")


class IdentityBase(ElementwiseLayer):
    """Base class of layers that are the identity at inference."""

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input, self.input.dtype)
