"""The Data page: the file, its mapping to the model, mismatches and a preview."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QListWidget,
    QScrollArea,
    QWidget,
)

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.diagnostics import QuickFix, SetParams
from haibal_gui.core.errors import HaibalError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.fixes.quick_fixes import apply_quick_fix
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.file_references import TRAINING_KEY
from haibal_gui.runtime.training.data.dataset import Dataset
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.fields import DataProblem
from haibal_gui.runtime.training.plan import DataPlan, get_data_path, plan_data
from haibal_gui.runtime.training.settings import read_settings, update_settings
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.referenced_files import build_reference
from haibal_gui.ui.documents.document import FileStamp, read_file_stamp
from haibal_gui.ui.panels.training.samples import (
    MAX_SAMPLE_COUNT,
    Samples,
    SampleView,
    read_samples,
)
from haibal_gui.ui.panels.training.tables import TextTable
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import BackgroundTask
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    SEVERITY_SYMBOLS,
    LazyComboBox,
    clear_layout,
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
)
from haibal_gui.weights.file_analysis import analyze_diagram

DATA_FILE_FILTER = "Arrays and tables (*.npz *.csv *.tsv *.txt)"
_DATA_HINT = (
    "Choose an .npz file, a table with a header, or a directory with one subdirectory of images "
    "for each class."
)
_SEVERAL_COLUMNS = object()
_RESET_MAPPING = dict.fromkeys(("inputs", "targets", "class_names"))


class DataPreview(NamedTuple):
    """What the page shows about a dataset, for one state of the diagram."""

    analysis: Analysis
    plan: DataPlan
    file_stamp: FileStamp
    summary: str
    samples: Samples | None


def load_preview(
    diagram: Diagram, previous: DataPreview | None, _: ProgressCallback
) -> DataPreview:
    """Bind the data to `diagram`, reusing the dataset of `previous` if its file is unchanged."""
    path, analysis = get_data_path(diagram), analyze_diagram(diagram)
    stamp = read_file_stamp(path)
    if previous and (previous.plan.dataset.path, previous.file_stamp) == (path, stamp):
        plan = plan_data(analysis, previous.plan.dataset)
    else:
        plan = plan_data(analysis, open_dataset(path))
    if plan.problems:
        return DataPreview(analysis, plan, stamp, "", None)
    training_rows, validation_rows = plan.split_rows(read_settings(diagram))
    summary = (
        f"{format_count(plan.row_count, 'sample')}: {len(training_rows):,} for training, "
        f"{len(validation_rows):,} for validation"
    )
    count = min(plan.row_count, MAX_SAMPLE_COUNT)
    rows = np.sort(np.random.default_rng(0).choice(plan.row_count, count, replace=False))
    return DataPreview(analysis, plan, stamp, summary, read_plan_samples(plan, rows))


def read_plan_samples(plan: DataPlan, rows: Array) -> Samples:
    """Read `rows` of the first Input, with the first target as each one's caption."""
    target = next(iter(plan.targets.values()))
    captions = []
    for values in target.field.read_rows(rows).reshape(len(rows), -1):
        if values.size == 1:
            value = values.item()
            is_index = target.field.class_indices is not None
            captions.append(target.class_names[int(value)] if is_index else f"{value:.4g}")
        elif target.loss == "cross_entropy" and values.size == len(target.class_names):
            captions.append(target.class_names[values.argmax()])
        else:
            captions.append(", ".join(f"{x:.3g}" for x in values[:3]) + "…" * (values.size > 3))
    return read_samples(next(iter(plan.inputs.values())), rows, captions)


class DataPage(QWidget):
    """Chooses the training data, and shows how the model reads it."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window, self._controller = window, window.editor
        self.preview: DataPreview | None = None
        self._task: BackgroundTask | None = None
        self.name_label, self.summary_label = (
            create_label(role="heading"),
            create_label("", "muted"),
        )
        for label in (self.name_label, self.summary_label):
            label.setMinimumWidth(1)
        self._details = create_column()
        self.mapping_boxes: dict[str, LazyComboBox] = {}
        self.sample_view, self.class_table = SampleView(), TextTable("Class counts")
        buttons = create_row(
            create_button("Choose File…", self.choose_file),
            create_button("Choose Directory…", self._choose_directory),
            None,
        )
        sidebar = QScrollArea(widgetResizable=True)
        sidebar.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        sidebar.setWidget(create_container(create_column(buttons, self._details, None, spacing=8)))
        sidebar.setFixedWidth(290)
        self.class_table.setFixedWidth(160)
        heading = create_row(self.name_label, self.summary_label, None, spacing=8)
        preview = create_column(heading, create_row(self.sample_view, self.class_table))
        preview.setStretch(1, 1)
        self.setLayout(create_row(sidebar, preview, margin=MARGIN_PIXELS, spacing=16))

    def choose_file(self) -> None:
        directory = self._window.files.get_initial_directory()
        for path in dialogs.prompt_open_paths(
            self._window, "Training Data", directory, DATA_FILE_FILTER
        )[:1]:
            self._set_data(path)

    def _choose_directory(self) -> None:
        directory = self._window.files.get_initial_directory()
        if path := dialogs.prompt_directory(self._window, "Images by Class", directory):
            self._set_data(path)

    def _set_data(self, path: Path) -> None:
        self.preview = None
        reference = build_reference(path, self._controller.diagram.directory)
        self._edit_settings("Choose data", {"data": reference, **_RESET_MAPPING})

    def _edit_settings(self, label: str, changes: Mapping[str, Any]) -> None:
        with self._controller.record_edit(label) as transaction:
            update_settings(transaction, changes)
        self.refresh()

    def refresh(self) -> None:
        if self._task:
            self._task.is_cancelled = True
        diagram = self._controller.diagram
        saved = diagram.metadata.extra.get(TRAINING_KEY)
        reference = saved.get("data") if isinstance(saved, dict) else None
        self.name_label.setText(Path(str(reference)).name if reference else "")
        self.name_label.setToolTip(escape_tooltip(str(reference or "")))
        if not reference:
            self._clear_preview()
            self._details.addWidget(create_label(_DATA_HINT, "muted", wrap=True))
            return
        self._task = self._window.task_runner.start_task(
            "Reading the data",
            partial(load_preview, diagram.create_snapshot(), self.preview),
            self._show_preview,
            self._show_error,
        )

    def _clear_preview(self) -> None:
        clear_layout(self._details)
        self.mapping_boxes = {}
        self.summary_label.clear()
        self.sample_view.show_samples(None)
        self.class_table.hide()

    def _show_error(self, error: HaibalError) -> None:
        self._clear_preview()
        self._add_error_label(str(error))
        saved = self._controller.diagram.metadata.extra.get(TRAINING_KEY)
        if isinstance(saved, dict) and saved.keys() & _RESET_MAPPING:
            reset = partial(self._edit_settings, "Reset mapping", _RESET_MAPPING)
            self._details.addLayout(create_row(create_button("Reset Mapping", reset, "fix"), None))

    def _add_error_label(self, text: str) -> None:
        label = create_label(f"{SEVERITY_SYMBOLS['error']}  {text[:600]}", "error", wrap=True)
        self._details.addWidget(label)

    def _show_preview(self, preview: DataPreview) -> None:
        self._clear_preview()
        self.preview, plan = preview, preview.plan
        form = QFormLayout()
        form.setContentsMargins(0, 0, 0, 0)
        self._details.addWidget(create_container(form))
        for setting, verb, mapping in zip(
            ("inputs", "targets"), ("reads", "predicts"), plan.mapping, strict=True
        ):
            for name, columns in mapping.items():
                box = self.mapping_boxes[name] = LazyComboBox(
                    partial(_list_column_options, plan.dataset),
                    partial(self._map_columns, plan.dataset, setting, name, columns),
                )
                box.setAccessibleName(f"Data of {name}")
                box.show_choice(format_list(columns, maximum=3) or "Choose…", columns)
                form.addRow(create_label(f"{name[:18]} {verb}"), box)
        for problem in plan.problems:
            self._add_error_label(problem.diagnostic.message)
            if not problem.diagnostic.quick_fixes and problem.diagnostic.hint:
                self._details.addWidget(create_label(problem.diagnostic.hint, "muted", wrap=True))
            for quick_fix in problem.diagnostic.quick_fixes:
                assert isinstance(quick_fix, SetParams)  # A plan has no other kind.
                apply_fix = partial(self._apply_fix, problem, quick_fix)
                button = create_button(quick_fix.label, apply_fix, "fix")
                self._details.addLayout(create_row(button, None))
        if not plan.problems:
            shown = {f"{name} reads {field.title}." for name, field in plan.inputs.items()}
            description = " ".join(x for x in plan.describe_mapping() if x not in shown)
            self._details.addWidget(create_label(description, "muted", wrap=True))
        self.summary_label.setText(preview.summary)
        self.sample_view.show_samples(preview.samples)
        if target := next((x for x in plan.targets.values() if x.class_counts), None):
            counts = zip(target.class_names, target.class_counts, strict=True)
            self.class_table.table_model.set_rows(
                ("Class", "Samples"), [(name, f"{count:,}") for name, count in counts]
            )
            self.class_table.show()

    def _apply_fix(self, problem: DataProblem, quick_fix: QuickFix) -> None:
        controller = self._controller
        with controller.record_edit(quick_fix.label) as transaction:
            if controller.analysis.locate(problem.path):
                apply_quick_fix(transaction, controller.analysis, problem.path, quick_fix)

    def _map_columns(
        self, dataset: Dataset, setting: str, name: str, current: list[str], choice: Any
    ) -> None:
        if choice is _SEVERAL_COLUMNS:
            choice = _prompt_columns(self._window, name, dataset, current)
        if choice is None:
            self.refresh()
            return
        with self._controller.record_edit("Map data") as transaction:
            mapping = getattr(read_settings(transaction.diagram), setting) | {name: choice}
            changes = {setting: {key: columns for key, columns in mapping.items() if columns}}
            if setting == "targets" and choice != current:
                changes["class_names"] = {}
            update_settings(transaction, changes)
        self.refresh()


def _list_column_options(dataset: Dataset) -> list[tuple[str, Any]]:
    options: list[tuple[str, Any]] = [("Automatic", [])]
    options += [("Several columns…", _SEVERAL_COLUMNS)] * dataset.is_table
    for name, column in dataset.columns.items():
        shape = f"  {format_shape(column.values.shape)}" * (not dataset.is_table)
        options.append((name + shape, [name]))
    return options


def _prompt_columns(
    parent: QWidget, name: str, dataset: Dataset, current: list[str]
) -> list[str] | None:
    """Return the columns that the user selects for `name`, or None if cancelled."""
    dialog, column_list, names = QDialog(parent), QListWidget(), list(dataset.columns)
    dialog.setWindowTitle(f"Columns of {name}")
    column_list.setSelectionMode(QListWidget.SelectionMode.MultiSelection)
    column_list.addItems(names)
    for index, column in enumerate(names):
        column_list.item(index).setSelected(column in current)
    buttons = QDialogButtonBox(
        QDialogButtonBox.StandardButton.Ok | QDialogButtonBox.StandardButton.Cancel
    )
    buttons.accepted.connect(dialog.accept)
    buttons.rejected.connect(dialog.reject)
    hint = create_label("Click or drag to select the columns.", "muted")
    dialog.setLayout(create_column(hint, column_list, buttons, margin=MARGIN_PIXELS))
    is_accepted = dialog.exec()
    chosen = [x for index, x in enumerate(names) if column_list.item(index).isSelected()]
    dialog.deleteLater()
    return chosen if is_accepted else None
