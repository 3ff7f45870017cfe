"""The shapes report as JSON, as CSV and as a table."""

import csv
import io
import json

from haibal_gui.backends import report
from tests.support.diagrams import analyze_nodes, make_input, make_node

BLOCK = {
    "Block": {"nodes": [make_input("input", 4), make_node("dense", "Dense", "input", units="n")]}
}


def build_analysis(name="norm", n=4):
    return analyze_nodes(
        make_input("x", "T", 4),
        make_node("stack", "Block", "x", repeat=2),
        make_node(name, "BatchNormalization", "stack"),
        make_node("remark", "Note", text="No part of the model."),
        subnets=BLOCK,
        variables={"n": n},
    )


def test_json_lists_a_subnet_once_with_all_its_weights():
    data = json.loads(report.to_json_text(build_analysis()))
    assert (data["parameters"], data["trainable_parameters"], data["problems"]) == (56, 48, [])
    assert [entry["name"] for entry in data["nodes"]] == ["x", "stack", "norm"]
    stack = data["nodes"][1]
    assert (stack["outputs"], stack["multiply_adds"]) == ([["batch", "T", 4]], "32 * T")
    assert len(stack["weights"]) == 4
    kernel = {"name": "1/dense/kernel", "shape": [4, 4], "formula": "[input[2], units]"}
    assert stack["weights"][2] == kernel


def test_subnet_problem_has_path_and_blocks_successors():
    data = report.to_data(build_analysis(n=0))
    assert data["problems"] == [
        {
            "node": "stack",
            "severity": "error",
            "message": "units: n is 0, but it must be at least 1.",
            "path": ["stack", 0, "dense"],
            "parameter": "units",
        }
    ]
    assert (data["nodes"][2]["outputs"], data["nodes"][2]["waiting_for"]) == ([], "stack")


def test_csv_sums_to_total_and_escapes_formulas():
    rows = list(csv.DictReader(io.StringIO(report.to_csv(build_analysis('=SUM(1,"2")')))))
    assert sum(int(row["parameters"] or 0) for row in rows) == 56
    last = [rows[-1][column] for column in ("node", "tensor", "shape")]
    assert last == ['\'=SUM(1,"2")', "moving_variance", "[4]"]


def test_table_has_totals_and_escapes_control_characters():
    table = report.to_table(build_analysis("\x1b[2Jnorm\n"))
    assert "\\x1b[2Jnorm\\n" in table
    assert "\x1b" not in table
    assert "[4] non-trainable" in table
    assert "Parameters: 56 (48 trainable), 224 bytes" in table
    assert table.endswith("No problems\n")
