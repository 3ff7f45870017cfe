"""Convert a diagram's current weights back to the keys and layouts of its checkpoint."""

from pathlib import Path

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.text_format import format_list
from haibal_gui.model.matching_rules import get_tied_keys
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.derived_arrays import (
    ArrayExpression,
    DerivedKey,
    assign_expression,
    evaluate_expression,
    list_expression_keys,
)
from haibal_gui.weights.matching.matcher import match_checkpoint
from haibal_gui.weights.matching.results import CheckpointMatching, LayerMatch
from haibal_gui.weights.store import WeightStore


def _match_source(
    analysis: Analysis, store: WeightStore, override: Path | None
) -> CheckpointMatching:
    """Return the matching of the diagram's saved checkpoint, or else that of `override`."""
    reference = (analysis.diagram.metadata.checkpoint or {}).get("file")
    if override and isinstance(reference, str):
        return match_checkpoint(analysis, analysis.diagram.resolve_path(reference))
    if store.matching is None:
        raise DiagramError(
            'The layout "source" uses the keys of the checkpoint, and the diagram has none. Load a '
            "checkpoint, or choose another layout."
        )
    return store.matching


def _read_assignments(store: WeightStore, match: LayerMatch) -> list[tuple[ArrayExpression, Array]]:
    """Return each expression of the checkpoint that the layer reads, with its current values."""
    assert match.binding is not None
    keys, layout = match.binding.keys, match.binding.mapping.layout
    mapping = match.get_mapping(store.get_order(match.path, layout))
    return [
        (key.expression if isinstance(key, DerivedKey) else key, store.read_slot(match.path, slot))
        for name, slot in mapping.arrays.items()
        if (key := keys.get(name)) and not match.tied_weights.issuperset(slot.weights)
    ]


def collect_source_arrays(
    analysis: Analysis, store: WeightStore, override: Path | None, progress: ProgressCallback
) -> dict[str, Array]:
    """Return every array of the checkpoint, updated with the weights of `store`.

    `override` is the file that `store` reads in place of the checkpoint, if any.
    """
    source = _match_source(analysis, store, override)
    original = {key: source.file.read_array(key) for key in source.file.entries}
    arrays, assignments, used_keys, unmatched = dict(original), [], set(), []
    for index, match in enumerate(source.matches.values()):
        progress(index / len(source.matches), f"Converting {format_path(match.path)}")
        if match.state != "matched":
            is_trainable = any(weight.trainable for weight in match.layer.result.weights)
            unmatched += [format_path(match.path)] * is_trainable
            continue
        is_changed = store.matching is not source or match.overridden_weights
        for expression, values in _read_assignments(store, match):
            used_keys.update(list_expression_keys(expression))
            if is_changed:
                assign_expression(expression, values, arrays)
            assignments.append((match, expression, values if is_changed else None))
    if unmatched:
        raise DiagramError(
            f"{source.file.path.name} has no keys for {format_list(unmatched)}. Remove those "
            "layers, or choose another layout."
        )
    for match, expression, expected in assignments:
        if expected is not None and not _is_stored(expression, expected, arrays):
            raise DiagramError(
                f"{format_path(match.path)} has values that the keys of {source.file.path.name} "
                "cannot hold, because it shares an array or reads a constant. Choose another "
                "layout."
            )
    tied_keys = get_tied_keys(analysis.diagram.metadata.checkpoint)
    for key in original.keys() - used_keys:
        if tied_keys is not None:
            owner = str(tied_keys.get(key))
        else:
            owner = _find_equal_matrix(key, original, used_keys)
        arrays[key] = arrays.get(owner, arrays[key])
    return arrays


def _is_stored(expression: ArrayExpression, expected: Array, arrays: dict[str, Array]) -> bool:
    actual = evaluate_expression(expression, arrays.__getitem__).reshape(expected.shape)
    return np.allclose(actual.astype(np.float32), expected, 1e-5, 1e-6, equal_nan=True)


def _find_equal_matrix(key: str, arrays: dict[str, Array], candidates: set[str]) -> str:
    """Return the candidate that the unread array `key` duplicates, as a tied weight does."""
    array = arrays[key]
    equal_keys = (x for x in sorted(candidates) if np.array_equal(arrays[x], array))
    return next(equal_keys, key) if array.ndim > 1 else key
