"""Pair the weights of two models, and compare their shapes and values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.tensors import WeightSpec
from haibal_gui.diffing.changes import ValueDifference, WeightChange
from haibal_gui.diffing.graph_diff import GraphDiff
from haibal_gui.model.original_paths import read_original_paths

if TYPE_CHECKING:
    from haibal_gui.weights.store import WeightStore


class WeightDiff(NamedTuple):
    compatible: list[WeightChange]
    incompatible: list[WeightChange]
    added: list[WeightChange]
    removed: list[WeightChange]


def diff_weights(old: Analysis, new: Analysis, graph_diff: GraphDiff) -> WeightDiff:
    """Classify each weight by its shape in both models. A tied weight counts for its owner."""
    old_layers, new_layers = _group_weights(old.top), _group_weights(new.top)
    old_paths = {path: graph_diff.find_old_path(path) for path in new_layers}
    old_paths |= _match_moved_layers(
        _index_layers(old, old_layers.keys() - old_paths.values()),
        _index_layers(new, [path for path, old_path in old_paths.items() if old_path is None]),
    )
    diff, paired = WeightDiff([], [], [], []), set()
    for path, weights in new_layers.items():
        old_path = old_paths[path]
        old_layer = old.locate(old_path) if old_path else None
        old_shapes = {x.name: x.sizes for x in old_layer.result.weights} if old_layer else {}
        for weight in weights:
            old_shape, shape = old_shapes.get(weight.name), weight.sizes
            changes = diff.compatible if old_shape == shape else diff.incompatible
            change = WeightChange(path, weight.name, (old_shape, shape), old_path)
            (diff.added if old_shape is None else changes).append(change)
            paired.add((old_path, weight.name))
    diff.removed.extend(
        WeightChange(path, weight.name, (weight.sizes, None), path)
        for path, weights in old_layers.items()
        for weight in weights
        if (path, weight.name) not in paired
    )
    if old.list_model_errors():  # The weights of blocked layers are unknown, not absent.
        diff.added.clear()
    if new.list_model_errors():
        diff.removed.clear()
    return diff


def _group_weights(top: GraphAnalysis) -> dict[NodePath, list[WeightSpec]]:
    layers = defaultdict(list)
    for path, _, weight in iter_owned_weights(top):
        layers[path].append(weight)
    return layers


def _index_layers(analysis: Analysis, paths: Iterable[NodePath]) -> dict[object, list[NodePath]]:
    """Group `paths` by type and the path before folding, and again by type and name."""
    original_paths = read_original_paths(analysis.diagram.metadata)
    groups: dict[object, list[NodePath]] = defaultdict(list)
    for path in paths:
        if layer := analysis.locate(path):
            groups[layer.node.type, original_paths.get(path, path)].append(path)
            groups[layer.node.type, path[-1]].append(path)
    return groups


def _match_moved_layers(
    old_groups: dict[object, list[NodePath]], new_groups: dict[object, list[NodePath]]
) -> dict[NodePath, NodePath]:
    """Return the old path of each layer that was folded, or moved into or out of a subnet."""
    old_paths: dict[NodePath, NodePath] = {}
    used = set()
    for key, paths in new_groups.items():
        if len(paths) == len(old_groups.get(key, ())) == 1:
            (path,), (old_path,) = paths, old_groups[key]
            if path not in old_paths and old_path not in used:
                old_paths[path] = old_path
                used.add(old_path)
    return old_paths


def compare_weight_values(
    old: "WeightStore",
    new: "WeightStore",
    weights: Sequence[WeightChange],
    progress: ProgressCallback,
) -> list[ValueDifference]:
    """Return the largest difference for each layer whose `weights` have values in both stores."""
    import numpy as np

    largest: dict[NodePath, ValueDifference] = {}
    for index, weight in enumerate(weights):
        path, old_path, name = weight.path, weight.old_path, weight.name
        if not (old_path and old.is_defined(old_path, name) and new.is_defined(path, name)):
            continue
        progress(index / len(weights), "Comparing weights")
        old_values, new_values = old.read_weight(old_path, name), new.read_weight(path, name)
        differs = (old_values != new_values) & ~(np.isnan(old_values) & np.isnan(new_values))
        with np.errstate(over="ignore", invalid="ignore"):
            difference = float(np.max(np.abs(new_values - old_values), initial=0, where=differs))
        difference = np.inf if np.isnan(difference) else difference
        if path not in largest or difference > largest[path].max_difference:
            largest[path] = ValueDifference(path, name, difference)
    return list(largest.values())
