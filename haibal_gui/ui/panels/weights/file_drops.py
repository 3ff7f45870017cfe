"""Dispatches a file that is dropped on the canvas: a model, a checkpoint or weights."""

from pathlib import Path

from haibal_gui.analysis.weights.definitions import is_define_weights
from haibal_gui.core.errors import FileError, HaibalError
from haibal_gui.editing.placement import Point
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.io.importing import load_diagram, select_importer
from haibal_gui.serialization import arrays
from haibal_gui.serialization.arrays import pickles
from haibal_gui.serialization.json_files import read_bytes
from haibal_gui.ui.canvas import insertion
from haibal_gui.ui.panels.weights.commands import review_matching
from haibal_gui.ui.panels.weights.source_files import WeightFileAssigner
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs

_ARRAY_EXTENSIONS = {
    ".safetensors",
    ".npz",
    ".npy",
    ".csv",
    ".tsv",
    ".txt",
    *pickles.PICKLE_EXTENSIONS,
}


def handle_file_drop(window: WindowContext, path: Path, position: Point) -> None:
    """Assign `path` to the block or layer at `position`, or else load it as the checkpoint.

    A file that contains no weights is opened as a diagram.
    """
    controller = window.editor
    extension = path.suffix.lower()
    is_index = extension == ".json" and path.is_file() and b'"weight_map"' in read_bytes(path, 4096)
    if not controller.diagram.nodes or (extension == ".json" and not is_index):
        window.files.open_file(path)
        return
    drop_target, name = (
        (controller.document, controller.document.subnet_path),
        window.canvas.scene.find_node_at(*position),
    )

    def done(model_label: str | None) -> None:
        if drop_target != (controller.document, controller.document.subnet_path):
            controller.status_message.emit(
                f"{path.name} was not loaded: another graph is now open."
            )
            return
        assigner, node = (
            WeightFileAssigner(window, controller, window.task_runner, path),
            controller.graph_analysis.locate((name or "",)),
        )
        question = f"{path.name} is a complete {model_label}."
        if name and node and is_define_weights(node.node):
            assigner.assign_to_block(name)
            return
        answer = model_label is not None and dialogs.ask_question(
            window, question, ["Open", "Use Its Weights"]
        )
        if answer == "Open":
            window.files.open_file(path)
        elif answer is None:
            return
        elif name and node and node.result.weights:
            position = insertion.get_position_after(window.canvas.scene, name)
            assigner.assign_to_layer(
                (name,), insertion.find_free_position(window.canvas.scene, *position)
            )
        else:
            review_matching(window, path)

    def failed(error: HaibalError) -> None:
        if is_index or extension in _ARRAY_EXTENSIONS:
            window.show_error(str(error))
        else:
            window.files.open_file(path)

    window.task_runner.run_task(
        f"Reading {path.name}", lambda _: _find_model_label(path), done, failed
    )


def _find_model_label(path: Path) -> str | None:
    """Return the importer's label if the array file `path` is also a model, or else None.

    Raises FileError if `path` holds no arrays.
    """
    if not arrays.open_arrays(path).entries:
        raise FileError(f"{path} holds no arrays. Choose another file.")
    if path.suffix.lower() in {".json", *_ARRAY_EXTENSIONS}:
        return None
    try:
        load_diagram(path)
    except FileError:
        return None
    return select_importer(ImportSource(path)).label
