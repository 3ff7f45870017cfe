"""Compact formatting of parameter counts and computational costs."""

from itertools import groupby

from haibal_gui.core.sizes.algebra import Product, UntracedSize, from_terms, get_terms

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def format_count(count: int) -> str:
    """Return `count` in full below 10,000, otherwise with an SI prefix: `9,216`, `81.1M`."""
    if count < 10_000:
        return f"{count:,}"
    for power, prefix in enumerate("kMGTP", 1):
        if count < 999.5 * 1000**power:
            return f"{count / 1000**power:.3g}{prefix}"
    return f"10^{len(str(count)) - 1}"


def format_cost(cost: UntracedSize | None) -> str:
    """Return `cost` as a polynomial in ascending degree: `81.1M·T + 9.2k·T²`.

    None stands for a cost with too many terms to represent.
    """
    if cost is None:
        return "too complex"
    if isinstance(cost, int):
        return format_count(cost)
    # Negative terms come last, so that `T - 1` does not read `-1 + T`.
    terms = sorted(get_terms(cost).items(), key=lambda term: (term[1] < 0, len(term[0])))
    text = "".join(
        f" {'-' if coefficient < 0 else '+'} {_format_term(abs(coefficient), factors)}"
        for factors, coefficient in terms
    )
    return text[3:] if terms[0][1] > 0 else f"-{text[3:]}"


def _format_term(coefficient: int, factors: Product) -> str:
    is_thousands = 1000 <= coefficient < 10_000
    number = f"{round(coefficient / 1000, 1):g}k" if is_thousands else format_count(coefficient)
    parts = [number] if coefficient != 1 or not factors else []
    for atom, repeats in groupby(factors):
        base, exponent = str(from_terms({(atom,): 1})), len(list(repeats))
        if "//" in base:
            base = f"({base})"
        parts.append(base + (str(exponent).translate(_SUPERSCRIPTS) if exponent > 1 else ""))
    return "·".join(parts)
