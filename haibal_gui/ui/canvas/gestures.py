"""Drag gestures. A gesture previews its effect and edits the diagram only on release."""

import numpy as np
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from haibal_gui.editing import node_edits, placement, wiring
from haibal_gui.editing.placement import snap_to_grid
from haibal_gui.model.nodes import InputRef
from haibal_gui.ui.canvas import insertion
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.documents.geometry_table import Box, IndexArray
from haibal_gui.ui.documents.scene import FRAME, SHAPE
from haibal_gui.ui.widgets import theme

_DRAG_THRESHOLD_PIXELS = 4


class Gesture:
    """The state of one drag, from button press to release."""

    auto_scrolls = True  # Whether the view scrolls when the pointer leaves it.

    def __init__(self, canvas: Viewport, point: QPointF) -> None:
        self.canvas, self.editor, self.scene = canvas, canvas.editor, canvas.scene
        self.press_point = point
        self.start = self.position = canvas.view.to_scene(point)
        self.is_dragging = False
        self.is_snap_disabled = False  # Alt is held, so nothing snaps to the grid.

    def track_pointer(self, point: QPointF) -> None:
        self.is_dragging = (
            self.is_dragging
            or (point - self.press_point).manhattanLength() > _DRAG_THRESHOLD_PIXELS
        )
        self.position = self.canvas.view.to_scene(point)
        if self.is_dragging:
            self.handle_drag(point)

    def snap_position(self, x: float, y: float) -> tuple[float, float]:
        return (
            snap_to_grid(x, y)
            if self.canvas.snap_to_grid and not self.is_snap_disabled
            else (round(x), round(y))
        )

    def handle_drag(self, point: QPointF) -> None:
        """Handle a pointer move beyond the drag threshold."""

    def finish(self) -> None:
        """Handle the button release."""

    def cancel(self) -> None:
        """Revert the preview."""

    def paint(self, painter: QPainter) -> None:
        """Draw over the diagram."""


class PanGesture(Gesture):
    """Scroll the view."""

    auto_scrolls = False

    def handle_drag(self, point: QPointF) -> None:
        zoom = self.canvas.view.zoom
        self.canvas.set_view(
            ViewTransform(self.start[0] - point.x() / zoom, self.start[1] - point.y() / zoom, zoom)
        )


class RubberBandGesture(Gesture):
    """Select the nodes that intersect a rectangle. Frames must be fully contained."""

    def __init__(self, canvas: Viewport, point: QPointF, adding: bool) -> None:
        super().__init__(canvas, point)
        self._initial_selection = list(self.editor.selection) if adding else []

    def _get_box(self) -> Box:
        (x, y), (other_x, other_y) = self.start, self.position
        return min(x, other_x), min(y, other_y), max(x, other_x), max(y, other_y)

    def _find_enclosed_rows(self) -> IndexArray:
        box = self._get_box()
        rows = self.scene.nodes.find_intersecting_rows(box)
        data = self.scene.nodes.data[rows]
        inside = (data[:, :2] >= box[:2]).all(axis=1) & (data[:, 2:4] <= box[2:]).all(axis=1)
        return np.compress(inside | (data[:, SHAPE] != FRAME), rows)

    def handle_drag(self, point: QPointF) -> None:
        self.canvas.highlights.nodes = np.union1d(
            self._find_enclosed_rows(), self.scene.get_node_rows(self._initial_selection)
        )

    def finish(self) -> None:
        hit_names = (
            map(self.scene.names.__getitem__, self._find_enclosed_rows().tolist())
            if self.is_dragging
            else ()
        )
        self.editor.set_selection([*self._initial_selection, *hit_names])

    def paint(self, painter: QPainter) -> None:
        fill_colour = QColor(theme.get_current_theme().accent)
        painter.setPen(QPen(fill_colour, 1))
        fill_colour.setAlphaF(0.1)
        painter.setBrush(fill_colour)
        painter.drawRect(self.canvas.view.to_screen_rect(self._get_box()).toRect())


class MoveGesture(Gesture):
    """Drag the selection. A single unconnected node dropped on a wire is spliced into it."""

    def __init__(
        self, canvas: Viewport, point: QPointF, node_name: str, selects_on_click: bool
    ) -> None:
        super().__init__(canvas, point)
        self._node_name, self._selects_on_click = node_name, selects_on_click
        self._corner = self.scene.get_box(node_name)[:2]
        data, rows = self.scene.nodes.data, self.scene.get_node_rows(self.editor.selection)
        frames = data[rows[data[rows, SHAPE] == FRAME], :4].tolist()
        if frames:
            others = np.setdiff1d(np.arange(len(data)), rows)
            (x, y, far_x, far_y), framed = data[others, :4].T.copy(), np.zeros(len(others), bool)
            for left, top, right, bottom in frames:
                framed |= (x >= left) & (y >= top) & (far_x <= right) & (far_y <= bottom)
            rows = np.union1d(rows, others[framed])
        self._rows, self._boxes = rows, data[rows, :4]
        self._wires = self.scene.find_attached_wires(rows)
        geometry = self.scene.geometries[node_name]
        self._can_splice = (
            len(rows) == 1 and not len(self._wires) and geometry.inputs and geometry.outputs
        )
        self._splice_target: InputRef | None = None
        self._offset = (0.0, 0.0)

    def _preview_offset(self, shift: tuple[float, float]) -> None:
        if shift != self._offset:
            self._offset = shift
            self.scene.nodes.data[self._rows, :4] = self._boxes + np.tile(shift, 2)
            self.scene.route_wires(self._wires)

    def handle_drag(self, point: QPointF) -> None:
        x, y = self._corner
        target_position = self.snap_position(
            x + self.position[0] - self.start[0], y + self.position[1] - self.start[1]
        )
        self._preview_offset((target_position[0] - x, target_position[1] - y))
        if self._can_splice:
            left, top, right, bottom = self.scene.get_box(self._node_name)
            crossed = self.scene.find_wires_in((left + 16, top + 4, right - 16, bottom - 4))
            self._splice_target = None if self.is_snap_disabled else next(iter(crossed), None)
            self.canvas.highlight_wire(self._splice_target)

    def cancel(self) -> None:
        self._preview_offset((0, 0))

    def finish(self) -> None:
        if not self.is_dragging and self._selects_on_click:
            self.editor.set_selection([self._node_name])
        names, shift = list(map(self.scene.names.__getitem__, self._rows.tolist())), self._offset
        if self._splice_target:  # The splice can be rejected or deferred, so revert the preview.
            self.cancel()
        if shift != (0, 0):
            label = "Splice" if self._splice_target else "Move"
            with self.editor.record_edit(
                label, infer_sizes=True, allow_background=True
            ) as transaction:
                node_edits.move_nodes(transaction, names, *shift)
                if self._splice_target:
                    wiring.splice_node(
                        transaction,
                        self._node_name,
                        insertion.locate_on_wire(self.scene, self._splice_target).targets,
                    )
                    placement.shift_overlapping_consumers(transaction, self._node_name)


class ResizeGesture(Gesture):
    """Drag the corner of a note or a frame."""

    def __init__(self, canvas: Viewport, point: QPointF, name: str) -> None:
        super().__init__(canvas, point)
        self._name, self._box = name, self.scene.get_box(name)

    def _compute_size(self) -> tuple[int, int]:
        left, top, right, bottom = self._box
        x, y = self.snap_position(
            right + self.position[0] - self.start[0], bottom + self.position[1] - self.start[1]
        )
        return max(round(x - left), 64), max(round(y - top), 32)

    def finish(self) -> None:
        if self.is_dragging:
            with self.editor.record_edit("Resize") as transaction:
                width, height = self._compute_size()
                node_edits.set_params(transaction, self._name, {"width": width, "height": height})

    def paint(self, painter: QPainter) -> None:
        (left, top), (width, height) = self._box[:2], self._compute_size()
        painter.setPen(QPen(theme.get_current_theme().accent, 1, Qt.PenStyle.DashLine))
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.drawRect(self.canvas.view.to_screen_rect((left, top, left + width, top + height)))
