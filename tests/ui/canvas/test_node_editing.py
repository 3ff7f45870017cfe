"""Double-clicking a weight's row, and the name that Replace With leaves."""

from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import place_in_row


def test_double_click_on_a_weight_row_edits_that_weight(driver):
    driver.window.files.open_example("attention")
    driver.wait_for_tasks()
    left, _, right, bottom = driver.canvas.scene.get_box("define")
    driver.double_click(driver.canvas.view.to_screen((left + right) / 2, bottom - 14))
    assert driver.find_field("values_output_bias").hasFocus()
    assert not driver.canvas.inline_editor.isVisible()


def test_replace_with_renames_only_automatic_names(driver):
    layers = (
        make_node("dense_3", "Dense", "x", units=2),
        make_node("head", "Dense", "dense_3", units=2),
    )
    driver.load_nodes(*place_in_row(make_input("x", 5, 4), *layers))
    driver.select_nodes("dense_3", "head")
    with driver.assert_one_undo_step():
        driver.trigger_action("replace")
        driver.type_text("gru\n")
    assert {name: node.type for name, node in driver.nodes.items()} == {
        "x": "Input",
        "gru": "GRU",
        "head": "GRU",
    }
    assert driver.nodes["head"].get_sources() == ["gru"]
    assert set(driver.selected_names) == {"gru", "head"}
