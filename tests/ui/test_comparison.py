"""Compare With, and Keep Compatible Weights."""

import numpy as np
import pytest
from click.testing import CliRunner
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QPlainTextEdit

import haibal_gui as hg
from haibal_gui import cli
from haibal_gui.core.resources import RESOURCES
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.io.diff_inputs import analyze_diff_input
from haibal_gui.runtime.training.preparation import prepare_run
from haibal_gui.ui.panels.diff.window import Comparison, ComparisonWindow
from tests.support.diff_models import (
    build_classifier,
    build_trained_classifier,
    write_repeated_model,
)
from tests.support.ui_driver import find_button


def save_model(diagram, path):
    hg.save(diagram, path)
    return path


def get_comparison_window(driver):
    driver.wait_for_tasks()
    return driver.window.findChild(ComparisonWindow)


def list_node_changes(comparison_window):
    return [(x.path, x.change) for x in comparison_window.comparison.diff.nodes]


def test_comparison_with_file_shows_both_models_and_steps_through_changes(driver, tmp_path):
    old = build_classifier()
    old.add("ReLU", "head", name="relu")
    driver.open_file(save_model(build_classifier(3), tmp_path / "new.haibal.json"))
    with driver.answer_dialogs(save_model(old, tmp_path / "old.haibal.json")):
        driver.trigger_action("compare_file")
    window = get_comparison_window(driver)
    assert set(window.canvas.drawing.scene.rows) == {"x", "dense", "head", "relu"}
    assert window.canvas.drawing.marks == {"head": ["changed", "incompatible"], "relu": ["removed"]}
    for button, expected_name in (("Next", "head"), ("Next", "relu"), ("Previous", "head")):
        driver.click_button(button, window)
        assert window.canvas.selected_name == expected_name
    assert not find_button(window, "Keep Compatible Weights").isEnabled()
    with driver.answer_dialogs(tmp_path / "diff.png"):
        driver.click_button("Save Image…", window)
    assert (tmp_path / "diff.png").read_bytes().startswith(b"\x89PNG")


def test_comparison_with_tab_enters_subnets(driver, tmp_path, qtbot):
    driver.open_file(write_repeated_model(tmp_path / "other.json", width=9))
    driver.open_file(write_repeated_model(tmp_path / "old.json"))
    driver.open_file(write_repeated_model(tmp_path / "new.json", inner_name="expand"))
    with driver.answer_dialogs("old"):
        driver.trigger_action("compare_tab")
    window = get_comparison_window(driver)
    canvas = window.canvas
    assert canvas.drawing.marks == {"blocks": ["inside"]}
    driver.click_button("Next", window)
    assert (canvas.drawing.path, canvas.selected_name) == (("blocks", 0), "expand")
    driver.click_button("Up", window)
    centre = canvas.view.to_screen_rect(canvas.drawing.scene.get_box("blocks")).center().toPoint()
    qtbot.mouseDClick(canvas, Qt.MouseButton.LeftButton, pos=centre)
    assert canvas.drawing.marks == {"expand": ["renamed"]}


def test_refresh_follows_edits_while_a_change_is_selected(driver, tmp_path):
    diagram = build_classifier()
    diagram.add("Softmax", diagram.add("ReLU", "head", name="relu"), name="softmax")
    driver.open_file(save_model(diagram, tmp_path / "model.haibal.json"))
    driver.select_nodes("relu", "softmax")
    driver.trigger_action("delete")
    driver.trigger_action("compare_saved")
    window = get_comparison_window(driver)
    driver.click_button("Next", window)
    driver.window.editor.undo()
    driver.click_button("Refresh", window)
    assert list_node_changes(get_comparison_window(driver)) == []
    assert window.canvas.selected_name is None
    driver.trigger_action("close")
    driver.wait_until(lambda: driver.window.findChild(ComparisonWindow) is None)


def test_comparison_with_training_run(driver, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((20, 8), "float32"), y=np.arange(20) % 10)
    diagram = build_classifier()
    diagram.set_training(data=tmp_path / "data.npz")
    driver.open_file(save_model(diagram, tmp_path / "model.haibal.json"))
    editor = driver.window.editor
    prepare_run(editor.diagram.create_snapshot(), tmp_path / "model.runs" / "run-001")
    editor.rename_node("head", "logits")
    driver.trigger_action("compare_run")
    assert list_node_changes(get_comparison_window(driver)) == [(("logits",), "renamed")]


def test_keep_compatible_weights_after_editing_the_saved_version(driver, tmp_path):
    diagram, arrays = build_trained_classifier(tmp_path / "weights.npz")
    driver.open_file(path := save_model(diagram, tmp_path / "model.haibal.json"))
    editor = driver.window.editor
    driver.select_nodes("head")
    driver.fill_field("units", "3")
    editor.rename_node("dense", "hidden")
    driver.trigger_action("compare_saved")
    window = get_comparison_window(driver)
    checkpoint = editor.diagram.metadata.checkpoint
    driver.click_button("Keep Compatible Weights", window)
    driver.wait_until(lambda: window.findChild(QPlainTextEdit))
    report = window.findChild(QPlainTextEdit)
    assert report.toPlainText() == "head: kernel, bias"
    driver.click_button("OK", report.window())
    driver.wait_for_tasks()
    assert not editor.analysis.list_errors()

    editor.undo()
    assert editor.diagram.metadata.checkpoint == checkpoint
    editor.redo()
    window.close()
    driver.trigger_action("save")
    driver.wait_for_tasks()
    (tmp_path / "weights.npz").unlink()
    kernel = hg.read_weights(hg.load(path), "hidden")["kernel"]
    np.testing.assert_array_equal(kernel, arrays["dense/kernel"])


@pytest.mark.parametrize(
    ("old_name", "new_name"), [("broken", "forecaster"), ("gpt", "minilm"), ("unet", "broken")]
)
def test_every_change_between_unrelated_models_is_shown(qtbot, old_name, new_name):
    paths = (RESOURCES / "examples" / f"{name}.haibal.json" for name in (old_name, new_name))
    window = ComparisonWindow(Comparison(ModelDiff(*map(analyze_diff_input, paths)), "Title"))
    qtbot.addWidget(window)
    window.grab()
    for index in window.change_list.list_change_indexes():
        window.change_list.step_selection(1)
        is_variable = not window.change_list.rows[index].path
        assert is_variable or window.canvas.selected_name in window.canvas.drawing.scene.rows
        window.canvas.grab()


def test_difftool_window_waits_until_it_is_closed(qapp, tmp_path):
    path = save_model(build_classifier(), tmp_path / "model.haibal.json")
    titles = []

    def close_window():
        titles.append((window := qapp.activeModalWidget()).windowTitle())
        window.close()

    timer = QTimer(interval=10, timeout=lambda: qapp.activeModalWidget() and close_window())
    timer.start()
    result = CliRunner().invoke(cli.diff, ["--window", "--base", str(path), "/dev/null", str(path)])
    timer.stop()
    assert (result.exit_code, titles) == (1, [f"Comparison: {path}"])
