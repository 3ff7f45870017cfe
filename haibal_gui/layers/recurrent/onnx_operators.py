"""ONNX's RNN, GRU and LSTM operators, which are faster than a loop but do not support masks."""

from collections.abc import Sequence
from typing import Any

from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.layers.onnx_helpers import SLICE_END, isolate_nan


def lower_recurrent_operator(
    builder: OnnxBuilder,
    op_type: str,
    x: OnnxValue,
    states: Sequence[OnnxValue],
    *,
    gates: Sequence[int],
    units: int,
    bias_rows: int,
    backwards: bool,
    **attributes: Any,
) -> tuple[Sequence[OnnxValue], OnnxValue]:
    """Return the final states and the output sequence.

    `gates` is ONNX's gate order, as indices into Keras's.
    """
    order = [gate * units + unit for gate in gates for unit in range(units)]

    def reorder_gates(name: str, axis: int) -> OnnxValue:
        keras_weight = builder.get_weight(name)
        return (
            keras_weight
            if order == sorted(order)
            else builder.add_op("Gather", keras_weight, order, axis=axis)
        )

    kernels = [reorder_gates(name, 1).transpose([1, 0]) for name in ("kernel", "recurrent_kernel")]
    bias = reorder_gates("bias", bias_rows - 1).reshape([1, -1]) if bias_rows else None
    if bias_rows == 1:
        bias = builder.add_op(
            "Pad", bias, [0, 0, 0, len(order)]
        )  # ONNX has a bias on the state too.
    if backwards:
        x = reverse_time_axis(x)
    x, kernels = x.transpose([1, 0, 2]), [kernel.unsqueeze([0]) for kernel in kernels]
    outputs, *operator_states = builder.add_multi_output_op(
        1 + len(states),
        op_type,
        x,
        *kernels,
        bias,
        None,
        *[state.unsqueeze([0]) for state in states],
        hidden_size=units,
        **attributes,
    )
    nan_or_zero = _accumulate_nan(x, states, [*kernels, *filter(None, [bias])])
    final_nan_or_zero = nan_or_zero.reduce("Sum", [0], keep_dims=False)
    final_states = [state.squeeze([0]) + final_nan_or_zero for state in operator_states]
    return final_states, (outputs.squeeze([1]) + nan_or_zero).transpose([1, 0, 2])


def _accumulate_nan(
    x: OnnxValue, states: Sequence[OnnxValue], weights: Sequence[OnnxValue]
) -> OnnxValue:
    """Return `[time, batch, 1]`: NaN from the first step that reads a NaN on, and 0 before it.

    ONNX Runtime's recurrent operators clip their gates' inputs, which turns NaN into a number.
    """
    builder = x.graph
    nan_or_zero = isolate_nan(x).reduce("Sum", [2])
    for state in states:
        nan_or_zero += isolate_nan(state).reduce("Sum", [1])
    for weight in weights:
        nan_or_zero += builder.add_op("ReduceSum", isolate_nan(weight), keepdims=0)
    return builder.add_op("CumSum", nan_or_zero, builder.get_size(0))


def reverse_time_axis(x: OnnxValue) -> OnnxValue:
    return x.graph.add_op("Slice", x, [-1], [-SLICE_END], [1], [-1])
