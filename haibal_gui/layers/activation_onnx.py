"""Keras's named activation functions, in ONNX."""

from collections.abc import Callable

from haibal_gui.core.lowering.onnx_builder import OnnxValue
from haibal_gui.layers.onnx_helpers import split_equally

OnnxActivation = Callable[[OnnxValue], OnnxValue]


def _create_activation(op_type: str, *operands: float, **attributes: float | str) -> OnnxActivation:
    return lambda x: x.graph.add_op(op_type, x, *operands, **attributes)


def _lower_sparse_plus(x: OnnxValue) -> OnnxValue:
    builder = x.graph
    shifted = builder.add_op("Relu", x + 1)
    return builder.add_op("Where", builder.add_op("Less", x, 1), shifted * shifted / 4, x)


def _lower_sparsemax(x: OnnxValue) -> OnnxValue:
    """Lower sparsemax as Keras computes it: the threshold sums the cumulative sums."""
    builder = x.graph
    sorted_values = builder.add_multi_output_op(2, "TopK", x, builder.add_op("Shape", x, start=-1))[
        0
    ]
    sums = builder.add_op("CumSum", sorted_values, builder.get_size(-1))
    counts = builder.add_op(
        "CumSum",
        builder.add_op("Expand", builder.add_constant([1], ()), builder.add_op("Shape", x)),
        builder.get_size(-1),
    )
    support = builder.add_op("Greater", sorted_values, (sums - 1) / counts).cast(x.dtype)
    threshold = ((sums * support).reduce("Sum", [-1]) - 1) / support.reduce("Sum", [-1])
    return builder.add_op("Relu", x - threshold)


def _lower_glu(x: OnnxValue) -> OnnxValue:
    value, gate = split_equally(x, 2, -1)
    return value * _sigmoid(gate)


_sigmoid, _softplus, _tanh = (
    _create_activation("Sigmoid"),
    _create_activation("Softplus"),
    _create_activation("Tanh"),
)

ONNX_ACTIVATIONS: dict[str, OnnxActivation] = {
    "linear": lambda x: x,
    "relu": _create_activation("Relu"),
    "gelu": _create_activation("Gelu"),
    "gelu_tanh": _create_activation("Gelu", approximate="tanh"),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "softmax": _create_activation("Softmax"),
    "celu": _create_activation("Elu"),  # celu equals elu at Keras's alpha of 1.
    "elu": _create_activation("Elu"),
    "exponential": _create_activation("Exp"),
    "glu": _lower_glu,
    "hard_shrink": _create_activation("Shrink", lambd=0.5),
    "hard_sigmoid": _create_activation("HardSigmoid", alpha=1 / 6),
    "hard_sigmoid_keras2": _create_activation("HardSigmoid", alpha=0.2),
    "leaky_relu_pytorch": _create_activation("LeakyRelu", alpha=0.01),
    "hard_silu": _create_activation("HardSwish"),
    "hard_swish": _create_activation("HardSwish"),
    "hard_tanh": _create_activation("Clip", -1, 1),
    "leaky_relu": _create_activation("LeakyRelu", alpha=0.2),
    "log_sigmoid": lambda x: -_softplus(-x),
    "log_softmax": _create_activation("LogSoftmax"),
    "mish": lambda x: x * _tanh(_softplus(x)),
    "relu6": _create_activation("Clip", 0, 6),
    "selu": _create_activation("Selu"),
    "soft_shrink": _create_activation("Shrink", lambd=0.5, bias=0.5),
    "softplus": _softplus,
    "softsign": _create_activation("Softsign"),
    "sparse_plus": _lower_sparse_plus,
    "sparse_sigmoid": _create_activation("HardSigmoid", alpha=0.5),
    "sparsemax": _lower_sparsemax,
    "squareplus": lambda x: (x + x.graph.add_op("Sqrt", x * x + 4)) / 2,
    "swish": lambda x: x * _sigmoid(x),
    "tanh_shrink": lambda x: x - _tanh(x),
}
