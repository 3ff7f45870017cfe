"""Format detection for array files, and a cache of recently opened ones."""

import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import pickles
from haibal_gui.serialization.arrays.array_file import (
    ArrayFile,
    LazyArray,
    create_corruption_error,
    translate_read_errors,
)
from haibal_gui.serialization.arrays.numpy_files import list_npy, list_npz
from haibal_gui.serialization.arrays.safetensors_files import list_safetensors
from haibal_gui.serialization.arrays.shard_index import list_shards
from haibal_gui.serialization.arrays.signatures import (
    is_hdf5,
    is_keras_shard_index,
    is_npy,
    is_onnx,
    is_safetensors,
    is_zip,
)
from haibal_gui.serialization.arrays.table_files import decode_text, list_directory, list_table

_BINARY_EXTENSIONS = {".h5", ".hdf5", ".keras", ".npy", ".npz", ".onnx", ".safetensors"}
_SUPPORTED_FORMATS_HINT = "Choose a .safetensors, .pt, .npz, .npy, .h5 or .keras file, or a table."
_MAX_CACHED_FILES = 256

_file_cache: dict[Path, ArrayFile] = {}
_file_cache_lock = threading.Lock()


def open_arrays(path: str | os.PathLike[str]) -> ArrayFile:
    """Open an array file or a directory of tables. The result is cached until the file changes."""
    path = Path(path).absolute()
    file = _file_cache.get(path)
    if file is None or not file.is_current():
        with translate_read_errors(path):
            file = ArrayFile(path, _list_path(path))
    with _file_cache_lock:
        _file_cache.pop(path, None)
        _file_cache[path] = file
        if len(_file_cache) > _MAX_CACHED_FILES:
            del _file_cache[next(iter(_file_cache))]
    return file


def _list_path(path: Path) -> Iterator[tuple[str, LazyArray]]:
    """Yield the arrays of `path` lazily, so that ArrayFile records its stat before any read."""
    yield from list_directory(path) if path.is_dir() else _list_file(path)


def _list_file(path: Path) -> Iterator[tuple[str, LazyArray]]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise FileError(f"{path} is not a regular file. {_SUPPORTED_FORMATS_HINT}")
    with path.open("rb") as stream:
        head = stream.read(4096)
    if not head:
        raise FileError(f"{path} is empty. Save, copy or download it again.")
    if is_safetensors(head):
        return list_safetensors(path)
    if is_npy(head):
        return list_npy(path)
    if is_zip(head):
        return _list_archive(path)
    if is_onnx(head):
        from haibal_gui.serialization.arrays.onnx_files import read_onnx_model

        return iter(read_onnx_model(path)[1].items())
    if is_hdf5(head):
        from haibal_gui.serialization.arrays.keras_files import list_hdf5

        return list_hdf5(path)
    if is_keras_shard_index(head):
        from haibal_gui.serialization.arrays.keras_files import list_keras_shards

        return list_keras_shards(path)
    if pickles.is_pickle(head) and pickles.is_torch(head):
        from haibal_gui.serialization.arrays.torch_files import list_legacy_torch_file

        return list_legacy_torch_file(path)
    if pickles.is_pickle(head):
        raise pickles.create_pickle_error(path)
    return _list_text(path, head)


def _list_shard(path: Path) -> dict[str, LazyArray]:
    with translate_read_errors(path):
        with path.open("rb") as stream:
            head = stream.read(64)
        if not (is_safetensors(head) or is_zip(head) or pickles.is_torch(head)):
            raise create_corruption_error(path, "it has no safetensors or PyTorch header")
        return dict(_list_file(path))


def _list_archive(path: Path) -> Iterator[tuple[str, LazyArray]]:
    with path.open("rb") as stream:
        try:
            members = ZipFile(stream).infolist()
        except BadZipFile as error:
            raise create_corruption_error(
                path, "its central directory is truncated or unreadable"
            ) from error
    names = {member.filename: member for member in members}
    if any(name.rpartition("/")[2] == "data.pkl" for name in names):
        from haibal_gui.serialization.arrays.torch_files import list_torch_archive

        return list_torch_archive(path, names)
    if names.keys() & {"config.json", "model.weights.h5"}:
        from haibal_gui.serialization.arrays.keras_files import list_keras_archive

        return list_keras_archive(path, names)
    if names and not any(name.endswith(".npy") for name in names):
        raise FileError(
            f"{path} is a zip file or workbook that contains no arrays. {_SUPPORTED_FORMATS_HINT}"
        )
    return list_npz(path, members)


def _list_text(path: Path, head: bytes) -> Iterator[tuple[str, LazyArray]]:
    text, extension = decode_text(head), path.suffix.lower()
    if text.startswith("version https://git-lfs"):
        raise FileError(f"{path} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    if text.lstrip().startswith("{"):
        return list_shards(path, _list_shard)
    try:
        if "\0" in text:
            raise FileError(f"{path} is not in a supported array format. {_SUPPORTED_FORMATS_HINT}")
        return iter([list_table(path)])
    except FileError as error:
        # No signature matched, so the extension indicates the intended format.
        if extension in pickles.PICKLE_EXTENSIONS and text.startswith(("(", "c", "]", "}")):
            raise pickles.create_pickle_error(path) from error
        if extension in _BINARY_EXTENSIONS:
            raise create_corruption_error(
                path, f"it does not begin as a {extension} file does"
            ) from error
        raise
