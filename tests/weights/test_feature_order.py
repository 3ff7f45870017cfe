"""PyTorch weights after Flatten and Reshape give PyTorch's numbers, or an error that names why."""

import runpy

import numpy as np
import pytest

import haibal_gui as hg
from haibal_gui.analysis.porting.export_marker import MARKER_KEY
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.serialization.arrays import write_arrays
from tests.support.weight_models import make_random_array

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.reference

# They have no input tensor, no computation, or no PyTorch code.
UNTESTABLE_TYPES = {"Input", "Note", "Frame", "Placeholder", "OnnxOp"}
PARAMS = {
    "Arithmetic": {"operation": "multiply", "constant": 2},
    "Math": {"function": "abs"},
    "Cast": {"dtype": "float32"},
    "GroupNormalization": {"groups": 3},
    "EinsumDense": {"equation": "ab,bc->ac", "output_shape": [4]},
    "Slice": {"index": ":, ::-1"},
    "Dot": {"axes": 1},
    "Einsum": {"equation": "bi->bi"},
    "PixelUnshuffle": {"factor": 1},
    "Transpose": {"axes": [0, 2, 1]},
    "Where": {"input_value": 1, "other_value": 2},
    "Squeeze": {"axis": 1},
    "Reduce": {"operation": "max", "axis": 1, "keepdims": True},
    "ExpandDims": {"axis": 1},
    **{f"Cropping{rank}D": {"cropping": 0} for rank in (2, 3)},
    **{f"MaxPooling{rank}D": {"padding": "same"} for rank in (2, 3)},
}
MUST_MATCH_TYPES = {
    *("Activation", "ReLU", "LeakyReLU", "ELU", "PReLU", "Softmax", "Math", "Masking", "Cast"),
    *("Identity", "Dropout", "Arithmetic", "Add", "Multiply", "Concatenate", "Dense", "Flatten"),
    *("BatchNormalization", "LayerNormalization", "RMSNormalization", "UnitNormalization"),
    *("Rescaling", "RepeatVector", "ExpandDims", "Squeeze", "Reduce", "TimeDistributed"),
    *("LSTM", "GRU", "SimpleRNN", "Bidirectional", "GlobalMaxPooling1D", "ZeroPadding1D"),
}


def build_with_layer(type_name, data_format, extra_axis_count):
    """Return Conv2D, Flatten, `extra_axis_count` new axes, the layer, and Dense."""
    diagram, layer_class = hg.Diagram(), LAYER_REGISTRY[type_name]
    shape = [3, 2, 2] if data_format == "channels_first" else [2, 2, 3]
    x = diagram.add("Input", name="x", shape=["batch", *shape])
    x = diagram.add("Conv2D", x, name="conv", filters=3, kernel_size=1, data_format=data_format)
    x = diagram.add("Flatten", x, name="flatten")
    if extra_axis_count:
        x = diagram.add("RepeatVector", x, n=1 if type_name == "Squeeze" else 12)
    for _ in range(extra_axis_count - 1):
        x = diagram.add("ExpandDims", x, axis=1)
    wire_count = sum(port.minimum for port in layer_class.ports.values())
    params = layer_class.get_initial_params() | PARAMS.get(type_name, {})
    params |= {"padding": "same"} if "kernel_size" in params or "pool_size" in params else {}
    x = diagram.add(type_name, *[x] * wire_count, name="layer", **params)
    if type_name == "DefineWeights":
        diagram.set(x, name="conv")
    diagram.add("Output", diagram.add("Dense", x, name="head", units=2))
    return diagram


def save_random_state(module, path):
    """Randomize `module`, and save its state dict as a user's own class would."""
    torch.manual_seed(0)
    state = {key: x for key, x in module.state_dict().items() if key != MARKER_KEY}
    for key, tensor in state.items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in key else -0.5, 0.7)
    write_arrays(path, {key: tensor.numpy() for key, tensor in state.items()})


def run_diagram(diagram, array, weights, **options):
    *_, output = hg.run(diagram, {"x": array}, weights=weights, **options).outputs.values()
    return output


def test_every_layer_declares_its_feature_order():
    assert all(isinstance(layer.feature_order, FeatureOrder) for layer in LAYER_REGISTRY.values())


@pytest.mark.parametrize("type_name", sorted(LAYER_REGISTRY.keys() - UNTESTABLE_TYPES))
def test_layer_between_flatten_and_dense_matches_pytorch_or_is_rejected(type_name, tmp_path):
    if not LAYER_REGISTRY[type_name].ports:
        assert LAYER_REGISTRY[type_name].feature_order is FeatureOrder.DEPENDS
        return
    for extra_axis_count in range(type_name in ("Squeeze", "Reduce", "MatMul"), 5):
        # With channels first, the diagram is the PyTorch model, and nothing is reordered.
        reference = build_with_layer(type_name, "channels_first", extra_axis_count)
        if not hg.resolve(reference).errors():
            break
    hg.export(reference, tmp_path / "model.py", to="pytorch")
    module = runpy.run_path(str(tmp_path / "model.py"))["build_model"]().eval()
    save_random_state(module, weights := tmp_path / "state.npz")
    diagram, image = (
        build_with_layer(type_name, "channels_last", extra_axis_count),
        make_random_array(2, 2, 2, 3),
    )
    try:
        actual = run_diagram(diagram, image, weights, defaults="keras")
    except hg.DiagramError as error:
        assert type_name not in MUST_MATCH_TYPES
        assert "features at flatten channels first" in str(error)
    else:
        expected = module(torch.from_numpy(image).movedim(-1, 1))
        expected = expected[-1] if isinstance(expected, tuple) else expected
        np.testing.assert_allclose(actual, expected.detach(), 1e-4, 1e-4)


def build_chain(shape, *layers):
    diagram = hg.Diagram()
    x = diagram.add("Input", name="x", shape=["batch", *shape])
    for name, type_name, params in layers:
        x = diagram.add(type_name, x, name=name, **params)
    return diagram


CONV = ("conv", "Conv2D", {"filters": 5, "kernel_size": 1})
FLATTEN, HEAD = ("flatten", "Flatten", {}), ("head", "Dense", {"units": 2})


@pytest.mark.parametrize(
    ("shape", "target_shape"),
    [((1, 6, 6), [36]), ((5, 2, 3, 8), [5, 48]), ((4, 4, 8), [128]), ((5, 3), [15])],
)
def test_weights_are_used_as_drawn_without_evidence(shape, target_shape, tmp_path):
    module = nn.ModuleDict({"head": nn.Linear(target_shape[-1], 2)})
    save_random_state(module, weights := tmp_path / "state.npz")
    diagram = build_chain(shape, ("merge", "Reshape", {"target_shape": target_shape}), HEAD)
    array = make_random_array(2, *shape)
    expected = module.head(torch.from_numpy(array).reshape(2, *target_shape)).detach()
    np.testing.assert_allclose(run_diagram(diagram, array, weights), expected, atol=1e-5)


@pytest.mark.parametrize("order", ["channels_first", "as_drawn"])
def test_possible_image_requires_an_order(order, tmp_path):
    module = nn.ModuleDict({"head": nn.Linear(60, 2)})
    save_random_state(module, weights := tmp_path / "state.npz")
    diagram, image = build_chain((4, 5, 3), FLATTEN, HEAD), make_random_array(2, 4, 5, 3)
    with pytest.raises(hg.DiagramError, match=r"at flatten is ambiguous: \[2, 4, 5, 3\]"):
        run_diagram(diagram, image, weights)
    diagram.set("flatten", pytorch_order=order)
    tensor = torch.from_numpy(image).movedim(-1, 1 if order == "channels_first" else -1)
    expected = module.head(tensor.flatten(1)).detach()
    np.testing.assert_allclose(run_diagram(diagram, image, weights), expected, atol=1e-5)


def test_proven_reordering_is_reported_and_can_be_disabled(tmp_path):
    module = nn.ModuleDict({"conv": nn.Conv2d(3, 5, 1), "head": nn.Linear(40, 2)})
    save_random_state(module, weights := tmp_path / "state.npz")
    diagram, image = build_chain((2, 4, 3), CONV, FLATTEN, HEAD), make_random_array(2, 2, 4, 3)
    diagram.use_checkpoint(weights)
    (note,) = hg.resolve(diagram).problems()
    assert (note.node, note.severity) == ("head", "note")
    assert "reordered from channels first" in hg.explain(diagram, "head")
    diagram.set("flatten", pytorch_order="as_drawn")
    assert hg.resolve(diagram).problems() == []
    features = module.conv(torch.from_numpy(image).movedim(-1, 1)).movedim(1, -1).flatten(1)
    expected = module.head(features).detach()
    np.testing.assert_allclose(run_diagram(diagram, image, None), expected, atol=1e-5)


def test_explicit_permute_is_not_reordered_again(tmp_path):
    module = nn.ModuleDict({"conv": nn.Conv2d(3, 5, 1), "head": nn.Linear(40, 2)})
    save_random_state(module, weights := tmp_path / "state.npz")
    conv = ("conv", "Conv2D", CONV[2] | {"data_format": "channels_first"})
    diagram = build_chain((3, 2, 4), conv, ("last", "Permute", {"dims": [2, 3, 1]}), FLATTEN, HEAD)
    image = make_random_array(2, 3, 2, 4)
    expected = module.head(module.conv(torch.from_numpy(image)).movedim(1, -1).flatten(1)).detach()
    np.testing.assert_allclose(run_diagram(diagram, image, weights), expected, atol=1e-5)


def test_sum_of_differently_ordered_features_is_rejected(tmp_path):
    modules = {"conv": nn.Conv2d(3, 5, 1), "mix": nn.Linear(40, 40), "head": nn.Linear(40, 2)}
    save_random_state(nn.ModuleDict(modules), weights := tmp_path / "state.npz")
    diagram = build_chain((2, 4, 3), CONV, FLATTEN, ("mix", "Dense", {"units": 40}))
    diagram.add(
        "Dense", diagram.add("Add", "flatten", "mix", name="residual"), name="head", units=2
    )
    with pytest.raises(hg.DiagramError, match="cannot reproduce that in residual"):
        run_diagram(diagram, make_random_array(2, 2, 4, 3), weights)


@pytest.mark.parametrize("module_class", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("height_width", [(5, 5), (2, 4)])
def test_normalization_over_an_image_is_transposed(module_class, height_width, tmp_path):
    norm = module_class([5, *height_width], eps=1e-5)
    module = nn.ModuleDict({"conv": nn.Conv2d(3, 5, 1), "norm": norm})
    save_random_state(module, weights := tmp_path / "state.npz")
    layer = ("norm", f"{module_class.__name__}alization", {"axis": [1, 2, 3], "epsilon": 1e-5})
    diagram, image = (
        build_chain((*height_width, 3), CONV, layer),
        make_random_array(2, *height_width, 3),
    )
    expected = norm(module.conv(torch.from_numpy(image).movedim(-1, 1))).movedim(1, -1).detach()
    np.testing.assert_allclose(run_diagram(diagram, image, weights), expected, atol=1e-4)

    hg.export(diagram, tmp_path / "model.py", to="pytorch", weights=weights)
    exported = runpy.run_path(str(tmp_path / "model.py"))["build_model"]()
    np.testing.assert_allclose(exported(torch.from_numpy(image)).detach(), expected, atol=1e-4)

    arrays = hg.read_weights(diagram, "norm", layout="pytorch", weights=weights)
    np.testing.assert_array_equal(arrays["weight"], norm.weight.detach())
    diagram.define_weights("norm", arrays, layout="pytorch")
    np.testing.assert_allclose(run_diagram(diagram, image, weights), expected, atol=1e-4)
