"""The expressions in family files. They are parsed and interpreted, and never executed.

Only the bundled family files contain expressions. A config's text is always a plain value.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from haibal_gui.core import limits

# Returns the value or the function that a name refers to.
NameLookup = Callable[[str], Any]

_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
_ARITHMETIC: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}


def _list_indexes(count: int) -> list[int]:
    if count > limits.MAX_REPEAT_COUNT:
        raise ValueError(f"{count:,} exceeds the limit of {limits.MAX_REPEAT_COUNT:,}")
    return list(range(count))


def _list_runs(items: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the `value`, `first` index and `count` of each run of equal items."""
    runs, first = [], 0
    for value, run in groupby(items):
        runs.append({"value": value, "first": first, "count": (count := len(list(run)))})
        first += count
    return runs


BUILTINS: Mapping[str, Any] = {
    "true": True,
    "false": False,
    "null": None,
    "int": int,
    "len": len,
    "log": math.log,
    "max": max,
    "min": min,
    "range": _list_indexes,
    "runs": _list_runs,
    "repeat": lambda value, count: [value for _ in _list_indexes(count)],
    "coalesce": lambda *values: next((value for value in values if value is not None), None),
    "is_subset": lambda items, allowed: all(item in allowed for item in items),
    "split": str.split,
}


def evaluate_expression(text: str, lookup: NameLookup) -> Any:
    return _evaluate_tree(_parse_expression(text), lookup)


@lru_cache(maxsize=2048)
def _parse_expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _evaluate_tree(tree: ast.expr, lookup: NameLookup) -> Any:
    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return lookup(name)
        case ast.List(items):
            return [_evaluate_tree(item, lookup) for item in items]
        case ast.Attribute(owner, key):  # A member of a JSON object, or null if it is absent.
            members = _evaluate_tree(owner, lookup)
            if not isinstance(members, dict | None):
                raise TypeError("expected a JSON object")
            return (members or {}).get(key)
        case ast.Subscript(owner, index):
            return _evaluate_tree(owner, lookup)[_evaluate_tree(index, lookup)]
        case ast.IfExp(condition, if_true, if_false):
            is_true = _evaluate_tree(condition, lookup)
            return _evaluate_tree(if_true if is_true else if_false, lookup)
        case ast.BoolOp(boolean_operator, operands):
            for operand in operands:
                result = _evaluate_tree(operand, lookup)
                if bool(result) == isinstance(boolean_operator, ast.Or):
                    break
            return result
        case ast.UnaryOp(ast.Not(), operand):
            return not _evaluate_tree(operand, lookup)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_tree(operand, lookup)
        case ast.BinOp(left, binary_operator, right) if type(binary_operator) in _ARITHMETIC:
            values = _evaluate_tree(left, lookup), _evaluate_tree(right, lookup)
            # Lists and text may be concatenated, but multiplying them could exhaust memory.
            is_numeric = all(isinstance(value, int | float) for value in values)
            if not is_numeric and not isinstance(binary_operator, ast.Add):
                raise TypeError("expected a number")
            return _ARITHMETIC[type(binary_operator)](*values)
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            compare = _COMPARISONS[type(comparison)]
            return compare(_evaluate_tree(left, lookup), _evaluate_tree(right, lookup))
        case ast.Call(ast.Name(name), arguments, []):
            return lookup(name)(*(_evaluate_tree(argument, lookup) for argument in arguments))
    raise SyntaxError(f"A family file cannot use the expression {ast.unparse(tree)}.")


def fill_template(template: Any, evaluate: Callable[[str], Any]) -> Any:
    """Return the JSON value `template` with each `${expression}` replaced.

    A string that is one placeholder becomes its value, of any type. Null members are dropped.
    """
    if isinstance(template, list):
        return [fill_template(item, evaluate) for item in template]
    if isinstance(template, dict):
        return {
            fill_template(key, evaluate): value
            for key, item in template.items()
            if (value := fill_template(item, evaluate)) is not None
        }
    if not isinstance(template, str):
        return template
    if match := _PLACEHOLDER.fullmatch(template):
        return evaluate(match[1])
    return _PLACEHOLDER.sub(lambda match: str(evaluate(match[1])), template)
