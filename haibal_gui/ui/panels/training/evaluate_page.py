"""The Evaluate page: metrics, and a confusion matrix or a predicted-against-actual plot."""

from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtCore import QModelIndex, Qt
from PySide6.QtWidgets import QStackedWidget, QWidget

from haibal_gui.core.errors import EditError, HaibalError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.text_format import format_count
from haibal_gui.io.diagram_files import read_diagram_file
from haibal_gui.model.comparison import is_same_model
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.runtime.evaluation.evaluator import Evaluation, evaluate_model
from haibal_gui.runtime.evaluation.metrics import Classification, Regression
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.runtime.training.settings import read_settings
from haibal_gui.ui.documents.document import read_file_stamp
from haibal_gui.ui.panels.arrays.series_plot import Series, SeriesPlot
from haibal_gui.ui.panels.training.confusion_matrix import ConfusionTable
from haibal_gui.ui.panels.training.data_page import DATA_FILE_FILTER, read_plan_samples
from haibal_gui.ui.panels.training.samples import MAX_SAMPLE_COUNT, Samples, SampleView
from haibal_gui.ui.panels.training.tables import TextTable
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import BackgroundTask
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    CompactComboBox,
    create_column,
    create_container,
    create_label,
    create_row,
    set_style_property,
)
from haibal_gui.weights.file_analysis import analyze_diagram

_SPLIT_TITLES = {"validation": "Validation rows", "training": "Training rows", "all": "All rows"}
_MAX_PLOTTED_POINT_COUNT = 3000
_MAX_MATRIX_CLASS_COUNT = 2000


def _evaluate_source(
    source: Diagram | Path, split: str, data_path: Path | None, progress: ProgressCallback
) -> Evaluation:
    diagram = read_diagram_file(source) if isinstance(source, Path) else source
    if not (data_path or read_settings(diagram).data):
        raise EditError("No data is chosen. Choose it on the Data tab.")
    dataset = open_dataset(data_path) if data_path else None
    return evaluate_model(analyze_diagram(diagram), dataset, split=split, progress=progress)


class EvaluatePage(QWidget):
    """Evaluates the current run or the open diagram, again whenever that changes."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window = window
        self.evaluation: Evaluation | None = None
        self._run: TrainingRun | None = None
        self._data_path: Path | None = None
        self._request_key: object = None
        self._evaluated_diagram = Diagram()
        self._task: BackgroundTask | None = None
        self.source_box, self.split_box, self.output_box = (CompactComboBox() for _ in range(3))
        self.source_box.setAccessibleName("Model to evaluate")
        self.source_box.activated.connect(self._start_evaluation)
        self.split_box.setAccessibleName("Rows to evaluate")
        for split, title in _SPLIT_TITLES.items():
            self.split_box.addItem(title, split)
        self.split_box.addItem("Another file…")
        self.split_box.activated.connect(self._choose_split)
        self.output_box.setAccessibleName("Output")
        self.output_box.activated.connect(self._show_output)
        self.output_box.hide()
        self.summary_label = create_label(role="heading", wrap=True)
        self.notes_label, self.message_label = create_label("", "warning", True), create_label()
        self.message_label.setWordWrap(True)
        self.message_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.metric_table, self.confusion_table = TextTable("Metrics"), ConfusionTable()
        self.confusion_table.selectionModel().currentChanged.connect(self._load_cell_samples)
        self.sample_view, self.sample_label = SampleView(), create_label("", "muted", wrap=True)
        self.scatter_plot = SeriesPlot()
        matrix_title = create_label("Actual ↓   Predicted →", "muted")
        classification = create_row(
            create_column(matrix_title, self.confusion_table, spacing=0),
            create_column(self.sample_label, self.sample_view),
            spacing=14,
        )
        classification.setStretch(0, 3)
        classification.setStretch(1, 2)
        self._pages, self._classification_page = QStackedWidget(), create_container(classification)
        for page in (self.message_label, self._classification_page, self.scatter_plot):
            self._pages.addWidget(page)
        choices = create_row(self.source_box, self.split_box, self.output_box)
        sidebar = create_container(
            create_column(choices, self.summary_label, self.notes_label, self.metric_table)
        )
        sidebar.setFixedWidth(262)
        layout = create_row(sidebar, self._pages, spacing=14)
        layout.setContentsMargins(MARGIN_PIXELS, 6, MARGIN_PIXELS, 4)
        self.setLayout(layout)

    def show_run(self, run: TrainingRun | None) -> None:
        """Offer `run` beside the open diagram, and evaluate whichever is selected."""
        run = run if run and run.weights.exists() else None
        if not self.source_box.count() or (run and run.directory) != (
            self._run and self._run.directory
        ):
            self.source_box.clear()
            self.source_box.addItems([*([run.directory.name] if run else []), "This diagram"])
        self._run = run
        self._start_evaluation()

    def _choose_split(self) -> None:
        self._data_path = None
        if self.split_box.currentData() is None:
            directory = self._window.files.get_initial_directory()
            paths = dialogs.prompt_open_paths(
                self._window, "Test Data", directory, DATA_FILE_FILTER
            )
            self._data_path = next(iter(paths), None)
            if not paths:
                self.split_box.setCurrentIndex(0)
        title = self._data_path.name if self._data_path else "Another file…"
        self.split_box.setItemText(len(_SPLIT_TITLES), title)
        self._start_evaluation()

    def _start_evaluation(self) -> None:
        run = self._run if self.source_box.currentIndex() == 0 else None
        diagram, split = self._window.editor.diagram, self.split_box.currentData() or "all"
        if run and run.status == "running":
            self._request_key = None
            self._show_message(f"{run.directory.name} is evaluated when its training ends.")
            return
        source_key = (run.directory, read_file_stamp(run.weights)) if run else None
        key = source_key, split, self._data_path, read_file_stamp(self._data_path)
        is_current = run or is_same_model(self._evaluated_diagram, diagram, ANNOTATION_TYPES)
        if key == self._request_key and is_current and not (self._task and self._task.is_cancelled):
            return
        self._request_key, self._evaluated_diagram = key, diagram.create_snapshot()
        self._show_message("Evaluating…")
        source = run.diagram_path if run else diagram.create_snapshot()
        self._task = self._window.task_runner.start_task(
            "Evaluating",
            partial(_evaluate_source, source, split, self._data_path),
            self._show_evaluation,
            self._show_error,
        )

    def _show_message(self, text: str, role: str = "muted") -> None:
        if self._task and role == "muted":
            self._task.is_cancelled = True
        self.evaluation = None
        self.summary_label.clear()
        self.notes_label.hide()
        self.metric_table.table_model.set_rows((), ())
        self.message_label.setText(text)
        set_style_property(self.message_label, "role", role)
        self._pages.setCurrentWidget(self.message_label)

    def _show_error(self, error: HaibalError) -> None:
        self._show_message(str(error)[:600], "error")

    def _show_evaluation(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self.output_box.clear()
        self.output_box.addItems(list(evaluation.outputs))
        self.output_box.setVisible(len(evaluation.outputs) > 1)
        notes = " ".join(evaluation.notes[len(evaluation.plan.describe_mapping()) :])
        self.notes_label.setText(notes[:300])
        self.notes_label.setVisible(bool(notes))
        self._show_output()

    def _show_output(self) -> None:
        output = self.evaluation.outputs[self.output_box.currentText()] if self.evaluation else None
        if isinstance(output, Classification):
            self._show_classification(output)
        elif isinstance(output, Regression):
            self._show_regression(output)

    def _show_classification(self, output: Classification) -> None:
        sample_count = format_count(len(output.rows), "sample")
        self.summary_label.setText(f"Accuracy {output.accuracy:.1%} on {sample_count}")
        rows = []
        for entry in output.list_class_metrics():
            ratios = (
                "–" if x is None else f"{x:.1%}" for x in map(entry.get, ("precision", "recall"))
            )
            rows.append([entry["name"], *ratios, f"{entry['count']:,}"])
        self.metric_table.table_model.set_rows(("Class", "Precision", "Recall", "Count"), rows)
        if len(output.class_names) > _MAX_MATRIX_CLASS_COUNT:
            self.message_label.setText("There are too many classes for a confusion matrix.")
            self._pages.setCurrentWidget(self.message_label)
            return
        model, counts = self.confusion_table.table_model, output.confusion_matrix
        model.set_counts(counts, output.class_names)
        self.sample_label.setText("Select a cell to see its samples.")
        self.sample_view.show_samples(None)
        self._pages.setCurrentWidget(self._classification_page)
        if (errors := counts - np.diag(counts.diagonal())).any():
            self._load_cell_samples(model.index(*divmod(int(errors.argmax()), len(counts))))

    def _load_cell_samples(self, index: QModelIndex) -> None:
        evaluation = self.evaluation
        output = evaluation.outputs[self.output_box.currentText()] if evaluation else None
        if not (evaluation and isinstance(output, Classification) and index.isValid()):
            return
        rows = output.find_rows(index.row(), index.column())
        actual, predicted = (output.class_names[x] for x in (index.row(), index.column()))
        text = f"{format_count(len(rows), 'sample')} of {actual}, predicted as {predicted}"
        self.sample_label.setText(text)
        self.sample_view.show_samples(None)

        def show_samples(samples: Samples) -> None:
            if self.evaluation is evaluation and self.sample_label.text() == text:
                self.sample_view.show_samples(samples)

        if len(rows):
            self._window.task_runner.start_task(
                "Reading the samples",
                lambda _: read_plan_samples(evaluation.plan, rows[:MAX_SAMPLE_COUNT]),
                show_samples,
            )

    def _show_regression(self, output: Regression) -> None:
        sample_count = format_count(len(output.rows), "sample")
        self.summary_label.setText(f"MAE {output.mae:.4g} on {sample_count}")
        errors = {
            "Root mean squared error": output.rmse,
            "Mean error": output.errors.mean(),
            "Largest error": np.abs(output.errors).max(),
        }
        self.metric_table.table_model.set_rows(
            ("Metric", "Value"), [(name, f"{value:.4g}") for name, value in errors.items()]
        )
        step = max(output.actual.size // _MAX_PLOTTED_POINT_COUNT, 1)
        actual, predicted = (x.ravel()[::step] for x in (output.actual, output.predicted))
        limits = [float(actual.min()), float(actual.max())]
        self.scatter_plot.show_series(
            "Predicted (vertical) against actual (horizontal)",
            [
                Series("", actual, predicted, 0, "points"),
                Series("exact", limits, limits, 7, "dashed"),
            ],
        )
        self._pages.setCurrentWidget(self.scatter_plot)
