"""Text and JSON summaries of runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from haibal_gui.runtime.training.runs import TrainingRun


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Return the scalar `metrics` as one line."""
    return ", ".join(f"{name} {x:.4g}" for name, x in metrics.items() if isinstance(x, float))


def format_columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return `rows` as aligned lines."""
    cells = [
        ["-" if x is None else f"{x:.4g}" if isinstance(x, float) else str(x) for x in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def summarize_run(run: TrainingRun) -> dict[str, Any]:
    """Return `run` as a JSON object."""
    return {
        "directory": str(run.directory),
        "status": run.status,
        "message": run.message,
        "epochs": len(run.metrics),
        "best": run.best_metrics,
        **msgspec.to_builtins(run.record),
    }


def format_runs(runs: Sequence[TrainingRun]) -> list[str]:
    """Return a table with one line for each of `runs`."""
    rows: list[Sequence[object]] = [("Run", "Status", "Epochs", "Params", "MACs", "Best")]
    for run in runs:
        validation = {k: x for k, x in run.best_metrics.items() if k.startswith("val_")}
        result = run.message or format_metrics(validation or run.best_metrics)
        sizes = len(run.metrics), run.record.parameters, run.record.macs
        rows.append((run.directory, run.status, *sizes, result))
    return format_columns(rows)
