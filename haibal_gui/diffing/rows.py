"""A diff as titled sections of rows, which the terminal, notebooks and the window all show."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.algebra import UntracedSize
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.text_format import format_count, to_text
from haibal_gui.diffing.changes import NodeChange, ShapeChange, WeightChange
from haibal_gui.diffing.model_diff import ModelDiff

# The kinds of node change, and then those that are consequences.
SYMBOLS = {"added": "+", "removed": "-", "renamed": "=", "changed": "~", "rewired": ">"}
SYMBOLS |= {"inside": "…", "incompatible": "!", "values": "≠", "shape": "·"}
_MAX_VALUE_LENGTH = 80


class DiffRow(NamedTuple):
    kind: str  # A key of SYMBOLS.
    path: NodePath  # Empty for a variable.
    subject: str
    detail: str


class DiffSection(NamedTuple):
    title: str
    rows: list[DiffRow]


def list_sections(diff: ModelDiff) -> list[DiffSection]:
    """Return the sections that have rows: first the causes, then their consequences."""
    variable_rows = [
        DiffRow("changed", (), name, _format_pair(pair)) for name, pair in diff.variables.items()
    ]
    value_rows = [
        DiffRow("values", x.path, format_path(x.path), f"{x.max_difference:.3g} in {x.name}")
        for x in diff.values
        if x.max_difference
    ]
    sections = [
        DiffSection("Variables", variable_rows),
        DiffSection("Nodes", list(map(_build_node_row, diff.nodes))),
        DiffSection("Resulting shapes", list(_iter_shape_rows(diff.shapes))),
        DiffSection("Incompatible weights", list(_iter_weight_rows(diff.weights.incompatible))),
        DiffSection("Largest weight differences", value_rows),
    ]
    return [section for section in sections if section.rows]


def summarize_changes(diff: ModelDiff) -> str:
    """Return one sentence, such as "2 added, 1 changed; 3 incompatible weights."."""
    if diff.is_equal:
        return "The models are equal" + ", and so are their weights" * bool(diff.values) + "."
    counts = Counter[str](change.change for change in diff.nodes)
    parts = [", ".join(f"{counts[kind]:,} {kind}" for kind in SYMBOLS if counts[kind])]
    if diff.weights.incompatible:
        parts.append(format_count(len(diff.weights.incompatible), "incompatible weight"))
    if layer_count := sum(bool(x.max_difference) for x in diff.values):
        parts.append(
            f"values differ in {layer_count:,} of {format_count(len(diff.values), 'layer')}"
        )
    text = "; ".join(filter(None, parts)) or "shapes differ"
    return f"{text[0].upper()}{text[1:]}."


def list_totals(diff: ModelDiff) -> list[tuple[str, str]]:
    """Return the label and the change of each total cost."""
    old, new = diff.costs
    totals = [("Parameters", _format_cost_change(old.parameters, new.parameters))]
    if old.trainable - old.parameters != new.trainable - new.parameters and (
        old.parameters == new.parameters
    ):
        totals.append(("Trainable", _format_cost_change(old.trainable, new.trainable)))
    return [*totals, ("MACs", _format_cost_change(old.macs, new.macs))]


def _format_cost_change(old: UntracedSize | None, new: UntracedSize | None) -> str:
    if old == new:
        return f"{format_cost(new)} (unchanged)"
    text = f"{format_cost(old)} → {format_cost(new)}"
    if not (isinstance(old, int) and isinstance(new, int)):
        return text
    percentage = f", {(new - old) / old:+.1%}" if old and abs(new - old) * 2000 > old else ""
    return f"{text} ({'+' if new > old else '-'}{format_cost(abs(new - old))}{percentage})"


def describe_change(change: NodeChange) -> str:
    """Return what changed, without the node's name: `units: 10 → 3`."""
    match change.change:
        case "renamed":
            return f"was {(change.old_path or change.path)[-1]}"
        case "changed":
            parts = [f"{change.old_type} → {change.type}"] if change.old_type else []
            parts += [f"{key}: {_format_pair(pair)}" for key, pair in change.params.items()]
            return "; ".join(parts)
        case "rewired":
            return "; ".join(
                f"{port}: {', '.join(old) or 'unconnected'} → {', '.join(new) or 'unconnected'}"
                for port, (old, new) in change.inputs.items()
            )
    return change.type


def _build_node_row(change: NodeChange) -> DiffRow:
    detail = describe_change(change) + _format_repeats(change.repeat_count)
    return DiffRow(change.change, change.path, format_path(change.path), detail)


def _iter_shape_rows(changes: Iterable[ShapeChange]) -> Iterator[DiffRow]:
    """Yield one row for each run of consecutive tensors that changed alike."""
    for detail, group in groupby(changes, key=_format_tensors):
        first, *others = group
        subject = format_path(first.path) + f".{first.output}" * (first.output != "output")
        subject += f" and {len(others):,} more" * bool(others)
        yield DiffRow("shape", first.path, subject, detail)


def _format_tensors(change: ShapeChange) -> str:
    has_dtypes = len({tensor.dtype for tensor in change.tensors if tensor}) > 1
    return " → ".join(
        f"{tensor}{f' {tensor.dtype}' * has_dtypes}" if tensor else "unknown"
        for tensor in change.tensors
    )


def _iter_weight_rows(weights: Iterable[WeightChange]) -> Iterator[DiffRow]:
    """Yield a row for each weight, or one for all repeats in which it changed alike."""
    groups: dict[object, list[WeightChange]] = {}
    for weight in weights:
        names = tuple(step for step in weight.path if isinstance(step, str))
        groups.setdefault((names, weight.name, weight.shapes), []).append(weight)
    for group in groups.values():
        path, name = group[0].path, group[0].name
        shapes = " → ".join(format_shape(shape or ()) for shape in group[0].shapes)
        detail = f"{name}: {shapes}{_format_repeats(len(group))}"
        yield DiffRow("incompatible", path, format_path(path), detail)


def _format_repeats(repeat_count: int) -> str:
    return f" (in {repeat_count:,} repeats)" if repeat_count > 1 else ""


def _format_pair(pair: tuple[Any, Any]) -> str:
    texts = (to_text(value, nested=True) for value in pair)
    return " → ".join(
        text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…" for text in texts
    )
