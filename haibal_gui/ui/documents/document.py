"""An open diagram with its undo history and view state."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress, scale_progress
from haibal_gui.editing.placement import place_unpositioned_nodes
from haibal_gui.importers.transformers.hub import parse_repository
from haibal_gui.importers.transformers.importer import CONFIG_NAME
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.history import UndoHistory
from haibal_gui.model.naming import find_referencing_nodes
from haibal_gui.model.nodes import InputRef
from haibal_gui.ui.documents.scene import Scene
from haibal_gui.ui.documents.shape_rows import ShapeRowIndex
from haibal_gui.weights.file_analysis import analyze_diagram

FileStamp = tuple[int, int] | None


def read_file_stamp(path: Path | None) -> FileStamp:
    """Return the modification time and size of `path`, or None if it is inaccessible."""
    try:
        status = path.stat() if path else None
    except (OSError, ValueError):
        return None
    return status and (status.st_mtime_ns, status.st_size)


class DocumentViewModels(NamedTuple):
    """The analysis and view models of a diagram. Contains no Qt objects."""

    analysis: Analysis
    scene: Scene
    shape_rows: ShapeRowIndex


def build_view_models(
    diagram: Diagram,
    size_overrides: Mapping[str, Any] | None = None,
    subnet_path: NodePath = (),
    progress: ProgressCallback = ignore_progress,
    previous_analysis: Analysis | None = None,
) -> DocumentViewModels:
    """Build the analysis, indexes and view models, leaving little work for the GUI thread."""
    analysis = analyze_diagram(
        diagram, size_overrides, scale_progress(progress, 0, 0.4), previous_analysis
    )
    place_unpositioned_nodes(analysis, scale_progress(progress, 0.4, 0.6))
    analysis.top.costs.get_total()
    for graph in map(diagram.get_graph, diagram.get_graph_ids()):
        # The first query builds each index.
        graph.find_by_type()
        find_referencing_nodes(graph, ())
    progress(0.6, "")
    graph_analysis = analysis.get_graph_analysis(subnet_path) or analysis.top
    scene = Scene(graph_analysis)
    progress(0.9, "")
    return DocumentViewModels(analysis, scene, ShapeRowIndex(graph_analysis))


class LayerProfile(NamedTuple):
    """The measured seconds of each node and subnet instance of `diagram`, a snapshot."""

    diagram: Diagram
    seconds: Mapping[NodePath, float]


class Document:
    """An open diagram. Contains no Qt objects, so a worker thread can construct it."""

    def __init__(
        self,
        diagram: Diagram | None = None,
        name: str = "",
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.set_view_models(build_view_models(diagram or Diagram(), progress=progress))
        self.history = UndoHistory()
        self.profile: LayerProfile | None = None
        self.path = self.diagram.source if self.diagram.is_native else None  # The Save target.
        self.file_stamp = read_file_stamp(self.path)
        self.reference_stamps: dict[
            Path, FileStamp
        ] = {}  # Of the referenced files, at the last check.
        self.document_id = os.urandom(8).hex()
        self.subnet_path: NodePath = ()  # The open subnet instance.
        self.graph_analysis: GraphAnalysis = self.analysis.top
        self.selection: dict[str, None] = {}  # An ordered set, in selection order.
        self.selected_wire: InputRef | None = None  # The input that the selected wire connects to.
        self.saved_views: dict[str | None, tuple[float, float, float]] = {}  # By graph: x, y, zoom.
        self._name = name

    def set_view_models(self, view_models: DocumentViewModels) -> None:
        self.analysis, self.scene = view_models.analysis, view_models.scene
        self.shape_rows: ShapeRowIndex | None = (
            view_models.shape_rows
        )  # None while the panel owns it.
        self.diagram = view_models.analysis.diagram

    @property
    def name(self) -> str:
        """The file name without its extensions."""
        file = self.path or self.diagram.source
        if file is None:
            return self._name or "Untitled"
        if file.name == CONFIG_NAME:
            return file.parent.name
        if parse_repository(file) or os.path.isdir(file):  # noqa: PTH112 - it never raises.
            return file.name
        return Path(file.stem).stem if file.stem.lower().endswith(".haibal") else file.stem

    @property
    def is_blank(self) -> bool:
        return not (
            self.diagram.nodes
            or self.history.undo_stack
            or self.history.redo_stack
            or self.diagram.source
        )

    def mark_saved_as(self, path: Path) -> None:
        self.path, self.file_stamp = path, read_file_stamp(path)
        self.diagram.source, self.diagram.is_native = path, True
        self.history.mark_saved()
