"""Names and notes are never interpreted as markup, mnemonics or formulas."""

import json
from xml.etree import ElementTree

import pytest
from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QHelpEvent, QTextDocumentFragment
from PySide6.QtWidgets import QApplication, QLabel, QToolTip

from haibal_gui.ui.canvas import image_export
from tests.support.diagrams import make_document, make_input, make_node
from tests.support.ui_diagrams import place_in_row

MARKUP = "<b>R&D</b> *x*"
FORMULA = "=1+1"


def to_plain_text(html):
    return QTextDocumentFragment.fromHtml(html).toPlainText()


@pytest.fixture(autouse=True)
def markup_document(driver, tmp_path):
    inside = [make_input(MARKUP, 4), make_node("inner", "Dense", MARKUP, units=2)]
    nodes = place_in_row(
        make_input(FORMULA, 4),
        make_node(MARKUP, MARKUP, {MARKUP: FORMULA}),
        make_node("../up", "LSTM", MARKUP, units=2),
        make_node("note", "Note", text=f"{MARKUP} ]]> \x07"),
    )
    subnets = {MARKUP: {"description": MARKUP, "nodes": inside}}
    (path := tmp_path / "R&D.haibal.json").write_text(
        json.dumps(make_document(*nodes, subnets=subnets))
    )
    driver.open_file(path)


def test_labels_use_plain_text(driver):
    driver.press_keys("Ctrl+L")
    driver.click_row(driver.window.get_panel("problems_dock").table, 0)
    driver.select_nodes(MARKUP)
    driver.press_keys("Return")
    driver.type_text("<b>\n")
    labels = [label for label in driver.window.findChildren(QLabel) if "<b>" in label.text()]
    assert {label.textFormat() for label in labels} == {Qt.TextFormat.PlainText}


def test_tooltips_escape_markup(driver):
    point = driver.get_node_position(MARKUP).toPoint()
    QApplication.sendEvent(driver.canvas, QHelpEvent(QEvent.Type.ToolTip, point, point))
    assert to_plain_text(QToolTip.text()).startswith(f"{MARKUP} ({MARKUP})")
    QToolTip.hideText()
    model = driver.window.shape_panel.table.table_model
    row = model.index(model.shape_rows.get_row_range(MARKUP).start, 0)
    for text in (
        row.data(Qt.ItemDataRole.ToolTipRole),
        driver.find_palette_item(MARKUP).toolTip(0),
    ):
        assert to_plain_text(text).startswith(MARKUP)


def test_tabs_menus_and_the_breadcrumb_keep_ampersands(driver):
    assert driver.window.tabs.tabText(0) == "R&&D"
    driver.drop_from_palette(MARKUP, driver.canvas.get_centre() * 1.5)
    assert driver.window.menus.actions["undo"].text() == "&Undo Add <b>R&&D</b> *x*"
    driver.select_nodes(MARKUP)
    driver.press_keys("Return")
    driver.click_button("<b>R&&D</b> *x*", driver.find_field("breadcrumb"))


def test_help_and_explanations_escape_markup(driver):
    driver.select_nodes(MARKUP)
    driver.press_keys("Ctrl+H")
    assert driver.window.get_panel("help_dock").toPlainText().count(MARKUP) == 3
    table = driver.window.shape_panel.table
    driver.click_row(table, table.shape_rows.get_row_range(MARKUP)[1])
    assert driver.window.shape_panel.explanation_view.toPlainText().startswith(
        f"{MARKUP} = {FORMULA}"
    )


def test_svg_export_escapes_markup(driver):
    root = ElementTree.fromstring(b"".join(image_export.render_svg(driver.controller.analysis)))
    assert MARKUP in root.itertext() and not root.findall(".//{*}b")


def test_copied_cells_escape_formulas(driver):
    driver.window.shape_panel.table.copy_rows(as_table=True)
    cells = QApplication.clipboard().text().replace("\n", "\t").split("\t")
    assert f"'{FORMULA}" in cells and not any(cell.startswith("=") for cell in cells)
