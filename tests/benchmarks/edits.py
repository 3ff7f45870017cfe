"""Measure how long edits block the event loop: `python -m tests.benchmarks.edits NODE_COUNT`."""

import sys
import time
from itertools import pairwise

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLineEdit

from tests.benchmarks import graphs, timing
from tests.benchmarks.canvases import show_window

_SETTLE_SECONDS = 0.35  # Panels update on debounce timers after an edit.


def measure_longest_block(window, action):
    """Return the longest interval of a 1 ms timer from `action` until the window is idle."""
    loop, ticks = QEventLoop(), [time.perf_counter()]
    deadline = float("inf")

    def run_action():
        nonlocal deadline
        action()
        deadline = time.perf_counter() + _SETTLE_SECONDS

    def record_tick():
        nonlocal deadline
        ticks.append(time.perf_counter())
        if window.task_runner.running_tasks:
            deadline = ticks[-1] + _SETTLE_SECONDS
        elif ticks[-1] > deadline:
            loop.quit()

    timer = QTimer(interval=1, timerType=Qt.TimerType.PreciseTimer, timeout=record_tick)
    timer.start()
    QTimer.singleShot(0, run_action)
    loop.exec()
    timer.stop()
    return max(end - start for start, end in pairwise(ticks)) * 1e3


def measure_edits(node_count):
    """Return the longest block of each edit."""
    window, blocks = show_window(), {}
    controller, actions = window.editor, window.menus.actions
    node_name = graphs.get_middle_convolution(node_count)

    def measure_edit(label, action):
        nodes_before = dict(controller.graph_analysis.graph.nodes)
        blocks[label] = measure_longest_block(window, action)
        if dict(controller.graph_analysis.graph.nodes) == nodes_before:
            raise SystemExit(f'The edit "{label}" did not change the diagram.')

    def select_node(name):
        measure_longest_block(window, lambda: controller.reveal_node((name,)))

    def type_digit(field_name):
        field = window.inspector.findChild(QLineEdit, field_name)
        field.setCursorPosition(1)
        QTest.keyClick(field, "1")

    def move_selection():
        QTest.keyClick(window.canvas, Qt.Key.Key_Up, Qt.KeyboardModifier.AltModifier)

    path = graphs.write_diagram(node_count)
    measure_longest_block(window, lambda: window.files.open_file(path))
    select_node(node_name)
    measure_edit("set a kernel size", lambda: type_digit("kernel_size"))
    measure_edit("rename a node", lambda: controller.rename_node(node_name, "renamed"))
    select_node("n0")
    measure_edit("set the input shape", lambda: type_digit("shape"))
    measure_edit("undo the input shape", actions["undo"].trigger)
    select_node("n1")
    measure_edit("delete the first layer", actions["delete"].trigger)
    measure_edit("undo the deletion", actions["undo"].trigger)
    measure_longest_block(window, actions["select_all"].trigger)
    measure_edit("move all nodes", move_selection)
    measure_edit("cut all nodes", actions["cut"].trigger)
    measure_edit("paste all nodes", actions["paste"].trigger)
    return blocks


if __name__ == "__main__":
    application = QApplication([])
    timing.exit_with_result(measure_edits(int(sys.argv[1])))
