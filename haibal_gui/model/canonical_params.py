"""A node's parameters as comparable JSON data: evaluated, with defaults filled in."""

from typing import Any

from haibal_gui.core.layer.config import CAUTION, LayerConfig


def canonicalize_params(config: LayerConfig) -> dict[str, Any]:
    """Return every parameter of `config`, so that equivalent notations give equal data.

    For example, `3`, `[3, 3]` and a variable that equals 3 are one `kernel_size`. Invalid and
    undeclared parameters keep their raw values. The `caution` text is omitted.
    """
    undeclared = {
        name: raw
        for name, raw in config.raw_params.items()
        if name not in config.layer_class.params and raw is not None
    }
    invalid = {
        e.param: config.raw_params.get(e.param) for e in config.errors if e.param in config.values
    }
    undeclared.pop(CAUTION, None)
    return {
        str(name): canonicalize_value(value)
        for name, value in {**config.values, **undeclared, **invalid}.items()
    }


def canonicalize_value(value: Any) -> Any:
    """Return the parsed parameter value `value` as JSON data."""
    match value:
        case float() if value.is_integer():
            return int(value)
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [canonicalize_value(item) for item in value]
        case dict():
            return {key: canonicalize_value(item) for key, item in value.items()}
        case LayerConfig():  # A wrapped layer.
            return {"type": value.layer_class.type_name, "params": canonicalize_params(value)}
    return str(value)  # A symbolic size, whose text is in normal form.
