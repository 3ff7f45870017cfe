"""The window of a comparison: its summary, the list of changes, and both models on one canvas."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QDialog, QPushButton, QSplitter, QWidget

from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_count
from haibal_gui.diffing.merged_graph import find_graph_diff
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.rows import DiffRow, list_sections, list_totals, summarize_changes
from haibal_gui.ui.panels.diff.change_list import ChangeList
from haibal_gui.ui.panels.diff.drawing import GraphDrawing
from haibal_gui.ui.panels.diff.view import ComparisonView
from haibal_gui.ui.widgets.controls import (
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
)

_DEFAULT_SIZE = QSize(1400, 900)
_LIST_WIDTH = 460
_ZOOM_STEP = 1.25


class Comparison:
    """A diff with its drawings. It contains no Qt objects, so a worker thread can construct it."""

    def __init__(
        self, diff: ModelDiff, title: str, progress: ProgressCallback = ignore_progress
    ) -> None:
        self.diff, self.title, self.sections = diff, title, list_sections(diff)
        self.top = GraphDrawing(diff, (), diff.top, progress)
        self._drawings: dict[NodePath, GraphDrawing] = {(): self.top}

    def find_drawing(self, path: NodePath) -> GraphDrawing:
        """Return the drawing of the graph at `path`, or of the nearest that both models have."""
        while path not in self._drawings:
            if graph_diff := find_graph_diff(self.diff.top, path):
                self._drawings[path] = GraphDrawing(self.diff, path, graph_diff)
            else:
                path = _get_parent_path(path)
        return self._drawings[path]


def _get_parent_path(graph_path: NodePath) -> NodePath:
    return graph_path[: -2 if graph_path and isinstance(graph_path[-1], int) else -1]


class ComparisonWindow(QDialog):
    """Shows a `Comparison`. It is not modal, and shows the models as they were when compared."""

    def __init__(self, comparison: Comparison, parent: QWidget | None = None) -> None:
        super().__init__(parent, Qt.WindowType.Window)
        self.change_list, self.canvas = ChangeList(), ComparisonView(comparison.top)
        self._title_label, self._summary_label = create_label(role="title"), create_label(wrap=True)
        self._totals_label = create_label(role="muted", wrap=True)
        self._notes_label = create_label(role="warning", wrap=True)
        self._path_label, self._position_label = create_label(), create_label(role="muted")
        self._title_label.setMinimumWidth(1)  # A long name must not widen the window.
        self._path_label.setMinimumWidth(1)
        self._command_row = create_row()
        step = self.change_list.step_selection
        self._step_buttons = [
            self._create_button("Previous", partial(step, -1), "Shift+F8"),
            self._create_button("Next", partial(step, 1), "F8"),
        ]
        self._parent_button = self._create_button("Up", self._exit_subnet, "Alt+Up")
        self._build_layout()
        self.change_list.change_selected.connect(self._reveal_change)
        self.canvas.node_clicked.connect(self._select_node_change)
        self.canvas.node_activated.connect(self._enter_subnet)
        self.set_comparison(comparison)
        self.resize(_DEFAULT_SIZE.boundedTo(self.screen().availableGeometry().size()))
        self._step_buttons[1].setFocus()

    def _build_layout(self) -> None:
        canvas = self.canvas
        labels = self._title_label, self._summary_label, self._totals_label, self._notes_label
        header = create_row(create_column(*labels, spacing=4), self._command_row, margin=12)
        header.setStretch(0, 1)
        list_bar = create_row(self._position_label, None, *self._step_buttons, margin=8)
        canvas_bar = create_row(
            self._parent_button,
            self._path_label,
            None,
            create_label("Thick wires are added, dashed ones removed", "muted"),
            self._create_button("Zoom Out", partial(canvas.zoom_by, 1 / _ZOOM_STEP), "Ctrl+-"),
            self._create_button("Zoom In", partial(canvas.zoom_by, _ZOOM_STEP), "Ctrl+="),
            self._create_button("Fit", canvas.fit_view, "Ctrl+0"),
            margin=8,
        )
        splitter = QSplitter(childrenCollapsible=False)
        for bar, widget in ((list_bar, self.change_list), (canvas_bar, canvas)):
            column = create_column(create_container(bar, "head"), widget, spacing=0)
            column.setStretch(1, 1)
            splitter.addWidget(create_container(column))
        splitter.setStretchFactor(1, 1)
        splitter.setSizes([_LIST_WIDTH, _LIST_WIDTH])
        column = create_column(create_container(header, "head"), splitter, spacing=0)
        column.setStretch(1, 1)
        self.setLayout(column)

    def _create_button(
        self, text: str, action: Callable[[], object], keys: str = "", role: str = ""
    ) -> QPushButton:
        button = create_button(text, action, role)
        if keys:
            shortcut = QShortcut(QKeySequence(keys), self)
            shortcut.activated.connect(button.click)
            button.setToolTip(shortcut.key().toString(QKeySequence.SequenceFormat.NativeText))
        return button

    def add_command(
        self, text: str, action: Callable[[], object], keys: str = "", role: str = ""
    ) -> QPushButton:
        """Add a button to the header."""
        self._command_row.addWidget(button := self._create_button(text, action, keys, role))
        return button

    def set_comparison(self, comparison: Comparison) -> None:
        self.comparison, diff = comparison, comparison.diff
        self.setWindowTitle(f"Comparison: {comparison.title}")
        self._title_label.setText(comparison.title)
        self._summary_label.setText(summarize_changes(diff))
        self._totals_label.setText("     ".join(map(": ".join, list_totals(diff))))
        self._notes_label.setText("\n".join(diff.notes))
        self._notes_label.setVisible(bool(diff.notes))
        self.change_list.set_sections(comparison.sections)
        for button in self._step_buttons:
            button.setEnabled(bool(comparison.sections))
        self._show_graph(())
        self._update_position()

    def _show_graph(self, path: NodePath) -> None:
        self.canvas.set_drawing(drawing := self.comparison.find_drawing(path))
        self._path_label.setText(format_path(drawing.path) or "Top level")
        self._parent_button.setEnabled(bool(drawing.path))

    def _update_position(self) -> None:
        indexes, current = self.change_list.list_change_indexes(), self.change_list.currentRow()
        prefix = f"{indexes.index(current) + 1:,} of " if current in indexes else ""
        self._position_label.setText(prefix + format_count(len(indexes), "difference"))

    def _find_node_name(self, row: DiffRow) -> str | None:
        """Return the displayed node that is or contains the node of `row`."""
        drawing = self.canvas.drawing
        depth = len(drawing.path)
        if row.path[:depth] != drawing.path or len(row.path) == depth:
            return None
        name = str(row.path[depth])
        is_removed = row.kind == "removed" and len(row.path) == depth + 1
        return drawing.graph.merged_names[name] if is_removed else name

    def _reveal_change(self, row: DiffRow) -> None:
        self._show_graph(row.path[:-1])
        self.canvas.reveal_node(self._find_node_name(row))
        self._update_position()

    def _select_node_change(self, name: str) -> None:
        """Select the first change of node `name` in the list, without moving the canvas."""
        indexes = (
            index
            for index, row in enumerate(self.change_list.rows)
            if isinstance(row, DiffRow) and self._find_node_name(row) == name
        )
        with QSignalBlocker(self.change_list):
            self.change_list.setCurrentRow(next(indexes, -1))
        self._update_position()

    def _enter_subnet(self, name: str) -> None:
        drawing = self.canvas.drawing
        if repeats := drawing.graph.diff.repeats.get(name):
            self._show_graph((*drawing.path, name, *repeats[0].new_segment))

    def _exit_subnet(self) -> None:
        self._show_graph(_get_parent_path(self.canvas.drawing.path))
