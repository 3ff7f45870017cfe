"""The Code panel: Keras or PyTorch source, regenerated after each edit."""

from __future__ import annotations

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QGuiApplication, QShowEvent
from PySide6.QtWidgets import QStackedWidget, QToolButton, QWidget

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.tying import list_repeats
from haibal_gui.core.errors import HaibalError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.model.comparison import is_same_model
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.ui import preferences
from haibal_gui.ui.panels.code_view import CodeView
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import BackgroundTask
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    create_button,
    create_close_button,
    create_column,
    create_container,
    create_label,
    create_row,
    is_on_screen,
)
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from haibal_gui.codegen.scripts import Script

_FRAMEWORKS = {"keras": "Keras", "pytorch": "PyTorch"}
_TASK_DESCRIPTION = "Generating code"
_DEBOUNCE_MS = 80
_MAX_HIGHLIGHTED_NODES = 500
_CONTEXT_LINES = 4


class CodePanel(QWidget):
    """Shows the generated script and links its lines to the nodes on the canvas."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window, self._controller = window, window.editor
        self.script: Script | None = None
        self._last_request: tuple[Diagram, str] | None = None  # The latest task's arguments.
        self._task: BackgroundTask | None = None
        self._script_key: tuple[str, str] | None = None  # Document id and framework.
        self._needs_scroll = True
        self.view, self.framework_buttons = (
            CodeView(),
            {target: QToolButton() for target in _FRAMEWORKS},
        )
        for target, switch in self.framework_buttons.items():
            switch.setText(_FRAMEWORKS[target])
            switch.setProperty("role", "switch")
            switch.setCheckable(True)
            switch.setAutoExclusive(True)
            switch.clicked.connect(self._switch_framework)
        self.framework_buttons.get(
            preferences.get_value("framework", ""), self.framework_buttons["keras"]
        ).toggle()
        self.copy_button = create_button("Copy", self._copy_script)
        self.export_button = create_button("Export…", self._export_script)
        self.error_label, self.notes_label = (
            create_label(role="muted", wrap=True),
            create_label(role="note", wrap=True),
        )
        self.error_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.error_label.setMargin(2 * MARGIN_PIXELS)
        self.notes_label.setMargin(MARGIN_PIXELS // 2)
        self._pages = QStackedWidget()
        self._pages.addWidget(self.view)
        self._pages.addWidget(self.error_label)
        close = create_close_button(lambda: window.toggle_dock("code_dock"))
        bar = create_row(
            *self.framework_buttons.values(), None, self.copy_button, self.export_button, close
        )
        bar.setContentsMargins(MARGIN_PIXELS, 5, 4, 6)
        layout = create_column(
            create_container(bar, "head"), self._pages, self.notes_label, spacing=0
        )
        layout.setStretch(1, 1)
        self.setLayout(layout)
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self._show_script(None, "")
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._update_script)
        for signal in (self._controller.graph_reset, self._controller.graph_changed):
            signal.connect(self._schedule_update)
        self._controller.selection_changed.connect(self._on_selection_changed)
        self.view.line_clicked.connect(self._select_node_at_line)
        window.docks["code_dock"].visibilityChanged.connect(self._schedule_update)
        self._controller.documents_changed.connect(self._clear_stale_script)
        window.theme_changed.connect(self._apply_theme)

    @property
    def target(self) -> str:
        return next(
            target for target, switch in self.framework_buttons.items() if switch.isChecked()
        )

    def sizeHint(self) -> QSize:
        return QSize(600, 300)

    def showEvent(self, event: QShowEvent) -> None:
        self._debounce_timer.start()

    def _schedule_update(self) -> None:
        if self.isVisible():
            self._debounce_timer.start()

    def _clear_stale_script(self) -> None:
        """Clear another document's script, so that it cannot be copied by mistake."""
        if self._script_key and self._script_key[0] != self._controller.document.document_id:
            self._script_key = self._last_request = None
            self._show_script(None, "")

    def _switch_framework(self) -> None:
        preferences.set_values(framework=self.target)
        self._update_script()

    def _update_script(self) -> None:
        """Regenerate the script in the background if the panel is visible and outdated."""
        if not is_on_screen(self):
            return
        if self._task and not self._task.finished.is_set():
            self._debounce_timer.start()  # Concurrent tasks would only contend for the GIL.
            return
        has_result = self._task is not None and not self._task.is_cancelled
        if has_result and self._is_current() and self.script:
            self._highlight_selection()
            return
        request = self._last_request = self._controller.diagram.create_snapshot(), self.target

        def show(script: Script | None, error_message: str = "") -> None:
            if request is self._last_request:
                self._show_script(script, error_message)

        def done(script: Script) -> None:
            if request is self._last_request:
                task_runner.run_in_time_slices(
                    _TASK_DESCRIPTION,
                    self.view.set_text_incrementally(script.text),
                    partial(show, script),
                )

        task_runner = self._window.task_runner
        self._task = task_runner.run_task(
            _TASK_DESCRIPTION,
            partial(_generate_script, *request),
            done,
            lambda e: show(None, str(e)),
        )

    def _is_current(self) -> bool:
        request = self._last_request
        return bool(
            request
            and request[1] == self.target
            and is_same_model(request[0], self._controller.diagram)
        )

    def _show_script(self, script: Script | None, error_message: str) -> None:
        self.script = script
        self.error_label.setText(error_message[:1000])
        self._pages.setCurrentWidget(self.view if script else self.error_label)
        self.notes_label.setText(" ".join(script.notes)[:400] if script else "")
        self.notes_label.setVisible(bool(self.notes_label.text()))
        for action_button in (self.copy_button, self.export_button):
            action_button.setEnabled(script is not None)
        if script:
            if self._script_key != (
                script_key := (self._controller.document.document_id, self.target)
            ):
                # Scroll to the first layer, past the imports and helper functions.
                self._script_key, self._needs_scroll = script_key, True
                first_line = min((lines[0] for lines in script.lines.values()), default=1)
                self.view.verticalScrollBar().setValue(first_line - _CONTEXT_LINES)
            self._highlight_selection()

    def _on_selection_changed(self) -> None:
        self._needs_scroll = True
        if is_on_screen(self):
            self._highlight_selection()

    def _highlight_selection(self) -> None:
        """Highlight the selected nodes' lines. Scroll only if the selection has changed."""
        if self.script is None:
            return
        graph_id, selected_names = (
            self._controller.graph_analysis.graph_id,
            islice(self._controller.selection, _MAX_HIGHLIGHTED_NODES),
        )
        lines = [
            line for name in selected_names for line in self.script.lines.get((graph_id, name), ())
        ]
        self.view.highlight_lines(lines)
        if lines and self._needs_scroll:
            self._needs_scroll = False
            if not set(lines).intersection(self.view.get_visible_lines()):
                self.view.scroll_to_line(lines[0])

    def _apply_theme(self) -> None:
        self.view.invalidate_highlighting()
        self._highlight_selection()

    def _select_node_at_line(self, line: int) -> None:
        controller, lines = self._controller, self.script.lines if self.script else {}
        for graph_id, name in (
            node for node, line_numbers in lines.items() if line in line_numbers
        ):
            is_current_graph = graph_id == controller.graph_analysis.graph_id
            subnet_path = (
                controller.document.subnet_path
                if is_current_graph
                else _find_subnet_path(controller.analysis.top, graph_id)
            )
            if subnet_path is not None:
                controller.reveal_node((*subnet_path, name))
                return

    def _copy_script(self) -> None:
        if self.script is None:
            return
        QGuiApplication.clipboard().setText(self.script.text)
        weights_hint = " Export writes its weights too." * self.script.loads_weights
        self._controller.status_message.emit(f"The code is on the clipboard.{weights_hint}")

    def _export_script(self) -> None:
        self._window.menus.actions[f"export_{self.target}"].trigger()


def _generate_script(diagram: Diagram, target: str, progress: ProgressCallback) -> Script:
    from haibal_gui.codegen.scripts import generate_script

    if not diagram.nodes:
        raise HaibalError("Add layers, and their code appears here.")
    return generate_script(analyze_diagram(diagram), target)


def _find_subnet_path(top: GraphAnalysis, graph_id: GraphId) -> NodePath | None:
    """Return the path to the first instance of the subnet `graph_id`, or None."""
    queue: list[tuple[NodePath, GraphAnalysis]] = [((), top)]
    seen: set[GraphId] = set()
    for path, graph_analysis in queue:
        if graph_analysis.graph_id == graph_id:
            return path
        for node in graph_analysis.graph.list_in_file_order(graph_analysis.instances):
            if node.type not in seen:
                seen.add(node.type)
                first_repeat = list_repeats(graph_analysis.results[node.name])[:1]
                queue += [
                    ((*path, node.name, *step), inner_analysis)
                    for step, inner_analysis in first_repeat
                ]
    return None
