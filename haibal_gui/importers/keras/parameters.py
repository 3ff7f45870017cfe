"""Convert a layer's Keras settings to node parameters, omitting default values."""

import re
import struct
from contextlib import suppress
from typing import Any

from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import DTYPE_POLICIES, DTYPE_POLICY
from haibal_gui.core.layer.params import BoolParam, KerasObjectParam, Param, ParamError
from haibal_gui.core.sizes.algebra import SizeError
from haibal_gui.core.snake_case import to_keras_snake_case
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.importers.keras.normalized_model import encode_value

# Settings that are dropped if the layer lacks them, as they change neither shapes nor values.
_IGNORED_SETTINGS = frozenset(
    {"name", "trainable", "autocast", "dynamic", "seed", "rng_type", "sparse", "optional", "groups"}
    | {"batch_input_shape", "input_shape", "input_dim", "input_length"}
    | {"query_shape", "key_shape", "value_shape"}
    | {"implementation", "use_cudnn", "fused", "flash_attention", "virtual_batch_size"}
    | {"lora_rank", "lora_alpha"}  # The weights are read with the low-rank update merged in.
)
_SHAPE_PARAMS = ("target_shape", "shape", "repeats")  # These stay lists even with one size.
_TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
# Initializers that have a short name, with the settings that the name implies.
_SHORT_NAMES = (
    (
        "glorot_uniform",
        "VarianceScaling",
        {"scale": 1, "mode": "fan_avg", "distribution": "uniform"},
    ),
    ("orthogonal", "Orthogonal", {"gain": 1}),
    ("orthogonal", "OrthogonalInitializer", {"gain": 1}),
    ("uniform", "RandomUniform", {"minval": -0.05, "maxval": 0.05}),
)
_NAMED_BY_CLASS = re.compile(r"Zeros|Ones|(Glorot|He|Lecun)(Normal|Uniform)")


def convert_settings(layer_class: type[Layer], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the non-default parameters. An enabled unsupported setting is kept, to be reported."""
    params = {}
    for key, value in settings.items():
        param = layer_class.params.get(key)
        value = param.null_value if param and value is None else value
        if isinstance(param, BoolParam) and value in (0, 1):
            value = bool(value)
        if param is None and key == "dtype" and value in DTYPE_POLICIES:
            if value != "float32":
                params[DTYPE_POLICY] = value
        elif param is None:
            if is_set(value) and not _is_ignorable(key, value):
                params[key] = encode_value(value)
        elif value is not None or None in param.choices:
            value = _simplify_value(layer_class, param, encode_value(value))
            default = settings.get(param.fallback) if param.fallback else param.default
            if param.is_required or not _is_equivalent(
                layer_class, param, value, encode_value(default)
            ):
                params[key] = value
    return params


def is_set(value: Any) -> bool:
    return value is not None and value is not False


def has_integer_dtype(settings: dict[str, Any]) -> bool:
    """Whether the `dtype` setting is an integer type or bool."""
    dtype = str(settings.get("dtype"))
    return dtype in DTYPE_BYTES and "float" not in dtype


def _is_ignorable(key: str, value: Any) -> bool:
    if key == "dtype":  # A quantized policy changes the weights' representation.
        return isinstance(value, str) and "_from_" not in value
    return key in _IGNORED_SETTINGS or key.endswith(_TRAINING_SUFFIXES)


def _simplify_value(layer_class: type[Layer], param: Param[Any], value: Any) -> Any:
    if isinstance(param, KerasObjectParam):
        return _simplify_training_setting(value)
    if isinstance(value, float):
        return _undo_float32_rounding(value)
    if isinstance(value, list) and value and (len(value) > 1 or param.name not in _SHAPE_PARAMS):
        return (
            _simplify_value(layer_class, param, value[0])
            if _is_equivalent(layer_class, param, value, value[0])
            else value
        )
    return value


def _is_equivalent(layer_class: type[Layer], param: Param[Any], first: Any, second: Any) -> bool:
    if first is None or second is None:
        return first is second
    try:
        return bool(
            param.parse_value(first, {}, layer_class.rank)
            == param.parse_value(second, {}, layer_class.rank)
        )
    except (ParamError, SizeError):
        return False


def _undo_float32_rounding(value: float) -> float:
    """Undo float32 rounding: Keras 2 saved 0.3 as 0.30000001192092896."""
    short = float(f"{value:.6g}")
    with suppress(OverflowError):
        if struct.unpack("f", struct.pack("f", short))[0] == value:
            return short
    return value


def _simplify_training_setting(value: Any) -> Any:
    match value:
        case {"class_name": str(name), "config": dict(config)}:
            config = {key: item for key, item in config.items() if item is not None}
            config.pop("dtype", None)
            if not config and _NAMED_BY_CLASS.fullmatch(name):
                return to_keras_snake_case(name)
            short = [short for short, *definition in _SHORT_NAMES if definition == [name, config]]
            return short[0] if short else {"class_name": name, "config": config}
    return value
