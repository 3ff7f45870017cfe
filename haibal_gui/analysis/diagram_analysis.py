"""The shapes and problems of a diagram, updated incrementally after each edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from haibal_gui.analysis.costs import WEIGHT_DTYPE
from haibal_gui.analysis.diagnosis.causes import format_message
from haibal_gui.analysis.file_errors import FileErrors
from haibal_gui.analysis.global_diagnostics import update_global_diagnostics
from haibal_gui.analysis.graph_analysis import GraphAnalysis, ResolvedNode
from haibal_gui.analysis.shapes.context import AnalysisContext
from haibal_gui.analysis.shapes.incremental import IncrementalAnalysis
from haibal_gui.analysis.weights.source_validation import SourceValidator, validate_sources
from haibal_gui.analysis.weights.tying import list_repeats
from haibal_gui.core.diagnostics import SEVERITIES, Diagnostic, SetParams, Severity
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_count
from haibal_gui.model.diagram import Diagram, Edit, GraphId, NodeChange
from haibal_gui.model.file_references import Fingerprinter
from haibal_gui.model.layer_classes import SubnetInstance
from haibal_gui.model.nodes import Node

_MAX_PROBLEMS_PER_INSTANCE = 100

# Compares a diagram with its weight files, and yields each error with the path of its node.
FileChecker = Callable[["Analysis"], Iterable[tuple[NodePath, Diagnostic]]]


@dataclass(eq=False)
class Problem:
    """A diagnostic and the path of the node that it belongs to."""

    path: NodePath  # One name, or more for a problem inside a subnet.
    diagnostic: Diagnostic
    root: GraphAnalysis

    @property
    def node(self) -> str:
        return str(self.path[0])

    @property
    def severity(self) -> Severity:
        return self.diagnostic.severity

    @cached_property
    def message(self) -> str:
        """The diagnostic's message, followed by its upstream cause and a suggested fix."""
        return format_message(self.root, self.path, self.diagnostic)

    def __str__(self) -> str:
        return f"{format_path(self.path)}: {self.message}"

    def __repr__(self) -> str:
        return f"<{self.severity} at {self}>"


class Analysis:
    """Shape inference and diagnostics for a whole diagram.

    `size_overrides` replaces the values of variables for this analysis only. A previous analysis of
    a similar diagram is used as a cache, and does not affect the results.
    """

    size_overrides: dict[str, Any]
    top: GraphAnalysis
    _inference: IncrementalAnalysis  # The same object as `top`, with its update methods.

    def __init__(
        self,
        diagram: Diagram,
        size_overrides: Mapping[str, Any] | None = None,
        source_validator: SourceValidator = validate_sources,
        fingerprinter: Fingerprinter = lambda *_: None,
        progress: ProgressCallback = ignore_progress,
        previous_analysis: Analysis | None = None,
        file_checker: FileChecker = lambda _: (),
    ) -> None:
        self.diagram = diagram
        self._file_checker, self._file_errors = file_checker, FileErrors()
        self._source_validator, self._fingerprinter = source_validator, fingerprinter
        self.restart(progress, size_overrides or {}, previous_analysis)

    def restart(
        self,
        progress: ProgressCallback = ignore_progress,
        size_overrides: Mapping[str, Any] | None = None,
        previous_analysis: Analysis | None = None,
    ) -> None:
        """Infer every node again, with `size_overrides` if given.

        If `progress` raises, the previous results are kept.
        """
        size_overrides = dict(self.size_overrides if size_overrides is None else size_overrides)
        context = AnalysisContext(self.diagram, size_overrides, self._source_validator)
        with pause_garbage_collection(), context.run_pass(progress):
            self.top = self._inference = IncrementalAnalysis(
                context,
                None,
                context.scope,
                {},
                previous_analysis._inference if previous_analysis else None,
            )
            self.context, self.size_overrides = context, size_overrides
            self._update_diagnostics(None)

    def refresh(self, edit: Edit) -> dict[GraphAnalysis, set[str]] | None:
        """Update the results after `edit` was applied.

        Return the changed nodes of each graph analysis, or None if all nodes were inferred again.
        """
        changes = [change for change in edit.changes if not change.is_layout_only]
        if self._requires_restart(edit, changes):
            self.restart()
            return None
        changed = self._apply_changes(changes)
        if edit.metadata_pair or changes:
            updated_nodes = self._update_diagnostics(
                None if edit.metadata_pair else changed.get(self.top, set())
            )
            changed.setdefault(self.top, set()).update(updated_nodes)
        return changed

    def predict_changed_outputs(self, edited_nodes: Mapping[str, Node | None]) -> set[str]:
        """Return the top-level `edited_nodes` whose outputs an unapplied edit would change."""
        return self._inference.predict_changed_outputs(edited_nodes)

    def _update_diagnostics(self, changed_nodes: set[str] | None) -> set[str]:
        file_errors = self._file_errors.collect_errors(
            self.top, changed_nodes, lambda: self._file_checker(self)
        )
        return update_global_diagnostics(self.top, self._fingerprinter, file_errors)

    def _requires_restart(self, edit: Edit, changes: list[NodeChange]) -> bool:
        if is_scope_edit(edit):
            return True
        subnets = self.diagram.metadata.subnets
        subnet_changes = [
            change for change in changes if change.graph_id in subnets and change.is_structural
        ]
        changes_nesting = any(
            n and n.type in subnets for c in subnet_changes for n in (c.before, c.after)
        )
        subnet_names = {str(change.graph_id) for change in subnet_changes}
        return not all(
            self.context.has_same_interface(subnet_name, changes_nesting)
            for subnet_name in subnet_names
        )

    def _apply_changes(self, changes: list[NodeChange]) -> dict[GraphAnalysis, set[str]]:
        """Update the graph analyses that `changes` affect, innermost subnets first."""
        edited_nodes: dict[GraphId, set[str]] = {}
        for change in changes:
            edited_nodes.setdefault(change.graph_id, set()).add(change.name)
        changed: dict[GraphAnalysis, set[str]] = {}
        changed_graphs = edited_nodes.keys() - {None}
        with self.context.run_pass():
            for graph_analysis in [
                *(self.context.list_subnet_analyses() if changed_graphs else ()),
                self._inference,
            ]:
                types = (
                    (n, graph_analysis.results[n].config.layer_class.type_name)
                    for n in graph_analysis.instances
                )
                instances = (
                    [name for name, type_name in types if type_name in changed_graphs]
                    if changed_graphs
                    else []
                )
                if names := edited_nodes.get(graph_analysis.graph_id, set()).union(instances):
                    changed[graph_analysis] = graph_analysis.refresh(names)
                    changed_graphs.add(graph_analysis.graph_id)
        return changed

    def locate(self, path: NodePath) -> ResolvedNode | None:
        return self.top.locate(path)

    def get_graph_analysis(self, path: NodePath) -> GraphAnalysis | None:
        """Return the analysis of the subnet of the instance at `path`, or None if it is no
        instance.

        `path` ends in a repeat index if the instance repeats. An instance that receives no tensors
        uses the shapes of its own Inputs.
        """
        graph_analysis = self.top
        for depth, segment in enumerate(path):
            if isinstance(segment, int):
                continue
            result = graph_analysis.results.get(segment)
            if result is None or not issubclass(result.config.layer_class, SubnetInstance):
                return None
            repeat_index = next((n for n in path[depth + 1 : depth + 2] if isinstance(n, int)), 0)
            if result.subnet_analyses:
                graph_analysis = result.subnet_analyses[
                    min(repeat_index, len(result.subnet_analyses) - 1)
                ]
            else:
                graph_analysis = self.context.get_subnet_analysis(result.config, {})
        return graph_analysis

    def list_problems(self) -> list[Problem]:
        """Return every independent problem, sorted by severity and then in file order."""
        problems = [
            Problem(path, diagnostic, self.top)
            for path, diagnostic in iter_graph_diagnostics(self.top)
        ]
        return sorted(problems, key=lambda problem: SEVERITIES.index(problem.severity))

    def list_errors(self) -> list[Problem]:
        return [problem for problem in self.list_problems() if problem.severity == "error"]

    def list_model_errors(self) -> list[Problem]:
        """Return the errors in the model itself.

        Global diagnostics concern the weights. WeightStore checks those against the files that are
        actually loaded, which need not be the diagram's own.
        """
        global_diagnostics = self.top.global_diagnostics
        return [
            error
            for error in self.list_errors()
            if error.diagnostic not in global_diagnostics.get(error.node, ())
        ]

    def require_no_errors(self, operation: str) -> None:
        if errors := self.list_model_errors():
            suffix = f" ({format_count(len(errors) - 1, 'more error')})" if len(errors) > 1 else ""
            raise DiagramError(f"Cannot {operation}. {errors[0]}{suffix}")


def iter_graph_diagnostics(graph_analysis: GraphAnalysis) -> Iterator[tuple[NodePath, Diagnostic]]:
    for node in graph_analysis.graph.list_in_file_order(graph_analysis.nodes_with_diagnostics):
        yield from iter_node_diagnostics(graph_analysis, node.name)


def iter_node_diagnostics(
    graph_analysis: GraphAnalysis, name: str
) -> Iterator[tuple[NodePath, Diagnostic]]:
    """Yield the diagnostics of node `name` and of the nodes inside it.

    A diagnostic that several repeats have is reported for the first only.
    """
    for diagnostic in graph_analysis.get_diagnostics(name):
        yield (name,), diagnostic
    visited: set[GraphAnalysis] = set()
    reported: set[tuple[NodePath, str]] = set()
    for repeat_segment, inner in list_repeats(graph_analysis.results[name]):
        if inner.nodes_with_diagnostics and inner not in visited:
            visited.add(inner)
            for path, diagnostic in _list_most_severe(inner):
                is_within_limit = (
                    len(reported) < _MAX_PROBLEMS_PER_INSTANCE or diagnostic.severity == "error"
                )
                if is_within_limit and (path, diagnostic.message) not in reported:
                    reported.add((path, diagnostic.message))
                    yield (
                        (name, *repeat_segment, *path),
                        _prefix_fix_paths(diagnostic, (name, *repeat_segment)),
                    )


def _list_most_severe(graph_analysis: GraphAnalysis) -> list[tuple[NodePath, Diagnostic]]:
    """Return at most `_MAX_PROBLEMS_PER_INSTANCE` diagnostics, the most severe first."""
    diagnostics, error_count = [], 0
    for path, diagnostic in iter_graph_diagnostics(graph_analysis):
        diagnostics.append((path, diagnostic))
        error_count += diagnostic.severity == "error"
        if error_count == _MAX_PROBLEMS_PER_INSTANCE:
            break
    return sorted(diagnostics, key=lambda x: SEVERITIES.index(x[1].severity))[
        :_MAX_PROBLEMS_PER_INSTANCE
    ]


def _prefix_fix_paths(diagnostic: Diagnostic, instance_path: NodePath) -> Diagnostic:
    """Return `diagnostic` with the node paths in its quick fixes prefixed by `instance_path`."""
    quick_fixes = tuple(
        quick_fix._replace(node=(*instance_path, *quick_fix.node))
        if isinstance(quick_fix, SetParams) and quick_fix.node
        else quick_fix
        for quick_fix in diagnostic.quick_fixes
    )
    return diagnostic._replace(quick_fixes=quick_fixes)


def is_scope_edit(edit: Edit) -> bool:
    """Return whether `edit` changes the variables, the subnet declarations or the weight dtype."""
    scopes = {
        repr((metadata.variables, metadata.subnets, metadata.extra.get(WEIGHT_DTYPE)))
        for metadata in edit.metadata_pair or ()
    }
    return len(scopes) > 1
