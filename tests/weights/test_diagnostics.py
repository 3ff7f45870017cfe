"""An edit that makes the checkpoint unusable is an error on the node."""

import numpy as np
import pytest
from click.testing import CliRunner

from haibal_gui import api, cli
from haibal_gui.editing import node_edits, wiring
from haibal_gui.fixes import quick_fixes
from haibal_gui.io import diagram_files
from haibal_gui.model.nodes import Wire
from haibal_gui.weights.matching import matcher
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import apply_test_edit, list_messages, make_node
from tests.support.weight_models import analyze_in_directory, build_node_chain, save_arrays
from tests.weights.matching.test_matcher import (
    analyze_stack,
    build_dense_chain,
    make_block_shapes,
    make_linear_shapes,
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.fixture
def analysis(file):
    save_arrays(file, make_linear_shapes("stem", "head"))
    analysis = analyze_in_directory(file.parent, *build_dense_chain("stem", "head"))
    apply_test_edit(analysis, matcher.match_checkpoint(analysis, file).save_checkpoint)
    assert list_messages(analysis) == []
    return analysis


def append_layer(transaction, layer_type, params):
    wiring.connect_to_node(
        transaction, Wire("head"), node_edits.add_node(transaction, layer_type, params, name="new")
    )


def apply_fix(analysis, label):
    (problem,) = analysis.list_errors()
    fixes = {fix.label: fix for fix in quick_fixes.find_verified_fixes(analysis, problem)}
    apply_test_edit(analysis, quick_fixes.apply_quick_fix, analysis, problem.path, fixes[label])


@pytest.mark.parametrize(
    ("label", "origin"), [("Reinitialize", "initializer"), ("Set units to 4", "checkpoint")]
)
def test_resized_layer_has_an_error_until_it_is_fixed(analysis, label, origin):
    apply_test_edit(analysis, node_edits.set_params, "head", {"units": 7})
    (problem,) = analysis.list_errors()
    assert problem.node == "head" and "head.weight is [4, 4], not [7, 4]" in problem.message
    apply_fix(analysis, label)
    assert list_messages(analysis) == []
    assert WeightStore(analysis).get_origin(("head",), "kernel") == origin


@pytest.mark.parametrize("resolution", ["reinitialize", "delete", "define"])
def test_new_layer_without_arrays_has_an_error(analysis, resolution):
    apply_test_edit(analysis, append_layer, "Dense", {"units": 3, "use_bias": False})
    assert [problem.node for problem in analysis.list_errors()] == ["new"]
    if resolution == "reinitialize":
        apply_fix(analysis, "Reinitialize")
    elif resolution == "delete":
        apply_test_edit(analysis, wiring.delete_nodes, {"new"})
    else:
        block = {"name": "new", "weights": {"kernel": {"constant": 1}}}
        apply_test_edit(
            analysis,
            lambda d: wiring.connect_to_node(
                d, Wire("new"), node_edits.add_node(d, "DefineWeights", block)
            ),
        )
    assert list_messages(analysis) == []


def test_reinitialize_covers_the_affected_repeats_only(file):
    save_arrays(file, make_block_shapes("up", "down"))
    analysis = analyze_stack(file.parent)
    apply_test_edit(analysis, matcher.match_checkpoint(analysis, file).save_checkpoint)
    apply_test_edit(analysis, node_edits.set_params, "down", {"use_bias": False}, graph_id="Block")
    apply_fix(analysis, "Reinitialize")
    expected_rule = {"layer": ["encoder", "{i}", "down"], "keys": None}
    assert analysis.diagram.metadata.checkpoint["matching"][1:] == [expected_rule]
    apply_test_edit(analysis, node_edits.set_params, "encoder", {"repeat": 5})
    apply_fix(analysis, "Reinitialize")
    store = WeightStore(analysis)
    origins = [store.get_origin(("encoder", index, "up"), "bias") for index in range(5)]
    assert origins == ["checkpoint"] * 3 + ["initializer"] * 2


def test_command_and_python_agree_and_another_checkpoint_is_not_blocked(analysis, tmp_path):
    apply_test_edit(analysis, node_edits.set_params, "head", {"units": 7})
    diagram_files.write_diagram_file(analysis.diagram, diagram_path := tmp_path / "m.haibal.json")
    diagram = api.load(diagram_path)
    (problem,) = api.resolve(diagram).problems()
    result = CliRunner().invoke(cli.commands, ["shapes", str(diagram_path)])
    assert result.exit_code == 1 and problem.message in result.output
    other_file = tmp_path / "other.safetensors"
    arrays = save_arrays(
        other_file, make_linear_shapes("stem") | make_linear_shapes("head", units=7)
    )
    run = api.run(diagram, {"x": np.zeros((1, 4), "float32")}, weights=other_file)
    expected = arrays["head.weight"] @ arrays["stem.bias"] + arrays["head.bias"]
    np.testing.assert_allclose(run.outputs["head"][0], expected, atol=1e-5)
    assert not any("w.safetensors" in note for note in run.notes)
    diagram.use_checkpoint(other_file)
    assert api.resolve(diagram).problems() == []


def test_damaged_checkpoint_is_an_error(file):
    file.write_bytes(b"\1\0\2")
    (problem,) = analyze_in_directory(
        file.parent, *build_dense_chain("a", "b"), checkpoint=file.name
    ).list_problems()
    assert (problem.node, problem.severity, problem.diagnostic.file) == ("a", "error", file.name)


def test_edit_that_changes_no_weight_shape_does_not_match_again(analysis, monkeypatch):
    apply_test_edit(analysis, node_edits.set_params, "head", {"units": 7})
    monkeypatch.delattr(matcher, "match_checkpoint")
    apply_test_edit(analysis, node_edits.set_params, "head", {"activation": "relu"})
    apply_test_edit(analysis, append_layer, "ReLU", {})
    assert [problem.node for problem in analysis.list_errors()] == ["head"]


def test_block_has_an_error_until_another_block_reads_the_nested_arrays(file):
    save_arrays(file, make_linear_shapes("fc") | {"fc.norm.weight": (4,), "fc.norm.bias": (4,)})
    nodes = build_node_chain(
        (4,), ("fc", "Dense", {"units": 4}), ("norm", "LayerNormalization", {"epsilon": 1e-5})
    )
    source = {"file": file.name, "layout": "pytorch"}
    nodes.append(make_node("outer", "DefineWeights", "norm", name="fc", prefix="fc.", **source))
    nodes.append(make_node("inner", "DefineWeights", "outer", name="norm"))
    analysis = analyze_in_directory(file.parent, *nodes)
    (problem,) = analysis.list_errors()
    assert problem.node == "outer" and "fc.norm.weight" in problem.message
    apply_test_edit(analysis, node_edits.set_params, "inner", {"prefix": "fc.norm.", **source})
    assert analysis.list_errors() == []
