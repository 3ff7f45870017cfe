"""Translate operations between layers (`x + y`, `tf.concat`, `keras.ops.mean`) to nodes."""

from itertools import pairwise
from typing import Any

from haibal_gui.core.snake_case import to_keras_snake_case
from haibal_gui.importers.keras.normalized_model import (
    PREVIOUS_OUTPUT,
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    PlannedNode,
    iter_leaves,
)
from haibal_gui.importers.keras.operators import OPERATOR_ROWS, encode_numbers, translate_operator
from haibal_gui.importers.keras.parameters import convert_settings, is_set
from haibal_gui.layers import LAYER_REGISTRY

_SYNONYMS = {
    "add": ("add_v2", "bias_add"),
    "subtract": ("sub",),
    "multiply": ("mul",),
    "divide": ("truediv", "true_divide", "real_div", "realdiv", "div"),
    "power": ("pow",),
    "floor_divide": ("floordiv", "floor_div"),
    "mod": ("floormod", "floor_mod"),
    "where": ("select_v2",),
    "equal": ("eq",),
    "not_equal": ("ne",),
    "abs": ("absolute",),
    "negative": ("neg",),
    "max": ("amax",),
    "min": ("amin",),
    "matmul": ("mat_mul", "batch_mat_mul_v2"),
    "concatenate": ("concat", "concat_v2"),
    "get_item": ("getitem",),
    "clip": ("clip_by_value",),
    "identity": ("convert_to_tensor", "copy"),
    "transpose_a": ("adj_x",),
    "transpose_b": ("adj_y",),
    "keepdims": ("keep_dims",),
    "other": ("y", "x2", "b", "bias"),
    "input": ("x", "x1", "xs"),
    "key": ("slice_spec",),
    "shape": ("newshape",),
    "axes": ("perm",),
    "count": ("num_or_size_splits", "indices_or_sections"),
    "x_min": ("clip_value_min",),
    "x_max": ("clip_value_max",),
    "negative_slope": ("alpha",),
}
_CANONICAL_NAMES = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms}
# The name of an operation's second argument, where it is not `other`.
_SECOND_ARGUMENT_NAMES = {
    "reshape": "shape",
    "transpose": "axes",
    "get_item": "key",
    "split": "count",
}
# Elsewhere a saved dtype is not an argument.
_DTYPE_OPERATIONS = ("cast", "identity", "prod", "one_hot", "cumsum", "ones_like", "zeros_like")
_MAX_RANK = 64  # As in NumPy.
_AXIS_OPERATIONS = {"expand_dims": "ExpandDims", "squeeze": "Squeeze"}


def _get_choices(type_name: str, param: str) -> tuple[Any, ...]:
    return LAYER_REGISTRY[type_name].params[param].choices


def translate_operation(layer: NormalizedLayer, call: LayerCall) -> list[PlannedNode] | None:
    """Return the nodes for an operation, or None if it or an argument is unsupported."""
    name = to_keras_snake_case(layer.class_name.rpartition(".")[2]).removeprefix("reduce_")
    name = _CANONICAL_NAMES.get(name, name)
    steps, arguments = _translate_by_name(name, layer, call) or (None, {})
    if steps is None or any(map(is_set, arguments.values())):
        return None
    if not all(_is_constant(step.params) for step in steps):
        return None
    return [
        step._replace(params=convert_settings(LAYER_REGISTRY[step.type], step.params))
        for step in steps
    ]


def _translate_by_name(
    name: str, layer: NormalizedLayer, call: LayerCall
) -> tuple[list[PlannedNode], dict[str, Any]] | None:
    """Return the nodes for the operation `name`, and the arguments that they do not cover."""
    arguments, steps = _collect_arguments(name, layer, call), None
    if arguments is not None:
        first = arguments.pop("input", None)
        if name in _get_choices("Arithmetic", "operation"):
            steps = _translate_arithmetic(name, first, arguments)
        elif name == "concatenate":
            steps = _translate_concatenate(first, arguments)
        elif isinstance(first, KerasTensorRef):
            steps = _translate_tensor_operation(name, first, arguments)
        if steps:
            return steps, arguments
    if name not in OPERATOR_ROWS:
        return None
    keywords = _collect_arguments(name, layer, call._replace(args=[])) or {}
    return translate_operator(
        name, call.args, keywords, is_tensorflow=layer.class_name.startswith("tf.")
    )


def _is_constant(value: Any) -> bool:
    return not any(isinstance(leaf, KerasTensorRef) for leaf in iter_leaves(value))


def _collect_arguments(name: str, layer: NormalizedLayer, call: LayerCall) -> dict[str, Any] | None:
    args = call.args
    if layer.class_name == "tf.ConcatV2" and args:
        args = [args[:-1], args[-1]]
    has_axis = name in (*_AXIS_OPERATIONS, "concatenate", *_get_choices("Reduce", "operation"))
    names = ("input", "axis" if has_axis else _SECOND_ARGUMENT_NAMES.get(name, "other"))
    if len(args) > len(names):
        return None
    arguments = {
        _CANONICAL_NAMES.get(key, key): value for key, value in (layer.config | call.kwargs).items()
    }
    for key in (
        "name",
        "constants",
        *(() if name in _DTYPE_OPERATIONS else layer.config.keys() & {"dtype"}),
    ):
        arguments.pop(key, None)
    if isinstance(call.kwargs.get("num_or_size_splits"), list):  # keras.ops passes indexes.
        arguments["sizes"] = arguments.pop("count")
    return arguments | dict(zip(names, args, strict=False))


def _translate_arithmetic(
    name: str, first: Any, arguments: dict[str, Any]
) -> list[PlannedNode] | None:
    second = arguments.pop("other", None)
    if arguments.get("data_format") == "NHWC":
        del arguments["data_format"]
    params: dict[str, Any] = {"operation": name}
    if isinstance(first, KerasTensorRef) and isinstance(second, KerasTensorRef):
        return [PlannedNode("Arithmetic", params, {"input": [first], "other": [second]})]
    if isinstance(second, KerasTensorRef):
        first, second, params["constant_first"] = second, first, True
    if not isinstance(first, KerasTensorRef) or second is None:
        return None
    constant = encode_numbers(second)
    return [PlannedNode("Arithmetic", params | {"constant": constant}, {"input": [first]})]


def _translate_concatenate(tensors: Any, arguments: dict[str, Any]) -> list[PlannedNode] | None:
    axis = arguments.pop("axis", 0)
    if axis is None or not all(isinstance(leaf, KerasTensorRef) for leaf in iter_leaves(tensors)):
        return None
    return [PlannedNode("Concatenate", {"axis": axis}, {"inputs": list(iter_leaves(tensors))})]


def _translate_tensor_operation(
    name: str, tensor: KerasTensorRef, arguments: dict[str, Any]
) -> list[PlannedNode] | None:
    """Return the nodes for the operation `name` on `tensor`, popping the `arguments` used."""

    def step(type_name: str, *argument_names: str, **params: Any) -> list[PlannedNode]:
        params |= {key: arguments.pop(key) for key in argument_names if key in arguments}
        return [PlannedNode(type_name, params, {"input": [tensor]})]

    match name, arguments:
        case "cast" | "identity", {"dtype": str()}:
            return step("Cast", "dtype")
        case "prod", {"dtype": str()}:
            (cast,) = step("Cast", "dtype")
            (product,) = step("Reduce", "axis", "keepdims", operation=name)
            return [
                cast._replace(suffix="_cast"),
                product._replace(inputs={"input": [PREVIOUS_OUTPUT]}),
            ]
        case _ if name in _get_choices("Reduce", "operation"):
            return step("Reduce", "axis", "keepdims", operation=name)
        case _ if name in _get_choices("Math", "function"):
            if arguments.get("decimals") == 0:
                del arguments["decimals"]
            return step("Math", function=name)
        case _ if name in _AXIS_OPERATIONS:
            return step(_AXIS_OPERATIONS[name], "axis")
        case "ones_like" | "zeros_like", _:
            return _plan_filled_like(tensor, int(name == "ones_like"), arguments.pop("dtype", None))
        case "identity", _:
            return step("Identity")
        case "matmul", {"other": KerasTensorRef()}:
            (product,) = step("MatMul", "transpose_a", "transpose_b")
            return [product._replace(inputs=product.inputs | {"other": [arguments.pop("other")]})]
        case "reshape", {"shape": [None, _, *_]}:
            return step("Reshape", target_shape=arguments.pop("shape")[1:])
        case "reshape", {"shape": list(shape)} if None not in shape:
            return step("ReshapeTensor", "shape")
        case "transpose", {"axes": [0, _, *_] as axes} if all(type(a) is int for a in axes):
            return step("Permute", dims=[axis % len(axes) for axis in arguments.pop("axes")[1:]])
        case "split", {"count": int()}:
            return step("Split", "count", axis=arguments.pop("axis", 0))
        case "split", {"count": list(indices)} if sizes := _get_split_sizes(
            tensor, indices, arguments.get("axis", 0)
        ):
            del arguments["count"]
            return step("Split", sizes=sizes, axis=arguments.pop("axis", 0))
        case "split", {"count": list(indices)} if type(arguments.get("axis", 0)) is int:
            del arguments["count"]
            return _plan_split_slices(tensor, indices, arguments.pop("axis", 0))
        case "split", {"sizes": list(sizes)} if -1 not in sizes:
            return step("Split", "sizes", axis=arguments.pop("axis", 0))
        case "get_item", {"key": key} if (index := _format_index(key)) is not None:
            del arguments["key"]
            return step("Slice", index=index)
        case "softmax", _ if arguments.get("axis", -1) is not None:
            return step("Softmax", "axis")
        case "leaky_relu", _:
            return step("LeakyReLU", negative_slope=arguments.pop("negative_slope", 0.2))
        case "elu", _:
            return step("ELU", alpha=arguments.pop("negative_slope", 1.0))
        case "gelu", _:
            return step(
                "Activation", activation="gelu" + "_tanh" * bool(arguments.pop("approximate", 0))
            )
        case _ if name in _get_choices("Activation", "activation"):
            if arguments.get("axis", -1) is None:  # keras.ops then takes all axes.
                return None
            if arguments.get("axis") == -1:
                del arguments["axis"]
            return step("Activation", activation=name)
    return None


def _plan_filled_like(tensor: KerasTensorRef, value: int, dtype: Any) -> list[PlannedNode] | None:
    """Return one node whose output has the shape of `tensor`, and is `value` everywhere."""
    match dtype or tensor.dtype:
        case "bool":
            params = {"operation": "logical_or" if value else "logical_and", "constant": value}
            return [PlannedNode("Arithmetic", params, {"input": [tensor]})]
        case "int32" | "float32" as name:
            values = dict.fromkeys(
                ("input_value", "other_value"), value if name == "int32" else float(value)
            )
            return [PlannedNode("Where", values, {"condition": [tensor]})]
    return None


def _get_split_sizes(tensor: KerasTensorRef, indices: list[Any], axis: Any) -> list[int]:
    """Return the sizes of the parts between `indices`, or [] if the axis size is unknown."""
    try:
        sizes = [stop - start for start, stop in pairwise([0, *indices, tensor.shape[axis]])]
    except (LookupError, TypeError):
        return []
    return sizes if min(sizes) > 0 else []


def _plan_split_slices(
    tensor: KerasTensorRef, indices: list[Any], axis: int
) -> list[PlannedNode] | None:
    """Return a Slice for each part between `indices`. Unlike Split, it needs no axis size."""
    if not all(type(index) is int for index in indices) or abs(axis) > _MAX_RANK:
        return None
    leading, trailing = [slice(None)] * axis if axis >= 0 else [...], [slice(None)] * (-axis - 1)
    return [
        PlannedNode(
            "Slice",
            {"index": _format_index([*leading, slice(*bounds), *trailing])},
            {"input": [tensor]},
            f"_part_{index}" if index else "",
            output_index=index,
        )
        for index, bounds in enumerate(pairwise([None, *indices, None]))
    ]


def _format_index(key: Any) -> str | None:
    """Return `key` in numpy's index notation, or None if it contains a list or a tensor."""
    parts = []
    for item in key if isinstance(key, list) else [key]:
        bounds = [item.start, item.stop, item.step] if isinstance(item, slice) else [item]
        if item is not ... and not all(bound is None or type(bound) is int for bound in bounds):
            return None
        if isinstance(item, slice):
            bound_texts = ["" if bound is None else str(bound) for bound in bounds]
            parts.append(":".join(bound_texts if bound_texts[2] else bound_texts[:2]))
        else:
            parts.append("..." if item is ... else str(item))
    return ", ".join(parts)
