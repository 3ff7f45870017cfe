"""Find nodes by name, type or parameter, inside subnets too."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from PySide6.QtCore import QPointF, QTimer
from PySide6.QtGui import QHideEvent

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.tying import list_repeats
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_count
from haibal_gui.ui.canvas.pickers import MAX_ROW_COUNT, Picker, PickerRow
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.widgets import theme

INDEX_BATCH_SIZE = 2000  # Nodes.

_SearchEntry = tuple[str, NodePath, GraphAnalysis]  # Search text, path and graph.


def _iter_search_entries(top: GraphAnalysis) -> Iterator[_SearchEntry]:
    """Yield a search entry for each node. A subnet is indexed once, in its first instance."""
    graphs: list[tuple[NodePath, GraphAnalysis]] = [((), top)]
    seen = set()
    for subnet_path, graph_analysis in graphs:
        for node in graph_analysis.graph.list_in_file_order():
            path = (*subnet_path, node.name)
            yield f"{node.name} {node.type} {node.params!r:.400}".lower(), path, graph_analysis
            inside = (
                list_repeats(graph_analysis.results[node.name])
                if node.name in graph_analysis.instances
                else []
            )
            for step, inner in inside[:1]:
                if inner.graph_id not in seen:
                    seen.add(inner.graph_id)
                    graphs.append(((*path, *step), inner))


class FindPopup(Picker):
    """The Find popup. It builds its index in batches between frames, and closes on any edit."""

    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas, "finder")
        self._index: list[_SearchEntry] = []
        self._pending_entries: Iterator[_SearchEntry] | None = None

    def start_search(self) -> None:
        self._index, self._pending_entries = [], _iter_search_entries(self.editor.analysis.top)
        self._index_batch()
        self.open_popup(QPointF(self.canvas.width(), 0), "Find a name, a type or a parameter…")

    def load_remaining_rows(self) -> None:
        while self._pending_entries:
            self._continue_indexing()

    def _index_batch(self) -> None:
        batch = list(islice(self._pending_entries or (), INDEX_BATCH_SIZE))
        self._index += batch
        if len(batch) < INDEX_BATCH_SIZE:
            self._pending_entries = None
        else:
            QTimer.singleShot(1, self, self._continue_indexing)

    def _continue_indexing(self) -> None:
        if self._pending_entries:
            self._index_batch()
            if not self._pending_entries:
                self.update_rows()

    def hideEvent(self, event: QHideEvent) -> None:
        if not event.spontaneous():  # Minimizing the window does not close it.
            self._index, self._pending_entries = [], None

    def find_choices(self, text: str) -> tuple[list[PickerRow], str]:
        matches, exact = self._index, text.strip().lower()
        for word in exact.split():
            matches = [entry for entry in matches if word in entry[0]]
        if exact:
            matches = sorted(matches, key=lambda entry: not entry[0].startswith(exact + " "))
        rows = []
        for _, path, graph_analysis in matches[:MAX_ROW_COUNT]:
            config = graph_analysis.results[str(path[-1])].config
            summary = config.layer_class.format_summary(config.raw_params)
            detail = f"{config.layer_class.title}  {summary}"
            reveal = partial(self.editor.reveal_node, path)
            rows.append(
                PickerRow(
                    format_path(path), detail, theme.get_colour_category(config.layer_class), reveal
                )
            )
        return rows, format_count(len(matches), "match", "matches") + " so far" * bool(
            self._pending_entries
        )
