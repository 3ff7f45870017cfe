"""Statements, and line wrapping that matches `ruff format`."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from haibal_gui.core.lowering.source_expr import (
    PRECEDENCE,
    Arguments,
    Brackets,
    Comprehension,
    Name,
    SourceExpr,
    SourceParts,
    collect_names,
    join_parts,
    render_parts,
    to_expr,
)

MAX_LINE_LENGTH = 88
INDENT = "    "
_ASSIGN, _RETURN = " = ", "return "
_OPERATOR_TOKENS = {f" {operator} ": level for operator, level in PRECEDENCE.items()}


class ForLoop(NamedTuple):
    """The header of a `for` statement."""

    variable: str
    iterable: SourceExpr


@dataclass(slots=True)
class Statement:
    """An assignment, expression or return statement, optionally inside a loop."""

    targets: list[SourceExpr]
    value: SourceExpr
    nodes: list[str] = field(default_factory=list)  # The diagram nodes that it implements.
    shape: list[str] = field(default_factory=list)  # For its comment.
    loop: ForLoop | None = None
    is_return: bool = False
    # A variable, and a subexpression that can be assigned to it to shorten the line.
    extractable: tuple[SourceExpr, SourceExpr] | None = None

    def build_parts(self) -> list[str | SourceExpr]:
        if self.targets:
            return [*join_parts(", ", self.targets), _ASSIGN, self.value]
        return [_RETURN, self.value] if self.is_return else [self.value]

    def collect_read_names(self) -> set[str]:
        return collect_names([self.value, self.loop.iterable] if self.loop else [self.value])


def build_bare_tuple(values: Sequence[object]) -> SourceExpr:
    """Return the operand of a `return` statement with one or more `values`."""
    items = tuple(map(to_expr, values))
    return items[0] if len(items) == 1 else Brackets(items, "", "")


def eliminate_dead_code(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` without assignments that are never read, such as unused masks."""
    live: set[str] = set()
    live_statements = []
    for statement in reversed(statements):
        if statement.targets and live.isdisjoint(map(str, statement.targets)):
            continue
        read_names = statement.collect_read_names()
        needed = live | read_names if statement.loop else live
        statement.targets = [t if t.text in needed else Name("_") for t in statement.targets]
        live.difference_update(map(str, statement.targets))
        live |= read_names
        live_statements.append(statement)
    return live_statements[::-1]


def format_statement(statement: Statement, depth: int) -> list[str]:
    loop = statement.loop
    lines = wrap_line([f"for {loop.variable} in ", loop.iterable, ":"], depth) if loop else []
    depth += bool(lines)
    comment = f"  # [{', '.join(statement.shape)}]" if statement.shape else ""
    parts, max_width = statement.build_parts(), MAX_LINE_LENGTH - len(INDENT) * depth
    if statement.extractable and len(render_parts(parts) + comment) > max_width:
        variable, value = statement.extractable
        offset = _find_offset(parts, value)
        if offset is not None and offset + len(value.text) < max_width:
            rest = replace(
                statement,
                value=statement.value.substitute_nodes({value: variable}),
                extractable=None,
            )
            return wrap_line([variable, _ASSIGN, value], depth) + format_statement(rest, depth)
    return lines + wrap_line(parts, depth, comment)


def format_signature(name: str, parameters: Iterable[str], depth: int) -> list[str]:
    return wrap_line([f"def {name}", Arguments(tuple(map(Name, parameters))), ":"], depth)


def wrap_line(
    parts: Sequence[str | SourceExpr], depth: int, comment: str = "", *, is_item: bool = False
) -> list[str]:
    """Wrap a statement, or with `is_item` an expression inside brackets, to `MAX_LINE_LENGTH`."""
    indent, text = INDENT * depth, render_parts(parts)
    if len(indent + text + comment) <= MAX_LINE_LENGTH:
        return [indent + text + comment]
    tokens = _flatten_parts(parts)
    if isinstance(last := tokens[-1], Brackets) and not last.opening:
        return wrap_line([*tokens[:-1], Brackets(last.items)], depth, comment)
    start = next((i + 1 for i, token in enumerate(tokens) if token in (_ASSIGN, _RETURN)), 0)
    prefix = indent + render_parts(tokens[:start])
    columns = list(accumulate((len(str(token)) for token in tokens), initial=len(indent)))
    all_groups = {i: t for i, t in enumerate(tokens) if isinstance(t, Brackets) and t.items}
    groups = {
        index: group for index, group in all_groups.items() if columns[index] < MAX_LINE_LENGTH
    }
    splits = [] if last == ":" else _find_loosest_operators(tokens)
    final_group = groups.get(len(tokens) - 1)
    # With one operator, the formatter prefers to split a call on its right.
    if len(splits) == 1 and not is_item and final_group and final_group.opening == "(":
        splits, groups = [], {len(tokens) - 1: final_group}
    if splits and is_item:
        for index in splits:
            tokens[index] = str(tokens[index]).lstrip()
        operands = (tokens[begin:end] for begin, end in pairwise([0, *splits, len(tokens)]))
        return [line for operand in operands for line in wrap_line(operand, depth, is_item=True)]
    if not splits and len(prefix) >= MAX_LINE_LENGTH and ", " in tokens[:start]:
        targets = [f"{indent}{INDENT}{name}," for name in tokens[:start:2]]
        return [f"{indent}(", *targets, *wrap_line([")", *tokens[start - 1 :]], depth, comment)]
    if splits or (not groups and start and any(g.opening == "(" for g in all_groups.values())):
        body = wrap_line(tokens[start:], depth + 1, is_item=True)
        if splits and len(body) == 1 and len(indent + text) <= MAX_LINE_LENGTH:
            return [indent + comment.strip(), indent + text]
        return [f"{prefix}(", *body, f"{indent}){comment}"]
    if not groups:
        return [indent + comment.strip()] * bool(comment) + [indent + text]
    index, group = max(groups.items(), key=lambda entry: len(entry[1].text))
    later = (columns[i] + 1 for i, g in all_groups.items() if i > index and g.opening != "{")
    overflows = next(later, len(indent + text + comment)) > MAX_LINE_LENGTH
    return [
        indent + render_parts(tokens[:index]) + group.opening,
        *_wrap_items(group, depth + 1, overflows=overflows),
        *wrap_line([group.closing, *tokens[index + 1 :]], depth, comment, is_item=True),
    ]


def _wrap_items(group: Brackets, depth: int, *, overflows: bool) -> list[str]:
    """Wrap the contents of `group`. With `overflows`, the formatter would split it too."""
    contents, first = group.parts[1:-1], group.items[0]
    fits = len(INDENT * depth + render_parts(contents)) <= MAX_LINE_LENGTH
    if isinstance(first, Comprehension) and not fits:
        clause = INDENT * depth + render_parts(first.parts[1:]).lstrip()
        return [*wrap_line([first.element], depth, is_item=True), clause]
    is_call, is_single = isinstance(group, Arguments), len(group.items) == 1
    forbids_comma = isinstance(first, Comprehension) or (
        is_single and is_call and group.opening == "["
    )
    if forbids_comma or (overflows and (is_single or (fits and is_call))):
        return wrap_line(contents, depth, is_item=True)
    # The trailing comma makes the formatter keep one item per line.
    return [line for item in group.items for line in wrap_line([item, ","], depth, is_item=True)]


def _flatten_parts(parts: SourceParts) -> list[str | SourceExpr]:
    """Expand `parts` to the tokens and `Brackets` nodes at the outermost nesting level."""
    tokens: list[str | SourceExpr] = []
    for part in filter(None, parts):
        tokens += [part] if isinstance(part, str | Brackets) else _flatten_parts(part.parts)
    return tokens


def _find_loosest_operators(tokens: Sequence[str | SourceExpr]) -> list[int]:
    levels = {
        i: _OPERATOR_TOKENS[t]
        for i, t in enumerate(tokens)
        if isinstance(t, str) and t in _OPERATOR_TOKENS
    }
    lowest = min(levels.values(), default=0)
    return [index for index, level in levels.items() if level == lowest]


def _find_offset(parts: SourceParts, target: SourceExpr) -> int | None:
    """Return the character offset of the first occurrence of `target` in `parts`."""
    offset = 0
    for part in parts:
        if part == target:
            return offset
        if isinstance(part, SourceExpr) and (inner := _find_offset(part.parts, target)) is not None:
            return offset + inner
        offset += len(str(part))
    return None


def format_docstring(text: str, depth: int) -> list[str]:
    """Format untrusted `text` as docstring lines, replacing characters that could end the
    literal.
    """
    printable_text = "".join(
        character if character.isprintable() else " " for character in text[:2000]
    )
    sanitized = " ".join(printable_text.replace("\\", "/").replace('"', "'").split())
    indent = INDENT * depth
    if len(indent + sanitized) + 6 <= MAX_LINE_LENGTH:
        return [f'{indent}"""{sanitized}"""'] if sanitized else []
    lines = textwrap.wrap(
        sanitized, MAX_LINE_LENGTH, initial_indent=f'{indent}"""', subsequent_indent=indent
    )
    return [*lines, f'{indent}"""'] if len(lines) > 1 else [f'{lines[0]}"""']
