"""The export request, and the export functions that need only a few lines."""

from dataclasses import dataclass
from pathlib import Path

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends import report
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.serialization import atomic_write

DEFAULT_LAYOUT = "keras"
SOURCE_LAYOUT = "source"  # The keys and layouts of the diagram's checkpoint.


@dataclass(frozen=True)
class ExportRequest:
    """The diagram, destination and options of one export."""

    analysis: Analysis
    path: Path
    to: str | None = None  # The exporter's name, where the extension does not select one.
    layout: str = DEFAULT_LAYOUT
    layer: NodePath | None = None
    decimal_mark: str = "."
    weights: Path | None = None  # A checkpoint to use in place of the diagram's.
    progress: ProgressCallback = ignore_progress


def export_json_report(request: ExportRequest) -> list[str]:
    atomic_write.write_bytes(request.path, report.to_json_text(request.analysis).encode())
    return []


def export_csv_report(request: ExportRequest) -> list[str]:
    # The byte-order mark makes spreadsheets read names in any script correctly.
    atomic_write.write_bytes(request.path, report.to_csv(request.analysis).encode("utf-8-sig"))
    return []


def export_onnx(request: ExportRequest) -> list[str]:
    from haibal_gui.backends.onnx.exporter import write_onnx

    return write_onnx(request.analysis, request.path, request.weights, request.progress)


def export_code(request: ExportRequest) -> list[str]:
    from haibal_gui.backends.script_exporter import write_code

    target = str(request.to)
    return write_code(request.analysis, request.path, target, request.weights, request.progress)
