"""Detection of pickles, and errors with Python code that converts those that are not read."""

from pathlib import Path

from haibal_gui.core.errors import FileError

PICKLE_EXTENSIONS = {".bin", ".ckpt", ".joblib", ".pickle", ".pkl", ".pt", ".pth"}

_PROTOCOLS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_pickle(head: bytes) -> bool:
    return head.startswith(_PROTOCOLS)


def is_torch(head: bytes) -> bool:
    return _TORCH_MAGIC in head


def create_pickle_error(path: Path) -> FileError:
    return _create_conversion_error(
        path,
        f"import numpy, pickle; numpy.savez({_quote_sibling_path(path, '.npz')}, "
        f"**pickle.load(open({str(path)!r}, 'rb')))",
    )


def create_object_array_error(path: Path, member: str | None, rank: int) -> FileError:
    """Return the error for an object array: a dict if `rank` is 0, otherwise a ragged list."""
    loaded = f"numpy.load({str(path)!r}, allow_pickle=True)"
    if member is not None:
        loaded += f"[{member!r}]"
    arrays = f"*{loaded}" if rank else f"**{loaded}.item()"
    return _create_conversion_error(
        path, f"import numpy; numpy.savez({_quote_sibling_path(path, '.plain.npz')}, {arrays})"
    )


def _quote_sibling_path(path: Path, extension: str) -> str:
    return repr(str(path.with_suffix(extension)))


def _create_conversion_error(path: Path, code: str) -> FileError:
    return FileError(
        f"{path} contains a pickle, which could run code, so it is not opened. "
        f"If you trust it, convert it in Python: {code}"
    )
