"""The bars around the canvas: document tabs, the subnet breadcrumb and status bar totals."""

from collections import Counter
from functools import partial

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QSpinBox, QTabBar, QToolButton, QWidget

from haibal_gui.backends.report import format_quantity
from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.diagnostics import SEVERITIES
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.text_format import format_count
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.documents.shape_rows import format_bytes
from haibal_gui.ui.widgets.controls import (
    SEVERITY_SYMBOLS,
    clear_layout,
    create_label,
    create_row,
    escape_mnemonics,
    escape_tooltip,
)

_MAX_SYNC_PROBLEM_NODES = 200
_MAX_TAB_TITLE_PX = 240


def _create_tool_button(text: str = "") -> QToolButton:
    tool_button = QToolButton()
    tool_button.setText(escape_mnemonics(text))
    tool_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return tool_button


class DocumentTabBar(QTabBar):
    """One tab for each open document."""

    close_requested = Signal(Document)

    def __init__(self, editor: DocumentController) -> None:
        super().__init__()
        self.setObjectName("tabs")
        self.setExpanding(False)
        self.setElideMode(Qt.TextElideMode.ElideNone)  # Tabs that do not fit scroll.
        self.setUsesScrollButtons(True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._editor = editor
        self._tab_entries: list[tuple[Document, str]] = []
        self.currentChanged.connect(lambda index: editor.activate_document(editor.documents[index]))
        editor.documents_changed.connect(self._update_tabs)
        self._update_tabs()

    def cycle_tab(self, offset: int) -> None:
        self.setCurrentIndex((self.currentIndex() + offset) % self.count())

    def _format_title(self, document: Document) -> str:
        name = self.fontMetrics().elidedText(
            document.name, Qt.TextElideMode.ElideMiddle, _MAX_TAB_TITLE_PX
        )
        return escape_mnemonics(name) + " •" * document.history.is_modified

    def _update_tabs(self) -> None:
        documents = self._editor.documents
        tab_entries = [(d, self._format_title(d)) for d in documents]
        self.blockSignals(True)
        if tab_entries != self._tab_entries:
            self._tab_entries = tab_entries
            while self.count():
                self.removeTab(0)
            for document, title in tab_entries:
                index, close_button = self.addTab(title), _create_tool_button("✕")
                close_button.setStyleSheet("padding: 0 1px; font-size: 10px")
                close_button.setToolTip("Close")
                close_button.clicked.connect(partial(self._request_close, document))
                self.setTabButton(index, QTabBar.ButtonPosition.RightSide, close_button)
                self.setTabToolTip(index, escape_tooltip(str(document.diagram.source or "")))
        self.setCurrentIndex(documents.index(self._editor.document))
        self.blockSignals(False)

    def _request_close(self, document: Document) -> None:
        self.close_requested.emit(document)


class Breadcrumb(QWidget):
    """The path to the open subnet instance, with a selector for the repeat index."""

    def __init__(self, editor: DocumentController) -> None:
        super().__init__()
        self.setObjectName("breadcrumb")
        self.setProperty("role", "bar")
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self._editor, self._row = editor, create_row(margin=3, spacing=2)
        self._state: object = None
        self.setLayout(self._row)
        editor.graph_reset.connect(self._update_path)
        editor.graph_changed.connect(self._update_path)
        self.hide()

    def _update_path(self) -> None:
        editor = self._editor
        subnet_path = editor.document.subnet_path
        repeats = [
            self._count_repeats(subnet_path[: index + 1]) if isinstance(step, str) else 0
            for index, step in enumerate(subnet_path)
        ]
        self.setVisible(bool(subnet_path))
        state = (
            [step for step in subnet_path if isinstance(step, str)],
            repeats,
            editor.graph_analysis.graph_id,
            editor.document,
        )
        if state == self._state:
            return
        self._state = state
        clear_layout(self._row)
        self._add_path_button(editor.document.name, 0)
        for index, step in enumerate(subnet_path):
            if isinstance(step, str):
                numbered = subnet_path[index + 1 : index + 2] and isinstance(
                    subnet_path[index + 1], int
                )
                self._row.addWidget(create_label("›", "muted"))
                self._add_path_button(step, index + 1 + bool(numbered))
            elif repeats[index - 1] > 1:
                self._add_repeat_selector(index, step, repeats[index - 1])
        self._row.addStretch()
        note = create_label(f"Edits change every {editor.graph_analysis.graph_id!s:.40}  ", "muted")
        note.setMinimumWidth(1)
        self._row.addWidget(note)

    def _count_repeats(self, path: NodePath) -> int:
        resolved_node = self._editor.analysis.locate(path)
        return len(resolved_node.result.subnet_analyses) if resolved_node else 0

    def _add_path_button(self, text: str, depth: int) -> None:
        step = _create_tool_button(text[:30])
        step.clicked.connect(
            lambda: self._editor.enter_subnet(self._editor.document.subnet_path[:depth])
        )
        self._row.addWidget(step)

    def _add_repeat_selector(self, depth: int, index: int, count: int) -> None:
        def enter_repeat(repeat_index: int) -> None:
            subnet_path = self._editor.document.subnet_path
            self._editor.enter_subnet(
                (*subnet_path[:depth], repeat_index, *subnet_path[depth + 1 :])
            )

        spin_box = QSpinBox(minimum=0, maximum=count - 1, value=index, prefix="repeat ")
        spin_box.setToolTip(f"Index of the repeat whose shapes are shown (0 to {count - 1:,})")
        spin_box.valueChanged.connect(enter_repeat)
        self._row.addWidget(spin_box)


class StatusTotals(QWidget):
    """Status bar widget with the node count, costs, problem counts and zoom."""

    def __init__(self, canvas: Viewport) -> None:
        super().__init__()
        self.setObjectName("totals")
        self._editor = editor = canvas.editor
        self.statistics_label, self.problems_button, zoom = (
            create_label(),
            _create_tool_button(),
            create_label(),
        )
        self.problems_button.setToolTip("Show the problems")
        zoom.setMinimumWidth(zoom.fontMetrics().horizontalAdvance("400%") + 18)
        zoom.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.setLayout(create_row(self.statistics_label, self.problems_button, zoom, spacing=0))
        self._count_timer = QTimer(self, singleShot=True, interval=300)
        self._count_timer.timeout.connect(self._count_problems)
        canvas.view_changed.connect(
            lambda: zoom.setText(f"{canvas.view.zoom:.{canvas.view.zoom < 0.01:d}%}")
        )
        editor.graph_reset.connect(self._update_totals)
        editor.graph_changed.connect(self._update_totals)
        self._update_totals()

    def _update_totals(self) -> None:
        top = self._editor.analysis.top
        total = top.costs.get_total()
        macs = total.macs
        summaries = (
            format_count(len(top.results), "node"),
            f"{format_count(total.parameters, 'parameter'):.40} "
            f"({format_bytes(total.weight_bytes)})",
            *[f"{total.trainable:,} trainable"] * (total.trainable != total.parameters),
            *[f"{total.active_parameters:,} active"] * bool(total.inactive_parameters),
            f"{format_cost(macs)} MACs",
        )
        self.statistics_label.setText(
            "  ·  ".join(summary for summary in summaries if len(summary) < 60)
        )
        self.statistics_label.setToolTip(
            f"{total.trainable:,} of the parameters are trainable.\n"
            f"One sample takes {format_quantity(macs)} multiply-accumulate operations (MACs)\n"
            f"and {format_bytes(total.activation_bytes)} of activations."
        )
        self._count_problems() if len(
            top.nodes_with_diagnostics
        ) < _MAX_SYNC_PROBLEM_NODES else self._count_timer.start()

    def _count_problems(self) -> None:
        counts = Counter(
            "unwired" if p.diagnostic.is_unconnected else p.severity
            for p in self._editor.get_problems()
        )
        summaries = [
            f"{SEVERITY_SYMBOLS[s]} {format_count(counts[s], s)}"
            for s in SEVERITIES[:2]
            if counts[s]
        ]
        summaries += [f"{counts['unwired']:,} to connect"] * bool(counts["unwired"])
        notes = [format_count(counts["note"], "note")] * bool(counts["note"])
        self.problems_button.setText(", ".join([*(summaries or ["✓ No problems"]), *notes]))
