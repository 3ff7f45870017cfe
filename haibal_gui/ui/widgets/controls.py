"""Widgets and layouts shared by the panels. None interprets user text as markup."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from PySide6.QtCore import QEvent, QItemSelectionModel, QModelIndex, QPersistentModelIndex, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence, QWheelEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QBoxLayout,
    QComboBox,
    QHeaderView,
    QLabel,
    QLayout,
    QLineEdit,
    QPushButton,
    QTableView,
    QToolButton,
    QWidget,
)

MARGIN_PIXELS = 10
SPACING_PIXELS = 6
_MEASURED_ROW_COUNT = 40  # Rows sampled to fit a column to its contents.
SEVERITY_SYMBOLS = {"error": "✕", "warning": "▲", "note": "i"}


def create_label(text: str = "", role: str = "", wrap: bool = False) -> QLabel:
    widget = QLabel()
    widget.setTextFormat(Qt.TextFormat.PlainText)
    widget.setText(text)
    widget.setProperty("role", role)
    widget.setWordWrap(wrap)
    if wrap:
        widget.setMinimumWidth(1)  # A long word must not widen its panel.
    return widget


def escape_tooltip(text: str) -> str:
    """Escape plain `text` for a tooltip, which Qt might otherwise interpret as rich text."""
    return text and f'<p style="white-space: pre-wrap">{escape(text[:2000])}</p>'


def escape_mnemonics(text: str) -> str:
    """Escape `text` for a button, tab or menu, where & marks a mnemonic."""
    return text.replace("&", "&&")


def create_button(text: str, action: Callable[[], object], role: str = "") -> QPushButton:
    widget = QPushButton(escape_mnemonics(text))
    widget.setProperty("role", role)
    widget.setAutoDefault(False)
    widget.clicked.connect(lambda: action())
    return widget


def create_close_button(action: Callable[[], object]) -> QToolButton:
    widget = QToolButton()
    widget.setText("✕")
    widget.setToolTip("Close this panel")
    widget.setAccessibleName("Close")
    widget.clicked.connect(lambda: action())
    return widget


def is_on_screen(widget: QWidget) -> bool:
    """Return whether `widget` is on screen.

    `isVisible` is also true for a dock behind another tab.
    """
    return not widget.visibleRegion().isEmpty()


def set_style_property(widget: QWidget, name: str, value: object) -> None:
    """Set the style sheet property `name`, and repolish `widget` if the value changed."""
    if (widget.property(name) or None) != (value or None):
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def create_row(
    *items: QWidget | QLayout | None, margin: int = 0, spacing: int = SPACING_PIXELS
) -> QBoxLayout:
    """Return a horizontal layout of `items`. None adds a stretch."""
    return _create_box_layout(QBoxLayout.Direction.LeftToRight, items, margin, spacing)


def create_column(
    *items: QWidget | QLayout | None, margin: int = 0, spacing: int = SPACING_PIXELS
) -> QBoxLayout:
    return _create_box_layout(QBoxLayout.Direction.TopToBottom, items, margin, spacing)


def _create_box_layout(
    direction: QBoxLayout.Direction,
    items: tuple[QWidget | QLayout | None, ...],
    margin: int,
    spacing: int,
) -> QBoxLayout:
    box = QBoxLayout(direction)
    box.setContentsMargins(margin, margin, margin, margin)
    box.setSpacing(spacing)
    for item in items:
        if item is None:
            box.addStretch()
        elif isinstance(item, QWidget):
            box.addWidget(item)
        else:
            box.addLayout(item)
    return box


def create_container(layout: QLayout, role: str = "") -> QWidget:
    widget = QWidget()
    widget.setProperty("role", role)
    widget.setLayout(layout)
    return widget


def clear_layout(layout: QLayout) -> None:
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()
        elif inner := item.layout():
            clear_layout(inner)
            inner.deleteLater()  # Otherwise a worker thread could garbage-collect it.


def create_search_field(hint: str) -> QLineEdit:
    field = QLineEdit()
    field.setPlaceholderText(hint)
    field.setAccessibleName(hint)
    field.setClearButtonEnabled(True)
    return field


def configure_table(view: QTableView) -> None:
    """Give `view` fixed-height rows and no grid, so its cost is independent of the row count.

    The model must already be set.
    """
    view.setShowGrid(False)
    view.setWordWrap(False)
    view.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
    view.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
    view.setTabKeyNavigation(False)
    rows, columns = view.verticalHeader(), view.horizontalHeader()
    rows.hide()
    rows.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
    rows.setMinimumSectionSize(1)
    rows.setDefaultSectionSize(view.fontMetrics().height() + 5)
    columns.setHighlightSections(False)
    for header in (rows, columns):
        # With a shared selection model, painting a header would visit every selected cell.
        header.setSelectionModel(QItemSelectionModel(view.model(), header))
    columns.setResizeContentsPrecision(_MEASURED_ROW_COUNT)
    columns.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)


def is_history_key(event: QEvent) -> bool:
    keys = (QKeySequence.StandardKey.Undo, QKeySequence.StandardKey.Redo)
    return isinstance(event, QKeyEvent) and any(map(event.matches, keys))


class LiveLineEdit(QLineEdit):
    """Line edit that edits the diagram on each keystroke, and leaves Undo and Redo to the
    window.
    """

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and is_history_key(event):
            event.ignore()
            return True
        return super().event(event)


class CompactComboBox(QComboBox):
    """Combo box that fits narrow panels and ignores the mouse wheel."""

    def __init__(self) -> None:
        super().__init__()
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setMaxVisibleItems(20)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class LazyComboBox(CompactComboBox):
    """Combo box that computes its options on first interaction."""

    def __init__(
        self, get_options: Callable[[], Sequence[tuple[str, Any]]], choose: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._get_options = get_options
        self._values: list[Any] = []
        self._current_text, self._value = "", None
        self.activated.connect(lambda index: choose(self._values[index]) if self._values else None)

    def show_choice(self, text: str, value: Any = None) -> None:
        """Display `text` and discard the options.

        `value` identifies the option if its label differs.
        """
        self._current_text, self._value, self._values = text, value, []
        self.clear()
        self.addItem(text)

    def populate_options(self) -> None:
        if not self._values:
            options = self._get_options()
            self.clear()
            self.addItems([text for text, _ in options])
            self._values = [value for _, value in options]
            self.setPlaceholderText(self._current_text)
            has_value = self._value is not None and self._value in self._values
            self.setCurrentIndex(
                self._values.index(self._value) if has_value else self.findText(self._current_text)
            )

    def showPopup(self) -> None:
        self.populate_options()
        super().showPopup()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        self.populate_options()
        super().keyPressEvent(event)


AnyModelIndex = QModelIndex | QPersistentModelIndex
