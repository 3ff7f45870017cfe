"""The columns of one Input or target, read as batches of the model's shape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from haibal_gui.core.diagnostics import Diagnostic, QuickFix
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.text_format import format_list
from haibal_gui.runtime.training.data.dataset import Dataset, Samples, iter_row_chunks
from haibal_gui.serialization.arrays.array_file import Array, Shape


class DataProblem(NamedTuple):
    """A mismatch between the data and the node at `path`. Its fixes suit `apply_quick_fix`."""

    path: NodePath
    diagnostic: Diagnostic

    def __str__(self) -> str:
        return f"{self.diagnostic.message} {self.diagnostic.hint}".strip()


class DataMismatchError(Exception):
    """The data does not suit the node at `path`."""

    def __init__(
        self, path: NodePath, message: str, hint: str = "", quick_fixes: Sequence[QuickFix] = ()
    ) -> None:
        super().__init__(message)
        hint = hint or " ".join(f"{quick_fix.label}." for quick_fix in quick_fixes[:1])
        diagnostic = Diagnostic("error", message, hint, quick_fixes=tuple(quick_fixes))
        self.problem = DataProblem(path, diagnostic)


@dataclass(frozen=True)
class Field:
    """Columns that are stacked along a new last axis, and reshaped to `sample_shape`."""

    names: Sequence[str]
    sources: Sequence[Samples]
    sample_shape: Shape
    labels: tuple[str, ...] | None = None  # For text: the label that each stored value indexes.
    class_indices: Mapping[int, int] | None = None  # Replaces each stored value.

    @property
    def row_count(self) -> int:
        return self.sources[0].shape[0]

    @property
    def title(self) -> str:
        return format_list(self.names, maximum=4)

    def reshape_samples(self, sample_shape: Shape) -> "Field":
        return replace(self, sample_shape=sample_shape)

    def read_rows(self, rows: Array) -> Array:
        parts = [np.asarray(source[rows]) for source in self.sources]
        values = np.stack(parts, axis=-1) if len(parts) > 1 else parts[0]
        if self.class_indices is not None:
            stored, inverse = np.unique(values, return_inverse=True)
            values = np.array([self.class_indices[int(x)] for x in stored], np.int64)[inverse]
        return values.reshape(len(rows), *self.sample_shape)

    def iter_chunks(self) -> Iterator[tuple[Array, Array]]:
        """Yield the row indices and the values of consecutive chunks."""
        for rows in iter_row_chunks(self.row_count, self.sample_shape):
            yield rows, self.read_rows(rows)


def create_field(dataset: Dataset, node: str, names: Sequence[str], option: str) -> Field:
    """Return the field of the columns `names`. `option` is the command option that maps them."""
    if not names:
        raise DataMismatchError(
            (node,),
            f"The data for {node} is ambiguous: {dataset.path.name} has "
            f"{format_list(dataset.columns)}.",
            f"Choose it in the training settings, or with {option} {node}=NAME.",
        )
    columns = [dataset.columns[name] for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.error:
            raise DataMismatchError((node,), f"{dataset.path}, {column.error}")
        if column.values.shape != columns[0].values.shape or (column.labels and len(names) > 1):
            raise DataMismatchError(
                (node,),
                f"{name} cannot be stacked with the other data for {node}.",
                "Choose numeric columns of one shape.",
            )
    shape = (*columns[0].sample_shape, *[len(names)] * (len(names) > 1))
    return Field(names, [column.values for column in columns], shape, columns[0].labels)


def check_finite(node: str, field: Field, rows: Array, values: Array) -> None:
    """Raise DataMismatchError if one of `values` is NaN or infinite as float32."""
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(values.astype(np.float32, copy=False))
        if not is_finite.all():
            index = np.unravel_index(is_finite.argmin(), values.shape)
            raise DataMismatchError(
                (node,),
                f"{field.title} contains {values[index]} in sample {rows[index[0]]}.",
                "Replace the value, or remove the sample.",
            )
