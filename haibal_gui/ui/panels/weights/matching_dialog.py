"""The dialog for reviewing and correcting the matching of checkpoint arrays to layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QHeaderView, QLineEdit, QTableView, QWidget

from haibal_gui.analysis.porting.defaults import (
    DEFAULTS_KEY,
    FRAMEWORKS,
    create_defaults_fix,
    describe_mismatches,
)
from haibal_gui.core.errors import HaibalError
from haibal_gui.core.layer.weight_layouts import LAYOUTS
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_count
from haibal_gui.fixes.quick_fixes import apply_quick_fix
from haibal_gui.model.diagram import Transaction
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.weights.candidate_dialog import CandidateDialog
from haibal_gui.ui.panels.weights.matching_model import (
    STATES,
    MatchingModel,
    MatchingTable,
    match_with_rules,
)
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets.controls import (
    CompactComboBox,
    configure_table,
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
    create_search_field,
    set_style_property,
)
from haibal_gui.weights.matching.candidates import ArrayBinding, get_binding_finder
from haibal_gui.weights.matching.results import CheckpointMatching, LayerMatch

_COLUMN_WIDTHS_PX = (108, 180, 120, 100, 0, 240)
_STRETCH_COLUMN = 4
_MATCH_METHOD_TEXTS = {
    "rule": "a rule",
    "name": "its name",
    "structure": "the numbering of its repeats",
    "shape": "its shapes and the words of its name",
    "graph": "its position in the data flow",
    "order": "order, as you asked. Check that this is right",
}


class MatchingDialog(QDialog):
    """Edits the matching on a snapshot. Only Accept modifies the diagram."""

    def __init__(
        self, parent: QWidget, controller: DocumentController, table: MatchingTable
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Review Matching")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._controller, self._table, self.task_runner = controller, table, TaskRunner()
        self.table_model, self.view = MatchingModel(self), QTableView()
        self._set_up_view()
        self.summary, self.message = create_label(wrap=True), create_label(wrap=True)
        self._warning = create_label(role="warning", wrap=True)
        self.message.setMinimumHeight(2 * self.fontMetrics().lineSpacing())
        self.message.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.filter_edit, self.state_chooser = (
            create_search_field("Filter by layer, key or shape"),
            CompactComboBox(),
        )
        self.state_chooser.setAccessibleName("State")
        self.state_chooser.setMinimumContentsLength(17)
        self.filter_edit.textChanged.connect(self._apply_filter)
        self.state_chooser.activated.connect(self._apply_filter)
        self.prefix_edit, self.layout_chooser = QLineEdit(), CompactComboBox()
        self.prefix_edit.setPlaceholderText("Key prefix")
        self.prefix_edit.setAccessibleName("Prefix")
        self.layout_chooser.setAccessibleName("Layout")
        self.layout_chooser.setMinimumContentsLength(9)
        for layout, words in [(None, "any layout"), *LAYOUTS.items()]:
            self.layout_chooser.addItem(words, layout)
        self.choose_button = create_button("Choose Arrays…", self._choose_arrays)
        self.assign_button = create_button("Assign", self._assign_prefix)
        self.skip_button = create_button("Skip", lambda: self._assign_keys(None))
        prefix_widgets = (
            create_label("or", "muted"),
            self.prefix_edit,
            self.layout_chooser,
            self.assign_button,
        )
        self._assignment_bar = create_container(
            create_row(self.choose_button, *prefix_widgets, self.skip_button)
        )
        self.skip_unresolved_button = create_button("Skip Unresolved", self._skip_unresolved)
        self.in_order_button = create_button("Match in Order", self._match_in_order)
        self.in_order_button.setToolTip(
            "Pair the ambiguous layers with their candidates by position"
        )
        self.ok_button = create_button("Accept", self._apply_matching, "primary")
        button_row = create_row(
            self.in_order_button,
            self.skip_unresolved_button,
            self.task_runner,
            None,
            create_button("Cancel", self.reject),
            self.ok_button,
        )
        button_row.setContentsMargins(0, 8, 0, 0)
        self._defaults_question, self.defaults_chooser = create_label(wrap=True), CompactComboBox()
        self.defaults_chooser.setAccessibleName("Defaults")
        self.defaults_chooser.setMinimumContentsLength(22)
        self.defaults_chooser.setPlaceholderText("Choose the defaults…")
        for framework, title in FRAMEWORKS.items():
            self.defaults_chooser.addItem(f"Use {title}'s defaults", framework)
        saved_answer = table.analysis.diagram.metadata.extra.get(DEFAULTS_KEY)
        self.defaults_chooser.setCurrentIndex(self.defaults_chooser.findData(saved_answer))
        self.defaults_chooser.currentIndexChanged.connect(self._update_accept_button)
        question = create_row(self._defaults_question, self.defaults_chooser)
        question.setStretch(0, 1)
        self._defaults_row = create_container(question)
        heading = create_label(table.matching.file.path.name[:100], "heading")
        header = create_column(heading, self.summary, self._warning, spacing=2)
        body_items = (
            create_row(self.filter_edit, self.state_chooser),
            self.view,
            self.message,
            self._assignment_bar,
        )
        self.setLayout(
            main_layout := create_column(
                header, *body_items, self._defaults_row, button_row, margin=14, spacing=8
            )
        )
        main_layout.setStretch(2, 1)
        self.resize(min(1120, parent.width() - 60), min(720, parent.height() - 100))
        self.prefix_edit.returnPressed.connect(self._assign_prefix)
        self.finished.connect(self.task_runner.cancel_tasks)
        self._show_table(table)
        self.view.setFocus()

    def _set_up_view(self) -> None:
        view = self.view
        view.setModel(self.table_model)
        view.setAccessibleName("Matching")
        configure_table(view)
        view.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        view.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        for index, width in enumerate(_COLUMN_WIDTHS_PX):
            view.setColumnWidth(index, width)
        view.horizontalHeader().setSectionResizeMode(
            _STRETCH_COLUMN, QHeaderView.ResizeMode.Stretch
        )
        view.selectionModel().selectionChanged.connect(self._show_selected_match)
        view.doubleClicked.connect(self._choose_arrays)

    def _show_table(self, table: MatchingTable, corrected_path: NodePath | None = None) -> None:
        self._table, state = table, self.state_chooser.currentData()
        matches = table.matching.matches.values()
        matched, unresolved = (
            sum(m.state == "matched" for m in matches),
            table.matching.list_unresolved(),
        )
        text = f"{matched:,} of {format_count(len(matches), 'layer')} matched."
        text += f" Unresolved layers that block a run: {len(unresolved):,}." * bool(unresolved)
        if unused := table.state_counts["unused"]:
            text += f" The file has {format_count(unused, 'unused array')}."
        self.summary.setText(text)
        overflow_text = f" ({len(table.warnings) - 1:,} more)" * (len(table.warnings) > 1)
        self._warning.setText(
            f"▲  {table.warnings[0][:400]}{overflow_text}" if table.warnings else ""
        )
        self._warning.setVisible(bool(table.warnings))
        if table.mismatches:
            question = f"{describe_mismatches(table.mismatches)} Which was the model trained with?"
            self._defaults_question.setText(question[:600])
        self._defaults_row.setVisible(bool(table.mismatches))
        self._update_accept_button()
        self.in_order_button.setVisible(bool(table.state_counts["ambiguous"]))
        self.skip_unresolved_button.setVisible(bool(unresolved))
        self.state_chooser.clear()
        self.state_chooser.addItem(f"all ({len(table.rows):,})", None)
        for name, (title, _, _) in STATES.items():
            if table.state_counts[name]:
                self.state_chooser.addItem(f"{title} ({table.state_counts[name]:,})", name)
        self.state_chooser.setCurrentIndex(max(self.state_chooser.findData(state), 0))
        self._apply_filter()
        # Keep a still unresolved layer selected. Otherwise select the next unresolved one.
        corrected = table.matching.matches[corrected_path] if corrected_path else None
        keeps_selection = corrected and (corrected.is_unresolved or not unresolved)
        target_matches = {corrected} if keeps_selection else set(unresolved)
        lines = enumerate(self.table_model.rows)
        if (
            index := next(
                (index for index, line in lines if line.row.match in target_matches), None
            )
        ) is not None:
            self.view.selectRow(index)
            self.view.scrollTo(
                self.table_model.index(index, 0), QTableView.ScrollHint.PositionAtCenter
            )

    def _update_accept_button(self) -> None:
        self.ok_button.setEnabled(
            not self._table.mismatches or self.defaults_chooser.currentIndex() >= 0
        )

    def _apply_filter(self) -> None:
        self.table_model.set_rows(
            self._table.rows, self.state_chooser.currentData(), self.filter_edit.text()
        )
        self._show_selected_match()

    def _get_selected_match(self) -> LayerMatch | None:
        selected_rows = self.view.selectionModel().selectedRows()
        return self.table_model.rows[selected_rows[0].row()].row.match if selected_rows else None

    def _show_message(self, text: str, role: str = "muted") -> None:
        self.message.setText(text[:600])
        set_style_property(self.message, "role", role)

    def _show_selected_match(self) -> None:
        match = self._get_selected_match()
        binding = match.binding if match else None
        self._assignment_bar.setEnabled(match is not None)
        self.prefix_edit.setText(binding.prefix if binding else "")
        index = self.layout_chooser.findData(binding.mapping.layout) if binding else 0
        self.layout_chooser.setCurrentIndex(index)
        if match is None:
            self._show_message(
                "Select a layer to see how it was matched, or to assign other arrays."
            )
        elif match.is_unresolved:
            diagnostic = self._table.matching.diagnose_layer(match)
            self._show_message(f"{diagnostic.message} {diagnostic.hint}", "")
        elif match.is_overridden:
            self._show_message(f"Blocks define all the weights of {format_path(match.path)}.")
        elif binding:
            method = _MATCH_METHOD_TEXTS.get(match.method, match.method)
            self._show_message(
                f"{format_path(match.path)} reads {binding.title}, matched by {method}."
            )
        else:
            self._show_message(f"{format_path(match.path)} is skipped and keeps its initializers.")

    def _choose_arrays(self) -> None:
        """Offer all arrays that fit the selected layer, best candidates first."""
        if (match := self._get_selected_match()) is None:
            return
        matching, name = self._table.matching, format_path(match.path)

        def work(_: object) -> dict[str, ArrayBinding]:
            finder = get_binding_finder(matching.file)
            compatible_bindings = finder.find_all_bindings(
                finder.list_mappings(match.layer), match.tied_weights
            )
            layer_by_key = {
                key: other.path
                for other in matching.matches.values()
                if other.binding and other.state == "matched"
                for key in other.binding.keys.values()
            }
            options = {binding.title: binding for binding in match.candidates}
            owners = [
                (layer_by_key.get(next(iter(b.keys.values()))), b) for b in compatible_bindings
            ]
            for owner_path, binding in sorted(owners, key=lambda pair: pair[0] is not None):
                owner_text = f"  —  assigned to {format_path(owner_path)}" if owner_path else ""
                options.setdefault(binding.title + owner_text, binding)
            return options

        def done(options: dict[str, ArrayBinding]) -> None:
            bindings, question = list(options.values()), f"Select the arrays for {name}."
            if options:
                CandidateDialog(
                    self,
                    question,
                    list(options),
                    lambda index: self._assign_keys(bindings[index], match),
                ).open()
            else:
                self._show_message(
                    f"No arrays in the file fit {name}. Skip or edit the layer.", "error"
                )

        self.task_runner.run_task("Searching", work, done, self._show_error)

    def _assign_prefix(self) -> None:
        self._assign_keys(self.prefix_edit.text(), layout=self.layout_chooser.currentData())

    def _assign_keys(
        self,
        keys: str | ArrayBinding | None,
        match: LayerMatch | None = None,
        layout: str | None = None,
    ) -> None:
        matching = self._table.matching
        if target_match := match or self._get_selected_match():
            self._start_matching(
                lambda: matching.reassign_layer(target_match.path, keys, layout), target_match.path
            )

    def _skip_unresolved(self) -> None:
        matching = self._table.matching

        def rules() -> list[dict[str, Any]]:
            skipped_matches = {
                match.path: replace(match, state="skipped", binding=None)
                for match in matching.list_unresolved()
            }
            return CheckpointMatching(
                get_binding_finder(matching.file), matching.matches | skipped_matches
            ).build_rules()

        self._start_matching(rules, None)

    def _match_in_order(self) -> None:
        self._start_matching(self._table.matching.build_rules, None, in_order=True)

    def _start_matching(
        self, rules: Callable[[], Any], corrected_path: NodePath | None, in_order: bool = False
    ) -> None:
        table = self._table
        if not self._is_busy():
            self.task_runner.run_task(
                "Matching",
                lambda _: match_with_rules(
                    table.analysis, table.matching.file.path, rules(), in_order
                ),
                lambda new: self._show_table(new, corrected_path),
                self._show_error,
            )

    def _is_busy(self) -> bool:
        return any(not task.is_cancelled for task in self.task_runner.running_tasks)

    def _show_error(self, error: HaibalError) -> None:
        self._show_message(str(error), "error")

    def _apply_matching(self) -> None:
        if not self._is_busy():
            controller, matching = self._controller, self._table.matching
            name, layer_count = matching.file.path.name, len(matching.matches)
            report_summary = partial(
                controller.status_message.emit, f"{name}: {self.summary.text()}"
            )
            table, framework = self._table, self.defaults_chooser.currentData()

            def save(transaction: Transaction) -> None:
                matching.save_checkpoint(transaction)
                if table.mismatches:
                    fix = create_defaults_fix(framework, table.mismatches)
                    apply_quick_fix(transaction, table.analysis, (), fix)

            controller.run_bulk_edit(f"Load {name}", save, layer_count, report_summary)
            self.accept()
