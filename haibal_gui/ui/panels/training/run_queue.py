"""Trains queued runs one at a time, each in a child process."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path
from threading import Thread

from PySide6.QtCore import QObject, QTimer, Signal

from haibal_gui.core.errors import HaibalError
from haibal_gui.runtime.training.process import TrainingEvent, TrainingProcess

_POLL_INTERVAL_MS = 100
_SHUTDOWN_TIMEOUT_SECONDS = 10


class RunQueue(QObject):
    """A worker thread reads the process's events, and a timer delivers them to the GUI thread."""

    progress_changed = Signal()
    run_started = Signal(object)  # The run's directory.
    run_updated = Signal(object)  # The directory, when its metrics or its status change.
    start_failed = Signal(str)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.process: TrainingProcess | None = None
        self.pending_directories: deque[Path] = deque()
        self.last_event: TrainingEvent | None = None
        self.step_events: list[TrainingEvent] = []  # Those of the first epoch.
        self.is_stopping = False
        self._events: deque[TrainingEvent] = deque()
        self._reader: Thread | None = None
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._deliver_events)

    def enqueue_runs(self, directories: Iterable[Path]) -> None:
        self.pending_directories.extend(directories)
        if self.process is None:
            self._start_next_run()

    def request_stop(self) -> None:
        """Stop the current run after its next step. The queued runs stay pending on disk."""
        self.pending_directories.clear()
        if self.process:
            self.is_stopping = True
            self.process.request_stop()
            self.progress_changed.emit()

    def shut_down(self) -> None:
        """Stop, and wait for the process to save its state."""
        self.request_stop()
        self._timer.stop()
        if self._reader:
            self._reader.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _start_next_run(self) -> None:
        if self.pending_directories:
            try:
                self.process = TrainingProcess(self.pending_directories.popleft())
            except HaibalError as error:
                self.pending_directories.clear()
                self.start_failed.emit(str(error))
            else:
                arguments = self.process, self._events
                self._reader = Thread(target=_read_events, args=arguments, daemon=True)
                self._reader.start()
                self._timer.start()
                self.run_started.emit(self.process.directory)
        self.progress_changed.emit()

    def _deliver_events(self) -> None:
        assert self.process and self._reader
        directory, has_exited = self.process.directory, not self._reader.is_alive()
        events = [self._events.popleft() for _ in range(len(self._events))]
        self.step_events += [event for event in events if event.epoch == 1]
        if has_exited:
            self.step_events.clear()
            self._timer.stop()
            self.process, self.last_event, self.is_stopping = None, None, False
            self.run_updated.emit(directory)
            self._start_next_run()
        elif events:
            self.last_event = events[-1]
            if any(event.event == "epoch" or event.epoch == 1 for event in events):
                self.run_updated.emit(directory)
            self.progress_changed.emit()


def _read_events(process: TrainingProcess, events: deque[TrainingEvent]) -> None:
    for event in process.iter_events():
        events.append(event)
    process.wait_for_run()
