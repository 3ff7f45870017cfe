"""The parameter types that a layer can declare.

A *raw* value is the JSON in the file. Parsing validates it and returns the value that the layer
sees.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from haibal_gui.core import limits, text_format
from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize
from haibal_gui.core.sizes.parsing import Scope, parse_size
from haibal_gui.core.sizes.traced import Shape, Size, SizeOrigin, label_size, start_trace

T = TypeVar("T")
REQUIRED: Any = object()
# How Keras takes a parameter: as a keyword or positional argument of the constructor, as an
# argument of the call (so calls of a shared layer may differ in it), or not at all.
KerasArgument = Literal["keyword", "positional", "call", "absent"]


class ParamError(ValueError):
    """A raw value is invalid for its parameter."""


class Param(Generic[T]):
    """A declared parameter. Without a `default` it is required, and needs a `palette_default`.

    A `default` of None makes it optional. `is_main` parameters are shown on the node, and receive
    Quick Drop's arguments in order. `is_advanced` parameters affect only training.
    """

    choices: tuple[Any, ...] = ()
    null_value: str | None = None  # What null means, where that is not the default.

    def __init__(
        self,
        doc: str,
        *,
        default: Any = REQUIRED,
        palette_default: Any = REQUIRED,
        is_main: bool = False,
        is_advanced: bool = False,
        fallback: str | None = None,
        pytorch_default: Any = None,
        keras_argument: KerasArgument = "keyword",
        enabled_by: tuple[EnumParam, Collection[str]] | None = None,
    ) -> None:
        self.name = ""
        self.doc = doc
        self.default = None if fallback else default
        self.palette_default = self.default if palette_default is REQUIRED else palette_default
        self.is_main = is_main or self.is_required
        self.is_advanced = is_advanced
        self.fallback = fallback  # The parameter whose value is used while this one is None.
        self.pytorch_default = pytorch_default  # Only if it differs from `default`.
        self.keras_argument = keras_argument
        self.enabled_by = enabled_by  # Another parameter, and its choices that use this one.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:
        # At run time a layer's own attribute holds the value, which is faster than a descriptor.
        @overload
        def __get__(self, layer: None, owner: type) -> Self: ...
        @overload
        def __get__(self, layer: object, owner: type) -> T: ...
        def __get__(self, layer: object, owner: type) -> Self | T: ...

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED

    def is_relevant(self, raw_params: Mapping[str, Any]) -> bool:
        """Return whether `raw_params` set this parameter, or may make it take effect."""
        if self.enabled_by is None or self.name in raw_params:
            return True
        selector, choices = self.enabled_by
        raw = raw_params.get(selector.name, selector.default)
        return raw not in selector.choices or raw in choices  # It may name a variable.

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Any:
        """Validate and convert `raw`, which is not None. `rank` is the layer's spatial rank."""
        return raw

    def trace_value(self, value: Any, origin: SizeOrigin) -> Any:
        """Return `value` with each size converted to a `TracedSize` from `origin`."""
        return value

    def get_pytorch_value(self, raw: Any, value: Any) -> Any:
        """Return the raw value that reproduces PyTorch's default, or None if `value` does."""
        return self.pytorch_default if raw is None else None

    def from_text(self, text: str) -> Any:
        return text_format.from_text(text)

    def to_text(self, raw: Any) -> str:
        return text_format.to_text(raw)


def resolve_variable(raw: Any, scope: Scope) -> Any:
    """Return the value of the variable that `raw` names, or else `raw` itself."""
    return scope.get(raw, raw) if isinstance(raw, str) else raw


def parse_integer(raw: Any, scope: Scope, minimum: int | None, is_static: bool) -> UntracedSize:
    """Evaluate `raw` as a size of at least `minimum`, rejecting a symbolic one if required."""
    size = parse_size(raw, scope)
    if isinstance(size, SymbolicSize):
        if is_static:
            names = text_format.format_list(sorted(size.names))
            raise ParamError(f"{size} must be a fixed number. Define {names} in the variables.")
    elif minimum is not None and size < minimum:
        subject = f"{raw} is {size}, but" if isinstance(raw, str) else f"{size} is too small:"
        raise ParamError(f"{subject} it must be at least {minimum}.")
    return size


def parse_list(raw: Any, scope: Scope, length: int | None = None) -> list[Any]:
    """Return `raw` as a list. A scalar is repeated `length` times."""
    raw = resolve_variable(raw, scope)
    if not isinstance(raw, list):
        return [raw] * (length or 1)
    if length is not None and len(raw) != length:
        expected = "one value" if length == 1 else f"one value or {length}"
        raise ParamError(f"Give {expected}, not {len(raw)}.")
    if len(raw) > limits.MAX_RANK:
        raise ParamError(f"Give at most {limits.MAX_RANK} values, not {len(raw):,}.")
    return raw


class SizeParam(Param[Size]):
    """One size, optionally with the meaning of an axis of that size, such as "heads"."""

    def __init__(
        self,
        doc: str,
        *,
        minimum: int = 1,
        is_static: bool = False,
        axis_meaning: str = "",
        **options: Any,
    ) -> None:
        super().__init__(doc, **options)
        self.minimum, self.is_static, self.axis_meaning = minimum, is_static, axis_meaning

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> UntracedSize:
        if type(raw) is int and self.minimum <= raw <= limits.MAX_SIZE:
            return raw
        return parse_integer(raw, scope, self.minimum, self.is_static)

    def trace_value(self, value: Size, origin: SizeOrigin) -> Size:
        return label_size(start_trace(value, self.name, origin), self.axis_meaning)


class SizeTupleParam(Param[Shape]):
    """A tuple of sizes. With `length="rank"`, it has one for each spatial axis."""

    def __init__(
        self,
        doc: str,
        *,
        length: int | Literal["rank"] | None = None,
        minimum: int = 1,
        is_static: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(doc, **options)
        self.length, self.minimum, self.is_static = length, minimum, is_static

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Shape:
        length = rank if self.length == "rank" else self.length
        if type(raw) is int and self.minimum <= raw <= limits.MAX_SIZE:
            return (raw,) * (length or 1)
        return tuple(
            [
                parse_integer(x, scope, self.minimum, self.is_static)
                for x in parse_list(raw, scope, length)
            ]
        )

    def trace_value(self, value: Shape, origin: SizeOrigin) -> Shape:
        return tuple(
            size if size is None else start_trace(size, f"{self.name}[{index}]", origin)
            for index, size in enumerate(value)
        )

    def from_text(self, text: str) -> Any:
        raw = super().from_text(text)
        return [raw] if self.length is None and type(raw) is int else raw


class IntParam(Param[int]):
    """An integer that is not a size, such as an axis or a seed."""

    def __init__(self, doc: str, *, minimum: int | None = None, **options: Any) -> None:
        super().__init__(doc, **options)
        self.minimum = minimum

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> int:
        return int(parse_integer(raw, scope, self.minimum, is_static=True))


class IntTupleParam(Param[tuple[int, ...]]):
    """One or more integers, such as axes."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[int, ...]:
        return tuple(
            int(parse_integer(item, scope, None, is_static=True)) for item in parse_list(raw, scope)
        )


class FloatParam(Param[float]):
    """A finite number from `minimum` to `maximum`."""

    def __init__(
        self, doc: str, *, minimum: float = -math.inf, maximum: float = math.inf, **options: Any
    ) -> None:
        super().__init__(doc, **options)
        self.minimum, self.maximum = minimum, maximum

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> float:
        value = resolve_variable(raw, scope)
        if type(value) not in (int, float) or not abs(value) < 1e308:
            raise ParamError(f"{text_format.to_text(value):.60} is not a number.")
        if value < self.minimum:
            raise ParamError(f"{value} is too small: it must be at least {self.minimum:g}.")
        if value > self.maximum:
            raise ParamError(f"{value} is too large: it must be at most {self.maximum:g}.")
        return float(value)


class BoolParam(Param[bool]):
    def parse_value(self, raw: Any, scope: Scope, rank: int) -> bool:
        value = resolve_variable(raw, scope)
        if not isinstance(value, bool):
            description = (
                f'The text "{value}"' if isinstance(value, str) else text_format.to_text(value)
            )
            raise ParamError(f"{description:.60} is neither true nor false.")
        return value


class EnumParam(Param[str]):
    """One of the strings in `choices`. Include None if null is a distinct choice.

    Where PyTorch defines a choice differently, its variant is a choice with the suffix `_pytorch`.
    """

    def __init__(
        self, doc: str, choices: Iterable[str | None], null_value: str | None = None, **options: Any
    ) -> None:
        super().__init__(doc, **options)
        self.choices, self.null_value = tuple(choices), null_value

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> str | None:
        value = raw if raw in self.choices else resolve_variable(raw, scope)
        if value is None and (self.null_value or None in self.choices):
            return self.null_value
        name = str(value).lower()
        if name not in self.choices:
            names = [choice for choice in self.choices if choice]
            hint = (
                text_format.format_suggestion(name, names)
                or f" Use {text_format.format_list(names, 'or')}."
            )
            raise ParamError(f'"{name:.60}" is not a choice.{hint}')
        return name

    def get_pytorch_value(self, raw: Any, value: Any) -> str | None:
        return variant if (variant := f"{value}_pytorch") in self.choices else None


class StringParam(Param[str]):
    def __init__(self, doc: str, *, is_multiline: bool = False, **options: Any) -> None:
        super().__init__(doc, **options)
        self.is_multiline = is_multiline

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Any:
        if not isinstance(raw, str):
            raise ParamError(f"{text_format.to_text(raw):.60} is not text.")
        return raw

    def from_text(self, text: str) -> Any:
        return text


class KerasObjectParam(Param[Any]):
    """An initializer, regularizer or constraint, as a Keras name or configuration."""

    def __init__(self, doc: str, default: str | None = None) -> None:
        super().__init__(doc, default=default, is_advanced=True)

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Any:
        if not isinstance(raw.get("class_name") if isinstance(raw, dict) else raw, str):
            raise ParamError('Give a Keras name, or {"class_name": ..., "config": {...}}.')
        return raw
