"""Readers for text table files and directories of them."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import (
    Array,
    ArrayEntry,
    ArrayFile,
    LazyArray,
    Shape,
    create_size_limit_error,
    translate_read_errors,
)
from haibal_gui.serialization.arrays.signatures import is_hdf5, is_npy, is_safetensors, is_zip
from haibal_gui.serialization.arrays.tables import parse_interpretations, parse_table

_TABLE_EXTENSIONS = {".csv", ".tsv", ".txt"}
_INDEX_PREFIX_PATTERN = re.compile(r"^[0-9]{3,}__(?=.)")


def get_table_key(table: Path) -> str:
    """Return the stem of `table` without the numeric prefix that an export adds."""
    return _INDEX_PREFIX_PATTERN.sub("", table.stem)


def decode_text(content: bytes) -> str:
    # Numbers are ASCII, so a byte that does not decode is in a header or in an invalid cell.
    return content.decode(json.detect_encoding(content), errors="replace")


def list_directory(directory: Path) -> Iterator[tuple[str, LazyArray]]:
    paths = [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in _TABLE_EXTENSIONS
        and not path.name.startswith(".")
        and path.is_file()
    ]
    has_tables = False
    for path in paths:
        try:
            with translate_read_errors(path):
                table = list_table(path)
        except FileError:
            if not _is_prose(path):
                raise
        else:
            has_tables = True
            yield table
    if not has_tables:
        raise FileError(f"{directory} contains no .txt, .csv or .tsv tables. Choose a file in it.")


def _is_prose(path: Path) -> bool:
    """Return whether `path` has mostly letters, like a README, and so is not a malformed table."""
    with translate_read_errors(path), path.open("rb") as stream:
        text = decode_text(stream.read(4096))
    return sum(map(str.isalpha, text)) >= sum(map(str.isdigit, text))


def list_table(path: Path) -> tuple[str, LazyArray]:
    """Return the key and array of a table. An ambiguous table raises only when it is loaded."""
    interpretations = parse_interpretations(read_table_text(path), str(path))
    shape, *other_shapes = (
        shape for interpretation in interpretations for shape in interpretation.shapes
    )
    entry = ArrayEntry(shape, _downcast_to_float32(interpretations[0].values).dtype.name)
    return get_table_key(path), LazyArray(
        path, entry, partial(_load_table, path), tuple(other_shapes)
    )


def find_table_path(file: ArrayFile, key: str) -> Path | None:
    """Return the text table that holds the array `key`, or None if it has another format."""
    if file.path.is_dir():
        return next(path for path in file.sources[1:] if get_table_key(path) == key)
    with translate_read_errors(file.path), file.path.open("rb") as stream:
        head = stream.read(4096)
    is_binary = any(matches(head) for matches in (is_safetensors, is_npy, is_zip, is_hdf5))
    return None if is_binary or decode_text(head).lstrip().startswith("{") else file.path


def read_table_text(path: Path) -> str:
    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise create_size_limit_error(path, "the table", limits.MAX_TABLE_BYTES)
    return decode_text(path.read_bytes())


def _load_table(path: Path, expected_shape: Shape | None) -> Array:
    return _downcast_to_float32(
        parse_table(read_table_text(path), expected_shape, source=str(path))
    )


def _downcast_to_float32(values: Array) -> Array:
    """Cast floats to float32, unless that would overflow or change an integer value."""
    if values.dtype.kind != "f":
        return values
    with np.errstate(over="ignore"):
        float32_values = values.astype(np.float32)
    changed = float32_values != values
    # Nine digits identify a float32, so a longer integer may be the rounded form of one.
    is_integer = (values == np.trunc(values)) & (np.abs(values) < 1e9)
    return values if (changed & (is_integer | np.isinf(float32_values))).any() else float32_values
