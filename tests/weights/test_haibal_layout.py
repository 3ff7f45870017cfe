"""Bidirectional and PReLU in HAIBAL's layout, and files with format version 1's weight names."""

import json

import numpy as np
import pytest

import haibal_gui as hg
from tests.support.diagrams import make_document, make_input, make_node
from tests.support.layer_cases import create_layer_spec

KERAS_NAMES = {"input_weights": "kernel", "hidden_weights": "recurrent_kernel", "biases": "bias"}
SHAPES = {"input_weights": (3, 8), "hidden_weights": (2, 8), "biases": (8,)}
RNG = np.random.default_rng(0)
ARRAYS = {
    (direction, name): RNG.normal(size=shape).astype("float32")
    for direction in (0, 1)
    for name, shape in SHAPES.items()
}
CLUSTERS, PREFIXES = ("layer.", "backward_layer."), ("forward_", "backward_")
BIDIRECTIONAL = create_layer_spec("Bidirectional", layer=create_layer_spec("LSTM", units=2))
NODES = (make_input("x", 4, 3), make_node("rnn", "Bidirectional", "x", **BIDIRECTIONAL["params"]))


def name_arrays(prefixes):
    return {prefixes[direction] + name: array for (direction, name), array in ARRAYS.items()}


def load_diagram(directory, *nodes, **header):
    path = directory / "model.haibal.json"
    path.write_text(json.dumps(make_document(*nodes, **header)))
    return hg.load(path)


def make_block(**params):
    return make_node("define", "DefineWeights", "rnn", name="rnn", layout="haibal", **params)


def assert_has_weights(diagram, **options):
    assert not hg.resolve(diagram).problems()
    actual = hg.read_weights(diagram, "rnn", **options)
    for (direction, name), expected in ARRAYS.items():
        np.testing.assert_array_equal(actual[PREFIXES[direction] + KERAS_NAMES[name]], expected)


@pytest.mark.parametrize("prefixes", [CLUSTERS, PREFIXES])
@pytest.mark.parametrize("wrapped", [False, True])
def test_typed_values_are_read_under_either_name(prefixes, wrapped, tmp_path):
    wrapper = (
        make_input("x", 5, 4, 3),
        make_node("rnn", "TimeDistributed", "x", layer=BIDIRECTIONAL),
    )
    weights = {name: {"values": array.tolist()} for name, array in name_arrays(prefixes).items()}
    diagram = load_diagram(tmp_path, *(wrapper if wrapped else NODES), make_block(weights=weights))
    assert_has_weights(diagram)
    hg.save(diagram, tmp_path / "saved.haibal.json")
    assert_has_weights(hg.load(tmp_path / "saved.haibal.json"))


@pytest.mark.parametrize("prefixes", [CLUSTERS, PREFIXES])
def test_python_defines_weights_under_either_name(prefixes, tmp_path):
    diagram = load_diagram(tmp_path, *NODES)
    diagram.define_weights("rnn", name_arrays(prefixes), layout="haibal")
    assert_has_weights(diagram)


@pytest.mark.parametrize("prefixes", [CLUSTERS, PREFIXES])
@pytest.mark.parametrize("file", ["weights.npz", "tables"])
def test_files_are_read_under_either_name(prefixes, file, tmp_path):
    arrays = {f"rnn.{name}": array for name, array in name_arrays(prefixes).items()}
    np.savez(tmp_path / "weights.npz", **arrays)
    (tmp_path / "tables").mkdir()
    for index, (key, array) in enumerate(arrays.items(), 1):
        np.savetxt(tmp_path / "tables" / f"{index:03}__{key}.txt", array, "%.9g", "\t")
    assert_has_weights(load_diagram(tmp_path, *NODES, make_block(file=file, prefix="rnn.")))
    name = prefixes[0] + "biases"
    override = {name: {"values": arrays[f"rnn.{name}"].tolist()}}
    block = make_block(file=file, prefix="rnn.", weights=override)
    assert_has_weights(load_diagram(tmp_path, *NODES, block))
    rule = {"layer": "rnn", "keys": "rnn.", "layout": "haibal"}
    assert_has_weights(
        load_diagram(tmp_path, *NODES, checkpoint={"file": file, "matching": [rule]})
    )
    assert_has_weights(load_diagram(tmp_path, *NODES), weights=tmp_path / file)


def test_bidirectional_export_uses_haibal_names(tmp_path):
    diagram = load_diagram(tmp_path, *NODES)
    diagram.define_weights("rnn", name_arrays(PREFIXES), layout="haibal")
    hg.export(diagram, tmp_path / "tables", to="labview")
    expected = [f"{i:03}__rnn.{name}.txt" for i, name in enumerate(name_arrays(CLUSTERS), 1)]
    assert sorted(path.name for path in (tmp_path / "tables").glob("*.txt")) == expected
    assert_has_weights(load_diagram(tmp_path, *NODES), weights=tmp_path / "tables")


@pytest.mark.parametrize(
    ("shared_axes", "expected_shape"), [(None, (7, 5, 3)), ([2], (7, 1, 3)), ([2, 3], (7, 1, 1))]
)
def test_prelu_alpha_has_the_axes_of_its_input(shared_axes, expected_shape, tmp_path):
    """The shapes are those that HAIBAL's documentation gives for PReLU 4D."""
    prelu = make_node("prelu", "PReLU", "x", shared_axes=shared_axes)
    diagram = load_diagram(tmp_path, make_input("x", 7, 5, 3), prelu)
    alpha = RNG.normal(size=expected_shape).astype("float32")
    diagram.define_weights("prelu", {"alpha": alpha}, layout="haibal")
    (actual,) = hg.run(diagram, {"x": -np.ones((1, 7, 5, 3), "float32")}).outputs.values()
    np.testing.assert_array_equal(actual[0], np.broadcast_to(-alpha, (7, 5, 3)))
