"""Incremental inference after random edits equals a full analysis."""

import random
import weakref

import pytest

from haibal_gui.analysis.diagram_analysis import iter_node_diagnostics
from haibal_gui.analysis.edit_cost import estimate_edit_cost
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.backends import report
from haibal_gui.core.errors import EditError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.editing import node_edits, wiring
from haibal_gui.fixes.quick_fixes import find_verified_fixes
from haibal_gui.model import naming
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.history import UndoHistory
from haibal_gui.model.layer_classes import get_layer_class
from haibal_gui.model.nodes import InputRef, Wire, replace
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import analyze_nodes, make_input, make_node

BIAS = {"bias": {"constant": 1}}
NAMES = ["a", "b", "c", "d", "e", "x", "sum", "inner", "input", "stack", "tower"]
TYPES = ["Dense"] * 4 + ["DefineWeights"] * 4 + ["Add", "Add", "Input", "Output", "Block", "Outer"]
TYPES += ["Dropout", "Split", "Note", "MultiHeadAttention", "Concatenate"]


def build_initial_model():
    block = [make_input("input", 4), make_node("inner", "Dense", "input", units="n")]
    block += [make_node("set", "DefineWeights", "inner", name="inner", weights=BIAS)]
    return analyze_nodes(
        make_input("x", "T", 4),
        make_node("a", "Dense", "x", units=4),
        make_node("b", "Dense", "a", units="width"),
        make_node("c", "Dense", "x", units=4, shares="a"),
        make_node("stack", "Block", "b", repeat=2),
        make_node("tower", "Outer", "c"),
        make_node("d", "DefineWeights", "stack", name="a", weights=BIAS),
        make_node("e", "DefineWeights", "tower", index=1, weights=BIAS),
        make_node("sum", "Add", ["d", "e"]),
        make_node("last", "DefineWeights", "sum", name="b", weights=BIAS),
        make_node("deep", "DefineWeights", "last", name=["stack", 1, "inner"], weights=BIAS),
        variables={"width": 4},
        subnets={
            "Block": {"params": {"n": 4}, "nodes": block},
            "Outer": {"nodes": [make_input("input", 4), make_node("inner", "Block", "input")]},
        },
    )


def apply_random_edit(rng, transaction):
    present = sorted(transaction.nodes) or ["missing"]
    name, other = rng.choice(present), rng.choice(present)
    selected = transaction.get_node(name)
    ports = list(get_layer_class(transaction.diagram, selected.type).ports) or ["input"]
    input_ref = InputRef(name, rng.choice(ports), rng.choice([0, 0, 0, 1]))
    path = rng.choice([(other,)] * 4 + [(other, "inner"), (other, 1, "inner")])

    def add():
        type_name = rng.choice(TYPES)
        params = {"Dense": {"units": 4}, "Input": {"shape": ["batch", "T", 4]}}.get(type_name)
        if type_name == "DefineWeights":
            params = {"name": rng.choice(present), "weights": BIAS}
        added = node_edits.add_node(transaction, type_name, params, name=rng.choice([None, *NAMES]))
        if type_name not in ("Input", "Note"):
            wiring.connect_to_node(transaction, Wire(other), added)

    def set_params():
        choices = {
            "Dense": [{"units": rng.choice([4, 4, 3, "width", "n", 0])}, {"use_bias": 1}],
            "Input": [{"shape": ["batch", rng.choice(["T", 5]), rng.choice([4, 4, 3])]}],
            "Block": [{"repeat": rng.randint(1, 3)}, {"n": rng.choice([3, 4, None])}],
            "DefineWeights": [
                {"name": list(path), "index": None},
                {"name": None, "index": rng.randint(0, 4)},
                {"weights": rng.choice([{}, BIAS, {"bias": {"values": [1, 2, 3, 4]}}])},
            ],
        }.get(selected.type, [{"unknown": rng.choice([1, None])}])
        node_edits.set_params(transaction, name, rng.choice([*choices, {"use_bias": None}]))

    def wire_as_a_file_might():
        wire = Wire(rng.choice([other, other, *NAMES]), rng.choice([None, None, None, "part_1"]))
        transaction.put_node(wiring.replace_input_wire(selected, input_ref, wire))

    def replug():
        if wire := selected.get_wire(input_ref.port):
            wiring.disconnect_inputs(transaction, [InputRef(name, input_ref.port)])
            wiring.connect_wire(transaction, wire, InputRef(name, input_ref.port))

    edits = {
        add: 6,
        set_params: 6,
        wire_as_a_file_might: 1,
        replug: 1,
        lambda: wiring.connect_wire(transaction, Wire(other), input_ref): 8,
        lambda: wiring.disconnect_inputs(transaction, [input_ref]): 1,
        lambda: wiring.delete_nodes(transaction, {name, other}, rejoin=rng.random() < 0.8): 1,
        lambda: transaction.remove_node(name): 0.5,
        lambda: naming.rename_node(transaction, name, rng.choice(NAMES)): 2,
        lambda: node_edits.tie_weights(transaction, name, rng.choice([None, path, path])): 2,
        lambda: node_edits.change_type(transaction, name, rng.choice(TYPES)): 1,
        lambda: transaction.put_node(replace(selected, type=rng.choice(["Strange", "Block"]))): 0.3,
        lambda: node_edits.reorder_port(transaction, name, rng.choice([-1, 1])): 1,
        lambda: node_edits.move_nodes(transaction, [name], rng.randint(0, 99), 0): 1,
        lambda: node_edits.set_variables(transaction, {"width": rng.choice([3, 4]), "n": 4}): 0.5,
    }
    rng.choices(list(edits), list(edits.values()))[0]()


def snapshot_results(analysis):
    """Return the displayed state of each top-level node."""
    top = analysis.top
    return {
        name: (
            list(result.outputs),
            list(result.weights),
            result.blocked_by,
            top.costs.get_node_cost(name),
            top.weight_tying.ties.get(name),
            top.definitions.by_node.get(name),
            [
                (path, snapshot.message, snapshot.hint)
                for path, snapshot in iter_node_diagnostics(top, name)
            ],
            name in top.nodes_with_diagnostics,
        )
        for name, result in top.results.items()
    }


def check_incremental_update(analysis, edit, before):
    reanalysis = analyze_diagram(analysis.diagram.create_snapshot(), previous_analysis=analysis)
    changed = analysis.refresh(edit)
    fresh = analyze_diagram(analysis.diagram.create_snapshot())
    after = snapshot_results(fresh)
    assert snapshot_results(analysis) == snapshot_results(reanalysis) == after
    assert report.to_data(analysis) == report.to_data(fresh)
    assert collect_effective_definitions(analysis.top) == collect_effective_definitions(fresh.top)
    if changed is not None:
        assert {
            name for name in before | after if before.get(name) != after.get(name)
        } <= changed.get(analysis.top, set())
    return after


@pytest.mark.parametrize("seed", range(100))
def test_incremental_inference_matches_full_analysis_and_undo_restores_file(seed):
    rng, analysis, history = random.Random(seed), build_initial_model(), UndoHistory()
    diagram, state = analysis.diagram, snapshot_results(analysis)
    original = diagram_json.to_text(diagram)
    for _ in range(25):
        text, sample = diagram_json.to_text(diagram), rng.random()
        if sample < 0.15 and history.undo_stack:
            diagram.apply_edit(edit := history.undo())
        elif sample < 0.3 and history.redo_stack:
            diagram.apply_edit(edit := history.redo())
        elif sample > 0.93:
            for problem in analysis.list_problems()[:3]:
                find_verified_fixes(analysis, problem)
            assert (diagram_json.to_text(diagram), snapshot_results(analysis)) == (text, state)
            continue
        else:
            try:
                with Transaction(
                    diagram, rng.choice([None] * (1 + seed % 8) + ["Block", "Outer"])
                ) as transaction:
                    for _ in range(rng.choice([1, 1, 1, 3])):
                        apply_random_edit(rng, transaction)
            except EditError:
                assert diagram_json.to_text(diagram) == text
                continue
            history.record_edit(
                edit := transaction.build_edit(""), rng.choice([None, None, "typing"])
            )
        state = check_incremental_update(analysis, edit, state)
    while history.undo_stack:
        diagram.apply_edit(edit := history.undo())
        state = check_incremental_update(analysis, edit, state)
    assert diagram_json.to_text(diagram) == original
    assert not history.is_modified


@pytest.mark.parametrize("seed", range(30))
def test_edit_cost_estimate_does_not_modify_analysis(seed):
    rng, analysis = random.Random(seed), build_initial_model()
    diagram, state = analysis.diagram, snapshot_results(analysis)
    for _ in range(25):
        try:
            with Transaction(diagram, rng.choice([None, None, "Block", "Outer"])) as transaction:
                apply_random_edit(rng, transaction)
        except EditError:
            continue
        diagram.apply_edit((edit := transaction.build_edit("")).build_inverse())
        estimate_edit_cost(analysis, edit, limit=1000)
        assert snapshot_results(analysis) == state
        diagram.apply_edit(edit)
        analysis.refresh(edit)
        state = snapshot_results(analysis)
        assert state == snapshot_results(analyze_diagram(diagram.create_snapshot()))


def build_long_subnet_model():
    inside = [make_node(f"n{index}", "Dense", f"n{index - 1}", units=4) for index in range(1, 300)]
    subnets = {"Long": {"nodes": [make_input("n0", 4), *inside]}}
    return analyze_nodes(
        make_input("x", 4), make_node("long", "Long", {"n0": "x"}, repeat=3), subnets=subnets
    )


def test_subnet_edit_infers_only_affected_nodes():
    analysis = build_long_subnet_model()
    inside = analysis.get_graph_analysis(("long", 0))
    node_edits.set_params(
        transaction := Transaction(analysis.diagram, "Long"), "n7", {"use_bias": False}
    )
    assert analysis.refresh(transaction.build_edit("")) == {inside: {"n7"}, analysis.top: {"long"}}
    assert analysis.context.scheduled_count == 2
    assert analysis.top.costs.get_total().parameters == 3 * (299 * 20 - 4)


def test_analysis_is_freed_without_garbage_collection():
    with pause_garbage_collection():
        analysis = build_initial_model()
        snapshot_results(analysis)
        graph_analyses = [
            weakref.ref(b) for b in (analysis.top, *analysis.context.list_subnet_analyses())
        ]
        del analysis
        assert len(graph_analyses) > 2 and not any(
            graph_analysis() for graph_analysis in graph_analyses
        )
