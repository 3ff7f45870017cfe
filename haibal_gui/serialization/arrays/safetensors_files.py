"""Reader for single and sharded .safetensors files.

The header is parsed here, once. The library would parse it again for each array unless the file
stayed mapped, and on Windows a mapped file cannot be replaced.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import (
    Array,
    LazyArray,
    Shape,
    create_corruption_error,
    create_size_limit_error,
    create_validated_entry,
    read_raw_array,
)
from haibal_gui.serialization.json_files import parse_json

METADATA_KEY = "__metadata__"

_LENGTH_BYTES = 8
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{
        f"{layer_class}{8 * size}": f"<{layer_class.lower()}{size}"
        for layer_class in "IU"
        for size in (1, 2, 4, 8)
    },
}


class _TensorRecord(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def list_safetensors(path: Path) -> Iterator[tuple[str, LazyArray]]:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        size = path.stat().st_size
        if data_start > size:
            raise create_corruption_error(path, "its header is truncated")
        if length > limits.MAX_JSON_BYTES:
            raise create_size_limit_error(path, "its header", limits.MAX_JSON_BYTES)
        header = parse_json(stream.read(length), f"The header of {path}")
    header.pop(METADATA_KEY, None)
    tensors = msgspec.convert(header, dict[str, _TensorRecord])
    position = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        dtype = np.dtype(_DTYPES.get(tensor.dtype, np.uint8))
        entry = create_validated_entry(path, key, tensor.shape, dtype)
        if tensor.dtype in _DTYPES:
            end = position + math.prod(entry.shape) * dtype.itemsize
            load = partial(_load_tensor, path, data_start + position, entry.shape, dtype)
        else:
            # Only reading this array fails, so that the rest of the file stays usable.
            end = max(position, tensor.data_offsets[1])
            entry = entry._replace(dtype=tensor.dtype)
            load = partial(_raise_unknown_dtype, path, key, tensor.dtype)
        if tensor.data_offsets != (position, end):
            raise create_corruption_error(path, f"the bytes of {key!r} do not match its shape")
        if data_start + end > size:
            raise create_corruption_error(path, f"it is truncated at {key!r}")
        yield key, LazyArray(path, entry, load)
        position = end


def _raise_unknown_dtype(path: Path, key: str, dtype_name: str, _: Shape | None) -> Array:
    raise FileError(f"{path}: {key!r} has the unknown dtype {dtype_name!r}. Save it as float32.")


def _load_tensor(
    path: Path, offset: int, shape: Shape, dtype: np.dtype[Any], _: Shape | None
) -> Array:
    with path.open("rb") as stream:
        stream.seek(offset)
        return read_raw_array(stream, shape, dtype)
