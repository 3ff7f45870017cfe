"""Parsing of literal weight values, and a multi-line editor for them."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QFontDatabase
from PySide6.QtWidgets import QDialog, QPlainTextEdit, QWidget

from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.weight_layouts import StaticShape
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.model.weight_sources import infer_list_shape
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    create_button,
    create_column,
    create_label,
    create_row,
    set_style_property,
)

_MAX_IMMEDIATE_LENGTH = 20_000  # Characters. Longer text is checked when typing pauses.


def format_literal(values: Any) -> str:
    return values if isinstance(values, str) else repr(values)


def parse_source(text: str, shape: StaticShape | None) -> tuple[dict[str, Any], str]:
    """Parse `text` into a weight source and an error message. Invalid text is stored verbatim."""
    from haibal_gui.weights.source_candidates import parse_pasted_values

    if not text.strip():
        return {"values": ""}, "Type a Python literal, or paste cells from a spreadsheet."
    try:
        return parse_pasted_values(text, shape or ()), ""
    except EditError as error:
        return {"values": text}, str(error)


class ValuesDialog(QDialog):
    """Edits the literal values of one weight, and validates them during typing."""

    def __init__(
        self,
        parent: QWidget,
        name: str,
        shape: StaticShape | None,
        values: Any,
        on_accepted: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(parent.window())
        self.setWindowTitle(f"Values of {name}")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._shape, self._on_accepted = shape, on_accepted
        self.text_edit, self.status_label = QPlainTextEdit(), create_label(wrap=True)
        self.text_edit.setAccessibleName("Values")
        self.text_edit.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.text_edit.setPlainText(format_literal(values).replace("], [", "],\n ["))
        self.ok_button = create_button("Use These Values", self._accept_values, "primary")
        description = "A Python literal, a printed array, or cells pasted from a spreadsheet."
        heading = create_label(
            f"{name} {format_shape(shape) if shape is not None else ''}"[:90], "heading"
        )
        buttons = create_row(
            self.status_label, create_button("Cancel", self.reject), self.ok_button
        )
        buttons.setStretch(0, 1)
        self.setLayout(
            create_column(
                heading,
                create_label(description, "muted"),
                self.text_edit,
                buttons,
                margin=MARGIN_PIXELS,
            )
        )
        self.resize(720, 460)
        self._debounce_timer = QTimer(self, singleShot=True, interval=400)
        self._debounce_timer.timeout.connect(self._validate_text)
        self.text_edit.textChanged.connect(self._schedule_validation)
        self._schedule_validation()

    def _schedule_validation(self) -> None:
        if self.text_edit.document().characterCount() > _MAX_IMMEDIATE_LENGTH:
            self._debounce_timer.start()
        else:
            self._validate_text()

    def _validate_text(self) -> dict[str, Any] | None:
        source, error_message = parse_source(self.text_edit.toPlainText(), self._shape)
        role, message = "error", error_message
        if not error_message:
            actual_shape = infer_list_shape(source["values"])
            role, message = "muted", f"These values are {format_shape(actual_shape)}"
            if self._shape is not None and actual_shape != self._shape:
                role, message = "warning", f"{message}, not {format_shape(self._shape)}"
            message += "."
        self.status_label.setText(message[:300])
        set_style_property(self.status_label, "role", role)
        set_style_property(self.text_edit, "faulty", bool(error_message))
        self.ok_button.setEnabled(not error_message)
        return None if error_message else source

    def _accept_values(self) -> None:
        if source := self._validate_text():
            self._on_accepted(source)
            self.accept()
