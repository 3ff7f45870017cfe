"""The Run panel. Expected numbers are worked by hand."""

import threading

import numpy as np
import pytest
from PySide6.QtCore import QPointF
from PySide6.QtGui import QColor, QImage

from haibal_gui.ui.panels.run import panel as panel_module
from haibal_gui.ui.widgets import theme
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import load_chain, place_in_row
from tests.support.ui_driver import build_file_mime_data

SUBNETS = {
    "Block": {
        "nodes": place_in_row(make_input("in", 2), make_node("twice", "Rescaling", "in", scale=2))
    }
}
SUBNETS["Block"]["nodes"] += [make_node("out", "Output", "twice") | {"position": [704, 0]}]


@pytest.fixture
def panel(window):
    return window.get_panel("run_dock")


def load_affine_model(driver):
    """y = 2x + 1"""
    twice = make_node("twice", "Rescaling", "x", scale=2)
    driver.load_nodes(
        *place_in_row(
            make_input("x", 2), twice, make_node("y", "Rescaling", "twice", scale=1, offset=1)
        )
    )


def run_model(driver):
    driver.press_keys("Ctrl+R")
    driver.wait_for_tasks()


def drop_file(driver, path, name):
    driver.drop_data(build_file_mime_data(path), driver.get_node_position(name))
    driver.wait_for_tasks()


def trigger_context_action(driver, point, text):
    driver.activate_menu_item(driver.open_context_menu(point)[text])
    driver.wait_for_tasks()


def get_rows(panel):
    return [(line.title, line.detail) for line in panel.table_model.rows if line.probe_ref]


def get_matrix(panel):
    return panel.detail.view.matrix.tolist()


def test_random_run_uses_size_overrides_and_reports_undefined_weights(driver, panel):
    load_chain(driver)
    driver.fill_field("try_batch", "5")
    run_model(driver)
    assert get_rows(panel) == [("x", "random"), ("b", "[5, 8]")]
    assert "weights of a and b are randomly initialized" in panel.notes_label.text()
    first = get_matrix(panel)
    run_model(driver)
    assert get_matrix(panel) == first
    driver.fill_field("run_seed", "1")
    driver.wait_until(lambda: "the inputs have changed" in panel.status_label.text())
    driver.fill_field("run_size_batch", "3\n")
    driver.wait_for_tasks()
    assert get_rows(panel)[1] == ("b", "[3, 8]") and get_matrix(panel)[0] != first[0]
    assert driver.controller.analysis.size_overrides == {"batch": 5}


def test_dropped_csv_binds_sizes_and_results_are_saved(driver, panel, tmp_path):
    load_affine_model(driver)
    driver.fill_field("try_batch", "5")
    (table := tmp_path / "x.csv").write_text("1.5,2\n3,4\n")
    drop_file(driver, table, "x")
    assert get_rows(panel)[0] == ("x", "x.csv") and get_matrix(panel) == [[4, 5], [7, 9]]
    with driver.answer_dialogs(tmp_path / "out.npz"):
        driver.click_button("Save…", panel)
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [[4, 5], [7, 9]]
    driver.click_row(panel.table, 1)
    driver.click_button("Use Random")
    assert get_rows(panel)[0] == ("x", "random") and "Stale" in panel.status_label.text()


def test_save_does_not_overwrite_input_file(driver, panel, tmp_path):
    load_affine_model(driver)
    np.savez(file := tmp_path / "in.npz", x=[[1, 2]])
    driver.trigger_action("run_dock")
    with driver.answer_dialogs(file):
        driver.click_button("Choose File…")
    assert get_matrix(panel) == [[3, 5]]
    with driver.answer_dialogs(tmp_path / "in", "Replace", "OK") as messages:
        driver.click_button("Save…", panel)
    assert "is read to compute" in messages[-1] and list(np.load(file)) == ["x"]


def test_image_input_preserves_axes_and_channels(driver, panel, tmp_path):
    driver.load_nodes(*place_in_row(make_input("x", "H", "W", 3), make_node("y", "Identity", "x")))
    image = QImage(3, 2, QImage.Format.Format_RGB888)
    image.fill(QColor(0, 0, 0))
    image.setPixelColor(2, 1, QColor(10, 20, 30))
    image.save(str(file := tmp_path / "dot.PNG"))
    drop_file(driver, file, "x")
    assert panel.run_result.run.outputs["y"][0, 1, 2].tolist() == [10, 20, 30]
    assert get_matrix(panel) == [[0, 0, 0], [0, 0, 10]]
    assert "0 to 255" in panel.notes_label.text()


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [("x.csv", b"1,2,3\n4,5,6\n", "takes [batch, 2]"), ("x.npy", b"\x93NUMPY?", "x.npy")],
)
def test_invalid_input_file_shows_error(driver, panel, tmp_path, name, content, expected_message):
    load_affine_model(driver)
    (tmp_path / name).write_bytes(content)
    drop_file(driver, tmp_path / name, "x")
    assert expected_message in panel.status_label.text() and panel.run_result is None


def test_probe_shows_tensor_and_badge(driver, panel, tmp_path):
    load_affine_model(driver)
    np.save(file := tmp_path / "x.npy", [[1, 2]])
    drop_file(driver, file, "x")

    def is_marked():
        pin = driver.get_output_position("twice") + QPointF(22 * driver.canvas.view.zoom - 6, 16)
        return (
            driver.canvas.grab().toImage().pixelColor(pin.toPoint())
            == theme.get_current_theme().accent
        )

    assert not is_marked()
    trigger_context_action(driver, driver.get_wire_position("y"), "Probe")
    assert get_matrix(panel) == [[2, 4]] and is_marked()
    driver.select_nodes("x")
    trigger_context_action(driver, driver.get_wire_position("y"), "Remove Probe")
    assert len(get_rows(panel)) == 2 and not is_marked()


def test_probe_targets_one_subnet_repeat(driver, panel, tmp_path):
    driver.load_nodes(
        *place_in_row(make_input("x", 2), make_node("b", "Block", {"in": "x"}, repeat=3)),
        subnets=SUBNETS,
    )
    np.save(file := tmp_path / "x.npy", [[1, 3]])
    drop_file(driver, file, "x")
    driver.controller.enter_subnet(("b", 1))
    trigger_context_action(driver, driver.get_wire_position("out"), "Probe")
    assert (panel.selected_row.title, get_matrix(panel)) == ("1  b/1/twice", [[4, 12]])
    trigger_context_action(driver, driver.get_wire_position("twice"), "Probe")
    assert get_matrix(panel) == [[2, 6]]


def test_attention_scores_show_one_map_per_head(driver, panel):
    wires = {"query": "x", "value": "x"}
    heads = make_node(
        "a", "MultiHeadAttention", wires, num_heads=2, key_dim=4, use_causal_mask=True
    )
    driver.load_nodes(*place_in_row(make_input("x", 3, 4), heads))
    trigger_context_action(driver, driver.get_node_position("a"), "Probe Attention Scores")
    assert get_matrix(panel)[0] == [1, 0, 0, 1, 0, 0]  # The first position attends only to itself.
    driver.choose_option(panel.detail.view.part_chooser, "head 1")
    np.testing.assert_allclose(np.tril(get_matrix(panel)).sum(axis=1), [1, 1, 1], rtol=1e-6)


def test_probe_on_deleted_node_does_not_block_run(driver, panel):
    load_affine_model(driver)
    trigger_context_action(driver, driver.get_node_position("y"), "Probe")
    driver.select_nodes("y")
    driver.press_keys("Del")
    run_model(driver)
    assert [title for title, _ in get_rows(panel)] == [
        "x",
        "twice",
    ] and not panel.status_label.text()


def test_comparison_selects_first_mismatched_layer(driver, panel, tmp_path):
    load_affine_model(driver)
    np.savez(file := tmp_path / "keras.npz", y=[[4, 7]], twice=[[3, 6]], x=[[1, 2]])
    with driver.answer_dialogs(file):
        driver.trigger_action("compare")
    assert get_rows(panel)[-3:] == [("x", "✓ exact"), ("twice", "≠ 2"), ("y", "≠ 2")]
    assert (
        driver.selected_names == ["twice"]
        and "4 where 6 was expected" in panel.detail.message.text()
    )
    driver.fill_field("scale", "3")
    run_model(driver)
    assert panel.status_label.text() == "✓  Nothing differs in 3 arrays."
    driver.click_button("Stop Comparing")
    assert len(get_rows(panel)) == 2


def test_results_become_stale_on_model_edit_but_not_on_move(driver, panel):
    load_chain(driver)
    run_model(driver)
    driver.select_nodes("a")
    driver.fill_field("units", "3")
    driver.wait_until(lambda: "the diagram has changed" in panel.status_label.text())
    driver.press_keys("Ctrl+Z")
    driver.drag(driver.get_node_position("b"), driver.get_node_position("b") + QPointF(0, 90))
    driver.wait_until(lambda: not panel.status_label.text())
    driver.press_keys("Ctrl+N")
    driver.wait_until(lambda: not get_rows(panel))


def test_run_error_names_placeholder(driver, panel):
    custom = make_node(
        "mine", "Placeholder", ["x"], class_name="Mine", output_shapes=[["batch", 2]]
    )
    driver.load_nodes(*place_in_row(make_input("x", 2), custom))
    run_model(driver)
    assert "Cannot run" in panel.status_label.text() and "mine" in panel.status_label.text()


@pytest.mark.parametrize("button_location", ["panel", "status bar"])
def test_cancel_stops_background_run(driver, panel, monkeypatch, button_location):
    def run_until_cancelled(request, progress):
        while not threading.Event().wait(0.005):
            progress(0.5, "Running the model")

    monkeypatch.setattr(panel_module, "execute_run", run_until_cancelled)
    load_chain(driver)
    driver.press_keys("Ctrl+R")
    driver.wait_until(driver.window.task_runner.isVisible)
    driver.click_button(
        "Cancel", panel if button_location == "panel" else driver.window.task_runner
    )
    driver.wait_for_tasks()
    driver.wait_until(lambda: panel.run_button.text() == "Run")
    assert panel.run_result is None and not panel.status_label.text()
