"""Edits that would block the event loop run on a snapshot, which then replaces the diagram.

The window shows the previous diagram until then. Code that depends on the result calls
`wait_for_edits` first. Saving and copying a large diagram use the same queue.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from haibal_gui.core.errors import HaibalError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.model.diagram import Edit, Transaction
from haibal_gui.ui.documents.document import Document, DocumentViewModels, build_view_models
from haibal_gui.ui.tasks.task_runner import BackgroundTask, TaskRunner

T = TypeVar("T")

# The largest node count that is processed on the GUI thread. It takes up to about 100 ms.
MAX_SYNC_NODE_COUNT = 500
SMALL_WRITE_WAIT_SECONDS = 0.025  # Seconds.


class _PendingOperation(NamedTuple):
    task: BackgroundTask
    gesture: Hashable
    apply_result: Callable[[Any], object]
    on_error: Callable[[str], object]


class BackgroundEditQueue:
    """Runs one background operation at a time and applies its result on the GUI thread."""

    def __init__(
        self,
        task_runner: TaskRunner,
        before_apply: Callable[[], None],
        on_rejected: Callable[[str], None],
    ) -> None:
        """`before_apply` ends active gestures, and `on_rejected` receives an error message."""
        self._task_runner, self._before_apply, self._on_rejected = (
            task_runner,
            before_apply,
            on_rejected,
        )
        self._pending: _PendingOperation | None = None

    def start_edit(
        self,
        document: Document,
        change: Callable[[Transaction], object],
        apply_result: Callable[[DocumentViewModels | None, Edit], None],
        gesture: Hashable = None,
        size_overrides: Mapping[str, Any] | None = None,
        subnet_path: NodePath | None = None,
    ) -> None:
        """Run `change` on a snapshot of `document`, and pass the result to `apply_result`.

        An edit that only moves nodes needs no analysis, so its view models are None.
        """
        snapshot, graph_id = document.diagram.create_snapshot(), document.graph_analysis.graph_id
        previous_analysis = document.analysis
        sizes = previous_analysis.size_overrides if size_overrides is None else size_overrides
        target_path = document.subnet_path if subnet_path is None else subnet_path

        def run_change(progress: ProgressCallback) -> tuple[DocumentViewModels | None, Edit]:
            change(transaction := Transaction(snapshot, graph_id))
            edit = transaction.build_edit("")
            if edit.is_position_only:
                return None, edit
            return build_view_models(
                snapshot, sizes, target_path, progress, previous_analysis
            ), edit

        self._start_task(
            "Updating", run_change, lambda result: apply_result(*result), self._on_rejected, gesture
        )

    def run_in_order(
        self,
        description: str,
        node_count: int,
        work: Callable[[ProgressCallback], T],
        apply_result: Callable[[T], object],
        on_error: Callable[[str], object],
    ) -> None:
        """Run `work` on about `node_count` nodes, before any later edit.

        Above `MAX_SYNC_NODE_COUNT` nodes it runs on a worker thread, so it must use a snapshot.
        """
        self.wait_for_edits()
        if node_count > MAX_SYNC_NODE_COUNT:
            self._start_task(description, work, apply_result, on_error)
            return
        try:
            result = work(ignore_progress)
        except HaibalError as error:
            on_error(str(error))
        else:
            apply_result(result)

    def run_write(
        self,
        description: str,
        node_count: int,
        work: Callable[[ProgressCallback], T],
        apply_result: Callable[[T], object],
        on_error: Callable[[str], object],
    ) -> None:
        """Like `run_in_order`, but always on a worker thread, because disk writes can take
        seconds.
        """
        self.wait_for_edits()
        pending = self._start_task(description, work, apply_result, on_error)
        pending.task.is_cancellable = False
        if node_count <= MAX_SYNC_NODE_COUNT and pending.task.finished.wait(
            SMALL_WRITE_WAIT_SECONDS
        ):
            self._apply_result(pending)

    def _start_task(
        self,
        description: str,
        work: Callable[[ProgressCallback], T],
        apply_result: Callable[[T], object],
        on_error: Callable[[str], object],
        gesture: Hashable = None,
    ) -> _PendingOperation:
        def apply_pending(_: object) -> None:
            if self._pending:
                self._apply_result(self._pending)

        task = self._task_runner.start_task(description, work, apply_pending, apply_pending)
        self._pending = _PendingOperation(task, gesture, apply_result, on_error)
        return self._pending

    def wait_for_edits(self, superseding: Hashable = None) -> None:
        """Wait for the pending edit, or cancel it if its gesture equals `superseding`."""
        while pending := self._pending:  # Applying an edit can queue another.
            if pending.task.is_cancelled or (
                superseding is not None and superseding == pending.gesture
            ):
                self._pending, pending.task.is_cancelled = None, True
            else:
                self._task_runner.wait_for_task(pending.task)
                self._apply_result(pending)
                self._task_runner.process_non_input_events()

    def _apply_result(self, pending: _PendingOperation) -> None:
        self._before_apply()  # This can queue and apply another edit.
        task = pending.task
        if self._pending is not pending or task.is_cancelled:
            return
        self._pending, task.is_cancelled = None, True
        if task.error is None:
            pending.apply_result(task.result)
        elif isinstance(task.error, HaibalError):
            pending.on_error(str(task.error))
        else:
            raise task.error
