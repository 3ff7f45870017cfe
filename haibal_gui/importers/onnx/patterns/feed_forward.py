"""Gated feed-forward networks, layer scales, and Dense layers between reshapes."""

from contextlib import suppress

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.regions import find_common_scope, iter_operand_pairs
from haibal_gui.importers.onnx.patterns.views import is_reshape, list_producers, list_view_results
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Rewrite,
    get_operand,
    get_shape,
    get_weight,
    require,
    require_present,
)
from haibal_gui.importers.onnx.translations.weighted import get_axis_weight


def _get_layer(value: Value, type_name: str) -> Operator:
    layer = require_present(value.producer)
    require(layer.is_layer(type_name))
    return layer


def remove_dense_reshapes(rewrite: Rewrite, dense: Operator) -> None:
    """Drop the merging of the leading axes before `dense`, and their restoration after it."""
    before = require_present(get_operand(dense).producer)
    after = require_present(dense.output.sole_consumer)
    require(is_reshape(before) and is_reshape(after))
    x = get_operand(before)
    require(get_shape(x)[:-1] == get_shape(after.output)[:-1])
    y = rewrite.add_layer("Dense", x, dense.attributes, require_present(dense.layer).weights)
    rewrite.commit({after.output: y}, [dense, after])


def fuse_reshaped_bias(rewrite: Rewrite, dense: Operator) -> None:
    """Fuse the constant that is added after reshapes of the output of `dense` into it."""
    results = list_view_results(dense.output)
    reshapes, add = list_producers(results[1:]), require_present(results[-1].sole_consumer)
    require(reshapes and all(map(is_reshape, reshapes)) and add.is_onnx("Add"))
    require(dense.attributes.get("use_bias") is False and "activation" not in dense.attributes)
    bias, shape = get_weight(dict(iter_operand_pairs(add))[results[-1]]), get_shape(add.output)
    require(shape[-len(bias.shape) :] == bias.shape)
    weights = {**require_present(dense.layer).weights, "bias": bias.reshape(-1)}
    y = rewrite.add_layer(
        "Dense", get_operand(dense), {"units": dense.attributes["units"]}, weights
    )
    if len(shape) > 1 and shape[0] == get_shape(y)[0]:
        y = rewrite.add_layer("Reshape", y, {"target_shape": shape[1:]})
    else:
        y = rewrite.add_layer("ReshapeTensor", y, {"shape": shape})
    rewrite.commit({add.output: y}, [dense, *reshapes, add])


def recover_gated_mlp(rewrite: Rewrite, down: Operator) -> None:
    product = _get_layer(get_operand(down), "Multiply")
    factors = [_get_layer(require_present(value), "Dense") for value in product.inputs]
    up, gate = sorted(factors, key=lambda dense: "activation" in dense.attributes)
    require("activation" not in {*up.attributes, *down.attributes} and up.inputs == gate.inputs)
    weights = {
        f"{name}_{kind}": weight
        for name, dense in (("gate", gate), ("up", up), ("down", down))
        for kind, weight in require_present(dense.layer).weights.items()
    }
    (input_width, hidden_dim), units = weights["up_kernel"].shape, down.attributes["units"]
    params = {
        "hidden_dim": hidden_dim,
        "units": None if units == input_width else units,
        "activation": gate.attributes["activation"],
        "use_bias": "up_bias" in weights,
    }
    scope = find_common_scope([gate, up, down])
    y = rewrite.add_layer("GatedMLP", get_operand(up), params, weights, scope)
    rewrite.commit({down.output: y}, [gate, up, product, down])


def recover_layer_scale(rewrite: Rewrite, multiply: Operator) -> None:
    """Recover the multiplication of a layer's output by a stored vector of channel scales."""
    for x, scale in iter_operand_pairs(multiply):
        for axis in (-1, 1) if scale.stored and scale.element_count != 1 else ():
            with suppress(NoMatchError):
                require(require_present(x.producer).layer and len(get_shape(x)) > 1)
                weights = {"scale": get_axis_weight(scale, x, axis)}
                y = rewrite.add_layer("LayerScale", x, {"axis": axis}, weights)
                rewrite.commit({multiply.output: y}, [multiply])
                return
