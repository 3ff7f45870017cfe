"""The tree of a diagram's layers and subnet instances, with equal repeats listed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from haibal_gui.analysis.costs import Cost, CostSum
from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.layer_classes import ANNOTATION_TYPES


class RepeatRange(NamedTuple):
    """Consecutive repeats of an instance, and the analysis of the first."""

    first: int
    repeat_count: int
    graph_analysis: GraphAnalysis

    def __str__(self) -> str:
        last = self.first + self.repeat_count - 1
        return str(last) if last == self.first else f"{self.first}-{last}"


def list_repeat_ranges(instance: NodeResult) -> list[RepeatRange]:
    """Return the ranges of repeats that have the same shapes and costs."""
    ranges, first = [], 0
    for graph_analysis, group in groupby(instance.subnet_analyses):
        ranges.append(RepeatRange(first, len(list(group)), graph_analysis))
        first += ranges[-1].repeat_count
    return ranges


def format_node_type(result: NodeResult) -> str:
    """Return the title of the layer or subnet, with its repeat count: `Encoder ×6`."""
    repeat_count = result.config.values.get("repeat", 1) if result.subnet_analyses else 1
    return result.config.layer_class.title + f" ×{repeat_count}" * (repeat_count != 1)


class HierarchyRow(NamedTuple):
    """A node, or a range of repeats of an instance whose repeats differ."""

    path: NodePath  # With the first index of each range. A range's own path ends in that index.
    depth: int
    graph_analysis: GraphAnalysis  # The graph that contains the node, or that the range repeats.
    multiplier: int = 1  # The number of repeats that this row stands for.
    is_tied: bool = False  # Inside an instance whose weights belong to another.
    repeats: RepeatRange | None = None

    @property
    def result(self) -> NodeResult | None:
        return None if self.repeats else self.graph_analysis.results[str(self.path[-1])]

    @property
    def label(self) -> str:
        if self.repeats is None:
            return str(self.path[-1])
        return f"repeat{'s' * (self.repeats.repeat_count > 1)} {self.repeats}"

    @property
    def type_label(self) -> str:
        if self.repeats:
            return f"×{self.repeats.repeat_count}" * (self.repeats.repeat_count > 1)
        return format_node_type(self.graph_analysis.results[str(self.path[-1])])

    @property
    def has_children(self) -> bool:
        return self.result is None or bool(self.result.subnet_analyses)

    def compute_cost(self) -> Cost:
        """Return the cost of all repeats of this row, so that siblings add up to their parent."""
        costs, cost_sum = self.graph_analysis.costs, CostSum()
        cost = costs.get_total() if self.repeats else costs.get_node_cost(str(self.path[-1]))
        if self.is_tied:
            cost = cost._replace(parameters=0, trainable=0, weight_bytes=0)
        cost_sum.add(cost, self.multiplier)
        return cost_sum.get_total()


def iter_hierarchy(
    top: GraphAnalysis, is_expanded: Callable[[NodePath], bool] = lambda _: True
) -> Iterator[HierarchyRow]:
    """Yield the rows in preorder, with the children of each path that `is_expanded` accepts."""
    return _iter_graph_rows(HierarchyRow((), -1, top), is_expanded)


def _iter_graph_rows(
    parent: HierarchyRow, is_expanded: Callable[[NodePath], bool]
) -> Iterator[HierarchyRow]:
    graph_analysis = parent.graph_analysis
    for node in graph_analysis.graph.list_in_file_order():
        if node.type in ANNOTATION_TYPES or (parent.path and node.type in ("Input", "Output")):
            continue
        path = (*parent.path, node.name)
        row = HierarchyRow(
            path, parent.depth + 1, graph_analysis, parent.multiplier, parent.is_tied
        )
        yield row
        result = graph_analysis.results[node.name]
        if not (result.subnet_analyses and is_expanded(path)):
            continue
        tie, ranges = graph_analysis.weight_tying.ties.get(node.name), list_repeat_ranges(result)
        for repeats in ranges:
            range_row = HierarchyRow(
                path if result.config.values.get("repeat") == 1 else (*path, repeats.first),
                row.depth + (len(ranges) > 1),
                repeats.graph_analysis,
                row.multiplier * repeats.repeat_count,
                row.is_tied or bool(tie and tie.is_valid),
                repeats,
            )
            if len(ranges) > 1:
                yield range_row
            if len(ranges) == 1 or is_expanded(range_row.path):
                yield from _iter_graph_rows(range_row, is_expanded)


def find_row_path(top: GraphAnalysis, path: NodePath) -> NodePath:
    """Return `path` with each repeat index replaced by the first index of its range."""
    row_path = list(path)
    for depth, index in enumerate(path):
        if isinstance(index, int) and (instance := top.locate(path[:depth])):
            firsts = (repeats.first for repeats in list_repeat_ranges(instance.result))
            row_path[depth] = max((first for first in firsts if first <= index), default=0)
    return tuple(row_path)
