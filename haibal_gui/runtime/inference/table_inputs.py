"""Read a text table as the array of an Input.

Unlike a weight, an Input has symbolic sizes, so its shape cannot reveal an extra or a lost row,
and it has its own dtype, so the values must not be rounded to float32.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from haibal_gui.core.errors import FileError
from haibal_gui.core.sizes.traced import format_shape, get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.serialization.arrays.array_file import Array, Shape, translate_read_errors
from haibal_gui.serialization.arrays.table_files import read_table_text
from haibal_gui.serialization.arrays.tables import (
    FLOAT64_INTEGER_LIMIT,
    TableInterpretation,
    check_missing_rows,
    parse_interpretations,
    parse_table,
)


def find_input_shape(shapes: Iterable[Shape], tensor: TensorSpec) -> tuple[Shape, bool] | None:
    """Return the first of `shapes` that fits `tensor`, and whether a batch axis had to be added."""
    static_sizes = [get_static_value(size) for size in tensor.shape]
    patterns = [(static_sizes, False)]
    if static_sizes[:1] in ([None], [1]):
        patterns.append((static_sizes[1:], True))
    for shape in shapes:
        for sizes, is_single_sample in patterns:
            pairs = zip(sizes, shape, strict=False)
            if len(sizes) == len(shape) and all(size in (None, actual) for size, actual in pairs):
                return (1, *shape) if is_single_sample else shape, is_single_sample
    return None


def read_input_table(path: Path, tensor: TensorSpec) -> Array:
    """Read the table at `path`. One that does not fit `tensor` is left to the caller to report."""
    with translate_read_errors(path):
        text = read_table_text(path)
        matches = [
            (candidate, *match)
            for candidate in parse_interpretations(text, str(path))
            if (match := find_input_shape(candidate.shapes, tensor))
        ]
        if not matches:
            return parse_table(text, source=str(path))
        selected, shape = _choose_interpretation(path, matches)
    if any(get_static_value(size) is None for size in tensor.shape) and selected.values.ndim == 2:
        check_missing_rows(text, selected.values.shape[1], str(path))
    values = selected.values.reshape(shape)
    if tensor.is_float:
        return values.astype(np.float64, copy=False)
    if values.dtype.kind == "f" and (np.abs(values) >= FLOAT64_INTEGER_LIMIT).any():
        raise FileError(
            f"{path} has values of 2**53 or more that cannot be read exactly as {tensor.dtype}. "
            "Write every value as a plain integer within the range of that dtype."
        )
    return values


def _choose_interpretation(
    path: Path, matches: list[tuple[TableInterpretation, Shape, bool]]
) -> tuple[TableInterpretation, Shape]:
    """Return the only reading that fits. A whole batch takes precedence over a single sample."""
    (selected, shape, is_single_sample), *others = sorted(matches, key=lambda match: match[2])
    for other, other_shape, is_other_single_sample in others:
        has_header = selected.has_numeric_header or other.has_numeric_header
        if has_header or is_single_sample == is_other_single_sample:
            hint = (
                "If it is a header, remove it (header=False in pandas) or name the columns. "
                "If it holds values, write them with a decimal point, as in 0.0."
                if has_header
                else "Separate the cells with tabs, or write every number with a decimal point."
            )
            raise FileError(
                f"{path} is ambiguous: it is {format_shape(shape)} if {selected.description}, and "
                f"{format_shape(other_shape)} if {other.description}. {hint}"
            )
    return selected, shape
