"""Diagrams shared by the UI tests."""

from tests.support.diagrams import make_input, make_node


def place_in_row(*nodes):
    """Return `nodes` with positions in one row."""
    return [{"position": [352 * index, 0], **node_json} for index, node_json in enumerate(nodes)]


def load_chain(driver, **header):
    """Load the graph x -> a -> b."""
    layers = make_node("a", "Dense", "x", units=8), make_node("b", "Dense", "a", units=8)
    driver.load_nodes(*place_in_row(make_input("x", 4), *layers), **header)


def count_parameters(driver):
    return driver.controller.analysis.top.costs.get_total().parameters
