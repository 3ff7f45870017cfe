"""The Run panel: input selection, background inference and tensor inspection."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QPainter, QShowEvent
from PySide6.QtWidgets import QHeaderView, QSplitter, QTableView, QWidget

from haibal_gui.core.errors import HaibalError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.nodes import InputFile, ProbeRef, RunSetup, replace
from haibal_gui.model.run_setup import set_run_setup
from haibal_gui.serialization.referenced_files import build_reference, check_overwrite_allowed
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.panels.run import probe_badges
from haibal_gui.ui.panels.run.random_input_fields import RandomInputFields
from haibal_gui.ui.panels.run.run_result import (
    RunRequest,
    RunResult,
    execute_run,
    get_effective_settings,
    to_probe_ref,
)
from haibal_gui.ui.panels.run.settings import RunOptions, get_run_options, get_valid_probes
from haibal_gui.ui.panels.run.tensor_detail import TensorDetail
from haibal_gui.ui.panels.run.tensor_list import (
    COMPARED,
    INPUTS,
    OUTPUTS,
    PROBES,
    TensorRow,
    TensorTableModel,
    build_tensor_rows,
)
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import BackgroundTask
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    SEVERITY_SYMBOLS,
    configure_table,
    create_button,
    create_close_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
    is_on_screen,
    set_style_property,
)

_ARRAY_PATTERNS = "*.npz *.safetensors *.h5"
_IMAGE_PATTERNS = "*.png *.jpg *.jpeg *.bmp"
_INPUT_FILE_FILTER = (
    f"Arrays, tables and images (*.npy {_ARRAY_PATTERNS} *.csv *.tsv *.txt {_IMAGE_PATTERNS})"
)
_CHOOSE_FILE_LABEL, _USE_RANDOM_LABEL, _REMOVE_PROBE_LABEL, _STOP_COMPARING_LABEL = (
    "Choose File…",
    "Use Random",
    "Remove Probe",
    "Stop Comparing",
)
_RowKey = tuple[str, ProbeRef | None]  # Group and probe. None means the group's first row.


class RunPanel(QWidget):
    """Runs the current document's model, and keeps the latest result of each document."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window, self._controller = window, window.editor
        self._run_results: WeakKeyDictionary[Document, RunResult] = WeakKeyDictionary()
        self._error_messages: WeakKeyDictionary[Document, str] = WeakKeyDictionary()
        self._tasks: WeakKeyDictionary[Document, BackgroundTask] = WeakKeyDictionary()
        self._selected_key: _RowKey = (INPUTS, None)
        self._build_widgets()
        self._refresh_timer = QTimer(self, singleShot=True, interval=30)
        self._refresh_timer.timeout.connect(self.refresh)
        for signal in (
            self._controller.graph_reset,
            self._controller.graph_changed,
            self.random_fields.edited,
        ):
            signal.connect(self._schedule_refresh)
        self.random_fields.return_pressed.connect(self.start_run)
        self.table.selectionModel().selectionChanged.connect(self._show_selected_row)
        self.table.activated.connect(self._reveal_node)
        window.docks["run_dock"].visibilityChanged.connect(self._schedule_refresh)
        window.canvas.decorations.append(self._paint_badges)

    def _build_widgets(self) -> None:
        self.run_button = create_button("Run", self._run_or_cancel, "primary")
        self.run_button.setMinimumWidth(72)
        self.compare_button = create_button("Compare…", self.choose_expected_file)
        self.compare_button.setToolTip("Compare with expected arrays that are named after layers")
        self.save_button = create_button("Save…", self._save_results)
        self.save_button.setToolTip("Save the outputs and the probes as arrays")
        self.random_fields, self.table_model, self.table = (
            RandomInputFields(self._controller),
            TensorTableModel(self),
            QTableView(),
        )
        table, header = self.table, self.table.horizontalHeader()
        table.setAccessibleName("Tensors")
        table.setModel(self.table_model)
        configure_table(table)
        table.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        header.hide()
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        header.setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        header.setMaximumSectionSize(116)
        self.detail = TensorDetail(
            {
                _USE_RANDOM_LABEL: self._use_random_input,
                _CHOOSE_FILE_LABEL: self._choose_input_file,
                _REMOVE_PROBE_LABEL: lambda: self.remove_probes(
                    filter(None, [self._selected_key[1]])
                ),
                _STOP_COMPARING_LABEL: self._stop_comparing,
            }
        )
        self.status_label, self.notes_label = (
            create_label(wrap=True),
            create_label(role="muted", wrap=True),
        )
        for text_label in (self.status_label, self.notes_label):
            text_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        split = QSplitter(childrenCollapsible=False, handleWidth=1)
        split.addWidget(table)
        split.addWidget(self.detail)
        split.setStretchFactor(1, 1)
        split.setSizes([210, 490])
        close = create_close_button(lambda: self._window.toggle_dock("run_dock"))
        bar = create_row(
            self.run_button, self.random_fields, self.compare_button, self.save_button, close
        )
        bar.setContentsMargins(MARGIN_PIXELS, 1, 4, 2)
        bar.setStretch(1, 1)
        footer = create_column(self.status_label, self.notes_label, spacing=1)
        footer.setContentsMargins(MARGIN_PIXELS, 4, MARGIN_PIXELS, 4)
        self._footer = create_container(footer, "foot")
        layout = create_column(create_container(bar, "head"), split, self._footer, spacing=0)
        layout.setStretch(1, 1)
        self.setLayout(layout)
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)

    def sizeHint(self) -> QSize:
        return QSize(600, 330)

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()

    @property
    def settings(self) -> RunOptions:
        return get_run_options(self._controller.document)

    @property
    def run_result(self) -> RunResult | None:
        return self._run_results.get(self._controller.document)

    @property
    def is_running(self) -> bool:
        task = self._tasks.get(self._controller.document)
        return task is not None and not task.is_cancelled

    @property
    def selected_row(self) -> TensorRow | None:
        selected_rows = self.table.selectionModel().selectedRows()
        return self.table_model.rows[selected_rows[0].row()] if selected_rows else None

    def start_run(self, row_key: _RowKey | None = None) -> None:
        """Start a run, cancelling any in progress. Select `row_key` when it finishes."""
        document = self._controller.document
        request = RunRequest(
            self._controller.diagram.create_snapshot(), get_effective_settings(self._controller)
        )
        if document in self._tasks:
            self._tasks.pop(document).is_cancelled = True
        self._error_messages.pop(document, None)

        def ended(result: RunResult | HaibalError) -> None:
            self._tasks.pop(document, None)
            if isinstance(result, HaibalError):
                self._error_messages[document] = str(result)
            else:
                self._run_results[document] = result
                if document is self._controller.document:
                    self._choose_result_row(result, row_key)
            self.refresh()

        task = self._window.task_runner.start_task(
            "Running the model", partial(execute_run, request), ended, ended
        )
        self._tasks[document] = task
        self._poll_task(document, task)
        self.refresh()

    def _poll_task(self, document: Document, task: BackgroundTask) -> None:
        """Poll `task`, which calls no callback if it crashes or the status bar cancels it."""
        if task in self._window.task_runner.running_tasks and not task.is_cancelled:
            QTimer.singleShot(50, self, partial(self._poll_task, document, task))
        elif self._tasks.get(document) is task:
            del self._tasks[document]
            self.refresh()

    def _choose_result_row(self, run_result: RunResult, row_key: _RowKey | None) -> None:
        """Choose the row to select for a finished run, preferring the first mismatch."""
        first_difference = run_result.comparison.first if run_result.comparison else None
        if run_result.comparison and not (row_key and row_key[0] == PROBES):
            row_key = COMPARED, to_probe_ref(first_difference.probe) if first_difference else None
            if first_difference:
                self._controller.reveal_node(to_probe_ref(first_difference.probe)[0])
        self._selected_key = row_key or (
            (OUTPUTS, None) if self._selected_key[0] == INPUTS else self._selected_key
        )

    def _run_or_cancel(self) -> None:
        if self.is_running:
            self._tasks.pop(self._controller.document).is_cancelled = True
            self.refresh()
        else:
            self.start_run()

    def _edit_setup(self, label: str, change: Callable[[RunSetup], RunSetup]) -> None:
        """Apply `change` to the diagram's input files and probes, as one undo step."""
        with self._controller.record_edit(label) as transaction:
            set_run_setup(transaction, change(transaction.diagram.metadata.run_setup))

    def set_input_file(self, name: str, file: Path) -> None:
        """Use `file` as the data of the Input `name`, and run the model."""
        entry = InputFile(build_reference(file.absolute(), self._controller.diagram.directory))
        self._edit_setup(
            "Choose input file", lambda setup: replace(setup, inputs=setup.inputs | {name: entry})
        )
        self._selected_key = INPUTS, ((name,), None)
        self.start_run()

    def add_probe(self, probe_ref: ProbeRef | None) -> None:
        """Add `probe_ref` to the probes, and run the model."""
        if probe_ref is not None:
            self._edit_setup(
                "Add probe",
                lambda setup: replace(
                    setup, probes=tuple(dict.fromkeys([*setup.probes, probe_ref]))
                ),
            )
            self._selected_key = PROBES, probe_ref
            self.start_run(self._selected_key)

    def remove_probes(self, probe_refs: Iterable[ProbeRef]) -> None:
        removed_probes = set(probe_refs)
        self._edit_setup(
            "Remove probe",
            lambda setup: replace(
                setup, probes=tuple(p for p in setup.probes if p not in removed_probes)
            ),
        )
        self.refresh()

    def choose_expected_file(self) -> None:
        if file := self._ask_file(
            "Compare with Expected", f"Arrays named after layers ({_ARRAY_PATTERNS})"
        ):
            self.settings.expected_file = file.absolute()
            self.start_run()

    def _stop_comparing(self) -> None:
        self.settings.expected_file = None
        self._error_messages.pop(self._controller.document, None)
        self.refresh()

    def _ask_file(self, title: str, name_filter: str) -> Path | None:
        paths = dialogs.prompt_open_paths(
            self._window, title, self._window.files.get_initial_directory(), name_filter
        )
        return next(iter(paths), None)

    def _get_selected_input(self) -> str:
        """Return the selected row's node name, or an empty string. The node may be deleted."""
        return (
            str(self.selected_row.probe_ref[0][0])
            if self.selected_row and self.selected_row.probe_ref
            else ""
        )

    def _choose_input_file(self) -> None:
        if (name := self._get_selected_input()) and (
            file := self._ask_file(f"Data for {name}", _INPUT_FILE_FILTER)
        ):
            self.set_input_file(name, file)

    def _use_random_input(self) -> None:
        name = self._get_selected_input()
        self._edit_setup(
            "Use random input",
            lambda setup: replace(
                setup, inputs={n: f for n, f in setup.inputs.items() if n != name}
            ),
        )
        self._error_messages.pop(self._controller.document, None)
        self.refresh()

    def _save_results(self) -> None:
        from haibal_gui.runtime.inference import outputs
        from haibal_gui.runtime.inference.runner import Probe

        run_result, directory = self.run_result, self._window.files.get_initial_directory()
        suggested = directory / f"{self._controller.document.name}-outputs.npz"
        path = dialogs.prompt_save_path(self._window, "Save Results", suggested, "Arrays", ".npz")
        if run_result is None or path is None:
            return
        diagram, settings = run_result.request

        def work(_: object) -> None:
            check_overwrite_allowed(
                diagram, path, input_paths=[*settings.input_files.values(), settings.expected_file]
            )
            names = [outputs.format_probe_name(Probe(*probe_ref)) for probe_ref in settings.probes]
            outputs.write_run(outputs.key_probes_by_name(run_result.run), path, names)

        message = f"Wrote {path.name}."
        self._window.task_runner.run_task(
            f"Writing {path.name}", work, lambda _: self._controller.status_message.emit(message)
        )

    def _schedule_refresh(self) -> None:
        if self.isVisible():
            self._refresh_timer.start()

    def refresh(self) -> None:
        self._window.canvas.update()
        self._window.menus.refresh()
        if self.table_model.rows and not is_on_screen(self):
            return
        run_result, row_key, bar = (
            self.run_result,
            self._selected_key,
            self.table.verticalScrollBar(),
        )
        lines, scroll_offset = build_tensor_rows(self._controller, run_result), bar.value()
        self.table_model.set_rows(lines)
        bar.setValue(scroll_offset)
        priorities = {
            index: (line.key == row_key, line.group == row_key[0], line.group == OUTPUTS)
            for index, line in enumerate(lines)
            if line.probe_ref
        }
        if priorities:
            index = max(priorities, key=priorities.__getitem__)
            self.table.selectRow(index)
            self.table.scrollTo(self.table_model.index(index, 0))
        else:
            self._show_selected_row()
        self.random_fields.refresh(run_result)
        self.run_button.setText("Cancel" if self.is_running else "Run")
        self.save_button.setEnabled(run_result is not None)
        self._show_status(run_result)

    def _show_status(self, run_result: RunResult | None) -> None:
        error_message = self._error_messages.get(self._controller.document)
        stale_reason = run_result.get_stale_reason(self._controller) if run_result else ""
        comparison = run_result.comparison if run_result and self.settings.expected_file else None
        text, role = "", ""
        if self.is_running:
            text = "Running…"
        elif error_message:
            earlier = " The results shown are from an earlier run." * bool(run_result)
            text, role = f"{SEVERITY_SYMBOLS['error']}  {error_message[:600]}{earlier}", "error"
        elif stale_reason:
            text, role = (
                f"{SEVERITY_SYMBOLS['warning']}  Stale: {stale_reason} since this run.",
                "warning",
            )
        elif comparison and comparison.first:
            text, role = f"≠  The first layer that differs is {comparison.first.key}.", "error"
        elif comparison:
            text, role = f"✓  {comparison}", "good"
        self.status_label.setText(text)
        set_style_property(self.status_label, "role", role)
        notes = " ".join(run_result.notes) if run_result and not error_message else ""
        self.notes_label.setText(notes[:500] + "…" * (len(notes) > 500))
        self.notes_label.setToolTip(escape_tooltip(notes))
        for text_label in (self.status_label, self.notes_label):
            text_label.setVisible(bool(text_label.text()))
        self._footer.setVisible(bool(text or notes))

    def _show_selected_row(self) -> None:
        line, settings = self.selected_row, self.settings
        group = line.group if line else ""
        if line:
            self._selected_key = line.key
        button_visibility = {
            _CHOOSE_FILE_LABEL: group == INPUTS,
            _USE_RANDOM_LABEL: group == INPUTS
            and self._get_selected_input() in self._controller.diagram.metadata.run_setup.inputs,
            _REMOVE_PROBE_LABEL: group == PROBES,
            # A failed comparison has no rows, but the user must be able to stop it.
            _STOP_COMPARING_LABEL: settings.expected_file
            and (group == COMPARED or self._controller.document in self._error_messages),
        }
        self.detail.show_row(
            line, self.run_result, [text for text in button_visibility if button_visibility[text]]
        )

    def _reveal_node(self) -> None:
        if (
            self.selected_row
            and self.selected_row.probe_ref
            and self._controller.analysis.locate(self.selected_row.probe_ref[0])
        ):
            self._controller.reveal_node(self.selected_row.probe_ref[0])

    def _paint_badges(self, painter: QPainter) -> None:
        comparison = (
            self.run_result.comparison if self.run_result and self.settings.expected_file else None
        )
        first_difference = comparison.first if comparison else None
        mismatch_path: NodePath | None = (
            to_probe_ref(first_difference.probe)[0] if first_difference else None
        )
        probe_badges.paint_badges(
            painter, self._window.canvas, get_valid_probes(self._controller), mismatch_path
        )
