"""Reproduce the padding masks of the Keras version that saved an imported model.

In a diagram, masks propagate implicitly with their tensors. Keras 3 also serializes them as
operations that feed a `mask` argument. Those are removed wherever the implicit mask is the same.
"""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import compress
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.keras.graph_translator import GraphTranslator
from haibal_gui.importers.keras.normalized_model import KerasTensorRef, iter_leaves
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.merging import MergeBase
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.nodes import Node, Wire, replace

_ExplicitMask = tuple[GraphId, str, str, tuple[Wire, ...]]  # A node's port and its former wires.
# The operations with which Keras's layers propagate masks.
_MASK_OPERATIONS = frozenset(
    {"Any", "All", "LogicalOr", "LogicalAnd", "ExpandDims", "Concatenate", "BroadcastTo"}
    | {"Squeeze", "Reshape", "Cast", "ConvertToTensor"}
)


def has_mask_source(translator: GraphTranslator) -> bool:
    return any(_get_mask_value(node) is not None for _, node in _list_nodes(translator))


def convert_masks(translator: GraphTranslator, major: int, unmasked_types: Container[str]) -> None:
    """Rewrite the nodes so that masks propagate as in Keras version `major`.

    `unmasked_types` are the layer types that neither used nor propagated masks in that version.
    """
    if not has_mask_source(translator):
        if major > 2:
            _attach_explicit_masks(translator)
        return
    if major > 2:
        _disable_masks_with_initial_state(translator)
    explicit_masks, operations = _disconnect_explicit_masks(translator)
    # Early Keras 3 merged masks as Keras 2 did, which its serialized operations reveal.
    rule = "all" if major == 2 or "All" in operations else "any_or_none"
    for graph_id, node in _list_nodes(translator):
        if _is_merge(node):
            _replace_node(
                translator, graph_id, replace(node, params=node.params | {"mask_merge": rule})
            )
    _drop_masks_at_operations(translator, translator.builder.analyze_graphs(), unmasked_types)
    analyses = translator.builder.analyze_graphs()
    for graph_id, node in _list_nodes(translator):
        if _is_merge(node) and not _is_merge_rule_needed(
            rule, _get_input_tensors(analyses, graph_id, node)
        ):
            params = {key: value for key, value in node.params.items() if key != "mask_merge"}
            _replace_node(translator, graph_id, replace(node, params=params))
    for graph_id, name, port, wires in explicit_masks:
        node = translator.builder.nodes[graph_id][name]
        input_tensors = _get_input_tensors(analyses, graph_id, node)
        if all(input_tensors) and not any(tensor and tensor.mask_rank for tensor in input_tensors):
            _replace_node(translator, graph_id, replace(node, inputs=node.inputs | {port: wires}))
    for graph_id in translator.builder.nodes:
        _remove_unused_operations(translator, graph_id)


def _attach_explicit_masks(translator: GraphTranslator) -> None:
    """Replace each mask argument with an AttachMask node, whose mask ends after that layer.

    Keras 3 saves a mask argument for each layer that receives a mask.
    """
    builder, masked_nodes = translator.builder, set[tuple[GraphId, str]]()
    has_masks = any("mask" in node.inputs for _, node in _list_nodes(translator))
    analyses = builder.analyze_graphs() if has_masks else {}
    for graph_id, node in _list_nodes(translator):
        inputs = dict(node.inputs)
        for mask_port, port, wire in _list_mask_arguments(translator, graph_id, node):
            inputs.pop(mask_port, None)
            mask = analyses[graph_id].get_tensor(wire) if graph_id in analyses else None
            if (mask_port, port) == ("mask", "value") and mask and mask.rank == 3:
                inputs["attention_mask"] = (wire,)  # It has a row for each query.
                continue
            name = builder.generate_node_name(graph_id, f"{node.name}_{port}_masked")
            operands = {"input": inputs[port], "mask": (wire,)}
            builder.add_node(graph_id, name, "AttachMask", {}, operands, order=node.order - 0.5)
            inputs[port] = (Wire(name),)
        if inputs != node.inputs:
            _replace_node(translator, graph_id, replace(node, inputs=inputs))
            masked_nodes.add((graph_id, node.name))
    analyses = builder.analyze_graphs() if masked_nodes else {}
    for graph_id, node in _list_nodes(translator):
        if graph_id in analyses and node.type not in ("Output", "AttachMask"):
            wires = tuple(
                w for w in dict.fromkeys(node.list_wires()) if (graph_id, w.node) in masked_nodes
            )
            casts = dict(
                zip(
                    wires,
                    _insert_unmask_casts(builder, analyses[graph_id], node, wires),
                    strict=True,
                )
            )
            inputs = {
                port: tuple(casts.get(w, w) for w in wired) for port, wired in node.inputs.items()
            }
            _replace_node(translator, graph_id, replace(node, inputs=inputs))


def _list_mask_arguments(
    translator: GraphTranslator, graph_id: GraphId, node: Node
) -> list[tuple[str, str, Wire]]:
    """Return the name of each mask argument of `node`, the port that it masks, and its wire."""
    layer = translator.source_layers[graph_id].get(node.name)
    if layer is None or node.type not in LAYER_REGISTRY:
        return []
    ports = [name for name, port in LAYER_REGISTRY[node.type].ports.items() if not port.is_list]
    arguments = [
        (f"{port}_mask", port, wire)
        for port in ports
        for wire in node.inputs.get(f"{port}_mask", ())
    ]
    # A list has a mask or None for each input. The calls of one layer must agree on which.
    patterns = {
        tuple(isinstance(leaf, KerasTensorRef) for leaf in iter_leaves(call.kwargs["mask"]))
        for call in layer.calls
        if call.kwargs.get("mask")
    }
    if len(patterns) == 1:
        masked_ports = list(compress(ports, patterns.pop()))
        if len(masked_ports) == len(wires := node.inputs.get("mask", ())):
            arguments += [("mask", *pair) for pair in zip(masked_ports, wires, strict=True)]
    return [argument for argument in arguments if argument[1] in node.inputs]


def _list_nodes(translator: GraphTranslator) -> list[tuple[GraphId, Node]]:
    return [
        (graph_id, node)
        for graph_id, nodes in translator.builder.nodes.items()
        for node in nodes.values()
    ]


def _replace_node(translator: GraphTranslator, graph_id: GraphId, node: Node) -> None:
    translator.builder.nodes[graph_id][node.name] = node


def _get_operation_name(translator: GraphTranslator, graph_id: GraphId, name: str) -> str:
    layer = translator.source_layers[graph_id].get(name)
    return layer.class_name if layer and layer.origin == "operation" else ""


def _get_mask_value(node: Node) -> object:
    """Return the value that `node` treats as padding, or None if it creates no mask."""
    type_name = node.type
    params: Any = node.params
    while type_name == "TimeDistributed" and isinstance(inner := params.get("layer"), dict):
        type_name, params = inner.get("type", ""), inner.get("params")
        if not isinstance(params, dict):
            return None
    if type_name == "Masking":
        return params.get("mask_value", 0)
    return 0 if type_name == "Embedding" and params.get("mask_zero") else None


def _is_merge(node: Node) -> bool:
    return node.type in LAYER_REGISTRY and issubclass(LAYER_REGISTRY[node.type], MergeBase)


def _get_input_tensors(
    analyses: dict[GraphId, GraphAnalysis], graph_id: GraphId, node: Node
) -> list[TensorSpec | None]:
    return [
        analyses[graph_id].get_tensor(wire) if graph_id in analyses else None
        for _, wire in node.iter_wires()
    ]


def _is_merge_rule_needed(rule: str, input_tensors: list[TensorSpec | None]) -> bool:
    masked_count = sum(bool(tensor and tensor.mask_rank) for tensor in input_tensors)
    return not all(input_tensors) or (
        masked_count > 0 and (rule == "all" or masked_count < len(input_tensors))
    )


def _disable_masks_with_initial_state(translator: GraphTranslator) -> None:
    """Disable masks on layers with `initial_state`: Keras 3 passes one only to single-tensor
    calls.
    """
    for graph_id, node in _list_nodes(translator):
        if node.inputs.get("initial_state") and "mask" not in node.inputs:
            unused = {"use_mask": False}
            wrapped = {
                key: {**layer, "params": {**layer.get("params", {}), **unused}}
                for key in ("layer", "backward_layer")
                if isinstance(layer := node.params.get(key), dict)
            }
            if node.type in LAYER_REGISTRY:
                _replace_node(
                    translator, graph_id, replace(node, params=node.params | (wrapped or unused))
                )


def _disconnect_explicit_masks(translator: GraphTranslator) -> tuple[list[_ExplicitMask], set[str]]:
    """Disconnect explicit masks. Return those connections and the operations that compute them."""
    explicit_masks: list[_ExplicitMask] = []
    operations: set[str] = set()
    for graph_id, nodes in translator.builder.nodes.items():
        derived = _find_mask_operations(translator, graph_id)
        operations |= {_get_operation_name(translator, graph_id, name) for name in derived}
        for node in nodes.values():
            if node.type == "Placeholder":
                continue
            inputs = dict(node.inputs)
            for port in ("mask", "query_mask", "value_mask", "key_mask"):
                if port in inputs and all(wire.node in derived for wire in inputs[port]):
                    wires = inputs.pop(port)
                    if not any(derived[wire.node] for wire in wires):
                        explicit_masks.append((graph_id, node.name, port, wires))
                    nodes[node.name] = replace(node, inputs=inputs)
    return explicit_masks, operations


def _find_mask_operations(translator: GraphTranslator, graph_id: GraphId) -> dict[str, bool]:
    """Map each operation that recomputes a mask to whether an unmasked tensor is merged into it.

    Keras lists operations in topological order.
    """
    nodes = translator.builder.nodes[graph_id].values()
    mask_sources = {
        (n.get_wire("input"), p) for n in nodes if isinstance(p := _get_mask_value(n), int | float)
    }
    derived: dict[str, bool] = {}
    for node in nodes:
        operation, constant = (
            _get_operation_name(translator, graph_id, node.name),
            node.params.get("constant"),
        )
        if node.params.get("operation") == "not_equal" and isinstance(constant, int | float):
            if (node.get_wire("input"), constant) in mask_sources:
                derived[node.name] = False
        elif operation in ("ZerosLike", "OnesLike"):
            derived[node.name] = operation == "OnesLike"
        elif operation in _MASK_OPERATIONS and derived.keys() >= set(node.get_sources()):
            derived[node.name] = any(derived[source] for source in node.get_sources())
    return derived


def _drop_masks_at_operations(
    translator: GraphTranslator,
    analyses: dict[GraphId, GraphAnalysis],
    unmasked_types: Container[str],
) -> None:
    """Insert a Cast, which drops the mask, before each node whose Keras original dropped it."""
    for graph_id, graph_analysis in analyses.items():
        nodes = translator.builder.nodes[graph_id]
        for node in list(nodes.values()):
            outputs = graph_analysis.results[node.name].outputs
            propagates_mask = _get_operation_name(translator, graph_id, node.name) and any(
                t.mask_rank for t in outputs
            )
            if propagates_mask or node.type in unmasked_types:
                input_wires = tuple(dict.fromkeys(wire for _, wire in node.iter_wires()))
                unmasked_wires = dict(
                    zip(
                        input_wires,
                        _insert_unmask_casts(translator.builder, graph_analysis, node, input_wires),
                        strict=True,
                    )
                )
                inputs = {
                    port: tuple(map(unmasked_wires.__getitem__, wires))
                    for port, wires in node.inputs.items()
                }
                nodes[node.name] = replace(node, inputs=inputs)


def _insert_unmask_casts(
    builder: DiagramBuilder, graph_analysis: GraphAnalysis, node: Node, wires: tuple[Wire, ...]
) -> Iterator[Wire]:
    for wire in wires:
        if (tensor := graph_analysis.get_tensor(wire)) and tensor.mask_rank:
            name = builder.generate_node_name(graph_analysis.graph_id, f"{node.name}_unmask")
            params, order = {"dtype": tensor.dtype}, node.order - 0.5
            builder.add_node(
                graph_analysis.graph_id, name, "Cast", params, {"input": (wire,)}, order=order
            )
            wire = Wire(name)
        yield wire


def _remove_unused_operations(translator: GraphTranslator, graph_id: GraphId) -> None:
    nodes = translator.builder.nodes[graph_id]
    uses = Counter(source for node in nodes.values() for source in node.get_sources())
    for node in sorted(nodes.values(), key=lambda node: -node.order):
        if not uses[node.name] and _get_operation_name(translator, graph_id, node.name):
            uses.subtract(nodes.pop(node.name).get_sources())
