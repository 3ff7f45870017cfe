"""The shapes report, as JSON, CSV or a text table."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from haibal_gui.analysis.costs import Cost
from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.analysis.hierarchy import format_node_type, iter_hierarchy
from haibal_gui.analysis.provenance.grouped_entries import EntryGrouper
from haibal_gui.analysis.provenance.tensor_entries import (
    TensorEntry,
    iter_entries,
    iter_input_entries,
    iter_weight_entries,
)
from haibal_gui.core.diagnostics import SEVERITIES
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import format_path, path_to_json
from haibal_gui.core.sizes.algebra import UntracedSize
from haibal_gui.core.sizes.traced import Shape, format_shape, to_json
from haibal_gui.core.tensors import TensorSpec, WeightSpec
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node

_COST_KEYS = (
    "parameters",
    "trainable_parameters",
    "multiply_adds",
    "weight_bytes",
    "activation_bytes",
    "active_parameters",
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def get_reported_nodes(graph_analysis: GraphAnalysis) -> list[Node]:
    return [
        node
        for node in graph_analysis.graph.list_in_file_order()
        if node.type not in ANNOTATION_TYPES
    ]


def to_data(analysis: Analysis) -> dict[str, Any]:
    graph_analysis = analysis.top
    with pause_garbage_collection():
        nodes = [
            _serialize_node(graph_analysis, node) for node in get_reported_nodes(graph_analysis)
        ]
    problems = [
        {"node": problem.node, "severity": problem.severity, "message": problem.message}
        | ({"path": list(problem.path)} if len(problem.path) > 1 else {})
        | ({"parameter": problem.diagnostic.param} if problem.diagnostic.param else {})
        for problem in analysis.list_problems()
    ]
    return {
        **_serialize_cost(graph_analysis.costs.get_total()),
        "nodes": nodes,
        "problems": problems,
    }


def _serialize_cost(cost: Cost) -> dict[str, int | str | None]:
    costs = (*cost[:3], cost.weight_bytes, cost.activation_bytes, cost.active_parameters)
    return {
        name: None if quantity is None else to_json(quantity)
        for name, quantity in zip(_COST_KEYS, costs, strict=True)
    }


def _serialize_shape(shape: Shape) -> list[int | str]:
    return [size if type(size) is int else to_json(size) for size in shape]


def _serialize_node(graph_analysis: GraphAnalysis, node: Node) -> dict[str, Any]:
    result = graph_analysis.results[node.name]
    data: dict[str, Any] = {
        "name": node.name,
        "type": node.type,
        "inputs": {
            entry.name: _serialize_shape(entry.shape)
            for entry in iter_input_entries(graph_analysis, node.name)
        },
        "outputs": [_serialize_shape(tensor.shape) for tensor in result.outputs],
        "dtypes": [tensor.dtype for tensor in result.outputs],
        "masked": [bool(tensor.mask_rank) for tensor in result.outputs],
        **_serialize_cost(graph_analysis.costs.get_node_cost(node.name)),
        "weights": [
            {"name": entry.name, "shape": _serialize_shape(entry.shape), "formula": entry.formula}
            for entry in iter_weight_entries(graph_analysis, node.name)
        ],
    }
    definition = graph_analysis.definitions.by_node.get(node.name)
    if definition and definition.target:
        data["defines"] = path_to_json(definition.target)
    if node.shares:
        data["shares"] = path_to_json(node.shares)
    if result.blocked_by:
        data["waiting_for"] = result.blocked_by
    return data


def to_json_text(analysis: Analysis) -> str:
    """Return the report as JSON, with one node or problem per line."""
    members = [
        f'"{key}": [' + ",".join(f"\n  {json.dumps(item)}" for item in value) + "\n ]"
        if isinstance(value, list) and value
        else f'"{key}": {json.dumps(value)}'
        for key, value in to_data(analysis).items()
    ]
    return "{" + ",\n ".join(members) + "}\n"


def escape_cell(value: object) -> object:
    """Escape text that a spreadsheet would evaluate as a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
        else value
    )


def to_csv(analysis: Analysis) -> str:
    """Return the report as CSV: a cost row for each node, then a row for each of its tensors."""
    graph_analysis, text = analysis.top, io.StringIO()
    emitter = csv.writer(text)
    emitter.writerow(["node", "type", "role", "tensor", "shape", "formula", "dtype", *_COST_KEYS])
    for node in get_reported_nodes(graph_analysis):
        cost = _serialize_cost(graph_analysis.costs.get_node_cost(node.name)).values()
        rows: list[list[object]] = [["node", "", "", "", "", *cost]]
        for entry in iter_entries(graph_analysis, node.name):
            dtype = entry.spec.dtype if isinstance(entry.spec, TensorSpec) else "float32"
            row = [entry.role, entry.name, format_shape(entry.shape), entry.formula, dtype]
            rows.append([*row, *[""] * len(_COST_KEYS)])
        emitter.writerows(map(escape_cell, [node.name, node.type, *row]) for row in rows)
    return text.getvalue()


def format_quantity(quantity: UntracedSize | None) -> str:
    return (
        "too complex"
        if quantity is None
        else f"{quantity:,}"
        if type(quantity) is int
        else str(quantity)
    )


def describe_shape(entry: TensorEntry) -> str:
    """Format the shape of `entry`, with any non-default dtype, mask, trainability or count."""
    spec = entry.spec
    if isinstance(spec, WeightSpec):
        repeats = f" ×{entry.repeat_count}" * (entry.repeat_count > 1)
        return format_shape(spec.shape) + repeats + " non-trainable" * (not spec.trainable)
    return f"{spec}{f' {spec.dtype}' * (spec.dtype != 'float32')}{' masked' * bool(spec.mask_rank)}"


def format_parameter_count(entry: TensorEntry) -> str:
    """Return the parameter count of a weight in all its repeats, or "" for another tensor."""
    return f"{entry.parameters * entry.repeat_count:,}" if entry.role == "weight" else ""


def format_output_shapes(result: NodeResult) -> str:
    return ", ".join(map(str, result.outputs))


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that `text` is safe to print to a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def to_table(analysis: Analysis) -> str:
    """Return a row for each node and each of its tensors. Equal repeats are listed once."""
    graph_analysis, grouper = analysis.top, EntryGrouper()
    rows = [("Node", "Shape", "Parameters", "MACs", "Type or formula")]
    for node in get_reported_nodes(graph_analysis):
        result = graph_analysis.results[node.name]
        description = format_node_type(result)
        description += f", shares {format_path(node.shares)}" if node.shares else ""
        costs = _format_costs(graph_analysis.costs.get_node_cost(node.name))
        rows.append((node.name, _format_status(result), *costs, description))
        for entry in grouper.iter_entries(graph_analysis, node.name):
            count = format_parameter_count(entry)
            formula = f"from {entry.formula}" if entry.role == "input" else entry.formula
            rows.append((f"  {entry.name}", describe_shape(entry), count, "", formula))
    return _format_report(analysis, rows)


def to_summary(analysis: Analysis) -> str:
    return _format_report(analysis, list_summary_rows(analysis))


def list_summary_rows(analysis: Analysis) -> list[tuple[str, str, str, str, str]]:
    """Return one row for each layer, with the layers of a subnet indented below its instance."""
    rows = [("Layer", "Output", "Parameters", "MACs", "Type")]
    for row in iter_hierarchy(analysis.top):
        output = (
            _format_status(row.result) or format_output_shapes(row.result) if row.result else ""
        )
        costs = _format_costs(row.compute_cost())
        description = row.type_label
        if row.multiplier > 1 and row.result and any(costs):
            description += f" (total of {row.multiplier:,} repeats)"
        rows.append(("  " * row.depth + row.label, output, *costs, description))
    return rows


def _format_status(result: NodeResult) -> str:
    if result.blocked_by:
        return f"waiting for {result.blocked_by}"
    return "" if result.outputs else "error"


def _format_costs(cost: Cost) -> tuple[str, str]:
    parameters, macs = (format_quantity(n) if n != 0 else "" for n in (cost.parameters, cost.macs))
    return parameters, macs


def _format_report(analysis: Analysis, rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as aligned columns, followed by the totals and the problems."""
    return "\n".join([*_align_columns(rows), "", *list_footer_lines(analysis)]) + "\n"


def list_footer_lines(analysis: Analysis) -> list[str]:
    """Return the totals and the problems."""
    total = analysis.top.costs.get_total()
    lines = [
        f"Parameters: {total.parameters:,} ({total.trainable:,} trainable), "
        f"{total.weight_bytes:,} bytes",
        *[f"Active parameters per token: {total.active_parameters:,}"]
        * bool(total.inactive_parameters),
        f"MACs per sample: {format_quantity(total.macs)}",
        f"Activation bytes per sample: {format_quantity(total.activation_bytes)}",
        "",
    ]
    problems = analysis.list_problems()
    lines += [escape_control_characters(f"{problem.severity}: {problem}") for problem in problems]
    counts = [(sum(p.severity == severity for p in problems), severity) for severity in SEVERITIES]
    lines.append(format_list(format_count(*count) for count in counts if count[0]) or "No problems")
    return lines


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    # Ignore oversized cells, so that they misalign only their own row.
    name, shape, count, cost = (
        max((len(cell) for cell in column if len(cell) <= max_width), default=0)
        for column, max_width in zip(zip(*rows, strict=True), (64, 48, 20, 36), strict=False)
    )
    return [
        escape_control_characters(
            f"{a:<{name}}  {b:<{shape}}  {c:>{count}}  {d:>{cost}}  {e}".rstrip()
        )
        for a, b, c, d, e in rows
    ]
