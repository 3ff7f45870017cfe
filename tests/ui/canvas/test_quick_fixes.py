"""Upstream fixes, Quick Drop's choice of 1D, 2D or 3D, and single-input merges, in the window."""

import pytest
from PySide6.QtCore import QPointF

from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import place_in_row
from tests.ui.panels.test_panels import find_fix_buttons

CASES = {
    "stacked_recurrent": (
        [
            make_input("x", 7, 3),
            make_node("first", "LSTM", "x", units=5),
            make_node("last", "LSTM", "first", units=4),
        ],
        "Set return_sequences of first to true",
        "[batch, 4]",
    ),
    "pooling_rank": (
        [make_input("x", 128, 32), make_node("last", "GlobalAveragePooling2D", "x")],
        "Replace with GlobalAveragePooling1D",
        "[batch, 32]",
    ),
    "residual": (
        [
            make_input("x", 512, 32),
            make_node("conv", "Conv1D", "x", filters=32, kernel_size=3),
            make_node("last", "Add", ["x", "conv"]),
        ],
        "Set padding of conv to same",
        "[batch, 512, 32]",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_first_button_corrects_the_cause(driver, case):
    nodes, expected_label, expected_shape = CASES[case]
    driver.load_nodes(*place_in_row(*nodes))
    driver.select_nodes("last")
    driver.wait_until(lambda: find_fix_buttons(driver.canvas.fix_bar))
    (button,) = find_fix_buttons(driver.canvas.fix_bar)
    assert button.text() == expected_label
    with driver.assert_one_undo_step():
        driver.click(button)
    assert driver.get_shape_text("last") == expected_shape
    assert driver.controller.get_problems() == []


def drop_layer(driver, line):
    existing_names = set(driver.nodes)
    driver.type_text(line)
    driver.press_keys("Return")
    (name,) = set(driver.nodes) - existing_names
    return driver.nodes[name].type


def test_quick_drop_follows_the_selected_tensor(driver):
    driver.load_nodes(*place_in_row(make_input("x", 16, 3)))
    driver.select_nodes("x")
    for line, expected_type in [("conv 8 3", "Conv1D"), ("pool", "MaxPooling1D")]:
        driver.press_keys("Ctrl+Space")
        assert drop_layer(driver, line) == expected_type
    assert driver.controller.get_problems() == []


def test_quick_drop_follows_the_dragged_port(driver):
    conv = make_node("conv", "Conv1D", filters=2, kernel_size=3)
    driver.load_nodes(*place_in_row(make_input("x", 8, 8, 8, 3), conv))
    driver.drag(driver.get_output_position("x"), driver.get_output_position("x") + QPointF(60, 260))
    assert drop_layer(driver, "conv") == "Conv3D"
    driver.drag(
        driver.get_input_position("conv"), driver.get_input_position("conv") + QPointF(-40, -160)
    )
    assert drop_layer(driver, "pool") == "MaxPooling1D"


def test_add_with_a_single_input_is_reported(driver):
    driver.load_nodes(*place_in_row(make_input("x", 4)))
    driver.select_nodes("x")
    driver.press_keys("Ctrl+Space")
    assert drop_layer(driver, "add") == "Add"
    driver.wait_until(lambda: "1 warning" in driver.window.totals.problems_button.text())


def test_fix_buttons_stay_inside_the_canvas(driver):
    driver.load_nodes(*place_in_row(*CASES["stacked_recurrent"][0]))
    driver.select_nodes("last")
    fix_bar, canvas = driver.canvas.fix_bar, driver.canvas
    driver.wait_until(lambda: find_fix_buttons(fix_bar))
    driver.drag(
        driver.get_node_position("last"),
        driver.get_node_position("last") + QPointF(canvas.width() - fix_bar.x() - 170, 0),
    )
    driver.wait_until(lambda: find_fix_buttons(fix_bar))
    assert canvas.width() - 10 < fix_bar.geometry().right() < canvas.width()
