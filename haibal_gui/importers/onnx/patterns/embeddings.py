"""Position embeddings and biases, class tokens and constant indices."""

from contextlib import suppress
from itertools import product

import numpy as np

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.evaluation import create_evaluators
from haibal_gui.importers.onnx.patterns.regions import is_data_dependent, iter_operand_pairs
from haibal_gui.importers.onnx.patterns.views import (
    View,
    list_producers,
    list_view_results,
    list_view_sources,
)
from haibal_gui.importers.onnx.rewriting import (
    MATCH_ERRORS,
    Rewrite,
    get_operand,
    get_producer,
    get_shape,
    get_weight,
    require,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers.attention.position_tables import load_table_function
from haibal_gui.layers.onnx_op.shape_rules import Sizes, iter_slices

_MAX_DISTANCES = (128, 64, 256)  # The values of `max_distance` that are tried.


def _match_position_table(graph: OperatorGraph, rows: Value, shape: Sizes) -> StoredArray:
    """Return the table whose leading rows are `rows`, which is added to a sequence of `shape`."""
    _, length, width = shape
    require(get_shape(rows)[-1] == width)
    if rows.is_constant:
        require(get_shape(rows) in ((length, width), (1, length, width)) and length != 1)
        return get_weight(rows).reshape(-1, int(width))
    lookup = get_producer(rows, "Gather", "Slice")
    if lookup.is_onnx("Slice"):
        table = get_weight(lookup.inputs[0])
        expected_slice = (len(table.shape) - 2, None, length, 1)
        require([*iter_slices(lookup.create_rule_context())] == [expected_slice])
        return table.reshape(*table.shape[-2:])
    positions = get_operand(lookup, 1)
    require(lookup.attributes.get("axis", 0) == 0 and not is_data_dependent(positions))
    for evaluator in create_evaluators(graph, rows, [length], {}):
        require(np.all(evaluator.evaluate(positions) == np.arange(evaluator.resolve_size(length))))
    return get_weight(lookup.inputs[0], 2)


def recover_position_embedding(rewrite: Rewrite, add: Operator) -> None:
    for x, rows in iter_operand_pairs(add):
        with suppress(*MATCH_ERRORS):
            require(x.shape == add.output.shape and not x.is_constant)
            table = _match_position_table(rewrite.graph, rows, get_shape(x))
            params, weights = {"max_length": table.shape[0]}, {"embeddings": table}
            scope = rows.producer.scope if rows.producer else None
            y = rewrite.add_layer("PositionEmbedding", x, params, weights, scope)
            rewrite.commit({add.output: y}, filter(None, [add, rows.producer]))
            return


def recover_relative_position_bias(rewrite: Rewrite, gather: Operator) -> None:
    """Recover T5's lookup of a bias for each head, by the bucket of the key's offset."""
    table, buckets = get_weight(gather.inputs[0], 2), get_operand(gather, 1)
    (bucket_count, head_count), lengths = table.shape, get_shape(buckets)
    require(
        len(lengths) == 2 and not gather.attributes.get("axis") and not is_data_dependent(buckets)
    )
    results = list_view_results(gather.output)
    results = results[: [value.rank for value in results].index(4) + 1]
    view = View.from_shape(get_shape(gather.output))
    require(view.apply(results[1:]) == view.transpose(2, 0, 1).reshape(1, head_count, *lengths))
    *_, evaluator = create_evaluators(rewrite.graph, buckets, lengths, {}, 2 * _MAX_DISTANCES[-1])
    actual = evaluator.evaluate(buckets)
    offsets = np.arange(actual.shape[1]) - np.arange(actual.shape[0])[:, None]
    # The layer reads only the lengths, so any input of the model that has them will do.
    sequences = {
        value.shape[1]: value
        for value in rewrite.graph.inputs[::-1]
        if value.shape and len(value.shape) > 1
    }
    inputs = {"query": sequences[lengths[0]], "key": sequences[lengths[1]]}
    for limit, is_bidirectional in product(_MAX_DISTANCES, (True, False)):
        expected = load_table_function("compute_position_buckets")(
            bucket_count, limit, is_bidirectional
        )
        if np.array_equal(actual, np.array(expected)[np.clip(offsets, -limit, limit) + limit]):
            params = {
                "num_heads": head_count,
                "num_buckets": bucket_count,
                "max_distance": limit,
                "bidirectional": is_bidirectional,
            }
            y = rewrite.add_layer("RelativePositionBias", inputs, params, {"embeddings": table})
            rewrite.commit({results[-1]: y}, list_producers(results))
            return


def recover_class_token(rewrite: Rewrite, concat: Operator) -> None:
    tokens, x = get_operand(concat, 0), get_operand(concat, 1)
    batch, _, width = get_shape(x)
    require(len(concat.inputs) == 2 and concat.attributes["axis"] in (1, -2))
    require(tokens.shape == (batch, 1, width))
    token = get_weight(tokens if tokens.is_constant else get_producer(tokens, "Expand").inputs[0])
    require(token.shape[-1] == width)
    y = rewrite.add_layer("ClassToken", x, None, {"token": token.reshape(int(width))})
    rewrite.commit({concat.output: y}, [concat])


def recover_constant_indices(rewrite: Rewrite, gather: Operator) -> None:
    """Replace indices that are selected from a table of one number, such as default token types."""
    indices = get_operand(gather, 1)
    table = list_view_sources(indices)[0]
    if table.producer and table.producer.is_onnx("GatherElements"):
        table = list_view_sources(get_operand(table.producer))[0]
    require(not indices.is_constant and not table.is_symbolic)
    (index,) = set(table.elements or ())
    params = {"value": index, "shape": get_shape(indices), "dtype": indices.dtype}
    rewrite.commit({indices: rewrite.add_layer("InlineConstant", None, params)})
