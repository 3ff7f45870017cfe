"""Unsaved work survives a crash, SIGINT and the exit of a script."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import haibal_gui as hg
from haibal_gui.ui import library
from tests.support.diagrams import make_node
from tests.support.ui_diagrams import place_in_row

TIMEOUT_SECONDS = 120

# Schedules `on_start(window)` for the first iteration of the editor's event loop.
SCRIPT_HEADER = """
import os, sys
import numpy as np
import haibal_gui as hg
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.app import launch
from PySide6.QtCore import QTimer

diagram = hg.Diagram()
diagram.add("Dense", diagram.add("Input", shape=["batch", 100]), units=2)
diagram.define_weights("dense", {"kernel": np.arange(200, dtype="f4").reshape(100, 2)})

def edit_diagram(on_start):
    launch.get_application()
    QTimer.singleShot(0, lambda: on_start(*launch._windows))
    hg.edit(diagram)
"""
INTERRUPTED_SCRIPT = """
def rename_layer(window):
    window.editor.rename_node("dense", "head")
    if sys.argv[1] == "modal":
        QTimer.singleShot(0, lambda: dialogs.ask_question(window, "Continue?", ["Yes"]))
    QTimer.singleShot(100, lambda: print("ready", flush=True))

try:
    edit_diagram(rename_layer)
except KeyboardInterrupt:
    sys.exit(130)
"""
EXPORTING_SCRIPT = """
import threading
from pathlib import Path
from PySide6.QtWidgets import QApplication

app = QApplication([])
window = hg.edit(diagram)
window.editor.rename_node("dense", "head")
from haibal_gui.ui.canvas import image_export as pictures

started = threading.Event()

def paint_until_cancelled(request):
    try:
        while True:
            pictures.render_snippet(request.analysis, None, request.progress)
            started.set()
    finally:
        os.write(1, b"stopped")

pictures.export_png = pictures.export_svg = paint_until_cancelled
window.files.export_to_path(Path(sys.argv[1]))
started.wait()
"""


def read_journals():
    return "".join(
        path.read_text() for path in library.get_data_path("recovery").glob("[!.]*.json")
    )


def assert_recovers_kernel(driver, path):
    with driver.answer_dialogs("Recover"):
        driver.window.files.open_initial_documents([])
    with driver.answer_dialogs(path):
        driver.trigger_action("save")
    driver.wait_until(lambda: not list(library.get_data_path("recovery").iterdir()))
    expected = np.arange(200).reshape(100, 2)
    np.testing.assert_array_equal(hg.read_weights(hg.load(path), "head")["kernel"], expected)
    driver.controller.reanalyse_diagram()
    assert not driver.controller.analysis.list_errors()


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to one child process.")
@pytest.mark.parametrize("state", ["idle", "modal"])
def test_sigint_stops_the_editor_and_keeps_edits_and_arrays(driver, tmp_path, state):
    command = [sys.executable, "-c", SCRIPT_HEADER + INTERRUPTED_SCRIPT, state]
    # A test runner that was started in the background passes on an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, previous_handler)
        try:
            assert process.stdout.readline() == b"ready\n"
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 130
    assert b"Unsaved changes to Untitled" in stderr and b"Traceback" not in stderr
    assert_recovers_kernel(driver, tmp_path / "model.haibal.json")


def test_script_exit_stops_a_png_export_and_keeps_edits(driver, tmp_path):
    command = [sys.executable, "-c", SCRIPT_HEADER + EXPORTING_SCRIPT, tmp_path / "model.png"]
    process = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (process.returncode, process.stdout) == (0, b"stopped")
    assert b"Traceback" not in process.stderr
    assert_recovers_kernel(driver, tmp_path / "model.haibal.json")


def test_uncommitted_note_is_journalled_until_it_is_cancelled(driver):
    driver.load_nodes(*place_in_row(make_node("note", "Note", text="old")))
    driver.window.canvas.inline_editor.edit_node("note")
    driver.type_text("uncommitted")
    driver.wait_until(lambda: "uncommitted" in read_journals())
    assert driver.nodes["note"].params["text"] == "old"
    driver.press_keys("Escape")
    driver.wait_until(lambda: not list(library.get_data_path("recovery").iterdir()))
