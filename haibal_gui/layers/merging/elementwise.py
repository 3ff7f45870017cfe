"""Layers that merge tensors element by element."""

from collections.abc import Sequence
from functools import reduce

from haibal_gui.core.layer.base import ListPort
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, build_infix
from haibal_gui.core.sizes.traced import Shape
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.broadcasting import BroadcastError, broadcast_shapes, create_merge_error
from haibal_gui.layers.code_helpers import combine_masks, emit_expand_axes
from haibal_gui.layers.merging.base import MergeBase


class ElementwiseMerge(MergeBase):
    """Base class of element-wise merge layers."""

    feature_order = FeatureOrder.PRESERVES

    def align_shapes(self) -> list[Shape]:
        """Return the input shapes at one rank, with 1s after the batch axis, if any."""
        rank = max([len(tensor.shape) for tensor in self.inputs])
        shapes = []
        for tensor in self.inputs:
            shape, insert_index = tensor.shape, int(tensor.is_batched)
            missing = rank - len(shape)
            shapes.append(
                (*shape[:insert_index], *[1] * missing, *shape[insert_index:]) if missing else shape
            )
        return shapes

    def infer_shapes(self, context: InferenceContext) -> None:
        shapes = self.align_shapes()
        shape = shapes[0]
        for slot in range(1, len(shapes)):
            try:
                shape = broadcast_shapes(context, shape, shapes[slot])
            except BroadcastError as error:
                merged_input = self.inputs[0] if slot == 1 else TensorSpec(shape)
                raise create_merge_error(
                    error, merged_input, self.inputs[slot], self.suggest_fixes(slot)
                ) from None
        self.add_merged_output(context, shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        (result,) = builder.outputs
        values, masks = [], []
        for tensor, value in zip(self.inputs, self.lower_operands(builder), strict=True):
            insert_index = int(tensor.is_batched)
            missing = range(insert_index, insert_index + result.rank - tensor.rank)
            mask = builder.get_mask(tensor, tensor.rank)
            values.append(value.unsqueeze(missing))
            masks.append(mask and mask.unsqueeze(missing))
        if result.mask_rank:
            merged_mask = self.lower_merged_mask(masks).squeeze(
                range(result.mask_rank, result.rank)
            )
            mask_shape = result[: result.mask_rank]
            is_full_size = any(
                x.rank == result.rank and x[: x.mask_rank] == mask_shape for x in self.inputs
            )
            builder.set_mask(
                merged_mask if is_full_size else builder.add_op("Expand", merged_mask, mask_shape)
            )
        # In Keras 2 a mask never changes the values.
        return self.lower_merge(values, [None] * len(masks) if self.mask_merge == "all" else masks)

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        """Return the output for `values` and `masks`, which all have the output's rank."""
        raise NotImplementedError

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        """Return the output expression for broadcastable `operands` and `masks`."""
        raise NotImplementedError

    def align_operands(
        self, operands: list[SourceExpr], channels_first: bool = False
    ) -> list[SourceExpr]:
        """Insert axes of size 1 into batched `operands` of lower rank."""
        rank = max(tensor.rank for tensor in self.inputs)
        return [
            emit_expand_axes(
                x, (0, 1) if channels_first else (0, *range(rank - tensor.rank + 1, rank)), rank
            )
            if tensor.is_batched and tensor.rank < rank
            else x
            for x, tensor in zip(operands, self.inputs, strict=True)
        ]

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        # The Keras layer requires the same batch size on axis 0 of every input.
        has_common_batch = all(
            tensor.is_batched and tensor.rank > 1 and tensor[0] == self.inputs[0][0]
            for tensor in self.inputs
        )
        if has_common_batch and not self._is_mask_dependent():
            return super().to_keras(code)
        return self.emit_merge(
            code, self.align_operands(self.emit_keras_inputs(code)), self._emit_input_masks(code)
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        self.emit_output_mask(code)
        dtype = self.get_common_dtype()
        get_operand = code.get_input if self._is_mask_dependent() else code.get_aligned_input
        operands = [get_operand("inputs", slot, dtype=dtype) for slot in range(len(self.inputs))]
        operands = self.align_operands(operands, code.map_axis(-1) == 1)
        return self.emit_merge(code, operands, self._emit_input_masks(code))

    def _is_mask_dependent(self) -> bool:
        """Return whether the input masks affect the output values."""
        return isinstance(self, Multiply | Maximum | Minimum) and any(
            tensor.mask_rank for tensor in self.inputs
        )

    def _emit_input_masks(self, code: CodeBuilder) -> list[SourceExpr | None]:
        rank = max(tensor.rank for tensor in self.inputs)
        return [
            emit_expand_axes(
                mask,
                (0, *range(rank - tensor.rank + 1, rank - tensor.rank + tensor.mask_rank)),
                rank,
            )
            if (mask := code.get_mask("inputs", slot)) and self.mask_merge != "all"
            else None
            for slot, tensor in enumerate(self.inputs)
        ]


class Add(ElementwiseMerge, category="Merging"):
    """Element-wise sum of tensors."""

    aliases = ("residual", "skip connection", "sum")
    is_sum = True
    search_priority = 20

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        return reduce(OnnxValue.__add__, values)

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        return build_infix("+", operands)


class Subtract(ElementwiseMerge, category="Merging"):
    """Element-wise difference: the first tensor minus the second."""

    aliases = ("Substract", "difference")

    inputs = ListPort("The two tensors, in order.", minimum=2, maximum=2)

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        return values[0] - values[1]

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        return build_infix("-", operands)


class Multiply(ElementwiseMerge, category="Merging"):
    """Element-wise product of tensors."""

    aliases = ("gate", "Hadamard product")

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        """Treat masked elements as 1. The output is 0 where all inputs are masked."""
        builder = values[0].graph
        pairs = zip(values, masks, strict=True)
        y = reduce(
            OnnxValue.__mul__,
            [builder.add_op("Where", mask, x, 1) if mask else x for x, mask in pairs],
        )
        return (
            builder.add_op("Where", reduce(OnnxValue.__or__, filter(None, masks)), y, 0)
            if all(masks)
            else y
        )

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        pairs = zip(operands, masks, strict=True)
        y = build_infix(
            "*",
            [
                code.assign_variable("factor", code.call_function("where", mask, x, 1.0))
                if mask
                else x
                for x, mask in pairs
            ],
        )
        return code.call_function("where", combine_masks("|", masks), y, 0.0) if all(masks) else y


class Average(ElementwiseMerge, category="Merging"):
    """Element-wise mean of tensors."""

    aliases = ("mean",)

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        return reduce(OnnxValue.__add__, values) / len(values)

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        return build_infix("/", [build_infix("+", operands), len(operands)])


class Maximum(ElementwiseMerge, category="Merging"):
    """Element-wise maximum of tensors."""

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        return _lower_extremum("Max", values, masks)

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        return _emit_extremum(code, "maximum", operands, masks)


class Minimum(ElementwiseMerge, category="Merging"):
    """Element-wise minimum of tensors."""

    def lower_merge(
        self, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
    ) -> OnnxValue:
        return _lower_extremum("Min", values, masks)

    def emit_merge(
        self, code: CodeBuilder, operands: list[SourceExpr], masks: list[SourceExpr | None]
    ) -> SourceExpr:
        return _emit_extremum(code, "minimum", operands, masks)


def _lower_extremum(
    op_type: str, values: Sequence[OnnxValue], masks: Sequence[OnnxValue | None]
) -> OnnxValue:
    """Return the Max or Min of the unmasked `values`, or the first where all are masked."""
    builder, extremum, valid_mask = values[0].graph, values[0], masks[0]
    for x, mask in zip(values[1:], masks[1:], strict=True):
        candidate = builder.add_op("Where", mask, x, extremum) if mask else x
        extremum = builder.add_op(
            op_type,
            builder.add_op("Where", valid_mask, extremum, candidate) if valid_mask else extremum,
            candidate,
        )
        valid_mask = valid_mask | mask if valid_mask and mask else None
    return extremum


def _emit_extremum(
    code: CodeBuilder, name: str, values: list[SourceExpr], masks: list[SourceExpr | None]
) -> SourceExpr:
    """Return the source expression that corresponds to `_lower_extremum`."""
    extremum, valid_mask = values[0], masks[0]
    for x, mask in zip(values[1:], masks[1:], strict=True):
        extremum = code.assign_variable("extremum", extremum) if mask or valid_mask else extremum
        candidate = (
            code.assign_variable("candidate", code.call_function("where", mask, x, extremum))
            if mask
            else x
        )
        extremum = code.call_function(
            name,
            code.call_function("where", valid_mask, extremum, candidate)
            if valid_mask
            else extremum,
            candidate,
        )
        valid_mask = combine_masks("|", [valid_mask, mask]) if valid_mask and mask else None
    return extremum
