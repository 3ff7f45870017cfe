"""The shape panel, the problems dock and help."""

import pytest
from PySide6.QtCore import QPoint, QUrl
from PySide6.QtWidgets import QApplication, QPushButton

from haibal_gui.editing import node_edits
from haibal_gui.editing.layer_reference import get_layer_summary
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.ui.canvas.render_data import get_display_data
from haibal_gui.ui.documents import shape_rows
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import load_chain, place_in_row
from tests.support.ui_driver import Modifier
from tests.support.ui_monkey import assert_views_consistent


@pytest.fixture
def table(window):
    return window.shape_panel.table


def get_row_names(table):
    return [table.model().index(index, 0).data() for index in range(table.model().rowCount())]


def get_node_text(driver, name):
    return get_display_data(driver.canvas.scene, name, driver.controller.analysis.top, ())


def find_fix_buttons(parent):
    return [button for button in parent.findChildren(QPushButton) if button.isVisible()]


def test_filter_matches_nodes_and_tensors_after_edits(driver, table):
    load_chain(driver)
    driver.fill_field("shape_filter", "kernel")
    assert get_row_names(table) == ["a", "kernel", "b", "kernel"]
    driver.fill_field("shape_filter", "kernel [4")
    assert get_row_names(table) == ["a", "kernel"]
    driver.select_nodes("a")
    driver.fill_field("units", "4")
    assert get_row_names(table) == ["a", "kernel", "b", "kernel"]


def test_tab_switch_reuses_rows_unless_filter_changed(driver, table):
    driver.load_nodes(make_input("x", 3), make_node("kept", "Dense", "x", units=2))
    first, listing = driver.controller.document, table.shape_rows
    driver.load_nodes(make_input("other", 3))
    second = driver.controller.document
    driver.controller.activate_document(first)
    assert table.shape_rows is listing
    driver.window.shape_panel.filter_edit.setText("kept")
    driver.controller.activate_document(second)
    assert table.table_model.rowCount() == 0


def test_selection_syncs_in_both_directions(driver, table):
    load_chain(driver)
    driver.select_nodes("b")
    assert table.get_current_row().node == "b"
    driver.click_row(table, get_row_names(table).index("kernel"))
    assert driver.selected_names == ["a"]
    driver.click_row(table, 0, held=Modifier.ControlModifier)
    assert sorted(driver.selected_names) == ["a", "x"]


def test_rows_are_copied_as_formulas_or_as_a_table(driver, table):
    load_chain(driver)
    driver.click_row(table, get_row_names(table).index("kernel"))
    driver.press_keys("Ctrl+C")
    assert QApplication.clipboard().text() == "kernel = [input[1], units] = [4, 8]"
    row = table.visualRect(table.currentIndex()).center()
    driver.activate_menu_item(driver.open_context_menu(row, on=table.viewport())["Copy as Table"])
    assert QApplication.clipboard().text().splitlines() == [
        "Name\tFormula\tShape\tParams",
        "kernel\t[input[1], units]\t[4, 8]\t32",
    ]


def test_cost_header_click_cycles_sort_order(driver, table):
    load_chain(driver)
    tabs, header = driver.window.shape_panel.tabs, table.horizontalHeader()
    driver.click(tabs.tabRect(2).center(), on=tabs)
    for order in ("bax", "xab", "xab"):
        driver.click(QPoint(header.sectionViewportPosition(1) + 20, 8), on=header.viewport())
        assert get_row_names(table) == list(order)
    assert [table.model().index(2, index).data() for index in (1, 2, 4)] == ["72", "64", "288 B"]


def test_size_overrides_change_shapes_without_editing_diagram(driver):
    driver.load_nodes(*place_in_row(make_input("x", "T", 4), make_node("flat", "Flatten", "x")))
    before = driver.serialize_diagram()
    driver.fill_field("try_T", "12")
    assert get_node_text(driver, "flat").labels == ("[batch, 48]",)
    assert (driver.serialize_diagram(), driver.window.isWindowModified()) == (before, False)
    driver.fill_field("try_T", "")
    assert driver.get_shape_text("x") == "[batch, T, 4]"


def test_size_click_highlights_provenance(driver, table):
    layers = make_node("a", "Dense", "x", units=8), make_node("d", "Dropout", "a", rate=0)
    driver.load_nodes(
        *place_in_row(make_input("x", 4), *layers, make_node("b", "Dense", "d", units=2))
    )
    driver.click_row(table, table.table_model.rowCount() - 2)
    explainer, scene = driver.window.shape_panel.explanation_view, driver.canvas.scene
    assert explainer.toPlainText().startswith("kernel = [input[1], units] = [8, 2]")
    link = explainer.cursorRect(explainer.document().find("8")).center() - QPoint(3, 0)
    driver.click(link, on=explainer.viewport())
    assert {scene.names[row] for row in driver.canvas.highlights.traced_nodes} == {"a", "d", "b"}
    assert len(driver.canvas.highlights.traced_wires) == 2
    driver.canvas.fit_view()
    driver.select_nodes("x")
    assert not len(driver.canvas.highlights.traced_nodes)


def test_long_trace_is_incremental_and_cancelled_by_selection(driver, table, qtbot):
    relu_nodes = (make_node(f"n{n}", "ReLU", f"n{n - 1}") for n in range(1, 700))
    driver.load_nodes(
        *place_in_row(make_input("x", 4), make_node("n0", "Dense", "x", units=8), *relu_nodes)
    )
    explainer, marks = driver.window.shape_panel.explanation_view, driver.canvas.highlights

    def trace():
        table.selectRow(table.table_model.rowCount() - 1)
        explainer.anchorClicked.emit(QUrl("#1"))

    trace()
    assert 0 < len(marks.traced_nodes) < 700 and "units" not in explainer.toPlainText()
    qtbot.waitUntil(lambda: len(marks.traced_nodes) == 700)
    assert "← n0" in explainer.toPlainText() and "units" in explainer.toPlainText()
    driver.controller.set_selection(["x"])
    trace()
    driver.controller.set_selection([])
    qtbot.wait(50)
    assert not len(marks.traced_nodes)


def test_unconnected_node_is_not_reported_as_error(driver):
    driver.type_text("dense\n")
    assert get_node_text(driver, "dense").message == "connect input"
    assert driver.window.totals.problems_button.text() == "1 to connect"


def test_problems_panel_reveals_and_fixes_each_problem(driver):
    driver.window.files.open_example("broken")
    driver.press_keys("Ctrl+L")
    panel = driver.window.get_panel("problems_dock")
    driver.click_row(panel.table, 1)
    assert driver.selected_names == ["detail"]
    assert (
        driver.find_field("kernel_size").property("faulty")
        and driver.find_field("kernel_size").hasFocus()
    )
    for remaining_count in (3, 2, 1):
        driver.wait_until(
            lambda remaining_count=remaining_count: panel.table_model.rowCount() == remaining_count
        )
        driver.click_row(panel.table, 0)
        driver.wait_until(lambda: find_fix_buttons(panel))
        with driver.assert_one_undo_step():
            driver.click(find_fix_buttons(panel)[0])
    assert "No problems" in driver.window.totals.problems_button.text()


def test_problems_panel_paints_stale_rows(driver):
    driver.load_nodes(
        *place_in_row(
            make_input("x", 3, 3, 1), make_node("c", "Conv2D", "x", filters=4, kernel_size=3)
        )
    )
    driver.press_keys("Ctrl+L")
    rows = driver.window.get_panel("problems_dock").table_model

    def reshape(*shape):
        with driver.controller.record_edit("Reshape") as transaction:
            node_edits.set_params(transaction, "x", {"shape": ["batch", *shape]})

    reshape(2, 3, 1)
    rows.set_problems(driver.controller.get_problems())
    reshape()
    assert rows.index(0, 2).data() == "The window spans 3, but input[1] is only 2."
    driver.wait_until(lambda: "to have 4 axes" in rows.index(0, 2).data())


def test_canvas_offers_quick_fix_on_node(driver):
    driver.load_nodes(
        *place_in_row(
            make_input("x", 2, 2, 3), make_node("c", "Conv2D", "x", filters=4, kernel_size=3)
        )
    )
    assert "same" in get_node_text(driver, "c").message
    driver.select_nodes("c")
    driver.wait_until(lambda: find_fix_buttons(driver.canvas.fix_bar))
    with driver.assert_one_undo_step():
        driver.click(next(b for b in find_fix_buttons(driver.canvas.fix_bar) if "same" in b.text()))
    assert (
        driver.get_shape_text("c") == "[batch, 2, 2, 4]" and not driver.canvas.fix_bar.isVisible()
    )


def test_help_tracks_canvas_and_palette_selection(driver):
    load_chain(driver)
    driver.select_nodes("a")
    driver.press_keys("Ctrl+H")
    page = driver.window.get_panel("help_dock")
    assert (
        get_layer_summary(LAYER_REGISTRY["Dense"]) in page.toPlainText()
        and "kernel" in page.toPlainText()
    )
    driver.fill_field(driver.window.palette_panel.search, "lstm")
    assert page.toPlainText().startswith("LSTM")
    driver.press_keys("F1")
    assert not page.isVisible()


def test_waiting_node_input_rows_update_with_sources(driver, table):
    nodes = make_input("x", 4), make_node("a", "Flatten", "x"), make_node("loose", "Flatten")
    driver.load_nodes(*place_in_row(*nodes, make_node("sum", "Add", ["loose", "a"])))
    driver.select_nodes("x")
    driver.fill_field("shape", "5")
    assert_views_consistent(driver.window)
    driver.press_keys("Esc", "Del")
    assert_views_consistent(driver.window)


def test_message_updates_when_upstream_cause_is_renamed(driver):
    layers = make_node("a", "Dense", "x", units=8), make_node("d", "Dropout", "a", rate=0)
    driver.load_nodes(
        *place_in_row(make_input("x", 4), *layers, make_node("sum", "Add", ["d", "x"]))
    )
    assert "upstream" not in get_node_text(driver, "sum").message
    driver.select_nodes("a")
    driver.fill_field("node_name", "upstream\n")
    assert "upstream" in get_node_text(driver, "sum").message


def test_long_search_is_incremental_and_tracks_edits(driver, table, monkeypatch):
    monkeypatch.setattr(shape_rows, "_TIME_SLICE_SECONDS", -1)
    load_chain(driver)
    driver.window.shape_panel.filter_edit.setText("kernel")
    assert get_row_names(table) == []
    driver.controller.rename_node("b", "last")
    driver.wait_until(lambda: table.shape_rows.is_complete)
    assert get_row_names(table) == ["a", "kernel", "last", "kernel"]
