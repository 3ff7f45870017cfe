"""The format-independent form of training data: named columns that are read in batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from haibal_gui.serialization.arrays.array_file import Array, Shape

_CHUNK_ELEMENT_COUNT = 2**22


class Samples(Protocol):
    """An array, or an object that loads the rows that it is indexed with."""

    @property
    def shape(self) -> Shape: ...
    def __getitem__(self, rows: Any, /) -> Array: ...


@dataclass(frozen=True)
class Column:
    """One array of an .npz file, one column of a table, or the images of a directory."""

    values: Samples  # The first axis indexes the samples.
    labels: tuple[str, ...] | None = None  # For text: the label that each value indexes.
    error: str = ""  # Why the column cannot be used, such as an empty cell.

    @property
    def row_count(self) -> int:
        return self.values.shape[0]

    @property
    def sample_shape(self) -> Shape:
        return self.values.shape[1:]


@dataclass(frozen=True)
class Dataset:
    """The columns of one data file or directory, by name."""

    path: Path
    columns: dict[str, Column]
    is_table: bool = False


def iter_row_chunks(row_count: int, sample_shape: Shape) -> Iterator[Array]:
    """Yield consecutive row indices, in chunks that are small enough to load."""
    step = max(_CHUNK_ELEMENT_COUNT // max(prod(sample_shape), 1), 1)
    for start in range(0, row_count, step):
        yield np.arange(start, min(start + step, row_count))
