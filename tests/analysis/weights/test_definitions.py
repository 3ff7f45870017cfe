"""The rules of Define Weights."""

import pytest

from haibal_gui.analysis.provenance.tensor_entries import iter_weight_entries
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.editing import node_edits, wiring
from haibal_gui.model import naming
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import InputRef, Wire
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)

BIAS, KERNEL = {"bias": {"constant": 1}}, {"kernel": {"constant": 2}}
CHAIN = [
    make_input("x", 4),
    make_node("first", "Dense", "x", units=3),
    make_node("drop", "Dropout", "first", rate=0.1),
    make_node("head", "Dense", "drop", units=2),
    make_node("aside", "Dense", "x", units=3),
]


def create_define_node(node_name, source, **params):
    return make_node(node_name, "DefineWeights", source, **params)


def list_weights(analysis, name="define"):
    return [str(entry) for entry in iter_weight_entries(analysis.top, name)]


def get_effective_definitions(analysis):
    return {
        (*key.path, key.name): by[0]
        for key, by in collect_effective_definitions(analysis.top).items()
    }


def test_definition_forwards_tensor_and_tracks_target_weights():
    analysis = analyze_nodes(
        make_input("q", 3, 2),
        make_node("a", "MultiHeadAttention", {"query": "q", "value": "q"}, num_heads=8, key_dim=5),
        create_define_node("define", "a", name="a"),
    )
    assert get_output_shape(analysis, "define") == "[batch, 3, 2]"
    assert list_weights(analysis)[0] == "query_kernel = [query[2], num_heads, key_dim] = [2, 8, 5]"
    apply_test_edit(analysis, node_edits.set_params, "a", {"num_heads": 6})
    assert (
        list_weights(analysis)[6] == "output_kernel = [num_heads, value_dim, query[2]] = [6, 5, 2]"
    )
    assert analysis.top.costs.get_node_cost("define").parameters == 0


@pytest.mark.parametrize(("index", "layer"), [(1, "first"), (3, "head")])
def test_index_counts_upstream_layers_in_file_order(index, layer):
    nodes = [CHAIN[0], CHAIN[4], *CHAIN[1:4], create_define_node("define", "head", index=index)]
    assert analyze_nodes(*nodes).top.definitions.by_node["define"].target == (layer,)


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"name": "dense_1"}, 'There is no layer "dense_1".'),
        ({"name": "aside"}, "aside is not upstream on this wire."),
        ({"name": "drop"}, "drop has no weights."),
        ({"index": 4}, "index is 4, but this wire has 4 layers."),
        ({}, "No layer is selected: set name or index."),
    ],
)
def test_invalid_target_error_lists_candidates(choice, reason):
    analysis = analyze_nodes(*CHAIN, create_define_node("define", "head", weights=BIAS, **choice))
    assert list_messages(analysis) == [f"define: {reason} Choose head or first."]
    assert get_effective_definitions(analysis) == {}


def test_definition_reports_target_that_is_no_longer_upstream():
    analysis = analyze_nodes(
        *CHAIN, make_input("y", 3), create_define_node("define", "head", name="first")
    )
    apply_test_edit(analysis, wiring.connect_wire, Wire("y"), InputRef("drop", "input"))
    assert list_messages(analysis) == ["define: first is not upstream on this wire. Choose head."]


def test_definition_has_no_error_while_target_is_invalid():
    analysis = analyze_nodes(
        *CHAIN, create_define_node("define", "head", name="first", weights=BIAS)
    )
    apply_test_edit(analysis, node_edits.set_params, "first", {"units": 0})
    assert [problem.node for problem in analysis.list_problems()] == ["first"]
    assert analysis.top.results["define"].blocked_by == "first"


def test_mismatched_values_are_reported_and_preserved():
    weights = {"kernel": {"values": [[0, 1, 2]] * 32}}
    analysis = analyze_nodes(
        make_input("x", 8, 8, 2),
        make_node("pool", "MaxPooling2D", "x"),
        make_node("flat", "Flatten", "pool"),
        make_node("head", "Dense", "flat", units=3),
        create_define_node("define", "head", name="head", weights=weights),
    )
    assert list_messages(analysis) == []
    apply_test_edit(analysis, wiring.delete_nodes, ["pool"], True)
    assert list_weights(analysis)[0].endswith("[128, 3]")
    (message,) = list_messages(analysis)
    assert "[128, 3]" in message and "[32, 3]" in message
    assert analysis.diagram.nodes["define"].params["weights"] == weights


def test_definition_overrides_upstream_definitions_per_weight():
    analysis = analyze_nodes(
        *CHAIN,
        create_define_node("late", "early", name="head", weights=BIAS),
        create_define_node("early", "head", name="head", weights=KERNEL | BIAS),
    )
    assert list_messages(analysis) == []
    assert get_effective_definitions(analysis) == {
        ("head", "kernel"): ("early",),
        ("head", "bias"): ("late",),
    }


def test_parallel_definitions_conflict_unless_overridden_downstream():
    nodes = [
        *CHAIN,
        create_define_node("left", "head", name="head", weights=BIAS),
        create_define_node("right", "head", name="head", weights=KERNEL | BIAS),
        make_node("join", "Add", ["left", "right"]),
        create_define_node("last", "join", name="head", weights=KERNEL),
    ]
    analysis = analyze_nodes(*nodes)
    assert [problem.node for problem in analysis.list_errors()] == ["left", "right"]
    assert "right on a parallel branch also defines bias of head" in list_messages(analysis)[0]
    apply_test_edit(analysis, node_edits.set_params, "last", {"weights": BIAS})
    assert list_messages(analysis) == []
    assert get_effective_definitions(analysis) == {
        ("head", "kernel"): ("right",),
        ("head", "bias"): ("last",),
    }


def test_tied_layer_conflict_uses_owner_weight_key():
    analysis = analyze_nodes(
        *CHAIN,
        create_define_node("left", "first", name="first", weights=BIAS),
        create_define_node("right", "aside", name="aside", weights=BIAS),
    )
    assert list_messages(analysis) == []
    apply_test_edit(analysis, node_edits.tie_weights, "aside", ("first",))
    assert [problem.node for problem in analysis.list_errors()] == ["left", "right"]


def test_unconnected_definition_applies_and_is_not_an_output():
    analysis = analyze_nodes(
        *CHAIN, create_define_node("define", "head", name="first", weights=BIAS)
    )
    assert get_effective_definitions(analysis) == {("first", "bias"): ("define",)}
    assert [end.name for end in find_model_outputs(analysis.top.graph)] == ["head", "aside"]


def build_repeated_model(**metadata):
    inside = [make_input("input", 4), make_node("dense", "Dense", "input", units=4)]
    return analyze_nodes(
        make_input("x", 4),
        make_node("stack", "Block", "x", repeat=2),
        create_define_node("define", "stack", name=["stack", 1, "dense"], weights=KERNEL),
        subnets={
            "Block": {
                "nodes": [*inside, create_define_node("own", "dense", name="dense", weights=KERNEL)]
            }
        },
        **metadata,
    )


def test_definition_targets_one_repeat_and_overrides_nested_definitions():
    assert get_effective_definitions(build_repeated_model()) == {
        ("stack", 0, "dense", "kernel"): ("stack", 0, "own"),
        ("stack", 1, "dense", "kernel"): ("define",),
    }


def test_rename_updates_definitions_and_checkpoint_rules():
    rule = {"layer": ["stack", 0, "dense"], "keys": "h.0.", "layout": "pytorch"}
    analysis = build_repeated_model(checkpoint={"file": "w.npz", "matching": [rule]})
    apply_test_edit(analysis, naming.rename_node, "stack", "tower")
    edit = apply_test_edit(analysis, naming.rename_node, "dense", "mix", graph_id="Block")
    diagram = analysis.diagram
    assert diagram.nodes["define"].params["name"] == ["tower", 1, "mix"]
    assert diagram.get_graph("Block").nodes["own"].params["name"] == "mix"
    assert diagram.metadata.checkpoint["matching"] == [rule | {"layer": ["tower", 0, "mix"]}]
    diagram.apply_edit(edit.build_inverse())
    assert diagram.metadata.checkpoint["matching"][0]["layer"] == ["tower", 0, "dense"]


def test_indexes_and_invalid_names_are_validated_again_after_edits():
    nodes = [make_input("x", 2)]
    for index in range(20):
        nodes.append(make_node(f"d{index}", "Dense", nodes[-1]["name"], units=2))
        selection = {"index": index + 1} if index % 2 else {"name": "nothing"}
        nodes.append(make_node(f"b{index}", "DefineWeights", f"d{index}", **selection))
    analysis = analyze_nodes(*nodes)
    blocks = analysis.top.definitions.by_node
    assert [blocks[f"b{index}"].target for index in (1, 19)] == [("d1",), ("d19",)]
    apply_test_edit(analysis, node_edits.set_params, "d3", {"use_bias": False})
    apply_test_edit(analysis, node_edits.add_node, "ReLU")
    apply_test_edit(analysis, node_edits.add_node, "ReLU", {}, None, "early")
    apply_test_edit(analysis, wiring.splice_node, "early", [InputRef("d18", "input")])
    apply_test_edit(analysis, node_edits.change_type, "d0", "ReLU")
    assert list_messages(analysis) == list_messages(analyze_diagram(analysis.diagram))


def test_conflict_message_truncates_node_list():
    blocks = [
        create_define_node(name, "head", name="head", weights=BIAS) for name in "abcdefghijkl"
    ]
    analysis = analyze_nodes(
        *CHAIN, *blocks, create_define_node("after", "l", name="head", weights=BIAS)
    )
    assert [problem.node for problem in analysis.list_errors()] == [*"abcdefghijk", "after"]
    assert list_messages(analysis)[1].startswith(
        "b: a, after, c, d, e, f, g and 4 more on a parallel"
    )
