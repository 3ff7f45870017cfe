"""The open documents, and the signals that keep the views of the current one up to date."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from PySide6.QtCore import QObject, Signal

from haibal_gui.analysis.diagram_analysis import Analysis, Problem
from haibal_gui.analysis.edit_cost import estimate_analysis_cost, estimate_edit_cost
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.definitions import is_define_weights
from haibal_gui.core.diagnostics import QuickFix
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.editing import node_edits, resizing
from haibal_gui.editing.compatibility import (
    find_rewired_nodes,
    infer_default_target,
    infer_instance_params,
)
from haibal_gui.fixes import quick_fixes
from haibal_gui.model import naming
from haibal_gui.model.diagram import Diagram, Edit, NodeChange, Transaction
from haibal_gui.model.nodes import InputRef, Node
from haibal_gui.serialization.referenced_files import list_referenced_files
from haibal_gui.ui.documents import background_edits
from haibal_gui.ui.documents.background_edits import BackgroundEditQueue
from haibal_gui.ui.documents.document import Document, DocumentViewModels, read_file_stamp
from haibal_gui.ui.documents.fix_verifier import FixVerifier
from haibal_gui.ui.tasks.task_runner import TaskRunner

_SIZE_OVERRIDE_GESTURE = "try sizes"  # The gesture key for editing a size override.


def _do_nothing(*_: object) -> None:
    pass


class GraphUpdate(NamedTuple):
    """The effect of an edit on the open graph."""

    changed_nodes: set[str]  # Nodes that were added, removed or changed.
    moved_nodes: list[str]  # Nodes of which only the position changed.
    is_node_list_changed: bool  # Whether nodes were added, removed or reordered.


class DocumentController(QObject):
    """Applies edits to the current document and notifies its views."""

    documents_changed = Signal()  # A document was opened, closed, saved, edited or activated.
    about_to_change = Signal()  # The graph is about to change, so active gestures must end.
    graph_reset = Signal()  # Anything in the graph may have changed.
    graph_changed = Signal(GraphUpdate)
    edit_cancelled = Signal()  # An edit was cancelled, so fields must reload their values.
    selection_changed = Signal()
    status_message = Signal(str)  # A transient message for the user.
    reveal_requested = Signal(str, str)  # A node to scroll into view, and a parameter name or "".
    weight_edit_requested = Signal(str)  # A weight of the selected Define Weights node.
    highlight_changed = Signal(object)  # The names of the nodes that a size is traced through.
    locate_file_requested = Signal(
        object, str
    )  # The dialog's parent widget and the file reference.

    def __init__(self, parent: QObject, task_runner: TaskRunner) -> None:
        super().__init__(parent)
        self.edit_queue = BackgroundEditQueue(
            task_runner, self.about_to_change.emit, self.status_message.emit
        )
        task_runner.cancelled.connect(self.edit_cancelled)
        self.document = Document()
        self.documents = [self.document]
        self._problems: list[Problem] | None = None
        self.fix_verifier = FixVerifier(self, task_runner)

    @property
    def diagram(self) -> Diagram:
        return self.document.diagram

    @property
    def analysis(self) -> Analysis:
        return self.document.analysis

    @property
    def graph_analysis(self) -> GraphAnalysis:
        """The analysis of the open graph, for the subnet instance that was entered."""
        return self.document.graph_analysis

    @property
    def selection(self) -> dict[str, None]:
        return self.document.selection

    @property
    def selected_node(self) -> Node | None:
        """The selected node, if there is exactly one."""
        return (
            self.graph_analysis.graph.nodes[next(iter(self.selection))]
            if len(self.selection) == 1
            else None
        )

    def add_document(self, document: Document) -> None:
        self.edit_queue.wait_for_edits()
        if self.document.is_blank and not document.is_blank:
            self.documents.remove(self.document)
        self.documents.append(document)
        self.activate_document(document)

    def close_document(self, document: Document) -> None:
        self.edit_queue.wait_for_edits()
        index = self.documents.index(document)
        self.documents.remove(document)
        self.documents = self.documents or [Document()]
        nearest = self.documents[min(index, len(self.documents) - 1)]
        self.activate_document(nearest if document is self.document else self.document)

    def activate_document(self, document: Document) -> None:
        self._begin_change()
        self.document = document
        self._clear_problem_cache()
        self._show_graph()
        self.documents_changed.emit()

    def enter_subnet(self, path: NodePath, on_done: Callable[[], object] = _do_nothing) -> None:
        """Open the subnet instance at `path`, or the top-level graph if `path` is empty."""
        self._begin_change()
        document = self.document
        exited_instance = [
            step for step in document.subnet_path[len(path) :] if isinstance(step, str)
        ][:1]

        def show_graph(view_models: DocumentViewModels | None = None, *_: object) -> None:
            document.subnet_path, document.selection = path, dict.fromkeys(exited_instance)
            document.selected_wire = None
            self._install_view_models(view_models) if view_models else self._show_graph()
            on_done()

        graph_analysis = self.analysis.get_graph_analysis(path)
        # Showing a node takes about a third as long as changing it.
        if (
            graph_analysis
            and graph_analysis is not self.graph_analysis
            and len(graph_analysis.results) > 3 * background_edits.MAX_SYNC_NODE_COUNT
        ):
            self.edit_queue.start_edit(document, _do_nothing, show_graph, subnet_path=path)
        else:
            show_graph()

    def leave_subnet(self) -> None:
        """Open the parent graph of the current subnet instance."""
        subnet_path = self.document.subnet_path
        self.enter_subnet(
            subnet_path[: -2 if subnet_path and isinstance(subnet_path[-1], int) else -1]
        )

    def set_selection(self, nodes: Iterable[str], wire: InputRef | None = None) -> None:
        document, selection = self.document, dict.fromkeys(nodes)
        if (selection, wire) != (document.selection, document.selected_wire):
            document.selection, document.selected_wire = selection, wire
            document.history.end_gesture()
            self.selection_changed.emit()

    def reveal_node(self, path: NodePath, param: str | None = None) -> None:
        """Open the graph that contains `path`, select that node and highlight `param`."""

        def select_node() -> None:
            if (name := str(path[-1])) in self.graph_analysis.results:
                self.set_selection([name])
                self.reveal_requested.emit(name, param or "")

        select_node() if path[:-1] == self.document.subnet_path else self.enter_subnet(
            path[:-1], select_node
        )

    @contextmanager
    def record_edit(
        self,
        label: str,
        gesture: Hashable = None,
        infer_sizes: bool = False,
        *,
        allow_background: bool = False,
        on_done: Callable[[], object] = _do_nothing,
    ) -> Iterator[Transaction]:
        """Record one undo step on the open graph. An EditError becomes a status message.

        Consecutive edits with the same `gesture` merge into one step. With `infer_sizes`, a newly
        connected subnet instance infers its parameters from its inputs. With `allow_background`, an
        expensive edit is applied in the background, so dependent work belongs in `on_done`.
        """
        self._begin_change(gesture if allow_background else None)
        try:
            with Transaction(self.diagram, self.graph_analysis.graph_id) as transaction:
                yield transaction
        except EditError as error:
            self.status_message.emit(str(error))
            return
        edit, step = transaction.build_edit(label), gesture or object()

        old_extents: dict[float, resizing.NodeExtent] = {}
        instance_extents: resizing.InstanceExtents = {}
        fit_nodes = partial(
            self._fit_resized_nodes, edit, step, old_extents, instance_extents, on_done
        )
        follow_up = partial(self._infer_connected_params, edit, step, infer_sizes, fit_nodes)
        if edit.changes or edit.metadata_pair:
            self.diagram.apply_edit(edit.build_inverse())  # A transaction mutates as it records.
            old_extents.update(resizing.measure_edited_nodes(self.graph_analysis, edit))
            instance_extents.update(resizing.measure_expanded_instances(self.analysis.top, edit))
            record = partial(self.document.history.record_edit, edit, step)
            self.submit_edit(edit, record, follow_up, gesture, allow_background=allow_background)
        else:
            follow_up()

    def submit_edit(
        self,
        edit: Edit,
        record: Callable[[], object],
        on_done: Callable[[], object] = _do_nothing,
        gesture: Hashable = None,
        *,
        allow_background: bool = True,
    ) -> None:
        """Apply `edit` synchronously, or in the background if its estimated cost is too high.

        `record` updates the history when the edit takes effect, and `on_done` runs after the views
        have been updated. No background edit may be pending.
        """
        limit = background_edits.MAX_SYNC_NODE_COUNT
        if allow_background and estimate_edit_cost(self.analysis, edit, limit) > limit:
            self._apply_in_background(edit, record, on_done, gesture)
            return
        self.diagram.apply_edit(edit)
        record()  # First, so that Undo and the prompt to save work even if the analysis raises.
        self._show_edit(edit, self.analysis.refresh(edit))
        on_done()

    def run_bulk_edit(
        self,
        label: str,
        change: Callable[[Transaction], object],
        node_count: int,
        on_done: Callable[[], object] = _do_nothing,
        gesture: Hashable = None,
        infer_sizes: bool = False,
        *,
        select: Collection[str] | None = None,
    ) -> None:
        """Run `change` on about `node_count` nodes as one undo step, in the background if large.

        `change` may run on a worker thread, so it must access only its transaction. It may add
        names to `select`, the nodes to select afterwards.
        """

        def finish_edit() -> None:
            if select is not None:
                self.set_selection(select)
            on_done()

        if node_count <= background_edits.MAX_SYNC_NODE_COUNT:
            with self.record_edit(
                label, gesture, infer_sizes, allow_background=True, on_done=finish_edit
            ) as transaction:
                change(transaction)
            return
        self._begin_change(gesture)

        def apply_result(view_models: DocumentViewModels | None, edit: Edit) -> None:
            if edit.changes or edit.metadata_pair:
                self.document.history.record_edit(edit._replace(label=label), gesture)
                if view_models and select is not None:  # Before the panels refresh.
                    self.document.selection, self.document.selected_wire = (
                        dict.fromkeys(select),
                        None,
                    )
                self._apply_background_result(view_models, edit)
            finish_edit()

        self.edit_queue.start_edit(self.document, change, apply_result, gesture)

    def rename_node(self, old: str, new: str) -> None:
        with self.record_edit("Rename", allow_background=True) as transaction:
            naming.rename_node(transaction, old, new)

    def undo(self) -> None:
        self._begin_change()
        if steps := self.document.history.undo_stack:
            self.submit_edit(steps[-1].build_inverse(), self.document.history.undo)

    def redo(self) -> None:
        self._begin_change()
        if steps := self.document.history.redo_stack:
            self.submit_edit(steps[-1], self.document.history.redo)

    def set_size_overrides(self, size_overrides: Mapping[str, Any]) -> None:
        """Analyse the diagram with `size_overrides`, without editing it."""
        self._begin_change(_SIZE_OVERRIDE_GESTURE)
        self._restart_analysis(size_overrides, _SIZE_OVERRIDE_GESTURE)

    def reanalyse_diagram(self) -> None:
        """Repeat the analysis after an external change, such as a modified weight file."""
        self._begin_change()
        self._restart_analysis(self.analysis.size_overrides)

    def _restart_analysis(
        self, size_overrides: Mapping[str, Any], gesture: Hashable = None
    ) -> None:
        limit, variables = (
            background_edits.MAX_SYNC_NODE_COUNT,
            {**self.diagram.metadata.variables, **size_overrides},
        )
        if estimate_analysis_cost(self.diagram, variables, limit) > limit:
            self.edit_queue.start_edit(
                self.document, _do_nothing, self._apply_background_result, gesture, size_overrides
            )
            return
        self.analysis.restart(size_overrides=size_overrides)
        self._clear_problem_cache()
        self._update_graph_analysis()
        self._prune_selection(list(self.selection))
        self.graph_reset.emit()

    def check_referenced_files(self) -> None:
        """Repeat the analysis if a referenced file has changed on disk."""
        document = self.document
        stamps = {file: read_file_stamp(file) for file in list_referenced_files(self.diagram)}
        before, document.reference_stamps = document.reference_stamps, stamps
        if any(before.get(file, ()) != stamp for file, stamp in stamps.items()):
            self.reanalyse_diagram()

    def get_problems(self) -> list[Problem]:
        if self._problems is None:
            self._problems = self.analysis.list_problems()
        return self._problems

    def apply_quick_fix(self, problem: Problem, quick_fix: QuickFix) -> None:
        with self.record_edit(quick_fix.label, allow_background=True) as transaction:
            if self.analysis.locate(problem.path) is None:  # It was renamed a moment ago.
                return
            quick_fixes.apply_quick_fix(transaction, self.analysis, problem.path, quick_fix)

    def _begin_change(self, superseding: Hashable = None) -> None:
        """Wait for pending edits and end active gestures, before a new change."""
        self.edit_queue.wait_for_edits(superseding)
        self.about_to_change.emit()
        self.edit_queue.wait_for_edits()  # Ending a gesture may have queued an edit.

    def _apply_in_background(
        self,
        edit: Edit,
        record: Callable[[], object],
        on_done: Callable[[], object],
        gesture: Hashable = None,
    ) -> None:
        def apply_result(view_models: DocumentViewModels | None, _: Edit) -> None:
            record()
            self._keep_renamed_selected(
                [c for c in edit.changes if c.graph_id == self.graph_analysis.graph_id]
            )
            self._apply_background_result(view_models, edit)
            on_done()

        self.edit_queue.start_edit(
            self.document, lambda transaction: transaction.apply_edit(edit), apply_result, gesture
        )

    def _apply_background_result(self, view_models: DocumentViewModels | None, edit: Edit) -> None:
        if view_models:
            self._install_view_models(view_models)
        else:
            self.diagram.apply_edit(edit)
            self._show_edit(edit, {})

    def _install_view_models(self, view_models: DocumentViewModels) -> None:
        self.document.set_view_models(view_models)
        self._clear_problem_cache()
        self._show_graph()
        self.documents_changed.emit()

    def _clear_problem_cache(self) -> None:
        self._problems = None
        self.fix_verifier.clear_cache()

    def _update_graph_analysis(self) -> None:
        """Look up the open graph's analysis, moving up while its instance no longer exists."""
        document = self.document
        while (graph_analysis := self.analysis.get_graph_analysis(document.subnet_path)) is None:
            document.subnet_path = document.subnet_path[:-1]
        document.graph_analysis = graph_analysis

    def _prune_selection(self, edited_names: Iterable[str]) -> bool:
        """Deselect deleted nodes and wires. Return whether the selection changed."""
        document, nodes = self.document, self.graph_analysis.graph.nodes
        deleted_names = [
            name for name in edited_names if name in document.selection and name not in nodes
        ]
        for name in deleted_names:
            del document.selection[name]
        selected_wire = document.selected_wire
        if selected_wire and not (
            selected_wire.node in nodes
            and nodes[selected_wire.node].get_wire(selected_wire.port, selected_wire.slot)
        ):
            document.selected_wire = None
        return bool(deleted_names) or selected_wire is not document.selected_wire

    def _keep_renamed_selected(self, changes: list[NodeChange]) -> bool:
        """Select the new names of renamed nodes. Return whether there were any.

        A rename removes a node and adds one with the same `order`.
        """
        removed_orders = {
            change.before.order
            for change in changes
            if change.before and not change.after and change.name in self.selection
        }
        new_names = [
            change.name
            for change in changes
            if change.after and not change.before and change.after.order in removed_orders
        ]
        self.selection.update(dict.fromkeys(new_names))
        return bool(new_names)

    def _show_graph(self) -> None:
        self._update_graph_analysis()
        self._prune_selection(list(self.selection))
        self.graph_reset.emit()
        self.selection_changed.emit()

    def _show_edit(self, edit: Edit, changed: dict[GraphAnalysis, set[str]] | None) -> None:
        previous_analysis, all_moves = self.graph_analysis, changed == {}
        if not all_moves:
            self._clear_problem_cache()
        self._update_graph_analysis()
        local_changes, moved = list[NodeChange](), list[str]()
        for change in edit.changes:
            if change.graph_id == previous_analysis.graph_id:
                moved.append(
                    change.name
                ) if all_moves or change.is_layout_only else local_changes.append(change)
        renamed = self._keep_renamed_selected(local_changes)
        deselected = renamed | self._prune_selection(change.name for change in local_changes)
        if self.graph_analysis.graph_id != previous_analysis.graph_id:
            self._show_graph()
        elif changed is None or self.graph_analysis is not previous_analysis:
            self.graph_reset.emit()
        else:
            is_list_changed = any(
                not (c.before and c.after) or c.before.order != c.after.order for c in local_changes
            )
            self.graph_changed.emit(
                GraphUpdate(changed.get(previous_analysis, set()), moved, is_list_changed)
            )
            if edit.metadata_pair or len(local_changes) + len(moved) < len(edit.changes):
                self.graph_reset.emit()  # Panels also show data from other graphs.
        if deselected:
            self.selection_changed.emit()
        self.documents_changed.emit()

    def _fit_resized_nodes(
        self,
        edit: Edit,
        gesture: Hashable,
        old_extents: Mapping[float, resizing.NodeExtent],
        instance_extents: resizing.InstanceExtents,
        on_done: Callable[[], object],
    ) -> None:
        """Make space for the nodes that `edit` resized, in the same undo step."""
        graph_analysis = self.graph_analysis
        resized = (
            resizing.find_resized_nodes(graph_analysis, edit, old_extents) if old_extents else {}
        )
        instances = resizing.find_resized_instances(self.analysis.top, instance_extents)
        if not resized and not instances:
            on_done()
            return
        with self.record_edit(edit.label, gesture, on_done=on_done) as transaction:
            # Outer graphs come first: moving inner nodes resizes their instances again, which the
            # follow-up of this edit handles.
            for parent, name, old_extent in instances:
                resizing.fit_resized_node(
                    transaction.for_graph(parent.graph_id), parent, name, old_extent
                )
            for name, old_extent in resized.items():
                resizing.fit_resized_node(transaction, graph_analysis, name, old_extent)

    def _infer_connected_params(
        self, edit: Edit, gesture: Hashable, sizing: bool, on_done: Callable[[], object]
    ) -> None:
        """Infer the parameters of newly connected nodes, in the same undo step as `edit`."""
        graph_analysis, subnet_path = self.graph_analysis, self.document.subnet_path
        wired = find_rewired_nodes(edit, graph_analysis.graph_id)
        params_by_node = {
            node.name: infer_default_target(graph_analysis, node)
            for node in wired
            if is_define_weights(node)
        }
        instances = [node for node in wired if sizing and node.name in graph_analysis.instances]
        # Size overrides must not be saved as parameters, so analyse again without them.
        needs_reanalysis = bool(instances and self.analysis.size_overrides)
        if not needs_reanalysis:
            params_by_node |= {
                node.name: infer_instance_params(graph_analysis, node) for node in instances
            }

        def set_inferred_params(transaction: Transaction) -> None:
            if needs_reanalysis and (
                base_analysis := Analysis(transaction.diagram).get_graph_analysis(subnet_path)
            ):
                params_by_node.update(
                    (node.name, infer_instance_params(base_analysis, node)) for node in instances
                )
            for name, params in params_by_node.items():
                node_edits.set_params(transaction, name, params)

        if needs_reanalysis:
            self.run_bulk_edit(
                edit.label, set_inferred_params, self.diagram.node_count, on_done, gesture
            )
        elif any(params_by_node.values()):
            with self.record_edit(edit.label, gesture, on_done=on_done) as transaction:
                set_inferred_params(transaction)
        else:
            on_done()
