"""Derive the constructor arguments of a Keras layer from the layer's parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

from haibal_gui.codegen.python.emitter import Emitter
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.params import IntTupleParam, KerasObjectParam, Param, SizeTupleParam
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    Name,
    build_call,
    collapse_uniform,
    to_expr,
)
from haibal_gui.layers.activation_code import emit_keras_activation
from haibal_gui.layers.array_param import ConstantArray
from haibal_gui.layers.reshaping.padding_cropping import MarginsParam
from haibal_gui.layers.spatial import PaddingParam

_RANDOM = ("seed",)
_NORMAL, _UNIFORM = ("mean", "stddev", *_RANDOM), ("minval", "maxval", *_RANDOM)
# Allowlist of Keras classes and arguments. No other name from a diagram file becomes a call.
_ALLOWED_CLASSES: dict[str, dict[str, tuple[str, ...]]] = {
    "initializers": {
        **{f"{a}{b}": _RANDOM for a in ("Glorot", "He", "Lecun") for b in ("Normal", "Uniform")},
        "Zeros": (),
        "Ones": (),
        "Constant": ("value",),
        "Identity": ("gain",),
        "Orthogonal": ("gain", *_RANDOM),
        "RandomNormal": _NORMAL,
        "TruncatedNormal": _NORMAL,
        "RandomUniform": _UNIFORM,
        "VarianceScaling": ("scale", "mode", "distribution", *_RANDOM),
    },
    "regularizers": {
        "L1": ("l1",),
        "L2": ("l2",),
        "L1L2": ("l1", "l2"),
        "OrthogonalRegularizer": ("factor", "mode"),
    },
    "constraints": {
        "MaxNorm": ("max_value", "axis"),
        "MinMaxNorm": ("min_value", "max_value", "rate", "axis"),
        "NonNeg": (),
        "UnitNorm": ("axis",),
    },
}


def build_constructor_arguments(
    emitter: Emitter, config: LayerConfig, overrides: Mapping[str, Any]
) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the Keras class name, positional arguments and keyword arguments for `config`."""
    layer_class = config.layer_class
    names = [
        name
        for name, param in layer_class.params.items()
        if param.keras_argument in ("keyword", "positional") and name not in overrides
    ]
    values = build_keyword_arguments(emitter, config, names) | dict(overrides)
    keywords = {name: values[name] for name in layer_class.params if name in values}
    has_one_required = len(layer_class.required_params) == 1
    positional_names = [
        name
        for name in layer_class.required_params
        if has_one_required or layer_class.params[name].keras_argument == "positional"
    ]
    return (
        f"layers.{layer_class.type_name}",
        [keywords.pop(name) for name in positional_names],
        keywords,
    )


def build_keyword_arguments(
    emitter: Emitter, config: LayerConfig, names: Iterable[str]
) -> dict[str, Any]:
    """Return the parameters in `names` that are required or differ from their defaults."""
    layer_class, keywords = config.layer_class, {}
    for name in names:
        param, value, raw = (
            layer_class.params[name],
            config.values[name],
            config.raw_params.get(name),
        )
        if isinstance(value, bool) and isinstance(raw, str) and raw in emitter.constant_namer.names:
            keywords[name] = Name(emitter.constant_namer.names[raw])
        elif param.is_required or (name in config.raw_params and _is_non_default(config, param)):
            keywords[name] = _convert_argument(emitter, param, value, raw)
    return keywords


def _is_non_default(config: LayerConfig, param: Param[Any]) -> bool:
    value = config.values[param.name]
    default = (
        config.values[param.fallback] if param.fallback else config.layer_class.defaults[param.name]
    )
    return to_expr(value) != to_expr(default)


def _convert_argument(emitter: Emitter, param: Param[Any], value: Any, raw: Any) -> Any:
    if isinstance(param, KerasObjectParam):
        return _convert_training_argument(emitter, param.name, value)
    if isinstance(value, ConstantArray):
        return value.to_nested_list()
    if param.name.endswith("activation"):
        return emit_keras_activation(value)
    if isinstance(param, MarginsParam):
        pairs = [collapse_uniform(pair) for pair in value]
        if len(value) == 1:
            return pairs[0]
        return (
            collapse_uniform(pairs)
            if not any(isinstance(p, tuple) for p in pairs)
            else tuple(value)
        )
    is_per_axis = isinstance(param, PaddingParam) or (
        isinstance(param, SizeTupleParam) and param.length == "rank"
    )
    if is_per_axis and isinstance(value, tuple):
        return collapse_uniform(value)
    if isinstance(param, IntTupleParam):
        return value[0] if len(value) == 1 and param.name != "dims" else value or None
    return value


def _convert_training_argument(emitter: Emitter, name: str, value: Any) -> Any:
    """Return the argument for an initializer, regularizer or constraint."""
    module = f"{name.rpartition('_')[2]}s"
    classes = _ALLOWED_CLASSES[module]
    class_name = value["class_name"] if isinstance(value, dict) else value
    spellings = {canonical_name.lower(): canonical_name for canonical_name in classes}
    spellings |= {"uniform": "RandomUniform", "normal": "RandomNormal"}
    canonical_name = spellings.get(class_name.replace("_", "").lower())
    if canonical_name not in classes:
        emitter.add_note(
            f'Keras has no {module[:-1]} "{class_name:.60}", so the code leaves it out.'
        )
        return OMITTED
    config = value.get("config") if isinstance(value, dict) else None
    options = config if isinstance(config, dict) else {}
    arguments = {
        key: options[key] for key in classes[canonical_name] if options.get(key) is not None
    }
    if isinstance(value, str) and value.islower():
        return value
    return build_call(f"{module}.{canonical_name}", **arguments)
