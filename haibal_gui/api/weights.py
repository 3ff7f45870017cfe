"""Defining a layer's weights from numpy arrays, and reading them back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.explanations import find_path
from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.weights import source_validation
from haibal_gui.analysis.weights.tying import normalize_path
from haibal_gui.api.tensor_conversion import to_array_like
from haibal_gui.api.validation import raise_first_error
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutError
from haibal_gui.core.node_paths import NodePath, format_path, path_to_json
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing import node_edits, wiring
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.naming import NodeNameGenerator
from haibal_gui.model.nodes import Wire
from haibal_gui.weights import temporary_files
from haibal_gui.weights.conversion import WeightArray
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.store import WeightStore

_MAX_INLINE_VALUE_COUNT = 64


def _find_weighted_layer(
    analysis: Analysis, layer: str | NodePath, layout: str
) -> tuple[NodePath, ResolvedNode]:
    if layout not in LAYOUTS:
        raise EditError(f'"{layout}" is not a layout. Choose {format_list(LAYOUTS, "or")}.')
    path = normalize_path(analysis.top, find_path(analysis, layer))
    resolved_node, layer_name = analysis.locate(path), format_path(path)
    assert resolved_node is not None
    if not resolved_node.result.outputs:
        cause = resolved_node.result.blocked_by or path[-1]
        errors = analysis.list_errors()
        error = next((problem for problem in errors if cause in problem.path), errors[0])
        raise DiagramError(f"The weights of {layer_name} have no shapes yet. {error}")
    if not resolved_node.result.weights:
        reason = (
            "is a subnet. Name a layer inside it"
            if resolved_node.result.subnet_analyses
            else "has no weights"
        )
        raise EditError(f"{layer_name} {reason}.")
    return path, resolved_node


def read_layer_weights(
    analysis: Analysis, layer: str | NodePath, layout: str, checkpoint: Path | None
) -> dict[str, WeightArray]:
    path, _ = _find_weighted_layer(analysis, layer, layout)
    store = WeightStore(analysis, checkpoint)
    slots = store.get_mapping(path, layout).arrays
    return {name: store.read_slot(path, slot) for name, slot in slots.items()}


def define_layer_weights(
    transaction: Transaction,
    layer: str | NodePath,
    arrays: Mapping[str, ArrayLike] | Sequence[ArrayLike],
    layout: str,
) -> str:
    """Store `arrays` on the layer's last Define Weights node, or on a new overriding one."""
    analysis = analyze_diagram(transaction.diagram)
    path, resolved_node = _find_weighted_layer(analysis, layer, layout)
    if not isinstance(arrays, Mapping):
        arrays = _name_arrays(path, resolved_node, arrays, layout)
    sources, top = (
        _build_sources({name: _to_float32(name, arrays[name]) for name in arrays}),
        analysis.top,
    )
    blocks = (name for name, block in top.definitions.by_node.items() if block.target == path)
    block = max(blocks, key=transaction.graph.topological_index.__getitem__, default=None)
    if block and (values := top.results[block].config.values)["layout"] == layout:
        sources = values["weights"] | sources
    else:
        wire, name = (
            Wire(block or str(path[0])),
            NodeNameGenerator(transaction.nodes)(f"{path[-1]}_weights"),
        )
        block = node_edits.add_node(
            transaction, "DefineWeights", {"name": path_to_json(path)}, name=name
        )
        wiring.connect_to_node(transaction, wire, block)
    node_edits.set_params(transaction, block, {"layout": layout, "weights": sources})
    raise_first_error(
        format_path(path), analyze_diagram(transaction.diagram).top.get_diagnostics(block)
    )
    return block


def _name_arrays(
    path: NodePath, resolved_node: ResolvedNode, arrays: Sequence[ArrayLike], layout: str
) -> dict[str, ArrayLike]:
    try:
        names = [
            weight.name for weight in source_validation.list_layout_weights(resolved_node, layout)
        ]
    except LayoutError as error:
        raise EditError(source_validation.format_layout_error(path, layout, error)) from error
    if not isinstance(arrays, Sequence) or len(arrays) != len(names):
        raise EditError(
            f"{format_path(path)} has {format_count(len(names), 'weight')}: "
            f"{format_list(names, maximum=12)}. "
            "Give a list of all of them, or some by name."
        )
    return dict(zip(names, arrays, strict=True))


def _to_float32(name: str, values: ArrayLike) -> WeightArray:
    try:
        with np.errstate(over="raise"):
            return np.asarray(to_array_like(values)).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError, FloatingPointError) as error:
        raise EditError(f"{name} must be an array of numbers that float32 can hold.") from error


def _build_sources(arrays: Mapping[str, WeightArray]) -> dict[str, Any]:
    inline_values = {name: _to_inline_values(array) for name, array in arrays.items()}
    external_arrays = {name: array for name, array in arrays.items() if inline_values[name] is None}
    file = temporary_files.store_unsaved_arrays(external_arrays) if external_arrays else None
    return {
        name: {"file": file, "key": name} if values is None else {"values": values}
        for name, values in inline_values.items()
    }


def _to_inline_values(array: WeightArray) -> Any:
    """Return `array` as nested lists if it is small and round-trips through JSON, or else None."""
    if not 0 < array.size <= _MAX_INLINE_VALUE_COUNT or not np.isfinite(array).all():
        return None
    rounded = array.astype(str).astype(np.float64)
    return rounded.tolist() if np.array_equal(rounded.astype(np.float32), array) else None
