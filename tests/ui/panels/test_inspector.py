"""Tests of the inspector: parameters, variables and weight tying."""

import pytest

from haibal_gui.editing import node_edits
from haibal_gui.layers import LAYER_REGISTRY
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import count_parameters, load_chain, place_in_row
from tests.support.ui_driver import process_events


@pytest.mark.parametrize("category", sorted({k.category for k in LAYER_REGISTRY.values()}))
def test_every_parameter_has_a_field_that_round_trips(driver, category):
    layer_classes = [
        k
        for k in LAYER_REGISTRY.values()
        if k.category == category and k.type_name != "DefineWeights"
    ]
    for layer_class in layer_classes:
        with driver.controller.record_edit("Add") as transaction:
            name = node_edits.add_node(transaction, layer_class.type_name, position=(0, 0))
        driver.controller.set_selection([name])
        page, config = (
            driver.window.inspector.page,
            driver.controller.graph_analysis.results[name].config,
        )
        assert not config.errors or layer_class.type_name == "Placeholder", layer_class.type_name
        for param in layer_class.params.values():
            field = page.focus_param(param.name)
            assert field.accessibleName() == param.name
            if param.name in config.raw_params and hasattr(field, "textEdited"):
                field.textEdited.emit(field.text())
        assert driver.controller.graph_analysis.results[name].config.values == config.values, (
            layer_class.type_name
        )
        process_events()


def test_typing_updates_shapes_in_one_undo_step(driver):
    load_chain(driver)
    driver.select_nodes("a")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+E")
        driver.type_text("1")
        assert driver.get_shape_text("a") == "[batch, 1]"
        driver.type_text("2 * 3")
        assert driver.get_shape_text("a") == "[batch, 36]"


def test_batch_size_has_separate_field(driver):
    load_chain(driver)
    driver.select_nodes("x")
    assert driver.find_field("batch").text() == "batch"
    driver.fill_field("shape", "28, 28, 1")
    assert driver.get_shape_text("x") == "[batch, 28, 28, 1]"
    driver.fill_field("batch", "16")
    assert driver.get_shape_text("x") == "[16, 28, 28, 1]"


def test_enum_bool_tuple_and_advanced_fields(driver):
    driver.load_nodes(
        *place_in_row(
            make_input("x", 9, 9, 3), make_node("c", "Conv2D", "x", filters=4, kernel_size=3)
        )
    )
    driver.select_nodes("c")
    with driver.assert_one_undo_step():
        driver.fill_field("kernel_size", "3, 5")
    assert driver.get_shape_text("c") == "[batch, 7, 5, 4]"
    with driver.assert_one_undo_step():
        driver.choose_option("padding", "same")
    assert driver.get_shape_text("c") == "[batch, 9, 9, 4]"
    with driver.assert_one_undo_step():
        driver.find_field("use_bias").setFocus()
        driver.press_keys("Space")
    assert count_parameters(driver) == 3 * 5 * 3 * 4
    driver.window.inspector.page.focus_param("trainable")
    driver.press_keys("Space")
    assert driver.controller.analysis.top.costs.get_total().trainable == 0


def test_wrapped_layer_has_nested_fields(driver):
    driver.type_text("input 5 3\nbidirectional\n")
    driver.fill_field("units", "6")
    with driver.assert_one_undo_step():
        driver.choose_option("layer", "GRU")
    assert count_parameters(driver) == 2 * (3 * 18 + 6 * 18 + 2 * 18)


def test_invalid_value_is_marked_and_unknown_parameter_can_be_cleared(driver):
    driver.load_nodes(
        *place_in_row(make_input("x", 4), make_node("a", "Dense", "x", units=2, unit=3))
    )
    driver.select_nodes("a")
    driver.fill_field("unit", "")
    assert not driver.controller.get_problems()
    driver.fill_field("units", "-1")
    assert driver.find_field("units").property("faulty")
    assert "1 error" in driver.window.totals.problems_button.text()


def test_multi_selection_edits_all_nodes(driver):
    load_chain(driver)
    driver.select_nodes("a")
    driver.fill_field("units", "3")
    driver.select_nodes("a", "b")
    assert driver.find_field("units").placeholderText() == "several values"
    with driver.assert_one_undo_step():
        driver.fill_field("units", "12")
    assert driver.get_shape_text("a") == driver.get_shape_text("b") == "[batch, 12]"


def test_variables_are_added_changed_renamed_and_removed(driver):
    driver.load_nodes(
        *place_in_row(make_input("x", 4), make_node("a", "Dense", "x", units="2 * n"))
    )
    with driver.assert_one_undo_step():
        driver.fill_field("new_variable", "n = 3\n")
    assert driver.get_shape_text("a") == "[batch, 6]"
    with driver.assert_one_undo_step():
        driver.fill_field("variable_n", "10")
    assert driver.get_shape_text("a") == "[batch, 20]"
    with driver.assert_one_undo_step():
        driver.press_keys("Shift+Tab", "Ctrl+A")
        driver.type_text("width\n")
    assert (driver.nodes["a"].params, driver.get_shape_text("a")) == (
        {"units": "2 * width"},
        "[batch, 20]",
    )
    with driver.assert_one_undo_step():
        driver.click_button("✕", driver.window.inspector)
    assert driver.controller.analysis.list_errors()


def test_tied_weights_are_counted_once_and_survive_rename(driver):
    layers = make_node("a", "Dense", "x", units=4), make_node("b", "Dense", "a", units=4)
    driver.load_nodes(*place_in_row(make_input("x", 4), *layers))
    driver.select_nodes("b")
    with driver.assert_one_undo_step():
        driver.choose_option("shares", "a")
    assert count_parameters(driver) == 20
    driver.select_nodes("a")
    driver.fill_field("node_name", "owner\n")
    assert (driver.nodes["b"].shares, count_parameters(driver)) == (("owner",), 20)


def test_inputs_are_reordered(driver):
    driver.load_nodes(*place_in_row(make_input("p", 4), make_input("q", 4)))
    driver.select_nodes("q")
    with driver.assert_one_undo_step():
        driver.click_button("Earlier")
    assert [n.name for n in driver.controller.graph_analysis.graph.find_by_type("Input")] == [
        "q",
        "p",
    ]


def test_editable_choice_accepts_number(driver):
    driver.type_text("input 9 9 3\nconv2d 4 3\n")
    with driver.assert_one_undo_step():
        driver.fill_field(driver.find_field("padding").lineEdit(), "2")
    assert driver.get_shape_text("conv2d") == "[batch, 11, 11, 4]"
