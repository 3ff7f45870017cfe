"""Files from make_legacy_files.py compute what Keras 2 computed."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import haibal_gui
from tests.importers.keras.test_config_parser import (
    make_inbound_node,
    make_layer_json,
    make_model_json,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("keras2_layers")
    with zipfile.ZipFile(Path(__file__).with_name("keras2_layers.zip")) as archive:
        archive.extractall(output_directory)
    return output_directory


def assert_matches_keras(model_path, **options):
    with np.load(model_path.with_suffix(".npz")) as archive:
        expected = dict(archive)
    result = haibal_gui.run(haibal_gui.load(model_path), {"x": expected.pop("x")}, **options)
    for actual, reference in zip(result.outputs.values(), expected.values(), strict=True):
        assert actual.shape == reference.shape
        np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "file_name",
    [
        "cudnn.h5",
        "cudnn.keras",
        "stacked_cells.h5",
        "half_frozen.h5",
        "dict_argument.h5",
        "go_backwards.h5",
        "integer_flags.h5",
        "merged_batch.h5",
        "preprocessing.h5",
    ],
)
def test_outputs_match_keras_2(directory, file_name):
    assert_matches_keras(directory / file_name)


def test_both_keys_of_a_stacked_cell_weight_count_as_used(directory):
    notes = haibal_gui.run(haibal_gui.load(directory / "stacked_cells.h5"), seed=0).notes
    assert not [note for note in notes if "unused" in note]


def test_cudnn_weights_without_an_architecture_are_converted(directory):
    assert_matches_keras(directory / "cudnn.h5", weights=directory / "cudnn_weights.h5")


@pytest.mark.parametrize(("version", "expected"), [("3.5.0", 2.75), ("3.6.0", 3)])
def test_resizing_rounds_integers_since_keras_3_6(version, expected, tmp_path):
    data = make_model_json(
        make_layer_json("Resizing", "resize", [make_inbound_node("x")], height=1, width=1),
        shape=(None, 2, 2, 1),
    )
    data["config"]["layers"][0]["config"]["dtype"] = "uint8"
    data["config"]["layers"][1]["module"] = "keras.layers"
    (tmp_path / "model.json").write_text(json.dumps(data | {"keras_version": version}))
    inputs = {"x": np.array([1, 2, 3, 5], "uint8").reshape(1, 2, 2, 1)}
    result = haibal_gui.run(haibal_gui.load(tmp_path / "model.json"), inputs)
    assert result.outputs["output"].item() == expected


@pytest.mark.parametrize(("backend", "expected"), [("tensorflow", 321), ("theano", 123)])
def test_theano_kernels_are_flipped(backend, expected, tmp_path):
    convolution = make_layer_json(
        "Conv1D", "conv", [make_inbound_node("x")], filters=1, kernel_size=[3], use_bias=False
    )
    with h5py.File(tmp_path / "model.h5", "w") as file:
        config = json.dumps(make_model_json(convolution, shape=(None, 3, 1)))
        file.attrs.update(model_config=config, keras_version="2.2.4", backend=backend)
        file["model_weights/conv/conv/kernel"] = np.array([1, 2, 3], "float32").reshape(3, 1, 1)
        file["model_weights"].attrs["layer_names"] = ["conv"]
        file["model_weights/conv"].attrs["weight_names"] = ["conv/kernel"]
    inputs = {"x": np.array([[[1], [10], [100]]], "float32")}
    result = haibal_gui.run(haibal_gui.load(tmp_path / "model.h5"), inputs)
    assert result.outputs["output"].item() == expected
    assert not result.notes
