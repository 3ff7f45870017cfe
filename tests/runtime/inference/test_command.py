import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.diagrams import make_document, make_input, make_node


@pytest.fixture
def run_command(tmp_path):
    nodes = [
        make_input("x", "T"),
        make_node("twice", "Rescaling", "x", scale=2),
        make_node("y", "ReLU", "twice"),
    ]
    (tmp_path / "m.haibal.json").write_text(json.dumps(make_document(*nodes)))
    np.savez(tmp_path / "in.npz", x=[[-1, 3]])

    def command(name, *arguments):
        argv = [sys.executable, "-m", "haibal_gui", name, "m.haibal.json", *arguments]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)

    return command


def test_run_writes_the_outputs_and_then_the_probes(run_command, tmp_path):
    process = run_command("run", "--inputs", "in.npz", "--output", "out.npz", "--probe", "twice")
    assert (process.returncode, process.stderr) == (0, "")
    with np.load(tmp_path / "out.npz") as arrays:
        assert [(k, v.tolist()) for k, v in arrays.items()] == [
            ("y", [[0, 6]]),
            ("twice", [[-2, 6]]),
        ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--output", "in.npz"], "Choose another name"), (["--output", "o.npz", "--set", "T=3"], "3")],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    run_command, tmp_path, arguments, message
):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    process = run_command("run", "--inputs", "in.npz", *arguments)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1) and message in process.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_mismatch_exits_with_status_1(run_command, tmp_path):
    np.savez(tmp_path / "theirs.npz", twice=[[-2, 6]], y=[[2, 6]])
    process = run_command("run", "--inputs", "in.npz", "--expected", "theirs.npz")
    assert process.returncode == 1 and "The first layer that differs is y" in process.stdout


def test_export(run_command, tmp_path):
    assert run_command("export", "m.ONNX").returncode == 0
    onnx.checker.check_model(onnx.load(tmp_path / "m.ONNX", "protobuf"), full_check=True)
