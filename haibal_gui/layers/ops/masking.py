"""An operator that turns a tensor into a padding mask."""

from haibal_gui.core.layer.base import MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.layers.ops.base import Operator


class AttachMask(Operator, category="Core"):
    """Attaches a padding mask to a tensor, for the layers that follow."""

    aliases = ("set mask", "padding mask")
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.PRESERVES

    input = Port()
    mask = Port("False or 0 at padding, with the leading axes of the input.")

    def get_broadcast_axes(self) -> range:
        """Return the trailing axes of the mask that have size 1."""
        rank = self.mask.rank
        while rank > 2 and self.mask[rank - 1] == 1:
            rank -= 1
        return range(rank, self.mask.rank)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("mask", ("batch", "..."))
        context.require_axes("input", (*[""] * self.mask.rank, "..."))
        mask_rank = self.get_broadcast_axes().start
        for size, mask_size in zip(self.input.shape, self.mask[:mask_rank], strict=False):
            context.require_equal(size, mask_size, "Give the mask the input's leading sizes.")
        context.add_output(self.input.shape, mask_rank=mask_rank)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        builder.set_mask(builder.get_input(self.mask, "bool").squeeze(self.get_broadcast_axes()))
        return builder.get_input(self.input, self.input.dtype)

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        mask = code.get_input("mask", dtype="bool")
        if axes := self.get_broadcast_axes():
            mask = mask.get_item(..., *[0] * len(axes))
        # The mask needs its own variable, because that of the tensor may be reused.
        code.set_mask(code.unpack_values(mask, "mask")[0])
        return code.get_input(dtype=None)
