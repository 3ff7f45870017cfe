"""Convert arrays that Keras stores in another form than the layer's ordinary weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from haibal_gui.serialization.arrays.array_file import Array, ArrayEntry, LazyArray, Shape
from haibal_gui.serialization.arrays.keras_outline import KerasLayer

# "Layer" is the class of a layer in a file that has no architecture.
_CUDNN_CLASS_NAMES = ("CuDNNLSTM", "CuDNNGRU", "Bidirectional", "TimeDistributed", "Layer")
_GRU_GATE_COUNT, _LSTM_GATE_COUNT = 3, 4


def assign_weight_keys(
    prefix: str, layer: KerasLayer, weights: Sequence[LazyArray]
) -> Iterator[tuple[str, LazyArray]]:
    """Yield `weights` as `<prefix><i>`, and those of stacked cells also as `<prefix><cell>/<i>`."""
    if layer.class_name in _CUDNN_CLASS_NAMES and len(weights) in (3, 6):
        directions = (weights[start : start + 3] for start in range(0, len(weights), 3))
        weights = [weight for direction in directions for weight in _convert_cudnn(*direction)]
    yield from ((f"{prefix}{index}", weight) for index, weight in enumerate(weights))
    cells = layer.layers[0].layers if layer.class_name == "RNN" and layer.layers else ()
    cell_keys = [
        f"{prefix}{cell.name}/{index}"
        for cell in cells
        for index in range(3 if cell.config.get("use_bias", True) else 2)
    ]
    if len(cells) > 1 and len(set(cell_keys)) == len(cell_keys) == len(weights):
        yield from zip(cell_keys, weights, strict=True)


def flip_kernel(kernel: LazyArray) -> LazyArray:
    """Reverse the spatial axes: Theano computes a convolution, other backends a correlation."""
    spatial_axes = tuple(range(len(kernel.entry.shape) - 2))
    return _transform_lazily(kernel, lambda values: np.flip(values, spatial_axes))


def merge_lora(
    kernel: LazyArray, factor_a: LazyArray, factor_b: LazyArray, scale: float
) -> LazyArray:
    """Return `kernel + scale * factor_a @ factor_b`, which is what a .keras file stores."""

    def add_update(values: Array) -> Array:
        left, right = (factor.load(None).astype(np.float32) for factor in (factor_a, factor_b))
        merged: Array = values + scale * (left @ right).reshape(values.shape)
        return merged

    return _transform_lazily(kernel, add_update)


def _convert_cudnn(
    kernel: LazyArray, recurrent_kernel: LazyArray, bias: LazyArray
) -> list[LazyArray]:
    """Convert cuDNN weights, recognized by a bias vector of double length. Others are unchanged."""
    match recurrent_kernel.entry.shape, kernel.entry.shape:
        case (units, width), (_, kernel_width) if (
            width == kernel_width
            and width in (_GRU_GATE_COUNT * units, _LSTM_GATE_COUNT * units)
            and width > 0
            and bias.entry.shape == (2 * width,)
        ):
            if width == _LSTM_GATE_COUNT * units:
                bias = _transform_lazily(
                    bias, lambda values: values.reshape(2, -1).sum(0), (width,)
                )
            else:
                bias = _transform_lazily(bias, lambda values: values.reshape(2, -1), (2, width))
            transpose = partial(_transpose_gates, units=units)
            return [
                _transform_lazily(kernel, transpose),
                _transform_lazily(recurrent_kernel, transpose),
                bias,
            ]
    return [kernel, recurrent_kernel, bias]


def _transpose_gates(kernel: Array, units: int) -> Array:
    """cuDNN interprets the elements of each gate's `[inputs, units]` block as `[units, inputs]`."""
    blocks = np.hsplit(kernel, kernel.shape[1] // units)
    return np.hstack([block.reshape(units, -1).T for block in blocks])


def _transform_lazily(
    lazy_array: LazyArray, function: Callable[[Array], Array], shape: Shape | None = None
) -> LazyArray:
    """Return an array that applies `function` on load. `shape` defaults to that of `lazy_array`."""

    def load(_: Shape | None) -> Array:
        values = lazy_array.load(None)
        return np.ascontiguousarray(function(values), values.dtype)

    return LazyArray(
        lazy_array.source, ArrayEntry(shape or lazy_array.entry.shape, lazy_array.entry.dtype), load
    )
