"""Immutable expression trees for generated Python code, rendered in the style of `ruff format`.

Only a `SourceExpr` is source code. Any other value becomes a literal, so user text is never code.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, TypeAlias, dataclass_transform

from haibal_gui.core.lowering.named_values import NamedNumber, NamedSize, NamedString
from haibal_gui.core.sizes.algebra import SymbolicSize

# Prefix of a size that is known only at run time, until the emitter substitutes its source.
RUNTIME_SIZE = "_size_"
OMITTED: Any = object()
_OPERATOR_LEVELS = ("== != < <= > >=", "|", "^", "&", "+ -", "* / // @")
PRECEDENCE = {op: level for level, ops in enumerate(_OPERATOR_LEVELS, 1) for op in ops.split()}
_COMPARISON, _UNARY, _PRIMARY = 1, 7, 8
_SIZE_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}

SourceParts: TypeAlias = "Iterable[str | SourceExpr]"


@dataclass_transform(frozen_default=True, eq_default=False)
class SourceExpr:
    """A node. Subclasses are frozen dataclasses, and are equal if they render the same text."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def __post_init__(self) -> None:
        self.parts: tuple[str | SourceExpr, ...]
        self.text: str
        parts = tuple(self.build_parts())
        vars(self).update(parts=parts, text=render_parts(parts))

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceExpr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __call__(self, /, *arguments: object, **keywords: object) -> SourceExpr:
        items = [to_expr(value) for value in arguments if value is not OMITTED]
        items += [Keyword(key, to_expr(v)) for key, v in keywords.items() if v is not OMITTED]
        return Call(self, Arguments(tuple(items)))

    def get_attribute(self, name: str) -> SourceExpr:
        return Attribute(self, name)

    def call_method(self, name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        return Attribute(self, name)(*arguments, **keywords)

    def get_item(self, *indices: object) -> SourceExpr:
        """Return a subscript. Use `build_slice` for an index that is a slice."""
        return Subscript(self, Arguments(tuple(map(to_expr, indices)), "[", "]"))

    def build_parts(self) -> SourceParts:
        """Return the tokens and child nodes in source order."""
        raise NotImplementedError

    def get_precedence(self) -> int:
        return _PRIMARY

    def parenthesize_below(self, precedence: int) -> SourceExpr:
        return Brackets((self,)) if self.get_precedence() < precedence else self

    def walk_nodes(self) -> Iterator[SourceExpr]:
        nodes = [self]
        for node in nodes:
            for part in node.parts:
                if not isinstance(part, str):
                    nodes.append(part)
        return iter(nodes)

    def substitute_nodes(self, replacements: Mapping[SourceExpr, SourceExpr]) -> SourceExpr:
        def substitute_field(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(substitute_field, value))
            return value.substitute_nodes(replacements) if isinstance(value, SourceExpr) else value

        if not replacements or self in replacements:
            return replacements.get(self, self)
        node: Any = self
        return type(self)(*[substitute_field(getattr(node, field.name)) for field in fields(node)])


class Name(SourceExpr):
    identifier: str

    def build_parts(self) -> SourceParts:
        return (self.identifier,)


class Literal(SourceExpr):
    """A number, string or constant. Use `to_expr` to build one from a value."""

    token: str

    def build_parts(self) -> SourceParts:
        return (self.token,)


class FormattedString(SourceExpr):
    segments: tuple[str | SourceExpr, ...]

    def build_parts(self) -> SourceParts:
        yield 'f"'
        for segment in self.segments:
            if isinstance(segment, str):
                yield _escape_string(segment).replace("{", "{{").replace("}", "}}")
            else:
                yield from ("{", segment, "}")
        yield '"'


class Brackets(SourceExpr):
    """A collection or a parenthesized expression. Empty delimiters give a bare tuple."""

    items: tuple[SourceExpr, ...]
    opening: str = "("
    closing: str = ")"
    trailing_comma: bool = False

    def build_parts(self) -> SourceParts:
        return self.opening, *join_parts(", ", self.items), "," * self.trailing_comma, self.closing


class Arguments(Brackets):
    """The brackets of a call, a subscript or a function signature."""


class Attribute(SourceExpr):
    value: SourceExpr
    name: str

    def build_parts(self) -> SourceParts:
        return self.value.parenthesize_below(_PRIMARY), f".{self.name}"


class Call(SourceExpr):
    function: SourceExpr
    arguments: Arguments

    def build_parts(self) -> SourceParts:
        return self.function.parenthesize_below(_PRIMARY), self.arguments


class Subscript(SourceExpr):
    value: SourceExpr
    indices: Arguments

    def build_parts(self) -> SourceParts:
        return self.value.parenthesize_below(_PRIMARY), self.indices


class Keyword(SourceExpr):
    name: str
    value: SourceExpr

    def build_parts(self) -> SourceParts:
        return f"{self.name}=", self.value


class DictItem(SourceExpr):
    key: SourceExpr
    value: SourceExpr

    def build_parts(self) -> SourceParts:
        return self.key, ": ", self.value


class SliceExpr(SourceExpr):
    start: SourceExpr | None
    stop: SourceExpr | None
    step: SourceExpr | None
    padding: str  # Between a colon and an adjacent bound.

    def build_parts(self) -> SourceParts:
        yield from (self.start, self.padding, ":") if self.start else (":",)
        yield from (self.padding, self.stop) if self.stop else ()
        if self.step:
            yield from (self.padding if self.stop else "", ":", self.padding, self.step)


class UnaryOp(SourceExpr):
    operator: str
    operand: SourceExpr

    def get_precedence(self) -> int:
        return _UNARY

    def build_parts(self) -> SourceParts:
        return self.operator, self.operand.parenthesize_below(_UNARY)


class BinaryOp(SourceExpr):
    """A left-associative chain of one operator, with only the parentheses that it requires."""

    operator: str
    operands: tuple[SourceExpr, ...]

    def get_precedence(self) -> int:
        return PRECEDENCE[self.operator]

    def build_parts(self) -> SourceParts:
        level, (first, *rest) = self.get_precedence(), self.operands
        operands = [first.parenthesize_below(level + (level == _COMPARISON))]
        operands += [operand.parenthesize_below(level + 1) for operand in rest]
        return join_parts(f" {self.operator} ", operands)


class LambdaExpr(SourceExpr):
    parameter: str
    body: SourceExpr

    def get_precedence(self) -> int:
        return 0

    def build_parts(self) -> SourceParts:
        return f"lambda {self.parameter}: ", self.body


class Comprehension(SourceExpr):
    """`element for _ in iterable`, as the only item of a `Brackets`."""

    element: SourceExpr
    iterable: SourceExpr

    def build_parts(self) -> SourceParts:
        return self.element, " for _ in ", self.iterable


def render_parts(parts: SourceParts) -> str:
    return "".join([part if isinstance(part, str) else part.text for part in parts])


def join_parts(separator: str, parts: SourceParts) -> list[str | SourceExpr]:
    return [token for part in parts for token in (separator, part)][1:]


def collect_names(expressions: Iterable[SourceExpr]) -> set[str]:
    """Return the variables that `expressions` read. Attributes and keywords are not variables."""
    return {n.identifier for root in expressions for n in root.walk_nodes() if isinstance(n, Name)}


def to_expr(value: object) -> SourceExpr:
    """Convert `value` to an expression. A `SourceExpr` is returned unchanged."""
    match value:
        case SourceExpr():
            return value
        case NamedSize() | NamedNumber() | NamedString():
            return _convert_size(str(value.formula), "")
        case SymbolicSize():
            return _convert_size(value.text, RUNTIME_SIZE)
        case None | int() | str():
            return _build_constant(value)
        case float() if not math.isfinite(value):
            return build_call("float", str(value))
        case float():
            return Literal(repr(value).replace("e+", "e").replace("e-0", "e-"))
        case tuple():
            return Brackets(tuple(map(to_expr, value)), trailing_comma=len(value) == 1)
        case list():
            return Brackets(tuple(map(to_expr, value)), "[", "]")
        case dict():
            items = (DictItem(to_expr(key), to_expr(item)) for key, item in value.items())
            return Brackets(tuple(items), "{", "}")
    return Literal("..." if value is ... else repr(value))


@lru_cache(maxsize=1024)
def build_reference(dotted_name: str) -> SourceExpr:
    """Return the expression for a qualified name such as `torch.tanh`."""
    parent, _, name = dotted_name.rpartition(".")
    return Attribute(build_reference(parent), name) if parent else Name(name)


def build_slice(start: object = None, stop: object = None, step: object = None) -> SourceExpr:
    bounds = [None if bound is None else to_expr(bound) for bound in (start, stop, step)]
    # The formatter pads the colons unless every bound is a name or a number.
    nodes = (node for bound in bounds if bound for node in bound.walk_nodes())
    is_simple = all(isinstance(node, Name | Literal | UnaryOp) for node in nodes)
    return SliceExpr(bounds[0], bounds[1], bounds[2], "" if is_simple else " ")


FULL_SLICE = build_slice()


def build_call(function: str, /, *arguments: object, **keywords: object) -> SourceExpr:
    return build_reference(function)(*arguments, **keywords)


def build_infix(operator: str, operands: Iterable[object]) -> SourceExpr:
    """Join `operands` with `operator`. Nested operations are parenthesized for readability."""
    items = [to_expr(operand) for operand in operands]
    if len(items) == 1:
        return items[0]
    return BinaryOp(operator, tuple(item.parenthesize_below(_UNARY) for item in items))


def omit_default(value: object, default: object) -> Any:
    """Return `value`, or `OMITTED` if it renders the same text as `default`."""
    return OMITTED if to_expr(value) == to_expr(default) else value


def collapse_uniform(values: Iterable[object]) -> object:
    """Return one value if all `values` are equal, since per-axis arguments accept a scalar."""
    items = tuple(values)
    return items[0] if len(set(map(to_expr, items))) == 1 else items


@lru_cache(maxsize=1024, typed=True)
def _build_constant(value: object) -> SourceExpr:
    return Literal(f'"{_escape_string(value)}"' if isinstance(value, str) else repr(value))


def _escape_string(text: str) -> str:
    return text.encode("unicode_escape").decode().replace('"', r"\x22")


@lru_cache(maxsize=1024)
def _convert_size(formula: str, prefix: str) -> SourceExpr:
    """Convert a size `formula` of the diagram, and add `prefix` to each variable."""

    def convert_node(node: ast.expr, parent_operator: str = "") -> SourceExpr:
        result: SourceExpr
        match node:
            case ast.Name(id=name):
                return Name(prefix + name)
            case ast.Call(func=ast.Name(id=name), args=arguments):
                result = build_call(name, *map(convert_node, arguments))
            case ast.UnaryOp(operand=operand):
                result = UnaryOp("-", convert_node(operand))
            case ast.BinOp(left=left, op=op, right=right):
                operator = _SIZE_OPERATORS[type(op)]
                operands = convert_node(left, operator), convert_node(right, operator)
                result = BinaryOp(operator, operands)
                if (parent_operator, operator) == ("*", "//"):
                    return Brackets((result,))
            case _:
                return to_expr(ast.literal_eval(node))
        return Brackets((result,)) if parent_operator == "//" else result

    return convert_node(ast.parse(formula, mode="eval").body)
