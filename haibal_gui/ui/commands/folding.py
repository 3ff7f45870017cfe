"""The Fold Repeated Blocks command, and the bar that offers it for an imported model."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.text_format import format_count
from haibal_gui.editing.placement import place_unpositioned_nodes
from haibal_gui.model.diagram import Transaction
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets.controls import (
    create_button,
    create_close_button,
    create_label,
    create_row,
)

_MIN_OFFERED_NODE_COUNT = 20  # A smaller model is readable as it is.


def fold_blocks(window: WindowContext) -> None:
    """Fold the repeated blocks of the whole diagram and lay it out, as one undo step."""
    from haibal_gui.weights.folding import fold_diagram

    editor, subnet_names = window.editor, list[str]()

    def apply_change(transaction: Transaction) -> None:
        subnet_names.extend(fold_diagram(transaction).subnet_names)
        if subnet_names:  # The transaction has recorded every node that lacks a position.
            place_unpositioned_nodes(Analysis(transaction.diagram))

    def show_result() -> None:
        if subnet_names:
            window.canvas.fit_view()
        editor.status_message.emit(
            f"Folded into {format_count(len(subnet_names), 'subnet')}."
            if subnet_names
            else "There are no repeated blocks to fold."
        )

    editor.run_bulk_edit(
        "Fold repeated blocks", apply_change, editor.diagram.node_count, show_result, select=()
    )


class FoldOfferBar(QWidget):
    """Offers to fold an imported model until it is edited, saved or the offer is dismissed."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__()
        self._window = window
        # By document id. The text is empty while it is computed, and if there is no offer.
        self._offers: dict[str, str] = {}
        self._label = create_label()
        fold_button = create_button("Fold Repeated Blocks", lambda: fold_blocks(window), "primary")
        close_button = create_close_button(self._dismiss_offer)
        close_button.setToolTip("Dismiss")
        row = create_row(self._label, fold_button, None, close_button, spacing=12)
        row.setContentsMargins(12, 5, 6, 5)
        self.setLayout(row)
        self.setProperty("role", "head")
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self.hide()
        window.editor.documents_changed.connect(self._update_offer)

    def _update_offer(self) -> None:
        document = self._window.editor.document
        diagram = document.diagram
        is_eligible = bool(diagram.source) and not (
            diagram.is_native or document.history.undo_stack
        )
        if is_eligible and document.document_id not in self._offers:
            self._offers[document.document_id] = ""
            if diagram.node_count >= _MIN_OFFERED_NODE_COUNT:
                self._start_trial(document)
        text = self._offers[document.document_id] if is_eligible else ""
        self._label.setText(text)
        self.setVisible(bool(text))

    def _start_trial(self, document: Document) -> None:
        """Fold a snapshot in the background, and make an offer if that removes nodes."""
        snapshot, document_id = document.diagram.create_snapshot(), document.document_id

        def describe_fold(_: ProgressCallback) -> str:
            from haibal_gui.editing.folding import fold_repeated_blocks

            node_count = snapshot.node_count
            fold_repeated_blocks(Transaction(snapshot))
            if snapshot.node_count >= node_count:
                return ""
            return (
                f"This model repeats blocks: {node_count:,} nodes fold to {len(snapshot.nodes):,}."
            )

        def show_offer(text: str) -> None:
            self._offers[document_id] = text
            self._update_offer()

        self._window.task_runner.start_task(
            "Looking for repeated blocks", describe_fold, show_offer, lambda _: None
        )

    def _dismiss_offer(self) -> None:
        self._offers[self._window.editor.document.document_id] = ""
        self._update_offer()
