"""Translate the helper layers of this program's Keras code, in resources/code, back to nodes.

A helper that has a layer's type name and parameter names needs no entry here.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from haibal_gui.importers.keras.calls import translate_call
from haibal_gui.importers.keras.normalized_model import (
    PREVIOUS_OUTPUT,
    SECOND_PREVIOUS_OUTPUT,
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    PlannedNode,
    iter_leaves,
)
from haibal_gui.importers.keras.operations import translate_operation
from haibal_gui.importers.keras.parameters import convert_settings
from haibal_gui.layers import LAYER_REGISTRY

# The type of each helper that has another name, and the parameters that the helper implies.
_HELPER_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "SinusoidEmbedding": ("PositionEmbedding", {"kind": "sinusoid", "max_length": 512}),
    "UnevenAttention": ("MultiHeadAttention", {}),
    "Keras2Attention": ("MultiHeadAttention", {"zero_blind_queries": False}),
    "CrossGroupQueryAttention": ("GroupQueryAttention", {}),
}
# For each helper function: its type, and the parameters that its positional arguments set.
_FUNCTION_TYPES = {
    "adaptive_pool": ("Adaptive{kind}Pooling{rank}D", "output_size"),
    "ceil_pool": ("{kind}Pooling{rank}D", "pool_size strides padding"),
    "pixel_shuffle": ("PixelShuffle", "factor"),
    "pixel_unshuffle": ("PixelUnshuffle", "factor"),
    "resize_image": ("Resizing", "size"),
    "upsample_bicubic": ("UpSampling2D", "size"),
    "pad_axes": ("Pad", "padding"),
    "inline_constant": ("InlineConstant", "value shape"),
    "array": ("SizeValue", "size"),
    "arange": ("Range", "start stop step"),
}


def translate_generated_call(
    layer: NormalizedLayer, call: LayerCall, input_shapes: Mapping[str, Any]
) -> list[PlannedNode] | None:
    """Return the nodes for `call`, or None. `input_shapes` has the shape of each Input node."""
    tensors = call.list_tensors()
    first_input = {"input": tensors[:1]}
    match layer.class_name, layer.config:
        case "FunctionLayer", {
            "function": str(),
            "arguments": list(),
            "options": dict(),
            "sizes": dict(),
        }:
            return _translate_function(layer, tensors, input_shapes)
        case "Shaped" | "Ignore", _:
            return [PlannedNode("Identity", {}, first_input)]
        case "Padding", {"amounts": list(amounts), **settings}:
            params = {"padding": [[amount, amount] for amount in amounts]}
            return [
                PlannedNode(
                    "Pad",
                    params | ({"value": "-inf"} if settings.get("lowest") else {}),
                    first_input,
                )
            ]
        case "CausalMask", _ if len(tensors) == 2:
            return _plan_causal_mask(*tensors)
        case "TiedDense", {
            "embedding": {"config": {"name": str(owner), "input_dim": units}},
            **settings,
        }:
            params = convert_settings(LAYER_REGISTRY["Dense"], {"units": units, **settings})
            return [PlannedNode("Dense", params, first_input, tied_to=owner)]
    type_name, implied = _HELPER_TYPES.get(layer.class_name, (layer.class_name, {}))
    if type_name not in LAYER_REGISTRY:
        return None
    if not LAYER_REGISTRY[type_name].ports:  # The input only connects the layer to the model.
        return [
            PlannedNode(type_name, convert_settings(LAYER_REGISTRY[type_name], layer.config), {})
        ]
    return translate_call(replace(layer, class_name=type_name, config=implied | layer.config), call)


def _plan_causal_mask(query: KerasTensorRef, value: KerasTensorRef) -> list[PlannedNode]:
    """Return nodes that compute a lower triangle of `[1, query time, value time]`."""
    previous = {"input": [PREVIOUS_OUTPUT]}
    operands = {"input": [SECOND_PREVIOUS_OUTPUT], "other": [PREVIOUS_OUTPUT]}
    return [
        PlannedNode("Slice", {"index": ":1, :, :1"}, {"input": [query]}, "_rows"),
        PlannedNode("Slice", {"index": ":1, None, :, 0"}, {"input": [value]}, "_columns"),
        PlannedNode("Arithmetic", {"operation": "equal"}, operands, "_grid"),
        PlannedNode("Arithmetic", {"operation": "logical_or", "constant": 1}, previous, "_ones"),
        PlannedNode("Triangular", {}, previous),
    ]


def _translate_function(
    layer: NormalizedLayer, tensors: list[KerasTensorRef], input_shapes: Mapping[str, Any]
) -> list[PlannedNode] | None:
    function, options = layer.config["function"], layer.config["options"]
    try:
        sizes = {
            name: str(input_shapes[tensors[index].layer][axis])
            for name, (index, axis) in layer.config["sizes"].items()
        }
    except (LookupError, TypeError, ValueError):  # The size is not read from a model input.
        return None
    arguments = _substitute_sizes(layer.config["arguments"], sizes)
    if function not in _FUNCTION_TYPES:
        operation = replace(layer, class_name=function, config={})
        return translate_operation(operation, LayerCall([*tensors[:1], *arguments], options))
    type_pattern, names = _FUNCTION_TYPES[function]
    settings = dict(zip(names.split(), arguments, strict=False)) | options
    kind = "Max" if settings.pop("is_max", False) else "Average"
    rank = len(list(iter_leaves(arguments[:1])))
    match function, arguments:
        case "arange", [_]:
            settings["stop"] = settings.pop("start")
        case "ceil_pool", _:
            settings["ceil_mode"] = True
        case "upsample_bicubic", _:
            settings["interpolation"] = "bicubic_pytorch"
        case "resize_image", [[_, _]]:
            settings["height"], settings["width"] = settings.pop("size")
    layer_class = LAYER_REGISTRY.get(type_pattern.format(kind=kind, rank=rank))
    if layer_class is None:
        return None
    inputs = {"input": tensors[:1]} if layer_class.ports else {}
    return [PlannedNode(layer_class.type_name, convert_settings(layer_class, settings), inputs)]


def _substitute_sizes(value: Any, sizes: Mapping[str, str]) -> Any:
    """Replace the names in the size expressions of `value` with the imported model's symbols."""
    if isinstance(value, list):
        return [_substitute_sizes(item, sizes) for item in value]
    if isinstance(value, str):
        return re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), value)
    return value
