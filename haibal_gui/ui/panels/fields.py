"""An editor widget for each parameter type, and a form that combines them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QCheckBox, QFormLayout, QPlainTextEdit, QWidget

from haibal_gui.core import text_format
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.params import BoolParam, EnumParam, Param, StringParam
from haibal_gui.core.layer.wrapped_layer import WrappedLayerParam
from haibal_gui.core.resources import RESOURCES
from haibal_gui.layers.interface import BatchShapeParam
from haibal_gui.ui.widgets.controls import (
    SPACING_PIXELS,
    CompactComboBox,
    LiveLineEdit,
    clear_layout,
    create_column,
    create_label,
    create_row,
    escape_mnemonics,
    escape_tooltip,
    is_history_key,
    set_style_property,
)

UNSET: Any = object()  # The node does not set this parameter.
MIXED: Any = object()  # The selected nodes have different values.

# Called with the raw value and `is_typing`. Consecutive keystrokes merge into one undo step.
CommitCallback = Callable[[Any, bool], None]


def create_form_layout() -> QFormLayout:
    """Return an empty form layout with the inspector's spacing and alignment."""
    layout = QFormLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setHorizontalSpacing(12)
    layout.setVerticalSpacing(SPACING_PIXELS - 2)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    layout.setLabelAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
    return layout


class ParamField:
    """Base class of parameter editors.

    `widget` is added to the form. `input` is the child that receives keyboard focus.
    """

    widget: QWidget
    input: QWidget

    def set_value(self, raw: Any) -> None:
        raise NotImplementedError


def sync_text(field: LiveLineEdit, text: str, is_equivalent: bool) -> None:
    """Set `text`, unless `field` has focus and `is_equivalent`, which preserves the caret."""
    if not (is_equivalent and field.hasFocus()) and field.text() != text:
        field.setText(text)
        field.setCursorPosition(len(text) if field.hasFocus() else 0)


class TextField(ParamField):
    """A single-line editor that parses its text with `param.from_text`."""

    def __init__(self, param: Param[Any], commit: CommitCallback) -> None:
        self.widget = self.input = self._edit = LiveLineEdit()
        self._param = param
        self._edit.setMaxLength(10**6)
        self._edit.textEdited.connect(lambda: commit(self._parse_text(), True))

    def _parse_text(self) -> Any:
        text = self._edit.text()
        return self._param.from_text(text) if text.strip() else None

    def set_value(self, raw: Any) -> None:
        param, is_set = self._param, raw is not UNSET and raw is not MIXED and raw is not None
        placeholder = (
            "required" if param.is_required else param.fallback or param.to_text(param.default)
        )
        self._edit.setPlaceholderText("several values" if raw is MIXED else placeholder)
        effective_value = raw if is_set else param.default
        is_equivalent = repr(self._parse_text()) == repr(effective_value) or (
            not is_set and self._parse_text() is None
        )
        sync_text(self._edit, param.to_text(raw) if is_set else "", is_equivalent)


class IntegerField(TextField):
    """An integer editor with increment and decrement buttons."""

    def __init__(self, param: Param[Any], commit: CommitCallback) -> None:
        super().__init__(param, commit)
        self._commit = commit
        self._step_actions = []
        for step, arrow in ((1, "chevron-up"), (-1, "chevron")):
            icon = QIcon(str(RESOURCES / f"{arrow}.svg"))
            action = self._edit.addAction(icon, LiveLineEdit.ActionPosition.TrailingPosition)
            action.setToolTip("Increment" if step > 0 else "Decrement")
            action.triggered.connect(lambda _=False, step=step: self._step_value(step))
            self._step_actions.append(action)
        self._edit.textEdited.connect(lambda: self._update_step_actions())

    def _get_number(self) -> Any:
        return self._param.default if (parsed_value := self._parse_text()) is None else parsed_value

    def _step_value(self, step: int) -> None:
        self._edit.setText(str(self._get_number() + step))
        self._commit(self._parse_text(), True)

    def set_value(self, raw: Any) -> None:
        super().set_value(raw)
        self._update_step_actions(raw is not MIXED)

    def _update_step_actions(self, is_uniform: bool = True) -> None:
        for action in self._step_actions:
            action.setVisible(is_uniform and type(self._get_number()) is int)


class _MultilineEdit(QPlainTextEdit):
    """A multi-line editor that passes the undo and redo shortcuts to the window."""

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and is_history_key(event):
            event.ignore()
            return True
        return super().event(event)


class MultilineField(ParamField):
    """An editor for multi-line text parameters."""

    def __init__(self, commit: CommitCallback) -> None:
        self.widget = self.input = self._edit = _MultilineEdit()
        self._edit.setTabChangesFocus(True)
        self._edit.setFixedHeight(120)
        self._edit.textChanged.connect(lambda: commit(self._edit.toPlainText(), True))

    def set_value(self, raw: Any) -> None:
        if (text := raw if isinstance(raw, str) else "") != self._edit.toPlainText():
            self._edit.blockSignals(True)
            self._edit.setPlainText(text)
            self._edit.blockSignals(False)


class _MixedCheckBox(QCheckBox):
    """A check box that can display the partial state, which a click never selects."""

    def nextCheckState(self) -> None:
        is_checked = self.checkState() == Qt.CheckState.Checked
        self.setCheckState(Qt.CheckState.Unchecked if is_checked else Qt.CheckState.Checked)


class BoolField(ParamField):
    """A check box, partially checked for mixed or non-boolean values."""

    def __init__(self, param: Param[Any], commit: CommitCallback) -> None:
        self.widget = self.input = self._check_box = _MixedCheckBox()
        self._name, self._default = param.name, param.default
        self._check_box.clicked.connect(
            lambda: commit(self._check_box.checkState() != Qt.CheckState.Unchecked, False)
        )

    def set_value(self, raw: Any) -> None:
        value = self._default if raw is UNSET or raw is None else raw
        state = Qt.CheckState.Checked if value is True else Qt.CheckState.Unchecked
        self._check_box.setCheckState(
            state if isinstance(value, bool) else Qt.CheckState.PartiallyChecked
        )
        is_expression = not isinstance(value, bool) and raw is not MIXED
        self._check_box.setText(
            escape_mnemonics(self._name + f" = {text_format.to_text(value):.30}" * is_expression)
        )


class EnumField(ParamField):
    """A combo box of the choices and matching variables, editable if `param` takes other values."""

    def __init__(self, param: Param[Any], commit: CommitCallback, scope: Mapping[str, Any]) -> None:
        self.widget = self.input = self._combo_box = combo_box = CompactComboBox()
        self._param = param
        if isinstance(param, BoolParam):
            variable_names = [name for name, value in scope.items() if isinstance(value, bool)]
        else:
            variable_names = [name for name, value in scope.items() if str(value) in param.choices]
        self._values = [*(param.choices or (True, False)), *variable_names]
        combo_box.addItems([text_format.to_text(value) for value in self._values])
        combo_box.activated.connect(lambda index: commit(self._values[index], False))
        if not isinstance(param, EnumParam | BoolParam):
            combo_box.setInsertPolicy(CompactComboBox.InsertPolicy.NoInsert)
            combo_box.setLineEdit(line_edit := LiveLineEdit())
            combo_box.setCompleter(None)  # type: ignore[arg-type]
            line_edit.textEdited.connect(
                lambda text: commit(param.from_text(text) if text else None, True)
            )

    def set_value(self, raw: Any) -> None:
        combo_box, param = self._combo_box, self._param
        raw = param.null_value if raw is None else raw
        value = (
            param.default if raw is UNSET or (raw is None and None not in param.choices) else raw
        )
        text = (
            ""
            if raw is MIXED or (raw is UNSET and param.is_required)
            else text_format.to_text(value)
        )
        line_edit = combo_box.lineEdit()
        if (
            line_edit
            and combo_box.hasFocus()
            and (raw is UNSET or param.from_text(line_edit.text()) == value)
        ):
            return
        combo_box.setPlaceholderText("several values" if raw is MIXED else text)
        combo_box.setCurrentIndex(combo_box.findText(text))
        if line_edit:
            line_edit.setText(text)


class ShapeField(ParamField):
    """A shape editor with a separate batch field, so that `28, 28, 1` is unambiguous."""

    def __init__(self, commit: CommitCallback) -> None:
        self.widget, self._batch_edit, self._sizes_edit = QWidget(), LiveLineEdit(), LiveLineEdit()
        self.input = self._sizes_edit
        self._batch_edit.setObjectName("batch")
        self._batch_edit.setFixedWidth(64)
        self._batch_edit.setPlaceholderText("batch")
        self._batch_edit.setToolTip(escape_tooltip("The batch size. A name stays symbolic."))
        self._sizes_edit.setPlaceholderText("one sample, such as 28, 28, 1")
        self.widget.setLayout(
            create_row(self._batch_edit, create_label("×", "muted"), self._sizes_edit, spacing=4)
        )
        for field in (self._batch_edit, self._sizes_edit):
            field.textEdited.connect(lambda: commit(self._parse_shape(), True))

    def _parse_shape(self) -> list[Any]:
        batch, text = self._batch_edit.text().strip() or "batch", self._sizes_edit.text()
        sizes = text_format.from_text(text) if text.strip() else []
        return [text_format.from_text(batch), *(sizes if isinstance(sizes, list) else [sizes])]

    def set_value(self, raw: Any) -> None:
        sizes = raw if isinstance(raw, list) and raw else [raw] if isinstance(raw, str) else [""]
        is_equivalent = self._parse_shape() == raw
        sync_text(
            self._batch_edit,
            text_format.to_text("batch" if sizes[0] is None else sizes[0]),
            is_equivalent,
        )
        sync_text(
            self._sizes_edit,
            ", ".join(text_format.to_text(size, True) for size in sizes[1:]),
            is_equivalent,
        )


class LayerField(ParamField):
    """An editor for a wrapped layer: a type selector above that layer's parameters."""

    def __init__(
        self, param: WrappedLayerParam, commit: CommitCallback, scope: Mapping[str, Any]
    ) -> None:
        self.widget, self.input = QWidget(), (chooser := CompactComboBox())
        self._chooser, self._layer_classes, self._scope, self._commit = (
            chooser,
            param.get_accepted_classes(),
            scope,
            commit,
        )
        self._inner_form: ParamForm | None = None
        self._raw: dict[str, Any] = {}
        self._inner_layout = create_column()
        self.widget.setLayout(create_column(chooser, self._inner_layout))
        chooser.addItems(list(self._layer_classes))
        chooser.textActivated.connect(self._select_layer_type)

    def _get_params(self) -> dict[str, Any]:
        params = self._raw.get("params")
        return params if isinstance(params, dict) else {}

    def _select_layer_type(self, name: str) -> None:
        layer_class = self._layer_classes[name]
        retained_params = {
            key: raw for key, raw in self._get_params().items() if key in layer_class.params
        }
        self._commit(
            {"type": name, "params": layer_class.get_initial_params() | retained_params}, False
        )

    def _set_param(self, name: str, raw: Any, is_typing: bool) -> None:
        params = {k: v for k, v in (self._get_params() | {name: raw}).items() if v is not None}
        # Cached, because the next keystroke may arrive before this edit is applied.
        self._raw = self._raw | {"params": params}
        self._commit(self._raw, is_typing)

    def set_value(self, raw: Any) -> None:
        self._raw = raw if isinstance(raw, dict) else {}
        name = str(self._raw.get("type"))
        if name != self._chooser.currentText() or self._inner_form is None:
            self._chooser.setCurrentIndex(self._chooser.findText(name))
            clear_layout(self._inner_layout)
            self._inner_form = None
            if name in self._layer_classes:
                self._inner_form = ParamForm(
                    list_params(self._layer_classes[name]), self._set_param, self._scope
                )
                self._inner_layout.addWidget(self._inner_form)
        if self._inner_form:
            self._inner_form.show_values([self._get_params()])


def list_params(layer_class: type[Layer], advanced: bool = False) -> list[Param[Any]]:
    return [param for param in layer_class.params.values() if param.is_advanced == advanced]


def create_field(param: Param[Any], commit: CommitCallback, scope: Mapping[str, Any]) -> ParamField:
    """Create the editor that matches the type of `param`."""
    if isinstance(param, WrappedLayerParam):
        return LayerField(param, commit, scope)
    if isinstance(param, BatchShapeParam):
        return ShapeField(commit)
    if isinstance(param, BoolParam) and not any(
        isinstance(value, bool) for value in scope.values()
    ):
        return BoolField(param, commit)
    if param.choices or isinstance(param, BoolParam):
        return EnumField(param, commit, scope)
    if isinstance(param, StringParam) and param.is_multiline:
        return MultilineField(commit)
    return (IntegerField if type(param.palette_default) is int else TextField)(param, commit)


class ParamForm(QWidget):
    """A form with one editor per parameter."""

    def __init__(
        self,
        params: Sequence[Param[Any]],
        commit: Callable[[str, Any, bool], None],
        scope: Mapping[str, Any],
        rows: QFormLayout | None = None,
    ) -> None:
        """If `rows` is given, add the fields to that layout so that the labels align."""
        super().__init__()
        self.fields: dict[str, ParamField] = {}
        if rows is None:
            self.setLayout(rows := create_form_layout())
        self._rows = rows
        self._conditional_params = [param for param in params if param.enabled_by]
        for param in sorted(params, key=lambda param: isinstance(param, BoolParam)):
            field = self.fields[param.name] = create_field(
                param, partial(commit, param.name), scope
            )
            field.input.setObjectName(param.name)
            field.input.setAccessibleName(param.name)
            title = create_label("" if isinstance(field, BoolField) else param.name[:28])
            for widget in (title, field.widget):
                widget.setToolTip(escape_tooltip(param.doc))
            rows.addRow(title, field.widget)

    def show_values(self, node_params: Sequence[Mapping[str, Any]]) -> None:
        """Display `node_params`, the raw parameters of each selected node."""
        for name, field in self.fields.items():
            first = node_params[0].get(name, UNSET)
            field.set_value(
                first if all(raw.get(name, UNSET) == first for raw in node_params) else MIXED
            )
        for param in self._conditional_params:
            field = self.fields[param.name]
            is_visible = field.input.hasFocus() or any(map(param.is_relevant, node_params))
            self._rows.setRowVisible(field.widget, is_visible)

    def mark_invalid(self, invalid_params: Sequence[str | None]) -> None:
        for name, field in self.fields.items():
            set_style_property(field.input, "faulty", name in invalid_params)
