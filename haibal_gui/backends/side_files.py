"""Protect the files that an export writes beside the one that the user named.

A side file carries the SHA-256 checksum of its own content. An export replaces an existing file
only if that checksum is valid, so the file is an unmodified export, or if the content is the same.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from haibal_gui.core.errors import FileError

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays.array_file import Array

_CHECKSUM_KEY = "haibal_gui_sha256"
_TRAILER_PREFIX = b"haibal-gui sha256:"
_TRAILER_BYTES = len(_TRAILER_PREFIX) + sha256().digest_size
_CHUNK_BYTES = 2**22


def build_overwrite_error(path: Path) -> FileError:
    return FileError(
        f"The export would replace {path}, which is not the unmodified output of an earlier "
        "export. Move or delete that file, or export under another name."
    )


def check_not_link(path: Path, side_path: Path) -> None:
    """Reject a link as `path`: its target would look for `side_path` in another location."""
    if os.path.islink(path):  # noqa: PTH114 - it never raises.
        raise FileError(
            f"{path} is a symbolic link, and the export also writes {side_path.name} beside it. "
            f"Export to {os.path.realpath(path)} instead."
        )


def write_side_arrays(path: Path, arrays: Mapping[str, "Array"]) -> None:
    """Write a .npz or .safetensors side file, with the checksum in its metadata."""
    from haibal_gui.serialization.arrays import open_arrays
    from haibal_gui.serialization.arrays.writer import read_metadata, write_arrays

    checksum = _hash_arrays(arrays, arrays.__getitem__)
    if os.path.exists(path):  # noqa: PTH110 - it never raises.
        try:
            file = open_arrays(path)
            existing_checksum = _hash_arrays(file.entries, file.read_array)
        except FileError as error:
            raise build_overwrite_error(path) from error
        if existing_checksum not in (checksum, read_metadata(path).get(_CHECKSUM_KEY)):
            raise build_overwrite_error(path)
    write_arrays(path, arrays, metadata={_CHECKSUM_KEY: checksum})


def _hash_arrays(keys: Iterable[str], read_array: Callable[[str], "Array"]) -> str:
    digest = sha256()
    for key in sorted(keys):
        array = read_array(key)
        digest.update(ascii((key, array.dtype.name, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def seal_binary_file(new_path: Path, destination: Path) -> None:
    """Append a checksum trailer to `new_path`, and check that it may replace `destination`."""
    checksum, _ = _hash_file(new_path, new_path.stat().st_size)
    if destination.exists():
        size = destination.stat().st_size
        existing_checksum, trailer = _hash_file(destination, max(size - _TRAILER_BYTES, 0))
        is_export = trailer == _TRAILER_PREFIX + existing_checksum
        if not is_export and _hash_file(destination, size)[0] != checksum:
            raise build_overwrite_error(destination)
    with new_path.open("ab") as stream:
        stream.write(_TRAILER_PREFIX + checksum)


def _hash_file(path: Path, byte_count: int) -> tuple[bytes, bytes]:
    """Return the digest of the first `byte_count` bytes, and the bytes that follow them."""
    digest = sha256()
    with path.open("rb") as stream:
        for offset in range(0, byte_count, _CHUNK_BYTES):
            digest.update(stream.read(min(_CHUNK_BYTES, byte_count - offset)))
        return digest.digest(), stream.read()
