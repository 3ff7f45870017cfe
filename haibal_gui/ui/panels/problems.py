"""The Problems panel: all root-cause problems, and quick fixes for the selected one."""

from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QHeaderView, QSizePolicy, QTableView, QWidget

from haibal_gui.analysis.diagram_analysis import Problem
from haibal_gui.core.node_paths import format_path
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.fix_actions import build_fix_actions
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import (
    SEVERITY_SYMBOLS,
    AnyModelIndex,
    clear_layout,
    configure_table,
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
)

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_MEASURED_ROW_COUNT = 30  # More than the dock can show at once.
_ROW_PADDING_PX = 6
_MAX_PATH_WIDTH_PX = 220
_MAX_MESSAGE_LENGTH = 1000


class ProblemModel(QAbstractTableModel):
    """A table of problems, with severity, node path and message columns."""

    def __init__(self, parent: QWidget, controller: DocumentController) -> None:
        super().__init__(parent)
        self._controller = controller
        self.problems: list[Problem] = []

    @property
    def is_current(self) -> bool:
        """Whether `problems` is up to date. The list is refreshed after the diagram changes."""
        return self.problems is self._controller.get_problems()

    def get_message(self, problem: Problem) -> str:
        """Return the message, with its traced cause only while the list is up to date."""
        return problem.message if self.is_current else problem.diagnostic.message

    def set_problems(self, problems: list[Problem]) -> None:
        self.beginResetModel()
        self.problems = problems
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.problems)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else 3

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        problem = self.problems[index.row()]
        severity = "note" if problem.diagnostic.is_unconnected else problem.severity
        if role == _Role.DisplayRole and index.column() == 0:
            return (
                "○  unwired"
                if problem.diagnostic.is_unconnected
                else f"{SEVERITY_SYMBOLS[severity]}  {severity}"
            )
        if role == _Role.DisplayRole and index.column() == 1:
            return format_path(problem.path)
        if role == _Role.DisplayRole:
            return self.get_message(problem)[:_MAX_MESSAGE_LENGTH]
        if role == _Role.ForegroundRole and index.column() == 0:
            return getattr(theme.get_current_theme(), severity)
        return (
            escape_tooltip(str(problem)) if role == _Role.ToolTipRole and self.is_current else None
        )


class ProblemsPanel(QWidget):
    """Lists the problems. Selecting one reveals its node and offers its quick fixes."""

    size_hint_changed = Signal()

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller, self.table_model, self.table = (
            controller,
            ProblemModel(self, controller),
            QTableView(),
        )
        table = self.table
        table.setObjectName("problems")
        table.setAccessibleName("Problems")
        table.setModel(self.table_model)
        configure_table(table)
        table.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        table.horizontalHeader().hide()
        table.horizontalHeader().setSectionResizeMode(2, QHeaderView.ResizeMode.Stretch)
        table.setWordWrap(True)
        table.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        table.setStyleSheet("QTableView::item { padding: 0 5px; }")
        self._content_height = 0
        self._fit_timer = QTimer(self, singleShot=True, interval=0)
        self._fit_timer.timeout.connect(self._fit_rows)
        table.horizontalHeader().sectionResized.connect(lambda: self._fit_timer.start())
        table.verticalScrollBar().valueChanged.connect(lambda: self._fit_timer.start())
        table.selectionModel().selectionChanged.connect(self._show_details)
        table.clicked.connect(lambda: self._reveal_problem(focus_param=True))
        table.activated.connect(lambda: self._reveal_problem(focus_param=True))
        self._fix_layout = create_row()
        self._fix_layout.setContentsMargins(8, 0, 8, 0)
        # A constant height keeps the rows under the pointer when the fixes appear.
        self._fix_bar = create_container(self._fix_layout, "foot")
        self._fix_bar.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._fix_bar.setFixedHeight(self.fontMetrics().height() + 18)
        table.setMinimumHeight(table.verticalHeader().defaultSectionSize())
        self._empty_label = create_label("No problems.", "muted")
        self._empty_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        layout = create_column(table, self._empty_label, self._fix_bar, spacing=0)
        layout.setStretch(0, 1)
        self.setLayout(layout)
        # Coalesce the edits of one event loop iteration into one refresh.
        self._refresh_timer = QTimer(self, singleShot=True, interval=0)
        self._refresh_timer.timeout.connect(self._refresh)
        for signal in (controller.graph_reset, controller.graph_changed):
            signal.connect(lambda: self._refresh_timer.start())
        controller.fix_verifier.fixes_verified.connect(self._show_fixes)

    def sizeHint(self) -> QSize:
        return QSize(600, self._content_height + self._fix_bar.height())

    def _fit_rows(self) -> None:
        """Fit the visible rows to their wrapped messages, and update the size hint."""
        table, row_count = self.table, self.table_model.rowCount()
        first_row = max(table.rowAt(0), 0)
        for row in range(first_row, min(first_row + _MEASURED_ROW_COUNT, row_count)):
            table.setRowHeight(row, table.sizeHintForRow(row) + _ROW_PADDING_PX)
        height = sum(map(table.rowHeight, range(min(row_count, _MEASURED_ROW_COUNT)))) + 2
        if height != self._content_height:
            self._content_height = height
            self.size_hint_changed.emit()

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def _refresh(self) -> None:
        if self.isVisible():
            problems = self._controller.get_problems()
            if not self.table_model.is_current:
                self.table_model.set_problems(problems)
                self._show_details()
            for column in (0, 1):
                width = self.table.sizeHintForColumn(column) + 8
                self.table.setColumnWidth(column, min(width, _MAX_PATH_WIDTH_PX))
            self._fit_timer.start()
            self._fix_bar.setVisible(bool(problems))
            self.table.setVisible(bool(problems))
            self._empty_label.setVisible(not problems)

    def _get_selected_problem(self) -> Problem | None:
        selected_rows = self.table.selectionModel().selectedRows()
        return self.table_model.problems[selected_rows[0].row()] if selected_rows else None

    def _reveal_problem(self, focus_param: bool) -> None:
        if problem := self._get_selected_problem():
            self._controller.reveal_node(
                problem.path, problem.diagnostic.param if focus_param else None
            )

    def _show_details(self) -> None:
        self._reveal_problem(focus_param=False)
        self._show_fixes()

    def _show_fixes(self) -> None:
        clear_layout(self._fix_layout)
        problem = self._get_selected_problem()
        if problem is None:
            self._fix_layout.addWidget(create_label("Select a problem to see its fixes.", "muted"))
        elif self.table_model.is_current:
            for text, fix in build_fix_actions(self, self._controller, problem):
                button = create_button(text[:80], fix, "fix")
                button.setToolTip(escape_tooltip(text))
                self._fix_layout.addWidget(button)
        self._fix_layout.addStretch()
