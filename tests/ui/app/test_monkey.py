"""Random UI testing. The fixtures fail the test on exceptions and Qt warnings."""

import gc
from collections import Counter
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QApplication, QGraphicsItem, QWidget
from shiboken6 import Shiboken

from tests.support.ui_driver import process_events
from tests.support.ui_monkey import Monkey

MAX_GROWTH = {"widgets": 10, "Qt objects": 20, "documents": 0, "Python objects": 5000}


def clear_bounded_caches():
    """Empty the package's size-limited LRU caches, whose growth is not a leak."""
    cache_type = type(lru_cache(len))
    for item in gc.get_objects():
        is_own_cache = type(item) is cache_type and item.__module__.startswith("haibal_gui")
        if is_own_cache and item.cache_info().maxsize is not None:
            item.cache_clear()


def count_live_objects(driver):
    """Count live objects with every panel created and all documents closed."""
    for name in driver.window.docks:
        driver.window.show_dock(name)
    for document in list(driver.controller.documents):
        driver.controller.close_document(document)
    clear_bounded_caches()
    for _ in range(3):
        process_events()
        gc.collect()
    type_counts = Counter(type(item).__name__ for item in gc.get_objects())
    return {
        "widgets": len(QApplication.allWidgets()),
        "Qt objects": len(driver.window.findChildren(QObject)),
        "documents": type_counts["Document"] + type_counts["Scene"] + type_counts["Analysis"],
        "Python objects": type_counts.total(),
    }


@contextmanager
def forbid_thread_bound_garbage():
    """Fail if the garbage collector, which runs on any thread, would destroy a QObject.

    Widgets are exempt, because PySide defers their destruction to the main thread.
    """
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        type_names = {
            type(item).__name__
            for item in gc.garbage
            if issubclass(type(item), QObject | QGraphicsItem) and not isinstance(item, QWidget)
            if Shiboken.isValid(item) and Shiboken.ownedByPython(item)
        }
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not type_names


def test_random_actions_do_not_raise_or_leak_and_are_undoable(driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    driver.window.resize(1366, 768)
    monkey, counts = Monkey(driver, 1, tmp_path), []
    for example in ("attention", "broken", "mnist", "attention"):
        with forbid_thread_bound_garbage():
            driver.window.files.open_example(example)
            monkey.run_steps(500)
            monkey.undo_everything()
        counts.append(count_live_objects(driver))
    # Caches grow in some rounds, but a leak grows in every round.
    for category, tolerance in MAX_GROWTH.items():
        assert min(b[category] - a[category] for a, b in pairwise(counts)) <= tolerance, counts
    monkey.try_unused_commands()
    # Task timing changes the sequence, so a command that needs a rare state may not run.
    assert len(monkey.used_actions) >= 0.9 * len(driver.window.menus.actions)
