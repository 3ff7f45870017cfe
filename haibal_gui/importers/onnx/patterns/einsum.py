"""Einsum operators that are Dense layers or the matrix products of an attention, as in Keras."""

import math

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.rearranging import add_transpose
from haibal_gui.importers.onnx.rewriting import (
    Rewrite,
    get_shape,
    get_weight,
    require,
    require_present,
)

_MAX_SOFTMAX_DISTANCE = 6


def _parse_equation(einsum: Operator) -> tuple[str, str, str]:
    """Return the labels of two inputs and of the output. Decline for an ellipsis or a diagonal."""
    inputs, output = einsum.attributes["equation"].replace(" ", "").split("->")
    left, right = inputs.split(",")
    require(all(x.isalpha() and len(set(x)) == len(x) for x in (left, right, output)))
    return left, right, output


def recover_einsum_dense(rewrite: Rewrite, einsum: Operator) -> None:
    """Recover the contraction of trailing axes with a kernel."""
    (labels, kernel_labels, output_labels), y = _parse_equation(einsum), einsum.output
    x, kernel = require_present(einsum.inputs[0]), get_weight(einsum.inputs[1])
    count = len({*labels} & {*kernel_labels})
    require(0 < count < len(labels) and labels[-count:] == kernel_labels[:count])
    require(output_labels == labels[:-count] + kernel_labels[count:])
    require(get_shape(x)[-count:] == kernel.shape[:count])
    features = kernel.shape[count:]
    weights = {"kernel": kernel.reshape(-1, math.prod(features))}
    leading_sizes = get_shape(x)[1:-count]

    def reshape_features(value: Value, sizes: tuple[int, ...]) -> Value:
        if get_shape(value)[1:] == (*leading_sizes, *sizes):
            return value
        return rewrite.add_layer("Reshape", value, {"target_shape": [*leading_sizes, *sizes]})

    params = {"units": math.prod(features), "use_bias": False}
    x = reshape_features(x, weights["kernel"].shape[:1])
    result = rewrite.add_layer("Dense", x, params, weights)
    rewrite.commit({y: reshape_features(result, features)}, [einsum])


def _is_before_softmax(value: Value) -> bool:
    for _ in range(_MAX_SOFTMAX_DISTANCE):
        if (consumer := value.sole_consumer) is None:
            return False
        if consumer.is_onnx("Softmax"):
            return True
        value = consumer.output
    return False


def expose_attention_product(rewrite: Rewrite, einsum: Operator) -> None:
    """Write an Einsum before or after a softmax as a MatMul of transposed tensors."""
    *input_labels, output = _parse_equation(einsum)
    operands = [*zip(map(require_present, einsum.inputs), input_labels, strict=True)]
    is_weights = [bool(x.producer and x.producer.is_onnx("Softmax")) for x, _ in operands]
    require(any(is_weights) or _is_before_softmax(einsum.output))
    is_swapped = is_weights[1] if any(is_weights) else output[-1] in input_labels[0]
    (left, left_labels), (right, right_labels) = operands[::-1] if is_swapped else operands
    batch = [label for label in output if label in left_labels and label in right_labels]
    (row,), (column,) = {*left_labels} - {*right_labels}, {*right_labels} - {*left_labels}
    (inner,) = {*left_labels, *right_labels} - {*output}
    inputs = {
        "input": add_transpose(rewrite, left, [*map(left_labels.index, [*batch, row, inner])]),
        "other": add_transpose(rewrite, right, [*map(right_labels.index, [*batch, inner, column])]),
    }
    order = [*map([*batch, row, column].index, output)]
    y = add_transpose(rewrite, rewrite.add_layer("MatMul", inputs), order)
    rewrite.commit({einsum.output: y}, [einsum])
