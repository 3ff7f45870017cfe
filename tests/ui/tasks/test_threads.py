"""PySide initializes its types on first use, and crashes if a worker thread does so
concurrently.
"""

import gc
import subprocess
import sys
import threading

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from haibal_gui.core.memory import pause_garbage_collection

SCRIPT = """
import sys, threading
from pathlib import Path
from PySide6.QtWidgets import QApplication
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.app.main_window import MainWindow

class ImportLogger:
    def find_spec(self, name, *_):
        if name in ("pyqtgraph", "PySide6.QtSvg"):
            print(name, threading.current_thread().name)

def wait_for_tasks():
    application.processEvents()
    while any(runner.running_tasks for runner in window.findChildren(TaskRunner)):
        application.processEvents()

application = QApplication([])
window = MainWindow()
window.show()
sys.meta_path.insert(0, ImportLogger())
window.files.open_example("mnist")
wait_for_tasks()
window.files.export_to_path(Path("x.svg"))
wait_for_tasks()
window.menus.actions["run"].trigger()
wait_for_tasks()
"""


def test_qt_modules_are_imported_on_the_gui_thread(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    expected = {"pyqtgraph MainThread", "PySide6.QtSvg MainThread"}
    assert set(process.stdout.splitlines()) == expected, process.stderr


FIRST_PAINT_SCRIPT = """
import sys, time
from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QApplication
from haibal_gui.ui.app.main_window import MainWindow

class PaintFilter(QObject):
    def eventFilter(self, widget, event):
        if event.type() == QEvent.Type.Paint:
            print("networkx" in sys.modules)
            widget.removeEventFilter(self)
        return False

application = QApplication([])
window = MainWindow()
window.welcome.installEventFilter(paint_filter := PaintFilter())
window.show()
while "networkx" not in sys.modules:
    application.processEvents()
    time.sleep(0.01)
"""


def test_networkx_is_imported_after_the_welcome_page_is_painted():
    command = [sys.executable, "-c", FIRST_PAINT_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.stdout.strip(), process.returncode) == ("False", 0), process.stderr


def test_widget_collected_on_a_worker_thread_is_destroyed_on_the_main_thread(qtbot):
    class CyclicWidget(QWidget):
        pass

    threads, widget = [], CyclicWidget()
    widget.cycle = widget
    widget.destroyed.connect(
        lambda: threads.append(threading.current_thread()), Qt.ConnectionType.DirectConnection
    )
    with pause_garbage_collection():
        del widget
        worker = threading.Thread(target=gc.collect)
        worker.start()
        worker.join()
    qtbot.waitUntil(lambda: bool(threads))
    assert threads == [threading.main_thread()]
