"""Generated PyTorch code applies initializers, regularizers and constraints as Keras does."""

import numpy as np
import pytest

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.generated_scripts import assert_passes_ruff, build_generated_model

pytestmark = pytest.mark.reference


def configure(class_name, **config):
    return {"class_name": class_name, "config": config}


def build_model(diagram, target, directory, checkpoint=None):
    analysis = analyze_diagram(unwrap_diagram(diagram))
    return build_generated_model(analysis, target, directory, checkpoint)


def read_torch_weights(diagram, model, layer, directory):
    from safetensors.torch import save_file

    save_file(model.state_dict(), directory / "state.safetensors")
    return hg.read_weights(diagram, layer, weights=directory / "state.safetensors")


KERNEL = {
    "kernel_regularizer": configure("L1L2", l1=0.1, l2=0.3),
    "kernel_constraint": configure("MaxNorm", max_value=0.4),
    "bias_regularizer": "l1",
    "bias_constraint": "non_neg",
}
RECURRENT = {
    **KERNEL,
    "units": 3,
    "recurrent_regularizer": "l2",
    "recurrent_constraint": "unit_norm",
}
CASES = [
    ("Dense", {**KERNEL, "units": 3, "activity_regularizer": "l2"}),
    ("Dense", {"units": 3, "kernel_regularizer": configure("OrthogonalRegularizer", factor=2)}),
    ("Conv1D", {**KERNEL, "filters": 2, "kernel_size": 3}),
    ("DepthwiseConv1D", {"kernel_size": 3, "depthwise_constraint": configure("UnitNorm", axis=1)}),
    ("SeparableConv1D", {"filters": 2, "kernel_size": 3, "pointwise_regularizer": "l2"}),
    ("LSTM", RECURRENT),
    ("GRU", RECURRENT),
    ("Bidirectional", {"layer": {"type": "GRU", "params": RECURRENT}}),
    ("MultiHeadAttention", {**KERNEL, "num_heads": 2, "key_dim": 2}),
    ("BatchNormalization", {"gamma_regularizer": "l2", "beta_constraint": "min_max_norm"}),
    ("ActivityRegularization", {"l1": 0.2, "l2": 0.1}),
]


@pytest.mark.parametrize(("type_name", "params"), CASES)
def test_penalty_and_constraints_match_keras(type_name, params, tmp_path):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    diagram = hg.Diagram()
    diagram.add(type_name, diagram.add("Input", shape=["batch", 5, 4]), name="layer", **params)
    initial = {} if type_name == "ActivityRegularization" else hg.read_weights(diagram, "layer")
    random_weights = {
        name: rng.normal(size=values.shape) + 9 * ("variance" in name)
        for name, values in initial.items()
    }
    defined = hg.Diagram.copy_of(diagram)
    if random_weights:
        defined.define_weights("layer", random_weights)
    reference, model = (build_model(defined, x, tmp_path) for x in ("keras", "pytorch"))
    inputs = rng.normal(size=(3, 5, 4)).astype("f4")
    reference(inputs)
    for _ in range(2):  # A penalty belongs to the last call only.
        model.eval()(torch.from_numpy(inputs))
    penalty = model.compute_penalty().item() if hasattr(model, "compute_penalty") else 0
    assert penalty == pytest.approx(sum(map(float, reference.losses)), rel=1e-4)
    if hasattr(model, "apply_constraints"):
        model.apply_constraints()
    actual = read_torch_weights(diagram, model, "layer", tmp_path) if random_weights else {}
    for values, weight in zip(actual.values(), reference.weights, strict=True):
        expected = weight.constraint(weight.value) if weight.constraint else weight.value
        np.testing.assert_allclose(values, expected, atol=1e-5)
    assert_passes_ruff(tmp_path)


def test_initializers_apply_inside_a_repeated_subnet(tmp_path):
    diagram = hg.Diagram()
    x = diagram.add("Input", shape=["batch", 3, 200])
    constant = configure("Constant", value=0.25)
    x = diagram.add("Dense", x, units=200, kernel_initializer="he_normal", name="dense")
    instance = diagram.create_subnet("Block", [x])
    diagram.set(instance, repeat=2)
    diagram.add("LSTM", instance, units=2, bias_initializer=constant, name="lstm")
    model = build_model(diagram, "pytorch", tmp_path)
    kernel = read_torch_weights(diagram, model, [instance, 1, "dense"], tmp_path)["kernel"]
    assert kernel.std() == pytest.approx((2 / 200) ** 0.5, rel=0.03)
    bias = read_torch_weights(diagram, model, "lstm", tmp_path)["bias"]
    assert bias.tolist() == [0.25, 0.25, 1, 1, 0.25, 0.25, 0.25, 0.25]  # unit_forget_bias.
    assert_passes_ruff(tmp_path)
