"""Look up each weight's values: in a block, else the checkpoint, else the layer's initializer."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.porting.diagnostics import diagnose_ported_weights
from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.analysis.porting.ported_layers import may_have_ported_weights
from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.source_validation import (
    format_layout_error,
    get_weight_mapping,
    plan_sources,
    reorder_mapping,
)
from haibal_gui.analysis.weights.tying import find_weight_owner, iter_owned_weights
from haibal_gui.core import limits
from haibal_gui.core.errors import DiagramError, EditError, FileError
from haibal_gui.core.layer.config import CAUTION
from haibal_gui.core.layer.feature_order import UNPERMUTED
from haibal_gui.core.layer.weight_layouts import LayoutArray, LayoutError, WeightMapping
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.tensors import DTYPE_BYTES, WeightOrder
from haibal_gui.core.text_format import format_count, format_list, format_suggestion
from haibal_gui.model.file_references import check_fingerprint, iter_file_entries
from haibal_gui.model.matching_rules import get_tied_keys
from haibal_gui.model.original_paths import read_original_paths
from haibal_gui.serialization.arrays import ArrayFile
from haibal_gui.serialization.fingerprints import compute_reference_fingerprint
from haibal_gui.weights.conversion import WeightArray, compute_slot_values, compute_weight_values
from haibal_gui.weights.diagnostics import diagnose_blocks
from haibal_gui.weights.initializers import initialize_weight
from haibal_gui.weights.matching.matcher import match_checkpoint
from haibal_gui.weights.source_files import BlockFiles
from haibal_gui.weights.superseded_blocks import read_superseded_blocks

_MAX_LISTED_WARNINGS = 3


class WeightStore:
    """Reads weights on demand, without caching. `checkpoint` overrides the diagram's checkpoint."""

    def __init__(self, analysis: Analysis, checkpoint: Path | None = None) -> None:
        self._analysis, self._top = analysis, analysis.top
        self._is_checkpoint_overridden = checkpoint is not None
        self._blocks = collect_effective_definitions(analysis.top)
        if checkpoint and self._blocks:
            superseded = read_superseded_blocks(checkpoint)
            self._blocks = {k: x for k, x in self._blocks.items() if x[0][-1] not in superseded}
        self._files = BlockFiles(analysis.diagram)
        self._original_paths = read_original_paths(analysis.diagram.metadata)
        reference = (analysis.diagram.metadata.checkpoint or {}).get("file")
        if checkpoint is None and reference is not None:
            if not isinstance(reference, str) or "\0" in reference:
                raise DiagramError("The checkpoint's file is not a valid path. Choose it again.")
            checkpoint = analysis.diagram.resolve_path(reference)
        self._require_unchanged_files()
        self.matching = match_checkpoint(analysis, checkpoint) if checkpoint else None
        if self.matching:
            self.matching.require_resolved()
        for block_path, error in diagnose_blocks(self._top, self.matching):
            raise DiagramError(f"{format_path(block_path)}: {error.message} {error.hint}")
        self._porting_notes = self._check_ported_weights()

    @cached_property
    def feature_orders(self) -> FeatureOrders:
        return FeatureOrders(self._top)

    def _check_ported_weights(self) -> list[str]:
        """Raise DiagramError if PyTorch weights are ambiguous. Return the notes on reorderings."""
        matching = self.matching
        if not ((matching and matching.is_from_pytorch) or may_have_ported_weights(self._top)):
            return []
        is_ported = matching.is_ported if matching else lambda _: None
        diagnostics = [x for _, x in diagnose_ported_weights(self.feature_orders, is_ported)]
        for diagnostic in diagnostics:
            if diagnostic.severity == "error":
                raise DiagramError(f"{diagnostic.message} {diagnostic.hint}")
        return [f"{diagnostic.message} {diagnostic.hint}" for diagnostic in diagnostics]

    def _require_unchanged_files(self) -> None:
        """Raise DiagramError if a file to be read differs from its fingerprint.

        The analysis may be older than the change, so its diagnostics are not enough.
        """
        diagram = self._analysis.diagram
        holders = [] if self._is_checkpoint_overridden else [diagram.metadata.checkpoint or {}]
        for block in dict.fromkeys(block for block, _, _ in self._blocks.values()):
            holders += iter_file_entries(self._locate_layer(block).result.config.values)
        for holder in holders:
            if holder.get("file") and (
                error := check_fingerprint(diagram, holder, compute_reference_fingerprint)
            ):
                raise DiagramError(f"{error.message} {error.hint}")

    def get_owner_key(self, path: NodePath, weight: str) -> tuple[WeightKey, bool]:
        return find_weight_owner(self._top, path, weight)

    def is_defined(self, path: NodePath, weight: str) -> bool:
        return self._get_origin(self.get_owner_key(path, weight)[0]) != "initializer"

    def get_origin(self, path: NodePath, weight: str) -> str:
        """Return the origin of the values: "block", "checkpoint" or "initializer"."""
        return self._get_origin(self.get_owner_key(path, weight)[0])

    def read_weight(self, path: NodePath, weight: str) -> WeightArray:
        """Return the values of `weight` in Keras's layout, as the layer at `path` uses them."""
        names = {item.name: item for item in self._locate_layer(path).result.weights}
        if weight not in names:
            raise EditError(
                f'{format_path(path)} has no weight "{weight}".{format_suggestion(weight, names)}'
            )
        if prod(names[weight].sizes) * DTYPE_BYTES["float32"] > limits.MAX_ARRAY_BYTES:
            raise DiagramError(
                f"{format_path(path)}, {weight} exceeds the limit of "
                f"{limits.MAX_ARRAY_BYTES >> 30} GiB "
                "for one array. Make the layer smaller."
            )
        key, transposed = self.get_owner_key(path, weight)
        try:
            match self._get_origin(key):
                case "block":
                    block, layer, name = self._blocks[key]
                    transposed ^= self.get_owner_key(layer, name)[1]
                    values = self._read_from_block(block, layer, name)
                case "checkpoint":
                    values = self._read_from_checkpoint(key)
                case _:
                    seed = (*self._original_paths.get(key.path, key.path), key.name)
                    values = _initialize_layer_weight(
                        self._locate_layer(key.path), key.name, None, seed
                    )
        except ValueError as error:
            raise DiagramError(f"{format_path(key.path)}, {key.name}: {error}") from error
        except MemoryError as error:
            raise DiagramError(
                f"{format_path(key.path)}, {key.name} does not fit in memory."
            ) from error
        return np.asarray(values.T if transposed else values, order="C")

    def get_mapping(self, path: NodePath, layout: str) -> WeightMapping:
        """Return the layer's weight mapping for `layout`. Raise DiagramError if it has none."""
        try:
            return get_weight_mapping(
                self._locate_layer(path), layout, order=self.get_order(path, layout)
            )
        except LayoutError as error:
            raise DiagramError(format_layout_error(path, layout, error)) from error

    def read_slot(self, path: NodePath, slot: LayoutArray) -> WeightArray:
        """Return the array of `slot`, which belongs to a weight mapping of the layer at `path`."""
        return compute_slot_values(slot, partial(self.read_weight, path))

    def list_source_paths(self) -> list[Path]:
        """Return the paths of the checkpoint and of its shards or tables."""
        return self.matching.file.sources if self.matching else []

    def collect_notes(self) -> list[str]:
        """Return notes on undefined weights, porting, warnings and unused arrays."""
        undefined: dict[NodePath, list[str]] = {}
        for path, _, weight in iter_owned_weights(self._top):
            if self._get_origin(WeightKey(path, weight.name)) == "initializer":
                undefined.setdefault(path, []).append(weight.name)
        notes = []
        if undefined:
            names = format_list(
                self._format_undefined(path, names) for path, names in undefined.items()
            )
            notes.append(f"The weights of {names} are randomly initialized, with a fixed seed.")
        notes += self._porting_notes[:_MAX_LISTED_WARNINGS]
        warnings = list(dict.fromkeys(self._iter_warnings()))
        notes += warnings[:_MAX_LISTED_WARNINGS]
        if omitted_count := len(warnings[_MAX_LISTED_WARNINGS:]):
            notes.append(
                f"{format_count(omitted_count, 'more warning')} of this kind can affect the "
                "results."
            )
        tied_keys = get_tied_keys(self._analysis.diagram.metadata.checkpoint) or {}
        if self.matching and (
            unused := [key for key in self.matching.list_unused_keys() if key not in tied_keys]
        ):
            count, name = format_count(len(unused), "unused array"), self.matching.file.path.name
            notes.append(f"{name} has {count}: {format_list(unused)}.")
        return notes

    def _iter_warnings(self) -> Iterator[str]:
        """Return the warnings about weights that fit but may give unintended results."""
        blocks = {block for block, _, _ in self._blocks.values()}
        warnings = [
            problem.diagnostic
            for problem in self._analysis.list_problems()
            if problem.severity == "warning"
            and (problem.path in blocks or problem.diagnostic.param == CAUTION)
        ]
        notices = (notice for item in self._top.global_diagnostics.values() for notice in item)
        warnings += [
            notice for notice in notices if notice.file and not self._is_checkpoint_overridden
        ]
        return (f"{warning.message} {warning.hint}" for warning in warnings)

    def _format_undefined(self, path: NodePath, names: Sequence[str]) -> str:
        """Return the layer's name, followed by `names` unless they are all of its weights."""
        has_all_weights = len(names) == len(self._locate_layer(path).result.weights)
        return format_path(path) if has_all_weights else f"{format_path(path)} ({', '.join(names)})"

    def _get_origin(self, key: WeightKey) -> str:
        match = self.matching.matches.get(key.path) if self.matching else None
        if key in self._blocks:
            return "block"
        return "checkpoint" if match and match.state == "matched" else "initializer"

    def _locate_layer(self, path: NodePath) -> ResolvedNode:
        layer = self._top.locate(path)
        if layer is None:
            hint = format_suggestion(str(path[0]), self._top.results) if len(path) == 1 else ""
            raise EditError(f'There is no layer "{format_path(path)}".{hint}')
        return layer

    def get_order(self, path: NodePath, layout: str) -> WeightOrder:
        return self.feature_orders.get_order(path) if layout == "pytorch" else UNPERMUTED

    def _read_from_checkpoint(self, key: WeightKey) -> WeightArray:
        assert self.matching
        file, match = self.matching.file, self.matching.matches[key.path]
        assert match.binding
        keys, mapping = (
            match.binding.keys,
            match.get_mapping(self.get_order(key.path, match.binding.mapping.layout)),
        )
        return compute_weight_values(
            mapping, key.name, lambda slot: _read_array(file, keys[slot.name], slot)
        )

    def _read_from_block(self, block: NodePath, path: NodePath, name: str) -> WeightArray:
        graph_analysis, node, result = self._locate_layer(block)
        notices = graph_analysis.global_diagnostics.get(
            node.name, ()
        )  # They concern the saved checkpoint only.
        diagnostics = (f for f in graph_analysis.get_diagnostics(node.name) if f not in notices)
        if errors := [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]:
            raise DiagramError(
                f"{format_path(block)}: {errors[0].message} {errors[0].hint}".strip()
            )
        layer = self._locate_layer(path)
        mapping, sources, _ = plan_sources(result.config.values, layer, self._files)
        mapping = reorder_mapping(layer, mapping, self.get_order(path, mapping.layout))

        def read_slot(slot: LayoutArray) -> WeightArray:
            source = sources.get(slot.name)
            if source is None:
                raise ValueError(f"its file no longer has {slot.name}. Locate the file again.")
            if "file" in source:
                return _read_array(
                    self._files.get_finder(source["file"]).file,
                    self._files.resolve_key(source),
                    slot,
                )
            if "initializer" in source:
                sample_weight = partial(_sample_source, layer, source)
                return compute_slot_values(slot._replace(is_addend=False), sample_weight)
            if "constant" in source:
                return np.full(slot.shape, source["constant"], np.float32)
            return np.array(source["values"], np.float32)

        return compute_weight_values(mapping, name, read_slot)


def _read_array(file: ArrayFile, key: str, slot: LayoutArray) -> WeightArray:
    array = file.read_array(key, slot.shape)
    if array.dtype.kind == "c":
        raise FileError(f"{file.path}: {key} is complex, and weights are real. Choose another.")
    with np.errstate(over="ignore"):
        return np.asarray(array, np.float32)


def _sample_source(layer: ResolvedNode, source: Any, name: str) -> WeightArray:
    """Sample the weight `name` in Keras's layout, so that every layout gets the same values."""
    return _initialize_layer_weight(
        layer, name, source["initializer"], (source.get("seed", 0), name)
    )


def _initialize_layer_weight(
    layer: ResolvedNode, name: str, initializer: Any, seed: object
) -> WeightArray:
    result = layer.result
    weight = next(weight for weight in result.weights if weight.name == name)
    input_axes = result.config.bind_inputs(result.inputs).get_fan_in_axes(name)
    return initialize_weight(weight, initializer or weight.initializer, seed, input_axes)
