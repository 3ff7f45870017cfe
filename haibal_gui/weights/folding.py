"""Folding of a diagram whose checkpoint may still be matched by the names of its layers."""

from contextlib import suppress

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import HaibalError
from haibal_gui.editing.folding import FoldResult, fold_repeated_blocks
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.weights.matching.matcher import match_checkpoint


def fold_diagram(transaction: Transaction) -> FoldResult:
    """Fold repeated blocks, after saving as rules the matches that folding could change."""
    metadata = transaction.diagram.metadata
    with suppress(HaibalError):  # An unreadable checkpoint has no matches to preserve.
        _save_inferred_matches(transaction)
    result = fold_repeated_blocks(transaction)
    if not result.subnet_names:
        transaction.set_metadata(metadata)
    return result


def _save_inferred_matches(transaction: Transaction) -> None:
    diagram, checkpoint = transaction.diagram, transaction.diagram.metadata.checkpoint or {}
    reference = checkpoint.get("file")
    if not isinstance(reference, str) or (analysis := Analysis(diagram)).list_errors():
        return
    matching = match_checkpoint(analysis, diagram.resolve_path(reference))
    if any(x.state == "matched" and x.method != "rule" for x in matching.matches.values()):
        checkpoint = checkpoint | {"matching": matching.build_rules()}
        transaction.set_metadata(replace(diagram.metadata, checkpoint=checkpoint))
