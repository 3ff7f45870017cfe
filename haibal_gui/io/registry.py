"""Every importer and exporter. The CLI, the API, menus, file dialogs and drops read these tables.

Functions are referenced by dotted name, which `pkgutil.resolve_name` imports on first use.
The CLI imports this module at startup, so it imports nothing else from the package.
"""

from typing import Literal, NamedTuple

ExportOption = Literal["layer", "layout", "decimal_mark", "weights", "sizes"]


class Importer(NamedTuple):
    label: str  # A singular noun, as it reads within a sentence.
    extensions: tuple[str, ...]  # For file dialogs and drops. Only `detector` selects an importer.
    detector: str  # (ImportSource) -> bool, called for files and directories.
    function: str  # (ImportSource) -> Diagram
    article: str = "a"
    # The subset of `extensions` that a file of input data can also have.
    data_extensions: tuple[str, ...] = ()
    # Whether the file stores references to other files, relative to where it was saved.
    has_saved_references: bool = False


class Exporter(NamedTuple):
    name: str
    label: str
    description: str
    extension: str  # Empty for a directory.
    function: str  # (Request) -> list[str], the notes for the user.
    options: tuple[ExportOption, ...] = ("sizes",)
    is_selected_by_name: bool = False  # With `to=name`, because `extension` is ambiguous.
    fixed_layout: str | None = None  # The layout that it always writes, which a caller may state.
    menu_group: str | None = None  # The section of File > Export. None omits it from that menu.
    requires_qt: bool = False
    uses_editor_sizes: bool = False  # Whether the editor passes its temporary size overrides.

    @property
    def selector(self) -> str:
        """The value of `to`, or the file extension, that selects this exporter."""
        return self.name if self.is_selected_by_name else self.extension


# The first entry whose detector accepts a path imports it.
IMPORTERS = (
    Importer(
        "diagram",
        (".json",),
        "haibal_gui.io.diagram_files.is_diagram",
        "haibal_gui.io.diagram_files.import_diagram",
        has_saved_references=True,
    ),
    Importer(
        "snippet",
        (".png",),
        "haibal_gui.io.diagram_files.is_snippet",
        "haibal_gui.io.diagram_files.import_snippet",
        data_extensions=(".png",),
        has_saved_references=True,
    ),
    Importer(
        "Keras model",
        (".json", ".h5", ".hdf5", ".keras"),
        "haibal_gui.importers.keras.loading.is_keras_model",
        "haibal_gui.importers.keras.loading.import_keras_model",
        data_extensions=(".h5", ".hdf5"),
    ),
    Importer(
        "Hugging Face model",
        (".json",),
        "haibal_gui.importers.transformers.importer.is_transformers_model",
        "haibal_gui.importers.transformers.importer.import_transformers_model",
    ),
    Importer(
        "ONNX model",
        (".onnx",),
        "haibal_gui.importers.onnx.loading.is_onnx_model",
        "haibal_gui.importers.onnx.loading.import_onnx_model",
        article="an",
    ),
)

# In the order of the Export menu and of `haibal export --help`.
EXPORTERS = (
    Exporter(
        "diagram",
        "Diagram",
        "The diagram",
        ".haibal.json",
        "haibal_gui.io.diagram_files.export_diagram",
        options=(),
    ),
    Exporter(
        "png",
        "Snippet",
        "An image with the diagram embedded",
        ".png",
        "haibal_gui.ui.canvas.image_export.export_png",
        menu_group="pictures",
        requires_qt=True,
    ),
    Exporter(
        "svg",
        "SVG Drawing",
        "A drawing for papers and slides",
        ".svg",
        "haibal_gui.ui.canvas.image_export.export_svg",
        menu_group="pictures",
        requires_qt=True,
    ),
    Exporter(
        "json",
        "Shapes as JSON",
        "Every shape, cost and problem",
        ".shapes.json",
        "haibal_gui.backends.exports.export_json_report",
        menu_group="reports",
        uses_editor_sizes=True,
    ),
    Exporter(
        "csv",
        "Shapes as CSV",
        "Every shape and cost, for a spreadsheet",
        ".csv",
        "haibal_gui.backends.exports.export_csv_report",
        menu_group="reports",
        uses_editor_sizes=True,
    ),
    Exporter(
        "onnx",
        "ONNX Model",
        "The model with its weights",
        ".onnx",
        "haibal_gui.backends.exports.export_onnx",
        options=("weights", "sizes"),
        menu_group="models",
    ),
    Exporter(
        "keras_model",
        "Keras Model",
        "The model with its weights, for keras.saving.load_model",
        ".keras",
        "haibal_gui.backends.keras_model.write_keras_model",
        options=("weights", "sizes"),
        menu_group="models",
    ),
    Exporter(
        "keras",
        "Keras Code",
        "A script that builds the model",
        ".py",
        "haibal_gui.backends.exports.export_code",
        options=("weights", "sizes"),
        is_selected_by_name=True,
        menu_group="models",
    ),
    Exporter(
        "pytorch",
        "PyTorch Code",
        "A script that builds the model",
        ".py",
        "haibal_gui.backends.exports.export_code",
        options=("weights", "sizes"),
        is_selected_by_name=True,
        fixed_layout="pytorch",
        menu_group="models",
    ),
    Exporter(
        "safetensors",
        "Safetensors Weights",
        "The weights",
        ".safetensors",
        "haibal_gui.backends.weights.write_weights",
        options=("layer", "layout", "weights", "sizes"),
    ),
    Exporter(
        "npz",
        "NumPy Weights",
        "The weights",
        ".npz",
        "haibal_gui.backends.weights.write_weights",
        options=("layer", "layout", "weights", "sizes"),
    ),
    Exporter(
        "labview",
        "LabVIEW Tables",
        "A directory with a table for each weight",
        "",
        "haibal_gui.backends.weights.write_labview",
        options=("layer", "decimal_mark", "weights", "sizes"),
        is_selected_by_name=True,
        fixed_layout="haibal",
    ),
)


def describe_importers() -> str:
    """Return the importable formats as a phrase, such as "a diagram or a Keras model"."""
    *labels, last_label = (f"{importer.article} {importer.label}" for importer in IMPORTERS)
    return f"{', '.join(labels)} or {last_label}"


def list_import_extensions() -> list[str]:
    return list(dict.fromkeys(ext for importer in IMPORTERS for ext in importer.extensions))


def is_model_extension(extension: str) -> bool:
    """Whether a file with `extension` is always a model, and never input data."""
    return any(
        extension in importer.extensions and extension not in importer.data_extensions
        for importer in IMPORTERS
    )


def list_exporter_names() -> list[str]:
    """Return the valid values of `to`."""
    return [exporter.name for exporter in EXPORTERS if exporter.is_selected_by_name]


def list_exporters_with_option(option: ExportOption) -> list[Exporter]:
    return [exporter for exporter in EXPORTERS if option in exporter.options]
