"""Dock sizes, tab titles and the inspector's visible rows at common window sizes."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel

from haibal_gui.ui.documents.document import Document
from haibal_gui.ui.widgets.controls import is_on_screen
from tests.support.diagrams import make_diagram, make_input, make_node
from tests.support.ui_diagrams import place_in_row
from tests.support.ui_driver import process_events


def resize_window(window, width, height):
    window.resize(width, height)
    process_events()
    window.dock_sizer.apply_default_sizes()
    process_events()


def open_example(driver, name):
    driver.window.files.open_example(name)
    driver.wait_for_tasks()


def test_canvas_has_most_of_a_small_window(window):
    resize_window(window, 1366, 768)
    assert window.canvas.width() * window.canvas.height() > 1366 * 768 / 2


def test_problems_dock_fits_its_rows_and_shows_each_message_once(driver):
    window = driver.window
    resize_window(window, 1366, 768)
    open_example(driver, "broken")
    canvas_height = window.canvas.height()
    panel = window.show_dock("problems_dock")
    table = panel.table
    driver.wait_until(
        lambda: (
            panel.height() == panel.sizeHint().height()
            and all(table.rowHeight(row) > table.sizeHintForRow(row) for row in range(3))
        )
    )
    assert window.canvas.height() > 0.72 * canvas_height
    assert table.wordWrap() and table.verticalScrollBar().maximum() == 0
    driver.click_row(table, 0)
    message = driver.controller.get_problems()[0].message

    def count_labels():
        labels = [*panel.findChildren(QLabel), *window.inspector.findChildren(QLabel)]
        return sum(label.isVisible() and message in label.text() for label in labels)

    assert count_labels() == 0
    window.toggle_dock("problems_dock")
    assert count_labels() == 1


def test_tab_titles_keep_their_width_when_tabs_overflow(window):
    resize_window(window, 1366, 768)
    for index in range(14):
        window.editor.add_document(
            Document(make_diagram(make_input("x", 2)), f"classifier_{index}")
        )
    process_events()
    tabs = window.tabs
    for index in range(tabs.count()):
        assert (
            tabs.tabRect(index).width()
            > tabs.fontMetrics().horizontalAdvance(f"classifier_{index}") + 24
        )
    assert window.width() == 1366 and tabs.rect().contains(tabs.tabRect(13).center())


@pytest.mark.parametrize("size", [(1600, 1000), (1366, 768)])
def test_inspector_shows_the_last_weight(driver, size):
    resize_window(driver.window, *size)
    open_example(driver, "attention")
    driver.select_nodes("define")
    field = driver.window.inspector.page.weights_form.rows["output_bias"].input
    driver.wait_until(lambda: field.visibleRegion().boundingRect() == field.rect())


def test_weight_edit_request_opens_the_inspector_on_that_weight(driver):
    open_example(driver, "attention")
    driver.select_nodes("define")
    driver.window.toggle_dock("inspector_dock")
    driver.controller.weight_edit_requested.emit("output_bias")
    field = driver.find_field("values_output_bias")
    assert field.hasFocus()
    driver.wait_until(lambda: is_on_screen(field))


def test_check_box_is_partial_only_for_different_values(driver):
    driver.load_nodes(
        *place_in_row(
            make_node("default", "Dense", units=2),
            make_node("explicit", "Dense", units=2, use_bias=True),
            make_node("unbiased", "Dense", units=2, use_bias=False),
        )
    )
    driver.controller.set_selection(["default", "explicit"])
    assert driver.find_field("use_bias").checkState() == Qt.CheckState.Checked
    driver.controller.set_selection(["default", "unbiased"])
    check_box = driver.find_field("use_bias")
    assert check_box.checkState() == Qt.CheckState.PartiallyChecked
    for expected in (True, False, True):
        check_box.click()
        assert [driver.nodes[n].params.get("use_bias", True) for n in driver.selected_names] == [
            expected
        ] * 2
