"""Commands that remove, arrange and regroup the selected nodes."""

from functools import partial

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, scale_progress
from haibal_gui.core.text_format import format_count
from haibal_gui.editing import node_edits, placement, subnets, wiring
from haibal_gui.editing.subnet_placement import place_extracted_subnet
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import SubnetInstance
from haibal_gui.model.naming import NodeNameGenerator
from haibal_gui.model.nodes import InputRef, Node, replace
from haibal_gui.model.view_options import (
    EXPANDED,
    FLIPPED,
    has_flag,
    replace_direction,
    replace_flag,
)
from haibal_gui.ui.canvas import insertion
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs
from haibal_gui.weights.file_analysis import analyze_diagram

_MIN_EXPANDED_ZOOM = 0.4


def delete_selection(
    editor: DocumentController, rejoin: bool = False, label: str = "Delete"
) -> None:
    """Delete the selection. With `rejoin`, select a single deleted node's source afterwards."""
    node, wire, names = editor.selected_node, editor.document.selected_wire, list(editor.selection)
    source_names = node.get_sources() if node and rejoin else []

    def apply_change(transaction: Transaction) -> None:
        wiring.disconnect_inputs(transaction, [wire] if wire else [])
        wiring.delete_nodes(transaction, names, rejoin)

    def select_source() -> None:
        editor.set_selection(
            [name for name in source_names if name in editor.graph_analysis.results][:1]
        )

    editor.run_bulk_edit(label, apply_change, len(names), select_source)


def remove_broken_wires(editor: DocumentController) -> None:
    broken: list[InputRef] = wiring.find_broken_wires(editor.graph_analysis)
    message = (
        f"Removed {format_count(len(broken), 'broken wire')}." if broken else "No wire is broken."
    )
    apply_change = partial(wiring.disconnect_inputs, input_refs=broken)
    editor.run_bulk_edit(
        "Remove broken wires",
        apply_change,
        len(broken),
        partial(editor.status_message.emit, message),
    )


def align_selection(editor: DocumentController, axis: int, fraction: float) -> None:
    boxes = editor.document.scene.get_boxes(editor.selection)
    editor.run_bulk_edit(
        "Align",
        lambda transaction: placement.align_nodes(transaction, boxes, axis, fraction),
        len(boxes),
    )


def distribute_selection(editor: DocumentController, axis: int) -> None:
    boxes = editor.document.scene.get_boxes(editor.selection)
    editor.run_bulk_edit(
        "Distribute",
        lambda transaction: placement.distribute_nodes(transaction, boxes, axis),
        len(boxes),
    )


def clean_up_layout(window: WindowContext, vertical: bool | None = None) -> None:
    """Lay out the selection, or the whole graph if fewer than two nodes are selected.

    `vertical` sets the graph's direction, which lays out all of it.
    """
    editor = window.editor
    document, graph_id = editor.document, editor.graph_analysis.graph_id
    names = list(editor.selection) if len(editor.selection) > 1 and vertical is None else []
    snapshot, subnet_path = editor.diagram.create_snapshot(), document.subnet_path
    viewport = window.canvas.get_fit_size()
    if vertical is not None:
        snapshot.metadata = replace_direction(snapshot.metadata, graph_id, vertical)

    def compute_layout(progress: ProgressCallback) -> list[Node]:
        graph_analysis = analyze_diagram(
            snapshot, None, scale_progress(progress, 0, 0.2)
        ).get_graph_analysis(subnet_path)
        return (
            placement.compute_clean_up(
                graph_analysis, names, scale_progress(progress, 0.2, 1), viewport
            )
            if graph_analysis
            else []
        )

    def fit_view() -> None:
        if not names:
            window.canvas.fit_view()

    def apply_layout(moved: list[Node]) -> None:
        def apply_change(transaction: Transaction) -> None:
            _apply_positions(transaction, moved)
            if vertical is not None:
                metadata = transaction.diagram.metadata
                transaction.set_metadata(replace_direction(metadata, graph_id, vertical))

        if document is editor.document and graph_id == editor.graph_analysis.graph_id:
            editor.run_bulk_edit("Clean Up", apply_change, len(moved), fit_view)

    window.task_runner.run_task("Cleaning up", compute_layout, apply_layout)


def _apply_positions(transaction: Transaction, moved: list[Node]) -> None:
    """Copy only the layout and frame sizes from `moved`, keeping concurrent edits."""
    for node in moved:
        if current_node := transaction.nodes.get(node.name):
            size = {
                k: v
                for k, v in node.params.items()
                if k in ("width", "height") and node.type == "Frame"
            }
            params = current_node.params | size if size else current_node.params
            current_node = replace_flag(current_node, FLIPPED, has_flag(node, FLIPPED))
            transaction.put_node(
                replace(current_node, position=node.position, lanes=node.lanes, params=params)
            )


def add_annotation(window: WindowContext, type_name: str) -> None:
    """Add a note at the pointer, or a frame around the selection."""
    editor, canvas, name = window.editor, window.canvas, ""
    with editor.record_edit(f"Add {type_name}") as transaction:
        name = node_edits.add_node(
            transaction,
            type_name,
            position=insertion.locate_at_pointer(*canvas.get_pointer_position()).position,
        )
        if type_name == "Frame" and editor.selection:
            boxes = canvas.scene.get_boxes(editor.selection).values()
            transaction.put_node(
                placement.fit_frame(transaction.nodes[name], placement.compute_bounding_box(boxes))
            )
    if name in editor.graph_analysis.results:
        editor.set_selection([name])
        canvas.inline_editor.edit_node(name)


def _analyse_graph(transaction: Transaction, subnet_path: NodePath) -> GraphAnalysis:
    """Analyse the graph at `subnet_path` in its current state, without size overrides."""
    analysis = analyze_diagram(transaction.diagram)
    return analysis.get_graph_analysis(subnet_path) or analysis.top


def create_subnet(window: WindowContext) -> None:
    editor, instance_names = window.editor, list[str]()
    suggested = NodeNameGenerator(editor.diagram.metadata.subnets)("Block")
    if name := dialogs.prompt_text(window, "Create Subnet", "Name", suggested):
        selected_names, subnet_path = list(editor.selection), editor.document.subnet_path

        def apply_change(transaction: Transaction) -> None:
            instance = subnets.extract_subnet(
                transaction, _analyse_graph(transaction, subnet_path), selected_names, name
            )
            place_extracted_subnet(
                transaction, analyze_diagram(transaction.diagram), (*subnet_path, instance)
            )
            instance_names.append(instance)

        editor.run_bulk_edit(
            "Create subnet", apply_change, editor.diagram.node_count, select=instance_names
        )


def is_instance_selected(editor: DocumentController) -> bool:
    node = editor.selected_node
    return node is not None and issubclass(
        editor.graph_analysis.results[node.name].config.layer_class, SubnetInstance
    )


def is_instance_expanded(editor: DocumentController) -> bool:
    return editor.selected_node is not None and has_flag(editor.selected_node, EXPANDED)


def toggle_expansion(window: WindowContext) -> None:
    """Show the nodes of the selected subnet instance inside it, or hide them again."""
    editor, canvas, name = window.editor, window.canvas, next(iter(window.editor.selection))
    is_expanded = not is_instance_expanded(editor)
    bounds = canvas.scene.compute_bounds()
    was_all_visible = bounds and placement.contains_box(canvas.get_visible_box(), bounds)

    def update_view() -> None:
        if was_all_visible:
            canvas.fit_view()
        is_visible = placement.contains_box(canvas.get_visible_box(), canvas.scene.get_box(name))
        if not is_visible or (is_expanded and canvas.view.zoom < _MIN_EXPANDED_ZOOM):
            canvas.fit_view([name])

    label = "Expand subnet" if is_expanded else "Collapse subnet"
    with editor.record_edit(label, on_done=update_view) as transaction:
        transaction.put_node(replace_flag(transaction.get_node(name), EXPANDED, is_expanded))


def inline_selected_subnet(editor: DocumentController) -> None:
    """Inline the selected subnet and lay out the graph, as one undo step."""
    name, subnet_path, names = (
        next(iter(editor.selection)),
        editor.document.subnet_path,
        list[str](),
    )

    def apply_change(transaction: Transaction) -> None:
        position = transaction.get_node(name).position
        names.extend(
            subnets.inline_subnet(transaction, _analyse_graph(transaction, subnet_path), name)
        )
        for new_name in names:  # Clean Up derives its origin and frame membership from positions.
            transaction.put_node(replace(transaction.nodes[new_name], position=position))
        _apply_positions(
            transaction,
            placement.compute_clean_up(_analyse_graph(transaction, subnet_path)) if names else [],
        )

    node_count = max(editor.diagram.node_count, editor.graph_analysis.count_unfolded_nodes())
    editor.run_bulk_edit("Unpack subnet", apply_change, node_count, select=names)
