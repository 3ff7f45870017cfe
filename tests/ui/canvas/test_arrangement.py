"""Node sizes, directions, detours, expansion in place and colouring by a metric."""

import json

import pytest
from PySide6.QtCore import QPointF, QRectF

from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing import node_edits, wiring
from haibal_gui.editing.placement import contains_box
from haibal_gui.layout.node_text import build_node_text
from haibal_gui.model.nodes import InputRef, Wire
from haibal_gui.ui.canvas.metric_colours import COST_METRICS, LEVEL_COUNT, NodeMetric
from haibal_gui.ui.canvas.wire_painting import find_junctions
from haibal_gui.ui.commands import structure
from haibal_gui.ui.documents.scene import Scene
from tests.support.canvas_checks import assert_no_overlaps
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.ui_monkey import assert_views_consistent


def open_example(driver, name):
    driver.open_file(RESOURCES / "examples" / f"{name}.haibal.json")
    driver.canvas.setFocus()


@pytest.mark.parametrize(
    ("type_name", "params", "expected"),
    [
        ("Conv2D", {"filters": 64, "kernel_size": 3, "strides": 2}, ("Conv2D", "3×3 /2 → 64", ())),
        ("Dense", {"units": "2 * 4", "trainable": False}, ("Dense", "→ 8", ("frozen",))),
        ("MaxPooling2D", {"pool_size": 2}, ("MaxPool2D", "2×2 /2", ())),
        ("Activation", {"activation": "gelu"}, ("gelu", "", ())),
    ],
)
def test_node_text_has_the_main_parameters(type_name, params, expected):
    top = analyze_nodes(make_input("x", 8, 8, 3), make_node("a", type_name, "x", **params)).top
    assert build_node_text(top.graph.nodes["a"], top.results["a"]) == expected


def test_nodes_are_no_larger_than_in_files_of_the_first_release():
    """Those nodes were 192 wide, and 64 high with 16 for each further port or text line."""
    name = "a_very_long_name_" * 4
    scene = Scene(
        analyze_nodes(
            make_input(name, 4, 8),
            make_node("relu", "ReLU", name),
            make_node("add", "Add", [name, "relu"]),
            make_node(
                "mha",
                "MultiHeadAttention",
                {"query": "add", "value": "add"},
                num_heads=2,
                key_dim=4,
            ),
        ).top
    )
    for node_name, height in {name: 64, "relu": 64, "add": 96, "mha": 128}.items():
        assert contains_box((0, 0, 192, height), scene.get_box(node_name))
    assert scene.geometries["relu"][:2] == (64, 32)


def test_optional_port_appears_on_hover_and_joins_the_node_when_wired(driver):
    open_example(driver, "attention")
    height = driver.canvas.scene.geometries["attention"].height
    port = driver.get_input_position("attention", "key")
    area = QRectF(port - QPointF(4, 4), port + QPointF(30, 4)).toRect()
    before = driver.canvas.grab(area).toImage()
    driver.send_mouse_event("Move", driver.get_node_position("attention"))
    assert driver.canvas.grab(area).toImage() != before
    driver.drag(driver.get_output_position("value"), port)
    assert driver.nodes["attention"].get_wire("key") == Wire("value")
    assert driver.canvas.scene.geometries["attention"].height == height + 16


@pytest.mark.parametrize("vertical", [False, True])
def test_u_net_has_level_skips_in_the_saved_direction(driver, vertical):
    open_example(driver, "unet")
    structure.clean_up_layout(driver.window, vertical)
    driver.wait_for_tasks()
    assert (json.loads(driver.serialize_diagram()).get("direction") == "down") == vertical
    scene, axis = driver.canvas.scene, int(vertical)
    assert_no_overlaps(scene)
    assert_views_consistent(driver.window)
    levels = [scene.get_box(f"down{index}")[axis + 2] for index in (1, 2, 3)]
    assert levels == sorted(set(levels))
    assert levels == [scene.get_box(f"skip{index}")[axis + 2] for index in (1, 2, 3)]


@pytest.mark.parametrize("vertical", [False, True])
def test_typing_a_long_chain_keeps_the_new_node_readable(driver, vertical):
    structure.clean_up_layout(driver.window, vertical)
    driver.wait_for_tasks()
    driver.canvas.setFocus()
    for query in ["input 8", *["dense 8", "dropout"] * 7]:
        driver.type_text(f"{query}\n")
        canvas = driver.canvas
        assert contains_box(canvas.get_visible_box(), canvas.scene.get_box(*driver.selected_names))
        assert canvas.view.zoom >= 0.75
    assert_no_overlaps(canvas.scene)
    corners = canvas.scene.get_wire_corners(list(canvas.scene.wire_targets))
    assert len(set(corners[:, :, int(not vertical)].ravel())) == 1


def test_wires_avoid_nodes_after_clean_up(driver):
    open_example(driver, "unet")
    with driver.controller.record_edit("Connect") as transaction:
        wiring.connect_wire(transaction, Wire("image"), InputRef("skip3", "inputs", 2))
    assert_no_overlaps(driver.canvas.scene)
    x, y = driver.canvas.view.to_scene(driver.get_wire_position("skip2", "inputs"))
    with driver.controller.record_edit("Add") as transaction:
        node_edits.add_node(transaction, "ReLU", position=(round(x) - 32, round(y) - 12))
    assert_no_overlaps(driver.canvas.scene)
    driver.controller.undo()
    assert_views_consistent(driver.window)


def test_junction_is_where_wires_part_and_not_at_a_shared_corner():
    trunk = (0, 0), (10, 0), (10, 20)
    assert find_junctions(((*trunk, (30, 20)), (*trunk[:2], (10, 40), (30, 40)))) == [(10, 20)]


def test_renamed_node_moves_its_neighbours_instead_of_covering_them(driver):
    driver.load_nodes(
        make_input("x", 4), make_node("a", "Dense", "x", units=4), make_node("b", "ReLU", "a")
    )
    with driver.assert_one_undo_step():
        driver.controller.rename_node("a", "a_much_longer_layer_name")
    assert_no_overlaps(driver.canvas.scene)


@pytest.mark.parametrize(
    ("example", "name"), [("unet", "down2"), ("unet", "up2"), ("gpt", "blocks")]
)
def test_subnet_expands_in_place_and_collapses_to_the_same_file(driver, example, name):
    open_example(driver, example)
    before = driver.serialize_diagram()
    driver.controller.set_selection([name])
    with driver.assert_one_undo_step():
        structure.toggle_expansion(driver.window)
    scene = driver.canvas.scene
    assert (
        scene.inner_scenes[name].rows.keys()
        == driver.controller.diagram.get_graph(driver.nodes[name].type).nodes.keys()
    )
    assert_no_overlaps(scene)
    assert_views_consistent(driver.window)
    structure.toggle_expansion(driver.window)
    assert driver.serialize_diagram() == before


@pytest.mark.parametrize("offset", [(600, 0), (0, 400), (-600, -400)])
@pytest.mark.parametrize(
    ("example", "path"),
    [("unet", ("down2",)), ("gpt", ("blocks", 0))],
)
def test_editing_a_subnet_moves_the_neighbours_of_its_expanded_instance(
    driver, example, path, offset
):
    open_example(driver, example)
    controller = driver.controller
    controller.set_selection([path[0]])
    structure.toggle_expansion(driver.window)
    controller.enter_subnet(path)
    with driver.assert_one_undo_step(), controller.record_edit("Move") as transaction:
        node_edits.move_nodes(transaction, list(transaction.nodes)[-1:], *offset)
    controller.leave_subnet()
    assert_no_overlaps(driver.canvas.scene)
    assert_views_consistent(driver.window)


def test_colouring_ranks_nodes_by_any_metric_and_follows_edits(driver):
    driver.load_nodes(
        make_input("x", 9),
        make_node("small", "Dense", "x", units=1),
        make_node("large", "Dense", "x", units=100),
    )

    def get_levels():
        top = driver.controller.graph_analysis
        return [driver.canvas.get_colouring().get_level(top, n) for n in ("x", "small", "large")]

    before = driver.canvas.grab().toImage()
    driver.canvas.set_metric(COST_METRICS["parameters"])
    assert get_levels() == [(0, ""), (1, "10"), (LEVEL_COUNT, "1,000")]
    assert driver.canvas.grab().toImage() != before
    with driver.controller.record_edit("Edit") as transaction:
        node_edits.set_params(transaction, "small", {"units": 200})
    assert get_levels()[1:] == [(LEVEL_COUNT, "2,000"), (1, "1,000")]
    driver.canvas.set_metric(NodeMetric("Time", lambda _, name: (name == "x", "1 ms")))
    assert get_levels() == [(LEVEL_COUNT, "1 ms"), (0, ""), (0, "")]


def test_fix_buttons_cover_no_node(driver):
    open_example(driver, "broken")
    canvas = driver.canvas
    for name in ("reader", "detail", "residual"):
        driver.controller.set_selection([name])
        driver.wait_until(canvas.fix_bar.isVisible)
        rects = map(canvas.view.to_screen_rect, canvas.scene.get_boxes(driver.nodes).values())
        assert not any(rect.intersects(QRectF(canvas.fix_bar.geometry())) for rect in rects)
