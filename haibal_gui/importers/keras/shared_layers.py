"""Detect from stored weights whether same-named layers in several models are one shared layer."""

import math
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

from haibal_gui.core.errors import FileError
from haibal_gui.core.node_paths import format_path
from haibal_gui.serialization import arrays

_MAX_COMPARED_ELEMENTS = 2**25


def find_shared_storage_path(
    file: Path, layers: Sequence[tuple[str, ...]]
) -> tuple[str, ...] | None:
    """Return the path that stores the weights if `layers` are one shared layer, or else None.

    A .keras file stores a shared layer once, and an .h5 repeats it. Equal weight names prove
    nothing, since TensorFlow 2 gives them to any two layers with the same name.
    """
    try:
        array_file = arrays.open_arrays(file)
        keys = {}
        for layer in layers:
            positional_keys = (f"{format_path(layer)}/{number}" for number in count())
            if layer_keys := list(takewhile(array_file.entries.__contains__, positional_keys)):
                keys[layer] = layer_keys
        if len(keys) == 1 or (keys and _has_equal_arrays(array_file, list(keys.values()))):
            return next(iter(keys))
    except FileError:  # Reported when the weights are read.
        pass
    return None


def _has_equal_arrays(array_file: "arrays.ArrayFile", keys: list[list[str]]) -> bool:
    """Return whether the layers' arrays are equal, and at least one of them is not constant.

    Constant arrays, such as initial biases, are equal in unrelated layers too.
    """
    entries = [[array_file.entries[key] for key in layer_keys] for layer_keys in keys]
    if any(layer_keys != entries[0] for layer_keys in entries):
        return False
    sizes = [math.prod(entry.shape) for entry in entries[0]]
    has_variation = False
    for size, copies in zip(sizes, zip(*keys, strict=True), strict=True):
        if 0 < size <= _MAX_COMPARED_ELEMENTS:
            first = array_file.read_array(copies[0])
            if any((array_file.read_array(key) != first).any() for key in copies[1:]):
                return False
            has_variation = has_variation or bool(first.min() < first.max())
    return has_variation
