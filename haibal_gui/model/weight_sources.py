"""Validation and description of a weight's source, as stored in a diagram."""

from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.layer.weight_layouts import LayoutArray, WeightMapping
from haibal_gui.core.text_format import format_list

INITIALIZERS = (
    "zeros",
    "ones",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
    "random_uniform",
    "random_normal",
    "truncated_normal",
    "orthogonal",
    "identity",
)
SOURCE_KINDS = ("values", "constant", "initializer", "file")
_FLOAT32_LIMIT = 3.4028235677973366e38  # The smallest number that rounds to infinity.


def get_source_kind(source: Any) -> str | None:
    kinds = [kind for kind in SOURCE_KINDS if isinstance(source, dict) and kind in source]
    return kinds[0] if len(kinds) == 1 else None


def describe_source(source: Any) -> str:
    kind = get_source_kind(source)
    if kind == "file":
        return str(source.get("key") or source["file"])
    return "typed" if kind == "values" else str(source[kind]) if kind else "?"


def validate_source(mapping: WeightMapping, slot: LayoutArray, source: Any) -> str | None:
    """Return why `source` is malformed, or None. The caller checks shapes."""
    ranks = {len(mapping.weights[name].shape) for name in slot.weights}
    match get_source_kind(source):
        case "values" if isinstance(source["values"], str):
            return "its values cannot be read as numbers. Type them as in [[1, 2], [3, 4]]."
        case "values":
            try:
                infer_list_shape(source["values"])
            except ValueError as error:
                return str(error)
        case "constant" if not _is_number(source["constant"]):
            return "the constant must be a number that float32 can hold."
        case "initializer" if source["initializer"] not in INITIALIZERS:
            return f"choose {format_list(INITIALIZERS, 'or', len(INITIALIZERS))}."
        case "initializer" if type(source.get("seed", 0)) is not int or source.get("seed", 0) < 0:
            return "the seed must be a non-negative integer."
        case "initializer" if source["initializer"] == "identity" and ranks != {2}:
            return "identity needs a weight with two axes."
        case "initializer" if source["initializer"] == "orthogonal" and min(ranks) < 2:
            return "orthogonal needs a weight with at least two axes."
        case "file" if type(source["file"]) is not str or type(source.get("key", "")) is not str:
            return "file and key must be text."
        case None:
            return f"give one of {format_list(SOURCE_KINDS, 'or')}."
    return None


def infer_list_shape(values: Any) -> tuple[int, ...]:
    """Return the shape of nested lists of numbers, or raise ValueError."""
    shape, level = [], [values]
    while level and isinstance(level[0], list):
        if any(not isinstance(row, list) or len(row) != len(level[0]) for row in level):
            raise ValueError("the rows of its values differ in length.")
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
        if len(level) > limits.MAX_INLINE_VALUE_COUNT:
            raise ValueError(
                f"at most {limits.MAX_INLINE_VALUE_COUNT:,} values can be typed. Use a file."
            )
    for item in level:
        if not _is_number(item):
            raise ValueError(f"{item!r:.40} is not a number that float32 can hold.")
    return tuple(shape)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FLOAT32_LIMIT
