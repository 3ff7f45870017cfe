import pytest

from haibal_gui.analysis.edit_cost import estimate_edit_cost
from haibal_gui.editing import node_edits, wiring
from haibal_gui.model import naming
from haibal_gui.model.diagram import Transaction
from tests.support.diagrams import analyze_nodes, make_input, make_node


def estimate_cost(analysis, change, *arguments, limit=10_000, graph_id=None):
    change(transaction := Transaction(analysis.diagram, graph_id), *arguments)
    analysis.diagram.apply_edit((edit := transaction.build_edit("")).build_inverse())
    return estimate_edit_cost(analysis, edit, limit)


def build_chain(length):
    layers = (
        make_node(f"n{index}", "Dense", f"n{index - 1}", units=4) for index in range(1, length)
    )
    return [make_input("n0", 4), *layers]


@pytest.mark.parametrize(
    ("change", "arguments", "expected"),
    [
        (node_edits.move_nodes, (["n10"], 8, 0), 0),
        (node_edits.set_params, ("n10", {"use_bias": False}), 1),
        (naming.rename_node, ("n10", "renamed"), 2),
        (wiring.delete_nodes, (["n10"], True), 1),
        (node_edits.set_params, ("n10", {"units": 5}), 290),
        (wiring.delete_nodes, (["n10"],), 289),
        (node_edits.set_variables, ({"width": 3},), 300),
    ],
)
def test_descendants_count_only_if_an_output_changes(change, arguments, expected):
    assert estimate_cost(analyze_nodes(*build_chain(300)), change, *arguments) == expected


def test_counting_stops_past_the_limit():
    analysis = analyze_nodes(*build_chain(300))
    assert estimate_cost(analysis, node_edits.set_params, "n10", {"units": 5}, limit=20) == 21


def test_instance_costs_its_unfolded_size():
    subnets = {"Long": {"nodes": build_chain(300)}}
    analysis = analyze_nodes(
        make_input("x", 4), make_node("long", "Long", {"n0": "x"}), subnets=subnets
    )
    assert estimate_cost(analysis, node_edits.set_params, "x", {"shape": ["batch", 5]}) == 2 + 300
    assert estimate_cost(analysis, node_edits.set_params, "long", {"repeat": 3}) == 1 + 3 * 300
    assert (
        estimate_cost(analysis, node_edits.set_params, "n7", {"units": 5}, graph_id="Long")
        == 3 + 300
    )


def test_tied_layers_are_counted():
    tied = [make_node(f"n{index}", "Dense", "x", shares="owner", units=4) for index in range(300)]
    analysis = analyze_nodes(make_input("x", 4), make_node("owner", "Dense", "x", units=4), *tied)
    assert estimate_cost(analysis, node_edits.set_params, "owner", {"use_bias": False}) == 1 + 300


def test_four_wires_of_a_merge_count_as_one_node():
    branches = [make_node(f"n{index}", "Dense", "x", units=2) for index in range(500)]
    merge = make_node("all", "Concatenate", [branch["name"] for branch in branches])
    analysis = analyze_nodes(make_input("x", 4), *branches, merge)
    assert estimate_cost(analysis, node_edits.set_params, "n7", {"units": 5}) == 2 + 500 // 4
