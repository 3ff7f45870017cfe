"""The Outline, Summary and Costs tabs. Expected counts are worked by hand."""

import pytest
from PySide6.QtCore import QPoint

from haibal_gui.editing import node_edits
from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import place_in_row

BLOCK_NODES = place_in_row(
    make_input("input", "width"),
    make_node("d", "Dense", "input", units=4),
    make_node("r", "ReLU", "d"),
)


def load_stack(driver, width):
    layers = (
        make_node("stack", "Block", "x", repeat=3),
        make_node("head", "Dense", "stack", units=2),
    )
    driver.load_nodes(
        *place_in_row(make_input("x", width), *layers), subnets={"Block": {"nodes": BLOCK_NODES}}
    )


def open_tab(driver, title):
    panel = driver.window.shape_panel
    index = next(i for i in range(panel.tabs.count()) if panel.tabs.tabText(i) == title)
    driver.click(panel.tabs.tabRect(index).center(), on=panel.tabs)
    return panel.outline if title == "Outline" else panel.table


def get_cells(view):
    model = view.model()
    return [
        tuple(model.index(row, column).data() for column in range(model.columnCount()))
        for row in range(model.rowCount())
    ]


def test_outline_rows_add_up_to_their_parent_and_follow_edits(driver):
    load_stack(driver, 4)
    outline = open_tab(driver, "Outline")
    assert get_cells(outline) == [("x", "", ""), ("stack", "60", "48"), ("head", "10", "8")]
    driver.click(QPoint(8, outline.rowViewportPosition(1) + 8), on=outline.viewport())
    assert get_cells(outline)[2:4] == [("d", "60", "48"), ("r", "", "")]
    with driver.controller.record_edit("Widen") as transaction:
        node_edits.set_params(transaction, "x", {"shape": ["batch", 7]})
    assert get_cells(outline)[1:4] == [
        ("stack", "72", "60"),
        ("repeat 0", "32", "28"),
        ("repeats 1-2", "40", "32"),
    ]


def test_outline_follows_and_leads_the_selection(driver):
    load_stack(driver, 7)
    outline, document = open_tab(driver, "Outline"), driver.controller.document
    driver.controller.reveal_node(("stack", 2, "d"))
    assert outline.selected_row.path == ("stack", 1, "d")
    driver.click_row(outline, outline.currentIndex().row() + 1)
    assert (document.subnet_path, driver.selected_names) == (("stack", 2), ["r"])
    driver.press_keys("Left", "Left")
    assert [cells[0] for cells in get_cells(outline)] == [
        "x",
        "stack",
        "repeat 0",
        "repeats 1-2",
        "head",
    ]
    driver.press_keys("Down")
    assert (document.subnet_path, driver.selected_names) == ((), ["head"])
    driver.select_nodes("x")
    assert outline.selected_row.path == ("x",)


def test_shapes_tab_lists_a_repeated_weight_once(driver):
    load_stack(driver, 4)
    cells = get_cells(driver.window.shape_panel.table)
    assert ("stack", "Block ×3", "", "60") in cells
    assert [row for row in cells if "d/kernel" in row[0]] == [
        ("d/kernel", "[input[1], units]", "[4, 4] ×3", "48")
    ]


def test_summary_has_one_row_per_node(driver):
    load_stack(driver, 4)
    assert get_cells(open_tab(driver, "Summary")) == [
        ("x", "Input", "[batch, 4]", ""),
        ("stack", "Block ×3", "[batch, 4]", "60"),
        ("head", "Dense", "[batch, 2]", "10"),
    ]


def test_totals_row_follows_edits_and_the_filter(driver):
    load_stack(driver, 4)
    table = open_tab(driver, "Costs")
    assert table.totals_bar.isVisible()
    assert table.shape_rows.get_total_row().cells[:5] == ("Total", "70", "56", "70", "280 B")
    driver.select_nodes("head")
    driver.fill_field("units", "1")
    assert table.shape_rows.get_total_row().cells[:3] == ("Total", "65", "52")
    driver.fill_field("shape_filter", "head")
    assert table.shape_rows.get_total_row().cells[:3] == ("Subtotal", "5", "4")
    assert not open_tab(driver, "Shapes").totals_bar.isVisible()


@pytest.mark.parametrize("title", ["Shapes", "Summary", "Costs"])
def test_names_and_formulas_are_not_elided_where_the_row_has_room(driver, title):
    driver.window.dock_sizer.apply_default_sizes()
    driver.window.files.open_example("attention")
    driver.wait_for_tasks()
    table = open_tab(driver, title)
    for row in map(table.shape_rows.get_row, range(len(table.shape_rows))):
        cells = table.lay_out_row(row)
        assert tuple(text for text, _, _ in cells) == row.display_cells
        edges = [x for text, _, span in cells if text for x in (span.left, sum(span))]
        assert edges == sorted(edges) and edges[-1] <= table.horizontalHeader().length()
