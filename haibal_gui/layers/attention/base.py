"""The ports, parameters and checks that all attention layers share."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from haibal_gui.core.diagnostics import InsertLayer, ShapeError
from haibal_gui.core.layer.base import Layer, MaskPolicy, OptionalPort, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, FloatParam
from haibal_gui.core.lowering.code_builder import CodeBuilder, KerasCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, omit_default
from haibal_gui.core.sizes.traced import Shape, format_shape
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.attention.float_masks import emit_float_mask, lower_float_mask
from haibal_gui.layers.bases import create_seed_param
from haibal_gui.layers.onnx_helpers import create_range


class AttentionBase(Layer):
    """Base class of attention layers: ports, masks and shape checks."""

    summary_terms = (
        "{num_heads} heads",
        "{num_query_heads} heads",
        "× {key_dim}",
        "× {head_dim}",
        "· {num_key_value_heads} KV",
    )
    badge_params = (("use_causal_mask", "causal"),)

    mask_policy = MaskPolicy.PASS
    feature_order = FeatureOrder.DEPENDS

    query = Port("The query sequence. The output has one position for each query.")
    value = Port("The value sequence. For self-attention, connect the query here too.")
    key = Port("The key sequence. Defaults to value if unconnected.", fallback="value")
    attention_mask = OptionalPort(
        "[batch, Tq, Tv], true where a query may attend to a value. A float mask holds 1 and 0, "
        "or is additive and holds 0 and -inf."
    )
    use_causal_mask = BoolParam(
        "Whether to mask attention to later positions.", default=False, keras_argument="call"
    )
    return_attention_scores = BoolParam(
        "Whether to output the attention scores too.", default=False, keras_argument="call"
    )
    dropout = FloatParam(
        "The dropout rate of the attention scores.",
        default=0.0,
        minimum=0,
        maximum=1,
        is_advanced=True,
    )
    seed = create_seed_param()

    def get_output_names(self) -> tuple[str, ...]:
        return ("output", "scores") if self.return_attention_scores else ("output",)

    def require_input_axes(self, context: InferenceContext, axes: Sequence[str]) -> None:
        """Require `axes` on query, value and key, and one key for each value."""
        for port in ("query", "value", "key"):
            context.require_axes(port, axes)
        for key, value in zip(self.key[:-1], self.value[:-1], strict=True):
            context.require_equal(
                key, value, "Give key and value the same sizes, except for the last."
            )

    def align_mask_shape(self, mask: Shape, scores: Shape, axis_count: int = 1) -> Shape:
        """Return `mask` at the rank of `scores`, with 1s inserted before the attended axes."""
        insert_index = max(len(mask) - 2 * axis_count, 0)
        return (*mask[:insert_index], *[1] * (len(scores) - len(mask)), *mask[insert_index:])

    def is_mask_compatible(
        self, context: InferenceContext, mask: Shape, scores: Shape, axis_count: int = 1
    ) -> bool:
        """Return whether `mask` broadcasts to `scores`, which attend over `axis_count` axes."""
        pairs = zip(self.align_mask_shape(mask, scores, axis_count), scores, strict=True)
        return 2 * axis_count <= len(mask) <= len(scores) and all(
            size == 1 or context.can_be_equal(size, expected) for size, expected in pairs
        )

    def check_mask(self, context: InferenceContext, scores: Shape, axis_count: int = 1) -> None:
        """Raise ShapeError if `attention_mask` does not broadcast to `scores`."""
        mask = self.attention_mask
        if mask is None:
            return
        fix = "A mask is [batch, Tq, Tv], where a size may be 1."
        if mask.rank == 2 and "padding_mask" in self.ports:
            fix += " Connect a [batch, Tv] mask to padding_mask."
        expand_fix = InsertLayer("Insert ExpandDims", "ExpandDims", {"axis": 1}, "attention_mask")
        if not self.is_mask_compatible(context, mask.shape, scores, axis_count):
            raise ShapeError(
                f"attention_mask is {mask}, which does not broadcast to "
                f"the scores {format_shape(scores)}.",
                fix,
                quick_fixes=[expand_fix],
            )
        if mask.rank == 2 and mask.is_batched and mask[0] != 1:
            message = f"attention_mask is {mask}, so its batch axis is read as the query axis."
            context.add_warning(message, fix, quick_fixes=[expand_fix])

    def lower_relative_positions(self, builder: OnnxBuilder) -> OnnxValue:
        """Return `[1, Tq, Tv]`: each query position minus each value position."""
        return create_range(builder, self.query[1]).reshape([1, -1, 1]) - create_range(
            builder, self.value[1]
        )

    def lower_pairwise_masks(self, builder: OnnxBuilder) -> list[tuple[OnnxValue, int]]:
        """Return the boolean masks on query-value pairs, each with its rank."""
        masks = []
        if self.use_causal_mask:
            masks.append(
                (builder.add_op("GreaterOrEqual", self.lower_relative_positions(builder), 0), 3)
            )
        if (mask := self.attention_mask) is not None:
            masks.append((self.lower_mask_input(builder, mask), mask.rank))
        return masks

    def lower_mask_input(self, builder: OnnxBuilder, mask: TensorSpec) -> OnnxValue:
        """Return the input `mask` as booleans."""
        if mask.is_float:
            return lower_float_mask(builder, builder.get_input(mask), mask.rank)
        return builder.get_input(mask, "bool")

    def lower_combined_mask(
        self, builder: OnnxBuilder, padding: Sequence[OnnxValue], rank: int, axis_count: int
    ) -> OnnxValue | None:
        """Return where a query may attend, broadcastable to scores of `rank`, or None."""
        masks = list(padding)
        for mask, mask_rank in self.lower_pairwise_masks(builder):
            insert_index = max(mask_rank - 2 * axis_count, 0)
            masks.append(mask.unsqueeze(range(insert_index, insert_index + rank - mask_rank)))
        return reduce(OnnxValue.__and__, dict.fromkeys(masks)) if masks else None

    def expose_scores(
        self, builder: OnnxBuilder, output: OnnxValue, scores: OnnxValue
    ) -> LoweredOutputs:
        """Expose `scores` to probes, and return the layer's outputs."""
        builder.expose_value("scores", scores)
        return [output, scores] if self.return_attention_scores else output

    def emit_operands(self, code: CodeBuilder) -> list[SourceExpr]:
        """Return variables for query, key and value. Equal inputs share one variable."""
        variables: dict[SourceExpr, SourceExpr] = {}
        sources = {port: code.get_input(port) for port in ("query", "key", "value")}
        for port, source in sources.items():
            variables[source] = variables.get(source) or code.assign_variable(port, source)
        return [variables[source] for source in sources.values()]

    def emit_attention_mask(self, code: CodeBuilder, port: str = "attention_mask") -> SourceExpr:
        """Return the expression for the mask on `port` as booleans."""
        if not getattr(self, port).is_float:
            return code.get_input(port, dtype="bool")
        return emit_float_mask(code, port)

    def get_keras_call_options(self, code: KerasCodeBuilder) -> dict[str, Any]:
        scores = omit_default(self.return_attention_scores, False)
        return {**code.get_keyword_arguments("use_causal_mask"), "return_attention_scores": scores}
