"""An imported model is an ordinary diagram: it can be edited, exported and verified."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import haibal_gui
from haibal_gui.cli import commands
from haibal_gui.core.resources import RESOURCES
from haibal_gui.io.importing import load_diagram
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.runtime.inference.verification import verify_against_source
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.onnx_models import (
    assert_outputs_equal,
    generate_feeds,
    list_layer_types,
    list_layers,
    run_reference,
    save_model,
)

CLASSIFIER = """g (float[N, 2, 6, 6] image) => (float[N, 3] scores) {
    c = Conv(image, kernel)  a = LeakyRelu<alpha=0.2>(c)  f = Flatten(a)
    scores = Gemm<transB=1>(f, w, b) }"""


@pytest.fixture
def classifier_path(tmp_path):
    return save_model(tmp_path, CLASSIFIER, kernel=(4, 2, 3, 3), w=(3, 64), b=(3,))


def edit_params(diagram, name, **params):
    node = diagram.nodes[name]
    Transaction(diagram).put_node(replace(node, params=node.params | params))
    return analyze_diagram(diagram)


def test_import_raises_no_questions(classifier_path):
    assert not analyze_diagram(load_diagram(classifier_path)).list_problems()
    result = haibal_gui.run(haibal_gui.load(classifier_path), generate_feeds(classifier_path))
    assert result.notes == []


def test_shapes_follow_the_input(tmp_path):
    text = """g (float[1, 2, 6, 6] image) => (float[] y) {
        c = Conv(image, kernel)  h = Hardmax(c)  y = Reshape(h, target) }"""
    path = save_model(tmp_path, text, kernel=(4, 2, 3, 3), target=[1, 4, -1])
    analysis = edit_params(load_diagram(path), "image", shape=["batch", 2, 10, 12])
    assert str(analysis.top.results["y"].outputs[0]) == "[batch, 4, 80]"


def test_error_names_the_size_that_prevents_another_input(classifier_path):
    analysis = edit_params(load_diagram(classifier_path), "image", shape=["N", 2, 8, 8])
    (error,) = analysis.list_errors()
    assert "[64, 3], not [144, 3]" in error.diagnostic.message


def test_hard_coded_size_is_named(tmp_path):
    text = """g (float[T, N, 6] x) => (float[] y) {
        n = Shape<start=1, end=2>(x)  target = Concat<axis=0>(seven, n, rest)
        y = Reshape(x, target) }"""
    diagram = load_diagram(save_model(tmp_path, text, seven=[7], rest=[2, 3]))
    assert not analyze_diagram(diagram, {"T": 7, "N": 2}).list_errors()
    (error,) = analyze_diagram(diagram, {"T": 9, "N": 2}).list_errors()
    assert "shape [7, 2, 2, 3] requires 84" in error.diagnostic.message


def test_replaced_head_keeps_the_other_weights(classifier_path, tmp_path):
    haibal_gui.save(haibal_gui.load(classifier_path), path := tmp_path / "edited.haibal.json")
    data = json.loads(path.read_text())
    head = next(node for node in data["nodes"] if node["type"] == "Dense")
    head["params"]["units"] = 7
    data["checkpoint"]["matching"][-1] = {"layer": head["name"], "keys": None}
    path.write_text(json.dumps(data))
    feeds = generate_feeds(classifier_path)
    before, after = (
        haibal_gui.run(haibal_gui.load(x), feeds, probes=["flatten"])
        for x in (classifier_path, path)
    )
    assert after.outputs["scores"].shape == (3, 7)
    assert_outputs_equal(after.probed.values(), before.probed.values())


def test_operator_parameters_survive_the_inspector(tmp_path):
    text = 'g (float[N, 4] x) => (float[] y) { y = Resize<mode="cubic">(x, "", scales) }'
    (node,) = list_layers(save_model(tmp_path, text, scales=np.float32([1, 1.5])))
    assert node.params["operands"][:2] == ["wire", None]
    for name, raw in node.params.items():
        param = LAYER_REGISTRY["OnnxOp"].params[name]
        assert param.from_text(param.to_text(raw)) == raw


def test_export_keeps_names_types_and_metadata(tmp_path):
    text = """g (int64[N, T] ids, float16[N] scale) => (float16[N] second, int64[N, T] first) {
        first = Neg(ids)  second = Abs(scale) }"""
    model = onnx.load(path := save_model(tmp_path, text))
    model.doc_string, model.model_version, model.domain = "A description", 4, "org.example"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, path)
    haibal_gui.save(haibal_gui.load(path), saved_path := tmp_path / "saved.haibal.json")
    haibal_gui.export(haibal_gui.load(saved_path), exported_path := tmp_path / "exported.onnx")
    exported = onnx.load(exported_path)
    onnx.checker.check_model(exported, full_check=True)
    assert list(exported.graph.input) == list(model.graph.input)
    assert list(exported.graph.output) == list(model.graph.output)
    assert (exported.doc_string, exported.model_version) == ("A description", 4)
    assert (exported.domain, exported.metadata_props[0]) == ("org.example", model.metadata_props[0])


@pytest.mark.parametrize("target", ["keras", "pytorch"])
def test_code_export_names_the_operator_that_it_refuses(tmp_path, target):
    path = save_model(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { y = Hardmax(x) }")
    with pytest.raises(haibal_gui.DiagramError, match="ONNX operator Hardmax"):
        haibal_gui.export(haibal_gui.load(path), tmp_path / "model.py", to=target)


@pytest.mark.parametrize("name", ["attention", "forecaster", "mnist", "unet"])
def test_own_export_reopens_as_the_same_layers(tmp_path, name):
    source_path = RESOURCES / "examples" / f"{name}.haibal.json"
    haibal_gui.export(source := haibal_gui.load(source_path), path := tmp_path / "model.onnx")
    expected_types = [x for x in list_layer_types(source_path) if x not in ("Note", "Frame")]
    assert list_layer_types(path) == expected_types
    expected = haibal_gui.run(source, seed=0)
    actual = haibal_gui.run(haibal_gui.load(path), expected.inputs)
    assert_outputs_equal(actual.outputs.values(), expected.outputs.values())


def test_export_omits_the_path_of_the_training_data(tmp_path):
    diagram = haibal_gui.load(RESOURCES / "examples/attention.haibal.json")
    diagram.set_training(data=str(tmp_path / "patients.csv"))
    haibal_gui.export(diagram, path := tmp_path / "model.onnx")
    assert b"haibal-diagram" in path.read_bytes() and b"patients" not in path.read_bytes()


def test_own_export_that_another_tool_changed_is_read_from_its_operators(classifier_path, tmp_path):
    haibal_gui.export(haibal_gui.load(classifier_path), path := tmp_path / "exported.onnx")
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.5
    onnx.save(model, path)
    assert {"negative_slope": 0.5} in [node.params for node in list_layers(path)]
    feeds = generate_feeds(path)
    actual = haibal_gui.run(haibal_gui.load(path), feeds).outputs.values()
    assert_outputs_equal(actual, run_reference(path, feeds))


def test_verify_runs_two_sizes(classifier_path):
    result = verify_against_source(analyze_diagram(load_diagram(classifier_path)))
    assert result.first is None
    assert len({sizes["N"] for sizes in result.sizes}) == 2
    command_result = CliRunner().invoke(commands, ["verify", str(classifier_path)])
    assert command_result.exit_code == 0
    assert command_result.output.startswith("The diagram matches model.onnx")


@pytest.mark.parametrize("is_external", [False, True])
def test_verify_names_the_first_layer_that_differs(classifier_path, is_external):
    onnx.save(
        onnx.load(classifier_path),
        classifier_path,
        save_as_external_data=is_external,
        size_threshold=0,
    )
    analysis = edit_params(load_diagram(classifier_path), "leaky_relu", negative_slope=0.25)
    result = verify_against_source(analysis)
    assert result.first.probe.node == ("leaky_relu",)
    assert "first layer that differs from model.onnx is leaky_relu" in str(result)


def test_verify_follows_links_as_in_a_hugging_face_cache(classifier_path, tmp_path):
    options = {"save_as_external_data": True, "location": "model.data", "size_threshold": 0}
    onnx.save(onnx.load(classifier_path), classifier_path, **options)
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate(("model.onnx", "model.data")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / str(index)))
    diagram = load_diagram(tmp_path / "snapshot" / "model.onnx")
    assert verify_against_source(analyze_diagram(diagram)).first is None
    analysis = edit_params(diagram, "leaky_relu", negative_slope=0.25)
    assert verify_against_source(analysis).first.key == "leaky_relu"


def test_verify_needs_an_onnx_source():
    diagram = load_diagram(RESOURCES / "examples" / "mnist.haibal.json")
    with pytest.raises(haibal_gui.EditError, match="not an ONNX file"):
        verify_against_source(analyze_diagram(diagram))


@pytest.mark.download
def test_minilm_opens_as_six_blocks_and_matches():
    from pathlib import Path

    from huggingface_hub import hf_hub_download

    diagram = load_diagram(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    assert len(diagram.nodes) <= 20
    assert 6 in [node.params.get("repeat") for node in diagram.nodes.values()]
    result = verify_against_source(analyze_diagram(diagram))
    assert result.first is None
    assert np.isfinite(result.largest_difference)
