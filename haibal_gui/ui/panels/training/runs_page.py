"""The Runs page: the list of a diagram's runs, and plots that compare them."""

from collections.abc import Callable, Sequence
from typing import Any

from PySide6.QtCore import QItemSelectionModel, Signal
from PySide6.QtWidgets import QTabBar, QTableView, QWidget

from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.errors import EditError
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.ui.panels.arrays.series_plot import Series, SeriesPlot
from haibal_gui.ui.panels.training.curves_page import (
    build_curve,
    find_metric_name,
    find_validation_column,
    format_metric_title,
    format_metric_value,
)
from haibal_gui.ui.panels.training.settings_page import parse_value
from haibal_gui.ui.panels.training.tables import TextTable
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    create_button,
    create_column,
    create_label,
    create_row,
)

_MAX_OVERLAY_COUNT = 8
_Selection = QItemSelectionModel.SelectionFlag


def parse_sweep(text: str) -> dict[str, list[Any]]:
    """Parse `width = 16, 32; learning_rate = 0.01, 0.001`."""
    values = {}
    for clause in filter(str.strip, text.split(";")):
        name, _, choices = clause.partition("=")
        values[name.strip()] = [parse_value(x.strip()) for x in choices.split(",") if x.strip()]
    if not values or not all(values.values()):
        raise EditError(f'The sweep "{text[:80]}" is invalid. Write it as: width = 16, 32, 64')
    return values


class RunsPage(QWidget):
    """Plots the selected runs, or the latest ones if at most one is selected."""

    run_selected = Signal(object)  # The run's directory.

    def __init__(self, window: WindowContext, start_sweep: Callable[[], object]) -> None:
        super().__init__()
        self._window = window
        self._runs: Sequence[TrainingRun] = ()
        self._is_updating = False
        self.table, self.plot, self.plot_tabs = TextTable("Runs", 2), SeriesPlot(), QTabBar()
        self.table.setSelectionMode(QTableView.SelectionMode.ExtendedSelection)
        self.table.selectionModel().selectionChanged.connect(self._select_run)
        self.table.activated.connect(self._open_selected_runs)
        for title in ("Metric", "Loss", "Against MACs"):
            self.plot_tabs.addTab(title)
        self.plot_tabs.currentChanged.connect(self._draw_plot)
        self.open_button = create_button("Open", self._open_selected_runs)
        self.open_button.setToolTip("Open the diagram that was trained, with its weights")
        self.sweep_button = create_button("Sweep…", start_sweep)
        self.sweep_button.setToolTip("Train once for each value of a variable or a setting")
        self._hint_label = create_label("Each run of this diagram will be listed here.", "muted")
        buttons = create_row(self.sweep_button, self.open_button, self._hint_label, None)
        left = create_column(self.table, buttons)
        right = create_column(create_row(self.plot_tabs, None), self.plot)
        right.setStretch(1, 1)
        layout = create_row(left, right, spacing=16)
        layout.setContentsMargins(MARGIN_PIXELS, 2, MARGIN_PIXELS, 6)
        layout.setStretch(0, 6)
        layout.setStretch(1, 5)
        self.setLayout(layout)

    def show_runs(self, runs: Sequence[TrainingRun], current_run: TrainingRun | None) -> None:
        selected = {run.directory for run in self._list_selected_runs()}
        if current_run and current_run.directory not in selected:
            selected = {current_run.directory}
        self._runs, self._is_updating = runs, True
        scroll_offset = self.table.verticalScrollBar().value()
        title = format_metric_title(self._find_metric_name())
        self.table.table_model.set_rows(
            ("Run", "Status", "Epochs", title, "Params", "MACs"), list(map(self._format_run, runs))
        )
        for row, run in enumerate(runs):
            if run.directory in selected:
                index = self.table.table_model.index(row, 0)
                self.table.selectionModel().select(index, _Selection.Select | _Selection.Rows)
        self.table.verticalScrollBar().setValue(scroll_offset)
        self._is_updating = False
        self._hint_label.setVisible(not runs)
        self._draw_plot()

    def _find_metric_name(self) -> str:
        return next((find_metric_name(run) for run in self._runs[::-1] if run.metrics), "accuracy")

    def _get_best_value(self, run: TrainingRun) -> float | None:
        return run.best_metrics.get(find_validation_column(run, self._find_metric_name()))

    def _format_run(self, run: TrainingRun) -> list[str]:
        value, record = self._get_best_value(run), run.record
        best = "" if value is None else format_metric_value(self._find_metric_name(), value)
        costs = map(format_cost, (record.parameters, record.macs))
        return [run.directory.name, run.status, str(len(run.metrics)), best, *costs]

    def _list_selected_runs(self) -> list[TrainingRun]:
        return [self._runs[index.row()] for index in self.table.selectionModel().selectedRows()]

    def _select_run(self) -> None:
        if not self._is_updating:
            self._draw_plot()
            if len(selected := self._list_selected_runs()) == 1:
                self.run_selected.emit(selected[0].directory)

    def _open_selected_runs(self) -> None:
        for run in self._list_selected_runs():
            self._window.files.open_file(run.diagram_path)

    def _draw_plot(self) -> None:
        selected = self._list_selected_runs()
        self.open_button.setEnabled(bool(selected))
        runs = [run for run in (selected if len(selected) > 1 else self._runs) if run.metrics]
        name = "loss" if self.plot_tabs.currentIndex() == 1 else self._find_metric_name()
        max_macs = None
        if self.plot_tabs.currentIndex() == 2:
            max_macs = max((run.record.macs or 0 for run in runs), default=0)
            title = f"Best {format_metric_title(name).replace('Acc', 'acc')}"
            points = [(run, self._get_best_value(run), run.record.macs) for run in runs]
            series = [
                Series(run.directory.name, [float(macs)], [value], index, "points")
                for index, (run, value, macs) in enumerate(points)
                if value is not None and macs is not None
            ]
        else:
            title = format_metric_title(name)
            series = [
                build_curve(run, find_validation_column(run, name), run.directory.name, index)
                for index, run in enumerate(runs[-_MAX_OVERLAY_COUNT:])
            ]
        self.plot.setVisible(bool(series))
        self.plot_tabs.setVisible(bool(runs))
        self.plot.show_series(
            title, series, is_fraction=name.endswith("accuracy"), x_maximum=max_macs
        )
