import pytest
from PySide6.QtWidgets import QApplication, QDialog

from haibal_gui.ui.app.main_window import MainWindow
from haibal_gui.ui.documents import background_edits
from haibal_gui.ui.tasks import task_runner
from tests.support.ui_driver import TIMEOUT_MS, UiDriver, process_events


@pytest.fixture
def window_factory(qtbot, monkeypatch):
    """Return a window factory. Its windows close after the test without prompting."""
    # Make small saves synchronous regardless of machine load.
    monkeypatch.setattr(background_edits, "SMALL_WRITE_WAIT_SECONDS", TIMEOUT_MS / 1000)
    monkeypatch.setattr(task_runner, "MODAL_WAIT_SECONDS", TIMEOUT_MS / 1000)
    windows = []

    def create_window():
        windows.append(window := MainWindow())
        window.showNormal()
        window.resize(1600, 960)
        window.activateWindow()
        qtbot.waitUntil(window.isActiveWindow, timeout=TIMEOUT_MS)
        return window

    yield create_window
    while popup := QApplication.activePopupWidget():
        popup.close()
    for window in windows:
        for dialog in window.findChildren(QDialog):
            dialog.reject()
        window.canvas.setFocus()
        window.task_runner.cancel_tasks()
        for document in window.editor.documents:
            document.history.mark_saved()
        window.close()
        window.deleteLater()
    process_events()
    QApplication.clipboard().clear()


@pytest.fixture
def window(window_factory):
    return window_factory()


@pytest.fixture
def driver(window, qtbot, qtlog):
    yield UiDriver(window, qtbot)
    # The offscreen platform logs its unsupported features.
    assert not [r.message for r in qtlog.records if "This plugin does not" not in r.message]
