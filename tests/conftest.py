"""Tests run offscreen. UI tests are collected only if Qt's system libraries are present."""

import os
from importlib.util import find_spec

import pytest

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

try:
    from PySide6.QtGui import QFontMetrics
    from PySide6.QtWidgets import QApplication
except ImportError as error:
    missing_dependency = f"a system library ({error})"
else:
    APPLICATION = QApplication([])
    missing_dependency = "" if QFontMetrics(APPLICATION.font()).inFont("A") else "a font"

QT_MISSING = missing_dependency and f"UI tests are skipped, because Qt lacks {missing_dependency}."
if not missing_dependency:
    pytest_plugins = ["pytestqt.plugin"]
elif os.environ.get("CI"):  # CI installs Qt's dependencies, so this is a failure.
    raise RuntimeError(QT_MISSING)
else:
    collect_ignore = ["ui"]


@pytest.fixture
def require_qt():
    """Skip a test outside `ui` that renders an image, if Qt is unusable."""
    if QT_MISSING:
        pytest.skip(QT_MISSING)


def pytest_collection_modifyitems(items):
    modules = ("accelerate", "keras", "onnxscript", "sklearn", "torch", "transformers")
    if missing_modules := [name for name in modules if not find_spec(name)]:
        skip = pytest.mark.skip(reason=f"The reference extra is missing: {missing_modules}.")
        for item in items:
            if item.get_closest_marker("reference"):
                item.add_marker(skip)


def pytest_terminal_summary(terminalreporter):
    if QT_MISSING:
        terminalreporter.write_line(QT_MISSING)


@pytest.fixture(autouse=True)
def private_data_directory(tmp_path_factory, monkeypatch):
    """Isolate settings, journals and saved snippets from the user's own."""
    monkeypatch.setenv("HAIBAL_DATA", str(tmp_path_factory.getbasetemp() / os.urandom(6).hex()))
