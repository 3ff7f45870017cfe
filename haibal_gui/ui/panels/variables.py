"""The diagram's variables, or inside a subnet, its name and parameters."""

from functools import partial
from typing import Any

from PySide6.QtWidgets import QGridLayout, QToolButton, QWidget

from haibal_gui.core import text_format
from haibal_gui.core.errors import EditError
from haibal_gui.editing import node_edits, subnets, substitution
from haibal_gui.model.nodes import DiagramMetadata, replace
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.fields import create_form_layout, sync_text
from haibal_gui.ui.panels.weights.checkpoint_card import CheckpointCard
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    LiveLineEdit,
    clear_layout,
    create_column,
    create_label,
    escape_tooltip,
    set_style_property,
)

_MAX_VARIABLE_COUNT = 300


class VariablesPage(QWidget):
    """The inspector page that is shown when no node is selected."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller, self._graph_id = controller, controller.graph_analysis.graph_id
        self._grid = QGridLayout()
        self._grid.setColumnStretch(0, 2)
        self._grid.setColumnStretch(1, 3)
        self._value_widgets: dict[str, tuple[LiveLineEdit, Any]] = {}
        self._new_variable_edit, self._name_edit, self._description_edit = (
            LiveLineEdit(),
            LiveLineEdit(),
            LiveLineEdit(),
        )
        self._new_variable_edit.setObjectName("new_variable")
        self._new_variable_edit.setPlaceholderText("New variable, such as d_model = 384")
        self._new_variable_edit.returnPressed.connect(self._add_variable)
        if self._graph_id is None:
            description = "Any parameter can use these names. Other names in sizes stay symbolic."
            header_items: list[Any] = [
                create_label("Variables", "heading"),
                create_label(description, "muted", wrap=True),
            ]
        else:
            rows = create_form_layout()
            rows.addRow(create_label("name"), self._name_edit)
            rows.addRow(create_label("description"), self._description_edit)
            self._name_edit.setObjectName("subnet_name")
            self._name_edit.editingFinished.connect(self._rename_subnet)
            self._description_edit.setObjectName("subnet_description")
            self._description_edit.textEdited.connect(self._set_description)
            description = "Its parameters, with their defaults. Each instance can set them."
            header_items = [
                create_label("Subnet", "heading"),
                rows,
                create_label(description, "muted", wrap=True),
            ]
        self.checkpoint_card = CheckpointCard(controller)
        self.setLayout(
            create_column(
                self.checkpoint_card,
                *header_items,
                self._grid,
                self._new_variable_edit,
                None,
                margin=MARGIN_PIXELS,
            )
        )
        self.checkpoint_card.setVisible(self._graph_id is None)
        self.refresh()

    def _get_metadata(self) -> DiagramMetadata:
        """Return the diagram's metadata, or raise EditError if another graph is now open.

        Call this inside an edit, which first waits for pending edits that may close this graph.
        """
        if self._controller.graph_analysis.graph_id != self._graph_id:
            raise EditError("The edit was discarded because another graph is now open.")
        return self._controller.diagram.metadata

    def _get_variables(self) -> dict[str, Any]:
        metadata = self._get_metadata()
        return (
            metadata.variables
            if self._graph_id is None
            else metadata.subnets[self._graph_id].params
        )

    def refresh(self) -> None:
        self.checkpoint_card.refresh()
        variables, scope = self._get_variables(), self._controller.graph_analysis.scope
        if list(variables)[:_MAX_VARIABLE_COUNT] != list(self._value_widgets):
            self._build_rows(list(variables)[:_MAX_VARIABLE_COUNT])
        for name, (field, result) in self._value_widgets.items():
            raw, text = variables[name], text_format.to_text(variables[name])
            sync_text(field, text, repr(text_format.from_text(field.text())) == repr(raw))
            value = text_format.to_text(scope.get(name))
            result.setText(f"= {value:.24}" if value != text else "")
            set_style_property(field, "faulty", raw == "")
        if self._graph_id is not None:
            sync_text(self._name_edit, self._graph_id, True)
            sync_text(
                self._description_edit,
                self._controller.diagram.metadata.subnets[self._graph_id].description,
                False,
            )

    def _build_rows(self, names: list[str]) -> None:
        clear_layout(self._grid)
        self._value_widgets = {}
        for row_index, name in enumerate(names):
            title, value, result, remove = (
                LiveLineEdit(name),
                LiveLineEdit(),
                create_label(role="muted"),
                QToolButton(),
            )
            value.setObjectName(f"variable_{name}")
            remove.setText("✕")
            remove.setToolTip(
                escape_tooltip(f"Remove {name}. Where it is used, it becomes symbolic.")
            )
            title.editingFinished.connect(
                lambda name=name, title=title: self._rename_variable(name, title)
            )
            value.textEdited.connect(lambda text, name=name: self._set_variable(name, text))
            remove.clicked.connect(lambda _=False, name=name: self._remove_variable(name))
            for column_index, widget in enumerate((title, value, result, remove)):
                self._grid.addWidget(widget, row_index, column_index)
            self._value_widgets[name] = value, result

    def _set_variable(self, name: str, text: str) -> None:
        with self._controller.record_edit(
            f"Change {name}", (id(self), name), allow_background=True
        ) as transaction:
            node_edits.set_variables(
                transaction, self._get_variables() | {name: text_format.from_text(text)}
            )

    def _add_variable(self) -> None:
        name, _, text = (part.strip() for part in self._new_variable_edit.text().partition("="))
        with self._controller.record_edit(f"Define {name}", allow_background=True) as transaction:
            if not text:
                raise EditError("Type a name and a value, as in d_model = 384.")
            node_edits.set_variables(
                transaction, self._get_variables() | {name: text_format.from_text(text)}
            )
            self._new_variable_edit.clear()

    def _remove_variable(self, name: str) -> None:
        with self._controller.record_edit(f"Remove {name}", allow_background=True) as transaction:
            node_edits.set_variables(
                transaction, {k: v for k, v in self._get_variables().items() if k != name}
            )

    def _rename_variable(self, old: str, field: LiveLineEdit) -> None:
        new = field.text().strip()
        if field.isModified() and self.isVisible():
            field.setText(old)
            change = partial(substitution.rename_variable, old_name=old, new_name=new)
            self._controller.run_bulk_edit(
                f"Rename {old}", change, self._controller.diagram.node_count
            )

    def _rename_subnet(self) -> None:
        new = self._name_edit.text().strip()
        if self._name_edit.isModified() and self._graph_id is not None and self.isVisible():
            self._name_edit.setText(self._graph_id)
            change = partial(subnets.rename_subnet, old=self._graph_id, new=new)
            self._controller.run_bulk_edit(
                "Rename subnet", change, self._controller.diagram.node_count
            )

    def _set_description(self, text: str) -> None:
        with self._controller.record_edit(
            "Describe subnet", (id(self), ""), allow_background=True
        ) as transaction:
            metadata, graph_id = self._get_metadata(), self._graph_id or ""
            subnet = replace(metadata.subnets[graph_id], description=text)
            transaction.set_metadata(
                replace(metadata, subnets=metadata.subnets | {graph_id: subnet})
            )
