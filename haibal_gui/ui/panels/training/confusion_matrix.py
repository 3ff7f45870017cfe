"""A confusion matrix as a table with shaded cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PySide6.QtCore import QAbstractTableModel, QModelIndex, QObject, Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QHeaderView, QTableView

from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import AnyModelIndex, escape_tooltip

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_CELL_WIDTH_RANGE_PX, _CELL_HEIGHT_RANGE_PX = (24, 84), (16, 44)


class ConfusionModel(QAbstractTableModel):
    """Rows are actual classes, and columns are predicted classes."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.counts: Array = np.zeros((0, 0), np.int64)
        self._class_names: Sequence[str] = ()

    def set_counts(self, counts: Array, class_names: Sequence[str]) -> None:
        self.beginResetModel()
        self.counts, self._class_names = counts, class_names
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.counts)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return self.rowCount(parent)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        is_title = role == _Role.DisplayRole and section < len(self._class_names)
        return self._class_names[section][:14] if is_title else None

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        actual, predicted = index.row(), index.column()
        count, colours = int(self.counts[actual, predicted]), theme.get_current_theme()
        if role == _Role.DisplayRole:
            return f"{count:,}" if count else "·"
        if role == _Role.TextAlignmentRole:
            return Qt.AlignmentFlag.AlignCenter
        if role == _Role.ForegroundRole and not count:
            return colours.faint
        if role == _Role.BackgroundRole and count:
            fraction = 0.2 + 0.25 * count / self.counts[actual].sum()
            tint = colours.good if actual == predicted else colours.error
            return theme.blend_colours(colours.panel, tint, fraction)
        if role == _Role.ToolTipRole:
            names = self._class_names
            return escape_tooltip(f"{count:,} of {names[actual]} predicted as {names[predicted]}")
        return None


class ConfusionTable(QTableView):
    """Its cells fill the available space, within limits."""

    def __init__(self) -> None:
        super().__init__()
        self.table_model = ConfusionModel(self)
        self.setModel(self.table_model)
        self.setAccessibleName("Confusion matrix")
        self.setObjectName("confusion")
        self.setShowGrid(False)
        self.setCornerButtonEnabled(False)
        self.setTabKeyNavigation(False)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        for header in (self.horizontalHeader(), self.verticalHeader()):
            header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
            header.setSectionsClickable(False)
            header.setMinimumSectionSize(1)
        self.table_model.modelReset.connect(self._fit_cells)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_cells()

    def _fit_cells(self) -> None:
        count, size = max(self.table_model.rowCount(), 1), self.maximumViewportSize()
        for header, length, (minimum, maximum) in (
            (self.horizontalHeader(), size.width(), _CELL_WIDTH_RANGE_PX),
            (self.verticalHeader(), size.height(), _CELL_HEIGHT_RANGE_PX),
        ):
            header.setDefaultSectionSize(min(max(length // count, minimum), maximum))
