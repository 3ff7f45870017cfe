"""The heat map and the histogram of an array. Importing this loads pyqtgraph."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from numpy.typing import NDArray
from PySide6.QtCore import QPointF, QRectF, Qt, QTimer, Signal
from PySide6.QtGui import QColor, QResizeEvent
from PySide6.QtWidgets import QWidget

from haibal_gui.ui.panels.arrays.downsampling import (
    Array,
    ColourRange,
    HeatMapData,
    downsample_matrix,
)
from haibal_gui.ui.tasks.task_runner import BackgroundTask, TaskRunner
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import create_column, escape_tooltip

_SHADE_COUNT = 255
_MAX_BLOCK_COUNT = 32
_NON_FINITE_RGBA = (0, 200, 60, 255)  # For NaN and infinity. The colour map contains no green.


def _apply_colour_map(values: Array, levels: ColourRange) -> NDArray[np.uint8]:
    """Map `values` to RGBA with a diverging colour map that spans `levels`."""
    colours = theme.get_current_theme()
    stops = np.array([c.getRgb() for c in (colours.accent, colours.stripe, colours.error)])
    ramp = np.linspace(0, 2, _SHADE_COUNT)
    shades = np.stack([np.interp(ramp, range(3), channel) for channel in stops.T], 1)
    table = np.vstack([shades.round(), _NON_FINITE_RGBA]).astype(np.uint8)
    fraction = (np.clip(values, *levels) / levels[1] + 1) / 2
    colour_indices = np.where(
        np.isfinite(values), (fraction * (_SHADE_COUNT - 1)).round(), _SHADE_COUNT
    )
    return np.take(table, colour_indices.astype(np.intp), 0)


def create_plot(parent: QWidget, *header: QWidget) -> Any:
    """Return a plot that fills `parent`, below the `header` widgets."""
    plot = pg.PlotWidget(enableMenu=False)
    # Without a parent, this QObject could be garbage-collected on a worker thread.
    plot.getPlotItem().stateGroup.setParent(plot)
    plot.hideButtons()
    plot.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    parent.setLayout(create_column(*header, plot))
    return plot


def apply_plot_theme(plot: Any) -> None:
    colours = theme.get_current_theme()
    plot.setBackground(colours.panel)
    font = plot.font()
    font.setPointSizeF(max(font.pointSizeF() - 1.5, 7))
    for side in ("left", "bottom"):
        axis = plot.getAxis(side)
        axis.setPen(colours.outline)
        axis.setTextPen(colours.muted)
        axis.setStyle(tickFont=font, tickLength=3, maxTickLevel=0)


class HeatMap(QWidget):
    """A zoomable heat map that resamples the visible region after each pan or zoom."""

    cell_hovered = Signal(int, int)  # The row and the column under the pointer.

    def __init__(self, task_runner: TaskRunner) -> None:
        super().__init__()
        self._task_runner, self._plot = task_runner, create_plot(self)
        self._matrix: Array = np.zeros((1, 1))
        self._cells, self._levels = self._matrix, (-1.0, 1.0)
        self._task: BackgroundTask | None = None
        self._dividers: list[Any] = []
        self.has_square_cells = False  # Whether cells are pixels, which must not be stretched.
        self.image, self._detail_image = (pg.ImageItem(axisOrder="row-major") for _ in range(2))
        self._plot.addItem(self.image)
        self._plot.addItem(self._detail_image)
        self._plot.invertY(True)
        self._plot.getAxis("left").setWidth(42)
        self.setToolTip(
            escape_tooltip(
                "Blue is below 0, red above, green NaN or infinite. Scroll to zoom, drag to pan."
            )
        )
        self._debounce_timer = QTimer(self, singleShot=True, interval=80)
        self._debounce_timer.timeout.connect(self._resample_visible_region)
        self._plot.getViewBox().sigRangeChanged.connect(self._schedule_resampling)
        self._plot.getViewBox().sigResized.connect(self._schedule_resampling)
        self._plot.scene().sigMouseMoved.connect(self._emit_hovered_cell)

    def show_matrix(self, matrix: Array, heat_map_data: HeatMapData) -> None:
        rows, columns = matrix.shape
        is_same_shape = matrix.shape == self._matrix.shape and self.image.image is not None
        self._matrix, (self._cells, self._levels) = matrix, heat_map_data
        apply_plot_theme(self._plot)
        self._detail_image.hide()
        self._draw_cells(self.image, heat_map_data.cells, QRectF(-0.5, -0.5, columns, rows))
        for side, size in (("left", rows), ("bottom", columns)):
            # Avoid fractional ticks on short axes.
            ticks = [[(index, str(index)) for index in range(size)]] if size <= 8 else None
            self._plot.getAxis(side).setTicks(ticks)
        if not is_same_shape:
            x, y = (-0.5, columns - 0.5), (-0.5, rows - 0.5)
            self._plot.setLimits(xMin=x[0], xMax=x[1], minXRange=min(columns, 8))
            self._plot.setLimits(yMin=y[0], yMax=y[1], minYRange=min(rows, 8))
            self._plot.setRange(xRange=x, yRange=y, padding=0)
        self._update_aspect_ratio()
        self._schedule_resampling()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._update_aspect_ratio()

    def _update_aspect_ratio(self) -> None:
        rows, columns = self._matrix.shape
        width, height = self.width() - 42, self.height() - 22  # Without the axes.
        cell = min(width / columns, height / rows)
        x, y = (int(width - cell * columns) // 2, int(height - cell * rows) // 2)
        self.setContentsMargins(
            *((x, y, x, y) if self.has_square_cells and cell > 0 else (0, 0, 0, 0))
        )

    def set_block_count(self, count: int) -> None:
        """Draw dividers between `count` equal column blocks, and number the blocks."""
        while self._dividers:
            self._plot.removeItem(self._dividers.pop())
        if not 1 < count <= _MAX_BLOCK_COUNT:
            return
        width, pen = (
            self._matrix.shape[1] / count,
            pg.mkPen(theme.get_current_theme().panel, width=3),
        )
        self._dividers = [
            pg.InfiniteLine(index * width - 0.5, pen=pen) for index in range(1, count)
        ]
        for divider in self._dividers:
            self._plot.addItem(divider)
        ticks = [((index + 0.5) * width - 0.5, str(index)) for index in range(count)]
        self._plot.getAxis("bottom").setTicks([ticks])

    def clear_plot(self) -> None:
        self.image.hide()
        self._detail_image.hide()

    def _draw_cells(self, item: Any, cells: Array, target_rect: QRectF) -> None:
        item.setImage(_apply_colour_map(cells, self._levels), autoLevels=False)
        item.setRect(target_rect)
        item.show()

    def _schedule_resampling(self) -> None:
        self._debounce_timer.start()

    def _resample_visible_region(self) -> None:
        """Resample the visible region to one cell per pixel. Qt's scaling would drop outliers."""
        matrix = self._matrix
        (left, right), (top, bottom) = (
            (max(int(low + 0.5), 0), int(high + 1.5)) for low, high in self._plot.viewRange()
        )
        visible_region = matrix[top:bottom, left:right]
        if self._task:
            self._task.is_cancelled = True
        view_box = self._plot.getViewBox()
        pixels = max(int(view_box.height()), 1), max(int(view_box.width()), 1)
        if not visible_region.size or not self.image.isVisible():
            self._detail_image.hide()
            return
        target_rect = QRectF(
            left - 0.5, top - 0.5, visible_region.shape[1], visible_region.shape[0]
        )

        source = self._cells if visible_region.size == matrix.size else visible_region

        def done(cells: Array) -> None:
            if matrix is self._matrix and self.image.isVisible():
                self._draw_cells(self._detail_image, cells, target_rect)

        self._task = self._task_runner.run_task(
            "Drawing", lambda _: downsample_matrix(source, pixels), done
        )

    def _emit_hovered_cell(self, position: QPointF) -> None:
        point = self._plot.getViewBox().mapSceneToView(position)
        row, column_index = round(point.y()), round(point.x())
        if 0 <= row < self._matrix.shape[0] and 0 <= column_index < self._matrix.shape[1]:
            self.cell_hovered.emit(row, column_index)


class Histogram(QWidget):
    """A histogram in the heat map's colours, which also serves as its legend."""

    def __init__(self) -> None:
        super().__init__()
        self._plot = create_plot(self)
        self._plot.hideAxis("left")
        self._plot.setMouseEnabled(False, False)
        self.bars: Any = None

    def clear_plot(self) -> None:
        self._plot.clear()

    def show_counts(self, counts: Array, edges: Array, levels: ColourRange) -> None:
        apply_plot_theme(self._plot)
        self._plot.clear()
        shades = _apply_colour_map((edges[:-1] + edges[1:]) / 2, levels).tolist()
        # Bars near 0 would vanish in the background.
        brushes = [
            theme.blend_colours(QColor(*shade), theme.get_current_theme().muted, 0.3)
            for shade in shades
        ]
        # Extreme float32 ranges overflow Qt's transform, so normalize the axis to [0, 1].
        positions = np.linspace(0, 1, len(edges))
        heights = np.where(counts, np.maximum(counts / max(counts.max(), 1), 0.02), 0)
        self.bars = pg.BarGraphItem(
            x0=positions[:-1], x1=positions[1:], height=heights, brushes=brushes, pen=pg.mkPen(None)
        )
        self._plot.addItem(self.bars)
        low, high = float(edges[0]), float(edges[-1])
        ticks = [(0.0, f"{low:.3g}"), (1.0, f"{high:.3g}")]
        if 0.2 < (zero := -low / (high - low)) < 0.8:
            ticks.append((zero, "0"))
        self._plot.getAxis("bottom").setTicks([ticks])
        self._plot.setRange(xRange=(-0.14, 1.14), yRange=(0, 1.03), padding=0)
