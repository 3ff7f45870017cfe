"""The ports, mask merging and data type promotion that merge layers share."""

from collections.abc import Sequence
from functools import reduce

from haibal_gui.core.diagnostics import QuickFixCandidate
from haibal_gui.core.layer.base import Layer, ListPort, MaskPolicy
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import EnumParam
from haibal_gui.core.lowering.code_builder import CodeBuilder, EmitResult, KerasCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr
from haibal_gui.core.sizes.traced import Shape
from haibal_gui.layers.broadcasting import promote_dtypes, suggest_branch_fixes
from haibal_gui.layers.code_helpers import combine_masks, emit_expand_axes
from haibal_gui.layers.onnx_helpers import get_numeric_dtype


class MergeBase(Layer):
    """Base class of layers that merge a list of tensors and their masks."""

    mask_policy = MaskPolicy.OWN

    inputs = ListPort("The tensors, in order.", minimum=1)
    mask_merge = EnumParam(
        "How masks merge. any keeps a position that any masked input keeps; all requires every "
        "one, as in Keras 2. any_or_none is any, but an unmasked input drops the mask, as in "
        "Keras 3.",
        ("any", "all", "any_or_none"),
        default="any",
        is_advanced=True,
        keras_argument="absent",
    )

    def add_merged_output(
        self, context: InferenceContext, shape: Shape, axis: int | None = None
    ) -> None:
        """Add the output with the merged mask.

        Masks that cover the concatenation `axis` are concatenated, and so never dropped.
        """
        if len(self.inputs) == 1:
            # Not an error: Keras accepts a single input, so imported models can have one.
            context.add_warning(
                f"{self.title} has only 1 input, so it merges nothing.",
                "Connect a second input, or remove the layer.",
            )
        dtype = self.get_common_dtype()
        ranks = [tensor.mask_rank for tensor in self.inputs]
        is_mask_merged = any(ranks) and (axis is None or axis >= max(ranks))
        is_mask_dropped = self.mask_merge == "any_or_none" and is_mask_merged and not all(ranks)
        if is_mask_dropped:
            context.drop_mask()
        context.add_output(shape, dtype=dtype, mask_rank=0 if is_mask_dropped else max(ranks))

    def suggest_fixes(self, slot: int) -> list[QuickFixCandidate]:
        """Return fixes that give the input at `slot` and the first input the same shape."""
        first, other = self.inputs[0], self.inputs[slot]
        return [
            *suggest_branch_fixes(first, other, "inputs", 0),
            *suggest_branch_fixes(other, first, "inputs", slot),
        ]

    def lower_merged_mask(self, masks: Sequence[OnnxValue | None]) -> OnnxValue:
        operator = OnnxValue.__and__ if self.mask_merge == "all" else OnnxValue.__or__
        return reduce(operator, dict.fromkeys(filter(None, masks)))

    def lower_operands(self, builder: OnnxBuilder) -> list[OnnxValue]:
        return [
            builder.get_input(tensor, get_numeric_dtype(builder.outputs[0].dtype))
            for tensor in self.inputs
        ]

    def get_common_dtype(self) -> str:
        dtypes = {tensor.dtype for tensor in self.inputs}
        return (
            "float32" if any("float" in name for name in dtypes) else promote_dtypes(sorted(dtypes))
        )

    def emit_output_mask(self, code: CodeBuilder) -> None:
        rank = max(tensor.mask_rank for tensor in self.inputs)
        masks = [
            emit_expand_axes(mask, range(tensor.mask_rank), rank)
            for slot, tensor in enumerate(self.inputs)
            if (mask := code.get_mask("inputs", slot))
        ]
        if mask := combine_masks("&" if self.mask_merge == "all" else "|", masks):
            code.set_mask(mask)

    def emit_keras_inputs(self, code: KerasCodeBuilder) -> list[SourceExpr]:
        self.emit_output_mask(code)
        dtype = self.get_common_dtype()
        return [code.get_input("inputs", slot, dtype=dtype) for slot in range(len(self.inputs))]

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        inputs = self.emit_keras_inputs(code)
        return code.build_declared_layer()(inputs) if len(inputs) > 1 else inputs[0]
