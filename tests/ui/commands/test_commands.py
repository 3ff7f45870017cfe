"""Quick Drop, the clipboard and the other commands."""

import json
from itertools import combinations
from pathlib import Path

import pytest
from PySide6.QtCore import QPointF
from PySide6.QtGui import QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from haibal_gui.editing.placement import contains_box
from haibal_gui.ui.app.actions import MENUS, list_actions
from haibal_gui.ui.app.shortcuts import build_shortcuts_page
from haibal_gui.ui.canvas import node_search
from tests.support.diagrams import make_document, make_input, make_node
from tests.support.ui_diagrams import count_parameters, load_chain, place_in_row
from tests.support.ui_driver import UiDriver

EMPTY_POINT = QPointF(450, 720)


def find_overlapping_nodes(driver):
    boxes = {name: driver.canvas.scene.get_box(name) for name in driver.nodes}
    return [
        (one, other)
        for (one, a), (other, b) in combinations(boxes.items(), 2)
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
    ]


def test_six_layer_encoder_is_typed_without_the_mouse(driver):
    driver.type_text(
        "input T dtype=int32\nembedding 30522 384\ntransformer enc 384 12 x6\noutput\n"
    )
    assert driver.get_shape_text("output") == "[batch, T, 384]"
    layer = 4 * (384 * 384 + 384) + (384 * 1536 + 1536) + (1536 * 384 + 384) + 2 * 2 * 384
    assert count_parameters(driver) == 30522 * 384 + 6 * layer
    assert len(driver.controller.document.history.undo_stack) == 4
    assert not driver.controller.analysis.list_errors() and not find_overlapping_nodes(driver)


def test_residual_block_is_typed_by_naming_nodes(driver):
    driver.type_text("input 9 16 name=x\nmha 2 8\nadd x\nlayernorm\n")
    assert driver.nodes["multi_head_attention"].get_sources() == ["x", "x"]
    assert driver.nodes["add"].get_sources() == ["multi_head_attention", "x"]
    assert driver.get_shape_text("layer_normalization") == "[batch, 9, 16]"


@pytest.mark.parametrize("keys", [["Ctrl+Space"], ["Tab"], []])
def test_quick_drop_wires_after_the_selection(driver, keys):
    load_chain(driver)
    driver.select_nodes("b")
    with driver.assert_one_undo_step():
        driver.press_keys(*keys)
        driver.type_text("dense 10 softmax\n")
    assert driver.nodes["dense"].params == {"units": 10, "activation": "softmax"}
    assert (driver.nodes["dense"].get_sources(), driver.selected_names) == (["b"], ["dense"])


def test_quick_drop_opens_on_double_click_and_accepts_click(driver):
    load_chain(driver)
    driver.click(driver.get_node_position("a"))
    driver.double_click(EMPTY_POINT)
    driver.type_text("dropout\n")
    assert (
        driver.controller.selected_node.type,
        driver.controller.selected_node.get_sources(),
    ) == ("Dropout", ["a"])
    driver.controller.undo()
    driver.double_click(EMPTY_POINT)
    driver.type_text("conv")
    second = driver.canvas.quick_drop_popup.list.item(1).text()
    with driver.assert_one_undo_step():
        driver.click_row(driver.canvas.quick_drop_popup.list, 1)
    assert (driver.controller.selected_node.type, driver.controller.selected_node.inputs) == (
        second,
        {},
    )
    driver.double_click(driver.get_wire_position("b"))
    driver.type_text("relu\n")
    assert driver.nodes["b"].get_sources() == driver.selected_names


def test_quick_drop_inserts_before_output_and_rejects_extra_arguments(driver):
    driver.type_text("input 4\noutput\ndense 2\n")
    assert driver.get_shape_text("output") == "[batch, 2]"
    before = driver.serialize_diagram()
    driver.type_text("flatten 1 2 3\n")
    assert driver.toasts[-1].startswith("Flatten has no parameter for 1")
    driver.type_text("qqqq\n")
    driver.press_keys("Esc")
    assert driver.serialize_diagram() == before and driver.canvas.hasFocus()


def test_palette_searches_and_adds_after_the_selection(driver):
    load_chain(driver)
    driver.select_nodes("b")
    with driver.assert_one_undo_step():
        driver.fill_field(driver.window.palette_panel.search, "batchnorm\n")
    assert driver.nodes["batch_normalization"].get_sources() == ["b"]


@pytest.mark.parametrize(("keys", "sources"), [("Del", []), ("Ctrl+Del", ["x"])])
def test_delete_and_rejoin(driver, keys, sources):
    load_chain(driver)
    driver.select_nodes("a")
    with driver.assert_one_undo_step():
        driver.press_keys(keys)
    assert (list(driver.nodes), driver.nodes["b"].get_sources()) == (["x", "b"], sources)


def test_replacing_a_type_keeps_wires_and_matching_parameters(driver):
    layers = make_node("a", "LSTM", "x", units=7), make_node("b", "Dense", "a", units=2)
    driver.load_nodes(*place_in_row(make_input("x", 5, 4), *layers))
    driver.select_nodes("a")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+P")
        driver.type_text("gru\n")
    assert (driver.nodes["a"].type, driver.get_shape_text("a"), driver.get_shape_text("b")) == (
        "GRU",
        "[batch, 7]",
        "[batch, 2]",
    )


def test_remove_broken_wires_keeps_valid_wires(driver):
    loop = make_node("p", "Dropout", "q", rate=0), make_node("q", "Dropout", "p", rate=0)
    driver.load_nodes(make_input("x", 4), make_node("sum", "Add", ["x", "lost", "x"]), *loop)
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+B")
    assert driver.nodes["sum"].get_sources() == ["x", "x"]
    assert len(driver.nodes["p"].get_sources() + driver.nodes["q"].get_sources()) == 1
    assert driver.toasts == ["Removed 2 broken wires."]


def test_nodes_are_copied_between_windows_as_json(driver, window_factory, qtbot):
    load_chain(driver)
    driver.select_nodes("a", "b")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+X")
    assert [n["name"] for n in json.loads(QApplication.clipboard().text())["nodes"]] == ["a", "b"]
    other = UiDriver(window_factory(), qtbot)
    other.send_mouse_event("Move", QPointF(64, 96))
    with other.assert_one_undo_step():
        other.press_keys("Ctrl+V")
    assert (other.selected_names, other.nodes["b"].get_sources()) == (["a", "b"], ["a"])
    assert other.nodes["a"].position == (64, 96)


def test_text_without_positions_is_pasted_and_laid_out(driver):
    nodes = make_input("x", 4), make_node("a", "Dense", "x", units="n")
    QApplication.clipboard().setText(json.dumps(make_document(*nodes, variables={"n": 3})))
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+V")
    assert driver.get_shape_text("a") == "[batch, 3]" and not find_overlapping_nodes(driver)


@pytest.mark.parametrize("text", [None, "hello", "{", '{"a": 1}'])
def test_pasting_invalid_text_shows_error(driver, text):
    QApplication.clipboard().setText(text) if text else QApplication.clipboard().clear()
    with driver.answer_dialogs("OK") as messages:
        driver.press_keys("Ctrl+V")
    assert messages[0].startswith("That") and not driver.nodes


def test_duplicate_makes_a_wired_copy_below(driver):
    load_chain(driver)
    driver.select_nodes("a", "b")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+D")
    assert (driver.selected_names, driver.nodes["b_1"].get_sources()) == (["a_1", "b_1"], ["a_1"])
    assert not find_overlapping_nodes(driver)


def test_node_is_renamed_in_place(driver):
    load_chain(driver)
    driver.double_click(driver.get_node_position("a"))
    with driver.assert_one_undo_step():
        driver.type_text("first\n")
    assert (driver.selected_names, driver.nodes["b"].get_sources()) == (["first"], ["first"])
    driver.press_keys("F2")
    driver.type_text("b\n")
    assert driver.toasts == ['There is already a node named "b".']
    driver.press_keys("F2")
    driver.type_text("never")
    driver.press_keys("Esc")
    assert driver.selected_names == ["first"]


def test_note_accepts_multiline_text(driver):
    driver.press_keys("Ctrl+Shift+N")
    with driver.assert_one_undo_step():
        driver.type_text("one")
        driver.press_keys("Shift+Return")
        driver.type_text("two\n")
    assert driver.nodes["note"].params["text"] == "one\ntwo"


def test_align_and_distribute(driver):
    positions = {"a": [0, 0], "b": [300, 160], "c": [800, 400]}
    driver.load_nodes(
        *({**make_input(name, 4), "position": position} for name, position in positions.items())
    )
    driver.press_keys("Ctrl+A")
    for command, expected in {
        "spread_down": [(0, 0), (300, 200), (800, 400)],
        "spread_across": [(0, 0), (400, 200), (800, 400)],
        "align_centre": [(400, 0), (400, 200), (400, 400)],
        "align_bottom": [(400, 400)] * 3,
    }.items():
        with driver.assert_one_undo_step():
            driver.trigger_action(command)
        assert [driver.nodes[name].position for name in positions] == expected


def test_arrow_keys_navigate_and_move_nodes(driver):
    load_chain(driver)
    driver.press_keys("Right", "Right", "Right", "Right", "Left")
    assert driver.selected_names == ["a"]
    driver.press_keys("Shift+Left")
    assert driver.selected_names == ["a", "x"]
    with driver.assert_one_undo_step():
        driver.press_keys("Alt+Down", "Alt+Down")
    assert driver.nodes["a"].position == (352, 32)
    driver.select_nodes("b")
    driver.press_keys("Down")
    assert driver.selected_names == ["a"]


def test_find_reveals_node_inside_subnet(driver):
    driver.window.files.open_example("minilm")
    driver.press_keys("Ctrl+F")
    driver.type_text("multihead\n")
    assert (
        driver.controller.selected_node.type == "MultiHeadAttention"
        and driver.controller.document.subnet_path
    )
    assert contains_box(
        driver.canvas.get_visible_box(),
        driver.canvas.scene.get_box(driver.controller.selected_node.name),
    )


@pytest.mark.parametrize("hasty", [False, True])
def test_find_indexes_large_diagram_incrementally(driver, monkeypatch, hasty):
    monkeypatch.setattr(node_search, "INDEX_BATCH_SIZE", 2)
    driver.load_nodes(*(make_input(f"n{index}", 4) for index in range(9)))
    picker = driver.canvas.find_popup
    picker.start_search()
    assert picker.hint.text() == "2 matches so far"
    if not hasty:
        driver.wait_until(lambda: picker.hint.text() == "9 matches")
    QTest.keyClicks(picker.field, "n8\r")
    assert driver.selected_names == ["n8"]


def test_clean_up_lays_out_the_selection_or_everything(driver):
    layers = (make_node(b, "Dense", a, units=2) for a, b in ("xa", "ab", "bc"))
    driver.load_nodes(*({**each, "position": [0, 0]} for each in (make_input("x", 4), *layers)))
    driver.controller.set_selection("bc")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+U")
    assert [driver.nodes[name].position[0] > 0 for name in "xabc"] == [False, False, False, True]
    driver.press_keys("Esc")
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+U")
    assert not find_overlapping_nodes(driver)
    assert contains_box(driver.canvas.get_visible_box(), driver.canvas.scene.compute_bounds())


def test_action_shortcuts_are_unique(window):
    keys = [
        key.toString(QKeySequence.SequenceFormat.PortableText)
        for action in window.menus.actions.values()
        for key in action.shortcuts()
    ]
    assert all(keys) and sorted(keys) == sorted(set(keys))


def test_macos_shortcuts_are_unique_and_not_reserved():
    specs = [action for menu in MENUS for action in list_actions(menu)]
    keys = [keys for spec in specs for keys in spec.list_shortcuts("darwin")]
    assert len(keys) == len(set(keys)) == sum(len(spec.list_shortcuts("linux")) for spec in specs)
    reserved = {"Ctrl+Space", "Ctrl+H", "Ctrl+Alt+H", "Ctrl+Tab", "Ctrl+Shift+Tab", "Ctrl+Alt+D"}
    assert not reserved.intersection(keys)


def test_shortcut_docs_match_action_table():
    page = Path(__file__).parents[3] / "docs" / "shortcuts.md"
    assert page.read_text("utf-8") == build_shortcuts_page()


def test_quick_drop_stays_open_while_its_list_is_scrolled(driver):
    driver.press_keys("Tab")
    driver.click(driver.canvas.quick_drop_popup.list.verticalScrollBar())
    assert (
        driver.canvas.quick_drop_popup.isVisible()
        and driver.canvas.quick_drop_popup.field.hasFocus()
    )


def test_shortcuts_cycle_tabs(driver):
    for name in ("attention", "mnist", "unet"):
        driver.window.files.open_example(name)
    for keys, name in (
        ("Ctrl+Tab", "attention"),
        ("Ctrl+PgDown", "mnist"),
        ("Ctrl+PgUp", "attention"),
    ):
        driver.press_keys(keys)
        assert driver.controller.document.name == name
    driver.press_keys("Ctrl+Shift+Backtab")
    assert driver.controller.document.name == "unet"
