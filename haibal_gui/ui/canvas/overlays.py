"""Overlay widgets of the canvas: status messages, fix buttons and the inline editor."""

import numpy as np
from PySide6.QtCore import QPoint, Qt, QTimer, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from haibal_gui.editing import node_edits
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.ui.canvas.painter import MIN_CARD_ZOOM
from haibal_gui.ui.canvas.render_data import list_node_problems
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.documents.fix_actions import build_fix_actions
from haibal_gui.ui.documents.recovery import PendingText
from haibal_gui.ui.documents.scene import FRAME, SHAPE
from haibal_gui.ui.widgets.controls import clear_layout, create_button, create_column, create_label

_DEBOUNCE_MS = 120
_CLEARANCE_PIXELS = 10
_SEARCH_STEP_PIXELS = 12


class Toast(QWidget):
    """A status message that hides after a timeout."""

    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.label = create_label(role="toast", wrap=True)
        self.setLayout(create_column(self.label))
        self._canvas, self._timer = canvas, QTimer(self, singleShot=True)
        self._timer.timeout.connect(self.hide)
        canvas.editor.status_message.connect(self.show_message)
        self.hide()

    def show_message(self, text: str) -> None:
        self.label.setText(text[:600])
        self.label.ensurePolished()
        width = min(
            self.label.fontMetrics().horizontalAdvance(text) + 44, self._canvas.width() - 40, 560
        )
        self.resize(width, self.label.heightForWidth(width))
        self.move((self._canvas.width() - width) // 2, 14)
        self.show()
        self.raise_()
        self._timer.start(2500 + 45 * len(self.label.text()))


class FixBar(QWidget):
    """Buttons for the selected node's verified fixes, in the nearest space without a node."""

    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas)
        self.setObjectName("fixes")
        self._canvas, self._buttons = canvas, create_column(spacing=4)
        self.setLayout(self._buttons)
        # Verifying fixes is expensive, so debounce it.
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._populate_buttons)
        for signal in (
            canvas.editor.selection_changed,
            canvas.editor.graph_changed,
            canvas.editor.graph_reset,
        ):
            signal.connect(self._schedule_update)
        canvas.editor.fix_verifier.fixes_verified.connect(self._populate_buttons)
        canvas.view_changed.connect(self._update_position)
        self.hide()

    def _schedule_update(self) -> None:
        self.hide()
        clear_layout(self._buttons)
        node = self._canvas.editor.selected_node
        if node and node.name in self._canvas.editor.graph_analysis.nodes_with_diagnostics:
            self._debounce_timer.start()

    def _populate_buttons(self) -> None:
        editor = self._canvas.editor
        clear_layout(self._buttons)
        root, subnet_path = editor.analysis.top, editor.document.subnet_path
        for problem in (
            list_node_problems(editor.graph_analysis, editor.selected_node.name, root, subnet_path)[
                :1
            ]
            if editor.selected_node
            else ()
        ):
            for text, fix in build_fix_actions(self, editor, problem):
                fix_button = create_button(text[:80], fix, "fix")
                fix_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
                self._buttons.addWidget(fix_button, 0, Qt.AlignmentFlag.AlignLeft)
        self._update_position()

    def _update_position(self) -> None:
        node = self._canvas.editor.selected_node
        position = None
        if self._buttons.count() and node and self._canvas.view.zoom >= MIN_CARD_ZOOM:
            self.show()
            self.adjustSize()
            position = self._find_free_position(node.name)
        self.setVisible(position is not None)
        if position is not None:
            self.move(position)

    def _find_free_position(self, name: str) -> QPoint | None:
        """Return the position nearest to node `name` where the buttons cover no node."""
        canvas, view, width, height = self._canvas, self._canvas.view, self.width(), self.height()
        nodes = canvas.scene.nodes
        rows = nodes.find_intersecting_rows(canvas.get_visible_box())
        if canvas.scene.rows.get(name, -1) not in rows:
            return None
        xs = np.arange(4, canvas.width() - width, _SEARCH_STEP_PIXELS)
        ys = np.arange(4, canvas.height() - height, _SEARCH_STEP_PIXELS)[:, np.newaxis]
        rect = view.to_screen_rect(canvas.scene.get_box(name))
        distances = np.hypot(
            (xs + width / 2 - rect.center().x()) / 2, ys + height / 2 - rect.bottom() - 8
        )
        boxes = (nodes.data[rows[nodes.data[rows, SHAPE] != FRAME], :4] - view[:2] * 2) * view.zoom
        margins = np.array([-width, -height, 0, 0]) + _CLEARANCE_PIXELS * np.array([-1, -1, 1, 1])
        for left, top, right, bottom in (boxes + margins).tolist():
            distances[
                slice(*np.searchsorted(ys[:, 0], (top, bottom))),
                slice(*np.searchsorted(xs, (left, right))),
            ] = np.inf
        if not np.isfinite(distances).any():
            return None
        row, column = divmod(int(distances.argmin()), len(xs))
        return QPoint(int(xs[column]), int(ys[row, 0]))


class InPlaceEditor(QPlainTextEdit):
    """Inline editor for a node's name, or the text of a note or a frame."""

    cancelled = Signal()

    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas)
        self.setObjectName("in_place")
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.document().setDocumentMargin(1)
        self._canvas = canvas
        self._name: str | None = None
        canvas.view_changed.connect(self._update_position)
        canvas.editor.about_to_change.connect(self.commit_text)
        self.hide()

    def edit_node(self, name: str) -> None:
        canvas = self._canvas
        canvas.editor.reveal_requested.emit(name, "")
        node = canvas.scene.graph_analysis.graph.nodes[name]
        is_note = node.type == "Note"
        self.setPlainText(
            str(node.params.get("text", "")) if node.type in ANNOTATION_TYPES else name
        )
        self.setLineWrapMode(self.LineWrapMode.WidgetWidth if is_note else self.LineWrapMode.NoWrap)
        self.selectAll()
        self._name = name
        self._update_position()
        self.show()
        self.setFocus()

    def _update_position(self) -> None:
        if self._name is not None:
            box = self._canvas.view.to_screen_rect(self._canvas.scene.get_box(self._name))
            is_multiline = self.lineWrapMode() == self.LineWrapMode.WidgetWidth
            box.setWidth(min(max(box.width(), 190), 600))
            box.setHeight(
                min(max(box.height(), 80), 400)
                if is_multiline
                else self.fontMetrics().height() + 12
            )
            self.setGeometry(box.toRect())

    def _close_editor(self) -> None:
        if self._name is not None:
            self._name = None
            if self.hasFocus():
                self._canvas.setFocus()
            self.hide()

    def get_pending_text(self) -> PendingText | None:
        graph_analysis, text = self._canvas.editor.graph_analysis, self.toPlainText()
        node = None if self._name is None else graph_analysis.graph.nodes.get(self._name)
        if node is None or node.type not in ANNOTATION_TYPES or text == node.params.get("text", ""):
            return None
        return PendingText(graph_analysis.graph_id, node.name, text)

    def commit_text(self) -> None:
        name, text, editor = self._name, self.toPlainText(), self._canvas.editor
        self._close_editor()
        if not self.document().isModified():
            return
        if name is not None and editor.graph_analysis.graph.nodes[name].type in ANNOTATION_TYPES:
            with editor.record_edit("Edit text") as transaction:
                node_edits.set_params(transaction, name, {"text": text})
        elif name is not None:
            editor.rename_node(name, " ".join(text.splitlines()).strip())

    def keyPressEvent(self, event: QKeyEvent) -> None:
        is_line_break = event.modifiers() & Qt.KeyboardModifier.ShiftModifier
        if event.key() == Qt.Key.Key_Escape:
            self._close_editor()
            self.cancelled.emit()
        elif (
            event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter, Qt.Key.Key_Tab)
            and not is_line_break
        ):
            self.commit_text()
        else:
            super().keyPressEvent(event)
        event.accept()

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if event.reason() != Qt.FocusReason.PopupFocusReason:
            self.commit_text()
