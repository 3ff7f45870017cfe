"""Exports keep the user's files, links keep references, and JSON loses no content."""

import json

import numpy as np
import pytest
import safetensors.numpy

import haibal_gui as hg
from haibal_gui.backends.onnx import exporter
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization.arrays import open_arrays
from tests.support.diagrams import make_document, make_input, make_node

EXPORTS = [
    ("net.py", "pytorch", "net.weights.safetensors"),
    ("net.py", "keras", "net.weights.npz"),
    ("net.onnx", None, "net.onnx.data"),
    ("tables", "labview", "tables/001__head.weights.txt"),
]


@pytest.fixture(autouse=True)
def force_external_onnx_data(monkeypatch):
    monkeypatch.setattr(exporter, "INLINE_WEIGHT_BYTES", 0)


def write_diagram(directory, **definition):
    directory.mkdir(exist_ok=True)
    nodes = [
        make_input("x", 200),
        make_node("head", "Dense", "x", units=2),
        make_node("define", "DefineWeights", "head", name="head", **definition),
    ]
    (path := directory / "model.haibal.json").write_text(json.dumps(make_document(*nodes)))
    return path


def export_constant(directory, value, name, target):
    weights = {"kernel": {"constant": value}, "bias": {"constant": 0}}
    hg.export(hg.load(write_diagram(directory, weights=weights)), directory / name, to=target)


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.name != "model.haibal.json")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def assert_export_is_refused(directory, name, target, protected_path):
    expected = read_tree(directory)
    with pytest.raises(hg.FileError, match=f"would replace .*{protected_path.name}"):
        export_constant(directory, 2, name, target)
    assert read_tree(directory) == expected


@pytest.mark.parametrize(
    ("name", "target", "side_name"), [*EXPORTS, ("tables", "labview", "tables/head.weights.txt")]
)
def test_export_keeps_an_unrelated_file(tmp_path, name, target, side_name):
    (side_path := tmp_path / side_name).parent.mkdir(exist_ok=True)
    side_path.write_bytes(b"1\t2\n")
    assert_export_is_refused(tmp_path, name, target, side_path)


@pytest.mark.parametrize(("name", "target", "side_name"), EXPORTS)
def test_export_replaces_its_own_output_until_it_is_modified(tmp_path, name, target, side_name):
    side_path = tmp_path / side_name
    export_constant(tmp_path, 1, name, target)
    export_constant(tmp_path, 3, name, target)
    old, new = np.float32(3).tobytes(), np.float32(0.1).tobytes()
    if target == "labview":
        old, new = b"3.00000000E+00", b"1.00000000E-01"
    assert old in side_path.read_bytes()
    side_path.write_bytes(side_path.read_bytes().replace(old, new, 1))
    assert_export_is_refused(tmp_path, name, target, side_path)


def test_code_export_keeps_trained_weights_but_replaces_equal_ones(tmp_path):
    export_constant(tmp_path, 2, "net.py", "pytorch")
    side_path = tmp_path / "net.weights.safetensors"
    arrays = safetensors.numpy.load(side_path.read_bytes())
    safetensors.numpy.save_file(arrays, side_path)
    export_constant(tmp_path, 2, "net.py", "pytorch")
    safetensors.numpy.save_file({key: np.asarray(x + 1) for key, x in arrays.items()}, side_path)
    assert_export_is_refused(tmp_path, "net.py", "pytorch", side_path)


@pytest.mark.parametrize(("name", "target", "side_name"), EXPORTS[:3])
def test_export_with_a_side_file_refuses_a_link(tmp_path, name, target, side_name):
    (tmp_path / name).symlink_to(tmp_path / f"real_{name}")
    with pytest.raises(hg.FileError, match=f"symbolic link.*{side_name}"):
        export_constant(tmp_path, 1, name, target)


def read_kernel(path):
    return hg.read_weights(hg.load(path), "head")["kernel"]


@pytest.mark.parametrize("weights_directory", ["real", "."])
def test_open_and_save_through_a_link_keep_references(tmp_path, weights_directory):
    real_path = write_diagram(tmp_path / "real", file="head.npz")
    kernel = np.arange(400, dtype="f4").reshape(200, 2)
    np.savez(tmp_path / weights_directory / "head.npz", kernel=kernel, bias=np.ones(2, "f4"))
    (link_path := tmp_path / "link.haibal.json").symlink_to(real_path)
    hg.save(hg.load(link_path), link_path)
    assert link_path.is_symlink()
    for path in (real_path, link_path):
        np.testing.assert_array_equal(read_kernel(path), kernel)


@pytest.mark.parametrize("extension", [".haibal.json", ".png"])
def test_unsaved_arrays_are_written_beside_the_target_of_a_link(tmp_path, extension, require_qt):
    (real_path := tmp_path / "real" / f"model{extension}").parent.mkdir()
    (link_path := tmp_path / f"link{extension}").symlink_to(real_path)
    diagram, kernel = hg.Diagram(), np.arange(400, dtype="f4").reshape(200, 2)
    diagram.add("Dense", diagram.add("Input", shape=["batch", 200]), name="head", units=2)
    diagram.define_weights("head", {"kernel": kernel})
    hg.export(diagram, link_path)
    assert (tmp_path / "real/model.weights").is_dir()
    for path in (real_path, link_path):
        np.testing.assert_array_equal(read_kernel(path), kernel)


def test_duplicate_json_key_is_refused_unless_the_values_are_equal(tmp_path):
    path = write_diagram(tmp_path)
    text = path.read_text()
    path.write_text(text.replace('"units": 2', '"units": 2, "units": 2'))
    assert load_diagram(path).nodes["head"].params == {"units": 2}
    path.write_text(text.replace('"type": "Dense"', '"type": "Dense", "params": {"units": 5}'))
    with pytest.raises(hg.FileError, match="duplicate key 'params' in the object named 'head'"):
        load_diagram(path)
    with pytest.raises(hg.FileError, match="duplicate key 'params'"):
        diagram_files.parse_diagram(path.read_text(), "The snippet")


def test_duplicate_key_in_keras_json_is_refused(tmp_path):
    (path := tmp_path / "keras.json").write_text(
        '{"class_name": "Sequential", "config": {"layers": [{}], "layers": []}}'
    )
    with pytest.raises(hg.FileError, match="duplicate key 'layers'"):
        load_diagram(path)


def test_duplicate_key_in_a_shard_index_is_refused(tmp_path):
    (path := tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"bias": "1.safetensors", "bias": "2.safetensors"}}'
    )
    with pytest.raises(hg.FileError, match="duplicate key 'bias'"):
        open_arrays(path)
