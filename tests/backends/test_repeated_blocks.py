"""Repeated subnets in the text reports. Expected counts are worked by hand."""

import re

import pytest
from click.testing import CliRunner

from haibal_gui import cli
from haibal_gui.analysis.provenance.grouped_entries import EntryGrouper
from haibal_gui.backends import report
from haibal_gui.core.resources import RESOURCES
from tests.support.diagrams import analyze_nodes, make_input, make_node

SUBNETS = {
    "Block": {"nodes": [make_input("input", "width"), make_node("d", "Dense", "input", units=4)]},
    "Stage": {"nodes": [make_input("input", "width"), make_node("b", "Block", "input", repeat=3)]},
    "Halve": {
        "nodes": [
            make_input("input", "T", 2),
            make_node("c", "Conv1D", "input", filters=2, kernel_size=1, strides=2, use_bias=False),
        ]
    },
}


def analyze_instance(subnet, repeat, *shape):
    instance = make_node("s", subnet, "x", repeat=repeat)
    return analyze_nodes(make_input("x", *shape), instance, subnets=SUBNETS)


def parse_rows(text):
    """Return the cells of the rows below node `s`."""
    lines = text.partition("\ns ")[2].partition("\n\n")[0].splitlines()[1:]
    return [re.split(r"  +", line.strip()) for line in lines]


def list_weight_rows(analysis):
    return [row[:3] for row in parse_rows(report.to_table(analysis))[2:]]


def test_equal_repeats_are_listed_once_but_all_are_in_json():
    analysis = analyze_instance("Block", 6, 4)
    assert list_weight_rows(analysis) == [
        ["d/kernel", "[4, 4] ×6", "96"],
        ["d/bias", "[4] ×6", "24"],
    ]
    assert len(report.to_data(analysis)["nodes"][1]["weights"]) == 12


def test_repeat_with_other_weight_shapes_is_listed_separately():
    assert list_weight_rows(analyze_instance("Block", 6, 7)) == [
        ["0/d/kernel", "[7, 4]", "28"],
        ["0/d/bias", "[4]", "4"],
        ["1-5/d/kernel", "[4, 4] ×5", "80"],
        ["1-5/d/bias", "[4] ×5", "20"],
    ]


def test_repeats_with_equal_weights_and_different_shapes():
    analysis = analyze_instance("Halve", 2, 8, 2)
    assert list_weight_rows(analysis) == [["c/kernel", "[1, 2, 2] ×2", "8"]]
    assert parse_rows(report.to_summary(analysis)) == [
        ["repeat 0", "4", "16"],
        ["c", "[batch, 4, 2]", "4", "16", "Conv1D"],
        ["repeat 1", "4", "8"],
        ["c", "[batch, 2, 2]", "4", "8", "Conv1D"],
    ]


def test_nested_repeats_multiply_and_can_be_read_from_any_offset():
    top, grouper = analyze_instance("Stage", 5, 7).top, EntryGrouper()
    entries = list(grouper.iter_entries(top, "s"))
    assert [(e.name, e.repeat_count) for e in entries if e.name.endswith("kernel")] == [
        ("0/b/0/d/kernel", 1),
        ("0/b/1-2/d/kernel", 2),
        ("1-4/b/d/kernel", 12),
    ]
    assert sum(e.parameters * e.repeat_count for e in entries) == 32 + 14 * 20
    assert grouper.count_entries(top, "s") == len(entries)
    for start in range(len(entries)):
        assert list(grouper.iter_entries(top, "s", start)) == entries[start:]


def test_summary_counts_tied_weights_once():
    tied = make_node("s", "Block", "owner") | {"shares": "owner"}
    analysis = analyze_nodes(
        make_input("x", 4), make_node("owner", "Block", "x"), tied, subnets=SUBNETS
    )
    assert parse_rows(report.to_summary(analysis)) == [["d", "[batch, 4]", "16", "Dense"]]


@pytest.mark.parametrize(
    ("options", "exit_code", "expected"),
    [([], 0, "(total of 6 repeats)"), (["--json"], 2, "Use only one of")],
)
def test_summary_option(options, exit_code, expected):
    file = RESOURCES / "examples" / "gpt.haibal.json"
    result = CliRunner().invoke(cli.commands, ["shapes", str(file), "--summary", *options])
    assert result.exit_code == exit_code and expected in result.output
