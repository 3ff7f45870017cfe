"""Translate Keras's initializers, regularizers and constraints to calls of script helpers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from haibal_gui.core.lowering.source_expr import SourceExpr, build_call

_HelperSpec = tuple[str, dict[str, Any], dict[str, Any]]
_NORMAL = {"mean": None, "stddev": None}
_UNIFORM: _HelperSpec = ("sample_uniform", {"minval": None, "maxval": None}, {})
_SCALES = {"glorot": (1.0, "fan_avg"), "he": (2.0, "fan_in"), "lecun": (1.0, "fan_in")}
# By kind and normalized class name: the helper, the options that the Keras configuration may set
# with their defaults (None if the helper's is the same), and the fixed options.
_HELPERS: dict[str, dict[str, _HelperSpec]] = {
    "initializer": {
        **dict.fromkeys(("zeros", "zero"), ("torch.zeros_like", {}, {})),
        **dict.fromkeys(("ones", "one"), ("torch.ones_like", {}, {})),
        **dict.fromkeys(("randomuniform", "uniform"), _UNIFORM),
        **dict.fromkeys(("randomnormal", "normal"), ("sample_normal", _NORMAL, {})),
        "constant": ("torch.full_like", {"value": 0.0}, {}),
        "truncatednormal": ("sample_truncated_normal", _NORMAL, {}),
        "orthogonal": ("sample_orthogonal", {"gain": None}, {}),
        "identity": ("create_identity", {"gain": None}, {}),
        "variancescaling": ("sample_scaled", dict.fromkeys(("scale", "mode", "distribution")), {}),
        **{
            family + name: ("sample_scaled", {}, {"scale": x, "mode": mode, "distribution": name})
            for family, (x, mode) in _SCALES.items()
            for name in ("normal", "uniform")
        },
    },
    "regularizer": {
        "l1": ("compute_l1_l2", {"l1": 0.01}, {}),
        "l2": ("compute_l1_l2", {"l2": 0.01}, {}),
        "l1l2": ("compute_l1_l2", {"l1": None, "l2": None}, {}),
        "orthogonalregularizer": ("compute_orthogonality", {"factor": None, "mode": None}, {}),
    },
    "constraint": {
        "nonneg": ("constrain_sign", {}, {}),
        "maxnorm": ("constrain_norm", {"max_value": 2.0, "axis": None}, {}),
        "unitnorm": ("constrain_norm", {"axis": None}, {"min_value": 1.0}),
        "minmaxnorm": (
            "constrain_norm",
            dict.fromkeys(("min_value", "max_value", "rate", "axis")),
            {},
        ),
    },
}


class UnsupportedObjectError(Exception):
    """The PyTorch code has no helper for a Keras object. The message is a note for the user."""


class HelperCall(NamedTuple):
    """A helper that takes one tensor, and its keyword arguments."""

    name: str
    options: dict[str, Any]

    def apply_to(self, tensor: SourceExpr) -> SourceExpr:
        return build_call(self.name, tensor, **self.options)


def translate_object(kind: str, value: Any) -> HelperCall:
    """Return the helper for `value`, an "initializer", "regularizer" or "constraint"."""
    class_name = value["class_name"] if isinstance(value, dict) else value
    config = value.get("config") if isinstance(value, dict) else None
    config = config if isinstance(config, dict) else {}
    entry = _HELPERS[kind].get(class_name.replace("_", "").lower())
    if entry is None:
        raise UnsupportedObjectError(f'The PyTorch code omits the {kind} "{class_name:.60}".')
    name, defaults, fixed = entry
    options = {key: x if config.get(key) is None else config[key] for key, x in defaults.items()}
    options = {key: x for key, x in options.items() if x is not None}
    if "value" in options:
        if not isinstance(options["value"], int | float):
            raise UnsupportedObjectError("The PyTorch code omits initializers that are arrays.")
        options = {"fill_value": options["value"]}
    return HelperCall(name, options | fixed)


def build_initial_values(
    initializer: Any, weight: SourceExpr, part_axis: int, input_axes: Sequence[int] | None
) -> SourceExpr:
    """Return an expression that samples `initializer` in the shape of `weight`."""
    if isinstance(initializer, dict) and initializer["class_name"].lower() == "bypart":
        parts = initializer["config"]["initializers"]
        part = weight.call_method("chunk", len(parts), part_axis).get_item(0)
        values = [build_initial_values(x, part, part_axis, None) for x in parts]
        return build_call("torch.cat", values, part_axis)
    helper = translate_object("initializer", initializer)
    if helper.name == "sample_scaled" and input_axes is not None:
        helper.options["input_axes"] = list(input_axes)
    return helper.apply_to(weight)
