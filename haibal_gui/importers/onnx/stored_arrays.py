"""References to a file's arrays, which can be rearranged without being read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.derived_arrays import (
    ArrayExpression,
    infer_operation_shape,
    list_expression_keys,
)


def to_json_number(value: Any) -> Any:
    """Return `value`, or its text if it is a float that JSON cannot hold."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An array expression and its shape. A method raises ValueError if its arguments do not fit."""

    expression: ArrayExpression
    shape: tuple[int, ...]

    @staticmethod
    def from_values(array: Array) -> StoredArray:
        """Return an expression that lists the values of a small `array`."""
        values = [to_json_number(float(value)) for value in array.flat]
        return StoredArray(["values", values], (len(values),)).reshape(*array.shape)

    @property
    def keys(self) -> list[str]:
        return list_expression_keys(self.expression)

    def transpose(self, *axes: int) -> StoredArray:
        """Permute the axes as numpy does. With no `axes`, reverse them."""
        order = [*(axes or reversed(range(len(self.shape))))]
        match self.expression:
            case ["transpose", inner_order, operand] if sorted(order) == sorted(inner_order):
                inner_shape = [self.shape[inner_order.index(axis)] for axis in sorted(order)]
                inner = StoredArray(operand, tuple(inner_shape))
                return inner.transpose(*[inner_order[axis] for axis in order])
        return self if order == [*range(len(self.shape))] else self._apply("transpose", order)

    def reshape(self, *shape: int) -> StoredArray:
        """One size may be -1."""
        inferred_size = math.prod(self.shape) // (abs(math.prod(shape)) or 1)
        sizes = [inferred_size if size == -1 else int(size) for size in shape]
        return self if tuple(sizes) == self.shape else self._apply("reshape", sizes)

    def broadcast(self, *shape: int) -> StoredArray:
        return self if shape == self.shape else self._apply("broadcast", [*shape])

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> StoredArray:
        return self._apply("slice", [axis, start, stop, step])

    def select(self, index: int, axis: int = 0) -> StoredArray:
        """Take one element along `axis`, and drop that axis."""
        axis, index = range(len(self.shape))[axis], range(self.shape[axis])[index]
        part = self if self.shape[axis] == 1 else self.slice(axis, index, index + 1)
        return part.reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def split(self, count: int, axis: int = 0) -> list[StoredArray]:
        size, remainder = divmod(self.shape[axis], count)
        if remainder:
            raise ValueError(f"{self.shape[axis]} does not divide into {count} equal parts")
        return [self.slice(axis, index * size, (index + 1) * size) for index in range(count)]

    def reorder(self, order: Sequence[int], axis: int = 0) -> StoredArray:
        """Divide `axis` into equal blocks. Block `i` of the result is block `order[i]`."""
        return self._apply("reorder", [axis, *order])

    def concatenate(self, *others: StoredArray, axis: int = 0) -> StoredArray:
        return self._apply("concatenate", [axis], *others)

    def __add__(self, other: StoredArray) -> StoredArray:
        return self._apply("add", [], other)

    def __mul__(self, other: StoredArray) -> StoredArray:
        return self._apply("multiply", [], other)

    def _apply(self, name: str, arguments: list[Any], *others: StoredArray) -> StoredArray:
        operands = (self, *others)
        shape = infer_operation_shape(name, arguments, *[operand.shape for operand in operands])
        return StoredArray([name, arguments, *[operand.expression for operand in operands]], shape)
