"""Measure the time of each layer with ONNX Runtime's profiler."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.protos import ExecutionPlan
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.runtime.inference.runner import PreparedModel
from haibal_gui.runtime.inference.session import StageSession, bind_input_shapes
from haibal_gui.serialization.arrays.array_file import Array

_MIN_REPEAT_COUNT, _MAX_REPEAT_COUNT = 3, 11
_STAGE_TIME_LIMIT_SECONDS = 1.0


def profile_model(
    analysis: Analysis,
    arrays: Mapping[str, Array],
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> dict[NodePath, float]:
    """Return the median seconds of each layer. Inputs without an array are random.

    A subnet instance has the sum of its layers, and the empty path has the total.
    """
    prepared = PreparedModel(analysis, arrays, (), None, seed, progress)
    paths = {format_path(path): path for path in prepared.model.values}
    seconds_by_path: defaultdict[NodePath, float] = defaultdict(float)

    def profile_stage(
        stage: ExecutionPlan, feeds: dict[str, Array], progress: ProgressCallback
    ) -> tuple[list[Array], float]:
        with TemporaryDirectory() as directory:
            session = StageSession(
                bind_input_shapes(stage, feeds),
                prepared.executor.store,
                progress,
                Path(directory, "profile"),
            )
            elapsed_seconds = 0.0
            try:
                for count in range(1, _MAX_REPEAT_COUNT + 1):
                    outputs, seconds = session.run_stage(feeds, progress)
                    elapsed_seconds += seconds
                    if count >= _MIN_REPEAT_COUNT and elapsed_seconds > _STAGE_TIME_LIMIT_SECONDS:
                        break
            finally:
                profile_path = Path(session.session.end_profiling())
            events = json.loads(profile_path.read_text("utf-8", "replace"), strict=False)
        for index, operator_seconds in _measure_operators(events).items():
            path = paths.get(stage.ops[index].layer, ())
            for length in range(len(path) + 1):
                seconds_by_path[path[:length]] += operator_seconds
        return outputs, seconds

    prepared.run_model(arrays, seed, progress, profile_stage)
    return dict(seconds_by_path)


def _measure_operators(events: Iterable[dict[str, Any]]) -> dict[int, float]:
    """Return the median seconds of each operator, by its index in the stage."""
    kernels = [x for x in events if x["cat"] == "Node" and x["name"].endswith("_kernel_time")]
    durations: defaultdict[str, list[int]] = defaultdict(list)
    end_time = 0
    for kernel in sorted(kernels, key=lambda x: (x["ts"], -x["dur"])):
        if kernel["ts"] >= end_time:  # Otherwise it is in a loop, whose time includes it.
            durations[kernel["name"]].append(kernel["dur"])
            end_time = kernel["ts"] + kernel["dur"]
    matches = [re.search(r"#(\d+)#", name) for name in durations]
    # A kernel that the runtime inserted counts toward the operator that ran before it.
    index = next((int(match[1]) for match in matches if match), -1)
    seconds_by_index: defaultdict[int, float] = defaultdict(float)
    for match, microseconds in zip(matches, durations.values(), strict=True):
        index = int(match[1]) if match else index
        seconds_by_index[index] += median(microseconds) / 1e6
    return seconds_by_index
