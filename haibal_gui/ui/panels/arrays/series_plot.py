"""Line and scatter plots. Importing this loads pyqtgraph."""

from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike
from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QLabel, QSizePolicy, QWidget

from haibal_gui.core.cost_format import format_cost
from haibal_gui.ui.panels.arrays.downsampling import Array
from haibal_gui.ui.panels.arrays.plots import apply_plot_theme, create_plot
from haibal_gui.ui.widgets import theme

_SERIES_CATEGORIES = (
    *("Core", "Merging", "Pooling", "Recurrent", "Attention"),
    *("Convolution", "Normalization", "Model"),
)
_MAX_THICK_POINT_COUNT = 300  # A wide antialiased pen is slow.
_BLOCK_COUNT = 1000
_MAX_MAGNITUDE = 1e30  # Larger ranges overflow Qt's transform.


class Series(NamedTuple):
    """One line, or one set of points. A series without a name has no legend entry."""

    name: str
    x: ArrayLike
    y: ArrayLike
    colour_index: int = 0
    style: str = "solid"  # "solid", "dashed" or "points".


def get_series_colour(index: int) -> QColor:
    category = _SERIES_CATEGORIES[index % len(_SERIES_CATEGORIES)]
    return theme.get_current_theme().get_category_colour(category)


class SeriesPlot(QWidget):
    """A plot with a title and a legend above it."""

    def __init__(self) -> None:
        super().__init__()
        self.series: Sequence[Series] = ()
        self._axis_options: dict[str, Any] = {}
        self._title, self._legend_label = "", QLabel()
        self._legend_label.setTextFormat(Qt.TextFormat.RichText)
        self._legend_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._plot: Any = create_plot(self, self._legend_label)
        self._plot.setMouseEnabled(False, False)
        self._plot.getAxis("left").setWidth(46)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def show_series(self, title: str, series: Sequence[Series], **axis_options: Any) -> None:
        """Replace the plot's contents. `axis_options` are those of `_limit_axes`."""
        self._title, self.series, self._axis_options = title, series, axis_options
        plot, muted = self._plot, theme.get_current_theme().muted.name()
        apply_plot_theme(plot)
        for item in plot.listDataItems():
            item.deleteLater()
        plot.clear()
        legend = [f'<span style="font-weight: 600">{escape(title)}</span>'] * bool(title)
        for entry in series:
            colour = get_series_colour(entry.colour_index)
            plot.addItem(item := _create_item(entry, colour))
            item.setParent(plot)  # Otherwise a worker thread could garbage-collect it.
            if entry.name:
                marker = {"solid": "━", "dashed": "╍", "points": "●"}[entry.style]
                legend.append(
                    f'<span style="color: {colour.name()}">{marker}</span>&nbsp;'
                    f'<span style="color: {muted}">{escape(entry.name[:32])}</span>'
                )
        self._legend_label.setText("&nbsp;&nbsp;&nbsp;".join(legend))
        plot.getAxis("bottom").setTicks(_build_integer_ticks(series))
        for side in ("left", "bottom"):
            plot.getAxis(side).setStyle(maxTickLevel=1, maxTextLevel=1)
        plot.enableAutoRange()
        self._limit_axes(**axis_options)

    def _limit_axes(self, *, is_fraction: bool = False, x_maximum: float | None = None) -> None:
        """End the y axis at 1 if it `is_fraction`. Show x from 0 to `x_maximum`, if given."""
        self._plot.setLimits(yMax=1.005 if is_fraction else _MAX_MAGNITUDE)
        if x_maximum:
            self._plot.setXRange(0, 1.15 * x_maximum)
            values = (round(x_maximum * index / 3) for index in range(4))
            self._plot.getAxis("bottom").setTicks([[(x, format_cost(x)) for x in values]])

    def show_matrix(self, matrix: Array) -> None:
        """Plot `matrix` along its longer axis, with one line for each of the first channels."""
        channels = matrix.T if len(matrix) >= matrix.shape[1] else matrix
        series = []
        for index, values in enumerate(channels[: len(_SERIES_CATEGORIES)]):
            indices = _find_extreme_indices(values)
            series.append(Series(str(index) * (len(channels) > 1), indices, values[indices], index))
        is_partial = len(series) < len(channels)
        self.show_series(f"First {len(series)} of {len(channels):,}" * is_partial, series)

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.PaletteChange and self.series:
            self.show_series(self._title, self.series, **self._axis_options)


def _find_extreme_indices(values: Array) -> Array:
    """Return the indices to plot: of a long signal, each block's minimum and maximum."""
    if len(values) <= 2 * _BLOCK_COUNT:
        return np.arange(len(values))
    edges = np.linspace(0, len(values), _BLOCK_COUNT + 1).astype(int)
    blocks = ((start, values[start:end]) for start, end in pairwise(edges))
    return np.unique([(start + x.argmin(), start + x.argmax()) for start, x in blocks])


def _create_item(series: Series, colour: QColor) -> Any:
    x, y = (
        np.where(np.abs(values) < _MAX_MAGNITUDE, values, np.nan)
        for values in (np.asarray(series.x, np.float64), np.asarray(series.y, np.float64))
    )
    is_short = len(x) <= _MAX_THICK_POINT_COUNT
    if series.style == "points" or len(x) == 1:
        size = 8 if len(x) < 30 else 4
        return pg.ScatterPlotItem(x, y, pen=None, brush=colour, size=size, antialias=True)
    style = Qt.PenStyle.DashLine if series.style == "dashed" else Qt.PenStyle.SolidLine
    pen = pg.mkPen(colour, width=1.8 if is_short else 1, style=style)
    return pg.PlotCurveItem(x, y, pen=pen, antialias=is_short, connect="finite")


def _build_integer_ticks(series: Sequence[Series]) -> list[list[tuple[int, str]]] | None:
    """Return ticks for a short integer axis, which would otherwise get fractional ones."""
    arrays = [np.asarray(entry.x) for entry in series]
    if not arrays or not all(x.size and x.dtype.kind in "iu" and x.max() <= 12 for x in arrays):
        return None
    return [[(index, str(index)) for index in range(13)]]
