"""Rewrite TimeDistributed around a model, or around several nodes, as TimeDistributed layers."""

from dataclasses import replace

from haibal_gui.importers.keras.normalized_model import (
    NormalizedLayer,
    NormalizedModel,
    PlannedNode,
    iter_leaves,
)

_ELEMENTWISE = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")


def distribute_model(model: NormalizedModel) -> NormalizedModel | None:
    """Return `model` with a time axis after the batch axis, or None if a layer cannot take one."""
    layers = [wrapped for layer in model.layers if (wrapped := _add_time_axis(layer))]
    if len(layers) < len(model.layers):
        return None
    for call in (call for layer in layers for call in layer.calls):
        for ref in call.list_tensors():
            ref.shape = None  # The saved shape lacks the time axis.
    return model._replace(layers=layers)


def get_distributed_layer(layer: NormalizedLayer) -> NormalizedLayer | None:
    """Return the layer that `layer` wraps, or None unless `layer` is Keras's TimeDistributed."""
    inner = layer.config.get("layer")
    is_wrapper = layer.class_name == "TimeDistributed" and layer.origin != "custom"
    return inner if is_wrapper and isinstance(inner, NormalizedLayer) else None


def distribute_nodes(nodes: list[PlannedNode] | None) -> list[PlannedNode] | None:
    """Wrap each of `nodes` in TimeDistributed, or return None if one cannot be wrapped."""
    if not nodes or not all(map(_is_distributable, nodes)):
        return None
    return [
        node._replace(
            type="TimeDistributed", params={"layer": {"type": node.type, "params": node.params}}
        )
        for node in nodes
    ]


def _is_distributable(node: PlannedNode) -> bool:
    # The TimeDistributed node merges time into axis 0, where Keras has only the batch.
    uses_batch_axis = 0 in iter_leaves(node.params.get("axis"))
    return list(node.inputs) == ["input"] and not node.tied_to and not uses_batch_axis


def _add_time_axis(layer: NormalizedLayer) -> NormalizedLayer | None:
    if layer.model:
        inner = distribute_model(layer.model)
        return inner and replace(layer, model=inner, shared_object_id=None)
    if layer.origin == "custom":
        return None
    match layer.class_name, layer.config:
        case "InputLayer", config:
            shape = config.get("batch_shape")
            shape = [*shape[:1], None, *shape[1:]] if isinstance(shape, list) else None
            return replace(layer, config=config | {"batch_shape": shape})
        case "Concatenate", {"axis": int(axis)} if layer.origin != "operation":
            return replace(layer, config=layer.config | {"axis": axis + (axis > 0)})
        case name, _ if name in _ELEMENTWISE and layer.origin != "operation":
            return layer
    if any(len(call.list_tensors()) != 1 for call in layer.calls):
        return None
    return replace(layer, class_name="TimeDistributed", config={"layer": layer}, origin="keras")
