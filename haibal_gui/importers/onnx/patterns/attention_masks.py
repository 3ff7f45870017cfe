"""Conversion of what is added to attention scores into the layer's masks and bias."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from haibal_gui.importers.onnx.constant_folding import get_fill_value
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.evaluation import Evaluator, create_evaluators
from haibal_gui.importers.onnx.patterns.rearranging import add_transpose
from haibal_gui.importers.onnx.patterns.regions import (
    has_weights,
    is_data_dependent,
    iter_ancestors,
    iter_regions,
    list_data_operands,
)
from haibal_gui.importers.onnx.patterns.views import PinnedSizes, get_pinned_shape, is_view
from haibal_gui.importers.onnx.rewriting import (
    MATCH_ERRORS,
    Rewrite,
    get_producer,
    get_shape,
    require,
    require_present,
)
from haibal_gui.layers.onnx_op.shape_rules import Sizes
from haibal_gui.serialization.arrays.array_file import Array

# A bias that gives a key the weight 0, as long as the query has another key.
_EXCLUDING_BIAS = -1e4
# A bias that also absorbs the scores in float32, so a fully masked query has uniform weights.
ABSORBING_BIAS = -1e9


class ScoreTerm(NamedTuple):
    """A bias that is added to the scores, or a condition under which they become `fill`."""

    value: Value
    shape: Sizes  # Of the scores at that operator: `[..., queries, keys]`.
    fill: float | None = None
    fills_where: bool = False


class Masks(NamedTuple):
    inputs: dict[str, Value]
    params: dict[str, Any]
    # The bias of all keys of a fully masked query, or None if no query can be fully masked.
    fill: float | None = None


class MaskMatcher:
    """Finds the ports and parameters that are equivalent to terms of scores of `shape`."""

    def __init__(
        self, rewrite: Rewrite, shape: Sizes, is_transposed: bool, pinned: PinnedSizes
    ) -> None:
        self._is_transposed = is_transposed  # The terms are `[..., keys, queries]`.
        self._rewrite, self._shape, self._pinned = rewrite, shape, pinned

    def match_terms(self, terms: Sequence[ScoreTerm], zeroes_nan: bool) -> Masks:
        """`zeroes_nan` is whether NaN weights, which -inf for all keys gives, are replaced by 0."""
        terms = [part for term in terms for part in _split_term(term)]
        positional = {term: self._match_positional(term) for term in terms}
        biases = [term for term, masks in positional.items() if not masks or masks.params]
        masking = [
            x for x in biases if positional[x] or _find_lowest_constant(x) <= _EXCLUDING_BIAS
        ]
        masks = Masks({}, {})
        # With a second mask, the weights of a fully masked query depend on both fill values.
        if len(masking) == 1:
            (term,) = masking
            if match := positional[term] or self._match_padding(term) or self._match_boolean(term):
                masks, biases = match, [bias for bias in biases if bias is not term]
        if biases:
            require(not zeroes_nan or all(_find_lowest_constant(x) > -math.inf for x in biases))
            masks.inputs["attention_bias"] = self._add_biases(biases)
        # The layer gives a fully masked query zeros if it has a positional mask or returns its
        # scores, and otherwise uniform weights.
        needs_zeros = zeroes_nan and masks.fill == -math.inf
        if needs_zeros and not masks.params:
            masks.params["return_attention_scores"] = True
        elif masks.params and masks.fill is not None and masks.fill > -math.inf:
            masks.params["zero_blind_queries"] = False
        return masks

    def _evaluate_bias(
        self, evaluator: Evaluator, term: ScoreTerm, feeds: dict[Value, Array]
    ) -> Array:
        """Return the bias with rank 4. Axes that it does not depend on may have size 1."""
        bias: Array = evaluator.evaluate(term.value, feeds)
        if term.fill is not None:
            bias = np.where(bias == term.fills_where, np.float32(term.fill), np.float32(0))
        bias = np.atleast_2d(bias).swapaxes(-1, -2) if self._is_transposed else bias
        if len(term.shape) != 4 and math.prod(bias.shape[:-2]) > 1:
            bias = np.broadcast_to(bias, evaluator.resolve_shape(term.shape))
            return bias.reshape(evaluator.resolve_shape(self._shape))
        return np.expand_dims(bias, tuple(range(4 - bias.ndim)))

    def _create_evaluators(self, term: ScoreTerm) -> list[Evaluator]:
        return create_evaluators(self._rewrite.graph, term.value, self._shape[2:], self._pinned)

    def _compute_distances(self, evaluator: Evaluator) -> Array:
        query_length, key_length = evaluator.resolve_shape(self._shape[2:])
        return np.subtract.outer(np.arange(query_length), np.arange(key_length))

    def _fit_params(self, evaluator: Evaluator, bias: Array) -> dict[str, Any]:
        """Return the causal mask and the window that allow the same distances as `bias`."""
        distances = self._compute_distances(evaluator)
        allowed = distances[np.broadcast_to(bias[0, 0] == 0, distances.shape)]
        is_causal = allowed.min() == 0 > distances.min()
        reach = np.abs(allowed).max()
        has_window = reach < (distances if is_causal else np.abs(distances)).max()
        params = {
            "use_causal_mask": bool(is_causal),
            "sliding_window": has_window and int(reach) + 1,
        }
        return {name: value for name, value in params.items() if value}

    def _compute_allowed(self, evaluator: Evaluator, params: dict[str, Any]) -> Array:
        distances = self._compute_distances(evaluator)
        in_window = np.abs(distances) < params.get("sliding_window", math.inf)
        return np.asarray(
            in_window & (distances >= 0) if "use_causal_mask" in params else in_window
        )

    def _match_positional(self, term: ScoreTerm) -> Masks | None:
        """Match a term that depends only on the positions: causal, windowed or without effect."""
        with suppress(*MATCH_ERRORS):
            require(not is_data_dependent(term.value))
            evaluators = self._create_evaluators(term)
            biases = [self._evaluate_bias(evaluator, term, {}) for evaluator in evaluators]
            params = self._fit_params(evaluators[-1], biases[-1])
            for evaluator, bias in zip(evaluators, biases, strict=True):
                allowed = self._compute_allowed(evaluator, params)
                require(np.all(np.where(allowed, bias == 0, bias <= _EXCLUDING_BIAS)))
                require(allowed.any(axis=-1).all())
            return Masks({}, params)
        return None

    def _match_padding(self, term: ScoreTerm) -> Masks | None:
        """Match a function of one `[batch, keys]` mask, and possibly of the positions."""
        shape = (self._shape[0], self._shape[3])
        regions = [(term.value, []), *iter_regions(term.value, _list_mask_operands)]
        for mask, operators in reversed(regions):
            if mask.shape is None or get_pinned_shape(mask, self._pinned) != shape:
                continue
            for is_inverted in _iter_polarities(mask, operators):
                with suppress(*MATCH_ERRORS):
                    params, fill = self._verify_padding(term, mask, is_inverted)
                    if is_inverted:
                        mask = self._add_negation(mask)
                    return Masks({"padding_mask": mask}, params, fill)
        return None

    def _verify_padding(
        self, term: ScoreTerm, mask: Value, is_inverted: bool
    ) -> tuple[dict[str, Any], float]:
        params, fills, generator = None, set[float](), np.random.default_rng(0)
        for evaluator in reversed(self._create_evaluators(term)):
            shape = evaluator.resolve_shape(get_shape(mask))
            sample = generator.random(shape) < 0.5
            for tokens in (np.ones(shape, bool), sample, ~sample, np.zeros(shape, bool)):
                feeds = {mask: (tokens != is_inverted).astype(mask.dtype)}
                bias = self._evaluate_bias(evaluator, term, feeds)
                params = self._fit_params(evaluator, bias) if params is None else params
                allowed = self._compute_allowed(evaluator, params) & tokens[:, None, None]
                require(np.all((bias == 0) == allowed))
                fills.update(np.unique(bias[bias != 0]).tolist())
        (fill,) = fills
        require(fill <= ABSORBING_BIAS)
        return require_present(params), fill

    def _match_boolean(self, term: ScoreTerm) -> Masks | None:
        """Match any other condition that selects between no bias and an absorbing one."""
        with suppress(*MATCH_ERRORS):
            mask, fill, is_inverted = term.value, term.fill, term.fills_where
            if fill is None:
                mask, *branches = map(require_present, get_producer(mask, "Where").inputs)
                is_inverted = branches[1].scalar == 0
                require(branches[is_inverted].scalar == 0)
                fill = require_present(branches[not is_inverted].scalar)
            require(fill <= ABSORBING_BIAS)
            mask = self._align_axes(self._add_negation(mask) if is_inverted else mask, term, 4)
            return Masks({"attention_mask": mask}, {}, fill)
        return None

    def _add_negation(self, mask: Value) -> Value:
        return self._rewrite.add_layer("Math", mask, {"function": "logical_not"})

    def _align_axes(self, value: Value, term: ScoreTerm, min_rank: int) -> Value:
        """Return `value` with axes that broadcast to `[batch, heads, queries, keys]`."""
        if self._is_transposed:
            *leading_axes, key_axis, query_axis = range(len(get_shape(value)))
            value = add_transpose(self._rewrite, value, [*leading_axes, query_axis, key_axis])
        shape = get_shape(value)
        if len(term.shape) != 4 and any(size != 1 for size in shape[:-2]):
            require(get_pinned_shape(value, self._pinned)[:-2] == term.shape[:-2])
            shape = (-1, self._shape[1], *shape[-2:])
        shape = (1,) * (min_rank - len(shape)) + shape
        if shape == value.shape:
            return value
        return self._rewrite.add_layer("ReshapeTensor", value, {"shape": shape})

    def _add_biases(self, terms: Sequence[ScoreTerm]) -> Value:
        total = None
        for term in terms:
            bias = term.value
            if term.fill is not None:
                fill = term.fill if math.isfinite(term.fill) else str(term.fill)
                values = (fill, 0.0) if term.fills_where else (0.0, fill)
                params = dict(zip(("input_value", "other_value"), values, strict=True))
                bias = self._rewrite.add_layer("Where", {"condition": bias}, params)
            bias = self._align_axes(bias, term, 2)
            if total:
                inputs = {"input": total, "other": bias}
                bias = self._rewrite.add_layer("Arithmetic", inputs, {"operation": "add"})
            total = bias
        return require_present(total)


def _split_term(term: ScoreTerm) -> list[ScoreTerm]:
    """Return the learned bias and the mask that `term` combines, or else `term`."""
    operator = term.value.producer
    if operator is None or term.fill is not None:
        return [term]
    operands = [*filter(None, operator.inputs)]
    learned = [value for value in operands if value.producer and has_weights(value.producer)]
    if learned and operator.is_onnx("Add"):
        return [ScoreTerm(value, term.shape) for value in operands]
    if operator.is_onnx("Where") and learned == operands[1:2]:
        condition, bias, fill = operands
        if isinstance(fill.scalar, float) and fill.scalar <= ABSORBING_BIAS:
            return [ScoreTerm(bias, term.shape), ScoreTerm(condition, term.shape, fill.scalar)]
    return [term]


def _list_mask_operands(operator: Operator) -> list[Value]:
    return [] if operator.layer else list_data_operands(operator)


def _iter_polarities(mask: Value, operators: Sequence[Operator]) -> Iterator[bool]:
    """Yield whether `mask` could be true at padding, for each way that it could be a mask.

    An integer tensor qualifies if `operators` compare it with 0, or compute with it as 1 and 0.
    """
    if mask.dtype == "bool":
        yield from (False, True)
        return
    views, is_mask = {mask}, True
    for operator in (operator for operator in operators if views.intersection(operator.inputs)):
        is_cast = operator.is_onnx("Cast")
        if is_view(operator) or (is_cast and operator.output.dtype != "bool"):
            is_mask &= "int" in mask.dtype or not is_cast
            views.update(operator.outputs)
        elif operator.is_onnx("Equal"):
            is_mask &= any(value and value.scalar == 0 for value in operator.inputs)
        else:
            is_mask &= is_cast or ("int" in mask.dtype and operator.is_onnx("Sub", "Mul"))
    if is_mask and operators and "int" in mask.dtype:
        yield False


def _find_lowest_constant(term: ScoreTerm) -> float:
    """Return the lowest float that `term` is computed from. A float input could be -inf."""
    lowest = [term.fill or 0.0]
    for value in iter_ancestors(term.value):
        if "float" in value.dtype and value.array is not None and not value.is_symbolic:
            lowest.append(value.array.min(initial=0))
        elif "float" in value.dtype and not value.producer and not value.is_constant:
            lowest.append(-math.inf)
        elif value.producer and value.producer.is_onnx("ConstantOfShape"):
            lowest.append(get_fill_value(value.producer).item())
    return min(lowest)
