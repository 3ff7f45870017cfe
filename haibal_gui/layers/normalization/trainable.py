"""Normalization with a learned scale."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import MaskPolicy
from haibal_gui.core.layer.feature_order import CHANNELS_FIRST, FeatureOrder, create_order_param
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    FloatParam,
    IntParam,
    IntTupleParam,
    KerasObjectParam,
    Param,
)
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_call,
    build_infix,
    build_slice,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.traced import Shape, Size, get_formula
from haibal_gui.layers.bases import ElementwiseLayer, TrainableLayer
from haibal_gui.layers.code_helpers import emit_broadcast_axes
from haibal_gui.layers.onnx_helpers import create_filled, expand_for_broadcast, move_axis

_EPSILON_DESCRIPTION = "A small constant added to the variance to avoid division by zero."
_FLOAT32_EPSILON = 1.1920929e-07


class AffineNormalization(ElementwiseLayer, TrainableLayer):
    """Base class of normalization layers with a learned `gamma` and `beta`."""

    epsilon = FloatParam(_EPSILON_DESCRIPTION, default=1e-3, pytorch_default=1e-5, minimum=0)
    center = BoolParam("Whether a learned offset, beta, is added.", default=True)
    scale = BoolParam("Whether a learned factor, gamma, is applied.", default=True)
    beta_initializer = KerasObjectParam("The initializer of beta.", "zeros")
    gamma_initializer = KerasObjectParam("The initializer of gamma.", "ones")
    beta_regularizer = KerasObjectParam("The regularizer of beta.")
    gamma_regularizer = KerasObjectParam("The regularizer of gamma.")
    beta_constraint = KerasObjectParam("The constraint on beta.")
    gamma_constraint = KerasObjectParam("The constraint on gamma.")

    def add_affine_weights(self, context: InferenceContext, shape: Shape) -> None:
        if self.scale:
            context.add_weight("gamma", shape, self.gamma_initializer)
        if self.center:
            context.add_weight("beta", shape, self.beta_initializer)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.map_elementwise_weights(gamma="weight", beta="bias")
        mapping.map_elementwise_weights(moving_mean="running_mean", moving_variance="running_var")

    def lower_affine_weights(
        self, builder: OnnxBuilder, shape: Sequence[Size]
    ) -> tuple[OnnxValue, OnnxValue]:
        """Return gamma and beta, with ones or zeros for one that is disabled."""
        gamma = builder.get_weight("gamma") if self.scale else create_filled(builder, shape, 1)
        return gamma, builder.get_weight("beta") if self.center else create_filled(
            builder, shape, 0
        )

    def emit_torch_module(
        self, code: TorchCodeBuilder, module_class: str, *sizes: object, **options: object
    ) -> SourceExpr:
        options["affine"] = omit_default(self.scale or self.center, True)
        module = build_call(module_class, *sizes, eps=omit_default(self.epsilon, 1e-5), **options)
        if self.scale != self.center:
            module = build_call("without", module, "bias" if self.scale else "weight")
        return code.register_module(module)


class BatchNormalization(AffineNormalization, category="Normalization"):
    """Batch normalization. At inference it uses the moving mean and variance."""

    summary_terms = ()

    aliases = ("BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "BN")

    axis = IntParam("The channel axis.", default=-1, is_main=True)
    momentum = FloatParam(
        "The momentum of the moving statistics, as in Keras: 1 minus PyTorch's.",
        default=0.99,
        minimum=0,
        maximum=1,
        is_advanced=True,
    )
    moving_mean_initializer = KerasObjectParam("The initializer of the moving mean.", "zeros")
    moving_variance_initializer = KerasObjectParam(
        "The initializer of the moving variance.", "ones"
    )
    renorm = BoolParam(
        "Whether to use batch renormalization, which adds three weights.",
        default=False,
        is_advanced=True,
    )
    renorm_clipping = Param[object](
        "The renormalization limits: rmax, rmin and dmax.", default=None, is_advanced=True
    )
    renorm_momentum = FloatParam(
        "The momentum of the renormalization statistics.",
        default=0.99,
        minimum=0,
        maximum=1,
        is_advanced=True,
    )
    synchronized = BoolParam(
        "Whether to synchronize statistics across devices.", default=False, is_advanced=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = (self.input.shape[context.normalize_axis(self.axis, self.input)],)
        self.add_affine_weights(context, shape)
        context.add_weight("moving_mean", shape, self.moving_mean_initializer, trainable=False)
        context.add_weight(
            "moving_variance", shape, self.moving_variance_initializer, trainable=False
        )
        if self.renorm:
            context.add_weight("moving_stddev", shape, "ones", trainable=False)
            context.add_weight("renorm_mean", shape, self.moving_mean_initializer, trainable=False)
            context.add_weight("renorm_stddev", shape, "ones", trainable=False)
        context.add_output(self.input.shape)

    def get_indexed_axes(self) -> list[int]:
        return [self.axis % self.input.rank - self.input.rank]

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.rename_weights(
            **{name: name.replace("variance", "var") for name in mapping.weights}
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        rank, channels = self.input.rank, [self.input[self.axis]]
        axis, added_axes = self.axis % rank, [0] * (rank == 1)  # ONNX has the channels on axis 1.
        channel_axis = min(rank - 1, 1)
        y = builder.add_op(
            "BatchNormalization",
            move_axis(builder.get_input(self.input), rank, axis, channel_axis).unsqueeze(
                added_axes
            ),
            *self.lower_affine_weights(builder, channels),
            builder.get_weight("moving_mean"),
            builder.get_weight("moving_variance"),
            epsilon=self.epsilon,
        )
        return move_axis(y.squeeze(added_axes), rank, channel_axis, axis)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        is_mask_usable = self.input.mask_rank == self.input.rank - 1 == self.axis % self.input.rank
        return code.build_declared_layer()(
            code.get_input(), mask=(is_mask_usable and code.get_mask()) or OMITTED
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        rank = self.input.rank
        if not 1 < rank < 6:
            code.raise_unsupported(
                f"PyTorch normalizes batches of 2 to 5 axes, not {rank}. Reshape it first."
            )
        if self.renorm:
            code.add_note("The PyTorch code omits renorm.")
        momentum = omit_default(round(1 - self.momentum, 12), 0.1) if self.trainable else OMITTED
        module_class = f"nn.BatchNorm{max(rank - 2, 1)}d" if self.trainable else "FrozenBatchNorm"
        module = self.emit_torch_module(
            code, module_class, self.input[self.axis], momentum=momentum
        )
        return code.apply_channels_first(module, self.axis % rank)


class AxisNormalization(ElementwiseLayer):
    """Base class of layers that normalize each sample over `axis`."""

    pytorch_forms = (CHANNELS_FIRST,)

    axis = IntTupleParam("The axes to normalize over.", default=-1, is_main=True)
    pytorch_order = create_order_param()

    def get_weight_axes(self) -> list[int]:
        """Return the normalized input axes, in ascending order."""
        return sorted(axis % self.input.rank for axis in self.axis)

    def infer_weight_shape(self, context: InferenceContext) -> Shape:
        return tuple([self.input[a] for a in sorted(context.normalize_axes(self.axis, self.input))])

    def get_indexed_axes(self) -> list[int]:
        return [axis - self.input.rank for axis in self.get_weight_axes()]

    def get_torch_operand(self, code: TorchCodeBuilder) -> tuple[SourceExpr, list[int], object]:
        """Return the input, its normalized axes and their sizes, in the PyTorch weights' order."""
        axes = self.get_weight_axes()
        sizes = [self.input[axis] for axis in axes]
        if code.get_weight_order().channels_first:
            x, axes = code.get_channels_first_input(), [1, *[axis + 1 for axis in axes[:-1]]]
            sizes.insert(0, sizes.pop())
        else:
            x = code.get_feature_input()
        return x, axes, sizes[0] if len(sizes) == 1 else tuple(sizes)

    def apply_on_last_axes(
        self, x: SourceExpr, axes: list[int], apply: Callable[[SourceExpr], SourceExpr]
    ) -> SourceExpr:
        """Return `apply(x)`, with `axes` temporarily moved to the end."""
        if axes[0] + len(axes) == self.input.rank:
            return apply(x)
        source, destination = collapse_uniform(axes), collapse_uniform(range(-len(axes), 0))
        return apply(x.call_method("movedim", source, destination)).call_method(
            "movedim", destination, source
        )


class LayerNormalization(AxisNormalization, AffineNormalization, category="Normalization"):
    """Layer normalization: standardizes each sample's features, then scales and shifts."""

    aliases = ("LayerNorm", "LN")

    rms_scaling = BoolParam(
        "Whether to skip centering, and apply gamma without beta.", default=False
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = self.infer_weight_shape(context)
        if self.rms_scaling:
            context.add_weight("gamma", shape, self.gamma_initializer)
        else:
            self.add_affine_weights(context, shape)
        context.add_output(self.input.shape)

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        if self.get_weight_axes() != [1]:
            raise LayoutError("HAIBAL normalizes along axis 1 only")

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, axes, rank = builder.get_input(self.input), self.get_weight_axes(), self.input.rank
        # ONNX Runtime before 1.27 computes the variance as E[x²] - E[x]², which cancels
        # catastrophically unless the mean is near 0.
        centered = x - x.reduce("Mean", axes)
        if self.rms_scaling:
            scale = _lower_inverse_rms(centered, axes, self.epsilon)
            return x * scale * expand_for_broadcast(builder.get_weight("gamma"), axes, rank)
        order = [*[axis for axis in range(rank) if axis not in axes], *axes]
        y = builder.add_op(
            "LayerNormalization",
            centered.transpose(order),
            *self.lower_affine_weights(builder, [self.input[axis] for axis in axes]),
            axis=-len(axes),
            epsilon=self.epsilon,
        )
        return y.transpose([order.index(axis) for axis in range(rank)])

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        (x, axes, sizes), rank = self.get_torch_operand(code), self.input.rank
        if self.rms_scaling:
            x, scale = (
                code.assign_variable("signal", x),
                emit_broadcast_axes(code.get_weight("weight"), axes, rank),
            )
            variance = code.assign_variable(
                "variance", x.call_method("var", tuple(axes), correction=0, keepdim=True)
            )
            inverse = build_call("torch.rsqrt", build_infix("+", [variance, self.epsilon]))
            return build_infix("*", [x, inverse, scale])
        if self.scale or self.center:
            return self.apply_on_last_axes(
                x, axes, self.emit_torch_module(code, "nn.LayerNorm", sizes)
            )

        def normalize(x: SourceExpr) -> SourceExpr:
            x = code.assign_variable("signal", x)
            shape = x.get_attribute("shape").get_item(build_slice(-len(axes)))
            return build_call("F.layer_norm", x, shape, eps=self.epsilon)

        return self.apply_on_last_axes(x, axes, normalize)


class RMSNormalization(AxisNormalization, TrainableLayer, category="Normalization"):
    """RMS normalization: divides by the root mean square, then scales."""

    aliases = ("RMSNorm",)
    mask_policy = MaskPolicy.DROP

    epsilon = FloatParam(
        _EPSILON_DESCRIPTION, default=1e-6, pytorch_default=_FLOAT32_EPSILON, minimum=0
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_weight("scale", self.infer_weight_shape(context), "ones")
        if self.get_weight_axes()[0] != self.input.rank - len(self.axis):
            raise ShapeError(
                f"axis is {list(self.axis)}, but the scale applies to {self.input}'s last axes.",
                "Choose the last axes, or move these there with Permute.",
                param="axis",
                quick_fixes=[SetParams("Normalize the last axis", {"axis": None})],
            )
        context.add_output(self.input.shape)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.map_elementwise_weights(scale="weight")

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input)
        return x * _lower_inverse_rms(x, self.axis, self.epsilon) * builder.get_weight("scale")

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x, axes, sizes = self.get_torch_operand(code)
        return self.apply_on_last_axes(
            x, axes, code.add_module("nn.RMSNorm", sizes, eps=self.epsilon)
        )


class GroupNormalization(AffineNormalization, category="Normalization"):
    """Group normalization: standardizes each sample within groups of channels."""

    aliases = ("GroupNorm", "InstanceNorm")
    alias_params: ClassVar = {"InstanceNorm": {"groups": -1}}

    groups = IntParam(
        "The number of groups; -1 for one per channel.", default=32, minimum=-1, is_main=True
    )
    axis = IntParam("The channel axis.", default=-1)

    def get_group_count(self) -> int:
        return int(self.input[self.axis]) if self.groups == -1 else self.groups

    def infer_shapes(self, context: InferenceContext) -> None:
        if context.normalize_axis(self.axis, self.input) == 0:
            raise ShapeError("axis is the batch axis.", "Choose another axis.", param="axis")
        size = self.input[self.axis]
        channels = context.require_static(size, "The number of channels")
        if self.groups == 0 or channels % self.groups:
            valid_groups = math.gcd(channels, self.groups)
            raise ShapeError(
                f"{get_formula(size)} is {channels}, which does not divide into {self.groups} "
                "groups.",
                "Choose a number of groups that divides the channels.",
                param="groups",
                sizes=(size,),
                quick_fixes=[SetParams(f"Set groups to {valid_groups}", {"groups": valid_groups})],
            )
        self.add_affine_weights(context, (size,))
        context.add_output(self.input.shape)

    def get_feature_order(self) -> FeatureOrder:
        return FeatureOrder.DEPENDS  # Groups are consecutive features.

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        rank = self.input.rank
        axis = self.axis % rank
        x = move_axis(builder.get_input(self.input), rank, axis, 1)
        grouped = x.reshape([0, self.get_group_count(), -1])
        ones, zeros = (
            create_filled(builder, [self.get_group_count()], number) for number in (1, 0)
        )
        y = builder.add_op("InstanceNormalization", grouped, ones, zeros, epsilon=self.epsilon)
        y = move_axis(builder.add_op("Reshape", y, builder.add_op("Shape", x)), rank, 1, axis)
        gamma, beta = self.lower_affine_weights(builder, [self.input[axis]])
        return y * expand_for_broadcast(gamma, [axis], rank) + expand_for_broadcast(
            beta, [axis], rank
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        channels = self.input[self.axis]
        groups = channels if self.groups == -1 else self.groups
        module = self.emit_torch_module(code, "nn.GroupNorm", groups, channels)
        return code.apply_channels_first(
            module, self.axis % self.input.rank, reorder=groups in (1, channels)
        )


def _lower_inverse_rms(x: OnnxValue, axes: Sequence[int], epsilon: float) -> OnnxValue:
    return x.graph.add_op(
        "Reciprocal", x.graph.add_op("Sqrt", (x * x).reduce("Mean", axes) + epsilon)
    )
