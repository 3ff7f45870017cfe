"""Background verification of quick fixes, each of which requires a new analysis."""

from functools import partial

from PySide6.QtCore import QObject, Signal

from haibal_gui.analysis.diagram_analysis import Analysis, Problem
from haibal_gui.core.diagnostics import QuickFix
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.fixes.quick_fixes import find_verified_fixes
from haibal_gui.ui.tasks.task_runner import SYNC_WAIT_SECONDS, BackgroundTask, TaskRunner
from haibal_gui.weights.file_analysis import analyze_diagram

_Key = tuple[NodePath, str]
_MAX_CONCURRENT_TASKS = 2  # The canvas and the Problems panel each request one problem.


class FixVerifier(QObject):
    """Caches the quick fixes that were verified on a snapshot of the diagram."""

    fixes_verified = Signal()  # Verified fixes were added to the cache.

    def __init__(self, parent: QObject, task_runner: TaskRunner) -> None:
        super().__init__(parent)
        self._task_runner = task_runner
        self._cache: dict[_Key, list[QuickFix]] = {}
        self._pending_tasks: dict[_Key, BackgroundTask] = {}

    def request_fixes(self, analysis: Analysis, problem: Problem) -> list[QuickFix]:
        """Return the cached fixes for `problem`. Start verifying them if they are not cached."""
        path, diagnostic = problem.path, problem.diagnostic
        key = path, diagnostic.message
        self._pending_tasks = {
            k: task for k, task in self._pending_tasks.items() if not task.is_cancelled
        }
        if not (key in self._cache or key in self._pending_tasks or diagnostic.is_unconnected):
            if len(self._pending_tasks) == _MAX_CONCURRENT_TASKS:
                self._pending_tasks.pop(next(iter(self._pending_tasks))).is_cancelled = True
            diagram, size_overrides = analysis.diagram.create_snapshot(), analysis.size_overrides

            def verify_fixes(progress: ProgressCallback) -> list[QuickFix]:
                snapshot_analysis = analyze_diagram(diagram, size_overrides, progress)
                return find_verified_fixes(
                    snapshot_analysis, Problem(path, diagnostic, snapshot_analysis.top), progress
                )

            task = self._task_runner.start_task(
                "Verifying fixes", verify_fixes, partial(self._store_fixes, key)
            )
            if task.finished.wait(SYNC_WAIT_SECONDS) and task.error is None:
                self._cache[key], task.is_cancelled = task.result, True
            else:
                self._pending_tasks[key] = task
        return self._cache.get(key, [])

    def clear_cache(self) -> None:
        self._cache.clear()
        while self._pending_tasks:
            self._pending_tasks.popitem()[1].is_cancelled = True

    def _store_fixes(self, key: _Key, quick_fixes: list[QuickFix]) -> None:
        del self._pending_tasks[key]
        self._cache[key] = quick_fixes
        self.fixes_verified.emit()
