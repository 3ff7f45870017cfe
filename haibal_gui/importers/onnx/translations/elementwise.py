"""Activations, arithmetic and other element-wise operators."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from haibal_gui.importers.onnx.constants import get_literal
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Rewrite,
    get_operand,
    get_shape,
    require,
    require_present,
)

_FLOAT32_MAX = 3.4e38
# For each operator: its activations, each with the attributes for which it applies.
_ACTIVATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "Celu": {"celu": {"alpha": 1.0}},
    "Gelu": {"gelu": {"approximate": "none"}, "gelu_tanh": {"approximate": "tanh"}},
    "HardSigmoid": {
        "hard_sigmoid_keras2": {"alpha": 0.2, "beta": 0.5},
        "hard_sigmoid": {"alpha": 1 / 6, "beta": 0.5},
    },
    "HardSwish": {"hard_swish": {}},
    "Mish": {"mish": {}},
    "Relu": {"relu": {}},
    "Selu": {"selu": {"alpha": 1.6732632, "gamma": 1.050701}},
    "Sigmoid": {"sigmoid": {}},
    "Softplus": {"softplus": {}},
    "Softsign": {"softsign": {}},
    "Swish": {"silu": {"alpha": 1.0}},
    "Tanh": {"tanh": {}},
}
# The layer, its parameter for the attribute `alpha`, and ONNX's default.
_PARAMETRIC_ACTIVATIONS = {
    "Elu": ("ELU", "alpha", 1.0),
    "LeakyRelu": ("LeakyReLU", "negative_slope", 0.01),
    "ThresholdedRelu": ("ThresholdedReLU", "theta", 1.0),
}
_FUNCTIONS = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log")},
    **{name: name.lower() for name in ("Reciprocal", "Round", "Sign", "Sin", "Sqrt")},
    "Neg": "negative",
    "Not": "logical_not",
}
_OPERATIONS = {
    "Add": "add",
    "And": "logical_and",
    "Div": "divide",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mod": "mod",
    "Mul": "multiply",
    "Or": "logical_or",
    "Pow": "power",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "logical_xor",
}
_MERGE_LAYERS = {
    "Add": "Add",
    "Max": "Maximum",
    "Mean": "Average",
    "Min": "Minimum",
    "Mul": "Multiply",
    "Sub": "Subtract",
    "Sum": "Add",
}


def _is_close(actual: Any, expected: Any) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=2e-7)
    return bool(actual == expected)


def translate_activation(rewrite: Rewrite, operator: Operator) -> Value:
    variants = _ACTIVATIONS[operator.op_type]
    attributes = {
        **next(iter(variants.values())),
        **operator.attributes,
    }  # The first is the default.
    for name, expected in variants.items():
        if all(_is_close(value, expected.get(key)) for key, value in attributes.items()):
            return rewrite.add_layer("Activation", get_operand(operator), {"activation": name})
    raise NoMatchError


def translate_parametric_activation(rewrite: Rewrite, operator: Operator) -> Value:
    type_name, param, default = _PARAMETRIC_ACTIVATIONS[operator.op_type]
    params = {param: operator.attributes.get("alpha", default)}
    return rewrite.add_layer(type_name, get_operand(operator), params)


def translate_softmax(rewrite: Rewrite, operator: Operator) -> Value:
    x, axis = get_operand(operator), operator.attributes.get("axis", -1)
    axis = -1 if axis + 1 == x.rank else axis
    if operator.is_onnx("Softmax"):
        return rewrite.add_layer("Softmax", x, {"axis": axis})
    require(axis == -1)
    return rewrite.add_layer("Activation", x, {"activation": "log_softmax"})


def translate_clip(rewrite: Rewrite, operator: Operator) -> Value:
    x = get_operand(operator)
    bounds = [
        None
        if bound is None or (isinstance(bound.scalar, float) and sign * bound.scalar > _FLOAT32_MAX)
        else bound
        for sign, bound in ((-1, operator.get_input(1)), (1, operator.get_input(2)))
    ]
    if any(bound and not bound.is_constant for bound in bounds):
        for operation, bound in zip(("maximum", "minimum"), bounds, strict=True):
            if bound:
                require(bound.rank == 0)
                inputs = {"input": x, "other": bound}
                x = rewrite.add_layer("Arithmetic", inputs, {"operation": operation})
        return x
    low, high = (bound and require_present(get_literal(bound)) for bound in bounds)
    if x.dtype == "float32" and low == 0 and high in (6, None):
        return rewrite.add_layer("Activation", x, {"activation": "relu6" if high else "relu"})
    return rewrite.add_layer("Clip", x, {"min_value": low, "max_value": high})


def translate_function(rewrite: Rewrite, operator: Operator) -> Value:
    params = {"function": _FUNCTIONS[operator.op_type]}
    return rewrite.add_layer("Math", get_operand(operator), params)


def translate_is_nan(rewrite: Rewrite, operator: Operator) -> Value:
    x = get_operand(operator)
    return rewrite.add_layer("Arithmetic", {"input": x, "other": x}, {"operation": "not_equal"})


def translate_dropout(rewrite: Rewrite, operator: Operator) -> Value:
    """Only a Dropout that declares its mask reaches this. It declines if the mask is used."""
    ratio, training_mode = operator.get_input(1), operator.get_input(2)
    require(training_mode is None or training_mode.scalar is False)
    rate = require_present(get_literal(ratio)) if ratio else 0.5
    return rewrite.add_layer("Dropout", get_operand(operator), {"rate": rate})


def translate_cast(rewrite: Rewrite, operator: Operator) -> Value:
    return rewrite.add_layer("Cast", get_operand(operator), {"dtype": operator.output.dtype})


def _get_scalar_operand(value: Value, others: list[Value]) -> Any:
    """Return the number in `value`, or None unless it broadcasts as a scalar does."""
    has_low_rank = len(get_shape(value)) <= max(len(get_shape(other)) for other in others)
    return get_literal(value) if has_low_rank else None


def translate_arithmetic(rewrite: Rewrite, operator: Operator) -> Value:
    op_type, operands = operator.op_type, [*map(require_present, operator.inputs)]
    is_merge = (
        len({len(get_shape(x)) for x in operands}) == 1 and operator.output.dtype == "float32"
    )
    if op_type in _MERGE_LAYERS and is_merge and not any(x.is_constant for x in operands):
        return rewrite.add_layer(_MERGE_LAYERS[op_type], {"inputs": operands})
    require(op_type in _OPERATIONS and not operator.attributes.get("fmod"))
    (left, right), params = operands, {"operation": _OPERATIONS[op_type]}
    for x, constant in (left, right), (right, left):
        number = _get_scalar_operand(constant, [x])
        if number is not None and x.dtype in ("float32", "int32", "int64"):
            is_first = constant is left and op_type not in ("Add", "Mul", "Equal")
            with suppress(NoMatchError):
                scalar_params = {**params, "constant": number, "constant_first": is_first}
                return rewrite.add_layer("Arithmetic", x, scalar_params)
    return rewrite.add_layer("Arithmetic", {"input": left, "other": right}, params)


def translate_where(rewrite: Rewrite, operator: Operator) -> Value:
    condition, *branches = map(require_present, operator.inputs)
    inputs, params = {"condition": condition}, dict[str, Any]()
    for port, value in zip(("input", "other"), branches, strict=True):
        number = _get_scalar_operand(value, [condition]) if value.dtype == "float32" else None
        if value.dtype == "float32" and value.rank == 0 and value.scalar in (math.inf, -math.inf):
            number = str(value.scalar)
        if number is None:
            inputs[port] = value
        else:
            params[f"{port}_value"] = number
    return rewrite.add_layer("Where", inputs, params)


TRANSLATIONS: dict[str, Callable[[Rewrite, Operator], Value]] = {
    **dict.fromkeys(_ACTIVATIONS, translate_activation),
    **dict.fromkeys(_PARAMETRIC_ACTIVATIONS, translate_parametric_activation),
    **dict.fromkeys(_FUNCTIONS, translate_function),
    **dict.fromkeys([*_OPERATIONS, *_MERGE_LAYERS], translate_arithmetic),
    "Cast": translate_cast,
    "CastLike": translate_cast,
    "Clip": translate_clip,
    "Dropout": translate_dropout,
    "IsNaN": translate_is_nan,
    "LogSoftmax": translate_softmax,
    "Softmax": translate_softmax,
    "Where": translate_where,
}
