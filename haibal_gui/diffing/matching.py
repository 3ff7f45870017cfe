"""Pair the nodes of two graphs: by name, and then by structure."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.config import DTYPE_POLICY, LayerConfig
from haibal_gui.model.canonical_params import canonicalize_params
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node, Wire
from haibal_gui.model.structural_hash import CanonicalForm, GraphHasher, StructuralHasher

# Sequence alignment is quadratic, so above this length difflib ignores the frequent layers.
_MAX_EXACT_ALIGNMENT_LENGTH = 2000

# A node's name, and the index of one of its outputs (the name of an undeclared one).
SourceKey = tuple[str, int | str]


class GraphSide:
    """One of the two graphs of a comparison, without its annotations."""

    def __init__(self, analysis: GraphAnalysis) -> None:
        self.analysis, self.graph = analysis, analysis.graph
        self.nodes = {
            node.name: node
            for node in self.graph.list_in_file_order()
            if node.type not in ANNOTATION_TYPES
        }
        self.counterparts: dict[str, str] = {}  # The name of each matched node in the other graph.
        self._params: dict[LayerConfig, dict[str, Any]] = {}
        self._layer_keys: dict[LayerConfig, Hashable] = {}

    def compute_canonical_form(self) -> CanonicalForm:
        hasher = StructuralHasher(self.analysis.context.diagram)
        return GraphHasher(hasher, self.analysis.graph_id, self.analysis.scope).canonical_form

    def get_params(self, name: str) -> dict[str, Any]:
        """Return the canonical parameters of node `name`. A subnet's Input has none."""
        if self.analysis.graph_id is not None and self.nodes[name].type == "Input":
            return {}
        config = self.analysis.results[name].config
        if config not in self._params:
            self._params[config] = {DTYPE_POLICY: "float32"} | canonicalize_params(config)
        return self._params[config]

    def get_type_key(self, name: str) -> str | None:
        """Return the node's type, or None for any subnet instance: subnets can be renamed too."""
        return None if name in self.analysis.instances else self.nodes[name].type

    def get_layer_key(self, name: str) -> Hashable:
        config = self.analysis.results[name].config
        if config not in self._layer_keys:
            params = repr(sorted(self.get_params(name).items()))
            self._layer_keys[config] = self.nodes[name].type, params
        return self._layer_keys[config]

    def get_source_key(self, wire: Wire) -> SourceKey:
        if wire.output is None:
            return wire.node, 0
        result = self.analysis.results.get(wire.node)
        index = result.get_output_index(wire.output) if result else None
        return wire.node, wire.output if index is None else index

    def list_unmatched(self, names: Iterable[str] | None = None) -> list[str]:
        names = self.nodes if names is None else names
        return [name for name in names if name in self.nodes and name not in self.counterparts]

    def list_sources(self, node: Node) -> list[str]:
        return [wire.node for port in sorted(node.inputs) for wire in node.inputs[port]]


_KeyFunction = Callable[[GraphSide, str], Hashable]


def match_nodes(old: GraphSide, new: GraphSide) -> None:
    """Fill in the `counterparts` of both graphs."""
    _NodeMatcher(old, new).match_all()


class _NodeMatcher:
    """Applies rules in descending order of evidence. A match is never revised."""

    def __init__(self, old: GraphSide, new: GraphSide) -> None:
        self._old, self._new = old, new

    def match_all(self) -> None:
        old, new = self._old, self._new
        for name in new.nodes:
            if name in old.nodes and old.get_type_key(name) == new.get_type_key(name):
                self._add_match(name, name)
        match_equal_neighbors = partial(self._match_neighbors, GraphSide.get_layer_key)
        for apply_rule in (
            match_equal_neighbors,
            self._match_retyped,
            self._match_ports,
            match_equal_neighbors,
            self._match_isomorphic,
            self._align_sequences,
            partial(self._match_neighbors, GraphSide.get_type_key, is_strict=True),
        ):
            if len(new.counterparts) < min(len(old.nodes), len(new.nodes)):
                apply_rule()

    def _add_match(self, old_name: str, new_name: str) -> None:
        self._old.counterparts[old_name], self._new.counterparts[new_name] = new_name, old_name

    def _match_unique(
        self, old_names: Iterable[str], new_names: Iterable[str], get_key: _KeyFunction
    ) -> list[str]:
        """Match the unmatched nodes whose key is unique on both sides. Return their new names."""
        if not (old_groups := _group_names(self._old, old_names, get_key)):
            return []
        matched = []
        for key, names in _group_names(self._new, new_names, get_key).items():
            if len(names) == len(old_groups.get(key, ())) == 1:
                self._add_match(old_groups[key][0], names[0])
                matched += names
        return matched

    def _match_isomorphic(self) -> None:
        """Pair the nodes of isomorphic graphs, which also distinguishes equal parallel branches."""
        old, new = self._old, self._new
        old_keys, new_keys = (Counter(map(x.get_layer_key, x.list_unmatched())) for x in (old, new))
        if old_keys != new_keys:  # This is much cheaper than hashing.
            return
        with suppress(DiagramError):  # A recursive subnet has no hash. The other rules apply.
            old_form, new_form = old.compute_canonical_form(), new.compute_canonical_form()
            if old_form.digest == new_form.digest:
                for old_name, name in zip(old_form.node_names, new_form.node_names, strict=True):
                    if old_name not in old.counterparts and name not in new.counterparts:
                        self._add_match(old_name, name)

    def _identify_nodes(self, side: GraphSide, names: Iterable[str]) -> tuple[str | None, ...]:
        """Return the new name of each matched node, and None for each other."""
        if side is self._old:
            return tuple(map(side.counterparts.get, names))
        return tuple(name if name in side.counterparts else None for name in names)

    def _match_retyped(self) -> None:
        self._match_unique(self._old.nodes, self._new.nodes, lambda _, name: name)

    def _match_ports(self) -> None:
        """Match the remaining Inputs, and Outputs, in order if their numbers are equal."""
        for type_name in ("Input", "Output"):
            old_names, new_names = (
                side.list_unmatched(node.name for node in side.graph.find_by_type(type_name))
                for side in (self._old, self._new)
            )
            if len(old_names) == len(new_names):
                for old_name, new_name in zip(old_names, new_names, strict=True):
                    self._add_match(old_name, new_name)

    def _match_neighbors(self, get_label: _KeyFunction, *, is_strict: bool = False) -> None:
        """Extend the matching along wires, to nodes with equal labels.

        With `is_strict`, both the matched sources and the matched consumers must agree.
        """
        old, new = self._old, self._new

        def get_consumer_key(side: GraphSide, name: str) -> Hashable:
            sources = self._identify_nodes(side, side.list_sources(side.nodes[name]))
            if not is_strict:
                return get_label(side, name), sources
            consumers = self._identify_nodes(side, side.graph.get_consumers(name))
            return get_label(side, name), sources, frozenset(filter(None, consumers))

        get_source_key = get_consumer_key if is_strict else get_label
        neighbors = dict.fromkeys(
            neighbor
            for name in new.list_unmatched()
            for neighbor in (*new.nodes[name].get_sources(), *new.graph.get_consumers(name))
        )
        queue = deque(filter(new.counterparts.__contains__, neighbors))
        while queue:
            name = queue.popleft()
            old_name = new.counterparts[name]
            old_sources = old.list_sources(old.nodes[old_name])
            new_sources = new.list_sources(new.nodes[name])
            if len(old_sources) == len(new_sources):
                for old_source, new_source in zip(old_sources, new_sources, strict=True):
                    queue += self._match_unique([old_source], [new_source], get_source_key)
            queue += self._match_unique(
                old.graph.get_consumers(old_name), new.graph.get_consumers(name), get_consumer_key
            )

    def _align_sequences(self) -> None:
        """Align equal layers that follow the same matched nodes, across insertions and removals."""
        old_gaps = self._group_by_matched_ancestors(self._old)
        for ancestors, new_names in self._group_by_matched_ancestors(self._new).items():
            old_names = old_gaps.get(ancestors, [])
            matcher = SequenceMatcher(
                a=list(map(self._old.get_layer_key, old_names)),
                b=list(map(self._new.get_layer_key, new_names)),
                autojunk=len(new_names) > _MAX_EXACT_ALIGNMENT_LENGTH,
            )
            for old_start, new_start, length in matcher.get_matching_blocks():
                for offset in range(length):
                    self._add_match(old_names[old_start + offset], new_names[new_start + offset])

    def _group_by_matched_ancestors(self, side: GraphSide) -> dict[frozenset[str], list[str]]:
        """Group the unmatched nodes, in topological order, by their nearest matched ancestors."""
        ancestors: dict[str, frozenset[str]] = {}
        groups = defaultdict(list)
        for name in side.list_unmatched(x.name for x in side.graph.list_in_topological_order()):
            sources = side.nodes[name].get_sources()
            matched = frozenset(filter(None, self._identify_nodes(side, sources)))
            ancestors[name] = matched.union(*(ancestors.get(source, ()) for source in sources))
            groups[ancestors[name]].append(name)
        return groups


def _group_names(
    side: GraphSide, names: Iterable[str], get_key: _KeyFunction
) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name in side.list_unmatched(names):
        groups[get_key(side, name)].append(name)
    return groups
