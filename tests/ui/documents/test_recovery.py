"""Recovery of unsaved changes after the process is killed."""

import json
import os
import subprocess
import sys

import pytest

from haibal_gui.io import diagram_files
from haibal_gui.ui import library
from tests.support.diagrams import make_document, make_input
from tests.support.ui_diagrams import place_in_row
from tests.support.ui_driver import UiDriver

# Adds a layer, waits for the journal, optionally starts a save, then waits to be killed.
EDITOR_SCRIPT = """
import os, sys, time
from pathlib import Path
from haibal_gui.ui.app import launch
from haibal_gui.ui import library

app = launch.get_application()
from haibal_gui.ui.app.main_window import MainWindow

def process_events():
    app.processEvents()
    time.sleep(0.01)  # Unlike QTest.qWait, this releases the GIL for the worker threads.

def stop(*_):
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(1)

window = MainWindow()
window.files.open_file(Path(sys.argv[1]))
while window.task_runner.running_tasks:
    process_events()
window.canvas.add_after_selection("Dense")
while not list(library.get_data_path("recovery").glob("[!.]*.json")):
    process_events()
if sys.argv[2] == "saving":
    Path.write_bytes = lambda path, content: stop(path.write_text(content[:40].decode()))
    window.files.save_document()
    window.editor.edit_queue.wait_for_edits()
stop()
"""


def list_journals():
    return list(library.get_data_path("recovery").glob("[!.]*.json"))


@pytest.fixture
def path(tmp_path):
    diagram_path = tmp_path / "mine.haibal.json"
    diagram_path.write_text(json.dumps(make_document(*place_in_row(make_input("x", 4)))))
    return diagram_path


@pytest.mark.parametrize("moment", ["editing", "saving"])
def test_unsaved_changes_are_recovered_after_kill(driver, path, moment):
    original, command = path.read_bytes(), [sys.executable, "-c", EDITOR_SCRIPT, path, moment]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as editor:
        try:
            assert editor.stdout.readline().strip() == b"ready"
            assert not list(driver.window.files.recovery.iter_abandoned_documents())
        finally:
            editor.kill()
    assert path.read_bytes() == original
    for answer in ("Not Now", "Recover"):
        with driver.answer_dialogs(answer) as messages:
            driver.window.files.open_initial_documents([])
        assert "unsaved changes to mine" in messages[0]
    assert list(driver.nodes) == ["x", "dense"] and driver.window.isWindowModified()
    assert path.read_bytes() == original
    driver.press_keys("Ctrl+S")
    assert list(diagram_files.read_diagram_file(path).nodes) == ["x", "dense"]
    assert b"recovery" not in path.read_bytes()
    driver.wait_until(lambda: not list_journals())


def test_journal_tracks_edits_and_is_deleted_on_discard(driver, window_factory, qtbot):
    driver.type_text("dense\n")
    driver.window.files.recovery.write_journals()
    driver.type_text("flatten\n")
    driver.wait_until(
        lambda: any(b"flatten" in journal.read_bytes() for journal in list_journals())
    )
    assert not list(
        UiDriver(window_factory(), qtbot).window.files.recovery.iter_abandoned_documents()
    )
    with driver.answer_dialogs("Discard"):
        driver.press_keys("Ctrl+Q")
    assert not list_journals()


def test_journal_write_error_is_reported(driver):
    library.get_data_path("").mkdir(exist_ok=True)
    library.get_data_path("recovery").write_text("A file in the folder's place.")
    driver.type_text("dense\n")
    driver.wait_until(lambda: driver.toasts)
    assert driver.toasts[0].startswith("Cannot write the recovery journal.")


@pytest.mark.skipif(sys.platform != "linux", reason="Only here is a display something to lack.")
@pytest.mark.parametrize("dead", [False, True])
def test_missing_display_is_reported(dead, tmp_path):
    environment = {
        k: v for k, v in os.environ.items() if "DISPLAY" not in k and k != "QT_QPA_PLATFORM"
    }
    # The path of a socket that nothing listens on.
    environment |= {"DISPLAY": str(tmp_path / "gone:0")} if dead else {}
    environment |= {"XDG_RUNTIME_DIR": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-m", "haibal_gui"], env=environment, capture_output=True
    )
    (line,) = process.stderr.decode().splitlines()
    assert process.returncode == 2 and ("display" in line or "system library" in line)
