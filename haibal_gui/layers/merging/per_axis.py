"""Concatenate and Dot, which merge tensors along one axis."""

from string import ascii_letters
from typing import ClassVar

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, ListPort, MaskPolicy
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, IntParam, IntTupleParam
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import FULL_SLICE, build_call
from haibal_gui.core.sizes.traced import multiply_sizes, select_simpler, sum_sizes
from haibal_gui.layers.broadcasting import describe_mismatch
from haibal_gui.layers.code_helpers import combine_masks, emit_expand_axes
from haibal_gui.layers.merging.base import MergeBase
from haibal_gui.layers.onnx_helpers import move_axis, normalize_l2


class Concatenate(MergeBase, category="Merging"):
    """Concatenates tensors along one axis."""

    aliases = ("cat", "concat")
    feature_order = FeatureOrder.CONCATENATES

    axis = IntParam("The axis to concatenate along.", default=-1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        first = self.inputs[0]
        axis = context.normalize_axis(self.axis, first)
        shape = list(first.shape)
        for other in dict.fromkeys(self.inputs[1:]):
            if other.rank != first.rank:
                raise ShapeError(
                    f"{first} has {first.rank} axes and {other} has {other.rank}.",
                    "Flatten or reshape one of them, so that their ranks are equal.",
                    quick_fixes=self.suggest_fixes(self.inputs.index(other)),
                )
            for index, size in enumerate(other.shape):
                if index == axis:
                    continue
                if not context.can_be_equal(shape[index], size):
                    raise ShapeError(
                        describe_mismatch(index, shape[index], size),
                        f"Only the concatenation axis, {axis}, may differ.",
                        sizes=(shape[index], size),
                    )
                shape[index] = select_simpler(shape[index], size)
        shape[axis] = sum_sizes([tensor.shape[axis] for tensor in self.inputs])
        self.add_merged_output(context, tuple(shape), axis)

    def get_feature_order(self) -> FeatureOrder:
        joins_features = self.axis in (-1, self.inputs[0].rank - 1)
        return self.feature_order if joins_features else FeatureOrder.PRESERVES

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        (result,) = builder.outputs
        axis, rank = self.axis % result.rank, result.mask_rank
        masks = [builder.get_mask(tensor, rank) for tensor in self.inputs]
        if axis < rank:
            expanded_masks = [
                builder.add_op(
                    "Expand", mask or builder.add_constant([True], (), "bool"), tensor[:rank]
                )
                for tensor, mask in zip(self.inputs, masks, strict=True)
            ]
            builder.set_mask(builder.add_op("Concat", *expanded_masks, axis=axis))
        elif rank:
            builder.set_mask(self.lower_merged_mask(masks))
        return builder.add_op("Concat", *self.lower_operands(builder), axis=axis)

    def emit_output_mask(self, code: CodeBuilder) -> None:
        """Concatenate the masks if they cover `axis`. An unmasked input counts as all true."""
        rank, axis = (
            max(tensor.mask_rank for tensor in self.inputs),
            self.axis % self.inputs[0].rank,
        )
        if axis >= rank:
            return super().emit_output_mask(code)
        masks = []
        for slot, tensor in enumerate(self.inputs):
            mask = code.get_mask("inputs", slot)
            if mask is None or tensor.mask_rank < rank:
                steps = code.get_input("inputs", slot, dtype=None).get_item(
                    ..., *[0] * (tensor.rank - rank)
                )
                all_true = code.cast_tensor(code.call_function("ones_like", steps), "bool")
                mask = combine_masks(
                    "&", [all_true, mask and emit_expand_axes(mask, range(tensor.mask_rank), rank)]
                )
            masks.append(mask)
        code.set_mask(code.call_function("concatenate", masks, axis=axis))
        return None

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        self.emit_output_mask(code)
        dtype, first = self.get_common_dtype(), self.inputs[0]
        if first.rank == 2 and self.axis % 2:
            return code.call_function(
                "concatenate", code.get_concatenation_inputs("inputs", dtype), axis=1
            )
        parts = [
            code.get_aligned_input("inputs", slot, dtype=dtype) for slot in range(len(self.inputs))
        ]
        return code.call_function("concatenate", parts, axis=code.map_axis(self.axis))


class Dot(Layer, category="Merging"):
    """Per-sample dot product of two tensors along one axis of each."""

    aliases = ("bmm", "CosineSimilarity")
    alias_params: ClassVar = {"CosineSimilarity": {"normalize": True}}
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.DEPENDS

    inputs = ListPort("The two tensors, in order.", minimum=2, maximum=2)
    axes = IntTupleParam("The axis to contract, or one for each tensor.", palette_default=-1)
    normalize = BoolParam(
        "Whether to L2-normalize first, which gives the cosine similarity.", default=False
    )

    def validate_params(self) -> None:
        if len(self.axes) not in (1, 2):
            raise ShapeError(f"Give one axis or two, not {len(self.axes)}.", param="axes")

    def get_contracted_axes(self) -> tuple[int, int]:
        left, right = self.inputs
        return self.axes[0] % left.rank, self.axes[-1] % right.rank

    def infer_shapes(self, context: InferenceContext) -> None:
        left, right = self.inputs
        context.normalize_axis(self.axes[0], left, "axes")
        context.normalize_axis(self.axes[-1], right, "axes")
        left_axis, right_axis = self.get_contracted_axes()
        if 0 in (left_axis, right_axis):
            raise ShapeError(
                "Dot cannot contract the batch axis.", "Choose other axes.", param="axes"
            )
        batch = context.require_equal(left[0], right[0], "Give both inputs the same batch size.")
        length = context.require_equal(
            left[left_axis], right[right_axis], "Choose axes of equal size."
        )
        free_axes = [
            *left[1:left_axis],
            *left[left_axis + 1 :],
            *right[1:right_axis],
            *right[right_axis + 1 :],
        ]
        if left.mask_rank or right.mask_rank:
            context.drop_mask()
        context.add_output([batch, *(free_axes or [1])])
        context.add_macs(multiply_sizes(free_axes) * length)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        rows = []
        for tensor, axis in zip(self.inputs, self.get_contracted_axes(), strict=True):
            x = move_axis(builder.get_input(tensor), tensor.rank, axis, tensor.rank - 1)
            x = normalize_l2(x, [-1], 1e-7) if self.normalize else x
            rows.append(x.reshape([0, -1, tensor[axis]]))
        return (rows[0] @ rows[1].transpose([0, 2, 1])).reshape([0, *builder.outputs[0][1:]])

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.build_declared_layer()([code.get_input("inputs", slot) for slot in (0, 1)])

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        operands, terms, letters = [], [], iter(ascii_letters[2:])
        for slot, axis in enumerate(self.get_contracted_axes()):
            x = code.get_input("inputs", slot)
            operands.append(
                build_call("F.normalize", x, dim=axis, eps=1e-7) if self.normalize else x
            )
            axes = range(1, self.inputs[slot].rank)
            terms.append("".join("a" if index == axis else next(letters) for index in axes))
        free_axes = "".join(terms).replace("a", "")
        y = build_call("torch.einsum", f"b{terms[0]},b{terms[1]}->b{free_axes}", *operands)
        return y if free_axes else y.get_item(FULL_SLICE, None)
