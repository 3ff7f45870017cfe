"""Atomic file writes: a crash or a full disk leaves the previous file intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from haibal_gui.core.errors import FileError


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    try:
        target = Path(os.path.realpath(path))  # Saving through a link must keep the link.
    except UnicodeEncodeError as error:
        raise FileError(f"{path} cannot be encoded in this locale. Use a UTF-8 locale.") from error
    except ValueError as error:
        raise FileError(f"{str(path)!r} is not a valid file name. Choose another.") from error
    temporary_path = target.parent / f".haibal-{os.urandom(6).hex()}{target.suffix[:20]}"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"{path} is a directory, a pipe or a device. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise FileError(f"{path} is read-only. Save under another name.")
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        reason = error.strerror or error
        raise FileError(f"{path} could not be written: {reason}. Choose another path.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
