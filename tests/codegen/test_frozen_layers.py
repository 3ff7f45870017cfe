"""A frozen BatchNormalization stays in inference mode while generated code trains."""

import numpy as np
import pytest

from haibal_gui.io.importing import load_diagram
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import TARGETS, assert_passes_ruff, build_generated_model
from tests.support.layer_cases import create_layer_spec

pytestmark = pytest.mark.reference

INPUT = np.random.default_rng(0).normal(5, 2, (4, 3, 2, 6)).astype("float32")
FROZEN = {"trainable": False}
NORM = create_layer_spec("BatchNormalization")


def compute_in_training_mode(model, target):
    if target == "keras":
        return np.asarray(model(INPUT, training=True))
    return model.train()(pytest.importorskip("torch").from_numpy(INPUT)).detach().numpy()


def assert_uses_initial_statistics(model, target):
    """The initial mean is 0 and the variance 1. The second call would see an update."""
    for _ in range(2):
        actual = compute_in_training_mode(model, target)
        np.testing.assert_allclose(actual, INPUT / np.sqrt(1 + 1e-3), atol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("layer_type", "params"),
    [
        ("BatchNormalization", FROZEN),
        ("BatchNormalization", {**FROZEN, "scale": False, "axis": 2}),
        ("BatchNormalization", {**FROZEN, "scale": False, "center": False}),
        ("TimeDistributed", {"layer": create_layer_spec("BatchNormalization", **FROZEN)}),
        ("TimeDistributed", {**FROZEN, "layer": NORM}),
        ("TimeDistributed", {**FROZEN, "layer": create_layer_spec("TimeDistributed", layer=NORM)}),
    ],
)
def test_frozen_statistics_are_not_updated(layer_type, params, target, tmp_path):
    analysis = analyze_nodes(make_input("x", 3, 2, 6), make_node("norm", layer_type, "x", **params))
    assert_uses_initial_statistics(build_generated_model(analysis, target, tmp_path), target)
    assert_passes_ruff(tmp_path)


def test_trainable_statistics_are_updated_without_affine_weights(tmp_path):
    norm = make_node("norm", "BatchNormalization", "x", scale=False, center=False)
    model = build_generated_model(
        analyze_nodes(make_input("x", 3, 2, 6), norm), "pytorch", tmp_path
    )
    compute_in_training_mode(model, "pytorch")
    np.testing.assert_allclose(model.norm.running_mean, 0.01 * INPUT.mean((0, 1, 2)), atol=1e-6)


def test_subnet_instances_are_frozen_separately(tmp_path):
    nodes = [
        make_input("input", 3, 2, 6),
        make_node("norm", "BatchNormalization", "input", trainable="tune"),
        make_node("output", "Output", "norm"),
    ]
    analysis = analyze_nodes(
        make_input("x", 3, 2, 6),
        make_node("frozen", "Block", "x", tune=False),
        make_node("tuned", "Block", "frozen"),
        subnets={"Block": {"params": {"tune": True}, "nodes": nodes}},
    )
    model = build_generated_model(analysis, "pytorch", tmp_path)
    compute_in_training_mode(model, "pytorch")
    assert not model.frozen.norm.running_mean.any()
    assert model.tuned.norm.running_mean.all()


def test_frozen_nested_keras_model_stays_frozen(tmp_path):
    keras = pytest.importorskip("keras")
    backbone = keras.Sequential([keras.Input((3, 2, 6)), keras.layers.BatchNormalization()])
    backbone.trainable = False
    image = keras.Input((3, 2, 6))
    keras.Model(image, backbone(image)).save(tmp_path / "model.keras")
    analysis = analyze_diagram(load_diagram(tmp_path / "model.keras"))
    assert_uses_initial_statistics(build_generated_model(analysis, "pytorch", tmp_path), "pytorch")
