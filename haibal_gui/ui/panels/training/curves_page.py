"""The Curves page: the loss and the first metric of a run, by epoch."""

from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from haibal_gui.runtime.training.process import TrainingEvent
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.ui.panels.arrays.series_plot import Series, SeriesPlot
from haibal_gui.ui.widgets.controls import MARGIN_PIXELS, create_label, create_row

_VALIDATION_PREFIX = "val_"


def find_metric_name(run: TrainingRun) -> str:
    """Return the first accuracy or error column of `run`, or else "loss"."""
    names = run.metrics[0] if run.metrics else {}
    return next((name for name in names if name.endswith(("accuracy", "mae"))), "loss")


def find_validation_column(run: TrainingRun, name: str) -> str:
    """Return the validation column of the metric `name`, or `name` if `run` has none."""
    return _VALIDATION_PREFIX * (_VALIDATION_PREFIX + name in run.best_metrics) + name


def format_metric_title(name: str) -> str:
    title = name.replace("_", " ").replace("mae", "MAE")
    return title[:1].upper() + title[1:]


def format_metric_value(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}"


def build_curve(run: TrainingRun, column: str, name: str, colour_index: int) -> Series:
    values = [row[column] for row in run.metrics if column in row]
    return Series(name, list(range(1, len(values) + 1)), values, colour_index)


class CurvesPage(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.loss_plot, self.metric_plot = SeriesPlot(), SeriesPlot()
        self._hint_label = create_label(
            "The loss and the metric are plotted here during training.", "muted"
        )
        self._hint_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        widgets = self._hint_label, self.loss_plot, self.metric_plot
        self.setLayout(create_row(*widgets, margin=MARGIN_PIXELS, spacing=20))

    def show_run(self, run: TrainingRun | None, step_events: Sequence[TrainingEvent] = ()) -> None:
        """Plot the finished epochs of `run`, or the `step_events` until the first is finished."""
        step_events = [event for event in step_events if "loss" in event.metrics]
        has_curves = bool(run and (run.metrics or step_events))
        metric_name = find_metric_name(run) if run else "loss"
        self._hint_label.setVisible(not has_curves)
        self.loss_plot.setVisible(has_curves)
        self.metric_plot.setVisible(metric_name != "loss")
        if run and not run.metrics:
            steps, losses = [x.step for x in step_events], [x.metrics["loss"] for x in step_events]
            self.loss_plot.show_series("Loss by step", [Series("training", steps, losses)])
        elif run:
            for plot, name in ((self.loss_plot, "loss"), (self.metric_plot, metric_name)):
                series = [build_curve(run, name, "training", 0)]
                if (column := find_validation_column(run, name)) != name:
                    series.append(build_curve(run, column, "validation", 1))
                title = f"{format_metric_title(name)} by epoch"
                plot.show_series(title, series, is_fraction=name.endswith("accuracy"))
