"""A cache of the errors from comparing the whole diagram with its weight files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.node_paths import NodePath


class FileErrors:
    """Calls `check_files` only after an edit that changes which weights the diagram needs."""

    def __init__(self) -> None:
        self._errors: list[tuple[NodePath, Diagnostic]] = []
        self._signatures: dict[str, object] = {}

    def collect_errors(
        self,
        top: GraphAnalysis,
        changed_nodes: Collection[str] | None,
        check_files: Callable[[], Iterable[tuple[NodePath, Diagnostic]]],
    ) -> list[tuple[NodePath, Diagnostic]]:
        """Return the errors after an edit of the top-level `changed_nodes` (all if None)."""
        # Without a checkpoint, the check costs less than the signatures would.
        is_stale = "file" not in (top.context.diagram.metadata.checkpoint or {})
        if not is_stale:
            names = {*self._signatures, *top.results} if changed_nodes is None else changed_nodes
            is_stale = self._update_signatures(top, names)
        if is_stale or changed_nodes is None:
            self._errors = list(check_files())
        return self._errors

    def _update_signatures(self, top: GraphAnalysis, names: Collection[str]) -> bool:
        """Return whether the signature of any node in `names` has changed."""
        is_changed = False
        for name in names:
            signature = _get_signature(top, name)
            is_changed |= self._signatures.pop(name, None) != signature
            if signature is not None:
                self._signatures[name] = signature
        return is_changed


def _get_signature(top: GraphAnalysis, name: str) -> object:
    """Return what matching depends on in the node `name`, or None if it has no weights."""
    result = top.results.get(name)
    if result and result.subnet_analyses:
        return object()  # Subnets are edited in place, so a changed instance always counts.
    if result and result.weights:
        shapes = [(weight.name, weight.shape) for weight in result.weights]
        return result.config.layer_class, shapes, top.weight_tying.ties.get(name)
    return top.definitions.by_node.get(name)
