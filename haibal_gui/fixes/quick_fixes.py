"""Quick fixes. A candidate is offered only if inference confirms that it solves the problem."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from haibal_gui.analysis.diagnosis.causes import find_suggestions
from haibal_gui.analysis.diagram_analysis import Analysis, Problem, iter_node_diagnostics
from haibal_gui.analysis.porting.defaults import DEFAULTS_KEY
from haibal_gui.core.diagnostics import (
    CompositeFix,
    Diagnostic,
    InsertLayer,
    QuickFix,
    RankMismatch,
    SetCheckpointRule,
    SetDefaults,
    SetFingerprint,
    SetOwner,
    SetParams,
    SetType,
    SetVariables,
)
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.traced import SizeOrigin, start_trace
from haibal_gui.editing import node_edits, wiring
from haibal_gui.editing.placement import get_flow_pitch, shift_overlapping_consumers, to_flow
from haibal_gui.fixes.candidates import (
    exclude_from_checkpoint,
    iter_candidate_fixes,
    iter_input_searches,
)
from haibal_gui.layout.metrics import GRID
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.file_references import update_reference
from haibal_gui.model.nodes import InputRef, Wire, replace
from haibal_gui.model.view_options import is_vertical

_MAX_SEARCHED_INPUTS = 2
_MAX_COMBINED_FIXES = 3
_SEARCH_BUDGET_NODES = 40_000  # The number of nodes that one search for an input size may infer.


def apply_quick_fix(
    transaction: Transaction, analysis: Analysis, path: NodePath, quick_fix: QuickFix
) -> None:
    """Apply `quick_fix` for a problem of the node at `path`."""
    if isinstance(quick_fix, CompositeFix):
        for step in quick_fix.steps:
            apply_quick_fix(transaction, analysis, *step)
        return
    if isinstance(quick_fix, SetDefaults):
        metadata = transaction.diagram.metadata
        transaction.set_metadata(
            replace(metadata, extra=metadata.extra | {DEFAULTS_KEY: quick_fix.framework})
        )
        return
    resolved_node = analysis.locate(
        quick_fix.node or path if isinstance(quick_fix, SetParams) else path
    )
    if resolved_node is None:
        raise EditError("This fix no longer applies.")
    transaction, name = (
        transaction.for_graph(resolved_node.graph_analysis.graph_id),
        resolved_node.node.name,
    )
    if isinstance(quick_fix, SetParams):
        node_edits.set_params(transaction, name, quick_fix.params)
    elif isinstance(quick_fix, SetType):
        transaction.put_node(replace(transaction.get_node(name), type=quick_fix.type))
        node_edits.check_no_recursion(transaction, quick_fix.type)
    elif isinstance(quick_fix, SetOwner):
        node_edits.tie_weights(transaction, name, quick_fix.owner)
    elif isinstance(quick_fix, SetVariables):
        node_edits.set_variables(
            transaction.for_graph(None),
            {**transaction.diagram.metadata.variables, **quick_fix.values},
        )
    elif isinstance(quick_fix, SetFingerprint):
        update_reference(transaction, quick_fix.file, {"fingerprint": quick_fix.fingerprint})
    elif isinstance(quick_fix, SetCheckpointRule):
        exclude_from_checkpoint(transaction, quick_fix.layer)
    elif quick_fix.port:
        _insert_layer_before(transaction, name, quick_fix)
    else:
        _insert_layer_after(transaction, name, quick_fix)


def _insert_layer_after(transaction: Transaction, name: str, quick_fix: InsertLayer) -> None:
    vertical = is_vertical(transaction.diagram, transaction.graph_id)
    x, y = to_flow(transaction.get_node(name).position or (0, 0), vertical)
    input_refs = [input_ref for input_ref, _ in transaction.graph.iter_outgoing_wires(name)]
    new_node = node_edits.add_node(
        transaction,
        quick_fix.type,
        quick_fix.params,
        to_flow((x + get_flow_pitch(vertical), y), vertical),
    )
    wiring.splice_node(transaction, new_node, input_refs)
    if not input_refs:
        wiring.connect_to_node(transaction, Wire(name), new_node)
    shift_overlapping_consumers(transaction, new_node)


def _insert_layer_before(transaction: Transaction, name: str, quick_fix: InsertLayer) -> None:
    node = transaction.get_node(name)
    wire = node.get_wire(quick_fix.port, quick_fix.slot)
    if wire is None:
        raise EditError("This fix no longer applies.")
    vertical = is_vertical(transaction.diagram, transaction.graph_id)
    pitch = get_flow_pitch(vertical)
    (x, y), (source_x, source_y) = (
        to_flow(n.position or (0, 0), vertical) for n in (node, transaction.get_node(wire.node))
    )
    # A long wire has space for the node, so downstream nodes need not move.
    is_long_wire = x - source_x >= 2 * pitch
    position = (
        (x - pitch, max(y, source_y) + (14 if vertical else 8) * GRID) if is_long_wire else (x, y)
    )
    new_node = node_edits.add_node(
        transaction, quick_fix.type, quick_fix.params, to_flow(position, vertical)
    )
    wiring.splice_node(
        transaction,
        new_node,
        [
            s
            for s, w in node.iter_wires()
            if w == wire
            and (s == InputRef(name, quick_fix.port, quick_fix.slot) or s.port != quick_fix.port)
        ],
    )
    shift_overlapping_consumers(transaction, new_node)


class _FixVerifier:
    """Verifies candidate fixes for one `problem` by applying and reverting each."""

    def __init__(self, analysis: Analysis, problem: Problem, progress: ProgressCallback) -> None:
        self.analysis, self.problem, self.progress = analysis, problem, progress
        self.inferred_node_count = 0
        self.error_nodes = {p.node for p in analysis.list_errors()}
        self.initial_diagnostic_count = self._count_diagnostics()

    def _count_diagnostics(self) -> int:
        """Return the number of the node's diagnostics that are errors or as severe as the
        problem.
        """
        severities = ("error", self.problem.severity)
        diagnostics = iter_node_diagnostics(self.analysis.top, self.problem.node)
        return sum(f.severity in severities for path, f in diagnostics if path == self.problem.path)

    def select_best_fix(self, quick_fixes: Iterable[QuickFix]) -> QuickFix | None:
        """Return the first fix that leaves no downstream error, or else the first that works."""
        self.inferred_node_count, fallback = 0, None
        for quick_fix in quick_fixes:
            error_count = self.count_exposed_errors(quick_fix, strict=True)
            if error_count == 0:
                return quick_fix
            fallback = fallback or (quick_fix if error_count else None)
            if self.inferred_node_count > _SEARCH_BUDGET_NODES:
                break
        return fallback

    def count_exposed_errors(self, quick_fix: QuickFix, strict: bool = False) -> int | None:
        """Return the number of blocked nodes that have errors of their own after `quick_fix`.

        Return None if the fix does not solve the problem, or breaks a node that had outputs. A
        strict check also rejects a fix that leaves any diagnostic on the node, such as a note that
        H must be 1.
        """
        analysis = self.analysis
        try:
            with self._apply_temporarily(quick_fix) as changed:
                top, resolved_node = analysis.top, analysis.locate(self.problem.path)
                is_solved = resolved_node is not None and not resolved_node.result.blocked_by
                is_solved = is_solved and self._count_diagnostics() < self.initial_diagnostic_count
                is_solved = is_solved and not (
                    strict and resolved_node and resolved_node.result.diagnostics
                )
                failing = [
                    name
                    for name in changed & top.nodes_with_diagnostics - self.error_nodes
                    if any(
                        diagnostic.severity == "error"
                        and diagnostic not in top.global_diagnostics.get(name, ())
                        for _, diagnostic in iter_node_diagnostics(top, name)
                    )
                ]
        except EditError:
            return None
        results = analysis.top.results
        has_no_regression = all(name in results and results[name].blocked_by for name in failing)
        return len(failing) if is_solved and has_no_regression else None

    def complete_fix(self, quick_fix: QuickFix) -> QuickFix | None:
        """Return `quick_fix` if it works, extended for the node's next errors if it needs that.

        A rule reports one axis at a time, and a branch can differ in both length and width.
        """
        path = self.problem.path
        for _ in range(_MAX_COMBINED_FIXES):
            if self.count_exposed_errors(quick_fix) is not None:
                return quick_fix
            next_fix = self._find_next_fix(quick_fix)
            if next_fix is None:
                break
            label = _join_labels(quick_fix, next_fix)
            quick_fix = CompositeFix(label, ((path, quick_fix), (path, next_fix)))
        return None

    def _find_next_fix(self, quick_fix: QuickFix) -> QuickFix | None:
        """Return the suggestion for a mismatch on other axes that remains after `quick_fix`."""
        path, origins = self.problem.path, _get_origins(self.problem.diagnostic)
        with suppress(EditError), self._apply_temporarily(quick_fix):
            resolved_node = self.analysis.locate(path)
            for diagnostic in resolved_node.result.diagnostics if resolved_node and origins else ():
                if diagnostic.severity == "error" and _get_origins(diagnostic) != origins:
                    suggestions = find_suggestions(self.analysis.top, path, diagnostic)
                    return next((s.quick_fix for s in suggestions if s.hint), None)
        return None

    @contextmanager
    def _apply_temporarily(self, quick_fix: QuickFix) -> Iterator[set[str]]:
        """Apply `quick_fix`, yield the top-level nodes whose results changed, and revert it."""
        analysis = self.analysis
        self.progress(0, "")
        with Transaction(analysis.diagram) as transaction:
            apply_quick_fix(transaction, analysis, self.problem.path, quick_fix)
        edit = transaction.build_edit("")
        try:
            changed_nodes = analysis.refresh(edit)
            self.inferred_node_count += analysis.context.scheduled_count
            top = analysis.top  # A change of variables replaces the whole analysis.
            yield set(top.results) if changed_nodes is None else changed_nodes.get(top, set())
        finally:
            analysis.diagram.apply_edit(edit.build_inverse())
            analysis.refresh(edit.build_inverse())
        self.inferred_node_count += analysis.context.scheduled_count


def _join_labels(first: QuickFix, second: QuickFix) -> str:
    """Return a label for both fixes that names a shared target node only once."""
    suffix = second.label.removeprefix("Set ")
    if isinstance(first, SetParams) and isinstance(second, SetParams) and first.node == second.node:
        suffix = suffix.replace(f" of {format_path(second.node)} ", " ", 1)
    return f"{first.label} and {suffix}"


def _get_origins(diagnostic: Diagnostic) -> set[SizeOrigin]:
    return {origin for size in diagnostic.sizes for origin in start_trace(size).origins}


def find_verified_fixes(
    analysis: Analysis, problem: Problem, progress: ProgressCallback = ignore_progress
) -> list[QuickFix]:
    """Return the verified quick fixes for `problem`.

    The diagram is modified during verification, and restored before this returns.
    """
    suggestions = find_suggestions(analysis.top, problem.path, problem.diagnostic)
    suggested = [suggestion.quick_fix for suggestion in suggestions if suggestion.quick_fix]
    candidates = [*iter_candidate_fixes(analysis, problem), *problem.diagnostic.quick_fixes]
    quick_fixes = [candidate for candidate in candidates if not isinstance(candidate, RankMismatch)]
    searches = list(islice(iter_input_searches(analysis, problem), 2 * _MAX_SEARCHED_INPUTS))
    if not suggested and not quick_fixes and not searches:
        return []
    verifier = _FixVerifier(analysis, problem, progress)
    return [
        *filter(None, map(verifier.complete_fix, suggested)),
        *[
            r
            for r in quick_fixes
            if r not in suggested and verifier.count_exposed_errors(r) is not None
        ],
        *filter(None, map(verifier.select_best_fix, searches)),
    ]
