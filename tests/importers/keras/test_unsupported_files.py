"""Each unsupported file format raises a one-line error that names the format."""

import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest

from haibal_gui import api
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.core.errors import FileError

KERAS_1 = [{"class_name": "Dense", "config": {"output_dim": 2, "W_regularizer": None}}]
HEADER = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x7B)


def get_load_error(path):
    with pytest.raises(FileError) as caught:
        api.load(path)
    message = str(caught.value)
    assert str(path) in message
    assert "\n" not in message
    return message.replace(str(path), "")


@pytest.mark.parametrize(
    ("name", "content", "expected_text"),
    [
        ("m.json", {"class_name": "Sequential", "config": KERAS_1}, "Keras 1"),
        ("m.json", {"class_name": "Model", "config": {}, "keras_version": "1.2.2"}, "Keras 1"),
        ("m.json", {"class_name": "Mine", "config": {"units": 3}}, "subclassed"),
        ("m.json", {"class_name": "Model", "config": {"layers": [3]}}, "damaged"),
        ("m.json", {"layers": []}, "not a diagram"),
        ("m.json", [1, 2], "not a diagram"),
        ("m.onnx", b"\x08\x08\x12\x07pytorch", "damaged"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("saved_model.pb", b"\x08\x01\x12\x90", "SavedModel"),
        ("m.pt", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch"),
        ("m.pkl", pickle.dumps({}), "pickle"),
        ("m.safetensors", len(HEADER).to_bytes(8, "little") + HEADER + b"\0", "only arrays"),
        ("m.yaml", b"backend: tensorflow\nclass_name: Model\n", "YAML"),
        ("m.h5", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.h5", b"<html>", "damaged"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(50), "damaged"),
        ("m.keras", b"PK\x03\x04" + bytes(50), "damaged"),
        ("m.txt", b"hello", "not a diagram, a snippet, a Keras model"),
    ],
)
def test_format_is_identified_by_content(tmp_path, name, content, expected_text):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert expected_text in get_load_error(path)


@pytest.mark.parametrize(
    ("member", "expected_text"),
    [("m/data.pkl", "PyTorch"), ("a.npy", "only arrays"), ("../config.json", "not a .keras file")],
)
def test_non_keras_archives_are_rejected(tmp_path, member, expected_text):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(member, "{}")
    assert expected_text in get_load_error(tmp_path / "m.zip")


def test_weights_only_files_are_rejected(keras_directory, tmp_path):
    with zipfile.ZipFile(keras_directory / "3/chain.keras") as archive:
        archive.extractall(tmp_path)
    assert "only the weights" in get_load_error(tmp_path / "model.weights.h5")
    assert "config.json" in get_load_error(tmp_path)
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names"] = [b"dense"]
    assert "only the weights" in get_load_error(tmp_path / "old.h5")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.zeros(2)
    assert "no Keras model" in get_load_error(tmp_path / "data.h5")


def test_saved_model_directory_is_rejected(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    assert "SavedModel" in get_load_error(tmp_path)


def test_import_ignores_extension_and_encoding(keras_directory, tmp_path):
    text = (keras_directory / "2/chain.json").read_text()
    forms = [text.encode("utf-8-sig"), text.encode("utf-16"), json.dumps(text).encode()]
    for content in [*forms, (keras_directory / "2/chain.h5").read_bytes()]:
        (tmp_path / "M.KERAS").write_bytes(content)
        assert (
            unwrap_diagram(api.load(tmp_path / "M.KERAS")).nodes
            == unwrap_diagram(api.load(keras_directory / "2/chain.json")).nodes
        )


def test_import_reads_no_weights_or_external_links(keras_directory, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = (keras_directory / "2/chain.json").read_text()
        file["model_weights"] = h5py.ExternalLink(
            str(keras_directory / "2/chain.h5"), "model_weights"
        )
    diagram = api.load(tmp_path / "m.h5")
    with pytest.raises(FileError, match="another file"):
        api.run(diagram, seed=0)
