"""Checkpoints that Keras and PyTorch save from generated code match without rules."""

import runpy

import numpy as np
import pytest

import haibal_gui
from haibal_gui.codegen.scripts.generator import generate_script
from tests.support.diagrams import make_input, make_node
from tests.support.weight_models import analyze_in_directory, build_node_chain, make_random_array

pytestmark = pytest.mark.reference

NAMES = ["class", "class_", "a/b", "a_b", "A.b", "1x1", "层", "forward", "é", "n" * 50, "n" * 51]


def build_non_identifier_model():
    nodes = build_node_chain((3,), *[(name, "Dense", {"units": 3}) for name in NAMES])
    return analyze_in_directory(None, *nodes), make_random_array(2, 3)


def build_transformer():
    block = [
        make_input("x", 6, 4),
        make_node(
            "att", "MultiHeadAttention", {"query": "x", "value": "x"}, num_heads=2, key_dim=2
        ),
        make_node(
            "wide", "MultiHeadAttention", {"query": "att", "value": "x"}, num_heads=2, key_dim=3
        ),
        make_node("rnn", "GRU", "wide", units=4, return_sequences=True, reset_after=False),
        make_node("norm", "LayerNormalization", "rnn"),
    ]
    layers = [
        ("first", "ClassToken", {}),
        ("places", "PositionEmbedding", {"max_length": 6}),
        (
            "both",
            "Bidirectional",
            {"layer": {"type": "LSTM", "params": {"units": 2, "return_sequences": True}}},
        ),
    ]
    nodes = [
        *build_node_chain((5, 4), *layers),
        make_node("my stack", "Block", {"x": "both"}, repeat=2),
    ]
    return analyze_in_directory(
        None, *nodes, subnets={"Block": {"nodes": block}}
    ), make_random_array(2, 5, 4)


def build_image_model():
    layers = [
        ("conv", "SeparableConv2D", {"filters": 3, "kernel_size": 2}),
        ("norm", "BatchNormalization", {}),
        ("flat", "Flatten", {}),
        ("one", "Dense", {"units": 2}),
        ("two", "Dense", {"units": 2}),
    ]
    nodes = [
        *build_node_chain((4, 5, 2), *layers),
        make_node("again", "Dense", "two", shares="two", units=2),
    ]
    return analyze_in_directory(None, *nodes), make_random_array(2, 4, 5, 2)


def build_tied_model():
    table = build_node_chain((5,), ("table", "Embedding", {"input_dim": 6, "output_dim": 3}))
    table[0]["params"]["dtype"] = "int32"
    head = make_node("head", "Dense", "table", shares="table", units=6)
    return analyze_in_directory(None, *table, head), np.array([[0, 5, 2, 3, 1]], "i4")


MODELS = pytest.mark.parametrize(
    "build_case",
    [build_non_identifier_model, build_transformer, build_image_model, build_tied_model],
)


def build_generated_model(analysis, target, directory):
    (directory / "model.py").write_bytes(generate_script(analysis, target).text.encode())
    return runpy.run_path(str(directory / "model.py"))["build_model"]()


def assert_run_matches(analysis, x, file, expected):
    (actual,) = haibal_gui.run(analysis.diagram, {"x": x}, weights=file).outputs.values()
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@MODELS
def test_pytorch_state_dict_matches_without_rules(tmp_path, build_case):
    torch = pytest.importorskip("torch")
    analysis, x = build_case()
    model = build_generated_model(analysis, "pytorch", tmp_path).eval().requires_grad_(False)
    for index, tensor in enumerate(model.parameters()):
        tensor.copy_(torch.from_numpy(make_random_array(*tensor.shape, seed=index) / 2))
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "w.safetensors")
    assert_run_matches(analysis, x, tmp_path / "w.safetensors", model(torch.from_numpy(x)))


@MODELS
@pytest.mark.parametrize("name", ["w.weights.h5", "w.keras", "w.h5"])
def test_keras_checkpoint_matches_without_rules(tmp_path, monkeypatch, build_case, name):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    pytest.importorskip("keras")
    analysis, x = build_case()
    model = build_generated_model(analysis, "keras", tmp_path)
    for index, variable in enumerate(model.trainable_weights):
        variable.assign(make_random_array(*variable.shape, seed=index) / 2)
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    assert_run_matches(analysis, x, tmp_path / name, np.asarray(model(x)))
