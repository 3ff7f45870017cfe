"""MultiHeadAttention and GroupQueryAttention."""

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.inference import InferenceContext, list_rank_fixes
from haibal_gui.core.layer.params import IntTupleParam, SizeParam, SizeTupleParam
from haibal_gui.core.layer.weight_layouts import UNTRANSPOSED, LayoutError, WeightMapping
from haibal_gui.core.lowering.code_builder import TorchCodeBuilder
from haibal_gui.core.lowering.source_expr import OMITTED, SourceExpr, omit_default
from haibal_gui.core.sizes.traced import Shape, Size, to_json
from haibal_gui.layers.attention.multi_head_base import MultiHeadBase

# The keys of the packed input projections and of the output's, in timm's form and in GPT-2's.
_PACKED_KEYS = {"packed": ("qkv.{}", "proj.{}"), UNTRANSPOSED: ("c_attn.{}", "c_proj.{}")}


class MultiHeadAttention(MultiHeadBase, category="Attention"):
    """Multi-head scaled dot-product attention."""

    aliases = ("MHA", "self-attention", "cross-attention", "transformer")
    pytorch_forms = ("separate", *_PACKED_KEYS)

    num_heads = SizeParam("The number of attention heads.", palette_default=8, axis_meaning="heads")
    key_dim = SizeParam(
        "The query and key size per head.", palette_default=4, axis_meaning="features"
    )
    value_dim = SizeParam("The value size per head.", fallback="key_dim", axis_meaning="features")
    output_shape = SizeTupleParam(
        "The output feature shape. Defaults to the query's feature size.", default=None
    )
    attention_axes = IntTupleParam(
        "The axes to attend over. Defaults to all but the batch and feature axes.", default=None
    )

    def get_attention_axes(self) -> tuple[int, ...]:
        rank = self.query.rank
        return tuple(axis % rank for axis in self.attention_axes or range(1, rank - 1))

    def infer_shapes(self, context: InferenceContext) -> None:
        rank = self.query.rank
        inner_axes = ["time"] if rank == 3 else [""] * (rank - 2)
        self.require_input_axes(context, ("batch", *inner_axes, "features"))
        if self.attention_axes:
            axes = context.normalize_axes(self.attention_axes, self.query, "attention_axes")
            if 0 in axes or rank - 1 in axes:
                raise ShapeError(
                    f"attention_axes includes the batch or feature axis of {self.query}.",
                    "Choose axes between the first and the last.",
                    param="attention_axes",
                    quick_fixes=[
                        SetParams("Attend along all inner axes", {"attention_axes": None})
                    ],
                )
        if rank == 2:
            context.add_warning(
                f"query is {self.query}: with no time axis, there is nothing to attend to.",
                f"[{self.query[0]}, {self.query[1]}, 1] was probably meant.",
                quick_fixes=list_rank_fixes(self.query, 3, "query"),
            )
        features = self.output_shape or self.query[-1:]
        self.infer_attention(
            context, (self.num_heads,) * 2, (self.key_dim, self.value_dim), features
        )

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        if self.use_gate:
            raise LayoutError("HAIBAL's attention has no gate")
        if extensions := self.list_extensions():
            raise LayoutError(f"HAIBAL's attention has no {extensions[0]}")
        mapping.rename_weights(**{name: name for name in reversed(mapping.weights)})

    def is_torch_module_compatible(self) -> bool:
        """Return whether nn.MultiheadAttention, which has one `embed_dim`, can store the
        weights.
        """
        widths = (self.num_heads * self.key_dim, self.num_heads * self.value_dim)
        outputs = self.output_shape or self.query[-1:]
        is_standard = not self.use_gate and not self.list_extensions()
        return is_standard and (*widths, *outputs) == self.query[-1:] * 3

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        inputs = ("query", "key", "value")
        if mapping.form in _PACKED_KEYS and not self.use_gate:
            self.map_linear(mapping, _PACKED_KEYS[mapping.form][0], *inputs)
            self.map_linear(mapping, _PACKED_KEYS[mapping.form][1], "output")
            self.map_norm_weights(mapping)
        elif mapping.form or not self.is_torch_module_compatible():
            super().map_pytorch_weights(mapping)
        else:
            kernels = [mapping[f"{name}_kernel"].to_matrix().transpose_axes() for name in inputs]
            if self.query[-1] == self.key[-1] == self.value[-1]:
                mapping.add_array("in_proj_weight", *kernels)
            else:
                for name, kernel in zip(inputs, kernels, strict=True):
                    mapping.add_array(f"{name[0]}_proj_weight", kernel)
            if self.use_bias:
                mapping.add_array(
                    "in_proj_bias", *[mapping[f"{name}_bias"].to_vector() for name in inputs]
                )
            self.map_linear(mapping, "out_proj.{}", "output")

    def get_head_sizes(self) -> tuple[Size, Size, Size, Size]:
        return self.num_heads, self.num_heads, self.key_dim, self.value_dim

    def get_output_features(self) -> Shape:
        return self.output_shape or self.query[-1:]

    def emit_torch_module(self, code: TorchCodeBuilder) -> SourceExpr:
        if not self.is_torch_module_compatible():
            return super().emit_torch_module(code)
        width = self.query[-1]
        return code.add_module(
            "nn.MultiheadAttention",
            width,
            self.num_heads,
            dropout=omit_default(self.dropout, 0.0),
            bias=omit_default(self.use_bias, True),
            kdim=OMITTED if self.key[-1] == width else self.key[-1],
            vdim=OMITTED if self.value[-1] == width else self.value[-1],
            batch_first=True,
        )


class GroupQueryAttention(MultiHeadBase, category="Attention"):
    """Grouped-query attention: each group of query heads shares one key and value head."""

    aliases = ("GQA", "GroupedQueryAttention", "multi-query attention")

    head_dim = SizeParam("The size of each head.", palette_default=4, axis_meaning="features")
    num_query_heads = SizeParam(
        "The number of query heads.", palette_default=8, axis_meaning="heads"
    )
    num_key_value_heads = SizeParam(
        "The number of key and value heads.", palette_default=2, axis_meaning="heads"
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        self.require_input_axes(context, ("batch", "time", "features"))
        query_heads, value_heads = self.num_query_heads, self.num_key_value_heads
        if not context.can_divide(value_heads, query_heads):
            next_multiple = to_json((query_heads // value_heads + 1) * value_heads)
            raise ShapeError(
                f"{query_heads} query heads do not divide into {value_heads} equal groups.",
                "Make num_query_heads a multiple of num_key_value_heads.",
                param="num_key_value_heads",
                quick_fixes=[
                    SetParams(
                        f"Use {next_multiple} query heads", {"num_query_heads": next_multiple}
                    )
                ],
            )
        self.infer_attention(
            context, (query_heads, value_heads), (self.head_dim,) * 2, self.query[-1:]
        )

    def get_head_sizes(self) -> tuple[Size, Size, Size, Size]:
        return self.num_query_heads, self.num_key_value_heads, self.head_dim, self.head_dim

    def is_extended(self) -> bool:
        return super().is_extended() or not self.zero_blind_queries

    def get_keras_subclass(self) -> str:
        return "" if self.query[-1] == self.value[-1] else "CrossGroupQueryAttention"
