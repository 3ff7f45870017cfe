"""Tasks are cancellable and leave the interpreter settings unchanged."""

import gc
import sys
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest

from haibal_gui.core.errors import CancelledError, FileError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.editing import placement
from haibal_gui.ui.canvas import image_export, wire_painting
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import analyze_nodes, make_input, make_node


class Payload:
    pass


def build_long_chain():
    return analyze_nodes(
        make_input("n0", 4), *(make_node(f"n{n}", "Identity", f"n{n - 1}") for n in range(1, 300))
    )


@pytest.mark.parametrize(
    "work",
    [
        lambda analysis, progress: analyze_diagram(analysis.diagram, None, progress),
        lambda analysis, progress: placement.compute_clean_up(analysis.top, (), progress),
        lambda analysis, progress: image_export.render_snippet(analysis, None, progress),
        image_export.render_svg,
    ],
    ids=["resolve", "clean up", "snippet", "SVG"],
)
def test_work_can_be_cancelled_halfway(qapp, work):
    def progress(fraction, description):
        if 0.3 < fraction < 0.95:
            raise CancelledError("Cancelled.")

    with pytest.raises(CancelledError):
        work(build_long_chain(), progress)


def test_chunked_svg_is_one_document_with_every_node(qapp):
    chunks = image_export.render_svg(build_long_chain())
    texts = ElementTree.fromstring(b"".join(chunks)).itertext()
    assert len(chunks) > 5
    assert [text for text in texts if text.startswith("n")] == [f"n{n}" for n in range(300)]


@pytest.mark.parametrize("seed", range(5))
def test_joined_wires_cover_the_same_pixels(seed):
    def covered(lines, starts, ends):
        return {
            (line, coordinate)
            for line, start, end in zip(lines, starts, ends, strict=True)
            for coordinate in range(int(min(start, end)), int(max(start, end)))
        }

    random = np.random.default_rng(seed)
    lines, starts = random.integers(-64, -40, 900), random.integers(-64, 900, 900)
    ends = np.maximum(starts + random.integers(-40, 40, 900), -64)
    joined = wire_painting._merge_segments(*np.array([lines, starts, ends], float))
    assert len(joined[0]) < 600 and covered(*joined) == covered(lines, starts, ends)


def test_windows_and_tasks_do_not_change_interpreter_settings(window_factory):
    def get_settings(*_):
        return (
            gc.isenabled(),
            gc.get_threshold(),
            gc.get_freeze_count() > 0,
            sys.getswitchinterval(),
        )

    gc.freeze()
    try:
        expected, window = get_settings(), window_factory()
        task = window.task_runner.start_task("", get_settings, id)
        assert task.finished.wait(60)
        assert task.result == get_settings() == expected
    finally:
        gc.unfreeze()


def test_failed_task_releases_its_locals(window, qtbot):
    weak_references = []

    def work(_):
        payload = Payload()
        weak_references.append(weakref.ref(payload))
        raise FileError("No.") from KeyError()

    with pause_garbage_collection():
        window.task_runner.run_task("", work, id, id).finished.wait(60)
        assert weak_references[0]() is None
