"""A read-only Python source view. Only visible lines are highlighted, so long scripts stay fast."""

import keyword
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator

from PySide6.QtCore import QEvent, QMimeData, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QFontDatabase,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPaintEvent,
    QTextBlock,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
    QTextLayout,
)
from PySide6.QtWidgets import QPlainTextEdit, QTextEdit

from haibal_gui.ui.widgets import theme

_QUOTES = '"""'
_TOKENS = re.compile(
    r'(?P<comment>#.*)|(?P<string>""".*?(?:"""|$)|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\')'
    rf"|\b(?:(?P<keyword>{'|'.join(keyword.kwlist)})|(?P<number>\d[\d_.]*(?:e[-+]?\d+)?))\b"
    r"|\b(?P<call>[A-Za-z_]\w*)(?=\()"
)
_BATCH_LINE_COUNT = 3000
_HANDLED_SHORTCUTS = (QKeySequence.StandardKey.Copy, QKeySequence.StandardKey.SelectAll)


def _get_token_colours() -> dict[str, QColor]:
    colours = theme.get_current_theme()
    return {
        "comment": colours.muted,
        "string": colours.good,
        "keyword": theme.blend_colours(
            colours.get_category_colour("Attention"), colours.text, 0.25
        ),
        "number": colours.warning,
        "call": colours.note,
    }


def _count_utf16_units(text: str) -> int:
    """Return the length of `text` in UTF-16 code units, which Qt uses for positions."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _count_common_lines(old: list[str], new: list[str]) -> int:
    """Return the number of leading lines that `old` and `new` have in common."""
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


class CodeView(QPlainTextEdit):
    """A source view with incremental text updates and lazy syntax highlighting."""

    line_clicked = Signal(int)  # All line numbers in this class are 1-based.

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("code")
        self.setAccessibleName("Code")
        self.setReadOnly(True)
        self.setUndoRedoEnabled(False)
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
        self.setStyleSheet(f'QPlainTextEdit {{ font-family: "{font.family()}"; border: none; }}')
        self.document().setDocumentMargin(8)
        self._lines, self._target_lines = [""], [""]
        self._docstring_boundaries: list[int] = []  # The lines that open or close a docstring.
        # A block's highlighting is current if its userState equals this.
        self._highlight_version = 0

    def set_text_incrementally(self, text: str) -> Iterator[None]:
        """Set `text` in batches, replacing only changed lines to keep the scroll position."""
        self._target_lines = text.split("\n")
        while self._lines != self._target_lines:
            self._replace_batch()
            yield
        self._docstring_boundaries = [
            index for index, line in enumerate(self._lines) if line.count(_QUOTES) % 2
        ]
        self.invalidate_highlighting()

    def _replace_batch(self) -> None:
        old, new = self._lines, self._target_lines
        head = min(_count_common_lines(old, new), len(old) - 1, len(new) - 1)
        tail = _count_common_lines(old[:head:-1], new[:head:-1])
        end, new_end = (min(len(lines) - tail, head + _BATCH_LINE_COUNT) for lines in (old, new))
        vertical_offset, horizontal_offset = (
            self.verticalScrollBar().value(),
            self.horizontalScrollBar().value(),
        )
        cursor, last = QTextCursor(self._get_block(head + 1)), self._get_block(end)
        cursor.setPosition(last.position() + last.length() - 1, QTextCursor.MoveMode.KeepAnchor)
        cursor.insertText("\n".join(new[head:new_end]))
        old[head:end] = new[head:new_end]
        self.verticalScrollBar().setValue(
            vertical_offset + (new_end - end) * (vertical_offset >= end)
        )
        self.horizontalScrollBar().setValue(horizontal_offset)

    def invalidate_highlighting(self) -> None:
        self._highlight_version += 1
        self.viewport().update()

    def highlight_lines(self, lines: Collection[int]) -> None:
        highlights, char_format = [], QTextCharFormat()
        char_format.setBackground(theme.get_current_theme().chosen)
        char_format.setProperty(QTextFormat.Property.FullWidthSelection, True)
        for line in lines:
            highlight = QTextEdit.ExtraSelection()
            highlight.cursor, highlight.format = QTextCursor(self._get_block(line)), char_format
            highlights.append(highlight)
        self.setExtraSelections(highlights)

    def get_visible_lines(self) -> range:
        first = self.verticalScrollBar().value() + 1
        return range(first, first + self.viewport().height() // self.fontMetrics().lineSpacing())

    def scroll_to_line(self, line: int) -> None:
        visible_lines = self.get_visible_lines()
        if line not in visible_lines[:-1]:
            self.verticalScrollBar().setValue(line - 1 - len(visible_lines) // 3)

    def _get_block(self, line: int) -> QTextBlock:
        return self.document().findBlockByNumber(line - 1)

    def _highlight_block(self, block: QTextBlock) -> None:
        text, token_colours, ranges = block.text(), _get_token_colours(), []
        spans = [(match.lastgroup or "", *match.span()) for match in _TOKENS.finditer(text)]
        if bisect_left(self._docstring_boundaries, block.blockNumber()) % 2:
            spans = [("string", 0, len(text))]
        for token_type, start, end in spans:
            span, char_format = QTextLayout.FormatRange(), QTextCharFormat()
            char_format.setForeground(token_colours[token_type])
            span.start, span.length = (
                _count_utf16_units(text[:start]),
                _count_utf16_units(text[start:end]),
            )
            span.format = char_format
            ranges.append(span)
        block.setUserState(self._highlight_version)
        block.layout().setFormats(ranges)
        self.document().markContentsDirty(block.position(), block.length())

    def paintEvent(self, event: QPaintEvent) -> None:
        visible_lines = self.get_visible_lines()
        for block in map(self._get_block, range(visible_lines.start, visible_lines.stop + 2)):
            if block.isValid() and block.userState() != self._highlight_version:
                self._highlight_block(block)
        super().paintEvent(event)

    def createMimeDataFromSelection(self) -> QMimeData:
        """Return plain text only. Qt's HTML, Markdown and OpenDocument copies are slow."""
        data = QMimeData()
        data.setText(self.textCursor().selectedText().replace("\N{PARAGRAPH SEPARATOR}", "\n"))
        return data

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        if event.button() == Qt.MouseButton.LeftButton and not self.textCursor().hasSelection():
            block = self.cursorForPosition(event.position().toPoint()).block()
            self.line_clicked.emit(block.blockNumber() + 1)

    def event(self, event: QEvent) -> bool:
        # A read-only editor would pass these shortcuts on to the window's node commands.
        is_handled_key = isinstance(event, QKeyEvent) and any(
            map(event.matches, _HANDLED_SHORTCUTS)
        )
        if is_handled_key and event.type() == QEvent.Type.ShortcutOverride:
            event.accept()
            return True
        return super().event(event)
