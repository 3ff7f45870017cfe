"""Memory-map the arrays of an .npz file."""

import math
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from haibal_gui.core import limits
from haibal_gui.runtime.training.data.dataset import Column, Dataset
from haibal_gui.serialization.arrays.array_file import create_size_limit_error
from haibal_gui.serialization.arrays.numpy_files import read_npy_header

_LOCAL_HEADER = struct.Struct("<26xHH")  # The lengths of a zip member's name and extra field.


def read_archive(path: Path) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        columns = {
            member.filename.removesuffix(".npy"): column
            for member in archive.infolist()
            if member.filename.endswith(".npy") and (column := _map_member(path, archive, member))
        }
    return Dataset(path, columns)


def _map_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Column | None:
    """Return the array in `member`, or None if it is a scalar or empty."""
    with archive.open(member) as stream:
        shape, is_column_major, dtype = read_npy_header(stream)
        if not shape or not math.prod(shape) * dtype.itemsize:
            return None
        if dtype.kind not in "biufUS":  # Object arrays are pickles, which are never loaded.
            error = f"{member.filename[:-4]} has the dtype {dtype}. Save it as numbers or as str."
            return Column(np.broadcast_to(0, shape), error=error)
        if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise EOFError(f"{member.filename} does not match its header")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if not is_stored and member.file_size > limits.MAX_ARRAY_BYTES:
            raise create_size_limit_error(path, member.filename, limits.MAX_ARRAY_BYTES)
        with path.open("rb") if is_stored else tempfile.TemporaryFile() as file:
            if is_stored:
                file.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                offset = file.tell() + sum(lengths) + stream.tell()
            else:
                shutil.copyfileobj(stream, file)
                file.flush()
                offset = 0
            values = np.memmap(file, dtype, "r", offset, shape, "F" if is_column_major else "C")
    if dtype.kind not in "US":
        return Column(values)
    labels, indices = np.unique(values, return_inverse=True)
    names = (x.decode(errors="backslashreplace") if dtype.kind == "S" else str(x) for x in labels)
    return Column(indices.reshape(shape), tuple(names))
