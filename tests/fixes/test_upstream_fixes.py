"""Quick fixes correct the cause of a shape error, and keep the meaning of every axis."""

import re

import pytest

from haibal_gui.fixes.quick_fixes import apply_quick_fix, find_verified_fixes
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.spatial import find_variant
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)


def wrap_layer(type_name, **params):
    return {"type": type_name, "params": params}


def get_labels(analysis):
    return [
        quick_fix.label for quick_fix in find_verified_fixes(analysis, analysis.list_problems()[0])
    ]


def get_message(analysis):
    return analysis.list_problems()[0].message


def apply_first_fix(analysis):
    problem = analysis.list_problems()[0]
    apply_test_edit(
        analysis, apply_quick_fix, analysis, problem.path, find_verified_fixes(analysis, problem)[0]
    )
    assert list_messages(analysis) == []


@pytest.mark.parametrize(
    ("type_name", "params", "width"),
    [
        ("LSTM", {"units": 5}, 5),
        ("GRU", {"units": 5, "return_state": True}, 5),
        ("SimpleRNN", {"units": 5}, 5),
        ("Bidirectional", {"layer": wrap_layer("GRU", units=5)}, 10),
        (
            "Bidirectional",
            {
                "layer": wrap_layer("GRU", units=5),
                "backward_layer": wrap_layer("LSTM", units=2, go_backwards=True),
            },
            7,
        ),
    ],
)
@pytest.mark.parametrize(
    "consumer",
    [
        make_node("second", "LSTM", "norm", units=4),
        make_node("second", "Bidirectional", "norm", layer=wrap_layer("LSTM", units=4)),
        make_node("second", "TimeDistributed", "norm", layer=wrap_layer("Dense", units=4)),
        make_node("second", "Conv1D", "norm", filters=4, kernel_size=3),
        make_node(
            "second",
            "MultiHeadAttention",
            {"query": "norm", "value": "norm"},
            num_heads=1,
            key_dim=2,
        ),
    ],
    ids=lambda consumer: consumer["type"],
)
def test_missing_time_axis_is_traced_to_return_sequences(type_name, params, width, consumer):
    analysis = analyze_nodes(
        make_input("x", 7, 3),
        make_node("first", type_name, "x", **params),
        make_node("dropout", "Dropout", "first", rate=0.1),
        make_node("norm", "LayerNormalization", "dropout"),
        consumer,
    )
    assert get_message(analysis).endswith("return_sequences=false on first. Set it to true.")
    assert get_labels(analysis) == ["Set return_sequences of first to true"]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "first") == f"[batch, 7, {width}]"


def test_stacked_conv_lstm_is_not_replaced_with_a_lower_rank():
    analysis = analyze_nodes(
        make_input("x", 7, 8, 8, 3),
        make_node("first", "ConvLSTM2D", "x", filters=5, kernel_size=3),
        make_node("second", "ConvLSTM2D", "first", filters=4, kernel_size=3),
    )
    assert get_labels(analysis) == ["Set return_sequences of first to true"]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "second") == "[batch, 4, 4, 4]"


def test_return_sequences_is_set_on_every_merged_branch():
    analysis = analyze_nodes(
        make_input("x", 7, 3),
        make_node("left", "LSTM", "x", units=5),
        make_node("right", "GRU", "x", units=2),
        make_node("join", "Concatenate", ["left", "right"]),
        make_node("second", "LSTM", "join", units=4),
    )
    assert get_labels(analysis) == ["Set return_sequences of left and right to true"]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "join") == "[batch, 7, 7]"


def test_surplus_time_axis_is_traced_to_return_sequences():
    analysis = analyze_nodes(
        make_input("x", 7, 3),
        make_node("encoder", "LSTM", "x", units=5, return_sequences=True),
        make_node("repeat", "RepeatVector", "encoder", n=7),
    )
    assert get_labels(analysis)[0] == "Set return_sequences of encoder to false"


@pytest.mark.parametrize(
    ("inner_params", "expected_label"),
    [
        ({}, "Set return_sequences of first/lstm to true"),
        ({"return_sequences": "sequences"}, "Set sequences of first to true"),
    ],
)
def test_cause_is_traced_out_of_one_subnet_and_into_another(inner_params, expected_label):
    subnets = {
        "Encoder": {
            "params": {"sequences": False},
            "nodes": [
                make_input("input", 7, 3),
                make_node("lstm", "LSTM", "input", units=5, **inner_params),
            ],
        },
        "Decoder": {
            "nodes": [make_input("input", 7, 5), make_node("gru", "GRU", "input", units=4)]
        },
    }
    analysis = analyze_nodes(
        make_input("x", 7, 3),
        make_node("first", "Encoder", "x"),
        make_node("second", "Decoder", "first"),
        subnets=subnets,
    )
    assert "return_sequences=false on first/lstm" in get_message(analysis)
    assert get_labels(analysis) == [expected_label]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "second") == "[batch, 4]"


def test_global_pooling_of_the_wrong_rank_is_replaced():
    analysis = analyze_nodes(
        make_input("x", 128, 32), make_node("pool", "GlobalAveragePooling2D", "x")
    )
    assert get_message(analysis).endswith("Use GlobalAveragePooling1D for 3 axes.")
    assert get_labels(analysis) == ["Replace with GlobalAveragePooling1D"]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "pool") == "[batch, 32]"


VARIANT_PAIRS = [
    (name, other, rank)
    for name in LAYER_REGISTRY
    for rank in (1, 2, 3)
    if (other := re.sub(r"\dD", f"{rank}D", name)) != name and other in LAYER_REGISTRY
]


@pytest.mark.parametrize(("type_name", "expected_type", "rank"), VARIANT_PAIRS)
def test_every_layer_is_replaced_with_its_variant(type_name, expected_type, rank):
    assert find_variant(LAYER_REGISTRY[type_name], rank) is LAYER_REGISTRY[expected_type]
    sizes = [5] * ("LSTM" in type_name) + [12] * rank + [3]
    params = LAYER_REGISTRY[type_name].get_initial_params()
    analysis = analyze_nodes(make_input("x", *sizes), make_node("layer", type_name, "x", **params))
    assert get_labels(analysis) == [f"Replace with {expected_type}"]


def test_variant_keeps_per_axis_parameters_or_is_not_offered():
    def analyse_conv(kernel_size):
        conv = make_node("conv", "Conv2D", "x", filters=4, kernel_size=kernel_size, strides=[2, 2])
        return analyze_nodes(make_input("x", 21, 3), conv)

    apply_first_fix(analysis := analyse_conv([5, 5]))
    assert get_output_shape(analysis, "conv") == "[batch, 9, 4]"
    assert get_labels(analysis := analyse_conv([3, 5])) == []
    assert "Use Conv1D" in get_message(analysis)


def test_wrapped_layer_is_replaced_with_its_variant():
    pooling = wrap_layer("GlobalMaxPooling2D")
    analysis = analyze_nodes(
        make_input("x", 5, 16, 3), make_node("pool", "TimeDistributed", "x", layer=pooling)
    )
    assert get_labels(analysis) == ["Replace with TimeDistributed(GlobalMaxPooling1D)"]
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "pool") == "[batch, 5, 3]"


LSTM = make_node("last", "LSTM", "middle", units=4)
CONV = make_node("last", "Conv2D", "middle", filters=2, kernel_size=3)
RESHAPE_CASES = {
    "features are not time": (
        [make_input("x", 6), make_node("middle", "Dense", "x", units=5), LSTM],
        [],
    ),
    "token ids are not a series": ([make_input("middle", 6, dtype="int32"), LSTM], []),
    "height is not time": (
        [make_input("x", 8, 8, 3), make_node("middle", "MaxPooling2D", "x"), LSTM],
        [],
    ),
    "channels are not width": (
        [make_input("x", 16, 8), make_node("middle", "MaxPooling1D", "x"), CONV],
        ["Replace with Conv1D"],
    ),
    "pooling would keep one channel": (
        [make_input("x", 32, 32), make_node("last", "GlobalAveragePooling2D", "x")],
        ["Replace with GlobalAveragePooling1D"],
    ),
    "univariate series": ([make_input("middle", 6), LSTM], ["Insert Reshape to [6, 1]"]),
    "single-channel image, channels first": (
        [
            make_input("x", 8, 8),
            make_node("middle", "Rescaling", "x", scale=0.5),
            make_node(
                "last", "Conv2D", "middle", filters=2, kernel_size=3, data_format="channels_first"
            ),
        ],
        ["Insert Reshape to [1, 8, 8]", "Replace with Conv1D"],
    ),
    "video frames": (
        [
            make_input("x", 5, 8, 8, 3),
            make_node("middle", "TimeDistributed", "x", layer=wrap_layer("MaxPooling2D")),
            LSTM,
        ],
        ["Insert Reshape to [5, 48]"],
    ),
    "one value for each step": (
        [
            make_input("x", 6, 4),
            make_input("y", 6, dtype="int32"),
            make_node("last", "Multiply", ["x", "y"]),
        ],
        ["Insert Reshape to [6, 1]"],
    ),
}


@pytest.mark.parametrize("case", RESHAPE_CASES)
def test_reshape_is_offered_only_if_axes_keep_their_meaning(case):
    nodes, expected_labels = RESHAPE_CASES[case]
    labels = get_labels(analyze_nodes(*nodes))
    assert [label for label in labels if re.search("Reshape|Replace", label)] == expected_labels


def test_message_names_the_layer_that_removed_the_axes():
    analysis = analyze_nodes(make_input("x", 7, 3), make_node("middle", "Flatten", "x"), LSTM)
    assert "middle turns [batch, 7, 3] into [batch, 21]. Remove middle" in get_message(analysis)
    assert get_labels(analysis) == []


@pytest.mark.parametrize("length", [512, "T"])
@pytest.mark.parametrize("merge_type", ["Add", "Concatenate"])
@pytest.mark.parametrize(
    ("type_name", "params"),
    [
        ("Conv1D", {"filters": 32, "kernel_size": 3}),
        ("Conv1D", {"filters": 32, "kernel_size": 3, "dilation_rate": 4}),
        ("SeparableConv1D", {"filters": 32, "kernel_size": 5}),
        ("DepthwiseConv1D", {"kernel_size": 3}),
        ("Conv1DTranspose", {"filters": 32, "kernel_size": 3}),
        ("AveragePooling1D", {"pool_size": 3, "strides": 1}),
    ],
)
def test_branch_that_changes_length_gets_same_padding(type_name, params, merge_type, length):
    analysis = analyze_nodes(
        make_input("x", length, 32),
        make_node("window", type_name, "x", **params),
        make_node("norm", "BatchNormalization", "window"),
        make_node("merge", merge_type, ["x", "norm"]),
    )
    assert get_message(analysis).endswith('Set padding to "same" on window to keep the size.')
    assert get_labels(analysis)[0] == "Set padding of window to same"
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "window") == f"[batch, {length}, 32]"


def test_padding_is_set_on_the_whole_branch_and_not_before_it():
    analysis = analyze_nodes(
        make_input("x", 16, 16, 3),
        make_node("stem", "Conv2D", "x", filters=8, kernel_size=3),
        make_node("first", "Conv2D", "stem", filters=8, kernel_size=3),
        make_node("pointwise", "Conv2D", "first", filters=8, kernel_size=1),
        make_node("second", "Conv2D", "pointwise", filters=8, kernel_size=3),
        make_node("add", "Add", ["stem", "second"]),
    )
    assert get_labels(analysis)[0] == "Set padding of first and second to same"
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "add") == "[batch, 14, 14, 8]"


def test_strided_branch_gets_same_padding():
    analysis = analyze_nodes(
        make_input("x", 16, 4),
        make_node("conv", "Conv1D", "x", filters=8, kernel_size=3, strides=2),
        make_node("shortcut", "Conv1D", "x", filters=8, kernel_size=1, strides=2),
        make_node("add", "Add", ["shortcut", "conv"]),
    )
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "add") == "[batch, 8, 8]"


@pytest.mark.parametrize(
    ("branch", "expected_label"),
    [
        (
            make_node("branch", "Conv1D", "stem", filters=64, kernel_size=3, padding="same"),
            "Set filters of branch to 32",
        ),
        (
            make_node("branch", "Conv1D", "stem", filters=64, kernel_size=3),
            "Set padding of branch to same and filters to 32",
        ),
        (
            make_node(
                "branch",
                "Bidirectional",
                "stem",
                layer=wrap_layer("GRU", units=32, return_sequences=True),
            ),
            "Set units of branch to 16",
        ),
    ],
)
@pytest.mark.parametrize("operands", [["stem", "branch"], ["branch", "stem"]])
def test_branch_width_is_corrected_before_a_projection(branch, expected_label, operands):
    stem = make_node("stem", "Dense", "x", units=32)
    analysis = analyze_nodes(
        make_input("x", 512, 3), stem, branch, make_node("add", "Add", operands)
    )
    assert get_labels(analysis)[0] == expected_label
    apply_first_fix(analysis)
    assert get_output_shape(analysis, "add") == "[batch, 512, 32]"


@pytest.mark.parametrize(
    "type_name",
    [name for name, layer_class in LAYER_REGISTRY.items() if layer_class.category == "Merging"],
)
def test_merge_with_a_single_input_is_a_problem(type_name):
    params = LAYER_REGISTRY[type_name].get_initial_params()
    (problem,) = analyze_nodes(
        make_input("x", 4), make_node("merge", type_name, ["x"], **params)
    ).list_problems()
    assert problem.node == "merge" and problem.severity != "note"
    assert "connect" in problem.message.lower()
