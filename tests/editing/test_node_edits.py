"""Edits to nodes and wires, and the undo history."""

import pytest

from haibal_gui.core.errors import EditError
from haibal_gui.editing import node_edits, wiring
from haibal_gui.model import naming
from haibal_gui.model.history import UndoHistory
from haibal_gui.model.nodes import InputRef, Wire
from haibal_gui.serialization import diagram_json
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)


@pytest.fixture
def model():
    inner_nodes = [make_input("input", 4), make_node("wide", "Dense", "input", units=9)]
    inner_nodes += [make_node("first", "Output", "wide"), make_node("second", "Output", "input")]
    return analyze_nodes(
        make_input("x", "T", 4),
        make_node("dense", "Dense", "x", units=4),
        make_node("fork", "Fork", "dense"),
        make_node("join", "Concatenate", ["fork", {"node": "fork", "output": "second"}, "x"]),
        subnets={"Fork": {"nodes": inner_nodes}},
    )


def get_source_names(analysis, name):
    return analysis.diagram.nodes[name].get_sources()


def test_added_node_has_unique_name_and_valid_parameters(model):
    apply_test_edit(model, node_edits.add_node, "Dense")
    assert list_messages(model) == ["dense_1: connect input"]


def test_wiring_an_occupied_port_replaces_its_wire(model):
    apply_test_edit(model, wiring.connect_wire, Wire("x"), InputRef("fork", "input"))
    assert get_source_names(model, "fork") == ["x"]


@pytest.mark.parametrize(
    ("edit", "graph_id", "reason"),
    [
        (
            (wiring.connect_wire, Wire("join"), InputRef("dense", "input")),
            None,
            "would make a cycle",
        ),
        ((wiring.connect_wire, Wire("x"), InputRef("dense", "query")), None, 'no port "query"'),
        ((naming.rename_node, "x", "dense"), None, "already a node named"),
        ((node_edits.add_node, "Dens"), None, 'Did you mean "Dense"'),
        ((node_edits.add_node, "Fork"), "Fork", "cannot contain itself"),
        ((node_edits.set_variables, {"d model": 3}), None, "cannot be a name"),
    ],
)
def test_invalid_edit_raises_and_leaves_diagram_unchanged(model, edit, graph_id, reason):
    before = diagram_json.to_text(model.diagram)
    with pytest.raises(EditError, match=reason):
        apply_test_edit(model, *edit, graph_id=graph_id)
    assert diagram_json.to_text(model.diagram) == before


def test_attention_spliced_into_a_wire_attends_to_itself(model):
    apply_test_edit(model, node_edits.add_node, "MultiHeadAttention", None, None, "attention")
    apply_test_edit(model, wiring.splice_node, "attention", [InputRef("fork", "input")])
    assert (get_source_names(model, "attention"), get_source_names(model, "fork")) == (
        ["dense"] * 2,
        ["attention"],
    )
    assert list_messages(model) == []


def test_delete_with_rejoin_reconnects_across_a_chain(model):
    apply_test_edit(model, wiring.delete_nodes, ["fork", "dense"], True)
    assert get_output_shape(model, "join") == "[batch, T, 8]"


def test_change_type_keeps_wire_and_compatible_parameters(model):
    apply_test_edit(model, node_edits.change_type, "dense", "GRU")
    assert get_output_shape(model, "dense") == "[batch, 4]"


@pytest.mark.parametrize(
    "edit",
    [
        (naming.rename_node, "input", "tokens"),
        (naming.rename_node, "second", "skip"),
        (node_edits.reorder_port, "second", -1),
    ],
)
def test_wires_outside_a_subnet_stay_on_their_ports(model, edit):
    apply_test_edit(model, *edit, graph_id="Fork")
    assert get_output_shape(model, "join") == "[batch, T, 17]"


def test_removing_broken_wires_cuts_one_edge_of_a_cycle():
    analysis = analyze_nodes(
        make_input("x", 4),
        make_node("a", "Add", ["x", "b", "gone"]),
        make_node("b", "Identity", "a"),
    )
    broken = wiring.find_broken_wires(analysis.top)
    apply_test_edit(analysis, wiring.disconnect_inputs, broken)
    assert len(broken) == 2
    assert not analysis.top.graph.cyclic_nodes


def test_keystrokes_are_one_undo_step_until_a_save(model):
    history = UndoHistory()
    for units in (1, 12):
        history.record_edit(
            apply_test_edit(model, node_edits.set_params, "dense", {"units": units}), "typing"
        )
    history.mark_saved()
    history.record_edit(
        apply_test_edit(model, node_edits.set_params, "dense", {"units": 128}), "typing"
    )
    states = []
    while history.undo_stack:
        model.diagram.apply_edit(history.undo())
        states.append((model.diagram.nodes["dense"].params["units"], history.is_modified))
    assert states == [(12, False), (4, True)]


def test_edit_in_long_chain_refreshes_only_affected_nodes():
    chain = [make_node(str(index + 1), "Dense", str(index), units=4) for index in range(5000)]
    analysis = analyze_nodes(make_input("0", 4), *reversed(chain))
    edit = apply_test_edit(analysis, node_edits.set_params, "10", {"units": 5})
    analysis.diagram.apply_edit(edit.build_inverse())
    assert analysis.refresh(edit.build_inverse()) == {analysis.top: {"10", "11"}}
