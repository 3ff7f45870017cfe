"""A node's tensor entries, with the equal repeats of a subnet instance listed once."""

from collections.abc import Hashable, Iterator
from itertools import chain, groupby, islice

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.analysis.hierarchy import RepeatRange
from haibal_gui.analysis.provenance.tensor_entries import (
    TensorEntry,
    count_entries,
    count_tensor_entries,
    find_weighted_node,
    iter_entries,
)
from haibal_gui.core.node_paths import NodePath


class EntryGrouper:
    """Groups consecutive repeats whose weights have equal names, shapes and trainability.

    It caches results, so it is valid only until the next edit.
    """

    def __init__(self) -> None:
        self._ranges: dict[NodeResult, list[RepeatRange]] = {}
        self._weight_counts: dict[GraphAnalysis, int] = {}
        self._signatures: dict[GraphAnalysis, int] = {}
        self._signature_ids: dict[Hashable, int] = {}

    def count_entries(self, graph_analysis: GraphAnalysis, name: str) -> int:
        node, result = graph_analysis.graph.nodes[name], find_weighted_node(graph_analysis, name)[1]
        if not result.subnet_analyses:
            return count_entries(graph_analysis, node)
        return count_tensor_entries(graph_analysis, node) + self._count_instance_weights(result)

    def iter_entries(
        self, graph_analysis: GraphAnalysis, name: str, start: int = 0
    ) -> Iterator[TensorEntry]:
        """Return the entries of node `name` from index `start`."""
        path, result = find_weighted_node(graph_analysis, name)
        entries = iter_entries(graph_analysis, name, start)
        if not result.subnet_analyses:
            return entries
        tensor_count = count_tensor_entries(graph_analysis, graph_analysis.graph.nodes[name])
        return chain(
            islice(entries, max(tensor_count - start, 0)),
            self._iter_instance_weights(result, path, "", 1, max(start - tensor_count, 0)),
        )

    def _list_ranges(self, instance: NodeResult) -> list[RepeatRange]:
        if instance not in self._ranges:
            ranges, first = [], 0
            analyses = instance.subnet_analyses
            key = self._get_signature if len(set(analyses)) > 1 else id
            for _, group in groupby(analyses, key):
                ranges.append(RepeatRange(first, len(list(group)), analyses[first]))
                first += ranges[-1].repeat_count
            self._ranges[instance] = ranges
        return self._ranges[instance]

    def _get_signature(self, graph_analysis: GraphAnalysis) -> int:
        """Return a number that is equal for graphs with equal weights."""
        if graph_analysis not in self._signatures:
            parts: list[Hashable] = []
            for node, weights, count in graph_analysis.weight_tying.list_owners():
                parts += [(node.name, w.name, w.sizes, w.trainable) for w in weights]
                if count > len(weights):
                    parts += [
                        (node.name, r.repeat_count, self._get_signature(r.graph_analysis))
                        for r in self._list_ranges(graph_analysis.results[node.name])
                    ]
            ids = self._signature_ids
            self._signatures[graph_analysis] = ids.setdefault(tuple(parts), len(ids))
        return self._signatures[graph_analysis]

    def _count_instance_weights(self, instance: NodeResult) -> int:
        return sum(self._count_graph_weights(r.graph_analysis) for r in self._list_ranges(instance))

    def _count_graph_weights(self, graph_analysis: GraphAnalysis) -> int:
        if graph_analysis not in self._weight_counts:
            self._weight_counts[graph_analysis] = sum(
                self._count_instance_weights(graph_analysis.results[node.name])
                if count > len(weights)
                else count
                for node, weights, count in graph_analysis.weight_tying.list_owners()
            )
        return self._weight_counts[graph_analysis]

    def _iter_instance_weights(
        self, instance: NodeResult, path: NodePath, prefix: str, multiplier: int, start: int
    ) -> Iterator[TensorEntry]:
        is_repeated = instance.config.values.get("repeat") != 1
        ranges = self._list_ranges(instance)
        for repeats in ranges:
            weight_count = self._count_graph_weights(repeats.graph_analysis)
            if start < weight_count:
                yield from self._iter_graph_weights(
                    repeats.graph_analysis,
                    (*path, repeats.first) if is_repeated else path,
                    f"{prefix}{repeats}/" if len(ranges) > 1 else prefix,
                    multiplier * repeats.repeat_count,
                    start,
                )
            start = max(start - weight_count, 0)

    def _iter_graph_weights(
        self,
        graph_analysis: GraphAnalysis,
        path: NodePath,
        prefix: str,
        multiplier: int,
        start: int,
    ) -> Iterator[TensorEntry]:
        for node, weights, count in graph_analysis.weight_tying.list_owners():
            result = graph_analysis.results[node.name]
            node_path, node_prefix = (*path, node.name), f"{prefix}{node.name}/"
            for weight in weights[start:]:
                label, index = node_prefix + weight.name, result.weights.index(weight)
                yield TensorEntry(
                    "weight", label, weight, node_path, result, index, repeat_count=multiplier
                )
            if count > len(weights):
                count = self._count_instance_weights(result)
                if start < count:
                    yield from self._iter_instance_weights(
                        result, node_path, node_prefix, multiplier, start
                    )
            start = max(start - count, 0)
