import numpy as np
import pytest

import haibal_gui
from haibal_gui.analysis.weights.source_validation import (
    get_weight_mapping,
    iter_weight_mappings,
    list_layout_weights,
)
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutError
from haibal_gui.weights.conversion import compute_slot_values, compute_weight_values
from haibal_gui.weights.defaults import apply_defaults
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import make_input, make_node
from tests.support.weight_models import (
    CASES_WITH_WEIGHTS,
    analyze_in_directory,
    analyze_layer_with_block,
    build_case_nodes,
    build_node_chain,
    make_random_array,
    save_arrays,
)

HEADS = {"num_heads": 2, "key_dim": 4}
CONV = {"filters": 5, "kernel_size": [2, 3]}
IMAGE, STEPS = (6, 7, 4), (5, 8)


def from_keras(mapping, weights):
    return {
        name: compute_slot_values(slot, weights.__getitem__)
        for name, slot in mapping.arrays.items()
    }


def to_keras(mapping, arrays):
    return {
        name: compute_weight_values(mapping, name, lambda s: arrays[s.name])
        for name in mapping.weights
    }


@pytest.mark.parametrize("case", CASES_WITH_WEIGHTS, ids=lambda case: case.id)
def test_keras_to_any_layout_and_back_is_the_identity(case):
    layer = analyze_in_directory(None, *build_case_nodes(case)).locate(("it",))
    weights = {
        w.name: make_random_array(*w.sizes, seed=index)
        for index, w in enumerate(layer.result.weights)
    }
    assert [list(w.shape) for w in weights.values()] == case.weights
    for mapping in (
        mapping for layout in LAYOUTS for mapping in iter_weight_mappings(layer, layout)
    ):
        arrays = from_keras(mapping, weights)
        assert [a.shape for a in arrays.values()] == [w.sizes for w in mapping.list_specs()]
        np.testing.assert_equal(to_keras(mapping, arrays), weights)


@pytest.mark.parametrize(
    ("shape", "type_name", "params", "expected"),
    [
        ((4,), "Dense", {"units": 3}, {"weights": (4, 3), "biases": (3,)}),
        (IMAGE, "Conv2D", CONV, {"filters": (5, 4, 2, 3), "biases": (5,)}),
        (IMAGE, "Conv2DTranspose", CONV, {"filters": (5, 4, 2, 3), "biases": (5,)}),
        (
            STEPS,
            "GRU",
            {"units": 2},
            {
                "input_weights": (8, 6),
                "hidden_weights": (2, 6),
                "input_biases": (6,),
                "hidden_biases": (6,),
            },
        ),
        (
            (3,),
            "BatchNormalization",
            {},
            dict.fromkeys(["gamma", "beta", "moving_mean", "moving_var"], (3,)),
        ),
    ],
)
def test_haibal_names_and_shapes(shape, type_name, params, expected):
    layer = analyze_layer_with_block(None, shape, type_name, params).locate(("it",))
    assert [(w.name, w.sizes) for w in list_layout_weights(layer, "haibal")] == list(
        expected.items()
    )


def test_haibal_lists_attention_in_reverse():
    layer = analyze_layer_with_block(None, STEPS, "MultiHeadAttention", HEADS).locate(("it",))
    assert list_layout_weights(layer, "haibal") == list(reversed(layer.result.weights))


@pytest.mark.parametrize(
    ("shape", "type_name", "params", "layout", "reason"),
    [
        (STEPS, "GRU", {"units": 2, "reset_after": False}, "pytorch", "reset_after"),
        (IMAGE, "DepthwiseConv2D", {"kernel_size": 3, "depth_multiplier": 2}, "haibal", "multip"),
        (STEPS, "LayerNormalization", {}, "haibal", "axis 1"),
        ((3, *IMAGE), "ConvLSTM2D", CONV, "pytorch", "no convolutional LSTM"),
    ],
)
def test_layout_rejects_unrepresentable_layer(shape, type_name, params, layout, reason):
    analysis = analyze_layer_with_block(None, shape, type_name, params, layout=layout)
    with pytest.raises(LayoutError, match=reason):
        get_weight_mapping(analysis.locate(("it",)), layout)
    (problem,) = analysis.list_errors()
    assert problem.node == "define" and reason in problem.message


def _wrap_channels_first(module):
    return lambda x: module(x.movedim(-1, 1)).movedim(1, -1)


def _make_rnn_factory(type_name, **options):
    return lambda nn: (
        m := getattr(nn, type_name)(8, 3, batch_first=True, **options),
        lambda x: m(x)[0],
    )


SEQUENCES = {"units": 3, "return_sequences": True}
MODULES = [
    ((8,), "Dense", {"units": 8}, lambda nn: (m := nn.Linear(8, 8), m)),
    (
        IMAGE,
        "Conv2D",
        {"filters": 6, "kernel_size": [2, 3], "groups": 2},
        lambda nn: (m := nn.Conv2d(4, 6, (2, 3), groups=2), _wrap_channels_first(m)),
    ),
    (
        IMAGE,
        "Conv2DTranspose",
        CONV,
        lambda nn: (m := nn.ConvTranspose2d(4, 5, (2, 3)), _wrap_channels_first(m)),
    ),
    (
        IMAGE,
        "DepthwiseConv2D",
        {"kernel_size": 3, "depth_multiplier": 2},
        lambda nn: (m := nn.Conv2d(4, 8, 3, groups=4), _wrap_channels_first(m)),
    ),
    (
        IMAGE,
        "BatchNormalization",
        {"epsilon": 1e-5},
        lambda nn: (m := nn.BatchNorm2d(4), _wrap_channels_first(m)),
    ),
    (
        IMAGE,
        "GroupNormalization",
        {"groups": 2, "epsilon": 1e-5},
        lambda nn: (m := nn.GroupNorm(2, 4), _wrap_channels_first(m)),
    ),
    (
        IMAGE,
        "PReLU",
        {"shared_axes": [1, 2]},
        lambda nn: (m := nn.PReLU(4), _wrap_channels_first(m)),
    ),
    (STEPS, "LayerNormalization", {"epsilon": 1e-5}, lambda nn: (m := nn.LayerNorm(8), m)),
    (STEPS, "RMSNormalization", {"epsilon": 1e-6}, lambda nn: (m := nn.RMSNorm(8, 1e-6), m)),
    (STEPS, "SimpleRNN", SEQUENCES, _make_rnn_factory("RNN")),
    (STEPS, "GRU", SEQUENCES, _make_rnn_factory("GRU")),
    (STEPS, "LSTM", SEQUENCES, _make_rnn_factory("LSTM")),
    (
        STEPS,
        "Bidirectional",
        {"layer": {"type": "LSTM", "params": SEQUENCES}},
        _make_rnn_factory("LSTM", bidirectional=True),
    ),
    (
        STEPS,
        "MultiHeadAttention",
        HEADS,
        lambda nn: (m := nn.MultiheadAttention(8, 2, batch_first=True), lambda x: m(x, x, x)[0]),
    ),
]


def _randomize_state(module):
    state = {k: v for k, v in module.eval().state_dict().items() if "num_batches" not in k}
    for index, (key, tensor) in enumerate(state.items()):
        values = make_random_array(*tensor.shape, seed=index) / 2
        tensor.numpy()[...] = abs(values) if "var" in key else values
    return {key: tensor.numpy() for key, tensor in state.items()}


def _compute_output(analysis, x, **options):
    return next(iter(haibal_gui.run(analysis.diagram, {"x": x}, **options).outputs.values()))


@pytest.mark.reference
@pytest.mark.parametrize(
    ("shape", "type_name", "params", "build_case"), MODULES, ids=[m[1] for m in MODULES]
)
def test_state_dict_reproduces_pytorch_output(tmp_path, shape, type_name, params, build_case):
    torch = pytest.importorskip("torch")
    module, call = build_case(torch.nn)
    state = save_arrays(tmp_path / "w.safetensors", _randomize_state(module))
    analysis = analyze_layer_with_block(
        tmp_path, shape, type_name, params, layout="pytorch", file="w.safetensors"
    )
    assert not analysis.list_problems()
    assert [w.name for w in list_layout_weights(analysis.locate(("it",)), "pytorch")] == list(state)
    x = make_random_array(2, *shape)
    expected = call(torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(_compute_output(analysis, x), expected, atol=1e-4)


@pytest.mark.reference
def test_flatten_order_propagates_through_subnets_norms_and_concatenation(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    parts = {
        "conv": nn.Conv2d(4, 5, (2, 3)),
        "norm": nn.BatchNorm1d(125),
        "head": nn.Linear(130, 2),
    }
    save_arrays(tmp_path / "w.npz", _randomize_state(nn.ModuleDict(parts)))
    flat = build_node_chain(IMAGE, ("flat", "Flatten", {}), ("drop", "Dropout", {"rate": 0.5}))
    analysis = analyze_in_directory(
        tmp_path,
        *build_node_chain(IMAGE, ("conv", "Conv2D", CONV), ("flat", "Flat", {})),
        make_node("norm", "BatchNormalization", "flat", epsilon=1e-5),
        make_node("pool", "GlobalAveragePooling2D", "conv"),
        make_node("both", "Concatenate", ["pool", "norm"]),
        make_node("head", "Dense", "both", units=2),
        subnets={
            "Flat": {
                "nodes": [make_input("input", *IMAGE), make_node("x", "ReLU", "input"), *flat[1:]]
            }
        },
    )
    x = make_random_array(2, *IMAGE)
    image = parts["conv"](torch.from_numpy(x).movedim(-1, 1))
    both = torch.cat([image.mean((2, 3)), parts["norm"](image.relu().flatten(1))], 1)
    actual = _compute_output(analysis, x, weights=tmp_path / "w.npz")
    np.testing.assert_allclose(actual, parts["head"](both).detach().numpy(), atol=1e-3)


@pytest.mark.parametrize(
    "before",
    [
        [("rnn", "LSTM", SEQUENCES)],
        [
            ("conv", "Conv1D", {"filters": 3, "kernel_size": 1}),
            ("swap", "Permute", {"dims": [2, 1]}),
        ],
    ],
)
def test_features_that_are_not_channels_last_are_not_reordered(before):
    layers = [*before, ("flat", "Flatten", {}), ("it", "Dense", {"units": 2})]
    mapping = WeightStore(
        analyze_in_directory(None, *build_node_chain(STEPS, *layers))
    ).get_mapping(("it",), "pytorch")
    assert mapping.arrays["weight"].conversion == "transposed"


@pytest.mark.reference
def test_pytorch_defaults_fix_strided_transposed_convolution_padding(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.ConvTranspose1d(8, 2, 3, stride=2, padding=1, output_padding=1)
    save_arrays(tmp_path / "w.npz", _randomize_state(module))
    params = {"filters": 2, "kernel_size": 3, "strides": 2, "padding": "same"}
    block = {"layout": "pytorch", "file": "w.npz"}
    analysis = analyze_layer_with_block(tmp_path, STEPS, "Conv1DTranspose", params, **block)
    assert len(analysis.list_errors()) == 1
    apply_defaults(analysis, "pytorch")
    x = make_random_array(2, *STEPS)
    actual = _compute_output(analysis, x)
    np.testing.assert_allclose(
        actual, _wrap_channels_first(module)(torch.from_numpy(x)).detach(), atol=1e-4
    )
