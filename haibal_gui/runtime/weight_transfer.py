"""Carry the weights that still fit from an old model over to a new one."""

from pathlib import Path
from typing import Any, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.defaults import DEFAULTS_KEY
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.core.errors import EditError, HaibalError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.editing.wiring import delete_nodes
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.matching_rules import MatchingRule
from haibal_gui.model.nodes import replace
from haibal_gui.runtime.training.runs import remove_weight_definitions
from haibal_gui.serialization.referenced_files import build_file_record
from haibal_gui.weights.defaults import choose_defaults
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.matching.key_names import generate_export_prefixes
from haibal_gui.weights.store import WeightStore
from haibal_gui.weights.temporary_files import store_unsaved_arrays


class WeightTransfer(NamedTuple):
    """A checkpoint for the new model, which is temporary until the diagram is saved."""

    file: Path
    rules: list[dict[str, Any]]
    kept_count: int
    reinitialized: list[str]  # Each as `layer: weight, weight`.


def prepare_transfer(
    old: Analysis, new_diagram: Diagram, progress: ProgressCallback = ignore_progress
) -> WeightTransfer:
    """Collect each weight from `old` if it fits, else from the new model, else its initializer."""
    old.require_no_errors("read the old model's weights")
    old_store, (new, new_store) = WeightStore(old), _open_usable_weights(new_diagram)
    old_paths = {
        (x.path, x.name): x.old_path
        for x in ModelDiff(old, new, compare_values=False).weights.compatible
        if x.old_path and old_store.is_defined(x.old_path, x.name)
    }
    if not old_paths:
        raise EditError("The old model has no weight values that fit the new one.")
    layers: dict[NodePath, list[str]] = {}
    for path, _, weight in iter_owned_weights(new.top):
        layers.setdefault(path, []).append(weight.name)
    prefixes, arrays, rules, reinitialized = generate_export_prefixes(layers), {}, [], []
    for index, (path, names) in enumerate(layers.items()):
        progress(index / len(layers), "")
        missing = [
            x for x in names if (path, x) not in old_paths and not new_store.is_defined(path, x)
        ]
        if missing:
            reinitialized.append(f"{format_path(path)}: {', '.join(missing)}")
        if missing == names:
            rules.append(MatchingRule(path, None))
            continue
        rules.append(MatchingRule(path, prefixes[path], "keras"))
        for name in names:
            old_path = old_paths.get((path, name))
            store, source_path = (old_store, old_path) if old_path else (new_store, path)
            arrays[prefixes[path] + name] = store.read_weight(source_path, name)
    file = Path(store_unsaved_arrays(arrays))
    return WeightTransfer(file, [rule.to_json() for rule in rules], len(old_paths), reinitialized)


def _open_usable_weights(diagram: Diagram) -> tuple[Analysis, WeightStore]:
    """Analyze a copy of `diagram` without the weight sources that no longer fit it."""
    analysis = analyze_diagram(diagram := diagram.create_snapshot())
    invalid_blocks = {
        (located.graph_analysis.graph_id, located.node.name)
        for error in analysis.list_model_errors()
        if (located := analysis.locate(error.path)) and located.node.type == "DefineWeights"
    }
    for graph_id, name in invalid_blocks:
        delete_nodes(Transaction(diagram, graph_id), [name], True)
    analysis = analyze_diagram(diagram)
    analysis.require_no_errors("keep the weights")
    try:
        return analysis, WeightStore(analysis)
    except HaibalError:  # Usually the old model's checkpoint, which the edit has invalidated.
        diagram.metadata = replace(diagram.metadata, checkpoint=None)
        analysis = analyze_diagram(diagram)
        return analysis, WeightStore(analysis)


def apply_transfer(transaction: Transaction, transfer: WeightTransfer) -> None:
    """Make `transfer` the checkpoint. It includes the values of the Define Weights nodes."""
    diagram = transaction.diagram
    if diagram.metadata.extra.get(DEFAULTS_KEY) == "pytorch":
        # That choice applies to weights in PyTorch's layout, which these no longer have.
        choose_defaults(transaction, analyze_diagram(diagram), "pytorch")
    remove_weight_definitions(transaction)
    checkpoint = {**build_file_record(transfer.file, diagram.directory), "matching": transfer.rules}
    transaction.set_metadata(replace(diagram.metadata, checkpoint=checkpoint))
