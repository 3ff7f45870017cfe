"""Node and wire geometry of one graph, stored in arrays for vectorized culling."""

from collections.abc import Collection, Iterable, Iterator
from itertools import compress, count, islice
from operator import ne
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.editing.wiring import has_valid_inputs, is_broken
from haibal_gui.layers import CATEGORIES
from haibal_gui.layout import detours
from haibal_gui.layout.node_geometry import (
    NodeGeometry,
    PortGeometry,
    get_expanded_analysis,
    get_node_geometry,
)
from haibal_gui.layout.node_text import has_new_shape
from haibal_gui.layout.route_search import search_route
from haibal_gui.layout.stages import Stage, find_stages
from haibal_gui.layout.wire_routing import NO_LANES, WireEnds, get_output_lanes, route_wires
from haibal_gui.model.nodes import InputRef, Node, Wire
from haibal_gui.model.view_options import is_vertical
from haibal_gui.ui.documents.geometry_table import Box, FloatArray, GeometryTable, IndexArray
from haibal_gui.ui.widgets.theme import get_colour_category

COLOUR_CATEGORIES = (*CATEGORIES, "Weights", "")
NODE_OK, NODE_WAITING, NODE_UNCONNECTED, NODE_INFO, NODE_WARNING, NODE_ERROR = range(
    6
)  # A node's state.
WIRE_VALID, WIRE_MASKED, WIRE_EMPTY, WIRE_BROKEN = range(4)  # A wire's state.
LAYER, NOTE, FRAME = range(3)
FRAME_TITLE_HEIGHT = 28
DANGLING_WIRE_LENGTH = 56  # The drawn length of a wire whose source node is missing.

_UnchangedRows = tuple[
    list[int], list[int]
]  # Rows of a node's unchanged leading and trailing wires.
_COLOUR_INDEX = {family: index for index, family in enumerate(COLOUR_CATEGORIES)}
_ROUTING_BATCH_SIZE = 2048  # Wires. Routing takes about a kilobyte for each.
_MAX_DETOURS = 40  # For each batch. If more wires are blocked, they wait until they are visible.
_MAX_EAGER_SEARCH_NODE_COUNT = 200  # Larger scenes defer `search_route` until a wire is visible.
_UNBLOCKED, _DETOURED, _DETOUR_PENDING, _SEARCH_PENDING, _SEARCHED, _SEARCH_FAILED = range(6)
_HIDDEN_PORT_REACH = 256
_SHAPES = {"Note": NOTE, "Frame": FRAME}
_STATES = {"error": NODE_ERROR, "warning": NODE_WARNING, "note": NODE_INFO}


# Columns after the box, for nodes and for wires.
COLOUR, SHAPE, LINK, SIGN, STATE, _OUTPUT_STATE, HAS_NEW_SHAPE = range(4, 11)
WIRE_STATE, _INHERITS_STATE, SOURCE_Y = range(4, 7)
_LANES = slice(7, 12)
SOURCE, TARGET, TARGET_Y, _PORT_INDEX, _DETOUR_STATE = range(12, 17)
_CORNERS = slice(17, 29)


class PortHit(NamedTuple):
    """A port found by hit testing."""

    node: str
    geometry: PortGeometry
    is_output: bool

    @property
    def input_ref(self) -> InputRef:
        return InputRef(self.node, self.geometry.port, self.geometry.slot)


def _get_wire_state(tensor: TensorSpec | None) -> int:
    return WIRE_EMPTY if tensor is None else WIRE_MASKED if tensor.mask_rank else WIRE_VALID


def _to_matrix(values: list[float], width: int) -> FloatArray:
    return np.fromiter(values, np.float64, len(values)).reshape(-1, width)


def _iter_batches(rows: list[int]) -> Iterator[list[int]]:
    """Yield the distinct `rows` in batches."""
    rows = list(dict.fromkeys(rows))
    return (
        rows[start : start + _ROUTING_BATCH_SIZE]
        for start in range(0, len(rows), _ROUTING_BATCH_SIZE)
    )


def _count_common_prefix(first: list[Wire], second: list[Wire]) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def compute_node_state(graph_analysis: GraphAnalysis, name: str) -> int:
    result = graph_analysis.results[name]
    if name not in graph_analysis.nodes_with_diagnostics:
        return NODE_WAITING if result.blocked_by else NODE_OK
    states = [
        NODE_UNCONNECTED if f.is_unconnected else _STATES[f.severity]
        for f in graph_analysis.get_diagnostics(name)
    ]
    for inner in set(result.subnet_analyses):
        inside = [compute_node_state(inner, other) for other in inner.nodes_with_diagnostics]
        states += [NODE_ERROR if state == NODE_UNCONNECTED else state for state in inside]
    return max(states, default=NODE_OK)


class Scene:
    """The geometry and display state of a graph, updated incrementally after edits."""

    def __init__(self, graph_analysis: GraphAnalysis) -> None:
        self.graph_analysis = graph_analysis
        self.nodes, self.wires = GeometryTable(HAS_NEW_SHAPE + 1), GeometryTable(_CORNERS.stop)
        self.is_vertical = is_vertical(graph_analysis.context.diagram, graph_analysis.graph_id)
        self.inner_scenes: dict[str, Scene] = {}  # Of the expanded subnet instances.
        self._stages: list[Stage] | None = None
        self.rows: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.geometries: dict[str, NodeGeometry] = {}
        self.wire_targets: dict[int, tuple[str, str, int]] = {}  # Each wire's node, port and slot.
        self.render_data: dict[str, Any] = {}  # The painter's cache, invalidated per node.
        self._cached_nodes: dict[str, Node] = {}
        # The configs of nodes whose geometry depends on nothing else.
        self._simple_configs: dict[str, LayerConfig] = {}
        self._input_wire_rows: dict[str, list[int]] = {}
        # By wire row. An entry replaces `_CORNERS` while the wire's detour state is `_SEARCHED`.
        self._searched_routes: dict[int, FloatArray] = {}
        self.update_nodes([node.name for node in graph_analysis.graph.list_in_file_order()])

    @property
    def stages(self) -> list[Stage]:
        if self._stages is None:
            self._stages = find_stages(self.graph_analysis)
        return self._stages

    def is_current(self, graph_analysis: GraphAnalysis) -> bool:
        """Return whether the scene shows `graph_analysis`, in the direction that is saved."""
        vertical = is_vertical(graph_analysis.context.diagram, graph_analysis.graph_id)
        return self.graph_analysis is graph_analysis and self.is_vertical == vertical

    def update_nodes(self, names: Collection[str]) -> None:
        """Update the nodes `names`, which were added, removed or changed, and their wires."""
        graph, self._stages = self.graph_analysis.graph, None
        with pause_garbage_collection():
            present = [graph.nodes[name] for name in names if name in graph.nodes]
            removed_names = [
                name for name in names if name not in graph.nodes and name in self.rows
            ]
            reshaped = {node.name: node for node in present if self._needs_geometry_update(node)}
            # A message names its cause, which may lie anywhere upstream.
            for name in self.render_data.keys() & (
                self.graph_analysis.nodes_with_diagnostics | set(names)
            ):
                del self.render_data[name]
            # A node's outputs may have moved or changed, which the wires from it show.
            altered = {*reshaped, *removed_names} if self.wire_targets else set()
            old_boxes = self.nodes.data[self.get_node_rows(altered), :4]
            self._remove_nodes(removed_names)
            kept = {n: self._remove_changed_wires(reshaped[n]) for n in reshaped if n in self.rows}
            displaced = self._update_geometry(list(reshaped.values()))
            new_rows = self._add_wires(reshaped.values(), kept)
            self._update_wires(
                to_targets=[
                    *new_rows,
                    *(row for name in displaced for row in self._input_wire_rows[name]),
                ],
                to_sources=[
                    *new_rows,
                    *self._iter_output_wires(altered),
                    *self._find_broken_input_wires(kept),
                ],
            )
            self._update_states(present)
            if altered:
                self._reroute_near(old_boxes, self.nodes.data[self.get_node_rows(altered), :4])

    def move_nodes(self, names: list[str]) -> None:
        """Update the nodes `names`, of which only positions and lanes changed."""
        if not names:
            return
        nodes, rows = (
            [self.graph_analysis.graph.nodes[name] for name in names],
            self.get_node_rows(names),
        )
        corners = _to_matrix(
            [coordinate for node in nodes for coordinate in node.position or (0, 0)], 2
        )
        boxes = self.nodes.data[rows, :4]
        sizes = np.round(boxes[:, 2:] - boxes[:, :2])
        self.nodes.data[rows, :4] = moved = np.hstack([corners, corners + sizes])
        old_corners = _to_matrix(
            [value for name in names for value in self._cached_nodes[name].position or (0, 0)], 2
        )
        rerouted = [
            node.name for node in nodes if self._cached_nodes[node.name].lanes != node.lanes
        ]
        self.update_nodes(rerouted) if rerouted else None
        # Dragged nodes are already in position, with their wires routed.
        self.route_wires(self.find_attached_wires(rows[(moved != boxes).any(axis=1)]))
        self._reroute_near(np.hstack([old_corners, old_corners + sizes]), moved)
        self._cached_nodes.update(zip(names, nodes, strict=True))

    def _reroute_near(self, old_boxes: FloatArray, new_boxes: FloatArray) -> None:
        """Reroute the wires that nodes block at `new_boxes`, or may have blocked at `old_boxes`."""
        boxes = np.vstack([old_boxes, new_boxes])
        low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
        rows = self.wires.find_intersecting_rows((*(low - detours.REACH), *(high + detours.REACH)))
        is_affected = detours.find_blocked_wires(self.get_wire_corners(rows), new_boxes)
        if len(rows := rows[is_affected | (self.wires.data[rows, _DETOUR_STATE] != _UNBLOCKED)]):
            self.route_wires(rows)

    def _needs_geometry_update(self, node: Node) -> bool:
        """Return whether `node` needs new geometry.

        Upstream edits usually change only its state.
        """
        name, config = node.name, self.graph_analysis.results[node.name].config
        previous_config = self._simple_configs.pop(name, None)
        has_simple_geometry = len(config.outputs) == 1 and not (
            node.shares or node.extra or node.type == "DefineWeights"
        )
        if has_simple_geometry and name not in self.graph_analysis.nodes_with_diagnostics:
            self._simple_configs[name] = config
            return previous_config is not config or self._cached_nodes[name] is not node
        return True

    def _update_states(self, nodes: list[Node]) -> None:
        """Update the states of `nodes` and of the wires from their first outputs."""
        graph_analysis, data, wires = self.graph_analysis, self.nodes.data, self.wires.data
        rows = [self.rows[node.name] for node in nodes]
        outputs = (graph_analysis.results[node.name].outputs for node in nodes)
        data[rows, STATE] = [compute_node_state(graph_analysis, node.name) for node in nodes]
        data[rows, _OUTPUT_STATE] = [
            _get_wire_state(tensors[0] if tensors else None) for tensors in outputs
        ]
        data[rows, HAS_NEW_SHAPE] = [has_new_shape(graph_analysis.results[n.name]) for n in nodes]
        following = np.flatnonzero(wires[:, _INHERITS_STATE] == 1)
        wires[following, WIRE_STATE] = data[wires[following, SOURCE].astype(np.intp), _OUTPUT_STATE]

    def _remove_nodes(self, names: list[str]) -> None:
        self._remove_wires([row for name in names for row in self._input_wire_rows.pop(name)])
        rows = [self.rows.pop(name) for name in names]
        for name, row in zip(names, rows, strict=True):
            del self.names[row], self.geometries[name], self._cached_nodes[name]
            self._simple_configs.pop(name, None)
            self.inner_scenes.pop(name, None)
        self.nodes.release_rows(rows)
        if rows:
            links = self.nodes.data[:, LINK]
            links[self.build_row_mask(links, rows)] = -1

    def _update_geometry(self, nodes: list[Node]) -> list[str]:
        """Store the geometry of `nodes`. Return the existing nodes whose ports moved."""
        graph_analysis, rows, geometries = self.graph_analysis, self.rows, self.geometries
        previous_geometries = {
            node.name: geometries[node.name] for node in nodes if node.name in rows
        }
        boxes = self.get_boxes(previous_geometries)
        new_names = [node.name for node in nodes if node.name not in rows]
        for name, row in zip(new_names, self.nodes.allocate_rows(len(new_names)), strict=True):
            rows[name], self.names[row] = row, name
        values: list[float] = []
        for node in nodes:
            name, (x, y) = node.name, node.position or (0, 0)
            geometry = geometries[name] = get_node_geometry(
                graph_analysis, node, None, self.is_vertical
            )
            if inner := get_expanded_analysis(node, graph_analysis.results[name]):
                self.inner_scenes[name] = Scene(inner)
            else:
                self.inner_scenes.pop(name, None)
            self._cached_nodes[name] = node
            block = graph_analysis.definitions.by_node.get(name)
            linked = node.shares or (block and block.target)
            values += (
                *(x, y, x + geometry.width, y + geometry.height),
                _COLOUR_INDEX[get_colour_category(graph_analysis.results[name].config.layer_class)],
                _SHAPES.get(node.type, LAYER),
                rows.get(str(linked[0]), -1) if linked else -1,
                -1 if geometry.is_flipped else 1,
            )
        self.nodes.data[[rows[node.name] for node in nodes], :STATE] = _to_matrix(values, STATE)
        current_boxes = self.get_boxes(previous_geometries)
        return [
            n
            for n, geometry in previous_geometries.items()
            if geometries[n] is not geometry or boxes[n] != current_boxes[n]
        ]

    def _remove_wires(self, rows: list[int]) -> None:
        for row in rows:
            del self.wire_targets[row]
            self._searched_routes.pop(row, None)
        self.wires.release_rows(rows)

    def _remove_changed_wires(self, node: Node) -> _UnchangedRows:
        """Release the changed input wires of `node`. Return the unchanged leading and trailing
        rows.

        A merge can have thousands of wires, of which an edit changes few.
        """
        rows, head, tail = self._input_wire_rows[node.name], 0, 0
        if has_valid_inputs(self.graph_analysis, node):
            old, new = self._cached_nodes[node.name].list_wires(), node.list_wires()
            head = _count_common_prefix(old, new)
            tail = _count_common_prefix(old[head:][::-1], new[head:][::-1])
        self._remove_wires(rows[head : len(rows) - tail])
        return rows[:head], rows[len(rows) - tail :]

    def _add_wires(self, nodes: Collection[Node], kept: dict[str, _UnchangedRows]) -> list[int]:
        """Allocate rows for the input wires of `nodes` that have none. Return the new rows."""
        ends = [
            (node.name, port, slot)
            for node in nodes
            for port, wires in node.inputs.items()
            for slot in range(len(wires))
        ]
        new_rows = self.wires.allocate_rows(
            len(ends) - sum(len(h) + len(t) for h, t in kept.values())
        )
        unused, rows = iter(new_rows), list[int]()
        for node in nodes:
            head, tail = kept.get(node.name, ([], []))
            missing_count = sum(map(len, node.inputs.values())) - len(head) - len(tail)
            self._input_wire_rows[node.name] = node_rows = [
                *head,
                *islice(unused, missing_count),
                *tail,
            ]
            rows += node_rows
        self.wire_targets.update(zip(rows, ends, strict=True))
        return new_rows

    def _iter_output_wires(self, names: set[str]) -> Iterator[int]:
        graph = self.graph_analysis.graph
        for consumer_name in {consumer for name in names for consumer in graph.get_consumers(name)}:
            sources = graph.nodes[consumer_name].get_sources()
            yield from compress(
                self._input_wire_rows[consumer_name], map(names.__contains__, sources)
            )

    def _find_broken_input_wires(self, names: Iterable[str]) -> list[int]:
        rows = np.flatnonzero(self.wires.data[:, WIRE_STATE] == WIRE_BROKEN)
        into = self.build_row_mask(self.wires.data[rows, TARGET], self.get_node_rows(names))
        return list(rows[into].tolist())

    def _update_wires(self, to_targets: list[int], to_sources: list[int]) -> None:
        for rows in _iter_batches(to_targets):
            self._update_targets(rows)
        for rows in _iter_batches(to_sources):
            self._update_sources(rows)
        for rows in _iter_batches([*to_targets, *to_sources]):
            self.route_wires(np.array(rows, dtype=np.intp))

    def _update_targets(self, rows: list[int]) -> None:
        geometries, node_rows, values = self.geometries, self.rows, list[float]()
        for name, port, slot in map(self.wire_targets.__getitem__, rows):
            geometry = geometries[name]
            y = geometry.get_input_y(port, slot)
            port_index = slot or (len(geometry.inputs) > 1 and y != geometry.inputs[0].y)
            values += (node_rows[name], y, port_index)
        self.wires.data[rows, TARGET:_DETOUR_STATE] = _to_matrix(values, 3)

    def _update_sources(self, rows: list[int]) -> None:
        graph_analysis, geometries, node_rows, values = (
            self.graph_analysis,
            self.geometries,
            self.rows,
            list[float](),
        )
        nodes, results, nodes_with_diagnostics = (
            graph_analysis.graph.nodes,
            graph_analysis.results,
            graph_analysis.nodes_with_diagnostics,
        )
        for name, port, slot in map(self.wire_targets.__getitem__, rows):
            wire = nodes[name].inputs[port][slot]
            source, source_y, lanes = node_rows.get(wire.node, -1), 0, NO_LANES
            broken = name in nodes_with_diagnostics and is_broken(
                graph_analysis, InputRef(name, port, slot), wire
            )
            follows = not broken and source >= 0 and len(results[wire.node].config.outputs) == 1
            state = (
                WIRE_BROKEN
                if broken
                else WIRE_EMPTY
                if follows
                else _get_wire_state(graph_analysis.get_tensor(wire))
            )
            if source >= 0:
                source_y = geometries[wire.node].get_output_y(wire.output)
                if saved := nodes[wire.node].lanes:
                    lanes = get_output_lanes(saved, source_y)
            values += (state, follows, source_y, *lanes, source)
        self.wires.data[rows, WIRE_STATE:TARGET] = _to_matrix(values, TARGET - WIRE_STATE)

    def complete_detours(self, box: Box, max_search_count: int | None = None) -> bool:
        """Route the wires in `box` whose detours were deferred.

        Return False if some remain deferred because of `max_search_count`.
        """
        rows, states = self.wires.find_intersecting_rows(box), self.wires.data[:, _DETOUR_STATE]
        if len(pending_rows := rows[states[rows] == _DETOUR_PENDING]):
            self._compute_routes(pending_rows, len(pending_rows))
        pending_rows = rows[states[rows] == _SEARCH_PENDING]
        self._search_routes(pending_rows[:max_search_count])
        return max_search_count is None or len(pending_rows) <= max_search_count

    def route_wires(self, rows: IndexArray) -> None:
        self._compute_routes(rows, _MAX_DETOURS)
        if len(self.rows) <= _MAX_EAGER_SEARCH_NODE_COUNT:
            self._search_routes(rows[self.wires.data[rows, _DETOUR_STATE] == _SEARCH_PENDING])

    def _search_routes(self, rows: IndexArray) -> None:
        """Route the wires `rows`, for which no detour with six corners exists."""
        if not len(rows):
            return
        wires, nodes = self.wires.data, self.nodes.data
        axes = [1, 0, 3, 2] if self.is_vertical else [0, 1, 2, 3]
        obstacles = nodes.T[axes][:, nodes[:, SHAPE] <= NOTE].T
        for row in rows.tolist():
            ports = wires[row, _CORNERS].reshape(-1, 2)[[0, -1]][:, axes[:2]]
            source_sign, target_sign = nodes[wires[row, [SOURCE, TARGET]].astype(np.intp), SIGN]
            route = search_route(ports, (source_sign, target_sign), obstacles)
            wires[row, _DETOUR_STATE] = _SEARCH_FAILED if route is None else _SEARCHED
            if route is not None:
                self._searched_routes[row] = corners = route[:, axes[:2]]
                wires[row, :4] = *corners.min(axis=0), *corners.max(axis=0)

    def _compute_routes(self, rows: IndexArray, max_detours: int) -> None:
        # Each array has a row for a column of the table, since numpy is slow along short axes.
        columns, nodes = self.wires.data.T, self.nodes.data.T
        flow_boxes = nodes[[1, 0, 3, 2]] if self.is_vertical else nodes[:4]
        source_row, target_row = (
            columns[each].take(rows).astype(np.intp) for each in (SOURCE, TARGET)
        )
        source, target = (
            WireEnds(flow_boxes.take(ends, 1), columns[y].take(rows), nodes[SIGN].take(ends))
            for ends, y in ((source_row, SOURCE_Y), (target_row, TARGET_Y))
        )
        if len(dangling := np.flatnonzero(source_row < 0)):
            sign, (left, top, right, bottom) = target.signs[dangling], target.boxes[:, dangling]
            x = np.where(sign > 0, left, right) - sign * DANGLING_WIRE_LENGTH
            source.boxes[:, dangling] = x, top, x, bottom
            source.port_y[dangling], source.signs[dangling] = target.port_y[dangling], sign
        routed = route_wires(
            source, target, columns[_LANES].take(rows, 1), columns[_PORT_INDEX].take(rows)
        )
        obstacles = flow_boxes[:, nodes[SHAPE] <= NOTE].T
        blocked = np.flatnonzero(detours.find_blocked_wires(routed, obstacles) & (source_row >= 0))
        is_deferred = len(blocked) > max_detours
        columns[_DETOUR_STATE][rows] = _UNBLOCKED
        columns[_DETOUR_STATE][rows[blocked]] = _DETOUR_PENDING if is_deferred else _DETOURED
        for index in [] if is_deferred else blocked.tolist():
            signs = source.signs[index], target.signs[index]
            if (detour := detours.find_detour(routed[index], signs, obstacles)) is not None:
                routed[index] = detour
            else:
                columns[_DETOUR_STATE][rows[index]] = _SEARCH_PENDING
        corners = routed.transpose(1, 2, 0)[:, :: -1 if self.is_vertical else 1]
        values = *corners.min(axis=0), *corners.max(axis=0), *corners.reshape(12, -1)
        for column, each in zip([*columns[:4], *columns[_CORNERS]], values, strict=True):
            column[rows] = each

    def get_wire_corners(self, rows: IndexArray) -> FloatArray:
        """Return the corners of the wires `rows` as [n, k, 2], where k is even and at least 6.

        A route with fewer than k corners repeats its last one.
        """
        corners = self.wires.data.T[_CORNERS].take(rows, 1).reshape(6, 2, -1).transpose(2, 0, 1)
        if not self._searched_routes:
            return corners
        indexes = np.flatnonzero(self.wires.data[:, _DETOUR_STATE].take(rows) == _SEARCHED).tolist()
        routes = {index: self._searched_routes[int(rows[index])] for index in indexes}
        if (corner_count := max(map(len, routes.values()), default=0)) > 6:
            corners = corners[:, np.minimum(np.arange(corner_count), 5)]
        for index, route in routes.items():
            corners[index, : len(route)], corners[index, len(route) :] = route, route[-1]
        return corners

    def partition_wires(self, rows: IndexArray) -> list[IndexArray]:
        """Split `rows` into non-empty groups, so that `get_wire_corners` pads few routes."""
        if not self._searched_routes:
            return [rows] if len(rows) else []
        is_searched = self.wires.data[:, _DETOUR_STATE].take(rows) == _SEARCHED
        return [group for group in (rows[~is_searched], rows[is_searched]) if len(group)]

    def get_node_rows(self, names: Iterable[str]) -> IndexArray:
        return np.array([self.rows[name] for name in names if name in self.rows], dtype=np.intp)

    def build_row_mask(self, values: ArrayLike, rows: ArrayLike) -> NDArray[np.bool_]:
        """Return a mask of the `values` that are in the node `rows`. Faster than `np.isin`."""
        mask = np.zeros(len(self.nodes.data) + 1, bool)  # The last is for -1 and NaN.
        mask[np.asarray(rows, np.intp)] = True
        return mask.take(np.fmax(values, -1).astype(np.intp))

    def find_attached_wires(self, rows: IndexArray, both_ends: bool = False) -> IndexArray:
        end_mask = self.build_row_mask(self.wires.data.T[SOURCE : TARGET + 1], rows)
        return np.flatnonzero(end_mask.all(axis=0) if both_ends else end_mask.any(axis=0))

    def find_wire_row(self, input_ref: InputRef) -> int | None:
        end = input_ref.node, input_ref.port, input_ref.slot
        return next(
            (
                r
                for r in self._input_wire_rows.get(input_ref.node, ())
                if self.wire_targets[r] == end
            ),
            None,
        )

    def get_box(self, name: str) -> Box:
        left, top, right, bottom = self.nodes.data[self.rows[name], :4].tolist()
        return left, top, right, bottom

    def get_boxes(self, names: Collection[str]) -> dict[str, Box]:
        return dict(
            zip(names, self.nodes.data[self.get_node_rows(names), :4].tolist(), strict=True)
        )

    def compute_bounds(self, names: Collection[str] = ()) -> Box | None:
        """Return the bounding box of `names`, or of all nodes and wires if `names` is empty."""
        boxes = (
            self.nodes.data[self.get_node_rows(names), :4]
            if names
            else np.vstack([self.nodes.data[:, :4], self.wires.data[:, :4]])
        )
        if not self.rows or not len(boxes):
            return None
        left, top = np.fmin.reduce(boxes[:, :2]).tolist()
        right, bottom = np.fmax.reduce(boxes[:, 2:]).tolist()
        return left, top, right, bottom

    def get_port_position(self, hit: PortHit) -> tuple[float, float]:
        left, top, _, _ = self.get_box(hit.node)
        x, y = self.geometries[hit.node].get_port_offset(hit.geometry.y, hit.is_output)
        return left + x, top + y

    def find_node_at(self, x: float, y: float) -> str | None:
        """Return the topmost node at (`x`, `y`).

        A frame is hit only on its title or resize corner.
        """
        rows = self.nodes.find_intersecting_rows((x, y, x, y)).tolist()
        for row in sorted(rows, key=lambda row: (self.nodes.data[row, SHAPE], -row)):
            _, top, right, bottom = self.nodes.data[row, :4]
            at_corner = min(x - right, y - bottom) > -FRAME_TITLE_HEIGHT
            if self.nodes.data[row, SHAPE] != FRAME or y < top + FRAME_TITLE_HEIGHT or at_corner:
                return self.names[row]
        return None

    def find_ports_in(self, box: Box) -> list[PortHit]:
        return [
            PortHit(name, port_geometry, is_output)
            for name in map(self.names.__getitem__, self.nodes.find_intersecting_rows(box).tolist())
            for is_output, port_geometries in (
                (False, self.geometries[name].inputs),
                (True, self.geometries[name].outputs),
            )
            for port_geometry in port_geometries
        ]

    def find_port_at(
        self, x: float, y: float, radius: float, outputs: bool | None = None
    ) -> PortHit | None:
        """Return the nearest port within `radius` of (`x`, `y`). `outputs` filters by direction."""

        def get_distance(hit: PortHit) -> float:
            port_x, port_y = self.get_port_position(hit)
            return float(np.hypot(port_x - x, port_y - y))

        # Hidden ports lie below or to the right of their node, and any node there covers them.
        reach = radius + _HIDDEN_PORT_REACH
        is_covered = self.find_node_at(x, y) is not None
        candidates = [
            hit
            for hit in self.find_ports_in((x - reach, y - reach, x + radius, y + radius))
            if not (is_covered and hit.geometry.is_hidden)
        ]
        best = min(
            (h for h in candidates if outputs in (None, h.is_output)),
            key=get_distance,
            default=None,
        )
        return best if best and get_distance(best) <= radius else None

    def find_wires_in(self, box: Box) -> list[InputRef]:
        """Return the wires that intersect `box`, sorted by distance from its centre."""
        rows = self.wires.find_intersecting_rows(box)
        corners = self.get_wire_corners(rows)
        low, high = (
            np.minimum(corners[:, :-1], corners[:, 1:]),
            np.maximum(corners[:, :-1], corners[:, 1:]),
        )
        crossing = ((high >= box[:2]) & (low <= box[2:])).all(axis=2)
        middle = np.add(box[:2], box[2:]) / 2
        distances = np.where(
            crossing, np.abs(np.clip(middle, low, high) - middle).sum(axis=2), np.inf
        )
        nearest = distances.min(axis=1)
        return [
            InputRef(*self.wire_targets[int(rows[index])])
            for index in np.argsort(nearest)[:64]
            if nearest[index] < np.inf
        ]
