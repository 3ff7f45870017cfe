"""The main workflow, from an empty canvas to a saved file."""

import json

from PySide6.QtCore import QPointF

from haibal_gui.ui import library
from tests.support.ui_driver import UiDriver


def read_panel_rows(driver, node):
    model = driver.window.shape_panel.table.model()
    cells = (
        [model.index(row, c).data() for c in range(4)]
        for row in model.shape_rows.get_row_range(node)
    )
    return {name: rest for name, *rest in cells}


def read_weight_shapes(driver, node):
    rows = read_panel_rows(driver, node)
    return {name: rows[name][1] for name in rows if name.endswith(("_kernel", "_bias"))}


def build_expected_shapes(heads):
    return {
        "query_kernel": f"[2, {heads}, 5]",
        "query_bias": f"[{heads}, 5]",
        "key_kernel": f"[4, {heads}, 5]",
        "key_bias": f"[{heads}, 5]",
        "value_kernel": f"[4, {heads}, 5]",
        "value_bias": f"[{heads}, 5]",
        "output_kernel": f"[{heads}, 5, 2]",
        "output_bias": "[2]",
    }


def test_attention_example_build_edit_save_reopen(driver, window_factory, qtbot, tmp_path):
    assert driver.window.welcome.isVisible()
    for name, sizes, y in (("query", "Tq, 2", 300), ("value", "Tv, 4", 480)):
        driver.drop_from_palette("Input", QPointF(130, y))
        driver.fill_field("shape", sizes)
        driver.fill_field("node_name", f"{name}\n")
    assert not driver.window.welcome.isVisible()
    driver.drop_from_palette("MultiHeadAttention", QPointF(440, 340))
    (attention,) = driver.selected_names
    assert [p.message for p in driver.controller.get_problems()] == ["connect query and value"]
    driver.fill_field("num_heads", "8")
    driver.fill_field("key_dim", "5")
    driver.drop_from_palette("Define Weights", QPointF(760, 340))
    (block,) = driver.selected_names
    driver.drag(driver.get_output_position("query"), driver.get_input_position(attention, "query"))
    driver.drag(driver.get_output_position("value"), driver.get_input_position(attention, "value"))
    with driver.assert_one_undo_step():
        driver.drag(driver.get_output_position(attention), driver.get_input_position(block))

    assert driver.nodes[block].params == {"name": attention}
    assert not driver.controller.analysis.list_errors()
    assert (
        read_weight_shapes(driver, attention)
        == read_weight_shapes(driver, block)
        == build_expected_shapes(8)
    )
    formula, _, count = read_panel_rows(driver, attention)["query_kernel"]
    assert (formula, count) == ("[query[2], num_heads, key_dim]", "80")

    driver.select_nodes(attention)
    driver.fill_field("num_heads", "12")
    assert read_weight_shapes(driver, block) == build_expected_shapes(12)
    driver.press_keys("Ctrl+Z")
    assert read_weight_shapes(driver, block) == build_expected_shapes(8)
    assert driver.find_field("num_heads").text() == "8"

    with driver.answer_dialogs(tmp_path / "mine"):
        driver.press_keys("Ctrl+S")
    saved = tmp_path / "mine.haibal.json"
    assert len(json.loads(saved.read_bytes())["nodes"]) == 4
    assert not driver.window.isWindowModified()

    later = UiDriver(window_factory(), qtbot)
    with later.answer_dialogs(saved):
        later.press_keys("Ctrl+O")
    assert later.serialize_diagram() == driver.serialize_diagram()
    assert read_weight_shapes(later, block) == build_expected_shapes(8)


def test_welcome_page_and_gallery_open_examples(driver):
    driver.click_button("Cross-attention", driver.window.welcome)
    assert read_weight_shapes(driver, "define") == build_expected_shapes(8)
    assert driver.controller.document.path is None
    driver.press_keys("Ctrl+Shift+O")
    driver.wait_for_tasks()
    cards = [driver.find_field(name) for name in library.EXAMPLES]
    assert not any(card.icon().isNull() for card in cards)
    driver.click(driver.find_field("gpt"))
    assert "81,912,576 parameters" in driver.window.totals.statistics_label.text()
    assert driver.window.tabs.count() == 2
