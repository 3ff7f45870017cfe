"""Tabs, preferences, saving and the prompts about unsaved changes."""

import errno
import json
import os
import sys
from threading import Event

import pytest
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QMessageBox, QTabBar

from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.ui import library, preferences
from haibal_gui.ui.documents import background_edits
from haibal_gui.ui.widgets import theme
from tests.support.diagrams import make_document, make_input
from tests.support.ui_diagrams import load_chain, place_in_row
from tests.support.ui_driver import UiDriver, answer_dialog, build_file_mime_data

KERAS = {
    "class_name": "Sequential",
    "config": {
        "name": "model",
        "layers": [
            {"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, 4]}},
            {"class_name": "Dense", "config": {"name": "a", "units": 2}},
        ],
    },
}


@pytest.fixture
def path(driver, tmp_path):
    """Return the path of an open file with one unsaved change: the node `dense`."""
    diagram_path = tmp_path / "é, 1" / "mine.haibal.json"
    diagram_path.parent.mkdir()
    diagram_path.write_text(json.dumps(make_document(*place_in_row(make_input("x", 4)))))
    driver.open_file(diagram_path)
    driver.type_text("dense\n")
    return diagram_path


def read_saved_nodes(path):
    return list(diagram_files.read_diagram_file(path).nodes)


def test_each_tab_has_its_own_selection_view_and_history(driver, path):
    driver.press_keys("Ctrl+=")
    view, tabs = driver.canvas.view, driver.window.tabs
    driver.press_keys("Ctrl+N", "Ctrl+Z")
    driver.type_text("flatten\n")
    assert [tabs.tabText(index) for index in (0, 1)] == ["mine •", "Untitled •"]
    driver.click(tabs.tabRect(0).center(), on=tabs)
    assert (driver.selected_names, driver.canvas.view) == (["dense"], view)
    driver.press_keys("Ctrl+Z")
    with driver.answer_dialogs("Discard"):
        driver.click(tabs.tabButton(1, QTabBar.ButtonPosition.RightSide))
    assert (tabs.count(), tabs.tabText(0)) == (1, "mine")
    driver.drop_data(build_file_mime_data(path), driver.canvas.get_centre())
    assert tabs.count() == 1


@pytest.mark.parametrize("text", ["", "[]", '{"recent": 1, "docks": "zz", "theme": [], "snap": 0}'])
def test_corrupt_preferences_fall_back_to_defaults(window_factory, text):
    library.write_data_file(library.get_data_path("preferences.json"), text.encode())
    window = window_factory()
    assert window.canvas.snap_to_grid and window.is_dock_open("palette_dock")
    assert (theme.get_preference(), preferences.get_recent_files()) == ("system", [])


def test_event_loop_runs_during_slow_save(driver, path, monkeypatch):
    flushed = Event()
    monkeypatch.setattr(background_edits, "SMALL_WRITE_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(os, "fsync", lambda _: flushed.wait(60))
    driver.press_keys("Ctrl+S")
    driver.wait_until(driver.window.task_runner.isVisible)
    assert driver.window.isWindowModified()
    flushed.set()
    driver.wait_for_tasks()
    assert (
        "dense" in diagram_files.read_diagram_file(path).nodes
        and not driver.window.isWindowModified()
    )


def test_layout_theme_and_recent_files_persist(driver, path, window_factory, qtbot):
    driver.press_keys("Ctrl+S", "Ctrl+L")
    for command in ("theme_dark", "palette_dock", "snap"):
        driver.trigger_action(command)
    driver.press_keys("Ctrl+Q")
    theme.set_preference("light")
    later = UiDriver(window_factory(), qtbot)
    assert later.canvas.grab().toImage().pixelColor(2, 2) == theme.load_theme("dark").canvas
    assert later.find_field("problems_dock").widget() and not later.window.is_dock_open(
        "palette_dock"
    )
    assert not later.canvas.snap_to_grid
    later.press_keys("Alt+F")
    later.activate_menu_item(
        next(a for a in QApplication.activePopupWidget().actions() if "Recent" in a.text())
    )
    later.activate_menu_item(QApplication.activePopupWidget().actions()[0])
    later.wait_for_tasks()
    assert later.controller.document.path == path


@pytest.mark.parametrize("keys", ["Ctrl+W", "Ctrl+Q"])
@pytest.mark.parametrize("answer", ["Save", "Discard", "Cancel"])
def test_close_prompts_for_unsaved_changes(driver, path, keys, answer):
    with driver.answer_dialogs(answer) as messages:
        driver.press_keys(keys)
    assert messages == ["Save your changes to mine?"]
    assert ("dense" in read_saved_nodes(path)) == (answer == "Save")
    assert (driver.window.isVisible() and "dense" in driver.nodes) == (answer == "Cancel")


def test_cancelling_file_dialog_cancels_quit(driver):
    driver.type_text("dense\n")
    with driver.answer_dialogs("Save", None):
        driver.press_keys("Ctrl+Q")
    assert driver.window.isVisible()


def test_uncommitted_text_is_saved_and_triggers_prompt(driver, path):
    driver.fill_field("node_name", "head")
    driver.press_keys("Ctrl+S")
    assert read_saved_nodes(path) == ["x", "head"]
    driver.press_keys("Ctrl+Shift+N")
    driver.type_text("remember")
    driver.press_keys("Ctrl+S")
    assert diagram_files.read_diagram_file(path).nodes["note"].params["text"] == "remember"
    driver.press_keys("F2")
    driver.type_text("more")
    with driver.answer_dialogs("Cancel"):
        driver.window.close()


def test_uncommitted_text_is_committed_on_tab_switch(driver, path):
    driver.press_keys("Ctrl+N")
    driver.type_text("dense name=other\n")
    tabs = driver.window.tabs
    driver.press_keys("F2")
    driver.type_text("in_place")
    driver.click(tabs.tabRect(0).center(), on=tabs)
    driver.fill_field("node_name", "in_inspector")
    driver.click(tabs.tabRect(1).center(), on=tabs)
    assert [list(d.diagram.nodes) for d in driver.controller.documents] == [
        ["x", "in_inspector"],
        ["in_place"],
    ]


@pytest.mark.parametrize("trouble", [errno.ENOSPC, errno.EROFS])
def test_failed_save_preserves_file_and_document(driver, path, trouble, monkeypatch):
    def write_half(file, content):
        if trouble == errno.ENOSPC:
            file.touch()
        raise OSError(trouble, os.strerror(trouble))

    monkeypatch.setattr(type(path), "write_bytes", write_half)
    with driver.answer_dialogs("Save", "OK") as messages:
        driver.press_keys("Ctrl+Q")
    assert os.strerror(trouble) in messages[1] and "still open" in messages[1]
    assert (read_saved_nodes(path), list(path.parent.iterdir())) == (["x"], [path])
    assert driver.window.isVisible() and driver.window.isWindowModified()


@pytest.mark.parametrize("answer", ["Overwrite", "Cancel", "Save As…"])
def test_external_file_change_is_detected(driver, path, answer):
    path.write_text(json.dumps(make_document(make_input("theirs", 4))))
    other = path.with_name("other.haibal.json")
    with driver.answer_dialogs(answer, *[other] * (answer == "Save As…")) as messages:
        driver.press_keys("Ctrl+S")
    assert "Another program has changed mine.haibal.json" in messages[0]
    assert read_saved_nodes(path) == (["x", "dense"] if answer == "Overwrite" else ["theirs"])
    assert other.exists() == (answer == "Save As…")


@pytest.mark.parametrize("name", ["model.json", "model.haibal.json"])
def test_save_never_overwrites_keras_file(driver, tmp_path, name):
    (keras := tmp_path / name).write_text(json.dumps(KERAS))
    driver.open_file(keras)
    with driver.answer_dialogs(keras, "Yes", *["OK"] * ("haibal" in name)):
        driver.press_keys("Ctrl+S")
    assert json.loads(keras.read_text()) == KERAS
    assert "haibal" in name or read_saved_nodes(tmp_path / "model.haibal.json") == [
        "x",
        "a",
        "output",
    ]


def test_invalid_file_shows_one_line_error_and_changes_nothing(driver, path):
    (bad := path.with_name("bad.json")).write_text('{"format": ')
    with driver.answer_dialogs(bad, "OK") as messages:
        driver.press_keys("Ctrl+O")
    assert "bad.json" in messages[0] and "\n" not in messages[0]
    assert driver.window.tabs.count() == 1


def test_shapes_are_exported_as_json(driver, tmp_path):
    load_chain(driver)
    with driver.answer_dialogs(tmp_path / "out"):
        driver.trigger_action("export_json")
    assert '"kernel"' in (tmp_path / "out.shapes.json").read_text("utf-8")
    assert driver.toasts == ["Wrote out.shapes.json."]


@pytest.mark.qt_no_exception_capture
def test_unexpected_exception_preserves_document(driver, path, monkeypatch):
    def fail(*_):
        monkeypatch.delattr(driver.controller.analysis, "refresh")
        raise ZeroDivisionError("surprise")

    monkeypatch.setattr(sys, "excepthook", driver.window.report_exception)
    monkeypatch.setitem(vars(driver.controller.analysis), "refresh", fail)
    driver.press_keys("Del")
    box = driver.window.findChild(QMessageBox, "unexpected")
    assert "ZeroDivisionError: surprise" in box.detailedText()
    driver.click_button("OK", box)
    driver.wait_until(lambda: list(library.get_data_path("recovery").glob("[!.]*.json")))
    assert list(driver.canvas.scene.rows) == ["x"]
    driver.press_keys("Ctrl+Z", "Ctrl+S")
    assert read_saved_nodes(path) == ["x", "dense"]


def test_file_opened_during_prompt_does_not_change_its_target(driver, path, monkeypatch):
    other, asked, load = path.with_name("other.haibal.json"), Event(), load_diagram
    other.write_text(json.dumps(make_document(make_input("theirs", 4))))
    monkeypatch.setattr(
        "haibal_gui.ui.commands.files.load_diagram", lambda *given: asked.wait() and load(*given)
    )
    driver.window.files.open_file(other)

    def answer():
        asked.set()
        driver.wait_for_tasks()
        answer_dialog(QApplication.activeModalWidget(), "Save")

    QTimer.singleShot(0, answer)
    driver.window.files.close_document()
    assert read_saved_nodes(path) == ["x", "dense"]
    driver.wait_until(lambda: list(driver.nodes) == ["theirs"])
