"""Floating-point attention masks: Keras's 0/1 convention and PyTorch's additive one."""

import numpy as np
import pytest

from haibal_gui.core.errors import DiagramError
from haibal_gui.runtime.inference.runner import run_inference
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import (
    TARGETS,
    assert_passes_ruff,
    build_generated_model,
    compute_outputs,
)
from tests.support.onnx_harness import build_define_weights, run_exported_model

LAYERS = {
    "MultiHeadAttention": {"num_heads": 2, "key_dim": 2},
    "GroupQueryAttention": {"head_dim": 2, "num_query_heads": 2, "num_key_value_heads": 1},
    "Attention": {},
    "AdditiveAttention": {},
}
TOKENS = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
CAUSAL = np.tril(np.ones((2, 3, 3), bool))
# Each float mask, with the boolean mask that it stands for.
MASKS = [
    (CAUSAL.astype("float32"), CAUSAL),
    (np.zeros((2, 3, 3), "float32"), np.ones((2, 3, 3), bool)),
    *[
        (np.where(CAUSAL, 0, bias).astype("float32"), CAUSAL)
        for bias in (-np.inf, np.finfo("float32").min, -1e9, -1e4, -100)
    ],
]
INVALID_MASKS = [
    np.where(CAUSAL, included, excluded).astype("float32")
    for included, excluded in ((0, -0.5), (1, -np.inf), (0, np.nan))
]


def build_analysis(layer_type, mask_dtype="float32"):
    nodes = [
        make_input("x", 3, 4),
        make_input("mask", 3, 3, dtype=mask_dtype),
        make_node(
            "layer",
            layer_type,
            {"query": "x", "value": "x", "attention_mask": "mask"},
            **LAYERS[layer_type],
        ),
    ]
    rng = np.random.default_rng(0)
    specs = analyze_nodes(*nodes).top.results["layer"].weights
    weights = {spec.name: rng.normal(0, 0.4, spec.sizes) for spec in specs}
    return analyze_nodes(*nodes, *[build_define_weights("layer", **weights)] * bool(weights))


def run_with_mask(layer_type, mask):
    analysis = build_analysis(layer_type, mask.dtype.name)
    (output,) = run_inference(analysis, {"x": TOKENS, "mask": mask}).outputs.values()
    return output


@pytest.mark.parametrize("layer_type", LAYERS)
def test_float_mask_equals_its_boolean_mask(layer_type, tmp_path):
    for float_mask, boolean_mask in MASKS:
        expected, arrays = (
            run_with_mask(layer_type, boolean_mask),
            {"x": TOKENS, "mask": float_mask},
        )
        np.testing.assert_allclose(run_with_mask(layer_type, float_mask), expected, atol=1e-5)
        (actual,) = run_exported_model(build_analysis(layer_type), arrays, tmp_path / "model.onnx")
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_additive_mask_is_added_to_the_scores():
    mask = np.where(CAUSAL, 0, -np.inf).astype("float32")
    exponentials = np.exp(TOKENS @ TOKENS.swapaxes(1, 2) + mask)
    expected = exponentials / exponentials.sum(-1, keepdims=True) @ TOKENS
    np.testing.assert_allclose(run_with_mask("Attention", mask), expected, atol=1e-5)


@pytest.mark.parametrize("mask", INVALID_MASKS)
def test_mask_of_neither_convention_is_rejected(mask, tmp_path):
    with pytest.raises(DiagramError, match="layer: attention_mask is neither"):
        run_with_mask("MultiHeadAttention", mask)
    with pytest.raises(Exception, match="layer/attention_mask_is_valid"):
        run_exported_model(
            build_analysis("Attention"), {"x": TOKENS, "mask": mask}, tmp_path / "model.onnx"
        )


def test_random_float_mask_is_valid():
    assert (run_inference(build_analysis("MultiHeadAttention"), seed=0).inputs["mask"] == 1).all()


@pytest.mark.reference
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer_type", LAYERS)
def test_generated_code_reads_float_masks(layer_type, target, tmp_path):
    model = build_generated_model(build_analysis(layer_type), target, tmp_path)
    assert_passes_ruff(tmp_path)
    for float_mask, boolean_mask in MASKS:
        (actual,) = compute_outputs(model, [TOKENS, float_mask])
        np.testing.assert_allclose(actual, run_with_mask(layer_type, boolean_mask), atol=1e-4)
    for mask in INVALID_MASKS if target == "pytorch" else ():
        with pytest.raises(RuntimeError, match="attention_mask is neither"):
            compute_outputs(model, [TOKENS, mask])
