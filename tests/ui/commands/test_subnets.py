"""Creating, opening, editing and unpacking subnets."""

import pytest
from PySide6.QtCore import QPointF
from PySide6.QtWidgets import QSpinBox

from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import count_parameters, load_chain


def extract_subnet(driver, name, *nodes):
    driver.press_keys("Ctrl+0")
    driver.select_nodes(*nodes)
    with driver.assert_one_undo_step(), driver.answer_dialogs(name):
        driver.press_keys("Ctrl+G")


@pytest.fixture
def subnet_document(driver):
    """x, then a, then an instance of Block, which holds b."""
    load_chain(driver)
    extract_subnet(driver, "Block", "b")


def test_subnet_opens_with_a_breadcrumb_and_its_instances_shapes(driver, subnet_document):
    assert (driver.selected_names, driver.get_shape_text("block"), count_parameters(driver)) == (
        ["block"],
        "[batch, 8]",
        112,
    )
    driver.select_nodes("a")
    driver.fill_field("units", "5")
    driver.double_click(driver.get_node_position("block"))
    assert (list(driver.nodes), driver.get_shape_text("input")) == (
        ["input", "b", "output"],
        "[batch, 5]",
    )
    driver.click_button("Untitled", driver.find_field("breadcrumb"))
    assert (driver.controller.document.subnet_path, driver.selected_names) == ((), ["block"])


def test_editing_the_definition_updates_every_instance(driver, subnet_document):
    driver.type_text("block\n")
    driver.press_keys("Return")
    driver.select_nodes("b")
    with driver.assert_one_undo_step():
        driver.fill_field("units", "3")
    driver.press_keys("Ctrl+Up")
    assert driver.get_shape_text("block") == driver.get_shape_text("block_1") == "[batch, 3]"
    assert count_parameters(driver) == 40 + (8 * 3 + 3) + (3 * 3 + 3)


def test_repeats_are_chosen_in_the_breadcrumb_and_unpacked(driver, subnet_document):
    driver.select_nodes("a")
    driver.fill_field("units", "5")
    driver.select_nodes("block")
    driver.fill_field("repeat", "3")
    count = 25 + 48 + 2 * 72
    assert count_parameters(driver) == count
    driver.press_keys("Esc", "Return")
    assert driver.get_shape_text("input") == "[batch, 5]"
    driver.find_field("breadcrumb").findChild(QSpinBox).setFocus()
    driver.press_keys("Up")
    assert driver.get_shape_text("input") == "[batch, 8]"
    driver.press_keys("Esc", "Esc")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+Shift+G")
    assert (driver.selected_names, count_parameters(driver)) == (["b_0", "b_1", "b_2"], count)


def test_selection_that_spans_rows_does_not_cover_the_input(driver):
    driver.load_nodes(
        make_input("x", 4) | {"position": [0, 0]},
        make_node("a", "Dense", "x", units=8) | {"position": [352, 0]},
        make_node("b", "Dense", "a", units=8) | {"position": [0, 192]},
        make_node("c", "Dense", "b", units=8) | {"position": [352, 192]},
    )
    extract_subnet(driver, "Block", "a", "b")
    assert driver.nodes["block"].position == (352, 0)
    driver.press_keys("Return")
    positions = [driver.nodes[name].position for name in ("input", "a", "b", "output")]
    assert positions == [(-352, 0), (352, 0), (0, 192), (352 + 128 + 160, 0)]


def test_subnets_nest_and_recursion_is_rejected(driver, subnet_document):
    extract_subnet(driver, "Outer", "a", "block")
    assert (list(driver.nodes), count_parameters(driver)) == (["x", "outer"], 112)
    driver.press_keys("Return")
    driver.double_click(driver.get_node_position("block"))
    before = driver.serialize_diagram()
    for name in ("Block", "Outer"):
        driver.drop_from_palette(name, QPointF(400, 700))
        assert (driver.serialize_diagram(), driver.toasts.pop()) == (
            before,
            "Block cannot contain itself.",
        )


def test_undo_leaves_a_subnet_that_no_longer_exists(driver, subnet_document):
    driver.press_keys("Return", "Ctrl+Z")
    assert list(driver.nodes) == ["x", "a", "b"] and not driver.controller.document.subnet_path


def test_subnet_is_renamed_and_given_a_parameter(driver, subnet_document):
    driver.press_keys("Return")
    with driver.assert_one_undo_step():
        driver.fill_field("subnet_name", "Head\n")
    driver.fill_field("new_variable", "n = 2\n")
    driver.select_nodes("b")
    driver.fill_field("units", "n")
    driver.press_keys("Ctrl+Up")
    driver.fill_field("n", "7")
    assert (driver.nodes["block"].type, driver.get_shape_text("block")) == ("Head", "[batch, 7]")


SHIPPED = {
    "Transformer Encoder": "T 32",
    "Transformer Decoder": "T 32",
    "Residual": "8 8 32",
    "Inverted Bottleneck": "8 8 32",
    "Squeeze-Excite": "8 8 32",
    "MLP": "32",
}


@pytest.mark.parametrize("title", SHIPPED)
def test_bundled_subnet_is_valid_and_inlines_to_same_model(driver, title):
    assert driver.find_palette_item(title).parent().text(0) == "Subnets"
    driver.type_text(f"input {SHIPPED[title]} name=x\n")
    with driver.assert_one_undo_step():
        driver.type_text(f"{title}\n")
    driver.type_text("output name=y\n")
    before = driver.get_shape_text("y"), count_parameters(driver)
    assert before[1] and not driver.controller.analysis.list_errors()
    driver.press_keys("Left")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+Shift+G")
    assert (driver.get_shape_text("y"), count_parameters(driver)) == before


def test_size_overrides_are_not_saved_in_new_subnet(driver):
    driver.type_text("input T 4\ndense 2\n")
    driver.fill_field("try_T", "12")
    extract_subnet(driver, "Block", "dense")
    assert driver.controller.diagram.get_graph("Block").nodes["input"].params["shape"] == [
        "batch",
        "T",
        4,
    ]


def test_size_overrides_are_not_saved_in_instance(driver):
    driver.type_text("input T D\n")
    driver.fill_field("try_D", "16")
    driver.press_keys("Esc")
    driver.type_text("transformer enc\n")
    assert driver.controller.selected_node.params == {"width": "D"}


def test_only_connecting_infers_instance_parameters(driver):
    driver.type_text("input 5 32 name=x\ntransformer enc name=enc\n")
    driver.select_nodes("x")
    driver.fill_field("shape", "5, 64")
    driver.fill_field("node_name", "renamed\n")
    driver.press_keys("Esc", "Ctrl+A", "Ctrl+D", "Ctrl+0")
    assert driver.nodes["enc"].params == driver.nodes["enc_1"].params == {}
    driver.drag(driver.get_output_position("renamed"), driver.get_input_position("enc_1"))
    assert driver.nodes["enc_1"].params == {"width": 64}


def test_breadcrumb_follows_an_undo_outside_the_open_subnet(driver, subnet_document):
    driver.fill_field("repeat", "3")
    driver.controller.enter_subnet(("block", 0))
    assert driver.find_field("breadcrumb").findChild(QSpinBox).maximum() == 2
    driver.canvas.setFocus()
    driver.press_keys("Ctrl+Z")
    assert not any(
        box.isVisible() for box in driver.find_field("breadcrumb").findChildren(QSpinBox)
    )
