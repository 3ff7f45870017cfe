"""Every layer's values, run and exported: against Keras, or numpy and PyTorch where it has none."""

import math

import numpy as np
import pytest

from haibal_gui.core.layer.base import Layer
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.bases import ACTIVATIONS
from haibal_gui.layers.ops import elementwise
from haibal_gui.layers.reshaping.resampling import INTERPOLATIONS
from tests.support.keras_reference import get_keras_class
from tests.support.layer_cases import (
    CASES,
    CHANNELS_FIRST,
    CROSS_ATTENTION_INPUTS,
    HEADS,
    IMG,
    SELF_ATTENTION_INPUTS,
    SEQ,
    SINGLE_HEAD_INPUTS,
    VOL,
    create_layer_spec,
)
from tests.support.onnx_harness import LayerHarness
from tests.support.operator_cases import OPERATOR_REFERENCES
from tests.support.spatial_cases import compute_in_pytorch, has_pytorch_reference
from tests.support.transformer_cases import TRANSFORMER_REFERENCES

NOT_COMPUTED = ("Input", "Note", "Frame", "Placeholder", "OnnxOp")  # tests/importers/onnx.


def _compute_sinusoids(steps, width):
    return np.array(
        [
            [
                (math.cos if i % 2 else math.sin)(t / 1e4 ** (i // 2 * 2 / width))
                for i in range(width)
            ]
            for t in range(steps)
        ]
    )


def _add_positions(input, kind="learned", embeddings=None, **_):
    return input + (
        _compute_sinusoids(*input.shape[1:]) if embeddings is None else embeddings[: len(input[0])]
    )


def _compute_arithmetic(input, operation, other=None, constant=None, constant_first=False):
    operands = [input, constant if other is None else other]
    with np.errstate(divide="ignore"):
        return getattr(np, operation)(*operands[:: -1 if constant_first else 1])


def _compute_math(input, function):
    overrides = {"rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf)}
    return (overrides.get(function) or getattr(np, function))(input)


def _compute_reduction(input, operation, axis=None, keepdims=False):
    return getattr(np, operation)(input, tuple(np.ravel(axis)) if axis else None, keepdims=keepdims)


# The layers that Keras lacks, as functions of their inputs, parameters and weights.
NUMPY_REFERENCES = {
    **OPERATOR_REFERENCES,
    **TRANSFORMER_REFERENCES,
    "Output": lambda input: input,
    "ThresholdedReLU": lambda input, theta=1: input * (input > theta),
    "Constant": lambda value, shape: value,
    "PositionEmbedding": _add_positions,
    "ClassToken": lambda input, token: np.insert(input, 0, token, axis=1),
    "Split": lambda input, axis=-1, sizes=None: np.split(
        input, np.cumsum(sizes)[:-1] if sizes else 2, axis
    ),
    "Slice": lambda input, index: eval(f"x[{index}]", {"x": input}),
    "Arithmetic": _compute_arithmetic,
    "Math": _compute_math,
    "Cast": lambda input, dtype: input.astype(dtype),
    "MatMul": lambda input, other, transpose_b=False: input @ (other.mT if transpose_b else other),
    "Reduce": _compute_reduction,
    "ExpandDims": lambda input, axis: np.expand_dims(input, axis),
    "ReshapeTensor": lambda input, shape: input.reshape(shape),
    "Augmentation": lambda input, **_: input,
    "Squeeze": lambda input, axis: np.squeeze(input, axis),
}


def _compute_in_torch(harness):
    """Numeric padding, which is PyTorch's."""
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(harness.arrays["input"]).movedim(-1, 1)
    params, rank, functional = harness.params, x.ndim - 2, torch.nn.functional
    options = {"stride": params["strides"], "padding": params["padding"]}
    if "Pooling" in harness.kind:
        pool = getattr(functional, f"{'max' if 'Max' in harness.kind else 'avg'}_pool{rank}d")
        return [pool(x, params["pool_size"], **options).movedim(1, -1).numpy()]
    kernel, bias = map(torch.from_numpy, harness.weights.values())
    if transposed := "Transpose" in harness.kind:
        options["output_padding"] = params["output_padding"]
    convolve = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")
    y = convolve(x, kernel.permute(-1, -2, *range(rank)), bias, **options)
    return [y.movedim(1, -1).numpy()]


def check_layer(directory, layer_type, params, inputs, masked=()):
    if not isinstance(inputs, dict):
        inputs = {next(iter(LAYER_REGISTRY[layer_type].ports)): inputs}
    harness = LayerHarness(layer_type, params, inputs, masked)
    if layer_type in NUMPY_REFERENCES:
        with np.errstate(invalid="ignore"):
            expected = NUMPY_REFERENCES[layer_type](**harness.arrays, **params, **harness.weights)
        expected = expected if isinstance(expected, list) else [expected]
    elif has_pytorch_reference(layer_type, params):
        expected = [compute_in_pytorch(layer_type, params, harness.arrays["input"])]
    elif "Padding" not in layer_type and not isinstance(params.get("padding", ""), str):
        expected = _compute_in_torch(harness)
    else:
        assert get_keras_class(layer_type), f"{layer_type} has no reference implementation."
        expected = harness.compute_in_keras()
    harness.assert_outputs(expected, directory)


def test_every_layer_has_a_lowering():
    missing = [name for name, kind in LAYER_REGISTRY.items() if kind.to_onnx is Layer.to_onnx]
    assert sorted(missing) == ["Frame", "Input", "Note"]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=case.id, marks=[pytest.mark.reference] * (case.type not in NUMPY_REFERENCES)
        )
        for case in CASES
        if not case.expected_error and case.type not in (*NOT_COMPUTED, "DefineWeights")
    ],
)
def test_layer_case_matches_reference(case, tmp_path):
    check_layer(tmp_path, case.type, case.params, case.inputs)


@pytest.mark.reference
@pytest.mark.parametrize(
    "name", sorted(set(ACTIVATIONS) - {"gelu_tanh", "hard_sigmoid_keras2", "leaky_relu_pytorch"})
)
def test_activations(name, tmp_path):
    check_layer(tmp_path, "Activation", {"activation": name}, SEQ)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
        ("hard_sigmoid_keras2", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
        ("leaky_relu_pytorch", lambda x: np.maximum(x, 0.01 * x)),
    ],
)
def test_activations_missing_from_keras_match_formula(name, formula, tmp_path):
    harness = LayerHarness("Activation", {"activation": name}, {"input": SEQ})
    harness.assert_outputs([formula(harness.arrays["input"])], tmp_path)


@pytest.mark.parametrize(
    "operation",
    [
        *elementwise.NUMERIC_OPERATIONS,
        *elementwise.COMPARISON_OPERATIONS,
        *elementwise.LOGICAL_OPERATIONS,
    ],
)
def test_arithmetic(operation, tmp_path):
    check_layer(tmp_path, "Arithmetic", {"operation": operation, "constant": [0, 1, 2, -1]}, SEQ)


@pytest.mark.parametrize("function", LAYER_REGISTRY["Math"].params["function"].choices)
def test_math(function, tmp_path):
    check_layer(tmp_path, "Math", {"function": function}, SEQ)


@pytest.mark.parametrize("operation", LAYER_REGISTRY["Reduce"].params["operation"].choices)
def test_reductions(operation, tmp_path):
    check_layer(tmp_path, "Reduce", {"operation": operation, "axis": -1}, SEQ)


SEQUENCES = {"units": 3, "return_sequences": True, "return_state": True}
SCORES = {"return_attention_scores": True}
MERGE_INPUTS = ("inputs_0", "inputs_1")
# fmt: off
OPTION_CASES = [
    *[(kind, {**SEQUENCES, **more}, SEQ, masked)
      for kind in ("SimpleRNN", "GRU", "LSTM")
      for more in ({"go_backwards": True, "use_bias": False}, {"activation": "softsign"},
                   {"zero_output_for_mask": True, "return_sequences": False})
      for masked in ((), ("input",))],
    ("GRU", {**SEQUENCES, "reset_after": False}, SEQ, ("input",)),
    ("GRU", {**SEQUENCES, "use_mask": False}, {"input": SEQ, "initial_state": [[2, 3]]},
     ("input",)),
    ("Bidirectional", {"layer": create_layer_spec("GRU", **SEQUENCES), "merge_mode": "ave"}, SEQ,
        ("input",)),
    ("Bidirectional", {"layer": create_layer_spec("LSTM", units=3), "merge_mode": "mul"}, SEQ,
        ("input",)),
    ("TimeDistributed", {"layer": create_layer_spec("LSTM", units=3)}, IMG, ()),
    ("ConvLSTM2D", {"filters": 3, "kernel_size": 2, "return_state": True, **CHANNELS_FIRST}, VOL,
        ()),
    *[("MultiHeadAttention", {**HEADS, **more}, CROSS_ATTENTION_INPUTS, masked)
      for more in ({}, SCORES, {"use_causal_mask": True, "dropout": 0.1})
      for masked in (("query",), ("value",), ("query", "value", "key"))],
    ("MultiHeadAttention", {**HEADS, **SCORES, "output_shape": [2, 5]},
     {"query": IMG, "value": IMG}, ()),
    ("GroupQueryAttention",
     {"head_dim": 3, "num_query_heads": 6, "num_key_value_heads": 2, "use_causal_mask": True},
     SELF_ATTENTION_INPUTS, ("query", "value")),
    *[(kind, {**SCORES, "use_causal_mask": True}, SINGLE_HEAD_INPUTS, ("query", "value"))
      for kind in ("Attention", "AdditiveAttention")],
    *[(kind, {}, [SEQ, SEQ], masked)
      for kind in ("Add", "Multiply", "Maximum", "Minimum") for masked in (MERGE_INPUTS,
          MERGE_INPUTS[1:])],
    ("GlobalAveragePooling1D", {}, SEQ, ("input",)),
    ("Conv2D", {"filters": 3, "kernel_size": 2, "strides": 3, "padding": "same"}, IMG, ()),
    ("AveragePooling1D", {"pool_size": 3, "strides": 2, "padding": 1}, SEQ, ()),
    ("LayerNormalization", {"axis": 1, "scale": False, "center": False}, IMG, ()),
    ("GroupNormalization", {"groups": -1, "axis": 1}, IMG, ()),
    ("Normalization", {"axis": [1, 3], "invert": True}, IMG, ()),
    *[("UpSampling2D", {"size": [3, 2], "interpolation": how, **CHANNELS_FIRST}, IMG, ())
      for how in ("nearest", "bicubic", "lanczos3", "lanczos5")],
    *[("Resizing", {"height": 5, "width": 10, "interpolation": name, "antialias": antialias}, IMG,
       ()) for name in INTERPOLATIONS for antialias in (False, True)],
    *[("Resizing", {"height": height, "width": 6, option: True, "fill_value": 2, **CHANNELS_FIRST},
        IMG, ())
      for option in ("crop_to_aspect_ratio", "pad_to_aspect_ratio") for height in (3, 20)],
]
# fmt: on


@pytest.mark.reference
@pytest.mark.parametrize(("kind", "params", "inputs", "masked"), OPTION_CASES)
def test_masks_and_options_match_reference(kind, params, inputs, masked, tmp_path):
    check_layer(tmp_path, kind, params, inputs, masked)
