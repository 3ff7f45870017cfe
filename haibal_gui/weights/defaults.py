"""Record and apply the choice of PyTorch's or Keras's default parameters for ported weights."""

from contextlib import suppress
from pathlib import Path

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.defaults import (
    DEFAULTS_KEY,
    FRAMEWORKS,
    DefaultMismatch,
    create_defaults_fix,
    find_ported_mismatches,
    iter_mismatches,
)
from haibal_gui.analysis.porting.ported_layers import PortedLayers, create_saved_lookup
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.core.errors import EditError, HaibalError
from haibal_gui.core.text_format import format_list
from haibal_gui.model.diagram import Transaction


def apply_defaults(
    analysis: Analysis, framework: str | None, checkpoint: Path | None = None
) -> None:
    """Edit the analyzed diagram as `choose_defaults` does.

    If `framework` is None, use the saved choice.
    """
    if framework is None and analysis.diagram.metadata.extra.get(DEFAULTS_KEY) == "pytorch":
        framework = "pytorch"
    if framework is not None:
        with Transaction(analysis.diagram) as transaction:
            choose_defaults(transaction, analysis, framework, checkpoint)
        analysis.refresh(transaction.build_edit(""))


def choose_defaults(
    transaction: Transaction, analysis: Analysis, framework: str, checkpoint: Path | None = None
) -> None:
    """Save `framework` in the diagram, and set PyTorch's parameter values if it is "pytorch".

    `checkpoint` overrides the diagram's checkpoint in deciding which layers have PyTorch weights.
    """
    from haibal_gui.fixes.quick_fixes import apply_quick_fix

    if framework not in FRAMEWORKS:
        choices = format_list((f'"{name}"' for name in FRAMEWORKS), "or")
        raise EditError(f"defaults is {framework!r:.40}. Use {choices}.")
    mismatches = _find_mismatches(analysis, checkpoint) if framework == "pytorch" else []
    apply_quick_fix(transaction, analysis, (), create_defaults_fix(framework, mismatches))


def _find_mismatches(analysis: Analysis, checkpoint: Path | None) -> list[DefaultMismatch]:
    graph = UnfoldedGraph(analysis.top)
    if not any(iter_mismatches(graph)):
        return []
    is_ported = create_saved_lookup(analysis.top)
    reference = (analysis.diagram.metadata.checkpoint or {}).get("file")
    if checkpoint is None and isinstance(reference, str) and "\0" not in reference:
        checkpoint = analysis.diagram.resolve_path(reference)
    if checkpoint:
        from haibal_gui.weights.matching.matcher import match_checkpoint

        with suppress(HaibalError):  # Whatever reads the weights reports an unusable checkpoint.
            is_ported = match_checkpoint(analysis, checkpoint).is_ported
    return find_ported_mismatches(graph, PortedLayers(graph, is_ported))
