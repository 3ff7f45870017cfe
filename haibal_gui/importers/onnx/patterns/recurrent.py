"""ONNX's LSTM, GRU and RNN operators, and pairs of them that run in opposite directions."""

from typing import Any

from haibal_gui.importers.onnx.constant_folding import get_fill_value
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.regions import iter_operand_pairs
from haibal_gui.importers.onnx.patterns.views import (
    View,
    list_producers,
    list_view_results,
    list_view_sources,
)
from haibal_gui.importers.onnx.rewriting import (
    Rewrite,
    get_elements,
    get_operand,
    get_producer,
    get_shape,
    get_weight,
    require,
    require_present,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray

# The layer, Keras's gates as indices into ONNX's, and the default activations.
_CELLS = {
    "LSTM": ("LSTM", (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"]),
    "GRU": ("GRU", (), ["Sigmoid", "Tanh"]),
    "RNN": ("SimpleRNN", (), ["Tanh"]),
}
RECURRENT_OPERATORS = tuple(_CELLS)
RECURRENT_LAYERS = tuple(name for name, *_ in _CELLS.values())
_ACTIVATIONS = {name: name.lower() for name in ("Relu", "Sigmoid", "Softsign", "Tanh")}
_SWAP_LEADING_AXES = {"axes": [1, 0, 2]}
_REVERSE_TIME = {"index": ":, ::-1"}


def _is_used(value: Value) -> bool:
    return bool(value.consumers or value.is_output)


def _is_zero(value: Value) -> bool:
    source = list_view_sources(value)[0]
    if source.producer and source.producer.is_onnx("Concat"):
        return all(x and _is_zero(x) for x in dict.fromkeys(source.producer.inputs))
    if source.producer and source.producer.is_onnx("ConstantOfShape"):
        return bool(get_fill_value(source.producer) == 0)
    return set(source.elements or ()) == {0}


def _get_cell_params(operator: Operator, direction_count: int) -> dict[str, Any]:
    get_attribute, defaults = operator.attributes.get, _CELLS[operator.op_type][2]
    require(not get_attribute("input_forget") and not get_attribute("layout"))
    require("clip" not in operator.attributes)
    require(operator.get_input(4) is None and operator.get_input(7) is None)
    names = [*get_attribute("activations", defaults * direction_count)]
    require(names == names[: len(defaults)] * direction_count)
    *gates, activation = (_ACTIVATIONS[name] for name in names[: len(defaults)])
    require(gates[1:] in ([], [activation]))
    params: dict[str, Any] = {"units": get_shape(operator.inputs[2])[-1]}
    if activation != "tanh":
        params["activation"] = activation
    if gates and gates[0] != "sigmoid":
        params["recurrent_activation"] = gates[0]
    if operator.get_input(3) is None:
        params["use_bias"] = False
    if operator.is_onnx("GRU") and not get_attribute("linear_before_reset"):
        params["reset_after"] = False
    return params


def _sum_biases(biases: Value, direction: int) -> StoredArray:
    """Return the input bias plus the recurrent bias, which may be padding of zeros."""
    if biases.is_constant:
        input_bias, recurrent_bias = get_weight(biases, 2).select(direction).split(2)
        return input_bias + recurrent_bias
    pad = get_producer(biases, "Pad")
    bias = get_weight(pad.inputs[0], 2)
    require(len(pad.inputs) == 2 and pad.attributes.get("mode", "constant") == "constant")
    require(get_elements(pad.inputs[1]) == [0, 0, 0, bias.shape[1]])
    return bias.select(direction)


def _get_cell_weights(operator: Operator, direction: int) -> dict[str, StoredArray]:
    weights = {
        name: get_weight(value, 3).select(direction).transpose()
        for name, value in zip(("kernel", "recurrent_kernel"), operator.inputs[1:], strict=False)
    }
    if biases := operator.get_input(3):
        if operator.attributes.get("linear_before_reset"):
            weights["bias"] = get_weight(biases, 2).select(direction).reshape(2, -1)
        else:
            weights["bias"] = _sum_biases(biases, direction)
    order = _CELLS[operator.op_type][1]
    return {name: x.reorder(order, len(x.shape) - 1) if order else x for name, x in weights.items()}


def _add_initial_states(rewrite: Rewrite, operator: Operator, direction_count: int) -> list[Value]:
    states = [operator.get_input(5 + index) for index in range(1 + operator.is_onnx("LSTM"))]
    if all(state is None or _is_zero(state) for state in states):
        return []
    zeros = {"value": 0.0, "shape": get_shape(next(filter(None, states)))[1:]}

    def add_state(state: Value | None, direction: int) -> Value:
        if state is None:
            return rewrite.add_layer("InlineConstant", None, zeros)
        if direction_count == 1:
            return rewrite.add_layer("Squeeze", state, {"axis": 0})
        return rewrite.add_layer("Slice", state, {"index": str(direction)})

    return [add_state(state, direction) for direction in range(direction_count) for state in states]


def recover_recurrent_layer(rewrite: Rewrite, operator: Operator) -> None:
    """Replace `operator` by a batch-first layer, between transposes that later passes cancel."""
    direction = operator.attributes.get("direction", "forward")
    direction_count = {"forward": 1, "reverse": 1, "bidirectional": 2}[direction]
    type_name, params = _CELLS[operator.op_type][0], _get_cell_params(operator, direction_count)
    sequence, *final_states = operator.outputs
    units, returns_sequence = params["units"], _is_used(sequence)
    # Without the sequence, the output of one direction is its final hidden state.
    implied_count = int(not returns_sequence and direction_count == 1)
    flags = {
        "return_sequences": returns_sequence,
        "return_state": any(map(_is_used, final_states[implied_count:])),
        "go_backwards": direction == "reverse",
    }
    params |= {name: True for name, flag in flags.items() if flag}
    weights = _get_cell_weights(operator, 0)
    if direction_count == 2:
        type_name, params = "Bidirectional", {"layer": {"type": type_name, "params": params}}
        weights = _prefix_weights(weights, _get_cell_weights(operator, 1))
    inputs: dict[str, Any] = {
        "input": rewrite.add_layer("Transpose", get_operand(operator), _SWAP_LEADING_AXES),
        "initial_state": _add_initial_states(rewrite, operator, direction_count) or None,
    }
    y = rewrite.add_layer(type_name, inputs, params, weights)
    states, replacements = require_present(y.producer).outputs[1:] or [y], {}
    for index, state in enumerate(final_states):
        if _is_used(state):
            parts = states[index :: len(states) // direction_count]
            replacements[state] = (
                rewrite.add_layer("Stack", {"inputs": parts}, {"axis": 0})
                if direction_count == 2
                else rewrite.add_layer("ExpandDims", parts[0], {"axis": 0})
            )
    if returns_sequence:
        y = rewrite.add_layer("Slice", y, _REVERSE_TIME) if direction == "reverse" else y
        y = rewrite.add_layer("Reshape", y, {"target_shape": [-1, direction_count, units]})
        replacements[sequence] = rewrite.add_layer("Transpose", y, {"axes": [1, 2, 0, 3]})
    rewrite.commit(replacements, [operator])


def _prefix_weights(forward: Any, backward: Any) -> dict[str, StoredArray]:
    directions = {"forward": forward, "backward": backward}
    return {f"{x}_{name}": weight for x in directions for name, weight in directions[x].items()}


def _is_nan_or_zero(value: Value, depth: int = 0) -> bool:
    operator = value.producer
    if operator is None or depth > 10:
        return False
    if operator.is_onnx("Clip"):
        return [bound and bound.scalar for bound in operator.inputs[1:]] == [0, 0]
    operands = operator.inputs if operator.is_onnx("Add") else operator.inputs[:1]
    return operator.is_onnx("Add", "AveragePool", "CumSum", "ReduceSum") and all(
        x and _is_nan_or_zero(x, depth + 1) for x in operands
    )


def remove_nan_propagation(rewrite: Rewrite, add: Operator) -> None:
    """Drop the term with which the lowering of a recurrent or pooling layer passes NaN on."""
    x = next((x for x, term in iter_operand_pairs(add) if _is_nan_or_zero(term)), None)
    get_producer(list_view_sources(require_present(x))[0], "MaxPool", *RECURRENT_OPERATORS)
    rewrite.commit({add.output: require_present(x)})


def recover_last_output(rewrite: Rewrite, layer: Operator) -> None:
    """Turn off `return_sequences` if only the last time step is used."""
    require(len(layer.outputs) == 1 and layer.attributes.get("return_sequences"))
    results, (batch, _, units) = list_view_results(layer.output), get_shape(layer.output)
    count = [value.rank for value in results].index(2) + 1
    view = View.from_shape(get_shape(layer.output))
    require(view.apply(results[1:count]) == view.slice(1, -1, 1).reshape(batch, units))
    y = _copy_layer(rewrite, layer, get_operand(layer), return_sequences=False)
    rewrite.commit({results[count - 1]: y}, list_producers(results[:count]))


def _copy_layer(rewrite: Rewrite, layer: Operator, x: Value, **params: bool) -> Value:
    inputs: dict[str, Any] = {"input": x, "initial_state": layer.inputs[1:] or None}
    weights = require_present(layer.layer).weights
    return rewrite.add_layer(layer.op_type, inputs, {**layer.attributes, **params}, weights)


def _match_reversal(value: Value) -> Operator:
    operator = require_present(value.producer)
    require(operator.is_layer("Slice") and operator.attributes == _REVERSE_TIME)
    return operator


def recover_go_backwards(rewrite: Rewrite, layer: Operator) -> None:
    reversal = _match_reversal(get_operand(layer))
    require("go_backwards" not in layer.attributes)
    y = _copy_layer(rewrite, layer, get_operand(reversal), go_backwards=True)
    outputs = require_present(y.producer).outputs
    rewrite.commit(dict(zip(layer.outputs, outputs, strict=True)), [layer])


def recover_bidirectional(rewrite: Rewrite, concatenate: Operator) -> None:
    first, second = map(require_present, concatenate.inputs)
    require(concatenate.attributes.get("axis", -1) in (-1, len(get_shape(first)) - 1))
    reversals = [_match_reversal(second)] if first.rank == 3 else []
    second = get_operand(reversals[0]) if reversals else second
    forward, backward = (require_present(value.producer) for value in (first, second))
    require(forward.is_layer(*RECURRENT_LAYERS) and backward.is_layer(forward.op_type))
    require(forward.inputs == backward.inputs == forward.inputs[:1] and len(forward.outputs) == 1)
    require("go_backwards" not in forward.attributes)
    require(backward.attributes == {**forward.attributes, "go_backwards": True})
    params = {"layer": {"type": forward.op_type, "params": forward.attributes}}
    weights = _prefix_weights(*[require_present(x.layer).weights for x in (forward, backward)])
    y = rewrite.add_layer("Bidirectional", get_operand(forward), params, weights)
    rewrite.commit({concatenate.output: y}, [forward, backward, *reversals, concatenate])
