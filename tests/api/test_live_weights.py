"""`weights=` and `use_checkpoint` take live PyTorch and Keras objects."""

import os

import numpy as np
import pytest

import haibal_gui as hg

os.environ.setdefault("KERAS_BACKEND", "numpy")

SAMPLE = np.array([[1, -2, 3]], "float32")


def build_diagram():
    diagram = hg.Diagram()
    hidden = diagram.add("Dense", diagram.add("Input", name="x", shape=["batch", 3]), units=3)
    diagram.rename(hidden, "hidden")
    diagram.add("Dense", "hidden", name="head", units=3)
    return diagram


@pytest.mark.reference
def test_pytorch_objects_are_weights_and_inputs(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.ModuleDict({"head": torch.nn.Linear(3, 3), "hidden": torch.nn.Linear(3, 3)})
    x, diagram = torch.tensor(SAMPLE, requires_grad=True), build_diagram()
    expected = module.head(module.hidden(x))
    torch.save(module.state_dict(), tmp_path / "state.pt")
    for weights in (module, dict(module.named_parameters()), tmp_path / "state.pt"):
        assert hg.compare(diagram, {"head": expected}, {"x": x}, weights=weights).first is None

    diagram.use_checkpoint(module.state_dict())
    diagram.define_weights("head", dict(module.head.named_parameters()), layout="pytorch")
    hg.save(diagram, tmp_path / "model.haibal.json")
    assert len(list((tmp_path / "model.weights").iterdir())) == 1
    actual = hg.run(hg.load(tmp_path / "model.haibal.json"), {"x": x}).outputs["head"]
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-6)


@pytest.mark.reference
def test_keras_model_is_weights():
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(3, name=name) for name in ("hidden", "head")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    actual = hg.run(build_diagram(), {"x": SAMPLE}, weights=model).outputs["head"]
    np.testing.assert_allclose(actual, model(SAMPLE), atol=1e-6)


def test_other_object_is_refused_by_argument_name():
    with pytest.raises(hg.EditError, match="weights is 3"):
        hg.run(build_diagram(), seed=0, weights=3)
