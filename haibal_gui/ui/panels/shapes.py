"""The shape panel: filter, size overrides, table, and the selected tensor's explanation."""

from collections.abc import Iterator
from html import escape
from itertools import islice

from PySide6.QtCore import QSize, Qt, QTimer, QUrl
from PySide6.QtWidgets import QApplication, QLineEdit, QSplitter, QTabBar, QTextBrowser, QWidget

from haibal_gui.analysis.explanations import Explanation, format_step
from haibal_gui.analysis.provenance.tensor_entries import TensorEntry
from haibal_gui.analysis.provenance.tracing import DerivationStep
from haibal_gui.core.sizes.algebra import list_symbols
from haibal_gui.core.sizes.traced import TracedSize, untrace_size
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.documents.shape_rows import COST_COLUMNS, SUMMARY_COLUMNS, TENSOR_COLUMNS
from haibal_gui.ui.panels.kv_cache import KvCacheBar
from haibal_gui.ui.panels.outline import OutlineView
from haibal_gui.ui.panels.shape_table import ShapeTable
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import (
    clear_layout,
    create_column,
    create_container,
    create_label,
    create_row,
    create_search_field,
    escape_tooltip,
    set_style_property,
)

_MAX_SYMBOL_FIELDS = 5
_MAX_LISTED_STEPS = 30
_MAX_HIGHLIGHTED_STEPS = 3000
_STEP_BATCH_SIZE = 200
# The title, tooltip and table columns of each tab. The Outline has its own view.
_TABS = (
    ("Shapes", "Every input, output and weight", TENSOR_COLUMNS),
    ("Summary", "One row for each layer", SUMMARY_COLUMNS),
    ("Costs", "MACs and activation memory are per sample", COST_COLUMNS),
    ("Outline", "The hierarchy of the whole model", None),
)


class SizeOverrideBar(QWidget):
    """Fields that override the Inputs' symbolic sizes without editing the diagram."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller = controller
        self._fields: dict[str, QLineEdit] = {}
        self._row_layout = create_row(spacing=4)
        self._row_layout.setContentsMargins(8, 0, 8, 6)
        self.setLayout(self._row_layout)
        self.setToolTip(
            escape_tooltip("Preview the shapes for these sizes, without editing the diagram.")
        )
        controller.graph_reset.connect(self._refresh)
        controller.graph_changed.connect(self._on_diagram_changed)
        controller.edit_cancelled.connect(self._show_sizes)
        self._refresh()

    def _on_diagram_changed(self, update: GraphUpdate) -> None:
        nodes = self._controller.graph_analysis.graph.nodes
        if any(name not in nodes or nodes[name].type == "Input" for name in update.changed_nodes):
            self._refresh()

    def _refresh(self) -> None:
        analysis = self._controller.analysis
        inputs = {
            analysis.top.results[node.name] for node in analysis.top.graph.find_by_type("Input")
        }
        symbols = list_symbols(
            untrace_size(size) for result in inputs for t in result.outputs for size in t.shape
        )
        names = sorted({*symbols, *analysis.size_overrides}, key=lambda n: (n != "batch", n))
        visible_names = [
            n
            for index, n in enumerate(names)
            if index < _MAX_SYMBOL_FIELDS or n in analysis.size_overrides
        ]
        if visible_names != list(self._fields):
            self._build_fields(visible_names)
        self._show_sizes(skipped_widget=QApplication.focusWidget())
        self.setVisible(bool(visible_names))

    def _show_sizes(self, skipped_widget: QWidget | None = None) -> None:
        for name, field in self._fields.items():
            if field is not skipped_widget:
                field.setText(str(self._controller.analysis.size_overrides.get(name, "")))

    def _build_fields(self, names: list[str]) -> None:
        clear_layout(self._row_layout)
        self._row_layout.addWidget(create_label("Try sizes", "muted"))
        self._fields = {name: QLineEdit() for name in names}
        for name, field in self._fields.items():
            field.setObjectName(f"try_{name}")
            field.setMaximumWidth(56)
            field.setMaxLength(12)
            field.textEdited.connect(self._apply_overrides)
            self._row_layout.addSpacing(4)
            self._row_layout.addWidget(create_label(name[:12]))
            self._row_layout.addWidget(field, 1)
        self._row_layout.addStretch()

    def _apply_overrides(self) -> None:
        size_overrides = {}
        for name, field in self._fields.items():
            text = field.text().strip()
            is_valid = text.isdecimal() and int(text) > 0
            set_style_property(field, "faulty", bool(text) and not is_valid)
            if is_valid:
                size_overrides[name] = int(text)
        self._controller.set_size_overrides(size_overrides)


class ExplanationView(QTextBrowser):
    """Explains the selected tensor. Clicking a size traces its origin on the canvas."""

    def __init__(self, controller: DocumentController, table: ShapeTable) -> None:
        super().__init__()
        self.setObjectName("explanation")
        self.setOpenLinks(False)
        self.document().setDocumentMargin(8)
        self._controller, self._table = controller, table
        self._tensor_key: tuple[str, str] | None = None
        self._axis: int | None = None
        self._render_steps: Iterator[bool] = iter(())
        self._step_timer = QTimer(self, singleShot=True, interval=0)
        self._step_timer.timeout.connect(self._advance_rendering)
        self.anchorClicked.connect(self._toggle_axis)
        table.current_row_changed.connect(self.refresh)
        self.hide()

    def sizeHint(self) -> QSize:
        return QSize(400, 132)

    def _toggle_axis(self, link: QUrl) -> None:
        axis = int(link.fragment())
        self._axis = None if axis == self._axis else axis
        self.refresh()
        self._controller.highlight_changed.emit(()) if self._axis is None else self.scrollToAnchor(
            "trace"
        )

    def refresh(self) -> None:
        controller, row = self._controller, self._table.get_current_row()
        entry = row.entry if row else None
        tensor_key = (row.node, entry.name) if row and entry else None
        if self._axis is not None and (
            entry is None or tensor_key != self._tensor_key or self._axis >= len(entry.shape)
        ):
            self._axis = None
            controller.highlight_changed.emit(())
        self._tensor_key = tensor_key
        self.setVisible(entry is not None)
        self._render_steps = iter(()) if entry is None else self._render_incrementally(entry)
        self._advance_rendering()

    def _advance_rendering(self) -> None:
        self._step_timer.start() if next(self._render_steps, False) else self._step_timer.stop()

    def _render_incrementally(self, entry: TensorEntry) -> Iterator[bool]:
        """Display the first batch of trace steps, then yield after each further batch."""
        explanation = Explanation(
            self._controller.analysis.top, self._controller.document.subnet_path, entry
        )
        step_iterator = islice(
            () if self._axis is None else explanation.iter_steps(self._axis), _MAX_HIGHLIGHTED_STEPS
        )
        steps = list(islice(step_iterator, _STEP_BATCH_SIZE))
        self.setHtml(self._build_html(explanation, steps))
        if len(steps) < _STEP_BATCH_SIZE:
            return
        yield True
        while batch := list(islice(step_iterator, _STEP_BATCH_SIZE)):
            steps += batch
            yield True
        scroll_offset = self.verticalScrollBar().value()
        self.setHtml(self._build_html(explanation, steps))
        self.verticalScrollBar().setValue(scroll_offset)

    def _build_html(self, explanation: Explanation, steps: list[DerivationStep]) -> str:
        colours, entry = theme.get_current_theme(), explanation.entry
        muted = f'style="color: {colours.muted.name()}"'
        links = ", ".join(
            self._build_size_link(index, str(axis.size))
            for index, axis in enumerate(explanation.axes)
        )
        numbers = [
            a.size.numeric_formula if isinstance(a.size, TracedSize) else str(a.size)
            for a in explanation.axes
        ]
        has_arithmetic = any(
            text.strip("()") != str(a.size)
            for text, a in zip(numbers, explanation.axes, strict=True)
        )
        sides = [entry.formula, f"[{', '.join(numbers)}]" * has_arithmetic]
        equation = " = ".join(
            [f"<b>{escape(entry.name)}</b>", *map(escape, filter(None, sides)), f"[{links}]"]
        )
        lines = [equation, escape(f"{explanation.summary} {explanation.packing_description}")]
        if entry.repeat_count > 1:
            lines[1] += f" Each of {entry.repeat_count:,} repeats has its own."
        if self._axis is None:
            lines.append(f"<span {muted}>Click a size to trace its origin.</span>")
        else:
            lines.append(self._show_trace(explanation, self._axis, steps))
        return "".join(f'<p style="margin: 0 0 5px 0">{line}</p>' for line in lines)

    def _build_size_link(self, axis: int, size: str) -> str:
        colour = (
            theme.get_current_theme().lit
            if axis == self._axis
            else theme.get_current_theme().accent
        )
        return f'<a href="#{axis}" style="color: {colour.name()}"><b>{escape(size)}</b></a>'

    def _show_trace(
        self, explanation: Explanation, axis_index: int, steps: list[DerivationStep]
    ) -> str:
        subnet_path = self._controller.document.subnet_path
        paths = [explanation.path, *(step.axis_ref.path for step in steps)]
        depth = len(subnet_path)
        highlighted_nodes = {
            str(path[depth]) for path in paths if path[:depth] == subnet_path and len(path) > depth
        }
        self._controller.highlight_changed.emit(highlighted_nodes)
        axis = explanation.axes[axis_index]
        lines = [f"Axis {axis_index}{axis.role and f' ({axis.role})'}: {axis.equation}"]
        defining_steps = (step for step in steps if not step.is_passthrough)
        lines += [f"← {format_step(step)}" for step in islice(defining_steps, _MAX_LISTED_STEPS)]
        return '<a name="trace"></a>' + "<br>".join(map(escape, lines))


class ShapePanel(QWidget):
    """The Shapes, Summary, Costs and Outline tabs, with their filter and explanation."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self.table, self.filter_edit, self.tabs = (
            ShapeTable(controller),
            create_search_field("Filter"),
            QTabBar(),
        )
        self.size_override_bar, self.explanation_view = (
            SizeOverrideBar(controller),
            ExplanationView(controller, self.table),
        )
        self.filter_edit.setObjectName("shape_filter")
        self.filter_edit.textChanged.connect(self.table.set_filter)
        self.outline = OutlineView(controller)
        self.tabs.setObjectName("shape_tabs")
        self.tabs.setUsesScrollButtons(False)
        for title, tooltip, _ in _TABS:
            self.tabs.setTabToolTip(self.tabs.addTab(title), tooltip)
        self.tabs.currentChanged.connect(self._show_tab)
        top = create_row(self.tabs, self.filter_edit, spacing=6)
        top.setContentsMargins(0, 4, 8, 6)
        self._splitter = split = QSplitter(Qt.Orientation.Vertical)
        split.setHandleWidth(1)
        split.setChildrenCollapsible(False)
        split.addWidget(
            create_container(create_column(self.table, self.table.totals_bar, spacing=0))
        )
        split.addWidget(self.explanation_view)
        split.setStretchFactor(0, 1)
        layout = create_column(
            create_container(top), self.size_override_bar, split, self.outline, spacing=0
        )
        self.kv_cache_bar = KvCacheBar(controller)
        layout.addWidget(self.kv_cache_bar)
        layout.setStretch(2, 1)
        layout.setStretch(3, 1)
        self.outline.hide()
        self.setMinimumWidth(340)
        self.setLayout(layout)

    def show_costs(self) -> None:
        self.tabs.setCurrentIndex([columns for *_, columns in _TABS].index(COST_COLUMNS))
        self.table.reload_times()

    def _show_tab(self, index: int) -> None:
        columns = _TABS[index][2]
        self.filter_edit.setEnabled(columns is not None)
        self._splitter.setVisible(columns is not None)
        self.outline.setVisible(columns is None)
        if columns:
            self.table.set_columns(columns)

    def sizeHint(self) -> QSize:
        return QSize(440, 400)
