"""Define Weights: its sources, diagnostics and quick fixes."""

import subprocess
import sys

import numpy as np
import pytest

import haibal_gui
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.editing import node_edits
from haibal_gui.fixes.quick_fixes import apply_quick_fix, find_verified_fixes
from haibal_gui.io import diagram_files
from haibal_gui.serialization.referenced_files import relocate_reference
from haibal_gui.weights.defaults import apply_defaults
from haibal_gui.weights.inspection import split_parts
from haibal_gui.weights.source_candidates import list_match_candidates, parse_pasted_values
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    list_messages,
    make_input,
    make_node,
)
from tests.support.weight_models import (
    analyze_in_directory,
    analyze_layer_with_block,
    build_node_chain,
    make_random_array,
    read_weight,
    save_arrays,
)

DENSE = ((4,), "Dense", {"units": 3})
TORCH_ATTENTION = {
    "in_proj_weight": (24, 8),
    "in_proj_bias": (24,),
    "out_proj.weight": (8, 8),
    "out_proj.bias": (8,),
}


def make_value_sources(**values):
    return {name: {"values": value} for name, value in values.items()}


def compute_output(analysis, x):
    outputs = haibal_gui.run(analysis.diagram, {"x": np.array(x, "f4")}).outputs
    return next(iter(outputs.values())).ravel().tolist()


def apply_first_fix(analysis):
    """Apply the first problem's first fix, and return that problem's message."""
    problem = analysis.list_problems()[0]
    message, quick_fix = problem.message, find_verified_fixes(analysis, problem)[0]
    apply_test_edit(analysis, apply_quick_fix, analysis, problem.path, quick_fix)
    assert not analysis.list_problems()
    return message


def list_candidates(analysis, file, name=None):
    block = analysis.locate(("define",)).result.config.values
    return list_match_candidates(file, analysis.locate(("it",)), block, name)


def test_pytorch_gru_gates_are_swapped():
    zeros = {name: {"constant": 0} for name in ("weight_hh_l0", "bias_ih_l0", "bias_hh_l0")}
    weights = make_value_sources(weight_ih_l0=[[2], [-1], [1]]) | zeros
    analysis = analyze_layer_with_block(
        None, (1, 1), "GRU", {"units": 1}, layout="pytorch", weights=weights
    )
    assert read_weight(analysis, "kernel").tolist() == [[-1, 2, 1]]
    assert compute_output(analysis, [[[1]]]) == pytest.approx([0.5568], abs=1e-4)


def test_lstm_columns_are_shown_by_gate():
    analysis = analyze_layer_with_block(None, (4, 3), "LSTM", {"units": 2})
    kernel, _, bias = analysis.locate(("it",)).result.weights
    assert read_weight(analysis, "bias").tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert split_parts(read_weight(analysis, "bias"), bias.parts)["forget"].tolist() == [1, 1]
    gates = split_parts(read_weight(analysis, "kernel"), kernel.parts)
    assert [(name, gate.shape) for name, gate in gates.items()] == [
        (name, (3, 2)) for name in ("input", "forget", "cell", "output")
    ]


def test_kernel_in_another_layout_is_transposed_and_never_reshaped():
    kernel = make_random_array(4, 2, 3, 3)
    params = {"filters": 4, "kernel_size": 3}
    analysis = analyze_layer_with_block(
        None, (8, 8, 2), "Conv2D", params, weights=make_value_sources(kernel=kernel.tolist())
    )
    with pytest.raises(DiagramError, match=r"\[3, 3, 2, 4\].*\[4, 2, 3, 3\]"):
        read_weight(analysis, "kernel")
    assert "This is PyTorch's layout" in apply_first_fix(analysis)
    assert read_weight(analysis, "kernel")[0, 2, 1, 3] == kernel[3, 1, 0, 2]


@pytest.mark.parametrize(("channels", "filters", "count"), [(2, 4, 1), (3, 3, 2), (3, 5, 0)])
def test_every_fitting_layout_is_offered(tmp_path, channels, filters, count):
    np.save(tmp_path / "k.npy", make_random_array(min(filters, 4), channels, 3, 3))
    params = {"filters": filters, "kernel_size": 3}
    kernels = set()
    for candidate in list_candidates(
        analyze_layer_with_block(tmp_path, (8, 8, channels), "Conv2D", params), tmp_path / "k.npy"
    ):
        analysis = analyze_layer_with_block(tmp_path, (8, 8, channels), "Conv2D", params)
        apply_test_edit(analysis, node_edits.set_params, "define", candidate.params)
        kernels.add(read_weight(analysis, "kernel").tobytes())
    assert len(kernels) == count


def test_dropped_checkpoint_offers_each_module_that_fits(tmp_path):
    arrays = {"a.weight": (3, 4), "a.bias": (3,), "b/kernel": (4, 3), "b/bias": (3,)}
    save_arrays(tmp_path / "w.npz", arrays | {"c.weight": (3, 5), "c.bias": (3,)})
    candidates = list_candidates(analyze_layer_with_block(tmp_path, *DENSE), tmp_path / "w.npz")
    assert {(r.params["layout"], r.params["prefix"]) for r in candidates} == {
        ("pytorch", "a."),
        ("keras", "b/"),
    }


def test_upper_layer_of_a_stack_can_be_chosen(tmp_path):
    names = [f"weight_{side}_l{level}" for level in (0, 1) for side in ("ih", "hh")]
    arrays = save_arrays(tmp_path / "w.npz", dict.fromkeys(names, (2, 2)))
    analysis = analyze_layer_with_block(
        tmp_path, (5, 2), "SimpleRNN", {"units": 2, "use_bias": False}
    )
    _, upper = list_candidates(analysis, tmp_path / "w.npz")
    apply_test_edit(analysis, node_edits.set_params, "define", upper.params)
    np.testing.assert_equal(read_weight(analysis, "kernel"), arrays["weight_ih_l1"].T)


def test_only_later_layers_of_a_stacked_rnn_require_form(tmp_path):
    names = [f"weight_{side}_l{level}" for level in (0, 1) for side in ("ih", "hh")]
    save_arrays(file := tmp_path / "w.npz", dict.fromkeys(names, (2, 2)))
    nodes = [make_input("x", 5, 2)]
    for name in "abcdef":
        before = nodes[-1]["name"] if name in "bdf" else "x"
        nodes.append(
            make_node(name, "SimpleRNN", before, units=2, use_bias=False, return_sequences=True)
        )
        nodes.append(
            make_node(
                f"set_{name}", "DefineWeights", name, name=name, layout="pytorch", file=str(file)
            )
        )
    assert [problem.node for problem in analyze_nodes(*nodes).list_errors()] == [
        "set_b",
        "set_d",
        "set_f",
    ]


def test_arrays_imply_key_dim(tmp_path):
    save_arrays(tmp_path / "w.npz", TORCH_ATTENTION)
    params = {"num_heads": 2, "key_dim": 8}
    analysis = analyze_layer_with_block(
        tmp_path, (5, 8), "MultiHeadAttention", params, layout="pytorch", file="w.npz"
    )
    assert "These arrays imply key_dim 4" in apply_first_fix(analysis)
    assert analysis.locate(("it",)).result.parameters == 288


def test_strided_same_is_an_error_and_its_fix_pads_both_sides():
    params = {"filters": 1, "kernel_size": 3, "strides": 2, "padding": "same"}
    block = {"layout": "pytorch", "weights": make_value_sources(weight=[[[1, 1, 1]]])}
    analysis, x = (
        analyze_layer_with_block(None, (4, 1), "Conv1D", params, **block),
        [[[1], [2], [3], [4]]],
    )
    assert analysis.list_problems()[0].severity == "error"
    as_drawn = analyze_layer_with_block(None, (4, 1), "Conv1D", params, **block)
    apply_defaults(as_drawn, "keras")
    assert compute_output(as_drawn, x) == [6, 7]
    apply_first_fix(analysis)
    assert compute_output(analysis, x) == [3, 9]
    assert not analyze_layer_with_block(None, (5, 1), "Conv1D", params, **block).list_problems()


def test_quick_fix_applies_inside_subnet():
    inside = [
        *build_node_chain((2,), ("norm", "LayerNormalization", {})),
        make_node(
            "d",
            "DefineWeights",
            "norm",
            name="norm",
            layout="pytorch",
            weights=make_value_sources(bias=[1, 2]),
        ),
    ]
    analysis = analyze_in_directory(
        None,
        make_input("x", 2),
        make_node("s", "S", {"x": "x"}, repeat=2),
        subnets={"S": {"nodes": inside}},
    )
    assert "epsilon" in apply_first_fix(analysis)
    assert analysis.locate(("s", 1, "norm")).result.config.values["epsilon"] == 1e-5


@pytest.mark.parametrize(("layout", "name", "expected"), [
    ("keras", "kernel", [0, 2, 1, 3]), ("pytorch", "weight", [0, 1, 2, 3]),
])  # fmt: skip
def test_flatten_reorders_only_pytorch_weights(layout, name, expected):
    weights = {name: {"values": np.eye(4).tolist()}}
    analysis = analyze_in_directory(
        None,
        *build_node_chain(
            (1, 2, 2),
            ("flat", "Flatten", {"pytorch_order": "channels_first"}),
            ("it", "Dense", {"units": 4}),
        ),
        make_node("define", "DefineWeights", "it", name="it", layout=layout, weights=weights),
    )
    assert (
        compute_output(analysis, np.arange(4).reshape(1, 2, 1, 2).transpose(0, 2, 3, 1)) == expected
    )


def test_four_weights_of_one_shape_bind_by_name():
    weights = make_value_sources(moving_variance=[4], beta=[1], moving_mean=[3], gamma=[2])
    analysis = analyze_layer_with_block(
        None, (1,), "BatchNormalization", {"epsilon": 0}, weights=weights
    )
    assert compute_output(analysis, [[5]]) == [3]


def test_unknown_target_name_defines_no_weights():
    block = make_node(
        "d", "DefineWeights", "head", name="dense_1", weights={"bias": {"constant": 1}}
    )
    analysis = analyze_in_directory(
        None, *build_node_chain((4,), ("head", "Dense", {"units": 3})), block
    )
    assert "Choose head" in list_messages(analysis)[0]
    assert "The weights of head" in WeightStore(analysis).collect_notes()[0]


def test_block_on_a_tied_head_defines_the_table():
    analysis = analyze_in_directory(
        None,
        *build_node_chain((5,), ("table", "Embedding", {"input_dim": 3, "output_dim": 2})),
        make_node("head", "Dense", "table", shares="table", units=3),
        make_node(
            "d",
            "DefineWeights",
            "head",
            name="head",
            weights=make_value_sources(kernel=[[1, 2, 3], [4, 5, 6]]),
        ),
    )
    assert read_weight(analysis, "embeddings", ("table",)).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert read_weight(analysis, "kernel", ("head",)).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "head (bias)" in WeightStore(analysis).collect_notes()[0]


def test_stale_values_are_flagged_and_kept():
    layers = [("pool", "MaxPooling2D", {}), ("flat", "Flatten", {}), ("it", "Dense", {"units": 3})]
    weights = make_value_sources(kernel=np.ones((32, 3)).tolist())
    block = make_node("d", "DefineWeights", "it", name="it", weights=weights)
    analysis = analyze_in_directory(None, *build_node_chain((8, 8, 2), *layers), block)
    apply_test_edit(analysis, node_edits.set_params, "pool", {"pool_size": 1})
    assert "kernel is [128, 3], but its values are [32, 3]" in list_messages(analysis)[0]
    assert analysis.diagram.nodes["d"].params["weights"] == weights


def test_single_source_overrides_the_file(tmp_path):
    arrays = save_arrays(tmp_path / "w.npz", {"p.weights": (4, 3)})
    block = {"layout": "haibal", "file": "w.npz", "prefix": "p."}
    assert (
        "has no p.biases" in list_messages(analyze_layer_with_block(tmp_path, *DENSE, **block))[0]
    )
    analysis = analyze_layer_with_block(
        tmp_path, *DENSE, **block, weights={"biases": {"constant": 2}}
    )
    np.testing.assert_equal(read_weight(analysis, "kernel"), arrays["p.weights"])
    assert read_weight(analysis, "bias").tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("params", "block", "expected_text"),
    [
        ({}, {"prefix": "fc."}, "This is PyTorch's layout"),
        ({}, {"prefix": "fc", "layout": "pytorch"}, "fits under fc. (PyTorch)"),
        ({"units": 5}, {"prefix": "fc.", "layout": "pytorch"}, "imply units 3"),
        ({"use_bias": False}, {"prefix": "fc.", "layout": "pytorch"}, "imply use_bias true"),
    ],
)
def test_file_that_does_not_fit_is_diagnosed(tmp_path, params, block, expected_text):
    arrays = save_arrays(tmp_path / "w.npz", {"fc.weight": (3, 4), "fc.bias": (3,)})
    analysis = analyze_layer_with_block(
        tmp_path, (4,), "Dense", {"units": 3} | params, file="w.npz", **block
    )
    assert expected_text in apply_first_fix(analysis)
    np.testing.assert_equal(read_weight(analysis, "kernel"), arrays["fc.weight"].T)


def test_half_of_a_summed_bias_is_an_error():
    block = {"layout": "pytorch", "weights": make_value_sources(bias_hh_l0=[5])}
    analysis = analyze_layer_with_block(None, (3, 1), "SimpleRNN", {"units": 1}, **block)
    assert "Without bias_ih_l0" in apply_first_fix(analysis)
    assert read_weight(analysis, "bias").tolist() == [5]


def test_missing_file_can_be_relocated_and_changes_are_detected(tmp_path):
    analysis = analyze_layer_with_block(tmp_path, *DENSE, file="gone.npz")
    (problem,) = analysis.list_errors()
    assert (problem.node, problem.diagnostic.file) == ("define", "gone.npz")
    save_arrays(tmp_path / "w.npz", {"kernel": (4, 3), "bias": (3,)})
    apply_test_edit(analysis, relocate_reference, "gone.npz", tmp_path / "w.npz")
    assert not analysis.list_problems()
    save_arrays(tmp_path / "w.npz", {"kernel": (2, 6), "bias": (3,)})
    with pytest.raises(DiagramError, match=r"w\.npz has changed"):
        read_weight(analysis, "kernel")
    analysis.restart()
    assert "[2, 6]" in analysis.list_errors()[0].message
    assert analysis.list_errors()[0].diagnostic.file == "w.npz"


@pytest.mark.parametrize(
    "weight_source",
    [3, {}, {"constant": 1e39}, {"values": [1, [2], 3]}, {"initializer": "orthogonal"},
     {"initializer": ["ones"]}, {"file": 3}, {"file": ""}, {"file": "a\0"},
     {"file": ".", "key": "k"}],
)  # fmt: skip
def test_malformed_source_is_a_problem_on_the_block(tmp_path, weight_source):
    (problem,) = analyze_layer_with_block(
        tmp_path, *DENSE, weights={"bias": weight_source}
    ).list_errors()
    assert str(problem).startswith("define: bias: ")


def test_layout_validation_does_not_import_numpy(tmp_path):
    analysis = analyze_layer_with_block(
        tmp_path, *DENSE, layout="pytorch", weights=make_value_sources(bias=[1, 2])
    )
    diagram_files.write_diagram_file(analysis.diagram, tmp_path / "d.haibal.json")
    code = (
        "import sys, haibal_gui as h; print(h.resolve(h.load(sys.argv[1])).problems()); "
        "assert 'numpy' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "d.haibal.json"])
    assert b"bias is [3]" in output


@pytest.mark.parametrize(
    "text",
    ["[[1.5, -2], [3, 4]]", "((1.5, -2), (3, 4))", "[[ 1.5 -2. ]\n [ 3.   4. ]]",
     "array([[1.5, -2.],\n [3., 4.]], dtype=float32)", "1.5\t-2\r\n3\t4\r\n", "1,5\t-2\n3\t4",
     "\ufeff1,5;-2\n\n3;4", "tensor([[1.5, -2], [3, 4]], requires_grad=True)"],
)  # fmt: skip
def test_pasted_values_are_parsed(text):
    assert parse_pasted_values(text, (2, 2)) == {"values": [[1.5, -2], [3, 4]]}


@pytest.mark.parametrize(
    "text", ["", "[1, 2", "[[1], [2, 3]]", "[1, ..., 3]", "[len('a')]", "[True]"]
)
def test_invalid_pasted_text_is_rejected(text):
    with pytest.raises(EditError):
        parse_pasted_values(text, (2,))
