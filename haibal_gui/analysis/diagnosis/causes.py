"""The suggestions for a diagnostic, and the message that names its upstream cause."""

import re
from collections.abc import Iterator

from haibal_gui.analysis.diagnosis.rank_suggestions import suggest_for_rank
from haibal_gui.analysis.diagnosis.size_suggestions import suggest_for_sizes
from haibal_gui.analysis.diagnosis.suggestions import Suggestion
from haibal_gui.analysis.graph_analysis import NodeLocator
from haibal_gui.analysis.provenance.axis_roles import infer_size_role
from haibal_gui.analysis.provenance.tracing import describe_size_origins
from haibal_gui.core.diagnostics import Diagnostic, RankMismatch
from haibal_gui.core.node_paths import NodePath


def find_suggestions(
    root: NodeLocator, path: NodePath, diagnostic: Diagnostic
) -> Iterator[Suggestion]:
    """Yield suggestions for `diagnostic` of the node at `path`, the most likely first."""
    for candidate in diagnostic.quick_fixes:
        if isinstance(candidate, RankMismatch):
            yield from suggest_for_rank(root, path, candidate)
    yield from suggest_for_sizes(root, path, diagnostic.sizes)


def format_message(root: NodeLocator, path: NodePath, diagnostic: Diagnostic) -> str:
    """Return the message of `diagnostic`, followed by its upstream cause and a suggested fix."""
    suggestions = (s for s in find_suggestions(root, path, diagnostic) if s.hint)
    best = next(suggestions, Suggestion(None, hint=diagnostic.hint))
    message = _add_axis_meaning(root, path, diagnostic)
    sentences = message, describe_size_origins(root, path, diagnostic.sizes), best.cause, best.hint
    return " ".join(filter(None, sentences))


def _add_axis_meaning(root: NodeLocator, path: NodePath, diagnostic: Diagnostic) -> str:
    """Return the message with "axis 1: 6 against 7" expanded to "axis 1 (time): 6 against 7".

    The meaning can come from upstream layers, which the layer that reports the error cannot see.
    """
    match = re.search(r"\baxis \d+(?=: .+ against )", diagnostic.message)
    meanings = (infer_size_role(root, path, size) for size in diagnostic.sizes)
    if match and (meaning := next(filter(None, meanings), "")):
        return f"{match.string[: match.end()]} ({meaning}){match.string[match.end() :]}"
    return diagnostic.message
