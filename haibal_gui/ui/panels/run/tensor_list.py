"""The table of a run's tensors: inputs, outputs, probes and comparisons."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt
from PySide6.QtGui import QFont

from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.model.nodes import ProbeRef
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.run.run_result import RunResult, get_effective_settings, to_probe_ref
from haibal_gui.ui.panels.run.settings import format_probe_ref
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import AnyModelIndex, escape_tooltip

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays.array_file import Array

INPUTS, OUTPUTS, PROBES, COMPARED = "Inputs", "Outputs", "Probes", "Compared"
_Role = Qt.ItemDataRole
_ROOT = QModelIndex()


class TensorRow(NamedTuple):
    """One row of the table: a tensor, or a group heading."""

    group: str
    probe_ref: ProbeRef | None = None  # None for the group's heading.
    title: str = ""
    detail: str = ""
    array: Array | None = None
    message: str = ""
    colour: str = "muted"  # The theme colour of `detail`.

    @property
    def key(self) -> tuple[str, ProbeRef | None]:
        return self.group, self.probe_ref


def build_tensor_rows(
    controller: DocumentController, run_result: RunResult | None
) -> list[TensorRow]:
    """Return the table's rows, with a heading before each group."""
    lines: list[TensorRow] = []
    for line in _iter_tensor_rows(controller, run_result):
        if not lines or lines[-1].group != line.group:
            lines.append(TensorRow(line.group, title=line.group))
        lines.append(line)
    return lines


def _iter_tensor_rows(
    controller: DocumentController, run_result: RunResult | None
) -> Iterator[TensorRow]:
    settings, run = get_effective_settings(controller), run_result.run if run_result else None
    expected = run_result.request.settings.expected_file if run_result else None
    for name in (node.name for node in controller.diagram.get_graph().find_by_type("Input")):
        array = run.inputs.get(name) if run else None
        is_from_file = run_result and array is not None and name not in run_result.random_inputs
        file = settings.input_files.get(name) or (
            settings.expected_file and is_from_file and expected
        )
        yield TensorRow(INPUTS, ((name,), None), name, file.name if file else "random", array)
    for name, array in run_result.run.outputs.items() if run_result else ():
        assert run_result
        probe_ref, prediction = run_result.output_refs[name], run_result.predictions.get(name, "")
        colour = "text" if prediction else "muted"
        yield TensorRow(
            OUTPUTS, probe_ref, name, format_shape(array.shape), array, prediction, colour
        )
    probed = {to_probe_ref(probe): array for probe, array in run.probed.items()} if run else {}
    for number, probe_ref in enumerate(settings.probes, 1):
        array = probed.get(probe_ref)
        detail = "not run" if array is None else format_shape(array.shape)
        yield TensorRow(
            PROBES, probe_ref, f"{number}  {format_probe_ref(probe_ref)}", detail, array
        )
    comparison = run_result.comparison if run_result and settings.expected_file else None
    for difference in comparison.differences if comparison else ():
        probe_ref, sign = to_probe_ref(difference.probe), "✓" if difference.agrees else "≠"
        difference_text = {0: "exact", math.inf: "differs"}.get(
            difference.largest, f"{difference.largest:.2g}"
        )
        colour = "good" if difference.agrees else "error"
        yield TensorRow(
            COMPARED,
            probe_ref,
            difference.key,
            f"{sign} {difference_text}",
            probed[probe_ref],
            difference.message,
            colour,
        )


class TensorTableModel(QAbstractTableModel):
    rows: list[TensorRow] | tuple[()] = ()

    def set_rows(self, lines: list[TensorRow]) -> None:
        self.beginResetModel()
        self.rows = lines
        self.endResetModel()

    def rowCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: AnyModelIndex = _ROOT) -> int:
        return 0 if parent.isValid() else 2

    def flags(self, index: AnyModelIndex) -> Qt.ItemFlag:
        is_heading = index.isValid() and self.rows[index.row()].probe_ref is None
        return Qt.ItemFlag.NoItemFlags if is_heading else super().flags(index)

    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        line, is_detail = self.rows[index.row()], index.column() == 1
        if role == _Role.DisplayRole:
            return line.detail if is_detail else "  " * bool(line.probe_ref) + line.title
        if role == _Role.ForegroundRole and (is_detail or line.probe_ref is None):
            return getattr(theme.get_current_theme(), line.colour)
        if role == _Role.FontRole and line.probe_ref is None:
            font = QFont()
            font.setWeight(QFont.Weight.DemiBold)
            return font
        if role == _Role.TextAlignmentRole and is_detail:
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        if role == _Role.ToolTipRole and line.probe_ref:
            return escape_tooltip(f"{line.title}: {line.message or line.detail}")
        return None
