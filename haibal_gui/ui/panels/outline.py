"""The Outline: the hierarchy of layers and subnets, with parameters and MACs."""

from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPointF, QRect, Qt
from PySide6.QtGui import QFont, QKeyEvent, QMouseEvent, QPainter, QPen, QShowEvent
from PySide6.QtWidgets import QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from haibal_gui.analysis.hierarchy import HierarchyRow, find_row_path, iter_hierarchy
from haibal_gui.backends.report import format_quantity
from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import AnyModelIndex, configure_table, escape_tooltip

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_COLUMNS = ("Layer", "Params", "MACs")
_INDENT_PX, _ARROW_WIDTH_PX = 12, 18
_RIGHT = int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)


class OutlineModel(QAbstractTableModel):
    """The visible rows of the hierarchy. A flat table, as QTreeView queries every row."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller = controller
        self.rows: list[HierarchyRow] = []
        self.row_indices: dict[NodePath, int] = {}
        self._expanded_by_document: dict[str, set[NodePath]] = {}

    @property
    def expanded_paths(self) -> set[NodePath]:
        return self._expanded_by_document.setdefault(self._controller.document.document_id, set())

    def set_rows(self, rows: list[HierarchyRow]) -> None:
        self.beginResetModel()
        self.rows, self.row_indices = rows, {row.path: index for index, row in enumerate(rows)}
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(_COLUMNS)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        if orientation != Qt.Orientation.Horizontal:
            return None
        if role == _Role.TextAlignmentRole and section:
            return _RIGHT
        return _COLUMNS[section] if role == _Role.DisplayRole else None

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        if role == _Role.TextAlignmentRole:
            return _RIGHT
        if role not in (_Role.DisplayRole, _Role.ToolTipRole):
            return None
        row = self.rows[index.row()]
        cost = row.compute_cost()
        if role == _Role.ToolTipRole:
            return escape_tooltip(
                f"{format_path(row.path)}  {row.type_label}\n"
                f"{cost.parameters:,} parameters, {format_quantity(cost.macs)} MACs"
                + f" in {row.multiplier:,} repeats"
                * (row.multiplier > 1)
            )
        if index.column() == 0:
            return row.label
        metric = cost.parameters if index.column() == 1 else cost.macs
        return "" if metric == 0 else format_cost(metric)


class _NameDelegate(QStyledItemDelegate):
    """Paints a row's indent, disclosure arrow, name and type."""

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyModelIndex) -> None:
        view, colours = self.parent(), theme.get_current_theme()
        assert isinstance(view, OutlineView)
        row, rect = view.table_model.rows[index.row()], view.visualRect(index)
        painter.save()
        if view.selectionModel().isSelected(index):
            painter.fillRect(rect, colours.chosen)
        rect.setLeft(rect.left() + row.depth * _INDENT_PX)
        if row.has_children:
            self._paint_arrow(painter, rect, row.path in view.table_model.expanded_paths)
        rect.setLeft(rect.left() + _ARROW_WIDTH_PX)
        name_font = QFont(view.font())
        name_font.setWeight(QFont.Weight.DemiBold if row.has_children else QFont.Weight.Normal)
        # The left of the type is elided, because its right has the repeat count.
        type_elide = (
            Qt.TextElideMode.ElideLeft if "×" in row.type_label else Qt.TextElideMode.ElideRight
        )
        for text, font, colour, elide in (
            (row.label, name_font, colours.text, Qt.TextElideMode.ElideMiddle),
            (row.type_label, view.font(), colours.muted, type_elide),
        ):
            painter.setFont(font)
            painter.setPen(colour)
            metrics = painter.fontMetrics()
            if rect.width() > 2 * metrics.height():
                text = metrics.elidedText(text[:200].replace("\n", " "), elide, rect.width())
                painter.drawText(rect, Qt.AlignmentFlag.AlignVCenter, text)
                rect.setLeft(rect.left() + metrics.horizontalAdvance(text) + 8)
        painter.restore()

    def _paint_arrow(self, painter: QPainter, rect: QRect, is_expanded: bool) -> None:
        centre = QPointF(rect.left() + _ARROW_WIDTH_PX / 2, rect.center().y() + 1)
        offsets = ((-4, -2), (0, 2), (4, -2)) if is_expanded else ((-2, -4), (2, 0), (-2, 4))
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(theme.get_current_theme().muted, 1.5))
        painter.drawPolyline([centre + QPointF(*offset) for offset in offsets])


class OutlineView(QTableView):
    """The whole model's hierarchy. Its selection and the canvas's follow each other."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self.setObjectName("outline")
        self.setAccessibleName("Outline")
        self._controller, self.table_model = controller, OutlineModel(controller)
        self._is_stale, self._is_syncing = True, False
        self.table_model.setParent(self)
        self.setModel(self.table_model)
        configure_table(self)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setItemDelegateForColumn(0, _NameDelegate(self))
        self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.selectionModel().selectionChanged.connect(self._reveal_selected_row)
        controller.graph_reset.connect(self._invalidate_rows)
        controller.graph_changed.connect(self._on_diagram_changed)
        controller.selection_changed.connect(self._follow_selection)

    @property
    def selected_row(self) -> HierarchyRow | None:
        indices = self.selectionModel().selectedRows()
        return self.table_model.rows[indices[0].row()] if indices else None

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._follow_selection()

    def _on_diagram_changed(self, update: GraphUpdate) -> None:
        if update.changed_nodes or update.is_node_list_changed:
            self._invalidate_rows()

    def _invalidate_rows(self) -> None:
        # Entering a subnet changes no row.
        if not self._is_syncing:
            self._is_stale = True
            self._follow_selection() if self.isVisible() else self.table_model.set_rows([])

    def _rebuild_rows(self) -> None:
        model, scroll_offset = self.table_model, self.verticalScrollBar().value()
        top = self._controller.analysis.top
        model.set_rows(list(iter_hierarchy(top, model.expanded_paths.__contains__)))
        self._is_stale = False
        self.updateGeometries()
        self.verticalScrollBar().setValue(scroll_offset)
        for column in (1, 2):
            width = (
                max(self.sizeHintForColumn(column), self.fontMetrics().horizontalAdvance("Params"))
                + 12
            )
            self.setColumnWidth(column, min(width, self.width() * 2 // 5))

    def _follow_selection(self) -> None:
        """Select the row of the selected node or of the open subnet, and expand its ancestors."""
        if self._is_syncing or not self.isVisible():
            return
        controller, model = self._controller, self.table_model
        path = (*controller.document.subnet_path, *list(controller.selection)[-1:])
        path = find_row_path(controller.analysis.top, path)
        ancestors = {path[:depth] for depth in range(1, len(path) + (not controller.selection))}
        if self._is_stale or not ancestors <= model.expanded_paths:
            model.expanded_paths.update(ancestors)
            self._rebuild_rows()
        while path and path not in model.row_indices:  # A subnet's ports have no rows.
            path = path[:-1]
        self._select_path(path)

    def _select_path(self, path: NodePath) -> None:
        self._is_syncing = True
        if (index := self.table_model.row_indices.get(path)) is None:
            self.clearSelection()
        else:
            self.setCurrentIndex(self.table_model.index(index, 0))
            self.selectRow(index)
        self._is_syncing = False

    def _reveal_selected_row(self) -> None:
        if self._is_syncing or (row := self.selected_row) is None:
            return
        controller = self._controller
        controller.edit_queue.wait_for_edits()
        if row is not self.selected_row:  # A pending edit has replaced the rows.
            return
        self._is_syncing = True
        subnet_path = controller.document.subnet_path
        if row.repeats:
            controller.enter_subnet(row.path)
        elif find_row_path(controller.analysis.top, subnet_path) == row.path[:-1]:
            controller.reveal_node((*subnet_path, row.path[-1]))  # Keeps the open repeat.
        else:
            controller.reveal_node(row.path)
        self._is_syncing = False

    def set_expanded(self, row: HierarchyRow, is_expanded: bool) -> None:
        paths, selected_row = self.table_model.expanded_paths, self.selected_row
        paths.add(row.path) if is_expanded else paths.discard(row.path)
        self._rebuild_rows()
        self.setAutoScroll(False)
        self._select_path(selected_row.path if selected_row else ())
        self.setAutoScroll(True)

    def _toggle_row_at(self, event: QMouseEvent, requires_arrow: bool) -> bool:
        if (index := self.rowAt(int(event.position().y()))) < 0:
            return False
        row = self.table_model.rows[index]
        is_on_arrow = 0 <= event.position().x() - row.depth * _INDENT_PX < _ARROW_WIDTH_PX
        if not row.has_children or (requires_arrow and not is_on_arrow):
            return False
        self.set_expanded(row, row.path not in self.table_model.expanded_paths)
        return True

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if not self._toggle_row_at(event, requires_arrow=True):
            super().mousePressEvent(event)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._toggle_row_at(event, requires_arrow=False)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        row, model = self.selected_row, self.table_model
        if row is None or event.key() not in (Qt.Key.Key_Left, Qt.Key.Key_Right):
            super().keyPressEvent(event)
        elif row.has_children and (
            event.key() == Qt.Key.Key_Right or row.path in model.expanded_paths
        ):
            self.set_expanded(row, event.key() == Qt.Key.Key_Right)
        elif event.key() == Qt.Key.Key_Left and row.depth:
            ancestors = (row.path[:depth] for depth in range(len(row.path) - 1, 0, -1))
            self.selectRow(next(model.row_indices[p] for p in ancestors if p in model.row_indices))
