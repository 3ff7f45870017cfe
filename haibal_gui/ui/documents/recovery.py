"""Crash recovery: unsaved documents are journalled in the user data directory."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import QLockFile, QObject, Qt, QTimer, Signal

from haibal_gui.core.errors import FileError
from haibal_gui.editing import node_edits
from haibal_gui.io import diagram_files
from haibal_gui.model.diagram import Diagram, GraphId, Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.serialization import diagram_json
from haibal_gui.ui import library
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import Document
from haibal_gui.weights import temporary_files

_WRITE_DELAY_MS = 1500
_METADATA_KEY = "recovery"


class PendingText(NamedTuple):
    """The text of a note or a frame that has been typed but not committed."""

    graph_id: GraphId
    node_name: str
    text: str


def _create_lock(journal: Path) -> QLockFile:
    """Return the lock of `journal`. It can be acquired unless a running editor owns it."""
    lock = QLockFile(str(journal.with_name(journal.name + ".lock")))
    lock.setStaleLockTime(0)
    return lock


def _remove_journal(journal: Path, lock: QLockFile) -> None:
    with suppress(OSError):
        journal.unlink()
    shutil.rmtree(temporary_files.get_journal_directory(journal), ignore_errors=True)
    lock.unlock()


class RecoveryManager(QObject):
    """Writes a journal for each unsaved document, and finds journals left by a crash."""

    _write_failed = Signal(str)

    def __init__(
        self, editor: DocumentController, read_pending_text: Callable[[], PendingText | None]
    ) -> None:
        super().__init__(editor)
        self._editor, self._read_pending_text = editor, read_pending_text
        self._directory = library.get_data_path("recovery")
        self._locks: dict[str, QLockFile] = {}
        # The last undo step and the pending text that each journal holds.
        self._written: dict[str, tuple[object, PendingText | None]] = {}
        # One thread, so that a journal is never removed before an earlier write of it.
        self._writer = ThreadPoolExecutor(1)
        self._write_failed.connect(self._report_write_error, Qt.ConnectionType.QueuedConnection)
        self._timer = QTimer(self, singleShot=True, interval=_WRITE_DELAY_MS)
        self._timer.timeout.connect(self.write_journals)
        editor.documents_changed.connect(self.update_journals)

    def _get_journal_path(self, identity: str) -> Path:
        return self._directory / f"{identity}{diagram_json.DIAGRAM_EXTENSION}"

    def _get_pending_text(self, document: Document) -> PendingText | None:
        return self._read_pending_text() if document is self._editor.document else None

    def _get_unsaved_documents(self) -> list[Document]:
        documents = self._editor.documents
        return [d for d in documents if d.history.is_modified or self._get_pending_text(d)]

    def update_journals(self) -> None:
        """Discard the journals of saved documents, and schedule a write for unsaved ones."""
        identities = {document.document_id for document in self._get_unsaved_documents()}
        for identity in self._locks.keys() - identities:
            self.discard_journal(identity)
        if identities and not self._timer.isActive():
            self._timer.start()

    def _report_write_error(self, reason: str) -> None:
        self._written.clear()
        self._editor.status_message.emit(f"Cannot write the recovery journal. {reason}")

    def _write_journal(
        self,
        journal: Path,
        lock: QLockFile,
        diagram: Diagram,
        recovery_metadata: dict[str, object],
        pending_text: PendingText | None,
    ) -> bool:
        """Write one journal with its unsaved arrays. Return whether that succeeded."""
        if not lock.isLocked():
            lock.tryLock(0)  # Done on this thread, because it can block on disk I/O.
        diagram.metadata = replace(
            diagram.metadata, extra=diagram.metadata.extra | {_METADATA_KEY: recovery_metadata}
        )
        try:
            if pending_text:
                with Transaction(diagram, pending_text.graph_id) as transaction:
                    params = {"text": pending_text.text}
                    node_edits.set_params(transaction, pending_text.node_name, params)
            array_directory = temporary_files.get_journal_directory(journal)
            diagram = temporary_files.copy_unsaved_arrays(diagram, array_directory)
            library.write_data_file(journal, diagram_json.to_text(diagram).encode())
        except Exception as error:  # The executor would discard the exception.
            self._write_failed.emit(str(error))
            return False
        return True

    def _prepare_write(self, document: Document) -> Callable[[], bool]:
        """Snapshot `document`, and return a function that writes its journal on any thread."""
        library.create_directory(self._directory)  # For the lock.
        identity, diagram = document.document_id, document.diagram
        journal = self._get_journal_path(identity)
        lock = self._locks[identity] = self._locks.get(identity) or _create_lock(journal)
        paths = {"path": document.path, "source": diagram.source, "folder": diagram.directory}
        metadata: dict[str, object] = {key: str(path) for key, path in paths.items() if path}
        metadata |= {"name": document.name, "stamp": document.file_stamp}
        pending_text = self._get_pending_text(document)
        return partial(
            self._write_journal, journal, lock, diagram.create_snapshot(), metadata, pending_text
        )

    def write_journals(self) -> None:
        for document in self._get_unsaved_documents():
            history, pending_text = document.history, self._get_pending_text(document)
            step = history.undo_stack[-1] if history.undo_stack else history
            written_step, written_text = self._written.get(document.document_id, (None, None))
            if written_step is not step or written_text != pending_text:
                self._writer.submit(self._prepare_write(document))
                self._written[document.document_id] = step, pending_text

    def release_journals(self) -> bool:
        """Write every journal synchronously, and unlock them for the next editor to recover.

        Return False, and keep the locks, if a journal cannot be written.
        """
        self._timer.stop()
        # At interpreter exit, an executor can be joined but accepts no more tasks.
        self._writer.shutdown()
        self._writer = ThreadPoolExecutor(1)
        self._written.clear()
        results = [self._prepare_write(document)() for document in self._get_unsaved_documents()]
        if not all(results):
            return False
        while self._locks:
            self._locks.popitem()[1].unlock()
        return True

    def discard_journal(self, identity: str) -> None:
        self._written.pop(identity, None)
        self._writer.submit(
            _remove_journal, self._get_journal_path(identity), self._locks.pop(identity)
        )

    def discard_all_journals(self) -> None:
        """Delete all journals, after every document has been saved or discarded."""
        self._timer.stop()
        for identity in list(self._locks):
            self.discard_journal(identity)
        self._writer.submit(lambda: None).result()

    def iter_abandoned_documents(self) -> Iterator[tuple[Document, QLockFile]]:
        """Yield the documents of editors that are no longer running, with their journal locks."""
        for journal in sorted(self._directory.glob(f"[!.]*{diagram_json.DIAGRAM_EXTENSION}")):
            if (lock := _create_lock(journal)).tryLock(0):
                with suppress(FileError):
                    yield _load_journal(journal), lock

    def adopt_journal(self, document: Document, lock: QLockFile) -> None:
        self._locks[document.document_id] = lock


def _load_journal(journal: Path) -> Document:
    diagram = diagram_files.read_diagram_file(journal)
    extra = dict(diagram.metadata.extra)
    recovery_metadata = extra.pop(_METADATA_KEY, {})
    diagram.metadata = replace(diagram.metadata, extra=extra)
    path, diagram.source, diagram.directory = (
        Path(recovery_metadata[k]) if k in recovery_metadata else None
        for k in ("path", "source", "folder")
    )
    diagram.is_native = path is not None
    # Saving deletes the journal's arrays, but the open diagram and its history still read them.
    diagram = temporary_files.copy_unsaved_arrays(
        diagram, temporary_files.create_temporary_directory()
    )
    document = Document(diagram, recovery_metadata.get("name", ""))
    document.document_id = journal.name.removesuffix(diagram_json.DIAGRAM_EXTENSION)
    document.file_stamp = (
        tuple(recovery_metadata["stamp"]) if recovery_metadata.get("stamp") else None
    )
    document.history.mark_unsaved()
    return document
