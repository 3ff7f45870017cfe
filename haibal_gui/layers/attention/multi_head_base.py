"""Shape inference, weight mapping and lowering for attention with several heads."""

from collections.abc import Sequence

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, SizeParam
from haibal_gui.core.layer.weight_layouts import (
    UNTRANSPOSED,
    LayoutError,
    WeightMapping,
    WeightView,
)
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    OMITTED,
    SourceExpr,
    build_call,
    build_reference,
    omit_default,
)
from haibal_gui.core.sizes.traced import Shape, Size, multiply_sizes
from haibal_gui.core.tensors import AxisPartition, TensorSpec
from haibal_gui.layers.attention.head_options import EXTENSION_PARAMS, PROJECTIONS, HeadOptions
from haibal_gui.layers.attention.rotary import RotaryMixin
from haibal_gui.layers.bases import KernelBiasMixin
from haibal_gui.layers.broadcasting import broadcast_size
from haibal_gui.layers.code_helpers import combine_masks, emit_expand_axes
from haibal_gui.layers.onnx_helpers import move_axis, repeat_elements

_HEADS_FIRST, _HEADS_SECOND = AxisPartition(0, "head"), AxisPartition(1, "head")
_TORCH_NORMS = {"rms": "nn.RMSNorm", "layer": "nn.LayerNorm"}


class MultiHeadBase(RotaryMixin, HeadOptions, KernelBiasMixin):
    """Base class of attention layers with several heads and learned projections."""

    use_gate = BoolParam(
        "Whether a sigmoid gate, projected from the query, scales each head's output.",
        default=False,
    )
    sliding_window = SizeParam(
        "If set, a query attends only to positions at a distance below this.",
        default=None,
        is_static=True,
    )
    zero_blind_queries = BoolParam(
        "Whether a fully masked query gets zero scores where Keras 3 gives it zeros. Keras 2 "
        "always gives it uniform scores.",
        default=True,
        is_advanced=True,
        keras_argument="absent",
    )

    def is_extended(self) -> bool:
        """Return whether the layer uses a parameter or a port that Keras's own layer lacks."""
        return bool(self.list_extensions() or self.attention_bias or self.padding_mask)

    def can_output_zeros(self) -> bool:
        """Return whether a fully masked query gets zeros, and not the mean value.

        Keras's own layer follows Keras 3. An extended causal or windowed one follows PyTorch's
        scaled_dot_product_attention, so that the padding of a decoder's input gives equal outputs.
        """
        if self.is_extended() and (self.use_causal_mask or self.sliding_window):
            return True
        return bool(self.dropout or self.return_attention_scores or self.query.rank != 3)

    def get_attention_axes(self) -> tuple[int, ...]:
        """Return the input axes to attend over, as non-negative indices."""
        return (1,)

    def add_projection(
        self, context: InferenceContext, name: str, source: TensorSpec, heads: Size, width: Size
    ) -> None:
        """Add the weights and MACs of the projection `name` from `source` to `[heads, width]`."""
        kernel = [source[-1], heads, width]
        context.add_weight(f"{name}_kernel", kernel, self.kernel_initializer, parts=_HEADS_SECOND)
        if self.has_bias(name):
            context.add_weight(
                f"{name}_bias", kernel[1:], self.bias_initializer, parts=_HEADS_FIRST
            )
        context.add_macs(multiply_sizes(source[1:]) * heads * width)

    def infer_attention(
        self,
        context: InferenceContext,
        heads: tuple[Size, Size],
        widths: tuple[Size, Size],
        features: Shape,
    ) -> None:
        """Add the weights, MACs and outputs.

        `heads` is (query heads, value heads), and `widths` is (key_dim, value_dim).
        """
        (query_heads, value_heads), (key_dim, value_dim) = heads, widths
        axes = self.get_attention_axes()
        output_sizes = [
            size if axis in axes else broadcast_size(context, size, self.value[axis], axis)
            for axis, size in enumerate(self.query[:-1])
        ]
        batch_axes = [size for axis, size in enumerate(output_sizes) if axis not in axes]
        attended = [tensor[axis] for tensor in (self.query, self.value) for axis in axes]
        scores = (*batch_axes, query_heads, *attended)
        self.check_mask(context, scores, len(axes))
        self._check_positional_masks(context, scores, axes)
        self.check_options(context, scores)
        self.check_rotary(context, key_dim)

        self.add_projection(context, "query", self.query, query_heads, key_dim)
        self.add_projection(context, "key", self.key, value_heads, key_dim)
        if self.use_gate:
            self.add_projection(context, "gate", self.query, query_heads, value_dim)
        self.add_projection(context, "value", self.value, value_heads, value_dim)
        kernel = [query_heads, value_dim, *features]
        context.add_weight("output_kernel", kernel, self.kernel_initializer, parts=_HEADS_FIRST)
        if self.has_bias("output"):
            context.add_weight("output_bias", features, self.bias_initializer)
        self.add_norm_weights(context, key_dim)
        context.add_macs(multiply_sizes(scores[1:]) * (key_dim + value_dim))
        context.add_macs(multiply_sizes([*output_sizes[1:], *kernel]))
        context.add_output([*output_sizes, *features])
        if self.return_attention_scores:
            context.add_output(scores)

    def _check_positional_masks(
        self, context: InferenceContext, scores: Shape, axes: Sequence[int]
    ) -> None:
        """Require attention along axis 1 for causal and sliding window masks."""
        if self.use_causal_mask or self.sliding_window is not None:
            param = "use_causal_mask" if self.use_causal_mask else "sliding_window"
            if not self.is_mask_compatible(
                context, (1, self.query[1], self.value[1]), scores, len(axes)
            ):
                raise ShapeError(
                    f"{param} needs attention along axis 1 alone, not along {list(axes)}.",
                    "Reshape the inputs to [batch, time, features].",
                    param=param,
                )

    def get_fan_in_axes(self, weight: str) -> tuple[int, ...] | None:
        return (0, 1) if weight == "output_kernel" else (0,) if "kernel" in weight else None

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        """Map each projection to its own nn.Linear, as in Hugging Face models."""
        for name in ("query", "key", "gate", "value", "output"):
            self.map_linear(mapping, f"{name}.{{}}", name)
        self.map_norm_weights(mapping)

    def map_linear(self, mapping: WeightMapping, name: str, *projections: str) -> None:
        """Concatenate `projections` into one nn.Linear. `name` is the format of its keys."""
        kernels: list[WeightView] = [
            mapping[f"{projection}_kernel"].to_matrix(2 if projection == "output" else 1)
            for projection in projections
            if f"{projection}_kernel" in mapping
        ]
        if len({kernel.shape[0] for kernel in kernels}) > 1:
            raise LayoutError("one packed matrix needs query, key and value to be equally wide")
        if len({self.has_bias(projection) for projection in projections}) > 1:
            raise LayoutError("one packed bias needs query, key and value to have a bias each")
        if kernels and mapping.form == UNTRANSPOSED:
            mapping.add_array(name.format("weight"), *kernels, axis=1)
        elif kernels:
            mapping.add_array(
                name.format("weight"), *[kernel.transpose_axes() for kernel in kernels]
            )
        if kernels and self.has_bias(projections[0]):
            mapping.add_array(
                name.format("bias"),
                *[mapping[f"{projection}_bias"].to_vector() for projection in projections],
            )

    def get_head_sizes(self) -> tuple[Size, Size, Size, Size]:
        """Return (query heads, value heads, key_dim, value_dim)."""
        raise NotImplementedError

    def count_kv_cache_elements(self) -> Size:
        _, value_heads, key_dim, value_dim = self.get_head_sizes()
        return value_heads * (key_dim + value_dim) if self.use_causal_mask else 0

    def lower_pairwise_masks(self, builder: OnnxBuilder) -> list[tuple[OnnxValue, int]]:
        if self.sliding_window is None:
            return super().lower_pairwise_masks(builder)
        window_mask = builder.add_op(
            "Less",
            builder.add_op("Abs", self.lower_relative_positions(builder)),
            builder.get_size(self.sliding_window),
        )
        return [*super().lower_pairwise_masks(builder), (window_mask, 3)]

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        heads, value_heads, key_dim, value_dim = self.get_head_sizes()
        axes, feature_axis = self.get_attention_axes(), self.query.rank - 1
        batch_axes = [axis for axis in range(feature_axis) if axis not in axes]
        leading_dims = [0] * (len(batch_axes) + 1)
        queries, values = ([tensor[axis] for axis in axes] for tensor in (self.query, self.value))

        def regroup_axes(x: OnnxValue, *sizes: Size) -> OnnxValue:
            """Reshape the attended axes to `sizes`: merged for MatMul, separate for outputs."""
            return x if len(axes) == 1 else x.reshape([*leading_dims, *sizes])

        def project_heads(name: str, source: TensorSpec, count: Size, width: Size) -> OnnxValue:
            """Project `source` with the weights `name` to `[*batch_axes, heads, time, width]`."""
            x = self._lower_projection(
                builder, name, builder.get_input(source), source[-1], count * width
            )
            x = x.reshape([*[0] * feature_axis, count, width])
            if self.qk_norm and name in ("query", "key"):
                x = self.lower_head_norm(builder, name, x)
            if self.rotary and name in ("query", "key"):
                x = self.lower_rotary(builder, x, source[1], width)
            x = repeat_elements(x, (*source[:-1], count, width), feature_axis, heads // count)
            return regroup_axes(
                x.transpose([*batch_axes, feature_axis, *axes, feature_axis + 1]), -1, width
            )

        last_axis = len(leading_dims) + 1
        key = move_axis(
            project_heads("key", self.key, value_heads, key_dim),
            last_axis + 1,
            last_axis,
            last_axis - 1,
        )
        scale = int(key_dim) ** -0.5 if self.score_scale is None else self.score_scale
        scores = (project_heads("query", self.query, heads, key_dim) @ key) * scale
        if self.attention_bias is not None:
            scores = scores + builder.get_input(self.attention_bias)
        allowed = self.lower_combined_mask(
            builder,
            self._lower_padding_masks(builder, batch_axes),
            len(leading_dims) + 2 * len(axes),
            len(axes),
        )
        if allowed:
            if len(axes) != 1:
                allowed = builder.add_op("Expand", allowed, [*queries, *values])
            allowed = regroup_axes(allowed, multiply_sizes(queries), multiply_sizes(values))
            scores = scores + builder.add_op("Where", allowed, 0, -1e30)
        scores = builder.add_op("Softmax", scores)
        if allowed and self.zero_blind_queries and self.can_output_zeros():
            scores = scores * allowed.cast("float32").reduce("Max", [-1])
        y = scores @ project_heads("value", self.value, value_heads, value_dim)
        if self.use_gate:
            y = y * builder.add_op("Sigmoid", project_heads("gate", self.query, heads, value_dim))
        order = [*batch_axes, feature_axis, *axes, feature_axis + 1]
        y = regroup_axes(y, *queries, value_dim).transpose(
            [order.index(a) for a in range(feature_axis + 2)]
        )
        features, width = builder.outputs[0][feature_axis:], heads * value_dim
        y = self._lower_projection(
            builder,
            "output",
            y.reshape([*[0] * feature_axis, width]),
            width,
            multiply_sizes(features),
        )
        y = y if len(features) == 1 else y.reshape([*[0] * feature_axis, *features])
        return self.expose_scores(builder, y, regroup_axes(scores, *queries, *values))

    def _lower_projection(
        self, builder: OnnxBuilder, name: str, x: OnnxValue, rows: Size, columns: Size
    ) -> OnnxValue:
        y = x @ builder.get_weight(f"{name}_kernel").reshape([rows, columns])
        if not self.has_bias(name):
            return y
        return y + builder.get_weight(f"{name}_bias").reshape([columns])

    def _lower_padding_masks(
        self, builder: OnnxBuilder, batch_axes: Sequence[int]
    ) -> list[OnnxValue]:
        """Return the padding masks of query, value and key, aligned with the scores."""
        axes, heads, masks = self.get_attention_axes(), len(batch_axes), []
        for is_query, tensor in ((1, self.query), (0, self.value), (0, self.key)):
            if mask := builder.get_mask(tensor, tensor.rank - 1):
                opposite = heads + 1 + is_query * len(axes)
                new_axes = [heads, *range(opposite, opposite + len(axes))]
                masks.append(mask.transpose([*batch_axes, *axes]).unsqueeze(new_axes))
        if self.padding_mask is not None:
            masks.append(self.lower_mask_input(builder, self.padding_mask).unsqueeze([1, 2]))
        return masks

    def emit_masks(self, code: CodeBuilder) -> list[SourceExpr]:
        """Return the padding masks and `attention_mask`, aligned with the scores.

        They have a head axis only if `attention_mask` has one.
        """
        axes, attention_mask = self.get_attention_axes(), self.attention_mask
        batch_axes = [axis for axis in range(self.query.rank - 1) if axis not in axes]
        heads = attention_mask is not None and attention_mask.rank > len(batch_axes) + 2 * len(axes)
        start = len(batch_axes) + heads
        rank, masks = start + 2 * len(axes), []
        for port, tensor, first_axis in (
            ("query", self.query, start),
            ("value", self.value, start + len(axes)),
            ("key", self.key, start + len(axes)),
        ):
            if mask := code.get_mask(port):
                score_axes = [
                    first_axis + axes.index(axis) if axis in axes else batch_axes.index(axis)
                    for axis in range(tensor.mask_rank)
                ]
                if score_axes != sorted(score_axes):
                    order = tuple(map(score_axes.index, sorted(score_axes)))
                    mask = code.call_function("transpose", mask, order)
                masks.append(emit_expand_axes(mask, score_axes, rank))
        if self.padding_mask is not None:
            mask = self.emit_attention_mask(code, "padding_mask")
            masks.append(emit_expand_axes(mask, (0, rank - 1), rank))
        if attention_mask is not None:
            leading_count = max(attention_mask.rank - 2 * len(axes), 0)
            score_axes = [
                *range(leading_count),
                *range(rank - attention_mask.rank + leading_count, rank),
            ]
            masks.append(emit_expand_axes(self.emit_attention_mask(code), score_axes, rank))
        return masks

    def get_keras_subclass(self) -> str:
        """Return the helper class that corrects Keras's own layer, or "" if none is needed."""
        # With scores or dropout, Keras uses a code path that supports key_dim != value_dim.
        uses_explicit_path = self.return_attention_scores or self.dropout or self.query.rank > 3
        has_unequal_widths = len(set(self.get_head_sizes()[2:])) > 1 and not uses_explicit_path
        if not self.zero_blind_queries and self.can_output_zeros() and not has_unequal_widths:
            return "Keras2Attention"
        return "UnevenAttention" if has_unequal_widths else ""

    def emit_keras_layer(self, code: KerasCodeBuilder) -> SourceExpr:
        if not self.is_extended():
            omitted = dict.fromkeys(EXTENSION_PARAMS, OMITTED)
            return code.build_declared_layer(None, self.get_keras_subclass(), **omitted)
        return code.build_declared_layer(
            subclass=self.type_name,
            attention_axes=OMITTED,
            zero_blind_queries=omit_default(self.zero_blind_queries, True),
        )

    def emit_attention_bias(self, code: CodeBuilder) -> object:
        return OMITTED if self.attention_bias is None else code.get_input("attention_bias")

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        query, key, value = self.emit_operands(code)
        masks = self.emit_masks(code)
        allowed = combine_masks("&", masks)
        if self.query.rank == 2:  # Keras's softmax needs an axis, so add a time axis of size 1.
            query, key, value = (x.get_item(FULL_SLICE, None) for x in (query, key, value))
            allowed = allowed and allowed.get_item(..., None, None)
        y = self.emit_keras_layer(code)(
            query,
            value,
            omit_default(key, value),
            attention_mask=code.assign_variable("allowed", allowed) if allowed else OMITTED,
            attention_bias=self.emit_attention_bias(code),
            **self.get_keras_call_options(code),
        )
        if not self.return_attention_scores:
            return y.get_item(FULL_SLICE, 0) if self.query.rank == 2 else y
        if self.query.rank == 3 and self.query[1] == self.value[1]:
            return y
        output, scores = code.unpack_values(y, "attended", "scores")
        if self.query.rank == 2:
            return [output.get_item(FULL_SLICE, 0), scores.get_item(..., 0, 0)]
        return [output, code.force_shape(scores, 1)]

    def emit_torch_module(self, code: TorchCodeBuilder) -> SourceExpr:
        heads, value_heads, key_dim, value_dim = self.get_head_sizes()
        widths = (
            self.query[-1],
            self.key[-1],
            self.value[-1],
            multiply_sizes(self.get_output_features()),
        )
        biases = tuple(
            name for name in (*PROJECTIONS, *["gate"] * self.use_gate) if self.has_bias(name)
        )
        is_uniform = all(self.has_bias(name) == self.use_bias for name in PROJECTIONS)
        return code.add_module(
            "GeneralAttention",
            widths,
            heads,
            key_dim,
            value_dim,
            value_heads=omit_default(value_heads, heads),
            bias=omit_default(self.use_bias, True) if is_uniform else biases,
            scale=omit_default(self.score_scale, None),
            norm=build_reference(_TORCH_NORMS[self.qk_norm]) if self.qk_norm else OMITTED,
            eps=self.qk_norm_epsilon if self.qk_norm else OMITTED,
            rotary=self.emit_torch_rotary(key_dim) if self.rotary else OMITTED,
            gate=omit_default(self.use_gate, False),
            dropout=omit_default(self.dropout, 0.0),
        )

    def get_output_features(self) -> Shape:
        return self.query[-1:]

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        query, key, value = operands = self.emit_operands(code)
        masks = self.emit_masks(code)
        if self.use_causal_mask:
            masks.append(build_call("causal_mask", query, value))
        if self.sliding_window:
            masks.append(build_call("window_mask", query, value, self.sliding_window))
        allowed = combine_masks("&", masks)
        allowed = allowed and code.assign_variable("allowed", allowed)
        module, scores = self.emit_torch_module(code), self.return_attention_scores
        bias = self.emit_attention_bias(code)
        needs_zero_scores = self.can_output_zeros() and len(masks) > self.use_causal_mask
        if needs_zero_scores or self.query.rank != 3 or self.query[0] != self.value[0]:
            axes = omit_default(self.get_attention_axes(), (1,))
            zeros_argument = omit_default(self.zero_blind_queries, True)
            y = build_call(
                "attend_along",
                module,
                *operands,
                allowed or OMITTED,
                axes=axes,
                zeros=zeros_argument,
                bias=bias,
            )
            y = y if scores else y.get_item(0)
        elif allowed or bias is not OMITTED:
            y = build_call(
                "attend",
                module,
                *operands,
                allowed or OMITTED,
                need_weights=omit_default(scores, False),
                bias=bias,
            )
        elif scores:
            y = module(query, key, value, average_attn_weights=False)
        else:
            y = module(query, key, value, need_weights=False).get_item(0)
        if len(features := self.get_output_features()) == 1:
            return y
        output, *other_outputs = code.unpack_values(y, "attended", "scores") if scores else [y]
        return [output.call_method("unflatten", -1, features), *other_outputs]
