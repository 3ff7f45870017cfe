"""The list of a comparison's changes, by section."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QFontMetrics, QPainter
from PySide6.QtWidgets import (
    QListWidget,
    QListWidgetItem,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
)

from haibal_gui.diffing.rows import SYMBOLS, DiffRow, DiffSection
from haibal_gui.ui.canvas.text import get_font
from haibal_gui.ui.panels.diff.drawing import BADGE_PIXELS, paint_badge
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import escape_tooltip

ROW_HEIGHT = 40
_PADDING = 12
_NODE_KINDS = list(SYMBOLS)[:5]


def describe_row(row: DiffRow) -> str:
    """Return the second line of `row`, which names its kind unless the section's title does."""
    return f"{row.kind} · {row.detail}" if row.kind in _NODE_KINDS else row.detail


def paint_row(painter: QPainter, colours: theme.Theme, box: QRectF, row: DiffRow | str) -> None:
    """Draw a change on two lines, or the title of a section."""
    left, top, right = box.left() + _PADDING, box.top(), box.right() - _PADDING
    if isinstance(row, str):
        lines = [(row, get_font(12, True), colours.muted, top + 18)]
    else:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        paint_badge(painter, colours, QPointF(left, top + 4), row.kind)
        left += BADGE_PIXELS + 8
        lines = [
            (row.subject, get_font(13), colours.text, top + 3),
            (describe_row(row), get_font(12), colours.muted, top + 19),
        ]
    for text, font, colour, y in lines:
        painter.setFont(font)
        painter.setPen(colour)
        text = QFontMetrics(font).elidedText(text, Qt.TextElideMode.ElideRight, int(right - left))
        flags = Qt.AlignmentFlag.AlignVCenter | Qt.TextFlag.TextSingleLine
        painter.drawText(QRectF(left, y, right - left + _PADDING, 18), flags, text)


def flatten_sections(sections: list[DiffSection]) -> list[DiffRow | str]:
    """Return the title of each section, followed by its rows."""
    items: list[DiffRow | str] = []
    for title, rows in sections:
        items += [title, *rows]
    return items


class _RowDelegate(QStyledItemDelegate):
    def __init__(self, parent: QListWidget, rows: list[DiffRow | str]) -> None:
        super().__init__(parent)
        self._rows = rows

    def sizeHint(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> QSize:
        return QSize(1, ROW_HEIGHT)

    def paint(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        colours = theme.get_current_theme()
        painter.save()
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, colours.chosen)
            painter.fillRect(option.rect.adjusted(0, 0, 3 - option.rect.width(), 0), colours.accent)
        paint_row(painter, colours, QRectF(option.rect), self._rows[index.row()])
        painter.restore()


class ChangeList(QListWidget):
    """Lists changes under the titles of their sections, which cannot be selected."""

    change_selected = Signal(object)  # A DiffRow.

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[DiffRow | str] = []
        self.setItemDelegate(_RowDelegate(self, self.rows))
        self.setUniformItemSizes(True)
        self.setAccessibleName("Changes")
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.currentRowChanged.connect(self._emit_change)

    def set_sections(self, sections: list[DiffSection]) -> None:
        self.setCurrentRow(-1)  # Otherwise clearing selects the stale rows in turn.
        self.clear()
        self.rows[:] = flatten_sections(sections)
        for row in self.rows:
            text = row if isinstance(row, str) else f"{row.subject}\n{describe_row(row)}"
            item = QListWidgetItem(text, self)
            if isinstance(row, str):
                item.setFlags(Qt.ItemFlag.NoItemFlags)
            else:
                item.setToolTip(escape_tooltip(text))

    def list_change_indexes(self) -> list[int]:
        return [index for index, row in enumerate(self.rows) if not isinstance(row, str)]

    def step_selection(self, step: int) -> None:
        """Select the next change if `step` is 1, or the previous if it is -1. It wraps around."""
        indexes = self.list_change_indexes()[::step]
        following = [index for index in indexes if (index - self.currentRow()) * step > 0]
        if indexes:
            self.setCurrentRow((following or indexes)[0])

    def _emit_change(self, index: int) -> None:
        if index >= 0 and isinstance(row := self.rows[index], DiffRow):
            self.change_selected.emit(row)
