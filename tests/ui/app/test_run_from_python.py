"""The editor, opened by a script."""

import numpy as np

import haibal_gui as hg
from tests.support.ui_driver import UiDriver


def test_edit_copies_diagram_and_saves_in_memory_arrays(qtbot, tmp_path):
    diagram, kernel = hg.Diagram(), np.arange(200, dtype="f4").reshape(100, 2)
    diagram.add("Dense", diagram.add("Input", shape=["batch", 100]), units=2)
    diagram.define_weights("dense", {"kernel": kernel})
    driver = UiDriver(hg.edit(diagram), qtbot)
    qtbot.addWidget(driver.window)
    driver.controller.rename_node("dense", "head")
    with driver.answer_dialogs(file := tmp_path / "m.haibal.json"):
        driver.trigger_action("save")
    assert "dense" in diagram.nodes and '"file": "m.weights/' in file.read_text()
    assert hg.read_weights(hg.load(file), "head")["kernel"].tolist() == kernel.tolist()
