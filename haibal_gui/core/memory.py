"""Pausing cyclic garbage collection around one load."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Pause collection during one bounded step that allocates many objects and no garbage.

    Only the call that disabled collection enables it again, so calls may nest or overlap.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
