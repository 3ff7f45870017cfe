"""Seeded random (monkey) testing of the main window."""

import random
from unittest.mock import patch

import numpy as np
from PySide6.QtCore import QMimeData, QPointF, Qt, QTimer
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QApplication,
    QComboBox,
    QDialog,
    QFileDialog,
    QHeaderView,
    QInputDialog,
    QLineEdit,
    QMessageBox,
    QPlainTextEdit,
    QTabBar,
    QWidget,
)
from shiboken6 import isValid

from haibal_gui.analysis.diagram_analysis import iter_graph_diagnostics
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.runtime.training import process
from haibal_gui.serialization import diagram_json
from haibal_gui.ui import library
from haibal_gui.ui.canvas.render_data import get_display_data
from haibal_gui.ui.canvas.tooltips import build_tooltip
from haibal_gui.ui.documents import scene as columns
from haibal_gui.ui.panels.shape_model import ShapeModel
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import make_input, make_node
from tests.support.ui_driver import (
    NO_MODIFIER,
    Button,
    Modifier,
    answer_dialog,
    build_file_mime_data,
    process_events,
)

TEXTS = (
    *("1", "2", "8", "0", "-1", "0.5", "3, 3", "6, 6, 2", "T, 8", "n", "n * 2", "n = 4", "T = 5"),
    *("same", "relu", "true", "[", "1 // 0", "a", "input", "<b>&x", "../é", "", "9" * 30),
)
QUICK_DROP_QUERIES = (
    *("input 8 8 3", "input T 8", "dense 8", "dense n relu", "conv2d 4 3", "mha 2 4", "add", "mlp"),
    *("lstm 4 return_state", "flatten", "define weights", "output", "residual x2", "block"),
    *("transformer enc 8 2 x2", "bidirectional", "concatenate", "note hello", "frame"),
)
KEYS = (
    *("Left", "Right", "Up", "Down", "Shift+Right", "Alt+Down", "Return", "Return", "Esc", "Esc"),
    *("Tab", "Del", "Backspace", "Ctrl+Z", "Ctrl+Z", "Ctrl+Y", "Ctrl+C", "Ctrl+V", "F2"),
)
CONTROLS = (QLineEdit, QPlainTextEdit, QAbstractButton, QComboBox, QAbstractItemView, QTabBar)
MAX_NODE_COUNT, MAX_TAB_COUNT, MAX_PARAMETER_COUNT = 80, 4, 3_000_000


def snapshot_scene(scene, editor):
    """Return everything that `scene` would paint, independent of its row order."""
    nodes, location = scene.nodes.data, (editor.analysis.top, editor.document.subnet_path)
    node_states = {
        name: (
            nodes[row, : columns.LINK].tolist(),
            scene.names.get(int(nodes[row, columns.LINK])),
            get_display_data(scene, name, *location),
        )
        for name, row in scene.rows.items()
    }
    wires = np.delete(scene.wires.data, [columns.SOURCE, columns.TARGET], axis=1)
    return node_states | {
        end: repr((wires[row].tolist(), scene.get_wire_corners([row]).tolist()))
        for row, end in scene.wire_targets.items()
    }


def assert_views_consistent(window):
    """Assert that the incrementally updated views equal views built from scratch."""
    editor = window.editor
    fresh = analyze_diagram(editor.diagram.create_snapshot(), editor.analysis.size_overrides)
    assert [(path, f.message) for path, f in iter_graph_diagnostics(editor.analysis.top)] == [
        (path, f.message) for path, f in iter_graph_diagnostics(fresh.top)
    ]
    actual = snapshot_scene(window.canvas.scene, editor)
    expected = snapshot_scene(
        columns.Scene(fresh.get_graph_analysis(editor.document.subnet_path)), editor
    )
    assert actual.keys() == expected.keys()
    for key in actual:
        assert actual[key] == expected[key], (actual[key], expected[key])
    model, other = window.shape_panel.table.table_model, ShapeModel(editor)
    other.set_columns(model.shape_rows.columns)
    other.set_filter(window.shape_panel.filter_edit.text())
    header = window.shape_panel.table.horizontalHeader()
    other.sort(header.sortIndicatorSection(), header.sortIndicatorOrder())
    for each in (model, other):
        while not each.shape_rows.is_complete:
            each.continue_search()
    assert model.rowCount() == other.rowCount()
    for row_index in range(min(model.rowCount(), 200)):
        assert (
            model.shape_rows.get_row(row_index).cells == other.shape_rows.get_row(row_index).cells
        )


class Monkey:
    def __init__(self, driver, seed, directory, skips_waiting=False):
        """With `skips_waiting`, tasks and timers are not awaited, so runs are not reproducible."""
        self.skips_waiting = skips_waiting
        self.driver, self.window, self.editor = driver, driver.window, driver.controller
        self.random, self.directory = random.Random(seed), directory
        self.log, self.used_actions = [], set()
        self._initial_texts, self._open_dialogs = {}, []
        self._timer = QTimer(interval=1, timeout=self._poll_dialog)

    @patch.object(process, "find_spec", lambda name: None)  # Never start real training.
    def run_steps(self, steps):
        moves = {
            self.trigger_action: 22,
            self.type_quick_drop: 12,
            self.click_canvas: 14,
            self.drag_wire: 10,
            self.drag_pointer: 6,
            self.interrupt_drag: 2,
            self.press_key: 9,
            self.operate_control: 18,
            self.drop_data: 4,
            self.scroll_view: 3,
            self.use_context_menu: 2,
            self.open_example: 1,
            self.load_trained_model: 0.5,
            self.load_training_data: 0.7,
        }
        self._timer.start()
        try:
            for _ in range(steps):
                self._limit_document_size()
                move = self.random.choices(list(moves), list(moves.values()))[0]
                self.log.append(move.__name__)
                self.driver.activate_window()
                move()
                self._wait_until_idle()
                if self.random.random() < 0.25:
                    assert_views_consistent(self.window)
            self.driver.wait_until(lambda: not self.window.task_runner.running_tasks)
            self._wait_until_idle()
        finally:
            self._timer.stop()

    @patch.object(process, "find_spec", lambda name: None)  # Never start real training.
    def try_unused_commands(self):
        """Find a selection that enables each unused command, and run it."""
        actions = self.window.menus.actions
        for begin in (lambda: self.window.files.open_example("attention"), self.load_trained_model):
            for name in sorted(actions.keys() - self.used_actions - {"quit"}):
                begin()
                for chosen in list(self.driver.nodes):
                    self.editor.set_selection([chosen])
                    if actions[name].isEnabled():
                        self._timer.start()
                        self.used_actions.add(name)
                        actions[name].trigger()
                        self.run_steps(5)
                        break

    def undo_everything(self):
        self.window.commit_pending_input()
        for document in self.editor.documents:
            self.editor.activate_document(document)
            self._undo_to_the_start()

    def _undo_to_the_start(self):
        document = self.editor.document
        while document.history.undo_stack:
            self.editor.undo()
        assert_views_consistent(self.window)
        text = diagram_json.to_text(document.diagram)
        assert text == self._initial_texts.get(document.document_id, text)

    def _limit_document_size(self):
        editor = self.editor
        for document in editor.documents:
            if not document.history.undo_stack:
                self._initial_texts.setdefault(
                    document.document_id, diagram_json.to_text(document.diagram)
                )
        heavy = editor.analysis.top.costs.get_total().parameters > MAX_PARAMETER_COUNT
        if (
            heavy
            or len(editor.documents) > MAX_TAB_COUNT
            or len(self.driver.nodes) > MAX_NODE_COUNT
        ):
            self.window.commit_pending_input()
            self._undo_to_the_start()
            editor.close_document(editor.document)

    def _wait_until_idle(self):
        process_events()
        while popup := QApplication.activePopupWidget():
            popup.close()
        if QApplication.activeModalWidget():
            self.driver.wait_until(lambda: not QApplication.activeModalWidget())
        for dialog in self.window.findChildren(QDialog):
            if dialog.isVisible():
                self._answer_dialog(dialog)
        # Always draw the number, so that task timing does not change the random sequence.
        wait_roll = self.random.random()
        if not self.skips_waiting:
            self._run_timers()
        if wait_roll < 0.1:
            self.window.task_runner.cancel_tasks()
        if self.window.task_runner.running_tasks and (wait_roll < 0.7 or not self.skips_waiting):
            self.driver.wait_until(
                lambda: (
                    not (self.window.task_runner.running_tasks or QApplication.activeModalWidget())
                )
            )

    def _run_timers(self):
        for timer in self.window.findChildren(QTimer):
            if isValid(timer) and timer.isSingleShot() and timer.isActive():
                timer.stop()
                timer.timeout.emit()
        process_events()

    def _choose_random(self, options):
        options = list(options)
        return self.random.choice(options) if options else None

    def _poll_dialog(self):
        dialog = QApplication.activeModalWidget()
        if dialog and dialog not in self._open_dialogs:
            self._open_dialogs.append(dialog)
            QTimer.singleShot(0, lambda: self._answer_modal(dialog))

    def _answer_modal(self, dialog):
        try:
            if QApplication.activeModalWidget() is dialog:
                self._answer_dialog(dialog)
        finally:
            self._open_dialogs.remove(dialog)

    def _answer_dialog(self, dialog):
        self.log.append(f"  {type(dialog).__name__}")
        if self.random.random() < 0.15:
            dialog.reject()
        elif isinstance(dialog, QFileDialog):
            saving = dialog.acceptMode() == QFileDialog.AcceptMode.AcceptSave
            path = self.directory / self._choose_random("abc") if saving else self._choose_file()
            answer_dialog(dialog, path)
        elif isinstance(dialog, QInputDialog):
            answer_dialog(dialog, self._choose_random(("Block", "Block", "Part", *TEXTS[-6:])))
        elif isinstance(dialog, QMessageBox):
            self._choose_random(dialog.buttons()).click()
        elif button := self._choose_random(
            b for b in dialog.findChildren(QAbstractButton) if b.isVisible()
        ):
            button.click()
        if dialog in self.window.findChildren(QDialog) and dialog.isVisible():
            dialog.reject()

    def _choose_file(self):
        return self._choose_random(sorted(self.directory.glob("[!.]*"))) or self.directory

    def _choose_canvas_point(self):
        canvas = self.driver.canvas
        return QPointF(*(self.random.uniform(2, side - 2) for side in canvas.size().toTuple()))

    def _choose_visible_point(self, points):
        inside = self.driver.canvas.rect().contains
        return (
            self._choose_random(point for point in points if inside(point.toPoint()))
            or self._choose_canvas_point()
        )

    def _choose_node_point(self):
        return self._choose_visible_point(map(self.driver.get_node_position, self.driver.nodes))

    def _choose_port_point(self, is_output):
        canvas = self.driver.canvas
        hits = (
            h
            for h in canvas.scene.find_ports_in(canvas.get_visible_box())
            if h.is_output == is_output
        )
        return self._choose_visible_point(
            canvas.view.to_screen(*canvas.scene.get_port_position(hit)) for hit in hits
        )

    def _choose_point(self):
        wires = (
            self.driver.get_wire_position(*end)
            for end in self.driver.canvas.scene.wire_targets.values()
        )
        ways = (
            self._choose_canvas_point,
            self._choose_node_point,
            self._choose_node_point,
            lambda: self._choose_visible_point(wires),
        )
        return self._choose_random(ways)()

    def trigger_action(self):
        actions = self.window.menus.actions
        enabled = [name for name in actions if actions[name].isEnabled() and name != "quit"]
        # Prefer unused commands, then those that restructure the diagram.
        often = {"subnet", "enter", "unpack", "duplicate", "rejoin", "undo", "replace", "paste"}
        unused = [name for name in enabled if name not in self.used_actions]
        name = self._choose_random(unused or [*enabled, *[n for n in enabled if n in often] * 6])
        self.log.append(f"  {name}")
        self.used_actions.add(name)
        actions[name].trigger()
        if name in ("replace", "rename", "find", "note") and self.random.random() < 0.8:
            self.driver.type_text(
                self._choose_random(QUICK_DROP_QUERIES if name == "replace" else TEXTS) + "\n"
            )

    def type_quick_drop(self):
        line = self._choose_random(
            QUICK_DROP_QUERIES if self.random.random() < 0.7 else LAYER_REGISTRY
        )
        self.log.append(f"  {line}")
        self.driver.canvas.setFocus()
        self.driver.type_text(line + "\n")

    def click_canvas(self):
        if self.random.random() < 0.15:
            self.driver.double_click(self._choose_point())
        else:
            self.driver.click(
                self._choose_point(),
                held=self._choose_random((NO_MODIFIER, NO_MODIFIER, Modifier.ShiftModifier)),
            )

    def drag_wire(self):
        from_output = self.random.random() < 0.7
        self.driver.drag(
            self._choose_port_point(from_output),
            self._choose_port_point(self.random.random() < 0.15),
        )

    def drag_pointer(self):
        self.driver.drag(self._choose_point(), self._choose_point())

    def interrupt_drag(self):
        with self.driver.hold_drag(
            self._choose_random((self._choose_node_point(), self._choose_port_point(False))),
            self._choose_point(),
        ):
            self._choose_random((self.press_key, self.trigger_action, self.scroll_view))()
            self._wait_until_idle()

    def press_key(self):
        self.log.append(f"  {(key := self._choose_random(KEYS))}")
        self.driver.press_keys(key)

    def operate_control(self):
        """Operate a random visible control in any panel."""
        controls = [
            widget
            for widget in self.window.findChildren(QWidget)
            if isinstance(widget, CONTROLS)
            and widget.isEnabled()
            and not widget.visibleRegion().isEmpty()
            and widget.window() is self.window
            and widget.parent().objectName() != "toolbar"
        ]
        widget = self._choose_random(controls)
        self.log.append(f"  {type(widget).__name__} {widget.objectName()}")
        if isinstance(widget, QLineEdit | QPlainTextEdit):
            widget.setFocus()
            widget.selectAll()
            self.log.append(
                f"  {(text := self._choose_random(TEXTS) + self._choose_random(('', chr(10))))!r}"
            )
            self.driver.type_text(text) if text else self.driver.press_keys("Backspace")
        elif isinstance(widget, QComboBox):
            widget.setFocus()
            self.driver.press_keys(
                *[self._choose_random(("Down", "Down", "Up"))] * self.random.randint(1, 2)
            )
        elif isinstance(widget, QAbstractButton):
            self.driver.click(widget.visibleRegion().boundingRect().center(), on=widget)
        else:
            rows = isinstance(widget, QAbstractItemView) and not isinstance(widget, QHeaderView)
            on = widget.viewport() if rows else widget
            visible_rect = on.visibleRegion().boundingRect()
            sides = (
                (visible_rect.left(), visible_rect.right()),
                (visible_rect.top(), visible_rect.bottom()),
            )
            point = QPointF(*(self.random.uniform(*side) for side in sides))
            self._choose_random((self.driver.click, self.driver.click, self.driver.double_click))(
                point, on=on
            )

    def drop_data(self):
        tree = self.window.palette_panel.tree
        items = tree.findItems("", Qt.MatchFlag.MatchContains | Qt.MatchFlag.MatchRecursive)
        layer = tree.mimeData([self._choose_random(item for item in items if item.parent())])
        text = QMimeData()
        text.setText(self._choose_random((self.driver.serialize_diagram(), *TEXTS[:3])))
        self.driver.drop_data(
            self._choose_random((layer, layer, text, build_file_mime_data(self._choose_file()))),
            self._choose_point(),
        )

    def scroll_view(self):
        held = self._choose_random((NO_MODIFIER, Modifier.ControlModifier))
        self.driver.scroll_wheel(
            self._choose_canvas_point(), (0, self.random.randint(-360, 360)), held
        )
        build_tooltip(self.driver.canvas, self._choose_point())

    def use_context_menu(self):
        self.driver.click(self._choose_point(), button=Button.RightButton)
        if menu := QApplication.activePopupWidget():
            action = self._choose_random(a for a in menu.actions() if a.objectName())
            menu.close()
            if action:
                self.log.append(f"  {action.text()}")
                action.trigger()

    def open_example(self):
        self.window.files.open_example(
            self._choose_random(library.EXAMPLES[:3] + library.EXAMPLES[-1:])
        )

    def load_trained_model(self):
        """Load a diagram with a checkpoint, which enables the weight commands."""
        file = self.directory / "trained.npz"
        np.savez(file, **{"a.kernel": np.ones((4, 2), "float32"), "a.bias": np.ones(2, "float32")})
        layers = (
            make_node("a", "Dense", "x", units=2),
            make_node("d", "DefineWeights", "a", name="a"),
        )
        self.driver.load_nodes(make_input("x", 4), *layers, checkpoint={"file": str(file)})
        self.editor.set_selection([self._choose_random("ad")])

    def load_training_data(self):
        """Load a classifier with data, and show a page of the Train panel."""
        file = self.directory / "samples.npz"
        np.savez(file, x=np.eye(4, dtype="float32").repeat(5, 0), label=np.arange(20) // 5)
        head = make_node("a", "Dense", "x", units=self._choose_random((3, 4, 4)))
        self.driver.load_nodes(make_input("x", 4), head, extra={"training": {"data": str(file)}})
        tabs = self.window.show_dock("train_dock").tabs
        tabs.setCurrentIndex(self.random.randrange(tabs.count()))
