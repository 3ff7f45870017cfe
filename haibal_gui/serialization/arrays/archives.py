"""Read the members of a zip file in place. Their names are never used as paths."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast
from zipfile import ZipExtFile, ZipInfo

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import create_corruption_error

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED_FLAG = 0x1


@contextmanager
def open_member(path: Path, member: ZipInfo) -> Iterator[IO[bytes]]:
    """Unlike `ZipFile.open`, this does not read the whole directory again for each member."""
    with (
        path.open("rb") as stream,
        ZipExtFile(_seek_to_content(path, stream, member), "r", member) as member_stream,
    ):
        yield cast(IO[bytes], member_stream)


@contextmanager
def open_uncompressed(path: Path, member: ZipInfo) -> Iterator[IO[bytes]]:
    """Open a stored `member` with constant-time seeks. zipfile would read up to each position."""
    with path.open("rb") as stream:
        yield cast(
            IO[bytes], _StreamSlice(_seek_to_content(path, stream, member), member.file_size)
        )


def _seek_to_content(path: Path, stream: io.BufferedReader, member: ZipInfo) -> io.BufferedReader:
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise FileError(f"{path} is protected by a password. Save it without one.")
    stream.seek(member.header_offset)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise create_corruption_error(path, f"{member.filename!r} has an invalid header offset")
    stream.seek(name_length + extra_length, io.SEEK_CUR)
    return stream


class _StreamSlice(io.RawIOBase):
    """A file-like view of the next `size` bytes of a stream."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream, self._start, self._size = stream, stream.tell(), size

    def tell(self) -> int:
        return self._stream.tell() - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return self._stream.seek(self._start + origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(memoryview(buffer)[: max(0, self._size - self.tell())])
