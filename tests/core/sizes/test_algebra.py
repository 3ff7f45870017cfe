"""Symbolic sizes, compared with Python's integer arithmetic."""

import itertools
import random

import pytest

from haibal_gui.core.sizes import conditions
from haibal_gui.core.sizes.algebra import SizeError, compute_bounds, substitute_symbols
from haibal_gui.core.sizes.parsing import evaluate_variables, parse_size
from haibal_gui.core.text_format import from_text, to_text

SEEDS = range(8)


def generate_expression(rng, names, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(names) if rng.random() < 0.6 else str(rng.randint(0, 9))
    left, right = (generate_expression(rng, names, depth - 1) for _ in range(2))
    sign = rng.choice(["+", "+", "-", "*", "//", "//", "%", "max", "min"])
    if sign in ("//", "%") and rng.random() < 0.8:
        right = str(rng.choice([2, 2, 3, 4, 6, -2]))
    return f"{sign}({left}, {right})" if sign.isalpha() else f"({left} {sign} {right})"


def evaluate_in_python(text, values):
    """Evaluate `text` in Python, or return None on division by zero."""
    try:
        return eval(text, {}, values)
    except ZeroDivisionError:
        return None


def generate_sizes(seed, names, count, depth=3):
    rng = random.Random(seed)
    for _ in range(count):
        text = generate_expression(rng, names, depth)
        try:
            yield text, parse_size(text, {})
        except SizeError as error:
            assert "divides by zero" in str(error)


@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_their_text_and_their_bounds_agree_with_integers(seed):
    rng = random.Random(seed)
    for text, size in generate_sizes(seed, "HWT", 250):
        assert parse_size(str(size), {}) == size, text
        low, high = compute_bounds(size)
        for _ in range(5):
            values = {name: rng.choice([1, 2, rng.randint(1, 40)]) for name in "HWT"}
            if (expected := evaluate_in_python(text, values)) is not None:
                assert substitute_symbols(size, values) == expected, (text, values)
                assert (
                    substitute_symbols(substitute_symbols(size, {"H": values["H"]}), values)
                    == expected
                )
                assert evaluate_in_python(str(size), values) == expected, (text, values)
                assert low <= expected <= high, (text, values)


def is_satisfied(condition, values):
    """Return whether the textual `condition` is true for `values`."""
    if isinstance(condition, bool):
        return condition
    for phrase, predicate in {
        " equals ": lambda a, b: a == evaluate_in_python(b, values),
        " is at least ": lambda a, b: a >= evaluate_in_python(b, values),
        " is at most ": lambda a, b: a <= evaluate_in_python(b, values),
        " is a multiple of ": lambda a, b: a % evaluate_in_python(b, values) == 0,
        " is from ": lambda a, b: int(b.split()[0]) <= a <= int(b.split()[2]),
        " is even": lambda a, b: a % 2 == 0,
        " is odd": lambda a, b: a % 2 == 1,
        " is ": lambda a, b: a in map(int, b.split(" or ")),
    }.items():
        left, separator, right = condition.partition(phrase)
        if separator:
            return predicate(evaluate_in_python(left, values), right)
    raise AssertionError(condition)


@pytest.mark.parametrize("names", ["H", "HW"])
@pytest.mark.parametrize("seed", SEEDS)
def test_conditions_agree_with_integer_evaluation(seed, names):
    rng = random.Random(seed)
    for (first, left), (second, right) in itertools.pairwise(
        generate_sizes(seed, names, 120, depth=2)
    ):
        divisor = rng.randint(1, 8)
        for size in [*range(1, 14), 24, 97]:
            values = {"H": size, "W": rng.randint(1, 9)}
            a, b = evaluate_in_python(first, values), evaluate_in_python(second, values)
            if a is not None and b is not None:
                case = first, second, divisor, values
                assert is_satisfied(conditions.check_equal(left, right), values) == (a == b), case
                assert is_satisfied(conditions.check_at_least(left, right), values) == (a >= b), (
                    case
                )
                divides = is_satisfied(conditions.check_divisible(left, divisor), values)
                assert divides == (a % divisor == 0), case


@pytest.mark.parametrize(
    ("left", "right", "verdict"),
    [
        ("H // 2 * 2", "H", "H is even"),
        ("H // 2 // 2 // 2 * 8", "H", "H is a multiple of 8"),
        ("H // 4", "3", "H is from 12 to 15"),
        ("Tq", "Tv", "Tq equals Tv"),
        ("T + 1", "T", False),
        ("2 * T", "7", False),
    ],
)
def test_equality_conditions_are_simplified(left, right, verdict):
    assert conditions.check_equal(parse_size(left, {}), parse_size(right, {})) == verdict


@pytest.mark.parametrize(
    ("text", "simplest"),
    [
        ("((H + 1) // 2 + 1) // 2", "(H + 3) // 4"),
        ("(H - 3) // 2 + 1", "(H - 1) // 2"),
        ("H * W * 8 // (4 * W)", "2 * H"),
        ("max(T + 1, 2)", "T + 1"),
        ("(4 * T + 2) % 2", "0"),
    ],
)
def test_sizes_are_simplified(text, simplest):
    assert str(parse_size(text, {})) == simplest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("H / 2", "divide with //"),
        ("2 ** 99", "is not a size"),
        ("print(1)", "is not a size"),
        ("H.real", "is not a size"),
        ("", "is not a size"),
        ("4 // (H - H)", "divides by zero"),
        ("9" * 30, r"below 2\*\*63"),
        ("1+" * 300 + "1", "at most 500 characters"),
        ("*".join(f"(a{i}+b{i})" for i in range(12)), "too complex"),
    ],
)
def test_invalid_size_is_rejected_with_the_reason(text, message):
    with pytest.raises(SizeError, match=message):
        parse_size(text, {})


def test_variables_resolve_in_dependency_order():
    scope = evaluate_variables(
        {"head": "width // heads", "width": 96, "heads": 8, "a": "a + 1"}, {}
    )
    assert parse_size("2 * head", scope) == 24
    with pytest.raises(SizeError, match="depends on itself"):
        parse_size("a", scope)


@pytest.mark.parametrize(
    "value", [3, -1, 1e-12, True, None, "d // 2", [3, 3], [5], [], ["batch", [1, 2]], {"a": 1}]
)
def test_values_round_trip_through_text(value):
    assert repr(from_text(to_text(value))) == repr(value)
