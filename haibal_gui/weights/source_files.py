"""Validate the files of Define Weights blocks from their headers. numpy loads on first use."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from haibal_gui.analysis.graph_analysis import GraphAnalysis, ResolvedNode
from haibal_gui.analysis.porting.export_marker import has_marker
from haibal_gui.analysis.weight_tables import SourceValidation
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.source_validation import (
    CONVERSION_HINT,
    Params,
    SlotKeyMapping,
    plan_sources,
    validate_sources,
)
from haibal_gui.core.diagnostics import Diagnostic, SetParams
from haibal_gui.core.errors import FileError
from haibal_gui.core.layer.weight_layouts import (
    LAYOUTS,
    LayoutArray,
    LayoutError,
    StaticShape,
    WeightMapping,
    list_forms,
)
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.text_format import format_count, format_list, format_suggestion
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.file_references import check_fingerprint, iter_file_entries
from haibal_gui.model.weight_sources import validate_source
from haibal_gui.serialization import arrays
from haibal_gui.serialization.fingerprints import compute_reference_fingerprint
from haibal_gui.serialization.referenced_files import is_same_file
from haibal_gui.weights.companions import is_wrapped_weight

if TYPE_CHECKING:
    from haibal_gui.weights.matching.candidates import BindingFinder

_MAX_QUICK_FIXES = 4


class BlockFiles:
    """A cache of the files that blocks reference. Discard it once they may have changed."""

    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self._finders: dict[str, BindingFinder] = {}

    def get_finder(self, reference: str) -> BindingFinder:
        if reference not in self._finders:
            from haibal_gui.weights.matching.candidates import get_binding_finder

            if not reference.strip() or "\0" in reference:
                raise FileError(f"{reference!r} is not the name of a file. Choose one.")
            self._finders[reference] = get_binding_finder(
                arrays.open_arrays(self._diagram.resolve_path(reference))
            )
        return self._finders[reference]

    def resolve_key(self, source: Params) -> str:
        """Return the array key of `source`. It is optional for a file with only one array."""
        name, entries = Path(source["file"]).name, self.get_finder(source["file"]).entries
        key: str | None = source.get("key")
        if key in entries or (key is None and len(entries) == 1):
            return next(iter(entries)) if key is None else key
        if key is None:
            count = format_count(len(entries), "array")
            raise FileError(f"{name} has {count}. Give a key: {format_list(entries, 'or')}.")
        hint = format_suggestion(key, list(entries)[:2000]) or f" It has {format_list(entries)}."
        raise FileError(f'{name} has no array "{key}".{hint}')

    def get_shape(self, source: Params, slot: LayoutArray) -> StaticShape:
        return self.get_finder(source["file"]).get_shape(self.resolve_key(source), slot)

    def is_own_export(self, source: Params) -> bool:
        """Return whether `source` is a readable file that has the export marker."""
        try:
            return "file" in source and has_marker(self.get_finder(source["file"]).file)
        except FileError:
            return False

    def list_shapes(self, reference: str, prefix: str) -> list[StaticShape]:
        return self.get_finder(reference).list_shapes(prefix)

    def resolve_prefix(self, params: Params, layer: ResolvedNode) -> SlotKeyMapping:
        """Return the key of each slot of `layer` under the block's `file` and `prefix`."""
        finder = self.get_finder(params["file"])
        mappings, form = finder.list_mappings(layer, params["layout"]), params.get("form")
        if form is not None:
            forms = [mapping.form for mapping in mappings]
            mappings = [
                mapping for mapping in mappings if form in (mapping.form, mapping.form or "l0")
            ]
            if not mappings:
                choices = f"Choose {format_list(filter(None, forms), 'or')}." * any(forms)
                raise FileError(f'It has no form "{form:.60}". {choices or "Remove form."}')
        binding = finder.find_best_binding(mappings, params["prefix"])
        return SlotKeyMapping(binding.mapping.form, binding.keys, finder.find_unbound_keys(binding))

    def list_rnn_levels(self, params: Params, layer: ResolvedNode) -> list[str]:
        """Return the levels of a stacked RNN that fit `layer`, if the block has no `form`."""
        if params["file"] is None or params["form"] or not _is_stacked_rnn_layer(layer):
            return []
        finder = self.get_finder(params["file"])
        bindings = finder.find_under_prefix(
            finder.list_mappings(layer, params["layout"]), params["prefix"]
        )
        return [binding.mapping.form or "l0" for binding in bindings]

    def list_alternatives(self, params: Params, layer: ResolvedNode) -> list[tuple[str, SetParams]]:
        """Return a hint and a fix for each binding that fits: under `prefix`, or else elsewhere."""
        finder = self.get_finder(params["file"])
        mappings = finder.list_mappings(layer)
        bindings = finder.find_under_prefix(mappings, params["prefix"])
        if bindings and all(
            b.mapping.layout == params["layout"] and b.mapping.form for b in bindings
        ):
            hint = f"It fits with form {format_list((b.mapping.form for b in bindings), 'or')}."
        elif bindings:
            owners = (f"{LAYOUTS[binding.mapping.layout]}'s" for binding in bindings)
            hint = f"This is {format_list(dict.fromkeys(owners), 'or')} layout."
        else:
            bindings = finder.find_all_bindings(mappings)
            titles = format_list((b.title for b in bindings), "or", _MAX_QUICK_FIXES)
            hint = f"The layer fits under {titles}."
        return [
            (
                hint,
                SetParams(f"Read {b.title}", {"prefix": b.prefix, **get_layout_params(b.mapping)}),
            )
            for b in bindings[:_MAX_QUICK_FIXES]
        ]


def get_layout_params(mapping: WeightMapping) -> dict[str, str | None]:
    """Return the block parameters that select `mapping`. Only RNN levels need `form`."""
    is_stacked = "weight_hh_" + (mapping.form or "l0") in mapping.arrays
    return {"layout": mapping.layout, "form": (mapping.form or "l0") if is_stacked else None}


def _is_stacked_rnn_layer(layer: ResolvedNode) -> bool:
    """Return whether `layer` is recurrent and its nearest ancestor with weights has its type."""
    if "l1" not in list_forms(layer.result.config, "pytorch"):
        return False
    ancestors = layer.graph_analysis.graph.iter_ancestors(layer.node.name)
    weighted = (node.type for node in ancestors if layer.graph_analysis.results[node.name].weights)
    return next(weighted, None) == layer.node.type


def _build_level_error(levels: list[str]) -> Diagnostic:
    message = (
        f"This layer follows another of its type, and fits {format_list(levels)} of the stack."
    )
    quick_fixes = tuple(SetParams(f"Read {level}", {"form": level}) for level in levels)
    return Diagnostic("error", message, "Choose one in form.", "form", quick_fixes=quick_fixes)


def _list_arrays(
    params: Params, layer: ResolvedNode, files: BlockFiles
) -> list[tuple[LayoutArray, str, str]]:
    """Return the slot, file reference and key of each array that a block reads."""
    mapping, sources, _ = plan_sources(params, layer, files)
    return [
        (mapping.arrays[name], source["file"], files.resolve_key(source))
        for name, source in sources.items()
        if name in mapping.arrays
        and not validate_source(mapping, mapping.arrays[name], source)
        and "file" in source
    ]


def list_block_keys(top: GraphAnalysis, file: Path) -> set[str]:
    """Return the keys of the arrays that the diagram's blocks read from `file`."""
    diagram, keys = top.context.diagram, set[str]()
    files = BlockFiles(diagram)
    for block_path, layer_path in {
        value[:2] for value in collect_effective_definitions(top).values()
    }:
        block, layer = top.locate(block_path), top.locate(layer_path)
        assert block and layer
        with suppress(FileError, LayoutError):  # The block reports these itself.
            for _, reference, key in _list_arrays(block.result.config.values, layer, files):
                if is_same_file(diagram.resolve_path(reference), file):
                    keys.add(key)
    return keys


def _validate_companions(
    reviewed: SourceValidation, params: Params, layer: ResolvedNode, files: BlockFiles
) -> SourceValidation:
    """Add errors for unsupported arrays to `reviewed`, and list the layer's unread arrays."""
    errors, companion_arrays = [], list[tuple[str, str]]()
    for slot, reference, key in _list_arrays(params, layer, files):
        companions = files.get_finder(reference).companions
        companion_arrays += [(reference, other) for other in companions.find_for_key(key)]
        if reason := companions.describe_unsupported(key, slot):
            param = "weights" if slot.name in params["weights"] else "file"
            message = f"In {reference}, {reason}."
            errors.append(Diagnostic("error", message, CONVERSION_HINT, param, file=reference))
    if (reference := params["file"]) is not None:
        _, slot_keys, unbound_keys = files.resolve_prefix(params, layer)
        keys = files.get_finder(reference).companions.find_for_prefix(
            params["prefix"], {*slot_keys.values(), *unbound_keys}
        )
        if slot_keys or any(map(is_wrapped_weight, keys)):
            companion_arrays += [(reference, key) for key in keys]
    return reviewed._replace(
        diagnostics=[*reviewed.diagnostics, *errors[:1]],
        companion_arrays=list(dict.fromkeys(companion_arrays)),
    )


def validate_block_files(params: Params, path: NodePath, layer: ResolvedNode) -> SourceValidation:
    """Validate a block against `layer`, including its files' headers and fingerprints."""
    diagram = layer.graph_analysis.context.diagram
    files = BlockFiles(diagram)
    result = validate_sources(params, path, layer, files)
    if (
        not result.invalid_names
        and not result.diagnostics
        and len(levels := files.list_rnn_levels(params, layer)) > 1
    ):
        result = result._replace(diagnostics=[_build_level_error(levels)])
    if any(iter_file_entries(params)):
        with suppress(FileError, LayoutError):  # `validate_sources` has reported these.
            result = _validate_companions(result, params, layer, files)
    invalid_files = {diagnostic.file for diagnostic in result.diagnostics}
    changes = (
        check_fingerprint(diagram, holder, compute_reference_fingerprint)
        for holder in iter_file_entries(params)
    )
    changed = {
        change.file: change for change in changes if change and change.file not in invalid_files
    }
    return result._replace(diagnostics=[*result.diagnostics, *changed.values()])
