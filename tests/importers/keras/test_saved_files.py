"""Files saved by Keras 2.15 and 3.15, compared with the results that Keras recorded."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from haibal_gui import api
from haibal_gui.core.errors import FileError
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.model.nodes import Wire
from haibal_gui.weights.file_analysis import analyze_diagram

MODELS = ("chain", "operations", "nested", "frames", "sequences", "masks")
FILES_WITH_WEIGHTS = [
    f"{major}/{name}.{suffix}" for major in "23" for name in MODELS for suffix in ("h5", "keras")
]
# JSON alone does not show that a layer is shared between a model and one inside it.
FILES_WITH_WEIGHTS += ["2/tied.keras", "3/tied.h5", "3/tied.keras"]
ARCHITECTURES = [f"{major}/{name}.json" for major in "23" for name in MODELS]


def read_reference(path):
    return json.loads(path.with_suffix(".facts").read_text())


@pytest.mark.parametrize("name", FILES_WITH_WEIGHTS + ARCHITECTURES)
def test_shapes_and_parameter_counts_match_keras(keras_directory, name):
    diagram, reference = (
        load_diagram(keras_directory / name),
        read_reference(keras_directory / name),
    )
    analysis = analyze_diagram(diagram)
    assert not analysis.list_errors()
    assert analysis.top.costs.get_total().parameters == reference["parameters"]
    assert [node.name for node in diagram.get_graph().find_by_type("Input")] == list(
        reference["inputs"]
    )
    output_results = [
        analysis.top.results[node.name] for node in diagram.get_graph().find_by_type("Output")
    ]
    shapes = [
        [size if type(size) is int else None for size in result.outputs[0].shape]
        for result in output_results
    ]
    assert shapes == reference["shapes"]
    assert (diagram.metadata.checkpoint is None) == name.endswith(".json")
    assert not any(node.position for _, node in diagram.iter_all_nodes())


@pytest.mark.parametrize("name", FILES_WITH_WEIGHTS)
def test_outputs_match_keras(keras_directory, name):
    reference = read_reference(keras_directory / name)
    inputs = {key: np.array(values) for key, values in reference["inputs"].items()}
    outputs = api.run(api.load(keras_directory / name), inputs).outputs
    for actual, expected in zip(outputs.values(), reference["outputs"], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("major", "gate"), [("2", "hard_sigmoid_keras2"), ("3", "hard_sigmoid")])
def test_default_parameters_are_omitted(keras_directory, major, gate):
    nodes = load_diagram(keras_directory / major / "chain.h5").get_graph().list_in_file_order()
    assert [(node.type, node.params) for node in nodes] == [
        ("Input", {"shape": ["batch", 6, 6, 1]}),
        ("Conv2D", {"filters": 2, "kernel_size": 3, "activation": gate}),
        ("BatchNormalization", {"axis": 3} if major == "2" else {}),
        ("LeakyReLU", {"negative_slope": 0.1}),
        ("DepthwiseConv2D", {"kernel_size": 2}),
        ("ReLU", {"max_value": 0.5}),
        ("Reshape", {"target_shape": [3, 6]}),
        ("GRU", {"units": 2, "recurrent_activation": gate, "reset_after": False}),
        ("Output", {}),
    ]


@pytest.mark.parametrize("major", "23")
def test_nested_models_become_subnets_and_later_calls_are_tied(keras_directory, major):
    diagram = load_diagram(keras_directory / major / "nested.keras")
    assert set(diagram.metadata.subnets) == {"pair", "Dense_2"}
    assert diagram.nodes["pair_call2"].shares == ("pair",)
    assert diagram.get_graph("pair").nodes["twice_call2"].shares == ("twice",)
    assert diagram.nodes["drop_call2"].shares is None
    rule = {"layer": ["pair", "twice"], "keys": "pair/twice/", "layout": "keras"}
    assert rule in diagram.metadata.checkpoint["matching"]


def test_layer_shared_with_nested_model_is_tied_to_inner_layer(keras_directory):
    assert load_diagram(keras_directory / "3/tied.keras").nodes["tied"].shares == ("block", "tied")


def test_wire_that_keras_2_lost_is_not_guessed(keras_directory):
    # In an .h5 it gives every use of such a layer the wires of the last.
    diagram = load_diagram(keras_directory / "2/tied.h5")
    assert diagram.nodes["tied"].shares == ("block", "tied")
    assert [problem.diagnostic.port for problem in analyze_diagram(diagram).list_errors()] == [
        "input"
    ]


def test_placeholder_warns_that_totals_exclude_it(keras_directory):
    problems = api.resolve(api.load(keras_directory / "3/custom.keras")).problems()
    assert all("totals exclude" in p.message for p in problems) and len(problems) == 2


def test_same_named_layers_with_different_weights_are_not_tied(keras_directory, tmp_path):
    shutil.copy(keras_directory / "3/tied.h5", tmp_path)
    with h5py.File(tmp_path / "tied.h5", "r+") as file:
        block = file["model_weights/block"]
        block[block.attrs["weight_names"][0]][2, 2] += 1
    assert (
        analyze_diagram(load_diagram(tmp_path / "tied.h5")).top.costs.get_total().parameters
        == 2 * 12
    )


def test_unknown_sizes_get_distinct_symbols(keras_directory):
    nodes = load_diagram(keras_directory / "3/sequences.json").nodes
    assert nodes["source"].params == {"shape": ["batch", "T", 2]}
    assert nodes["target"].params == {"shape": ["batch", "T2", 2]}


def test_keras_3_mask_operations_are_removed(keras_directory):
    assert "NotEqual" in (keras_directory / "3/masks.json").read_text()
    nodes = load_diagram(keras_directory / "3/masks.json").nodes
    assert not [n for n in nodes.values() if n.type in ("Placeholder", "Reduce")]
    assert nodes["both"].params == {}
    assert nodes["one"].params == {"mask_merge": "any_or_none"}


@pytest.mark.parametrize("name", ["2/custom.keras", "3/custom.h5", "3/custom.json"])
def test_placeholders_take_their_shapes_from_the_file(keras_directory, name):
    diagram = load_diagram(keras_directory / name)
    analysis = analyze_diagram(diagram)
    assert diagram.nodes["own"].params["class_name"] == "Attention (custom)"
    assert list(map(str, analysis.top.results["own"].outputs)) == ["[batch, 6]", "[batch, 2]"]
    assert analysis.top.results["last"].parameters == 8 * 2 + 2
    assert {(p.path, p.severity) for p in analysis.list_problems()} == {
        (("cut",), "warning"),
        (("own",), "warning"),
    }


def test_placeholder_of_unknown_shapes_is_the_only_error(keras_directory):
    diagram = load_diagram(keras_directory / "2/custom.h5")
    assert [problem.path for problem in analyze_diagram(diagram).list_errors()] == [("own",)]
    (joined,) = diagram.get_graph().find_by_type("Concatenate")
    assert joined.inputs["inputs"] == (Wire("own"), Wire("own", "output_1"))
    assert diagram.nodes["cut"].params["config"]["function"]


def test_saving_keeps_the_keras_file_and_refers_to_it(keras_directory, tmp_path):
    for name in ("3/nested.json", "3/nested.keras"):
        diagram = load_diagram(keras_directory / name)
        with pytest.raises(FileError, match="came from"):
            diagram_files.write_diagram_file(diagram, keras_directory / name)
    diagram_files.write_diagram_file(diagram, tmp_path / "copy.haibal.json")
    reloaded = load_diagram(tmp_path / "copy.haibal.json")
    assert reloaded.resolve_path(reloaded.metadata.checkpoint["file"]).samefile(
        keras_directory / name
    )
    assert not analyze_diagram(reloaded).list_problems()


def test_json_needs_neither_numpy_nor_h5py(keras_directory):
    code = (
        "import sys, haibal_gui; haibal_gui.resolve(haibal_gui.load(sys.argv[1])); "
        "assert not {'numpy', 'h5py', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, keras_directory / "3/masks.json"], check=True)
