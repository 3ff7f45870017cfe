"""Fingerprints detect a weight file whose values changed while its shapes did not."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from haibal_gui import api, cli
from haibal_gui.core.errors import DiagramError
from haibal_gui.editing import node_edits
from haibal_gui.fixes import quick_fixes
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import referenced_files
from haibal_gui.serialization.arrays import write_arrays, write_tables
from haibal_gui.serialization.fingerprints import compute_fingerprint
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.matching.matcher import match_checkpoint
from haibal_gui.weights.source_candidates import list_match_candidates
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import apply_test_edit, list_messages
from tests.support.weight_models import (
    analyze_in_directory,
    analyze_layer_with_block,
    build_node_chain,
)


def write_weights(path, value):
    arrays = {"it.kernel": np.full((3, 2), value, "f4"), "it.bias": np.zeros(2, "f4")}
    (write_arrays if path.suffix else write_tables)(path, arrays)


def analyze_with_file(file, route):
    if route == "checkpoint":
        analysis = analyze_in_directory(
            file.parent, *build_node_chain((3,), ("it", "Dense", {"units": 2}))
        )
        apply_test_edit(analysis, match_checkpoint(analysis, file).save_checkpoint)
        return analysis
    analysis = analyze_layer_with_block(file.parent, (3,), "Dense", {"units": 2})
    block = analysis.top.results["define"].config.values
    weight = "kernel" if route == "weight" else None
    candidate = list_match_candidates(file, analysis.locate(("it",)), block, weight)[0]
    apply_test_edit(analysis, node_edits.set_params, "define", candidate.params)
    return analysis


@pytest.mark.parametrize("route", ["block", "weight", "checkpoint"])
@pytest.mark.parametrize("name", ["w.safetensors", "tables"])
def test_new_values_are_an_error_until_they_are_accepted(tmp_path, route, name):
    write_weights(tmp_path / name, 1)
    analysis = analyze_with_file(tmp_path / name, route)
    assert list_messages(analysis) == []
    write_weights(tmp_path / name, 2)
    analysis.restart()
    (problem,) = analysis.list_problems()
    assert (problem.severity, problem.diagnostic.file) == ("error", name)
    with pytest.raises(DiagramError, match=f"{name} has changed"):
        WeightStore(analysis)
    (quick_fix,) = quick_fixes.find_verified_fixes(analysis, problem)
    assert quick_fix.label == "Use the new values"
    apply_test_edit(analysis, quick_fixes.apply_quick_fix, analysis, problem.path, quick_fix)
    assert list_messages(analysis) == []
    assert WeightStore(analysis).read_weight(("it",), "kernel")[0, 0] == 2


@pytest.mark.parametrize("route", ["block", "weight", "checkpoint"])
def test_change_after_the_analysis_stops_reading(tmp_path, route):
    write_weights(tmp_path / "w.safetensors", 1)
    analysis = analyze_with_file(tmp_path / "w.safetensors", route)
    write_weights(tmp_path / "w.safetensors", 2)
    with pytest.raises(DiagramError, match="has changed"):
        WeightStore(analysis)


@pytest.mark.parametrize("route", ["block", "weight", "checkpoint"])
def test_changed_file_stops_exports_and_runs_until_the_command_accepts_it(tmp_path, route):
    weights_path, diagram_path = tmp_path / "w.safetensors", tmp_path / "m.haibal.json"
    inputs = {"x": np.ones((1, 3), "float32")}
    write_weights(weights_path, 1)
    diagram_files.write_diagram_file(analyze_with_file(weights_path, route).diagram, diagram_path)
    write_weights(weights_path, 2)
    diagram = api.load(diagram_path)
    targets = {"o.onnx": None, "o.npz": None, "k.py": "keras", "t.py": "pytorch", "o": "labview"}
    for name, target in targets.items():
        with pytest.raises(DiagramError, match=r"has changed.*accept-weights.*accept_weights"):
            api.export(diagram, tmp_path / name, to=target)
    with pytest.raises(DiagramError, match="has changed"):
        api.run(diagram, inputs)
    assert set(tmp_path.iterdir()) == {weights_path, diagram_path}
    assert CliRunner().invoke(cli.commands, ["accept-weights", str(diagram_path)]).exit_code == 0
    assert api.run(api.load(diagram_path), inputs).outputs["it"].tolist() == [[6, 6]]


def test_fingerprint_survives_copying_and_is_renewed_by_relocation(tmp_path):
    (tmp_path / "a/sub").mkdir(parents=True)
    write_weights(tmp_path / "a/w.npz", 1)
    diagram_files.write_diagram_file(
        analyze_with_file(tmp_path / "a/w.npz", "block").diagram, tmp_path / "a/sub/m.haibal.json"
    )
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    analysis = analyze_diagram(load_diagram(tmp_path / "b/sub/m.haibal.json"))
    assert list_messages(analysis) == []
    write_weights(tmp_path / "b/w.npz", 2)
    analysis.restart()
    assert "../w.npz has changed" in list_messages(analysis)[0]
    apply_test_edit(analysis, referenced_files.relocate_reference, "../w.npz", tmp_path / "a/w.npz")
    assert list_messages(analysis) == []
    apply_test_edit(analysis, node_edits.set_params, "define", {"file": "../w.npz"})
    assert "fingerprint" not in analysis.diagram.nodes["define"].params


def test_snippet_preserves_fingerprint(tmp_path, require_qt):
    write_weights(tmp_path / "w.npz", 1)
    diagram_files.write_diagram_file(
        analyze_with_file(tmp_path / "w.npz", "block").diagram, tmp_path / "m.haibal.json"
    )
    api.export(api.load(tmp_path / "m.haibal.json"), tmp_path / "m.png")
    assert list_messages(analyze_diagram(load_diagram(tmp_path / "m.png"))) == []
    write_weights(tmp_path / "w.npz", 2)
    assert "has changed" in list_messages(analyze_diagram(load_diagram(tmp_path / "m.png")))[0]


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_small_array_of_a_large_file_is_covered(tmp_path, name):
    arrays = {f"{letter}{index}": np.zeros(4096, "f4") for letter in "az" for index in range(200)}
    arrays["it.kernel"] = np.zeros((3, 2), "f4")
    fingerprints = set()
    for key in sorted(arrays)[190:210]:
        changed_array = arrays[key].copy()
        changed_array.flat[0] = 1
        write_arrays(tmp_path / name, arrays | {key: changed_array})
        fingerprints.add(compute_fingerprint(tmp_path / name))
    assert len(fingerprints) == 20


def test_fingerprint_of_two_fields_is_still_accepted(tmp_path):
    write_arrays(path := tmp_path / "w.npz", {"it.kernel": np.zeros((600, 600), "f4")})
    size, sampled_hash, _ = compute_fingerprint(path).split(":")
    nodes = build_node_chain((600,), ("it", "Dense", {"units": 600, "use_bias": False}))
    checkpoint = {"file": path.name, "fingerprint": f"{size}:{sampled_hash}"}
    assert list_messages(analyze_in_directory(tmp_path, *nodes, checkpoint=checkpoint)) == []


def test_large_file_is_sampled_to_its_end(tmp_path):
    with (tmp_path / "big").open("wb") as stream:
        stream.truncate(2**26)
    before = compute_fingerprint(tmp_path / "big")
    with (tmp_path / "big").open("r+b") as stream:
        stream.seek(2**26 - 1)
        stream.write(b"x")
    shutil.move(tmp_path / "big", tmp_path / "other")
    assert before.startswith(f"{2**26}:") and compute_fingerprint(tmp_path / "other") != before
