"""Run the train.py of a run directory as a child process, and follow its progress."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec

from haibal_gui.core.errors import DiagramError, EditError, FileError, HaibalError
from haibal_gui.runtime.training import runs
from haibal_gui.serialization import atomic_write

INSTALL_COMMAND = 'pip install "haibal-gui[train]"'


class TrainingEvent(msgspec.Struct, frozen=True):
    """One progress report. `step` and `step_count` count batches over the whole run."""

    event: str  # "step", or "epoch" when an epoch's checkpoints are written.
    epoch: int  # From 1.
    metrics: dict[str, float]
    step: int = 0
    step_count: int = 0
    remaining_seconds: float | None = None


EventCallback = Callable[[TrainingEvent], None]


def require_training_packages() -> None:
    if missing := [name for name in ("torch", "accelerate") if find_spec(name) is None]:
        raise HaibalError(f"Training needs {' and '.join(missing)}. Run: {INSTALL_COMMAND}")


class TrainingProcess:
    """Starts or resumes the run in `directory`. `request_stop` is safe from any thread."""

    def __init__(self, directory: Path) -> None:
        require_training_packages()
        if runs.read_run(directory).status == "running":
            raise EditError(f"{directory} is already being trained. Stop that process first.")
        self.directory = directory
        try:
            for name in (runs.STOP_FILE, runs.STATUS_FILE):
                (directory / name).unlink(missing_ok=True)
            with (directory / runs.LOG_FILE).open("wb") as log:
                self.process = subprocess.Popen(
                    [sys.executable, "-B", runs.SCRIPT_FILE],
                    cwd=directory,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        except OSError as error:
            raise FileError(f"{directory} could not be trained: {error.strerror}.") from error

    def iter_events(self) -> Iterator[TrainingEvent]:
        """Yield each progress report as it arrives, until the process exits."""
        assert self.process.stdout is not None
        first: tuple[float, int] | None = None  # The time and the step of the first report.
        step = step_count = 0
        for line in self.process.stdout:
            try:
                event = msgspec.json.decode(line, type=TrainingEvent)
            except msgspec.DecodeError:  # Output of a library, or of an edited script.
                continue
            step, step_count = event.step or step, event.step_count or step_count
            first = first or (time.monotonic(), step)
            remaining_seconds = None
            if step > first[1]:
                seconds_per_step = (time.monotonic() - first[0]) / (step - first[1])
                remaining_seconds = seconds_per_step * (step_count - step)
            yield msgspec.structs.replace(
                event, step=step, step_count=step_count, remaining_seconds=remaining_seconds
            )

    def request_stop(self) -> None:
        """Make the process save its state and exit after the current step."""
        if self.process.poll() is None:
            (self.directory / runs.STOP_FILE).touch()

    def wait_for_run(self) -> runs.TrainingRun:
        """Wait until the process exits, and return the run. A crash gives the status "failed"."""
        self.process.communicate()
        status_path, code = self.directory / runs.STATUS_FILE, self.process.returncode
        if not status_path.exists():
            log_path = self.directory / runs.LOG_FILE
            lines = log_path.read_text("utf-8", "replace").strip().splitlines()
            reason = f": {lines[-1][:300].rstrip('.')}" if lines and code > 0 else ""
            message = f"{runs.SCRIPT_FILE} exited with status {code}{reason}. See {log_path}."
            outcome = {"status": "failed", "message": message}
            atomic_write.write_bytes(status_path, json.dumps(outcome).encode())
        return runs.read_run(self.directory)


def execute_run(
    directory: Path, on_event: EventCallback | None = None, *, check: bool = True
) -> runs.TrainingRun:
    """Train the run in `directory` to its end. With `check`, raise DiagramError if it fails.

    If `on_event` raises, or on KeyboardInterrupt, the run is stopped so that it can resume.
    """
    process = TrainingProcess(directory)
    try:
        for event in process.iter_events():
            if on_event:
                on_event(event)
    except BaseException:
        process.request_stop()
        raise
    finally:
        run = process.wait_for_run()
    if check and run.status == "failed":
        raise DiagramError(f"Training failed. {run.message}")
    return run
