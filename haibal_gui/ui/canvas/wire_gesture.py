"""The gesture that creates, reconnects or removes a wire."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QPainter, QPen, QPolygonF

from haibal_gui.editing import wiring
from haibal_gui.editing.compatibility import find_connection_error
from haibal_gui.editing.placement import Point, to_flow
from haibal_gui.layout.wire_routing import LANE_FIELD_COUNT, WireEnds, route_wires
from haibal_gui.model.nodes import InputRef, Wire
from haibal_gui.ui.canvas import insertion, node_painting
from haibal_gui.ui.canvas.gestures import Gesture
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.documents.scene import NODE_ERROR, NODE_WARNING, PortHit
from haibal_gui.ui.widgets import theme

_SNAP_RADIUS_PIXELS = 18  # The distance at which a wire snaps to a port.
_MAX_CHECKED_PORTS = 300


class ConnectionCheck(NamedTuple):
    """Whether a connection is allowed, and the reason if it is invalid."""

    reason: str | None = None
    allowed: bool = True  # A shape mismatch does not prevent the connection.


class WireGesture(Gesture):
    """Drag a new wire from a port, or the end of an existing wire."""

    def __init__(
        self,
        canvas: Viewport,
        point: QPointF,
        hit: PortHit,
        open_quick_drop: Callable[[insertion.InsertionPoint], None],
    ) -> None:
        super().__init__(canvas, point)
        self._open_quick_drop = open_quick_drop
        self._graph_analysis = self.scene.graph_analysis
        self._anchor = hit
        self._detached_input: InputRef | None = None  # The input that the wire was detached from.
        self._target: PortHit | None = None
        self._checks: dict[PortHit, ConnectionCheck] = {}
        existing_wire = (
            None
            if hit.is_output
            else self._graph_analysis.graph.nodes[hit.node].get_wire(*hit.geometry[:2])
        )
        if existing_wire and existing_wire.node in self.scene.geometries:
            port_geometries = self.scene.geometries[existing_wire.node].outputs
            port_geometry = next(
                (p for p in port_geometries if p.port == existing_wire.output), None
            ) or next(iter(port_geometries), None)
            if port_geometry:
                self._anchor, self._detached_input = (
                    PortHit(existing_wire.node, port_geometry, True),
                    hit.input_ref,
                )

    def _create_wire(self, output: PortHit) -> Wire:
        first = output.geometry == self.scene.geometries[output.node].outputs[0]
        return Wire(output.node, None if first else output.geometry.port)

    def _get_endpoints(self, other: PortHit) -> tuple[Wire, InputRef]:
        source, target = (self._anchor, other) if self._anchor.is_output else (other, self._anchor)
        return self._create_wire(source), target.input_ref

    def check_connection(self, other: PortHit) -> ConnectionCheck:
        if other not in self._checks:
            wire, input_ref = self._get_endpoints(other)
            rejection = wiring.validate_connection(self._graph_analysis.graph, wire, input_ref.node)
            self._checks[other] = ConnectionCheck(
                rejection or find_connection_error(self._graph_analysis, wire, input_ref),
                not rejection,
            )
        return self._checks[other]

    def _find_target(self) -> PortHit | None:
        """Return the nearest port, or the first free port of the node under the pointer."""
        outputs = not self._anchor.is_output
        if hit := self.scene.find_port_at(
            *self.position, _SNAP_RADIUS_PIXELS / self.canvas.view.zoom, outputs
        ):
            return hit
        name = self.scene.find_node_at(*self.position)
        if name is None or name == self._anchor.node:
            return None
        geometry, node = self.scene.geometries[name], self._graph_analysis.graph.nodes[name]
        port_geometries = (
            geometry.outputs
            if outputs
            else sorted(geometry.inputs, key=lambda p: bool(node.get_wire(*p[:2])))
        )
        return PortHit(name, port_geometries[0], outputs) if port_geometries else None

    def handle_drag(self, point: QPointF) -> None:
        self._target = self._find_target()
        self._set_detached_wire_visible(False)

    def _set_detached_wire_visible(self, shown: bool) -> None:
        if self._detached_input and shown:
            self.scene.route_wires(
                self.scene.find_attached_wires(
                    self.scene.get_node_rows([self._detached_input.node])
                )
            )
        elif (
            self._detached_input
            and (row := self.scene.find_wire_row(self._detached_input)) is not None
        ):
            self.scene.wires.data[row, :4] = float("nan")

    def cancel(self) -> None:
        self._set_detached_wire_visible(True)

    def finish(self) -> None:
        self.cancel()
        target, detached_input = self._target, self._detached_input
        if not self.is_dragging:
            self.editor.set_selection([] if detached_input else [self._anchor.node], detached_input)
        elif target and not (detached_input and target.input_ref == detached_input):
            label = "Move wire" if detached_input else "Connect"
            with self.editor.record_edit(
                label, infer_sizes=True, allow_background=True
            ) as transaction:
                wiring.connect_wire(transaction, *self._get_endpoints(target))
                wiring.disconnect_inputs(transaction, [detached_input] if detached_input else [])
        elif detached_input and not target:
            with self.editor.record_edit("Disconnect", allow_background=True) as transaction:
                wiring.disconnect_inputs(transaction, [detached_input])
        elif not target and self.scene.find_node_at(*self.position) != self._anchor.node:
            start = (
                self._create_wire(self._anchor)
                if self._anchor.is_output
                else self._anchor.input_ref
            )
            self._open_quick_drop(insertion.locate_at_wire_end(self.scene, self.position, start))

    def _route_preview(self, start: Point, end: Point) -> list[Point]:
        vertical, is_flipped = (
            self.scene.is_vertical,
            self.scene.geometries[self._anchor.node].is_flipped,
        )
        source, target = (
            WireEnds(
                np.array([to_flow(point, vertical) * 2], float).T,
                np.zeros(1),
                np.array([1.0 - 2 * is_flipped]),
            )
            for point in (start, end)
        )
        corners = route_wires(source, target, np.zeros((LANE_FIELD_COUNT, 1)), np.zeros(1))[0]
        return [to_flow((x, y), vertical) for x, y in corners.tolist()]

    def paint(self, painter: QPainter) -> None:
        if not self.is_dragging:
            return
        view, colours = self.canvas.view, theme.get_current_theme()
        hits = self.scene.find_ports_in(self.canvas.get_visible_box()) if view.zoom > 0.25 else []
        if self._anchor.is_output:
            self.canvas.paint_hidden_ports(painter, {h.node for h in hits if h.geometry.is_hidden})
        painter.setBrush(Qt.BrushStyle.NoBrush)
        for hit in [h for h in hits if h.is_output != self._anchor.is_output][:_MAX_CHECKED_PORTS]:
            centre, radius = (
                view.to_screen(*self.scene.get_port_position(hit)),
                max(7 * view.zoom, 4),
            )
            if self.check_connection(hit).reason is None:
                painter.setPen(QPen(colours.good, 2))
                painter.drawEllipse(centre, radius, radius)
            elif hit.node != self._anchor.node:
                painter.setPen(QPen(colours.muted, 1.5))
                for slant in (QPointF(0.7, 0.7) * radius, QPointF(0.7, -0.7) * radius):
                    painter.drawLine(centre - slant, centre + slant)
        check = self.check_connection(self._target) if self._target else ConnectionCheck()
        fixed_end = self.scene.get_port_position(self._anchor)
        free_end = self.scene.get_port_position(self._target) if self._target else self.position
        start, end = (fixed_end, free_end) if self._anchor.is_output else (free_end, fixed_end)
        corners = self._route_preview(start, end)
        style = Qt.PenStyle.SolidLine if check.reason is None else Qt.PenStyle.DashLine
        painter.setPen(QPen(colours.error if check.reason else colours.accent, 2, style))
        painter.drawPolyline(QPolygonF([view.to_screen(*corner) for corner in corners]))
        if check.reason:
            state = NODE_WARNING if check.allowed else NODE_ERROR
            screen_point, width = (
                view.to_screen(*free_end),
                node_painting.measure_message(check.reason)[0],
            )
            painter.translate(
                min(screen_point.x() - 23, self.canvas.width() - width - 4), screen_point.y() + 20
            )
            node_painting.draw_message(painter, colours, check.reason, state)
