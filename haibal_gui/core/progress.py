"""Progress reporting and cancellation for long-running tasks."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

# Called with the completed fraction and a description. It raises Cancelled to stop the task.
ProgressCallback = Callable[[float, str], None]

_ITEMS_PER_REPORT = 128


def ignore_progress(fraction: float, description: str) -> None:
    """Ignore a progress report."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps a subtask's progress to the range `start` to `end`."""
    return lambda fraction, description: progress(start + fraction * (end - start), description)


def iter_with_progress(items: Collection[T], progress: ProgressCallback) -> Iterator[T]:
    """Yield `items`, reporting `progress` at intervals."""
    for index, item in enumerate(items):
        if not index % _ITEMS_PER_REPORT:
            progress(index / len(items), "")
        yield item
