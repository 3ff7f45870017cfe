"""Interpret a file dropped on a block, or text pasted on a weight, as weight sources."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.weights.source_validation import Params, iter_weight_mappings, plan_sources
from haibal_gui.core import limits
from haibal_gui.core.errors import EditError, FileError
from haibal_gui.core.layer.weight_layouts import LAYOUTS, StaticShape, WeightMapping
from haibal_gui.model.file_references import FileEntry
from haibal_gui.model.weight_sources import infer_list_shape
from haibal_gui.serialization.arrays import parse_table
from haibal_gui.serialization.referenced_files import build_file_record
from haibal_gui.weights.matching.candidates import ArrayBinding, BindingFinder
from haibal_gui.weights.source_files import BlockFiles, get_layout_params

_MAX_CHARACTERS_PER_VALUE = 60
_MAX_SINGLE_ARRAYS = 50
_ARRAY_REPR = re.compile(r"(?:\w+\.)*(?:array|tensor)\((.*?)(?:,\s*[a-z_]+=[^\[\]]*)?\)", re.S)


class MatchCandidate(NamedTuple):
    """One way to read a file, as a title and the block parameters that select it."""

    title: str
    params: dict[str, Any]  # For `editing.set_params` on the block.


def list_match_candidates(
    file: Path, layer: ResolvedNode, block: Params, weight: str | None = None
) -> list[MatchCandidate]:
    """Return the ways in which `file` fits `layer`.

    `block` is the block's parameters. If `weight`, a name in the block's layout, is given, only
    that weight is read.
    """
    diagram = layer.graph_analysis.context.diagram
    reference, files = build_file_record(file, diagram.directory), BlockFiles(diagram)
    finder = files.get_finder(reference["file"])
    bindings = [] if weight else finder.find_all_bindings(finder.list_mappings(layer))
    if bindings:
        return [_build_layer_candidate(binding, reference, files, layer) for binding in bindings]
    if weight is None and len(finder.entries) > _MAX_SINGLE_ARRAYS:
        return []
    return list(_iter_array_candidates(finder, reference, layer, block, weight))


def _build_layer_candidate(
    binding: ArrayBinding, reference: FileEntry, files: BlockFiles, layer: ResolvedNode
) -> MatchCandidate:
    layout = binding.mapping.layout
    params: dict[str, Any] = {
        **get_layout_params(binding.mapping),
        **reference,
        "prefix": binding.prefix,
        "weights": {},
    }
    if files.resolve_prefix(params, layer).keys != binding.keys:
        weights = {name: {**reference, "key": key} for name, key in binding.keys.items()}
        params = {"layout": layout, "file": None, "prefix": None, "form": None, "weights": weights}
    return MatchCandidate(binding.title, {name: value or None for name, value in params.items()})


def _iter_array_candidates(
    finder: BindingFinder,
    reference: FileEntry,
    layer: ResolvedNode,
    block: Params,
    weight: str | None,
) -> Iterator[MatchCandidate]:
    """Yield each array as a single weight, keeping the block's other compatible sources."""
    current = plan_sources(block, layer, None).mapping
    seen = set()
    for mapping in [
        current,
        *(v for name in LAYOUTS for v in iter_weight_mappings(layer, name) if not v.form),
    ]:
        kept_sources = (
            block["weights"] if mapping is current else _translate_sources(block, current, mapping)
        )
        for name, slot in mapping.arrays.items():
            if weight and (
                name != weight
                if mapping is current
                else slot.weights != current.arrays[weight].weights
            ):
                continue
            for key in finder.entries:
                signature = (key, slot.views, slot.is_addend)
                if signature in seen or not slot.accepts_shape(finder.get_shape(key, slot)):
                    continue
                # The second of two summed biases would duplicate the first one's candidate.
                if mapping is not current and slot.is_addend:
                    continue
                seen.add(signature)
                weights = {**kept_sources, name: {**reference, "key": key}}
                params: dict[str, Any] = {"layout": mapping.layout, "weights": weights}
                if mapping is not current:
                    params |= {"file": None, "prefix": None}
                yield MatchCandidate(f"{key} as {name} ({LAYOUTS[mapping.layout]})", params)


def _translate_sources(
    block: Params, current: WeightMapping, other: WeightMapping
) -> dict[str, Any]:
    """Return the sources of `block` that carry over from `current` to `other`, renamed."""
    names = {(slot.views, slot.is_addend): name for name, slot in other.arrays.items()}
    return {
        names[slot.views, slot.is_addend]: block["weights"][name]
        for name, slot in current.arrays.items()
        if name in block["weights"] and (slot.views, slot.is_addend) in names
    }


def parse_pasted_values(text: str, shape: StaticShape) -> dict[str, Any]:
    """Parse a Python literal or spreadsheet cells as a weight source, or raise EditError.

    Values that do not have `shape` are returned unchanged, so that the block reports them.
    """
    if len(text) > _MAX_CHARACTERS_PER_VALUE * limits.MAX_INLINE_VALUE_COUNT:
        raise EditError(
            f"At most {limits.MAX_INLINE_VALUE_COUNT:,} values can be pasted. Use a file."
        )
    text = text.removeprefix("\ufeff")
    try:
        values = _parse_literal(text.strip())
        if values is None:
            values = parse_table(text, shape, source="The pasted text").tolist()
        infer_list_shape(values)
    except (FileError, ValueError) as error:
        raise EditError(str(error)[:1].upper() + str(error)[1:]) from error
    return {"values": values}


def _parse_literal(text: str) -> Any:
    """Parse nested lists, also as numpy and PyTorch print them. Return None for other text."""
    call = _ARRAY_REPR.fullmatch(text)
    text = call[1] if call else text
    # LabVIEW starts each page of a table with its indexes, such as [0,0,0].
    if not text.startswith(("[", "(")) or re.match(r"\[[\d,]+\]\s+[^\s\[]", text):
        return None
    if "..." in text:
        raise ValueError("the values are truncated with '...'. Print them all, or use a file.")
    spaced = text if "," in text else re.sub(r"(?<=[\d.\]])\s+(?=[-+\d.\[])", ", ", text)
    try:
        values = np.array(ast.literal_eval(spaced.replace("\u2212", "-")), object)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(
            "the text is not nested lists of numbers, as in [[1, 2], [3, 4]]."
        ) from error
    return values.tolist()
