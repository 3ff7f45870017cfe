"""Train the exported model, save it the usual way, and run the diagram on that file."""

import os
import subprocess
import sys

import numpy as np
import pytest

from haibal_gui.backends.script_exporter import write_code
from haibal_gui.runtime.inference.runner import run_inference
from tests.support.codegen_models import MODEL_FACTORIES
from tests.support.generated_scripts import (
    TARGETS,
    assert_close,
    build_generated_model,
    compute_outputs,
)

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]

# Keras trains only on a back end with gradients, and a process has one back end.
TRAIN_IN_KERAS = """
import pathlib, runpy, sys
import keras, numpy as np

for directory in map(pathlib.Path, sys.argv[1:]):
    model = runpy.run_path(directory / "model.py")["build_model"]()
    arrays = list(np.load(directory / "inputs.npz").values())
    x = arrays if len(arrays) > 1 else arrays[0]
    before = model.get_weights()
    model.compile(keras.optimizers.Adam(0.01), "mse")
    targets = keras.tree.map_structure(np.ones_like, model.predict_on_batch(x))
    for _ in range(3):
        model.train_on_batch(x, targets)
    assert not np.array_equal(before[0], model.get_weights()[0])
    model.save_weights(directory / "trained.weights.h5")
    model.save(directory / "trained.keras")
    np.savez(directory / "outputs.npz", *keras.tree.flatten(model.predict_on_batch(x)))
    loaded = keras.saving.load_model(directory / "trained.keras", compile=False, safe_mode=False)
    assert loaded.count_params() == model.count_params()
"""


def run_with_checkpoint(analysis, arrays, checkpoint):
    names = [node.name for node in analysis.top.graph.find_by_type("Input")]
    result = run_inference(analysis, dict(zip(names, arrays, strict=True)), checkpoint=checkpoint)
    weight_notes = [note for note in result.notes if "randomly" in note or "unused" in note]
    assert all("weights of dead end are" in note for note in weight_notes)
    return result.outputs.values()


@pytest.fixture(scope="module")
def keras_training_directories(tmp_path_factory):
    pytest.importorskip("jax")
    directories = {model: tmp_path_factory.mktemp(model.__name__) for model in MODEL_FACTORIES}
    for model, directory in directories.items():
        analysis, arrays = model()
        write_code(analysis, directory / "model.py", "keras")
        np.savez(directory / "inputs.npz", *arrays)
    command = [sys.executable, "-c", TRAIN_IN_KERAS, *directories.values()]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
    return directories


@pytest.mark.parametrize("file", ["trained.weights.h5", "trained.keras"])
@pytest.mark.parametrize("model", MODEL_FACTORIES)
def test_keras_weights_round_trip(model, file, keras_training_directories):
    directory = keras_training_directories[model]
    with np.load(directory / "outputs.npz") as expected:
        assert_close(run_with_checkpoint(*model(), directory / file), expected.values())


@pytest.mark.parametrize("model", MODEL_FACTORIES)
def test_pytorch_weights_round_trip_and_reexport(model, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    analysis, arrays = model()
    torch.manual_seed(0)
    module = build_generated_model(analysis, "pytorch", tmp_path)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        results = module(*map(torch.from_numpy, arrays))
        results = results if isinstance(results, tuple) else [results]
        sum((y - 1).square().mean() for y in results).backward()
        optimizer.step()
    assert all(x.grad is not None for name, x in module.named_parameters() if "spare" not in name)
    file = tmp_path / "trained.safetensors"
    save_file(module.state_dict(), file)
    expected = compute_outputs(module, arrays)
    assert_close(run_with_checkpoint(analysis, arrays, file), expected)
    for target in TARGETS:
        assert_close(
            compute_outputs(build_generated_model(analysis, target, tmp_path, file), arrays),
            expected,
        )
