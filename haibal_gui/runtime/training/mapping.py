"""Choose the arrays or columns of each Input and output that the settings leave open."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from haibal_gui.core.errors import EditError
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_list, format_suggestion
from haibal_gui.runtime.training.data.dataset import Dataset
from haibal_gui.runtime.training.heads import Head
from haibal_gui.serialization.arrays.array_file import Shape

ColumnMapping = dict[str, list[str]]
_TARGET_PATTERN = re.compile(r"(train_?|test_?)?(label|target|class|output)(e?s)?(_\w+)?", re.I)
_Y_PATTERN = re.compile(r"(train_?|test_?)?y(_?train|_?test)?", re.I)
_INDEX_PATTERN = re.compile(r"id|index|row|unnamed: 0|time|timestamp|date|#", re.I)


class DataMapping(NamedTuple):
    """The columns of each Input and of each output. An empty list means that none is obvious."""

    inputs: ColumnMapping
    targets: ColumnMapping


def fit_sample_shape(shape: Shape, sizes: Sequence[int | None]) -> Shape | None:
    """Return `shape` reshaped to `sizes`, or None if the order of the values would be a guess.

    A size of None is symbolic. Axes of size 1 may be added or removed, and a vector unflattened.
    """
    if len(shape) == len(sizes) and all(a in (None, b) for a, b in zip(sizes, shape, strict=True)):
        return shape
    squeezed = [size for size in shape if size != 1]
    expected = [size for size in sizes if size != 1]
    if len(squeezed) == len(expected):
        remaining = iter(squeezed)
        fitted = tuple(1 if size == 1 else next(remaining) for size in sizes)
        if all(a in (None, b) for a, b in zip(sizes, fitted, strict=True)):
            return fitted
    static_sizes = tuple(size for size in sizes if size is not None)
    is_flat = min(len(squeezed), len(expected)) <= 1 and len(static_sizes) == len(sizes)
    return static_sizes if is_flat and prod(shape) == prod(static_sizes) else None


def infer_mapping(
    dataset: Dataset,
    tensors: Mapping[str, TensorSpec],
    heads: Sequence[Head],
    chosen: DataMapping,
) -> DataMapping:
    """Complete the `chosen` mapping by names, then by shapes, then by position."""
    _check_names(chosen.inputs, list(tensors), "Input", dataset)
    _check_names(chosen.targets, [head.name for head in heads], "output", dataset)
    inputs = {name: list(chosen.inputs.get(name, ())) for name in tensors}
    targets = {head.name: list(chosen.targets.get(head.name, ())) for head in heads}
    sizes = {name: [get_static_value(x) for x in tensor[1:]] for name, tensor in tensors.items()}

    def list_unused() -> list[str]:
        """Return the unmapped columns that have as many rows as the mapped ones."""
        used = [name for names in (*inputs.values(), *targets.values()) for name in names]
        counts = Counter(dataset.columns[name].row_count for name in used or dataset.columns)
        row_count = max(counts, key=lambda count: (counts[count] > 1, count))
        return [
            name
            for name, column in dataset.columns.items()
            if name not in used and column.row_count == row_count
        ]

    def list_numeric() -> list[str]:
        return [name for name in list_unused() if dataset.columns[name].labels is None]

    for name, columns in (*targets.items(), *inputs.items()):
        # In a table, a column named x is one feature among others, and not the whole Input x.
        is_partial = dataset.is_table and name in sizes and len(inputs) == 1
        if not columns and not is_partial:
            columns += _match_name(name, list_unused(), dataset.is_table)
    if len(open_targets := [x for x in targets.values() if not x]) == 1:
        feature_count = sum(
            prod(x or 1 for x in sizes[name]) for name in inputs if not inputs[name]
        )
        features = [name for name in list_numeric() if not _INDEX_PATTERN.fullmatch(name)]
        # If one numeric column is left over, it is the target, and text columns are attributes.
        allows_text = not dataset.is_table or len(features) != feature_count + 1
        open_targets[0] += _find_named_target(dataset, list_unused(), allows_text)
    for name, columns in inputs.items():
        if not columns and not dataset.is_table:
            shapes = {key: dataset.columns[key].sample_shape for key in list_numeric()}
            fitting = [x for x in shapes if fit_sample_shape(shapes[x], sizes[name]) is not None]
            columns += fitting if len(fitting) == 1 else []
    open_heads = [head for head in heads if not targets[head.name]]
    open_inputs = [name for name in inputs if not inputs[name]]
    if len(open_heads) == 1 and len(open_inputs) <= 1:
        unused, count = list_unused(), 1
        if dataset.is_table and open_inputs:
            feature_count = prod(size or 1 for size in sizes[open_inputs[0]])
            count = open_heads[0].width or 1
            count = count if len(unused) == feature_count + count else 1
        if dataset.is_table or len(unused) == 1 + len(open_inputs):
            targets[open_heads[0].name] += unused[-count:]
    if len(open_inputs) == 1 and all(targets.values()):
        features = list_numeric()
        if len(features) != prod(size or 1 for size in sizes[open_inputs[0]]):
            features = [name for name in features if not _INDEX_PATTERN.fullmatch(name)]
        inputs[open_inputs[0]] += features if dataset.is_table or len(features) == 1 else []
    return DataMapping(inputs, targets)


def _check_names(mapping: ColumnMapping, nodes: list[str], noun: str, dataset: Dataset) -> None:
    for node, columns in mapping.items():
        if node not in nodes:
            raise EditError(f'The diagram has no {noun} "{node}". It has {format_list(nodes)}.')
        for name in columns:
            if name not in dataset.columns:
                hint = format_suggestion(name, dataset.columns)
                raise EditError(
                    f"{dataset.path.name} has no {'column' if dataset.is_table else 'array'} "
                    f'"{name}".{hint or f" It has {format_list(dataset.columns)}."}'
                )


def _match_name(node: str, columns: list[str], is_table: bool) -> list[str]:
    """Return the column named `node`, or in a table those named `node` and a number."""
    exact = [name for name in columns if name.casefold() == node.casefold()]
    pattern = re.compile(rf"{re.escape(node)}[ _.]?\d+", re.I)
    return exact[:1] or [name for name in columns if is_table and pattern.fullmatch(name)]


def _find_named_target(dataset: Dataset, columns: list[str], allows_text: bool) -> list[str]:
    """Return the only column that is named like a target, or else the only categorical one."""
    named = [name for name in columns if _TARGET_PATTERN.fullmatch(name)]
    categorical = [
        name
        for name in columns
        if allows_text
        and (labels := dataset.columns[name].labels)
        and 1 < len(labels) <= dataset.columns[name].row_count // 2
    ]
    has_z = any(name.lower() == "z" for name in columns)  # Then y is a coordinate.
    named_y = [name for name in columns if _Y_PATTERN.fullmatch(name) and not has_z]
    # Beside a categorical column, a column y of a table may be a coordinate too.
    has_x = dataset.is_table and any(name.lower() == "x" for name in columns)
    candidates = (named, categorical, named_y) if has_x else (named, named_y, categorical)
    return next((names for names in candidates if len(names) == 1), [])
