"""Node placement."""

from haibal_gui.editing import placement
from haibal_gui.layout.metrics import COLUMN_PITCH
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_node_boxes,
    make_input,
    make_node,
)


def set_position(x, y, data):
    return data | {"position": [x, y]}


def get_positions(analysis):
    return {name: each.position for name, each in analysis.diagram.nodes.items()}


def build_frame(name, width):
    return make_node(name, "Frame", text=name, width=width, height=200)


def test_align_and_distribute_use_box_edges():
    analysis = analyze_nodes(
        set_position(0, 0, build_frame("a", 100)),
        set_position(110, 5, build_frame("b", 300)),
        set_position(800, 9, build_frame("c", 100)),
    )
    apply_test_edit(analysis, placement.distribute_nodes, get_node_boxes(analysis.top, "cab"), 0)
    assert get_positions(analysis) == {"a": (0, 0), "b": (300, 5), "c": (800, 9)}
    apply_test_edit(analysis, placement.align_nodes, get_node_boxes(analysis.top, "ab"), 0, 1)
    assert get_positions(analysis) == {"a": (500, 0), "b": (300, 5), "c": (800, 9)}


def test_inserting_space_moves_only_overlapping_consumers():
    analysis = analyze_nodes(
        set_position(0, 0, make_input("x", 4)),
        set_position(0, 0, make_node("a", "Flatten", "x")),
        set_position(COLUMN_PITCH, 0, make_node("b", "Flatten", "a")),
        set_position(5000, 0, make_node("far", "Flatten", "b")),
    )
    apply_test_edit(analysis, placement.shift_overlapping_consumers, "x")
    assert [x for x, _ in get_positions(analysis).values()] == [
        0,
        COLUMN_PITCH,
        2 * COLUMN_PITCH,
        5000,
    ]


def test_clean_up_refits_frames_and_moves_notes_above():
    analysis = analyze_nodes(
        set_position(900, 900, make_input("x", 4)),
        set_position(20, 50, make_node("a", "Flatten", "x")),
        set_position(0, 0, build_frame("around", 400)),
        set_position(20, 50, make_node("note", "Note", text="")),
    )
    moved = {each.name: each for each in placement.compute_clean_up(analysis.top)}
    apply_test_edit(
        analysis, lambda transaction: [transaction.put_node(each) for each in moved.values()]
    )
    boxes = {name: placement.get_node_box(analysis.top, each) for name, each in moved.items()}
    assert boxes["x"][2] < boxes["around"][0] and placement.contains_box(
        boxes["around"], boxes["a"]
    )
    assert boxes["note"][3] < boxes["around"][1]


def test_nodes_without_a_position_go_below_the_others():
    analysis = analyze_nodes(
        set_position(32, 320, make_input("x", 4)), make_node("a", "Flatten", "x")
    )
    placement.place_unpositioned_nodes(analysis)
    placed = get_positions(analysis)
    assert placed["x"] == (32, 320) and placed["a"][1] > 384
