"""Translate `keras.ops` and `tf` operations to the general operators, from one table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from haibal_gui.importers.keras.normalized_model import (
    PREVIOUS_OUTPUT,
    SECOND_PREVIOUS_OUTPUT,
    KerasTensorRef,
    PlannedNode,
    find_tensors,
    iter_leaves,
)
from haibal_gui.layers import LAYER_REGISTRY


class OperatorRow(NamedTuple):
    """How one operation maps to a layer type."""

    type: str
    positional: str  # The ports and parameters that the positional arguments set.
    keywords: Mapping[str, str] = {}  # Argument names that differ from those ports and parameters.
    defaults: Mapping[str, Any] = {}  # The operation's defaults, where the layer's differ.
    neutral: Mapping[str, Any] = {}  # Unsupported arguments, and the value that has no effect.


_INDEX_DTYPE = {"dtype": "int32"}
OPERATOR_ROWS = {
    "transpose": OperatorRow("Transpose", "input axes"),
    "take": OperatorRow("Gather", "input indices axis"),
    "gather": OperatorRow(
        "Gather",
        "input indices validate_indices axis",
        defaults={"axis": 0},
        neutral={"batch_dims": 0},
    ),
    "gather_v2": OperatorRow("Gather", "input indices axis", neutral={"batch_dims": {"i": "0"}}),
    "take_along_axis": OperatorRow("GatherElements", "input indices axis"),
    "where": OperatorRow("Where", "condition input other"),
    "top_k": OperatorRow(
        "TopK",
        "input k sorted",
        {"index_type": "dtype"},
        {"k": 1, **_INDEX_DTYPE},
        {"sorted": True},
    ),
    "argmax": OperatorRow("ArgMax", "input axis", {"output_type": "dtype"}, _INDEX_DTYPE),
    "argmin": OperatorRow("ArgMin", "input axis", {"output_type": "dtype"}, _INDEX_DTYPE),
    "broadcast_to": OperatorRow("Expand", "input shape"),
    "tile": OperatorRow("Tile", "input repeats", {"multiples": "repeats"}),
    "stack": OperatorRow("Stack", "inputs axis", {"input": "inputs"}),
    "pad": OperatorRow(
        "Pad",
        "input padding mode value",
        {"pad_width": "padding", "paddings": "padding", "constant_values": "value"},
    ),
    "roll": OperatorRow("Roll", "input shift axis"),
    "flip": OperatorRow("Flip", "input axis"),
    "reverse": OperatorRow("Flip", "input axis"),
    "cumsum": OperatorRow("CumSum", "input axis"),
    "one_hot": OperatorRow("OneHot", "input num_classes", {"depth": "num_classes"}, {"axis": -1}),
    "einsum": OperatorRow("Einsum", "inputs", {"subscripts": "equation"}),
    "clip": OperatorRow(
        "Clip", "input min_value max_value", {"x_min": "min_value", "x_max": "max_value"}
    ),
    "tril": OperatorRow("Triangular", "input diagonal", {"k": "diagonal"}),
    "triu": OperatorRow("Triangular", "input diagonal", {"k": "diagonal"}, {"upper": True}),
    "swapaxes": OperatorRow("Transpose", "input axis1 axis2"),
    "moveaxis": OperatorRow("Transpose", "input source destination"),
    "repeat": OperatorRow("Tile", "input repeats axis"),
}
_TENSORFLOW_DEFAULTS: dict[str, dict[str, Any]] = {
    "argmax": {"axis": 0, "dtype": "int64"},
    "argmin": {"axis": 0, "dtype": "int64"},
    "cumsum": {"axis": 0},
    "stack": {"axis": 0},
}


def translate_operator(
    name: str, args: list[Any], keywords: dict[str, Any], *, is_tensorflow: bool
) -> tuple[list[PlannedNode], dict[str, Any]] | None:
    """Return the nodes for the operation `name`, and the arguments that they do not cover."""
    row = OPERATOR_ROWS[name]
    if name == "einsum":
        equations = [item for item in iter_leaves(args) if isinstance(item, str)]
        keywords = keywords | dict(zip(["equation"], equations, strict=False))
        args = [[item for item in iter_leaves(args) if not isinstance(item, str)]]
    if len(args) > len(row.positional.split()):
        return None
    given = {row.keywords.get(key, key): value for key, value in keywords.items()}
    given |= dict(zip(row.positional.split(), args, strict=False))
    arguments = dict(row.defaults) | (_TENSORFLOW_DEFAULTS.get(name, {}) if is_tensorflow else {})
    arguments |= {
        key: value
        for key, value in given.items()
        if value is not None and value != row.neutral.get(key)
    }
    layer_class = LAYER_REGISTRY[row.type]
    # Without an axis, these operations flatten their input.
    if (
        "axis" in layer_class.params and "axis" not in arguments and name not in ("top_k", "stack")
    ) or not _convert_arguments(name, arguments):
        return None
    steps, inputs = list[PlannedNode](), dict[str, list[KerasTensorRef]]()
    for port_name, port in layer_class.ports.items():
        value = arguments.pop(port_name, None)
        if tensors := find_tensors(value):
            if tensors != (list(iter_leaves(value)) if port.is_list else [value]):
                return None
            inputs[port_name] = tensors
        elif value is None or port.is_list or len(steps) == 2:
            return None
        elif f"{port_name}_value" in layer_class.params and not isinstance(value, list):
            arguments[f"{port_name}_value"] = value
        else:
            inputs |= {
                key: [SECOND_PREVIOUS_OUTPUT] for key in inputs if inputs[key] == [PREVIOUS_OUTPUT]
            }
            inputs[port_name] = [PREVIOUS_OUTPUT]
            steps.append(
                PlannedNode("InlineConstant", {"value": encode_numbers(value)}, {}, f"_{port_name}")
            )
    params = {key: arguments.pop(key) for key in layer_class.params if key in arguments}
    params |= {key: encode_numbers(params[key]) for key in params if key.endswith("value")}
    return [*steps, PlannedNode(row.type, params, inputs)], arguments


def _convert_arguments(name: str, arguments: dict[str, Any]) -> bool:
    """Rewrite the `arguments` that differ in more than their name. Return False if unsupported."""
    shape = getattr(arguments.get("input"), "shape", None)
    order = list(range(len(shape))) if isinstance(shape, list) else []
    match name, arguments:
        case "swapaxes", {"axis1": int(a), "axis2": int(b)} if _has_axes(order, a, b):
            del arguments["axis1"], arguments["axis2"]
            order[a], order[b] = order[b], order[a]
            arguments["axes"] = order
        case "moveaxis", {"source": int(a), "destination": int(b)} if _has_axes(order, a, b):
            del arguments["source"], arguments["destination"]
            order.insert(b % len(order), order.pop(a))
            arguments["axes"] = order
        case "repeat", {"axis": int(axis), "repeats": int() | str() as count} if _has_axes(
            order, axis
        ):
            del arguments["axis"]
            arguments["repeats"] = [count, *[1] * len(order[axis:][1:])]
            return bool(shape and shape[axis] == 1)  # Only then is repeating the same as tiling.
        case "swapaxes" | "moveaxis" | "repeat", _:
            return False
        case "broadcast_to", {"shape": list(sizes)}:
            arguments["shape"] = [-1 if size is None else size for size in sizes]
        case "pad", {"padding": list(pairs)}:
            arguments["padding"] = pairs * len(order) if len(pairs) == 1 and order else pairs
            arguments["mode"] = str(arguments.get("mode", "constant")).lower()
            return arguments["mode"] in LAYER_REGISTRY["Pad"].params["mode"].choices
    return True


def _has_axes(order: list[int], *axes: int) -> bool:
    return all(-len(order) <= axis < len(order) for axis in axes)


def encode_numbers(value: Any) -> Any:
    """Return `value` with booleans as integers, and infinities as the strings "inf" and "-inf"."""
    if isinstance(value, list):
        return [encode_numbers(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return int(value) if isinstance(value, bool) else value
