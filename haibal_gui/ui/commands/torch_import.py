"""File › Import PyTorch Model."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QLineEdit, QPushButton

from haibal_gui.core.errors import HaibalError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.importers.torch import process
from haibal_gui.ui import preferences
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.panels.fields import create_form_layout
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import create_column, create_label, create_row

_PREFERENCE = "torch_import"
_FILE_FILTER = f"PyTorch models (*.py *{process.ARCHIVE_EXTENSION})"


class TorchImportDialog(QDialog):
    """Asks for a model's file, function, inputs and Python environment. Then imports it."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__(window)
        self.setWindowTitle("Import PyTorch Model")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(600)
        self._window = window
        saved = preferences.get_value(_PREFERENCE, dict[str, object]())
        self.fields: dict[str, QLineEdit] = {}
        form = create_form_layout()
        for label, placeholder, browse in (
            ("File", "model.py, or a .pt2 archive", self._browse_file),
            ("Function", "A function or class that returns the module", None),
            ("Inputs", "image=batch,3,224,224; input_ids=batch,length:int64", None),
            ("Python", "The environment of haibal-gui", self._browse_environment),
        ):
            field = QLineEdit(str(saved.get(label, "")), placeholderText=placeholder)
            field.setAccessibleName(label)
            self.fields[label] = field
            if browse:
                button = QPushButton("Browse…", autoDefault=False)
                button.clicked.connect(browse)
                form.addRow(label, create_row(field, button, spacing=6))
            else:
                form.addRow(label, field)
        warning = "Importing runs the code in this file. Import only files that you trust."
        self.error_label = create_label("", "error", wrap=True)
        self.error_label.hide()
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        self.import_button = buttons.addButton(
            "Run and Import", QDialogButtonBox.ButtonRole.AcceptRole
        )
        buttons.accepted.connect(self._start_import)
        buttons.rejected.connect(self.reject)
        items = form, create_label(warning, wrap=True), self.error_label, buttons
        self.setLayout(create_column(*items, margin=16, spacing=10))
        self.fields["File"].textChanged.connect(self._update_fields)
        self._update_fields()

    def _update_fields(self) -> None:
        file = self.fields["File"].text().strip()
        self.import_button.setEnabled(bool(file))
        for label in ("Function", "Inputs"):
            self.fields[label].setEnabled(not file.lower().endswith(process.ARCHIVE_EXTENSION))

    def _browse_file(self) -> None:
        directory = Path(self.fields["File"].text()).parent
        if paths := dialogs.prompt_open_paths(self, "PyTorch Model", directory, _FILE_FILTER):
            self.fields["File"].setText(str(paths[0]))

    def _browse_environment(self) -> None:
        if path := dialogs.prompt_directory(self, "Python Environment", Path.home()):
            self.fields["Python"].setText(str(path))

    def _start_import(self) -> None:
        values = {label: field.text().strip() for label, field in self.fields.items()}
        source, inputs, window = values["File"], [], self._window
        if self.fields["Function"].isEnabled():
            source = f"{source}:{values['Function']}"
            inputs = [text.strip() for text in values["Inputs"].split(";") if text.strip()]
        try:
            process.parse_model_source(source, inputs)
            process.find_interpreter(values["Python"])
        except HaibalError as error:
            self.error_label.setText(str(error))
            self.error_label.show()
            self.adjustSize()
            return
        preferences.set_values(**{_PREFERENCE: values})
        self.accept()
        path = Path(values["File"])

        def import_document(progress: ProgressCallback) -> tuple[Document, list[str]]:
            from haibal_gui.io.torch_import import import_source

            diagram, notes = import_source(source, inputs, values["Python"], progress)
            return Document(diagram, path.stem, progress=progress), notes

        def show_document(result: tuple[Document, list[str]]) -> None:
            window.editor.add_document(result[0])
            window.canvas.setFocus()
            message = f"Imported {path.name}. Its outputs match PyTorch's."
            window.editor.status_message.emit(" ".join([message, *result[1]]))

        window.task_runner.run_task(f"Importing {path.name}", import_document, show_document)
