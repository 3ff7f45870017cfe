"""The Hugging Face commands: open a repository, and download its weights."""

import re
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QDialog, QDialogButtonBox, QLineEdit

from haibal_gui.core.progress import ProgressCallback
from haibal_gui.importers.transformers import hub
from haibal_gui.model.diagram import Diagram
from haibal_gui.ui.commands.files import FileCommands
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets.controls import create_column, create_label

_ADDRESS_PREFIX = re.compile(r"^(hf:/+|https?://(huggingface|hf)\.co/)")


class HubDialog(QDialog):
    """Asks for a repository, and whether to download its weights. Then opens it."""

    def __init__(self, window: WindowContext, files: FileCommands) -> None:
        super().__init__(window)
        self.setWindowTitle("Open from Hugging Face")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(440)
        self._files = files
        self.name_edit = QLineEdit(placeholderText="owner/name, such as google-t5/t5-small")
        self.name_edit.setAccessibleName("Model")
        self.weights_box = QCheckBox("Also download the weights")
        standard = QDialogButtonBox.StandardButton
        buttons = QDialogButtonBox(standard.Open | standard.Cancel)
        buttons.accepted.connect(self._open_repository)
        buttons.rejected.connect(self.reject)
        open_button = buttons.button(standard.Open)
        open_button.setEnabled(False)
        self.name_edit.textChanged.connect(lambda text: open_button.setEnabled(bool(text.strip())))
        hint = create_label(
            "The config alone gives every shape and cost. Model › Download Weights fetches the "
            "weights later.",
            "muted",
            wrap=True,
        )
        items = create_label("Model"), self.name_edit, self.weights_box, hint, buttons
        self.setLayout(create_column(*items, margin=16, spacing=10))

    def _open_repository(self) -> None:
        path = Path(f"hf://{_ADDRESS_PREFIX.sub('', self.name_edit.text().strip())}")
        with_weights = self.weights_box.isChecked()
        self.accept()
        self._files.open_file(path, with_weights)


def can_download_weights(editor: DocumentController) -> bool:
    return hub.find_weightless_repository(editor.diagram) is not None


def download_weights(window: WindowContext) -> None:
    """Download the weights of the current diagram's repository, and make them its checkpoint."""
    document = window.editor.document
    if repository := hub.find_weightless_repository(document.diagram):

        def download(progress: ProgressCallback) -> Diagram:
            return hub.import_repository(repository, with_weights=True, progress=progress)

        on_done = partial(_attach_weights, window, document)
        window.task_runner.run_task(f"Downloading {repository.name}", download, on_done)


def _attach_weights(window: WindowContext, document: Document, downloaded: Diagram) -> None:
    editor = window.editor
    if editor.document is not document:
        editor.status_message.emit(
            f"The weights of {document.name} are downloaded. Choose Download Weights in its tab to "
            "use them."
        )
        return
    with editor.record_edit("Download weights") as transaction:
        hub.attach_checkpoint(transaction.for_graph(None), downloaded)
    editor.check_referenced_files()
