from haibal_gui.editing.node_edits import set_params
from tests.support.diagrams import make_input, make_node


def test_profile_fills_the_costs_table_and_colours_the_canvas_until_an_edit(driver):
    driver.load_nodes(
        make_input("x", 512, 256),
        make_node("wide", "Dense", "x", units=1024),
        make_node("pool", "Cropping1D", "wide", cropping=[0, 511]),
        make_node("narrow", "Dense", "pool", units=1),
    )
    driver.trigger_action("profile")
    driver.wait_for_tasks()
    table, canvas = driver.window.shape_panel.table, driver.canvas
    assert table.shape_rows.columns[:2] == ("Layer", "Time")
    table.horizontalHeader().sectionClicked.emit(1)
    layer, duration, *_ = table.shape_rows.get_row(0).display_cells
    assert (layer, duration[-1]) == ("wide", "s")
    assert canvas.get_colouring().maximum[1] == duration
    driver.trigger_action("new")
    assert "Time" not in table.shape_rows.columns
    driver.trigger_action("previous_tab")
    assert "Time" in table.shape_rows.columns
    driver.trigger_action("profile")
    driver.wait_for_tasks()
    with driver.controller.record_edit("Edit") as transaction:
        set_params(transaction, "wide", {"units": 8})
    assert "Time" not in table.shape_rows.columns
    assert canvas.colour_metric is None
