"""The form of a Define Weights block, driven by keys and clicks."""

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QLabel, QWidget

from haibal_gui.editing import node_edits
from haibal_gui.ui.panels.weights.values_dialog import ValuesDialog
from haibal_gui.ui.widgets import dialogs
from tests.support.ui_weights import open_dense_model, select_option

CONTROL = Qt.KeyboardModifier.ControlModifier


@pytest.fixture
def form(window, tmp_path):
    open_dense_model(window, tmp_path)
    window.editor.set_selection(["define"])
    return window.inspector.page.weights_form


def get_sources(window):
    return window.editor.diagram.nodes["define"].params.get("weights", {})


def find_field(window, name):
    return next(w for w in window.inspector.page.findChildren(QWidget, name) if w.isVisible())


def test_typing_values_keeps_the_caret_and_is_one_undo_step(window, form, qtbot):
    select_option(qtbot, form.rows["kernel"].source_chooser, "typed values")
    edit = find_field(window, "values_kernel")
    assert edit.hasFocus()
    qtbot.keyClicks(edit, "[[1,2],[3")
    assert "nested lists" in form.rows["kernel"].error_label.text()
    qtbot.keyClicks(edit, ",4]]")
    assert form.rows["kernel"].error_label.text() == "kernel is [3, 2], but its values are [2, 2]."
    qtbot.keyClick(edit, Qt.Key.Key_Left)
    qtbot.keyClicks(edit, ",[5,6]")
    assert (edit.text(), edit.cursorPosition()) == ("[[1,2],[3,4],[5,6]]", 18)
    assert get_sources(window) == {"kernel": {"values": [[1, 2], [3, 4], [5, 6]]}}
    assert not form.rows["kernel"].error_label.isVisible()
    qtbot.keyClick(edit, Qt.Key.Key_Z, CONTROL)
    assert edit.text() == "[[0, 0], [0, 0], [0, 0]]"


def test_spreadsheet_cells_are_pasted(window, form, qtbot):
    select_option(qtbot, form.rows["kernel"].source_chooser, "typed values")
    QGuiApplication.clipboard().setText("1,5\t2\r\n3\t4\r\n5\t-6\r\n")
    qtbot.keyClick(find_field(window, "values_kernel"), Qt.Key.Key_V, CONTROL)
    assert get_sources(window) == {"kernel": {"values": [[1.5, 2], [3, 4], [5, -6]]}}


def test_values_dialog_validates_during_typing(window, form, qtbot):
    select_option(qtbot, form.rows["bias"].source_chooser, "typed values")
    qtbot.mouseClick(find_field(window, "enlarge_bias"), Qt.MouseButton.LeftButton)
    dialog = window.findChild(ValuesDialog)
    dialog.text_edit.selectAll()
    qtbot.keyClicks(dialog.text_edit, "[7, 8")
    assert not dialog.ok_button.isEnabled()
    qtbot.keyClicks(dialog.text_edit, "]")
    qtbot.mouseClick(dialog.ok_button, Qt.MouseButton.LeftButton)
    assert get_sources(window) == {"bias": {"values": [7, 8]}}


def test_constant_and_initializer_rows_show_errors(window, form, qtbot):
    select_option(qtbot, form.rows["bias"].source_chooser, "constant")
    qtbot.keyClicks(find_field(window, "constant_bias"), "-1e")
    assert "must be a number" in form.rows["bias"].error_label.text()
    qtbot.keyClicks(find_field(window, "constant_bias"), "-2")
    select_option(qtbot, form.rows["kernel"].source_chooser, "initializer")
    select_option(qtbot, find_field(window, "initializer_kernel"), "he_normal")
    qtbot.keyClicks(find_field(window, "seed_kernel"), "42")
    assert get_sources(window) == {
        "bias": {"constant": -0.01},
        "kernel": {"initializer": "he_normal", "seed": 42},
    }
    select_option(qtbot, form.rows["bias"].source_chooser, "not defined")
    assert list(get_sources(window)) == ["kernel"]


def test_values_of_removed_weight_stay_visible(window, form, qtbot):
    form.set_source("bias", {"values": [1, 2]})
    with window.editor.record_edit("No bias") as transaction:
        node_edits.set_params(transaction, "dense", {"use_bias": False})
    assert find_field(window, "values_bias").text() == "[1, 2]"
    assert 'no weight "bias"' in form.rows["bias"].error_label.text()


def test_layout_preview_makes_no_edit_and_layout_change_renames_sources(window, form, qtbot):
    form.set_source("kernel", {"constant": 1})
    undo_count = len(window.editor.document.history.undo_stack)
    select_option(qtbot, form.preview_chooser, "PyTorch")
    texts = [text_label.text() for text_label in form.preview_widget.findChildren(QLabel)]
    assert {"weight", "[2, 3]", "Keras's kernel: transposed"} <= set(texts)
    assert len(window.editor.document.history.undo_stack) == undo_count
    select_option(qtbot, form.layout_chooser, "HAIBAL")
    assert get_sources(window) == {"weights": {"constant": 1}}
    assert list(form.rows) == ["weights", "biases"]


def test_weight_source_accepts_file_and_key(window, form, qtbot, tmp_path, monkeypatch):
    np.savez(tmp_path / "w.npz", other=np.ones(5), offset=np.ones(2))
    monkeypatch.setattr(dialogs, "prompt_open_paths", lambda *_: [tmp_path / "w.npz"])
    select_option(qtbot, form.rows["bias"].source_chooser, "file and key")
    qtbot.waitUntil(lambda: "bias" in get_sources(window))
    assert get_sources(window)["bias"].items() >= {("file", "w.npz"), ("key", "offset")}
    select_option(qtbot, find_field(window, "key_bias"), "other  [5]")
    assert form.rows["bias"].error_label.text() == "bias is [2], but other is [5]."


def test_values_panel_tracks_focused_row(window, form, qtbot):
    panel = window.show_dock("values_dock")
    select_option(qtbot, form.rows["bias"].source_chooser, "constant")
    qtbot.keyClicks(find_field(window, "constant_bias"), "7")
    qtbot.waitUntil(lambda: panel.view.matrix.tolist() == [[7, 7]])
    assert window.focusWidget() is find_field(window, "constant_bias")


def test_layer_index_is_deferred_to_popup_on_long_wire(window, tmp_path, monkeypatch):
    monkeypatch.setattr("haibal_gui.ui.panels.weights.form._MAX_INDEXED_ANCESTORS", 1)
    open_dense_model(window, tmp_path)
    window.editor.set_selection(["define"])
    chooser = window.inspector.page.weights_form.layer_chooser
    assert chooser.currentText() == "dense"
    chooser.showPopup()
    assert chooser.currentText() == "1  dense"


def test_layer_chooser_shows_index(form):
    assert form.layer_chooser.currentText() == "1  dense"
