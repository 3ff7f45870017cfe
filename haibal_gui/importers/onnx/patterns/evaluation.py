"""Evaluation of small subgraphs at concrete sizes, to identify masks and position tables."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from haibal_gui.core.sizes.algebra import UntracedSize, list_symbols, substitute_symbols
from haibal_gui.importers.onnx.constant_folding import ConstantFolder
from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.regions import is_data_dependent, iter_ancestors
from haibal_gui.importers.onnx.patterns.views import PinnedSizes, is_reshape
from haibal_gui.importers.onnx.rewriting import get_operand, get_shape, require, require_present
from haibal_gui.serialization.arrays.array_file import Array

_MAX_ELEMENT_COUNT = 2**25
_MAX_OPERATOR_COUNT = 300
_SHORT_LENGTH = 5
_BATCH_SIZE = 2
_OPEN_BOUND = 2**31 - 1  # A slice bound from this on means the end of the axis.
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# The operators that constant folding lacks. Each takes the attributes and then the inputs.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Clip": lambda _, x, low=None, high=None: np.clip(x, low, high),
    "Cos": lambda _, x: np.cos(x),
    "CumSum": lambda attributes, x, axis: (
        None
        if attributes.get("reverse")
        else np.cumsum(x, axis.item()) - x * attributes.get("exclusive", 0)
    ),
    "Einsum": lambda attributes, *xs: np.einsum(attributes["equation"], *xs),
    "Erf": lambda _, x: np.vectorize(math.erf)(x),
    "Exp": lambda _, x: np.exp(x),
    "GatherElements": lambda attributes, x, indices: np.take_along_axis(
        x, indices, attributes.get("axis", 0)
    ),
    "GatherND": lambda attributes, x, indices: (
        None if attributes.get("batch_dims") else x[tuple(np.moveaxis(indices, -1, 0))]
    ),
    "HardSigmoid": lambda attributes, x: np.clip(
        attributes.get("alpha", 0.2) * x + attributes.get("beta", 0.5), 0, 1
    ),
    "Log": lambda _, x: np.log(x),
    "MatMul": lambda attributes, x, y: None if attributes else x @ y,
    "Relu": lambda _, x: np.maximum(x, 0),
    "Sigmoid": lambda _, x: 1 / (1 + np.exp(-x)),
    "Sin": lambda _, x: np.sin(x),
    "Softplus": lambda _, x: np.logaddexp(x, 0),
    "Tanh": lambda _, x: np.tanh(x),
    "Tile": lambda _, x, repeats: np.tile(x, repeats),
    "Trilu": lambda attributes, x, diagonal=0: (np.triu if attributes.get("upper", 1) else np.tril)(
        x, int(diagonal)
    ),
}


def evaluate_operator(
    graph: OperatorGraph, operator: Operator, arrays: Sequence[Array | None]
) -> Any:
    """Return the output of `operator`, or a list for Split. Decline if it is not supported."""
    require(not operator.spec.domain or operator.is_layer("MatMul"))
    with np.errstate(all="ignore"):
        if function := _FUNCTIONS.get(operator.op_type):
            return require_present(function(operator.attributes, *arrays))
        present = [array for array in arrays if array is not None]
        return require_present(ConstantFolder(graph).evaluate_operator(operator, present))


class Evaluator:
    """Computes values of `graph`, given a number for each size symbol."""

    def __init__(self, graph: OperatorGraph, sizes: Mapping[str, int]) -> None:
        self._graph, self._sizes = graph, sizes

    def resolve_size(self, size: UntracedSize) -> int:
        return int(substitute_symbols(size, self._sizes))

    def resolve_shape(self, shape: Iterable[UntracedSize]) -> tuple[int, ...]:
        sizes = tuple(map(self.resolve_size, shape))
        require(math.prod(sizes) <= _MAX_ELEMENT_COUNT)
        return sizes

    def evaluate(self, output: Value, feeds: Mapping[Value, Array] | None = None) -> Array:
        """Return the elements of `output`. Decline if it needs an input that `feeds` lacks."""
        arrays, pending = dict(feeds or {}), [output]
        while pending:
            require(len(arrays) + len(pending) <= _MAX_OPERATOR_COUNT)
            value = pending.pop()
            if value in arrays:
                continue
            if value.is_constant:
                arrays[value] = self._read_constant(value)
                continue
            operator = require_present(value.producer)
            if missing := [x for x in operator.inputs if x and x not in arrays]:
                pending += [value, *missing]
            else:
                arrays |= self._run_operator(operator, arrays)
        return arrays[output]

    def _read_constant(self, value: Value) -> Array:
        shape = self.resolve_shape(get_shape(value))
        require(self._graph.variable_keys.isdisjoint(value.stored.keys if value.stored else ()))
        array = require_present(self._graph.read_array(value))
        if value.is_symbolic:
            return np.array([*map(self.resolve_size, array.flat)], value.dtype).reshape(shape)
        return array

    def _run_operator(
        self, operator: Operator, arrays: Mapping[Value, Array]
    ) -> dict[Value, Array]:
        inputs = [x and Value("", x.dtype, arrays[x].shape, arrays[x]) for x in operator.inputs]
        shapes = [self.resolve_shape(get_shape(value)) for value in operator.outputs]
        outputs = [Value("", operator.output.dtype, shape) for shape in shapes]
        resolved = replace(operator, inputs=inputs, outputs=outputs)
        result = evaluate_operator(self._graph, resolved, [x.array if x else None for x in inputs])
        results = result if operator.is_onnx("Split") else [result]
        with np.errstate(all="ignore"):
            return {
                value: np.asarray(array).astype(value.dtype, copy=False).reshape(shape)
                for value, array, shape in zip(operator.outputs, results, shapes, strict=True)
            }


def _list_table_lengths(operator: Operator) -> list[int]:
    """Return the static sizes that `operator` indexes with a symbolic range."""
    if not operator.is_onnx("Slice", "Gather") or is_data_dependent(table := get_operand(operator)):
        return []
    if operator.is_onnx("Gather"):
        length = get_shape(table)[operator.attributes.get("axis", 0)]
        is_symbolic = get_operand(operator, 1).element_count is None
        return [length] if isinstance(length, int) and is_symbolic else []
    pairs = zip(get_shape(table), get_shape(operator.output), strict=True)
    return [old for old, new in pairs if isinstance(old, int) and not isinstance(new, int)]


def _list_thresholds(operator: Operator) -> list[float]:
    """Return the constants of `operator` that a position or a length might be compared with."""
    thresholds: list[float] = []
    is_comparison = operator.is_onnx(*_COMPARISONS, "Clip", "Min", "Max")
    for value in () if is_reshape(operator) else filter(None, operator.inputs):
        if value.is_symbolic:
            thresholds += map(int, re.findall(r"\b\d+", " ".join(map(str, value.elements or ()))))
        elif is_comparison or "int" in value.dtype:
            thresholds += [abs(x) for x in value.elements or () if abs(x) < _OPEN_BOUND]
    return thresholds


def create_evaluators(
    graph: OperatorGraph,
    output: Value,
    lengths: Sequence[UntracedSize],
    pinned: PinnedSizes,
    min_length: int = 0,
) -> list[Evaluator]:
    """Return evaluators of `output` for short and for long sequences of the sizes `lengths`.

    The long sequence covers each position table, or else exceeds each constant that could make
    later positions differ from earlier ones, such as the size of a sliding window.
    """
    values = list(iter_ancestors(output))
    require(len(values) <= _MAX_OPERATOR_COUNT)
    operators = [value.producer for value in values if value.producer]
    table_lengths = [length for operator in operators for length in _list_table_lengths(operator)]
    threshold = max((x for operator in operators for x in _list_thresholds(operator)), default=0)
    long_length = min(
        table_lengths, default=max(2 * int(threshold) + 3 * _SHORT_LENGTH, min_length)
    )
    shapes = (size for value in graph.inputs for size in value.shape or ())
    sizes = dict.fromkeys(list_symbols(shapes), _BATCH_SIZE)
    names = list_symbols(lengths)
    # The two evaluators differ in which of several lengths is the greater.
    short_sizes = {name: min(_SHORT_LENGTH + n, long_length) for n, name in enumerate(names)}
    long_sizes = {name: max(long_length - n, 1) for n, name in enumerate(names)}
    return [Evaluator(graph, {**sizes, **x, **pinned}) for x in (short_sizes, long_sizes)]
