"""QActions, menus and the toolbar, built from the action table."""

import sys
from collections.abc import Iterable
from functools import partial

from PySide6.QtCore import QPoint, QSize, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu, QToolBar

from haibal_gui.core.errors import HaibalError
from haibal_gui.ui import preferences
from haibal_gui.ui.app import actions
from haibal_gui.ui.app.workspace import Workspace
from haibal_gui.ui.widgets import icons
from haibal_gui.ui.widgets.controls import escape_mnemonics


class MenuManager:
    """Owns the window's QActions and keeps their enabled and checked states current."""

    def __init__(self, window: Workspace) -> None:
        self._window = window
        self._specs = {a.name: a for menu in actions.MENUS for a in actions.list_actions(menu)}
        self.actions = {name: self._create_action(action) for name, action in self._specs.items()}
        self._menus: dict[str, QMenu] = {}
        for menu in actions.MENUS:
            self._populate_menu(window.menuBar().addMenu(menu.title), menu)
        self._menus[actions.RECENT_MENU.title].aboutToShow.connect(self._populate_recent_menu)
        toolbar = QToolBar("Toolbar", window, movable=False)
        toolbar.setObjectName("toolbar")
        toolbar.setIconSize(QSize(icons.ICON_SIZE_PIXELS, icons.ICON_SIZE_PIXELS))
        toolbar.toggleViewAction().setVisible(False)
        for name in actions.TOOLBAR:
            if name is None:
                toolbar.addSeparator()
            else:
                toolbar.addAction(self.actions[name])
        window.addToolBar(toolbar)
        self.load_icons()
        for signal in (window.editor.documents_changed, window.editor.selection_changed):
            signal.connect(self.refresh)

    def _create_action(self, action_spec: actions.ActionSpec) -> QAction:
        action = QAction(
            action_spec.text, self._window, checkable=action_spec.is_checked is not None
        )
        action.setObjectName(action_spec.name)
        action.setShortcuts(list(map(QKeySequence, action_spec.list_shortcuts(sys.platform))))
        keys = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
        action.setToolTip(f"{action_spec.title}{keys and f' ({keys})'}\n{action_spec.tip}")
        action.setStatusTip(action_spec.tip)
        action.setIconVisibleInMenu(False)
        action.triggered.connect(lambda: self._run_action(action_spec))
        self._window.addAction(action)
        return action

    def _run_action(self, action: actions.ActionSpec) -> None:
        cancellations = self._window.task_runner.cancellation_count
        if not action.is_view_only:
            self._window.commit_pending_input()
        # If the user cancelled the pending edit, cancel this action too.
        is_current = self._window.task_runner.cancellation_count == cancellations
        try:
            # Committing pending input may have disabled the action.
            if is_current and (action.is_enabled is None or action.is_enabled(self._window.editor)):
                action.handler(self._window)
        except HaibalError as error:
            self._window.show_error(str(error))
        self.refresh()

    def _populate_menu(self, qt_menu: QMenu, menu_spec: actions.MenuSpec) -> None:
        self._menus[menu_spec.title] = qt_menu
        for item in menu_spec.items:
            if item is None:
                qt_menu.addSeparator()
            elif isinstance(item, actions.MenuSpec):
                self._populate_menu(qt_menu.addMenu(item.title), item)
            else:
                qt_menu.addAction(self.actions[item.name])

    def _populate_recent_menu(self) -> None:
        menu, files = self._menus[actions.RECENT_MENU.title], self._window.files
        menu.clear()
        for path in preferences.get_recent_files():
            menu.addAction(
                escape_mnemonics(f"{path.name}  —  {path.parent}"), partial(files.open_file, path)
            )
        if menu.isEmpty():
            menu.addAction("No recent files").setEnabled(False)

    def load_icons(self) -> None:
        for name in filter(None, actions.TOOLBAR):
            self.actions[name].setIcon(
                icons.create_icon(self._specs[name].icon, self._window.devicePixelRatioF())
            )

    def refresh(self) -> None:
        window = self._window
        for name, action_spec in self._specs.items():
            if action_spec.is_enabled:
                self.actions[name].setEnabled(bool(action_spec.is_enabled(window.editor)))
            if action_spec.is_checked:
                self.actions[name].setChecked(action_spec.is_checked(window))
        history = window.editor.document.history
        for name, steps in (("undo", history.undo_stack), ("redo", history.redo_stack)):
            step = f" {escape_mnemonics(steps[-1].label[:40])}" if steps else ""
            self.actions[name].setText(self._specs[name].text + step)

    def show_context_menu(self, global_position: QPoint) -> QMenu:
        """Open the context menu for the current selection at `global_position`."""
        editor = self._window.editor
        names: Iterable[str | None] = actions.NODE_MENU if editor.selection else actions.CANVAS_MENU
        menu = QMenu(self._window)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for name in actions.WIRE_MENU if editor.document.selected_wire else names:
            if name is None:
                menu.addSeparator()
            elif name in self._menus:
                if self._menus[name].actions()[0].isEnabled():
                    menu.addMenu(name).addActions(self._menus[name].actions())
            elif self.actions[name].isEnabled():
                menu.addAction(self.actions[name])
        menu.popup(global_position)
        return menu
