"""The editor row of one weight in a Define Weights block."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple, Protocol

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QGridLayout, QPushButton, QScrollArea, QWidget
from shiboken6 import isValid

from haibal_gui.core import limits, text_format
from haibal_gui.core.layer.weight_layouts import StaticShape
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.model.weight_sources import INITIALIZERS, get_source_kind
from haibal_gui.ui.panels.fields import sync_text
from haibal_gui.ui.panels.weights.values_dialog import ValuesDialog, format_literal, parse_source
from haibal_gui.ui.widgets.controls import (
    CompactComboBox,
    LazyComboBox,
    LiveLineEdit,
    clear_layout,
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)

_SOURCE_TYPE_LABELS = {
    None: "not defined",
    "values": "typed values",
    "constant": "constant",
    "initializer": "initializer",
    "file": "file and key",
}
_DEFAULT_SOURCES = {"constant": {"constant": 0}, "initializer": {"initializer": "glorot_uniform"}}
_MAX_INLINE_LENGTH = 2000  # Characters. Longer values are edited in the dialog.
_MAX_PREFILLED_VALUES = 16
_NAME_WIDTH_PX = 136


class WeightRowState(NamedTuple):
    """The state that a WeightRow displays."""

    name: str
    shape: StaticShape | None  # None if the layer has no such weight.
    source: Any  # The entry in the block's `weights`, or None.
    inherited_key: str  # The weight's key in the block-level file.
    error_message: str
    has_known_weights: bool  # False while an error leaves the layer's weights unknown.


class WeightRowHost(Protocol):
    """The operations that a WeightRow needs from its form."""

    def set_source(self, weight: str, source: Any, gesture_key: str = "") -> None: ...
    def choose_file(self, weight: str | None) -> None: ...
    def list_array_keys(self, weight: str) -> list[tuple[str, str]]: ...


def create_tool_button(text: str, tooltip: str, action: Callable[[], object]) -> QPushButton:
    widget = create_button(text, action)
    widget.setStyleSheet("padding: 3px 7px")
    widget.setToolTip(escape_tooltip(tooltip))
    widget.setAccessibleName(tooltip)
    return widget


def create_weight_title(name: str, shape: str) -> QWidget:
    name_label, shape_label = create_label(), create_label(shape, "muted")
    name_label.setText(
        name_label.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, _NAME_WIDTH_PX)
    )
    shape_label.setStyleSheet("font-size: 11px")
    widget = create_container(create_column(name_label, shape_label, spacing=0))
    widget.setMaximumWidth(_NAME_WIDTH_PX)
    widget.setToolTip(escape_tooltip(f"{name} {shape}"))
    return widget


class WeightRow:
    """Two grid rows: the editor and its error.

    The editor is rebuilt when the source type changes.
    """

    def __init__(
        self, host: WeightRowHost, grid: QGridLayout, grid_row: int, state: WeightRowState
    ) -> None:
        self._host, self._state, self._name = host, state, state.name
        self._sources_by_type: dict[
            str | None, Any
        ] = {}  # Restored if the user reselects a source type.
        self._editor_type: object = ()
        self._update_editor: Callable[[Any], None] = lambda source: None
        self.source_chooser, self.error_label, self._editor_layout = (
            CompactComboBox(),
            create_label(role="error", wrap=True),
            create_row(),
        )
        self.input: QWidget = self.source_chooser
        self.source_chooser.setObjectName(f"source_{state.name}")
        self.source_chooser.setAccessibleName(f"Source of {state.name}")
        self.source_chooser.setProperty("weight", state.name)
        self.source_chooser.setMinimumContentsLength(9)
        self.source_chooser.addItems(list(_SOURCE_TYPE_LABELS.values()))
        self.source_chooser.activated.connect(
            lambda index: self._select_source_type(list(_SOURCE_TYPE_LABELS)[index])
        )
        self._editor_layout.setSpacing(3)
        shape = (
            "no such weight" * state.has_known_weights
            if state.shape is None
            else format_shape(state.shape)
        )
        grid.addWidget(create_weight_title(state.name, shape), grid_row, 0)
        grid.addWidget(self.source_chooser, grid_row, 1)
        grid.addLayout(self._editor_layout, grid_row, 2)
        grid.addWidget(self.error_label, grid_row + 1, 0, 1, 3)

    def set_state(self, state: WeightRowState) -> None:
        self._state, source = state, state.source
        source_type = get_source_kind(source)
        self._sources_by_type[source_type] = source
        self.source_chooser.setItemText(
            0, "from the file" if state.inherited_key else _SOURCE_TYPE_LABELS[None]
        )
        self.source_chooser.setCurrentIndex(
            list(_SOURCE_TYPE_LABELS).index(source_type) if source_type or source is None else -1
        )
        if source_type != self._editor_type:
            self._editor_type = source_type
            clear_layout(self._editor_layout)
            builders = {
                "values": self._build_values_editor,
                "constant": self._build_constant_editor,
                "initializer": self._build_initializer_editor,
                "file": self._build_file_editor,
            }
            self._update_editor = builders.get(source_type or "", self._build_key_label)()
            self._update_tab_order()
        self._update_editor(source)
        error_message = self._get_parse_error() or state.error_message.removeprefix(
            f"{state.name}: "
        )
        self.error_label.setText(
            error_message[:1].upper() + error_message[1:400]
            if ": " in state.error_message
            else error_message
        )
        self.error_label.setVisible(bool(error_message))
        set_style_property(self.input, "faulty", bool(error_message))
        if error_message and self.input.hasFocus():
            QTimer.singleShot(20, self.error_label, self._scroll_to_error)

    def _scroll_to_error(self) -> None:
        area = self.error_label.parentWidget()
        while area and not isinstance(area, QScrollArea):
            area = area.parentWidget()
        if isinstance(area, QScrollArea):
            area.ensureWidgetVisible(self.error_label, 0, 6)

    def _update_tab_order(self) -> None:
        """Insert the rebuilt editor into the tab order, after the source type selector."""
        previous_widget: QWidget = self.source_chooser
        for index in range(self._editor_layout.count()):
            widget = (item := self._editor_layout.itemAt(index)) and item.widget()
            if widget:
                widget.show()
            if widget and widget.focusPolicy() != Qt.FocusPolicy.NoFocus:
                QWidget.setTabOrder(previous_widget, widget)
                previous_widget = widget

    def _get_parse_error(self) -> str:
        source = self._state.source
        text = source["values"] if get_source_kind(source) == "values" else None
        if not isinstance(text, str):
            return ""
        return parse_source(text, self._state.shape)[1]

    def _set_source(self, source: Any, gesture_key: str = "") -> None:
        self._host.set_source(self._name, source, gesture_key)

    def _select_source_type(self, source_type: str | None) -> None:
        if source_type is not None and source_type == get_source_kind(self._state.source):
            return
        if source_type is None or source_type in self._sources_by_type:
            self._set_source(source_type and self._sources_by_type[source_type])
        elif source_type == "file":
            self.set_state(self._state)
            self._host.choose_file(self._name)
        else:
            self._set_source(
                _DEFAULT_SOURCES.get(source_type) or {"values": _create_zeros(self._state.shape)}
            )
        if isValid(self.input):  # A background edit can replace the form during the dialog.
            self.input.setFocus(Qt.FocusReason.TabFocusReason)

    def _add_widget(self, widget: QWidget, role: str, stretch: int = 1) -> None:
        widget.setObjectName(f"{role}_{self._name}")
        widget.setAccessibleName(f"{role} of {self._name}")
        widget.setProperty("weight", self._name)  # The values panel tracks this property.
        self._editor_layout.addWidget(widget, stretch)
        self.input = widget if stretch else self.input

    def _build_key_label(self) -> Callable[[Any], None]:
        self._add_widget(key_label := create_label(role="muted"), "key")
        key_label.setMinimumWidth(1)
        self.input = self.source_chooser

        def update(_: Any) -> None:
            key = self._state.inherited_key
            key_label.setText(
                key_label.fontMetrics().elidedText(key, Qt.TextElideMode.ElideLeft, 170)
            )
            key_label.setToolTip(escape_tooltip(key))

        return update

    def _build_values_editor(self) -> Callable[[Any], None]:
        self._add_widget(field := LiveLineEdit(), "values")
        self._add_widget(
            create_tool_button("…", "Edit in a larger window", self._open_values_dialog),
            "enlarge",
            0,
        )
        field.setMaxLength(2**30)
        last_typed_source: list[Any] = [None]

        def commit(text: str) -> None:
            last_typed_source[0], error_message = parse_source(text, self._state.shape)
            if error_message and len(text) > limits.MAX_INLINE_VALUE_COUNT:
                update(self._state.source)
                self.error_label.setText(error_message)
                self.error_label.show()
            else:
                self._set_source(last_typed_source[0], "values")

        def update(source: Any) -> None:
            text = format_literal(source["values"])
            is_long = len(text) > _MAX_INLINE_LENGTH
            field.setPlaceholderText(
                _summarize_values(source["values"]) if is_long else "Type or paste"
            )
            sync_text(
                field, "" if is_long else text, source == last_typed_source[0] and not is_long
            )
            # A keystroke must not overwrite values that are not displayed.
            field.setReadOnly(is_long)

        field.textEdited.connect(commit)
        return update

    def _open_values_dialog(self) -> None:
        state = self._state
        values = state.source["values"]
        ValuesDialog(self.source_chooser, state.name, state.shape, values, self._set_source).open()

    def _build_number_editor(self, key: str, stretch: int) -> Callable[[Any], None]:
        self._add_widget(field := LiveLineEdit(), key, stretch)
        field.setPlaceholderText("seed" if key == "seed" else "a number")
        field.setToolTip(escape_tooltip("The same seed gives the same values." * (key == "seed")))
        if not stretch:
            field.setFixedWidth(46)

        def typed() -> dict[str, Any]:
            text = field.text().strip()
            other_fields = {
                name: value for name, value in self._state.source.items() if name != key
            }
            return (
                other_fields
                if key == "seed" and not text
                else other_fields | {key: _parse_number(text)}
            )

        field.textEdited.connect(lambda: self._set_source(typed(), key))
        return lambda source: sync_text(field, str(source.get(key, "")), typed() == source)

    def _build_constant_editor(self) -> Callable[[Any], None]:
        return self._build_number_editor("constant", 1)

    def _build_initializer_editor(self) -> Callable[[Any], None]:
        self._add_widget(chooser := CompactComboBox(), "initializer")
        chooser.addItems(INITIALIZERS)
        chooser.textActivated.connect(
            lambda name: self._set_source(self._state.source | {"initializer": name})
        )
        show_seed = self._build_number_editor("seed", 0)

        def update(source: Any) -> None:
            chooser.setCurrentIndex(chooser.findText(str(source["initializer"])))
            show_seed(source)

        return update

    def _build_file_editor(self) -> Callable[[Any], None]:
        keys = LazyComboBox(
            partial(self._host.list_array_keys, self._name),
            lambda key: self._set_source(self._state.source | {"key": key}),
        )
        self._add_widget(keys, "key")
        browse = create_tool_button(
            "…", "Choose another file", partial(self._host.choose_file, self._name)
        )
        self._add_widget(browse, "file", 0)

        def update(source: Any) -> None:
            name = str(source["file"]).rpartition("/")[2]
            keys.show_choice(f"{source['key']}  in {name}" if source.get("key") else name)
            keys.setToolTip(
                escape_tooltip(f"{source.get('key', 'The one array')} in {source['file']}")
            )

        return update


def _parse_number(text: str) -> Any:
    """Parse `text` as a number. Return it unchanged if invalid, for validation to report."""
    value = text_format.from_text(text)
    return value if type(value) in (int, float) else text


def _create_zeros(shape: StaticShape | None) -> Any:
    if shape is None or prod(shape) > _MAX_PREFILLED_VALUES:
        return ""
    return [_create_zeros(shape[1:]) for _ in range(shape[0])] if shape else 0


def _summarize_values(values: Any) -> str:
    shape = []
    while isinstance(values, list) and values:
        shape.append(len(values))
        values = values[0]
    return f"{prod(shape):,} values" if shape else "Long text"
