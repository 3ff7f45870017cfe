"""The rows of the matching table, which are computed on a worker thread."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt
from PySide6.QtWidgets import QWidget

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.defaults import DefaultMismatch, find_unresolved_defaults
from haibal_gui.analysis.porting.diagnostics import diagnose_feature_orders
from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.analysis.porting.ported_layers import PortedLayers
from haibal_gui.core.layer.weight_layouts import LAYOUTS
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.model.diagram import Diagram
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import AnyModelIndex, escape_tooltip
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.matching.matcher import match_checkpoint
from haibal_gui.weights.matching.results import CheckpointMatching, MatchingRow

COLUMNS = ("State", "Layer", "Weight", "Shape", "Array in the file", "Converted")
# The label, symbol and colour of each row state, most severe first.
STATES = {
    "ambiguous": ("ambiguous", "?", "warning"),
    "misfit": ("does not fit", "✕", "error"),
    "missing": ("missing", "✕", "error"),
    "matched": ("matched", "✓", "good"),
    "defined": ("from a block", "○", "muted"),
    "skipped": ("skipped", "○", "muted"),
    "unused": ("unused", "○", "muted"),
}

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()


class MatchingTableRow(NamedTuple):
    """A matching row with its cell texts, and their lowercase concatenation for filtering."""

    row: MatchingRow
    cells: tuple[str, ...]
    search_text: str


class MatchingTable(NamedTuple):
    """A matching and everything that the dialog displays about it."""

    analysis: Analysis
    matching: CheckpointMatching
    rows: list[MatchingTableRow]
    state_counts: Counter[str]
    mismatches: list[DefaultMismatch]  # The layers for which the user must choose defaults.
    warnings: list[str]


def build_matching_table(diagram: Diagram, file: Path) -> MatchingTable:
    analysis = analyze_diagram(diagram)
    analysis.require_no_errors("match a checkpoint")
    return match_with_rules(analysis, file, None)


def match_with_rules(
    analysis: Analysis, file: Path, rules: Any, in_order: bool = False
) -> MatchingTable:
    """Match `file` with `rules` (None for the saved rules), and build the table."""
    matching = match_checkpoint(analysis, file, rules, in_order=in_order)
    orders = FeatureOrders(analysis.top)
    lines = [_build_table_row(row) for row in matching.iter_rows(orders)]
    counts = Counter(line.row.state for line in lines)
    ported = PortedLayers(orders.graph, matching.is_ported)
    mismatches = find_unresolved_defaults(orders.graph, ported)
    warnings = [f"{x.message} {x.hint}" for _, x in diagnose_feature_orders(orders, ported)]
    return MatchingTable(analysis, matching, lines, counts, mismatches, warnings)


def _build_table_row(row: MatchingRow) -> MatchingTableRow:
    layer_match, (state_text, symbol, _) = row.match, STATES[row.state]
    key, conversion = row.key, ""
    if layer_match and row.state == "ambiguous":
        key = f"one of {len(layer_match.candidates):,}"
    if layer_match and layer_match.binding and row.key:
        conversion = (
            f"{LAYOUTS[layer_match.binding.mapping.layout]}: {row.conversion or 'unchanged'}"
        )
    layer = format_path(layer_match.path) if layer_match else ""
    cells = (f"{symbol}  {state_text}", layer, row.weight, format_shape(row.shape), key, conversion)
    return MatchingTableRow(row, cells, " ".join(cells).lower())


class MatchingModel(QAbstractTableModel):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.rows: list[MatchingTableRow] = []

    def set_rows(self, lines: list[MatchingTableRow], state: str | None, text: str) -> None:
        lines = [line for line in lines if line.row.state == state] if state else lines
        for word in text.lower().split():
            lines = [line for line in lines if word in line.search_text]
        self.beginResetModel()
        self.rows = lines
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(COLUMNS)

    def headerData(
        self, column: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        is_title = role == _Role.DisplayRole and orientation == Qt.Orientation.Horizontal
        return COLUMNS[column] if is_title else None

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        line, column = self.rows[index.row()], index.column()
        if role == _Role.ForegroundRole and column in (0, len(COLUMNS) - 1):
            return getattr(
                theme.get_current_theme(), "muted" if column else STATES[line.row.state][2]
            )
        if role == _Role.ToolTipRole:
            return escape_tooltip(line.cells[column])
        return line.cells[column] if role == _Role.DisplayRole else None
