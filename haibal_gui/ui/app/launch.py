"""Start Qt and show the main window, or report a missing display or system library."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from haibal_gui.core.errors import HaibalError
from haibal_gui.core.memory import pause_garbage_collection

if TYPE_CHECKING:
    from PySide6.QtCore import QMessageLogContext, QtMsgType
    from PySide6.QtWidgets import QApplication

    from haibal_gui.diffing.model_diff import ModelDiff
    from haibal_gui.model.diagram import Diagram
    from haibal_gui.ui.app.main_window import MainWindow

_INSTALL_HINT = (
    "On Debian or Ubuntu: sudo apt install libegl1 libgl1 libdbus-1-3 libfontconfig1 "
    "libxkbcommon-x11-0 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0 "
    "fonts-dejavu-core"
)
_HEADLESS_HINT = "`haibal shapes`, `export` and `run` work without one."
_INTERRUPTED_STATUS = 130
_GC_PAUSE_MS = 200  # Garbage collection stays paused until the first paint, about this much later.
_MODULES_BEFORE_QT = ("numpy", "numpy.typing", "haibal_gui.backends.exports")

_owned_applications: list[QApplication] = []
_windows: set[MainWindow] = set()  # Kept alive for callers who drop the window.


def _build_missing_library_error(error: Exception) -> HaibalError:
    return HaibalError(f"Qt lacks a system library ({error}). {_INSTALL_HINT}")


def _needs_x_or_wayland() -> bool:
    return sys.platform not in ("win32", "darwin") and not os.environ.get("QT_QPA_PLATFORM")


def _has_display() -> bool:
    return not _needs_x_or_wayland() or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def get_application(headless: bool = False) -> QApplication:
    """Return the running QApplication, or create one. `headless` needs no display."""
    try:
        from PySide6.QtCore import QLibraryInfo, qInstallMessageHandler
        from PySide6.QtWidgets import QApplication
    except ImportError as error:
        raise _build_missing_library_error(error) from error
    if isinstance(running := QApplication.instance(), QApplication):
        return running
    arguments = ["haibal"]
    if headless and _needs_x_or_wayland():
        arguments += ["-platform", "offscreen"]
    elif not _has_display():
        raise HaibalError(f"The editor needs a display, and DISPLAY is not set. {_HEADLESS_HINT}")
    elif _needs_x_or_wayland() and not os.environ.get("WAYLAND_DISPLAY"):
        plugins = Path(QLibraryInfo.path(QLibraryInfo.LibraryPath.PluginsPath))
        try:
            # Qt would abort without naming the library.
            ctypes.CDLL(str(plugins / "platforms" / "libqxcb.so"))
        except OSError as error:
            raise _build_missing_library_error(error) from error
    previous = qInstallMessageHandler(_handle_startup_message)
    _owned_applications.append(QApplication(arguments))
    qInstallMessageHandler(previous)
    _owned_applications[0].setApplicationName("haibal-gui")
    _owned_applications[0].setStyle("Fusion")
    return _owned_applications[0]


def _handle_startup_message(
    message_type: QtMsgType, context: QMessageLogContext, message: str
) -> None:
    """Turn a fatal Qt message during start-up into a one-line error and exit status 2."""
    if message_type.name == "QtFatalMsg":
        display = os.environ.get("QT_QPA_PLATFORM") or os.environ.get("DISPLAY", "")
        print(
            f'haibal: The display "{display}" cannot be opened. {_HEADLESS_HINT}',
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)  # Qt aborts as soon as this returns.


def launch_editor(items: Sequence[Path | Diagram]) -> MainWindow:
    """Show the editor, and wait for it to close unless the caller has its own QApplication."""
    with ExitStack() as gc_pause:
        gc_pause.enter_context(pause_garbage_collection())
        # PySide reads the source of every module that is imported after it.
        for module in _MODULES_BEFORE_QT:
            import_module(module)
        app = _get_display_application()
        from PySide6.QtCore import QTimer

        from haibal_gui.ui.app.main_window import MainWindow

        window = MainWindow()
        _windows.add(window)
        # Exit handlers run in reverse order, so this one precedes PySide's teardown.
        atexit.unregister(_stop_windows)
        atexit.register(_stop_windows)
        window.closed.connect(lambda: _windows.discard(window))
        window.show()
        QTimer.singleShot(_GC_PAUSE_MS, gc_pause.close)
        window.files.open_initial_documents(items)
        if app in _owned_applications and not app.property("running"):
            _run_event_loop(app, window)
    return window


def launch_comparison(diff: ModelDiff, title: str) -> None:
    """Show `diff` in a window of its own, and wait for it to close."""
    _get_display_application()
    from haibal_gui.ui import preferences
    from haibal_gui.ui.app.interrupts import handle_interrupts
    from haibal_gui.ui.panels.diff.window import Comparison, ComparisonWindow
    from haibal_gui.ui.widgets import theme

    theme.set_preference(preferences.get_value("theme", "system"))
    window = ComparisonWindow(Comparison(diff, title))
    window.setStyleSheet(theme.get_current_theme().build_style_sheet())
    window.setPalette(theme.get_current_theme().build_palette())
    with handle_interrupts(lambda: window.done(_INTERRUPTED_STATUS)):
        if window.exec() == _INTERRUPTED_STATUS:
            raise KeyboardInterrupt


def _get_display_application() -> QApplication:
    """Return a QApplication that can show windows."""
    app = get_application()
    if app in _owned_applications and app.platformName() == "offscreen" and _needs_x_or_wayland():
        # An image export chose the offscreen platform, and Qt cannot switch at run time.
        app.shutdown()
        _owned_applications.clear()
        return get_application()
    return app


def _run_event_loop(app: QApplication, window: MainWindow) -> None:
    """Run the event loop. On SIGINT, close the windows and raise KeyboardInterrupt."""
    from haibal_gui.ui.app.interrupts import handle_interrupts

    hook, sys.excepthook = sys.excepthook, window.report_exception
    app.setProperty("running", True)
    try:
        with handle_interrupts(lambda: app.exit(_INTERRUPTED_STATUS)):
            while app.exec() == _INTERRUPTED_STATUS:
                if all(map(_close_interrupted_window, list(_windows))):
                    raise KeyboardInterrupt
    finally:
        sys.excepthook = hook
        app.setProperty("running", False)


def _close_interrupted_window(window: MainWindow) -> bool:
    """Close `window`, with a prompt to save only if the recovery journal cannot be written."""
    window.commit_pending_input()
    if window.files.recovery.release_journals():
        for document in window.editor.documents:
            if document.history.is_modified:
                message = f"haibal: Unsaved changes to {document.name} are offered at next start."
                print(message, file=sys.stderr)
                document.history.mark_saved()
    return window.close()


def _stop_windows() -> None:
    """At interpreter exit, stop the jobs of open windows, and journal their unsaved changes.

    A job that is still painting when Qt is torn down crashes the process.
    """
    from shiboken6 import isValid

    for window in filter(isValid, list(_windows)):
        window.task_runner.shut_down()
        window.files.recovery.release_journals()
