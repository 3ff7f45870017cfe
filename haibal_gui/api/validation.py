"""Errors for invalid calls of the public API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from os import PathLike
from typing import ParamSpec, TypeVar

from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.errors import EditError

P = ParamSpec("P")
R = TypeVar("R")


def raise_first_error(node: str, diagnostics: Iterable[Diagnostic]) -> None:
    """Raise EditError for the first error in `diagnostics`, prefixed with `node`."""
    for diagnostic in diagnostics:
        if diagnostic.severity == "error":
            raise EditError(f"{node}: {diagnostic.message} {diagnostic.hint}".strip())


_PATH = (str, PathLike), "a path"
_TEXT = (str,), "text"
_MAPPING = (Mapping,), "a dict"
# The accepted types of each argument of the public API, by its name. None is accepted where it is
# the default.
_ARGUMENT_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("path", "directory", "data", "output"), _PATH),
    **dict.fromkeys(("to", "layout", "defaults", "decimal_mark", "port", "split"), _TEXT),
    **dict.fromkeys(("sizes", "params", "values"), _MAPPING),
    "seed": ((Integral,), "an integer"),
    "tolerance": ((Real,), "a number"),
    "probes": ((Iterable,), "a list of names"),
    "nodes": ((Iterable,), "a list of names"),
}


def check_argument_types(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise EditError, naming the argument, for a value of the wrong type."""
    parameters = {
        name: (index if parameter.kind is not parameter.KEYWORD_ONLY else None, parameter.default)
        for index, (name, parameter) in enumerate(signature(function).parameters.items())
        if name in _ARGUMENT_TYPES
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }

    @wraps(function)
    def call_checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        for name, (index, default) in parameters.items():
            is_positional = index is not None and index < len(arguments)
            value = arguments[index or 0] if is_positional else keywords.get(name, default)
            types, description = _ARGUMENT_TYPES[name]
            if value is not default and not isinstance(value, types):
                raise EditError(f"{name} must be {description}, not {value!r:.40}.")
        return function(*arguments, **keywords)

    return call_checked
