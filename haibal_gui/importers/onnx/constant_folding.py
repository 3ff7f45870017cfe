"""Evaluation of operators on constants, whose elements may be symbolic sizes."""

import math
import operator as python_operators
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import numpy_helper

from haibal_gui.core.sizes.algebra import (
    SymbolicSize,
    UntracedSize,
    compute_bounds,
    compute_extremum,
    create_symbol,
    substitute_symbols,
)
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.importers.onnx.graph import MAX_FOLDED_COUNT, Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers.onnx_op.protos import encode_attribute
from haibal_gui.layers.onnx_op.shape_rules import iter_slices
from haibal_gui.serialization.arrays.array_file import Array

RESHAPING_OPERATORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_COMPARISONS = {
    "Equal": python_operators.eq,
    "Less": python_operators.lt,
    "LessOrEqual": python_operators.le,
    "Greater": python_operators.gt,
    "GreaterOrEqual": python_operators.ge,
}
# These work on symbolic sizes too.
_ALGEBRAIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": lambda x: 0 - x if x.dtype == object else -x,
}
_NUMERIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "Abs": np.abs,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "Floor": np.floor,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
}


def get_fill_value(operator: Operator) -> Array:
    """Return the scalar with which a ConstantOfShape operator fills its output."""
    if "value" not in operator.attributes:
        return np.zeros((), np.float32)
    tensor = encode_attribute("value", operator.attributes["value"]).t
    if tensor.external_data:
        raise ValueError("the fill value is external data")
    return numpy_helper.to_array(tensor).reshape(())


class ConstantFolder:
    """Evaluates operators whose output types have been inferred."""

    def __init__(self, graph: OperatorGraph) -> None:
        self._graph = graph
        # The sizes that Shape operators have read. None is negative, whatever its formula.
        self._tensor_sizes: set[SymbolicSize] = set()

    def fold_operator(self, operator: Operator) -> bool:
        """Make the outputs constants and return True, or return False if that is not possible."""
        counts = [value.element_count for value in operator.outputs]
        if operator.spec.domain or None in counts:
            return False
        if not all(value.dtype in DTYPE_BYTES for value in operator.outputs):
            return False
        arrays, stored_arrays = None, None
        try:
            if max(filter(None, counts), default=0) <= MAX_FOLDED_COUNT:
                with np.errstate(all="ignore"):
                    arrays = self._compute_arrays(operator)
            if all(counts) and operator.inputs and operator.inputs[0]:
                stored_arrays = _rearrange_stored(operator, operator.inputs[0])
        except (ValueError, TypeError, LookupError, ArithmeticError):
            pass  # An index is symbolic or out of range, so the operator stays and runs or fails.
        for value, array in zip(operator.outputs, arrays or (), strict=False):
            value.array = array
        for value, stored in zip(operator.outputs, stored_arrays or (), strict=False):
            value.stored = stored
        return bool(arrays or stored_arrays)

    def _compute_arrays(self, operator: Operator) -> list[Array] | None:
        first = operator.get_input(0)
        if all(value.element_count == 0 for value in operator.outputs):
            results: Any = [[]] * len(operator.outputs)
        elif operator.is_onnx("Shape", "Size") and first and first.shape is not None:
            self._tensor_sizes.update(x for x in first.shape if isinstance(x, SymbolicSize))
            self._graph.pin_size_sources(first.shape)
            shape: Any = first.shape[
                operator.attributes.get("start") : operator.attributes.get("end")
            ]
            results = [np.array(shape if operator.is_onnx("Shape") else math.prod(shape), object)]
        elif all(value is None or value.array is not None for value in operator.inputs):
            arrays = [value.array for value in operator.inputs if value]
            result = self.evaluate_operator(operator, arrays)  # type: ignore[arg-type]
            results = result if result is None or operator.is_onnx("Split") else [result]
        else:
            results = None
        return results and [*map(_normalize_array, results, operator.outputs)]

    def evaluate_operator(self, operator: Operator, arrays: Sequence[Array]) -> Any:
        op_type, x, axis = operator.op_type, arrays[0], operator.attributes.get("axis", 0)
        is_symbolic = any(array.dtype == object for array in arrays)
        if op_type in (*RESHAPING_OPERATORS, "Cast", "CastLike"):
            is_unchanged = op_type in RESHAPING_OPERATORS or x.dtype != object
            return x if is_unchanged or operator.output.dtype in _SIZE_DTYPES else None
        if op_type in _ALGEBRAIC_FUNCTIONS:
            operands = map(_to_sizes, arrays) if is_symbolic else arrays
            return _ALGEBRAIC_FUNCTIONS[op_type](*operands)
        match op_type:
            case "Concat":
                return np.concatenate(arrays, axis)
            case "ConstantOfShape":
                return np.full(_get_static_shape(operator.output), get_fill_value(operator))
            case "Expand":
                return np.broadcast_to(x, _get_static_shape(operator.output))
            case "Gather":
                return np.take(x, arrays[1].astype(int), axis)
            case "Mod" if not operator.attributes.get("fmod") and np.all(arrays[1] != 0):
                return np.mod(*(map(_to_sizes, arrays) if is_symbolic else arrays))
            case "Range" if not is_symbolic:
                return x + np.arange(operator.output.element_count or 0, dtype=x.dtype) * arrays[2]
            case "ReduceProd" if operator.output.element_count == 1:
                return math.prod(x.ravel().tolist())
            case "Slice":
                for slice_axis, *bounds in iter_slices(operator.create_rule_context()):
                    x = x[(*[slice(None)] * slice_axis, slice(*bounds))]
                return x
            case "Split":
                sizes = [_get_static_shape(value)[axis] for value in operator.outputs]
                return np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)
            case "Transpose":
                return x.transpose(operator.attributes.get("perm"))
            case "Where":
                return np.where(*arrays)
        if not is_symbolic:
            return _NUMERIC_FUNCTIONS[op_type](*arrays) if op_type in _NUMERIC_FUNCTIONS else None
        if op_type in ("Floor", "Ceil"):
            return _to_sizes(x)
        if op_type in _COMPARISONS:
            function: Any = partial(self._compare_sizes, op_type)
        elif op_type in ("Min", "Max"):
            function = partial(self._compute_extremum, op_type.lower())
        elif op_type == "Div" and "int" in operator.output.dtype:
            function = self._divide_sizes
        else:
            return None
        return reduce(np.frompyfunc(function, 2, 1), map(_to_sizes, arrays))

    def _compute_lower_bound(self, size: UntracedSize) -> float:
        if names := self._graph.list_runtime_symbols(size):
            # The algebra takes a symbol to be at least 1, but a data-dependent size can be 0.
            shifted = substitute_symbols(size, {name: create_symbol(name) - 1 for name in names})
            return 0 if size in self._tensor_sizes else compute_bounds(shifted)[0]
        low = compute_bounds(size)[0]
        if low >= 0 or isinstance(size, int):
            return low
        related = (other for other in self._tensor_sizes if other.names <= size.names)
        return max(low, low, *[compute_bounds(size - other)[0] + 1 for other in related])

    def _compute_extremum(self, name: str, left: UntracedSize, right: UntracedSize) -> UntracedSize:
        if self._graph.list_runtime_symbols(left, right):
            raise ValueError("a size may be 0")
        return compute_extremum(name, left, right)

    def _compare_sizes(self, op_type: str, left: UntracedSize, right: UntracedSize) -> bool:
        low, high = (
            self._compute_lower_bound(left - right),
            -self._compute_lower_bound(right - left),
        )
        results = {_COMPARISONS[op_type](x, 0) for x in (low, high, min(max(0, low), high))}
        if len(results) > 1:
            raise ValueError("the comparison depends on the sizes")
        return bool(results.pop())

    def _divide_sizes(self, left: UntracedSize, right: UntracedSize) -> UntracedSize:
        """Divide as ONNX does, rounding toward zero."""
        if self._compute_lower_bound(right) < 0:
            raise ValueError("the divisor may be negative")
        if self._compute_lower_bound(left) >= 0 or left // right * right == left:
            return left // right
        positive, negative = (self._compute_extremum("max", x, 0) for x in (left, 0 - left))
        return positive // right - negative // right


_SIZE_DTYPES = ("int32", "int64", "float32", "float64")


def _get_static_shape(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape or ()))


def _to_sizes(array: Array) -> Array:
    """Return `array` with Python integers for its numbers, or raise ValueError for a fraction."""
    items = array.ravel().tolist()
    if any(isinstance(item, float) and not item.is_integer() for item in items):
        raise ValueError("a size is an integer")
    sizes = [item if isinstance(item, SymbolicSize) else int(item) for item in items]
    return np.array(sizes, object).reshape(array.shape)


def _normalize_array(result: Any, value: Value) -> Array:
    """Return `result` with the shape of `value`, and with its dtype unless it is symbolic."""
    array = np.asarray(result).reshape(_get_static_shape(value))
    if array.dtype == object and any(isinstance(item, SymbolicSize) for item in array.flat):
        return _to_sizes(array)
    return array.astype(value.dtype)


def _rearrange_stored(operator: Operator, first: Value) -> list[StoredArray] | None:
    """Return the outputs as array expressions, if `operator` only rearranges stored arrays."""
    stored, op_type, axis = first.stored, operator.op_type, operator.attributes.get("axis", 0)
    if stored is None:
        return None
    if op_type in RESHAPING_OPERATORS:
        return [stored.reshape(*_get_static_shape(operator.output))]
    if op_type == "Cast" and "float" in first.dtype and operator.output.dtype == "float32":
        return [stored]
    if op_type == "Transpose":
        return [stored.transpose(*operator.attributes.get("perm", ()))]
    if op_type == "Slice":
        for slice_axis, *bounds, step in iter_slices(operator.create_rule_context()):
            start, stop = (None if bound is None else int(bound) for bound in bounds)
            stored = stored.slice(slice_axis, start, stop, step)
        return [stored]
    if op_type == "Split":
        stops = np.cumsum([_get_static_shape(value)[axis] for value in operator.outputs]).tolist()
        return [stored.slice(axis, *bounds) for bounds in zip([0, *stops], stops, strict=False)]
    others = [value.stored for value in operator.inputs[1:] if value and value.stored]
    if op_type == "Concat" and len(others) == len(operator.inputs) - 1:
        return [stored.concatenate(*others, axis=axis)]
    return None
