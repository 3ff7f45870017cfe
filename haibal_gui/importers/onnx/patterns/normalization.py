"""Layer, RMS and group normalization that are written as several operators."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from haibal_gui.importers.onnx.constants import get_literal
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.regions import iter_operand_pairs
from haibal_gui.importers.onnx.patterns.views import list_view_sources
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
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
from haibal_gui.importers.onnx.translations.weighted import (
    get_axis_weight,
    translate_layer_normalization,
)

_MAX_EXPRESSION_SIZE = 10
# A sum of products. A term is its sign and its factors.
_Terms = list[tuple[int, tuple[Value, ...]]]


def _match_mean(value: Value) -> tuple[Value, list[int]]:
    """Return the tensor that `value` is the mean of, and the reduced axes in ascending order."""
    mean = get_producer(value, "ReduceMean", "GlobalAveragePool")
    x = get_operand(mean)
    rank = len(get_shape(x))
    require(mean.attributes.get("keepdims", 1))
    axes = get_elements(mean.get_input(1)) if mean.is_onnx("ReduceMean") else range(2, rank)
    return x, sorted(range(rank)[axis] for axis in axes)


def _match_centering(value: Value, axes: list[int]) -> tuple[Value, Value]:
    """Return `x` and its mean over `axes`, given their difference."""
    x, mean = map(require_present, get_producer(value, "Sub").inputs)
    require(_match_mean(mean) == (x, axes))
    return x, mean


def _match_square(value: Value) -> Value:
    square = get_producer(value, "Pow", "Mul")
    x, other = map(require_present, square.inputs)
    require(other.scalar == 2 if square.is_onnx("Pow") else other is x)
    return x


def _get_axis_param(axes: list[int], rank: int) -> int | list[int]:
    relative_axes = [axis - rank for axis in axes] if axes[-1] == rank - 1 else axes
    return relative_axes[0] if len(axes) == 1 else relative_axes


class _Normalization:
    """The statistics of a normalization, given the operator that takes the root of the variance."""

    def __init__(self, root: Operator) -> None:
        require(root.is_onnx("Sqrt") or get_operand(root, 1).scalar == -0.5)
        add = get_producer(get_operand(root), "Add")
        variance, epsilon = next(
            (pair for pair in iter_operand_pairs(add) if pair[1].is_constant), (None, None)
        )
        self.root, self.epsilon = root, require_present(get_literal(require_present(epsilon)))
        squares, self.axes = _match_mean(require_present(variance))
        self.x, self.mean = _match_square(squares), None
        with suppress(NoMatchError):
            self.x, self.mean = _match_centering(self.x, self.axes)
        self.operators = [root, add, get_producer(squares, "Pow", "Mul")]
        self.operators.append(require_present(require_present(variance).producer))

    def iter_results(self) -> Iterator[Value]:
        """Yield the values after the root that could be the result, the last first."""
        values = [self.root.output]
        for value in values:
            for consumer in value.consumers if len(values) < _MAX_EXPRESSION_SIZE else ():
                is_arithmetic = consumer.is_onnx("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal")
                if is_arithmetic and consumer.output not in values:
                    values.append(consumer.output)
        return reversed(values[1:])

    def expand(self, value: Value, operators: list[Operator]) -> _Terms:
        """Return `value` as a polynomial, in which `root.output` stands for 1 / deviation."""
        if value in (self.x, self.mean) or value.is_constant:
            return [(1, (value,))]
        if value is self.root.output:
            require(self.root.is_onnx("Pow"))
            return [(1, (value,))]
        operator = get_producer(value, "Add", "Sub", "Mul", "Div", "Neg", "Reciprocal")
        operators.append(operator)
        require(len(operators) <= 2 * _MAX_EXPRESSION_SIZE)
        left, right = get_operand(operator), require_present(operator.inputs[-1])
        if operator.is_onnx("Div", "Reciprocal"):
            require(right is self.root.output and self.root.is_onnx("Sqrt"))
            is_reciprocal = operator.is_onnx("Reciprocal") or left.scalar == 1
            terms = [(1, ())] if is_reciprocal else self.expand(left, operators)
            return [(sign, (*factors, right)) for sign, factors in terms]
        first = [] if operator.is_onnx("Neg") else self.expand(left, operators)
        second = self.expand(right, operators)
        if operator.is_onnx("Mul"):
            return [(a * b, (*xs, *ys)) for a, xs in first for b, ys in second]
        direction = 1 if operator.is_onnx("Add") else -1
        return first + [(direction * sign, factors) for sign, factors in second]

    def get_affine_weight(self, value: Value) -> StoredArray:
        shape, weight = get_shape(self.x), get_weight(value)
        padded_shape = (1,) * (len(shape) - len(weight.shape)) + weight.shape
        require([*padded_shape] == [x if n in self.axes else 1 for n, x in enumerate(shape)])
        return weight.reshape(*[int(shape[axis]) for axis in self.axes])

    def replace_result(self, rewrite: Rewrite, result: Value) -> None:
        operators: list[Operator] = []
        terms = self.expand(result, operators)
        gamma = next((x for _, xs in terms if self.x in xs for x in xs if x.is_constant), None)
        beta = next((xs[0] for _, xs in terms if len(xs) == 1 and xs[0].is_constant), None)
        expected: list[tuple[int, tuple[Value | None, ...]]] = [
            (1, (self.x, self.root.output, gamma))
        ]
        if self.mean:
            expected.append((-1, (self.mean, self.root.output, gamma)))
            expected += [(1, (beta,))] if beta else []
        require(_count_terms(terms) == _count_terms(expected))
        shape = get_shape(self.x)
        params = {"axis": _get_axis_param(self.axes, len(shape)), "epsilon": self.epsilon}
        scale, offset = (self.get_affine_weight(x) if x else None for x in (gamma, beta))
        if self.mean:
            params |= {"scale": bool(scale), "center": bool(offset)}
            weights = {"gamma": scale, "beta": offset}
            y = rewrite.add_layer("LayerNormalization", self.x, params, weights)
        else:
            ones = StoredArray.from_values(np.ones(1))
            scale = scale or ones.broadcast(*[int(shape[axis]) for axis in self.axes])
            y = rewrite.add_layer("RMSNormalization", self.x, params, {"scale": scale})
        difference = _match_square(self.operators[2].output)
        centering = [
            require_present(x.producer) for x in (difference, self.mean) if self.mean and x
        ]
        rewrite.commit({result: y}, [*self.operators, *operators, *centering])


def _count_terms(
    terms: Sequence[tuple[int, Sequence[Value | None]]],
) -> Counter[tuple[int, tuple[int, ...]]]:
    return Counter((sign, tuple(sorted(map(id, filter(None, xs))))) for sign, xs in terms)


def recover_normalization(rewrite: Rewrite, root: Operator) -> None:
    """Recover LayerNormalization or RMSNormalization, with the factors in any order."""
    normalization = _Normalization(root)
    for result in normalization.iter_results():
        with suppress(NoMatchError):
            normalization.replace_result(Rewrite(rewrite.graph, root), result)
            return


def _is_filled(value: Value | None, number: float) -> bool:
    return set(get_elements(list_view_sources(require_present(value))[0])) == {number}


def recover_fused_layer_normalization(rewrite: Rewrite, operator: Operator) -> None:
    """Recover Keras 2's form: BatchNormalization of `[1, rows, features, 1]` in training mode."""
    rows, scale, offset, mean, variance = map(require_present, operator.inputs)
    x, ungrouping = get_operand(get_producer(rows, "Reshape")), operator.output.sole_consumer
    width = get_shape(x)[-1]
    require(get_shape(rows)[::3] == (1, 1) and get_shape(rows)[2] == width)
    require(_is_filled(scale, 1) and _is_filled(offset, 0))
    require(_match_mean(get_operand(get_producer(mean, "Squeeze"))) == (rows, [0, 2, 3]))
    squares, count = map(require_present, get_producer(variance, "Div").inputs)
    reduction = get_producer(squares, "ReduceSumSquare")
    require(count.scalar == width and sorted(get_elements(reduction.get_input(1))) == [0, 2, 3])
    require(_match_centering(get_operand(reduction), [0, 2, 3])[0] is rows)
    ungrouping = require_present(ungrouping)
    require(ungrouping.is_onnx("Reshape") and ungrouping.output.shape == x.shape)
    _add_affine_layer(rewrite, "LayerNormalization", x, {"axis": -1}, [operator, ungrouping])


def _add_affine_layer(
    rewrite: Rewrite, type_name: str, x: Value, params: dict[str, Any], operators: list[Operator]
) -> None:
    """Replace `operators`, and the scale and the offset after them, by a normalization of `x`."""
    y, weights = operators[-1].output, {}
    for op_type, name in ("Mul", "gamma"), ("Add", "beta"):
        with suppress(NoMatchError):
            consumer = require_present(y.sole_consumer)
            require(consumer.is_onnx(op_type))
            weights[name] = get_axis_weight(
                dict(iter_operand_pairs(consumer))[y], y, params["axis"]
            )
            operators, y = [*operators, consumer], consumer.output
    params = params | {
        "epsilon": rewrite.anchor.attributes.get("epsilon", 1e-5),
        "scale": "gamma" in weights,
        "center": "beta" in weights,
    }
    rewrite.commit({y: rewrite.add_layer(type_name, x, params, weights)}, operators)


def remove_centering(rewrite: Rewrite, operator: Operator) -> None:
    """Drop the subtraction of the mean before a LayerNormalization, which subtracts it again."""
    centered = get_operand(operator)
    rank = len(get_shape(centered))
    x, _ = _match_centering(centered, [*range(operator.attributes.get("axis", -1) % rank, rank)])
    uncentered = Operator(operator.spec, [x, *operator.inputs[1:]], operator.outputs)
    rewrite.commit(
        {operator.output: translate_layer_normalization(rewrite, uncentered)}, [operator]
    )


def recover_group_normalization(rewrite: Rewrite, operator: Operator) -> None:
    """Recover InstanceNormalization of `[batch, groups, -1]`, and the affine map after it."""
    grouping = get_producer(get_operand(operator), "Reshape")
    ungrouping = require_present(operator.output.sole_consumer)
    x, y = get_operand(grouping), ungrouping.output
    batch, groups, *_ = get_shape(operator.output)
    require(ungrouping.is_onnx("Reshape") and x.shape == y.shape and get_shape(x)[0] == batch)
    require(_is_filled(operator.inputs[1], 1) and _is_filled(operator.inputs[2], 0))
    params = {"groups": groups, "axis": 1}
    _add_affine_layer(rewrite, "GroupNormalization", x, params, [grouping, operator, ungrouping])
