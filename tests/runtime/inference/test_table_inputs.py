import subprocess
import sys

import numpy as np
import pytest

from haibal_gui.core.errors import EditError, FileError
from haibal_gui.runtime.inference.inputs import read_inputs
from haibal_gui.runtime.inference.runner import run_inference
from tests.support.diagrams import analyze_nodes, make_node


def run_table(directory, text, shape, dtype="float32"):
    analysis = analyze_nodes(
        make_node("x", "Input", shape=shape, dtype=dtype), make_node("y", "Identity", "x")
    )
    (path := directory / "inputs.csv").write_text(text)
    return run_inference(analysis, read_inputs(analysis, path)).outputs["y"]


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        (",0,1\n0,0.5,1.5\n1,2.5,3.5\n", ["batch", 2], [[0.5, 1.5], [2.5, 3.5]]),
        (",0\n0,5\n1,6\n", ["batch", 1], [[5], [6]]),
        ("0,1,2\n4,5,6\n7,8,9\n", [2, 3], [[4, 5, 6], [7, 8, 9]]),
        ("0,1,2\n4,5,6\n", [2, 3], [[0, 1, 2], [4, 5, 6]]),
        ("0.0,1,2\n4,5,6\n", ["batch", 3], [[0, 1, 2], [4, 5, 6]]),
        ("Title,,\n,,\na,b,c\n0,1,2\n\n4,5,6\n", ["batch", 3], [[0, 1, 2], [4, 5, 6]]),
        ("0,1,2\n", ["batch", "T"], [[0, 1, 2]]),
        ("1,2\n3,4\n", ["batch", 2], [[1, 2], [3, 4]]),
        ("1,5\n2,5\n", ["batch", 1], [[1.5], [2.5]]),
        ("1\nnan\n3\n\n\n", ["batch", 1], [[1], [np.nan], [3]]),
        ("[0,0,0]\n1\n2\n\n[1,0,0]\n3\n4\n", ["batch", 2, 1], [[[1], [2]], [[3], [4]]]),
    ],
)
def test_table_rows_become_samples(tmp_path, text, shape, expected):
    np.testing.assert_array_equal(
        run_table(tmp_path, text, shape), np.float32(expected), strict=True
    )


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ("0,1,2\n0.5,1.5,2.5\n3.5,4.5,5.5\n", ["batch", 3], "line 1 numbers the columns"),
        ("0,1,2\n0.5,1.5,2.5\n", ["batch", 3], "header=False"),
        ("0,1,2\n101,7592,102\n", ["batch", "T"], "header=False"),
        ("0\n0.5\n1.5\n", ["batch", 1], "header=False"),
        ('1\n""\n3\n', ["batch", 1], "line 2: the row is empty"),
        ('a\n""\n3\n', ["batch", 1], "line 2: the row is empty"),
        ("1\n\n3\n", ["batch", 1], "line 2: the row is empty"),
        ("1.5,2\n,\n", ["batch", 2], "line 2: the row is empty"),
        ("1.5\t2\n\t\n3\t4\n", ["batch", 2], "line 2: the row is empty"),
        (",0,1\n0,1.5,\n1,2.5,\n", ["batch", 2], "line 2: cell 3 is empty"),
        ("a,b\n,1.5\n,2.5\n", ["batch", "T"], "line 2: cell 1 is empty"),
    ],
)
def test_table_that_may_gain_or_lose_values_is_rejected(tmp_path, text, shape, message):
    with pytest.raises(FileError, match=message):
        run_table(tmp_path, text, shape)


@pytest.mark.parametrize(
    ("dtype", "row"),
    [
        ("int32", [1700000001, 1700000061, -1]),
        ("int64", [1700000001000000001, -(2**63), 2**63 - 1]),
        ("float64", [0.1, 1700000001.25, 1e-300]),
    ],
)
def test_table_keeps_the_precision_of_the_input(tmp_path, dtype, row):
    assert run_table(tmp_path, ",".join(map(str, row)), ["batch", 3], dtype).tolist() == [row]


def test_inexact_integer_input_is_rejected(tmp_path):
    with pytest.raises(EditError, match=r"cannot hold the 1\.00000001"):
        run_table(tmp_path, "1.00000001\t2", ["batch", 2], "int64")
    with pytest.raises(FileError, match="cannot be read exactly"):
        run_table(tmp_path, "1700000001000000001\t1e3", ["batch", 2], "int64")


def test_directory_of_tables_keeps_precision(tmp_path):
    (tmp_path / "x.csv").write_text("1700000001\t7")
    analysis = analyze_nodes(make_node("x", "Input", shape=["batch", 2], dtype="int64"))
    assert read_inputs(analysis, tmp_path)["x"].tolist() == [[1700000001, 7]]


MEMORY_LIMIT_SCRIPT = """
import resource
import haibal_gui as hg

diagram = hg.Diagram()
diagram.add("Identity", diagram.add("Input", shape=["batch", 2**20]))
hg.run(diagram, seed=0)
resource.setrlimit(resource.RLIMIT_AS, (6 * 2**30, 6 * 2**30))
try:
    hg.run(diagram, seed=0, sizes={"batch": 3000})
except hg.DiagramError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux.")
def test_random_input_that_exceeds_memory_is_reported():
    output = subprocess.check_output([sys.executable, "-c", MEMORY_LIMIT_SCRIPT], text=True)
    assert 'not enough memory for the Input "input"' in output
