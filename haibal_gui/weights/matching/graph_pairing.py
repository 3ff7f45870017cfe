"""Pair layers of equal shapes with a file's modules, using the data flow of the diagram.

Both rules are conservative: a pair is made only if the evidence admits no alternative.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import networkx as nx

from haibal_gui.core.node_paths import NodePath

Pair = tuple[NodePath, str]  # A layer, and the key prefix of its module in the file.

_NUMBER = re.compile(r"[0-9]{1,9}")
_LAST_NUMBERED_SEGMENT = re.compile(r"(.*[./]|)([^./0-9]*)([0-9]{1,9})([./]?)", re.DOTALL)


class WeightedGraph:
    """The layers that have weights, with edges that pass through the layers that have none."""

    def __init__(self, digraph: "nx.DiGraph[NodePath]", layers: Collection[NodePath]) -> None:
        self.digraph: nx.DiGraph[NodePath] = nx.DiGraph()
        self.bits: dict[NodePath, int] = {}  # One bit for each layer, in topological order.
        self.ancestor_masks: dict[NodePath, int] = {}
        file_order = {path: index for index, path in enumerate(digraph)}
        nearest_layers: dict[NodePath, set[NodePath]] = {}
        for path in nx.lexicographical_topological_sort(digraph, file_order.__getitem__):
            sources = set().union(*(nearest_layers[source] for source in digraph.pred[path]))
            nearest_layers[path] = {path} if path in layers else sources
            if path in layers:
                self.digraph.add_node(path)
                self.digraph.add_edges_from((source, path) for source in sources)
                self.bits[path] = 1 << len(self.bits)
                self.ancestor_masks[path] = self.get_ancestor_mask(sources) | self.get_mask(sources)

    def get_mask(self, layers: Iterable[NodePath]) -> int:
        return sum(self.bits[path] for path in layers)

    def get_ancestor_mask(self, layers: Iterable[NodePath]) -> int:
        return reduce(or_, (self.ancestor_masks[path] for path in layers), 0)


def get_natural_order(prefix: str) -> list[tuple[str, int]]:
    """Return a sort key for `prefix` in which 2 precedes 10."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d{0,9})", prefix)]


def pair_by_numbering(
    graph: WeightedGraph, candidates: Mapping[NodePath, Collection[str]]
) -> list[Pair]:
    """Align each series of numbered modules with a path through the graph.

    A series counts only if its shapes confirm the direction: they fit along the data flow in
    ascending order, and not in descending order. `candidates` includes the matched layers.
    """
    series: dict[str, dict[str, list[NodePath]]] = defaultdict(lambda: defaultdict(list))
    for path, prefixes in candidates.items():
        for prefix in prefixes:
            series[_NUMBER.sub("#", prefix)][prefix].append(path)
    pairs = []
    for layers_by_prefix in series.values():
        prefixes = sorted(layers_by_prefix, key=get_natural_order)
        options = [layers_by_prefix[prefix] for prefix in prefixes]
        if not all(_filter_path_options(graph, options[::-1])):
            feasible = zip(_filter_path_options(graph, options), prefixes, strict=True)
            pairs += [(layers[0], prefix) for layers, prefix in feasible if len(layers) == 1]
    return _keep_unique(pairs)


def _filter_path_options(
    graph: WeightedGraph, options: Sequence[list[NodePath]]
) -> list[list[NodePath]]:
    """Keep the options that lie on a path with one layer from each list, in order."""
    feasible = list(options)
    for previous, current in pairwise(range(len(feasible))):
        mask = graph.get_mask(feasible[previous])
        feasible[current] = [x for x in feasible[current] if graph.ancestor_masks[x] & mask]
    for following, current in pairwise(reversed(range(len(feasible)))):
        mask = graph.get_ancestor_mask(feasible[following])
        feasible[current] = [x for x in feasible[current] if graph.bits[x] & mask]
    return feasible


class _Relation(NamedTuple):
    """How the module name of a layer's neighbour follows from its own, as `conv2` gives `bn2`."""

    own_stem: str
    neighbor_stem: str
    number_offset: int
    is_successor: bool

    def predict_prefix(self, prefix: str) -> str | None:
        parts = _LAST_NUMBERED_SEGMENT.fullmatch(prefix)
        if parts is None or parts[2] != self.own_stem:
            return None
        return f"{parts[1]}{self.neighbor_stem}{int(parts[3]) + self.number_offset}{parts[4]}"


def pair_by_neighbors(
    graph: WeightedGraph,
    matched: Mapping[NodePath, str],
    candidates: Mapping[NodePath, Collection[str]],
) -> list[Pair]:
    """Extend the naming relations that hold between matched neighbours to the unmatched layers."""
    layers_by_prefix = {prefix: path for path, prefix in matched.items()}
    pairs: list[Pair] = []
    for relation in set(_iter_relations(graph, matched)):
        neighbors = graph.digraph.succ if relation.is_successor else graph.digraph.pred
        proposals = []
        for path, prefix in matched.items():
            if (predicted := relation.predict_prefix(prefix)) is None:
                continue
            if predicted in layers_by_prefix and layers_by_prefix[predicted] not in neighbors[path]:
                break  # A counterexample.
            proposals += [(x, predicted) for x in neighbors[path] if predicted in candidates[x]]
        else:
            pairs += proposals
    return _keep_unique(pairs)


def _iter_relations(graph: WeightedGraph, matched: Mapping[NodePath, str]) -> Iterator[_Relation]:
    for edge in graph.digraph.edges:
        source, target = (_LAST_NUMBERED_SEGMENT.fullmatch(matched.get(x, "")) for x in edge)
        if source and target and source[1] == target[1]:
            offset = int(target[3]) - int(source[3])
            yield _Relation(source[2], target[2], offset, is_successor=True)
            yield _Relation(target[2], source[2], -offset, is_successor=False)


def _keep_unique(pairs: Iterable[Pair]) -> list[Pair]:
    """Drop each pair whose layer or prefix also occurs in another pair."""
    distinct_pairs = list(dict.fromkeys(pairs))
    counts = Counter(member for pair in distinct_pairs for member in pair)
    return [pair for pair in distinct_pairs if counts[pair[0]] == counts[pair[1]] == 1]
