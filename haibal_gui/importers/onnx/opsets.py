"""Conversion of operators from opset 7 or later to `OPSET`, one node at a time.

onnx's version converter takes only whole models, so one operator without an adapter would stop the
import. Here a conversion can also use the inferred ranks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from haibal_gui.layers.onnx_op.protos import find_schema

MIN_OPSET = 7
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset in which an operator's attributes became inputs, and those attributes in input order.
_ATTRIBUTE_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
}
_GRID_SAMPLE_MODES = {b"bilinear": "linear", b"bicubic": "cubic"}

# Given a value's name, returns its dtype, its rank and its elements, each None if unknown.
ValueLookup = Callable[[str], tuple[str | None, int | None, list[Any] | None]]


class _NodeConverter:
    """One node under conversion, and the nodes that precede and follow it."""

    def __init__(self, node: NodeProto) -> None:
        self.node = node
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    def pop_attribute(self, name: str, default: Any = None) -> Any:
        for index, attribute in enumerate(self.node.attribute):
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                del self.node.attribute[index]
                return value
        return default

    def set_attributes(self, **values: Any) -> None:
        self.node.attribute.extend(helper.make_attribute(*item) for item in values.items())

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self.node.output[0]}#{len(self.before)}"
        self.before.append(
            helper.make_node(op_type, inputs, [output], self.node.name, **attributes)
        )
        return output

    def add_constant(self, value: Any, dtype: str) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def set_input(self, index: int, value: Any, dtype: str) -> None:
        self.node.input.extend([""] * (index + 1 - len(self.node.input)))
        self.node.input[index] = self.add_constant(value, dtype)


def is_supported(node: NodeProto, version: int) -> bool:
    """Return whether `node` has, in `version`, a meaning that it has in `MIN_OPSET` or later."""
    schema = find_schema(node.op_type, MIN_OPSET, node.domain) if version < MIN_OPSET else None
    return schema is None or schema.since_version <= version


def convert_node(node: NodeProto, version: int, lookup: ValueLookup) -> list[NodeProto]:
    """Return nodes that compute in later opsets what `node` does in `version`. It is modified."""
    converter, op_type = _NodeConverter(node), node.op_type
    if node.domain not in ("", "ai.onnx") or not node.input:
        return [node]
    dtype, rank, _ = lookup(node.input[0])
    changed_version, names = _ATTRIBUTE_INPUTS.get(op_type, (0, ()))
    for index, name in enumerate(names if version < changed_version else (), 1):
        if (value := converter.pop_attribute(name)) is None:
            continue
        if name in ("min", "max", "value"):
            with np.errstate(over="ignore"):
                converter.set_input(index, value, dtype or "float32")
        else:
            is_float = name in ("ratio", "scales")
            value = [value] if name == "k" else value
            converter.set_input(index, value, "float32" if is_float else "int64")
    if op_type == "Split" and version < 18 and not any(node.input[1:]):
        converter.set_attributes(num_outputs=len(node.output))
    elif op_type in ("Softmax", "LogSoftmax", "Hardmax") and version < 13:
        _convert_softmax(converter, rank)
    elif op_type == "Upsample" or (op_type == "Resize" and version < 11):
        _convert_resize(converter, lookup(node.input[-1])[2] or [])
    elif op_type == "Scan" and version < 9 and not node.input[0]:
        _convert_scan(converter)
    elif op_type in _EXPERIMENTAL_CONVERSIONS and version < 10:
        _EXPERIMENTAL_CONVERSIONS[op_type](converter, dtype or "float32")
    elif op_type == "Scatter":
        node.op_type = "ScatterElements"
    elif op_type == "BatchNormalization" and version < 9:
        if converter.pop_attribute("spatial", 1) == 0:
            converter.set_attributes(spatial=0)  # No later form exists, so it is reported.
    elif op_type == "RoiAlign" and version < 16:
        converter.set_attributes(coordinate_transformation_mode="output_half_pixel")
    elif op_type == "GridSample" and version < 20:
        mode = converter.pop_attribute("mode", b"bilinear")
        converter.set_attributes(mode=_GRID_SAMPLE_MODES.get(mode, mode))
    elif op_type == "DFT" and version < 20:
        converter.set_input(2, converter.pop_attribute("axis", 1), "int64")
    return [*converter.before, node, *converter.after]


def _convert_softmax(converter: _NodeConverter, rank: int | None) -> None:
    """Before opset 13, the operator normalizes over `axis` and all later axes together."""
    node, axis = converter.node, converter.pop_attribute("axis", 1)
    if axis == -1 or axis + 1 == rank:
        return
    shape = converter.add_node("Shape", node.input[0])
    node.input[0] = converter.add_node("Flatten", node.input[0], axis=axis)
    output, node.output[0] = node.output[0], f"{node.output[0]}#flat"
    converter.after.append(
        helper.make_node("Reshape", [node.output[0], shape], [output], node.name)
    )


def _convert_scan(converter: _NodeConverter) -> None:
    """In opset 8, every operand has a batch axis, so an outer Scan iterates over that.

    The first input, the sequence lengths, must be omitted: no later form has it.
    """
    node = converter.node
    del node.input[0]
    if directions := converter.pop_attribute("directions"):
        converter.set_attributes(scan_input_directions=directions)
    inputs = [f"{node.output[0]}#input{index}" for index in range(len(node.input))]
    outputs = [f"{node.output[0]}#output{index}" for index in range(len(node.output))]
    inner = NodeProto(op_type="Scan", input=inputs, output=outputs, attribute=node.attribute)
    input_infos, output_infos = (
        [*map(helper.make_empty_tensor_value_info, names)] for names in (inputs, outputs)
    )
    del node.attribute[:]
    converter.set_attributes(
        body=helper.make_graph([inner], "batch", input_infos, output_infos),
        num_scan_inputs=len(inputs),
    )


def _convert_resize(converter: _NodeConverter, scales: list[Any]) -> None:
    """Before opset 11, ONNX Runtime's nearest mode rounds down to enlarge and up to shrink."""
    node, mode = converter.node, converter.pop_attribute("mode", b"nearest")
    attributes = {
        "mode": "linear" if mode == b"bilinear" else mode,
        "coordinate_transformation_mode": "asymmetric",
    }
    x, factors = node.input
    if node.op_type == "Resize" and mode == b"nearest" and min(scales, default=0) < 1:
        one = converter.add_node("Constant", value_float=1.0)
        reductions = converter.add_node("Min", factors, one)
        x = converter.add_node("Resize", x, "", reductions, nearest_mode="ceil", **attributes)
        factors = converter.add_node("Max", factors, one)
    node.op_type, node.input[:] = "Resize", [x, "", factors]
    converter.set_attributes(nearest_mode="floor", **attributes)


def _convert_affine(converter: _NodeConverter, dtype: str) -> None:
    """Convert Affine, or ImageScaler, which has a bias for each channel, to Mul and Add."""
    node, pop_attribute = converter.node, converter.pop_attribute
    if node.op_type == "Affine":
        scale, bias = pop_attribute("alpha", 1), pop_attribute("beta", 0)
    else:
        scale, bias = pop_attribute("scale", 1), np.reshape(pop_attribute("bias", 0), (-1, 1, 1))
    if not np.any(bias):
        node.op_type = "Mul"
        converter.set_input(1, scale, dtype)
        return
    if scale != 1:
        factor = converter.add_constant(scale, dtype)
        node.input[0] = converter.add_node("Mul", node.input[0], factor)
    node.op_type = "Add"
    converter.set_input(1, bias, dtype)


def _convert_crop(converter: _NodeConverter, dtype: str) -> None:
    """Convert Crop to Slice. `scale` is the output size, and overrides `right` and `bottom`."""
    left, top, right, bottom = converter.pop_attribute("border", [0] * 4)
    stops = [-border or np.iinfo(np.int64).max for border in (bottom, right)]
    if sizes := converter.pop_attribute("scale"):
        stops = np.add([top, left], sizes).tolist()
    converter.node.op_type = "Slice"
    for index, values in enumerate(([top, left], stops, [2, 3]), 1):
        converter.set_input(index, values, "int64")


def _convert_scaled_activation(converter: _NodeConverter, dtype: str) -> None:
    """ScaledTanh and ParametricSoftplus compute `alpha * activation(beta * x)`."""
    node = converter.node
    activation = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    beta = converter.add_constant(converter.pop_attribute("beta", 1), dtype)
    node.input[0] = converter.add_node(activation, converter.add_node("Mul", node.input[0], beta))
    node.op_type = "Mul"
    converter.set_input(1, converter.pop_attribute("alpha", 1), dtype)


# ONNX removed these in opset 10. ONNX Runtime runs them only in earlier opsets.
_EXPERIMENTAL_CONVERSIONS = {
    "Affine": _convert_affine,
    "Crop": _convert_crop,
    "ImageScaler": _convert_affine,
    "ParametricSoftplus": _convert_scaled_activation,
    "ScaledTanh": _convert_scaled_activation,
}
