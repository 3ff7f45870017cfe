"""Values that generated code writes as a formula of its constants or parameters."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self

from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize

_MAX_FORMULA_LENGTH = 80


class NamedSize(int):
    """A number that the script writes as a formula of its constants or parameters."""

    formula: UntracedSize

    def __new__(cls, value: int, formula: UntracedSize) -> Self:
        size = super().__new__(cls, value)
        size.formula = formula
        return size

    def __add__(self, other: int) -> int:
        return _apply_operator(operator.add, self, other)

    def __sub__(self, other: int) -> int:
        return _apply_operator(operator.sub, self, other)

    def __mul__(self, other: int) -> int:
        return _apply_operator(operator.mul, self, other)

    def __floordiv__(self, other: int) -> int:
        return _apply_operator(operator.floordiv, self, other)

    def __rsub__(self, other: int) -> int:
        return _apply_operator(operator.sub, other, self)

    __radd__, __rmul__ = __add__, __mul__


def _apply_operator(compute: Callable[[Any, Any], int], left: int, right: int) -> int:
    if not isinstance(left, int) or not isinstance(right, int):
        return compute(*[int(size) if isinstance(size, int) else size for size in (left, right)])
    value = compute(int(left), int(right))
    # The algebra assumes that every symbol is at least 1.
    if any(isinstance(size, NamedSize) and size < 1 for size in (left, right)):
        return value
    formula = compute(*[getattr(size, "formula", size) for size in (left, right)])
    is_short = isinstance(formula, SymbolicSize) and len(str(formula)) <= _MAX_FORMULA_LENGTH
    return NamedSize(value, formula) if is_short else value


class NamedNumber(float):
    formula: str


class NamedString(str):
    formula: str
