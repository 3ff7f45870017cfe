"""The errors and notes about ported PyTorch weights."""

from collections.abc import Iterator

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.defaults import create_defaults_error, find_unresolved_defaults
from haibal_gui.analysis.porting.feature_orders import FeatureOrders, get_image_sizes
from haibal_gui.analysis.porting.ported_layers import (
    CheckpointLookup,
    PortedLayers,
    create_saved_lookup,
    may_have_ported_weights,
)
from haibal_gui.analysis.porting.unfolded_graph import TensorRef
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.tying import find_weight_owner
from haibal_gui.core.diagnostics import CompositeFix, Diagnostic, InsertLayer, QuickFix, SetParams
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.feature_order import AS_DRAWN, CHANNELS_FIRST, ORDER_PARAM
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.layers.reshaping.axes import Permute
from haibal_gui.model.matching_rules import to_path_pattern

LocatedDiagnostic = tuple[NodePath, Diagnostic]

_ORDER_LABELS = {CHANNELS_FIRST: "Reorder for channels first", AS_DRAWN: "Use weights as drawn"}


def diagnose_saved_weights(root: GraphAnalysis) -> list[LocatedDiagnostic]:
    """Return the diagnostics for the diagram's Define Weights nodes and its own checkpoint."""
    if not may_have_ported_weights(root):
        return []
    return diagnose_ported_weights(FeatureOrders(root), create_saved_lookup(root))


def diagnose_ported_weights(
    orders: FeatureOrders, is_ported_in_checkpoint: CheckpointLookup
) -> list[LocatedDiagnostic]:
    """Return the errors, then a note for each reordering. Repeats are reported once."""
    ported = PortedLayers(orders.graph, is_ported_in_checkpoint)
    if not ported:
        return []
    mismatches = find_unresolved_defaults(orders.graph, ported)
    errors = [(mismatches[0].path, create_defaults_error(mismatches))] if mismatches else []
    return errors + diagnose_feature_orders(orders, ported)


def diagnose_feature_orders(orders: FeatureOrders, ported: PortedLayers) -> list[LocatedDiagnostic]:
    """Return the errors about feature order, then the notes."""
    diagnostics: list[LocatedDiagnostic] = []
    for iterator in (_iter_ambiguous_orders, _iter_conflicts, _iter_reordering_notes):
        by_pattern = dict[tuple[NodePath, str], LocatedDiagnostic]()
        for path, diagnostic in iterator(orders, ported):
            by_pattern.setdefault((to_path_pattern(path), diagnostic.hint), (path, diagnostic))
        diagnostics += by_pattern.values()
    return diagnostics


def _iter_ambiguous_orders(
    orders: FeatureOrders, ported: PortedLayers
) -> Iterator[LocatedDiagnostic]:
    for path in orders.ambiguous_layers:
        input_tensor = orders.graph.get_operands(path)[0].tensor
        output_tensor = orders.graph.get_tensor(TensorRef(path))
        is_unflattening = output_tensor.rank > input_tensor.rank
        is_affected = (
            ported.follows_ported_weights if is_unflattening else ported.feeds_ported_weights
        )
        if is_affected(path):
            image = output_tensor if is_unflattening else input_tensor
            message = (
                f"The feature order of the PyTorch weights at {format_path(path)} is ambiguous: "
                f"{image} could be an image, which PyTorch orders channels first, and no "
                "convolution or pooling layer confirms it."
            )
            fix = f'Set {ORDER_PARAM} to "{CHANNELS_FIRST}" or "{AS_DRAWN}".'
            fixes = tuple(_create_order_fix(orders, path, order) for order in _ORDER_LABELS)
            yield path, Diagnostic("error", message, fix, quick_fixes=fixes)


def _iter_conflicts(orders: FeatureOrders, ported: PortedLayers) -> Iterator[LocatedDiagnostic]:
    for path, cause in orders.conflicts.items():
        has_ported_producer = cause in orders.unflattened and ported.follows_ported_weights(cause)
        if has_ported_producer or ported.feeds_ported_weights(path):
            message = (
                f"PyTorch orders the features at {format_path(cause)} channels first, and "
                "reordering "
                f"weights cannot reproduce that in {format_path(path)}."
            )
            fix = (
                f'Draw the permutation with a Permute layer, and set {ORDER_PARAM} to "{AS_DRAWN}" '
                f"on {format_path(cause)}."
            )
            fixes = (
                *_iter_permute_fixes(orders, cause),
                _create_order_fix(orders, cause, AS_DRAWN),
            )
            yield path, Diagnostic("error", message, fix, quick_fixes=fixes)


def _iter_reordering_notes(
    orders: FeatureOrders, ported: PortedLayers
) -> Iterator[LocatedDiagnostic]:
    """Yield a note for each reordered layer, on its Define Weights node if it has one."""
    root = orders.graph.root
    definitions = collect_effective_definitions(root) if orders.causes else {}
    for path, cause in orders.causes.items():
        if ported.has_ported_weights(path):
            message = (
                f"The PyTorch weights of {format_path(path)} are reordered from channels first to "
                f"channels last, for the image at {format_path(cause)}."
            )
            fix = (
                f'To use them as drawn, set {ORDER_PARAM} to "{AS_DRAWN}" on {format_path(cause)}.'
            )
            fixes = (_create_order_fix(orders, cause, AS_DRAWN),)
            note = Diagnostic("note", message, fix, ORDER_PARAM, quick_fixes=fixes)
            key, _ = find_weight_owner(root, path, orders.graph.layers[path].result.weights[0].name)
            yield (definitions[key][0] if key in definitions else path), note


def _create_order_fix(orders: FeatureOrders, path: NodePath, order: str) -> SetParams:
    config = orders.graph.layers[path].result.config
    return SetParams(_ORDER_LABELS[order], _set_inner_param(config, ORDER_PARAM, order), path)


def _set_inner_param(config: LayerConfig, name: str, value: object) -> dict[str, object]:
    """Return the parameter changes that set `name` on the layer inside any wrappers."""
    if name in config.layer_class.params:
        return {name: value}
    inner = config.values[config.layer_class.wrapped_param]
    params = {**inner.raw_params, **_set_inner_param(inner, name, value)}
    return {
        config.layer_class.wrapped_param: {"type": inner.layer_class.type_name, "params": params}
    }


def _iter_permute_fixes(orders: FeatureOrders, path: NodePath) -> Iterator[QuickFix]:
    """Yield the fix that draws PyTorch's order explicitly at the Flatten or Reshape at `path`."""
    config = orders.graph.layers[path].result.config
    input_tensor = orders.graph.get_operands(path)[0].tensor
    output_tensor = orders.graph.get_tensor(TensorRef(path))
    steps: list[QuickFix] = [_create_order_fix(orders, path, AS_DRAWN)]
    if vars(orders.graph.bind_layer(path)).get("data_format") == "channels_first":
        params = _set_inner_param(config, "data_format", None)
        yield SetParams(f"Flatten channels first in {format_path(path)}", params, path)
        return
    if input_tensor.rank > output_tensor.rank:
        first_axis, last_axis = output_tensor.rank - 1, input_tensor.rank - 1
        dims = [*range(1, first_axis), last_axis, *range(first_axis, last_axis)]
        steps.append(InsertLayer("", Permute.type_name, {Permute.dims.name: dims}))
        label = f"Flatten channels first in {format_path(path)}"
    else:
        *positions, channels = get_image_sizes(output_tensor, input_tensor) or [0]
        if len(config.values.get("target_shape", ())) != len(positions) + 1:
            return
        steps.append(SetParams("", {"target_shape": [channels, *positions]}))
        dims = [*range(2, len(positions) + 2), 1]
        steps.append(InsertLayer("", Permute.type_name, {Permute.dims.name: dims}, port=""))
        label = f"Reshape to {format_shape([channels, *positions])}, then Permute"
    yield CompositeFix(label, tuple((path, step) for step in steps))
