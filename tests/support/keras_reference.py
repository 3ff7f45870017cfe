"""Run a layer test case in Keras, as the reference implementation."""

import os

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "numpy")

CALL_OPTIONS = ("use_causal_mask", "return_attention_scores")


def get_keras_class(layer_type):
    """Return the Keras layer class named `layer_type`, or None."""
    candidate = getattr(pytest.importorskip("keras").layers, layer_type, None)
    return candidate if isinstance(candidate, type) else None


def build_keras_layer(layer_type, params):
    return get_keras_class(layer_type)(
        **{
            name: build_keras_layer(value["type"], value["params"])
            if name.endswith("layer")
            else value
            for name, value in params.items()
            if name not in CALL_OPTIONS
        }
    )


def call_keras_layer(layer, params, arrays):
    """Return the outputs of `layer`. `arrays` has an array or a list of arrays for each port."""
    options = {name: params[name] for name in CALL_OPTIONS if name in params}
    if type(layer).__name__ in ("Attention", "AdditiveAttention"):
        arrays = {"inputs": [arrays[port] for port in ("query", "value", "key") if port in arrays]}
    first, *others = arrays
    result = layer(arrays[first], **{port: arrays[port] for port in others}, **options)
    return list(result) if isinstance(result, list | tuple) else [result]


def compute_keras_shapes(layer_type, params, inputs):
    """Return the output shapes and weight shapes that Keras computes."""

    def ones(shape):
        return list(map(ones, shape)) if isinstance(shape[0], list) else np.ones(shape, "float32")

    layer = build_keras_layer(layer_type, params)
    outputs = call_keras_layer(layer, params, {port: ones(shape) for port, shape in inputs.items()})
    return [list(x.shape) for x in outputs], [list(w.shape) for w in layer.weights]
