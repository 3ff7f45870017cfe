"""Displays an array as statistics, a histogram, a heat map and a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from PySide6.QtCore import QAbstractTableModel, QEvent, QModelIndex, Qt
from PySide6.QtGui import QGuiApplication, QKeyEvent, QKeySequence, QResizeEvent
from PySide6.QtWidgets import (
    QGridLayout,
    QSizePolicy,
    QSpinBox,
    QStackedWidget,
    QTabBar,
    QTableView,
    QWidget,
)

from haibal_gui.core.progress import ProgressCallback, iter_with_progress
from haibal_gui.core.tensors import AxisPartition
from haibal_gui.core.text_format import format_count
from haibal_gui.ui.panels.arrays.downsampling import Array, HeatMapData, compute_heat_map_data
from haibal_gui.ui.panels.arrays.plot_loader import import_pyqtgraph_incrementally
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets import dialogs, theme
from haibal_gui.ui.widgets.controls import (
    AnyModelIndex,
    CompactComboBox,
    clear_layout,
    configure_table,
    create_column,
    create_container,
    create_label,
    create_row,
)
from haibal_gui.weights.inspection import (
    WeightStatistics,
    compute_histogram,
    compute_statistics,
    split_parts,
)

if TYPE_CHECKING:
    from haibal_gui.ui.panels.arrays.plots import HeatMap, Histogram
    from haibal_gui.ui.panels.arrays.series_plot import SeriesPlot

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_RIGHT = int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
_STATISTIC_NAMES = ("min", "max", "mean", "std")
_MAX_TABLE_SECTIONS = 2**20  # Qt keeps a record for each row and column.
_MAX_COPIED_VALUES = 2**20
_LINES_TAB_INDEX, _STATISTICS_TAB_INDEX = 2, 3
_SIDEBAR_WIDTH_PX = 216
_WIDE_LAYOUT_MIN_PX = 620  # Below this width, the statistics move to a separate tab.


def format_number(value: Any, digits: int = 5) -> str:
    if isinstance(value, np.integer):
        return str(value)
    return f"{value:.{digits}g}".replace("nan", "NaN").replace("inf", "∞")


class MatrixModel(QAbstractTableModel):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.matrix: Array = np.zeros((0, 0))

    def set_matrix(self, matrix: Array) -> None:
        self.beginResetModel()
        self.matrix = matrix[:_MAX_TABLE_SECTIONS, :_MAX_TABLE_SECTIONS]
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else int(self.matrix.shape[0])

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else int(self.matrix.shape[1])

    def headerData(
        self, index: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        if role == _Role.TextAlignmentRole:
            return _RIGHT
        return str(index) if role == _Role.DisplayRole else None

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        value = self.matrix[index.row(), index.column()]
        if role == _Role.DisplayRole:
            return format_number(value)
        if role == _Role.ToolTipRole:
            return str(value)
        if role == _Role.ForegroundRole and not np.isfinite(value):
            return theme.get_current_theme().error
        return _RIGHT if role == _Role.TextAlignmentRole else None


class MatrixTable(QTableView):
    """A table of matrix values that copies its selection as tab-separated text."""

    def __init__(self, task_runner: TaskRunner) -> None:
        super().__init__()
        self._task_runner = task_runner
        self.table_model = MatrixModel(self)
        self.setModel(self.table_model)
        self.setAccessibleName("Values")
        configure_table(self)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectItems)
        self.setSelectionMode(QTableView.SelectionMode.ContiguousSelection)
        self.setAlternatingRowColors(True)
        self.setCornerButtonEnabled(False)
        self.verticalHeader().show()
        self.horizontalHeader().setDefaultSectionSize(
            self.fontMetrics().horizontalAdvance("-8.8888e-08") + 12
        )

    def event(self, event: QEvent) -> bool:
        keys = (QKeySequence.StandardKey.Copy, QKeySequence.StandardKey.SelectAll)
        is_shortcut_override = event.type() == QEvent.Type.ShortcutOverride
        if is_shortcut_override and isinstance(event, QKeyEvent) and any(map(event.matches, keys)):
            event.accept()
            return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        ranges = self.selectionModel().selection()
        if not (event.matches(QKeySequence.StandardKey.Copy) and ranges.count()):
            super().keyPressEvent(event)
            return
        selected_range = ranges.at(0)
        cells = self.table_model.matrix[
            selected_range.top() : selected_range.bottom() + 1,
            selected_range.left() : selected_range.right() + 1,
        ]
        if cells.size > _MAX_COPIED_VALUES:
            dialogs.show_message(
                self, f"At most {_MAX_COPIED_VALUES:,} values can be copied. Select fewer."
            )
            return

        def work(progress: ProgressCallback) -> str:
            return "\n".join(
                "\t".join([str(x) for x in line]) for line in iter_with_progress(cells, progress)
            )

        self._task_runner.cancel_tasks()
        self._task_runner.run_task("Copying", work, QGuiApplication.clipboard().setText)


class ArrayView(QWidget):
    """Plots the last two axes of an array, with an index selector for each leading axis.

    The statistics cover the whole array, or the selected head or gate.
    """

    def __init__(self) -> None:
        super().__init__()
        self._array: Array | None = None
        self._selected_values: Array = np.zeros((0, 0))
        self._axis_names: list[str] = []
        self._displayed_axis_names: list[str] = []
        self._parts: AxisPartition | None = None
        self._slices: list[Array] = []
        self._tile_count = 1  # The number of heads drawn side by side.
        self._heat_map_data: HeatMapData | None = None
        self._histogram_data: tuple[Array, Array] | None = None
        self.matrix: Array = self._selected_values
        self.is_transposed = False  # True if transposed: indices are then labelled with axis names.
        self.statistics: WeightStatistics | None = None
        self.index_spin_boxes: list[QSpinBox] = []
        self.heat_map: HeatMap | None = None
        self.histogram: Histogram | None = None
        self.line_plot: SeriesPlot | None = None
        self.task_runner, self._statistics_runner, self._resampling_runner = (
            TaskRunner(),
            TaskRunner(),
            TaskRunner(),
        )
        copy_runner = TaskRunner()
        self.tabs, self.part_chooser, self.table = (
            QTabBar(),
            CompactComboBox(),
            MatrixTable(copy_runner),
        )
        self.tabs.addTab("Heat map")
        self.tabs.addTab("Table")
        self.tabs.addTab("Lines")
        self.part_chooser.setAccessibleName("Part")
        self.part_chooser.setMinimumContentsLength(9)
        self.part_chooser.activated.connect(self._select_part)
        self.readout_label, self.non_finite_label = (
            create_label(role="muted"),
            create_label(role="error", wrap=True),
        )
        self.readout_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.readout_label.setAlignment(Qt.AlignmentFlag(_RIGHT))
        self._pages, self._index_layout = QStackedWidget(), create_row(spacing=4)
        self._pages.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self._plot_page = create_column()
        self._pages.addWidget(create_container(self._plot_page))
        self._pages.addWidget(self.table)
        self._line_page = create_column()
        self._pages.addWidget(create_container(self._line_page))
        self.tabs.currentChanged.connect(self._pages.setCurrentIndex)
        self.tabs.currentChanged.connect(self._draw_lines)
        self.tabs.currentChanged.connect(self._show_axis_names)
        self.statistic_labels, grid = (
            {name: create_label() for name in _STATISTIC_NAMES},
            QGridLayout(),
        )
        grid.setVerticalSpacing(2)
        grid.setHorizontalSpacing(7)
        for index, (name, value_label) in enumerate(self.statistic_labels.items()):
            grid.addWidget(create_label(name, "muted"), index // 2, index % 2 * 2)
            grid.addWidget(value_label, index // 2, index % 2 * 2 + 1)
            grid.setColumnStretch(index % 2 * 2 + 1, 1)
        self._sidebar_layout = create_column(grid, self.non_finite_label, spacing=2)
        statistics_box = self._statistics_box = create_container(self._sidebar_layout)
        statistics_box.setFixedWidth(_SIDEBAR_WIDTH_PX)
        bar = self._bar = create_row(
            self.tabs,
            self.part_chooser,
            self._index_layout,
            self.readout_label,
            copy_runner,
            spacing=8,
        )
        bar.setStretch(3, 1)
        left = create_column(bar, self._pages, spacing=4)
        left.setStretch(1, 1)
        self._sidebar_layout.setContentsMargins(0, 4, 0, 0)
        self.setLayout(layout := create_row(left, statistics_box, spacing=12))
        layout.setStretch(0, 1)
        self.setMinimumHeight(130)
        # These tasks are too short to need a progress bar.
        hidden_runners = create_container(
            create_row(self.task_runner, self._statistics_runner, self._resampling_runner)
        )
        hidden_runners.setParent(self)
        hidden_runners.hide()

    def detach_readout_label(self) -> QWidget:
        """Detach and return the label that shows the axis names and the hovered value."""
        self._bar.removeWidget(self.readout_label)
        self._bar.addStretch(1)
        return self.readout_label

    def show_array(
        self, array: ArrayLike, axis_names: Sequence[str] = (), parts: AxisPartition | None = None
    ) -> None:
        """Display `array`. The part, indices and zoom are kept if the shape is unchanged."""
        values = np.asarray(array)
        values = values if values.dtype.kind in "iuf" else values.astype(np.float32)
        if self._array is None:
            self.task_runner.run_in_time_slices("", self._create_plots(), self._draw_plots)
        is_same_shape = self._array is not None and self._array.shape == values.shape
        part_index = (
            self.part_chooser.currentIndex() if is_same_shape and parts == self._parts else 0
        )
        self._array, self._parts = values, parts
        self._axis_names = [*axis_names, *[""] * values.ndim][: values.ndim]
        slices_by_name = split_parts(values, parts)
        self._slices = list(slices_by_name.values())
        self.part_chooser.clear()
        self.part_chooser.addItems([f"all {parts.part_label}s", *slices_by_name] if parts else [])
        self.part_chooser.setCurrentIndex(part_index)
        self.part_chooser.setVisible(bool(parts))
        self._select_part()

    def _create_plots(self) -> Iterator[object]:
        """Import pyqtgraph and create the plots, yielding between steps."""
        yield from import_pyqtgraph_incrementally()
        from haibal_gui.ui.panels.arrays.plots import HeatMap, Histogram
        from haibal_gui.ui.panels.arrays.series_plot import SeriesPlot

        self.line_plot = SeriesPlot()
        self._line_page.addWidget(self.line_plot)
        self.heat_map = HeatMap(self._resampling_runner)
        self.heat_map.cell_hovered.connect(self._show_readout)
        self._plot_page.addWidget(self.heat_map)
        yield None
        self.histogram = Histogram()
        self.histogram.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self._sidebar_layout.addWidget(self.histogram, 1)

    def _select_part(self) -> None:
        assert self._array is not None
        values, parts, part_index = self._array, self._parts, self.part_chooser.currentIndex()
        names = [name or f"axis {axis}" for axis, name in enumerate(self._axis_names)]
        values = self._slices[part_index - 1] if part_index > 0 else values
        self._tile_count = 1
        if parts and not parts.names:
            axis = parts.axis % self._array.ndim
            if part_index > 0:
                del names[axis]
            elif axis + 1 < values.ndim > 2:
                # Draw the heads side by side, so that all are visible.
                self._tile_count = values.shape[axis] if axis + 2 == values.ndim else 1
                merged_size = values.shape[axis] * values.shape[axis + 1]
                values = values.reshape(
                    *values.shape[:axis], merged_size, *values.shape[axis + 2 :]
                )
                names[axis : axis + 2] = [f"{parts.part_label}s × {names[axis + 1]}"]
        has_new_axes = (values.shape, names) != (
            self._selected_values.shape,
            self._displayed_axis_names,
        )
        self._selected_values, self._displayed_axis_names = values, names
        if has_new_axes:
            self._build_index_spin_boxes()
        self.statistics, self._histogram_data = None, None
        if self.histogram:
            self.histogram.clear_plot()
        self._show_statistics()
        self._select_matrix()
        bins = min(max(2 * math.isqrt(values.size), 8), 64)
        _restart_task(
            self._statistics_runner,
            lambda: (compute_statistics(values), compute_histogram(values, bins)),
            self._set_statistics,
        )

    def _build_index_spin_boxes(self) -> None:
        clear_layout(self._index_layout)
        self.index_spin_boxes = []
        for name, size in zip(
            self._displayed_axis_names, self._selected_values.shape[:-2], strict=False
        ):
            self.index_spin_boxes.append(spin_box := QSpinBox())
            spin_box.setRange(0, max(size - 1, 0))
            spin_box.setAccessibleName(name)
            spin_box.valueChanged.connect(self._select_matrix)
            self._index_layout.addWidget(title := create_label(name[:16], "muted"))
            self._index_layout.addWidget(spin_box)
            for widget in (title, spin_box):
                widget.setVisible(size > 1)

    def _select_matrix(self) -> None:
        values, indices = (
            self._selected_values,
            tuple(spin_box.value() for spin_box in self.index_spin_boxes),
        )
        matrix = self.matrix = np.atleast_2d(values[indices]) if values.size else np.zeros((0, 0))
        self.table.table_model.set_matrix(matrix)
        self._show_axis_names()
        self._heat_map_data = None
        plot_matrix = matrix if matrix.size else np.zeros((1, 1))
        _restart_task(
            self.task_runner, lambda: compute_heat_map_data(plot_matrix), self._set_heat_map_data
        )
        if self._heat_map_data is None and self.heat_map:
            self.heat_map.clear_plot()

    def _show_axis_names(self) -> None:
        names, sizes = self._displayed_axis_names[-2:], self._selected_values.shape[-2:]
        text = " × ".join(f"{size:,}" for size in sizes)
        if any(self._axis_names) and self.tabs.currentIndex() != _LINES_TAB_INDEX:
            axis_pairs = zip(("↓", "→")[-len(names) :], names, strict=False)
            text = "   ".join(f"{arrow} {name}" for arrow, name in axis_pairs)
        self.readout_label.setText(text)

    def _set_heat_map_data(self, heat_map_data: HeatMapData) -> None:
        self._heat_map_data = heat_map_data
        self._draw_plots()

    def _set_statistics(self, result: tuple[WeightStatistics, tuple[Array, Array]]) -> None:
        self.statistics, self._histogram_data = result
        self._show_statistics()
        self._draw_plots()

    def prefer_lines(self, is_signal: bool) -> None:
        """Show the line plot for a signal and the heat map otherwise, unless neither is shown."""
        if self.tabs.currentIndex() in (0, _LINES_TAB_INDEX):
            self.tabs.setCurrentIndex(_LINES_TAB_INDEX if is_signal else 0)

    def _draw_lines(self) -> None:
        if self.line_plot and self.tabs.currentIndex() == _LINES_TAB_INDEX:
            self.line_plot.show_matrix(self.matrix)

    def _draw_plots(self) -> None:
        self._draw_lines()
        if self._heat_map_data and self.heat_map and self.histogram:
            matrix = self.matrix if self.matrix.size else self._heat_map_data.cells
            self.heat_map.has_square_cells = self._displayed_axis_names[-2:] == ["height", "width"]
            self.heat_map.show_matrix(matrix, self._heat_map_data)
            self.heat_map.set_block_count(self._tile_count)
            if self._histogram_data:
                self.histogram.show_counts(*self._histogram_data, self._heat_map_data.levels)

    def _show_statistics(self) -> None:
        stats = self.statistics
        values = (stats.minimum, stats.maximum, stats.mean, stats.std) if stats else (None,) * 4
        for value_label, value in zip(self.statistic_labels.values(), values, strict=True):
            value_label.setText(
                format_number(value, 4) if value is not None else "–" if stats else "…"
            )
        warnings = [f"{stats.nan_count:,} NaN"] if stats and stats.nan_count else []
        warnings += (
            [format_count(stats.infinity_count, "infinite value")]
            if stats and stats.infinity_count
            else []
        )
        self.non_finite_label.setText(f"✕  {' and '.join(warnings)}" if warnings else "")
        self.non_finite_label.setVisible(bool(warnings))

    def _show_readout(self, row_index: int, column_index: int) -> None:
        if row_index < self.matrix.shape[0] and column_index < self.matrix.shape[1]:
            indices = [
                *(index.value() for index in self.index_spin_boxes),
                row_index,
                column_index,
            ][-self._selected_values.ndim :]
            axis_pairs = zip(self._displayed_axis_names[-2:], indices[-2:], strict=False)
            location = (
                ", ".join(f"{name} {index}" for name, index in axis_pairs)
                if self.is_transposed
                else indices
            )
            self.readout_label.setText(
                f"{location} = {format_number(self.matrix[row_index, column_index], 7)}"
            )

    def resizeEvent(self, event: QResizeEvent) -> None:
        statistics_box, has_statistics_tab, layout = (
            self._statistics_box,
            self.tabs.count() > _STATISTICS_TAB_INDEX,
            self.layout(),
        )
        if self.width() < _WIDE_LAYOUT_MIN_PX and not has_statistics_tab:
            statistics_box.setMaximumWidth(_WIDE_LAYOUT_MIN_PX)
            self._pages.addWidget(statistics_box)
            self.tabs.addTab("Statistics")
        elif self.width() >= _WIDE_LAYOUT_MIN_PX and has_statistics_tab and layout:
            self.tabs.removeTab(_STATISTICS_TAB_INDEX)
            self._pages.removeWidget(statistics_box)
            statistics_box.setFixedWidth(_SIDEBAR_WIDTH_PX)
            layout.addWidget(statistics_box)
            statistics_box.show()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.PaletteChange:
            self._draw_plots()


def _restart_task(
    task_runner: TaskRunner, work: Callable[[], Any], on_done: Callable[[Any], None]
) -> None:
    """Cancel the tasks of `task_runner` and run `work` instead."""
    task_runner.cancel_tasks()
    task_runner.run_task("", lambda _: work(), on_done)
