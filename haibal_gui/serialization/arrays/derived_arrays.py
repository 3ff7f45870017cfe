"""Arrays that are computed from a file's arrays, such as a transposed or split weight.

An expression is JSON: a key, or a list `[operation, arguments, *operands]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from haibal_gui.core import limits

ArrayExpression = str | list[Any]
_Shape = tuple[int, ...]


class _Operation(NamedTuple):
    infer_shape: Callable[..., Sequence[int]]  # (arguments, *operand shapes)
    evaluate: Callable[..., Any]  # (arguments, *operand arrays)


def _require_valid(is_valid: bool, shape: Sequence[int]) -> Sequence[int]:
    if not is_valid or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError("the arguments do not fit the operands")
    return shape


def _replace_size(shape: _Shape, axis: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[axis] = size
    return sizes


def _infer_concatenation(arguments: list[int], *shapes: _Shape) -> Sequence[int]:
    (axis,) = arguments
    return _require_valid(
        len({tuple(_replace_size(shape, axis, 0)) for shape in shapes}) == 1,
        _replace_size(shapes[0], axis, sum(shape[axis] for shape in shapes)),
    )


def _reorder_blocks(arguments: list[int], array: NDArray[Any]) -> NDArray[Any]:
    axis, *order = arguments
    blocks = np.split(array, len(order), axis)
    return np.concatenate([blocks[index] for index in order], axis)


_OPERATIONS = {
    # [axis, ...]
    "transpose": _Operation(
        lambda axes, x: _require_valid(sorted(axes) == [*range(len(x))], [x[a] for a in axes]),
        lambda axes, x: x.transpose(axes),
    ),
    # [size, ...]
    "reshape": _Operation(
        lambda shape, x: _require_valid(math.prod(shape) == math.prod(x), shape),
        lambda shape, x: x.reshape(shape),
    ),
    # [size, ...]
    "broadcast": _Operation(
        lambda shape, x: _require_valid(np.broadcast_shapes(x, shape) == tuple(shape), shape),
        lambda shape, x: np.broadcast_to(x, shape).copy(),
    ),
    # [axis, start, stop, step]
    "slice": _Operation(
        lambda args, x: _replace_size(x, args[0], len(range(x[args[0]])[slice(*args[1:])])),
        lambda args, x: x.swapaxes(0, args[0])[slice(*args[1:])].swapaxes(0, args[0]),
    ),
    # [axis, block index, ...]: divides the axis into equal blocks, and reorders them.
    "reorder": _Operation(
        lambda args, x: _require_valid(
            sorted(args[1:]) == [*range(len(args) - 1)] and x[args[0]] % (len(args) - 1) == 0, x
        ),
        _reorder_blocks,
    ),
    # [axis]
    "concatenate": _Operation(_infer_concatenation, lambda args, *xs: np.concatenate(xs, args[0])),
    "add": _Operation(lambda _, x, y: np.broadcast_shapes(x, y), lambda _, x, y: x + y),
    "multiply": _Operation(lambda _, x, y: np.broadcast_shapes(x, y), lambda _, x, y: x * y),
    # [number, ...], with no operand.
    "values": _Operation(
        lambda values: [len([float(value) for value in values])],
        lambda values: np.array([float(value) for value in values]),
    ),
}


def infer_operation_shape(name: str, arguments: Sequence[Any], *shapes: _Shape) -> _Shape:
    """Return the result shape of the operation `name`, or raise ValueError."""
    try:
        shape = tuple(_OPERATIONS[name].infer_shape(arguments, *shapes))
    except (LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{name!s:.40} cannot be applied with {arguments!s:.60}") from error
    if 4 * math.prod(shape) > limits.MAX_ARRAY_BYTES:
        raise ValueError(f"the result of {name} exceeds the limit for one array")
    return shape


def infer_expression_shape(expression: Any, get_shape: Callable[[str], _Shape]) -> _Shape:
    """Return the shape of `expression`, or raise ValueError if it is malformed."""
    match expression:
        case str(key):
            return get_shape(key)
        case [str(name), list(arguments), *operands]:
            shapes = [infer_expression_shape(operand, get_shape) for operand in operands]
            return infer_operation_shape(name, arguments, *shapes)
    raise ValueError(f"{expression!s:.60} is not an array expression")


def evaluate_expression(
    expression: ArrayExpression, read_array: Callable[[str], NDArray[Any]]
) -> NDArray[Any]:
    if isinstance(expression, str):
        return read_array(expression)
    name, arguments, *operands = expression
    arrays = [evaluate_expression(operand, read_array) for operand in operands]
    return np.asarray(_OPERATIONS[name].evaluate(arguments, *arrays))


def assign_expression(
    expression: ArrayExpression, values: NDArray[Any], arrays: dict[str, NDArray[Any]]
) -> None:
    """Replace entries of `arrays` so that `expression` evaluates to `values`, where possible.

    A sum or a product changes only its first operand that has a key.
    """
    current = evaluate_expression(expression, arrays.__getitem__)
    values = values.reshape(current.shape)
    if not list_expression_keys(expression) or np.array_equal(current, values):
        return
    if isinstance(expression, str):
        arrays[expression] = values
        return
    name, arguments, *operands = expression
    old_values = [evaluate_expression(operand, arrays.__getitem__) for operand in operands]
    if name == "concatenate":
        stops = np.cumsum([array.shape[arguments[0]] for array in old_values])
        for operand, part in zip(operands, np.split(values, stops[:-1], arguments[0]), strict=True):
            assign_expression(operand, part, arrays)
        return
    index = 0 if list_expression_keys(operands[0]) else 1
    target = old_values[index].astype(np.float32, order="C")
    positions = np.arange(target.size).reshape(target.shape)
    if name in ("add", "multiply"):
        with np.errstate(all="ignore"):
            values = (np.subtract if name == "add" else np.divide)(values, old_values[1 - index])
        positions = np.broadcast_to(positions, values.shape)
    else:
        positions = _OPERATIONS[name].evaluate(arguments, positions)
    target.reshape(-1)[positions] = values
    assign_expression(operands[index], target, arrays)


def list_expression_keys(expression: ArrayExpression) -> list[str]:
    if isinstance(expression, str):
        return [expression]
    return [key for operand in expression[2:] for key in list_expression_keys(operand)]


def format_expression(expression: ArrayExpression) -> str:
    if isinstance(expression, str):
        return expression
    name, arguments, *operands = expression
    return f"{name}({', '.join([*map(format_expression, operands), *map(str, arguments)])})"


class DerivedKey(str):
    """The text of a validated `expression`. An `ArrayFile` accepts it in place of a key."""

    expression: ArrayExpression
    shape: _Shape

    def __new__(cls, expression: ArrayExpression, shape: _Shape) -> Self:
        key = super().__new__(cls, format_expression(expression))
        key.expression, key.shape = expression, shape
        return key
