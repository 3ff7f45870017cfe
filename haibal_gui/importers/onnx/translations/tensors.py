"""Operators that create, rearrange, index or reduce tensors."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from haibal_gui.core.sizes.traced import multiply_sizes
from haibal_gui.importers.onnx.constant_folding import get_fill_value
from haibal_gui.importers.onnx.constants import get_literal, to_literal
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    Rewrite,
    get_elements,
    get_operand,
    get_shape,
    get_weight,
    require,
    require_present,
)
from haibal_gui.layers.onnx_op.shape_rules import get_range_bounds, iter_slices

_REDUCTIONS = {f"Reduce{name}": name.lower() for name in ("Max", "Mean", "Min", "Prod", "Sum")}


def _collapse_axes(axes: list[int]) -> int | list[int]:
    return axes[0] if len(axes) == 1 else axes


def _get_scalar(value: Value | None) -> Any:
    return require_present(require_present(value).scalar)


def translate_reshape(rewrite: Rewrite, operator: Operator) -> Value:
    x = get_operand(operator)
    input_shape, shape = get_shape(x), list(get_shape(operator.output))
    requested = get_elements(operator.get_input(1)) if operator.is_onnx("Reshape") else [0, -1]
    keeps_batch = bool(input_shape and shape) and shape[0] == input_shape[0]
    if keeps_batch and len(shape) == 2 < len(input_shape):
        return rewrite.add_layer("Flatten", x)
    start = int(keeps_batch and len(shape) > 1)
    # A size that is left to be inferred follows a change of the model's input.
    symbolic_axes = [a for a in range(start, len(shape)) if not isinstance(shape[a], int)]
    if len(symbolic_axes) == 1 and multiply_sizes(shape) == multiply_sizes(input_shape):
        shape[symbolic_axes[0]] = -1
    elif -1 in requested[start:]:
        shape[requested.index(-1)] = -1
    if start:
        return rewrite.add_layer("Reshape", x, {"target_shape": shape[1:]})
    return rewrite.add_layer("ReshapeTensor", x, {"shape": shape})


def translate_transpose(rewrite: Rewrite, operator: Operator) -> Value:
    x, order = get_operand(operator), operator.attributes.get("perm")
    if order and len(order) > 1 and order[0] == 0:
        return rewrite.add_layer("Permute", x, {"dims": order[1:]})
    return rewrite.add_layer("Transpose", x, {"axes": order})


def translate_squeeze(rewrite: Rewrite, operator: Operator) -> Value:
    axes = operator.get_input(1)
    type_name = "Squeeze" if operator.is_onnx("Squeeze") else "ExpandDims"
    params = {"axis": axes and _collapse_axes(get_elements(axes))}
    return rewrite.add_layer(type_name, get_operand(operator), params)


def translate_concat(rewrite: Rewrite, operator: Operator) -> Value:
    inputs = [value for value in operator.inputs if value and value.element_count != 0]
    params = {"axis": require_present(operator.attributes.get("axis"))}
    return rewrite.add_layer("Concatenate", {"inputs": inputs}, params)


def translate_split(rewrite: Rewrite, operator: Operator) -> Value:
    x, axis = get_operand(operator), operator.attributes.get("axis", 0)
    require(operator.get_input(1) is None or get_elements(operator.inputs[1]))
    sizes = [get_shape(value)[axis] for value in operator.outputs]
    parts = {"count": len(sizes)} if len(set(sizes)) == 1 else {"sizes": sizes}
    return rewrite.add_layer("Split", x, {"axis": axis, **parts})


def _add_slice(rewrite: Rewrite, x: Value, items: dict[int, str]) -> Value:
    """Add a Slice layer, given the index of some axes."""
    index = [items.get(axis, ":") for axis in range(max(items, default=0) + 1)]
    if len(items) == 1 and len(index) == x.rank and len(index) > 2:
        index = ["...", index[-1]]
    return rewrite.add_layer("Slice", x, {"index": ", ".join(index)})


def translate_slice(rewrite: Rewrite, operator: Operator) -> Value:
    items = {}
    for axis, start, stop, step in iter_slices(operator.create_rule_context()):
        # With a negative step, ONNX and numpy clamp a start before the first element differently.
        require(step > 0 or start is None or (isinstance(start, int) and start >= 0))
        bounds = ["" if bound is None else str(bound) for bound in (start, stop)]
        items[axis] = ":".join(bounds if step == 1 else [*bounds, str(step)])
    return _add_slice(rewrite, get_operand(operator), items)


def translate_gather(rewrite: Rewrite, operator: Operator) -> Value:
    x, indices = get_operand(operator, 0), get_operand(operator, 1)
    axis = range(len(get_shape(x)))[operator.attributes.get("axis", 0)]
    if axis == 0 and indices.rank:
        # A quantized table stays an operand, so that it is exported in its own dtype.
        require(not (x.stored and x.rank == 2 and x.dtype in ("int8", "uint8", "float16")))
        with suppress(NoMatchError):
            table = get_weight(x, 2)
            params = {"input_dim": table.shape[0], "output_dim": table.shape[1]}
            return rewrite.add_layer("Embedding", indices, params, {"embeddings": table})
    if indices.rank == 0 and indices.scalar is not None:
        return _add_slice(rewrite, x, {axis: str(indices.scalar)})
    return rewrite.add_layer("Gather", {"input": x, "indices": indices}, {"axis": axis})


def translate_gather_elements(rewrite: Rewrite, operator: Operator) -> Value:
    inputs = {"input": get_operand(operator, 0), "indices": get_operand(operator, 1)}
    return rewrite.add_layer("GatherElements", inputs, {"axis": operator.attributes.get("axis", 0)})


def translate_gather_nd(rewrite: Rewrite, operator: Operator) -> Value:
    """Gather from the merged leading axes of the data, at the row-major index."""
    x, indices = get_operand(operator, 0), get_operand(operator, 1)
    shape, depth = get_shape(x), int(get_shape(indices)[-1])
    require(not operator.attributes.get("batch_dims") and depth <= len(shape))
    merged_index = _add_slice(rewrite, indices, {len(get_shape(indices)) - 1: "0"})

    def add_arithmetic(operation: str, left: Value, right: Value) -> Value:
        return rewrite.add_layer(
            "Arithmetic", {"input": left, "other": right}, {"operation": operation}
        )

    for axis in range(1, depth):
        size = rewrite.add_layer("SizeValue", None, {"size": shape[axis]})
        index = _add_slice(rewrite, indices, {len(get_shape(indices)) - 1: str(axis)})
        offset = add_arithmetic("mod", index, size)  # A negative index counts from the end.
        merged_index = add_arithmetic("add", add_arithmetic("multiply", merged_index, size), offset)
    if depth > 1:
        x = rewrite.add_layer("ReshapeTensor", x, {"shape": [-1, *shape[depth:]]})
    return rewrite.add_layer("Gather", {"input": x, "indices": merged_index})


def translate_reduction(rewrite: Rewrite, operator: Operator) -> Value:
    x, axes_value = get_operand(operator), operator.get_input(1)
    axes = get_elements(axes_value) if axes_value else []
    require(axes or not operator.attributes.get("noop_with_empty_axes"))
    is_norm = operator.is_onnx("ReduceL2")
    params = {
        "operation": "sum" if is_norm else _REDUCTIONS[operator.op_type],
        "axis": _collapse_axes(axes) if axes else None,
        "keepdims": bool(operator.attributes.get("keepdims", 1)),
    }
    if not is_norm:
        return rewrite.add_layer("Reduce", x, params)
    require(x.dtype == "float32")
    squares = rewrite.add_layer("Math", x, {"function": "square"})
    return rewrite.add_layer(
        "Math", rewrite.add_layer("Reduce", squares, params), {"function": "sqrt"}
    )


def translate_arg_extremum(rewrite: Rewrite, operator: Operator) -> Value:
    get_attribute = operator.attributes.get
    require(not get_attribute("select_last_index"))
    params = {"axis": get_attribute("axis", 0), "keepdims": bool(get_attribute("keepdims", 1))}
    return rewrite.add_layer(operator.op_type, get_operand(operator), params)


def translate_top_k(rewrite: Rewrite, operator: Operator) -> Value:
    get_attribute = operator.attributes.get
    require(get_attribute("sorted", 1))
    params = {
        "k": _get_scalar(operator.get_input(1)),
        "axis": get_attribute("axis", -1),
        "largest": bool(get_attribute("largest", 1)),
    }
    return rewrite.add_layer("TopK", get_operand(operator), params)


def translate_range(rewrite: Rewrite, operator: Operator) -> Value:
    start, stop, step = get_range_bounds(operator.create_rule_context())
    params = {"start": start, "stop": stop, "step": step, "dtype": operator.output.dtype}
    return rewrite.add_layer("Range", None, params)


def translate_constant_of_shape(rewrite: Rewrite, operator: Operator) -> Value:
    params = {
        "value": require_present(to_literal(get_fill_value(operator))),
        "shape": get_elements(operator.get_input(0)),
        "dtype": operator.output.dtype,
    }
    return rewrite.add_layer("InlineConstant", None, params)


def translate_expand(rewrite: Rewrite, operator: Operator) -> Value:
    x, shape = get_operand(operator), get_elements(operator.get_input(1))
    if x.stored is None and (number := get_literal(x)) is not None:
        params = {"value": number, "shape": get_shape(operator.output), "dtype": x.dtype}
        return rewrite.add_layer("InlineConstant", None, params)
    return rewrite.add_layer("Expand", x, {"shape": shape})


def translate_tile(rewrite: Rewrite, operator: Operator) -> Value:
    params = {"repeats": get_elements(operator.get_input(1))}
    return rewrite.add_layer("Tile", get_operand(operator), params)


def translate_pad(rewrite: Rewrite, operator: Operator) -> Value:
    x, pads, fill, axes_value = map(operator.get_input, range(4))
    amounts, rank = get_elements(pads), len(get_shape(x))
    axes = get_elements(axes_value) if axes_value else range(rank)
    padding = [[0, 0] for _ in range(rank)]
    for axis, *pair in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        padding[axis] = pair
    while len(padding) > 1 and padding[0] == [0, 0]:
        del padding[0]
    params = {
        "padding": padding,
        "mode": operator.attributes.get("mode"),
        "value": fill and require_present(get_literal(fill)),
    }
    return rewrite.add_layer("Pad", get_operand(operator), params)


def translate_cumulative_sum(rewrite: Rewrite, operator: Operator) -> Value:
    require(not any(operator.attributes.values()))
    params = {"axis": _get_scalar(operator.get_input(1))}
    return rewrite.add_layer("CumSum", get_operand(operator), params)


def translate_einsum(rewrite: Rewrite, operator: Operator) -> Value:
    inputs = [*map(require_present, operator.inputs)]
    return rewrite.add_layer("Einsum", {"inputs": inputs}, operator.attributes)


def translate_trilu(rewrite: Rewrite, operator: Operator) -> Value:
    diagonal = operator.get_input(1)
    params = {
        "upper": bool(operator.attributes.get("upper", 1)),
        "diagonal": diagonal and _get_scalar(diagonal),
    }
    return rewrite.add_layer("Triangular", get_operand(operator), params)


TRANSLATIONS: dict[str, Callable[[Rewrite, Operator], Value]] = {
    **dict.fromkeys([*_REDUCTIONS, "ReduceL2"], translate_reduction),
    "ArgMax": translate_arg_extremum,
    "ArgMin": translate_arg_extremum,
    "Concat": translate_concat,
    "ConstantOfShape": translate_constant_of_shape,
    "CumSum": translate_cumulative_sum,
    "Einsum": translate_einsum,
    "Expand": translate_expand,
    "Flatten": translate_reshape,
    "Gather": translate_gather,
    "GatherElements": translate_gather_elements,
    "GatherND": translate_gather_nd,
    "Pad": translate_pad,
    "Range": translate_range,
    "Reshape": translate_reshape,
    "Slice": translate_slice,
    "Split": translate_split,
    "Squeeze": translate_squeeze,
    "Tile": translate_tile,
    "TopK": translate_top_k,
    "Transpose": translate_transpose,
    "Trilu": translate_trilu,
    "Unsqueeze": translate_squeeze,
}
