"""Quick fixes: which are offered, that they work, and that verification has no side effects."""

import pytest

from haibal_gui.backends import report
from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing import node_edits
from haibal_gui.fixes.quick_fixes import apply_quick_fix, find_verified_fixes
from haibal_gui.io import diagram_files
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    list_messages,
    make_input,
    make_node,
)

CASES = {
    "flatten or pool": (
        [make_input("x", 4, 4, 2), make_node("repeat", "RepeatVector", "x", n=3)],
        ["Insert Flatten", "Insert GlobalAveragePooling2D"],
    ),
    "reshape": (
        [make_input("x", 28, 28), make_node("conv", "Conv2D", "x", filters=2, kernel_size=3)],
        ["Insert Reshape to [28, 28, 1]", "Replace with Conv1D"],
    ),
    "no time axis": (
        [
            make_input("x", 20),
            make_node(
                "a", "MultiHeadAttention", {"query": "x", "value": "x"}, num_heads=2, key_dim=2
            ),
        ],
        ["Insert Reshape to [20, 1]"],
    ),
    "project a branch": (
        [
            make_input("x", "T", 8),
            make_node("wide", "Dense", "x", units=6),
            make_node("add", "Add", ["x", "wide"]),
        ],
        [
            "Set units of wide to 8",
            "Project [batch, T, 8] to [batch, T, 6] with Dense",
            "Project [batch, T, 6] to [batch, T, 8] with Dense",
            "Set shape of x to [batch, T, 6]",
        ],
    ),
    "project a strided branch": (
        [
            make_input("x", "H", "W", 4),
            make_node("conv", "Conv2D", "x", filters=8, kernel_size=3, strides=2, padding="same"),
            make_node("add", "Add", ["x", "conv"]),
        ],
        ["Project [batch, H, W, 4] to [batch, (H + 1) // 2, (W + 1) // 2, 8] with Conv2D"],
    ),
    "same padding": (
        [make_input("x", 3, 3, 1), make_node("conv", "Conv2D", "x", filters=2, kernel_size=5)],
        ["Use same padding", "Set shape of x to [batch, 5, 5, 1]"],
    ),
    "the cause is far upstream": (
        [
            make_input("x", 7, 7, 1),
            make_node("pool", "MaxPooling2D", "x"),
            make_node("up", "UpSampling2D", "pool"),
            make_node("join", "Concatenate", ["up", "x"]),
        ],
        ["Set shape of x to [batch, 6, 6, 1]", "Set shape of x to [batch, 8, 8, 1]"],
    ),
    "nearest layer name": (
        [
            make_input("x", 4),
            make_node("encoder", "Dense", "x", units=3),
            make_node("head", "Dense", "encoder", units=3),
            make_node("define", "DefineWeights", "head", name="encodr"),
        ],
        ["Select encoder"],
    ),
    "nearest owner": (
        [
            make_input("x", 4),
            make_node("left", "Dense", "x", units=3),
            make_node("right", "Dense", "x", units=3, shares="lefft"),
        ],
        ["Share the weights of left", "Untie the weights of right"],
    ),
    "the owner's parameters": (
        [
            make_input("x", 4),
            make_node("left", "Dense", "x", units=3),
            make_node("right", "Dense", "x", units=5, shares="left"),
        ],
        ["Untie the weights of right", "Copy the parameters of left"],
    ),
    "nearest type": (
        [make_input("x", 4), make_node("head", "Dens", "x", units=3)],
        ["Change the type to Dense"],
    ),
    "nearest parameter": (
        [make_input("x", 4), make_node("head", "Dense", "x", units=3, activaton="relu")],
        ["Rename activaton to activation", "Remove activaton"],
    ),
}


def list_offered_fixes(analysis):
    return find_verified_fixes(analysis, analysis.list_problems()[0])


@pytest.mark.parametrize("case", CASES)
def test_offered_fix_solves_problem_in_one_undo_step(case):
    nodes, labels = CASES[case]
    analysis = analyze_nodes(*nodes)
    before = diagram_json.to_text(analysis.diagram), report.to_data(analysis)
    path, quick_fixes = analysis.list_problems()[0].path, list_offered_fixes(analysis)
    assert [quick_fix.label for quick_fix in quick_fixes] == labels
    for quick_fix in quick_fixes:
        assert (diagram_json.to_text(analysis.diagram), report.to_data(analysis)) == before
        edit = apply_test_edit(analysis, apply_quick_fix, analysis, path, quick_fix)
        assert list_messages(analysis) == []
        analysis.diagram.apply_edit(edit.build_inverse())
        analysis.refresh(edit.build_inverse())


def test_fix_that_breaks_another_node_is_not_offered():
    analysis = analyze_nodes(
        *CASES["same padding"][0], make_node("flat", "Reshape", "x", target_shape=[9])
    )
    assert [quick_fix.label for quick_fix in list_offered_fixes(analysis)] == ["Use same padding"]


def test_suggested_input_size_is_valid_for_whole_model():
    # 99 would fix the innermost skip connection, and fail at the next.
    analysis = analyze_diagram(
        diagram_files.read_diagram_file(RESOURCES / "examples" / "unet.haibal.json")
    )
    apply_test_edit(
        analysis, node_edits.set_variables, analysis.diagram.metadata.variables | {"size": 100}
    )
    (entry,) = analysis.diagram.get_graph().find_by_type("Input")
    smaller, larger = list_offered_fixes(analysis)
    assert (smaller.label, larger.label) == ("Set size to 96", "Set size to 104")
    edit = apply_test_edit(
        analysis, apply_quick_fix, analysis, analysis.list_problems()[0].path, larger
    )
    assert list_messages(analysis) == [] and analysis.diagram.nodes[entry.name] == entry
    analysis.diagram.apply_edit(edit.build_inverse())
    analysis.refresh(edit.build_inverse())
    apply_test_edit(analysis, node_edits.set_params, entry.name, {"shape": ["batch", 100, 100, 3]})
    assert [quick_fix.params["shape"][1:3] for quick_fix in list_offered_fixes(analysis)] == [
        [96, 96],
        [104, 104],
    ]


def test_subnet_width_mismatch_is_fixed_on_instance():
    analysis = analyze_diagram(
        diagram_files.read_diagram_file(RESOURCES / "examples" / "minilm.haibal.json")
    )
    apply_test_edit(analysis, node_edits.set_params, "encoder", {"width": 96})
    problem, quick_fix = analysis.list_errors()[0], list_offered_fixes(analysis)[0]
    assert quick_fix.label == "Set width of encoder to 384"
    apply_test_edit(analysis, apply_quick_fix, analysis, problem.path, quick_fix)
    assert analysis.top.costs.get_total().parameters == 22_565_376
