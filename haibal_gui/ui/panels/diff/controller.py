"""Connects a comparison window to the document that it compares."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QPlainTextEdit

from haibal_gui.core.errors import HaibalError
from haibal_gui.core.progress import ProgressCallback, scale_progress
from haibal_gui.core.text_format import format_count
from haibal_gui.diffing.model_diff import ModelDiff, has_weight_values
from haibal_gui.model.diagram import Diagram
from haibal_gui.runtime.weight_transfer import WeightTransfer, apply_transfer, prepare_transfer
from haibal_gui.ui.panels.diff.image import write_comparison_image
from haibal_gui.ui.panels.diff.window import Comparison, ComparisonWindow
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import create_column, create_label
from haibal_gui.weights.file_analysis import analyze_diagram


class ComparisonController(QObject):
    """Compares the current document with `load_old()`, which runs on a worker thread."""

    def __init__(self, window: WindowContext, name: str, load_old: Callable[[], Diagram]) -> None:
        super().__init__(window)
        self._window, self._document = window, window.editor.document
        self._old_name, self._load_old = name, load_old
        self._dialog: ComparisonWindow | None = None
        self._is_closed = False
        window.editor.documents_changed.connect(self._close_with_document)

    def _close_with_document(self) -> None:
        if not self._is_closed and self._document not in self._window.editor.documents:
            self._dialog.reject() if self._dialog else self._release_dialog()

    def refresh_comparison(self) -> None:
        self._window.commit_pending_input()
        snapshot, load_old = self._document.diagram.create_snapshot(), self._load_old
        title = f"{self._old_name} → {self._document.name}"

        def compare_models(progress: ProgressCallback) -> Comparison:
            old = analyze_diagram(load_old(), progress=scale_progress(progress, 0, 0.2))
            new = analyze_diagram(snapshot, progress=scale_progress(progress, 0.2, 0.4))
            diff = ModelDiff(old, new, progress=scale_progress(progress, 0.4, 0.8))
            return Comparison(diff, title, scale_progress(progress, 0.8, 1))

        self._window.task_runner.run_task(
            "Comparing", compare_models, self._show_comparison, self._show_error
        )

    def _show_error(self, error: HaibalError | str) -> None:
        dialogs.show_message(self._dialog or self._window, str(error))

    def _show_comparison(self, comparison: Comparison) -> None:
        if self._is_closed:
            return
        if self._dialog:
            self._dialog.set_comparison(comparison)
        else:
            dialog = self._dialog = ComparisonWindow(comparison, self._window)
            dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            dialog.finished.connect(self._release_dialog)
            self._window.theme_changed.connect(dialog.canvas.update)
            dialog.add_command("Refresh", self.refresh_comparison, "F5")
            dialog.add_command("Save Image…", self._save_image)
            self._keep_button = dialog.add_command(
                "Keep Compatible Weights", self._keep_weights, role="primary"
            )
            dialog.show()
        has_values = has_weight_values(comparison.diff.old.diagram)
        self._keep_button.setEnabled(has_values)
        self._keep_button.setToolTip(
            "Give the new model every weight of the old one that still fits"
            if has_values
            else "The old model has no weight values"
        )

    def _release_dialog(self) -> None:
        self._dialog, self._is_closed = None, True
        self.deleteLater()

    def _save_image(self) -> None:
        assert self._dialog
        diff, title = self._dialog.comparison.diff, self._dialog.comparison.title
        suggested = self._window.files.get_initial_directory() / f"{self._document.name}-diff.png"
        if path := dialogs.prompt_save_path(self._dialog, "Save Image", suggested, "PNG", ".png"):
            self._window.task_runner.run_task(
                f"Writing {path.name}",
                lambda _: write_comparison_image(diff, title, path),
                lambda _: self._window.editor.status_message.emit(f"Wrote {path.name}."),
                self._show_error,
            )

    def _keep_weights(self) -> None:
        assert self._dialog
        self._window.commit_pending_input()
        old, snapshot = self._dialog.comparison.diff.old, self._document.diagram.create_snapshot()
        self._window.task_runner.run_task(
            "Copying weights",
            partial(prepare_transfer, old, snapshot),
            partial(self._apply_transfer, snapshot),
            self._show_error,
        )

    def _apply_transfer(self, snapshot: Diagram, transfer: WeightTransfer) -> None:
        editor, document = self._window.editor, self._document
        if document not in editor.documents:
            self._show_error(f"{document.name} was closed, so its weights are unchanged.")
            return
        if editor.document is not document:
            editor.activate_document(document)
        self._window.commit_pending_input()
        diagram = document.diagram
        is_current = diagram.metadata is snapshot.metadata
        if not is_current or list(diagram.iter_all_nodes()) != list(snapshot.iter_all_nodes()):
            self._show_error(f"{document.name} changed while its weights were copied. Try again.")
            return
        with editor.record_edit("Keep compatible weights") as transaction:
            apply_transfer(transaction, transfer)
        editor.check_referenced_files()
        self._show_transfer(transfer)
        self.refresh_comparison()

    def _show_transfer(self, transfer: WeightTransfer) -> None:
        dialog = QDialog(self._dialog or self._window)
        dialog.setWindowTitle("Keep Compatible Weights")
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        heading = create_label(f"Kept {format_count(transfer.kept_count, 'weight')}.", "heading")
        text = "These are reinitialized:" if transfer.reinitialized else "None is reinitialized."
        names = QPlainTextEdit("\n".join(transfer.reinitialized), readOnly=True)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Ok)
        buttons.accepted.connect(dialog.accept)
        dialog.setLayout(create_column(heading, create_label(text), names, buttons, margin=16))
        names.setVisible(bool(transfer.reinitialized))
        dialog.setMinimumWidth(420)
        dialog.open()
