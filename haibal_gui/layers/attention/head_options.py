"""The ports and parameters of multi-head attention that Keras's layers lack."""

from haibal_gui.core.diagnostics import InsertLayer, ShapeError
from haibal_gui.core.layer.base import OptionalPort
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam, FloatParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.sizes.traced import Shape, Size, format_shape
from haibal_gui.layers.attention.base import AttentionBase
from haibal_gui.layers.attention.rotary import RotaryMixin

PROJECTIONS = ("query", "key", "value", "output")
_BIAS_PARAMS = tuple(f"use_{name}_bias" for name in PROJECTIONS)
# The parameters that Keras's own layers do not accept.
EXTENSION_PARAMS = (
    *_BIAS_PARAMS,
    "score_scale",
    "qk_norm",
    "qk_norm_epsilon",
    *RotaryMixin.params,
)


def _create_bias_param(projection: str) -> BoolParam:
    return BoolParam(f"Whether the {projection} projection has a bias.", fallback="use_bias")


class HeadOptions(AttentionBase):
    """Score biases, padding masks, projection biases and query-key normalization."""

    attention_bias = OptionalPort(
        "Added to the scaled scores. It broadcasts to [batch, heads, Tq, Tv]."
    )
    padding_mask = OptionalPort("[batch, Tv], true or 1 at tokens, and false or 0 at padding.")

    use_bias = BoolParam("Whether the projections have a bias.", default=True)
    use_query_bias = _create_bias_param("query")
    use_key_bias = _create_bias_param("key")
    use_value_bias = _create_bias_param("value")
    use_output_bias = _create_bias_param("output")
    score_scale = FloatParam(
        "The multiplier of the scores. Defaults to 1 / sqrt(key size).", default=None
    )
    qk_norm = EnumParam(
        "The normalization of each query and key head, before the rotary embedding.",
        (None, "rms", "layer"),
        default=None,
    )
    qk_norm_epsilon = FloatParam(
        "Added to the variance in qk_norm.",
        default=1e-6,
        minimum=0,
        enabled_by=(qk_norm, ("rms", "layer")),
    )

    def has_bias(self, projection: str) -> bool:
        """Return whether `projection` has a bias. The gate follows `use_bias`."""
        return bool(getattr(self, f"use_{projection}_bias", self.use_bias))

    def list_extensions(self) -> list[str]:
        """Return the parameters in effect that Keras's layers and nn.MultiheadAttention lack."""
        names = [name for name in _BIAS_PARAMS if getattr(self, name) != self.use_bias]
        optional_names = ("score_scale", "qk_norm", "rotary")
        return names + [name for name in optional_names if getattr(self, name) is not None]

    def check_options(self, context: InferenceContext, scores: Shape) -> None:
        """Raise ShapeError if an option or its input does not suit `scores`."""
        ports = [port for port in ("attention_bias", "padding_mask") if getattr(self, port)]
        if self.query.rank != 3 and (names := self.list_extensions() + ports):
            raise ShapeError(
                f"{names[0]} needs query to be [batch, time, features], but it is {self.query}.",
                "Reshape the inputs to [batch, time, features].",
                param=names[0] if names[0] in self.params else None,
            )
        if (bias := self.attention_bias) is not None:
            if not bias.is_float:
                raise ShapeError(
                    f"attention_bias must be floating-point, but it is {bias.dtype}.",
                    "Connect a mask to attention_mask or padding_mask.",
                )
            aligned_shape = (*[1] * (len(scores) - bias.rank), *bias.shape)
            if bias.rank < 2 or not self.is_mask_compatible(context, aligned_shape, scores):
                fix = InsertLayer("Insert ExpandDims", "ExpandDims", {"axis": 1}, "attention_bias")
                raise ShapeError(
                    f"attention_bias is {bias}, which does not broadcast to "
                    f"the scores {format_shape(scores)}.",
                    "A bias is [batch, heads, Tq, Tv], [heads, Tq, Tv] or [Tq, Tv], where a size "
                    "may be 1.",
                    quick_fixes=[fix],
                )
        if (mask := self.padding_mask) is not None:
            context.require_axes("padding_mask", ("batch", "time"))
            hint = "Give padding_mask one entry for each position of value."
            context.require_equal(mask[1], self.value[1], hint)
            if mask[0] != 1:
                context.require_equal(mask[0], scores[0], hint)

    def add_norm_weights(self, context: InferenceContext, key_dim: Size) -> None:
        for name in ("query", "key") if self.qk_norm else ():
            context.add_weight(f"{name}_norm_scale", [key_dim], "ones")
            if self.qk_norm == "layer":
                context.add_weight(f"{name}_norm_offset", [key_dim], "zeros")

    def map_norm_weights(self, mapping: WeightMapping) -> None:
        mapping.rename_weights(
            query_norm_scale="query_norm.weight",
            query_norm_offset="query_norm.bias",
            key_norm_scale="key_norm.weight",
            key_norm_offset="key_norm.bias",
        )

    def lower_head_norm(self, builder: OnnxBuilder, name: str, x: OnnxValue) -> OnnxValue:
        """Normalize the last axis of `x` with the weights of the projection `name`."""
        if self.qk_norm == "layer":
            x = x - x.reduce("Mean", [-1])
        deviation = builder.add_op("Sqrt", (x * x).reduce("Mean", [-1]) + self.qk_norm_epsilon)
        y = x / deviation * builder.get_weight(f"{name}_norm_scale")
        return y + builder.get_weight(f"{name}_norm_offset") if self.qk_norm == "layer" else y
