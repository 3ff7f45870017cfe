"""The rotary position embedding of multi-head attention: parameters, checks and lowerings."""

from typing import Any

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam, FloatParam, SizeParam
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call, omit_default
from haibal_gui.core.sizes.traced import Size, get_formula
from haibal_gui.layers.attention.position_tables import load_table_function
from haibal_gui.layers.onnx_helpers import create_range

_MIN_POSITIVE = 1e-6
_LAYOUTS = ("half_split", "interleaved")
# The arguments of `compute_rotary_frequencies` that each `rotary_scaling` reads.
_SCALING_ARGUMENTS = {
    None: (),
    "linear": ("factor",),
    "llama3": ("factor", "original_length", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_length", "beta_fast", "beta_slow", "attention_factor", "truncate"),
}


class RotaryMixin(Layer):
    """Rotates pairs of query and key features by angles that are proportional to the position."""

    rotary = EnumParam(
        "The rotary position embedding of queries and keys. half_split pairs feature i with "
        "i + rotary_dim / 2 (Llama); interleaved pairs adjacent features (GPT-J).",
        (None, *_LAYOUTS),
        default=None,
        is_main=True,
    )
    rotary_base = FloatParam(
        "The base of the rotary frequencies (rope_theta).",
        default=10_000.0,
        minimum=2,
        enabled_by=(rotary, _LAYOUTS),
    )
    rotary_dim = SizeParam(
        "The number of leading features of each head to rotate. Defaults to all.",
        default=None,
        minimum=2,
        is_static=True,
        enabled_by=(rotary, _LAYOUTS),
    )
    rotary_scaling = EnumParam(
        "How the rotary frequencies are lowered for sequences longer than those of training.",
        _SCALING_ARGUMENTS,
        default=None,
        enabled_by=(rotary, _LAYOUTS),
    )
    rotary_factor = FloatParam(
        "The factor by which rotary_scaling extends the context length.",
        default=1.0,
        minimum=_MIN_POSITIVE,
        enabled_by=(rotary_scaling, ("linear", "llama3", "yarn")),
    )
    rotary_original_length = SizeParam(
        "llama3 and yarn: the context length before scaling.",
        default=8192,
        is_static=True,
        enabled_by=(rotary_scaling, ("llama3", "yarn")),
    )
    rotary_low_freq_factor = FloatParam(
        "llama3: frequencies with fewer turns in rotary_original_length are fully scaled.",
        default=1.0,
        minimum=0,
        enabled_by=(rotary_scaling, ("llama3",)),
    )
    rotary_high_freq_factor = FloatParam(
        "llama3: frequencies with more turns in rotary_original_length are not scaled.",
        default=4.0,
        minimum=0,
        enabled_by=(rotary_scaling, ("llama3",)),
    )
    rotary_beta_fast = FloatParam(
        "yarn: frequencies with more turns in rotary_original_length are not scaled.",
        default=32.0,
        minimum=_MIN_POSITIVE,
        enabled_by=(rotary_scaling, ("yarn",)),
    )
    rotary_beta_slow = FloatParam(
        "yarn: frequencies with fewer turns in rotary_original_length are fully scaled.",
        default=1.0,
        minimum=_MIN_POSITIVE,
        enabled_by=(rotary_scaling, ("yarn",)),
    )
    rotary_attention_factor = FloatParam(
        "yarn: the multiplier of rotated features. Defaults to 0.1 ln(rotary_factor) + 1.",
        default=None,
        minimum=_MIN_POSITIVE,
        enabled_by=(rotary_scaling, ("yarn",)),
    )
    rotary_truncate = BoolParam(
        "yarn: whether the bounds of the scaled range are rounded to whole feature pairs.",
        default=True,
        enabled_by=(rotary_scaling, ("yarn",)),
    )

    def check_rotary(self, context: InferenceContext, key_dim: Size) -> None:
        """Raise ShapeError if the rotary parameters do not suit heads of size `key_dim`."""
        if not self.rotary:
            if self.rotary_scaling or self.rotary_dim:
                param = "rotary_scaling" if self.rotary_scaling else "rotary_dim"
                fix = SetParams("Set rotary to half_split", {"rotary": "half_split"})
                context.add_warning(f"{param} has no effect without rotary.", "", param, [fix])
            return
        head_size = context.require_static(key_dim, "The head size")
        dim = self.rotary_dim or key_dim
        if int(dim) % 2 or int(dim) > head_size:
            raise ShapeError(
                f"rotary needs an even number of features, at most the head size {head_size}, "
                f"but {get_formula(dim)} is {dim}.",
                "Change rotary_dim or the head size.",
                param="rotary_dim",
                sizes=(dim,),
            )
        low, high = self.rotary_low_freq_factor, self.rotary_high_freq_factor
        if self.rotary_scaling == "llama3" and high <= low:
            raise ShapeError(
                f"rotary_high_freq_factor ({high:g}) must exceed rotary_low_freq_factor ({low:g}).",
                param="rotary_high_freq_factor",
            )

    def get_frequency_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `compute_rotary_frequencies`."""
        names = ("base", "scaling", *_SCALING_ARGUMENTS[self.rotary_scaling])
        return {name: getattr(self, f"rotary_{name}") for name in names}

    def lower_rotary(
        self, builder: OnnxBuilder, x: OnnxValue, length: Size, key_dim: Size
    ) -> OnnxValue:
        """Rotate `x`, which is `[batch, length, heads, key_dim]`."""
        width, dim = int(key_dim), int(self.rotary_dim or key_dim)
        frequencies, amplitude = load_table_function("compute_rotary_frequencies")(
            dim, **self.get_frequency_arguments()
        )
        # Features after `dim` have frequency 0 and amplitude 1, which is the identity.
        partners, signed_frequencies = list(range(width)), [0.0] * width
        for pair, frequency in enumerate(frequencies):
            is_interleaved = self.rotary == "interleaved"
            first, second = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + dim // 2)
            partners[first], partners[second] = second, first
            signed_frequencies[first], signed_frequencies[second] = -frequency, frequency
        positions = create_range(builder, length).cast("float32").reshape([-1, 1, 1])
        angles = positions * builder.add_constant(tuple(signed_frequencies), [width])
        swapped = builder.add_op("Gather", x, partners, axis=3)
        y = x * builder.add_op("Cos", angles) + swapped * builder.add_op("Sin", angles)
        if amplitude == 1:
            return y
        return y * builder.add_constant((amplitude,) * dim + (1.0,) * (width - dim), [width])

    def emit_torch_rotary(self, key_dim: Size) -> SourceExpr:
        """Return the constructor call of the PyTorch module that rotates heads."""
        return build_call(
            "RotaryEmbedding",
            self.rotary_dim or key_dim,
            interleaved=omit_default(self.rotary == "interleaved", False),
            **{
                name: omit_default(value, self.defaults[f"rotary_{name}"])
                for name, value in self.get_frequency_arguments().items()
            },
        )
