"""Tensor operators that Keras lacks, or cannot apply to symbolic sizes."""

import ast
import operator

import keras
from keras import layers, ops


def evaluate_sizes(value, sizes):
    """Replace each size expression in `value`, such as "2 * T", with its value."""
    functions = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mult": operator.mul,
        "FloorDiv": operator.floordiv,
        "min": min,
        "max": max,
    }
    if isinstance(value, list | tuple):
        return tuple(evaluate_sizes(item, sizes) for item in value)
    if isinstance(value, str):
        value = ast.parse(value, mode="eval").body
    if isinstance(value, ast.BinOp):
        operands = evaluate_sizes([value.left, value.right], sizes)
        return functions[type(value.op).__name__](*operands)
    if isinstance(value, ast.Call):
        return functions[value.func.id](*evaluate_sizes(value.args, sizes))
    if isinstance(value, ast.UnaryOp):
        return -evaluate_sizes(value.operand, sizes)
    if isinstance(value, ast.Name):
        return sizes[value.id]
    return value.value if isinstance(value, ast.Constant) else value


@keras.saving.register_keras_serializable("haibal")
class FunctionLayer(layers.Layer):
    """Calls `function(inputs[0], *arguments, **options)`.

    A string in `arguments` is a size expression. `sizes` gives the input index and
    the axis of each name in it.
    """

    def __init__(
        self,
        function,
        arguments,
        output_shape,
        output_dtype="float32",
        options=None,
        sizes=None,
        has_operand=True,
        **kwargs,
    ):
        super().__init__(**kwargs)
        if isinstance(function, str):
            registered = keras.saving.get_registered_object(f"haibal>{function}")
            function = registered or getattr(ops, function)
        self.function = function
        self.settings = {
            "arguments": arguments,
            "output_shape": output_shape,
            "output_dtype": output_dtype,
            "options": options or {},
            "sizes": sizes or {},
            "has_operand": has_operand,
        }

    def call(self, inputs):
        settings = self.settings
        axes = settings["sizes"].items()
        sizes = {name: ops.shape(inputs[index])[axis] for name, (index, axis) in axes}
        operands = inputs[:1] if settings["has_operand"] else []
        arguments = evaluate_sizes(settings["arguments"], sizes)
        return self.function(*operands, *arguments, **settings["options"])

    def compute_mask(self, inputs, mask):
        return None  # The model passes masks explicitly.

    def compute_output_spec(self, inputs):
        shape, dtype = self.settings["output_shape"], self.settings["output_dtype"]
        return keras.KerasTensor(tuple(shape), dtype)

    def get_config(self):
        config = {"name": self.name, "dtype": self.dtype_policy.name}
        return config | {"function": self.function.__name__, **self.settings}


def build_step_model(function, batch_shape, dtype="float32"):
    """Trace `function` into a model. Unlike a Lambda, it is saved without bytecode."""
    step = keras.Input(batch_shape=batch_shape, dtype=dtype)
    return keras.Model(step, function(step))


@keras.saving.register_keras_serializable("haibal")
def inline_constant(value, shape=(), dtype="float32"):
    return ops.cast(ops.array(value, dtype) + ops.zeros(shape, dtype), dtype)


@keras.saving.register_keras_serializable("haibal")
def pad_axes(x, padding, mode):
    """Pad with the edge element, or for mode="wrap" with the opposite end."""
    for axis, (before, after) in enumerate(padding):
        size = ops.shape(x)[axis]
        indices = ops.arange(-before, size + after)
        indices = indices % size if mode == "wrap" else ops.clip(indices, 0, size - 1)
        x = ops.take(x, indices, axis=axis)
    return x
