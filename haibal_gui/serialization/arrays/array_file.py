"""The format-independent interface of array files: an index of entries that load lazily."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError, HaibalError
from haibal_gui.serialization.arrays.derived_arrays import (
    DerivedKey,
    evaluate_expression,
    infer_expression_shape,
    list_expression_keys,
)

Array = NDArray[Any]
Shape = tuple[int, ...]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_CHUNK_BYTES = 2**22


class ArrayEntry(NamedTuple):
    shape: Shape
    dtype: str


@dataclass(frozen=True, slots=True)
class LazyArray:
    """An unloaded array in `source`. `load` receives the expected shape, if any."""

    source: Path
    entry: ArrayEntry
    load: Callable[[Shape | None], Array]
    other_shapes: tuple[Shape, ...] = ()


class ArrayFile:
    """The arrays of a file or directory. It keeps no open handles, so any thread can read it."""

    def __init__(self, path: Path, arrays: Iterable[tuple[str, LazyArray]]) -> None:
        self.path = path
        self._stat_keys = {path: _get_stat_key(path)}
        self._arrays: dict[str, LazyArray] = {}
        for key, lazy_array in arrays:
            if self._arrays.setdefault(key, lazy_array) is not lazy_array:
                raise FileError(f"{path} has two arrays called {key!r}. Rename one of them.")
            if lazy_array.source not in self._stat_keys:
                self._stat_keys[lazy_array.source] = _get_stat_key(lazy_array.source)
        self.entries = {key: lazy_array.entry for key, lazy_array in self._arrays.items()}

    @property
    def sources(self) -> list[Path]:
        """The path itself, and its shards or tables."""
        return list(self._stat_keys)

    def find_other_keys(self, keys: Iterable[str]) -> list[str]:
        """Return the keys of the arrays that none of `keys` names. An array can have several."""
        expressions = (key.expression if isinstance(key, DerivedKey) else key for key in keys)
        named_ids = {id(self._arrays[key]) for x in expressions for key in list_expression_keys(x)}
        return [key for key, lazy_array in self._arrays.items() if id(lazy_array) not in named_ids]

    def create_derived_key(self, expression: Any) -> DerivedKey | None:
        """Return the key that reads `expression`, or None if it does not fit this file's arrays."""
        try:
            shape = infer_expression_shape(expression, lambda key: self.entries[key].shape)
        except (KeyError, ValueError):
            return None
        return DerivedKey(expression, shape)

    def get_shape(self, key: str) -> Shape:
        return self._get_lazy_array(key).entry.shape

    def is_current(self) -> bool:
        return all(_get_stat_key(source) == stamp for source, stamp in self._stat_keys.items())

    def has_shape(self, key: str, shape: Sequence[int]) -> bool:
        """Return whether `key` can be read with `shape`.

        Only a text table can have several shapes.
        """
        lazy_array = self._get_lazy_array(key)
        return tuple(shape) in (lazy_array.entry.shape, *lazy_array.other_shapes)

    def read_array(self, key: str, expected_shape: Sequence[int] | None = None) -> Array:
        """Load a new copy of the array `key`. `expected_shape` only disambiguates a text table."""
        lazy_array = self._get_lazy_array(key)
        self._check_unchanged(lazy_array.source)
        with translate_read_errors(lazy_array.source):
            array = lazy_array.load(None if expected_shape is None else tuple(expected_shape))
        self._check_unchanged(lazy_array.source)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _check_unchanged(self, source: Path) -> None:
        if _get_stat_key(source) != self._stat_keys[source]:
            raise FileError(f"{source} has changed or moved since it was opened. Open it again.")

    def _get_lazy_array(self, key: str) -> LazyArray:
        if isinstance(key, DerivedKey):
            expression, entry = key.expression, ArrayEntry(key.shape, "float32")
            return LazyArray(
                self.path, entry, lambda _: evaluate_expression(expression, self.read_array)
            )
        if key not in self._arrays:
            example_keys = ", ".join(map(repr, list(self._arrays)[:5])) or "those of another file"
            raise FileError(f"{self.path} has no array {key!r}. Choose one such as {example_keys}.")
        return self._arrays[key]


def _get_stat_key(path: Path) -> Hashable:
    try:
        status = path.stat()
        if path.is_dir():
            return frozenset((item, item.lstat().st_size) for item in path.iterdir())
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def create_validated_entry(
    path: Path, key: str, shape: Sequence[int], dtype: np.dtype[Any]
) -> ArrayEntry:
    """Return the entry for the `shape` and `dtype` in a header.

    Raise FileError if they exceed the limits.
    """
    if any(type(size) is not int or size < 0 for size in shape):
        raise create_corruption_error(path, f"{key!r} has an invalid shape")
    if len(shape) > limits.MAX_RANK:
        raise FileError(
            f"{path}: {key!r} has {len(shape)} axes, and the limit is {limits.MAX_RANK}. "
            "Save the file without it."
        )
    if math.prod(shape) * dtype.itemsize > limits.MAX_ARRAY_BYTES:
        raise create_size_limit_error(
            path, f"{key!r} of shape {list(shape)}", limits.MAX_ARRAY_BYTES
        )
    return ArrayEntry(tuple(shape), dtype.name)


def read_raw_array(stream: IO[bytes], shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Read row-major values in chunks, so that they are never in memory twice."""
    raw = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, raw.size, _CHUNK_BYTES):
        chunk = raw[start : start + _CHUNK_BYTES]
        content = stream.read(chunk.size)
        if len(content) < chunk.size:
            raise EOFError("it is truncated")
        chunk[:] = np.frombuffer(content, np.uint8)
    return raw.view(dtype).reshape(shape)


def create_corruption_error(path: Path, reason: str) -> FileError:
    return FileError(f"{path} is damaged: {reason}. Save, copy or download it again.")


def create_size_limit_error(path: Path, subject: str, limit: int) -> FileError:
    return FileError(
        f"{path}: {subject} is over the limit of {limit / 2**20:,.0f} MiB. "
        "Save it in smaller parts."
    )


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised while reading `path` to a one-line FileError."""
    try:
        yield
    except HaibalError:
        raise
    except FileNotFoundError as error:
        raise FileError(f"{path} does not exist. Locate the file, or choose another.") from error
    except PermissionError as error:
        raise FileError(f"{path} is not readable. Check its permissions.") from error
    except UnicodeEncodeError as error:
        raise FileError(f"{path} cannot be encoded in this locale. Use a UTF-8 locale.") from error
    except MemoryError as error:
        raise FileError(f"{path} does not fit in memory. Close other programs.") from error
    except Exception as error:
        # zipfile, zlib, numpy's header parser and h5py have no common error for damaged input.
        reason = " ".join(str(error).split())[:160].rstrip(".")
        raise create_corruption_error(path, reason or "it is truncated") from error
