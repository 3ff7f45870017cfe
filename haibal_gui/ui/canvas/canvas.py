"""The canvas widget, which translates mouse and keyboard input into gestures and edits."""

from collections.abc import Callable

from PySide6.QtCore import QEvent, QKeyCombination, QPoint, QPointF, Qt, QTimer, Signal
from PySide6.QtGui import (
    QContextMenuEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDragMoveEvent,
    QDropEvent,
    QFocusEvent,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
)
from PySide6.QtWidgets import QApplication, QToolTip

from haibal_gui.editing.layer_search import SearchMatch
from haibal_gui.layout.metrics import GRID
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, SubnetInstance
from haibal_gui.model.nodes import Wire
from haibal_gui.ui import library
from haibal_gui.ui.canvas import insertion, key_bindings, tooltips
from haibal_gui.ui.canvas.gestures import (
    Gesture,
    MoveGesture,
    PanGesture,
    ResizeGesture,
    RubberBandGesture,
)
from haibal_gui.ui.canvas.labels import Label, draw_label
from haibal_gui.ui.canvas.minimap import Minimap
from haibal_gui.ui.canvas.node_search import FindPopup
from haibal_gui.ui.canvas.overlays import FixBar, InPlaceEditor, Toast
from haibal_gui.ui.canvas.pickers import QuickDrop
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.canvas.weight_rows import find_weight_at
from haibal_gui.ui.canvas.wire_gesture import WireGesture
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import escape_tooltip

LAYER_MIME = "application/x-haibal-layer"

_Button, _Key, _Modifier = Qt.MouseButton, Qt.Key, Qt.KeyboardModifier
_RESIZE_HANDLE_SIZE = 18
_TAB = QKeyCombination(_Key.Key_Tab)


class Canvas(Viewport):
    """An editable viewport, with its overlays and the active drag gesture."""

    context_menu_requested = Signal(QPoint)
    data_dropped = Signal(object, object)  # QMimeData other than a layer, and the scene position.

    minimap: Minimap
    inline_editor: InPlaceEditor
    quick_drop_popup: QuickDrop
    find_popup: FindPopup

    def __init__(self, editor: DocumentController) -> None:
        super().__init__(editor)
        self.setObjectName("canvas")
        self.setAccessibleName("Diagram")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMouseTracking(True)
        self.setAcceptDrops(True)
        self.gesture: Gesture | None = None
        self.decorations: list[Callable[[QPainter], None]] = []  # Overlay painters of panels.
        self._pointer: QPointF | None = None
        self.hovered_node: str | None = None
        self._is_space_pressed = False
        self._selected_before: str | None = None  # A double click's first press deselects it.
        self._edge_scroll_timer = QTimer(self, interval=16)
        self._edge_scroll_timer.timeout.connect(self._scroll_at_edge)
        self.minimap, self.toast = Minimap(self), Toast(self)
        self.fix_bar, self.inline_editor = FixBar(self), InPlaceEditor(self)
        self.quick_drop_popup, self.find_popup = QuickDrop(self), FindPopup(self)
        editor.about_to_change.connect(self._cancel_edit_gesture)

    def get_pointer_position(self) -> tuple[float, float]:
        """Return the pointer's scene position, or the view's centre if it is outside the canvas."""
        return self.view.to_scene(self.get_centre() if self._pointer is None else self._pointer)

    def open_quick_drop(
        self, insertion_point: insertion.InsertionPoint | None = None, text: str = ""
    ) -> None:
        self.editor.edit_queue.wait_for_edits()
        self.quick_drop_popup.open_to_insert(
            insertion_point
            or insertion.locate_after_selection(
                self.editor, self.scene, self.get_pointer_position()
            ),
            text,
        )

    def add_after_selection(self, type_name: str) -> None:
        """Add a node of type `type_name` after the selection."""
        self.editor.edit_queue.wait_for_edits()
        self.setFocus()
        if entry := library.find_palette_entry(self.editor.diagram, type_name):
            middle = self.view.to_scene(self.get_centre())
            insertion_point = insertion.locate_after_selection(self.editor, self.scene, middle)
            insertion.insert_node(self.editor, self.scene, SearchMatch(entry), insertion_point)

    def open_node(self, name: str) -> None:
        """Enter a subnet, or edit a node's name or a note's text."""
        config = self.scene.graph_analysis.results[name].config
        if issubclass(config.layer_class, SubnetInstance):
            step = (0,) if config.values["repeat"] > 1 else ()
            self.editor.enter_subnet((*self.editor.document.subnet_path, name, *step))
        else:
            self.inline_editor.edit_node(name)

    def cancel_gesture(self) -> None:
        if gesture := self._end_gesture():
            gesture.cancel()
            self.highlight_selection()

    def _cancel_edit_gesture(self) -> None:
        """Cancel the gesture, because an edit invalidates the scene rows that it references."""
        if not isinstance(self.gesture, PanGesture):
            self.cancel_gesture()

    def _end_gesture(self) -> Gesture | None:
        gesture, self.gesture = self.gesture, None
        if gesture:
            self._edge_scroll_timer.stop()
            self.unsetCursor()
            self.update()
            self.view_changed.emit()
        return gesture

    def paint_overlay(self, painter: QPainter) -> None:
        for decorate in self.decorations:
            decorate(painter)
        if self.gesture:
            self.gesture.paint(painter)
        elif self.hovered_node in self.scene.rows:
            self.paint_hidden_ports(painter, [self.hovered_node])
        if node := self.editor.selected_node:
            self._paint_compact_name(painter, node.name)

    def _paint_compact_name(self, painter: QPainter, name: str) -> None:
        """Draw the name beside the node `name`, if the node is too small to contain it."""
        if not self.gesture and name in self.scene.rows and self.scene.geometries[name].is_compact:
            label = Label((name[:60],), 11, "accent", has_title=True)
            (width, height), rect = (
                label.measure_size(),
                self.view.to_screen_rect(self.scene.get_box(name)),
            )
            painter.save()
            if self.scene.is_vertical:
                painter.translate(rect.left() - width - 8, rect.center().y() - height / 2)
            else:
                painter.translate(rect.center().x() - width / 2, rect.top() - height - 7)
            draw_label(painter, theme.get_current_theme(), label)
            painter.restore()

    def _update_hover(self, point: QPointF) -> None:
        """Track the node under `point`. It stays hovered among its hidden ports."""
        (x, y), hit = self.view.to_scene(point), self.find_port_at(point)
        self.setCursor(Qt.CursorShape.CrossCursor) if hit else self.unsetCursor()
        name, previous_name = hit.node if hit else self.scene.find_node_at(x, y), self.hovered_node
        if name is None and previous_name in self.scene.rows:
            left, top, right, bottom = self.scene.get_box(previous_name)
            geometry = self.scene.geometries[previous_name]
            reach = max([port.y + GRID for port in geometry.inputs[-1:]], default=0)
            if geometry.is_vertical:
                right = max(right, left + reach)
            else:
                bottom = max(bottom, top + reach)
            if left - GRID < x < right + GRID and top - GRID < y < bottom + GRID:
                name = previous_name
        if name != previous_name:
            self.hovered_node = name
            self.update()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.cancel_gesture()
        point = self._pointer = event.position()
        if event.button() == _Button.MiddleButton or (
            event.button() == _Button.LeftButton and self._is_space_pressed
        ):
            self.gesture = PanGesture(self, point)
            self.setCursor(Qt.CursorShape.ClosedHandCursor)
            return
        self.editor.edit_queue.wait_for_edits()
        self._selected_before = (
            self.editor.selected_node.name if self.editor.selected_node else None
        )
        if event.button() == _Button.LeftButton:
            extending = event.modifiers() & (_Modifier.ShiftModifier | _Modifier.ControlModifier)
            self.gesture = self._create_gesture(point, bool(extending))

    def _create_gesture(self, point: QPointF, extending: bool) -> Gesture | None:
        editor, (x, y) = self.editor, self.view.to_scene(point)
        if hit := self.find_port_at(point):
            return WireGesture(self, point, hit, self.open_quick_drop)
        name = self.scene.find_node_at(x, y)
        is_annotation = (
            name and self.scene.graph_analysis.graph.nodes[name].type in ANNOTATION_TYPES
        )
        if name is None:
            if extending or (wire := self.find_wire_at(point)) is None:
                return RubberBandGesture(self, point, extending)
            editor.set_selection([], wire)
            return None
        if (
            is_annotation
            and min(x - self.scene.get_box(name)[2], y - self.scene.get_box(name)[3])
            > -_RESIZE_HANDLE_SIZE
        ):
            editor.set_selection([name])
            return ResizeGesture(self, point, name)
        if extending and name in editor.selection:
            editor.set_selection(other for other in editor.selection if other != name)
            return None
        if name not in editor.selection:
            editor.set_selection([*editor.selection, name] if extending else [name])
        return MoveGesture(self, point, name, selects_on_click=not extending)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point = self._pointer = event.position()
        if not event.buttons():
            self.cancel_gesture()  # The release event went to a dialog that opened meanwhile.
        if self.gesture is None:
            self._update_hover(point)
            return
        self.gesture.is_snap_disabled = bool(event.modifiers() & _Modifier.AltModifier)
        self.gesture.track_pointer(point)
        self.update()
        if self.gesture.is_dragging:
            self.fix_bar.hide()
        outside = not self.rect().contains(point.toPoint())
        if outside and self.gesture.auto_scrolls and not self._edge_scroll_timer.isActive():
            self._edge_scroll_timer.start()

    def _scroll_at_edge(self) -> None:
        point = self._pointer
        if self.gesture is None or point is None or self.rect().contains(point.toPoint()):
            self._edge_scroll_timer.stop()
            return
        overshoot = (
            coordinate - min(max(coordinate, 0), length)
            for coordinate, length in ((point.x(), self.width()), (point.y(), self.height()))
        )
        self.scroll_by(*(min(max(distance / 3, -30), 30) for distance in overshoot))
        self.gesture.track_pointer(point)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if gesture := self._end_gesture():
            gesture.track_pointer(event.position())
            gesture.finish()
            self.highlight_selection()
            self.view_changed.emit()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if event.button() != _Button.LeftButton:
            return
        self.cancel_gesture()
        x, y = self.view.to_scene(event.position())
        insertion_point = insertion.locate_at_pointer(x, y)
        if name := self.scene.find_node_at(x, y):
            if weight := find_weight_at(self.scene, name, y):
                self.editor.set_selection([name])
                self.editor.weight_edit_requested.emit(weight)
            else:
                self.open_node(name)
        elif wire := self.find_wire_at(event.position()):
            self.open_quick_drop(insertion.locate_on_wire(self.scene, wire))
        else:
            previous_name = self._selected_before
            geometry = self.scene.geometries.get(previous_name or "")
            self.open_quick_drop(
                insertion_point._replace(source=Wire(previous_name))
                if previous_name and geometry and geometry.outputs
                else insertion_point
            )

    def leaveEvent(self, event: QEvent) -> None:
        # Keep the position while a context menu is open, because its commands use it.
        if self.gesture is None and QApplication.activePopupWidget() is None:
            self._pointer = self.hovered_node = None
            self.update()

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        self.cancel_gesture()
        if event.reason() == QContextMenuEvent.Reason.Mouse:
            point = self._pointer = QPointF(event.pos())
            name = self.scene.find_node_at(*self.view.to_scene(point))
            if name not in self.editor.selection:
                self.editor.set_selection(
                    [name] if name else [], None if name else self.find_wire_at(point)
                )
        self.context_menu_requested.emit(event.globalPos())

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ToolTip and isinstance(event, QHelpEvent):
            QToolTip.showText(
                event.globalPos(),
                escape_tooltip(tooltips.build_tooltip(self, QPointF(event.pos()))),
                self,
            )
            return True
        if event.type() == QEvent.Type.WindowBlocked:
            self.cancel_gesture()  # A dialog can swallow the release before it has the focus.
        # Tab would move the focus before keyPressEvent saw it.
        pressed = isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress
        if isinstance(event, QKeyEvent) and pressed and event.keyCombination() == _TAB:
            self.open_quick_drop()
            return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == _Key.Key_Space:
            self._is_space_pressed = True
            self.setCursor(Qt.CursorShape.OpenHandCursor)
        elif event.key() == _Key.Key_Escape and self.gesture:
            self.cancel_gesture()
        elif self.gesture or not key_bindings.handle_key(
            self, event, self.open_node, lambda text: self.open_quick_drop(text=text)
        ):
            event.ignore()

    def keyReleaseEvent(self, event: QKeyEvent) -> None:
        if event.key() == _Key.Key_Space and not event.isAutoRepeat():
            self._is_space_pressed = False
            self.unsetCursor()

    def focusOutEvent(self, event: QFocusEvent) -> None:
        self._is_space_pressed = False
        self.cancel_gesture()  # A dialog or a menu would receive the release event.

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        data = event.mimeData()
        if (
            data.hasFormat(LAYER_MIME)
            or data.hasUrls()
            or data.hasImage()
            or data.hasText()
            or data.hasFormat("image/png")
        ):
            event.setDropAction(Qt.DropAction.CopyAction)
            event.accept()

    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        if event.mimeData().hasFormat(LAYER_MIME):
            self.highlight_wire(self.find_wire_at(event.position(), 14))

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self.highlight_selection()

    def dropEvent(self, event: QDropEvent) -> None:
        self.editor.edit_queue.wait_for_edits()
        data, position = event.mimeData(), self.view.to_scene(event.position())
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        self.highlight_selection()
        self.setFocus()
        if not data.hasFormat(LAYER_MIME):
            self.data_dropped.emit(data, position)
        elif entry := library.find_palette_entry(
            self.editor.diagram, bytes(data.data(LAYER_MIME).data()).decode()
        ):
            insertion_point, wire = (
                insertion.locate_at_pointer(*position),
                self.find_wire_at(event.position(), 14),
            )
            if wire and entry.layer_class.ports and entry.layer_class.type_name != "Output":
                insertion_point = insertion.locate_on_wire(self.scene, wire)
            insertion.insert_node(self.editor, self.scene, SearchMatch(entry), insertion_point)
