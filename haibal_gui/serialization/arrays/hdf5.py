"""Read an HDF5 file as a tree of groups, without following links to external data."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import (
    Array,
    LazyArray,
    Opener,
    Shape,
    create_validated_entry,
)

# Keras takes two groups for each nested model, and a few more for a layer's parts.
_MAX_GROUP_DEPTH = 4 * limits.MAX_NESTING_DEPTH
_KERAS_ATTRIBUTES = frozenset(
    ("name", "layer_names", "weight_names", "model_config", "keras_version", "backend", "dtype")
)
_BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_HEAP_SIGNATURE = b"GCOL\x01"
_HEAP_RECORD = struct.Struct("<H6xQ")


@dataclass
class Hdf5Group:
    """An HDF5 group: its subgroups, numeric datasets and Keras string attributes."""

    groups: dict[str, "Hdf5Group"] = field(default_factory=dict)
    arrays: dict[str, LazyArray] = field(default_factory=dict)
    string_attributes: dict[str, list[str]] = field(default_factory=dict)

    def iter_arrays(self, prefix: str = "") -> Iterator[tuple[str, LazyArray]]:
        """Yield the path and array of every dataset at or below this group."""
        for name, lazy_array in self.arrays.items():
            yield prefix + name, lazy_array
        for name, group in self.groups.items():
            yield from group.iter_arrays(f"{prefix}{name}/")

    def get_or_create_group(self, names: list[str]) -> "Hdf5Group":
        group = self
        for name in names:
            group = group.groups.setdefault(name, Hdf5Group())
        return group


class _HeapValidatingStream(io.RawIOBase):
    """A stream that validates each global heap as HDF5 reads it.

    The library never terminates on a heap with a zero-length record.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        start, count = self._stream.tell(), int(self._stream.readinto(buffer))
        if bytes(memoryview(buffer)[: len(_HEAP_SIGNATURE)]) == _HEAP_SIGNATURE:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        end, position = start + self._read_record(start)[1], start + _HEAP_RECORD.size
        while position + _HEAP_RECORD.size <= end:
            index, size = self._read_record(position)
            # Record 0 is the free space, and counts its own header. Others are padded to 8 bytes.
            length = _HEAP_RECORD.size + size + -size % 8 if index else size
            position += length
            if length == 0 or position > end:
                raise ValueError("its stored names are corrupt")

    def _read_record(self, position: int) -> tuple[int, ...]:
        self.seek(position)
        return _HEAP_RECORD.unpack(self._stream.read(_HEAP_RECORD.size))


def read_root(path: Path) -> tuple[dict[str, list[str]], set[str]]:
    """Return the string attributes and member names of the root group, without traversing the
    file.
    """
    with path.open("rb") as stream, h5py.File(_HeapValidatingStream(stream), "r") as file:
        return _read_string_attributes(file), set(file)


def read_tree(path: Path, opener: Opener) -> Hdf5Group:
    root = Hdf5Group()
    with opener() as stream, h5py.File(_HeapValidatingStream(stream), "r") as file:
        pending, seen = [(file["/"], root, 0)], {file["/"].id}
        while pending:
            source, group, depth = pending.pop()
            group.string_attributes = _read_string_attributes(source)
            for name in source:
                if (item := _get_child(path, source, name)) is None:
                    continue
                # Keras 2.13 to 2.15 on Windows joined the names of groups with backslashes.
                names = name.split("\\")
                if depth + len(names) > _MAX_GROUP_DEPTH:
                    raise FileError(
                        f"{path} nests groups more than {_MAX_GROUP_DEPTH} deep. Save a flatter "
                        "file."
                    )
                if isinstance(item, h5py.Group) and item.id not in seen:
                    seen.add(item.id)
                    pending.append((item, group.get_or_create_group(names), depth + len(names)))
                elif (
                    isinstance(item, h5py.Dataset)
                    and (dtype := _get_numeric_dtype(item)) is not None
                ):
                    entry = create_validated_entry(path, item.name, item.shape, dtype)
                    load = partial(_load_dataset, path, opener, item.name, dtype)
                    group.arrays[name] = LazyArray(path, entry, load)
    return root


def _get_child(path: Path, group: Any, name: str) -> Any:
    """Return the member `name` of `group`, or None for a soft link. Reject external data."""
    link = group.id.links.get_info(name.encode()).type
    if link == h5py.h5l.TYPE_SOFT:
        return None
    if link == h5py.h5l.TYPE_HARD:
        item = group[name]
        if not (isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)):
            return item
    raise FileError(
        f"{path}: {name!r} in {group.name!r} points to data in another file, which is not "
        "followed. Save a copy that holds all of its data."
    )


def _get_numeric_dtype(dataset: Any) -> np.dtype[Any] | None:
    """Return the dtype of `dataset`, or None if it is not numeric."""
    try:
        dtype: np.dtype[Any] = dataset.dtype
    except (TypeError, ValueError):  # The HDF5 type has no numpy equivalent.
        return None
    if dataset.shape is None:
        return None
    if dtype.kind == "V" and _read_string_attributes(dataset).get("dtype") == ["bfloat16"]:
        return _BFLOAT16
    return dtype if dtype.kind in "biufc" else None


def _read_string_attributes(item: Any) -> dict[str, list[str]]:
    return {
        name: [
            value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            for value in np.asarray(item.attrs[name], object).flat
        ]
        for name in item.attrs
        if name.rstrip("0123456789") in _KERAS_ATTRIBUTES
        and _is_string_attribute(item.attrs.get_id(name))
    }


def _is_string_attribute(attribute: Any) -> bool:
    """Return whether `attribute` has a valid string type. Reading a corrupt one crashes HDF5."""
    if h5py.check_string_dtype(attribute.dtype):
        return True
    return bool(attribute.shape == (0,))  # Keras saves an empty list of names as floats.


def _load_dataset(
    path: Path, opener: Opener, location: str, dtype: np.dtype[Any], _: Shape | None
) -> Array:
    with opener() as stream, h5py.File(_HeapValidatingStream(stream), "r") as file:
        item = file
        for name in location.strip("/").split("/"):  # The file may have changed since its listing.
            item = _get_child(path, item, name)
        return np.asarray(item[()]).view(dtype)
