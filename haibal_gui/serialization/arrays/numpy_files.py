"""Readers for .npy and .npz files."""

import io
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn
from zipfile import ZipInfo

import numpy as np
from numpy.lib import format as npy

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import pickles
from haibal_gui.serialization.arrays.archives import open_member
from haibal_gui.serialization.arrays.array_file import (
    Array,
    LazyArray,
    Opener,
    Shape,
    create_corruption_error,
    create_validated_entry,
    read_raw_array,
)

_MAX_HEADER_BYTES = 2**16


def list_npy(path: Path) -> Iterator[tuple[str, LazyArray]]:
    return _list_npy_stream(path, None, lambda: path.open("rb"), path.stat().st_size)


def list_npz(path: Path, members: list[ZipInfo]) -> Iterator[tuple[str, LazyArray]]:
    for member in members:
        # `filename` has its backslashes replaced by slashes on Windows.
        if (name := member.orig_filename).endswith(".npy"):
            opener = partial(open_member, path, member)
            yield from _list_npy_stream(path, name.removesuffix(".npy"), opener, member.file_size)


def _list_npy_stream(
    path: Path, member: str | None, opener: Opener, size: int
) -> Iterator[tuple[str, LazyArray]]:
    """Yield the array that `opener` opens, or nothing if its dtype is text or datetime."""
    key = path.stem if member is None else member
    with opener() as stream:
        shape, _, dtype = read_npy_header(stream)
        available = size - stream.tell()
    if dtype.hasobject:
        raise pickles.create_object_array_error(path, member, len(shape))
    if dtype.kind == "V":
        if member is None:
            _raise_void_dtype(path, key)
        # The archive's other arrays stay readable.
        entry = create_validated_entry(path, key, shape, dtype)
        yield key, LazyArray(path, entry, lambda _: _raise_void_dtype(path, key))
    if dtype.kind in "biufc":
        entry = create_validated_entry(path, key, shape, dtype)
        if math.prod(shape) * dtype.itemsize != available:
            raise create_corruption_error(
                path, f"{key!r} is truncated or does not match its header"
            )
        yield key, LazyArray(path, entry, lambda _: _load_array(opener))


def _raise_void_dtype(path: Path, key: str) -> NoReturn:
    raise FileError(
        f"{path}: {key!r} has a structured dtype, or one such as bfloat16 that numpy lacks. "
        "Save it as float32, or as .safetensors."
    )


def read_npy_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    # numpy would read the 4 GiB that a header can claim before finding it too long.
    length = stream.read(4)
    header = stream.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
    return npy.read_array_header_2_0(io.BytesIO(length + header))


def _load_array(opener: Opener) -> Array:
    with opener() as stream:
        shape, column_major, dtype = read_npy_header(stream)
        if column_major:
            return read_raw_array(stream, shape[::-1], dtype).T
        return read_raw_array(stream, shape, dtype)
