"""Identification of a rotary position embedding, however its rotation is written."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.evaluation import Evaluator, create_evaluators
from haibal_gui.importers.onnx.patterns.regions import iter_regions, list_data_operands
from haibal_gui.importers.onnx.patterns.views import PinnedSizes, count_elements, is_view
from haibal_gui.importers.onnx.rewriting import NoMatchError, get_shape, require
from haibal_gui.layers.attention.position_tables import load_table_function
from haibal_gui.layers.onnx_op.shape_rules import Sizes
from haibal_gui.serialization.arrays.array_file import Array

_FREQUENCY_TOLERANCE = 2e-6


def _list_linear_operands(operator: Operator) -> list[Value]:
    """Return the data operands of `operator`, if it is a linear function of them."""
    operands = list_data_operands(operator)
    if operator.is_onnx("Add", "Sub", "Concat", "Neg"):
        is_linear = operands == operator.inputs
    elif operator.is_onnx("Mul"):
        is_linear = len(operands) == 1
    else:
        is_linear = operands == operator.inputs[:1] and (
            is_view(operator) or operator.is_onnx("Gather")
        )
    return operands if is_linear else []


def find_rotation(output: Value) -> tuple[Value, list[Operator]]:
    """Return the input and the operators of the linear function that ends at `output`."""
    for x, operators in iter_regions(output, _list_linear_operands):
        is_same_size = count_elements(get_shape(x)) == count_elements(get_shape(output))
        if is_same_size and any(operator.is_onnx("Mul") for operator in operators):
            return x, operators
    raise NoMatchError


def _iter_frequency_params(frequencies: Array) -> Iterator[dict[str, Any]]:
    """Yield candidate arguments of `compute_rotary_frequencies`, the simplest first."""
    count = len(frequencies)
    base = float(frequencies[0] / frequencies[1]) ** count if count > 1 else 10_000.0
    for digit_count in range(2, 8):
        rounded_base = float(f"{base:.{digit_count}g}")
        factor = float(f"{rounded_base ** (1 / count - 1) / frequencies[-1]:.{digit_count}g}")
        yield {"base": rounded_base}
        for scaling in ("linear", "llama3"):
            yield {"base": rounded_base, "scaling": scaling, "factor": factor}


def _fit_frequencies(frequencies: Array) -> dict[str, Any]:
    require(np.all(frequencies > 0))
    for params in _iter_frequency_params(frequencies):
        expected, _ = load_table_function("compute_rotary_frequencies")(
            2 * len(frequencies), **params
        )
        if np.allclose(frequencies, expected, rtol=_FREQUENCY_TOLERANCE, atol=0):
            return {f"rotary_{name}": value for name, value in params.items()}
    raise NoMatchError


class _Rotation:
    """The function from `x` to `output`, on arrays of shape `[..., time, head size]`."""

    def __init__(
        self, evaluator: Evaluator, x: Value, output: Value, shape: Sizes, time_axis: int
    ) -> None:
        self._evaluator, self._x, self._output, self._time_axis = evaluator, x, output, time_axis
        self._shape = evaluator.resolve_shape(shape)
        samples = np.random.default_rng(0).random(self._shape, np.float32) + 1
        self.samples = np.moveaxis(samples, time_axis, -2)

    def apply(self, array: Array) -> Array:
        array = np.moveaxis(np.broadcast_to(array, self.samples.shape), -2, self._time_axis)
        feeds = {self._x: array.reshape(self._evaluator.resolve_shape(get_shape(self._x)))}
        result = self._evaluator.evaluate(self._output, feeds).reshape(self._shape)
        return np.moveaxis(result, self._time_axis, -2)

    def measure_frequencies(self, first: slice, second: slice) -> Array:
        """Return the angle by which each pair of features is rotated at position 1."""
        unit = np.zeros(self.samples.shape[-1], np.float32)
        unit[first] = 1
        rotated = self.apply(unit).reshape(-1, *self.samples.shape[-2:])[0, 1].astype(float)
        return np.asarray(np.arctan2(rotated[second], rotated[first]))

    def is_rotation(self, first: slice, second: slice, frequencies: Array) -> bool:
        x, expected = self.samples, self.samples.copy()
        angles = np.arange(x.shape[-2])[:, None] * frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        expected[..., first] = x[..., first] * cos - x[..., second] * sin
        expected[..., second] = x[..., second] * cos + x[..., first] * sin
        # The rounding error of a float32 angle is proportional to the position.
        return np.allclose(self.apply(x), expected, rtol=0, atol=1e-6 * (4 + x.shape[-2]))


def match_rotary(
    graph: OperatorGraph,
    output: Value,
    shape: Sizes,
    time_axis: int,
    pinned: PinnedSizes,
) -> dict[str, Any]:
    """Return the attention parameters for the rotation at `output`, whose heads have `shape`."""
    x, _ = find_rotation(output)
    evaluators = create_evaluators(graph, output, [shape[time_axis]], pinned)
    rotations = [_Rotation(evaluator, x, output, shape, time_axis) for evaluator in evaluators]
    head_size = int(shape[-1])
    for dim in range(head_size - head_size % 2, 0, -2):
        pairings = {
            "half_split": (slice(dim // 2), slice(dim // 2, dim)),
            "interleaved": (slice(0, dim, 2), slice(1, dim, 2)),
        }
        for name, pairing in pairings.items():
            frequencies = rotations[0].measure_frequencies(*pairing)
            if np.all(frequencies > 0) and all(
                rotation.is_rotation(*pairing, frequencies) for rotation in rotations
            ):
                rotary_dim = None if dim == head_size else dim
                return {"rotary": name, "rotary_dim": rotary_dim, **_fit_frequencies(frequencies)}
    raise NoMatchError
