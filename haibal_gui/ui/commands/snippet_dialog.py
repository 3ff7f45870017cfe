"""The snippet preview dialog, from which a snippet is dragged, copied or saved."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from PySide6.QtCore import QBuffer, QMimeData, QSize, Qt
from PySide6.QtGui import QDrag, QImage, QImageReader, QMouseEvent, QPixmap
from PySide6.QtWidgets import QDialog, QLabel

from haibal_gui.ui import library
from haibal_gui.ui.commands.snippet_mime import build_snippet_mime_data, sanitize_file_stem
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets.controls import create_button, create_column, create_label, create_row

_MAX_PREVIEW_SIZE = QSize(760, 420)


class SnippetCommands(Protocol):
    """The handlers of the dialog's buttons."""

    def add_snippet_to_library(self, png: bytes, /) -> None: ...
    def copy_snippet(self, png: bytes, image: QImage, /) -> None: ...
    def save_snippet(self) -> None: ...


def decode_png(png: bytes) -> QImage:
    """Decode `png`. Call this on a worker thread, because large images are slow."""
    buffer = QBuffer()
    buffer.setData(png)
    return QImageReader(buffer).read()


def _scale_to_preview(image: QImage, ratio: float) -> QImage:
    max_size = (_MAX_PREVIEW_SIZE * ratio).boundedTo(image.size())
    size = image.size().scaled(max_size, Qt.AspectRatioMode.KeepAspectRatio).expandedTo(QSize(1, 1))
    scaled_image = image.scaled(size, mode=Qt.TransformationMode.SmoothTransformation)
    scaled_image.setDevicePixelRatio(ratio)
    return scaled_image


class SnippetPreview(QLabel):
    """A scaled-down snippet image that is a drag source."""

    def __init__(self, png: bytes, image: QImage, name: str, ratio: float) -> None:
        super().__init__()
        self._png, self._image, self._name = png, image, name
        self.setPixmap(QPixmap.fromImage(_scale_to_preview(image, ratio)))
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.setCursor(Qt.CursorShape.OpenHandCursor)

    def build_drag_data(self) -> QMimeData:
        """Return the drag's MIME data, with a file that outlives the drop for other programs."""
        file = library.get_data_path("dragged") / f"{sanitize_file_stem(self._name)}.png"
        library.create_directory(file.parent)
        with suppress(OSError):  # Fall back to dragging only the image data.
            file.write_bytes(self._png)
            return build_snippet_mime_data(self._png, self._image, file)
        return build_snippet_mime_data(self._png, self._image)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            drag = QDrag(self)
            drag.setMimeData(self.build_drag_data())
            drag.setPixmap(
                self.pixmap().scaledToWidth(200, Qt.TransformationMode.SmoothTransformation)
            )
            drag.exec(Qt.DropAction.CopyAction)


class SnippetDialog(QDialog):
    def __init__(
        self, window: WindowContext, transfer: SnippetCommands, png: bytes, image: QImage
    ) -> None:
        super().__init__(window)
        self.setObjectName("snippet")
        self.setWindowTitle("Snippet")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.preview = SnippetPreview(
            png, image, window.editor.document.name, window.devicePixelRatioF()
        )
        description = (
            "This image embeds the diagram. Drag it to a file manager, a message or another canvas."
        )
        buttons = create_row(
            create_button(
                "Keep in My Snippets…",
                partial(self._accept_and_run, partial(transfer.add_snippet_to_library, png)),
            ),
            None,
            create_button("Close", self.reject),
            create_button(
                "Copy", partial(self._accept_and_run, partial(transfer.copy_snippet, png, image))
            ),
            create_button("Save…", partial(self._accept_and_run, transfer.save_snippet), "primary"),
        )
        self.setLayout(
            create_column(
                self.preview,
                create_label(description, "muted", wrap=True),
                buttons,
                margin=14,
                spacing=10,
            )
        )
        self.setMinimumWidth(480)

    def _accept_and_run(self, action: Callable[[], None]) -> None:
        self.accept()
        action()
