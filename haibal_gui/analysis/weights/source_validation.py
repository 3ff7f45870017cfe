"""Validation of the sources of a Define Weights node against the weights of its layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.weight_tables import SourceValidation
from haibal_gui.analysis.weights.param_inference import infer_params_from_weights
from haibal_gui.core.diagnostics import Diagnostic, SetParams
from haibal_gui.core.errors import FileError
from haibal_gui.core.layer.feature_order import CHANNELS_FIRST, UNPERMUTED
from haibal_gui.core.layer.weight_layouts import (
    LAYOUTS,
    LayoutArray,
    LayoutError,
    StaticShape,
    WeightMapping,
    build_weight_mapping,
    list_forms,
)
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.tensors import WeightOrder, WeightSpec
from haibal_gui.core.text_format import format_list, format_suggestion
from haibal_gui.model.weight_sources import (
    describe_source,
    get_source_kind,
    infer_list_shape,
    validate_source,
)

Params = Mapping[str, Any]

CONVERSION_HINT = (
    "Save the file with plain float weights: dequantize it, merge its adapters, and remove its "
    "pruning and parametrizations."
)


# Takes a Define Weights node's parameters, and the path and node of its target layer.
SourceValidator = Callable[[Params, NodePath, "ResolvedNode"], SourceValidation]


class SlotKeyMapping(NamedTuple):
    """The mapping from a layer's slots to the file keys under a prefix."""

    form: str
    keys: Mapping[str, str]
    unused_keys: Sequence[str] = ()  # Keys of the same module that the layer has no weight for.


class WeightFileHeaders(Protocol):
    """Access to the headers of weight files. Each method can raise FileError."""

    def resolve_prefix(self, params: Params, layer: ResolvedNode) -> SlotKeyMapping: ...
    def get_shape(self, source: Params, slot: LayoutArray) -> StaticShape: ...
    def is_own_export(self, source: Params) -> bool: ...
    def list_shapes(self, reference: str, prefix: str) -> list[StaticShape]: ...
    def list_alternatives(
        self, params: Params, layer: ResolvedNode
    ) -> list[tuple[str, SetParams]]: ...


class SourcePlan(NamedTuple):
    """The sources of a Define Weights node, with its `file` expanded to one source per slot."""

    mapping: WeightMapping
    sources: dict[str, Any]
    unused_keys: Sequence[str] = ()


def get_weight_mapping(
    layer: ResolvedNode, layout: str, form: str = "", order: WeightOrder = UNPERMUTED
) -> WeightMapping:
    result = layer.result
    return build_weight_mapping(result.config, result.inputs, result.weights, layout, form, order)


def reorder_mapping(
    layer: ResolvedNode, mapping: WeightMapping, order: WeightOrder
) -> WeightMapping:
    """Return `mapping`, which matches some arrays, with the `order` that applies to reading
    them.
    """
    if mapping.layout != "pytorch":
        return mapping
    reordered = get_weight_mapping(layer, mapping.layout, mapping.form, order)
    if all(slot.shape == mapping.arrays[name].shape for name, slot in reordered.arrays.items()):
        return reordered
    # The arrays' shapes prove the position of the channel axis.
    return get_weight_mapping(
        layer, mapping.layout, mapping.form, order._replace(channels_first=False)
    )


def iter_weight_mappings(layer: ResolvedNode, layout: str) -> Iterator[WeightMapping]:
    """Yield the mapping of `layer` for each form of `layout` that can represent it."""
    for form in list_forms(layer.result.config, layout):
        try:
            yield get_weight_mapping(layer, layout, form)
        except LayoutError:
            continue


def list_layout_weights(layer: ResolvedNode, layout: str) -> list[WeightSpec]:
    """Return the weights of `layer` with the names and shapes of `layout`, or raise LayoutError."""
    return get_weight_mapping(layer, layout).list_specs()


def format_layout_error(path: NodePath, layout: str, error: LayoutError) -> str:
    return f"{LAYOUTS[layout]}'s layout cannot represent {format_path(path)}: {error}."


def plan_sources(
    params: Params, layer: ResolvedNode, files: WeightFileHeaders | None
) -> SourcePlan:
    mapping, explicit_sources = get_weight_mapping(layer, params["layout"]), params["weights"]
    if params["file"] is not None and files:
        form, keys, unused_keys = files.resolve_prefix(params, layer)
        sources = {name: {"file": params["file"], "key": key} for name, key in keys.items()}
        return SourcePlan(
            get_weight_mapping(layer, mapping.layout, form), sources | explicit_sources, unused_keys
        )
    if params["file"] is not None:
        return SourcePlan(
            mapping, {name: {"file": params["file"]} for name in mapping.arrays} | explicit_sources
        )
    if explicit_sources.keys() - mapping.arrays.keys():
        mapping = max(
            iter_weight_mappings(layer, mapping.layout),
            key=lambda v: len(explicit_sources.keys() & v.arrays.keys()),
        )
    elif CHANNELS_FIRST in list_forms(layer.result.config, mapping.layout):
        # This form has the standard names, so only the shapes select it.
        mapping = max(
            iter_weight_mappings(layer, mapping.layout),
            key=lambda v: _count_matching_sources(v, explicit_sources, files),
        )
    return SourcePlan(mapping, dict(explicit_sources))


def _count_matching_sources(
    mapping: WeightMapping, sources: Params, files: WeightFileHeaders | None
) -> int:
    """Return how many of `sources` have the shape of their slot in `mapping`."""
    slots = ((mapping.arrays[name], source) for name, source in sources.items())
    return sum(
        not (validate_source(mapping, *pair) or any(_iter_shape_errors(*pair, files)))
        for pair in slots
    )


def validate_sources(
    params: Params, path: NodePath, layer: ResolvedNode, files: WeightFileHeaders | None = None
) -> SourceValidation:
    """Validate the sources in `params` against `layer`.

    If `files` is None, file sources are assumed to be valid.
    """
    try:
        source_plan = plan_sources(params, layer, files)
    except LayoutError as error:
        keras_fix = SetParams("Use Keras's layout", {"layout": None})
        message = format_layout_error(path, params["layout"], error)
        diagnostic = Diagnostic(
            "error", message, "Use Keras's layout.", "layout", quick_fixes=(keras_fix,)
        )
        return SourceValidation(layer.result.weights, diagnostics=[diagnostic])
    except FileError as error:
        unchecked_result = validate_sources(params, path, layer)
        file_error = Diagnostic("error", str(error), param="file", file=params["file"])
        invalid_names = unchecked_result.invalid_names | (
            unchecked_result.source_descriptions.keys() - params["weights"].keys()
        )
        return unchecked_result._replace(
            invalid_names=frozenset(invalid_names),
            diagnostics=[file_error, *unchecked_result.diagnostics],
        )
    mapping, sources, _ = source_plan
    source_errors = list(_iter_source_errors(params, source_plan, path, files))
    diagnostics = [
        source_error.diagnostic for source_error in source_errors if not source_error.is_mismatch
    ]
    if mismatches := [
        source_error.diagnostic for source_error in source_errors if source_error.is_mismatch
    ]:
        diagnostics.insert(
            0, _merge_mismatches(mismatches, params, source_plan, path, layer, files)
        )
    arrays = [
        source for source in sources.values() if get_source_kind(source) in ("values", "file")
    ]
    slots = [slot for slot in mapping.arrays.values() if slot.name in sources]
    return SourceValidation(
        mapping.list_specs(),
        {slot.name: describe_source(sources[slot.name]) for slot in slots},
        frozenset(name for source_error in source_errors for name in source_error.names),
        list(dict.fromkeys(weight for slot in slots for weight in slot.weights)),
        diagnostics,
        {
            name: source_error.diagnostic.message
            for source_error in source_errors
            for name in source_error.names[:1]
        },
        is_ported=mapping.layout == "pytorch"
        and not all(files and files.is_own_export(x) for x in arrays),
    )


class _SourceError(NamedTuple):
    names: Sequence[str]
    diagnostic: Diagnostic
    is_mismatch: bool = False  # Another layout or other layer parameters might fix it.


def _iter_source_errors(
    params: Params, source_plan: SourcePlan, path: NodePath, files: WeightFileHeaders | None
) -> Iterator[_SourceError]:
    mapping, sources, unused_keys = source_plan
    for name, source in sources.items():
        if name not in mapping.arrays:
            hint = (
                format_suggestion(name, mapping.arrays)
                or f" It has {format_list(mapping.arrays, maximum=10)}."
            )
            message = f'{format_path(path)} has no weight "{name}".{hint}'
            yield _SourceError(
                [name], Diagnostic("error", message, param="weights"), is_mismatch=True
            )
        elif error_text := validate_source(mapping, mapping.arrays[name], source):
            yield _SourceError(
                [name], Diagnostic("error", f"{name}: {error_text}", param="weights")
            )
        else:
            yield from _iter_shape_errors(mapping.arrays[name], source, files)
    missing = [name for name in mapping.arrays if name not in sources]
    defined_weights = {
        w for name in sources if name in mapping.arrays for w in mapping.arrays[name].weights
    }
    if (file := params["file"]) is not None and (missing or unused_keys):
        message = (
            f"{file} has no {format_list((params['prefix'] + name for name in missing), 'or', 4)}."
            if missing
            else f"{file} also has {format_list(unused_keys)}, "
            f"and {format_path(path)} has no such weight."
        )
        yield _SourceError(
            missing, Diagnostic("error", message, param="file", file=file), is_mismatch=True
        )
    elif missing_parts := [
        name for name in missing if defined_weights & set(mapping.arrays[name].weights)
    ]:
        zeros = {**params["weights"], **{name: {"constant": 0} for name in missing_parts}}
        quick_fix = SetParams(f"Set {format_list(missing_parts)} to 0", {"weights": zeros})
        message = f"Without {format_list(missing_parts)}, only part of one Keras weight is defined."
        yield _SourceError(
            missing_parts,
            Diagnostic("error", message, "Define every part.", "weights", (), (quick_fix,)),
        )


def _iter_shape_errors(
    slot: LayoutArray, source: Params, files: WeightFileHeaders | None
) -> Iterator[_SourceError]:
    file = source.get("file")
    try:
        shape = _get_source_shape(slot, source, files)
    except FileError as error:
        yield _SourceError(
            [slot.name], Diagnostic("error", f"{slot.name}: {error}", "", "weights", file=file)
        )
        return
    if shape is not None and not slot.accepts_shape(shape):
        source_text = f"{describe_source(source)} is" if file else "its values are"
        message = (
            f"{slot.name} is {format_shape(slot.shape)}, but {source_text} {format_shape(shape)}."
        )
        fix = f"{'Choose another array' if file else 'Enter new values'}, or change the layer."
        yield _SourceError(
            [slot.name], Diagnostic("error", message, fix, "weights", file=file), is_mismatch=True
        )


def _get_source_shape(
    slot: LayoutArray, source: Params, files: WeightFileHeaders | None
) -> StaticShape | None:
    if "values" in source:
        return infer_list_shape(source["values"])
    return files.get_shape(source, slot) if files and "file" in source else None


def _merge_mismatches(
    mismatches: Sequence[Diagnostic],
    params: Params,
    source_plan: SourcePlan,
    path: NodePath,
    layer: ResolvedNode,
    files: WeightFileHeaders | None,
) -> Diagnostic:
    """Merge `mismatches` into one diagnostic, with each change that would resolve all of them."""

    def is_match(changes: Params, resolved_node: ResolvedNode) -> bool:
        candidate_params = {**params, **changes}
        try:
            return not any(
                _iter_source_errors(
                    candidate_params,
                    plan_sources(candidate_params, resolved_node, files),
                    path,
                    files,
                )
            )
        except (LayoutError, FileError):
            return False

    alternatives = [
        alternative
        for alternative in _iter_layout_fixes(source_plan, layer)
        if is_match(alternative[1].params, layer)
    ][:1]
    if files and params["file"] is not None:
        alternatives = files.list_alternatives(params, layer) or alternatives
    shapes = _list_source_shapes(params, source_plan, files)
    implied, changes = infer_params_from_weights(
        path, layer, shapes, lambda resolved_node: is_match({}, resolved_node)
    )
    first = mismatches[0]
    message = " ".join(diagnostic.message for diagnostic in mismatches[:3])
    if len(mismatches) > 3:
        message += f" {len(mismatches) - 3} more do not match."
    hints = [implied, *dict.fromkeys(hint for hint, _ in alternatives), first.hint]
    quick_fixes = (*changes, *[quick_fix for _, quick_fix in alternatives])
    return first._replace(
        message=message, hint=" ".join(filter(None, hints)), quick_fixes=quick_fixes
    )


def _list_source_shapes(
    params: Params, source_plan: SourcePlan, files: WeightFileHeaders | None
) -> list[StaticShape]:
    shapes = []
    if files and params["file"] is not None:
        shapes += files.list_shapes(params["file"], params["prefix"])
    for name, source in source_plan.sources.items():
        slot = source_plan.mapping.arrays.get(name) or next(
            iter(source_plan.mapping.arrays.values())
        )
        try:
            if not validate_source(source_plan.mapping, slot, source) and (
                shape := _get_source_shape(slot, source, files)
            ):
                shapes.append(shape)
        except FileError:
            continue
    return shapes


def _iter_layout_fixes(
    source_plan: SourcePlan, layer: ResolvedNode
) -> Iterator[tuple[str, SetParams]]:
    """Yield a hint and a fix for the same sources in each other layout, PyTorch's first."""
    source_mapping = source_plan.mapping
    for layout in ("pytorch", "keras", "haibal"):
        for mapping in (
            iter_weight_mappings(layer, layout) if layout != source_mapping.layout else ()
        ):
            weights = rename_sources(source_plan.sources, source_mapping, mapping)
            changes = {"layout": layout, "weights": weights, "file": None}
            title = f"{LAYOUTS[layout]}'s layout"
            if len(weights) == len(source_plan.sources):
                yield f"This is {title}.", SetParams(f"Use {title}", changes)


def rename_sources(
    sources: Params, source_mapping: WeightMapping, target_mapping: WeightMapping
) -> dict[str, Any]:
    """Return `sources` with the names of `source_mapping` replaced by those of `target_mapping`."""
    by_role = {_get_slot_signature(slot): name for name, slot in target_mapping.arrays.items()}
    names = {
        name: by_role.get(_get_slot_signature(slot), name)
        for name, slot in source_mapping.arrays.items()
    }
    return {names.get(name, name): source for name, source in sources.items()}


def _get_slot_signature(slot: LayoutArray) -> object:
    return slot.is_addend, tuple((piece.weight, piece.row) for piece in slot.views)
