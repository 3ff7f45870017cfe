"""Reader for ONNX files. It parses the graph, and leaves the data of large tensors in the file."""

import math
import mmap
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from haibal_gui.core.errors import FileError
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.serialization.arrays.array_file import (
    Array,
    LazyArray,
    Shape,
    create_corruption_error,
    create_validated_entry,
    read_raw_array,
    translate_read_errors,
)

# A message up to this length is parsed with its data.
MAX_EAGER_BYTES = 8192
_LENGTH_DELIMITED = 2
_FIXED_LENGTHS = {1: 8, 5: 4}  # By wire type.
# For each message type, the fields that can lead to a tensor, by field number.
_NESTED_MESSAGES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# raw_data, and the packed float_data and double_data, are all little-endian arrays.
_DATA_FIELDS = (4, 9, 10)
_OWN_FILE = ""  # The `location` of data that is in the model file itself.


def read_onnx_model(path: Path) -> tuple[ModelProto, dict[str, LazyArray]]:
    """Return the model, and its initializers and constants by key.

    Each of those tensors has its key in `doc_string`, and a large one has no data.
    """
    with translate_read_errors(path):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            content = _strip_tensor_data(data, 0, len(data), "model")
        try:
            model = ModelProto.FromString(content)
        except DecodeError as error:
            raise create_corruption_error(path, "it is not a valid ONNX message") from error
        if not model.HasField("graph") or not model.opset_import:
            raise create_corruption_error(path, "it ends before its graph or its operator sets")
        arrays, keys = {}, UniqueNameGenerator(first_index=2, separator="#")
        data_sizes = {path: path.stat().st_size}
        function_nodes = [node for function in model.functions for node in function.node]
        for name, tensor in (*_iter_tensors(model.graph), *_iter_node_tensors(function_nodes)):
            tensor.doc_string = key = keys.generate_name(name)
            arrays[key] = _create_lazy_array(path, key, tensor, data_sizes)
        return model, arrays


def _read_varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    """Return the varint at `position`, and the position after it."""
    value = 0
    for index in range(position, min(end, position + 10)):
        value |= (data[index] & 0x7F) << 7 * (index - position)
        if data[index] < 0x80:
            return value, index + 1
    raise EOFError("it is truncated")


def encode_field_header(number: int, length: int) -> bytes:
    """Return the tag and the length that start a length-delimited protobuf field."""
    header = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)


def _strip_tensor_data(data: mmap.mmap, position: int, end: int, message_type: str) -> bytes:
    """Return the message from `position` to `end`, with large tensor data made external.

    Protobuf has no lazy parser, and would read and copy every weight.
    """
    chunks, copy_start = [], position
    while position < end:
        field_start = position
        tag, position = _read_varint(data, position, end)
        number, wire_type, length = tag >> 3, tag & 7, 0
        if wire_type == 0:
            _, position = _read_varint(data, position, end)
        elif wire_type == _LENGTH_DELIMITED:
            length, position = _read_varint(data, position, end)
        elif wire_type in _FIXED_LENGTHS:
            length = _FIXED_LENGTHS[wire_type]
        else:
            raise ValueError("it is not a valid ONNX message")
        start, position = position, position + length
        if position > end:
            raise EOFError("it is truncated")
        if length <= MAX_EAGER_BYTES:
            continue
        if nested_type := _NESTED_MESSAGES[message_type].get(number):
            content = _strip_tensor_data(data, start, position, nested_type)
            replacement = encode_field_header(number, len(content)) + content
        elif message_type == "tensor" and number in _DATA_FIELDS:
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in ("location", _OWN_FILE), ("offset", start), ("length", length):
                reference.external_data.add(key=key, value=str(value))
            replacement = reference.SerializeToString()
        else:
            continue
        chunks += [data[copy_start:field_start], replacement]
        copy_start = position
    return b"".join([*chunks, data[copy_start:end]])


def _iter_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from _iter_node_tensors(graph.node)


def _iter_node_tensors(nodes: Any) -> Iterator[tuple[str, TensorProto]]:
    node: NodeProto
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iter_tensors(attribute.g)
            elif attribute.HasField("t") and node.op_type == "Constant":
                yield node.output[0], attribute.t


def _create_lazy_array(
    path: Path, key: str, tensor: TensorProto, data_sizes: dict[Path, int]
) -> LazyArray:
    """`data_sizes` caches the size of each data file."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise create_corruption_error(path, f"{key!r} has the unknown type {tensor.data_type}")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    entry = create_validated_entry(path, key, tensor.dims, dtype)
    if not tensor.external_data:
        return LazyArray(path, entry, lambda _: numpy_helper.to_array(tensor).copy())
    fields = {field.key: field.value for field in tensor.external_data}
    source, offset = _resolve_location(path, fields["location"]), int(fields.get("offset", 0))
    if source not in data_sizes:
        if not source.is_file():
            raise FileError(
                f"{path} needs the external data file {fields['location']!r}. Put it beside "
                "the model."
            )
        data_sizes[source] = source.stat().st_size
    is_packed = "int4" in dtype.name or "int2" in dtype.name or "float4" in dtype.name
    byte_count = math.prod(entry.shape) * dtype.itemsize
    length = int(fields.get("length", byte_count))
    if length != byte_count and not is_packed:
        raise create_corruption_error(path, f"the bytes of {key!r} do not match its shape")
    if not 0 <= offset <= offset + length <= data_sizes[source]:
        raise create_corruption_error(source, f"it is truncated at {key!r}")
    return LazyArray(source, entry, partial(_load_tensor, source, offset, length, tensor, dtype))


def _resolve_location(path: Path, location: str) -> Path:
    """Return the path of a data file. Symbolic links are allowed: Hugging Face uses them."""
    if location == _OWN_FILE:
        return path
    # Windows path syntax is a superset of POSIX's, so it detects both kinds of separator.
    relative = PureWindowsPath(location)
    if relative.anchor or ".." in relative.parts or not location.isprintable():
        raise FileError(
            f"{path} refers to the external data file {location!r:.200}, which is outside the "
            "model's directory, so it is not read."
        )
    return path.parent.joinpath(*relative.parts)


def _load_tensor(
    path: Path, offset: int, length: int, tensor: TensorProto, dtype: np.dtype[Any], _: Shape | None
) -> Array:
    with path.open("rb") as stream:
        stream.seek(offset)
        if length == math.prod(tensor.dims) * dtype.itemsize:
            return read_raw_array(stream, tuple(tensor.dims), dtype)
        packed = TensorProto(
            data_type=tensor.data_type, dims=tensor.dims, raw_data=stream.read(length)
        )
    return numpy_helper.to_array(packed)
