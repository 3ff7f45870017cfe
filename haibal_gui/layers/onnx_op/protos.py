"""Conversion of operators, attributes and types between plain values and ONNX messages."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, defs, helper

from haibal_gui.core.lowering.onnx_operator import OperatorSpec

_CONTAINER_TYPES = ("sequence", "optional")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
OPAQUE_DTYPE = "opaque"  # A map or a sparse tensor.


@cache
def find_schema(op_type: str, version: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, version, domain)
    except (defs.SchemaError, TypeError):
        return None


@cache
def get_element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@cache
def get_dtype_name(element_type: int) -> str | None:
    is_known = element_type in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element_type).name if is_known else None


def decode_dtype(type_proto: TypeProto) -> str | None:
    """Return numpy's name for a tensor type, and a name such as "sequence float32" for others."""
    kind = str(type_proto.WhichOneof("value")).removesuffix("_type")
    if kind in _CONTAINER_TYPES:
        element_dtype = decode_dtype(getattr(type_proto, f"{kind}_type").elem_type)
        return element_dtype and f"{kind} {element_dtype}"
    if kind in ("tensor", "None"):
        return get_dtype_name(type_proto.tensor_type.elem_type)
    return OPAQUE_DTYPE


def encode_type(dtype: str, shape: Sequence[int | str] | None) -> TypeProto:
    """The inverse of `decode_dtype`. Only a tensor has a `shape`."""
    kind, _, element_dtype = dtype.partition(" ")
    type_proto = TypeProto()
    if element_dtype:
        getattr(type_proto, f"{kind}_type").elem_type.CopyFrom(encode_type(element_dtype, None))
    elif dtype != OPAQUE_DTYPE:
        type_proto = helper.make_tensor_type_proto(get_element_type(dtype), shape)
    return type_proto


def shorten_float32(value: float) -> float:
    """Return the shortest decimal that gives the same float32, such as 1e-05."""
    shortest = float(str(np.float32(value)))
    # That of the largest float32 is slightly larger, and PyTorch rejects it as an overflow.
    return shortest if abs(shortest) <= _FLOAT32_MAX else float(value)


def decode_attribute(attribute: AttributeProto) -> Any:
    """Return the JSON value of `attribute`."""
    value = helper.get_attribute_value(attribute)
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, float) and math.isfinite(item) for item in items):
        items = [*map(shorten_float32, items)]
    elif items and all(isinstance(item, bytes) and item.isascii() for item in items):
        items = [item.decode() for item in items]
    elif not items or not all(isinstance(item, int) for item in items):
        return {"proto": MessageToDict(attribute)}
    return items if isinstance(value, list) else items[0]


def encode_attribute(name: str, value: Any, schema: defs.OpSchema | None = None) -> AttributeProto:
    """The inverse of `decode_attribute`. Raise ValueError if `value` is malformed."""
    declaration = schema.attributes.get(name) if schema else None
    try:
        if isinstance(value, dict):
            attribute = AttributeProto()
            ParseDict(value["proto"], attribute)
            attribute.name = name
            return attribute
        if declaration and declaration.type == defs.OpSchema.AttrType.FLOAT:
            value = float(value)
        elif declaration and declaration.type == defs.OpSchema.AttrType.FLOATS:
            value = [*map(float, value)]
        return helper.make_attribute(name, value)
    except (ParseError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The attribute {name:.60} cannot be {value!s:.60}.") from error


def build_node(spec: OperatorSpec, operands: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    """Return the node of `spec`. Its subgraphs' own values are renamed after `outputs[0]`."""
    input_count = len(operands) - len(spec.captures)
    node = NodeProto(
        op_type=spec.op_type,
        domain=spec.domain,
        name=outputs[0],
        input=operands[:input_count],
        output=outputs,
    )
    schema = find_schema(spec.op_type, spec.version, spec.domain)
    node.attribute.extend(encode_attribute(*item, schema) for item in spec.attributes.items())
    outer_names = {"": "", **dict(zip(spec.captures, operands[input_count:], strict=True))}
    for graph in iter_subgraphs(node):
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = outer_names.get(value.name, f"{outputs[0]}/{value.name}")
        for inner in graph.node:
            for names in (inner.input, inner.output):
                names[:] = [outer_names.get(name, f"{outputs[0]}/{name}") for name in names]
    return node


def iter_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the subgraphs of `node` at any depth, each before those inside it."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
            for inner in attribute.g.node:
                yield from iter_subgraphs(inner)
