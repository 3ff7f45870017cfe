"""Mouse gestures on the canvas."""

import pytest
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QNativeGestureEvent, QPointingDevice
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog

from haibal_gui.editing.placement import contains_box
from haibal_gui.model.nodes import InputRef
from haibal_gui.ui.canvas.tooltips import build_tooltip
from haibal_gui.ui.widgets import theme
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import load_chain, place_in_row
from tests.support.ui_driver import Button, Modifier

EMPTY_POINT = QPointF(450, 720)


@pytest.fixture(autouse=True)
def chain_document(driver):
    load_chain(driver)


def test_dropped_layer_is_valid_named_and_positioned_at_pointer(driver):
    for name, point in (("dense", EMPTY_POINT), ("dense_1", EMPTY_POINT - QPointF(300, 0))):
        with driver.assert_one_undo_step():
            driver.drop_from_palette("Dense", point)
        assert driver.selected_names == [name]
        assert driver.canvas.scene.find_node_at(*driver.canvas.view.to_scene(point)) == name
    assert all(problem.diagnostic.is_unconnected for problem in driver.controller.get_problems())


def test_layer_dropped_on_a_wire_is_spliced_in(driver):
    with driver.assert_one_undo_step():
        driver.drop_from_palette("Dropout", driver.get_wire_position("b"))
    assert driver.nodes["dropout"].get_sources() == ["a"]
    assert driver.nodes["b"].get_sources() == ["dropout"]
    assert driver.canvas.scene.get_box("dropout")[2] < driver.canvas.scene.get_box("b")[0]


def test_unconnected_node_dragged_onto_wire_is_spliced(driver):
    driver.drop_from_palette("Dropout", EMPTY_POINT)
    with driver.assert_one_undo_step():
        driver.drag(
            driver.get_node_position("dropout"), driver.get_wire_position("b") - QPointF(0, 4)
        )
    assert [driver.nodes[name].get_sources() for name in ("dropout", "b")] == [["a"], ["dropout"]]


def test_wiring_an_occupied_port_replaces_its_wire(driver):
    with driver.assert_one_undo_step():
        driver.drag(driver.get_output_position("x"), driver.get_input_position("b"))
    assert driver.nodes["b"].get_sources() == ["x"]


def test_wire_drag_starts_at_input_or_ends_on_node_body(driver):
    driver.drop_from_palette("Add", EMPTY_POINT)
    with driver.assert_one_undo_step():
        driver.drag(driver.get_input_position("add"), driver.get_output_position("a"))
    with driver.assert_one_undo_step():
        driver.drag(driver.get_output_position("b"), driver.get_node_position("add"))
    assert driver.nodes["add"].get_sources() == ["a", "b"]


def test_cycle_is_rejected_with_message(driver):
    before = driver.serialize_diagram()
    driver.drag(driver.get_output_position("b"), driver.get_input_position("a"))
    assert driver.canvas.toast.label.text() == "That would make a cycle: b already depends on a."
    assert driver.canvas.toast.isVisible()
    assert (driver.serialize_diagram(), driver.controller.document.history.undo_stack) == (
        before,
        [],
    )


def test_compatible_ports_are_highlighted_and_others_show_reason(driver):
    driver.load_nodes(
        *place_in_row(
            make_input("x", 4), make_node("fits", "Dense", units=2), make_node("c", "LSTM", units=2)
        )
    )

    def is_lit(name):
        image, point = driver.canvas.grab().toImage(), driver.get_input_position(name).toPoint()
        around = [(point.x() + x, point.y() + y) for x in range(-9, 10) for y in range(-9, 10)]
        return any(image.pixelColor(*pixel) == theme.get_current_theme().good for pixel in around)

    assert not is_lit("fits")
    with driver.hold_drag(driver.get_output_position("x"), driver.get_input_position("c")):
        assert (is_lit("fits"), is_lit("c")) == (True, False)
        assert (
            "[batch, 4]"
            in driver.canvas.gesture.check_connection(
                driver.canvas.find_port_at(driver.get_input_position("c"))
            )[0]
        )


def test_wire_released_on_empty_canvas_opens_quick_drop(driver):
    with driver.assert_one_undo_step():
        driver.drag(driver.get_output_position("a"), EMPTY_POINT)
        driver.type_text("dense 3\n")
    assert (driver.nodes["dense"].get_sources(), driver.get_shape_text("dense")) == (
        ["a"],
        "[batch, 3]",
    )


def test_input_dragged_to_empty_canvas_opens_quick_drop(driver):
    driver.drop_from_palette("Flatten", EMPTY_POINT)
    with driver.assert_one_undo_step():
        driver.drag(driver.get_input_position("flatten"), EMPTY_POINT - QPointF(200, 0))
        driver.type_text("input 3 5\n")
    assert driver.get_shape_text("flatten") == "[batch, 15]"


def test_wire_end_is_reconnected_or_disconnected(driver):
    driver.drop_from_palette("Dropout", EMPTY_POINT)
    with driver.assert_one_undo_step():
        driver.drag(driver.get_input_position("b"), driver.get_input_position("dropout"))
    assert (driver.nodes["b"].get_sources(), driver.nodes["dropout"].get_sources()) == ([], ["a"])
    with driver.assert_one_undo_step():
        driver.drag(driver.get_input_position("dropout"), QPointF(100, 100))
    assert not driver.nodes["dropout"].inputs


def test_escape_cancels_a_drag(driver):
    before, box, wire = (
        driver.serialize_diagram(),
        driver.canvas.scene.get_box("a"),
        driver.get_wire_position("b"),
    )
    for start in (driver.get_node_position("a"), driver.get_input_position("b")):
        with driver.hold_drag(start, EMPTY_POINT):
            driver.press_keys("Esc")
    assert (driver.serialize_diagram(), driver.canvas.scene.get_box("a")) == (before, box)
    assert driver.canvas.find_wire_at(wire) == InputRef("b", "input")


def test_clicks_select_extend_and_deselect(driver):
    driver.select_nodes("a", "b")
    assert driver.selected_names == ["a", "b"]
    driver.click(driver.get_node_position("a"), held=Modifier.ControlModifier)
    assert driver.selected_names == ["b"]
    driver.press_keys("Ctrl+A")
    driver.click(driver.get_node_position("x"))
    assert driver.selected_names == ["x"]
    driver.click(EMPTY_POINT)
    assert driver.selected_names == []


def test_rubber_band_selects_intersecting_nodes(driver):
    above = QPointF(0, 90)
    driver.drag(driver.get_node_position("x") - above, driver.get_node_position("a"))
    assert driver.selected_names == ["x", "a"]
    driver.drag(
        driver.get_node_position("b") - above,
        driver.get_node_position("b"),
        held=Modifier.ShiftModifier,
    )
    assert driver.selected_names == ["x", "a", "b"]


def test_selection_drag_snaps_unless_snapping_is_disabled(driver):
    def drag_down(pixels, **options):
        with driver.assert_one_undo_step():
            driver.drag(
                driver.get_node_position("a"),
                driver.get_node_position("a") + QPointF(0, pixels),
                **options,
            )
        return [driver.nodes[name].position[1] for name in "xab"]

    driver.press_keys("Ctrl+1")
    driver.select_nodes("a", "b")
    assert drag_down(35) == [0, 32, 32]
    assert drag_down(7, held=Modifier.AltModifier) == [0, 39, 39]
    driver.trigger_action("snap")
    assert drag_down(6) == [0, 45, 45]


def test_wire_is_selected_and_deleted(driver):
    driver.click(driver.get_wire_position("b"))
    with driver.assert_one_undo_step():
        driver.press_keys("Del")
    assert (list(driver.nodes), driver.nodes["b"].inputs) == (["x", "a", "b"], {})


def test_pan_gestures_scroll_the_view(driver):
    shift, before = QPointF(40, -30), driver.get_node_position("a")
    driver.drag(EMPTY_POINT, EMPTY_POINT + shift, button=Button.MiddleButton)
    QTest.keyPress(driver.canvas, Qt.Key.Key_Space)
    driver.drag(EMPTY_POINT, EMPTY_POINT + shift)
    QTest.keyRelease(driver.canvas, Qt.Key.Key_Space)
    driver.scroll_wheel(EMPTY_POINT, (80, -60), pixels=(40, -30))
    assert (driver.get_node_position("a") - before).toPoint() == (3 * shift).toPoint()
    before = driver.get_node_position("a").toPoint()
    driver.scroll_wheel(EMPTY_POINT, (0, 120), Modifier.ShiftModifier)
    assert (
        driver.get_node_position("a").toPoint().y() == before.y()
        and driver.get_node_position("a").x() > before.x()
    )
    assert not driver.controller.document.history.undo_stack


def test_wheel_and_pinch_zoom_about_the_pointer_and_fit_shows_all(driver):
    point, zoom = driver.get_node_position("x"), driver.canvas.view.zoom
    driver.scroll_wheel(point, (0, 240), Modifier.ControlModifier)
    assert driver.canvas.view.zoom == pytest.approx(zoom * 1.44)
    gesture_type, device = (
        Qt.NativeGestureType.ZoomNativeGesture,
        QPointingDevice.primaryPointingDevice(),
    )
    pinch = QNativeGestureEvent(gesture_type, device, 2, point, point, point, 0.5, QPointF())
    QApplication.sendEvent(driver.canvas, pinch)
    assert driver.canvas.view.zoom == pytest.approx(zoom * 1.44 * 1.5)
    assert (driver.get_node_position("x") - point).manhattanLength() < 1e-6
    assert not contains_box(driver.canvas.get_visible_box(), driver.canvas.scene.compute_bounds())
    driver.press_keys("Ctrl+0")
    assert contains_box(driver.canvas.get_visible_box(), driver.canvas.scene.compute_bounds())


def test_minimap_appears_when_needed_and_moves_the_view(driver):
    minimap = driver.canvas.minimap
    assert not minimap.isVisible()
    driver.scroll_wheel(EMPTY_POINT, (0, -12000))
    minimap.grab()
    driver.click(minimap)
    assert driver.canvas.rect().contains(driver.get_node_position("a").toPoint())
    driver.press_keys("Ctrl+=", "Ctrl+=")
    assert minimap.isVisible()
    driver.trigger_action("minimap")
    assert not minimap.isVisible()


def test_frame_moves_contained_nodes_and_resizes(driver):
    driver.press_keys("Ctrl+1")
    driver.select_nodes("a")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+Shift+F", "Esc")
    with driver.assert_one_undo_step():
        driver.drag(
            driver.get_node_position("frame"), driver.get_node_position("frame") + QPointF(0, 64)
        )
    assert [driver.nodes[name].position[1] for name in "xab"] == [0, 64, 0]
    height = driver.nodes["frame"].params["height"]
    corner = driver.canvas.view.to_screen(*driver.canvas.scene.get_box("frame")[2:]) - QPointF(5, 5)
    with driver.assert_one_undo_step():
        driver.drag(corner, corner + QPointF(0, 96))
    assert driver.nodes["frame"].params["height"] == height + 96


def test_context_menu_depends_on_clicked_item(driver):
    on_canvas = driver.open_context_menu(EMPTY_POINT)
    assert "Delete" not in on_canvas
    driver.activate_menu_item(on_canvas["Add Note"])
    driver.press_keys("Esc")
    assert driver.canvas.scene.find_node_at(*driver.canvas.view.to_scene(EMPTY_POINT)) == "note"
    on_wire = driver.open_context_menu(driver.get_wire_position("b"))
    assert "Delete" in on_wire and "Copy" not in on_wire
    driver.press_keys("Esc")
    on_node = driver.open_context_menu(driver.get_node_position("a"))
    assert "Open Subnet" not in on_node
    with driver.assert_one_undo_step():
        driver.activate_menu_item(on_node["Delete and Rejoin"])
    assert driver.nodes["b"].get_sources() == ["x"]


def test_tooltips_describe_nodes_ports_and_wires(driver):
    assert "kernel = [input[1], units] = [4, 8]" in build_tooltip(
        driver.canvas, driver.get_node_position("a")
    )
    assert "Drag to wire it" in build_tooltip(driver.canvas, driver.get_input_position("a"))
    assert (
        build_tooltip(driver.canvas, driver.get_wire_position("b")) == "a to input of b\n[batch, 8]"
    )


def test_context_menu_align_works_repeatedly(driver):
    for _ in range(2):
        driver.select_nodes("x", "a", "b")
        driver.activate_menu_item(driver.open_context_menu(driver.get_node_position("a"))["Align"])
        with driver.assert_one_undo_step():
            driver.activate_menu_item(QApplication.activePopupWidget().actions()[0])
        driver.press_keys("Ctrl+Z")


def test_modal_dialog_cancels_drag_before_focus_change(driver):
    box, dialog = driver.canvas.scene.get_box("a"), QDialog(driver.window, modal=True)
    dialog.setWindowFlags(Qt.WindowType.ToolTip)  # The test platform focuses all others at once.
    with driver.hold_drag(driver.get_node_position("a"), EMPTY_POINT):
        dialog.show()
    dialog.reject()
    assert driver.canvas.scene.get_box("a") == box


def test_dialog_cancels_drag(driver):
    box = driver.canvas.scene.get_box("a")
    driver.send_mouse_event("Press", driver.get_node_position("a"))
    driver.send_mouse_event("Move", EMPTY_POINT)
    driver.press_keys("Ctrl+/")
    driver.wait_until(lambda: driver.canvas.gesture is None)
    assert driver.canvas.scene.get_box("a") == box
    driver.send_mouse_event("Release", EMPTY_POINT)
