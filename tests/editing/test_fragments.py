"""Copying and pasting fragments."""

import pytest

from haibal_gui.core.errors import EditError
from haibal_gui.editing import fragments
from haibal_gui.serialization import diagram_json
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_output_shape,
    list_messages,
    make_diagram,
    make_input,
    make_node,
)


def build_subnet(units):
    return {"nodes": [make_input("input", 4), make_node("inner", "Dense", "input", units=units)]}


def apply_paste(analysis, fragment, graph_id=None):
    return apply_test_edit(
        analysis, fragments.paste_fragment, fragment, (16, 32), graph_id=graph_id
    )


def test_fragment_contains_only_required_wires_subnets_and_variables():
    outer = {"nodes": [make_input("input", 4), make_node("p", "Part", "input")]}
    original = make_diagram(
        make_input("x", 4),
        make_node("a", "Outer", "x"),
        make_node("b", "Dense", "a", units=2, activation="relu"),
        variables={"m": 2, "n": "2 * m", "unused": 1, "relu": 3},
        subnets={"Part": build_subnet("n"), "Outer": outer, "Other": build_subnet(1)},
    )
    fragment = fragments.extract_fragment(original, None, ["b", "a"])
    assert [(n.name, n.get_sources()) for n in fragment.nodes.values()] == [("a", []), ("b", ["a"])]
    assert list(fragment.metadata.subnets) == ["Part", "Outer"]
    assert fragment.metadata.variables == {"m": 2, "n": "2 * m"}


def test_paste_updates_targets_and_ties_of_renamed_nodes():
    analysis = analyze_nodes(
        make_input("x", 4),
        make_node("a", "Dense", "x", units=4),
        make_node("b", "Dense", "a", shares="a", units=4),
        make_node("d", "DefineWeights", "b", name="a"),
    )
    apply_paste(analysis, analysis.diagram.create_snapshot())
    nodes = analysis.diagram.nodes
    assert (nodes["b_1"].shares, nodes["d_1"].params["name"]) == (("a_1",), "a_1")
    assert (nodes["x_1"].position, list_messages(analysis)) == ((16, 32), [])


@pytest.mark.parametrize(
    ("ours", "theirs", "size"),
    [
        ({"m": 1, "n": "2 * m"}, {"m": 5, "n": "2 * m"}, "10"),
        ({"n": 2}, {"n": 2}, "2"),
        ({}, {"n": 3}, "3"),  # Here n is symbolic, and must stay so.
        ({"n": 2}, {}, "2"),  # A name that the fragment leaves undefined binds to this diagram.
    ],
)
def test_paste_preserves_variable_bindings(ours, theirs, size):
    analysis = analyze_nodes(make_input("x", "n"), variables=ours)
    before = get_output_shape(analysis, "x")
    apply_paste(analysis, make_diagram(make_input("y", "n"), variables=theirs))
    assert (get_output_shape(analysis, "x"), get_output_shape(analysis, "y")) == (
        before,
        f"[batch, {size}]",
    )


@pytest.mark.parametrize(("units", "subnets"), [(2, ["Part"]), (7, ["Part", "Part_1"])])
def test_paste_reuses_equal_subnet_and_renames_conflicting_one_once(units, subnets):
    nodes = make_input("x", 4), make_node("a", "Part", "x")
    analysis = analyze_nodes(*nodes, subnets={"Part": build_subnet(2)})
    for _ in range(2):
        apply_paste(analysis, make_diagram(*nodes, subnets={"Part": build_subnet(units)}))
    assert list(analysis.diagram.metadata.subnets) == subnets
    assert [get_output_shape(analysis, n) for n in ("a", "a_2")] == [
        "[batch, 2]",
        f"[batch, {units}]",
    ]


def test_pasting_the_same_fragment_again_adds_no_more_variables_or_subnets():
    nodes, subnets = (make_input("x", 4), make_node("a", "Part", "x")), {"Part": build_subnet("n")}
    analysis = analyze_nodes(*nodes, subnets=subnets, variables={"n": 2})
    metadata_history = []
    for _ in range(2):
        apply_paste(analysis, make_diagram(*nodes, subnets=subnets, variables={"n": 3}))
        metadata_history.append(analysis.diagram.metadata)
    assert (
        metadata_history[0] == metadata_history[1]
        and get_output_shape(analysis, "a_2") == "[batch, 3]"
    )


def test_subnet_cannot_be_pasted_into_itself():
    analysis = analyze_nodes(
        make_input("x", 4), make_node("a", "Part", "x"), subnets={"Part": build_subnet(2)}
    )
    before = diagram_json.to_text(analysis.diagram)
    with pytest.raises(EditError, match="Part cannot contain itself"):
        apply_paste(analysis, fragments.extract_fragment(analysis.diagram, None, ["a"]), "Part")
    assert diagram_json.to_text(analysis.diagram) == before
