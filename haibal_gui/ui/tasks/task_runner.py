"""Background tasks, with progress and Cancel in the status bar."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import Any, TypeVar

from PySide6.QtCore import QCoreApplication, QEventLoop, Qt, QTimer, Signal
from PySide6.QtWidgets import QProgressBar, QProgressDialog, QPushButton, QToolButton, QWidget

from haibal_gui.core.errors import CancelledError, HaibalError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import create_label, create_row

T = TypeVar("T")

SYNC_WAIT_SECONDS = 0.015  # `run` blocks this long, so a short task completes within one frame.
_PROGRESS_DELAY_SECONDS = 0.12  # A shorter task shows no progress bar.
_TIME_SLICE_SECONDS = 0.01
MODAL_WAIT_SECONDS = 2.0  # A command that waits longer for a task shows a modal progress dialog.
_POLL_INTERVAL_MS = 8


@dataclass(eq=False)
class BackgroundTask:
    """State of one task.

    The worker writes it and the GUI thread polls it, so no Qt object crosses threads.
    """

    description: str
    on_done: Callable[[Any], object]
    on_error: Callable[[HaibalError], object] | None
    fraction: float = 0
    result: Any = None
    error: BaseException | None = None
    is_cancelled: bool = False
    is_cancellable: bool = True
    start_time: float = field(default_factory=time.monotonic)
    finished: Event = field(default_factory=Event)
    steps: Iterator[object] | None = None  # Set for work that must run on the GUI thread.

    def report_progress(self, fraction: float, description: str) -> None:
        if self.is_cancelled:
            raise CancelledError("Cancelled.")
        self.fraction, self.description = fraction, description or self.description

    def execute_work(self, work: Callable[[ProgressCallback], Any]) -> None:
        try:
            self.result = work(self.report_progress)
        except HaibalError as error:
            # The traceback would keep the locals of `work` alive in a reference cycle.
            error.__cause__ = error.__context__ = None
            self.error = error.with_traceback(None)
        except BaseException as error:  # Re-raised on the GUI thread.
            self.error = error
        finally:
            self.finished.set()

    def run_time_slice(self) -> None:
        """Advance `steps` for one time slice."""
        if self.steps is None:
            return
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        for _ in () if self.is_cancelled else self.steps:
            if time.monotonic() > deadline:
                return
        self.finished.set()


def _wait_briefly(task: BackgroundTask) -> bool:
    """Wait one polling interval at most. Return whether `task` is finished or cancelled."""
    return task.is_cancelled or task.finished.wait(_POLL_INTERVAL_MS / 1000)


class TaskRunner(QWidget):
    """Status bar widget that runs tasks, shows their progress and delivers their results."""

    cancelled = Signal()
    is_waiting = False  # True while a command blocks on a task. Results are then deferred.

    def __init__(self) -> None:
        super().__init__()
        self.running_tasks: list[BackgroundTask] = []
        self.cancellation_count = 0
        self._description_label, self._progress_bar, self._cancel_button = (
            create_label(),
            QProgressBar(),
            QToolButton(),
        )
        self._description_label.setAlignment(
            Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        )
        self._description_label.setMinimumWidth(1)  # A long name must not widen the window.
        self._progress_bar.setFixedWidth(120)
        self._progress_bar.setTextVisible(False)
        self._cancel_button.setText("Cancel")
        self._cancel_button.clicked.connect(self.cancel_tasks)
        self.setLayout(create_row(self._description_label, self._progress_bar, self._cancel_button))
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._advance_tasks)
        self.hide()

    def run_task(
        self,
        description: str,
        work: Callable[[ProgressCallback], T],
        on_done: Callable[[T], object],
        on_error: Callable[[HaibalError], object] | None = None,
    ) -> BackgroundTask:
        """Call `work` on a worker thread, then pass its result to a callback on the GUI thread.

        `work` must use a snapshot, not the live diagram. A HaibalError goes to the error callback,
        or to a dialog if there is none. The call blocks for at most SYNC_WAIT_SECONDS.
        """
        task = self.start_task(description, work, on_done, on_error)
        task.finished.wait(SYNC_WAIT_SECONDS)
        self._poll_tasks()
        return task

    def start_task(
        self,
        description: str,
        work: Callable[[ProgressCallback], T],
        on_done: Callable[[T], object],
        on_error: Callable[[HaibalError], object] | None = None,
    ) -> BackgroundTask:
        """Like `run_task`, but return immediately."""
        task = BackgroundTask(description, on_done, on_error)
        self.running_tasks.append(task)
        Thread(target=task.execute_work, args=(work,), daemon=True).start()
        self._timer.start()
        return task

    def run_in_time_slices(
        self, description: str, steps: Iterator[object], on_done: Callable[[], object]
    ) -> BackgroundTask:
        """Advance `steps` on the GUI thread in time slices, for long work on Qt objects."""
        task = BackgroundTask(
            description, lambda _: on_done(), None, is_cancellable=False, steps=steps
        )
        self.running_tasks.append(task)
        self._timer.start()
        self._advance_tasks()
        return task

    def cancel_tasks(self) -> None:
        self.cancellation_count += 1
        for task in self.running_tasks:
            task.is_cancelled |= task.is_cancellable
        self._poll_tasks()
        self.cancelled.emit()

    def wait_for_task(self, task: BackgroundTask) -> None:
        """Block the calling command until `task` finishes or is cancelled. Painting continues.

        Input stays in Qt's queue for MODAL_WAIT_SECONDS. After that, a modal dialog offers Cancel.
        """
        deadline = time.monotonic() + MODAL_WAIT_SECONDS
        while not _wait_briefly(task):
            if task.is_cancellable and time.monotonic() > deadline:
                self._wait_modally(task)
            else:
                self.process_non_input_events()

    def _wait_modally(self, task: BackgroundTask) -> None:
        dialog = QProgressDialog("", "Cancel", 0, 0, self.window())
        cancel_button = QPushButton("Cancel", autoDefault=False)
        cancel_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # Space or Enter must not cancel.
        dialog.setCancelButton(cancel_button)
        dialog.setMinimumWidth(320)
        dialog.setWindowTitle("haibal-gui")
        dialog.setLabel(create_label(f"{task.description[:80]}…"))
        dialog.setWindowModality(Qt.WindowModality.ApplicationModal)
        dialog.canceled.connect(self.cancel_tasks)
        dialog.rejected.connect(self.cancel_tasks)
        dialog.show()
        try:
            while not _wait_briefly(task):
                self._process_events(QEventLoop.ProcessEventsFlag.AllEvents)
        finally:
            dialog.reset()
            dialog.deleteLater()

    def process_non_input_events(self) -> None:
        """Repaint in the middle of a command. Input and task results stay queued."""
        self._process_events(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)

    def _process_events(self, flags: QEventLoop.ProcessEventsFlag) -> None:
        was_waiting, TaskRunner.is_waiting = TaskRunner.is_waiting, True
        try:
            QCoreApplication.processEvents(flags)
        finally:
            TaskRunner.is_waiting = was_waiting

    def shut_down(self) -> None:
        """Cancel all tasks and wait for them, so that no file is left partially written."""
        for task in self.running_tasks:
            task.is_cancellable |= task.steps is not None
        self.cancel_tasks()
        self._advance_tasks()
        for task in self.running_tasks:
            task.finished.wait(10)

    def _show_progress(self) -> None:
        active_tasks = [task for task in self.running_tasks if not task.is_cancelled]
        is_visible = bool(active_tasks) and (
            self.isVisible()
            or time.monotonic() - active_tasks[0].start_time > _PROGRESS_DELAY_SECONDS
        )
        self.setVisible(is_visible)
        if is_visible:
            self._description_label.setText(f"{active_tasks[0].description[:80]}…")
            self._progress_bar.setRange(0, 100 if active_tasks[0].fraction else 0)
            self._progress_bar.setValue(round(100 * active_tasks[0].fraction))
            self._cancel_button.setEnabled(any(task.is_cancellable for task in active_tasks))

    def _advance_tasks(self) -> None:
        for task in self.running_tasks:
            task.run_time_slice()
        self._poll_tasks()

    def _poll_tasks(self) -> None:
        finished_tasks = [
            task
            for task in self.running_tasks
            if task.finished.is_set() and not TaskRunner.is_waiting
        ]
        self.running_tasks = [task for task in self.running_tasks if task not in finished_tasks]
        self._show_progress()
        if not self.running_tasks:
            self._timer.stop()
        for task in finished_tasks:
            if not task.is_cancelled:
                self._deliver_result(task)

    def _deliver_result(self, task: BackgroundTask) -> None:
        if task.error is None:
            task.on_done(task.result)
        elif not isinstance(task.error, HaibalError):
            raise task.error
        elif task.on_error:
            task.on_error(task.error)
        else:
            dialogs.show_message(self.window(), str(task.error))
