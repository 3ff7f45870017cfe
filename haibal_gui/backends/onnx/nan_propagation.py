"""Restore NaN in the results of the operators for which ONNX Runtime drops it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from haibal_gui.core.lowering.onnx_builder import OnnxValue, Operand
from haibal_gui.layers.onnx_helpers import isolate_nan

# Erf drops NaN in ONNX Runtime 1.23. The recurrent operators are in
# layers/recurrent/onnx_operators.py.
NAN_DROPPING_OPERATORS = frozenset(
    ("MaxPool", "ReduceMax", "ReduceMin", "Shrink", "ThresholdedRelu", "Erf", "ArgMax", "ArgMin")
)


def propagate_nan(
    result: OnnxValue, op_type: str, operands: Sequence[Operand], attributes: Mapping[str, Any]
) -> OnnxValue:
    """Return `result` of `op_type`, with NaN in each element that depends on a NaN input."""
    x = operands[0]
    assert isinstance(x, OnnxValue)
    if not x.dtype.startswith("float"):
        return result
    if op_type.startswith("Arg"):  # The first NaN is the extremum, as in NumPy and PyTorch.
        is_nan = replace(x.graph.add_op("IsNaN", x), dtype="bool")
        first_nan = x.graph.add_op("ArgMax", is_nan.cast("int32"), **attributes)
        has_nan = is_nan.reduce("Max", [attributes["axis"]], keep_dims=attributes["keepdims"])
        return x.graph.add_op("Where", has_nan, first_nan, result)
    nan_or_zero = isolate_nan(x)
    if op_type == "MaxPool":
        nan_or_zero = x.graph.add_op("AveragePool", nan_or_zero, **attributes, count_include_pad=1)
    elif op_type.startswith("Reduce"):
        nan_or_zero = x.graph.add_op("ReduceSum", nan_or_zero, *operands[1:], **attributes)
    return result + nan_or_zero
