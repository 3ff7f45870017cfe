"""The attention options and transformer layers compute what transformers' own modules do."""

import numpy as np
import pytest

from haibal_gui.backends import report
from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.weight_layouts import build_weight_mapping
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.attention.position_tables import load_table_function
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.layer_cases import create_inputs, infer_layer
from tests.support.onnx_harness import LayerHarness
from tests.support.transformer_cases import GROUPS, HEADS, SELF_INPUTS

SEQUENCE = [2, 40, 16]
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
PROJECTION_NAMES = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
NORM_NAMES = {"query_norm": "q_norm", "key_norm": "k_norm"}
LONG_CONTEXT = {"factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    with module.no_grad():
        yield module


def import_model(family):
    return pytest.importorskip(f"transformers.models.{family}.modeling_{family}")


def to_state_dict(harness, form="", names=None):
    """Return the weights in the PyTorch layout's `form`, with modules renamed by `names`."""
    torch, result = pytest.importorskip("torch"), harness.result
    mapping = build_weight_mapping(result.config, result.inputs, result.weights, "pytorch", form)
    state_dict = {}
    for key, entry in mapping.arrays.items():
        arrays = []
        for view in entry.views:
            array = harness.weights[view.weight][... if view.row is None else view.row]
            for transform in view.transforms:
                array = transform.apply_forward(array)
            arrays.append(array)
        module, dot, name = key.partition(".")
        key = (names or {}).get(module, module) + dot + name
        state_dict[key] = torch.from_numpy(np.concatenate(arrays, entry.axis))
    return state_dict


def create_self_attention(layer_type, params, **inputs):
    """Return a harness whose query and value are equal, and that sequence as a tensor."""
    harness = LayerHarness(layer_type, params, {"query": SEQUENCE, "value": SEQUENCE, **inputs})
    harness.arrays["query"] = harness.arrays["value"] = harness.arrays["query"] / 3
    return harness, pytest.importorskip("torch").from_numpy(harness.arrays["query"])


def create_causal_bias(torch, window=SEQUENCE[1]):
    allowed = torch.ones(SEQUENCE[1], SEQUENCE[1], dtype=bool).tril().triu(1 - window)
    return torch.where(allowed, 0.0, -torch.inf)[None, None]


# fmt: off
DECODER_CASES = [
    ("Llama", {}, {}),
    ("Llama", {"rope_type": "linear", "factor": 4.0}, {}),
    ("Llama", {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 16.0,
        **LONG_CONTEXT}, {}),
    ("Llama", {"rope_type": "yarn", **LONG_CONTEXT}, {}),
    ("Llama", {"rope_type": "yarn", "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3,
        "truncate": False, **LONG_CONTEXT}, {}),
    ("Qwen2", {}, {"use_bias": True, "use_output_bias": False}),
    ("Qwen3", {}, {"qk_norm": "rms", "sliding_window": 5}),
    ("Glm", {"partial_rotary_factor": 0.5},
        {"rotary": "interleaved", "rotary_dim": 4, "use_bias": True, "use_output_bias": False}),
]
# fmt: on


@pytest.mark.reference
@pytest.mark.parametrize(("family", "rope", "options"), DECODER_CASES)
def test_decoder_attention_matches_transformers(family, rope, options, torch, tmp_path):
    renamed = {"rope_type": "scaling", "original_max_position_embeddings": "original_length"}
    params = {f"rotary_{renamed.get(k, k)}": v for k, v in rope.items() if "partial" not in k}
    params |= {"rotary": "half_split", "rotary_base": 500, "use_causal_mask": True}
    harness, x = create_self_attention(
        "GroupQueryAttention",
        {**GROUPS, **params, "use_bias": False, **options},
        padding_mask=SEQUENCE[:2],
    )
    harness.arrays["padding_mask"] = (np.arange(40) < [[40], [38]]).astype("int64")
    model = import_model(family.lower())
    config = getattr(model, f"{family}Config")(
        **SIZES,
        max_position_embeddings=1024,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0, **rope},
        attn_implementation="eager",
    )
    attention = getattr(model, f"{family}Attention")(config, 0)
    attention.load_state_dict(to_state_dict(harness, names=PROJECTION_NAMES | NORM_NAMES))
    angles = getattr(model, f"{family}RotaryEmbedding")(config)(x, torch.arange(40)[None])
    bias = create_causal_bias(torch, options.get("sliding_window", 40)).repeat(2, 1, 1, 1)
    bias[1, ..., 38:] = -torch.inf
    expected = attention(x, position_embeddings=angles, attention_mask=bias)[0]
    harness.assert_outputs([expected.numpy()], tmp_path)


@pytest.mark.reference
def test_attention_without_key_bias_matches_whisper(torch, tmp_path):
    params = {"num_heads": 4, "key_dim": 4, "use_key_bias": False}
    harness, x = create_self_attention("MultiHeadAttention", params)
    model = import_model("whisper")
    attention = model.WhisperAttention(
        16, 4, config=model.WhisperConfig(attn_implementation="eager")
    )
    names = PROJECTION_NAMES | {"output": "out_proj"}
    attention.load_state_dict(to_state_dict(harness, "separate", names))
    harness.assert_outputs([attention(x)[0].numpy()], tmp_path)


@pytest.mark.reference
@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_bias_and_unscaled_attention_match_t5(bidirectional, torch, tmp_path):
    params = {"num_heads": 2, "num_buckets": 8, "max_distance": 20, "bidirectional": bidirectional}
    bias_harness = LayerHarness("RelativePositionBias", params, {"query": SEQUENCE})
    harness, x = create_self_attention(
        "MultiHeadAttention",
        {**HEADS, "use_bias": False, "score_scale": 1},
        attention_bias=[1, 2, 40, 40],
    )
    model = import_model("t5")
    config = model.T5Config(
        d_model=16,
        d_kv=6,
        num_heads=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=20,
        is_decoder=not bidirectional,
        attn_implementation="eager",
    )
    attention = model.T5Attention(config, has_relative_attention_bias=True, layer_idx=0).eval()
    state_dict = to_state_dict(harness, names={name: name[0] for name in PROJECTION_NAMES})
    state_dict["relative_attention_bias.weight"] = to_state_dict(bias_harness)["weight"]
    attention.load_state_dict(state_dict)
    bias = harness.arrays["attention_bias"] = attention.compute_bias(40, 40).numpy()
    bias_harness.assert_outputs([bias], tmp_path)
    harness.assert_outputs([attention(x)[0].numpy()], tmp_path)


@pytest.mark.reference
def test_position_buckets_match_t5_at_every_distance(torch):
    get_buckets = import_model("t5").T5Attention._relative_position_bucket
    for count in (4, 8, 12, 20, 32, 64, 320):
        for limit in (count, 3 * count, 4 * count, 256 + count, 800, 1024, 4096):
            for bidirectional in (True, False):
                expected = get_buckets(torch.arange(-limit, limit + 1), bidirectional, count, limit)
                actual = load_table_function("compute_position_buckets")(
                    count, limit, bidirectional
                )
                assert actual == expected.tolist(), (count, limit, bidirectional)


@pytest.mark.reference
@pytest.mark.parametrize(("family", "form"), [("Llama", ""), ("Phi3", "packed")])
def test_gated_mlp_matches_transformers(family, form, torch, tmp_path):
    harness = LayerHarness("GatedMLP", {"hidden_dim": 6}, {"input": SEQUENCE})
    model = import_model(family.lower())
    config = getattr(model, f"{family}Config")(**SIZES, intermediate_size=6)
    mlp = getattr(model, f"{family}MLP")(config)
    mlp.load_state_dict(to_state_dict(harness, form))
    harness.assert_outputs([mlp(torch.from_numpy(harness.arrays["input"])).numpy()], tmp_path)


@pytest.mark.reference
def test_mixture_of_experts_matches_mixtral_in_both_checkpoint_forms(torch, tmp_path):
    params = {"hidden_dim": 8, "num_experts": 4}
    harness = LayerHarness("MixtureOfExperts", params, {"input": SEQUENCE})
    model = import_model("mixtral")
    config = model.MixtralConfig(
        **SIZES, intermediate_size=8, num_local_experts=4, num_hidden_layers=1, vocab_size=8
    )
    decoder = model.MixtralForCausalLM(config).eval()
    block = decoder.model.layers[0].mlp
    block.load_state_dict(to_state_dict(harness))
    harness.assert_outputs([block(torch.from_numpy(harness.arrays["input"])).numpy()], tmp_path)
    # transformers writes one module for each expert, as in the published checkpoints.
    decoder.save_pretrained(tmp_path)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    for key, array in to_state_dict(harness, "per_expert").items():
        assert torch.equal(saved[f"model.layers.0.block_sparse_moe.{key}"], array)


def test_mixture_of_experts_counts_macs_of_selected_experts_only():
    result = infer_layer("MixtureOfExperts", {"hidden_dim": 6, "num_experts": 8}, input=SEQUENCE)
    assert result.macs == 40 * (16 * 8 + 2 * 3 * 16 * 6)


@pytest.mark.parametrize("target", ["keras", "pytorch"])
def test_tied_gated_mlps_with_different_activations_are_rejected_in_code(target):
    second = make_node("second", "GatedMLP", "first", hidden_dim=5, activation="relu")
    analysis = analyze_nodes(
        make_input("x", 4),
        make_node("first", "GatedMLP", "x", hidden_dim=5),
        second | {"shares": "first"},
    )
    with pytest.raises(DiagramError, match="differ in activation"):
        generate_script(analysis, target)


def test_active_parameters_exclude_unselected_experts_of_each_repeat():
    experts = {"hidden_dim": 14336, "num_experts": 8}
    block = [make_input("x", "T", 4096), make_node("moe", "MixtureOfExperts", "x", **experts)]
    analysis = analyze_nodes(
        make_input("x", "T", 4096),
        make_node("blocks", "Block", {"x": "x"}, repeat=32),
        subnets={"Block": {"nodes": block}},
    )
    router, expert = 4096 * 8, 3 * 4096 * 14336
    data = report.to_data(analysis)
    assert data["parameters"] == 32 * (router + 8 * expert)
    assert data["active_parameters"] == 32 * (router + 2 * expert)


@pytest.mark.parametrize(
    ("layer_type", "params", "expected"),
    [
        ("GroupQueryAttention", {**GROUPS, "use_causal_mask": True}, 2 * (8 + 8)),
        ("MultiHeadAttention", {**HEADS, "value_dim": 5, "use_causal_mask": True}, 2 * (6 + 5)),
        ("MultiHeadAttention", HEADS, 0),
    ],
)
def test_kv_cache_holds_the_key_and_value_heads_of_causal_attention(layer_type, params, expected):
    config = parse_config(LAYER_REGISTRY[layer_type], params, {})
    layer = config.bind_inputs(create_inputs(layer_type, SELF_INPUTS))
    assert layer.count_kv_cache_elements() == expected
