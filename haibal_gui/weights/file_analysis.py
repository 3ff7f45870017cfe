"""Analysis of a diagram that also validates the weight files that it references."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.fingerprints import compute_reference_fingerprint
from haibal_gui.weights.diagnostics import diagnose_weight_files
from haibal_gui.weights.source_files import validate_block_files


def analyze_diagram(
    diagram: Diagram,
    size_overrides: Mapping[str, Any] | None = None,
    progress: ProgressCallback = ignore_progress,
    previous_analysis: Analysis | None = None,
) -> Analysis:
    """Analyze `diagram`, and validate the weight files that it references."""
    return Analysis(
        diagram,
        size_overrides,
        validate_block_files,
        compute_reference_fingerprint,
        progress,
        previous_analysis,
        diagnose_weight_files,
    )
