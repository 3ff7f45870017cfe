"""The Settings page: a form over the training settings that the diagram saves."""

from contextlib import suppress
from functools import partial
from typing import Any

from PySide6.QtWidgets import QFormLayout, QScrollArea

from haibal_gui.core.errors import EditError
from haibal_gui.core.text_format import to_text
from haibal_gui.model.file_references import TRAINING_KEY
from haibal_gui.runtime.training.settings import (
    CHOICES,
    TrainingSettings,
    update_settings,
)
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    SPACING_PIXELS,
    CompactComboBox,
    LiveLineEdit,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)

# The title and the tooltip of each setting, by group.
_GROUPS = {
    "Duration": {
        "epochs": ("Epochs", "Passes over the training rows."),
        "batch_size": ("Batch size", "Samples in each optimizer step."),
        "early_stopping_epochs": ("Early stopping", "Epochs without improvement before stopping."),
    },
    "Optimizer": {
        "optimizer": ("Algorithm", "The optimizer."),
        "learning_rate": ("Learning rate", "The peak learning rate."),
        "schedule": ("Schedule", "How the learning rate decays."),
        "warmup_epochs": ("Warm-up epochs", "Epochs over which the learning rate rises."),
        "weight_decay": ("Weight decay", "In addition to the layers' regularizers."),
    },
    "Objective": {
        "loss": ("Loss", "auto infers it from the last layer and the target."),
        "validation_fraction": ("Validation", "The fraction of the rows that is held out."),
        "seed": ("Seed", "Determines the split, the initial weights and the batch order."),
    },
}


def parse_value(text: str) -> Any:
    """Return `text` as a number if it is one, or else unchanged."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


class SettingsPage(QScrollArea):
    """An empty field uses the default, which it shows as a placeholder."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__(widgetResizable=True)
        self._controller = controller
        self.fields: dict[str, LiveLineEdit | CompactComboBox] = {}
        self.error_label = create_label(role="error", wrap=True)
        self._origin_label = create_label(role="muted", wrap=True)
        groups = create_row(spacing=22)
        for group_title, settings in _GROUPS.items():
            form = QFormLayout()
            form.setSpacing(SPACING_PIXELS)
            form.addRow(create_label(group_title, "heading"))
            for name, (title, tooltip) in settings.items():
                field = self.fields[name] = self._create_field(name)
                field.setObjectName(f"training_{name}")
                field.setAccessibleName(title)
                field.setToolTip(escape_tooltip(f"{name}: {tooltip}"))
                field.setFixedSize(
                    160 if "loss" in settings else 96, field.fontMetrics().height() + 11
                )
                form.addRow(create_label(title), field)
            groups.addLayout(form)
        groups.addStretch()
        layout = create_column(
            groups, self.error_label, self._origin_label, None, margin=MARGIN_PIXELS
        )
        self.setWidget(create_container(layout))

    def _create_field(self, name: str) -> LiveLineEdit | CompactComboBox:
        if name in CHOICES:
            box = CompactComboBox()
            box.addItems(CHOICES[name])
            box.setPlaceholderText("per output")
            box.textActivated.connect(partial(self._set_value, name))
            return box
        field, default = LiveLineEdit(), getattr(TrainingSettings(), name)
        field.setPlaceholderText("off" if default is None else f"{default:g}")
        field.editingFinished.connect(lambda: self._commit_text(name, field))
        return field

    def _commit_text(self, name: str, field: LiveLineEdit) -> None:
        if field.isModified():
            field.setModified(False)
            text = field.text().strip()
            self._set_value(name, parse_value(text) if text else None)

    def _set_value(self, name: str, value: Any) -> None:
        message = ""
        with self._controller.record_edit(f"Set {name}") as transaction:
            try:
                update_settings(transaction, {name: value})
            except EditError as error:
                message = str(error)
        self.error_label.setText(message)
        self.error_label.setVisible(bool(message))
        set_style_property(self.fields[name], "faulty", bool(message))

    def refresh(self) -> None:
        saved = self._controller.diagram.metadata.extra.get(TRAINING_KEY)
        self.error_label.hide()
        checkpoint = (self._controller.diagram.metadata.checkpoint or {}).get("file")
        self._origin_label.setText(
            f"Training continues from {checkpoint}. To start anew, use Model › Remove Checkpoint."
        )
        self._origin_label.setVisible(bool(checkpoint))
        for name, field in self.fields.items():
            value = saved.get(name) if isinstance(saved, dict) else None
            set_style_property(field, "faulty", False)
            if isinstance(field, CompactComboBox):
                choice = value or getattr(TrainingSettings(), name)
                field.setCurrentIndex(field.findText(to_text(choice)))
            elif not field.isModified():
                field.setText("" if value is None else to_text(value))
