"""Clipboard, drag-and-drop and snippet commands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QMimeData
from PySide6.QtGui import QGuiApplication, QImage

from haibal_gui.core.errors import FileError, HaibalError
from haibal_gui.core.progress import ProgressCallback, scale_progress
from haibal_gui.editing import fragments
from haibal_gui.editing.placement import Point
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.layout.metrics import GRID
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import atomic_write, diagram_json, png_snippets, referenced_files
from haibal_gui.serialization.json_files import read_bytes
from haibal_gui.ui import library
from haibal_gui.ui.canvas import insertion
from haibal_gui.ui.commands import structure
from haibal_gui.ui.commands.snippet_mime import (
    PNG_MIME,
    SNIPPET_MIME,
    build_snippet_mime_data,
    sanitize_file_stem,
)
from haibal_gui.ui.panels.run.commands import handle_input_drop
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.weights.file_analysis import analyze_diagram


class ClipboardCommands:
    """Copies nodes out of the current document and inserts pasted or dropped data."""

    def __init__(self, window: WindowContext) -> None:
        self._window, self._editor = window, window.editor

    def _prepare_fragment(self) -> tuple[Callable[[], Diagram], int]:
        """Return a thread-safe function that extracts the selection, and its node count.

        Without a selection, the function extracts the whole open graph.
        """
        editor, graph_id = self._editor, self._editor.graph_analysis.graph_id
        diagram, names = (
            editor.diagram.create_snapshot(),
            list(editor.selection or editor.graph_analysis.results),
        )
        if not editor.selection and not editor.document.subnet_path:
            return lambda: diagram, diagram.node_count
        subnet_node_count = diagram.node_count - len(diagram.nodes)
        node_count = len(names) + subnet_node_count * (
            not editor.graph_analysis.instances.isdisjoint(names)
        )
        return partial(fragments.extract_fragment, diagram, graph_id, names), node_count

    def copy_selection(self, on_done: Callable[[], object] = lambda: None) -> None:
        extract_fragment, node_count = self._prepare_fragment()

        def serialize_fragment(_: object) -> str:
            return diagram_json.to_text(
                referenced_files.rebase_references(extract_fragment(), None)
            )

        def set_clipboard(text: str) -> None:
            QGuiApplication.clipboard().setText(text)
            on_done()

        self._editor.edit_queue.run_in_order(
            "Copying", node_count, serialize_fragment, set_clipboard, self._window.show_error
        )

    def cut_selection(self) -> None:
        names = list(self._editor.selection)

        def delete() -> None:
            self._editor.set_selection(names)
            structure.delete_selection(self._editor, label="Cut")

        self.copy_selection(delete)

    def duplicate_selection(self) -> None:
        if bounds := self._window.canvas.scene.compute_bounds(self._editor.selection):
            below = bounds[0], bounds[3] + 3 * GRID
            insertion.paste_fragment(self._editor, *self._prepare_fragment(), below, "Duplicate")

    def paste_clipboard(self) -> None:
        data = QGuiApplication.clipboard().mimeData() or QMimeData()
        self.insert_mime_data(data, self._window.canvas.get_pointer_position())

    def insert_mime_data(self, data: QMimeData, position: Point) -> None:
        """Insert the dropped or pasted `data` at `position`."""
        try:
            paths = [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]
            if paths and not data.hasFormat(SNIPPET_MIME):
                for index, path in enumerate(paths):
                    self.insert_file(path, (position[0], position[1] + 16 * GRID * index))
            else:
                insertion.paste_fragment(self._editor, *_prepare_mime_reader(data), position)
        except HaibalError as error:
            self._window.show_error(str(error))

    def insert_file(self, path: Path, position: Point) -> None:
        """Insert a snippet, assign weights or run inputs at `position`, or open a model."""
        if handle_input_drop(self._window, path, position):
            return
        if not path.is_dir() and read_bytes(path, 8) == png_snippets.SIGNATURE:
            text = png_snippets.extract_diagram(read_bytes(path), path)
            insertion.paste_fragment(
                self._editor,
                partial(load_diagram, path),
                text.count(b"\n"),
                position,
                "Drop snippet",
            )
        else:
            from haibal_gui.ui.panels.weights import file_drops

            file_drops.handle_file_drop(self._window, path, position)

    def insert_saved_snippet(self, path: Path) -> None:
        canvas = self._window.canvas
        self.insert_file(
            path,
            insertion.find_free_position(canvas.scene, *canvas.view.to_scene(canvas.get_centre())),
        )

    def render_snippet(self, directory: Path | None, on_rendered: Callable[[bytes], None]) -> None:
        """Render the selection as a snippet in the background and pass the PNG to `on_rendered`."""
        from haibal_gui.ui.canvas import image_export

        extract_fragment, _ = self._prepare_fragment()

        def render_snippet(progress: ProgressCallback) -> tuple[bytes, list[str]]:
            analysis = analyze_diagram(extract_fragment(), None, scale_progress(progress, 0, 0.1))
            notices = image_export.list_weight_file_notices(analysis.diagram)
            return image_export.render_snippet(
                analysis, directory, scale_progress(progress, 0.1, 1)
            ), notices

        def deliver_snippet(result: tuple[bytes, list[str]]) -> None:
            try:
                on_rendered(result[0])
            except FileError as error:
                self._window.show_error(str(error))
            for notice in result[1]:
                self._editor.status_message.emit(notice)

        self._window.task_runner.run_task("Rendering the snippet", render_snippet, deliver_snippet)

    def create_snippet(self) -> None:
        from haibal_gui.ui.commands.snippet_dialog import SnippetDialog, decode_png

        window = self._window

        def show_preview(png: bytes) -> None:
            window.task_runner.run_task(
                "Rendering the snippet",
                lambda _: decode_png(png),
                lambda image: SnippetDialog(window, self, png, image).open(),
            )

        self.render_snippet(None, show_preview)

    def copy_snippet(self, png: bytes, image: QImage) -> None:
        QGuiApplication.clipboard().setMimeData(build_snippet_mime_data(png, image))
        self._editor.status_message.emit("The snippet is on the clipboard.")

    def save_snippet(self) -> None:
        if path := self._window.files.prompt_save_path("Save Snippet", "Snippet", ".png"):
            directory = referenced_files.resolve_file_link(path).parent
            self.render_snippet(directory, partial(self._write_snippet, path))

    def _write_snippet(self, path: Path, png: bytes) -> None:
        referenced_files.check_overwrite_allowed(self._editor.diagram, path)
        self._window.task_runner.run_task(
            f"Writing {path.name}",
            lambda _: atomic_write.write_bytes(path, png),
            lambda _: self._editor.status_message.emit(f"Wrote {path.name}."),
        ).is_cancellable = False

    def add_snippet_to_library(self, png: bytes) -> None:
        name = dialogs.prompt_text(
            self._window, "Keep in My Snippets", "Name", self._editor.document.name
        )
        if not name:
            return
        path = library.get_data_path("snippets") / f"{sanitize_file_stem(name)}.png"

        def refresh_palette(_: object) -> None:
            self._window.palette_panel.populate_tree()
            self._editor.status_message.emit(f"{path.stem} is in the palette, under My snippets.")

        if not path.exists() or dialogs.ask_question(
            self._window, f"{path.stem} exists already.", ["Replace"]
        ):
            task = self._window.task_runner.run_task(
                "Saving the snippet", lambda _: library.write_data_file(path, png), refresh_palette
            )
            task.is_cancellable = False


def _prepare_mime_reader(data: QMimeData) -> tuple[Callable[[], Diagram], int]:
    """Return a function that parses the diagram in `data`, and its line count.

    The line count approximates the node count.
    """
    payloads = (bytes(data.data(mime_type).data()) for mime_type in (SNIPPET_MIME, PNG_MIME))
    png = next((png for png in payloads if png.startswith(png_snippets.SIGNATURE)), None)
    if png is None and data.hasImage():
        from haibal_gui.ui.canvas.image_export import encode_png

        png = encode_png(QImage(data.imageData()))
    if png is None and not data.text().lstrip().startswith("{"):
        raise FileError(
            "That is not a diagram. Paste or drop copied nodes, a PNG snippet or a file."
        )
    text = (
        png_snippets.extract_diagram(png, "That") if png else data.text().encode(errors="replace")
    )
    return partial(diagram_files.parse_diagram, text, "That" if png else "That text"), text.count(
        b"\n"
    )
