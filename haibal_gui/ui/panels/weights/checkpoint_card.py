"""The checkpoint's status and commands, on the inspector's variables page."""

from functools import partial
from pathlib import Path

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QSizePolicy, QToolButton, QWidget

from haibal_gui.model.file_references import check_fingerprint
from haibal_gui.serialization.fingerprints import compute_reference_fingerprint
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import read_file_stamp
from haibal_gui.ui.panels.weights.commands import get_checkpoint_reference, locate_file
from haibal_gui.ui.widgets.controls import (
    create_button,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)


class CheckpointCard(QWidget):
    """Shows the checkpoint's file name, with buttons to load, review, locate or remove it."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller, self.status_label = controller, create_label()
        self.status_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.locate_button = create_button("Locate…", self._locate_checkpoint, "fix")
        self.load_button = create_button("Load…", partial(self._trigger_action, "load_checkpoint"))
        self.review_button = create_button(
            "Review…", partial(self._trigger_action, "review_matching")
        )
        self.remove_button = QToolButton()
        self.remove_button.setText("✕")
        self.remove_button.setToolTip(escape_tooltip("Remove the checkpoint and its matching."))
        self.remove_button.clicked.connect(lambda: self._trigger_action("remove_checkpoint"))
        buttons = (self.locate_button, self.review_button, self.load_button, self.remove_button)
        layout = create_row(
            create_label("Checkpoint", "heading"), self.status_label, *buttons, spacing=8
        )
        layout.setStretch(1, 1)
        self.setLayout(layout)

    def _trigger_action(self, name: str) -> None:
        if action := self.window().findChild(QAction, name):
            action.trigger()

    def _locate_checkpoint(self) -> None:
        locate_file(self, self._controller, get_checkpoint_reference(self._controller) or "")

    def refresh(self) -> None:
        diagram, reference = self._controller.diagram, get_checkpoint_reference(self._controller)
        is_missing = (
            reference is not None and read_file_stamp(diagram.resolve_path(reference)) is None
        )
        name = Path(reference or "").name[:120]
        checkpoint = diagram.metadata.checkpoint or {}
        has_changed = bool(
            reference and check_fingerprint(diagram, checkpoint, compute_reference_fingerprint)
        )
        state = " is missing" if is_missing else " has changed" * has_changed
        self.status_label.setText(name + state or "none")
        self.status_label.setToolTip(
            escape_tooltip(reference or "Drop a file of trained weights on the canvas.")
        )
        self.load_button.setVisible(reference is None)
        set_style_property(
            self.status_label, "role", "warning" if state else "" if reference else "muted"
        )
        self.locate_button.setVisible(bool(state))
        self.review_button.setVisible(reference is not None and not is_missing)
        self.remove_button.setVisible(reference is not None)
