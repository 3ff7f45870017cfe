"""The sizes that shape inference computes with.

Inference runs on plain sizes for speed, and on `TracedSize` values for explanations. Both have the
same operators, so no formula is written twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize, compute_extremum


class SizeOrigin(Struct, frozen=True, gc=False):
    """Where a size entered a layer: a parameter, or one axis of the tensor on a port."""

    name: str
    axis: int | None = None  # None for a parameter.
    slot: int = 0  # Which wire, on a port that takes several.


_SUM, _PRODUCT, _ATOM = range(3)


class TracedSize(Struct, frozen=True, eq=False, gc=False):
    """A size with the formula that computed it."""

    value: UntracedSize
    formula: str
    numeric_formula: str  # The formula with the values substituted.
    origins: tuple[SizeOrigin, ...] = ()
    meaning: str = ""
    rounding: str = ""  # "down" or "up", if any division in the formula was inexact.
    precedence: int = _ATOM

    def __repr__(self) -> str:
        return str(self.value)

    def __eq__(self, other: object) -> bool:
        return self.value == (other.value if isinstance(other, TracedSize) else other)

    def __ne__(self, other: object) -> bool:  # A Struct's own would compare identities.
        return not self == other

    def __hash__(self) -> int:
        return hash(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __add__(self, other: Size) -> Size:
        return _apply_operator(self, "+", other)

    def __sub__(self, other: Size) -> Size:
        return _apply_operator(self, "-", other)

    def __mul__(self, other: Size) -> Size:
        return _apply_operator(self, "*", other)

    def __floordiv__(self, other: Size) -> Size:
        return _apply_operator(self, "//", other)

    def __mod__(self, other: Size) -> Size:
        return _apply_operator(self, "%", other)

    def __radd__(self, other: UntracedSize) -> Size:
        return _apply_operator(other, "+", self)

    def __rsub__(self, other: UntracedSize) -> Size:
        return _apply_operator(other, "-", self)

    def __rmul__(self, other: UntracedSize) -> Size:
        return _apply_operator(other, "*", self)

    def __rfloordiv__(self, other: UntracedSize) -> Size:
        return _apply_operator(other, "//", self)

    def __rmod__(self, other: UntracedSize) -> Size:
        return _apply_operator(other, "%", self)


Size: TypeAlias = int | SymbolicSize | TracedSize
Shape: TypeAlias = tuple[Size, ...]

_OPERATORS: dict[str, tuple[Callable[[UntracedSize, UntracedSize], UntracedSize], int]] = {
    "+": (operator.add, _SUM),
    "-": (operator.sub, _SUM),
    "*": (operator.mul, _PRODUCT),
    "//": (operator.floordiv, _PRODUCT),
    "%": (operator.mod, _PRODUCT),
}


def start_trace(size: Size, formula: str = "", origin: SizeOrigin | None = None) -> TracedSize:
    """Start a trace at `size`. Without a `formula`, it is a literal."""
    if isinstance(size, TracedSize) and not formula:
        return size
    text = str(size)
    numbers = f"({text})" if " " in text else text
    return TracedSize(untrace_size(size), formula or numbers, numbers, (origin,) if origin else ())


def _apply_operator(first: Size, operator_text: str, second: Size) -> Size:
    compute, precedence = _OPERATORS[operator_text]
    neutral = 1 if precedence == _PRODUCT else 0
    if not isinstance(second, TracedSize) and second == neutral and operator_text != "%":
        return first
    if not isinstance(first, TracedSize) and first == neutral and operator_text in "+*":
        return second
    left, right = start_trace(first), start_trace(second)
    left_format = "({})" if left.precedence < precedence else "{}"
    right_format = "({})" if right.precedence <= precedence and operator_text != "+" else "{}"
    inexact = operator_text == "//" and _is_inexact_division(left.value, right.value)
    value = compute(left.value, right.value)
    return _derive_size(
        value,
        f"{left_format} {operator_text} {right_format}",
        left,
        right,
        precedence,
        "down" * inexact,
    )


def _derive_size(
    value: UntracedSize,
    pattern: str,
    left: TracedSize,
    right: TracedSize,
    binding: int,
    rounded: str = "",
) -> TracedSize:
    return TracedSize(
        value,
        pattern.format(left.formula, right.formula),
        pattern.format(left.numeric_formula, right.numeric_formula),
        tuple(dict.fromkeys(left.origins + right.origins)),
        rounding=rounded or left.rounding or right.rounding,
        precedence=binding,
    )


def _is_inexact_division(numerator: UntracedSize, denominator: UntracedSize) -> bool:
    return (
        isinstance(numerator, int) and isinstance(denominator, int) and numerator % denominator != 0
    )


def untrace_size(size: Size) -> UntracedSize:
    return size.value if isinstance(size, TracedSize) else size


def get_static_value(size: Size) -> int | None:
    """Return `size` as an int, or None if it is symbolic."""
    value = untrace_size(size)
    return value if isinstance(value, int) else None


def select_simpler(left: Size, right: Size) -> Size:
    """Return the simpler size: an int before a symbol, and `H` before `2 * (H // 2)`."""
    return min(left, right, key=_measure_complexity)


def _measure_complexity(size: Size) -> tuple[int, int]:
    value = untrace_size(size)
    return (value.depth, len(value.terms)) if isinstance(value, SymbolicSize) else (0, 0)


def get_formula(size: Size) -> str:
    """Return the expression that identifies `size` in a message, such as `input[1]`."""
    return size.formula if isinstance(size, TracedSize) else str(size)


def label_size(size: Size, label: str) -> Size:
    """Return `size` labelled with the meaning of its axis, such as "heads"."""
    return replace(size, meaning=label) if isinstance(size, TracedSize) else size


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def sum_sizes(sizes: Iterable[Size]) -> Size:
    # Pairwise summation avoids copying the growing formula once for each term.
    terms = list(sizes) or [0]
    while len(terms) > 1:
        paired = [left + right for left, right in zip(terms[::2], terms[1::2], strict=False)]
        terms = paired + terms[2 * len(paired) :]
    return terms[0]


def ceil_div(size: Size, step: Size) -> Size:
    value = (untrace_size(size) + untrace_size(step) - 1) // untrace_size(step)
    if not isinstance(size, TracedSize) and not isinstance(step, TracedSize):
        return value
    numerator, denominator = start_trace(size), start_trace(step)
    pattern = "ceil(({}) / {})" if numerator.precedence == _SUM else "ceil({} / {})"
    return _derive_size(
        value,
        pattern,
        numerator,
        denominator,
        _ATOM,
        "up" * _is_inexact_division(numerator.value, denominator.value),
    )


def _trace_extremum(function_name: str, left: Size, right: Size) -> Size:
    value = compute_extremum(function_name, untrace_size(left), untrace_size(right))
    if isinstance(left, TracedSize) or isinstance(right, TracedSize):
        return _derive_size(
            value, function_name + "({}, {})", start_trace(left), start_trace(right), _ATOM
        )
    return value


def max_size(left: Size, right: Size) -> Size:
    return _trace_extremum("max", left, right)


def min_size(left: Size, right: Size) -> Size:
    return _trace_extremum("min", left, right)


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def to_json(size: Size) -> int | str:
    """Return `size` as an int, or as a string if it is symbolic."""
    value = untrace_size(size)
    return value if isinstance(value, int) else str(value)
