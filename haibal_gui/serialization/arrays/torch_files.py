"""The tensors of a `torch.save` file, in the zip or the legacy format, read without PyTorch."""

import io
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast
from zipfile import ZIP_STORED, ZipInfo

import numpy as np

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.archives import open_member, open_uncompressed
from haibal_gui.serialization.arrays.array_file import (
    Array,
    LazyArray,
    Opener,
    Shape,
    create_corruption_error,
    create_size_limit_error,
    create_validated_entry,
    read_raw_array,
)
from haibal_gui.serialization.arrays.torch_pickle import (
    OpaqueObject,
    Storage,
    TensorView,
    get_dtype,
    load_pickle,
)

# Where training scripts nest the model's state dict. The first that is present is read.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_ELEMENT_COUNT_BYTES = 8

# Given a storage, return a function that opens a stream at its first byte, and its byte count.
StorageLocator = Callable[[Storage], tuple[Opener, int]]


def list_torch_archive(
    path: Path, members: Mapping[str, ZipInfo]
) -> Iterator[tuple[str, LazyArray]]:
    """List the zip format, the default since PyTorch 1.6."""
    pickle_name = next(name for name in members if name.rpartition("/")[2] == "data.pkl")
    prefix = pickle_name.removesuffix("data.pkl")

    def read_member(name: str) -> bytes:
        if members[name].file_size > limits.MAX_JSON_BYTES:
            raise create_size_limit_error(path, repr(name), limits.MAX_JSON_BYTES)
        with open_member(path, members[name]) as stream:
            return stream.read()

    def locate_storage(storage: Storage) -> tuple[Opener, int]:
        if (member := members.get(f"{prefix}data/{storage.key}")) is None:
            raise create_corruption_error(path, f"the storage {storage.key!r} is missing")
        opener = open_uncompressed if member.compress_type == ZIP_STORED else open_member
        return partial(opener, path, member), member.file_size

    if f"{prefix}byteorder" in members and read_member(f"{prefix}byteorder") != b"little":
        raise FileError(f"{path} is not little-endian. Save the weights as .safetensors.")
    return _list_tensors(
        path, load_pickle(io.BytesIO(read_member(pickle_name)), {}), locate_storage
    )


def list_legacy_torch_file(path: Path) -> Iterator[tuple[str, LazyArray]]:
    """List the legacy format: five pickles, then each storage after its element count."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        storages: dict[str, Storage] = {}
        *_, root, storage_keys = (load_pickle(cast(IO[bytes], content), storages) for _ in range(5))
        position, file_size = content.tell(), len(content)
    locations: dict[str, tuple[Opener, int]] = {}
    for key in storage_keys:
        position += _ELEMENT_COUNT_BYTES
        byte_count = storages[key].element_count * get_dtype(storages[key].dtype_name).itemsize
        locations[key] = partial(_open_at, path, position), min(byte_count, file_size - position)
        position += byte_count
    return _list_tensors(path, root, lambda storage: locations[storage.key])


@contextmanager
def _open_at(path: Path, position: int) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        stream.seek(position)
        yield stream


def _list_tensors(
    path: Path, root: Any, locate_storage: StorageLocator
) -> Iterator[tuple[str, LazyArray]]:
    while isinstance(root, dict):
        keys = (key for key in _STATE_DICT_KEYS if isinstance(root.get(key), dict | OpaqueObject))
        if (nesting_key := next(keys, None)) is None:
            break
        root = root.pop(nesting_key)  # Removing it also ends the loop for a cyclic dict.
    if isinstance(root, OpaqueObject):
        raise FileError(
            f"{path} contains a pickled {root.qualified_name:.80}, which cannot be read without "
            "running its code. Save its weights with torch.save(model.state_dict(), path)."
        )
    tensors = list(_iter_tensors(path, root if isinstance(root, dict) else {path.stem: root}))
    if not tensors:
        raise FileError(f"{path} has no tensors in a dict. Save the model's state_dict().")
    for key, tensor in tensors:
        dtype = get_dtype(tensor.dtype_name)
        entry = create_validated_entry(path, key, tensor.shape, dtype)
        open_storage, byte_count = locate_storage(tensor.storage)
        if (tensor.offset + _count_spanned_elements(tensor)) * dtype.itemsize > byte_count:
            raise create_corruption_error(path, f"{key!r} extends past the end of its storage")
        yield key, LazyArray(path, entry, partial(_load_tensor, open_storage, tensor))


def _iter_tensors(path: Path, root: dict[Any, Any]) -> Iterator[tuple[str, TensorView]]:
    """Yield the tensors of `root` and of its nested dicts, whose keys are joined with dots."""
    worklist, visited_ids = [("", root)], {id(root)}
    for prefix, mapping in worklist:
        for name, value in mapping.items():
            if not isinstance(name, str) or (name.startswith("optim") and isinstance(value, dict)):
                continue
            if isinstance(value, TensorView):
                yield prefix + name, value
            elif isinstance(value, dict) and id(value) not in visited_ids:
                visited_ids.add(id(value))
                worklist.append((f"{prefix}{name}.", value))
            elif isinstance(value, OpaqueObject) and value.qualified_name.startswith("torch._"):
                raise FileError(
                    f"{path}: {prefix + name!r:.80} is a quantized, sparse or subclassed tensor, "
                    "or has a rare dtype. Save it as a dense float32 tensor."
                )


def _count_spanned_elements(tensor: TensorView) -> int:
    """Return the distance from the first element of `tensor` to just past its last."""
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    return 0 if 0 in tensor.shape else 1 + sum((size - 1) * stride for size, stride in pairs)


def _load_tensor(open_storage: Opener, tensor: TensorView, _: Shape | None) -> Array:
    dtype = get_dtype(tensor.dtype_name)
    with open_storage() as stream:
        stream.seek(tensor.offset * dtype.itemsize, io.SEEK_CUR)
        elements = read_raw_array(stream, (_count_spanned_elements(tensor),), dtype)
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    byte_strides = [stride * dtype.itemsize * (size > 1) for size, stride in pairs]
    view = np.ndarray(tensor.shape, dtype, elements.view(np.uint8), strides=byte_strides)
    return np.asarray(view, order="C")
