"""Explanations of sizes, and the upstream causes in error messages."""

import pytest

from haibal_gui.analysis.explanations import Explanation, explain_node
from haibal_gui.analysis.provenance.tensor_entries import iter_weight_entries
from haibal_gui.core.errors import EditError
from tests.support.diagrams import (
    analyze_nodes,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)

HALVING_SUBNET = {
    "Halve": {"nodes": [make_input("input", 8, 8, 1), make_node("pool", "MaxPooling2D", "input")]}
}


def test_error_names_upstream_pooling_that_rounded():
    analysis = analyze_nodes(
        make_input("x", 7, 7, 1),
        make_node("pool", "MaxPooling2D", "x"),
        make_node("up", "UpSampling2D", "pool"),
        make_node("join", "Concatenate", ["up", "x"]),
        make_node("flat", "Flatten", "join"),
    )
    (message,) = list_messages(analysis)
    assert message.startswith("join: The inputs differ on axis 1 (height): 6 against 7.")
    assert "after pool rounded (7 - 2) // 2 + 1 down to 3" in message
    assert "waiting for join" in explain_node(analysis, "flat")


def test_weight_error_names_symbol_that_must_be_static():
    flat, head = make_node("flat", "Flatten", "x"), make_node("head", "Dense", "flat", units=2)
    (message,) = list_messages(analyze_nodes(make_input("x", "T", 4), flat, head))
    assert "The size of kernel must be fixed, but input[1] is 4 * T." in message
    assert "Give T a value" in message


def test_size_is_traced_through_repeats_to_input():
    analysis = analyze_nodes(
        make_input("x", 12, 8, 1),
        make_node("down", "Halve", "x", repeat=2),
        make_node("swap", "Permute", "down", dims=[3, 2, 1]),
        make_node("head", "Dense", "swap", units=5),
        subnets=HALVING_SUBNET,
    )
    assert get_output_shape(analysis, "down") == "[batch, 3, 2, 1]"
    kernel = Explanation(analysis.top, (), next(iter_weight_entries(analysis.top, "head")))
    assert [
        (step.axis_ref.path, step.axis_ref.axis, step.size) for step in kernel.iter_steps(0)
    ] == [
        (("swap",), 3, 3),
        (("down", 1, "pool"), 1, 3),
        (("down", 0, "pool"), 1, 6),
        (("x",), 1, 12),
    ]
    assert "axis 1 (height): " in explain_node(analysis, "down/1/pool")


def test_packed_weight_explanation_lists_gates():
    text = explain_node(
        analyze_nodes(make_input("x", 4, 3), make_node("a/b", "LSTM", "x", units=2)), "a/b"
    )
    assert "kernel = [input[2], 4 * units] = [3, 8]" in text
    assert "Axis 1 packs 4 gates: input 0:2, forget 2:4, cell 4:6, output 6:8." in text
    assert "from x: output[2] = shape[2] = 3" in text


def test_instance_explanation_includes_nested_problems():
    analysis = analyze_nodes(
        make_input("x", 2, 2, 1), make_node("down", "Halve", "x", repeat=2), subnets=HALVING_SUBNET
    )
    assert "error: down/1/pool: The window spans 2" in explain_node(analysis, "down")


def test_misspelled_node_name_has_suggestion():
    with pytest.raises(EditError, match='Did you mean "image"'):
        explain_node(analyze_nodes(make_input("image", 4)), "imag")
