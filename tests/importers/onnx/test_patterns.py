"""Recovery of layers other than attention, and near misses that must stay as operators."""

import re

import numpy as np
import onnx
import pytest

import haibal_gui
from tests.support.onnx_models import assert_matches_source, list_layer_types, save_model

CONSTANTS = {
    **{name: np.float32(x) for name, x in {
        "f0": 0, "f1": 1, "f2": 2, "f3": 3, "f6": 6, "f1000": 1000, "half": 0.5, "root2": 2**0.5,
        "almost_root2": 1.414, "cubic": 0.044715, "tanh_scale": 0.7978846, "epsilon": 0.01,
    }.items()},
    **{name: np.array(x, np.int64) for name, x in {
        "zero": 0, "one": 1, "two": 2, "last": -1, "axis_0": [0], "axis_1": [1], "axis_2": [2],
        "rows": [-1, 6], "groups": [0, 2, -1], "batch_groups": [1, 2, -1], "merged": [0, 0, -1],
        "as_batch": [1, -1, 6, 1], "reduced_axes": [0, 2, 3],
    }.items()},
    "ones": np.ones(2, np.float32),
    "zeros": np.zeros(2, np.float32),
    "gamma": (6,), "beta": (6,), "gamma_1": (6, 1), "beta_1": (6, 1), "table": (9, 6),
    "token": (1, 1, 6), "w1": (6, 4), "w2": (6, 4), "w3": (4, 6), "b1": (4,), "square": (6, 6),
    "kernel": (6, 6, 3), "kernel_2": (6, 6, 1), "bias_1": (1, 6, 1),
}  # fmt: skip
GELU = "a = Div(x, root2) b = Erf(a) c = Add(b, f1) d = Mul(x, c) y = Mul(d, half)"
HARD_SWISH = "a = Add(x, f3) b = Clip(a, f0, f6) c = Div(b, f6) y = Mul(x, c)"
STATISTICS = """mean = ReduceMean<axes=[-1]>(x) centered = Sub(x, mean) squares = Pow(centered, f2)
    variance = ReduceMean<axes=[-1]>(squares) sum = Add(variance, epsilon) root = Sqrt(sum) """
LAYER_NORM = (
    STATISTICS + "unit = Div(centered, root) scaled = Mul(unit, gamma) y = Add(scaled, beta)"
)
RMS_NORM = """squares = Mul(x, x) mean = ReduceMean<axes=[2]>(squares) sum = Add(epsilon, mean)
    root = Sqrt(sum) inverse = Div(f1, root) unit = Mul(x, inverse) y = Mul(gamma, unit)"""
GROUP_NORM = """a = Reshape(x, groups) b = InstanceNormalization(a, ones, zeros) shape = Shape(x)
    c = Reshape(b, shape) d = Mul(c, gamma_1) y = Add(d, beta_1)"""
FUSED_NORM = """a = Reshape(x, as_batch) mean = ReduceMean<axes=[0, 2, 3]>(a) b = Sub(a, mean)
    c = ReduceSumSquare<axes=[0, 2, 3], keepdims=0>(b) variance = Div(c, f6) count = Shape(c)
    means = Squeeze(mean, reduced_axes) scale = Expand(f1, count) offset = Expand(f0, count)
    d = BatchNormalization(a, scale, offset, means, variance) shape = Shape(x)
    e = Reshape(d, shape) f = Mul(e, gamma) y = Add(f, beta)"""
POSITIONS = """shape = Shape(x) length = Gather(shape, one) range = Range(zero, length, one)
    lookup = Gather(table, range) y = Add(x, lookup)"""
CLASS_TOKEN = """shape = Shape(x) batch = Slice(shape, axis_0, axis_1)
    target = Concat<axis=0>(batch, axis_1, axis_1) tokens = Expand(token, target)
    y = Concat<axis=1>(tokens, x)"""
GATED_MLP = """a = MatMul(x, w1) b = Sigmoid(a) gate = Mul(a, b) up = MatMul(x, w2)
    c = Mul(up, gate) y = MatMul(c, w3)"""
CONVOLUTIONS = """a = Transpose<perm=[0, 2, 1]>(x) b = Conv<pads=[1, 1]>(a, kernel) c = Relu(b)
    d = Add(c, bias_1) e = Concat<axis=2>(d, a) f = Conv(e, kernel_2)
    y = Transpose<perm=[0, 2, 1]>(f)"""


def save_operators(directory, body, shape="B, 6, 6", outputs=("y",), **initializers):
    used = {name: x for name, x in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    signature = ", ".join(f"float[] {name}" for name in outputs)
    text = f"g (float[{shape}] x) => ({signature}) {{ {body} }}"
    return save_model(directory, text, **used, **initializers)


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        (GELU, "gelu"),
        ("a = Mul(half, x) b = Div(x, root2) c = Erf(b) d = Add(f1, c) y = Mul(a, d)", "gelu"),
        (
            """a = Pow(x, f3) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, tanh_scale) e = Tanh(d)
            f = Add(e, f1) g = Mul(x, half) y = Mul(g, f)""",
            "gelu_tanh",
        ),
        ("a = Sigmoid(x) y = Mul(a, x)", "silu"),
        ("a = Softplus(x) b = Tanh(a) y = Mul(x, b)", "mish"),
        (HARD_SWISH, "hard_swish"),
        ("a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)", "hard_swish"),
        ("a = Add(x, f3) b = Clip(a, f0, f6) y = Div(b, f6)", "hard_sigmoid"),
    ],
)
def test_activation_is_recovered(tmp_path, body, activation):
    path = save_operators(tmp_path, body)
    _, node, _ = haibal_gui.load(path).nodes.values()
    assert (node.type, node.params) == ("Activation", {"activation": activation})
    assert_matches_source(path)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (GELU.replace("root2", "almost_root2"), "y"),
        (GELU.replace("half", "f2"), "y"),
        (GELU, "yb"),
        ("a = Mul(x, f2) b = Sigmoid(a) y = Mul(x, b)", "y"),
        ("a = HardSigmoid(x) y = Mul(x, a)", "y"),
        ("a = Min(x, f1000) b = Sigmoid(x) y = Mul(a, b)", "y"),
    ],
)
def test_activation_near_miss(tmp_path, body, outputs):
    path = save_operators(tmp_path, body, outputs=outputs)
    activations = {node.params.get("activation") for node in haibal_gui.load(path).nodes.values()}
    assert not activations & {"gelu", "silu", "hard_swish"}
    assert_matches_source(path)


RECOVERED = {
    "layer_norm": (LAYER_NORM, "LayerNormalization"),
    "layer_norm_without_weights": (STATISTICS + "y = Div(centered, root)", "LayerNormalization"),
    "layer_norm_of_channels": (
        re.sub(r"gamma|beta", r"\g<0>_1", LAYER_NORM.replace("[-1]", "[1]")),
        "LayerNormalization",
    ),
    "distributed_layer_norm": (
        STATISTICS
        + """inverse = Reciprocal(root) a = Mul(inverse, gamma) b = Mul(x, a) c = Mul(mean, a)
        d = Sub(beta, c) y = Add(b, d)""",
        "LayerNormalization",
    ),
    "layer_norm_as_batch_norm": (FUSED_NORM, "LayerNormalization"),
    "rms_norm": (RMS_NORM, "RMSNormalization"),
    "group_norm": (GROUP_NORM, "GroupNormalization"),
    "positions": (POSITIONS, "PositionEmbedding"),
    "class_token": (CLASS_TOKEN, "ClassToken"),
    "gated_mlp": (GATED_MLP, "GatedMLP"),
    "layer_scale": ("a = MatMul(x, square) y = Mul(gamma, a)", "Dense LayerScale"),
    "dense_of_rows": (
        "a = Reshape(x, rows) b = Gemm(a, square, beta) shape = Shape(x) y = Reshape(b, shape)",
        "Dense",
    ),
    "global_pooling": ("y = ReduceMax<axes=[1], keepdims=0>(x)", "GlobalMaxPooling1D"),
    "channels_last": (CONVOLUTIONS, "Conv1D Constant Arithmetic Concatenate Conv1D"),
}
# The operators, an intermediate value that is an output too, and the layer that must not appear.
NEAR_MISSES = {
    "mean_of_another_axis": (LAYER_NORM.replace("[-1]>(x)", "[1]>(x)"), "", "LayerNormalization"),
    "fourth_power": (LAYER_NORM.replace("Pow(centered, f2)", "Pow(centered, f6)"), "", "Norm"),
    "uncentered_numerator": (LAYER_NORM.replace("Div(centered", "Div(x"), "", "Norm"),
    "multiplied_by_deviation": (LAYER_NORM.replace("Div(", "Mul("), "", "Norm"),
    "variance_is_used": (LAYER_NORM, "variance", "Norm"),
    "other_numerator": (RMS_NORM.replace("Div(f1", "Div(f2"), "", "Norm"),
    "other_count": (FUSED_NORM.replace("Div(c, f6)", "Div(c, f3)"), "", "LayerNormalization"),
    "offset_positions": (
        POSITIONS.replace(
            "lookup = Gather(table, range)", "a = Add(range, one) lookup = Gather(table, a)"
        ),
        "",
        "PositionEmbedding",
    ),
    "token_at_the_end": (CLASS_TOKEN.replace("tokens, x", "x, tokens"), "", "ClassToken"),
    "gate_is_used": (GATED_MLP, "gate", "GatedMLP"),
    "other_gate_input": ("z = Neg(x) " + GATED_MLP.replace("(x, w2)", "(z, w2)"), "", "GatedMLP"),
}


@pytest.mark.parametrize("case", RECOVERED)
def test_layer_is_recovered(tmp_path, case):
    body, expected_types = RECOVERED[case]
    path = save_operators(tmp_path, body, "B, T, 6" if case == "positions" else "B, 6, 6")
    assert sorted(list_layer_types(path)) == sorted(expected_types.split())
    assert_matches_source(path)


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_stays_as_operators(tmp_path, case):
    body, extra_output, type_name = NEAR_MISSES[case]
    path = save_operators(tmp_path, body, "B, T, 6", ["y", *extra_output.split()])
    assert type_name not in " ".join(list_layer_types(path))
    assert_matches_source(path, T=6)


@pytest.mark.parametrize("old_new", [("groups", "batch_groups"), ("ones, zeros", "ones, ones")])
def test_group_norm_near_miss_keeps_its_reshapes(tmp_path, old_new):
    path = save_operators(tmp_path, GROUP_NORM.replace(*old_new))
    assert len(list_layer_types(path)) > 3
    assert_matches_source(path)


def test_convolutions_stay_channels_first_if_a_value_is_needed_in_that_order(tmp_path):
    path = save_operators(tmp_path, CONVOLUTIONS, outputs="yd")
    assert list_layer_types(path).count("Permute") == 2
    assert_matches_source(path)


def save_recurrent(directory, op_type, attributes, tail, operands="", outputs="y"):
    gate_count = {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    count = 1 + ("bidirectional" in attributes)
    body = f"""steps = Transpose<perm=[1, 0, 2]>(x)
        s, h = {op_type}<hidden_size=3{attributes}>(steps, w, r, b{operands}) {tail}"""
    size = 3 * gate_count
    weights = {"w": (count, size, 6), "r": (count, size, 3), "b": (count, 2 * size)}
    states = {"h0": (count, 2, 3), "peepholes": (count, 9), "lengths": np.array([2, 4], np.int32)}
    weights |= {name: x for name, x in states.items() if name in operands}
    return save_operators(directory, body, "2, T, 6", outputs, **weights)


SEQUENCE = "a = Transpose<perm=[2, 0, 1, 3]>(s) y = Reshape(a, merged)"
BIDIRECTIONAL = ', direction="bidirectional"'
SPLIT_DIRECTIONS = """f = Gather<axis=1>(s, zero) g = Gather<axis=1>(s, one)
    a = Concat<axis=2>(f, g) y = Transpose<perm=[1, 0, 2]>(a)"""


@pytest.mark.parametrize(
    ("op_type", "attributes", "tail", "expected_types"),
    [
        ("LSTM", "", SEQUENCE, ["LSTM"]),
        ("LSTM", "", "y = Gather(h, last)", ["LSTM"]),
        ("LSTM", "", "a = Squeeze(s, axis_1) y = Gather(a, last)", ["LSTM"]),
        ("LSTM", ', direction="reverse"', SEQUENCE, ["LSTM", "Slice"]),
        ("LSTM", BIDIRECTIONAL, SEQUENCE, ["Bidirectional"]),
        ("GRU", BIDIRECTIONAL, SPLIT_DIRECTIONS, ["Bidirectional"]),
        ("GRU", BIDIRECTIONAL, "y = Gather(h, one)", ["Bidirectional"]),
        ("GRU", ", linear_before_reset=1", SEQUENCE, ["GRU"]),
        ("RNN", ', activations=["Relu"]', SEQUENCE, ["SimpleRNN"]),
    ],
)
def test_recurrent_operator_becomes_one_layer(tmp_path, op_type, attributes, tail, expected_types):
    path = save_recurrent(tmp_path, op_type, attributes, tail)
    assert list_layer_types(path) == expected_types
    assert_matches_source(path, T=4)


@pytest.mark.parametrize("attributes", ["", BIDIRECTIONAL])
def test_recurrent_states_are_kept(tmp_path, attributes):
    path = save_recurrent(tmp_path, "LSTM", attributes, SEQUENCE, ', "", h0', "yh")
    assert "OnnxOp:LSTM" not in list_layer_types(path)
    assert_matches_source(path, T=4)


@pytest.mark.parametrize(
    ("attributes", "operands"),
    [
        (", clip=0.5", ""),
        (", input_forget=1", ""),
        (', activations=["Sigmoid", "Tanh", "Relu"]', ""),
        ("", ", lengths"),
        ("", ', "", "", "", peepholes'),
    ],
)
def test_recurrent_near_miss_stays_an_operator(tmp_path, attributes, operands):
    path = save_recurrent(tmp_path, "LSTM", attributes, SEQUENCE, operands)
    assert "OnnxOp:LSTM" in list_layer_types(path)
    assert_matches_source(path, T=4)


def test_export_without_its_embedded_diagram_reopens_as_the_same_layers(tmp_path):
    diagram, path = haibal_gui.Diagram(), tmp_path / "model.onnx"
    lstm = {"type": "LSTM", "params": {"units": 3, "return_sequences": True}}
    layers = {
        "Conv1D": {"filters": 4, "kernel_size": 3, "activation": "silu"},
        "MaxPooling1D": {},
        "PositionEmbedding": {"max_length": 8},
        "LayerNormalization": {},
        "MultiHeadAttention": {"num_heads": 2, "key_dim": 4, "rotary": "half_split"},
        "RMSNormalization": {},
        "Bidirectional": {"layer": lstm},
        "GRU": {"units": 5, "go_backwards": True},
    }
    node = diagram.add("Input", shape=["batch", 12, 2])
    for type_name, params in layers.items():
        node = diagram.add(type_name, node, **params)
    haibal_gui.export(diagram, path)
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    assert list_layer_types(path) == [*layers]
    assert_matches_source(path)
