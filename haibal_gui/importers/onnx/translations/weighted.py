"""Dense and normalization layers, and the fusion of biases and activations into layers."""

import math
from contextlib import suppress
from dataclasses import replace

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Pattern,
    Rewrite,
    get_elements,
    get_operand,
    get_shape,
    get_weight,
    require,
    require_present,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray

_DEFAULT_EPSILON = 1e-5
_BIASED_LAYERS = (
    "Dense",
    *(
        name.format(rank)
        for name in ("Conv{}D", "Conv{}DTranspose", "DepthwiseConv{}D")
        for rank in (1, 2, 3)
    ),
)
# These are not element-wise, so they depend on the layer's data format.
_AXIS_ACTIVATIONS = ("softmax", "log_softmax")


def get_axis_weight(value: Value | None, target: Value, axis: int) -> StoredArray:
    """Return the constant `value` as a vector. Decline unless it spans just `axis` of `target`."""
    weight, shape = get_weight(value), get_shape(target)
    padded_shape = (1,) * (len(shape) - len(weight.shape)) + weight.shape
    expected = [size if index == axis % len(shape) else 1 for index, size in enumerate(shape)]
    require(list(padded_shape) == expected)
    return weight.reshape(-1)


def _add_dense(rewrite: Rewrite, x: Value, kernel: StoredArray, bias: StoredArray | None) -> Value:
    params = {"units": kernel.shape[1], "use_bias": bias is not None}
    return rewrite.add_layer("Dense", x, params, {"kernel": kernel, "bias": bias})


def translate_matmul(rewrite: Rewrite, operator: Operator) -> Value:
    x, other = get_operand(operator, 0), get_operand(operator, 1)
    with suppress(NoMatchError):
        return _add_dense(rewrite, x, get_weight(other, 2), None)
    return rewrite.add_layer("MatMul", {"input": x, "other": other})


def translate_gemm(rewrite: Rewrite, operator: Operator) -> Value:
    x, other, addend = get_operand(operator, 0), get_operand(operator, 1), operator.get_input(2)
    get_attribute = operator.attributes.get
    require(get_attribute("alpha", 1) == 1 and (not addend or get_attribute("beta", 1) == 1))
    transposes = {f"transpose_{x.lower()}": bool(get_attribute(f"trans{x}")) for x in "AB"}
    with suppress(NoMatchError):
        require(not transposes["transpose_a"])
        kernel = get_weight(other, 2)
        bias = get_axis_weight(addend, operator.output, 1) if addend else None
        return _add_dense(
            rewrite, x, kernel.transpose() if get_attribute("transB") else kernel, bias
        )
    y = rewrite.add_layer("MatMul", {"input": x, "other": other}, transposes)
    if addend is None:
        return y
    return rewrite.add_layer("Arithmetic", {"input": y, "other": addend}, {"operation": "add"})


def _get_weights(operator: Operator, *names: str) -> dict[str, StoredArray]:
    """Return the inputs after the first as weights, under `names`."""
    pairs = zip(names, operator.inputs[1:], strict=False)
    return {name: get_weight(value) for name, value in pairs if value}


def _get_epsilon(operator: Operator) -> object:
    return operator.attributes.get("epsilon", _DEFAULT_EPSILON)


def _list_trailing_axes(operator: Operator) -> int | list[int]:
    """Return the axes from the attribute `axis` to the last."""
    rank = len(get_shape(operator.inputs[0]))
    axes = [*range(operator.attributes.get("axis", -1) % (rank or 1) - rank, 0)]
    return -1 if axes == [-1] else axes


def translate_batch_normalization(rewrite: Rewrite, operator: Operator) -> Value:
    attributes = operator.attributes
    require(len(operator.outputs) == 1 and not attributes.get("training_mode"))
    params = {
        "axis": 1,
        "epsilon": _get_epsilon(operator),
        "momentum": attributes.get("momentum", 0.9),
    }
    weights = _get_weights(operator, "gamma", "beta", "moving_mean", "moving_variance")
    return rewrite.add_layer("BatchNormalization", get_operand(operator), params, weights)


def translate_layer_normalization(rewrite: Rewrite, operator: Operator) -> Value:
    weights = _get_weights(operator, "gamma", "beta")
    params = {
        "axis": _list_trailing_axes(operator),
        "epsilon": _get_epsilon(operator),
        "center": "beta" in weights,
    }
    return rewrite.add_layer("LayerNormalization", get_operand(operator), params, weights)


def translate_rms_normalization(rewrite: Rewrite, operator: Operator) -> Value:
    params = {"axis": _list_trailing_axes(operator), "epsilon": _get_epsilon(operator)}
    weights = _get_weights(operator, "scale")
    return rewrite.add_layer("RMSNormalization", get_operand(operator), params, weights)


def translate_group_normalization(rewrite: Rewrite, operator: Operator) -> Value:
    """InstanceNormalization has one group for each channel."""
    weights = _get_weights(operator, "gamma", "beta")
    groups = operator.attributes.get(
        "num_groups", math.prod(get_weight(operator.get_input(1)).shape)
    )
    params = {"groups": groups, "axis": 1, "epsilon": _get_epsilon(operator)}
    return rewrite.add_layer("GroupNormalization", get_operand(operator), params, weights)


def translate_prelu(rewrite: Rewrite, operator: Operator) -> Value:
    x, slope = get_operand(operator), get_weight(operator.get_input(1))
    sizes = (1,) * (len(get_shape(x)) - len(slope.shape)) + slope.shape
    require(len(sizes) > 1 and sizes[0] == 1)
    shared_axes = [axis for axis, size in enumerate(sizes) if axis and size == 1]
    params = {"shared_axes": shared_axes or None}
    return rewrite.add_layer("PReLU", x, params, {"alpha": slope.reshape(*sizes[1:])})


def fuse_bias(rewrite: Rewrite, operator: Operator) -> None:
    """Fuse the addition of a constant vector into the layer `operator`, which has no bias."""
    add = require_present(operator.output.sole_consumer)
    require(add.is_onnx("Add") and "activation" not in operator.attributes)
    require(operator.attributes.get("use_bias") is False)
    (addend,) = (value for value in add.inputs if value is not operator.output)
    bias = get_axis_weight(addend, operator.output, -1 if operator.is_layer("Dense") else 1)
    weights = {**require_present(operator.layer).weights, "bias": bias}
    params = {**operator.attributes, "use_bias": True}
    y = rewrite.add_layer(operator.op_type, get_operand(operator), params, weights)
    rewrite.commit({add.output: y}, [operator, add])


def fuse_scale(rewrite: Rewrite, operator: Operator) -> None:
    """Make the Mul and Add after a BatchNormalization its gamma and beta, if those are 1 and 0.

    Caffe has a separate Scale layer for them.
    """
    gamma, beta = (set(get_elements(operator.get_input(index))) for index in (1, 2))
    require(gamma == {1} and beta == {0})
    replaced, inputs = [operator], [*operator.inputs]
    for index, op_type in enumerate(("Mul", "Add"), 1):
        x = replaced[-1].output
        consumer = require_present(x.sole_consumer)
        require(consumer.is_onnx(op_type))
        (constant,) = (value for value in consumer.inputs if value is not x)
        weight = get_axis_weight(constant, x, 1)
        inputs[index] = Value("", "float32", weight.shape, stored=weight)
        replaced.append(consumer)
    y = translate_batch_normalization(rewrite, replace(operator, inputs=inputs))
    rewrite.commit({replaced[-1].output: y}, replaced)


def fuse_activation(rewrite: Rewrite, operator: Operator) -> None:
    """Fuse the Activation that follows the layer `operator` into it."""
    consumer = require_present(operator.output.sole_consumer)
    require(consumer.is_layer("Activation") and "activation" not in operator.attributes)
    activation = consumer.attributes["activation"]
    require(operator.is_layer("Dense") or activation not in _AXIS_ACTIVATIONS)
    params = {**operator.attributes, "activation": activation}
    weights = require_present(operator.layer).weights
    y = rewrite.add_layer(operator.op_type, get_operand(operator), params, weights)
    rewrite.commit({consumer.output: y}, [operator, consumer])


BIAS_FUSION = Pattern(_BIASED_LAYERS, fuse_bias, matches_layers=True)
SCALE_FUSION = Pattern(("BatchNormalization",), fuse_scale)
ACTIVATION_FUSION = Pattern(_BIASED_LAYERS, fuse_activation, matches_layers=True)
TRANSLATIONS = {
    "BatchNormalization": translate_batch_normalization,
    "Gemm": translate_gemm,
    "GroupNormalization": translate_group_normalization,
    "InstanceNormalization": translate_group_normalization,
    "LayerNormalization": translate_layer_normalization,
    "MatMul": translate_matmul,
    "PRelu": translate_prelu,
    "RMSNormalization": translate_rms_normalization,
}
