"""Help on the layer that is selected, on the canvas or in the palette."""

from PySide6.QtCore import QSize
from PySide6.QtGui import QShowEvent, QTextDocument, QTextTable, QTextTableFormat
from PySide6.QtWidgets import QTextBrowser

from haibal_gui.core.layer.base import Layer
from haibal_gui.editing.layer_reference import format_layer_help
from haibal_gui.ui.widgets import theme

_PLACEHOLDER_TEXT = "Select a layer, on the canvas or in the palette, to see its documentation."


class HelpPanel(QTextBrowser):
    """Shows the reference page of one layer class."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("help")
        self._layer_class: type[Layer] | None = None

    def sizeHint(self) -> QSize:
        return QSize(600, 240)

    def show_layer(self, layer_class: type[Layer] | None) -> None:
        if layer_class is not None and layer_class is not self._layer_class:
            self._layer_class = layer_class
            self._render_page()

    def showEvent(self, event: QShowEvent) -> None:
        self._render_page()

    def _render_page(self) -> None:
        if self.isVisible():
            show_markdown(
                self,
                format_layer_help(self._layer_class, 3) if self._layer_class else _PLACEHOLDER_TEXT,
            )


def show_markdown(browser: QTextBrowser, text: str) -> None:
    """Render the Markdown `text` in `browser`, with HTML and links disabled."""
    features, document = QTextDocument.MarkdownFeature, browser.document()
    browser.setOpenLinks(False)
    document.setDocumentMargin(10)
    document.setMarkdown(text, features.MarkdownDialectGitHub | features.MarkdownNoHTML)
    for frame in document.rootFrame().childFrames():
        if isinstance(frame, QTextTable):
            table_format = frame.format()
            table_format.setBorderBrush(theme.get_current_theme().border)
            table_format.setBorderStyle(QTextTableFormat.BorderStyle.BorderStyle_Solid)
            table_format.setCellPadding(3)
            table_format.setTopMargin(6)
            table_format.setBottomMargin(6)
            frame.setFormat(table_format)
