import re

import numpy as np
import pytest
from PySide6.QtWidgets import QLabel

import haibal_gui as hg
from haibal_gui.runtime.training import process
from haibal_gui.runtime.training.settings import read_settings
from haibal_gui.ui.panels.run.commands import show_run_panel
from haibal_gui.ui.panels.training.commands import show_train_panel
from tests.support.training_data import build_mlp, write_blobs
from tests.support.ui_driver import build_file_mime_data
from tests.write_generated import ROOT

TRAINING_TIMEOUT_MS = 240_000


def open_diagram(driver, diagram, directory):
    hg.save(diagram, directory / "model.haibal.json")
    driver.open_file(directory / "model.haibal.json")
    return show_train_panel(driver.window)


def refresh_panel(driver, panel):
    panel.refresh()
    driver.wait_for_tasks()


def choose_data(driver, panel, path):
    with driver.answer_dialogs(path):
        driver.click_button("Choose File…", panel)
    refresh_panel(driver, panel)


def fill_setting(driver, panel, name, text):
    panel.show_page(panel.settings_page)
    driver.click(panel.settings_page.fields[name])
    driver.press_keys("Ctrl+A")
    driver.type_text(f"{text}\n")


def wait_for_training(driver, panel):
    driver.qtbot.waitUntil(
        lambda: not (panel.is_preparing or panel.queue.process), timeout=TRAINING_TIMEOUT_MS
    )


def get_visible_text(widget):
    return " ".join(label.text() for label in widget.findChildren(QLabel) if label.isVisible())


def test_data_mismatch_has_a_fix_and_then_a_preview(driver, tmp_path):
    write_blobs(tmp_path / "blobs.npz")
    panel = open_diagram(driver, build_mlp([4], 10, "softmax"), tmp_path)
    choose_data(driver, panel, tmp_path / "blobs.npz")
    page = panel.data_page
    assert "3 classes" in get_visible_text(page)
    driver.click_button(page.preview.plan.problems[0].diagnostic.quick_fixes[0].label, page)
    refresh_panel(driver, panel)
    assert driver.nodes["head"].params["units"] == 3
    assert page.summary_label.text() == "120 samples: 96 for training, 24 for validation"
    assert page.class_table.table_model.rows == [("0", "40"), ("1", "40"), ("2", "40")]
    assert [box.currentText() for box in page.mapping_boxes.values()] == ["features", "answers"]


def test_chosen_column_is_saved_and_unreadable_data_is_reported(driver, tmp_path):
    (tmp_path / "table.csv").write_text("a,b,c\n" + "".join(f"{n}.5,{n},1.5\n" for n in range(9)))
    panel = open_diagram(driver, build_mlp([2], 1), tmp_path)
    choose_data(driver, panel, tmp_path / "table.csv")
    driver.choose_option(panel.data_page.mapping_boxes["head"], "a")
    refresh_panel(driver, panel)
    assert read_settings(driver.controller.diagram).targets == {"head": ["a"]}
    assert panel.data_page.sample_view.table.table_model.headers == ["Row", "Target", "b", "c"]
    (tmp_path / "table.csv").unlink()
    refresh_panel(driver, panel)
    assert "✕" in get_visible_text(panel.data_page)
    assert panel.data_page.sample_view.samples is None


def test_settings_are_undoable_and_invalid_values_are_refused(driver, tmp_path):
    panel = open_diagram(driver, build_mlp([4], 3), tmp_path)
    fill_setting(driver, panel, "learning_rate", "3e-2")
    fill_setting(driver, panel, "epochs", "0")
    assert "epochs=0 is invalid" in panel.settings_page.error_label.text()
    assert driver.controller.diagram.metadata.extra["training"] == {"learning_rate": 0.03}
    driver.press_keys("Ctrl+Z")
    assert "training" not in driver.controller.diagram.metadata.extra


def test_missing_torch_shows_the_install_command(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda name: None)
    panel = open_diagram(driver, build_mlp([4], 3), tmp_path)
    driver.click_button("Train", panel)
    assert 'pip install "haibal-gui[train]"' in panel.status_label.text()


def test_freezing_updates_the_trainable_count(driver, tmp_path):
    open_diagram(driver, build_mlp([4], 3), tmp_path)
    label = driver.window.totals.statistics_label
    driver.controller.set_selection(["head"])
    driver.trigger_action("freeze_upstream")
    assert "·  0 trainable" in label.text()
    driver.trigger_action("unfreeze")
    assert f"{8 * 3 + 3} trainable" in label.text()


def build_identity(directory, activation, **settings):
    diagram = hg.Diagram()
    diagram.add("Input", name="x", shape=["batch", 2])
    diagram.add("Dense", "x", name="head", units=2, use_bias=False, activation=activation)
    np.savez(directory / "weights.npz", **{"head.kernel": np.eye(2, dtype="f4")})
    diagram.use_checkpoint(directory / "weights.npz")
    diagram.set_training(**settings)
    return diagram


def test_confusion_matrix_opens_its_samples(driver, tmp_path):
    (tmp_path / "pets.csv").write_text("a,b,label\n1,0,cat\n0,1,dog\n0,2,cat\n0,3,dog\n")
    diagram = build_identity(tmp_path, "softmax", data=str(tmp_path / "pets.csv"))
    panel = open_diagram(driver, diagram, tmp_path)
    panel.show_page(page := panel.evaluate_page)
    driver.choose_option(page.split_box, "All rows")
    driver.wait_for_tasks()
    assert page.summary_label.text() == "Accuracy 75.0% on 4 samples"
    assert page.metric_table.table_model.rows[0] == ["cat", "100.0%", "50.0%", "2"]
    assert page.sample_label.text() == "1 sample of cat, predicted as dog"
    driver.click_row(page.confusion_table, 1, 1)
    driver.wait_for_tasks()
    assert page.sample_view.samples.rows.tolist() == [1, 3]


def test_regression_plots_predicted_against_actual(driver, tmp_path):
    x = np.array([[1, 2], [3, 4]], "f4")
    np.savez(tmp_path / "data.npz", x=x, head=x + 0.5)
    diagram = build_identity(tmp_path, "linear", data=str(tmp_path / "data.npz"))
    panel = open_diagram(driver, diagram, tmp_path)
    panel.show_page(page := panel.evaluate_page)
    driver.choose_option(page.split_box, "All rows")
    driver.wait_for_tasks()
    assert page.summary_label.text() == "MAE 0.5 on 2 samples"
    points = page.scatter_plot.series[0]
    assert (points.x.tolist(), points.y.tolist()) == ([1.5, 2.5, 3.5, 4.5], [1, 2, 3, 4])


def test_run_names_the_predicted_class(driver, tmp_path):
    diagram = build_identity(tmp_path, "softmax", class_names={"head": ["cat", "dog"]})
    open_diagram(driver, diagram, tmp_path)
    np.save(tmp_path / "x.npy", [[0, np.log(3)]])
    (run_panel := show_run_panel(driver.window)).set_input_file("x", tmp_path / "x.npy")
    driver.wait_for_tasks()
    assert run_panel.detail.message.text() == "Predicted: dog (75%)"


def test_run_plots_a_signal_as_lines(driver, tmp_path):
    diagram = hg.Diagram()
    diagram.add("ReLU", diagram.add("Input", name="x", shape=["batch", 5000, 2]))
    open_diagram(driver, diagram, tmp_path)
    signal = np.zeros((1, 5000, 2), "f4")
    signal[0, 1234, 1] = 7
    np.save(tmp_path / "x.npy", signal)
    (run_panel := show_run_panel(driver.window)).set_input_file("x", tmp_path / "x.npy")
    view = run_panel.detail.view
    driver.wait_until(lambda: view.line_plot and view.line_plot.series)
    assert view.line_plot.isVisible()
    line = view.line_plot.series[1]
    assert (line.x[line.y.argmax()], line.y.max()) == (1234, 7)


@pytest.mark.reference
def test_cnn_reaches_95_percent_on_digits_from_the_window(driver, tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    np.savez(tmp_path / "digits.npz", pixels=digits.images / 16, digit=digits.target)
    for line in ("input 8 8 1", "conv2d 32 3 relu", "flatten", "dense 10 softmax"):
        driver.canvas.setFocus()
        driver.type_text(f"{line}\n")
    panel = show_train_panel(driver.window)
    choose_data(driver, panel, tmp_path / "digits.npz")
    fill_setting(driver, panel, "epochs", 12)
    fill_setting(driver, panel, "learning_rate", 0.005)
    with driver.answer_dialogs("Save…", tmp_path / "digits.haibal.json"):
        driver.click_button("Train", panel)
    wait_for_training(driver, panel)
    assert [len(series.y) for series in panel.curves_page.metric_plot.series] == [12, 12]
    driver.click_button("Use Weights", panel)
    panel.show_page(page := panel.evaluate_page)
    driver.choose_option(page.source_box, "This diagram")
    driver.wait_for_tasks()
    (predictions,) = page.evaluation.outputs.values()
    assert len(predictions.rows) == round(0.2 * len(digits.target))
    assert np.mean(predictions.predicted == digits.target[predictions.rows]) >= 0.95


@pytest.mark.reference
def test_killed_and_stopped_runs_resume(driver, tmp_path):
    write_blobs(tmp_path / "blobs.npz")
    diagram = build_mlp([4], 3, "softmax")
    diagram.set_training(data=str(tmp_path / "blobs.npz"), epochs=100_000)
    panel = open_diagram(driver, diagram, tmp_path)
    epoch_count = 0
    for button, status in (("Train", "failed"), ("Resume", "stopped")):
        driver.click_button(button, panel)
        driver.qtbot.waitUntil(
            lambda count=epoch_count: (
                bool(panel.current_run) and len(panel.current_run.metrics) > count + 2
            ),
            timeout=TRAINING_TIMEOUT_MS,
        )
        if status == "failed":
            panel.queue.process.process.kill()
        else:
            driver.click_button("Stop", panel)
        wait_for_training(driver, panel)
        assert panel.status_label.text().strip("✕ ").startswith(f"run-001 {status}")
        epoch_count = len(panel.current_run.metrics)


@pytest.mark.reference
def test_sweep_lists_plots_and_reopens_its_runs(driver, tmp_path):
    write_blobs(tmp_path / "blobs.npz")
    diagram = build_mlp([4], 3, "softmax")
    diagram.set_variables(width=4)
    diagram.set("hidden", units="width")
    diagram.set_training(data=str(tmp_path / "blobs.npz"), epochs=2)
    panel = open_diagram(driver, diagram, tmp_path)
    panel.show_page(page := panel.runs_page)
    with driver.answer_dialogs("width = 2, 5"):
        driver.click_button("Sweep…", panel)
    wait_for_training(driver, panel)
    assert [row[:3] for row in page.table.table_model.rows] == [
        ["001-width=2", "finished", "2"],
        ["002-width=5", "finished", "2"],
    ]
    page.plot_tabs.setCurrentIndex(2)
    assert [series.x for series in page.plot.series] == [[2 * (4 + 3)], [5 * (4 + 3)]]
    driver.click_row(page.table, 0)
    driver.click_button("Open", page)
    driver.wait_for_tasks()
    assert driver.get_shape_text("hidden") == "[batch, 2]"


@pytest.mark.reference
def test_tutorial_ends_with_a_trained_model(driver, tmp_path, monkeypatch):
    section = (ROOT / "docs/tutorial.md").read_text("utf-8").partition("## Train a model")[2]
    script, typed_lines = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    driver.type_text(typed_lines)
    driver.press_keys("Ctrl+Shift+T")
    panel = driver.window.get_panel("train_dock")
    choose_data(driver, panel, tmp_path / "vibration.npz")
    driver.click_button("Set units to 3", panel)
    fill_setting(driver, panel, "learning_rate", 0.01)
    with driver.answer_dialogs("Save…", tmp_path / "vibration.haibal.json"):
        driver.click_button("Train", panel)
    wait_for_training(driver, panel)
    panel.show_page(panel.evaluate_page)
    driver.wait_for_tasks()
    assert panel.evaluate_page.evaluation.metrics["accuracy"] > 0.95
    driver.click_button("Use Weights", panel)
    driver.canvas.fit_view()
    driver.drop_data(
        build_file_mime_data(tmp_path / "unknown.npy"), driver.get_node_position("input")
    )
    driver.wait_for_tasks()
    assert (
        driver.window.get_panel("run_dock").detail.message.text().startswith("Predicted: bearing")
    )
