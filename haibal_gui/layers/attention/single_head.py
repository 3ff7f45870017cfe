"""Attention with one head and no projections."""

from haibal_gui.core.diagnostics import InsertLayer
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_call,
    build_infix,
    omit_default,
)
from haibal_gui.core.sizes.traced import multiply_sizes, to_json
from haibal_gui.layers.attention.base import AttentionBase
from haibal_gui.layers.bases import TrainableLayer
from haibal_gui.layers.broadcasting import broadcast_size
from haibal_gui.layers.code_helpers import TRAINING, combine_masks, emit_expand_axes


class SingleHeadBase(AttentionBase, TrainableLayer):
    """Base class of attention layers with one head and no projections."""

    def infer_shapes(self, context: InferenceContext) -> None:
        self.require_input_axes(context, ("batch", "time", "features"))
        units = to_json(self.key[2])
        projection_fix = InsertLayer(
            f"Project the query to {units}", "Dense", {"units": units}, "query"
        )
        fix = "Give query and key the same feature size."
        width = context.require_equal(self.query[2], self.key[2], fix, [projection_fix])
        scores = (
            broadcast_size(context, self.query[0], self.value[0], axis=0),
            self.query[1],
            self.value[1],
        )
        self.check_mask(context, scores)
        context.add_output([*scores[:2], self.value[2]])
        if self.return_attention_scores:
            context.add_output(scores)
        context.add_macs(multiply_sizes(scores[1:]) * (width + self.value[2]))

    def lower_scores(self, builder: OnnxBuilder, query: OnnxValue, key: OnnxValue) -> OnnxValue:
        """Return the attention scores before the softmax."""
        raise NotImplementedError

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        scores = self.lower_scores(
            builder, builder.get_input(self.query), builder.get_input(self.key)
        )
        value_mask = builder.get_mask(self.value, 2)
        if allowed := self.lower_combined_mask(
            builder, [value_mask.unsqueeze([1])] if value_mask else [], 3, 1
        ):
            scores = scores + builder.add_op("Where", allowed, 0, -1e9)
        scores = builder.add_op("Softmax", scores)
        y = scores @ builder.get_input(self.value)
        if query_mask := builder.get_mask(self.query, 3):
            y = builder.add_op("Where", query_mask, y, 0)
        return self.expose_scores(builder, y, scores)

    def emit_combined_mask(self, code: CodeBuilder, causal: SourceExpr | None) -> SourceExpr | None:
        """Return where a query may attend, or None if no mask applies."""
        padding, attention_mask = code.get_mask("value"), self.attention_mask
        masks = [padding and emit_expand_axes(padding, (0, 2), 3), causal]
        if attention_mask is not None:
            mask = self.emit_attention_mask(code)
            masks.append(emit_expand_axes(mask, range(3 - attention_mask.rank, 3), 3))
        allowed = combine_masks("&", masks)
        return allowed and code.assign_variable("allowed", allowed)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        query, key, value = self.emit_operands(code)
        options, allowed = self.get_keras_call_options(code), code.get_mask("value")
        if self.attention_mask is not None:
            # Keras has no attention_mask here. Pass it as the value mask, with the causal mask.
            options.pop("use_causal_mask", None)
            causal = code.build_layer("CausalMask", part="causal") if self.use_causal_mask else None
            allowed = self.emit_combined_mask(code, causal and causal(query, value))
        masks = omit_default([code.get_mask("query"), allowed], [None, None])
        inputs = [query, value] if key == value else [query, value, key]
        return code.build_declared_layer()(inputs, mask=masks, **options)

    def emit_torch_scores(
        self, code: TorchCodeBuilder, query: SourceExpr, key: SourceExpr
    ) -> SourceExpr:
        """Return the PyTorch expression for the scores before the softmax."""
        raise NotImplementedError

    def emit_pairwise_sums(self, query: SourceExpr, key: SourceExpr) -> SourceExpr:
        """Return query + key for every pair, as `[batch, Tq, Tv, features]`."""
        return build_infix(
            "+", [emit_expand_axes(query, (0, 1, 3), 4), emit_expand_axes(key, (0, 2, 3), 4)]
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        query, key, value = self.emit_operands(code)
        causal = build_call("causal_mask", query, value) if self.use_causal_mask else None
        y = build_call(
            "weigh",
            code.assign_variable("scores", self.emit_torch_scores(code, query, key)),
            value,
            allowed=self.emit_combined_mask(code, causal) or OMITTED,
            query_mask=code.get_mask("query") or OMITTED,
            **({"dropout": self.dropout, "training": TRAINING} if self.dropout else {}),
        )
        return y if self.return_attention_scores else y.get_item(0)


class Attention(SingleHeadBase, category="Attention"):
    """Dot-product (Luong) attention, with one head and no projections."""

    aliases = ("Luong attention", "dot-product attention")

    use_scale = BoolParam("Whether a learned scalar scales the scores.", default=False)
    score_mode = EnumParam(
        "dot multiplies query and key; concat takes the tanh of their sum.",
        ("dot", "concat"),
        default="dot",
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        super().infer_shapes(context)
        if self.use_scale:
            context.add_weight("scale", [], "ones")
        if self.score_mode == "concat":
            context.add_weight("concat_score_weight", [], "ones")

    def lower_scores(self, builder: OnnxBuilder, query: OnnxValue, key: OnnxValue) -> OnnxValue:
        is_dot = self.score_mode == "dot"
        y = (
            query @ key.transpose([0, 2, 1])
            if is_dot
            else query.unsqueeze([2]) + key.unsqueeze([1])
        )
        if self.use_scale:
            y = y * builder.get_weight("scale")
        if is_dot:
            return y
        return builder.add_op("Tanh", y).reduce("Sum", [3], keep_dims=False) * builder.get_weight(
            "concat_score_weight"
        )

    def emit_torch_scores(
        self, code: TorchCodeBuilder, query: SourceExpr, key: SourceExpr
    ) -> SourceExpr:
        is_dot = self.score_mode == "dot"
        y = (
            build_infix("@", [query, key.get_attribute("mT")])
            if is_dot
            else code.assign_variable("sums", self.emit_pairwise_sums(query, key))
        )
        if self.use_scale:
            y = build_infix("*", [code.get_weight("scale"), y])
        if is_dot:
            return y
        similarity = code.assign_variable(
            "similarity", build_call("torch.tanh", y).call_method("sum", -1)
        )
        return build_infix("*", [code.get_weight("concat_score_weight"), similarity])


class AdditiveAttention(SingleHeadBase, category="Attention"):
    """Additive (Bahdanau) attention, with one head and no projections."""

    aliases = ("Bahdanau attention",)

    use_scale = BoolParam(
        "Whether a learned vector weights the features of the scores.", default=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        super().infer_shapes(context)
        if self.use_scale:
            context.add_weight("scale", [self.query[2]], "glorot_uniform")

    def lower_scores(self, builder: OnnxBuilder, query: OnnxValue, key: OnnxValue) -> OnnxValue:
        y = builder.add_op("Tanh", query.unsqueeze([2]) + key.unsqueeze([1]))
        return (y * builder.get_weight("scale") if self.use_scale else y).reduce(
            "Sum", [3], keep_dims=False
        )

    def emit_torch_scores(
        self, code: TorchCodeBuilder, query: SourceExpr, key: SourceExpr
    ) -> SourceExpr:
        y = build_call("torch.tanh", self.emit_pairwise_sums(query, key))
        return (
            build_infix("@", [y, code.get_weight("scale")])
            if self.use_scale
            else y.call_method("sum", -1)
        )
