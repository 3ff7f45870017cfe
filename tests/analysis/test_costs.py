"""Cost accounting, in which tied weights count once."""

import pytest

from haibal_gui.analysis.weights.tying import find_weight_owner, iter_owned_weights
from tests.support.diagrams import analyze_nodes, list_messages, make_input, make_node

BLOCK_SUBNET = {
    "Block": {"nodes": [make_input("input", 4), make_node("dense", "Dense", "input", units=4)]}
}


def test_small_network_costs():
    analysis = analyze_nodes(
        make_input("x", 8, 8, 3, dtype="uint8"),
        make_node("conv", "Conv2D", "x", filters=4, kernel_size=3),
        make_node("norm", "BatchNormalization", "conv"),
        make_node("head", "Dense", "norm", units=2, trainable=False),
        make_node("result", "Output", "head"),
    )
    conv_cost = analysis.top.costs.get_node_cost("conv")
    assert conv_cost == (112, 112, 36 * 27 * 4, 36 * 4 * 4, 112 * 4, 0)
    total = analysis.top.costs.get_total()
    assert (total.parameters, total.trainable, total.weight_bytes) == (138, 120, 552)
    assert total.activation_bytes == 192 + 576 + 576 + 288


def test_large_layer_cost_is_exact():
    analysis = analyze_nodes(
        make_input("x", "T", 10**9), make_node("wide", "Dense", "x", units=10**9)
    )
    cost = analysis.top.costs.get_total()
    assert (cost.parameters, str(cost.macs)) == (10**18 + 10**9, f"{10**18} * T")


def test_tied_layers_count_weights_once():
    analysis = analyze_nodes(
        make_input("a", 4),
        make_input("b", 4),
        make_node("second", "Dense", "b", units=3, shares="first"),
        make_node("first", "Dense", "a", units=3),
    )
    total = analysis.top.costs.get_total()
    assert (total.parameters, total.macs) == (15, 24)
    assert [path for path, _, _ in iter_owned_weights(analysis.top)] == [("first",)] * 2


def test_tied_head_transposes_embedding_and_owns_bias():
    top = analyze_nodes(
        make_input("ids", "T"),
        make_node("table", "Embedding", "ids", input_dim=10, output_dim=4),
        make_node("head", "Dense", "table", units=10, shares="table"),
    ).top
    assert top.costs.get_total().parameters == 50
    assert find_weight_owner(top, ("head",), "kernel") == ((("table",), "embeddings"), True)
    assert find_weight_owner(top, ("head",), "bias") == ((("head",), "bias"), False)


def test_instances_own_weights_unless_tied():
    towers = [make_node(name, "Block", "x", repeat=3) for name in "ab"]
    tied_node = make_node("c", "Block", "x", repeat=3, shares="a")
    top = analyze_nodes(make_input("x", 4), *towers, tied_node, subnets=BLOCK_SUBNET).top
    assert top.costs.get_total().parameters == 2 * 3 * 20
    assert find_weight_owner(top, ("c", 2, "dense"), "bias")[0].path == ("a", 2, "dense")


@pytest.mark.parametrize(
    ("owner", "reason"),
    [
        ("first", "kernel is [3, 3] here and [4, 3] there"),
        ("second", "cannot share its own weights"),
        ("x", "x has no weights to share"),
        ("gone", '"gone", which does not exist'),
    ],
)
def test_invalid_tie_reports_cause(owner, reason):
    first = make_node("first", "Dense", "x", units=3)
    second = make_node("second", "Dense", "first", units=3, shares=owner)
    (message,) = list_messages(analyze_nodes(make_input("x", 4), first, second))
    assert message.startswith("second: ")
    assert reason in message
