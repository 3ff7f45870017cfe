"""NaN reaches the outputs that it reaches in PyTorch, in runs and in exported models."""

import numpy as np
import pytest

from haibal_gui.runtime.inference.runner import run_inference
from tests.codegen.test_layers import ALL_CASES, build_all_outputs_diagram, create_harness
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import build_generated_model, compute_outputs
from tests.support.onnx_harness import LayerHarness, run_exported_model

# torch.sign maps NaN to 0, and resizing by a matrix product spreads NaN over the whole image.
UNLIKE_PYTORCH = [
    case
    for case in ALL_CASES
    if "sign" in case[1].values()
    or "bicubic" in case[1].values()
    or case[1].get("antialias")
    or ("bicubic_pytorch" in case[1].values() and "align_corners" in case[1])
]
CASES = [case for case in ALL_CASES if case not in UNLIKE_PYTORCH]


def build_nan_case(case):
    """Return a diagram and its inputs, which have one NaN in the middle of the last sample."""
    analysis, arrays = build_all_outputs_diagram(create_harness(*case))
    for name, array in arrays.items():
        if array.dtype == "float32" and name != "attention_bias":  # A bias has no batch axis.
            array[(-1, *[size // 2 for size in array.shape[1:]])] = np.nan
    return analysis, arrays


def compute_run_and_export(analysis, arrays, directory):
    """Return the outputs of a run, and those of the exported model."""
    run_outputs = list(run_inference(analysis, arrays).outputs.values())
    return run_outputs, run_exported_model(analysis, arrays, directory / "model.onnx")


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0], *case[1], *case[3]]))
def test_nan_input_propagates_as_in_pytorch(case, tmp_path):
    analysis, arrays = build_nan_case(case)
    expected_outputs = compute_outputs(
        build_generated_model(analysis, "pytorch", tmp_path), arrays.values()
    )
    for actual_outputs in compute_run_and_export(analysis, arrays, tmp_path):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, 2e-4, 2e-4, equal_nan=True)


@pytest.mark.parametrize("case", UNLIKE_PYTORCH)
def test_nan_input_reaches_only_its_own_sample(case, tmp_path):
    for (actual,) in compute_run_and_export(*build_nan_case(case), tmp_path):
        assert np.isnan(actual[-1]).any()
        assert not np.isnan(actual[:-1]).any()


@pytest.mark.parametrize("layer_type", ["SimpleRNN", "GRU", "LSTM"])
def test_recurrent_output_is_nan_from_the_nan_step_on(layer_type, tmp_path):
    harness = LayerHarness(layer_type, {"units": 3, "return_sequences": True}, {"input": [2, 4, 5]})
    harness.arrays["input"][1, 2, 0] = np.nan
    expected = np.zeros((2, 4, 3), bool)
    expected[1, 2:] = True
    for (actual,) in compute_run_and_export(harness.build_analysis(), harness.arrays, tmp_path):
        np.testing.assert_array_equal(np.isnan(actual), expected)


@pytest.mark.parametrize("weight_name", ["kernel", "recurrent_kernel", "bias"])
def test_nan_recurrent_weight_reaches_the_output(weight_name, tmp_path):
    shapes = {"kernel": (5, 12), "recurrent_kernel": (3, 12), "bias": (12,)}
    weights = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    weights[weight_name].flat[0] = np.nan
    np.savez(tmp_path / "weights.npz", **weights)
    analysis = analyze_nodes(
        make_input("x", 4, 5),
        make_node("lstm", "LSTM", "x", units=3),
        make_node(
            "define", "DefineWeights", "lstm", name="lstm", file=str(tmp_path / "weights.npz")
        ),
    )
    arrays = {"x": np.ones((2, 4, 5), "float32")}
    for (actual,) in compute_run_and_export(analysis, arrays, tmp_path):
        assert np.isnan(actual).all()


@pytest.mark.parametrize(
    ("layer_type", "params", "expected"),
    [
        ("MaxPooling1D", {}, [1, np.inf, np.nan]),
        ("GlobalMaxPooling1D", {}, [np.nan]),
        ("ThresholdedReLU", {}, [0, 0, np.inf, 2, 3, np.nan]),
    ],
)
def test_nan_propagates_and_infinity_does_not_become_nan(layer_type, params, expected, tmp_path):
    analysis = analyze_nodes(make_input("x", 6, 1), make_node("layer", layer_type, "x", **params))
    arrays = {"x": np.float32([-np.inf, 1, np.inf, 2, 3, np.nan]).reshape(1, 6, 1)}
    for (actual,) in compute_run_and_export(analysis, arrays, tmp_path):
        np.testing.assert_array_equal(actual.ravel(), expected)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hard_sigmoid", "tanh"])
@pytest.mark.parametrize("channel_count", [3, 32])
def test_nan_survives_operator_fusion(activation, channel_count, tmp_path):
    """ONNX Runtime fuses each activation into the convolution or matrix product before it."""
    analysis = analyze_nodes(
        make_input("x", 8, 8, channel_count),
        make_node("conv", "Conv2D", "x", filters=32, kernel_size=3, activation=activation),
        make_node("pool", "MaxPooling2D", "conv"),
        make_node("global_pool", "GlobalMaxPooling2D", "pool"),
        make_node("dense", "Dense", "global_pool", units=4, activation=activation),
    )
    arrays = {"x": np.ones((2, 8, 8, channel_count), "float32")}
    arrays["x"][1, 4, 4, 0] = np.nan
    for (actual,) in compute_run_and_export(analysis, arrays, tmp_path):
        np.testing.assert_array_equal(np.isnan(actual), [[False] * 4, [True] * 4])
