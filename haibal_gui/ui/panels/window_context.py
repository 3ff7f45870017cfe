"""The part of the main window that panels and commands depend on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QDockWidget, QMainWindow, QWidget

from haibal_gui.ui.canvas.canvas import Canvas
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.palette import Palette
from haibal_gui.ui.panels.shapes import ShapePanel
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import LiveLineEdit, is_on_screen


class FileService(Protocol):
    """The file commands that panels and other commands call."""

    def open_file(self, path: Path) -> None: ...
    def save_document(self) -> None: ...
    def get_initial_directory(self) -> Path: ...
    def prompt_save_path(self, title: str, format_label: str, extension: str) -> Path | None: ...
    def prompt_and_export(self, format_label: str, extension: str, **options: Any) -> None: ...
    def export_to_path(self, path: Path, **options: Any) -> None: ...


class ActionService(Protocol):
    """The window's actions, by name."""

    actions: dict[str, QAction]

    def refresh(self) -> None: ...


class WindowContext(QMainWindow):
    """Base class of the main window: its shared services and its docks.

    The subclass assigns the attributes that are declared here.
    """

    theme_changed = Signal()  # Emitted after the theme has changed.
    closed = Signal()

    task_runner: TaskRunner
    editor: DocumentController
    canvas: Canvas
    palette_panel: Palette
    shape_panel: ShapePanel
    files: FileService
    menus: ActionService

    def __init__(self) -> None:
        super().__init__()
        self.docks: dict[str, QDockWidget] = {}
        self._panel_factories: dict[str, Callable[[], QWidget]] = {}

    def add_dock(
        self, name: str, title: str, area: Qt.DockWidgetArea, factory: Callable[[], QWidget]
    ) -> QDockWidget:
        """Add a dock whose panel is created by `factory` on first use."""
        dock = self.docks[name] = QDockWidget(title, self)
        dock.setObjectName(name)
        dock.setTitleBarWidget(QWidget())
        self.addDockWidget(area, dock)
        self._panel_factories[name] = factory
        return dock

    def get_panel(self, name: str) -> QWidget:
        """Return the panel of dock `name`, creating it if necessary."""
        dock = self.docks[name]
        if dock.widget() is None:
            dock.setWidget(self._panel_factories[name]())
        return dock.widget()

    def is_dock_open(self, name: str) -> bool:
        """Return whether dock `name` is open, even if another dock covers it."""
        return not self.docks[name].isHidden()

    def show_dock(self, name: str) -> QWidget:
        """Open and raise dock `name`. Return its panel."""
        panel = self.get_panel(name)
        self.docks[name].show()
        self.docks[name].raise_()
        self.menus.refresh()
        return panel

    def toggle_dock(self, name: str) -> None:
        """Hide dock `name` if it is in front, otherwise open and raise it."""
        if is_on_screen(self.docks[name]):
            self.docks[name].hide()
            self.canvas.setFocus()
            self.menus.refresh()
        else:
            self.show_dock(name)

    def commit_pending_input(self) -> None:
        """Commit unconfirmed text input and wait for queued edits, so a command sees them."""
        self.canvas.inline_editor.commit_text()
        if isinstance(field := self.focusWidget(), LiveLineEdit) and field.isModified():
            field.editingFinished.emit()
        self.editor.edit_queue.wait_for_edits()

    def show_error(self, text: str) -> None:
        """Show `text` in an error dialog."""
        dialogs.show_message(self, text)
