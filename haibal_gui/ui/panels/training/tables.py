"""A read-only table of text, for the pages of the Train panel."""

from collections.abc import Sequence
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QObject, Qt
from PySide6.QtWidgets import QHeaderView, QTableView

from haibal_gui.ui.widgets.controls import AnyModelIndex, configure_table, escape_tooltip

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


class TextTableModel(QAbstractTableModel):
    """Rows of text. Columns after the first `text_column_count` are numbers."""

    def __init__(self, parent: QObject, text_column_count: int) -> None:
        super().__init__(parent)
        self.headers: Sequence[str] = ()
        self.rows: Sequence[Sequence[str]] = ()
        self._text_column_count = text_column_count

    def set_rows(self, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.beginResetModel()
        self.headers, self.rows = headers, rows
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.headers)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        if orientation == Qt.Orientation.Horizontal and section < len(self.headers):
            return self._get_cell_data(self.headers[section], section, role)
        return None

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        return self._get_cell_data(self.rows[index.row()][index.column()], index.column(), role)

    def _get_cell_data(self, text: str, column: int, role: int) -> Any:
        if role == _Role.TextAlignmentRole and column >= self._text_column_count:
            return _RIGHT
        if role == _Role.ToolTipRole:
            return escape_tooltip(text)
        return text if role == _Role.DisplayRole else None


class TextTable(QTableView):
    """A table whose columns fit their contents."""

    def __init__(self, name: str, text_column_count: int = 1) -> None:
        super().__init__()
        self.table_model = TextTableModel(self, text_column_count)
        self.setAccessibleName(name)
        self.setModel(self.table_model)
        configure_table(self)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setSelectionMode(QTableView.SelectionMode.NoSelection)
        self.horizontalHeader().setMaximumSectionSize(190)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
