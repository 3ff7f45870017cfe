"""The rows of the shape panel, computed lazily as they become visible. Independent of Qt."""

from __future__ import annotations

import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

from haibal_gui.analysis.costs import Cost, CostSum
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.hierarchy import format_node_type
from haibal_gui.analysis.provenance.grouped_entries import EntryGrouper
from haibal_gui.analysis.provenance.tensor_entries import TensorEntry
from haibal_gui.backends.report import (
    describe_shape,
    format_output_shapes,
    format_parameter_count,
    format_quantity,
)
from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize, substitute_symbols
from haibal_gui.model.layer_classes import ANNOTATION_TYPES

TENSOR_COLUMNS = ("Name", "Formula", "Shape", "Params")
SUMMARY_COLUMNS = ("Layer", "Type", "Output", "Params")
COST_COLUMNS = ("Layer", "Params", "MACs", "Trainable", "Weights", "Activations")
TIME_COLUMN = "Time"
PROFILE_COLUMNS = ("Layer", TIME_COLUMN, *COST_COLUMNS[1:])
COST_LAYOUTS = (COST_COLUMNS, PROFILE_COLUMNS)
METRIC_GETTERS: dict[str, Callable[[Cost], UntracedSize | None]] = {
    "Params": lambda cost: cost.parameters,
    "Trainable": lambda cost: cost.trainable,
    "MACs": lambda cost: cost.macs,
    "Weights": lambda cost: cost.weight_bytes,
    "Activations": lambda cost: cost.activation_bytes,
}
NUMERIC_COLUMNS = frozenset((*METRIC_GETTERS, TIME_COLUMN))
_BYTE_COLUMNS = ("Weights", "Activations")
UNSORTED = (-1, False)
_SORT_SYMBOL_VALUE = 128  # Substituted for each symbol when symbolic costs are sorted.
_TIME_SLICE_SECONDS = 0.01  # Seconds.
_MAX_FORMULA_INPUTS = 1000  # Input count above which a formula is computed only on selection.
_MAX_INCREMENTAL_NODES = 100  # Node count above which a full sort is faster than insertion.
_INVERTED_BYTES = bytes(range(255, -1, -1))
_PAGE_SIZE = 64  # Entries of one node that are computed together.


_SortKey = tuple[Any, float, str]  # Sort key, file order and node name.


class ShapeRow(NamedTuple):
    """One table row: a node, or one of its tensors."""

    node: str
    entry: TensorEntry | None  # None on the node's own row.
    cells: tuple[str, ...]  # Exact, for the tooltip and the clipboard.
    compact_cells: tuple[str, ...] = ()  # With costs rounded, on a node's row.

    @property
    def display_cells(self) -> tuple[str, ...]:
        return self.compact_cells or self.cells


def _format_metric(
    column: str, metric: UntracedSize | None, format_value: Callable[[UntracedSize | None], str]
) -> str:
    """Return the cell text of `metric` in `column`. Zero gives an empty cell."""
    if metric == 0:
        return ""
    is_bytes = column in _BYTE_COLUMNS
    if is_bytes and isinstance(metric, int):
        return format_bytes(metric)
    return format_value(metric) + " B" * is_bytes


def format_bytes(byte_count: UntracedSize | None) -> str:
    """Format `byte_count` with a decimal unit, such as `1.5 MB`."""
    if not isinstance(byte_count, int):
        return f"{format_cost(byte_count)} B"
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB", "PB")):
        if byte_count < 999.5 * 1000**power:
            return f"{byte_count / 1000**power:.3g} {unit}"
    return f"10^{len(str(byte_count)) - 1} B"


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, such as `1.25 ms`."""
    for factor, unit in ((1e6, "µs"), (1e3, "ms")):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:,.2f} s"


@lru_cache(maxsize=1024)
def estimate_metric(metric: UntracedSize | None) -> int:
    """Return an integer sort key for `metric`, substituting a fixed value for each symbol."""
    if isinstance(metric, SymbolicSize):
        return int(substitute_symbols(metric, dict.fromkeys(metric.names, _SORT_SYMBOL_VALUE)))
    return metric or 0


def _invert_key(key: int | str) -> int | bytes:
    """Return a key that sorts in the reverse order of `key`."""
    if isinstance(key, int):
        return -key
    return f"{key}\0".encode(errors="surrogatepass").translate(_INVERTED_BYTES)


class ShapeRowIndex:
    """A filtered, sorted index of rows: one per node, plus one per tensor in the Shapes tab."""

    def __init__(
        self,
        graph_analysis: GraphAnalysis,
        columns: tuple[str, ...] = TENSOR_COLUMNS,
        filter_words: tuple[str, ...] = (),
        sorting: tuple[int, bool] = UNSORTED,
        node_seconds: Mapping[str, float] | None = None,
    ) -> None:
        self._graph_analysis, self.columns, self._filter_words, self.sorting = (
            graph_analysis,
            columns,
            filter_words,
            sorting,
        )
        self.node_seconds = node_seconds or {}
        self._grouper = EntryGrouper()
        self._total_row: ShapeRow | None = None
        self._row_counts: dict[str, int] = {}  # Row count of each node that passes the filter.
        self._pending_searches: dict[str, list[str]] = {}  # Filter words that a tensor must match.
        self._matches: dict[str, list[int]] = {}  # Indices of the matching tensors.
        self._search_iterator: Iterator[tuple[str, list[int]] | None] = iter(())
        self._sorted_keys: list[_SortKey] = []  # Sorted. The next list has each node's row count.
        self._sorted_row_counts: list[int] = []
        self._sort_keys: dict[str, _SortKey] = {}
        # The nodes whose rows must move, or None for all.
        self._dirty_nodes: set[str] | None = None
        self._row_offsets = [0]
        self._entry_pages: dict[tuple[str, int], list[TensorEntry]] = {}
        # The iterator after the last page, because seeking in an instance's weights is O(n).
        self._page_iterators: dict[tuple[str, int], Iterator[TensorEntry]] = {}
        self._row_cache: dict[int, ShapeRow] = {}
        self._count_rows(graph_analysis.graph.nodes)
        self.advance_search()
        self.reindex_rows()

    def __len__(self) -> int:
        return self._row_offsets[-1]

    @property
    def is_complete(self) -> bool:
        return not self._pending_searches

    @property
    def needs_reindex(self) -> bool:
        """Whether `reindex_rows` would insert, remove or move rows."""
        return self._dirty_nodes != set()

    @property
    def query(self) -> tuple[GraphAnalysis, tuple[str, ...], tuple[str, ...], tuple[int, bool]]:
        """The constructor arguments that produce these rows."""
        return self._graph_analysis, self.columns, self._filter_words, self.sorting

    def copy_for_analysis(self, graph_analysis: GraphAnalysis) -> ShapeRowIndex:
        """Return a copy that reads the equivalent `graph_analysis`, for a worker thread."""
        other = copy(self)
        other._graph_analysis, other._entry_pages, other._page_iterators, other._row_cache = (
            graph_analysis,
            {},
            {},
            {},
        )
        other._grouper = EntryGrouper()
        other._matches, other._sort_keys = dict(self._matches), dict(self._sort_keys)
        other._sorted_keys = list(self._sorted_keys)
        return other

    def update_nodes(self, changed_nodes: set[str]) -> None:
        """Update the row counts and invalidate the cached rows after `changed_nodes` changed."""
        self._grouper, self._total_row = EntryGrouper(), None
        # A node lists its inputs, which can change while its own result does not.
        names = changed_nodes.union(*map(self._graph_analysis.graph.get_consumers, changed_nodes))
        previous_counts = {name: self._row_counts.pop(name, 0) for name in names}
        for name in names:
            self._pending_searches.pop(name, None)
            self._matches.pop(name, None)
        self._count_rows(names)
        self.advance_search()
        get_sort_key = self._create_sort_key_getter()
        self._mark_dirty(
            name
            for name, count in previous_counts.items()
            if count != self._row_counts.get(name, 0)
            or (count and get_sort_key(name) != self._sort_keys.get(name))
        )
        self._entry_pages.clear()
        self._page_iterators.clear()
        self._row_cache.clear()

    def _count_rows(self, names: Iterable[str]) -> None:
        graph_analysis, counts, words = self._graph_analysis, self._row_counts, self._filter_words
        nodes, shows_tensors = graph_analysis.graph.nodes, self.columns is TENSOR_COLUMNS
        for name in names:
            node = nodes.get(name)
            if node is None or node.type in ANNOTATION_TYPES:
                continue
            if words:
                text = f"{name} {graph_analysis.results[name].config.layer_class.title}".lower()
                if missing_words := [word for word in words if word not in text]:
                    if shows_tensors:
                        self._pending_searches[name] = missing_words
                    continue
            counts[name] = (
                1 + self._grouper.count_entries(graph_analysis, name) if shows_tensors else 1
            )
        self._search_iterator = _search_tensors(
            graph_analysis, self._grouper, self._pending_searches
        )

    def advance_search(self) -> None:
        """Advance the tensor search by one time slice. An instance can have millions of tensors."""
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        for match in self._search_iterator:
            if match:
                name, match_indices = match
                del self._pending_searches[name]
                if match_indices:
                    self._matches[name], self._row_counts[name] = (
                        match_indices,
                        1 + len(match_indices),
                    )
                    self._mark_dirty([name])
            if time.monotonic() > deadline:
                break

    def _mark_dirty(self, names: Iterable[str]) -> None:
        if self._dirty_nodes is not None:
            self._dirty_nodes.update(names)

    def set_sorting(self, column: int, descending: bool) -> None:
        self.sorting, self._dirty_nodes = (column, descending), None

    def reindex_rows(self) -> None:
        """Reposition the invalidated nodes and recompute the row offsets."""
        self._row_cache.clear()
        counts, get_sort_key = self._row_counts, self._create_sort_key_getter()
        if self._dirty_nodes is None or len(self._dirty_nodes) > _MAX_INCREMENTAL_NODES:
            self._sort_keys = dict(zip(counts, map(get_sort_key, counts), strict=True))
            self._sorted_keys = sorted(self._sort_keys.values())
            self._sorted_row_counts = [counts[name] for _, _, name in self._sorted_keys]
        else:
            for name in self._dirty_nodes:
                if name in self._sort_keys:
                    index = bisect_left(self._sorted_keys, self._sort_keys.pop(name))
                    del self._sorted_keys[index], self._sorted_row_counts[index]
                if name in counts:
                    index = bisect_left(
                        self._sorted_keys, self._sort_keys.setdefault(name, get_sort_key(name))
                    )
                    self._sorted_keys.insert(index, self._sort_keys[name])
                    self._sorted_row_counts.insert(index, counts[name])
        self._row_offsets, self._dirty_nodes = (
            list(accumulate(self._sorted_row_counts, initial=0)),
            set(),
        )

    def _create_sort_key_getter(self) -> Callable[[str], _SortKey]:
        (column, descending), nodes = self.sorting, self._graph_analysis.graph.nodes
        if column < 0:
            return lambda name: (0, nodes[name].order, name)
        key = self._create_column_getter(self.columns[column])
        return lambda name: (
            _invert_key(key(name)) if descending else key(name),
            nodes[name].order,
            name,
        )

    def _create_column_getter(self, column: str) -> Callable[[str], Any]:
        graph_analysis = self._graph_analysis
        if column == TIME_COLUMN:
            return lambda name: round(1e9 * self.node_seconds.get(name, 0))
        if column in METRIC_GETTERS:
            return lambda name: estimate_metric(
                METRIC_GETTERS[column](graph_analysis.costs.get_node_cost(name))
            )
        if column in ("Shape", "Output"):
            return lambda name: estimate_metric(
                graph_analysis.costs.get_node_cost(name).activation_bytes
            )
        if column in ("Formula", "Type"):
            return lambda name: graph_analysis.results[name].config.layer_class.title
        return str.lower

    def get_row_range(self, name: str) -> range:
        if name not in self._sort_keys:
            return range(0)
        index = bisect_left(self._sorted_keys, self._sort_keys[name])
        return range(*self._row_offsets[index : index + 2])

    def get_nodes_between(self, first: int, last: int) -> list[str]:
        start, end = (
            bisect_right(self._row_offsets, first) - 1,
            bisect_right(self._row_offsets, last),
        )
        return [name for _, _, name in self._sorted_keys[start:end]]

    def get_row(self, index: int) -> ShapeRow:
        if index not in self._row_cache:
            if len(self._row_cache) > 2000:
                self._row_cache.clear()
                self._entry_pages.clear()
            name = self.get_nodes_between(index, index)[0]
            offset = index - self.get_row_range(name).start
            self._row_cache[index] = (
                self._build_entry_row(name, offset - 1) if offset else self._build_node_row(name)
            )
        return self._row_cache[index]

    def get_total_row(self) -> ShapeRow:
        """Return the sum of the listed nodes. Only for an index without tensor rows."""
        if self._total_row is None:
            costs, label = self._graph_analysis.costs, "Total"
            total = costs.get_total()
            if self._filter_words:
                cost_sum, label = CostSum(), "Subtotal"
                for cost, count in Counter(map(costs.get_node_cost, self._row_counts)).items():
                    cost_sum.add(cost, count)
                total = cost_sum.get_total()
            labels = [label, *("" for c in self.columns[1:] if c not in NUMERIC_COLUMNS)]
            labels += self._format_time(self._row_counts)
            self._total_row = self._build_cost_row("", labels, total)
        return self._total_row

    def _build_node_row(self, name: str) -> ShapeRow:
        result, labels = self._graph_analysis.results[name], [name]
        if self.columns is TENSOR_COLUMNS:
            labels += [format_node_type(result), self._get_node_state(name)]
        elif self.columns is SUMMARY_COLUMNS:
            output = format_output_shapes(result) or self._get_node_state(name)
            labels += [format_node_type(result), output]
        labels += self._format_time([name])
        return self._build_cost_row(name, labels, self._graph_analysis.costs.get_node_cost(name))

    def _format_time(self, names: Iterable[str]) -> list[str]:
        """Return the cell with the total time of `names`, or no cell without that column."""
        if TIME_COLUMN not in self.columns:
            return []
        seconds = sum(self.node_seconds.get(name, 0) for name in names)
        return [format_duration(seconds) if seconds else ""]

    def _build_cost_row(self, name: str, labels: list[str], cost: Cost) -> ShapeRow:
        metrics = {
            column: METRIC_GETTERS[column](cost)
            for column in self.columns
            if column in METRIC_GETTERS
        }
        exact = (_format_metric(*item, format_quantity) for item in metrics.items())
        if self.columns not in COST_LAYOUTS:
            return ShapeRow(name, None, (*labels, *exact))
        compact = (_format_metric(*item, format_cost) for item in metrics.items())
        return ShapeRow(name, None, (*labels, *exact), (*labels, *compact))

    def _get_node_state(self, name: str) -> str:
        result = self._graph_analysis.results[name]
        if result.blocked_by:
            return "waiting"
        if result.outputs:
            return "tied" if self._graph_analysis.graph.nodes[name].shares else ""
        diagnostics = result.diagnostics
        return "unwired" if diagnostics and all(d.is_unconnected for d in diagnostics) else "error"

    def _build_entry_row(self, name: str, index: int) -> ShapeRow:
        page = name, index // _PAGE_SIZE
        if page not in self._entry_pages:
            remaining_entries = self._page_iterators.get(page) or _iter_matching_entries(
                partial(self._grouper.iter_entries, self._graph_analysis, name),
                self._matches.get(name),
                page[1] * _PAGE_SIZE,
            )
            self._entry_pages[page] = list(islice(remaining_entries, _PAGE_SIZE))
            self._page_iterators = {(name, page[1] + 1): remaining_entries}
        entry = self._entry_pages[page][index % _PAGE_SIZE]
        formula = f"from {entry.formula}" if entry.role == "input" else ""
        if (
            not formula
            and len(self._graph_analysis.graph.nodes[name].get_sources()) <= _MAX_FORMULA_INPUTS
        ):
            formula = entry.formula
        count = format_parameter_count(entry)
        return ShapeRow(name, entry, (entry.name, formula, describe_shape(entry), count))


def _iter_matching_entries(
    iter_entries: Callable[[int], Iterator[TensorEntry]],
    match_indices: list[int] | None,
    start: int,
) -> Iterator[TensorEntry]:
    """Yield a node's entries from `start`, restricted to `match_indices` if given."""
    if match_indices is None:
        yield from iter_entries(start)
        return
    next_index = match_indices[start]
    remaining_entries = iter_entries(next_index)
    for match_index in islice(match_indices, start, None):
        yield next(islice(remaining_entries, match_index - next_index, None))
        next_index = match_index + 1


def _search_tensors(
    graph_analysis: GraphAnalysis, grouper: EntryGrouper, words_by_node: dict[str, list[str]]
) -> Iterator[tuple[str, list[int]] | None]:
    """Yield each node with the indices of its matching tensors.

    Also yields None after each tensor, so that the caller can pause the search.
    """
    match_cache: dict[object, list[int]] = {}
    for name, words in list(words_by_node.items()):
        result = graph_analysis.results[name]
        is_node_specific = (
            result.blocked_by
            or name in graph_analysis.nodes_with_diagnostics
            or name in graph_analysis.definitions.by_node
        )
        key = (
            name if is_node_specific else result,
            *words,
        )  # Nodes with equal results are searched once.
        if key not in match_cache:
            match_indices = match_cache[key] = []
            for index, entry in enumerate(grouper.iter_entries(graph_analysis, name)):
                text = f"{entry.name} {describe_shape(entry)}".lower()
                if all(word in text for word in words):
                    match_indices.append(index)
                yield None
        yield name, match_cache[key]


def format_row(row: ShapeRow) -> str:
    if row.entry is None:
        return "  ".join(filter(None, row.cells))
    return str(row.entry) + f" ×{row.entry.repeat_count}" * (row.entry.repeat_count > 1)
