"""The dock with the values of the selected layer's weights."""

from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QPainter, QPaintEvent, QShowEvent
from PySide6.QtWidgets import QApplication, QLabel, QSizePolicy, QWidget

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.source_validation import plan_sources
from haibal_gui.analysis.weights.tying import iter_instance_weights
from haibal_gui.core.errors import DiagramError, HaibalError
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.tensors import WeightSpec
from haibal_gui.model.diagram import Diagram
from haibal_gui.ui.documents.controller import DocumentController, GraphUpdate
from haibal_gui.ui.panels.arrays.array_view import ArrayView
from haibal_gui.ui.panels.shape_table import ShapeTable
from haibal_gui.ui.panels.weights.source_files import get_target_layer
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import (
    LazyComboBox,
    create_column,
    create_label,
    create_row,
    escape_tooltip,
    is_on_screen,
    set_style_property,
)
from haibal_gui.weights.conversion import WeightArray
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.store import WeightStore

_MAX_WEIGHT_COUNT = 5_000
_DEBOUNCE_MS = 80


class LayerWeightRef(NamedTuple):
    """Identifies one weight of one layer."""

    path: NodePath  # From the top level.
    weight: WeightSpec

    @property
    def title(self) -> str:
        return f"{format_path(self.path)}  ›  {self.weight.name}  {format_shape(self.weight.shape)}"


class _WeightReader:
    """Reads weight values from a diagram snapshot, on a worker thread."""

    def __init__(self, diagram: Diagram) -> None:
        self.diagram = diagram

    @cached_property
    def _analysis(self) -> Analysis:
        return analyze_diagram(self.diagram)

    @cached_property
    def _store(self) -> WeightStore:
        return WeightStore(self._analysis)

    def read_weight(self, weight_ref: LayerWeightRef) -> tuple[WeightArray, str]:
        """Return the values of `weight_ref` and a description of their origin."""
        path, name = weight_ref.path, weight_ref.weight.name
        self._require_valid_blocks(path)
        values = self._store.read_weight(path, name)
        key, transposed = self._store.get_owner_key(path, name)
        tie_text = f"Tied to {format_path(key.path)}{', transposed' * transposed}. "
        return values, tie_text * (key.path != path) + self._describe_origin(weight_ref)

    def _require_valid_blocks(self, path: NodePath) -> None:
        """Raise DiagramError if a block that targets `path` has an error.

        Otherwise the initializer's values would be displayed instead of the block's.
        """
        for depth in range(len(path)):
            graph_analysis = (
                self._analysis.get_graph_analysis(path[:depth])
                if isinstance(path[depth], str)
                else None
            )
            for name, block in graph_analysis.definitions.by_node.items() if graph_analysis else ():
                errors = [f for f in block.validation.diagnostics if f.severity == "error"]
                if errors and block.target == path[depth:]:
                    raise DiagramError(f"{name}: {errors[0].message}")

    def _describe_origin(self, weight_ref: LayerWeightRef) -> str:
        store = self._store
        key, _ = store.get_owner_key(weight_ref.path, weight_ref.weight.name)
        origin = store.get_origin(weight_ref.path, weight_ref.weight.name)
        if origin == "block":
            block_path = collect_effective_definitions(self._analysis.top)[key][0]
            return f"From the block {format_path(block_path)}."
        layer_match = store.matching.matches.get(key.path) if store.matching else None
        if origin == "checkpoint" and store.matching and layer_match and layer_match.binding:
            view, keys = layer_match.binding.mapping, layer_match.binding.keys
            source_keys = " + ".join(
                keys[n] for n, slot in view.arrays.items() if key.name in slot.weights
            )
            return f"From {store.matching.file.path.name}: {source_keys} ({LAYOUTS[view.layout]})."
        initializer = weight_ref.weight.initializer
        name = initializer.get("class_name") if isinstance(initializer, dict) else initializer
        return f"Not defined: values from the {name} initializer."


class _ElidedLabel(QLabel):
    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def paintEvent(self, event: QPaintEvent) -> None:
        text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.setPen(theme.get_current_theme().muted)
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, text)


class ValuesPanel(QWidget):
    """Displays one weight of the selected node, with the origin of its values."""

    def __init__(self, controller: DocumentController, shape_table: ShapeTable) -> None:
        super().__init__()
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self._controller, self._shape_table = controller, shape_table
        self._reader: _WeightReader | None = None
        self._focused_weight: str | None = None  # From a row of the shape panel or of a block.
        self._row_key: tuple[str, str] | None = None
        self._loaded_key: tuple[_WeightReader, LayerWeightRef] | None = None
        self.weight_ref: LayerWeightRef | None = None
        self.task_runner, self.view = TaskRunner(), ArrayView()
        self.chooser = LazyComboBox(self._list_options, self._load_weight)
        self.chooser.setAccessibleName("Weight")
        self.chooser.setMinimumContentsLength(20)
        self.chooser.setToolTip(escape_tooltip("The selection's weights, in Keras's layout."))
        self.origin_label, self.message = _ElidedLabel(), create_label(wrap=True)
        self.message.setAlignment(Qt.AlignmentFlag.AlignCenter)
        top = create_row(self.chooser, self.origin_label, self.task_runner, spacing=10)
        top.setStretch(0, 1)
        top.setStretch(1, 1)
        self.setLayout(layout := create_column(top, self.view, self.message, margin=8, spacing=2))
        layout.setStretch(1, 1)
        layout.setStretch(2, 1)
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._refresh)
        controller.selection_changed.connect(self.schedule_refresh)
        controller.graph_reset.connect(self._invalidate_reader)
        controller.graph_changed.connect(self._on_diagram_changed)
        shape_table.current_row_changed.connect(self._on_shape_row_changed)
        if isinstance(application := QApplication.instance(), QApplication):
            application.focusChanged.connect(self._on_focus_changed)
        self._show_message("")

    def sizeHint(self) -> QSize:
        return QSize(600, 270)

    def showEvent(self, event: QShowEvent) -> None:
        self._on_shape_row_changed()

    def schedule_refresh(self) -> None:
        if self.isVisible():
            self._debounce_timer.start()

    def _on_shape_row_changed(self) -> None:
        shape_row = self._shape_table.get_current_row()
        row_key = (shape_row.node, shape_row.entry.name) if shape_row and shape_row.entry else None
        # The shape panel also signals when an edit has only redrawn its row.
        if row_key and row_key != self._row_key and row_key[0] in self._controller.selection:
            self._focused_weight = row_key[1]
        self._row_key = row_key
        self.schedule_refresh()

    def _on_focus_changed(self, _: QWidget | None, widget: QWidget | None) -> None:
        if widget and self.isVisible() and (weight := widget.property("weight")):
            self._focused_weight = weight
            self.schedule_refresh()

    def _invalidate_reader(self) -> None:
        self._reader = None
        self.schedule_refresh()

    def _on_diagram_changed(self, update: GraphUpdate) -> None:
        if update.changed_nodes:  # Moving a node changes no value.
            self._invalidate_reader()

    def _list_weights(self) -> list[LayerWeightRef]:
        controller, subnet_path = self._controller, self._controller.document.subnet_path
        if (node := controller.selected_node) is None:
            return []
        path, result = (node.name,), controller.graph_analysis.results[node.name]
        if target := get_target_layer(controller, node.name):
            return [
                LayerWeightRef((*subnet_path, *target[0]), weight)
                for weight in target[1].result.weights
            ]
        nested_weights = islice(iter_instance_weights(result), _MAX_WEIGHT_COUNT)
        return [LayerWeightRef((*subnet_path, *path), weight) for weight in result.weights] + [
            LayerWeightRef((*subnet_path, *path, *inner_path), weight)
            for inner_path, _, weight in nested_weights
        ]

    def _list_options(self) -> list[tuple[str, LayerWeightRef]]:
        return [(weight_ref.title, weight_ref) for weight_ref in self._list_weights()]

    def _get_focused_weight(self) -> str | None:
        """Return the Keras name of the weight whose row was last selected or focused."""
        controller, name = self._controller, self._focused_weight
        if (
            name
            and controller.selected_node
            and (target := get_target_layer(controller, controller.selected_node.name))
        ):
            with suppress(LayoutError, KeyError):
                block = controller.graph_analysis.results[
                    controller.selected_node.name
                ].config.values
                return plan_sources(block, target[1], None).mapping.arrays[name].weights[0]
        return name

    def _refresh(self) -> None:
        if not is_on_screen(self):
            return
        weight_refs, focused_weight, previous_ref = (
            self._list_weights(),
            self._get_focused_weight(),
            self.weight_ref,
        )
        self._focused_weight = None
        if not weight_refs:
            self.task_runner.cancel_tasks()
            self.weight_ref = self._loaded_key = None
            self.chooser.hide()
            self._show_message("Select a layer or a Define Weights block to see its weights.")
            return
        self._load_weight(
            max(
                weight_refs,
                key=lambda s: (
                    s.weight.name == focused_weight,
                    previous_ref is not None
                    and (s.path, s.weight.name) == (previous_ref.path, previous_ref.weight.name),
                ),
            )
        )

    def _load_weight(self, weight_ref: LayerWeightRef) -> None:
        reader = self._reader = self._reader or _WeightReader(
            self._controller.diagram.create_snapshot()
        )
        if self._loaded_key == (reader, weight_ref):
            return
        if weight_ref != self.weight_ref:
            self._show_message("")
        self.weight_ref, self._loaded_key = weight_ref, (reader, weight_ref)
        self.chooser.show_choice(weight_ref.title)
        self.chooser.show()
        self.task_runner.cancel_tasks()

        def done(result: tuple[WeightArray, str]) -> None:
            self.origin_label.setText(result[1])
            self.origin_label.setToolTip(escape_tooltip(result[1]))
            self.message.hide()
            self.view.show()
            self.view.show_array(result[0], parts=weight_ref.weight.parts)

        def failed(error: HaibalError) -> None:
            self._show_message(str(error), "error")

        self.task_runner.run_task("Reading", lambda _: reader.read_weight(weight_ref), done, failed)

    def _show_message(self, text: str, role: str = "muted") -> None:
        self.origin_label.clear()
        self.view.hide()
        self.message.setText(text[:500])
        set_style_property(self.message, "role", role)
        self.message.show()
