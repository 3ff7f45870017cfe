"""Multi-head attention, from its input projections to its output projection."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.attention_heads import HeadPath, Heads, match_scaling
from haibal_gui.importers.onnx.patterns.attention_masks import (
    ABSORBING_BIAS,
    MaskMatcher,
    ScoreTerm,
)
from haibal_gui.importers.onnx.patterns.regions import find_common_scope, iter_operand_pairs
from haibal_gui.importers.onnx.patterns.views import (
    PinnedSizes,
    View,
    count_elements,
    find_pinned_sizes,
    get_pinned_shape,
    is_reshape,
    list_producers,
    list_view_results,
    pin_sizes,
)
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Rewrite,
    get_operand,
    get_shape,
    require,
    require_present,
)
from haibal_gui.layers.onnx_op.protos import shorten_float32
from haibal_gui.layers.onnx_op.shape_rules import Sizes

_MAX_SCORE_OPERATOR_COUNT = 12
_INPUTS = ("query", "key", "value")
_SWAP_LEADING_AXES = {"axes": [1, 0, 2]}


class _Scores(NamedTuple):
    """The operators from the product of queries and keys to the softmax."""

    operators: list[Operator]  # The product is the first.
    scale: float
    terms: list[ScoreTerm]


def _match_scores(value: Value, depth: int = 0) -> _Scores:
    operator, shape = require_present(value.producer), get_shape(value)
    require(depth < _MAX_SCORE_OPERATOR_COUNT)
    if operator.is_layer("MatMul") and not operator.attributes:
        return _Scores([operator], 1.0, [])
    # Each candidate is an input that could hold the scores, its factor and the added term.
    candidates: list[tuple[Value, float, ScoreTerm | None]] = []
    if scaling := match_scaling(operator):
        candidates = [(*scaling, None)]
    elif is_reshape(operator):
        candidates = [(get_operand(operator), 1.0, None)]
    elif operator.is_onnx("Add"):
        candidates = [(x, 1.0, ScoreTerm(bias, shape)) for x, bias in iter_operand_pairs(operator)]
    elif operator.is_onnx("Where"):
        condition, if_true, if_false = map(require_present, operator.inputs)
        candidates = [
            (x, 1.0, ScoreTerm(condition, shape, fill.scalar, fill is if_true))
            for x, fill in ((if_true, if_false), (if_false, if_true))
            if isinstance(fill.scalar, float) and fill.scalar <= ABSORBING_BIAS
        ]
    for x, factor, term in candidates:
        with suppress(NoMatchError):
            operators, scale, terms = _match_scores(x, depth + 1)
            require((factor == 1 or not terms) and (not term or x.shape == shape))
            return _Scores(
                [*operators, operator], scale * factor, [*terms, term] if term else terms
            )
    raise NoMatchError


def _match_weighting(softmax: Operator, is_transposed: bool) -> tuple[list[Operator], bool]:
    """Return the operators up to the product with the values, and whether they replace NaN by 0."""
    weights, operators = softmax.output, []
    if zeroes_nan := len(weights.consumers) == 2:
        is_nan, where = sorted(weights.consumers, key=lambda consumer: consumer.op_type)
        require(is_nan.is_onnx("IsNaN") and where.is_onnx("Where"))
        require(where.inputs[::2] == [is_nan.output, weights] and get_operand(where, 1).scalar == 0)
        weights, operators = where.output, [is_nan, where]
    results = list_view_results(weights)
    view = View.from_shape(get_shape(weights))
    leading_axes = range(len(view.axes) - 2)
    expected = (
        view.transpose(*leading_axes, len(leading_axes) + 1, len(leading_axes))
        if is_transposed
        else view
    )
    weights, operators = results[-1], [*operators, *list_producers(results[1:])]
    require(get_shape(weights)[-2:] == expected.shape[-2:])
    require(view.apply(results[1:]) == expected.reshape(*get_shape(weights)))
    consumer = require_present(weights.sole_consumer)
    require(consumer.is_layer("MatMul") and not consumer.attributes)
    require(consumer.inputs[0] is weights)
    return [*operators, consumer], zeroes_nan


def _match_output(
    attended: Value, shape: Sizes, pinned: PinnedSizes
) -> tuple[Operator, list[Value], bool]:
    """Return the Dense after heads of `shape`, the path to the result, and if time is first."""
    batch, head_count, length, head_size = shape
    merging = list_view_results(attended)
    dense = require_present(merging[-1].sole_consumer)
    require(dense.is_layer("Dense") and "activation" not in dense.attributes)
    input_width, width = require_present(dense.layer).weights["kernel"].shape
    # Seen from `[batch, time, heads * head size]`, which is what the layer projects.
    view = View.from_shape((batch, length, head_count, head_size)).transpose(0, 2, 1, 3)
    view = view.reshape(*get_pinned_shape(attended, pinned)).apply(merging[1:], pinned)
    require(input_width == head_count * head_size)
    view, results = view.project(input_width, width), list_view_results(dense.output)
    expected = View.from_shape((batch, length, width))
    for is_time_major in (False, True):
        for count in range(1, len(results) + 1):
            with suppress(NoMatchError, ValueError):
                if view.apply(results[1:count], pinned) == expected:
                    return dense, [*merging[1:], *results[:count]], is_time_major
        expected = expected.transpose(1, 0, 2)
    raise NoMatchError


def _describe_layer(
    heads: dict[str, Heads], dense: Operator, scale: float
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the type, the parameters and the weights of the layer, without its masks."""
    query, key, value = heads.values()
    require(query.params == key.params and not value.params and value.scale == 1)
    require(key.count == value.count)
    weights = {
        f"{name}_{kind}": weight for name, x in heads.items() for kind, weight in x.weights.items()
    }
    input_width, _, key_dim = query.weights["kernel"].shape
    value_dim = value.weights["kernel"].shape[-1]
    weights |= {f"output_{kind}": x for kind, x in require_present(dense.layer).weights.items()}
    weights["output_kernel"] = weights["output_kernel"].reshape(query.count, value_dim, -1)
    has_bias = {name: f"{name}_bias" in weights for name in (*_INPUTS, "output")}
    use_bias = sum(has_bias.values()) > 1
    scale *= query.scale * key.scale
    is_default_scale = math.isclose(scale, key_dim**-0.5, rel_tol=1e-6)
    params = {
        "use_bias": use_bias,
        **{f"use_{name}_bias": x for name, x in has_bias.items() if x != use_bias},
        "score_scale": None if is_default_scale else shorten_float32(scale),
        **query.params,
    }
    if key.count != query.count:
        sizes = {"num_query_heads": query.count, "num_key_value_heads": key.count}
        return "GroupQueryAttention", {"head_dim": key_dim, **sizes, **params}, weights
    width = weights["output_kernel"].shape[-1]
    params["value_dim"] = None if value_dim == key_dim else value_dim
    params["output_shape"] = None if width == input_width else [width]
    return "MultiHeadAttention", {"num_heads": query.count, "key_dim": key_dim, **params}, weights


def _match_heads(
    rewrite: Rewrite,
    paths: Sequence[HeadPath],
    products: Sequence[Operator],
    is_transposed: bool,
    pinned: PinnedSizes,
) -> tuple[Sizes, dict[str, Heads]]:
    """Return the shape `[batch, heads, queries, keys]`, and the projection of each input."""
    batch, heads = None, {}
    for name, path in zip(_INPUTS, paths, strict=True):
        operand_shape = get_pinned_shape(path.output, pinned)
        order = [*range(len(operand_shape))]
        if name == ("query" if is_transposed else "key"):
            order[-2:] = order[:-3:-1]
        leading_sizes = get_pinned_shape(products[name == "value"].output, pinned)[:-2]
        shape = (*leading_sizes, *[operand_shape[axis] for axis in order[-2:]])
        matches = path.iter_matches(rewrite.graph, order, shape, batch, pinned)
        batch, heads[name] = require_present(next(matches, None))
    *score_sizes, query_length, key_length = get_pinned_shape(products[0].output, pinned)
    if is_transposed:
        query_length, key_length = key_length, query_length
    shape = (require_present(batch), heads["query"].count, query_length, key_length)
    require(count_elements(score_sizes) == count_elements(shape[:2]))
    return shape, heads


def recover_attention(rewrite: Rewrite, softmax: Operator) -> None:
    rank = len(get_shape(softmax.output))
    axis = softmax.attributes.get("axis", -1) % rank
    require(rank >= 3 and axis >= rank - 2)
    is_transposed = axis == rank - 2  # The scores are `[..., keys, queries]`.
    scores = _match_scores(get_operand(softmax))
    weighting, zeroes_nan = _match_weighting(softmax, is_transposed)
    products = scores.operators[0], weighting[-1]
    matrix_shape = get_shape(products[0].output)[-2:]
    shapes = [get_shape(softmax.output), *[term.shape for term in scores.terms]]
    require(all(shape[-2:] == matrix_shape for shape in shapes))
    operands = [*products[0].inputs[:: -1 if is_transposed else 1], products[1].inputs[1]]
    paths = [HeadPath(require_present(operand)) for operand in operands]
    operators = [*scores.operators, softmax, *weighting]
    operators += [operator for path in paths for operator in path.operators]
    pinned = find_pinned_sizes(operators)
    shape, heads = _match_heads(rewrite, paths, products, is_transposed, pinned)
    attended_shape = (*shape[:3], heads["value"].weights["kernel"].shape[-1])
    dense, results, is_time_major = _match_output(products[1].output, attended_shape, pinned)

    terms = [x._replace(shape=pin_sizes((*x.shape[:-2], *shape[2:]), pinned)) for x in scores.terms]
    require(all(len(term.shape) != 4 or term.shape == shape for term in terms))
    masks = MaskMatcher(rewrite, shape, is_transposed, pinned).match_terms(terms, zeroes_nan)
    type_name, params, weights = _describe_layer(heads, dense, scores.scale)
    sources = {(x.source, x.is_time_major): x.source for x in heads.values()}
    for source, is_transposed in sources:
        if is_transposed:
            sources[source, True] = rewrite.add_layer("Transpose", source, _SWAP_LEADING_AXES)
    inputs = {name: sources[x.source, x.is_time_major] for name, x in heads.items()}
    if inputs["key"] is inputs["value"]:
        del inputs["key"]
    scope = find_common_scope([*[path.dense for path in paths], dense])
    y = rewrite.add_layer(type_name, inputs | masks.inputs, params | masks.params, weights, scope)
    if is_time_major:
        y = rewrite.add_layer("Transpose", y, _SWAP_LEADING_AXES)
    rewrite.commit({results[-1]: y}, [*operators, *list_producers(results)])
