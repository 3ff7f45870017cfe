"""The inspector: the selected nodes' parameters, or with none selected, the variables."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QEvent, QSize, Qt, Signal
from PySide6.QtWidgets import QFormLayout, QScrollArea, QToolButton, QWidget

from haibal_gui.analysis.weights.definitions import is_define_weights
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import COMMON_PARAMS
from haibal_gui.core.layer.params import BoolParam, Param
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing import node_edits
from haibal_gui.editing.layer_reference import get_layer_summary
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, REPEAT, SubnetInstance
from haibal_gui.model.nodes import Node
from haibal_gui.ui.canvas.render_data import list_node_problems
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.panels.fields import ParamForm, create_form_layout
from haibal_gui.ui.panels.variables import VariablesPage
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    SEVERITY_SYMBOLS,
    LazyComboBox,
    LiveLineEdit,
    clear_layout,
    create_button,
    create_column,
    create_container,
    create_label,
    create_row,
    escape_tooltip,
)

if TYPE_CHECKING:
    from haibal_gui.ui.panels.weights.form import WeightsForm

_MAX_PROBLEM_COUNT = 3
_MAX_OWNER_COUNT = 500
_MAX_FORCED_WIDTH_PX = 480


class NodesPage(QWidget):
    """Edits the parameters that the selected nodes have in common."""

    def __init__(
        self, controller: DocumentController, task_runner: TaskRunner, advanced_open: bool
    ) -> None:
        super().__init__()
        self._controller = controller
        self._node_names = list(controller.selection)
        results, node = controller.graph_analysis.results, controller.selected_node
        layer_classes = list(
            dict.fromkeys(results[name].config.layer_class for name in self._node_names)
        )
        common_params = [
            p
            for p in layer_classes[0].params.values()
            if all(p.name in k.params for k in layer_classes)
        ]
        self._name_edit, self._form_layout, self._message_layout = (
            LiveLineEdit(),
            create_form_layout(),
            create_column(),
        )
        self._shown_messages: list[tuple[str, str]] = []
        self._owner_chooser: LazyComboBox | None = None
        self._order_label = create_label()
        self.weights_form: WeightsForm | None = None
        title = create_label(
            layer_classes[0].title[:60] if node else format_count(len(self._node_names), "node"),
            "heading",
        )
        description = (
            get_layer_summary(layer_classes[0])
            if node
            else format_list((layer_class.title for layer_class in layer_classes), maximum=4)
        )
        # A Define Weights block omits the description, to leave room for its weights.
        description_labels = (
            []
            if node and is_define_weights(node)
            else [create_label(description, "muted", wrap=True)]
        )
        layout = create_column(title, *description_labels, self._form_layout, margin=MARGIN_PIXELS)
        if node:
            self._add_name_and_order_rows(node)
        if node and is_define_weights(node):
            from haibal_gui.ui.panels.weights import form as weights_form

            self.weights_form = weights_form.WeightsForm(
                controller, task_runner, node.name, self._form_layout
            )
        basic_params = (
            [] if self.weights_form else [param for param in common_params if not param.is_advanced]
        )
        unknown_params = [
            key for key in (node.params if node else ()) if key not in layer_classes[0].params
        ]
        self._forms = [
            self._create_form(
                [*basic_params, *map(_create_undeclared_param, unknown_params[:50])],
                self._form_layout,
            )
        ]
        self._advanced_params = [param for param in common_params if param.is_advanced]
        self.advanced_toggle = QToolButton()
        if self.weights_form:
            layout.addWidget(self.weights_form)
        self.message_area = create_container(self._message_layout)
        layout.addWidget(self.message_area)
        if self._advanced_params:
            self._advanced_layout = create_column()
            self.advanced_toggle.setText("Advanced")
            self.advanced_toggle.setCheckable(True)
            self.advanced_toggle.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
            self.advanced_toggle.setArrowType(Qt.ArrowType.RightArrow)
            self.advanced_toggle.setIconSize(QSize(8, 8))
            self.advanced_toggle.setStyleSheet("background: transparent; padding-left: 0")
            self.advanced_toggle.toggled.connect(self._show_advanced)
            layout.addLayout(create_row(self.advanced_toggle, None))
            layout.addLayout(self._advanced_layout)
            self.advanced_toggle.setChecked(advanced_open)
        has_weights = "trainable" in layer_classes[0].params or issubclass(
            layer_classes[0], SubnetInstance
        )
        if node and (has_weights or node.shares):
            self._add_tying_row()
        layout.addStretch()
        self.setLayout(layout)
        self.refresh()

    def _create_form(self, params: list[Param[Any]], rows: QFormLayout | None = None) -> ParamForm:
        param_form = ParamForm(params, self._set_param, self._controller.graph_analysis.scope, rows)
        param_form.setParent(self)
        param_form.hide()
        return param_form

    def _add_name_and_order_rows(self, node: Node) -> None:
        if node.type not in ANNOTATION_TYPES:
            self._name_edit.setObjectName("node_name")
            self._name_edit.editingFinished.connect(self._rename_node)
            self._form_layout.addRow(create_label("name"), self._name_edit)
        if node.type in ("Input", "Output"):
            earlier, later = (
                create_button(text, partial(self._reorder_node, step))
                for text, step in (("Earlier", -1), ("Later", 1))
            )
            self._form_layout.addRow(
                create_label("order"), create_row(self._order_label, None, earlier, later)
            )

    def _add_tying_row(self) -> None:
        self._owner_chooser = LazyComboBox(self._list_tie_candidates, self._tie_weights)
        self._owner_chooser.setObjectName("shares")
        self._owner_chooser.setToolTip(
            escape_tooltip("Tie the weights to another layer's (`shares` in the file).")
        )
        self._form_layout.addRow(create_label("tied weights"), self._owner_chooser)

    def _list_tie_candidates(self) -> list[tuple[str, NodePath | None]]:
        """Return the label and path of each layer that this node can tie its weights to."""
        graph = self._controller.graph_analysis.graph
        node = graph.nodes[self._node_names[0]]
        layer_type = self._controller.graph_analysis.results[node.name].config.layer_class
        types = {
            node.type,
            *(n for n, t in LAYER_REGISTRY.items() if layer_type.can_share_weights(t)),
        }
        candidates = (
            n
            for n in graph.list_in_file_order()
            if n.type in types and n is not node and not n.shares
        )
        return [
            ("none", None),
            *((n.name, (n.name,)) for n in islice(candidates, _MAX_OWNER_COUNT)),
        ]

    def _tie_weights(self, owner: NodePath | None) -> None:
        with self._controller.record_edit("Tie weights") as transaction:
            node_edits.tie_weights(transaction, self._node_names[0], owner)

    def _reorder_node(self, step: int) -> None:
        with self._controller.record_edit("Reorder", allow_background=True) as transaction:
            node_edits.reorder_port(transaction, self._node_names[0], step)

    def _rename_node(self) -> None:
        old, new = self._node_names[0], self._name_edit.text().strip()
        # Removing the page also emits editingFinished, which must not start a nested edit.
        if self._name_edit.isModified() and self.isVisible() and old in self._controller.selection:
            self._name_edit.setModified(False)
            self._name_edit.setText(old)
            self._controller.rename_node(old, new)

    def _set_param(self, param: str, raw: Any, is_typing: bool) -> None:
        names, gesture = self._node_names, (id(self), param) if is_typing else None

        def change(transaction: Transaction) -> None:
            for name in names:
                node_edits.set_params(transaction, name, {param: raw})

        self._controller.run_bulk_edit(f"Change {param}", change, len(names), gesture=gesture)

    def _show_advanced(self, is_expanded: bool) -> None:
        self.advanced_toggle.setArrowType(
            Qt.ArrowType.DownArrow if is_expanded else Qt.ArrowType.RightArrow
        )
        if len(self._forms) == 1:
            self._forms.append(self._create_form(self._advanced_params))
            self._advanced_layout.addWidget(self._forms[1])
            self.refresh()
        self._forms[1].setVisible(is_expanded)

    def focus_param(self, param: str) -> QWidget | None:
        """Focus the editor of `param` and return it, or return None if there is none."""
        if any(advanced.name == param for advanced in self._advanced_params):
            self.advanced_toggle.setChecked(True)
        widget = next((f.fields[param].input for f in self._forms if param in f.fields), None)
        widget = self._owner_chooser if param == "shares" else widget or self.weights_form
        if widget:
            widget.setFocus(Qt.FocusReason.TabFocusReason)
        return widget

    def refresh(self) -> None:
        controller, graph_analysis = self._controller, self._controller.graph_analysis
        nodes = [graph_analysis.graph.nodes[name] for name in self._node_names]
        # Layer types may have different defaults, and a node may state its default explicitly.
        layer_classes = [graph_analysis.results[node.name].config.layer_class for node in nodes]
        defaults = {c: _get_bool_defaults(c) for c in set(layer_classes)}
        node_params = [
            _resolve_bool_fallbacks(c, defaults[c] | node.params)
            for c, node in zip(layer_classes, nodes, strict=True)
        ]
        for param_form in self._forms:
            param_form.show_values(node_params)
        if len(nodes) > 1:
            return
        node = nodes[0]
        if not self._name_edit.isModified():
            self._name_edit.setText(node.name)
        if node.type in ("Input", "Output"):
            siblings = graph_analysis.graph.find_by_type(node.type)
            self._order_label.setText(f"{siblings.index(node) + 1} of {len(siblings)}")
        if self._owner_chooser:
            self._owner_chooser.show_choice(format_path(node.shares) if node.shares else "none")
        if self.weights_form:
            self.weights_form.refresh()
        problems = list_node_problems(
            graph_analysis, node.name, controller.analysis.top, controller.document.subnet_path
        )
        for param_form in self._forms:
            param_form.mark_invalid([problem.diagnostic.param for problem in problems])
        messages = [
            ("note", p.message)
            if p.diagnostic.is_unconnected
            else (p.severity, f"{SEVERITY_SYMBOLS[p.severity]}  {p.message}")
            for p in problems[:_MAX_PROBLEM_COUNT]
        ]
        if messages != self._shown_messages:
            self._shown_messages = messages
            clear_layout(self._message_layout)
            for role, text in messages:
                self._message_layout.addWidget(create_label(text, role, wrap=True))


def _get_bool_defaults(layer_class: type[Layer]) -> dict[str, Any]:
    return {
        name: param.default
        for name, param in layer_class.params.items()
        if isinstance(param, BoolParam) and isinstance(param.default, bool) and not param.enabled_by
    }


def _resolve_bool_fallbacks(layer_class: type[Layer], raw_params: dict[str, Any]) -> dict[str, Any]:
    """Give each unset boolean parameter that has a fallback its fallback's raw value."""
    return raw_params | {
        name: raw_params.get(fallback)
        for name, fallback in layer_class.param_fallbacks
        if isinstance(layer_class.params[name], BoolParam) and raw_params.get(name) is None
    }


def _create_undeclared_param(name: str) -> Param[Any]:
    """Return a Param for a key that the layer does not declare, so that it can be cleared."""
    if name in COMMON_PARAMS:
        return COMMON_PARAMS[name]
    param = Param[Any]("Unknown parameter for this layer. Clear it to remove it.", default=None)
    param.name = name
    return param


class Inspector(QScrollArea):
    """Shows a NodesPage for the selection, or the variables if nothing is selected."""

    weights_shown = Signal()  # The page of a Define Weights node was opened.

    def __init__(self, controller: DocumentController, task_runner: TaskRunner) -> None:
        super().__init__()
        self.setObjectName("inspector")
        self.setWidgetResizable(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._controller, self._task_runner = controller, task_runner
        self._page_key: object = None
        self._node_names: list[str] = []
        self._is_advanced_open = False
        self._shows_problems = True
        self.page: NodesPage | VariablesPage = VariablesPage(controller)
        self.setWidget(self.page)
        controller.selection_changed.connect(self._on_selection_changed)
        controller.graph_reset.connect(self._update_page)
        controller.edit_cancelled.connect(self._update_page)
        controller.graph_changed.connect(self._on_diagram_changed)
        controller.reveal_requested.connect(self._reveal_param)

    def sizeHint(self) -> QSize:
        return QSize(440, 300)

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.LayoutRequest:
            self._fit_minimum_width()
        return super().event(event)

    def _fit_minimum_width(self) -> None:
        """Widen the dock to the page, which has no horizontal scroll bar."""
        width = self.page.minimumSizeHint().width() + self.verticalScrollBar().sizeHint().width()
        self.setMinimumWidth(min(width, _MAX_FORCED_WIDTH_PX))

    def focus_first_param(self) -> None:
        """Move keyboard focus to the first parameter."""
        node = self._controller.selected_node
        params = (
            self._controller.graph_analysis.results[node.name].config.layer_class.params
            if node
            else {}
        )
        main_param = next((name for name in params if name != REPEAT), next(iter(params), ""))
        if not (isinstance(self.page, NodesPage) and self.page.focus_param(main_param)):
            self.page.setFocus()
            self.page.focusNextChild()

    def focus_weight(self, weight: str) -> None:
        """Focus the editor of `weight` on the selected Define Weights node."""
        form = self.page.weights_form if isinstance(self.page, NodesPage) else None
        if form and (field := form.focus_weight(weight)):
            self.ensureWidgetVisible(field)

    def set_problems_visible(self, is_visible: bool) -> None:
        """Show or hide the selected node's messages. Invalid fields stay marked."""
        self._shows_problems = is_visible
        if isinstance(self.page, NodesPage):
            self.page.message_area.setVisible(is_visible)

    def _on_selection_changed(self) -> None:
        if list(self._controller.selection) != self._node_names:
            self._update_page()

    def _on_diagram_changed(self, update: GraphUpdate) -> None:
        if update.is_node_list_changed or not self._controller.selection.keys().isdisjoint(
            update.changed_nodes
        ):
            self._update_page()

    def _update_page(self) -> None:
        """Refresh the page. Rebuild it only if its fields differ, to preserve the caret."""
        controller, graph_analysis = self._controller, self._controller.graph_analysis
        self._node_names = list(controller.selection)
        layer_classes = {
            graph_analysis.results[name].config.layer_class for name in self._node_names
        }
        fields = {(layer_class.type_name, *layer_class.params) for layer_class in layer_classes}
        node = controller.selected_node
        unknown_params = (
            node
            and node.params.keys()
            - graph_analysis.results[node.name].config.layer_class.params.keys()
        )
        page_key = (
            controller.document.document_id,
            graph_analysis.graph_id,
            self._node_names,
            fields,
            unknown_params,
        )
        if page_key == self._page_key:
            self.page.refresh()
            return
        self._page_key = None
        if isinstance(self.page, NodesPage) and self.page.advanced_toggle.isCheckable():
            self._is_advanced_open = self.page.advanced_toggle.isChecked()
        page = (
            NodesPage(controller, self._task_runner, self._is_advanced_open)
            if layer_classes
            else VariablesPage(controller)
        )
        # Removing a focused field commits its text, which can call this method again.
        self.page, self._page_key = page, page_key
        if old_page := self.takeWidget():
            old_page.setParent(self)
            old_page.hide()
            old_page.deleteLater()  # It may still be emitting a signal.
        self.set_problems_visible(self._shows_problems)
        self.setWidget(self.page)
        self._fit_minimum_width()
        if isinstance(page, NodesPage) and page.weights_form:
            self.weights_shown.emit()

    def _reveal_param(self, name: str, param: str) -> None:
        if param and isinstance(self.page, NodesPage) and (field := self.page.focus_param(param)):
            self.ensureWidgetVisible(field)
