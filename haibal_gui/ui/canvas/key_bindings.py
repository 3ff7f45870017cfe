"""Canvas key bindings without Ctrl. Ctrl shortcuts are in the action table."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent

from haibal_gui.editing import node_edits
from haibal_gui.layout.metrics import GRID
from haibal_gui.ui.canvas.viewport import Viewport

_Key, _Modifier = Qt.Key, Qt.KeyboardModifier
_ARROWS: dict[int, tuple[int, int]] = {
    _Key.Key_Left: (-1, 0),
    _Key.Key_Right: (1, 0),
    _Key.Key_Up: (0, -1),
    _Key.Key_Down: (0, 1),
}
_MODIFIER_KEYS = (_Key.Key_Control, _Key.Key_Shift, _Key.Key_Alt, _Key.Key_Meta)


def handle_key(
    canvas: Viewport,
    event: QKeyEvent,
    open_node: Callable[[str], None],
    open_quick_drop: Callable[[str], None],
) -> bool:
    """Run the command that is bound to `event`. Return whether there is one."""
    editor, key, modifiers = canvas.editor, event.key(), event.modifiers()
    if key in _MODIFIER_KEYS:
        return False
    editor.edit_queue.wait_for_edits()
    if key in _ARROWS and modifiers & _Modifier.AltModifier:
        _move_selected_nodes(canvas, *_ARROWS[key])
    elif key in _ARROWS:
        _select_neighbour(
            canvas, *_ARROWS[key], extending=bool(modifiers & _Modifier.ShiftModifier)
        )
    elif key in (_Key.Key_Return, _Key.Key_Enter) and editor.selected_node:
        open_node(editor.selected_node.name)
    elif key == _Key.Key_Escape and (editor.selection or editor.document.selected_wire):
        editor.set_selection([])
    elif key == _Key.Key_Escape and editor.document.subnet_path:
        editor.leave_subnet()
    elif event.text().isalpha() and not modifiers & (
        _Modifier.ControlModifier | _Modifier.AltModifier
    ):
        open_quick_drop(event.text())
    else:
        return False
    return True


def _move_selected_nodes(canvas: Viewport, x: int, y: int) -> None:
    names = list(canvas.editor.selection)
    apply_change = partial(node_edits.move_nodes, names=names, delta_x=x * GRID, delta_y=y * GRID)
    canvas.editor.run_bulk_edit("Move", apply_change, len(names), gesture="nudge")


def _select_neighbour(canvas: Viewport, x: int, y: int, extending: bool) -> None:
    """Move the selection: along wires in the graph's direction, or else to the nearest node."""
    editor, scene, graph = canvas.editor, canvas.scene, canvas.scene.graph_analysis.graph
    current_name = next(reversed(editor.selection), None)
    if current_name is None:
        wire = editor.document.selected_wire
        target_name = (
            wire.node
            if wire
            else next((node.name for node in graph.list_in_topological_order()), None)
        )
    else:
        left, top, right, bottom = scene.get_box(current_name)
        along = (y if scene.is_vertical else x) * (
            -1 if scene.geometries[current_name].is_flipped else 1
        )
        if along:
            candidates = (
                list(graph.get_consumers(current_name))
                if along > 0
                else graph.nodes[current_name].get_sources()
            )
        else:
            reach_x, reach_y = (2000, 400) if x else (400, 2000)
            search_box = (left - reach_x, top - reach_y, right + reach_x, bottom + reach_y)
            candidates = [
                scene.names[row] for row in scene.nodes.find_intersecting_rows(search_box).tolist()
            ]
            candidates = [
                name
                for name, box in scene.get_boxes(candidates).items()
                if (box[0] + box[2] - left - right) * x + (box[1] - top) * y > GRID * abs(x)
            ]
        boxes = {name: scene.get_box(name) for name in candidates if name in scene.rows}
        # Along wires, prefer the nearest node in topological order.
        target_name = min(
            boxes,
            key=lambda n: (
                abs(graph.topological_index[n] - graph.topological_index[current_name])
                if along
                else (3 if y else 1) * abs(boxes[n][0] - left)
                + (3 if x else 1) * abs(boxes[n][1] - top)
            ),
            default=None,
        )
    if target_name is not None:
        kept = [name for name in editor.selection if name != target_name] if extending else []
        editor.set_selection([*kept, target_name])
        editor.reveal_requested.emit(target_name, "")
