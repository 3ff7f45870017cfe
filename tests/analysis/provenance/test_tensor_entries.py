import pytest

from haibal_gui.analysis.provenance.tensor_entries import count_entries, iter_entries
from tests.support.diagrams import analyze_nodes, make_input, make_node


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", ["inputs[0]", "inputs[1]", "inputs[2]", "output"]),
        ("starved", ["inputs[0]", "inputs[2]"]),
        ("dense", ["input", "output", "kernel", "bias"]),
    ],
)
def test_entries_support_any_start_index(name, expected):
    graph_analysis = analyze_nodes(
        make_input("x", 3),
        make_node("dense", "Dense", "x", units=3),
        make_node("unwired", "ReLU"),
        make_node("sum", "Add", ["x", "dense", "x"]),
        make_node("starved", "Add", ["x", "unwired", "dense"]),
    ).top
    assert count_entries(graph_analysis, graph_analysis.graph.nodes[name]) == len(expected)
    for start in range(len(expected) + 1):
        assert [entry.name for entry in iter_entries(graph_analysis, name, start)] == expected[
            start:
        ]
