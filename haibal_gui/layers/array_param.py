"""A parameter that holds a small constant array."""

from typing import Any, NamedTuple

from haibal_gui.core import limits
from haibal_gui.core.layer.params import FloatParam, Param, ParamError, resolve_variable
from haibal_gui.core.lowering.source_expr import SourceExpr
from haibal_gui.core.sizes.parsing import Scope


class ConstantArray(NamedTuple):
    """A small array written in a parameter, stored in row-major order."""

    shape: tuple[int, ...]
    values: tuple[float, ...]
    is_integer: bool  # Whether all values were written as integers.

    def to_nested_list(self) -> Any:
        """Return the values as nested lists, or a scalar if `shape` is empty."""
        level: list[Any] = [
            int(x) if self.is_integer and type(x) is float else x for x in self.values
        ]
        for size in reversed(self.shape):
            level = [level[start : start + size] for start in range(0, len(level), size)]
        return level[0]

    def emit_torch_operand(self, reference: SourceExpr) -> Any:
        """Return a scalar, or an expression for a tensor with the device and dtype of `beside`."""
        return (
            reference.call_method("new_tensor", self.to_nested_list())
            if self.shape
            else self.to_nested_list()
        )


class ArrayParam(Param[ConstantArray]):
    """A number or a nested list of numbers."""

    _number = FloatParam("")

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> ConstantArray:
        level, shape = [resolve_variable(raw, scope)], list[int]()
        while isinstance(level[0], list):
            length = len(level[0])
            if not length or any(not isinstance(row, list) or len(row) != length for row in level):
                raise ParamError("Give a number, or nested lists of numbers with equal lengths.")
            if len(shape) == limits.MAX_RANK or length * len(level) > limits.MAX_INLINE_VALUE_COUNT:
                raise ParamError(
                    f"Give at most {limits.MAX_INLINE_VALUE_COUNT:,} numbers, on at most "
                    f"{limits.MAX_RANK} axes."
                )
            shape.append(length)
            level = [item for row in level for item in row]
        values = tuple(ArrayParam._number.parse_value(item, scope, rank) for item in level)
        return ConstantArray(
            tuple(shape), values, all(type(resolve_variable(x, scope)) is int for x in level)
        )
