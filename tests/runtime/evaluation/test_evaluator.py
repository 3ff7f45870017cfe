"""Metrics, checked by hand arithmetic on a model that outputs its input."""

import json
import subprocess
import sys

import numpy as np
import pytest

import haibal_gui as hg


def build_identity(width, batch="batch"):
    diagram = hg.Diagram()
    diagram.add("Output", diagram.add("Input", shape=[batch, width], name="x"), name="out")
    return diagram


def test_classification_metrics(tmp_path):
    scores, labels = np.eye(3)[[0, 0, 1, 1, 1]], ["ant", "bee", "bee", "bee", "cat"]
    np.savez(tmp_path / "data.npz", scores=scores, labels=labels)
    result = hg.evaluate(build_identity(3, batch=1), tmp_path / "data.npz").outputs["out"]
    assert result.accuracy == 3 / 5
    assert result.confusion_matrix.tolist() == [[1, 0, 0], [1, 2, 0], [0, 1, 0]]
    assert [tuple(row.values()) for row in result.list_class_metrics()] == [
        ("ant", 1 / 2, 1, 1),
        ("bee", 2 / 3, 2 / 3, 3),
        ("cat", None, 0, 1),
    ]
    assert result.find_rows(1, 1).tolist() == [2, 3]


def test_saved_class_names_decide_the_indices(tmp_path):
    diagram = build_identity(3)
    diagram.set_training(class_names={"out": ["cat", "bee", "ant"]})
    np.savez(tmp_path / "data.npz", scores=np.eye(3)[[2, 0]], labels=["ant", "cat"])
    assert hg.evaluate(diagram, tmp_path / "data.npz").metrics["accuracy"] == 1
    np.savez(tmp_path / "other.npz", scores=np.eye(3)[[2, 0]], labels=["ant", "dog"])
    with pytest.raises(hg.DiagramError, match='contains "dog"'):
        hg.evaluate(diagram, tmp_path / "other.npz")


def test_command_reports_regression_errors_without_torch(tmp_path):
    hg.save(build_identity(1), tmp_path / "model.haibal.json")
    (tmp_path / "data.csv").write_text("measured,estimate\n1.5,4.5\n2.5,-1.5\n")
    arguments = ["evaluate", "model.haibal.json", "--data", "data.csv", "--target", "measured"]
    code = "import sys; sys.modules['torch'] = None; from haibal_gui.cli import main; main()"
    output = subprocess.check_output(
        [sys.executable, "-c", code, *arguments, "--json"], cwd=tmp_path
    )
    assert json.loads(output) == {"sample_count": 2, "mae": 3.5, "rmse": 12.5**0.5}
