"""`haibal diff`, on its own and as git calls it."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import haibal_gui as hg
from tests.support.diff_models import build_classifier, build_trained_classifier
from tests.test_cli import run_cli  # noqa: F401 - a fixture.

COMMAND = f"{shlex.quote(sys.executable)} -m haibal_gui"
MODEL = "model.haibal.json"


@pytest.fixture
def run_git(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def run(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        options = {"cwd": tmp_path, "env": environment, "encoding": "utf-8"}
        return subprocess.check_output(["git", *identity, *arguments], **options)

    run("init", "-q")
    return run


@pytest.mark.usefixtures("run_cli")
def test_exit_statuses_and_output(request):
    run = request.getfixturevalue("run_cli")
    hg.save(build_classifier(), "old.haibal.json")
    hg.save(build_classifier(3), "new.haibal.json")
    assert run("diff", "old.haibal.json", "old.haibal.json")[:2] == (0, "The models are equal.\n")
    status, stdout, _ = run("diff", "old.haibal.json", "new.haibal.json")
    assert status == 1
    assert "~ changed  head  units: 10 → 3" in stdout
    assert "Parameters: 1,226 → 771 (-455, -37.1%)" in stdout
    status, stdout, _ = run("diff", "old.haibal.json", "new.haibal.json", "--json")
    assert (status, json.loads(stdout)["nodes"][0]["params"]) == (1, {"units": [10, 3]})
    status, _, stderr = run("diff", "old.haibal.json", "missing.onnx")
    assert (status, "missing.onnx" in stderr) == (2, True)
    assert run("diff", "old.haibal.json")[0] == 2


def test_git_diff_driver(tmp_path, run_git):
    run_git("config", "diff.haibal.command", f"{COMMAND} diff --git --")
    (tmp_path / ".gitattributes").write_text("*.haibal.json diff=haibal\n")
    diagram, _ = build_trained_classifier(tmp_path / "weights.npz")
    hg.save(diagram, tmp_path / MODEL)
    hg.save(diagram, tmp_path / "invalid.haibal.json")
    run_git("add", ".")
    assert "+ added    head" in run_git("diff", "--cached", MODEL)
    run_git("commit", "-qm", "Add models")
    diagram.define_weights("dense", {"bias": np.full(64, 100)})
    diagram.rename("head", "logits")
    hg.save(diagram, tmp_path / MODEL)
    (tmp_path / "invalid.haibal.json").write_text("{")

    output = run_git("diff")
    assert "The models cannot be compared." in output
    assert f"diff --haibal a/{MODEL} b/{MODEL}" in output
    assert "was head" in output
    assert "values differ in 1 of 2 layers" in output  # The copy found its checkpoint.
    run_git("mv", MODEL, "moved.haibal.json")
    assert f"a/{MODEL} b/moved.haibal.json" in run_git("diff", "-M30", "HEAD")


def test_git_difftool(tmp_path, run_git):
    run_git("config", "difftool.haibal.cmd", f'{COMMAND} diff --base "$MERGED" "$LOCAL" "$REMOTE"')
    hg.save(build_classifier(), tmp_path / MODEL)
    run_git("add", ".")
    hg.save(build_classifier(3), tmp_path / MODEL)
    assert "units: 10 → 3" in run_git("difftool", "-y", "-t", "haibal")


def test_image_is_written_without_a_display(tmp_path):
    hg.save(build_classifier(), tmp_path / "old.haibal.json")
    hg.save(build_classifier(3), tmp_path / MODEL)
    arguments = ["diff", "old.haibal.json", MODEL, "--image", "diff.svg"]
    result = subprocess.run([*shlex.split(COMMAND), *arguments], cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "units: 10 → 3" in (tmp_path / "diff.svg").read_text("utf-8")
