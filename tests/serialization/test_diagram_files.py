"""Opening and saving diagrams."""

import errno
import json
import os
from pathlib import Path

import pytest

from haibal_gui.backends import report
from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.editing import node_edits
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.referenced_files import list_referenced_files
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    list_messages,
    make_diagram,
    make_document,
    make_input,
    make_node,
)

VERSION_1_PATH = Path(__file__).parent / "saved" / "version_1.haibal.json"
VERSION_1_TEXT = VERSION_1_PATH.read_text(encoding="utf-8")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "модель 1.HAIBAL.JSON"


def test_version_1_file_round_trips_unchanged(path):
    opened = load_diagram(VERSION_1_PATH)
    analysis = analyze_diagram(opened)
    assert list_messages(analysis) == []
    table, both, lstm, stack = 10 * 4, 2 * 8 * (4 + 8 + 1), 16 * (16 + 4 + 1), 3 * 20
    assert analysis.top.costs.get_total().parameters == table + both + lstm + stack
    for _ in range(2):
        diagram_files.write_diagram_file(opened, path)
        assert path.read_bytes() == VERSION_1_TEXT.encode()
        opened = load_diagram(path)


def test_parameter_edit_changes_one_line():
    analysis = analyze_diagram(load_diagram(VERSION_1_PATH))
    apply_test_edit(analysis, node_edits.set_params, "lstm", {"units": 5})
    lines = zip(
        VERSION_1_TEXT.split("\n"), diagram_json.to_text(analysis.diagram).split("\n"), strict=True
    )
    assert [json.loads(new.rstrip(","))["name"] for old, new in lines if old != new] == ["lstm"]


def test_unknown_types_and_keys_are_written_back():
    wires = {"one": "x", "list": ["x"], "wire": {"node": "x", "colour": "red"}}
    data = make_document(
        make_input("x", 4) | {"locked": True},
        make_node("new", "Future", wires, depth={"a": [1, None]}),
        make_node("after", "Dense", {"input": {"node": "new", "output": "second"}}, units=2),
        author="",
        subnets={"Empty": {"icon": 3, "nodes": []}},
    )
    opened = diagram_json.from_data(data, "test")
    assert json.loads(diagram_json.to_text(opened)) == data
    assert [problem.node for problem in analyze_diagram(opened).list_problems()] == ["new"]


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1_TEXT.encode("utf-8-sig"),
        VERSION_1_TEXT.replace("\n", "\r\n").encode("utf-16"),
        b"\n\n " + json.dumps(json.loads(VERSION_1_TEXT), sort_keys=True, indent="\t").encode(),
    ],
    ids=["byte-order mark", "UTF-16", "reordered"],
)
def test_encoding_and_formatting_do_not_change_the_report(path, content):
    path.write_bytes(content)
    clean, other = (
        report.to_data(analyze_diagram(load_diagram(file))) for file in (VERSION_1_PATH, path)
    )
    assert other == clean


INVALID_CONTENTS = {
    "is empty": b" \n",
    "truncated": VERSION_1_TEXT.encode()[:300],
    "line 1, column 12": b'{"format": haibal}',
    "not valid JSON at line 1, column 1:": b"// A comment\n" + VERSION_1_TEXT.encode(),
    "is not a diagram": b"hello",
    "not UTF-8": '{"format": "é"}'.encode("latin-1"),
    "format version 2.*Upgrade": make_document(version=2),
    'both named "x"': make_document(make_input("x", 1), make_input("x", 2)),
    r'params.*node "x"': make_document({"name": "x", "type": "Dense", "params": 3}),
    "`type`": make_document({"name": "x"}),
    "position": make_document(make_input("x", 1) | {"position": [1e300, 0]}),
    'cannot be called "Input"': make_document(subnets={"Input": {}}),
    "levels deep": b"[" * 100_000,
    "thousands of digits": b"[" + b"9" * 5000 + b"]",
    "unpaired UTF-16 surrogate": make_document(make_input("\ud800", 1)),
}


@pytest.mark.parametrize("reason", INVALID_CONTENTS)
def test_invalid_file_raises_one_line_error_with_its_path(path, reason):
    content = INVALID_CONTENTS[reason]
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(FileError, match=reason) as error_info:
        load_diagram(path)
    assert str(path) in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_too_many_nodes_are_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 2)
    with pytest.raises(FileError, match="3 nodes; the limit is 2"):
        make_diagram(make_input("a", 1), make_input("b", 1), make_input("c", 1))


def build_nested_subnets(depth, repeat):
    """Subnets `0` to `depth`, each an instance of the one before."""
    first = [make_input("input", 4), make_node("inner", "Dense", "input", units=4)]
    return {"0": {"nodes": first}} | {
        str(index + 1): {
            "nodes": [first[0], make_node("inner", str(index), "input", repeat=repeat)]
        }
        for index in range(depth)
    }


@pytest.mark.parametrize(
    ("faulty", "subnets", "reason"),
    [
        (make_node("n", "0", "x", repeat=10**9), build_nested_subnets(0, 1), "at most 10,000"),
        (make_node("n", "40", "x"), build_nested_subnets(40, 1), "more than 32 subnets deep"),
        (make_node("n", "20", "x"), build_nested_subnets(20, 1000), "exceed 2,000,000 nodes"),
        (
            make_node("n", "A", "x"),
            {"A": {"nodes": [make_input("input"), make_node("a", "A")]}},
            "itself",
        ),
        (make_input("n", *[1] * 20), {}, "at most 16 values"),
        (make_node("n", "Dense", "x", units=2**63), {}, "below 2**63"),
        (make_node("n", "Dense", "nowhere", units=2), {}, '"nowhere", which does not exist'),
        (make_node("n", "Dense", "n", units=2), {}, "feeds itself"),
    ],
)
def test_invalid_node_loads_with_a_single_problem(faulty, subnets, reason):
    analysis = analyze_nodes(
        make_input("x", 4), faulty, make_node("next", "Flatten", "n"), subnets=subnets
    )
    (problem,) = analysis.list_problems()
    assert problem.node == "n"
    assert reason in problem.message
    assert report.to_data(analysis)["nodes"][2]["waiting_for"] == "n"


def create_diagram_with_weights(directory):
    (directory / "weights").mkdir()
    for name in "abc":
        (directory / "weights" / f"{name}.npz").write_text(name)
    weights = {"bias": {"file": "weights\\c.npz"}}
    block = make_node("define", "DefineWeights", file="weights/b.npz", weights=weights)
    path = directory / "model.haibal.json"
    path.write_text(json.dumps(make_document(block, checkpoint={"file": "weights/a.npz"})))
    return load_diagram(path)


def test_saving_to_another_directory_rebases_references(tmp_path):
    copy = tmp_path / "elsewhere" / "copy.haibal.json"
    copy.parent.mkdir()
    diagram_files.write_diagram_file(create_diagram_with_weights(tmp_path), copy)
    assert '"../weights/a.npz"' in copy.read_text()
    assert [file.read_text() for file in list_referenced_files(load_diagram(copy))] == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.parametrize("reference", [".", ""])
def test_diagram_can_be_saved_in_its_table_directory(path, reference):
    path.write_text(json.dumps(make_document(make_node("define", "DefineWeights", file=reference))))
    diagram_files.write_diagram_file(load_diagram(path), path)
    assert (
        f'\n  {{"name": "define", "type": "DefineWeights", "params": {{"file": "{reference}"'
        in (path.read_text())
    )


def test_saving_never_replaces_weights_that_the_diagram_reads(tmp_path):
    with pytest.raises(FileError, match="contains weights that this diagram reads"):
        diagram_files.write_diagram_file(
            create_diagram_with_weights(tmp_path), tmp_path / "weights" / "c.npz"
        )
    assert (tmp_path / "weights" / "c.npz").read_text() == "c"


@pytest.mark.parametrize(
    ("owner", "step", "code"),
    [
        (Path, "write_bytes", errno.EROFS),
        (os, "fsync", errno.ENOSPC),
        (Path, "replace", errno.EACCES),
    ],
)
def test_failed_save_keeps_old_file_and_removes_temporary_file(
    path, monkeypatch, owner, step, code
):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    path.write_text("old")
    monkeypatch.setattr(owner, step, fail)
    with pytest.raises(FileError, match=f"could not be written: {os.strerror(code)}"):
        diagram_files.write_diagram_file(load_diagram(VERSION_1_PATH), path)
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]


def test_save_to_read_only_directory_keeps_old_file(path):
    path.write_text("old")
    path.parent.chmod(0o555)
    try:
        if os.access(path.parent, os.W_OK):
            pytest.skip("this user can write to any directory")
        with pytest.raises(FileError, match="could not be written"):
            diagram_files.write_diagram_file(load_diagram(VERSION_1_PATH), path)
    finally:
        path.parent.chmod(0o755)
    assert path.read_text() == "old"
