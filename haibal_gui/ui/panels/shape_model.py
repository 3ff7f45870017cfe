"""The Qt table model over the shape panel's rows."""

from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt

from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.documents.shape_rows import (
    COST_COLUMNS,
    COST_LAYOUTS,
    NUMERIC_COLUMNS,
    PROFILE_COLUMNS,
    TENSOR_COLUMNS,
    UNSORTED,
    ShapeRowIndex,
    format_row,
)
from haibal_gui.ui.widgets.controls import AnyModelIndex, escape_tooltip

_Role = Qt.ItemDataRole
_DISPLAY, _ALIGNMENT, _TOOLTIP = map(
    int, (_Role.DisplayRole, _Role.TextAlignmentRole, _Role.ToolTipRole)
)
_RIGHT = int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
_ROOT = QModelIndex()


class ShapeModel(QAbstractTableModel):
    """Adapts the current document's rows to Qt, and caches them when the tab changes."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller = controller
        self._filter_words: tuple[str, ...] = ()
        self._document: Document | None = None
        self._load_rows(TENSOR_COLUMNS, UNSORTED)

    def set_columns(self, columns: tuple[str, ...]) -> None:
        self._load_rows(columns, UNSORTED)

    def set_filter(self, text: str) -> None:
        self._filter_words = tuple(text.lower().split())
        self.rebuild()

    def rebuild(self) -> None:
        self._load_rows(self.shape_rows.columns, self.shape_rows.sorting)

    def _load_rows(self, columns: tuple[str, ...], sorting: tuple[int, bool]) -> None:
        document = self._controller.document
        node_seconds = None
        if columns in COST_LAYOUTS:
            layout = PROFILE_COLUMNS if document.profile else COST_COLUMNS
            columns, sorting = layout, sorting if layout is columns else UNSORTED
            if document.profile:
                seconds, path = document.profile.seconds, document.subnet_path
                node_seconds = {
                    x: seconds.get((*path, x), 0) for x in document.graph_analysis.results
                }
        query = document.graph_analysis, columns, self._filter_words, sorting
        cached_rows, document.shape_rows = document.shape_rows, None
        if self._document and self._document is not document:
            self._document.shape_rows = self.shape_rows
        self._document = document
        self.beginResetModel()
        self.shape_rows: ShapeRowIndex = (
            cached_rows
            if cached_rows is not None and cached_rows.query == query and not node_seconds
            else ShapeRowIndex(*query, node_seconds)
        )
        self.endResetModel()

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self.shape_rows.set_sorting(column, order == Qt.SortOrder.DescendingOrder)
        self._notify_views()

    def apply_update(self, update: GraphUpdate) -> None:
        self.shape_rows.update_nodes(update.changed_nodes)
        self._notify_views()

    def continue_search(self) -> None:
        self.shape_rows.advance_search()
        self._notify_views()

    def _notify_views(self) -> None:
        if self.shape_rows.needs_reindex:
            self.beginResetModel()
            self.shape_rows.reindex_rows()
            self.endResetModel()
        elif len(self.shape_rows):
            last_index = self.index(self.rowCount() - 1, self.columnCount() - 1)
            self.dataChanged.emit(self.index(0, 0), last_index)

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.shape_rows)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.shape_rows.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _DISPLAY) -> Any:
        if role not in (_DISPLAY, _ALIGNMENT) or orientation != Qt.Orientation.Horizontal:
            return None
        columns = self.shape_rows.columns
        name = columns[section] if section < len(columns) else ""
        return name if role == _DISPLAY else _RIGHT if name in NUMERIC_COLUMNS else None

    def data(self, index: AnyModelIndex, role: int = _DISPLAY) -> Any:
        if role not in (_DISPLAY, _TOOLTIP) or not index.isValid():
            return None
        row = self.shape_rows.get_row(index.row())
        return (
            row.display_cells[index.column()]
            if role == _DISPLAY
            else escape_tooltip(format_row(row))
        )
