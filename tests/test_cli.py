"""The command's output and exit statuses."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from haibal_gui import __version__, api, cli
from haibal_gui.core.resources import RESOURCES
from haibal_gui.serialization.arrays import write_arrays

ATTENTION, BROKEN = (RESOURCES / "examples" / f"{n}.haibal.json" for n in ("attention", "broken"))


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["haibal", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_set_overrides_symbols_and_variables(run_cli):
    status, stdout, _ = run_cli("shapes", ATTENTION, "--json", "--set", "Tq=3", "--set", "heads=6")
    attention = json.loads(stdout)["nodes"][2]
    assert status == 0
    assert (attention["outputs"], attention["weights"][0]["shape"]) == (
        [["batch", 3, 2]],
        [2, 6, 5],
    )


def test_a_diagram_with_errors_is_printed_and_has_status_1(run_cli):
    status, stdout, _ = run_cli("shapes", BROKEN, "--json")
    assert (status, len(json.loads(stdout)["problems"])) == (1, 3)
    status, stdout, _ = run_cli("shapes", BROKEN)
    assert (status, stdout.splitlines()[-1]) == (1, "3 errors")


def test_explain_prints_one_node(run_cli):
    status, stdout, _ = run_cli("shapes", ATTENTION, "--explain", "attention")
    assert status == 0
    assert "query_kernel = [query[2], num_heads, key_dim] = [2, 8, 5]" in stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["shapes", "missing.json"], "missing.json could not be read"),
        (["shapes", "."], "is a directory"),
        (["shapes", ATTENTION, "--set", "head=2"], 'Did you mean "heads"?'),
        (["shapes", ATTENTION, "--set", "heads"], "is not NAME=N"),
        (["shapes", ATTENTION, "--explain", "atention"], 'Did you mean "attention"?'),
        (["shaeps", ATTENTION], "No such command"),
        (["export", ATTENTION, "out.docx"], "does not select a format"),
        (["export", ATTENTION, "missing/out.csv"], "could not be written"),
        (["export", ATTENTION, "n" * 300 + ".csv"], "could not be written"),
        (["export", ATTENTION, "n" * 300, "--to", "labview"], "could not be created"),
        (["shapes", "n" * 300], "could not be read"),
        (["export", ATTENTION, "out.py"], "--to keras"),
        (["export", ATTENTION, "out.onnx", "--layer", "attention"], "takes no layer"),
        (["export", ATTENTION, "out", "--to", "labview", "--layout", "pytorch"], "takes no layout"),
        (["export", ATTENTION, "out.npz", "--decimal-mark", ","], "takes no decimal mark"),
        (["export", ATTENTION, "out.haibal.json", "--weights", "w.npz"], "takes no weights file"),
        (["export", ATTENTION, "out.haibal.json", "--set", "heads=2"], "takes no sizes"),
        (["run", ATTENTION, "--output", "out.npz"], "with --inputs, or random values with --seed"),
    ],
)
def test_unusable_input_has_status_2(run_cli, arguments, reason):
    status, stdout, error = run_cli(*arguments)
    assert (status, stdout) == (2, "")
    assert reason in error


def test_export_selects_the_format_by_extension(run_cli, tmp_path):
    for name in ("copy.HAIBAL.JSON", "report.shapes.json", "report.csv"):
        assert run_cli("export", ATTENTION, name)[0] == 0
    assert (tmp_path / "copy.HAIBAL.JSON").read_text("utf-8") == ATTENTION.read_text("utf-8")
    assert json.loads((tmp_path / "report.shapes.json").read_bytes())["parameters"] == 602
    assert (tmp_path / "report.csv").read_text("utf-8-sig").startswith("node,type,")


def test_export_never_overwrites_its_source(run_cli, tmp_path):
    shutil.copy(ATTENTION, "model.haibal.json")
    status, _, error = run_cli("export", "model.haibal.json", tmp_path / "model.haibal.json")
    assert status == 2
    assert "came from" in error


posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs links, pipes or signals.")


@posix_only
@pytest.mark.parametrize("reader", ["block", "checkpoint"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--seed", 0, "--output", "m.weights.safetensors"],
        ["export", "m.py", "--to", "pytorch"],
        ["export", "link.onnx"],
        ["export", "link.csv"],
        ["export", "link.haibal.json"],
    ],
)
def test_no_command_replaces_a_shard(run_cli, tmp_path, reader, arguments):
    shard = tmp_path / "m.weights.safetensors"
    write_arrays(shard, {"d.kernel": np.ones((3, 2)), "d.bias": np.ones(2)})
    homes = dict.fromkeys(["d.kernel", "d.bias"], shard.name)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": homes}))
    for extension in ("onnx", "csv", "haibal.json"):
        (tmp_path / f"link.{extension}").symlink_to(shard)
    diagram = api.Diagram()
    diagram.add("Dense", diagram.add("Input", shape=["batch", 3]), name="d", units=2)
    if reader == "block":
        block = diagram.define_weights("d", {"bias": [0, 0]})
        diagram.set(block, file="index.json", prefix="d.")
    else:
        diagram.use_checkpoint("index.json")
    api.save(diagram, "m.haibal.json")
    before = shard.read_bytes()
    status, _, error = run_cli(arguments[0], "m.haibal.json", *arguments[1:])
    assert (status, shard.read_bytes()) == (2, before)
    assert "contains weights that this diagram reads" in error


@posix_only
def test_named_pipe_is_neither_read_nor_replaced(run_cli, tmp_path):
    os.mkfifo("pipe.csv")
    for arguments in (["shapes", "pipe.csv"], ["export", ATTENTION, "pipe.csv"]):
        status, _, error = run_cli(*arguments)
        assert (status, "a pipe or a device" in error) == (2, True)
    assert (tmp_path / "pipe.csv").is_fifo()


@posix_only
def test_broken_pipe_is_not_a_diagram_error():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "haibal_gui", "shapes", ATTENTION]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"Nodes": []}, 'has "Nodes" but no "nodes"'),
        (
            {"subnets": {"A": {}, "B": {"nodes": [{"name": "n", "type": 1}]}, "C": {}}},
            '(subnet "B", node "n")',
        ),
    ],
)
def test_malformed_file_error_names_its_location(run_cli, tmp_path, members, reason):
    content = {"format": "haibal-diagram", "version": 1, **members}
    (tmp_path / "slip.json").write_text(json.dumps(content))
    status, _, error = run_cli("shapes", "slip.json")
    assert (status, reason in error) == (2, True)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"max_value": 6}, '"max_value" outside "params"'),
        ({"parameters": {"max_value": 6}}, '"parameters" for "params"'),
        ({"share": "x"}, '"share" for "shares"'),
        (
            {"type": "Dense", "params": {"units": 1, "use_bias": "false"}},
            'The text "false" is neither',
        ),
        ({"shares": "x/1/d"}, 'a path is a list: ["x", 1, "d"]'),
        ({"shares": ["x", 1]}, "one repeat"),
        (
            {"type": "DefineWeights", "inputs": {"model": "x"}, "params": {"name": "x/d"}},
            'a path is a list: ["x", "d"]',
        ),
        ({"colour": "red"}, None),
        ({"max_value": 6, "params": {"max_value": 6}}, None),
    ],
)
def test_misplaced_key_is_an_error(run_cli, tmp_path, members, reason):
    nodes = [
        {"name": "x", "type": "Input", "params": {"shape": [1, 2]}},
        {"name": "r", "type": "ReLU", "inputs": {"input": "x"}, **members},
    ]
    content = {"format": "haibal-diagram", "version": 1, "nodes": nodes}
    (tmp_path / "slip.json").write_text(json.dumps(content))
    status, stdout, _ = run_cli("shapes", "slip.json")
    assert (status, (reason or "No problems") in stdout) == (int(bool(reason)), True)


def test_a_file_name_that_is_not_unicode_is_refused_on_saving(tmp_path):
    diagram = api.load(ATTENTION)
    diagram.add("Note", text="caf\udce9.npz")
    with pytest.raises(api.FileError, match="is not Unicode text"):
        api.save(diagram, tmp_path / "m.haibal.json")


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_module_entry_point_runs_the_cli():
    assert __version__ in run_python("-m", "haibal_gui", "--version").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import haibal_gui as h, sys; h.resolve(h.load(sys.argv[1])).problems()", ATTENTION],
        ["-m", "haibal_gui", "shapes", ATTENTION],
    ],
)
def test_resolving_loads_no_qt_and_no_heavy_library(arguments):
    lines = run_python("-X", "importtime", *arguments).stderr.splitlines()
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in lines}
    assert "msgspec" in loaded
    assert loaded.isdisjoint({"PySide6", "numpy", "onnx", "h5py", "pyqtgraph"})
