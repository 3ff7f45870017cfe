"""The widgets of the main window, and the view commands that actions call."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QGuiApplication, QIcon
from PySide6.QtWidgets import QTabWidget, QWidget

from haibal_gui import __version__
from haibal_gui.core.resources import RESOURCES
from haibal_gui.ui import preferences
from haibal_gui.ui.app.bars import Breadcrumb, DocumentTabBar, StatusTotals
from haibal_gui.ui.app.dock_sizes import DockSizer
from haibal_gui.ui.canvas.canvas import Canvas
from haibal_gui.ui.canvas.welcome import WelcomePage
from haibal_gui.ui.commands.clipboard import ClipboardCommands
from haibal_gui.ui.commands.files import FileCommands
from haibal_gui.ui.commands.folding import FoldOfferBar
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.inspector import Inspector
from haibal_gui.ui.panels.palette import Palette
from haibal_gui.ui.panels.problems import ProblemsPanel
from haibal_gui.ui.panels.run import commands as running
from haibal_gui.ui.panels.shapes import ShapePanel
from haibal_gui.ui.panels.training.commands import create_train_panel
from haibal_gui.ui.panels.weights.commands import create_values_panel, locate_file
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets import dialogs, theme
from haibal_gui.ui.widgets.controls import create_column, create_container, create_row

_Area = Qt.DockWidgetArea
_ABOUT_TEXT = (
    f"haibal-gui {__version__}\n\nA desktop editor for neural networks. Its workflow comes from "
    "HAIBAL, Graiphic's LabVIEW library. This project is independent of Graiphic."
)


class Workspace(WindowContext):
    """The canvas, bars and docks of the main window, connected to each other."""

    shortcuts_requested = Signal()

    tabs: DocumentTabBar
    files: FileCommands
    clipboard_commands: ClipboardCommands

    def __init__(self) -> None:
        super().__init__()
        theme.set_preference(preferences.get_value("theme", "system"))
        self._apply_theme()
        self.setWindowIcon(QIcon(str(RESOURCES / "icon.svg")))
        self.task_runner = TaskRunner()
        self.editor = editor = DocumentController(self, self.task_runner)
        self.canvas, self.tabs = Canvas(editor), DocumentTabBar(editor)
        self.files, self.clipboard_commands = FileCommands(self), ClipboardCommands(self)
        self.palette_panel, self.inspector = Palette(editor), Inspector(editor, self.task_runner)
        self.shape_panel, self.totals = ShapePanel(editor), StatusTotals(self.canvas)
        self.welcome = WelcomePage(self.canvas, self.files.open_example)
        centre = create_column(
            create_container(create_row(self.tabs, None), "bar"),
            Breadcrumb(editor),
            FoldOfferBar(self),
            self.canvas,
            spacing=0,
        )
        centre.setStretchFactor(self.canvas, 1)
        self.setCentralWidget(create_container(centre))
        self.statusBar().addPermanentWidget(self.task_runner)
        self.statusBar().addPermanentWidget(self.totals)
        self.statusBar().setSizeGripEnabled(False)
        self._add_docks()
        self.dock_sizer = DockSizer(self)
        self._connect_signals()

    def _add_docks(self) -> None:
        self.setCorner(Qt.Corner.BottomLeftCorner, _Area.LeftDockWidgetArea)
        self.setCorner(Qt.Corner.BottomRightCorner, _Area.RightDockWidgetArea)
        self.setTabPosition(_Area.BottomDockWidgetArea, QTabWidget.TabPosition.North)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.NoContextMenu)
        self.add_dock(
            "palette_dock", "Palette", _Area.LeftDockWidgetArea, lambda: self.palette_panel
        )
        self.add_dock(
            "inspector_dock", "Inspector", _Area.RightDockWidgetArea, lambda: self.inspector
        )
        self.add_dock("shapes_dock", "Shapes", _Area.RightDockWidgetArea, lambda: self.shape_panel)
        for name in self.docks:
            self.get_panel(name)
        # These panels are created on first use.
        bottom_docks: dict[str, tuple[str, Callable[[], QWidget]]] = {
            "problems_dock": ("Problems", self._create_problems_panel),
            "run_dock": ("Run", lambda: running.create_run_panel(self)),
            "train_dock": ("Train", lambda: create_train_panel(self)),
            "code_dock": ("Code", self._create_code_panel),
            "values_dock": ("Weight Values", lambda: create_values_panel(self)),
            "help_dock": ("Help", self._create_help_panel),
        }
        for name, (title, factory) in bottom_docks.items():
            dock = self.add_dock(name, title, _Area.BottomDockWidgetArea, factory)
            if name != "problems_dock":
                self.tabifyDockWidget(self.docks["problems_dock"], dock)
            dock.hide()

    def _create_problems_panel(self) -> QWidget:
        panel = ProblemsPanel(self.editor)
        panel.size_hint_changed.connect(self.dock_sizer.fit_problems_dock)
        return panel

    def show_dock(self, name: str) -> QWidget:
        was_open, panel = self.is_dock_open(name), super().show_dock(name)
        if not was_open:
            self.dock_sizer.fit_opened_dock(name)
        return panel

    def _edit_weight(self, weight: str) -> None:
        self.show_dock("inspector_dock")
        self.inspector.focus_weight(weight)

    def _create_code_panel(self) -> QWidget:
        from haibal_gui.ui.panels.code import CodePanel

        return CodePanel(self)

    def _create_help_panel(self) -> QWidget:
        from haibal_gui.ui.panels.help import HelpPanel

        panel, editor, palette = HelpPanel(), self.editor, self.palette_panel

        def follow_canvas() -> None:
            if editor.selected_node:
                panel.show_layer(
                    editor.graph_analysis.results[editor.selected_node.name].config.layer_class
                )

        def follow_palette() -> None:
            panel.show_layer(palette.get_current_layer_class())

        editor.selection_changed.connect(follow_canvas)
        palette.current_changed.connect(follow_palette)
        follow_palette()
        if not palette.isAncestorOf(self.focusWidget()):
            follow_canvas()
        return panel

    def _connect_signals(self) -> None:
        canvas, palette = self.canvas, self.palette_panel
        canvas.data_dropped.connect(self.clipboard_commands.insert_mime_data)
        palette.layer_activated.connect(canvas.add_after_selection)
        palette.snippet_activated.connect(self.clipboard_commands.insert_saved_snippet)
        self.tabs.tabBarClicked.connect(self.commit_pending_input)
        self.tabs.close_requested.connect(self.files.close_document)
        self.totals.problems_button.clicked.connect(lambda: self.toggle_dock("problems_dock"))
        self.editor.documents_changed.connect(self._update_title)
        self.editor.weight_edit_requested.connect(self._edit_weight)
        self.inspector.weights_shown.connect(self.dock_sizer.fit_inspector_dock)
        self.docks["problems_dock"].visibilityChanged.connect(
            lambda is_visible: self.inspector.set_problems_visible(not is_visible)
        )
        self.editor.locate_file_requested.connect(
            lambda parent, reference: locate_file(parent, self.editor, reference)
        )
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._reload_theme)

    def _update_title(self) -> None:
        document = self.editor.document
        self.setWindowTitle(f"{document.name.replace('[*]', '')}[*] – haibal-gui")
        self.setWindowModified(document.history.is_modified)

    def toggle_minimap(self) -> None:
        self.canvas.minimap.is_enabled = not self.canvas.minimap.is_enabled
        self.canvas.minimap.update_position()

    def toggle_snapping(self) -> None:
        self.canvas.snap_to_grid = not self.canvas.snap_to_grid

    def edit_parameters(self) -> None:
        self.show_dock("inspector_dock")
        self.inspector.focus_first_param()

    def set_theme(self, choice: str) -> None:
        theme.set_preference(choice)
        preferences.set_values(theme=choice)
        self._reload_theme()

    def _apply_theme(self) -> None:
        # On the window, not the application, which may be the caller's own.
        QGuiApplication.setAttribute(
            Qt.ApplicationAttribute.AA_UseStyleSheetPropagationInWidgetStyles
        )
        self.setStyleSheet(theme.get_current_theme().build_style_sheet())
        self.setPalette(theme.get_current_theme().build_palette())
        self.setAttribute(Qt.WidgetAttribute.WA_WindowPropagation)

    def _reload_theme(self) -> None:
        self._apply_theme()
        self.canvas.pixmap_cache.clear()
        self.canvas.minimap.invalidate_pixmap()
        self.shape_panel.explanation_view.refresh()
        self.theme_changed.emit()
        self.update()

    def show_gallery(self) -> None:
        from haibal_gui.ui.panels.gallery import GalleryDialog, render_examples

        self.task_runner.run_task(
            "Rendering the examples",
            partial(render_examples, theme.get_current_theme(), self.devicePixelRatioF()),
            lambda examples: GalleryDialog(self, self.files.open_example, examples).open(),
        )

    def show_about(self) -> None:
        dialogs.show_message(self, _ABOUT_TEXT, is_warning=False)
