"""Extraction and inlining change a diagram's structure and preserve its model."""

import random
from contextlib import suppress

import pytest

from haibal_gui.core.errors import EditError
from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing import fragments, node_edits, placement, substitution, wiring
from haibal_gui.editing import subnets as subnet_edits
from haibal_gui.io import diagram_files
from haibal_gui.model import naming
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import InputRef, Wire
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_node_boxes,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)

EXAMPLES = sorted((RESOURCES / "examples").glob("*.haibal.json"))
VALID_EXAMPLES = [path for path in EXAMPLES if not path.name.startswith("broken")]


def apply_extraction(analysis, selection, name="Block"):
    apply_test_edit(analysis, subnet_edits.extract_subnet, analysis.top, selection, name)


def apply_inlining(analysis, name):
    apply_test_edit(analysis, subnet_edits.inline_subnet, analysis.top, name)


def summarize_model(analysis):
    top = analysis.top
    shapes = [str(top.results[end.name].outputs[0]) for end in find_model_outputs(top.graph)]
    return shapes, top.costs.get_total(), [str(problem) for problem in analysis.list_errors()]


@pytest.mark.parametrize("path", VALID_EXAMPLES, ids=lambda path: path.name)
def test_random_extraction_and_inlining_preserve_shapes_and_costs(path):
    rng, analysis = random.Random(path.name), analyze_diagram(diagram_files.read_diagram_file(path))
    expected, edit_count = summarize_model(analysis), 0
    for step in range(30):
        node_names = [each.name for each in analysis.top.graph.list_in_topological_order()]
        start = rng.randrange(len(node_names))
        with suppress(EditError):
            if analysis.top.instances and rng.random() < 0.5:
                apply_inlining(analysis, rng.choice(sorted(analysis.top.instances)))
            else:
                apply_extraction(
                    analysis, node_names[start : start + rng.randint(1, 6)], f"Block{step}"
                )
            edit_count += 1
        assert summarize_model(analysis) == expected, step
    assert edit_count > 10


def test_ports_parameters_and_paths_of_a_new_subnet():
    analysis = analyze_nodes(
        make_input("x", 3, 4),
        make_node("a", "LSTM", "x", units="n", return_state=True),
        make_node("b", "Dense", "a", units=2),
        make_node("c", "Dense", {"input": {"node": "a", "output": "state_c"}}, units=5),
        make_node("d", "DefineWeights", "c", name="a"),
        variables={"n": 6},
    )
    apply_extraction(analysis, ["x", "a"])
    nodes = analysis.diagram.nodes
    assert (list(nodes["block"].inputs), nodes["block"].params) == (["input"], {"n": "n"})
    assert nodes["c"].get_wire("input") == Wire("block", "state_c")
    assert (nodes["d"].params["name"], list_messages(analysis)) == (["block", "a"], [])
    apply_inlining(analysis, "block")
    assert (nodes["d"].params["name"], nodes["c"].get_wire("input")) == ("a", Wire("a", "state_c"))


@pytest.mark.parametrize(
    ("selection", "name", "reason"),
    [
        ("ad", "Block", "lies between"),
        ("c", "Block", "c refers to b"),
        ("x", "Block", "Select the layers"),
        ("a", "Dense", "already a layer"),
    ],
)
def test_invalid_extraction_is_rejected(selection, name, reason):
    layers = make_node("a", "Dense", "x", units=4), make_node("b", "Dense", "a", units=4)
    more = make_node("c", "Dense", "b", shares="b", units=4), make_node("d", "Flatten", "c")
    analysis = analyze_nodes(make_input("x", 4), *layers, *more)
    with pytest.raises(EditError, match=reason):
        apply_extraction(analysis, selection, name)


def test_inlining_substitutes_parameters_and_keeps_weights_tied():
    inner_nodes = [
        make_input("input", 4),
        make_node("inner", "Dense", "input", units="hidden // 2"),
    ]
    subnets = {"Part": {"params": {"w": 1, "hidden": "2 * w"}, "nodes": inner_nodes}}
    first = make_node("a", "Part", "x", w="n + 1", repeat=2)
    second = make_node("b", "Part", "a", shares="a", w="n + 1", repeat=2)
    analysis = analyze_nodes(make_input("x", 4), first, second, subnets=subnets, variables={"n": 3})
    with pytest.raises(EditError, match="b shares the weights of a"):
        apply_inlining(analysis, "a")
    for name in "ba":
        apply_inlining(analysis, name)
        assert (analysis.top.costs.get_total().parameters, list_messages(analysis)) == (40, [])
    assert get_output_shape(analysis, "inner_1") == "[batch, 4]"


def build_nested_analysis():
    """Return a diagram whose subnet has two implicit outputs, `left` and `right`."""
    inner_nodes = [
        make_input("input", 4),
        make_node("stem", "Dense", "input", units="width"),
        make_node("left", "Dense", "stem", units=2),
        make_node("hidden", "Dense", "stem", units=7),
        make_node("right", "Dense", "hidden", units=3),
    ]
    return analyze_nodes(
        make_input("x", 4),
        make_node("pair", "Pair", "x", width=5),
        make_node("first", "Output", "pair"),
        make_node("second", "Output", {"input": {"node": "pair", "output": "right"}}),
        subnets={"Pair": {"params": {"width": 1}, "nodes": inner_nodes}},
    )


@pytest.mark.parametrize("seed", range(20))
def test_extraction_and_inlining_at_any_depth_preserve_the_model_and_assign_no_positions(seed):
    rng, analysis, edit_count = random.Random(seed), build_nested_analysis(), 0
    for step in range(12):
        path = ("pair",)
        while (
            graph_analysis := analysis.get_graph_analysis(path)
        ).instances and rng.random() < 0.4:
            path += (rng.choice(sorted(graph_analysis.instances)),)
        if graph_analysis.instances and rng.random() < 0.4:
            arguments = (
                subnet_edits.inline_subnet,
                graph_analysis,
                rng.choice(sorted(graph_analysis.instances)),
            )
        else:
            selection = rng.sample(sorted(graph_analysis.graph.nodes), rng.randint(1, 2))
            arguments = subnet_edits.extract_subnet, graph_analysis, selection, f"Block{step}"
        with suppress(EditError):
            apply_test_edit(analysis, *arguments, graph_id=graph_analysis.graph_id)
            edit_count += 1
        assert list_messages(analysis) == []
        assert [get_output_shape(analysis, n) for n in ("first", "second")] == [
            "[batch, 2]",
            "[batch, 3]",
        ]
        assert analysis.top.costs.get_total().parameters == 25 + 12 + 42 + 24
    assert edit_count >= 3
    assert not any(each.position for _, each in analysis.diagram.iter_all_nodes())


def test_inlining_refuses_to_capture_a_variable():
    inner_nodes = [make_input("input", 4), make_node("dense", "Dense", "input", units="n")]
    outer_nodes = [make_input("input", 4), make_node("inner", "Inner", "input")]
    subnets = {"Inner": {"nodes": inner_nodes}, "Outer": {"params": {"n": 9}, "nodes": outer_nodes}}
    nodes = make_input("x", 4), make_node("outer", "Outer", "x")
    analysis = analyze_nodes(*nodes, subnets=subnets, variables={"n": 2})
    with pytest.raises(EditError, match='parameter "n" of Outer would shadow'):
        apply_test_edit(
            analysis,
            subnet_edits.inline_subnet,
            analysis.get_graph_analysis(("outer",)),
            "inner",
            graph_id="Outer",
        )
    apply_test_edit(analysis, node_edits.set_params, "outer", {"n": "n"})
    apply_test_edit(
        analysis,
        subnet_edits.inline_subnet,
        analysis.get_graph_analysis(("outer",)),
        "inner",
        graph_id="Outer",
    )
    assert get_output_shape(analysis, "outer") == "[batch, 2]"


def test_subnet_is_renamed_everywhere_and_removed_only_when_unused():
    analysis = analyze_nodes(make_input("x", 4), make_node("a", "Dense", "x", units=2))
    apply_extraction(analysis, "a")
    apply_test_edit(analysis, subnet_edits.rename_subnet, "Block", "Head")
    assert (analysis.diagram.nodes["block"].type, get_output_shape(analysis, "block")) == (
        "Head",
        "[batch, 2]",
    )
    with pytest.raises(EditError, match="block still uses Head"):
        apply_test_edit(analysis, subnet_edits.remove_subnet, "Head")
    apply_inlining(analysis, "block")
    apply_test_edit(analysis, subnet_edits.remove_subnet, "Head")
    assert not analysis.diagram.metadata.subnets


def apply_random_edit(rng, analysis):
    diagram = analysis.diagram
    subnet_path = rng.choice([(), (), *((name,) for name in sorted(analysis.top.instances))])
    graph_analysis, new_name = analysis.get_graph_analysis(subnet_path), f"w{rng.randrange(9)}"
    node_names = sorted(graph_analysis.graph.nodes) or ["none"]
    first_name, second_name = rng.choice(node_names), rng.choice(node_names)
    selection = rng.sample(
        sorted(graph_analysis.graph.nodes), min(3, len(graph_analysis.graph.nodes))
    )
    type_name = rng.choice(["Dense", "Add", "LSTM", "Input", "Output", *diagram.metadata.subnets])
    variables = (
        diagram.metadata.subnets[graph_analysis.graph_id].params
        if subnet_path
        else diagram.metadata.variables
    )
    edits = [
        (node_edits.add_node, type_name, None, (0, 0)),
        (node_edits.set_params, first_name, {"units": rng.choice([1, new_name, None])}),
        (node_edits.change_type, first_name, type_name),
        (node_edits.move_nodes, [first_name], rng.randrange(999), 0),
        (node_edits.tie_weights, first_name, (second_name,)),
        (node_edits.set_variables, variables | {new_name: 4}),
        (substitution.rename_variable, rng.choice([*variables, new_name]), new_name),
        (naming.rename_node, first_name, new_name),
        (
            wiring.connect_wire,
            Wire(first_name),
            InputRef(second_name, rng.choice(["input", "inputs"])),
        ),
        (wiring.delete_nodes, selection[:1], rng.random() < 0.5),
        (
            fragments.paste_fragment,
            fragments.extract_fragment(diagram, graph_analysis.graph_id, selection),
            (16, 16),
        ),
        (placement.align_nodes, get_node_boxes(graph_analysis, selection), 0, 0.5),
        (subnet_edits.extract_subnet, graph_analysis, selection, new_name),
        (
            subnet_edits.inline_subnet,
            graph_analysis,
            rng.choice(sorted(graph_analysis.instances) or [first_name]),
        ),
        (subnet_edits.rename_subnet, graph_analysis.graph_id or new_name, new_name),
        (subnet_edits.remove_subnet, rng.choice([*diagram.metadata.subnets, new_name])),
    ]
    return apply_test_edit(analysis, *rng.choice(edits), graph_id=graph_analysis.graph_id)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_undoing_random_edits_restores_identical_file(path, tmp_path):
    rng, analysis = random.Random(path.name), analyze_diagram(diagram_files.read_diagram_file(path))
    edits = []
    for _ in range(300):
        with suppress(EditError):
            edits.append(apply_random_edit(rng, analysis))
    final_text = diagram_json.to_text(analysis.diagram)
    assert (
        len(edits) > 150
        and diagram_json.to_text(diagram_files.parse_diagram(final_text, "walk")) == final_text
    )
    for edit in reversed(edits):
        analysis.diagram.apply_edit(edit.build_inverse())
    diagram_files.write_diagram_file(analysis.diagram, tmp_path / path.name)
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def list_model_output_shapes(analysis):
    ends = find_model_outputs(analysis.top.graph)
    return [str(tensor) for end in ends for tensor in analysis.top.results[end.name].outputs]


@pytest.mark.parametrize(
    "selection",
    [["stem", "left"], ["lstm"], ["stem", "lstm"], ["left", "right"], ["stem", "left", "right"]],
    ids="+".join,
)
def test_extraction_and_inlining_preserve_implicit_model_outputs(selection):
    analysis = analyze_nodes(
        make_input("x", 6, 4),
        make_node("stem", "Dense", "x", units=5),
        make_node("left", "Dense", "stem", units=2),
        make_node("lstm", "LSTM", "stem", units=7, return_state=True),
        make_node("right", "Dense", "stem", units=3),
    )
    expected = ["[batch, 6, 2]", *["[batch, 7]"] * 3, "[batch, 6, 3]"]
    assert list_model_output_shapes(analysis) == expected
    apply_extraction(analysis, selection)
    assert list_model_output_shapes(analysis) == expected
    apply_inlining(analysis, "block")
    assert list_model_output_shapes(analysis) == expected


def test_inlining_preserves_a_model_output_that_is_also_consumed_inside_the_subnet():
    inner_nodes = [make_input("input", 4), make_node("stem", "Dense", "input", units=5)]
    inner_nodes += [make_node("head", "Dense", "stem", units=2)]
    inner_nodes += [make_node("features", "Output", "stem"), make_node("logits", "Output", "head")]
    subnets = {"Part": {"nodes": inner_nodes}}
    analysis = analyze_nodes(make_input("x", 4), make_node("part", "Part", "x"), subnets=subnets)
    apply_inlining(analysis, "part")
    assert list_model_output_shapes(analysis) == ["[batch, 5]", "[batch, 2]"]


def test_extraction_adds_no_output_nodes_when_the_implicit_outputs_are_unchanged():
    analysis = analyze_nodes(
        make_input("x", 6, 4), make_node("lstm", "LSTM", "x", units=7, return_state=True)
    )
    apply_extraction(analysis, ["lstm"])
    assert list(analysis.diagram.nodes) == ["x", "block"]
