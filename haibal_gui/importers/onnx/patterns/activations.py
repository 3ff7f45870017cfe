"""Activation functions that are written as several element-wise operators."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.evaluation import evaluate_operator
from haibal_gui.importers.onnx.patterns.regions import iter_regions
from haibal_gui.importers.onnx.rewriting import Pattern, Rewrite, require
from haibal_gui.serialization.arrays.array_file import Array

_Function = Callable[[Array], Array]

# All are continuous, so two compositions that agree at `_SAMPLES` agree between them too.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
_NONLINEARITIES = (
    "Erf",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "HardSigmoid",
    "Clip",
    "Relu",
    "Min",
    "Max",
)
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 129), np.logspace(-3, 38, 83)])
_SAMPLES = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
_TOLERANCE = 2e-7  # The rounding error of float32 constants.


def _compute_hard_sigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


_SELF_GATED: dict[str, _Function] = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard_swish": lambda x: x * _compute_hard_sigmoid(x),
}
# These are also parts of the self-gated functions, so they are tried afterwards.
_GATES: dict[str, _Function] = {
    "hard_sigmoid": _compute_hard_sigmoid,
    "relu6": lambda x: np.clip(x, 0, 6),
}


def _list_variable_operands(operator: Operator) -> list[Value]:
    operands = [value for value in operator.inputs if value]
    constants = [value for value in operands if value.is_constant]
    is_supported = operator.is_onnx(*_ARITHMETIC, *_NONLINEARITIES) and all(
        isinstance(value.scalar, int | float) for value in constants
    )
    return [value for value in operands if is_supported and not value.is_constant]


def _sample_function(graph: OperatorGraph, x: Value, operators: list[Operator]) -> Array:
    arrays = {x: _SAMPLES}
    for operator in operators:
        constants = (value for value in operator.inputs if value and value.is_constant)
        arrays |= {value: np.array(float(value.scalar)) for value in constants}
        operands = [arrays[value] if value else None for value in operator.inputs]
        arrays[operator.output] = evaluate_operator(graph, operator, operands)
    return arrays[operators[-1].output]


def recover_activation(expected: Mapping[str, Array], rewrite: Rewrite, last: Operator) -> None:
    """Replace the operators that end with `last`, if their samples are among `expected`."""
    require(last.output.dtype == "float32")
    tolerance = _TOLERANCE * np.maximum(np.abs(_SAMPLES), 1)
    for x, operators in iter_regions(last.output, _list_variable_operands):
        if len(operators) > 1 and any(step.is_onnx(*_NONLINEARITIES) for step in operators):
            actual = _sample_function(rewrite.graph, x, operators)
            for name, samples in expected.items():
                bound = np.minimum(tolerance, 8 * _TOLERANCE * np.maximum(np.abs(samples), 1))
                if np.all(np.abs(actual - samples) <= bound):
                    y = rewrite.add_layer("Activation", x, {"activation": name})
                    rewrite.commit({last.output: y}, operators)
                    return


ACTIVATION_PATTERNS = tuple(
    Pattern(op_types, partial(recover_activation, {k: f(_SAMPLES) for k, f in functions.items()}))
    for op_types, functions in (
        (("Mul", "Div"), _SELF_GATED),
        (("Mul", "Div", "Clip", "Min", "Max"), _GATES),
    )
)
