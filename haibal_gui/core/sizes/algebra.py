"""Symbolic sizes: sums of products with floor division, kept in canonical form.

Every symbol is an integer of at least 1. A result without symbols is an `int`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from threading import Lock
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from haibal_gui.core import limits


class SizeError(ValueError):
    """A size cannot be parsed or computed."""


class Atom(NamedTuple):
    """An irreducible factor: a symbol, a quotient, a max or a min."""

    text: str
    kind: str
    operands: tuple[UntracedSize, ...] = ()


Product: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Product, int]


class SymbolicSize:
    """A symbolic size. Instances are interned, so equality is identity."""

    __slots__ = ("__weakref__", "depth", "names", "terms", "text")

    def __init__(self, terms: Terms) -> None:
        atoms = {atom for factors in terms for atom in factors}
        inner = [part for atom in atoms for part in atom.operands if isinstance(part, SymbolicSize)]
        self.terms = terms
        self.text = _format_terms(terms)
        self.depth: int = 1 + max((part.depth for part in inner), default=0)
        self.names: frozenset[str] = frozenset(
            atom.text for atom in atoms if atom.kind == "name"
        ).union(*(part.names for part in inner))
        if (
            self.depth > limits.MAX_EXPRESSION_DEPTH
            or len(self.text) > 4 * limits.MAX_EXPRESSION_LENGTH
        ):
            raise SizeError(_TOO_COMPLEX_MESSAGE)

    def __repr__(self) -> str:
        return self.text

    def __int__(self) -> int:
        raise SizeError(f"{self} is not a fixed size.")

    def __add__(self, other: UntracedSize) -> UntracedSize:
        return _add_sizes(self, other, 1) if isinstance(other, _UNTRACED_TYPES) else NotImplemented

    def __sub__(self, other: UntracedSize) -> UntracedSize:
        return _add_sizes(self, other, -1) if isinstance(other, _UNTRACED_TYPES) else NotImplemented

    def __mul__(self, other: UntracedSize) -> UntracedSize:
        return (
            _multiply_sizes(self, other) if isinstance(other, _UNTRACED_TYPES) else NotImplemented
        )

    def __floordiv__(self, other: UntracedSize) -> UntracedSize:
        return _divide_sizes(self, other) if isinstance(other, _UNTRACED_TYPES) else NotImplemented

    def __mod__(self, other: UntracedSize) -> UntracedSize:
        return (
            self - self // other * other if isinstance(other, _UNTRACED_TYPES) else NotImplemented
        )

    def __radd__(self, other: int) -> UntracedSize:
        return _add_sizes(self, other, 1)

    def __rsub__(self, other: int) -> UntracedSize:
        return _add_sizes(other, self, -1)

    def __rmul__(self, other: int) -> UntracedSize:
        return _multiply_sizes(self, other)

    def __rfloordiv__(self, other: int) -> UntracedSize:
        return _divide_sizes(other, self)

    def __rmod__(self, other: int) -> UntracedSize:
        return other - other // self * self


UntracedSize: TypeAlias = int | SymbolicSize
_UNTRACED_TYPES = (int, SymbolicSize)
_TOO_COMPLEX_MESSAGE = "This size is too complex. Give some of its symbols a value."
_interned: WeakValueDictionary[frozenset[tuple[Product, int]], SymbolicSize] = WeakValueDictionary()
_intern_lock = Lock()
_memoize = lru_cache(maxsize=8192)


def get_terms(size: UntracedSize) -> Terms:
    return size.terms if isinstance(size, SymbolicSize) else {(): size}


def from_terms(terms: Terms) -> UntracedSize:
    """Return the int or the interned `SymbolicSize` that is the sum of `terms`."""
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if len(terms) <= (() in terms):
        return terms.get((), 0)
    if len(terms) > limits.MAX_EXPRESSION_TERMS:
        raise SizeError(_TOO_COMPLEX_MESSAGE)
    key = frozenset(terms.items())
    with _intern_lock:
        expression = _interned.get(key)
        if expression is None:
            expression = _interned[key] = SymbolicSize(terms)
    return expression


@_memoize
def create_symbol(name: str) -> UntracedSize:
    return from_terms({(Atom(name, "name"),): 1})


@_memoize
def _add_sizes(left: UntracedSize, right: UntracedSize, sign: int) -> UntracedSize:
    terms = dict(get_terms(left))
    for factors, coefficient in get_terms(right).items():
        terms[factors] = terms.get(factors, 0) + sign * coefficient
    return from_terms(terms)


@_memoize
def _multiply_sizes(left: UntracedSize, right: UntracedSize) -> UntracedSize:
    terms: Terms = {}
    for left_factors, coefficient in get_terms(left).items():
        for right_factors, right_coefficient in get_terms(right).items():
            factors = tuple(sorted(left_factors + right_factors))
            terms[factors] = terms.get(factors, 0) + coefficient * right_coefficient
    return from_terms(terms)


@_memoize
def _divide_sizes(numerator: UntracedSize, denominator: UntracedSize) -> UntracedSize:
    if isinstance(denominator, SymbolicSize):
        return _divide_by_symbolic(numerator, denominator)
    if isinstance(numerator, int) or denominator == 0:
        return get_terms(numerator).get((), 0) // denominator
    if denominator < 0:
        return (0 - numerator) // -denominator
    quotient = from_terms(
        {factors: coefficient // denominator for factors, coefficient in numerator.terms.items()}
    )
    remainder = numerator - quotient * denominator
    if isinstance(remainder, int):
        return quotient
    common = math.gcd(
        denominator, *(coefficient for factors, coefficient in remainder.terms.items() if factors)
    )
    if common > 1:
        reduced = from_terms(
            {factors: coefficient // common for factors, coefficient in remainder.terms.items()}
        )
        return quotient + reduced // (denominator // common)
    for factors, coefficient in sorted(remainder.terms.items()):
        if coefficient == 1 and (inner := _match_constant_quotient(factors)):
            # (a // m + b) // n is (a + m * b) // (m * n).
            others = remainder - from_terms({factors: 1})
            return quotient + (inner[0] + others * inner[1]) // (inner[1] * denominator)
    return quotient + _build_quotient_atom(remainder, denominator)


def _divide_by_symbolic(numerator: UntracedSize, denominator: SymbolicSize) -> UntracedSize:
    """Divide by polynomial long division if it is exact, or else return a quotient atom."""

    def get_leading_term(size: UntracedSize) -> tuple[Product, int]:
        return max(get_terms(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    divisor, scale = get_leading_term(denominator)
    quotient: UntracedSize = 0
    remainder = numerator
    for _ in range(limits.MAX_EXPRESSION_TERMS):
        if remainder == 0:
            return quotient
        factors, coefficient = get_leading_term(remainder)
        if coefficient % scale or any(
            factors.count(atom) < divisor.count(atom) for atom in divisor
        ):
            break
        remaining_factors = list(factors)
        for atom in divisor:
            remaining_factors.remove(atom)
        step = from_terms({tuple(remaining_factors): coefficient // scale})
        quotient, remainder = quotient + step, remainder - step * denominator
    return _build_quotient_atom(numerator, denominator)


def _build_quotient_atom(numerator: UntracedSize, denominator: UntracedSize) -> UntracedSize:
    text = f"{_parenthesize_size(numerator)} // {_parenthesize_size(denominator)}"
    return from_terms({(Atom(text, "//", (numerator, denominator)),): 1})


def _match_constant_quotient(factors: Product) -> tuple[UntracedSize, int] | None:
    if len(factors) == 1 and factors[0].kind == "//":
        numerator, denominator = factors[0].operands
        if isinstance(denominator, int):
            return numerator, denominator
    return None


def compute_extremum(function_name: str, left: UntracedSize, right: UntracedSize) -> UntracedSize:
    """Return the "max" or "min" of two sizes, as `function_name` selects."""
    low, high = compute_bounds(left - right)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (function_name == "max") else right
    operands = tuple(sorted((left, right), key=lambda size: (isinstance(size, int), str(size))))
    return from_terms(
        {(Atom(f"{function_name}({operands[0]}, {operands[1]})", function_name, operands),): 1}
    )


@_memoize
def compute_bounds(size: UntracedSize) -> tuple[float, float]:
    """Return lower and upper bounds of `size` for all symbol values. They may not be tight."""
    low: float = 0
    high: float = 0
    for factors, coefficient in get_terms(size).items():
        span: tuple[float, float] = (coefficient, coefficient)
        for atom in factors:
            corners = [_multiply_bounds(a, b) for a in span for b in _compute_atom_bounds(atom)]
            span = min(corners), max(corners)
        low = -math.inf if -math.inf in (low, span[0]) else low + span[0]
        high = math.inf if math.inf in (high, span[1]) else high + span[1]
    return low, high


def _multiply_bounds(a: float, b: float) -> float:
    """Multiply without converting integers to floats, which would round or overflow."""
    if a == 0 or b == 0:
        return 0
    if math.inf in (abs(a), abs(b)):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def _compute_atom_bounds(atom: Atom) -> tuple[float, float]:
    if atom.kind == "name":
        return 1, math.inf
    (low, high), (other_low, other_high) = map(compute_bounds, atom.operands)
    if atom.kind != "//":
        pick = max if atom.kind == "max" else min
        return pick(low, other_low), pick(high, other_high)
    if isinstance(divisor := atom.operands[1], int):
        low, high = (end if abs(end) == math.inf else end // divisor for end in (low, high))
        return low, high
    return (0, high) if low >= 0 and other_low >= 0 else (-math.inf, math.inf)


def substitute_symbols(size: UntracedSize, values: Mapping[str, UntracedSize]) -> UntracedSize:
    if isinstance(size, int) or size.names.isdisjoint(values):
        return size
    total: UntracedSize = 0
    for factors, coefficient in size.terms.items():
        term: UntracedSize = coefficient
        for atom in factors:
            term *= _substitute_atom(atom, values)
        total += term
    return total


def _substitute_atom(atom: Atom, values: Mapping[str, UntracedSize]) -> UntracedSize:
    if atom.kind == "name":
        return values[atom.text] if atom.text in values else create_symbol(atom.text)
    left, right = (substitute_symbols(operand, values) for operand in atom.operands)
    return left // right if atom.kind == "//" else compute_extremum(atom.kind, left, right)


def list_symbols(sizes: Iterable[UntracedSize]) -> list[str]:
    return sorted({name for size in sizes if isinstance(size, SymbolicSize) for name in size.names})


def _parenthesize_size(size: UntracedSize) -> str:
    text = str(size)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _format_terms(terms: Terms) -> str:
    constant = terms.get((), 0)
    if constant and len(terms) == 2:
        # `(H - 1) // 2` reads better than `(H + 1) // 2 - 1`.
        factors = next(factors for factors in terms if factors)
        inner = _match_constant_quotient(factors) if terms[factors] == 1 else None
        if inner and () in (numerator := get_terms(inner[0])):
            shifted = {**numerator, (): numerator[()] + constant * inner[1]}
            return f"({_format_terms(shifted)}) // {inner[1]}"
    text = ""
    for factors, coefficient in sorted(
        terms.items(), key=lambda term: (term[1] < 0, -len(term[0]), term[0])
    ):
        is_bare = len(factors) == 1 and (coefficient == 1 or (coefficient == -1 and text))
        parts = [a.text if is_bare or a.kind != "//" else f"({a.text})" for a in factors]
        if abs(coefficient) != 1 or not factors:
            parts.insert(0, str(abs(coefficient)))
        sign = (" - " if coefficient < 0 else " + ") if text else ("-" if coefficient < 0 else "")
        text += sign + " * ".join(parts)
    return text
