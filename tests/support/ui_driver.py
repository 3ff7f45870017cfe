"""The UI test driver. It sends events to the window, so Qt's routing and focus apply."""

from contextlib import contextmanager

from PySide6.QtCore import QEvent, QMimeData, QPoint, QPointF, Qt, QTimer, QUrl
from PySide6.QtGui import QDragEnterEvent, QDragMoveEvent, QDropEvent, QKeySequence, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import (
    QAbstractButton,
    QApplication,
    QFileDialog,
    QInputDialog,
    QLineEdit,
    QMessageBox,
    QWidget,
)

from haibal_gui.model.nodes import InputRef
from haibal_gui.serialization import diagram_json
from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.documents.scene import PortHit
from tests.support.diagrams import make_diagram

Button, Modifier = Qt.MouseButton, Qt.KeyboardModifier
LEFT, NO_MODIFIER = Button.LeftButton, Modifier.NoModifier
TIMEOUT_MS = 60_000


def process_events():
    QApplication.processEvents()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)


def build_file_mime_data(*paths):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(path) for path in paths])
    return data


def find_button(parent, text):
    return next(
        button
        for button in parent.findChildren(QAbstractButton)
        if button.isVisible() and text in (button.text(), button.text().replace("&", ""))
    )


def answer_dialog(dialog, answer):
    """`answer` is a button's text, a path or a text to enter. None cancels."""
    if answer is None:
        QTest.keyClick(dialog, Qt.Key.Key_Escape)
    elif isinstance(dialog, QInputDialog) and dialog.comboBoxItems():
        dialog.setTextValue(answer)
        dialog.accept()
    elif isinstance(dialog, QFileDialog | QInputDialog):
        field = dialog.findChild(QLineEdit, "fileNameEdit") or dialog.findChild(QLineEdit)
        field.setText(str(answer))
        dialog.accept()
    else:
        find_button(dialog, answer).click()


class UiDriver:
    """Simulates user input. Points are in canvas pixels unless a widget is given."""

    def __init__(self, window, qtbot):
        self.window, self.controller, self.canvas = window, window.editor, window.canvas
        self.qtbot = qtbot
        self.toasts = []
        window.editor.status_message.connect(self.toasts.append)

    @property
    def nodes(self):
        return self.controller.graph_analysis.graph.nodes

    @property
    def selected_names(self):
        return list(self.controller.selection)

    def serialize_diagram(self):
        return diagram_json.to_text(self.controller.diagram)

    def get_shape_text(self, name):
        return str(self.controller.graph_analysis.results[name].outputs[0])

    def load_nodes(self, *nodes, **header):
        self.controller.add_document(Document(make_diagram(*nodes, **header)))
        self.canvas.setFocus()
        process_events()

    def open_file(self, path):
        self.window.files.open_file(path)
        self.wait_for_tasks()

    def wait_until(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)

    def wait_for_tasks(self):
        self.wait_until(lambda: not self.window.task_runner.running_tasks)
        process_events()

    @contextmanager
    def assert_one_undo_step(self):
        """Assert that the block makes exactly one undo step, and that Undo and Redo round-trip."""
        history, before = self.controller.document.history, self.serialize_diagram()
        count = len(history.undo_stack)
        yield
        self.wait_for_tasks()
        after, selected = self.serialize_diagram(), self.selected_names
        assert after != before, self.toasts
        assert len(history.undo_stack) == count + 1
        self.press_keys("Ctrl+Z")
        assert self.serialize_diagram() == before
        self.press_keys("Ctrl+Shift+Z")
        assert self.serialize_diagram() == after
        self.controller.set_selection(selected)

    # Positions.

    def get_node_position(self, name):
        left, top, right, _ = self.canvas.scene.get_box(name)
        return self.canvas.view.to_screen((left + right) / 2, top + 14)

    def get_input_position(self, name, port=None, slot=0):
        scene = self.canvas.scene
        port_geometry = next(
            p for p in scene.geometries[name].inputs if port in (None, p.port) and p.slot == slot
        )
        hit = PortHit(name, port_geometry, False)
        return self.canvas.view.to_screen(*scene.get_port_position(hit))

    def get_output_position(self, name, index=0):
        hit = PortHit(name, self.canvas.scene.geometries[name].outputs[index], True)
        return self.canvas.view.to_screen(*self.canvas.scene.get_port_position(hit))

    def get_wire_position(self, name, port="input", slot=0):
        """Return the midpoint of the longest segment of the wire into `port` of node `name`."""
        scene = self.canvas.scene
        corners = scene.get_wire_corners([scene.find_wire_row(InputRef(name, port, slot))])[0]
        index = abs(corners[1:] - corners[:-1]).sum(axis=1).argmax()
        return self.canvas.view.to_screen(*((corners[index] + corners[index + 1]) / 2).tolist())

    def find_field(self, name):
        return next(w for w in self.window.findChildren(QWidget, name) if w.isVisible())

    # The keyboard.

    def activate_window(self):
        """Activate the window. Without a window manager, closing a dialog does not."""

        def request_activation():
            # Retry, because a task that finishes meanwhile can open another dialog.
            self.window.activateWindow()
            return self.window.isActiveWindow()

        if not (QApplication.activeModalWidget() or self.window.isActiveWindow()):
            self.wait_until(request_activation)

    def _get_focus_widget(self):
        self.activate_window()
        return QApplication.activePopupWidget() or QApplication.focusWidget() or self.window

    def press_keys(self, *keys):
        for sequence in keys:
            pressed = QKeySequence(sequence)[0]
            QTest.keyClick(self._get_focus_widget(), pressed.key(), pressed.keyboardModifiers())
            process_events()

    def type_text(self, text):
        for letter in text:
            code = Qt.Key.Key_Return if letter == "\n" else Qt.Key(ord(letter.upper()[0]))
            QTest.sendKeyEvent(
                QTest.KeyAction.Click, self._get_focus_widget(), code, letter, NO_MODIFIER
            )
        process_events()

    def fill_field(self, name, text):
        """Replace the text of the field with this object name."""
        field = self.find_field(name) if isinstance(name, str) else name
        self.window.inspector.ensureWidgetVisible(field)
        self.click(field)
        self.press_keys("Ctrl+A")
        self.type_text(text) if text else self.press_keys("Backspace")

    def choose_option(self, name, text):
        """Select `text` in a combo box."""
        box = self.find_field(name) if isinstance(name, str) else name
        box.setFocus()
        box.showPopup()
        assert box.findText(text) >= 0, [box.itemText(index) for index in range(box.count())]
        box.view().setCurrentIndex(box.model().index(box.findText(text), 0))
        QTest.keyClick(box.view(), Qt.Key.Key_Return)
        process_events()

    def trigger_action(self, name):
        """Trigger the action `name`."""
        action = self.window.menus.actions[name]
        assert action.isEnabled(), name
        action.trigger()
        process_events()

    # The mouse.

    def send_mouse_event(self, action, point, button=LEFT, held=NO_MODIFIER, on=None):
        if isinstance(point, QWidget):
            on, point = point, point.rect().center()
        on = on or self.canvas
        if on.window() is self.window:
            self.activate_window()
        window_point = on.mapTo(on.window(), QPointF(point)).toPoint()
        mouse_action = getattr(QTest.MouseAction, f"Mouse{action}")
        button = Button.NoButton if action == "Move" else button
        QTest.mouseEvent(mouse_action, on.window().windowHandle(), button, held, window_point)
        process_events()

    def click(self, point, **modifiers):
        self.send_mouse_event("Click", point, **modifiers)

    def double_click(self, point, **options):
        self.send_mouse_event("DClick", point, **options)

    def click_button(self, text, parent=None):
        """Click the button with this text."""
        self.click(find_button(parent or self.window, text))

    def click_row(self, view, row, column=0, **options):
        index = view.model().index(row, column)
        view.scrollTo(index)
        self.click(view.visualRect(index).center(), on=view.viewport(), **options)

    def select_nodes(self, *names):
        self.click(self.get_node_position(names[0]))
        for name in names[1:]:
            self.click(self.get_node_position(name), held=Modifier.ShiftModifier)

    @contextmanager
    def hold_drag(self, start, end, **options):
        self.send_mouse_event("Move", start, **options)
        self.send_mouse_event("Press", start, **options)
        self.send_mouse_event("Move", (QPointF(start) + QPointF(end)) / 2, **options)
        self.send_mouse_event("Move", end, **options)
        try:
            yield
        finally:
            self.send_mouse_event("Release", end, **options)

    def drag(self, start, end, **options):
        with self.hold_drag(start, end, **options):
            pass

    def scroll_wheel(self, point, angle_delta, held=NO_MODIFIER, pixels=(0, 0)):
        positions = QPointF(point), self.canvas.mapToGlobal(QPointF(point))
        deltas = QPoint(*pixels), QPoint(*angle_delta)
        event = QWheelEvent(
            *positions, *deltas, Button.NoButton, held, Qt.ScrollPhase.NoScrollPhase, False
        )
        QApplication.sendEvent(self.canvas, event)

    def drop_data(self, data, point):
        window_point = self.canvas.mapTo(self.window, QPointF(point))
        for event_class in (QDragEnterEvent, QDragMoveEvent, QDropEvent):
            event = event_class(window_point, Qt.DropAction.CopyAction, data, LEFT, NO_MODIFIER)
            QApplication.sendEvent(self.window.windowHandle(), event)
        process_events()

    def find_palette_item(self, title):
        match_flags = Qt.MatchFlag.MatchExactly | Qt.MatchFlag.MatchRecursive
        items = self.window.palette_panel.tree.findItems(title, match_flags)
        return next(item for item in items if item.parent())

    def drop_from_palette(self, title, point):
        self.drop_data(
            self.window.palette_panel.tree.mimeData([self.find_palette_item(title)]), point
        )

    def open_context_menu(self, point, on=None):
        """Right-click, and return the menu's actions by their text."""
        self.click(point, button=Button.RightButton, on=on)
        actions = QApplication.activePopupWidget().actions()
        return {action.text().replace("&", ""): action for action in actions if action.text()}

    def activate_menu_item(self, action):
        menu = QApplication.activePopupWidget()
        menu.setActiveAction(action)
        self.press_keys("Return")

    # Dialogs.

    @contextmanager
    def answer_dialogs(self, *answers, await_tasks=True):
        """Answer the dialogs that open in the block with `answers`. Yield the message box texts."""
        pending_answers, messages, unexpected_dialogs, seen = list(answers), [], [], []

        def poll_dialog():
            dialog = QApplication.activeModalWidget()
            if dialog is None or any(dialog is other for other in seen):
                return
            seen.append(dialog)
            if isinstance(dialog, QMessageBox):
                messages.append(dialog.text())
            if not pending_answers:
                unexpected_dialogs.append((type(dialog).__name__, messages[-1:]))
            answer = pending_answers.pop(0) if pending_answers else None
            # Use a separate timer, because the answer may open another dialog.
            QTimer.singleShot(0, dialog, lambda: send_answer(dialog, answer))

        def send_answer(dialog, answer):
            try:
                answer_dialog(dialog, answer)
            finally:
                if dialog.isVisible() and not isinstance(dialog, QFileDialog):
                    dialog.reject()

        timer = QTimer(interval=2, timeout=poll_dialog)
        timer.start()
        try:
            yield messages
            self.wait_until(lambda: not (pending_answers or QApplication.activeModalWidget()))
            if await_tasks:
                self.wait_for_tasks()
        finally:
            timer.stop()
        assert not unexpected_dialogs
