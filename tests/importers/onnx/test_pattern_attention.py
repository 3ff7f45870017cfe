"""Recovery of attention. ONNX Runtime on the original file gives the expected numbers."""

import numpy as np
import pytest

import haibal_gui
from tests.support.onnx_models import (
    assert_matches_source,
    assert_outputs_equal,
    generate_feeds,
    list_layers,
    run_reference,
    save_model,
)

ATTENTION_TYPES = ("MultiHeadAttention", "GroupQueryAttention")
INTEGERS = {
    "zero": 0, "one": 1, "window": 40, "axis_0": [0], "axis_1": [1], "axis_2": [2], "axis_3": [3],
    "axes_1_2": [1, 2], "half": [2], "end": [4], "heads": [0, 0, -1, 4], "merged": [0, 0, 16],
    "copies": [1, 1, 2, 1, 1], "grouped": [0, 4, -1, 4], "packed": [0, 0, 4, 12],
    "sixteen": 16, "last_bucket": 31, "thirds": [4, 4, 4], "partners": [1, 0, 3, 2],
}  # fmt: skip
FLOATS = {
    "f0": 0, "f1": 1, "f2": 2, "f3": 3, "lowest": -3.4e38, "weak": -3, "minus_inf": -np.inf,
    "frequencies": [1, 0.1, 1, 0.1], "unrelated": [1, 0.1, 0.5, 0.1],
    "f16": 16, "log8": np.log(8), "signed_frequencies": [-1, 1, -0.01, 0.01],
}  # fmt: skip
WEIGHTS = {"wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "wo": (16, 16), "bq": (16,)}
STEPS = {
    "positions": """shape = Shape(x) length = Gather(shape, one) range = Range(zero, length, one)
        rows = Unsqueeze(range, axis_1) distances = Sub(rows, range) times = Cast<to=1>(rows)
        causal = GreaterOrEqual(distances, zero) keys = Unsqueeze(mask, axes_1_2)
        tokens = Cast<to=9>(keys)""",
    "projections": """q0 = MatMul(x, wq) q1 = Add(q0, bq) q2 = Reshape(q1, heads)
        k1 = MatMul(x, wk) k2 = Reshape(k1, heads) v1 = MatMul(x, wv) v2 = Reshape(v1, heads)""",
    "transposes": " ".join(f"{x}3 = Transpose<perm=[0, 2, 1, 3]>({x}2)" for x in "qkv"),
    "q": "q = Identity(q3)",
    "k": "k = Identity(k3)",
    "v": "v = Identity(v3)",
    "product": "kt = Transpose<perm=[0, 1, 3, 2]>(k) product = MatMul(q, kt)",
    "scale": "s = Div(product, f2)",
    "mask": "masked = Identity(s)",
    "softmax": "p = Softmax(masked)",
    "merge": "a = MatMul(p, v) at = Transpose<perm=[0, 2, 1, 3]>(a) m = Reshape(at, merged)",
    "output": "y = MatMul(m, wo)",
}


def save_attention(directory, weights=(), outputs="", **steps):
    constants = {name: np.array(x, np.int64) for name, x in INTEGERS.items()}
    constants |= {name: np.array(x, np.float32) for name, x in FLOATS.items()}
    generator = np.random.default_rng(1)
    for name, shape in (WEIGHTS | dict(weights)).items():
        constants[name] = generator.standard_normal(shape, np.float32) / 4
    body = "\n".join((STEPS | steps).values())
    text = f"g (float[B, T, 16] x, int64[B, T] mask) => (float[B, T, 16] y{outputs}) {{ {body} }}"
    return save_model(directory, text, **constants)


def find_attention(path):
    """Return the attention node or None, after a check with right, left and complete padding."""
    feeds = generate_feeds(path, B=4, T=50)
    feeds["mask"] = np.ones((4, 50), np.int64)
    feeds["mask"][1, 30:] = feeds["mask"][2, :5] = feeds["mask"][3] = 0
    assert_matches_source(path, feeds)
    return next((node for node in list_layers(path) if node.type in ATTENTION_TYPES), None)


def write_rotation(x, frequencies="frequencies", negated="second"):
    order = f"{x}_negated, {x}_first" if negated == "second" else f"{x}_second, {x}_negated"
    return f"""{x}_angles = Mul(times, {frequencies}) {x}_cos = Cos({x}_angles)
        {x}_sin = Sin({x}_angles) {x}_first = Slice({x}3, axis_0, half, axis_3)
        {x}_second = Slice({x}3, half, end, axis_3) {x}_negated = Neg({x}_{negated})
        {x}_swapped = Concat<axis=3>({order}) {x}_a = Mul({x}3, {x}_cos)
        {x}_b = Mul({x}_swapped, {x}_sin) {x} = Add({x}_a, {x}_b)"""


def write_interleaved_rotation(x):
    return f"""{x}_angles = Mul(times, signed_frequencies) {x}_cos = Cos({x}_angles)
        {x}_sin = Sin({x}_angles) {x}_swapped = Gather<axis=3>({x}3, partners)
        {x}_a = Mul({x}3, {x}_cos) {x}_b = Mul({x}_swapped, {x}_sin) {x} = Add({x}_a, {x}_b)"""


def write_repetition(x, axis="axis_2", copies="copies"):
    return f"""{x}4 = Unsqueeze({x}3, {axis}) {x}5 = Expand({x}4, {copies})
        {x} = Reshape({x}5, grouped)"""


def write_mask(condition, fill="lowest"):
    return f"{condition} bias = Where(allowed, f0, {fill}) masked = Add(s, bias)"


GROUPED_WEIGHTS = {"wk": (16, 8), "wv": (16, 8)}
NAN_GUARD = "p0 = Softmax(masked) is_nan = IsNaN(p0) p = Where(is_nan, f0, p0)"
RECOVERED = {
    "plain": ({}, {"num_heads": 4, "key_dim": 4, "score_scale": None, "use_query_bias": True}, ""),
    "scale_on_query": (
        {"q": "q = Div(q3, f2)", "scale": "s = Identity(product)"},
        {"score_scale": None},
        "",
    ),
    "other_scale": ({"scale": "s = Mul(f3, product)"}, {"score_scale": 3}, ""),
    "packed_by_head": (
        {
            "projections": """all = MatMul(x, w) by_head = Reshape(all, packed)
                q2, k2, v2 = Split<axis=3>(by_head, thirds)""",
            "weights": {"w": (16, 48)},
        },
        {"num_heads": 4, "use_bias": False},
        "",
    ),
    "grouped": (
        {"k": write_repetition("k"), "v": write_repetition("v"), "weights": GROUPED_WEIGHTS},
        {"num_query_heads": 4, "num_key_value_heads": 2},
        "",
    ),
    "broadcast_key": ({"weights": {"wk": (16, 4), "wv": (16, 4)}}, {"num_key_value_heads": 1}, ""),
    "rotary": (
        {"q": write_rotation("q"), "k": write_rotation("k")},
        {"rotary": "half_split", "rotary_base": 100},
        "",
    ),
    "interleaved_rotary": (
        {"q": write_interleaved_rotation("q"), "k": write_interleaved_rotation("k")},
        {"rotary": "interleaved", "rotary_base": None},
        "",
    ),
    "causal": ({"mask": "masked = Where(causal, s, minus_inf)"}, {"use_causal_mask": True}, ""),
    "window_longer_than_short_probes": (
        {"mask": write_mask("near = Less(distances, window) allowed = And(near, causal)")},
        {"use_causal_mask": True, "sliding_window": 40},
        "",
    ),
    "arithmetic_padding": (
        {
            "mask": """floats = Cast<to=1>(keys) padding = Sub(f1, floats)
                bias = Mul(padding, lowest) masked = Add(bias, s)"""
        },
        {"use_causal_mask": None},
        "padding_mask",
    ),
    "causal_and_padding": (
        {"mask": write_mask("allowed = And(causal, tokens)")},
        {"use_causal_mask": True},
        "padding_mask",
    ),
    "grouped_causal_and_padding": (
        {
            **{x: write_repetition(x) for x in "kv"},
            "mask": write_mask("allowed = And(causal, tokens)"),
            "weights": GROUPED_WEIGHTS,
        },
        {"num_key_value_heads": 2, "zero_blind_queries": False},
        "padding_mask",
    ),
    "head_norm": (
        {
            **{x: f"{x} = LayerNormalization<epsilon=0.01>({x}3, {x}_scale, offset)" for x in "qk"},
            "weights": {"q_scale": (4,), "k_scale": (4,), "offset": (4,)},
        },
        {"qk_norm": "layer", "qk_norm_epsilon": 0.01},
        "",
    ),
    "zeros_for_empty_samples": (
        {"mask": write_mask("allowed = Identity(tokens)", "minus_inf"), "softmax": NAN_GUARD},
        {"use_causal_mask": None},
        "padding_mask",
    ),
    "zeros_for_fully_masked_queries": (
        {"mask": write_mask("allowed = And(causal, tokens)", "minus_inf"), "softmax": NAN_GUARD},
        {"use_causal_mask": True},
        "padding_mask",
    ),
    "keys_first": (
        {
            "product": "qt = Transpose<perm=[0, 1, 3, 2]>(q) product = MatMul(k, qt)",
            "mask": write_mask("allowed = LessOrEqual(distances, zero)"),
            "softmax": "p0 = Softmax<axis=2>(masked) p = Transpose<perm=[0, 1, 3, 2]>(p0)",
        },
        {"use_causal_mask": True},
        "",
    ),
    "einsum": (
        {
            "product": 'product = Einsum<equation="aecd,abcd->acbe">(k2, q2)',
            "merge": 'a = Einsum<equation="acbe,aecd->abcd">(p, v2)',
            "output": 'y = Einsum<equation="abcd,cde->abe">(a, wo)',
            "weights": {"wo": (4, 4, 16)},
        },
        {"num_heads": 4},
        "",
    ),
    # Near misses of the masks, which become explicit inputs.
    "shifted_diagonal": (
        {"mask": write_mask("allowed = LessOrEqual(distances, one)")},
        {"use_causal_mask": None},
        "attention_mask",
    ),
    "other_padding_id": (
        {"mask": write_mask("padding = Equal(keys, one) allowed = Not(padding)")},
        {},
        "attention_mask",
    ),
    "weak_fill": (
        {"mask": write_mask("allowed = And(causal, tokens)", "weak")},
        {"use_causal_mask": None},
        "attention_bias",
    ),
    "separate_masks": (
        {
            "mask": """early = Where(causal, s, lowest) bias = Where(tokens, f0, lowest)
                masked = Add(early, bias)"""
        },
        {},
        "attention_bias",
    ),
    "causal_and_bias": (
        {
            "mask": """offsets = Cast<to=1>(distances) bias = Mul(offsets, slopes)
                biased = Add(s, bias) masked = Where(causal, biased, lowest)""",
            "weights": {"slopes": (4, 1, 1)},
        },
        {"use_causal_mask": True},
        "attention_bias",
    ),
}
NEAR_MISSES = {
    "softmax_over_queries": {"softmax": "p = Softmax<axis=2>(masked)"},
    "softmax_over_heads": {"softmax": "p = Softmax<axis=1>(masked)"},
    "weights_are_an_output": {"outputs": ", float[B, 4, T, T] p"},
    "projection_is_an_output": {"outputs": ", float[B, T, 16] k1"},
    "scale_after_bias": {
        "mask": "bias = Where(causal, f0, weak) biased = Add(s, bias) masked = Mul(biased, f3)"
    },
    "divided_by_scores": {"scale": "e = Exp(product) s = Div(f1, e)"},
    "scaled_values": {"v": "v = Mul(v3, f2)"},
    "heads_merged_without_transpose": {
        "merge": "a = MatMul(p, v) m = Reshape(a, shape)",
    },
    "features_merged_before_heads": {
        "merge": "a = MatMul(p, v) at = Transpose<perm=[0, 2, 3, 1]>(a) m = Reshape(at, merged)"
    },
    "heads_split_after_features": {"q": "q = Transpose<perm=[0, 3, 1, 2]>(q2)"},
    "tiled_groups": {
        "k": "k = Concat<axis=1>(k3, k3)",
        "v": "v = Concat<axis=1>(v3, v3)",
        "weights": GROUPED_WEIGHTS,
    },
    "only_query_rotated": {"q": write_rotation("q")},
    "rotated_backwards": {x: write_rotation(x, negated="first") for x in "qk"},
    "unpaired_frequencies": {x: write_rotation(x, "unrelated") for x in "qk"},
    "nan_replaced_by_one": {"softmax": NAN_GUARD.replace("f0, p0", "f1, p0")},
}


@pytest.mark.parametrize("case", RECOVERED)
def test_attention_is_recovered(tmp_path, case):
    steps, expected_params, expected_port = RECOVERED[case]
    node = find_attention(save_attention(tmp_path, **steps))
    assert {name: node.params.get(name) for name in expected_params} == expected_params
    assert {*node.inputs} == {"query", "value", *expected_port.split()}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_stays_as_operators(tmp_path, case):
    assert find_attention(save_attention(tmp_path, **NEAR_MISSES[case])) is None


# T5's buckets for a decoder: 16 for the nearest keys, and 16 logarithmic ones up to distance 128.
RELATIVE_BIAS = """past = Max(distances, zero) is_near = Less(past, sixteen) real = Cast<to=1>(past)
    ratio = Div(real, f16) log = Log(ratio) fraction = Div(log, log8) steps = Mul(fraction, f16)
    whole = Cast<to=7>(steps) far = Add(whole, sixteen) clipped = Min(far, last_bucket)
    buckets = Where(is_near, past, clipped) lookup = Gather(table, buckets)
    by_head = Transpose<perm=[2, 0, 1]>(lookup) learned = Unsqueeze(by_head, axis_0)
    bias = Where(tokens, learned, lowest) masked = Add(s, bias)"""


@pytest.mark.parametrize(
    ("last_bucket", "is_recovered"), [("last_bucket", True), ("sixteen", False)]
)
def test_relative_position_bias(tmp_path, last_bucket, is_recovered):
    mask = RELATIVE_BIAS.replace("last_bucket", last_bucket)
    path = save_attention(tmp_path, {"table": (32, 4)}, mask=mask)
    assert ("padding_mask" in find_attention(path).inputs) == is_recovered
    assert any(node.type == "RelativePositionBias" for node in list_layers(path)) == is_recovered


@pytest.mark.download
def test_minilm_has_six_attention_layers_with_eight_weights():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    diagram = haibal_gui.load(path)
    subnets = [node for node in diagram.nodes.values() if node.type not in ("Input", "Output")]
    assert [node.params.get("repeat") for node in subnets] == [None, 6]
    shapes = haibal_gui.resolve(diagram)
    for index in range(6):
        assert shapes[f"encoder_layers/{index}/attention"].weights == {
            **{f"{name}_kernel": (384, 12, 32) for name in ("query", "key", "value")},
            **{f"{name}_bias": (12, 32) for name in ("query", "key", "value")},
            "output_kernel": (12, 32, 384),
            "output_bias": (384,),
        }
    shape = shapes["encoder_layers/0/attention"].weights["output_bias"]
    edited = haibal_gui.load(path)
    edited.define_weights("encoder_layers/0/attention", {"output_bias": np.zeros(shape)})
    assert not haibal_gui.resolve(edited).errors()
    ids = np.array([[101, 7592, 2088, 999, 102], [101, 2748, 102, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    actual = haibal_gui.run(diagram, feeds).outputs.values()
    assert_outputs_equal(actual, run_reference(path, feeds))
