"""Profile the model, and show each layer's time in the Costs table and on the canvas."""

from functools import partial

from PySide6.QtCore import QObject

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.model.comparison import is_same_model
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.ui.canvas.metric_colours import NodeMetric
from haibal_gui.ui.documents.document import Document, LayerProfile
from haibal_gui.ui.documents.shape_rows import format_duration
from haibal_gui.ui.panels.run.run_result import RunRequest, get_effective_settings, load_inputs
from haibal_gui.ui.panels.window_context import WindowContext


def _measure_layers(request: RunRequest, progress: ProgressCallback) -> dict[NodePath, float]:
    from haibal_gui.runtime.inference.profiling import profile_model

    inputs = load_inputs(request)
    return profile_model(inputs.analysis, inputs.arrays, request.settings.seed, progress)


class Profiler(QObject):
    """Measures on the Run panel's inputs, and discards a profile when its model changes."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__(window)
        self._window, self._controller = window, window.editor
        self._metric = NodeMetric("Measured time", self._measure_node)
        self._controller.graph_reset.connect(self._discard_stale_profile)
        self._controller.graph_changed.connect(self._discard_stale_profile)

    def start_profile(self) -> None:
        controller = self._controller
        request = RunRequest(
            controller.diagram.create_snapshot(), get_effective_settings(controller)
        )
        self._window.task_runner.start_task(
            "Profiling the model",
            partial(_measure_layers, request),
            partial(self._show_profile, controller.document, request),
        )

    def _show_profile(
        self, document: Document, request: RunRequest, seconds: dict[NodePath, float]
    ) -> None:
        document.profile = LayerProfile(request.diagram, seconds)
        self._discard_stale_profile()
        if document is self._controller.document and document.profile:
            self._window.show_dock("shapes_dock")
            self._window.shape_panel.show_costs()
            self._window.canvas.set_metric(self._metric)
            self._window.menus.refresh()
            self._controller.status_message.emit(
                f"The layers take {format_duration(seconds.get((), 0))} in all."
            )

    def _measure_node(self, _: GraphAnalysis, name: str) -> tuple[float, str]:
        document = self._controller.document
        path = (*document.subnet_path, name)
        seconds = document.profile.seconds.get(path, 0) if document.profile else 0
        return seconds, format_duration(seconds)

    def _discard_stale_profile(self) -> None:
        document, window = self._controller.document, self._window
        profile = document.profile
        if profile and not is_same_model(profile.diagram, document.diagram, ANNOTATION_TYPES):
            document.profile = None
            window.shape_panel.table.reload_times()
        if document.profile is None and window.canvas.colour_metric is self._metric:
            window.canvas.set_metric(None)
            window.menus.refresh()
