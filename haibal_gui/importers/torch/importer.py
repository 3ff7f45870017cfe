"""Convert the directory of an exported model to a diagram, with the state dict as checkpoint."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import parse_node_path, path_to_json
from haibal_gui.core.text_format import format_list
from haibal_gui.editing import node_edits, wiring
from haibal_gui.importers.onnx.graph import MAX_FOLDED_COUNT, Operator, OperatorGraph
from haibal_gui.importers.onnx.importer import convert_graph, read_operator_graph, recover_layers
from haibal_gui.importers.onnx.rewriting import Rewrite, require_present, try_rewrite
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.importers.torch.dropout import DropoutRestorer, set_layer_params
from haibal_gui.importers.torch.manifest import MODEL_FILE, STATE_FILE, Manifest, read_manifest
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.matching_rules import TIED_KEYS
from haibal_gui.model.naming import NodeNameGenerator
from haibal_gui.model.nodes import Wire, replace
from haibal_gui.serialization.arrays import ArrayFile, open_arrays
from haibal_gui.serialization.arrays.derived_arrays import (
    ArrayExpression,
    evaluate_expression,
    list_expression_keys,
)
from haibal_gui.serialization.referenced_files import build_file_record
from haibal_gui.weights import temporary_files

# For each optional weight, the parameter that adds it and the value at which it has no effect.
_OPTIONAL_WEIGHTS = {"bias": ("use_bias", 0), "beta": ("center", 0), "gamma": ("scale", 1)}
# Buffers that no checkpoint changes, and that patterns need to read.
_FIXED_BUFFERS = ("position_ids", "token_type_ids")


def import_directory(directory: Path) -> tuple[Diagram, list[str]]:
    """Return the diagram and notes for the user. The state dict moves out of `directory`."""
    manifest = read_manifest(directory)
    state_path = _move_state_dict(directory)
    entries = open_arrays(state_path).entries
    # The state dict's key for each name in the ONNX file.
    keys = {manifest.key_prefix + key: manifest.tied_keys.get(key, key) for key in entries}
    variable_keys = {
        name
        for name, key in keys.items()
        if entries[key].dtype != "bool" and not key.endswith(_FIXED_BUFFERS)
    }
    with pause_garbage_collection():
        _, graph = read_operator_graph(directory / MODEL_FILE, variable_keys)
        _restore_names(graph, manifest)
        restorer = DropoutRestorer(graph, manifest)
        recover_layers(graph)
        restorer.restore_rates()
        for operator in graph.iter_operators():
            if operator.layer and operator.layer.weights:
                try_rewrite(graph, operator, _remove_neutral_weights)
        notes = _freeze_layers(graph, keys, manifest.trainable_keys)
        diagram = convert_graph(graph).diagram
        rules = _bind_state_dict(diagram, graph.file, keys)
    checkpoint = build_file_record(state_path, None)
    checkpoint |= {"matching": rules, TIED_KEYS: manifest.tied_keys}
    diagram.metadata = replace(diagram.metadata, checkpoint=checkpoint)
    return diagram, notes


def _move_state_dict(directory: Path) -> Path:
    """Move the state dict to the unsaved arrays, and return its path."""
    if not (directory / STATE_FILE).exists():  # The module has no parameters and no buffers.
        return Path(temporary_files.store_unsaved_arrays({}))
    path = temporary_files.create_temporary_directory() / STATE_FILE
    return temporary_files.name_by_content((directory / STATE_FILE).rename(path))


def _restore_names(graph: OperatorGraph, manifest: Manifest) -> None:
    for value, name in zip(graph.inputs, manifest.inputs, strict=True):
        value.name = name
    graph.outputs = dict(zip(manifest.output_names, graph.outputs.values(), strict=True))
    for operator in graph.iter_operators():
        operator.scope = operator.scope[manifest.key_prefix.count(".") :]


def _remove_neutral_weights(rewrite: Rewrite, operator: Operator) -> None:
    """Remove the zero biases and unit scales that the exporter gives modules which have none."""
    graph, layer = rewrite.graph, require_present(operator.layer)
    params, weights = dict(operator.attributes), dict(layer.weights)
    for name, (param, neutral_value) in _OPTIONAL_WEIGHTS.items():
        array = weights.get(name)
        if array and graph.variable_keys.isdisjoint(array.keys):
            values = evaluate_expression(array.expression, graph.file.read_array)
            if np.all(values == neutral_value):
                params[param] = False
                del weights[name]
    if len(weights) < len(layer.weights):
        inputs = dict(zip(layer.ports, operator.inputs, strict=True))
        y = rewrite.add_layer(operator.op_type, inputs, params, weights)
        outputs = require_present(y.producer).outputs
        rewrite.commit(dict(zip(operator.outputs, outputs, strict=True)), [operator])


def _freeze_layers(
    graph: OperatorGraph, keys: Mapping[str, str], trainable_keys: Collection[str]
) -> list[str]:
    """Freeze each layer that has no trainable parameter. Return a note on partly frozen ones."""
    unfrozen_keys = []
    for operator in graph.iter_operators():
        if not operator.layer or "trainable" not in LAYER_REGISTRY[operator.op_type].params:
            continue
        arrays = [x for name, x in operator.layer.weights.items() if not name.startswith("moving_")]
        layer_keys = [keys[name] for array in arrays for name in array.keys if name in keys]
        frozen_keys = [key for key in layer_keys if key not in trainable_keys]
        if len(frozen_keys) < len(layer_keys):
            unfrozen_keys += frozen_keys
        elif arrays:
            set_layer_params(operator, trainable=False)
    names = format_list(dict.fromkeys(unfrozen_keys))
    note = f"A layer is frozen only as a whole, so the diagram also trains {names}."
    return [note] if unfrozen_keys else []


def _bind_state_dict(diagram: Diagram, file: ArrayFile, keys: Mapping[str, str]) -> list[Any]:
    """Return the rules of `diagram`, which refer to the ONNX `file`, for the state dict.

    Arrays that no state dict has, such as non-persistent buffers, become part of the diagram.
    """

    def translate_expression(expression: ArrayExpression) -> ArrayExpression:
        if isinstance(expression, str):
            if expression in keys:
                return keys[expression]
            return StoredArray.from_values(file.read_array(expression)).expression
        return [*expression[:2], *map(translate_expression, expression[2:])]

    rules = []
    for rule in (diagram.metadata.checkpoint or {})["matching"]:
        names = [name for x in rule["arrays"].values() for name in list_expression_keys(x)]
        is_large = any(np.prod(file.get_shape(name)) > MAX_FOLDED_COUNT for name in names)
        if is_large and keys.keys().isdisjoint(names):
            arrays = {k: evaluate_expression(x, file.read_array) for k, x in rule["arrays"].items()}
            _define_weights(Transaction(diagram), rule["layer"], arrays)
            rules.append({"layer": rule["layer"], "keys": None})
        else:
            expressions = {name: translate_expression(x) for name, x in rule["arrays"].items()}
            rules.append(rule | {"arrays": expressions})
    return rules


def _define_weights(transaction: Transaction, layer: Any, arrays: Mapping[str, Any]) -> None:
    path = require_present(parse_node_path(layer))
    reference = temporary_files.store_unsaved_arrays(arrays)
    sources = {name: {"file": reference, "key": name} for name in arrays}
    params = {"name": path_to_json(path), "layout": "keras", "weights": sources}
    name = NodeNameGenerator(transaction.nodes)(f"{path[-1]}_weights")
    block = node_edits.add_node(transaction, "DefineWeights", params, name=name)
    wiring.connect_to_node(transaction, Wire(str(path[0])), block)
