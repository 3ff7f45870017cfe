"""Translate one call of a Keras layer to nodes, using the layer's declared ports and parameters."""

from typing import Any

from haibal_gui.core.layer.base import Layer
from haibal_gui.importers.keras.normalized_model import (
    PREVIOUS_OUTPUT,
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    NormalizedModel,
    PlannedNode,
    encode_value,
    find_tensors,
    iter_leaves,
)
from haibal_gui.importers.keras.operations import translate_operation
from haibal_gui.importers.keras.parameters import convert_settings, has_integer_dtype, is_set
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.bases import TrainableLayer

_FIRST_ARGUMENTS = ("inputs", "sequences", "x")


def translate_call(layer: NormalizedLayer, call: LayerCall) -> list[PlannedNode] | None:
    """Return the nodes for `call`, or None if it needs a Placeholder."""
    if layer.origin == "operation":
        return translate_operation(layer, call)
    layer_class = find_layer_class(layer)
    if layer_class is None:
        return _translate_application_layer(layer, call)
    ports = {name: port.is_list for name, port in layer_class.ports.items()}
    inputs, options = bind_arguments(ports, call)
    if layer.origin == "unstated" and any(
        port.minimum and name not in inputs for name, port in layer_class.ports.items()
    ):
        return None
    settings = layer.config | options
    activation_steps = _extract_activation(layer_class, settings)
    params = convert_layer_settings(layer_class, settings)
    if params is None:
        return None
    return [
        *_apply_integer_autocast(PlannedNode(layer_class.type_name, params, inputs), settings),
        *activation_steps,
    ]


def _apply_integer_autocast(step: PlannedNode, settings: dict[str, Any]) -> list[PlannedNode]:
    """Keras 3 casts a layer's floating-point inputs to its dtype, even to an integer one."""
    tensors = find_tensors(list(step.inputs.values()))
    has_float_input = any("float" in str(tensor.dtype or "float32") for tensor in tensors)
    autocast = settings.get("autocast", step.type != "Embedding")
    if not (autocast and has_float_input and has_integer_dtype(settings)):
        return [step]
    dtype = {"dtype": settings["dtype"]}
    if len(tensors) > 1 or not LAYER_REGISTRY[step.type].keeps_dtype:
        return [step._replace(params=step.params | dtype)]  # Reported as an unknown parameter.
    cast = PlannedNode("Cast", dtype, {"input": tensors})
    if step.type == "Identity":
        return [cast]
    inputs = {port: [PREVIOUS_OUTPUT] for port in step.inputs}
    return [cast._replace(suffix="_cast"), step._replace(inputs=inputs)]


def find_layer_class(layer: NormalizedLayer) -> type[Layer] | None:
    """Return the registered class for `layer`, or None if it is custom or unsupported."""
    layer_class = LAYER_REGISTRY.get(layer.class_name)
    if layer.origin == "generated":
        return layer_class
    if layer_class is None or not layer_class.is_keras_layer:
        return None
    if layer.origin == "unstated":
        return layer_class if _has_keras_settings(layer_class, layer.config) else None
    return layer_class if layer.origin == "keras" else None


def _has_keras_settings(layer_class: type[Layer], config: dict[str, Any]) -> bool:
    """Return whether `config` has the settings that Keras always saves for `layer_class`.

    A custom layer with the same class name normally lacks them.
    """
    essential = {name for name, param in layer_class.params.items() if not param.is_advanced}
    essential -= {"data_format", "keepdims"}  # Early Keras 2 had layers without these.
    required = {*layer_class.required_params, *essential & {"axis", "use_scale"}}
    return config.keys() >= required and bool(not essential or essential & config.keys())


def convert_layer_settings(
    layer_class: type[Layer], settings: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the node parameters for `settings`, or None if a wrapped layer is unsupported."""
    wrapped: dict[str, Any] = {}
    for key in ("layer", "backward_layer"):
        if key in layer_class.params and isinstance(inner := settings.get(key), NormalizedLayer):
            inner_class = find_layer_class(inner)
            params = convert_layer_settings(inner_class, inner.config) if inner_class else None
            if params is None:
                return None
            if "backward_layer" in layer_class.params:
                params.pop("zero_output_for_mask", None)  # The wrapper decides that.
            wrapped[key] = {"type": inner.class_name, "params": params}
    other_params = convert_settings(
        layer_class, {key: value for key, value in settings.items() if key not in wrapped}
    )
    if forward := wrapped.get("layer"):
        reverse = {"type": forward["type"], "params": {**forward["params"], "go_backwards": True}}
        if wrapped.get("backward_layer") == reverse:
            del wrapped["backward_layer"]
        elif "backward_layer" in layer_class.params and forward == reverse:
            # Keras 2 omits the backward layer, which then reads the first step first.
            del reverse["params"]["go_backwards"]
            wrapped.setdefault("backward_layer", reverse)
    return wrapped | other_params


def order_dict_argument(model: NormalizedModel, call: LayerCall) -> LayerCall:
    """Replace a dict of tensors with a list in the order of the nested model's inputs."""
    keys = model.input_keys or [tensor.layer for tensor in model.inputs]
    kwargs = dict(call.kwargs)
    tensors, *other_args = call.args or [kwargs.pop("inputs", None)]
    if isinstance(tensors, dict) and tensors.keys() >= set(keys):
        return LayerCall([[tensors[key] for key in keys], *other_args], kwargs)
    return call


def bind_arguments(
    ports: dict[str, bool], call: LayerCall
) -> tuple[dict[str, list[KerasTensorRef]], dict[str, Any]]:
    """Return the tensors of `call` by port, and its other arguments.

    `ports` maps each port to whether it is variadic. Surplus tensors and constant arguments are
    kept, so that the analysis reports them.
    """
    inputs: dict[str, list[KerasTensorRef]] = {}
    options: dict[str, Any] = {}
    names, port_index = list(ports) or ["input"], 0
    first = [call.kwargs[key] for key in _FIRST_ARGUMENTS if key in call.kwargs]
    for position, leaf in enumerate(iter_leaves([*first, *call.args])):
        if isinstance(leaf, KerasTensorRef):
            inputs.setdefault(names[port_index], []).append(leaf)
        elif is_set(leaf):
            options.setdefault("constant_arguments", {})[str(position)] = encode_value(leaf)
        if not ports.get(names[port_index]) and port_index + 1 < len(names):
            port_index += 1
    for key, value in call.kwargs.items():
        if key in _FIRST_ARGUMENTS:
            continue
        if tensors := find_tensors(value):
            inputs[key] = tensors
        elif any(map(is_set, iter_leaves(value))):
            options[key] = value
    return inputs, options


def _extract_activation(layer_class: type[Layer], settings: dict[str, Any]) -> list[PlannedNode]:
    """Move an activation that is a layer, as in `activation=LeakyReLU()`, to a node of its own."""
    layer = settings.get("activation")
    if not isinstance(layer, NormalizedLayer) or layer_class.category == "Recurrent":
        return []
    activation_class = find_layer_class(layer)
    if (
        activation_class is None
        or activation_class.category != "Activation"
        or issubclass(activation_class, TrainableLayer)
    ):
        return []
    settings["activation"] = "linear"
    params = convert_settings(activation_class, layer.config)
    return [
        PlannedNode(activation_class.type_name, params, {"input": [PREVIOUS_OUTPUT]}, "_activation")
    ]


def _translate_application_layer(
    layer: NormalizedLayer, call: LayerCall
) -> list[PlannedNode] | None:
    """Return the nodes for a layer that `keras.applications` defines, or None for any other."""
    if layer.origin == "custom" or is_set(call.kwargs.get("training")):
        return None
    settings = {k: v for k, v in layer.config.items() if k not in ("name", "trainable", "dtype")}
    match layer.class_name, call.list_tensors(), settings:
        case "LayerScale", [x], {"init_values": float(start), "projection_dim": int(width)}:
            params = {
                "equation": "...c,c->...c",
                "output_shape": [width],
                "kernel_initializer": {"class_name": "Constant", "config": {"value": start}},
            }
            return [PlannedNode("EinsumDense", params, {"input": [x]})]
        case "StochasticDepth", [x], {"drop_path_rate": float(rate)} if layer.origin == "keras":
            return [
                PlannedNode(
                    "Dropout", {"rate": rate, "noise_shape": [None, 1, 1, 1]}, {"input": [x]}
                )
            ]
        case "CustomScaleLayer", [x, branch], {"scale": float(scale), **other_params} if (
            not other_params
        ):
            scaled = {"operation": "multiply", "constant": scale}
            return [
                PlannedNode("Arithmetic", scaled, {"input": [branch]}, "_scale"),
                PlannedNode("Add", {}, {"inputs": [x, PREVIOUS_OUTPUT]}),
            ]
    return None
