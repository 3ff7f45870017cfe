"""Export a diagram, and run or lint the script."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from haibal_gui.backends.script_exporter import write_code

os.environ.setdefault("KERAS_BACKEND", "numpy")

TARGETS = ("keras", "pytorch")


def build_generated_model(analysis, target, directory, checkpoint=None):
    pytest.importorskip("keras" if target == "keras" else "torch")
    write_code(analysis, directory / f"{target}_model.py", target, checkpoint)
    return runpy.run_path(str(directory / f"{target}_model.py"))["build_model"]()


def compute_outputs(model, arrays):
    arrays = [array.copy() for array in arrays]
    if hasattr(model, "layers"):
        results = model(arrays if len(arrays) > 1 else arrays[0], training=False)
    else:
        torch = pytest.importorskip("torch")
        with torch.no_grad():
            results = model.eval()(*map(torch.from_numpy, arrays))
    results = results if isinstance(results, list | tuple) else [results]
    return [np.asarray(x.detach() if hasattr(x, "detach") else x) for x in results]


def assert_close(actual_arrays, expected):
    for actual, reference in zip(actual_arrays, expected, strict=True):
        assert actual.shape == np.shape(reference)
        np.testing.assert_allclose(actual, reference, 2e-4, 2e-4)


def assert_passes_ruff(directory):
    pytest.importorskip("ruff")
    for command in (["check", "--extend-select", "I,B,E4,E7,F"], ["format", "--diff"]):
        process = subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "."],
            cwd=directory,
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, process.stdout + process.stderr
