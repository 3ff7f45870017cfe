"""The shape panel's table, whose selection is synchronized with the canvas."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import chain

from PySide6.QtCore import QEvent, QItemSelection, QItemSelectionModel, QRect, Qt, QTimer, Signal
from PySide6.QtGui import (
    QContextMenuEvent,
    QFont,
    QFontMetrics,
    QGuiApplication,
    QKeyEvent,
    QKeySequence,
    QPainter,
    QPaintEvent,
    QResizeEvent,
)
from PySide6.QtWidgets import QMenu, QTableView, QWidget

from haibal_gui.backends.report import escape_cell, escape_control_characters
from haibal_gui.core.progress import ProgressCallback, iter_with_progress, scale_progress
from haibal_gui.ui.documents import background_edits
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.documents.shape_rows import (
    COST_LAYOUTS,
    NUMERIC_COLUMNS,
    TENSOR_COLUMNS,
    ShapeRow,
    ShapeRowIndex,
    format_row,
)
from haibal_gui.ui.panels.shape_model import ShapeModel
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.cell_layout import CellSpan, fit_cells
from haibal_gui.ui.widgets.controls import configure_table, escape_tooltip
from haibal_gui.weights.file_analysis import analyze_diagram

_TENSOR_WIDTH_FRACTIONS = (0.21, 0.45, 0.22, 0.12)
_MEASURED_ROW_COUNT = 60
_CELL_PADDING_PX = 4
_MAX_COLUMN_WIDTH_PX = 180
_MIN_TYPE_WIDTH_PX = 70
_MAX_SELECTION_RANGES = 200
_LEFT = int(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
_RIGHT = int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)


class ShapeTable(QTableView):
    """A custom-painted table of each node's tensors or costs."""

    current_row_changed = Signal()  # The current row or its content changed.

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self.setObjectName("shapes")
        self.setAccessibleName("Shapes")
        self._controller, self.table_model = controller, ShapeModel(controller)
        self._is_pushing_selection = self._is_pulling_selection = False
        self._bold_font = QFont(self.font())
        self._bold_font.setWeight(QFont.Weight.DemiBold)
        self.table_model.setParent(self)
        self.setModel(self.table_model)
        configure_table(self)
        header = self.horizontalHeader()
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.setSortIndicatorShown(True)
        header.sectionClicked.connect(self._cycle_sort_order)
        self._header_columns: tuple[str, ...] = TENSOR_COLUMNS
        self._sort_state: tuple[int, int] = (-1, 0)
        self.totals_bar = TotalsBar(self)
        self.selectionModel().selectionChanged.connect(self._push_selection)
        self._search_timer = QTimer(self, singleShot=True, interval=0)
        self._search_timer.timeout.connect(
            lambda: self._update_preserving_position(self.table_model.continue_search)
        )
        controller.graph_reset.connect(
            lambda: self._update_preserving_position(self.table_model.rebuild)
        )
        controller.graph_reset.connect(self._follow_columns)
        controller.graph_changed.connect(self._on_diagram_changed)
        controller.selection_changed.connect(self.pull_selection)

    @property
    def shape_rows(self) -> ShapeRowIndex:
        return self.table_model.shape_rows

    def get_current_row(self) -> ShapeRow | None:
        index = self.currentIndex()
        is_selected = index.isValid() and self.selectionModel().isSelected(index)
        return self.shape_rows.get_row(index.row()) if is_selected else None

    def set_columns(self, columns: tuple[str, ...]) -> None:
        self.table_model.set_columns(columns)
        self._header_columns = self.shape_rows.columns
        self._schedule_search()
        self._sort_state = (-1, 0)
        self.horizontalHeader().setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self._resize_columns()
        self.pull_selection()

    def reload_times(self) -> None:
        """Show or remove the Time column, after the document's profile has changed."""
        if self.shape_rows.columns in COST_LAYOUTS:
            self.set_columns(self.shape_rows.columns)

    def set_filter(self, text: str) -> None:
        self.table_model.set_filter(text)
        self._resize_columns()
        self._schedule_search()
        self.pull_selection()

    def _follow_columns(self) -> None:
        """Reset the header if a rebuild changed the columns, as another document's profile does."""
        if self.shape_rows.columns is not self._header_columns:
            self.set_columns(self.shape_rows.columns)

    def _schedule_search(self) -> None:
        self._search_timer.stop() if self.shape_rows.is_complete else self._search_timer.start()

    def _cycle_sort_order(self, column: int) -> None:
        """Cycle the sort order of `column`. Numeric columns start descending.

        The third click restores file order.
        """
        clicks = self._sort_state[1] + 1 if column == self._sort_state[0] else 1
        descending = (self.shape_rows.columns[column] in NUMERIC_COLUMNS) == (clicks == 1)
        order = Qt.SortOrder.DescendingOrder if descending else Qt.SortOrder.AscendingOrder
        self._sort_state = (column, clicks) if clicks < 3 else (-1, 0)
        self.horizontalHeader().setSortIndicator(self._sort_state[0], order)
        self.table_model.sort(self._sort_state[0], order)
        self.pull_selection()
        self.scrollToTop()

    def _on_diagram_changed(self, update: GraphUpdate) -> None:
        if update.changed_nodes:
            self._update_preserving_position(lambda: self.table_model.apply_update(update))

    def _update_preserving_position(self, change: Callable[[], None]) -> None:
        """Call `change`, then restore the current row and the scroll position."""
        row, scroll = self.currentIndex().row(), self.verticalScrollBar().value()
        node = self.shape_rows.get_nodes_between(row, row)[0] if row >= 0 else ""
        offset = row - self.shape_rows.get_row_range(node).start
        change()
        self._resize_columns()
        self._schedule_search()
        if not self.selectionModel().hasSelection():
            self._select_node_rows(node, offset)
            self.verticalScrollBar().setValue(scroll)
        self.current_row_changed.emit()

    def _select_node_rows(self, previous_node: str = "", offset: int = 0) -> range:
        """Select the rows of the selected nodes, and return those of the first."""
        names = list(self._controller.selection)
        spans = [
            rows
            for name in names[:_MAX_SELECTION_RANGES]
            if (rows := self.shape_rows.get_row_range(name))
        ]
        row_indices = [
            rows[offset if names == [previous_node] and offset < len(rows) else 0] for rows in spans
        ]
        selection, last = QItemSelection(), self.table_model.columnCount() - 1
        for row in row_indices:
            selection.select(
                self.table_model.createIndex(row, 0), self.table_model.createIndex(row, last)
            )
        flags, self._is_pulling_selection = QItemSelectionModel.SelectionFlag, True
        self.setAutoScroll(False)
        self.selectionModel().setCurrentIndex(
            self.table_model.index(row_indices[0] if row_indices else -1, 0), flags.NoUpdate
        )
        self.selectionModel().select(selection, flags.ClearAndSelect)
        self.setAutoScroll(True)
        self._is_pulling_selection = False
        return spans[0] if spans else range(0)

    def pull_selection(self) -> None:
        if not self._is_pushing_selection:
            rows = self._select_node_rows()
            visible_row_count = (
                self.viewport().height() // self.verticalHeader().defaultSectionSize()
            )
            top = self.verticalScrollBar().value()
            if rows and (rows.start < top or rows.stop > top + visible_row_count):
                self.scrollTo(self.table_model.index(rows.start, 0), self.ScrollHint.PositionAtTop)
            self.viewport().update()
            self.current_row_changed.emit()

    def _push_selection(self) -> None:
        """Select on the canvas the nodes whose rows are selected."""
        if self._is_pulling_selection:
            return
        ranges = self.selectionModel().selection()
        spans = (ranges.at(index) for index in range(ranges.count()))
        names = dict.fromkeys(
            n
            for span in spans
            for n in self.shape_rows.get_nodes_between(span.top(), span.bottom())
        )
        self._is_pushing_selection = True
        self._controller.set_selection(names)
        if len(names) == 1:
            self._controller.reveal_requested.emit(next(iter(names)), "")
        self._is_pushing_selection = False
        self.current_row_changed.emit()

    def copy_rows(self, as_table: bool = False) -> None:
        """Copy the selected rows, or all rows. A single node row includes its tensors."""
        controller = self._controller
        controller.edit_queue.wait_for_edits()
        ranges, listing = self.selectionModel().selection(), self.shape_rows
        spans = [ranges.at(index) for index in range(ranges.count())]
        selected_rows: Collection[int] = sorted(
            set[int]().union(*(range(span.top(), span.bottom() + 1) for span in spans))
        )
        if len(selected_rows) == 1 and (row := self.get_current_row()) and row.entry is None:
            selected_rows = listing.get_row_range(row.node)
        selected_rows = selected_rows or range(len(listing))
        diagram, size_overrides, subnet_path = (
            controller.diagram.create_snapshot(),
            controller.analysis.size_overrides,
            controller.document.subnet_path,
        )
        detached_rows = (
            listing.copy_for_analysis(controller.graph_analysis)
            if len(selected_rows) > background_edits.MAX_SYNC_NODE_COUNT
            else None
        )

        def work(progress: ProgressCallback) -> str:
            source = listing
            if detached_rows:
                analysis = analyze_diagram(diagram, size_overrides, scale_progress(progress, 0, 0))
                source = detached_rows.copy_for_analysis(
                    analysis.get_graph_analysis(subnet_path) or analysis.top
                )
            return _format_rows(source, iter_with_progress(selected_rows, progress), as_table)

        clipboard = QGuiApplication.clipboard()
        controller.edit_queue.run_in_order(
            "Copying", len(selected_rows), work, clipboard.setText, controller.status_message.emit
        )

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and isinstance(event, QKeyEvent):
            keys = QKeySequence.StandardKey
            event.setAccepted(event.matches(keys.Copy) or event.matches(keys.SelectAll))
            return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        self.copy_rows() if event.matches(QKeySequence.StandardKey.Copy) else super().keyPressEvent(
            event
        )

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        menu.addAction("Copy", lambda: self.copy_rows())
        menu.addAction("Copy as Table", lambda: self.copy_rows(as_table=True))
        menu.addAction("Select All", self.selectAll)
        menu.popup(event.globalPos())

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            self._resize_columns()

    def _resize_columns(self) -> None:
        columns, available_width = self.shape_rows.columns, self.viewport().width()
        self.totals_bar.setVisible(columns is not TENSOR_COLUMNS)
        self.totals_bar.update()
        if columns is TENSOR_COLUMNS:
            widths = [int(available_width * fraction) for fraction in _TENSOR_WIDTH_FRACTIONS]
            heading_width = self.fontMetrics().horizontalAdvance(columns[3]) + 3 * _CELL_PADDING_PX
            widths[3] = max(widths[3], heading_width)
            widths[1] = available_width - widths[0] - sum(widths[2:])
        else:
            widths = self._measure_columns()
            spare_width = available_width - sum(widths)
            if columns in COST_LAYOUTS:  # It scrolls horizontally if the numbers do not fit.
                widths[0] += max(spare_width, 0)
            else:  # The type gets the width that the name leaves.
                type_width = widths[1] + spare_width
                if type_width < min(widths[1], _MIN_TYPE_WIDTH_PX):
                    widths[:2] = widths[0] + type_width, 0
                else:
                    widths[1] = type_width
        for column, width in enumerate(widths):
            self.setColumnHidden(column, width == 0 and columns[column] == "Type")
            self.setColumnWidth(column, width)

    def _measure_columns(self) -> list[int]:
        """Return the width that each column needs for its heading, first rows and total."""
        index = self.shape_rows
        rows = map(index.get_row, range(min(len(index), _MEASURED_ROW_COUNT)))
        text_rows = [index.columns, *(row.display_cells for row in rows)]
        measure = cache(self.fontMetrics().horizontalAdvance)
        measure_bold = QFontMetrics(self._bold_font).horizontalAdvance
        return [
            min(max(measure_bold(total), *map(measure, texts)), _MAX_COLUMN_WIDTH_PX)
            + 3 * _CELL_PADDING_PX
            for total, *texts in zip(index.get_total_row().display_cells, *text_rows, strict=True)
        ]

    def paintEvent(self, event: QPaintEvent) -> None:
        """Paint the rows directly. Qt's delegate queries seven roles per cell, which is slow."""
        model, height = self.table_model, self.rowHeight(0) or 1
        first = max(self.rowAt(0), 0)
        last = min(first + self.viewport().height() // height + 2, model.rowCount())
        with QPainter(self.viewport()) as painter:
            for index in range(first, last):
                row_rect = QRect(
                    0, self.rowViewportPosition(index), self.viewport().width(), height
                )
                is_selected = self.selectionModel().isSelected(model.index(index, 0))
                self.paint_row(painter, self.shape_rows.get_row(index), row_rect, is_selected)

    def paint_row(
        self, painter: QPainter, row: ShapeRow, row_rect: QRect, is_selected: bool
    ) -> None:
        colours, columns = theme.get_current_theme(), self.shape_rows.columns
        is_header_row = columns is TENSOR_COLUMNS and row.entry is None
        is_selected = is_selected or (row.entry is None and row.node in self._controller.selection)
        if is_selected or is_header_row:
            painter.fillRect(row_rect, colours.chosen if is_selected else colours.stripe)
        is_muted = row.entry is not None and row.entry.role == "input"
        for column, (text, font, span) in zip(columns, self.lay_out_row(row), strict=True):
            if not text:
                continue
            colour = colours.muted if is_muted or column in ("Formula", "Type") else colours.text
            is_error = column in ("Shape", "Output") and text == "error"
            painter.setFont(font)
            painter.setPen(colours.error if is_error else colour)
            cell_rect = QRect(span.left, row_rect.y(), span.width, row_rect.height())
            painter.drawText(cell_rect, _RIGHT if column in NUMERIC_COLUMNS else _LEFT, text)

    def lay_out_row(self, row: ShapeRow) -> list[tuple[str, QFont, CellSpan]]:
        """Return each cell's text, font and span. Text is elided only if the whole row is full."""
        columns, header = self.shape_rows.columns, self.horizontalHeader()
        texts = [text[:200].replace("\n", " ") for text in row.display_cells]
        if self.isColumnHidden(1):  # Of the type, only the repeat count remains.
            texts[:2] = texts[0] + "".join(re.findall(r" ×\d+$", texts[1])), ""
        fonts = [self.font() if row.node else self._bold_font] * len(texts)
        if columns is TENSOR_COLUMNS and row.entry is None:
            fonts[0] = self._bold_font
        metrics, cells = [QFontMetrics(font) for font in fonts], []
        for index, text in enumerate(texts):
            width = metrics[index].horizontalAdvance(text) + 1 if text else 0
            left = header.sectionViewportPosition(index) + _CELL_PADDING_PX
            if columns[index] in NUMERIC_COLUMNS:
                left += header.sectionSize(index) - 2 * _CELL_PADDING_PX - width
            cells.append(CellSpan(left, width))
        margin = _CELL_PADDING_PX + 6 * (row.entry is not None)
        row_span = CellSpan(margin - header.offset(), header.length() - margin - _CELL_PADDING_PX)
        spans = fit_cells(cells, row_span, (0, 3, 5) if columns in COST_LAYOUTS else (1, 0, 2))
        for index, span in enumerate(spans):
            if span.width < cells[index].width:
                # The end of a name or a type has the weight's name or the repeat count.
                is_formula = index == 1 and row.entry is not None
                mode = Qt.TextElideMode.ElideRight if is_formula else Qt.TextElideMode.ElideMiddle
                texts[index] = metrics[index].elidedText(texts[index], mode, span.width)
        return list(zip(texts, fonts, spans, strict=True))


class TotalsBar(QWidget):
    """The totals row, which stays below `table` while that scrolls."""

    def __init__(self, table: ShapeTable) -> None:
        super().__init__(table)
        self._table = table
        self.setAccessibleName("Totals")
        self.setFixedHeight(table.verticalHeader().defaultSectionSize() + 6)
        self.hide()
        table.horizontalScrollBar().valueChanged.connect(lambda: self.update())
        table.horizontalHeader().sectionResized.connect(lambda: self.update())

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ToolTip:
            index = self._table.shape_rows
            cells = zip(index.columns[1:], index.get_total_row().cells[1:], strict=True)
            self.setToolTip(escape_tooltip("\n".join(f"{c}: {text}" for c, text in cells if text)))
        return super().event(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        colours = theme.get_current_theme()
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.stripe)
            painter.fillRect(0, 0, self.width(), 1, colours.border)
            self._table.paint_row(
                painter, self._table.shape_rows.get_total_row(), self.rect(), False
            )


def _format_rows(listing: ShapeRowIndex, selected_rows: Iterable[int], as_table: bool) -> str:
    rows = map(listing.get_row, selected_rows)
    if as_table or listing.columns is not TENSOR_COLUMNS:
        cells = chain([listing.columns], (row.cells for row in rows))
        return "\n".join(
            "\t".join(str(escape_cell(escape_control_characters(cell))) for cell in row)
            for row in cells
        )
    return "\n".join(str(escape_cell(escape_control_characters(format_row(row)))) for row in rows)
