"""Errors in weight files that take the whole diagram to detect. Only headers are read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weight_tables import WeightDefinition
from haibal_gui.analysis.weights.source_validation import CONVERSION_HINT
from haibal_gui.analysis.weights.tying import iter_owned_weights, list_repeats
from haibal_gui.core.diagnostics import CompositeFix, Diagnostic, SetCheckpointRule
from haibal_gui.core.errors import DiagramError, FileError
from haibal_gui.core.node_paths import NodePath, format_path, parse_node_path
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.model.matching_rules import to_path_pattern
from haibal_gui.serialization.referenced_files import is_same_file
from haibal_gui.weights.source_files import list_block_keys

if TYPE_CHECKING:
    from haibal_gui.weights.matching.results import CheckpointMatching, LayerMatch


# Inferring parameters from arrays takes many trials, so it is done for this many errors only.
_DETAILED_ERROR_COUNT = 12


def diagnose_weight_files(analysis: Analysis) -> Iterator[tuple[NodePath, Diagnostic]]:
    """Yield the errors that `WeightStore` would raise for the diagram's checkpoint and blocks."""
    diagram, matching = analysis.diagram, None
    reference = (diagram.metadata.checkpoint or {}).get("file")
    # A checkpoint that does not exist has a warning of its own.
    if isinstance(reference, str) and os.path.exists(file := diagram.resolve_path(reference)):  # noqa: PTH110
        from haibal_gui.weights.matching.matcher import match_checkpoint  # It imports numpy.

        try:
            matching = match_checkpoint(analysis, file)
            errors = list(_diagnose_layers(matching, diagram.metadata.checkpoint or {}))
        except (DiagramError, FileError) as exception:
            first_weights = islice(iter_owned_weights(analysis.top), 1)
            errors = [(path, Diagnostic("error", str(exception))) for path, _, _ in first_weights]
        for path, error in errors:
            yield path, error._replace(file=reference)
    yield from diagnose_blocks(analysis.top, matching)


def _diagnose_layers(
    matching: CheckpointMatching, checkpoint: Mapping[str, Any]
) -> Iterator[tuple[NodePath, Diagnostic]]:
    """Yield one error for each unresolved layer, which also covers its unresolved repeats."""
    unresolved: dict[NodePath, list[LayerMatch]] = {}
    for layer in matching.list_unresolved():
        unresolved.setdefault(to_path_pattern(layer.path), []).append(layer)
    if not unresolved:
        return
    repeat_counts = Counter(map(to_path_pattern, matching.matches))
    rule_paths = {parse_node_path(rule["layer"]) for rule in checkpoint.get("matching", [])}
    for index, (pattern, layers) in enumerate(unresolved.items()):
        paths = [layer.path for layer in layers]
        # One rule with counters serves all the repeats, unless exact rules would override it.
        if len(paths) == repeat_counts[pattern] and rule_paths.isdisjoint(paths):
            paths = [pattern]
        steps = tuple((path[:1], SetCheckpointRule("Reinitialize", path)) for path in paths)
        error = matching.diagnose_layer(layers[0], infer_params=index < _DETAILED_ERROR_COUNT)
        message = f"In {matching.file.path.name}, {error.message}"
        if len(layers) > 1:
            message += f" {format_count(len(layers), 'repeat')} of it are affected."
        fix = f"{error.hint} Reinitialize the layer, or review the matching.".strip()
        quick_fixes = (CompositeFix("Reinitialize", steps), *error.quick_fixes)
        yield layers[0].path, error._replace(message=message, hint=fix, quick_fixes=quick_fixes)


def diagnose_blocks(
    top: GraphAnalysis, matching: CheckpointMatching | None
) -> Iterator[tuple[NodePath, Diagnostic]]:
    """Yield an error for each block whose layer has an array in the file that nothing reads."""

    @cache
    def get_read_keys(reference: str) -> set[str]:
        file = top.context.diagram.resolve_path(reference)
        keys = list_block_keys(top, file)
        if matching and is_same_file(matching.file.path, file):
            keys |= matching.file.entries.keys() - matching.list_unused_keys()
        return keys

    for block_path, definition in _iter_blocks(top, set()):
        arrays = definition.validation.companion_arrays
        if unread := [(file, key) for file, key in arrays if key not in get_read_keys(file)]:
            reference, layer_name = unread[0][0], format_path(definition.target or ())
            keys = format_list((key for file, key in unread if file == reference), maximum=4)
            message = f"{reference} also has {keys}, and {layer_name} has no such weight."
            yield block_path, Diagnostic("error", message, CONVERSION_HINT, "file", file=reference)


def _iter_blocks(
    graph_analysis: GraphAnalysis, visited: set[GraphAnalysis]
) -> Iterator[tuple[NodePath, WeightDefinition]]:
    """Yield the blocks of `graph_analysis` and of its subnets that have companion arrays."""
    visited.add(graph_analysis)
    for name, definition in graph_analysis.definitions.by_node.items():
        if definition.validation.companion_arrays:
            yield (name,), definition
    for name in sorted(graph_analysis.instances):
        for index, inner in list_repeats(graph_analysis.results[name]):
            if inner not in visited:
                for path, definition in _iter_blocks(inner, visited):
                    yield (name, *index, *path), definition
