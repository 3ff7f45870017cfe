"""The inspector edits the parameters that any node may have."""

from tests.support.diagrams import make_input, make_node
from tests.support.ui_diagrams import place_in_row


def test_dtype_policy_is_a_choice(driver):
    dense = make_node("dense", "Dense", "x", units=2, dtype_policy="mixed_float16")
    driver.load_nodes(*place_in_row(make_input("x", 4), dense))
    driver.select_nodes("dense")
    driver.choose_option("dtype_policy", "mixed_bfloat16")
    assert driver.controller.selected_node.params["dtype_policy"] == "mixed_bfloat16"
    assert not driver.controller.get_problems()
