"""The document model, and the transactions that modify it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from haibal_gui.core import limits
from haibal_gui.core.errors import EditError
from haibal_gui.model.graph import Graph
from haibal_gui.model.nodes import DiagramMetadata, Node, replace

# The name of a subnet definition, or None for the diagram's top level.
GraphId = str | None


class NodeChange(msgspec.Struct, frozen=True, gc=False):
    """One node before and after an edit. None means that it is absent."""

    graph_id: GraphId
    name: str
    before: Node | None
    after: Node | None

    @property
    def is_structural(self) -> bool:
        """Whether the node was added, removed, reordered, or given another type or other wires."""
        before, after = self.before, self.after
        if before is None or after is None:
            return True
        return (
            before.type != after.type
            or before.order != after.order
            or not has_same_wires(before, after)
        )

    @property
    def is_layout_only(self) -> bool:
        before, after = self.before, self.after
        if before is None or after is None or self.is_structural:
            return False
        is_same_layer = before.shares == after.shares and has_same_params(before, after)
        return is_same_layer and before.extra == after.extra


class Edit(NamedTuple):
    """One undo step: the changed nodes, and the metadata before and after if it changed."""

    label: str
    changes: tuple[NodeChange, ...]
    metadata_pair: tuple[DiagramMetadata, DiagramMetadata] | None = None

    @property
    def is_position_only(self) -> bool:
        """Whether the edit changes only node positions."""
        return bool(self.changes and not self.metadata_pair) and all(
            c.is_layout_only and c.before and c.after and c.before.lanes == c.after.lanes
            for c in self.changes
        )

    def build_inverse(self) -> Edit:
        changes = tuple(NodeChange(c.graph_id, c.name, c.after, c.before) for c in self.changes)
        return Edit(
            self.label,
            changes,
            self.metadata_pair and (self.metadata_pair[1], self.metadata_pair[0]),
        )

    def merge_with(self, later: Edit) -> Edit:
        """Return this edit merged with `later`, as one undo step."""
        merged = {(c.graph_id, c.name): c for c in self.changes}
        for change in later.changes:
            first = merged.get((change.graph_id, change.name), change)
            merged[change.graph_id, change.name] = replace(change, before=first.before)
        metadata_change = self.metadata_pair or later.metadata_pair
        if self.metadata_pair and later.metadata_pair:
            metadata_change = self.metadata_pair[0], later.metadata_pair[1]
        return Edit(later.label, tuple(merged.values()), metadata_change)


class Diagram:
    """Nodes and wires, with the variables, subnets and checkpoint that they use."""

    def __init__(
        self,
        metadata: DiagramMetadata | None = None,
        graphs: Mapping[GraphId, Iterable[Node]] | None = None,
        directory: Path | None = None,
    ) -> None:
        self.metadata = metadata or DiagramMetadata()
        self._graphs = {graph_id: Graph(nodes) for graph_id, nodes in (graphs or {}).items()}
        self.directory = directory  # The base of file references. None until there is a file.
        self.source: Path | None = None  # The file that it was loaded from, in any format.
        self.is_native = False  # Whether `source` is a diagram file, which Save may overwrite.

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The top level's nodes, by name."""
        return self.get_graph().nodes

    def get_graph(self, graph_id: GraphId = None) -> Graph:
        if graph_id not in self._graphs:
            self._graphs[graph_id] = Graph()
        return self._graphs[graph_id]

    def get_graph_ids(self) -> list[GraphId]:
        return [None, *self.metadata.subnets]

    def iter_all_nodes(self) -> Iterator[tuple[GraphId, Node]]:
        for graph_id in self.get_graph_ids():
            for node in list(self.get_graph(graph_id).nodes.values()):
                yield graph_id, node

    def resolve_path(self, reference: str) -> Path:
        """Return the path of the file that `reference` names."""
        return (self.directory or Path()) / reference.replace("\\", "/")

    @property
    def node_count(self) -> int:
        """The total number of nodes in all graphs."""
        return sum(len(self.get_graph(graph_id).nodes) for graph_id in self.get_graph_ids())

    def create_snapshot(self) -> Diagram:
        """Return a copy that later edits do not affect, for use on another thread."""
        graphs = {
            graph_id: self.get_graph(graph_id).nodes.values() for graph_id in self.get_graph_ids()
        }
        copy = Diagram(self.metadata, graphs, self.directory)
        copy.source, copy.is_native = self.source, self.is_native
        return copy

    def apply_edit(self, edit: Edit) -> None:
        for change in edit.changes:
            self.get_graph(change.graph_id).put_node(change.name, change.after)
        if edit.metadata_pair:
            self.metadata = edit.metadata_pair[1]


class Transaction:
    """An edit in progress on one graph. Changes apply immediately, and are recorded for undo.

    As a context manager, it rolls the changes back on an exception.
    """

    def __init__(self, diagram: Diagram, graph_id: GraphId = None) -> None:
        self.diagram = diagram
        self.graph_id = graph_id
        self.graph = diagram.get_graph(graph_id)
        self.nodes: Mapping[str, Node] = self.graph.nodes
        self._originals: defaultdict[GraphId, dict[str, Node | None]] = defaultdict(dict)
        self._original_metadata = diagram.metadata

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type:
            self.diagram.apply_edit(self.build_edit("").build_inverse())

    def for_graph(self, graph_id: GraphId) -> Transaction:
        """Return a view of this transaction that edits the graph `graph_id`."""
        other = Transaction(self.diagram, graph_id)
        other._originals, other._original_metadata = self._originals, self._original_metadata
        return other

    def get_node(self, name: str) -> Node:
        if name not in self.nodes:
            raise EditError(f'There is no node named "{name}".')
        return self.nodes[name]

    def put_node(self, node: Node) -> None:
        before = self.nodes.get(node.name)
        if before is None and len(self.nodes) >= limits.MAX_NODE_COUNT:
            raise EditError(f"A diagram can hold at most {limits.MAX_NODE_COUNT:,} nodes.")
        self._originals[self.graph_id].setdefault(node.name, before)
        self.graph.put_node(node.name, node)

    def remove_node(self, name: str) -> None:
        self._originals[self.graph_id].setdefault(name, self.get_node(name))
        self.graph.put_node(name, None)

    def set_metadata(self, metadata: DiagramMetadata) -> None:
        self.diagram.metadata = metadata

    def apply_edit(self, edit: Edit) -> None:
        for change in edit.changes:
            self._originals[change.graph_id].setdefault(change.name, change.before)
        self.diagram.apply_edit(edit)

    def build_edit(self, label: str) -> Edit:
        """Return the changes so far as an `Edit`."""
        changes = [
            NodeChange(graph_id, name, before, after)
            for graph_id, originals in self._originals.items()
            for current_nodes in [self.diagram.get_graph(graph_id).nodes]
            for name, before in originals.items()
            if not _is_identical(before, after := current_nodes.get(name))
        ]
        metadata = self.diagram.metadata
        is_unchanged = metadata is self._original_metadata or repr(metadata) == repr(
            self._original_metadata
        )
        return Edit(
            label, tuple(changes), None if is_unchanged else (self._original_metadata, metadata)
        )


def has_same_params(before: Node, after: Node) -> bool:
    # Compare reprs, because 1 == True in Python but not as parameters.
    return before.params is after.params or repr(before.params) == repr(after.params)


def has_same_wires(before: Node, after: Node) -> bool:
    # Equal dictionaries may differ in order, which the file shows.
    old, new = before.inputs, after.inputs
    return old is new or (old == new and list(old) == list(new))


def _is_identical(before: Node | None, after: Node | None) -> bool:
    if before is None or after is None:
        return before is after
    return before == after and has_same_params(before, after) and has_same_wires(before, after)
