"""The main window: the workspace with its menus, saved layout and exception handler."""

import sys
import traceback
from functools import cache
from importlib import import_module
from threading import Thread
from types import TracebackType

from PySide6.QtCore import QByteArray, QEvent, QSize, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QKeyEvent, QPaintEvent
from PySide6.QtWidgets import QDialog, QTextBrowser

from haibal_gui.core.errors import HaibalError
from haibal_gui.ui import preferences
from haibal_gui.ui.app.menus import MenuManager
from haibal_gui.ui.app.shortcuts import build_shortcuts_page
from haibal_gui.ui.app.workspace import Workspace
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import create_column

_DEFAULT_SIZE = QSize(1600, 960)


@cache
def _preload_networkx() -> None:
    """Import networkx on a worker thread, so that the first edit does not wait for it."""
    Thread(target=import_module, args=("networkx",)).start()


class MainWindow(Workspace):
    """The editor's top-level window."""

    menus: MenuManager

    def __init__(self) -> None:
        super().__init__()
        self.menus = MenuManager(self)
        self.canvas.context_menu_requested.connect(self.menus.show_context_menu)
        self.theme_changed.connect(self.menus.load_icons)
        self.shortcuts_requested.connect(self.show_shortcuts)
        self._restore_layout()
        self.canvas.setFocus()
        self.editor.activate_document(self.editor.document)

    def _restore_layout(self) -> None:
        self.resize(_DEFAULT_SIZE.boundedTo(self.screen().availableGeometry().size()))
        self.canvas.snap_to_grid = preferences.get_value("snap", True)
        self.canvas.minimap.is_enabled = preferences.get_value("minimap", True)
        geometry, dock_state = (
            QByteArray.fromHex(preferences.get_value(name, "").encode())
            for name in ("geometry", "docks")
        )
        if not (self.restoreGeometry(geometry) and self.restoreState(dock_state)):
            if self.size() != _DEFAULT_SIZE:
                self.setWindowState(Qt.WindowState.WindowMaximized)
            self.dock_sizer.apply_default_sizes()
        for name in self.docks:
            if not self.docks[name].isHidden():
                self.get_panel(name)

    def show_shortcuts(self) -> None:
        from haibal_gui.ui.panels.help import show_markdown

        dialog, page = QDialog(self), QTextBrowser()
        dialog.setWindowTitle("Shortcuts")
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        show_markdown(page, build_shortcuts_page())
        dialog.setLayout(create_column(page))
        dialog.resize(760, 620)
        dialog.open()

    def report_exception(
        self, error_type: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Handle an uncaught exception: write the recovery journal, then show the error."""
        if isinstance(error, HaibalError):
            self.show_error(str(error))
            return
        traceback.print_exception(error)
        self.files.recovery.write_journals()
        if self.findChild(QDialog, "unexpected") is None:
            dialogs.show_unexpected_error(self, error)
            # The views may be partially updated, so rebuild them from the diagram.
            QTimer.singleShot(0, self, self.editor.reanalyse_diagram)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if "networkx" not in sys.modules:
            QTimer.singleShot(0, _preload_networkx)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.canvas.setFocus()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self.editor.check_referenced_files()

    def closeEvent(self, event: QCloseEvent) -> None:
        if not all(map(self.files.confirm_close, list(self.editor.documents))):
            event.ignore()
            return
        self.task_runner.shut_down()
        self.files.recovery.discard_all_journals()
        preferences.set_values(
            geometry=self.saveGeometry().data().hex(),
            docks=self.saveState().data().hex(),
            snap=self.canvas.snap_to_grid,
            minimap=self.canvas.minimap.is_enabled,
        )
        self.closed.emit()
