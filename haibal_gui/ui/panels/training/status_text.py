"""The sentences in the footer of the Train panel."""

from haibal_gui.core.text_format import format_count
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.ui.panels.training.curves_page import (
    find_metric_name,
    find_validation_column,
    format_metric_value,
)
from haibal_gui.ui.panels.training.run_queue import RunQueue


def format_remaining_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s left"
    return f"{minutes} min left" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min left"


def describe_progress(queue: RunQueue) -> str:
    """Describe the run that `queue` is training."""
    assert queue.process
    event, parts = queue.last_event, [queue.process.directory.name]
    if queue.is_stopping or event is None:
        parts.append("stopping…" if queue.is_stopping else "starting PyTorch…")
    else:
        parts.append(f"epoch {event.epoch:,}")
        if "loss" in event.metrics:
            parts.append(f"loss {event.metrics['loss']:.4g}")
        if event.remaining_seconds is not None:
            parts.append(format_remaining_time(event.remaining_seconds))
    if queue.pending_directories:
        parts.append(f"{len(queue.pending_directories):,} more queued")
    return "  ·  ".join(parts)


def describe_run(run: TrainingRun) -> tuple[str, str]:
    """Return the outcome of `run`, and the style role to show it in."""
    name = run.directory.name
    if run.status == "failed":
        return f"{name} failed. {run.message}", "error"
    if not run.metrics:
        return f"{name} is {run.status}.", ""
    column = find_validation_column(run, find_metric_name(run))
    title = column.replace("val_", "validation ").replace("mae", "MAE")
    verb = "is running in another process," if run.status == "running" else run.status
    return (
        f"{name} {verb} after {format_count(len(run.metrics), 'epoch')}, with {title} "
        f"{format_metric_value(column, run.best_metrics[column])}.",
        "",
    )
