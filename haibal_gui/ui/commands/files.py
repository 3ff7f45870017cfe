"""File commands: New, Open, Save, Close and Export."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication

from haibal_gui.backends import exports
from haibal_gui.core.progress import ProgressCallback, scale_progress
from haibal_gui.core.text_format import format_list
from haibal_gui.importers.transformers.hub import parse_repository
from haibal_gui.io import diagram_files, registry
from haibal_gui.io.exporting import find_exporter, run_export
from haibal_gui.io.importing import load_diagram
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.referenced_files import is_same_file
from haibal_gui.ui import library, preferences
from haibal_gui.ui.documents.document import Document, read_file_stamp
from haibal_gui.ui.documents.recovery import RecoveryManager
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.weights.file_analysis import analyze_diagram


def _build_open_filter() -> str:
    labels = format_list((f"{importer.label}s" for importer in registry.IMPORTERS), maximum=20)
    patterns = " ".join(f"*{extension}" for extension in registry.list_import_extensions())
    return f"{labels[0].upper()}{labels[1:]} ({patterns})"


class FileCommands:
    """Runs the file commands, with their prompts, and owns crash recovery."""

    def __init__(self, window: WindowContext) -> None:
        self._window, self._editor = window, window.editor
        text_editor = window.canvas.inline_editor
        self.recovery = RecoveryManager(window.editor, text_editor.get_pending_text)
        for signal in (text_editor.textChanged, text_editor.cancelled):
            signal.connect(self.recovery.update_journals)

    def open_initial_documents(self, items: Sequence[Path | Diagram]) -> None:
        """Open `items`, then offer to recover abandoned journals."""
        for item in items:
            if isinstance(item, Diagram):
                self._editor.add_document(Document(item))
            else:
                self.open_file(item)
        QTimer.singleShot(0, self._window, self.offer_recovery)

    def offer_recovery(self) -> None:
        abandoned_documents = list(self.recovery.iter_abandoned_documents())
        if not abandoned_documents:
            return
        names = format_list(document.name for document, _ in abandoned_documents)
        text = f"haibal-gui stopped with unsaved changes to {names}. Recovering changes no file."
        answer = dialogs.ask_question(self._window, text, ["Recover", "Discard"], "Not Now")
        for document, lock in abandoned_documents if answer else ():
            self.recovery.adopt_journal(document, lock)
            if answer == "Recover":
                self._editor.add_document(document)
            else:
                self.recovery.discard_journal(document.document_id)

    def get_initial_directory(self) -> Path:
        """Return the initial directory for file dialogs."""
        paths = [self._editor.diagram.source, *preferences.get_recent_files()]
        last = next((path for path in paths if path and not parse_repository(path)), None)
        return last.parent if last else Path.cwd()

    def create_document(self) -> None:
        self._editor.add_document(Document())

    def open_example(self, name: str) -> None:
        self._editor.add_document(Document(library.load_example(name), Path(name).name))
        self._window.canvas.setFocus()

    def prompt_and_open(self) -> None:
        for path in dialogs.prompt_open_paths(
            self._window, "Open", self.get_initial_directory(), _build_open_filter()
        ):
            self.open_file(path)

    def open_file(self, path: Path, download_weights: bool = False) -> None:
        for document in self._editor.documents:
            if (
                document.path
                and is_same_file(document.path, path)
                and document.file_stamp == read_file_stamp(path)
            ):
                self._editor.activate_document(document)
                return
        self._window.task_runner.run_task(
            f"Opening {path.name}",
            partial(_load_document, path, download_weights),
            partial(self._show_document, path),
        )

    def _show_document(self, path: Path, document: Document) -> None:
        if QApplication.activeModalWidget() or self._window.task_runner.is_waiting:
            # An open prompt refers to the current document, so do not switch yet.
            QTimer.singleShot(100, self._window, partial(self._show_document, path, document))
            return
        self._editor.add_document(document)
        preferences.add_recent_file(path)
        self._window.canvas.setFocus()

    def save_document(self) -> None:
        document = self._editor.document
        path = document.path
        if path and read_file_stamp(path) not in (None, document.file_stamp):
            text = f"Another program has changed {path.name} since you opened or saved it."
            answer = dialogs.ask_question(self._window, text, ["Save As…", "Overwrite"])
            if answer is None:
                return
            path = path if answer == "Overwrite" else None
        self._write_document(document, path) if path else self.save_document_as()

    def save_document_as(self) -> None:
        if path := self.prompt_save_path("Save As", "Diagram", diagram_json.DIAGRAM_EXTENSION):
            self._write_document(self._editor.document, path)

    def prompt_save_path(self, title: str, format_label: str, extension: str) -> Path | None:
        suggested = self.get_initial_directory() / f"{self._editor.document.name}{extension}"
        return dialogs.prompt_save_path(self._window, title, suggested, format_label, extension)

    def _write_document(self, document: Document, path: Path) -> None:
        self._editor.edit_queue.wait_for_edits()
        diagram = document.diagram.create_snapshot()

        def mark_saved(_: object) -> None:
            document.mark_saved_as(path.absolute())
            preferences.add_recent_file(path)
            self._editor.documents_changed.emit()

        self._editor.edit_queue.run_write(
            f"Saving {path.name}",
            diagram.node_count,
            lambda _: diagram_files.write_diagram_file(diagram, path),
            mark_saved,
            lambda reason: dialogs.show_message(self._window, f"{reason} Your work is still open."),
        )

    def confirm_close(self, document: Document) -> bool:
        """Prompt to save `document` if it is modified. Return whether it can be closed."""
        self._window.commit_pending_input()
        if not document.history.is_modified:
            return True
        if document is not self._editor.document:
            self._editor.activate_document(document)
        answer = dialogs.ask_question(
            self._window, f"Save your changes to {document.name}?", ["Save", "Discard"]
        )
        if answer == "Save":
            self.save_document()
            self._editor.edit_queue.wait_for_edits()
        return answer == "Discard" or not document.history.is_modified

    def close_document(self, document: Document | None = None) -> None:
        document = document or self._editor.document
        if self.confirm_close(document):
            self._editor.close_document(document)

    def prompt_and_export(self, format_label: str, extension: str, **options: Any) -> None:
        """Prompt for a path, then export in the background. `options` go to the export request."""
        if path := self.prompt_save_path(f"Export {format_label}", format_label, extension):
            self.export_to_path(path, **options)

    def export_to_path(self, path: Path, **options: Any) -> None:
        diagram = self._editor.diagram.create_snapshot()
        exporter = find_exporter(path, options.get("to"))
        size_overrides = (
            self._editor.analysis.size_overrides if exporter and exporter.uses_editor_sizes else {}
        )
        if exporter and exporter.requires_qt:
            resolve_name(exporter.function)  # Qt modules must load on the UI thread.

        def write_export(progress: ProgressCallback) -> list[str]:
            analysis = analyze_diagram(diagram, size_overrides, scale_progress(progress, 0, 0))
            return run_export(exports.ExportRequest(analysis, path, progress=progress, **options))

        def report_export(notes: list[str]) -> None:
            self._editor.status_message.emit(" ".join([f"Wrote {path.name}.", *notes]))

        self._window.task_runner.run_task(f"Writing {path.name}", write_export, report_export)


def _load_document(path: Path, download_weights: bool, progress: ProgressCallback) -> Document:
    diagram = load_diagram(path, download_weights, progress)
    progress(0, f"Analysing {path.name}")
    return Document(diagram, progress=progress)
