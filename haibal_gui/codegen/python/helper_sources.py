"""Helper functions and classes that generated scripts copy from resources/code."""

import ast
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from haibal_gui.core.resources import RESOURCES


class HelperSource(NamedTuple):
    """The source lines of one helper definition, and the names that it references."""

    lines: list[str]
    referenced_names: frozenset[str]


@cache
def load_helpers(target: str) -> dict[str, HelperSource]:
    """Return the helper definitions for framework `target`, by name."""
    definitions = {}
    directory = RESOURCES / "code"
    for path in [*sorted(directory.glob("shared_*.py")), *sorted(directory.glob(f"{target}_*.py"))]:
        source = path.read_text("utf-8")
        lines = source.splitlines()
        for definition in ast.parse(source).body:
            if isinstance(definition, ast.FunctionDef | ast.ClassDef):
                first_line = min(line.lineno for line in (definition, *definition.decorator_list))
                uses = {name.id for name in ast.walk(definition) if isinstance(name, ast.Name)}
                definitions[definition.name] = HelperSource(
                    lines[first_line - 1 : definition.end_lineno], frozenset(uses)
                )
    return definitions


def find_required_helpers(target: str, names: Iterable[str]) -> list[HelperSource]:
    """Return the helpers in `names` and their transitive dependencies, in source order."""
    definitions = load_helpers(target)
    required = [name for name in names if name in definitions]
    for name in required:
        required += [
            other
            for other in definitions[name].referenced_names
            if other in definitions and other not in required
        ]
    return [helper for name, helper in definitions.items() if name in required]
