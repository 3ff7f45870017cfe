"""The weights file beside a config, and the questions that a family can ask about it."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from haibal_gui.core.errors import FileError

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays import ArrayFile

# In transformers' order of preference.
WEIGHT_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_weights_file(directory: Path) -> Path | None:
    paths = (directory / name for name in WEIGHT_FILE_NAMES)
    return next(filter(os.path.isfile, paths), None)


class CheckpointIndex:
    """The keys of the weights file `path`. Without a readable file, each query has a default."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._differences: dict[tuple[str, str], bool] = {}

    @cached_property
    def _file(self) -> "ArrayFile | None":
        if self._path:
            from haibal_gui.serialization.arrays import open_arrays  # It imports numpy.

            with suppress(FileError):  # The diagram opens, and reports it as a problem.
                return open_arrays(self._path)
        return None

    def has_keys(self, prefix: str, default: bool) -> bool:
        """Return whether a key starts with `prefix`, or `default` if there is no file."""
        if self._file is None:
            return default
        return any(key.startswith(prefix) for key in self._file.entries)

    def has_different_arrays(self, key: str, other_key: str) -> bool:
        """Return whether the file has both arrays, and their values differ."""
        file = self._file
        if file is None or key not in file.entries or other_key not in file.entries:
            return False
        if (key, other_key) not in self._differences:
            import numpy as np

            is_equal = np.array_equal(file.read_array(key), file.read_array(other_key))
            self._differences[key, other_key] = not is_equal
        return self._differences[key, other_key]
