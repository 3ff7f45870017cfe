"""The Train panel: its pages, and the commands that start, stop and use a run."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QProgressBar, QSizePolicy, QStackedWidget, QTabBar, QWidget

from haibal_gui.core.errors import DiagramError, EditError, HaibalError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.text_format import format_count
from haibal_gui.model.diagram import Diagram
from haibal_gui.runtime.training import process, runs
from haibal_gui.runtime.training.preparation import prepare_run
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.runtime.training.settings import read_settings
from haibal_gui.runtime.training.sweeps import prepare_sweep
from haibal_gui.serialization.referenced_files import is_same_file
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.panels.training.curves_page import CurvesPage
from haibal_gui.ui.panels.training.data_page import DataPage
from haibal_gui.ui.panels.training.evaluate_page import EvaluatePage
from haibal_gui.ui.panels.training.run_queue import RunQueue
from haibal_gui.ui.panels.training.runs_page import RunsPage, parse_sweep
from haibal_gui.ui.panels.training.settings_page import SettingsPage
from haibal_gui.ui.panels.training.status_text import describe_progress, describe_run
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.tasks.task_runner import BackgroundTask
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    SEVERITY_SYMBOLS,
    create_button,
    create_close_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)

_RunPreparer = Callable[[Diagram, Path, ProgressCallback], list[TrainingRun]]


class TrainPanel(QWidget):
    """Shows the runs of the current document. Training continues when another one is current."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window, self._controller = window, window.editor
        self.queue = RunQueue(self)
        self._runs: dict[Path, TrainingRun] = {}  # Those of `_runs_directory`, oldest first.
        self._runs_directory: Path | None = None
        self._chosen_directories: WeakKeyDictionary[Document, Path] = WeakKeyDictionary()
        self._error_message = ""
        self._preparation: BackgroundTask | None = None
        self._build_widgets()
        self._refresh_timer = QTimer(self, singleShot=True, interval=120)
        self._refresh_timer.timeout.connect(self.refresh)
        self._controller.documents_changed.connect(self._schedule_refresh)
        self.queue.progress_changed.connect(self._show_status)
        self.queue.run_started.connect(self._follow_run)
        self.queue.run_updated.connect(self._reload_run)
        self.queue.start_failed.connect(self._show_error)
        self.runs_page.run_selected.connect(self._choose_run)
        window.task_runner.cancelled.connect(self._show_status)
        window.closed.connect(self.queue.shut_down)

    def _build_widgets(self) -> None:
        window = self._window
        self.data_page, self.settings_page = DataPage(window), SettingsPage(window.editor)
        self.curves_page, self.evaluate_page = CurvesPage(), EvaluatePage(window)
        self.runs_page = RunsPage(window, self._start_sweep)
        self.tabs, self._pages = QTabBar(), QStackedWidget()
        self._pages.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        for title, page in {
            "Data": self.data_page,
            "Settings": self.settings_page,
            "Curves": self.curves_page,
            "Evaluate": self.evaluate_page,
            "Runs": self.runs_page,
        }.items():
            self.tabs.addTab(title)
            self._pages.addWidget(page)
        self.tabs.currentChanged.connect(self._switch_page)
        self.train_button = create_button("Train", self._train_or_stop, "primary")
        self.train_button.setMinimumWidth(72)
        self.resume_button = create_button("Resume", self._resume_run)
        self.use_button = create_button("Use Weights", self._use_weights, "fix")
        self.use_button.setToolTip("Make this run's best weights the diagram's checkpoint")
        close_button = create_close_button(lambda: window.toggle_dock("train_dock"))
        header = create_row(self.train_button, self.tabs, None, close_button)
        header.setContentsMargins(MARGIN_PIXELS, 1, 4, 2)
        self.resume_button.setProperty("role", "fix")
        self.status_label, self.progress_bar = create_label(wrap=True), QProgressBar()
        self.status_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.progress_bar.setTextVisible(False)
        self.progress_bar.setFixedWidth(150)
        footer = create_row(
            self.status_label, self.progress_bar, self.resume_button, self.use_button
        )
        footer.setStretch(0, 1)
        footer.setContentsMargins(MARGIN_PIXELS, 4, MARGIN_PIXELS, 4)
        self._footer = create_container(footer, "foot")
        layout = create_column(
            create_container(header, "head"), self._pages, self._footer, spacing=0
        )
        layout.setStretch(1, 1)
        self.setLayout(layout)
        self.setMinimumHeight(180)
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)

    def sizeHint(self) -> QSize:
        return QSize(700, 370)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh_timer.start(0)

    @property
    def current_run(self) -> TrainingRun | None:
        """The run that the user chose or started last, or else the latest."""
        chosen = self._runs.get(self._chosen_directories.get(self._controller.document, Path()))
        return chosen or next(reversed(self._runs.values()), None)

    @property
    def is_preparing(self) -> bool:
        return self._preparation is not None and not self._preparation.is_cancelled

    def show_page(self, page: QWidget) -> None:
        self.tabs.setCurrentIndex(self._pages.indexOf(page))

    def _switch_page(self, index: int) -> None:
        self._pages.setCurrentIndex(index)
        if self._pages.currentWidget() is self.runs_page:
            self._runs_directory = None  # Other processes may have added runs.
        self.refresh()

    def _schedule_refresh(self) -> None:
        self._error_message = ""
        if self.isVisible():
            self._refresh_timer.start(120)

    def refresh(self) -> None:
        self._refresh_timer.stop()
        self._load_runs()
        if (page := self._pages.currentWidget()) is self.data_page:
            self.data_page.refresh()
        elif page is self.settings_page:
            self.settings_page.refresh()
        self._show_runs()

    def _load_runs(self) -> None:
        diagram = self._controller.diagram
        directory = runs.get_runs_directory(diagram) if diagram.source else None
        if directory is None or directory != self._runs_directory:
            self._runs_directory, self._runs = directory, {}
            try:
                self._runs = (
                    {x.directory: x for x in runs.list_runs(directory)} if directory else {}
                )
            except HaibalError as error:
                self._error_message = str(error)

    def _reload_run(self, directory: Path) -> None:
        if directory in self._runs:
            with suppress(HaibalError):  # The user may have deleted the directory.
                self._runs[directory] = runs.read_run(directory)
        self._show_runs()

    def _follow_run(self, directory: Path) -> None:
        if directory in self._runs:
            self._chosen_directories[self._controller.document] = directory
        self._reload_run(directory)

    def _choose_run(self, directory: Path) -> None:
        self._chosen_directories[self._controller.document] = directory
        self._show_error("")

    def _show_runs(self) -> None:
        if (page := self._pages.currentWidget()) is self.curves_page:
            run, queue = self.current_run, self.queue
            is_active = run and queue.process and queue.process.directory == run.directory
            self.curves_page.show_run(run, queue.step_events if is_active else ())
        elif page is self.evaluate_page:
            self.evaluate_page.show_run(self.current_run)
        elif page is self.runs_page:
            self.runs_page.show_runs(list(self._runs.values()), self.current_run)
        self._show_status()

    def _show_error(self, message: str) -> None:
        self._error_message = message
        self._show_status()

    def _show_status(self) -> None:
        run, event = self.current_run, self.queue.last_event
        is_busy = self.is_preparing or self.queue.process is not None
        text, role = describe_run(run) if run else ("", "")
        if self._error_message:
            text, role = self._error_message, "error"
        elif is_busy:
            text, role = (
                "Preparing the run…" if self.is_preparing else describe_progress(self.queue),
                "",
            )
        self.status_label.setText(f"{SEVERITY_SYMBOLS['error']}  " * (role == "error") + text[:600])
        self.status_label.setToolTip(escape_tooltip(" ".join(run.record.notes) if run else ""))
        set_style_property(self.status_label, "role", role)
        self.progress_bar.setVisible(is_busy)
        self.progress_bar.setRange(0, 1000 if event and event.step_count else 0)
        self.progress_bar.setValue(1000 * event.step // max(event.step_count, 1) if event else 0)
        self.train_button.setText("Stop" if is_busy else "Train")
        self.train_button.setEnabled(not self.queue.is_stopping)
        self.runs_page.sweep_button.setEnabled(not is_busy)
        is_resumable = run is not None and run.status in ("stopped", "failed", "pending")
        self.resume_button.setVisible(is_resumable and not is_busy)
        has_weights = run is not None and not is_busy and run.weights.exists()
        is_used = run is not None and self._is_checkpoint(run.weights)
        self.use_button.setVisible(has_weights and not is_used)
        if is_used and not is_busy and role != "error":
            self.status_label.setText(f"{text} The diagram uses its weights.")
        self._footer.setVisible(bool(text))

    def _is_checkpoint(self, path: Path) -> bool:
        diagram = self._controller.diagram
        reference = (diagram.metadata.checkpoint or {}).get("file")
        return isinstance(reference, str) and is_same_file(diagram.resolve_path(reference), path)

    def _train_or_stop(self) -> None:
        if self._preparation and self.is_preparing:
            self._preparation.is_cancelled = True
            self._show_status()
        elif self.queue.process:
            self.queue.request_stop()
        else:
            self.start_training()

    def start_training(self) -> None:
        """Start a new run, unless one is in progress."""
        if self._check_trainable():
            self._prepare_runs(
                lambda diagram, path, progress: [prepare_run(diagram, path, progress=progress)],
                self.curves_page,
            )

    def _start_sweep(self) -> None:
        if not self._check_trainable():
            return
        variable = next(iter(self._controller.diagram.metadata.variables.items()), None)
        example = "learning_rate = 0.01, 0.001"
        if variable and type(variable[1]) is int:
            example = f"{variable[0]} = {variable[1]}, {2 * variable[1]}"
        prompt = "A variable or a setting, and its values. Separate several by semicolons."
        if text := dialogs.prompt_text(self._window, "Sweep", prompt, example):
            self._prepare_runs(
                lambda diagram, path, progress: prepare_sweep(
                    diagram, path, parse_sweep(text), progress=progress
                ),
                self.runs_page,
            )

    def _check_trainable(self) -> bool:
        """Return whether a run can start. Otherwise show why not, or prompt to save the diagram."""
        self._window.commit_pending_input()
        if self.is_preparing or self.queue.process:
            return False
        try:
            process.require_training_packages()
            self._controller.analysis.require_no_errors("train the model")
            if not read_settings(self._controller.diagram).data:
                self.show_page(self.data_page)
                raise EditError("Choose the training data first.")
        except HaibalError as error:
            self._show_error(str(error))
            return False
        question = "Runs are kept beside the diagram's file. Save the diagram to train it."
        if not self._controller.diagram.source and dialogs.ask_question(
            self._window, question, ["Save…"]
        ):
            self._window.files.save_document()
            self._window.commit_pending_input()
        return self._controller.diagram.source is not None

    def _prepare_runs(self, prepare: _RunPreparer, page: QWidget) -> None:
        snapshot = self._controller.diagram.create_snapshot()
        directory = runs.allocate_run_directory(runs.get_runs_directory(snapshot))

        def start_runs(prepared: list[TrainingRun]) -> None:
            self._preparation = self._runs_directory = None
            self._load_runs()
            self.queue.enqueue_runs(run.directory for run in prepared)
            self.show_page(page)
            if len(prepared) > 1:
                self._controller.status_message.emit(
                    f"Queued {format_count(len(prepared), 'run')}."
                )

        def report_error(error: HaibalError) -> None:
            self._preparation = None
            if isinstance(error, DiagramError):  # The Data page has the fixes of a mismatch.
                self.show_page(self.data_page)
            self._show_error(str(error))

        self._preparation = self._window.task_runner.start_task(
            "Preparing the run",
            lambda progress: prepare(snapshot, directory, progress),
            start_runs,
            report_error,
        )
        self._show_error("")

    def _resume_run(self) -> None:
        """Resume the current run, and then the pending runs of its sweep."""
        if run := self.current_run:
            siblings = [
                other.directory
                for other in self._runs.values()
                if other.status == "pending"
                and other is not run
                and other.directory.parent == run.directory.parent != self._runs_directory
            ]
            self._error_message = ""
            self.queue.enqueue_runs([run.directory, *siblings])

    def _use_weights(self) -> None:
        if run := self.current_run:
            try:
                with self._controller.record_edit("Use trained weights") as transaction:
                    runs.use_run_weights(transaction, run)
            except HaibalError as error:
                self._show_error(f"{error} To use this run's own diagram, open it from Runs.")
            self._show_status()
