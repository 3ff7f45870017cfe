"""A terminal progress bar for a run."""

import sys
from pathlib import Path

import click

from haibal_gui.runtime.training.process import TrainingEvent, execute_run
from haibal_gui.runtime.training.reports import format_metrics
from haibal_gui.runtime.training.runs import TrainingRun, read_run

_BAR_LENGTH = 1_000


def execute_with_progress_bar(directory: Path) -> TrainingRun:
    """Train the run in `directory`. If stderr is not a terminal, print one line for each epoch."""
    epoch_count = read_run(directory).record.settings.epochs
    with click.progressbar(
        range(_BAR_LENGTH), file=sys.stderr, hidden=not sys.stderr.isatty(), show_eta=False
    ) as bar:

        def show_event(event: TrainingEvent) -> None:
            title = f"Epoch {event.epoch}/{epoch_count}"
            is_epoch = event.event == "epoch"
            if is_epoch:
                clear_line = "\r\x1b[K" * sys.stderr.isatty()
                click.echo(f"{clear_line}{title}: {format_metrics(event.metrics)}", err=True)
            seconds = event.remaining_seconds
            bar.label = title if seconds is None else f"{title}, {seconds:,.0f} s left"
            fraction = event.epoch / epoch_count if is_epoch else event.step / event.step_count
            bar.update(max(round(fraction * _BAR_LENGTH) - bar.pos, 1))

        return execute_run(directory, show_event, check=False)
