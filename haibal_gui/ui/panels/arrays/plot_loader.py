"""Incremental import of pyqtgraph on the GUI thread. Importing it on a worker can crash Qt."""

import sys
from collections.abc import Iterator
from importlib import import_module

from haibal_gui.core.memory import pause_garbage_collection

# pyqtgraph's import time is mostly lazy Qt type initialization and these dependencies.
_QT_MODULES = ("PySide6.QtCore", "PySide6.QtGui", "PySide6.QtWidgets")
_DEPENDENCY_MODULES = (
    *("pydoc", "cProfile", "importlib.resources", "multiprocessing.connection"),
    *("xml.etree.ElementTree", "PySide6.QtOpenGLWidgets", "PySide6.QtSvg", "PySide6.QtTest"),
)


def import_pyqtgraph_incrementally() -> Iterator[object]:
    """Import pyqtgraph, yielding between steps to keep the event loop responsive."""
    if "pyqtgraph" in sys.modules:
        return
    for module in map(import_module, _QT_MODULES):
        yield from (getattr(module, name) for name in dir(module))
    yield from map(import_module, _DEPENDENCY_MODULES)
    with pause_garbage_collection():
        import_module("pyqtgraph")
    yield None
