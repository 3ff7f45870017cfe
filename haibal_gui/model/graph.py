"""One graph of a diagram: its node records, their `networkx.DiGraph` and a topological index."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING

from haibal_gui.model.nodes import InputRef, Node, Wire

if TYPE_CHECKING:
    import networkx as nx

_MIN_INDEX_GAP = 1e-6

# Returns a node's index keys, which may depend on its type, parameters and weight owner.
KeyFunction = Callable[[Node], Iterable[object]]


def _get_type_key(node: Node) -> tuple[str]:
    return (node.type,)


class Graph:
    """Node records by name. The indexes are built on first use and updated by `put_node`."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.last_order = max((node.order for node in self.nodes.values()), default=0)
        self._digraph: nx.DiGraph[str] | None = None
        self._topological_index: dict[str, float] | None = None
        self._rewired: dict[str, None] = {}
        self._cyclic_nodes: frozenset[str] = frozenset()
        self._dfs_intervals: dict[str, tuple[int, int]] | None = None
        self._search_step_count = 0
        self._indexes: dict[KeyFunction, dict[object, dict[str, None]]] = {}

    @property
    def digraph(self) -> nx.DiGraph[str]:
        """The node names, with an edge from each source to its consumer. Only `put_node` modifies
        it.

        A name that wires refer to and `nodes` lacks is a vertex too. Predecessor order depends on
        the edit history, so read port order from `Node.inputs`.
        """
        if self._digraph is None:
            import networkx as nx

            digraph: nx.DiGraph[str] = nx.DiGraph()
            digraph.add_nodes_from(self.nodes)
            digraph.add_edges_from(
                (wire.node, name)
                for name, node in self.nodes.items()
                for wires in node.inputs.values()
                for wire in wires
            )
            self._digraph = digraph
        return self._digraph

    def put_node(self, name: str, node: Node | None) -> None:
        """Add, replace or remove a node. Use a `Transaction`, so that it can be undone."""
        before = self.nodes.get(name)
        if node is None:
            self.nodes.pop(name, None)
        else:
            self.nodes[name] = node
            self.last_order = max(self.last_order, node.order)
        if before and node and before.inputs == node.inputs:
            if (
                before.params is not node.params
                or before.type != node.type
                or before.shares != node.shares
            ):
                self._update_indexes(before, node)
            return
        self._update_indexes(before, node)
        self._rewired[name] = None
        self._dfs_intervals, self._search_step_count = None, 0
        if self._digraph is not None:
            self._update_edges(self._digraph, name, node.get_sources() if node else ())

    def _update_edges(self, digraph: nx.DiGraph[str], name: str, sources: Collection[str]) -> None:
        """Make `sources` the predecessors of `name`, and drop vertices that are no longer used."""
        digraph.add_node(name)
        old_sources = set(digraph.predecessors(name))
        removed_sources = old_sources.difference(sources)
        digraph.remove_edges_from((source, name) for source in removed_sources)
        digraph.add_edges_from((source, name) for source in sources if source not in old_sources)
        for vertex in {name, *removed_sources}:
            if vertex not in self.nodes and not digraph.succ[vertex]:
                digraph.remove_node(vertex)

    def _update_indexes(self, before: Node | None, after: Node | None) -> None:
        for keys, index in self._indexes.items():
            if before:
                for key in keys(before):
                    index[key].pop(before.name, None)
            if after:
                for key in keys(after):
                    index.setdefault(key, {})[after.name] = None

    def find_by_key(self, get_keys: KeyFunction, expected_keys: Iterable[object]) -> list[Node]:
        """Return the nodes with any of the given keys, in file order. The index is cached."""
        if get_keys not in self._indexes:
            index: dict[object, dict[str, None]] = {}
            for node in self.nodes.values():
                for key in get_keys(node):
                    index.setdefault(key, {})[node.name] = None
            self._indexes[get_keys] = index
        index = self._indexes[get_keys]
        return self.list_in_file_order(
            {name: None for key in expected_keys for name in index.get(key, ())}
        )

    def list_in_file_order(self, names: Iterable[str] | None = None) -> list[Node]:
        nodes = self.nodes.values() if names is None else map(self.nodes.__getitem__, names)
        return sorted(nodes, key=attrgetter("order"))

    def list_in_topological_order(self) -> list[Node]:
        """Return the nodes in topological order."""
        return [
            self.nodes[name]
            for name in sorted(self.topological_index, key=self.topological_index.__getitem__)
        ]

    def find_by_type(self, *type_names: str) -> list[Node]:
        return self.find_by_key(_get_type_key, type_names)

    def get_consumers(self, name: str) -> Collection[str]:
        """Return the successors of `name`. An empty graph answers without importing networkx."""
        return self.digraph.succ.get(name, ()) if self.nodes else ()

    def iter_outgoing_wires(self, name: str) -> Iterator[tuple[InputRef, Wire]]:
        for consumer in self.list_in_file_order(self.get_consumers(name)):
            yield from (
                (input_ref, wire) for input_ref, wire in consumer.iter_wires() if wire.node == name
            )

    def iter_ancestors(self, name: str) -> Iterator[Node]:
        """Yield the ancestors of `name` in breadth-first order, with ties in port order."""
        import networkx as nx

        def iter_sources(consumer: str) -> Iterator[str]:
            return filter(self.nodes.__contains__, self.nodes[consumer].get_sources())

        for _, ancestor in nx.generic_bfs_edges(self.digraph, name, iter_sources):
            yield self.nodes[ancestor]

    def iter_descendants(self, names: Iterable[str]) -> Iterator[str]:
        """Yield `names`, which must be nodes, and then their descendants in breadth-first order."""
        import networkx as nx

        for layer in nx.bfs_layers(self.digraph, list(names)):
            yield from layer

    @property
    def topological_index(self) -> dict[str, float]:
        """The topological index of each node. It increases along every edge outside a cycle."""
        if self._topological_index is None or (
            self._rewired and not self._repair_topological_index(self._topological_index)
        ):
            self._topological_index = self._sort_topologically()
        self._rewired.clear()
        return self._topological_index

    @property
    def cyclic_nodes(self) -> frozenset[str]:
        return self._cyclic_nodes if self.topological_index else frozenset()

    def has_path(self, source: str, target: str, others: Container[str] = ()) -> bool:
        """Return whether a path leads from `source` to `target`, or to a node in `others`.

        The nodes in `others` must rank below `target`. Once the searches since the last edit have
        cost one traversal, depth-first intervals answer most of them in one step. `nx.has_path`
        would be quadratic for a chain of Define Weights nodes at the end of a model.
        """
        rank, successors = self.topological_index, self.digraph.successors
        maximum_rank = math.inf if self._cyclic_nodes else rank[target]
        if self._search_step_count > len(self.nodes) and self._dfs_intervals is None:
            self._dfs_intervals = self._compute_dfs_intervals(
                sorted(rank, key=rank.__getitem__)[::-1]
            )
        intervals = self._dfs_intervals
        stack, visited = [source], {source}
        while stack:
            name = stack.pop()
            self._search_step_count += 1
            if self.digraph.has_edge(name, target):
                return True
            if intervals and intervals[name][1] in range(*intervals[target]):
                return True
            for successor in successors(name):
                if successor in others:
                    return True
                if successor not in visited and rank[successor] < maximum_rank:
                    visited.add(successor)
                    stack.append(successor)
        return False

    def _repair_topological_index(self, rank: dict[str, float]) -> bool:
        """Index each rewired node between its neighbours. Return False if a full sort is needed."""
        if self._cyclic_nodes:
            return False
        for name in self._rewired:
            rank.pop(name, None)
        for name in self._rewired:
            if node := self.nodes.get(name):
                sources = node.get_sources()
                low = max(map(rank.get, sources, repeat(-math.inf)), default=-math.inf)
                high = min(
                    map(rank.get, self.get_consumers(name), repeat(math.inf)), default=math.inf
                )
                if high - low < _MIN_INDEX_GAP or name in sources:
                    return False
                if low == -math.inf:
                    rank[name] = min(high - 1, 0)
                else:
                    rank[name] = min(low + 1, (low + high) / 2)
        return True

    def _sort_topologically(self) -> dict[str, float]:
        """Compute every topological index, in insertion order where the edges allow it."""
        rank: dict[str, float] = {}
        self._cyclic_nodes = frozenset()
        if not self.nodes:  # The welcome page is painted before networkx is imported.
            return rank
        import networkx as nx

        digraph, deferred = self.digraph, []
        is_ranked, predecessors = rank.__contains__, digraph.predecessors
        for name in self.nodes:
            if all(map(is_ranked, predecessors(name))):
                rank[name] = len(rank)
            else:
                deferred.append(name)
        for name in self._compute_dfs_intervals(deferred, done=rank):
            rank[name] = len(rank)
        if any(rank.get(s, -1) >= rank[n] for n in deferred for s in predecessors(n)):
            components = (c for c in nx.strongly_connected_components(digraph) if len(c) > 1)
            self._cyclic_nodes = frozenset(nx.nodes_with_selfloops(digraph)).union(*components)
        return rank

    def _compute_dfs_intervals(
        self, roots: Iterable[str], done: Iterable[str] = ()
    ) -> dict[str, tuple[int, int]]:
        """Search upstream, and return the nodes in postorder with their (entry, exit) counts.

        A node that finishes within another's interval is its ancestor.
        """
        intervals: dict[str, tuple[int, int]] = {}
        visited = set(done)
        for root in roots:
            if root in visited:
                continue
            visited.add(root)
            stack = [(root, len(intervals), iter(self.nodes[root].get_sources()))]
            while stack:
                name, entered, sources = stack[-1]
                for source in sources:
                    if source not in visited and source in self.nodes:
                        visited.add(source)
                        stack.append(
                            (source, len(intervals), iter(self.nodes[source].get_sources()))
                        )
                        break
                else:
                    stack.pop()
                    intervals[name] = entered, len(intervals)
        return intervals
