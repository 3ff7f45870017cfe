"""Keras's named activation functions, in generated code."""

from haibal_gui.core.lowering.source_expr import Call, LambdaExpr, Name, SourceExpr, build_call

# The generated script defines these functions itself.
_NOT_IN_KERAS = ("gelu_tanh", "hard_sigmoid_keras2", "leaky_relu_pytorch")
_NOT_IN_TORCH = ("hard_sigmoid_keras2", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus")
_TORCH_FUNCTIONS = {
    "sigmoid": "torch.sigmoid",
    "tanh": "torch.tanh",
    "exponential": "torch.exp",
    "swish": "F.silu",
    "hard_silu": "F.hardswish",
    "gelu_tanh": "F.gelu",
    "leaky_relu_pytorch": "F.leaky_relu",
    **{name: name for name in _NOT_IN_TORCH},
    **{name: f"F.{name}" for name in ("leaky_relu", "log_softmax")},
}
_TORCH_OPTIONS: dict[str, dict[str, object]] = {
    "gelu_tanh": {"approximate": "tanh"},
    "leaky_relu": {"negative_slope": 0.2},
}
AXIS_ACTIVATIONS = ("softmax", "log_softmax", "glu", "sparsemax")


def emit_keras_activation(name: str) -> str | SourceExpr:
    """Return the `activation` argument of a Keras layer for the activation `name`."""
    return Name(str(name)) if name in _NOT_IN_KERAS else name


def apply_torch_activation(name: str, x: SourceExpr, axis: int = -1) -> SourceExpr:
    """Return the PyTorch expression that applies the activation `name` to `x`."""
    if name == "linear":
        return x
    options = {"dim": axis} if name in AXIS_ACTIVATIONS else _TORCH_OPTIONS.get(name, {})
    return build_call(_TORCH_FUNCTIONS.get(name, f"F.{name.replace('_', '')}"), x, **options)


def emit_torch_activation(name: str) -> SourceExpr:
    """Return the activation `name` as a callable PyTorch expression."""
    applied = apply_torch_activation(name, Name("t"))
    if isinstance(applied, Call) and applied.arguments.items == (Name("t"),):
        return applied.function
    return LambdaExpr("t", applied)
