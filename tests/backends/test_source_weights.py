"""Weights go back under the checkpoint's keys, and models into .keras files."""

import json
import os
import runpy

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import haibal_gui
from haibal_gui import DiagramError, HaibalError
from haibal_gui.backends import keras_model
from haibal_gui.serialization.arrays.derived_arrays import assign_expression


def load_chain(directory, shape, *layers, **fields):
    nodes = [{"name": "x", "type": "Input", "params": {"shape": shape}}]
    for name, type_name, params in layers:
        inputs = {"input": nodes[-1]["name"]}
        nodes.append({"name": name, "type": type_name, "params": params, "inputs": inputs})
    data = {"format": "haibal-diagram", "version": 1, "nodes": nodes, **fields}
    (directory / "model.haibal.json").write_text(json.dumps(data))
    return haibal_gui.load(directory / "model.haibal.json")


def test_assigning_an_expression_updates_only_its_elements():
    arrays = {"packed": np.zeros((4, 2), "f4"), "a": np.float32([1, 2]), "b": np.float32([10, 20])}
    expression = ["transpose", [1, 0], ["slice", [0, 2, 4, 1], "packed"]]
    assign_expression(expression, np.float32([[1, 2], [3, 4]]), arrays)
    assign_expression(["add", [], "a", "b"], np.float32([15, 25]), arrays)
    assert arrays["packed"].tolist() == [[0, 0], [0, 0], [1, 3], [2, 4]]
    assert (arrays["a"].tolist(), arrays["b"].tolist()) == ([5, 5], [10, 20])


@pytest.mark.reference
def test_drawn_diagram_exports_under_the_keys_of_its_pytorch_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(12, 3))
    torch.save(model.eval().state_dict(), tmp_path / "model.pt")
    diagram = load_chain(
        tmp_path,
        ["batch", 4, 5, 1],
        ("conv", "Conv2D", {"filters": 2, "kernel_size": 3}),
        ("norm", "BatchNormalization", {"epsilon": 1e-5, "momentum": 0.9}),
        ("flatten", "Flatten", {}),
        ("head", "Dense", {"units": 3}),
    )
    diagram.use_checkpoint(tmp_path / "model.pt")
    diagram.define_weights("head", {"kernel": np.arange(36).reshape(12, 3) / 36})
    haibal_gui.export(diagram, tmp_path / "back.safetensors", layout="source")
    arrays = load_file(tmp_path / "back.safetensors")
    model.load_state_dict({key: torch.from_numpy(x) for key, x in arrays.items()}, strict=True)
    image = torch.randn(2, 1, 4, 5)
    (actual,) = haibal_gui.run(diagram, {"x": image.permute(0, 2, 3, 1)}).outputs.values()
    np.testing.assert_allclose(actual, model(image).detach(), atol=1e-5)


def test_source_layout_names_what_the_checkpoint_lacks(tmp_path):
    layers = ("first", "Dense", {"units": 3}), ("head", "Dense", {"units": 1})
    with pytest.raises(DiagramError, match="the diagram has none"):
        haibal_gui.export(
            load_chain(tmp_path, [1, 2], *layers), tmp_path / "w.npz", layout="source"
        )
    arrays = {"first.weight": np.ones((3, 2), "f4"), "first.bias": np.ones(3, "f4")}
    save_file(arrays, tmp_path / "a.safetensors")
    checkpoint = {"file": "a.safetensors", "matching": [{"layer": "head", "keys": None}]}
    diagram = load_chain(tmp_path, [1, 2], *layers, checkpoint=checkpoint)
    with pytest.raises(DiagramError, match=r"a\.safetensors has no keys for head"):
        haibal_gui.export(diagram, tmp_path / "w.npz", layout="source")


@pytest.mark.parametrize("names", [("kernel",), ("kernel", "bias")])
def test_pytorch_code_loads_strictly_if_every_weight_is_defined(tmp_path, names):
    diagram = load_chain(tmp_path, [1, 2], ("head", "Dense", {"units": 1}))
    arrays = {"kernel": [[1.0], [2.0]], "bias": [3.0]}
    diagram.define_weights("head", {name: arrays[name] for name in names})
    haibal_gui.export(diagram, tmp_path / "model.py", to="pytorch")
    assert ("strict=False" in (tmp_path / "model.py").read_text()) == ("bias" not in names)


def test_pytorch_subnet_computes_a_flattened_size_from_its_arguments(tmp_path):
    nodes = [
        {"name": "input", "type": "Input"},
        {"name": "flatten", "type": "Flatten", "inputs": {"input": "input"}},
        {"name": "dense", "type": "Dense", "params": {"units": 2}, "inputs": {"input": "flatten"}},
        {"name": "y", "type": "Output", "inputs": {"input": "dense"}},
    ]
    subnets = {"Head": {"nodes": nodes}}
    diagram = load_chain(tmp_path, ["batch", 3, 5, 7], ("head", "Head", {}), subnets=subnets)
    haibal_gui.export(diagram, tmp_path / "model.py", to="pytorch")
    assert "Linear(in_channels * in_size1 * in_size2, 2)" in (tmp_path / "model.py").read_text()


@pytest.mark.reference
def test_keras_file_loads_with_its_weights_and_custom_layers(tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    keras = pytest.importorskip("keras")
    layers = ("token", "ClassToken", {}), ("head", "Dense", {"units": 1, "use_bias": False})
    diagram = load_chain(tmp_path, ["batch", 1, 2], *layers)
    diagram.define_weights("token", {"token": [3.0, 4.0]})
    diagram.define_weights("head", {"kernel": [[1.0], [10.0]]})
    notes = haibal_gui.export(diagram, tmp_path / "my-model.keras")
    assert notes == ["It has custom layers. Run `import my_model_layers` before load_model."]
    runpy.run_path(str(tmp_path / "my_model_layers.py"))
    model = keras.saving.load_model(tmp_path / "my-model.keras")
    np.testing.assert_allclose(model(np.float32([[[1, 2]]])), [[[43], [21]]])


def test_keras_file_without_keras_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(keras_model, "find_spec", lambda name: None)
    diagram = load_chain(tmp_path, [1, 2], ("head", "Dense", {"units": 1}))
    with pytest.raises(HaibalError, match=r'pip install "haibal-gui\[keras\]"'):
        haibal_gui.export(diagram, tmp_path / "model.keras")
