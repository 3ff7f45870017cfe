"""The Code panel."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QApplication

from haibal_gui.ui.panels import code, code_view
from haibal_gui.ui.panels.code_view import CodeView
from haibal_gui.ui.widgets import theme
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import load_chain, place_in_row


@pytest.fixture
def panel(window):
    return window.get_panel("code_dock")


def open_code_panel(driver, panel):
    driver.press_keys("Ctrl+K")
    driver.wait_until(lambda: panel.script)


def get_highlighted_text(panel):
    return "\n".join(mark.cursor.block().text() for mark in panel.view.extraSelections())


def find_block(panel, text):
    return panel.view.document().find(text).block()


def click_line(driver, panel, text):
    block = find_block(panel, text)
    panel.view.scroll_to_line(block.blockNumber() + 1)
    driver.click(panel.view.cursorRect(QTextCursor(block)).center(), on=panel.view.viewport())


def test_code_updates_on_edit_and_framework_change(driver, panel, tmp_path):
    load_chain(driver)
    open_code_panel(driver, panel)
    driver.select_nodes("a")
    assert "layers.Dense(8" in get_highlighted_text(panel) and 'name="a"' in get_highlighted_text(
        panel
    )
    driver.fill_field("units", "17")
    driver.wait_until(lambda: "layers.Dense(17" in get_highlighted_text(panel))
    driver.click_button("PyTorch")
    driver.wait_until(lambda: "nn.Linear(4, 17)" in get_highlighted_text(panel))
    driver.click_button("Copy", panel)
    with driver.answer_dialogs(tmp_path / "m.py"):
        driver.click_button("Export…", panel)
    text = panel.view.toPlainText()
    assert QApplication.clipboard().text() == (tmp_path / "m.py").read_text() == text


def test_generation_error_replaces_code(driver, panel):
    load_chain(driver)
    open_code_panel(driver, panel)
    driver.select_nodes("a")
    driver.fill_field("units", "0")
    driver.wait_until(panel.error_label.isVisible)
    assert "Cannot write Keras code. a: units" in panel.error_label.text()
    assert not panel.copy_button.isEnabled()
    driver.press_keys("Ctrl+Z")
    driver.wait_until(panel.view.isVisible)


def test_selection_scrolls_and_edit_keeps_scroll_position(driver, panel):
    layers = [make_node(f"n{index + 1}", "Dense", f"n{index}", units=4) for index in range(200)]
    driver.load_nodes(*place_in_row(make_input("n0", 4), *layers))
    open_code_panel(driver, panel)
    driver.controller.reveal_node(("n150",))
    assert find_block(panel, 'name="n150"').blockNumber() + 1 in panel.view.get_visible_lines()
    panel.view.verticalScrollBar().setValue(60)
    driver.fill_field("units", "19")
    driver.wait_until(lambda: "Dense(19" in get_highlighted_text(panel))
    assert panel.view.verticalScrollBar().value() == 60


def test_line_click_selects_node_inside_subnet(driver, panel):
    block = {
        "Block": {
            "nodes": place_in_row(make_input("in", 4), make_node("inner", "Dense", "in", units=4))
        }
    }
    driver.load_nodes(
        *place_in_row(make_input("x", 4), make_node("b", "Block", {"in": "x"}, repeat=2)),
        subnets=block,
    )
    open_code_panel(driver, panel)
    click_line(driver, panel, "layers.Dense(")
    assert (driver.controller.document.subnet_path, driver.selected_names) == (("b", 0), ["inner"])
    click_line(driver, panel, "keras.Input(")
    assert (driver.controller.document.subnet_path, driver.selected_names) == ((), ["x"])
    driver.press_keys("Ctrl+A", "Ctrl+C")
    assert QApplication.clipboard().text() == panel.script.text and driver.selected_names == ["x"]


@pytest.mark.parametrize("shortcut", ["Ctrl+K", "Ctrl+L"])
def test_hidden_panel_does_not_generate_code(driver, panel, qtbot, monkeypatch, shortcut):
    load_chain(driver)
    open_code_panel(driver, panel)
    driver.press_keys(shortcut)
    calls, generated = [], code._generate_script
    monkeypatch.setattr(code, "_generate_script", lambda *a: calls.append(a) or generated(*a))
    driver.select_nodes("a")
    driver.fill_field("units", "17")
    qtbot.wait(3 * code._DEBOUNCE_MS)
    assert not calls
    driver.press_keys("Ctrl+K")
    driver.wait_until(lambda: "Dense(17" in get_highlighted_text(panel))


@pytest.mark.parametrize("name", ["light", "dark"])
def test_syntax_colours_match_theme(driver, panel, name):
    load_chain(driver)
    open_code_panel(driver, panel)
    driver.trigger_action(f"theme_{name}")
    panel.view.viewport().repaint()
    block = find_block(panel, 'name="a"')
    token_colours = {
        block.text()[span.start :][: span.length]: span.format.foreground().color()
        for span in block.layout().formats()
    }
    assert (token_colours['"a"'], token_colours["8"]) == (
        theme.load_theme(name).good,
        theme.load_theme(name).warning,
    )


@pytest.mark.parametrize("batch_size", [2, 3000])
def test_incremental_updates_reproduce_any_text(qtbot, monkeypatch, batch_size):
    monkeypatch.setattr(code_view, "_BATCH_LINE_COUNT", batch_size)
    qtbot.addWidget(view := CodeView())

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(["", "a", "b", "# 🙂"]), max_size=6).map("\n".join))
    def check(text):
        list(view.set_text_incrementally(text))
        assert view.toPlainText() == text

    check()
