"""Dropped files, Locate, the checkpoint's matching, the values dock and exports."""

import json
import pickle

import numpy as np
import pytest
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QMessageBox, QPushButton
from safetensors.numpy import save_file

from haibal_gui.editing import node_edits
from haibal_gui.ui.panels.weights.candidate_dialog import CandidateDialog
from haibal_gui.ui.panels.weights.export_dialog import WeightExportDialog
from haibal_gui.ui.panels.weights.matching_dialog import MatchingDialog
from haibal_gui.ui.widgets import dialogs
from tests.support.ui_weights import (
    create_node_json,
    drop_file,
    open_dense_model,
    open_nodes,
    select_option,
)

LEFT_BUTTON = Qt.MouseButton.LeftButton
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def save_arrays(path, **arrays):
    np.savez(path, **{key.replace("__", "."): values for key, values in arrays.items()})
    return path


def wait_for_widget(qtbot, parent, widget_class, text=None):
    def find():
        visible_widgets = (w for w in parent.findChildren(widget_class) if w.isVisible())
        return next((w for w in visible_widgets if text is None or w.text() == text), None)

    qtbot.waitUntil(lambda: find() is not None)
    return find()


def select_candidate(qtbot, dialog, index):
    assert not dialog.ok_button.isEnabled()
    position = dialog.option_list.visualRect(dialog.option_list.model().index(index, 0)).center()
    qtbot.mouseClick(dialog.option_list.viewport(), LEFT_BUTTON, pos=position)
    qtbot.mouseClick(dialog.ok_button, LEFT_BUTTON)


def get_params(window, name="define"):
    diagram_node = window.editor.diagram.nodes.get(name)
    return diagram_node.params if diagram_node else {}


@pytest.fixture
def torch_file(tmp_path):
    return save_arrays(tmp_path / "w.npz", fc__weight=WEIGHT, fc__bias=np.ones(2))


def test_drop_on_block_detects_layout(window, qtbot, tmp_path, torch_file):
    open_dense_model(window, tmp_path)
    drop_file(window, torch_file, "define")
    expected_params = {"name": "dense", "layout": "pytorch", "file": "w.npz", "prefix": "fc."}
    qtbot.waitUntil(lambda: get_params(window).items() >= expected_params.items())
    panel = window.show_dock("values_dock")
    qtbot.waitUntil(lambda: panel.view.matrix.tolist() == [[0, 3], [1, 4], [2, 5]])
    assert panel.origin_label.text() == "From the block define."


def test_square_matrix_prompts_for_layout(window, qtbot, tmp_path):
    open_dense_model(window, tmp_path, units=3)
    np.save(tmp_path / "m.npy", np.eye(3))
    drop_file(window, tmp_path / "m.npy", "define")
    select_candidate(qtbot, wait_for_widget(qtbot, window, CandidateDialog), 1)
    assert get_params(window)["layout"] == "pytorch"


def test_mismatched_file_is_diagnosed(window, qtbot, tmp_path, torch_file, monkeypatch):
    prompts = []
    monkeypatch.setattr(dialogs, "ask_question", lambda _, text, answers: prompts.append(text))
    open_dense_model(window, tmp_path, units=5)
    drop_file(window, torch_file, "define")
    qtbot.waitUntil(lambda: bool(prompts))
    assert "These arrays imply units 2." in prompts[0]
    assert get_params(window) == {"name": "dense"}


def test_drop_on_layer_adds_block_in_one_undo_step(window, qtbot, tmp_path, torch_file):
    open_dense_model(window, tmp_path, block=False)
    drop_file(window, torch_file, "dense")
    qtbot.waitUntil(lambda: get_params(window, "define_weights").get("prefix") == "fc.")
    assert not window.editor.get_problems()
    assert len(window.editor.document.history.undo_stack) == 1


def test_pickle_file_is_rejected(window, qtbot, tmp_path):
    open_dense_model(window, tmp_path)
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"a": 1}))
    drop_file(window, tmp_path / "w.pkl")
    assert "pickle" in wait_for_widget(qtbot, window, QMessageBox).text()


@pytest.mark.parametrize("widget_name", ["inspector", "canvas", "problems"])
def test_locate_updates_moved_file_reference(
    window, qtbot, tmp_path, torch_file, monkeypatch, widget_name
):
    open_dense_model(window, tmp_path)
    drop_file(window, torch_file, "define")
    qtbot.waitUntil(lambda: "file" in get_params(window))
    moved = torch_file.rename(tmp_path / "moved.npz")
    window.editor.check_referenced_files()
    monkeypatch.setattr(dialogs, "prompt_open_paths", lambda *_: [moved])
    if widget_name == "problems":
        parent = window.show_dock("problems_dock")
        qtbot.waitUntil(lambda: parent.table_model.rowCount() == 1)
        parent.table.selectRow(0)
    else:
        parent = getattr(window, widget_name)
    qtbot.mouseClick(wait_for_widget(qtbot, parent, QPushButton, "Locate…"), LEFT_BUTTON)
    assert get_params(window)["file"] == "moved.npz"
    assert not window.editor.get_problems()


@pytest.fixture
def ambiguous_dialog(window, qtbot, tmp_path):
    """The matching dialog for two identical layers, with uninformative array names."""
    dense = [
        create_node_json(name, "Dense", "x", units=2, use_bias=False) for name in ("left", "right")
    ]
    open_nodes(window, tmp_path, [create_node_json("x", "Input", shape=["batch", 3]), *dense])
    drop_file(
        window,
        save_arrays(tmp_path / "c.npz", a__weight=WEIGHT, b__weight=-WEIGHT, step=np.ones(7)),
    )
    return wait_for_widget(qtbot, window, MatchingDialog)


def get_states(dialog):
    return [line.row.state for line in dialog.table_model.rows if line.row.match]


def test_ambiguous_matches_are_resolved_manually(
    window, qtbot, ambiguous_dialog, tmp_path, monkeypatch
):
    assert get_states(ambiguous_dialog) == ["ambiguous"] * 2
    qtbot.mouseClick(ambiguous_dialog.choose_button, LEFT_BUTTON)
    select_candidate(qtbot, wait_for_widget(qtbot, ambiguous_dialog, CandidateDialog), 1)
    qtbot.waitUntil(lambda: get_states(ambiguous_dialog) == ["matched"] * 2)
    qtbot.keyClicks(ambiguous_dialog.filter_edit, "unused")
    assert [line.row.key for line in ambiguous_dialog.table_model.rows] == ["step"]
    assert window.editor.diagram.metadata.checkpoint is None
    qtbot.mouseClick(ambiguous_dialog.ok_button, LEFT_BUTTON)
    checkpoint = window.editor.diagram.metadata.checkpoint
    assert {r["layer"]: r["keys"] for r in checkpoint["matching"]} == {"left": "b.", "right": "a."}
    assert len(window.editor.document.history.undo_stack) == 1
    assert window.inspector.page.checkpoint_card.status_label.text() == "c.npz"

    moved = (tmp_path / "c.npz").rename(tmp_path / "d.npz")
    window.editor.check_referenced_files()
    monkeypatch.setattr(dialogs, "prompt_open_paths", lambda *_: [moved])
    qtbot.mouseClick(wait_for_widget(qtbot, window.inspector, QPushButton, "Locate…"), LEFT_BUTTON)
    window.editor.set_selection(["left"])
    panel = window.show_dock("values_dock")
    qtbot.waitUntil(lambda: panel.origin_label.text() == "From d.npz: b.weight (PyTorch).")
    assert panel.view.matrix.tolist() == (-WEIGHT.T).tolist()
    window.menus.actions["remove_checkpoint"].trigger()
    qtbot.waitUntil(lambda: panel.origin_label.text().startswith("Not defined"))


def test_match_in_order_is_an_explicit_choice(qtbot, ambiguous_dialog):
    qtbot.mouseClick(ambiguous_dialog.in_order_button, Qt.MouseButton.LeftButton)
    qtbot.waitUntil(lambda: get_states(ambiguous_dialog) == ["matched"] * 2)
    assert [line.row.key for line in ambiguous_dialog.table_model.rows][:2] == [
        "a.weight",
        "b.weight",
    ]


def test_matching_asks_for_defaults_and_shows_the_reordering(window, qtbot, tmp_path):
    layers = [
        create_node_json("x", "Input", shape=["batch", 2, 2, 3]),
        create_node_json("conv", "Conv2D", "x", filters=2, kernel_size=1, use_bias=False),
        create_node_json("slope", "LeakyReLU", "conv"),
        create_node_json("flatten", "Flatten", "slope"),
        create_node_json("head", "Dense", "flatten", units=3, use_bias=False),
    ]
    open_nodes(window, tmp_path, layers)
    arrays = {"conv__weight": np.ones((2, 3, 1, 1)), "head__weight": np.ones((3, 8))}
    drop_file(window, save_arrays(tmp_path / "state.npz", **arrays))
    dialog = wait_for_widget(qtbot, window, MatchingDialog)
    assert dialog.table_model.rows[-1].cells[-1] == "PyTorch: reordered, transposed"
    assert not dialog.ok_button.isEnabled()
    select_option(qtbot, dialog.defaults_chooser, "Use PyTorch's defaults")
    qtbot.mouseClick(dialog.ok_button, LEFT_BUTTON)
    assert get_params(window, "slope") == {"negative_slope": 0.01}
    assert window.editor.diagram.metadata.extra == {"defaults": "pytorch"}
    assert len(window.editor.document.history.undo_stack) == 1
    assert window.editor.analysis.list_errors() == []


def test_changed_checkpoint_shows_warning(window, qtbot, tmp_path, torch_file):
    open_dense_model(window, tmp_path, block=False)
    drop_file(window, torch_file)
    qtbot.mouseClick(wait_for_widget(qtbot, window, MatchingDialog).ok_button, LEFT_BUTTON)
    save_arrays(torch_file, fc__weight=-WEIGHT, fc__bias=np.ones(2))
    window.editor.check_referenced_files()
    card = window.inspector.page.checkpoint_card
    assert (card.status_label.text(), card.locate_button.isVisible()) == ("w.npz has changed", True)


def test_layer_that_no_longer_fits_the_checkpoint_offers_reinitialize(
    window, qtbot, tmp_path, torch_file
):
    open_dense_model(window, tmp_path, block=False)
    drop_file(window, torch_file)
    qtbot.mouseClick(wait_for_widget(qtbot, window, MatchingDialog).ok_button, LEFT_BUTTON)
    controller = window.editor
    (layer,) = controller.diagram.get_graph().find_by_type("Dense")
    with controller.record_edit("Set units") as transaction:
        node_edits.set_params(transaction, layer.name, {"units": 5})
    controller.set_selection([layer.name])
    assert [(p.node, p.severity) for p in controller.get_problems()] == [(layer.name, "error")]
    qtbot.mouseClick(wait_for_widget(qtbot, window, QPushButton, "Reinitialize"), LEFT_BUTTON)
    qtbot.waitUntil(lambda: controller.get_problems() == [])


def test_invalid_prefix_is_rejected_and_unresolved_layers_can_be_skipped(qtbot, ambiguous_dialog):
    qtbot.keyClicks(ambiguous_dialog.prefix_edit, "nothing.")
    qtbot.keyClick(ambiguous_dialog.prefix_edit, Qt.Key.Key_Return)
    qtbot.waitUntil(lambda: 'Nothing under "nothing."' in ambiguous_dialog.message.text())
    qtbot.mouseClick(ambiguous_dialog.skip_unresolved_button, LEFT_BUTTON)
    qtbot.waitUntil(lambda: get_states(ambiguous_dialog) == ["skipped"] * 2)


@pytest.mark.reference
@pytest.mark.parametrize("answer", ["Open", "Use Its Weights"])
def test_dropped_keras_model_prompts_to_open_or_load_weights(
    window, qtbot, tmp_path, monkeypatch, answer
):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="dense")])
    model.save(tmp_path / "m.keras")
    monkeypatch.setattr(dialogs, "ask_question", lambda *_: answer)
    open_dense_model(window, tmp_path, block=False)
    drop_file(window, tmp_path / "m.keras")
    if answer == "Open":
        qtbot.waitUntil(lambda: window.editor.document.name == "m")
    else:
        assert get_states(wait_for_widget(qtbot, window, MatchingDialog)) == ["matched"] * 2


def test_values_panel_tracks_shape_table_selection(window, qtbot, tmp_path):
    open_dense_model(window, tmp_path, block=False)
    panel, table = window.show_dock("values_dock"), window.shape_panel.table
    rows = table.model()
    cells = (rows.index(index, 0) for index in range(rows.rowCount()))
    bias = next(cell for cell in cells if cell.data().strip() == "bias")
    qtbot.mouseClick(table.viewport(), LEFT_BUTTON, pos=table.visualRect(bias).center())
    qtbot.waitUntil(lambda: panel.view.matrix.tolist() == [[0, 0]])
    assert panel.origin_label.text() == "Not defined: values from the zeros initializer."


def test_covered_values_panel_loads_when_raised(window, qtbot, tmp_path):
    open_dense_model(window, tmp_path, block=False)
    panel = window.show_dock("values_dock")
    window.show_dock("problems_dock")
    window.editor.set_selection(["dense"])
    qtbot.waitUntil(lambda: not any(timer.isActive() for timer in panel.findChildren(QTimer)))
    assert panel.weight_ref is None
    window.show_dock("values_dock")
    qtbot.waitUntil(lambda: panel.view.matrix.shape == (3, 2))


def test_export_dialog_writes_arrays_and_labview_tables(
    window, qtbot, tmp_path, torch_file, monkeypatch
):
    open_dense_model(window, tmp_path)
    drop_file(window, torch_file, "define")
    qtbot.waitUntil(lambda: "file" in get_params(window))
    monkeypatch.setattr(dialogs, "prompt_save_path", lambda *a: tmp_path / f"out{a[-1]}")
    monkeypatch.setattr(dialogs, "prompt_directory", lambda *_: tmp_path / "tables")
    for action, choices in {
        "export_weights": {"layers": "only dense", "layout": "HAIBAL", "format": ".npz"},
        "export_labview": {"decimal mark": "comma (1,5)"},
    }.items():
        window.menus.actions[action].trigger()
        dialog = wait_for_widget(qtbot, window, WeightExportDialog)
        for name, text in choices.items():
            select_option(qtbot, dialog.choosers[name], text)
        qtbot.mouseClick(dialog.ok_button, LEFT_BUTTON)
        qtbot.waitUntil(lambda: not window.task_runner.running_tasks)
    assert np.load(tmp_path / "out.npz")["weights"].tolist() == WEIGHT.T.tolist()
    table = next((tmp_path / "tables").glob("*dense.biases.txt")).read_text()
    assert table.split() == ["1,00000000E+00"] * 2


@pytest.mark.parametrize("checkpoint_format", ["shards", "tables"])
def test_shards_and_table_directories_load_as_checkpoints(
    window, qtbot, tmp_path, checkpoint_format
):
    open_dense_model(window, tmp_path, block=False)
    if checkpoint_format == "shards":
        arrays = {"dense.weight": WEIGHT, "dense.bias": np.ones(2, np.float32)}
        save_file(arrays, tmp_path / "1.safetensors")
        path = tmp_path / "model.safetensors.index.json"
        path.write_text(json.dumps({"weight_map": dict.fromkeys(arrays, "1.safetensors")}))
    else:
        (path := tmp_path / "tables").mkdir()
        (path / "dense.weights.txt").write_text("1\t2\n3\t4\n5\t6\n")
        (path / "dense.biases.txt").write_text("1\t2\n")
    drop_file(window, path)
    dialog = wait_for_widget(qtbot, window, MatchingDialog)
    assert get_states(dialog) == ["matched"] * 2
    qtbot.mouseClick(dialog.ok_button, LEFT_BUTTON)
    assert window.editor.diagram.metadata.checkpoint["file"] == path.name
