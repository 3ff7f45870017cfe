"""Test cases of the general operators, each with its NumPy reference."""

import numpy as np

SEQ, IMG = [2, 7, 4], [2, 8, 7, 4]


def _pad(input, padding, mode="constant", value=0):
    options = {"constant_values": value} if mode == "constant" else {}
    return np.pad(input, [(0, 0)] * (input.ndim - len(padding)) + padding, mode, **options)


def _find_top_k(input, k, axis=-1, largest=True, dtype="int64"):
    indices = np.argsort(-input if largest else input, axis).take(range(k), axis)
    return [np.take_along_axis(input, indices, axis), indices]


def _select(condition, input=None, other=None, input_value=None, other_value=None):
    return np.where(
        condition,
        float(input_value) if input is None else input,
        float(other_value) if other is None else other,
    )


def _encode_one_hot(input, num_classes, axis=-1):
    return np.moveaxis(input.astype(int)[..., None] == np.arange(num_classes), -1, axis)


OPERATOR_REFERENCES = {
    "AttachMask": lambda input, mask: input,
    "Transpose": lambda input, axes=None: input.transpose(axes),
    "Expand": lambda input, shape: input * np.ones(np.abs(shape)),
    "Tile": lambda input, repeats: np.tile(input, repeats),
    "Stack": lambda axis=0, **inputs: np.stack(list(inputs.values()), axis),
    "Pad": _pad,
    "Roll": lambda input, shift, axis: np.roll(input, shift, axis),
    "Flip": lambda input, axis: np.flip(input, axis),
    "Gather": lambda input, indices, axis=0: np.take(input, indices, axis),
    "GatherElements": lambda input, indices, axis=-1: np.take_along_axis(input, indices, axis),
    "TopK": _find_top_k,
    "ArgMax": lambda input, axis=-1, keepdims=False: input.argmax(axis, keepdims=keepdims),
    "ArgMin": lambda input, axis, dtype: input.argmin(axis),
    "OneHot": _encode_one_hot,
    "Where": _select,
    "Clip": lambda input, min_value=None, max_value=None: input.clip(min_value, max_value),
    "Triangular": lambda input, upper=False, diagonal=0: (np.triu if upper else np.tril)(
        input, diagonal
    ),
    "Einsum": lambda equation, **inputs: np.einsum(equation, *inputs.values()),
    "CumSum": lambda input, axis=-1: input.cumsum(axis),
    "Range": lambda stop, start=0, step=1, dtype="int64": np.arange(start, stop, step, dtype),
    "SizeValue": lambda size: np.array(eval(size)),
    "InlineConstant": lambda value, shape=(), dtype=None: np.array(value, dtype) + np.zeros(shape),
}

# The type, the inputs, the parameters, and the output shapes or a part of the error message.
# fmt: off
OPERATOR_CASES = [
    ("Transpose", SEQ, {"axes": [1, 0, -1]}, [[7, 2, 4]]),
    ("Transpose", SEQ, {}, [[4, 7, 2]]),
    ("Transpose", SEQ, {"axes": [1, 0]}, "has 3 axes"),
    ("Expand", [2, 1, 4], {"shape": [3, -1, 5, 1]}, [[3, 2, 5, 4]]),
    ("Expand", SEQ, {"shape": [5]}, "4 against 5"),
    ("Tile", SEQ, {"repeats": [2, 1]}, [[2, 14, 4]]),
    ("Tile", SEQ, {"repeats": [3, 2, 1, 1]}, [[3, 4, 7, 4]]),
    ("Stack", [SEQ, SEQ, SEQ], {}, [[3, 2, 7, 4]]),
    ("Stack", [SEQ, SEQ], {"axis": -2}, [[2, 7, 2, 4]]),
    ("Stack", [SEQ, [2, 7, 3]], {}, "4 against 3"),
    ("Pad", SEQ, {"padding": [[1, 0], [0, 2], [0, 0]], "value": 1.5}, [[3, 9, 4]]),
    *[("Pad", IMG, {"padding": [[1, 1], [2, 3], [0, 0], [3, 1]], "mode": mode}, [[4, 13, 7, 8]])
      for mode in ("reflect", "edge", "wrap")],
    ("Pad", SEQ, {"padding": [[4, 0]], "mode": "reflect"}, "is only 4"),
    ("Roll", IMG, {"shift": [-3, 9], "axis": [1, 2]}, [IMG]),
    ("Roll", SEQ, {"shift": 1, "axis": 0}, [SEQ]),
    ("Flip", SEQ, {"axis": [0, -1]}, [SEQ]),
    ("Gather", {"input": SEQ, "indices": [3, 5]}, {"axis": 1}, [[2, 3, 5, 4]]),
    ("Gather", {"input": SEQ, "indices": [3]}, {}, [[3, 7, 4]]),
    ("GatherElements", {"input": SEQ, "indices": [2, 3, 1]}, {"axis": 1}, [[2, 3, 4]]),
    ("TopK", SEQ, {"k": 3}, [[2, 7, 3]] * 2),
    ("TopK", SEQ, {"k": 3, "axis": 1, "largest": False, "dtype": "int32"}, [[2, 3, 4]] * 2),
    ("TopK", SEQ, {"k": 5}, "is only 4"),
    ("ArgMax", SEQ, {}, [[2, 7]]),
    ("ArgMax", SEQ, {"axis": 0, "keepdims": True}, [[1, 7, 4]]),
    ("ArgMin", SEQ, {"axis": 1, "dtype": "int32"}, [[2, 4]]),
    ("OneHot", [2, 7], {"num_classes": 3}, [[2, 7, 3]]),
    ("OneHot", [2, 7], {"num_classes": 3, "axis": 0}, [[3, 2, 7]]),
    ("Where", {"condition": [7, 1], "input": SEQ, "other": [4]}, {}, [SEQ]),
    ("Where", {"condition": SEQ, "other": SEQ}, {"input_value": "-inf"}, [SEQ]),
    ("Where", SEQ, {"input_value": 0, "other_value": -100.0}, [SEQ]),
    ("Where", SEQ, {"input_value": 0}, "other is unconnected"),
    ("Clip", SEQ, {"min_value": -1, "max_value": 0.5}, [SEQ]),
    ("Clip", SEQ, {"max_value": 0}, [SEQ]),
    ("Triangular", SEQ, {}, [SEQ]),
    ("Triangular", SEQ, {"upper": True, "diagonal": 1}, [SEQ]),
    ("Einsum", [SEQ, [2, 3, 4]], {"equation": "bid,bjd->ibj"}, [[7, 2, 3]]),
    ("Einsum", [SEQ, [4, 3], [3]], {"equation": "...d,dk,k"}, [[2, 7]]),
    ("Einsum", [SEQ, SEQ], {"equation": "bi,bij->b"}, "does not match"),
    ("AttachMask", {"input": SEQ, "mask": [2, 7]}, {}, [SEQ]),
    ("AttachMask", {"input": SEQ, "mask": [2, 4]}, {}, "7 against 4"),
    ("CumSum", SEQ, {"axis": 0}, [SEQ]),
    ("Range", {}, {"stop": 5}, [[5]]),
    ("Range", {}, {"stop": -2, "start": 5, "step": -3, "dtype": "float32"}, [[3]]),
    ("SizeValue", {}, {"size": "2 * 3"}, [[]]),
    ("InlineConstant", {}, {"value": 1.5}, [[]]),
    ("InlineConstant", {}, {"value": [1, 0], "shape": [3, 1], "dtype": "bool"}, [[3, 2]]),
    ("InlineConstant", {}, {"value": 300, "dtype": "uint8"}, "cannot hold"),
]
# fmt: on
