"""Decide whether a condition on symbolic sizes holds always, never or conditionally."""

import math
from bisect import bisect_left
from functools import lru_cache

from haibal_gui.core.sizes.algebra import (
    SymbolicSize,
    UntracedSize,
    compute_bounds,
    substitute_symbols,
)

# True or False if independent of the symbols, or else the condition as text.
SizeCondition = bool | str

_MAX_PERIOD = 1024
_SEARCH_RANGE = range(1, 2**40)


@lru_cache(maxsize=4096)
def check_equal(left: UntracedSize, right: UntracedSize) -> SizeCondition:
    difference = left - right
    if isinstance(difference, int):
        return difference == 0
    low, high = compute_bounds(difference)
    step = math.gcd(*(count for factors, count in difference.terms.items() if factors))
    if low > 0 or high < 0 or difference.terms.get((), 0) % step:
        return False
    return _solve_equality(difference, f"{left} equals {right}")


def check_divisible(size: UntracedSize, divisor: UntracedSize) -> SizeCondition:
    multiple = size // divisor * divisor
    condition = check_equal(size, multiple)
    return (
        f"{size} is a multiple of {divisor}"
        if condition == f"{size} equals {multiple}"
        else condition
    )


@lru_cache(maxsize=4096)
def check_at_least(size: UntracedSize, minimum: UntracedSize) -> SizeCondition:
    slack = size - minimum
    low, high = compute_bounds(slack)
    if isinstance(slack, int) or low >= 0 or high < 0:
        return low >= 0
    is_increasing = _is_non_decreasing(slack)
    if len(slack.names) > 1 or not (is_increasing or _is_non_decreasing(0 - slack)):
        return f"{size} is at least {minimum}"
    (name,) = slack.names
    threshold = 1 + bisect_left(
        _SEARCH_RANGE, True, key=lambda n: (_evaluate_size(slack, name, n) >= 0) == is_increasing
    )
    return (
        f"{name} is at least {threshold}" if is_increasing else f"{name} is at most {threshold - 1}"
    )


def _solve_equality(difference: SymbolicSize, fallback_text: str) -> SizeCondition:
    """Solve `difference == 0` if it is linear in one symbol, up to floor divisions."""
    period = _compute_period(difference)
    if len(difference.names) > 1 or not 0 < period <= _MAX_PERIOD:
        return fallback_text
    (name,) = difference.names
    values = {n: _evaluate_size(difference, name, n) for n in range(1, period + 1)}
    slope = _evaluate_size(difference, name, 1 + period) - values[1]
    if slope:
        roots = sorted(
            n - value // slope * period
            for n, value in values.items()
            if value % slope == 0 and value // slope <= 0
        )
        if len(roots) > 2 and roots[-1] - roots[0] == len(roots) - 1:
            return f"{name} is from {roots[0]} to {roots[-1]}"
        if len(roots) > 8:
            return fallback_text
        return bool(roots) and f"{name} is {' or '.join(map(str, roots))}"
    residues = [n % period for n, value in values.items() if value == 0]
    if len(residues) in (0, period):
        return bool(residues)
    if period == 2:
        return f"{name} is {'odd' if residues[0] else 'even'}"
    if residues == [0]:
        return f"{name} is a multiple of {period}"
    if len(residues) > 4:
        return fallback_text
    return f"{name} % {period} is {' or '.join(map(str, sorted(residues)))}"


def _evaluate_size(size: SymbolicSize, name: str, value: int) -> int:
    return int(substitute_symbols(size, {name: value}))


def _compute_period(size: UntracedSize) -> int:
    """Return the period after which `size` grows by a constant, or 0 if there is none."""
    period = 1
    for factors in size.terms if isinstance(size, SymbolicSize) else ():
        for atom in factors:
            if len(factors) > 1 or atom.kind in ("max", "min"):
                return 0
            if atom.kind == "//":
                numerator, denominator = atom.operands
                period = math.lcm(
                    period,
                    _compute_period(numerator) * denominator if isinstance(denominator, int) else 0,
                )
    return period


def _is_non_decreasing(size: UntracedSize) -> bool:
    """Return whether `size` is provably non-decreasing in every symbol."""
    return isinstance(size, int) or all(
        count > 0
        and all(map(_is_non_decreasing, atom.operands))
        and (atom.kind != "//" or isinstance(atom.operands[1], int))
        and (len(factors) == 1 or all(compute_bounds(part)[0] >= 0 for part in atom.operands))
        for factors, count in size.terms.items()
        for atom in factors
    )
