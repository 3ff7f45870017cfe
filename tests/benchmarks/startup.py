"""Time whole processes: the editor's start and `haibal shapes`, each with its peer."""

import tempfile
import textwrap
from pathlib import Path

from tests.benchmarks import timing

_PAINT_FILTER = """
import os
from PySide6.QtCore import QEvent, QObject, QTimer
class PaintFilter(QObject):
    def eventFilter(self, watched, event):
        if event.type() == QEvent.Type.Paint:
            QTimer.singleShot(0, lambda: os._exit(0))
        return False
"""
_BARE_WINDOW = f"""{_PAINT_FILTER}
from PySide6.QtWidgets import QApplication, QMainWindow
app, paint_filter, window = QApplication([]), PaintFilter(), QMainWindow()
window.installEventFilter(paint_filter)
window.resize(1600, 960)
window.show()
app.exec()
"""
# The filter is defined last, so that the command imports its modules in the usual order.
_EDITOR = f"""
from haibal_gui import cli
from haibal_gui.ui.app import launch
def run_until_painted(app, window, run=launch._run_event_loop):
{textwrap.indent(_PAINT_FILTER, "    ")}
    window.canvas.installEventFilter(paint_filter := PaintFilter())
    run(app, window)
launch._run_event_loop = run_until_painted
cli.main()
"""
_IMPORT_KERAS = """
import os, sys
os.environ["KERAS_BACKEND"] = "numpy"
import keras
"""
_WRITE_RESNET = f"""{_IMPORT_KERAS}
with keras.StatelessScope(initialize_variables=False), open(sys.argv[1], "w") as file:
    file.write(keras.applications.ResNet50(weights=None).to_json())
"""
_KERAS_SUMMARY = f"""{_IMPORT_KERAS}
keras.models.model_from_json(open(sys.argv[1]).read()).summary()
os._exit(0)  # Keras's interpreter shutdown is not timed.
"""


def time_first_paint(run_count):
    """Return the durations for the editor and for a bare QMainWindow."""
    return timing.time_processes(["-c", _EDITOR], ["-c", _BARE_WINDOW], run_count=run_count)


def time_shapes_command(run_count):
    """Return the durations for `haibal shapes` and for Keras, on ResNet50's JSON."""
    path = Path(tempfile.mkdtemp()) / "resnet50.json"
    timing.run_python("-c", _WRITE_RESNET, path)
    return timing.time_processes(
        ["-m", "haibal_gui", "shapes", path], ["-c", _KERAS_SUMMARY, path], run_count=run_count
    )
