"""Insert a node or a pasted fragment, positioned and connected according to its context."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing import fragments, node_edits, placement, wiring
from haibal_gui.editing.layer_search import PaletteEntry, SearchMatch
from haibal_gui.editing.placement import Point, get_flow_pitch, snap_to_grid, to_flow
from haibal_gui.layers.spatial import get_input_rank
from haibal_gui.layout.metrics import GRID, MAX_NODE_WIDTH
from haibal_gui.layout.node_geometry import get_node_geometry
from haibal_gui.model import naming
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.layer_classes import get_layer_class
from haibal_gui.model.nodes import InputRef, Wire, replace
from haibal_gui.model.view_options import FLIPPED, replace_flag
from haibal_gui.serialization import referenced_files
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.scene import FRAME, SHAPE, Scene
from haibal_gui.weights.file_analysis import analyze_diagram

_ASSUMED_NODE_HEIGHT = 4 * GRID  # The height that a new node is assumed to need.


class InsertionPoint(NamedTuple):
    """The position of a new node and its connections."""

    position: Point
    source: Wire | None = None  # The output that feeds it.
    targets: tuple[InputRef, ...] = ()  # The inputs that it feeds.
    is_at_pointer: bool = False
    predecessor: str | None = None  # The node that `position` follows.


def locate_at_pointer(x: float, y: float) -> InsertionPoint:
    return InsertionPoint(snap_to_grid(x - 4 * GRID, y - GRID), is_at_pointer=True)


def find_free_position(scene: Scene, x: float, y: float) -> Point:
    """Return the first position at or beside (`x`, `y`) where a new node overlaps no other."""
    for _ in range(200):
        rows = scene.nodes.find_intersecting_rows(
            (x - GRID, y - GRID, x + MAX_NODE_WIDTH + GRID, y + _ASSUMED_NODE_HEIGHT)
        )
        overlapping = scene.nodes.data[rows[scene.nodes.data[rows, SHAPE] != FRAME]]
        if not len(overlapping):
            break
        right, bottom = (overlapping[:, 2:4].max(axis=0) + 3 * GRID).tolist()
        x, y = snap_to_grid(right, y) if scene.is_vertical else snap_to_grid(x, bottom)
    return x, y


def get_position_after(scene: Scene, name: str) -> Point:
    """Return the position that follows node `name` and its shape label along the flow."""
    geometry, vertical = scene.geometries[name], scene.is_vertical
    x, y = to_flow(scene.get_box(name)[:2], vertical)
    if geometry.is_flipped:
        return to_flow((x - get_flow_pitch(vertical), y), vertical)
    return to_flow((x + geometry.flow_size[0] + (3 if vertical else 10) * GRID, y), vertical)


def _align_with_predecessor(
    transaction: Transaction, scene: Scene, name: str, predecessor: str
) -> None:
    """Give node `name` the orientation of `predecessor`, and straighten their wire."""
    source, graph_analysis = scene.geometries[predecessor], scene.graph_analysis
    node = replace_flag(transaction.get_node(name), FLIPPED, source.is_flipped)
    config = parse_config(
        get_layer_class(transaction.diagram, node.type), node.params, graph_analysis.scope
    )
    geometry = get_node_geometry(graph_analysis, node, NodeResult(config, {}))
    x, y = to_flow(node.position or (0, 0), scene.is_vertical)
    for input_ref, wire in node.iter_wires():
        if wire.node == predecessor:
            y += source.get_output_y(wire.output) - geometry.get_input_y(
                input_ref.port, input_ref.slot
            )
            break
    transaction.put_node(replace(node, position=to_flow((x, y), scene.is_vertical)))


def locate_on_wire(
    scene: Scene, input_ref: InputRef, position: Point | None = None
) -> InsertionPoint:
    """Return the insertion point on the wire into `input_ref`.

    The new node also feeds the consumer's other ports that are connected to the same output.
    """
    node = scene.graph_analysis.graph.nodes[input_ref.node]
    wire = node.get_wire(input_ref.port, input_ref.slot)
    others = (s for s, w in node.iter_wires() if w == wire and s.port != input_ref.port)
    predecessor = wire.node if position is None and wire and wire.node in scene.rows else None
    if predecessor:
        position = get_position_after(scene, predecessor)
        distance = max(abs(a - b) for a, b in zip(position, scene.get_box(node.name), strict=False))
        if distance >= get_flow_pitch(scene.is_vertical):  # Otherwise the consumer moves aside.
            position = find_free_position(scene, *position)
    position = position or scene.get_box(node.name)[:2]
    return InsertionPoint(position, None, (input_ref, *others), predecessor=predecessor)


def locate_after_selection(
    editor: DocumentController, scene: Scene, fallback: Point
) -> InsertionPoint:
    """Return the insertion point on the selected wire, after the selected node, or at
    `fallback`.
    """
    if editor.document.selected_wire:
        return locate_on_wire(scene, editor.document.selected_wire)
    node = editor.selected_node
    if node is not None and node.type == "Output" and node.get_wire("input"):
        return locate_on_wire(scene, InputRef(node.name, "input"))
    if node is None or not scene.geometries[node.name].outputs:
        return InsertionPoint(find_free_position(scene, *locate_at_pointer(*fallback).position))
    consumers = [
        input_ref
        for input_ref, wire in scene.graph_analysis.graph.iter_outgoing_wires(node.name)
        if not wire.output
    ]
    if len(consumers) == 1 and scene.graph_analysis.graph.nodes[consumers[0].node].type == "Output":
        return locate_on_wire(scene, consumers[0])
    position = find_free_position(scene, *get_position_after(scene, node.name))
    return InsertionPoint(position, Wire(node.name), predecessor=node.name)


def locate_at_wire_end(scene: Scene, end: Point, start: Wire | InputRef) -> InsertionPoint:
    """Return the insertion point for a wire from `start` that was released on empty canvas."""
    x, y = end
    offset_x, offset_y = (4 * GRID, 0) if scene.is_vertical else (0, GRID)
    if isinstance(start, Wire):
        return InsertionPoint(snap_to_grid(x - offset_x, y - offset_y), start)
    offset_x, offset_y = (offset_x, 3 * GRID) if scene.is_vertical else (8 * GRID, offset_y)
    return InsertionPoint(snap_to_grid(x - offset_x, y - offset_y), None, (start,))


def find_input_rank(graph_analysis: GraphAnalysis, insertion_point: InsertionPoint) -> int | None:
    """Return the rank of the tensor that would feed a node at `insertion_point`, if it is known.

    For a wire dragged from an unconnected input port, it is the rank that the port requires.
    """
    wire = insertion_point.source
    if wire is None and insertion_point.targets:
        input_ref = insertion_point.targets[0]
        wire = graph_analysis.graph.nodes[input_ref.node].get_wire(input_ref.port, input_ref.slot)
        if wire is None:
            return get_input_rank(graph_analysis.results[input_ref.node].config.layer_class)
    tensor = graph_analysis.get_tensor(wire) if wire else None
    return tensor.rank if tensor else None


def _import_type(transaction: Transaction, entry: PaletteEntry) -> str:
    adopted = fragments.import_subnets(transaction, entry.library, {}) if entry.library else {}
    return adopted.get(entry.layer_class.type_name, entry.layer_class.type_name)


def _reject_extra_arguments(request: SearchMatch) -> None:
    if request.unparsed_words:
        raise EditError(
            f"{request.entry.layer_class.title} has no parameter for "
            f"{format_list(request.unparsed_words)}."
        )


def insert_node(
    editor: DocumentController, scene: Scene, request: SearchMatch, insertion_point: InsertionPoint
) -> None:
    layer_class, name = request.entry.layer_class, ""
    can_splice = bool(layer_class.ports) and layer_class.type_name != "Output"

    def select_node() -> None:
        editor.set_selection([name])
        # Do not scroll away from a position that the user chose.
        if not insertion_point.is_at_pointer:
            editor.reveal_requested.emit(name, "")

    with editor.record_edit(
        f"Add {layer_class.title}", infer_sizes=True, allow_background=True, on_done=select_node
    ) as transaction:
        _reject_extra_arguments(request)
        spliced = any(
            transaction.get_node(s.node).get_wire(s.port, s.slot) for s in insertion_point.targets
        )
        position, predecessor = insertion_point.position, insertion_point.predecessor
        if (
            insertion_point.source and not layer_class.ports and not insertion_point.is_at_pointer
        ) or (spliced and not can_splice):
            # The node cannot be connected here, so put it beside the source node.
            corner = scene.get_box(predecessor)[:2] if predecessor else position
            position, predecessor = find_free_position(scene, *corner), None
        name = node_edits.add_node(
            transaction,
            _import_type(transaction, request.entry),
            request.params,
            position,
            request.name,
        )
        if insertion_point.source and layer_class.ports:
            wiring.connect_to_node(transaction, insertion_point.source, name)
        if spliced and can_splice:
            wiring.splice_node(transaction, name, insertion_point.targets)
        elif insertion_point.targets and not spliced and layer_class.type_name != "Output":
            wiring.connect_wire(transaction, Wire(name), insertion_point.targets[0])
        for port, source in request.wires:
            _connect_named_source(transaction, name, port, source, request)
        if predecessor:
            _align_with_predecessor(transaction, scene, name, predecessor)
        if spliced and can_splice:
            placement.shift_overlapping_consumers(transaction, name)


def _connect_named_source(
    transaction: Transaction, name: str, port: str | None, source: str, request: SearchMatch
) -> None:
    """Connect `source` to `port` of node `name`, or to its next port if `port` is None."""
    ports, wired = request.entry.layer_class.ports, transaction.get_node(name).inputs
    first = next(iter(ports.values()))
    if port is None and (first.is_list or first.name not in wired):
        wiring.connect_to_node(transaction, Wire(source), name)
        return
    port = port or [*ports][min(1, len(ports) - 1)]
    slot = len(wired.get(port, ())) if ports[port].is_list else 0
    wiring.connect_wire(transaction, Wire(source), InputRef(name, port, slot))


def change_type(editor: DocumentController, nodes: Sequence[str], request: SearchMatch) -> None:
    def apply_change(transaction: Transaction) -> None:
        _reject_extra_arguments(request)
        type_name = _import_type(transaction, request.entry)
        for name in nodes:
            previous_type = transaction.get_node(name).type
            node_edits.change_type(transaction, name, type_name, request.params)
            if request.name and len(nodes) == 1:
                naming.rename_node(transaction, name, request.name)
            else:
                naming.update_automatic_name(transaction, name, previous_type)

    editor.run_bulk_edit(
        f"Replace with {request.entry.layer_class.title}",
        apply_change,
        len(nodes),
        infer_sizes=True,
    )


def paste_fragment(
    editor: DocumentController,
    read: Callable[[], Diagram],
    node_count: int,
    position: Point,
    label: str = "Paste",
) -> None:
    """Insert a fragment of about `node_count` nodes at `position`, as one undo step.

    `read` may run on a worker thread.
    """
    added: dict[str, str] = {}
    notices: list[str] = []

    def apply_change(transaction: Transaction) -> None:
        local = _prepare_fragment(read(), transaction.diagram.directory)
        corners = [node.position for node in local.nodes.values() if node.position]
        left, top = (min(side) for side in zip(*corners or [(0, 0)], strict=True))
        if local.metadata.checkpoint and not transaction.nodes and transaction.graph_id is None:
            transaction.set_metadata(
                replace(transaction.diagram.metadata, checkpoint=local.metadata.checkpoint)
            )
        added.update(
            fragments.paste_fragment(
                transaction, local, snap_to_grid(position[0] - left, position[1] - top)
            )
        )
        notices.extend(_iter_paste_notices(local, transaction.diagram, added))

    def show_notices() -> None:
        if notices:
            editor.status_message.emit(" ".join(notices))

    editor.run_bulk_edit(label, apply_change, node_count, show_notices, select=added.values())


def _prepare_fragment(fragment: Diagram, directory: Path | None) -> Diagram:
    """Return `fragment` with all nodes positioned and references relative to `directory`."""
    if any(node.position is None for _, node in fragment.iter_all_nodes()):
        placement.place_unpositioned_nodes(analyze_diagram(fragment))
    if directory and fragment.directory is None:  # Clipboard text has no directory.
        fragment = referenced_files.map_references(fragment, lambda file: str(directory / file))
    return referenced_files.rebase_references(fragment, directory)


def _iter_paste_notices(
    fragment: Diagram, diagram: Diagram, names: Mapping[str, str]
) -> Iterator[str]:
    checkpoint = fragment.metadata.checkpoint or {}
    if missing := [
        f.name for f in referenced_files.list_referenced_files(fragment) if not f.exists()
    ]:
        yield f"These nodes refer to {format_list(missing)}, which is not included."
    elif "file" in checkpoint and checkpoint != diagram.metadata.checkpoint:
        yield "The checkpoint of these nodes was not pasted. Open the snippet to keep it."
    if renamed := sum(old != new for old, new in names.items()):
        yield f"Renamed {format_count(renamed, 'node')}, to avoid duplicate names."
