"""Execute a plan in ONNX Runtime, with cancellation and error translation."""

import math
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from copy import copy
from pathlib import Path
from typing import TypeVar

import onnxruntime as ort

from haibal_gui.backends.onnx.protos import ExecutionPlan
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights.store import WeightStore

T = TypeVar("T")
_FATAL_LOG_LEVEL = 4
_POLL_INTERVAL_SECONDS = 0.1
# The runtime's time to prepare a graph grows faster than the graph, and it copies the weights.
OPERATORS_PER_STAGE = 1_000


class StageSession:
    """The InferenceSession of one stage. With `profile_prefix`, it writes a profile there."""

    def __init__(
        self,
        plan: ExecutionPlan,
        store: WeightStore,
        progress: ProgressCallback,
        profile_prefix: Path | None = None,
    ) -> None:
        self.plan = plan
        self._weights: dict[str, ort.OrtValue] = {}  # They must outlive the session.
        self._last_seconds = math.inf
        proto = plan.build_proto(
            store,
            self._register_weight,
            lambda fraction, description: progress(0.1 + 0.5 * fraction, description),
        )
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_LOG_LEVEL
        # Spinning threads compete with the UI thread.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
            # The higher levels fuse operators of different layers, and rename them.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            indices = {x.name: index for index, op in enumerate(plan.ops) for x in op.outputs}
            for node in proto.graph.node:
                node.name = f"#{indices[next(filter(None, node.output))]}#"
        self.session: ort.InferenceSession = self._call_cancellable(
            lambda: ort.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            ),
            lambda: progress(0.6, "Preparing the model"),
            lambda: options.set_load_cancellation_flag(True),
        )

    def run_stage(
        self, feeds: dict[str, Array], progress: ProgressCallback
    ) -> tuple[list[Array], float]:
        """Return the stage's outputs and the execution time in seconds."""
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_LOG_LEVEL
        start = time.perf_counter()
        arrays = self._call_cancellable(
            lambda: self.session.run(None, feeds, options),
            lambda: progress(0.8, "Running the model"),
            lambda: setattr(options, "terminate", True),
            is_short=self._last_seconds < _POLL_INTERVAL_SECONDS,
        )
        self._last_seconds = seconds = time.perf_counter() - start
        return arrays, seconds

    def _register_weight(self, name: str, array: Array) -> Mapping[str, str]:
        # In-memory initializers are not subject to protobuf's 2 GiB limit.
        self._weights[name] = ort.OrtValue.ortvalue_from_numpy(array)
        return {"location": "memory"}

    def _call_cancellable(
        self,
        task: Callable[[], T],
        poll: Callable[[], object],
        cancel: Callable[[], object],
        is_short: bool = False,
    ) -> T:
        """Call `task`. Unless it `is_short`, call `cancel` as soon as `poll` raises."""
        poll()
        if not is_short:
            with ThreadPoolExecutor(1) as pool:
                try:
                    future = pool.submit(task)
                    while wait([future], _POLL_INTERVAL_SECONDS).not_done:
                        poll()
                except BaseException:
                    cancel()
                    raise
            task = future.result
        try:
            return task()
        except Exception as error:  # The runtime's errors have no common base.
            raise _translate_error(error, self.plan) from error


# Runs one stage on its feeds. Returns its outputs and the execution time in seconds.
StageRunner = Callable[
    [ExecutionPlan, dict[str, Array], ProgressCallback], tuple[list[Array], float]
]


class PlanExecutor:
    """Executes `plan` in stages, on inputs of one shape.

    Without `keeps_sessions`, only one stage is in memory at a time.
    """

    def __init__(self, plan: ExecutionPlan, store: WeightStore, keeps_sessions: bool) -> None:
        self._plan, self.store, self._keeps_sessions = plan, store, keeps_sessions
        self._stages = plan.split_stages(OPERATORS_PER_STAGE)
        self._last_use = {value.name: stage for stage in self._stages for value in stage.inputs}
        self._last_use |= {value.name: plan for value in plan.outputs}
        self._sessions: dict[ExecutionPlan, StageSession] = {}

    def execute_plan(
        self,
        feeds: Mapping[str, Array],
        progress: ProgressCallback,
        run_stage: StageRunner | None = None,
    ) -> tuple[list[Array], float]:
        """Return the plan's outputs and the execution time in seconds."""
        arrays, seconds, completed_count = dict(feeds), 0.0, 0

        def report_progress(fraction: float, description: str) -> None:
            progress((completed_count + fraction) / len(self._stages), description)

        for stage in self._stages:
            stage_feeds = {value.name: arrays[value.name] for value in stage.inputs}
            results, stage_seconds = (run_stage or self._run_stage)(
                stage, stage_feeds, report_progress
            )
            arrays.update(zip((value.name for value in stage.outputs), results, strict=True))
            for name in stage_feeds:
                if self._last_use[name] is stage:
                    del arrays[name]
            seconds, completed_count = seconds + stage_seconds, completed_count + 1
        return [arrays[value.name] for value in self._plan.outputs], seconds

    def _run_stage(
        self, stage: ExecutionPlan, feeds: dict[str, Array], progress: ProgressCallback
    ) -> tuple[list[Array], float]:
        sized_stage, session = bind_input_shapes(stage, feeds), self._sessions.get(stage)
        # The shapes between stages can depend on the values of the inputs.
        if session is None or [*session.plan.inputs.values()] != [*sized_stage.inputs.values()]:
            session = StageSession(sized_stage, self.store, progress)
            if self._keeps_sessions:
                self._sessions[stage] = session
        return session.run_stage(feeds, progress)


def bind_input_shapes(stage: ExecutionPlan, feeds: Mapping[str, Array]) -> ExecutionPlan:
    """Return a copy of `stage` whose inputs have the shapes of `feeds`."""
    sized_stage = copy(stage)
    sized_stage.inputs = {value: feeds[value.name].shape for value in stage.inputs}
    return sized_stage


def _translate_error(error: BaseException, plan: ExecutionPlan) -> DiagramError:
    """Translate an ONNX Runtime error to a DiagramError that names the layer."""
    text = " ".join(str(error).split())
    failed_op = next((op for op in reversed(plan.ops) if f"'{op.outputs[0].name}'" in text), None)
    location = f"{failed_op.layer}: " if failed_op else ""
    if isinstance(error, MemoryError) or re.search("bad_alloc|[Ff]ailed to allocate", text):
        reason = "There is not enough memory. Use smaller inputs."
    elif failed_op and "doc_string" in failed_op.attributes:  # From `Program.require`.
        reason = failed_op.attributes["doc_string"]
    elif match := re.search(r"idx=(-?\d+) must be within .*,(\d+)\]", text):
        reason = f"It was asked for row {match[1]}, but the last is {match[2]}. Check its input."
    else:
        reason = f"ONNX Runtime could not compute it: {text.rpartition('Message: ')[2][-200:]}"
    return DiagramError(f"Cannot run the model. {location}{reason}")
