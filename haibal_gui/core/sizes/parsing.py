"""Parsing of size expressions and variables. Text is never executed."""

import ast
import keyword
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.sizes.algebra import (
    SizeError,
    SymbolicSize,
    UntracedSize,
    compute_extremum,
    create_symbol,
)

# The value of each variable: a size, or any other value that a parameter takes.
Scope = Mapping[str, Any]

_OPERATORS: dict[type[ast.operator], Callable[[UntracedSize, UntracedSize], UntracedSize]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = ("max", "min")
_SYNTAX_HINT = "Use integers, names, + - * // %, max and min."


class _CircularDefinition(str):
    """The text of a variable whose definition depends on itself."""


def is_symbol_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text) and text not in _FUNCTIONS


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> ast.expr:
    if len(text) > limits.MAX_EXPRESSION_LENGTH:
        raise SizeError(
            f"An expression can have at most {limits.MAX_EXPRESSION_LENGTH} characters."
        )
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise SizeError(f'"{text}" is not a size. {_SYNTAX_HINT}') from None


def parse_size(raw: object, scope: Scope) -> UntracedSize:
    """Evaluate the JSON value `raw` as a size, or raise SizeError."""
    if isinstance(raw, str):
        return evaluate_expression(parse_expression(raw), scope)
    if isinstance(raw, float) and raw.is_integer():
        raw = int(raw)
    if isinstance(raw, bool) or not isinstance(raw, int | SymbolicSize):
        raise SizeError(f"{raw!r:.60} is not an integer, a name or an expression.")
    return _check_size_limit(raw)


def evaluate_expression(tree: ast.expr, scope: Scope) -> UntracedSize:
    match tree:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return _check_size_limit(value)
        case ast.Name(id=name) if name in scope:
            if isinstance(scope[name], _CircularDefinition):
                raise SizeError(
                    f"{name} is {scope[name]:.60}, which depends on itself. Give it a number."
                )
            if type(scope[name]) not in (int, SymbolicSize):
                raise SizeError(f"{name} is {scope[name]!r:.60}, which is not a size.")
            return _check_size_limit(scope[name])
        case ast.Name(id=name) if is_symbol_name(name):
            return create_symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return 0 - evaluate_expression(operand, scope)
        case ast.BinOp(op=ast.Div()):
            raise SizeError("Sizes are integers: divide with // instead of /.")
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            try:
                return _check_size_limit(
                    _OPERATORS[type(op)](
                        evaluate_expression(left, scope), evaluate_expression(right, scope)
                    )
                )
            except ZeroDivisionError:
                raise SizeError(f"{ast.unparse(tree)} divides by zero.") from None
        case ast.Call(
            func=ast.Name(id=function_name), args=[_, _, *_] as operands, keywords=[]
        ) if function_name in _FUNCTIONS:
            sizes = [evaluate_expression(operand, scope) for operand in operands]
            return reduce(lambda a, b: compute_extremum(function_name, a, b), sizes)
    raise SizeError(f'"{ast.unparse(tree)}" is not a size. {_SYNTAX_HINT}')


def _check_size_limit(size: UntracedSize) -> UntracedSize:
    if isinstance(size, int) and abs(size) > limits.MAX_SIZE:
        raise SizeError("A size must be below 2**63.")
    return size


def evaluate_value(raw: Any, scope: Scope) -> Any:
    """Evaluate a variable or subnet argument: as a size if possible, or else unchanged."""
    if isinstance(raw, list):
        return [evaluate_value(item, scope) for item in raw]
    if not isinstance(raw, str):
        return raw
    if raw in scope:
        return scope[raw]
    try:
        return parse_size(raw, scope)
    except SizeError:
        return raw


def collect_identifiers(raw: object) -> set[str]:
    """Return the identifiers in the JSON value `raw`, whether or not they are variables."""
    if isinstance(raw, dict | list):
        return set().union(
            *map(collect_identifiers, raw.values() if isinstance(raw, dict) else raw)
        )
    if not isinstance(raw, str):
        return set()
    try:
        # As a subscript, a Slice's notation parses too.
        tree = parse_expression(f"max[{raw}]")
    except SizeError:
        return set()
    return {
        part.id for part in ast.walk(tree) if isinstance(part, ast.Name) and is_symbol_name(part.id)
    }


def evaluate_variables(definitions: Mapping[str, Any], outer: Scope) -> dict[str, Any]:
    """Return `outer` extended with `definitions`, which may refer to each other in any order.

    A circular definition stays text, and causes an error wherever it is used.
    """
    scope = {**outer, **definitions}
    pending_dependencies = {
        name: collect_identifiers(raw) & definitions.keys() for name, raw in definitions.items()
    }
    dependents: dict[str, list[str]] = {}
    for name, dependencies in pending_dependencies.items():
        for dependency in dependencies:
            dependents.setdefault(dependency, []).append(name)
    ready = [name for name, dependencies in pending_dependencies.items() if not dependencies]
    for name in ready:
        scope[name] = evaluate_value(definitions[name], scope)
        for dependent in dependents.get(name, ()):
            pending_dependencies[dependent].remove(name)
            if not pending_dependencies[dependent]:
                ready.append(dependent)
    for name, dependencies in pending_dependencies.items():
        if dependencies and isinstance(scope[name], str):
            scope[name] = _CircularDefinition(scope[name])
    return scope
