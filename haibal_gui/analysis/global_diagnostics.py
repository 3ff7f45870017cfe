"""Diagnostics that depend on the whole diagram. They are recomputed after every edit."""

import os
from collections.abc import Iterable
from itertools import chain

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.diagnostics import diagnose_saved_weights
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.file_references import Fingerprinter, check_fingerprint


def update_global_diagnostics(
    root: GraphAnalysis,
    fingerprinter: Fingerprinter,
    file_errors: Iterable[tuple[NodePath, Diagnostic]],
) -> set[str]:
    """Attach the diagnostics to the top-level nodes of `root`. Return the nodes that changed."""
    diagnostics: dict[str, list[Diagnostic]] = {name: [] for name in root.global_diagnostics}
    if file_diagnostic := _diagnose_checkpoint_file(root, fingerprinter):
        nodes = (
            node
            for node in root.graph.list_in_file_order()
            if root.costs.get_node_cost(node.name).parameters
        )
        if first_weighted_node := next(nodes, None):
            diagnostics[first_weighted_node.name] = [file_diagnostic]
    for path, diagnostic in chain(file_errors, diagnose_saved_weights(root)):
        diagnostics.setdefault(str(path[0]), []).append(diagnostic)
    return root.set_global_diagnostics(diagnostics)


def _diagnose_checkpoint_file(
    root: GraphAnalysis, fingerprinter: Fingerprinter
) -> Diagnostic | None:
    diagram = root.context.diagram
    checkpoint = diagram.metadata.checkpoint or {}
    if not isinstance(reference := checkpoint.get("file"), str):
        return None
    if os.path.exists(diagram.resolve_path(reference)):  # noqa: PTH110 - it never raises.
        return check_fingerprint(diagram, checkpoint, fingerprinter)
    message = f"The checkpoint {reference} does not exist, so the model cannot run."
    return Diagnostic("warning", message, "Locate it, or choose another.", file=reference)
