"""The Verify Against Source command."""

from __future__ import annotations

from typing import TYPE_CHECKING

from haibal_gui.core.progress import ProgressCallback
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from haibal_gui.runtime.inference.verification import Verification


def has_onnx_source(controller: DocumentController) -> bool:
    reference = (controller.diagram.metadata.checkpoint or {}).get("file")
    return isinstance(reference, str) and reference.lower().endswith(".onnx")


def verify_model(window: WindowContext) -> None:
    """Compare the diagram with its ONNX file in the background, and show the first difference."""
    controller = window.editor
    document, diagram = controller.document, controller.diagram.create_snapshot()

    def run_verification(progress: ProgressCallback) -> Verification:
        from haibal_gui.runtime.inference.verification import verify_against_source

        return verify_against_source(analyze_diagram(diagram), progress=progress)

    def show_result(result: Verification) -> None:
        node = result.first and result.first.probe.node
        path = (node,) if isinstance(node, str) else node
        if path and controller.document is document and controller.analysis.locate(path):
            controller.reveal_node(path)
        dialogs.show_message(window, str(result), is_warning=result.first is not None)

    window.task_runner.start_task("Verifying the model", run_verification, show_result)
