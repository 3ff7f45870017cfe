"""A bounded cache of values that are computed from a diagram and its weight files."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

from haibal_gui.core.errors import FileError
from haibal_gui.model.comparison import is_same_model
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.serialization.fingerprints import iter_source_files
from haibal_gui.serialization.referenced_files import list_referenced_files

T = TypeVar("T")
_SECOND_NS = 10**9
# The resolution of file timestamps, with and without a fractional part.
_FINE_RESOLUTION_NS, _COARSE_RESOLUTION_NS = 20 * 10**6, 2 * _SECOND_NS


class _FileStatus(NamedTuple):
    modified_ns: int
    changed_ns: int
    size: int
    inode: int

    @property
    def is_recent(self) -> bool:
        """Whether another write could still leave the timestamps as they are."""
        timestamp = max(self.modified_ns, self.changed_ns)
        resolution = _FINE_RESOLUTION_NS if timestamp % _SECOND_NS else _COARSE_RESOLUTION_NS
        return abs(time.time_ns() - timestamp) < resolution


def _read_file_status(path: Path) -> _FileStatus | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return _FileStatus(status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)


class _ModelState:
    """A snapshot of a diagram, with the status of every file that its weights are read from."""

    def __init__(self, diagram: Diagram, checkpoint: Path | None) -> None:
        self.diagram = diagram.create_snapshot()
        paths = [*list_referenced_files(diagram), *filter(None, [checkpoint])]
        for path in list(paths):
            with suppress(OSError, ValueError, FileError):  # Reading the weights reports these.
                paths.extend(iter_source_files(path))
        self._statuses = {path: _read_file_status(path) for path in paths}
        self.is_stable = not any(x and x.is_recent for x in self._statuses.values())

    def is_same_diagram(self, diagram: Diagram) -> bool:
        return (self.diagram.directory, self.diagram.source) == (
            diagram.directory,
            diagram.source,
        ) and is_same_model(self.diagram, diagram, ANNOTATION_TYPES)

    def has_changed_files(self) -> bool:
        return any(_read_file_status(path) != status for path, status in self._statuses.items())


class _Entry(Generic[T]):
    def __init__(self, state: _ModelState, key: object, value: T, byte_count: int) -> None:
        self.state, self.key, self.value, self.byte_count = state, key, value, byte_count


class ModelCache(Generic[T]):
    """A thread-safe LRU cache of at most `max_count` values and `max_bytes` bytes."""

    def __init__(
        self, max_count: int, max_bytes: int = 0, count_bytes: Callable[[T], int] = lambda _: 0
    ) -> None:
        self._max_count, self.max_bytes, self._count_bytes = max_count, max_bytes, count_bytes
        self._entries: list[_Entry[T]] = []  # The least recently used is first.
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get_or_create(
        self, diagram: Diagram, checkpoint: Path | None, key: object, create: Callable[[Diagram], T]
    ) -> T:
        """Return the value for `key`, or call `create` on a snapshot of `diagram`.

        A value is reused only while the model, its weight files and `checkpoint` are unchanged.
        """
        key = key, checkpoint
        with self._lock:
            for entry in reversed(self._entries):
                if entry.key == key and entry.state.is_same_diagram(diagram):
                    self._entries.remove(entry)
                    if entry.state.has_changed_files():
                        break
                    self._entries.append(entry)
                    return entry.value
        state = _ModelState(diagram, checkpoint)
        value = create(state.diagram.create_snapshot())
        if state.is_stable and (byte_count := self._count_bytes(value)) <= self.max_bytes:
            with self._lock:
                self._entries.append(_Entry(state, key, value, byte_count))
                while (
                    len(self._entries) > self._max_count
                    or sum(x.byte_count for x in self._entries) > self.max_bytes
                ):
                    del self._entries[0]
        return value
