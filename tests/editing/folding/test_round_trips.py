"""A folded diagram keeps its weights through files, later edits and generated code."""

import os

import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.cli import commands
from haibal_gui.model.nodes import replace
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.folding_models import add_residual_block, build_encoder, build_resnet
from tests.support.generated_scripts import (
    TARGETS,
    assert_close,
    build_generated_model,
    compute_outputs,
)


def compute_output(diagram, **options):
    (output,) = haibal_gui.run(diagram, seed=1, **options).outputs.values()
    return output


def write_random_weights(diagram, directory):
    """Write a checkpoint with the names of the weight export, and values that no seed gives."""
    haibal_gui.export(diagram, path := directory / "weights.npz")
    rng = np.random.default_rng(0)
    with np.load(path) as file:
        arrays = {key: rng.uniform(0.01, 0.1, file[key].shape) for key in file if "." in key}
    np.savez(path, **arrays)
    return path


def test_initial_weights_survive_saving_and_renaming(tmp_path):
    diagram = build_resnet()
    expected = compute_output(diagram)
    assert diagram.fold() == ["ProjectionBlock", "ResidualBlock"]
    haibal_gui.save(diagram, tmp_path / "model.haibal.json")
    loaded = haibal_gui.load(tmp_path / "model.haibal.json")
    assert loaded.fold() == []
    loaded.rename("stage1_block2_to_3", "stage1")
    np.testing.assert_allclose(compute_output(loaded), expected, 1e-5)


def test_export_command_folds(tmp_path):
    diagram, flat, folded = build_resnet(), tmp_path / "a.haibal.json", tmp_path / "b.haibal.json"
    haibal_gui.save(diagram, flat)
    result = CliRunner().invoke(commands, ["export", str(flat), str(folded), "--fold"])
    assert (result.exit_code, result.output) == (0, "")
    assert len(haibal_gui.load(folded).nodes) == 8
    np.testing.assert_allclose(
        compute_output(haibal_gui.load(folded)), compute_output(diagram), 1e-5
    )


@pytest.mark.parametrize("source", ["saved rules", "no rules", "option"])
def test_checkpoint_of_the_flat_model_still_matches(source, tmp_path):
    diagram = build_resnet(is_named=False)
    model, path = unwrap_diagram(diagram), write_random_weights(diagram, tmp_path)
    options = {"weights": path} if source == "option" else {}
    if source == "saved rules":
        diagram.use_checkpoint(path)
    elif source == "no rules":
        model.metadata = replace(model.metadata, checkpoint={"file": str(path)})
    expected = compute_output(diagram, **options)
    assert diagram.fold()
    assert ("original_paths" in model.metadata.extra) == (source == "option")
    np.testing.assert_allclose(compute_output(diagram, **options), expected, 1e-5)


def build_varied_model():
    """Return blocks that differ in a list, a choice, a flag and a float."""
    diagram = haibal_gui.Diagram()
    x = diagram.add("Input", shape=["batch", 12, 12, 8])
    x = add_residual_block(diagram, x, "res1", 4, activation="tanh")
    x = add_residual_block(diagram, x, "res2", 4, activation="relu")
    for index, (kernel_size, padding) in enumerate([(3, "same"), ([1, 3], "valid"), (1, "same")]):
        options = {"kernel_size": kernel_size, "padding": padding, "use_bias": index == 1}
        x = diagram.add("ZeroPadding2D", x, padding=[[index, 1], [index, 1]])
        x = diagram.add("Conv2D", x, filters=4 + index, strides=1 + index % 2, **options)
        x = diagram.add("LeakyReLU", x, negative_slope=0.1 + index / 4)
    diagram.add("Output", x)
    return diagram


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "build_model", [build_resnet, build_varied_model, lambda: build_encoder()[0]]
)
def test_generated_code_computes_the_flat_model(build_model, target, tmp_path):
    diagram, rng = build_model(), np.random.default_rng(0)
    inputs = {
        name: rng.uniform(0, 3, [2, *node.params["shape"][1:]]).astype(
            node.params.get("dtype", "float32")
        )
        for name, node in diagram.nodes.items()
        if node.type == "Input"
    }
    path = write_random_weights(diagram, tmp_path)
    diagram.use_checkpoint(path)
    expected = haibal_gui.run(diagram, inputs).outputs.values()
    assert diagram.fold()
    assert len(diagram.nodes) <= 10
    model = build_generated_model(analyze_diagram(unwrap_diagram(diagram)), target, tmp_path)
    assert_close(compute_outputs(model, inputs.values()), expected)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ResNet50", "Xception", "DenseNet121", "EfficientNetB0"])
def test_keras_applications_fold_and_keep_their_features(name, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    keras = pytest.importorskip("keras")
    keras.backend.clear_session()
    model = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(75, 75, 3)
    )
    model.save(tmp_path / "model.keras")
    diagram = haibal_gui.load(tmp_path / "model.keras")
    node_count, expected = unwrap_diagram(diagram).node_count, compute_output(diagram)
    diagram.fold()
    assert len(diagram.nodes) <= 40
    assert unwrap_diagram(diagram).node_count <= node_count / 2
    scale = np.abs(expected).max()  # The features of an untrained model can be tiny.
    assert scale > 0
    np.testing.assert_allclose(compute_output(diagram) / scale, expected / scale, atol=1e-4)
