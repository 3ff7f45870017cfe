"""A diff as JSON data, as lines of text and as an HTML table."""

import math
from html import escape
from typing import Any

from haibal_gui.core.sizes.traced import to_json
from haibal_gui.diffing.changes import NodeChange, ShapeChange, WeightChange
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.rows import SYMBOLS, DiffRow, list_sections, list_totals, summarize_changes

_MAX_SUBJECT_WIDTH = 48
_MAX_HTML_ROWS_PER_SECTION = 200
_NODE_TITLE = "Nodes"


def serialize_diff(diff: ModelDiff) -> dict[str, Any]:
    """Return the data that `haibal diff --json` prints."""
    return {
        "equal": diff.is_equal,
        "variables": {name: list(pair) for name, pair in diff.variables.items()},
        "nodes": list(map(_serialize_node, diff.nodes)),
        "shapes": list(map(_serialize_shape, diff.shapes)),
        "parameters": [cost.parameters for cost in diff.costs],
        "trainable": [cost.trainable for cost in diff.costs],
        "macs": [None if cost.macs is None else to_json(cost.macs) for cost in diff.costs],
        "incompatible_weights": list(map(_serialize_weight, diff.weights.incompatible)),
        "added_weights": list(map(_serialize_weight, diff.weights.added)),
        "removed_weights": list(map(_serialize_weight, diff.weights.removed)),
        "values": [
            {
                "path": list(x.path),
                "name": x.name,
                "max_difference": x.max_difference if math.isfinite(x.max_difference) else None,
            }
            for x in diff.values
        ],
        "notes": list(diff.notes),
    }


def _serialize_node(change: NodeChange) -> dict[str, Any]:
    optional = {
        "old_path": change.old_path != change.path and list(change.old_path or ()),
        "types": change.old_type and [change.old_type, change.type],
        "type": change.change in ("added", "removed") and change.type,
        "params": {key: list(pair) for key, pair in change.params.items()},
        "inputs": {port: list(pair) for port, pair in change.inputs.items()},
        "repeats": change.repeat_count > 1 and change.repeat_count,
    }
    data = {"path": list(change.path), "change": change.change}
    return data | {key: value for key, value in optional.items() if value}


def _serialize_shape(change: ShapeChange) -> dict[str, Any]:
    return {
        "path": list(change.path),
        "output": change.output,
        "shapes": [tensor and list(map(to_json, tensor.shape)) for tensor in change.tensors],
        "dtypes": [tensor and tensor.dtype for tensor in change.tensors],
    } | ({"repeats": change.repeat_count} if change.repeat_count > 1 else {})


def _serialize_weight(weight: WeightChange) -> dict[str, Any]:
    shapes = [None if shape is None else list(shape) for shape in weight.shapes]
    return {"path": list(weight.path), "name": weight.name, "shapes": shapes}


def _format_kind(row: DiffRow, title: str) -> str:
    return f"{SYMBOLS[row.kind]} {row.kind}" if title == _NODE_TITLE else ""


def format_lines(diff: ModelDiff) -> list[str]:
    """Return the report for a terminal. The caller escapes control characters in each line."""
    lines = []
    for title, rows in list_sections(diff):
        width = min(max(len(row.subject) for row in rows), _MAX_SUBJECT_WIDTH)
        lines.append(title)
        for row in rows:
            kind = _format_kind(row, title)
            lines.append(f"  {kind and kind.ljust(11)}{row.subject:<{width}}  {row.detail}")
        lines.append("")
    if not diff.is_equal:
        lines += [f"{label + ':':<12}{text}" for label, text in list_totals(diff)]
    return [*lines, summarize_changes(diff), *diff.notes]


def format_html(diff: ModelDiff) -> str:
    """Return the report for a notebook. It inherits its colors, so it suits any theme."""

    def format_row(tag: str, *cells: str) -> str:
        start = f'<{tag} colspan="{3 // len(cells)}" style="text-align: left">'
        return f"<tr>{''.join(f'{start}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    html_rows = []
    for title, rows in list_sections(diff):
        html_rows.append(format_row("th", title))
        html_rows += [
            format_row("td", _format_kind(row, title), row.subject, row.detail)
            for row in rows[:_MAX_HTML_ROWS_PER_SECTION]
        ]
        if omitted_count := len(rows[_MAX_HTML_ROWS_PER_SECTION:]):
            html_rows.append(format_row("td", f"{omitted_count:,} more: see report()"))
    html_rows.append(format_row("th", summarize_changes(diff)))
    html_rows += [format_row("td", "", label, text) for label, text in list_totals(diff)]
    html_rows += [format_row("td", note) for note in diff.notes]
    return f"<table>{''.join(html_rows)}</table>"
