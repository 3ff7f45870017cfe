"""The Model menu's weight commands. Each imports its dialog on first use."""

from pathlib import Path

from PySide6.QtWidgets import QWidget

from haibal_gui.model.nodes import replace
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.window_context import WindowContext


def get_checkpoint_reference(controller: DocumentController) -> str | None:
    """Return the file reference of the diagram's checkpoint, or None."""
    reference = (controller.diagram.metadata.checkpoint or {}).get("file")
    return reference if isinstance(reference, str) and reference else None


def load_checkpoint(window: WindowContext) -> None:
    from haibal_gui.ui.panels.weights.source_files import ask_weight_file

    if file := ask_weight_file(window, window.editor, "Load Checkpoint"):
        review_matching(window, file)


def review_matching(window: WindowContext, file: Path | None = None) -> None:
    """Match `file` (default: the current checkpoint) to the layers and open the review dialog."""
    from haibal_gui.ui.panels.weights.matching_dialog import MatchingDialog
    from haibal_gui.ui.panels.weights.matching_model import MatchingTable, build_matching_table

    controller = window.editor
    document, diagram = controller.document, controller.diagram.create_snapshot()
    checkpoint_path = file or diagram.resolve_path(get_checkpoint_reference(controller) or "")
    last_edit = document.history.undo_stack[-1:]

    def done(table: MatchingTable) -> None:
        if controller.document is not document:
            controller.status_message.emit(
                f"{checkpoint_path.name} was not loaded: the active tab changed."
            )
        elif document.history.undo_stack[-1:] != last_edit:
            review_matching(window, file)
        else:
            MatchingDialog(window, controller, table).open()

    window.task_runner.run_task(
        f"Matching {checkpoint_path.name}",
        lambda _: build_matching_table(diagram, checkpoint_path),
        done,
    )


def remove_checkpoint(window: WindowContext) -> None:
    with window.editor.record_edit("Remove checkpoint") as transaction:
        transaction.set_metadata(replace(transaction.diagram.metadata, checkpoint=None))


def locate_file(parent: QWidget, controller: DocumentController, reference: str) -> None:
    """Ask for the new location of `reference`, and update every use of it in the diagram."""
    from haibal_gui.serialization.referenced_files import relocate_reference
    from haibal_gui.ui.panels.weights.source_files import ask_weight_file
    from haibal_gui.ui.widgets import dialogs

    title = f"Locate {Path(reference).name}"
    # A reference without an extension is a directory of text tables.
    if Path(reference).suffix:
        file = ask_weight_file(parent, controller, title)
    else:
        file = dialogs.prompt_directory(
            parent.window(), title, controller.diagram.directory or Path.cwd()
        )
    if file:
        with controller.record_edit(title) as transaction:
            relocate_reference(transaction, reference, file)
        controller.check_referenced_files()


def export_weights(window: WindowContext, labview: bool = False) -> None:
    from haibal_gui.ui.panels.weights.export_dialog import WeightExportDialog

    WeightExportDialog(window, labview).open()


def create_values_panel(window: WindowContext) -> QWidget:
    from haibal_gui.ui.panels.weights.values_panel import ValuesPanel

    panel = ValuesPanel(window.editor, window.shape_panel.table)
    window.docks["values_dock"].visibilityChanged.connect(panel.schedule_refresh)
    return panel
