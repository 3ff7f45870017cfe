import numpy as np
import pytest

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import open_arrays, parse_table

MATRIX = [[1.5, -2, 0.25], [4, 5.5, -0.006]]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,0.25\n4,5.5,-6e-3",
        "1.5, -2, .25,\n4., 5.5, -0.006,\n",
        "1.5\t-2\t0.25\r\n4\t5.5\t-0.006\r\n",
        "1,5\t−2\t0,25\r4\t5,5\t-6,0E-3\r",
        "sep=;\n1,5;-2;0,25\n;;\n\n4;5,5;-0,006\n",
        '"1,5","-2","0,25"\n"4","5,5","-0,006"',
        "  1.5  -2   0.25\n  4    5.5 -0.006",
        "1,5 -2 0,25\n4 5,5 -0,006",
        "\ufeffKernel\n\nunit 1,unit 2,unit 3\n1.5,-2,0.25\n4,5.5,-0.006",
        "# 2 3\n1.5 -2 0.25\n4 5.5 -0.006",
        ",0,1,2\n0,1.5,-2,0.25\n1,4,5.5,-0.006",
        ",a,b,c\nx,1.5,-2,0.25\ny,4,5.5,-0.006",
        "\t1.5\t-2\t0.25\n\t4\t5.5\t-0.006",
    ],
)
def test_table_dialects_parse_to_the_same_matrix(text):
    assert parse_table(text).tolist() == MATRIX


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_table_encoding_is_detected(tmp_path, encoding):
    path = tmp_path / "ядро 1.CSV"
    path.write_bytes("entrée;b;c\r\n1,5;-2;0,25\r\n4;5,5;-0,006\r\n".encode(encoding))
    file = open_arrays(path)
    assert file.entries == {"ядро 1": ((2, 3), "float32")}
    assert np.array_equal(file.read_array("ядро 1"), np.float32(MATRIX))


def test_labview_pages():
    text = "[0,0,0]\r\n1,5\t2\r\n3\t4\r\n\r\n[1,0,0]\r\n5\t6\r\n7\t8\r\n\r\n"
    assert parse_table(text).tolist() == [[[1.5, 2], [3, 4]], [[5, 6], [7, 8]]]


def test_row_or_column_is_a_vector_but_nothing_is_reshaped():
    assert parse_table("1\t2\t3").shape == parse_table("1\n2\n3").shape == (3,)
    assert parse_table("1\n2\n3", (3, 1)).shape == (3, 1)
    assert parse_table("1\t2\t3", (3, 1)).shape == (3,)
    assert parse_table("5\t6\t7\n1\t2\t3", (3, 2)).shape == (2, 3)
    assert parse_table("5\t6\t7\n1\t2\t3", (6,)).shape == (2, 3)
    assert parse_table("7", ()).shape == ()


def test_expected_shape_disambiguates_commas():
    text = "\n1,5\n2,25\n3,5"
    assert parse_table(text, (3,)).tolist() == [1.5, 2.25, 3.5]
    assert parse_table(text, (3, 2)).tolist() == [[1, 5], [2, 25], [3, 5]]
    for expected in (None, (6,)):
        with pytest.raises(FileError, match=r"ambiguous.*commas from line 2"):
            parse_table(text, expected)


def test_expected_shape_disambiguates_numeric_header():
    text = "0,1\n0.5,2\n3,4"
    assert parse_table(text, (2, 2)).tolist() == [[0.5, 2], [3, 4]]
    assert parse_table(text, (3, 2))[0].tolist() == [0, 1]
    with pytest.raises(FileError, match="line 1 numbers the columns"):
        parse_table(text)


def test_first_row_of_values_is_never_dropped_to_fit():
    assert parse_table("1,2,3\n4,5,6\n7,8,9", (2, 3)).shape == (3, 3)
    assert parse_table("0,1,2\n3,4,5").shape == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no numbers"),
        ("a,b\n", "contains no numbers"),
        ("1\t2\n3", "line 2: it has 1 cells"),
        ("1\t\t2", "line 1: cell 2 is empty"),
        ("\t5\n1\t2", "line 1: a cell at the start is empty"),
        ("1.5x\n2\n3", "line 1: cell 1 contains '1.5x'"),
        ("#N/A\n2\n3", "line 1: cell 1 contains '#N/A'"),
        ("1_000", "contains '1_000'"),
        ("1,234\t5.5", "points and with commas"),
        ("12\t7\n1,234\t5", "line 2: the comma in 1,234"),
        ("0,05,1,25", "both decimal marks and separators"),
        ("[0,0,0]\n1\n[2,0,0]\n2", "line 3: this index"),
        ("[1,0,0]\n1\n[1,0,0]\n2", r"line 1: page \[0, 0, 0\] belongs"),
        ("[0,0,0]\n1\n2\n[1,0,0]\n3", "line 4: this page has 1 rows"),
        ("[999999999999,0,0]\n1", "this index"),
        ("[" + "0," * 20 + "0]\n1", "limit is 16 axes"),
    ],
)
def test_parse_errors_report_line_and_cell(text, message):
    with pytest.raises(FileError, match=message):
        parse_table(text)


def test_ambiguous_table_does_not_prevent_opening_its_directory(tmp_path):
    (tmp_path / "bias.txt").write_text("1,5\n2,5\n3,5")
    (tmp_path / "kernel.TSV").write_text("5\t6\n7\t8")
    (tmp_path / "picture.png").write_bytes(b"\0")
    array_file = open_arrays(tmp_path)
    assert list(array_file.entries) == ["bias", "kernel"]
    assert array_file.has_shape("bias", (3,)) and not array_file.has_shape("bias", (6,))
    assert array_file.read_array("bias", (3,)).tolist() == [1.5, 2.5, 3.5]
    with pytest.raises(FileError, match=r"bias\.txt is ambiguous"):
        array_file.read_array("bias")


@pytest.mark.parametrize("value", [16777217, 1e50])
def test_values_not_representable_in_float32_stay_float64(tmp_path, value):
    (tmp_path / "ids.txt").write_text(f"{value}\t2")
    assert open_arrays(tmp_path / "ids.txt").read_array("ids").tolist() == [value, 2]


def test_oversized_table_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 3)
    (tmp_path / "a.csv").write_text("1,2,3")
    with pytest.raises(FileError, match="over the limit"):
        open_arrays(tmp_path / "a.csv")
