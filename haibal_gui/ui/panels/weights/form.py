"""The inspector's form for a Define Weights block."""

from itertools import islice
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFormLayout, QGridLayout, QWidget

from haibal_gui.analysis.weight_tables import SourceValidation
from haibal_gui.analysis.weights.definitions import iter_target_candidates, list_upstream_layers
from haibal_gui.analysis.weights.source_validation import (
    format_layout_error,
    get_weight_mapping,
    plan_sources,
    rename_sources,
)
from haibal_gui.core.errors import FileError
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutError
from haibal_gui.core.node_paths import NodePath, format_path, path_to_json
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.editing import node_edits
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.fields import sync_text
from haibal_gui.ui.panels.weights.commands import locate_file
from haibal_gui.ui.panels.weights.source_files import (
    WeightFileAssigner,
    ask_weight_file,
    get_target_layer,
)
from haibal_gui.ui.panels.weights.weight_row import (
    WeightRow,
    WeightRowState,
    create_tool_button,
    create_weight_title,
)
from haibal_gui.ui.tasks.task_runner import TaskRunner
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
from haibal_gui.weights.source_files import BlockFiles

_MAX_INDEXED_ANCESTORS = 1000
_MAX_OPTION_COUNT = 20_000
_MAX_ROW_COUNT = 200


def create_layout_chooser(name: str, tooltip: str) -> CompactComboBox:
    chooser = CompactComboBox()
    chooser.setObjectName(name)
    chooser.setAccessibleName(name)
    chooser.setToolTip(escape_tooltip(tooltip))
    for layout, layout_title in LAYOUTS.items():
        chooser.addItem(layout_title, layout)
    return chooser


def _create_grid() -> QGridLayout:
    grid = QGridLayout()
    grid.setContentsMargins(0, 0, 0, 0)
    grid.setHorizontalSpacing(8)
    grid.setVerticalSpacing(4)
    grid.setColumnStretch(2, 1)
    return grid


class WeightsForm(QWidget):
    """One row per weight. The other editors are added to `fields`, so that labels align."""

    def __init__(
        self,
        controller: DocumentController,
        task_runner: TaskRunner,
        block_name: str,
        fields: QFormLayout,
    ) -> None:
        super().__init__()
        self._controller, self._task_runner, self._block_name = controller, task_runner, block_name
        self._preview_layout: str | None = None  # A layout that is only previewed.
        self._row_keys: object = None
        self._missing_file: str | None = None
        self.rows: dict[str, WeightRow] = {}
        self.layer_chooser = LazyComboBox(self._list_layers, self._choose_layer)
        self.layer_chooser.setObjectName("layer")
        self.layer_chooser.setToolTip(
            escape_tooltip("Upstream layers with weights, preceded by their index.")
        )
        self.layout_chooser = create_layout_chooser(
            "layout", "The naming and axis order of the source values."
        )
        self.preview_chooser = create_layout_chooser(
            "view", "Preview another layout without editing the block."
        )
        self.layout_chooser.activated.connect(
            lambda: self._choose_layout(self.layout_chooser.currentData())
        )
        self.preview_chooser.activated.connect(
            lambda: self._set_preview_layout(self.preview_chooser.currentData())
        )
        self.file_edit, self.prefix_edit = (
            self._create_text_field("file", "one for all weights"),
            self._create_text_field("prefix"),
        )
        self.prefix_edit.setToolTip(
            escape_tooltip("The key prefix of the layer's arrays in that file.")
        )
        self.locate_button = create_button("Locate…", self._locate_missing_file, "fix")
        browse = create_tool_button(
            "…", "Choose a file with all the weights", lambda: self.choose_file(None)
        )
        browse.setObjectName("browse")
        layouts = create_row(
            self.layout_chooser, create_label("view as", "muted"), self.preview_chooser
        )
        layouts.setStretch(0, 1)
        layouts.setStretch(2, 1)
        files = create_row(self.file_edit, browse, self.prefix_edit, self.locate_button, spacing=3)
        fields.addRow(create_label("layer"), self.layer_chooser)
        fields.addRow(create_label("layout"), layouts)
        fields.addRow(create_label("file"), files)
        self._grid, self._preview_grid = _create_grid(), _create_grid()
        self._editor_widget, self.preview_widget = (
            create_container(self._grid),
            create_container(self._preview_grid),
        )
        self.setLayout(create_column(self._editor_widget, self.preview_widget))
        self.setFocusProxy(self.layer_chooser)

    def _create_text_field(self, param: str, placeholder: str = "") -> LiveLineEdit:
        field = LiveLineEdit()
        field.setObjectName(param)
        field.setAccessibleName(param)
        field.setPlaceholderText(placeholder or param)
        field.textEdited.connect(
            lambda text: self._set_params(f"Change {param}", {param: text or None}, param)
        )
        return field

    @property
    def _params(self) -> dict[str, Any]:
        return self._controller.graph_analysis.graph.nodes[self._block_name].params

    @property
    def _layout(self) -> str:
        values = self._controller.graph_analysis.results[self._block_name].config.values
        return str(values.get("layout") or "keras")

    @property
    def _sources(self) -> dict[str, Any]:
        sources = self._params.get("weights")
        return sources if isinstance(sources, dict) else {}

    def _set_params(
        self, description: str, params: dict[str, Any], gesture_key: object = None
    ) -> None:
        with self._controller.record_edit(
            description, (id(self), gesture_key) if gesture_key else None
        ) as transaction:
            node_edits.set_params(transaction, self._block_name, params)

    def _list_layers(self) -> list[tuple[str, NodePath]]:
        """Return the label and path of each upstream layer with weights, in `index` order."""
        graph_analysis = self._controller.graph_analysis
        index = {
            node.name: position
            for position, node in enumerate(list_upstream_layers(graph_analysis, self._block_name))
        }
        paths = islice(iter_target_candidates(graph_analysis, self._block_name), _MAX_OPTION_COUNT)
        in_order = sorted(paths, key=lambda path: index[str(path[0])])
        return [(f"{index[str(path[0])]}  {format_path(path)}", path) for path in in_order]

    def _choose_layer(self, path: NodePath) -> None:
        self._set_params("Choose layer", {"name": path_to_json(path), "index": None})

    def _choose_layout(self, layout: str) -> None:
        """Set `layout`, and rename the sources if each has a counterpart in that layout."""
        sources, self._preview_layout = self._sources, None
        if target := get_target_layer(self._controller, self._block_name):
            try:
                current_plan = plan_sources(
                    self._controller.graph_analysis.results[self._block_name].config.values,
                    target[1],
                    None,
                )
                renamed_sources = rename_sources(
                    sources, current_plan.mapping, get_weight_mapping(target[1], layout)
                )
            except LayoutError:
                renamed_sources = sources
            sources = renamed_sources if len(renamed_sources) == len(sources) else sources
        self._set_params("Change layout", {"layout": layout, "weights": sources})
        self.refresh()

    def _set_preview_layout(self, layout: str) -> None:
        self._preview_layout = None if layout == self._layout else layout
        self.refresh()

    def _locate_missing_file(self) -> None:
        if self._missing_file is not None:
            locate_file(self, self._controller, self._missing_file)

    def focus_weight(self, weight: str) -> QWidget | None:
        """Focus the editor of `weight` and return it, or return None if it has no row."""
        if weight not in self.rows:
            return None
        self._set_preview_layout(self._layout)
        field = self.rows[weight].input
        field.setFocus(Qt.FocusReason.TabFocusReason)
        return field

    def set_source(self, weight: str, source: Any, gesture_key: str = "") -> None:
        sources = {**self._sources, weight: source}
        if source is None:
            del sources[weight]
        self._set_params(
            f"Change {weight}", {"weights": sources}, gesture_key and (weight, gesture_key)
        )

    def choose_file(self, weight: str | None) -> None:
        window = self.window()  # A background edit can replace this form during the dialog.
        if file := ask_weight_file(window, self._controller, f"File for {weight or 'All Weights'}"):
            WeightFileAssigner(window, self._controller, self._task_runner, file).assign_to_block(
                self._block_name, weight, True
            )

    def list_array_keys(self, weight: str) -> list[tuple[str, str]]:
        """Return the label and key of each array in the file of `weight`, matching shapes first."""
        try:
            file = (
                BlockFiles(self._controller.diagram)
                .get_finder(str(self._sources[weight]["file"]))
                .file
            )
        except FileError:
            return []
        shape = next((w.sizes for w in self._get_review().layout_weights if w.name == weight), ())
        keys = sorted(file.entries, key=lambda key: not file.has_shape(key, shape))[
            :_MAX_OPTION_COUNT
        ]
        return [(f"{key}  {format_shape(file.entries[key].shape)}", key) for key in keys]

    def _get_review(self) -> SourceValidation:
        return self._controller.graph_analysis.definitions.by_node[self._block_name].validation

    def refresh(self) -> None:
        graph_analysis, params = self._controller.graph_analysis, self._params
        target = graph_analysis.definitions.by_node[self._block_name].target
        self.layer_chooser.show_choice(self._format_layer(target), target)
        self.layout_chooser.setCurrentIndex(self.layout_chooser.findData(self._layout))
        self.preview_chooser.setCurrentIndex(
            self.preview_chooser.findData(self._preview_layout or self._layout)
        )
        diagnostics = graph_analysis.get_diagnostics(self._block_name)
        for field in (self.file_edit, self.prefix_edit):
            sync_text(field, str(params.get(field.objectName()) or ""), False)
        self.prefix_edit.setVisible("file" in params or "prefix" in params)
        set_style_property(
            self.file_edit, "faulty", any(diagnostic.param == "file" for diagnostic in diagnostics)
        )
        self._missing_file = next(
            (diagnostic.file for diagnostic in diagnostics if diagnostic.file), None
        )
        self.locate_button.setVisible(self._missing_file is not None)
        self._show_rows()
        is_previewing = self._preview_layout not in (None, self._layout)
        self._editor_widget.setVisible(not is_previewing)
        self.preview_widget.setVisible(is_previewing)
        if is_previewing:
            self._show_preview(str(self._preview_layout))

    def _format_layer(self, target: NodePath | None) -> str:
        if target is None:
            return "Choose a layer"
        graph_analysis = self._controller.graph_analysis
        # The index needs a full upstream traversal, so on a long wire only the popup shows it.
        is_long_wire = any(
            islice(
                graph_analysis.graph.iter_ancestors(self._block_name), _MAX_INDEXED_ANCESTORS, None
            )
        )
        names = (
            []
            if is_long_wire
            else [node.name for node in list_upstream_layers(graph_analysis, self._block_name)]
        )
        index = f"{names.index(str(target[0]))}  " if target[0] in names else ""
        return index + format_path(target)

    def _show_rows(self) -> None:
        review, sources = self._get_review(), self._sources
        shapes = {weight.name: weight.sizes for weight in review.layout_weights}
        rows = [
            WeightRowState(
                name,
                shapes.get(name),
                sources.get(name),
                "" if name in sources else review.source_descriptions.get(name, ""),
                review.error_messages.get(name, ""),
                bool(shapes),
            )
            for name in islice({**shapes, **sources}, _MAX_ROW_COUNT)
        ]
        if (
            row_keys := [(row_state.name, row_state.shape) for row_state in rows]
        ) != self._row_keys:
            self._row_keys = row_keys
            clear_layout(self._grid)
            self.rows = {
                row_state.name: WeightRow(self, self._grid, 2 * position, row_state)
                for position, row_state in enumerate(rows)
            }
        for row_state in rows:
            self.rows[row_state.name].set_state(row_state)

    def _show_preview(self, layout: str) -> None:
        clear_layout(self._preview_grid)
        if (target := get_target_layer(self._controller, self._block_name)) is None:
            return
        try:
            slots = get_weight_mapping(target[1], layout).arrays.values()
        except LayoutError as error:
            message_label = create_label(
                format_layout_error(target[0], layout, error), "muted", wrap=True
            )
            self._preview_grid.addWidget(message_label, 0, 0, 1, 3)
            return
        for position, slot in enumerate(slots):
            keras_names = ", ".join(dict.fromkeys(slot.weights))
            message_label = create_label(
                f"Keras's {keras_names}{slot.conversion and f': {slot.conversion}'}", "muted", True
            )
            self._preview_grid.addWidget(
                create_weight_title(slot.name, format_shape(slot.shape)), position, 0
            )
            self._preview_grid.addWidget(message_label, position, 2)
