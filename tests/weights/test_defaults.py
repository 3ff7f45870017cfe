"""Parameters whose default differs in PyTorch are an error until the user chooses a framework."""

import json
import runpy

import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui as hg
from haibal_gui.cli import commands
from haibal_gui.serialization.arrays import write_arrays
from tests.support.weight_models import make_random_array
from tests.weights.test_feature_order import build_chain, run_diagram, save_random_state

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.reference

SAME = {"strides": 2, "padding": "same"}
NO_AFFINE = {"center": False, "scale": False}
# The layer after a convolution, and the module that a PyTorch model has there.
CASES = {
    "batch norm": ("BatchNormalization", {}, nn.BatchNorm2d(4)),
    "group norm": ("GroupNormalization", {"groups": 2}, nn.GroupNorm(2, 4)),
    "no affine": (
        "GroupNormalization",
        {"groups": 2} | NO_AFFINE,
        nn.GroupNorm(2, 4, affine=False),
    ),
    "slope": ("LeakyReLU", {}, nn.LeakyReLU()),
    "activation": ("Activation", {"activation": "leaky_relu"}, nn.LeakyReLU()),
    "convolution": ("Conv2D", {"filters": 2, "kernel_size": 3} | SAME, nn.Conv2d(4, 2, 3, 2, 1)),
    "max pooling": ("MaxPooling2D", {"pool_size": 3} | SAME, nn.MaxPool2d(3, 2, 1)),
    "average pooling": ("AveragePooling2D", {"pool_size": 3} | SAME, nn.AvgPool2d(3, 2, 1)),
    "bicubic": ("UpSampling2D", {"interpolation": "bicubic"}, nn.Upsample(None, 2, "bicubic")),
}
CONV = ("conv", "Conv2D", {"filters": 4, "kernel_size": 1})
IMAGE = make_random_array(2, 4, 6, 3)


def build_case(case_name, weights):
    """Return the diagram and PyTorch's output for `IMAGE`, and write the state dict."""
    type_name, params, layer = CASES[case_name]
    module = nn.ModuleDict({"conv": nn.Conv2d(3, 4, 1), "layer": layer}).eval()
    save_random_state(module, weights)
    expected = layer(module.conv(torch.from_numpy(IMAGE).movedim(-1, 1))).movedim(1, -1)
    return build_chain(IMAGE.shape[1:], CONV, ("layer", type_name, params)), expected.detach()


@pytest.mark.parametrize("case_name", CASES)
def test_unset_parameter_is_an_error_until_defaults_are_chosen(case_name, tmp_path):
    diagram, expected = build_case(case_name, weights := tmp_path / "state.npz")
    with pytest.raises(hg.DiagramError, match=r"defaults differ in 1 layer: layer \(.*--defaults"):
        run_diagram(diagram, IMAGE, weights)
    actual = run_diagram(diagram, IMAGE, weights, defaults="pytorch")
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
    assert not np.allclose(
        run_diagram(diagram, IMAGE, weights, defaults="keras"), actual, 1e-5, 1e-5
    )


@pytest.mark.parametrize("target", ["keras", "pytorch"])
@pytest.mark.parametrize("case_name", ["activation", "bicubic"])
def test_exported_code_has_pytorch_variants(case_name, target, tmp_path):
    from tests.support.generated_scripts import compute_outputs

    pytest.importorskip("keras")
    diagram, expected = build_case(case_name, weights := tmp_path / "state.npz")
    hg.export(diagram, tmp_path / "model.py", to=target, weights=weights, defaults="pytorch")
    model = runpy.run_path(str(tmp_path / "model.py"))["build_model"]()
    np.testing.assert_allclose(compute_outputs(model, [IMAGE])[0], expected, 1e-5, 1e-5)


@pytest.mark.parametrize("module_class", [nn.LayerNorm, nn.RMSNorm])
def test_saved_defaults_apply_to_later_blocks(module_class, tmp_path):
    norm, array = module_class(6), make_random_array(2, 6) * 1e-3
    state = {key: tensor.numpy() for key, tensor in norm.state_dict().items()}
    type_name = f"{module_class.__name__}alization"
    diagram = build_chain([6], ("first", type_name, {}), ("second", type_name, {}))
    diagram.define_weights("second", state, layout="pytorch")
    assert [error.node for error in hg.resolve(diagram).errors()] == ["second"]
    diagram.define_weights("second", state, layout="pytorch", defaults="pytorch")
    hg.save(diagram, tmp_path / "model.haibal.json")
    diagram = hg.load(tmp_path / "model.haibal.json")
    diagram.define_weights("first", state, layout="pytorch")
    expected = norm(torch.from_numpy(array)).detach()
    actual = hg.run(diagram, {"x": array}, probes=["first"]).probed
    np.testing.assert_allclose(*actual.values(), expected, 1e-4, 1e-5)


def test_layers_with_keras_weights_keep_keras_defaults():
    layers = [("keras_norm", "LayerNormalization", {}), ("keras_slope", "LeakyReLU", {})]
    diagram = build_chain(
        [2], *layers, ("norm", "LayerNormalization", {}), ("slope", "LeakyReLU", {})
    )
    diagram.define_weights("keras_norm", [[1, 1], [0, 0]])
    diagram.define_weights("norm", [[1, 1], [0, 0]], layout="pytorch", defaults="pytorch")
    params = [diagram.nodes[name].params for name in ("keras_norm", "keras_slope", "norm", "slope")]
    assert params == [{}, {}, {"epsilon": 1e-5}, {"negative_slope": 0.01}]


def test_commands_accept_and_save_defaults_option(tmp_path):
    diagram, _ = build_case("batch norm", weights := tmp_path / "state.npz")
    diagram.use_checkpoint(weights)
    hg.save(diagram, source := tmp_path / "model.haibal.json")
    destination, runner = tmp_path / "answered.haibal.json", CliRunner()

    def get_status(*arguments):
        return runner.invoke(commands, list(map(str, arguments))).exit_code

    assert get_status("shapes", source) == 1
    assert get_status("shapes", source, "--defaults", "pytorch") == 0
    assert get_status("export", source, destination, "--defaults", "keras") == 0
    assert json.loads(destination.read_text())["defaults"] == "keras"
    assert get_status("run", destination, "--seed", 0, "--output", tmp_path / "out.npz") == 0


def test_weights_from_exported_script_need_no_defaults_option(tmp_path):
    layers = [("flatten", "Flatten", {}), ("norm", "LayerNormalization", {})]
    diagram = build_chain(IMAGE.shape[1:], *layers, ("head", "Dense", {"units": 2}))
    hg.export(diagram, tmp_path / "model.py", to="pytorch")
    model = runpy.run_path(str(tmp_path / "model.py"))["build_model"]().eval()
    nn.init.normal_(model.norm.weight)
    model.load_state_dict(state := model.state_dict(), strict=True)
    write_arrays(trained := tmp_path / "trained.npz", {k: x.numpy() for k, x in state.items()})
    expected = model(torch.from_numpy(IMAGE * 0.01)).detach()
    diagram.use_checkpoint(trained)
    assert hg.resolve(diagram).problems() == []
    result = hg.run(diagram, {"x": IMAGE * 0.01})
    assert result.notes == []
    np.testing.assert_allclose(result.outputs["head"], expected, 1e-4, 1e-5)

    for name in ("exported.npz", "exported.safetensors"):
        hg.export(diagram, tmp_path / name, layout="pytorch")
        actual = run_diagram(diagram, IMAGE * 0.01, tmp_path / name)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
    assert set(np.load(tmp_path / "exported.npz")) == set(dict(model.named_parameters()))


def test_unknown_framework_is_rejected():
    with pytest.raises(hg.EditError, match='"pytorch" or "keras"'):
        hg.resolve(hg.Diagram(), defaults="tensorflow")
