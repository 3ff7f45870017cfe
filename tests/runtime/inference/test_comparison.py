import numpy as np
import pytest

from haibal_gui.core.errors import EditError
from haibal_gui.runtime.inference.comparison import compare_outputs
from tests.support.diagrams import analyze_nodes, make_input, make_node

# The file lists the last layer first.
CHAIN = analyze_nodes(
    make_node("last", "Rescaling", "half.way", scale=3),
    make_node("half.way", "Rescaling", "x", scale=2),
    make_input("x", 2),
)


def test_first_mismatch_in_topological_order_is_reported():
    comparison = compare_outputs(
        CHAIN, {"last": [[6, 15]], "half.way": [[2, 5]], "x": [[1, 2]], "odd": [0]}
    )
    assert [(x.key, x.largest) for x in comparison.differences] == [
        ("x", 0),
        ("half.way", 1),
        ("last", 3),
    ]
    assert str(comparison.first) == (
        "half.way: It differs in 1 of 2 values, most at [0, 1]: 4 where 5 was expected."
    )
    assert "odd" in comparison.notes[-1]


def test_agreement_is_within_the_tolerance():
    expected, inputs = {"last.output": [[6.0005, 12]]}, {"x": [[1, 2]]}
    assert compare_outputs(CHAIN, expected, inputs).first is None
    assert compare_outputs(CHAIN, expected, inputs, tolerance=1e-6).first
    assert compare_outputs(CHAIN, {"last": [[np.nan, 12]]}, inputs).first.largest == np.inf


def test_channels_first_expected_array_is_detected():
    x = np.arange(6).reshape(1, 2, 3)
    analysis = analyze_nodes(make_input("x", 2, 3), make_node("same", "Identity", "x"))
    assert (
        "channels are moved last" in compare_outputs(analysis, {"x": x, "same": x.mT}).first.message
    )


def test_comparison_without_matching_keys_is_rejected():
    with pytest.raises(EditError, match='Did you mean "last"'):
        compare_outputs(CHAIN, {"lats": [[0]]}, seed=0)


def test_comparing_only_inputs_is_rejected():
    with pytest.raises(EditError, match=r'other than an Input.*Did you mean "last"'):
        compare_outputs(CHAIN, {"x": [[1, 2]], "lats": [[6, 12]]})
    with pytest.raises(EditError, match="other than an Input"):
        compare_outputs(CHAIN, {"x.output": [[1, 2]]}, {"x": [[1, 2]]})
