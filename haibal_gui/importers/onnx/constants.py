"""Representation of constants in a diagram: as parameters, as layers or as OnnxOp operands."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.sizes.algebra import SymbolicSize
from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Rewrite,
    get_shape,
    get_weight,
    require,
    require_present,
    to_json_value,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray, to_json_number
from haibal_gui.layers.onnx_op.layer import MAX_INFERRED_VALUE_COUNT
from haibal_gui.layers.onnx_op.protos import shorten_float32
from haibal_gui.serialization.arrays.array_file import Array

_MAX_EXACT_INTEGER = 2**53  # Parameters hold their numbers as float64.
# The dtypes that have values which a weight, being float32, cannot hold.
_WIDE_DTYPES = ("int32", "uint32", "int64", "uint64", "float64")


def to_literal(array: Array) -> Any:
    """Return the only element of `array` as a parameter value, or None if it cannot be one."""
    number = array.item() if array.size == 1 else None
    if isinstance(number, float) and math.isfinite(number):
        return shorten_float32(number) if array.dtype == np.float32 else number
    return int(number) if isinstance(number, int) and abs(number) <= _MAX_EXACT_INTEGER else None


def get_literal(value: Value) -> Any:
    return None if value.array is None else to_literal(value.array)


def _find_exact_weight(graph: OperatorGraph, value: Value) -> StoredArray | None:
    """Return the stored array of `value`, unless float32 would change an element."""
    if value.stored and value.dtype in _WIDE_DTYPES:
        array = require_present(graph.read_array(value))
        with np.errstate(all="ignore"):
            if not np.array_equal(array.astype(np.float32).astype(array.dtype), array):
                return None
    return value.stored


def describe_constant(
    graph: OperatorGraph, value: Value
) -> tuple[dict[str, Any], StoredArray | None]:
    """Return the OnnxOp operand for the constant `value`, and its array if it is a weight."""
    operand: dict[str, Any] = {"dtype": value.dtype, "shape": list(get_shape(value))}
    # Shape inference reads short vectors, such as axes and scales. The rest are weights.
    is_short = (value.element_count or 0) <= MAX_INFERRED_VALUE_COUNT and len(operand["shape"]) < 2
    is_variable = value.stored and graph.variable_keys.intersection(value.stored.keys)
    if (is_variable or not is_short) and (weight := _find_exact_weight(graph, value)):
        return operand, weight
    array = require_present(graph.read_array(value))
    return operand | {"values": [_encode_element(x, value.dtype) for x in array.flat]}, None


def _encode_element(element: Any, dtype: str) -> Any:
    if isinstance(element, SymbolicSize | str):
        return str(element)
    if isinstance(element, bytes):
        return element.decode()
    if "float" not in dtype:
        return int(element)
    return to_json_number(shorten_float32(element) if dtype == "float32" else float(element))


def _add_sizes(rewrite: Rewrite, value: Value) -> Value:
    sizes = [
        rewrite.add_layer("SizeValue", None, {"size": size, "dtype": value.dtype})
        for size in require_present(value.elements)
    ]
    result = sizes[0] if len(sizes) == 1 else rewrite.add_layer("Stack", {"inputs": sizes})
    if result.shape == value.shape:
        return result
    return rewrite.add_layer("ReshapeTensor", result, {"shape": value.shape})


def _add_inline_constant(rewrite: Rewrite, value: Value, array: Array) -> Value:
    is_uniform = bool(np.all(array == array.flat[0]))
    elements = array.ravel()[:1] if is_uniform else array.ravel()
    numbers = [require_present(to_literal(np.asarray(element))) for element in elements]
    nested = numbers[0] if is_uniform else np.array(numbers, object).reshape(array.shape).tolist()
    shape = to_json_value(value.shape) if is_uniform and array.ndim else None
    params = {"value": nested, "shape": shape, "dtype": value.dtype}
    return rewrite.add_layer("InlineConstant", None, params)


def _add_constant_layers(rewrite: Rewrite, value: Value) -> Value:
    require(value.element_count)
    if value.is_symbolic:
        return _add_sizes(rewrite, value)
    is_learned = value.dtype == "float32" and value.stored and value.element_count != 1
    if not is_learned and value.array is not None:
        with suppress(NoMatchError):
            return _add_inline_constant(rewrite, value, value.array)
    if value.dtype == "float32":
        weights = {"value": get_weight(value).reshape(*map(int, value.shape or (1,)))}
        constant = rewrite.add_layer("Constant", None, {"shape": value.shape or [1]}, weights)
        return constant if value.shape else rewrite.add_layer("Squeeze", constant)
    weights = {"value": require_present(_find_exact_weight(rewrite.graph, value))}
    constant = rewrite.add_layer(
        "Constant", None, {"shape": value.shape, "trainable": False}, weights
    )
    return rewrite.add_layer("Cast", constant, {"dtype": value.dtype})


def _create_constant_node(graph: OperatorGraph, value: Value, consumer: Operator) -> Value:
    """Add the layers, or else an Identity operator, that output the constant `value`."""
    rewrite = Rewrite(graph, consumer)
    try:
        result = _add_constant_layers(rewrite, value)
    except NoMatchError:
        result = Value("", value.dtype, value.shape)
        spec = OperatorSpec("Identity", {})
        graph.add_operator(Operator(spec, [value], [result], consumer.scope, consumer.position))
    else:
        rewrite.insert_layers()
    return result


def add_constant_nodes(graph: OperatorGraph) -> None:
    """Give each constant that a layer or an output uses a node.

    Each layer gets its own node, so that blocks do not depend on each other. Only a large constant
    has one for all, because exporters also merge small constants that happen to be equal.
    """
    shared_nodes: dict[Value, Value] = {}

    def get_node(value: Value, consumer: Operator) -> Value:
        if value.array is not None or value not in shared_nodes:
            shared_nodes[value] = _create_constant_node(graph, value, consumer)
        return shared_nodes[value]

    for operator in graph.iter_operators():
        for index, value in enumerate(operator.inputs if operator.layer else ()):
            if value and value.is_constant:
                operator.inputs[index] = node_output = get_node(value, operator)
                node_output.consumers.append(operator)
    for name, value in graph.outputs.items():
        if value.is_constant:
            graph.outputs[name] = get_node(value, Operator(OperatorSpec("Output", {}), [], []))
