"""Input files and probes: renames, undo and saving. Expected numbers are worked by hand."""

import json

import numpy as np
import pytest

from haibal_gui.core.errors import FileError
from haibal_gui.editing import subnets
from haibal_gui.io.diagram_files import parse_diagram, write_diagram_file
from haibal_gui.model import naming
from haibal_gui.model.diagram import Transaction
from tests.support.diagrams import make_diagram, make_input, make_node
from tests.support.ui_diagrams import place_in_row


@pytest.fixture
def panel(driver, tmp_path):
    """The Run panel of y = 2x + 1, with x = [1, 2] and a probe on 2x."""
    twice = make_node("twice", "Rescaling", "x", scale=2)
    offset = make_node("y", "Rescaling", "twice", scale=1, offset=1)
    driver.load_nodes(*place_in_row(make_input("x", 2), twice, offset))
    np.savez(tmp_path / "in.npz", x=[[1, 2]], other=[[7, 7]])
    panel = driver.window.show_dock("run_dock")
    panel.set_input_file("x", tmp_path / "in.npz")
    panel.add_probe((("twice",), None))
    driver.wait_for_tasks()
    return panel


def compute_probes(driver, panel):
    panel.start_run()
    driver.wait_for_tasks()
    assert not panel.status_label.text()
    return {probe.node: array.tolist() for probe, array in panel.run_result.run.probed.items()}


def test_input_file_and_probe_follow_renames_and_undo(driver, panel):
    driver.controller.rename_node("x", "other")
    driver.controller.rename_node("twice", "doubled")
    assert compute_probes(driver, panel) == {("doubled",): [[2, 4]]}
    driver.controller.undo()
    driver.controller.undo()
    assert compute_probes(driver, panel) == {("twice",): [[2, 4]]}


def test_probe_follows_its_node_into_a_subnet(driver, panel):
    with driver.controller.record_edit("Create subnet") as transaction:
        subnets.extract_subnet(transaction, driver.controller.graph_analysis, ["twice"], "Block")
    ((path, values),) = compute_probes(driver, panel).items()
    assert (path[1:], values) == (("twice",), [[2, 4]])


def test_probe_follows_a_renamed_subnet_output():
    block = [make_input("input", 2), *(make_node(name, "Output", "input") for name in "ab")]
    diagram = make_diagram(
        make_input("x", 2),
        make_node("s", "Block", "x"),
        subnets={"Block": {"nodes": block}},
        run_setup={"probes": [{"node": "s", "output": "b"}, {"node": ["s", "b"]}]},
    )
    naming.rename_node(Transaction(diagram, "Block"), "b", "c")
    assert diagram.metadata.run_setup.probes == ((("s",), "c"), (("s", "c"), None))


def test_run_setup_is_saved_relative_to_the_diagram(driver, panel, tmp_path):
    (tmp_path / "models").mkdir()
    write_diagram_file(driver.controller.diagram, path := tmp_path / "models/m.haibal.json")
    assert json.loads(path.read_text())["run_setup"] == {
        "inputs": {"x": {"file": "../in.npz"}},
        "probes": [{"node": "twice"}],
    }
    driver.open_file(path)
    assert compute_probes(driver, panel) == {("twice",): [[2, 4]]}


def test_deleted_nodes_are_not_saved_and_undo_restores_them(driver, panel):
    before = driver.serialize_diagram()
    with driver.controller.record_edit("Delete") as transaction:
        transaction.remove_node("x")
        transaction.remove_node("twice")
    assert "run_setup" not in driver.serialize_diagram()
    driver.controller.undo()
    assert driver.serialize_diagram() == before


def test_removing_a_probe_is_one_undo_step_and_keeps_results_current(driver, panel):
    with driver.assert_one_undo_step():
        panel.remove_probes([(("twice",), None)])
    assert panel.run_result.get_stale_reason(driver.controller) == ""


def test_probe_path_must_start_with_a_name():
    data = {"format": "haibal-diagram", "version": 1, "run_setup": {"probes": [{"node": [0]}]}}
    with pytest.raises(FileError, match='"node" of probe 0 must start with a name'):
        parse_diagram(json.dumps(data), "model")
