"""The options dialog for weight exports."""

from typing import Any

from PySide6.QtCore import QLocale, Qt
from PySide6.QtWidgets import QDialog

from haibal_gui.backends.exports import SOURCE_LAYOUT
from haibal_gui.core.layer.weight_layouts import LAYOUTS
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.io import registry
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.fields import create_form_layout
from haibal_gui.ui.panels.weights.source_files import get_target_layer
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.ui.widgets.controls import (
    CompactComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
)

_DESCRIPTIONS = {
    False: "One array for each weight, with that layout's names and axis order.",
    True: "A directory with one table for each weight, in HAIBAL's names and layout.",
}


def get_selected_layer(controller: DocumentController) -> NodePath | None:
    """Return the path of the selected layer or subnet, or of the selected block's target."""
    if (node := controller.selected_node) is None:
        return None
    result, target = (
        controller.graph_analysis.results[node.name],
        get_target_layer(controller, node.name),
    )
    path = (
        target[0] if target else (node.name,) if result.weights or result.subnet_analyses else None
    )
    return path and (*controller.document.subnet_path, *path)


class WeightExportDialog(QDialog):
    """Asks for the layers, and for the layout and format or LabVIEW's decimal mark."""

    def __init__(self, window: WindowContext, is_labview: bool) -> None:
        super().__init__(window)
        self.setWindowTitle("Export for LabVIEW" if is_labview else "Export Weights")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._window, self._is_labview, self._form_layout = window, is_labview, create_form_layout()
        self._layer_path = get_selected_layer(window.editor)
        self.choosers: dict[str, CompactComboBox] = {}
        layer_option = (
            {f"only {format_path(self._layer_path)}"[:80]: True} if self._layer_path else {}
        )
        self._add_chooser("layers", {"all": False, **layer_option})
        if is_labview:
            self._add_chooser("decimal mark", {"point (1.5)": ".", "comma (1,5)": ","})
            self.choosers["decimal mark"].setCurrentIndex(QLocale.system().decimalPoint() == ",")
        else:
            layouts = {title: layout for layout, title in LAYOUTS.items()}
            if window.editor.diagram.metadata.checkpoint:
                layouts["The checkpoint's keys"] = SOURCE_LAYOUT
            self._add_chooser("layout", layouts)
            exporters = registry.list_exporters_with_option("layout")
            self._add_chooser(
                "format", {exporter.extension: exporter.extension for exporter in exporters}
            )
        self.ok_button = create_button("Export…", self._export_weights)
        self.ok_button.setDefault(True)
        buttons = create_row(None, create_button("Cancel", self.reject), self.ok_button)
        description = create_label(_DESCRIPTIONS[is_labview], "muted")
        self.setLayout(
            create_column(description, self._form_layout, buttons, margin=14, spacing=12)
        )

    def _add_chooser(self, name: str, options: dict[str, Any]) -> None:
        chooser = self.choosers[name] = CompactComboBox()
        chooser.setAccessibleName(name)
        for text, value in options.items():
            chooser.addItem(text, value)
        self._form_layout.addRow(create_label(name), chooser)

    def _export_weights(self) -> None:
        options = {name: chooser.currentData() for name, chooser in self.choosers.items()}
        window, title = self._window, self.windowTitle()
        layer, files = self._layer_path if options["layers"] else None, window.files
        self.accept()
        if not self._is_labview:
            files.prompt_and_export(
                "Weights", options["format"], layout=options["layout"], layer=layer
            )
        elif directory := dialogs.prompt_directory(window, title, files.get_initial_directory()):
            has_tables = any(directory.glob("*.txt"))
            question = (
                f"{directory.name} already contains tables. Replace those with the same names?"
            )
            if not has_tables or dialogs.ask_question(window, question, ["Replace"]):
                decimal_mark = options["decimal mark"]
                files.export_to_path(
                    directory, to="labview", decimal_mark=decimal_mark, layer=layer
                )
