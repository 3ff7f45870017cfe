"""Menu commands for runs and probes. The Run panel itself is imported on first use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, cast

from PySide6.QtCore import QTimer

from haibal_gui.editing.placement import Point
from haibal_gui.io import registry
from haibal_gui.layers.attention.base import AttentionBase
from haibal_gui.model.nodes import ProbeRef, Wire
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.run.settings import SCORES_OUTPUT
from haibal_gui.ui.panels.window_context import WindowContext

if TYPE_CHECKING:
    from haibal_gui.ui.panels.run.panel import RunPanel

DOCK_NAME = "run_dock"


def create_run_panel(window: WindowContext) -> RunPanel:
    from haibal_gui.ui.panels.run.panel import RunPanel

    return RunPanel(window)


def show_run_panel(window: WindowContext) -> RunPanel:
    return cast("RunPanel", window.show_dock(DOCK_NAME))


def run_model(window: WindowContext) -> None:
    """Show the Run panel and start a run after it is painted, as importing the runtime blocks."""
    run_panel = show_run_panel(window)
    QTimer.singleShot(0, run_panel, run_panel.start_run)


def profile_layers(window: WindowContext) -> None:
    from haibal_gui.ui.panels.run.profiler import Profiler

    (window.findChild(Profiler) or Profiler(window)).start_profile()


def get_selected_output(controller: DocumentController) -> ProbeRef | None:
    """Return the tensor on the selected wire, or the selected node's first output."""
    input_ref, graph_analysis = controller.document.selected_wire, controller.graph_analysis
    wire = (
        graph_analysis.graph.nodes[input_ref.node].get_wire(input_ref.port, input_ref.slot)
        if input_ref
        else None
    )
    wire = wire or (Wire(controller.selected_node.name) if controller.selected_node else None)
    if wire is None or graph_analysis.get_tensor(wire) is None:
        return None
    output_index = graph_analysis.results[wire.node].get_output_index(wire.output)
    return (*controller.document.subnet_path, wire.node), wire.output if output_index else None


def get_selected_scores(controller: DocumentController) -> ProbeRef | None:
    """Return a probe for the selected node's attention scores, if it has any."""
    probe_ref = get_selected_output(controller)
    is_attention = probe_ref and issubclass(
        controller.graph_analysis.results[str(probe_ref[0][-1])].config.layer_class, AttentionBase
    )
    return (probe_ref[0], SCORES_OUTPUT) if probe_ref and is_attention else None


def get_selected_probes(controller: DocumentController) -> list[ProbeRef]:
    """Return the existing probes on the selected wire or node."""
    probes = controller.diagram.metadata.run_setup.probes
    probe_refs = (
        (get_selected_output(controller), get_selected_scores(controller)) if probes else ()
    )
    return [
        probe_ref for probe_ref in dict.fromkeys(probe_refs) if probe_ref and probe_ref in probes
    ]


def handle_input_drop(window: WindowContext, path: Path, position: Point) -> bool:
    """Run the model on `path` if it was dropped on an Input. Return whether it was handled."""
    controller, name = window.editor, window.canvas.scene.find_node_at(*position)
    if (
        name is None
        or controller.document.subnet_path
        or controller.diagram.nodes[name].type != "Input"
    ):
        return False
    if registry.is_model_extension(path.suffix.lower()):
        return False
    show_run_panel(window).set_input_file(name, path)
    return True
