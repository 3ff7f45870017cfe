"""Importing a Python file or a .pt2 archive in another Python environment."""

import runpy
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui
from haibal_gui import HaibalError, cli
from haibal_gui.importers.torch.process import parse_input_spec
from haibal_gui.io.torch_import import import_source

MODEL_SOURCE = """
import importlib.util, sys, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.dropout, self.head = nn.Embedding(5, 3), nn.Dropout(0.4), nn.Linear(3, 2)

    def forward(self, ids, unused=None, offset=None):
        return self.head(self.dropout(self.words(ids)) + offset)

def build():
    assert importlib.util.find_spec("haibal_gui") is None
    return Model()
"""
INPUTS = {"ids": np.array([[0, 4, 2]] * 5), "offset": np.float32([1, 2, 3])}


@pytest.fixture
def model_path(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL_SOURCE)
    return path


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An empty virtual environment."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


def assert_matches_model(diagram, model_path):
    import torch

    model = runpy.run_path(str(model_path))["Model"]().eval()
    expected = model(**{name: torch.from_numpy(array) for name, array in INPUTS.items()})
    (actual,) = haibal_gui.run(diagram, INPUTS).outputs.values()
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-6)


@pytest.mark.reference
def test_function_runs_in_an_environment_without_haibal(model_path, environment, tmp_path):
    pytest.importorskip("torch")
    (site_packages,) = environment.glob("**/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "haibal" not in entry.name:
            (site_packages / entry.name).symlink_to(entry)
    inputs = ["ids=batch,length:int64", "offset=3"]
    diagram, _ = import_source(f"{model_path}:build", inputs, str(environment))
    assert_matches_model(diagram, model_path)


@pytest.mark.reference
def test_archive_keeps_dynamic_axes_and_dropout(model_path, tmp_path):
    torch = pytest.importorskip("torch")
    program = torch.export.export(
        runpy.run_path(str(model_path))["Model"]().eval(),
        (torch.zeros(2, 3, dtype=torch.int64),),
        {"offset": torch.ones(3)},
        dynamic_shapes={"ids": {0: torch.export.Dim("batch")}, "offset": None},
    )
    torch.export.save(program, tmp_path / "model.pt2")
    arguments = ["import", str(tmp_path / "model.pt2"), str(tmp_path / "model.haibal.json")]
    result = CliRunner().invoke(cli.commands, arguments, catch_exceptions=False)
    assert (result.exit_code, result.output) == (0, "haibal: Running the code in model.pt2.\n")
    diagram = haibal_gui.load(tmp_path / "model.haibal.json")
    assert_matches_model(diagram, model_path)
    assert diagram.nodes["dropout"].params == {"rate": 0.4}
    with pytest.raises(HaibalError, match="haibal import"):
        haibal_gui.load(tmp_path / "model.pt2")


def test_environment_without_torch_gives_the_install_command(model_path, environment):
    with pytest.raises(HaibalError, match=r"run: \S*env\S*python\S* -m pip install torch onnxs"):
        import_source(f"{model_path}:build", ["x=2"], str(environment))


def test_input_spec_has_symbols_example_sizes_and_dtype():
    spec = parse_input_spec("image=batch, 3, height=224, width:float16")
    assert (spec.name, spec.shape, spec.dtype) == ("image", [2, 3, 224, 32], "float16")
    assert spec.symbols == {0: "batch", 2: "height", 3: "width"}


@pytest.mark.parametrize(
    ("source", "inputs", "python", "message"),
    [
        ("model.py", [], None, "neither FILE.py:FUNCTION nor"),
        ("absent.py:build", [], None, "absent.py does not exist"),
        ("model.pt2", ["x=2"], None, "has its own example inputs"),
        ("model.py:build", ["x=2", "x=3"], None, "same name"),
        ("model.py:build", ["x=2"], "absent/python", "neither a Python interpreter nor"),
        *[
            ("model.py:build", [x], None, "is not NAME=SHAPE")
            for x in ("x", "x=0", "x=2,,", "x=2:f")
        ],
    ],
)
def test_bad_arguments_are_named(model_path, monkeypatch, source, inputs, python, message):
    monkeypatch.chdir(model_path.parent)
    with pytest.raises(HaibalError, match=message):
        import_source(source, inputs, python)
