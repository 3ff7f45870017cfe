"""Each family, head and config option computes what transformers computes."""

import re

import pytest
from safetensors.numpy import load_file, save_file

import haibal_gui
from haibal_gui.importers.transformers.families import list_model_types, load_family
from tests.support.transformers_models import (
    assert_matches_reference,
    build_model,
    generate_inputs,
    update_config,
    write_config,
)

pytestmark = pytest.mark.reference

_OBSOLETE_CLASSES = ("LLaMAForCausalLM", "T5WithLMHeadModel")
CLASS_NAMES = [
    name
    for model_type in list_model_types()
    for name in load_family(model_type).architectures
    if name not in _OBSOLETE_CLASSES
]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4, "num_hidden_layers": 4}
# fmt: off
OPTION_CASES = [
    ("BertLMHeadModel", {"is_decoder": True, "hidden_act": "gelu_new"}),
    ("BertForMaskedLM", {"tie_word_embeddings": False, "type_vocab_size": 1}),
    ("BertForSequenceClassification", {"num_labels": 1, "hidden_act": "leaky_relu"}),
    ("RobertaForMaskedLM", {"pad_token_id": 3, "hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("DistilBertForMaskedLM", {"activation": "relu", "sinusoidal_pos_embds": True}),
    ("DistilBertForMaskedLM", {"tie_word_embeddings": False}),
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 12}),
    ("GPT2LMHeadModel", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ("GPT2ForSequenceClassification", {"num_labels": 12, "n_layer": 1}),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("LlamaModel", {"head_dim": 8, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("LlamaModel", {"head_dim": 16, "rope_parameters": _LLAMA3 | {"rope_theta": 50.0}}),
    ("LlamaModel", {"head_dim": 16, "rope_parameters": _YARN | {"attention_factor": 1.5}}),
    ("Qwen2Model", {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("Qwen3Model", {"rope_parameters": _YARN | {"truncate": False, "beta_slow": 0.1}}),
    ("MistralForCausalLM", {"sliding_window": 4, "head_dim": 6}),
    ("MistralModel", {"sliding_window": 2}),  # The last padding tokens attend to no token.
    ("MistralModel", {"sliding_window": None, "num_key_value_heads": 1}),
    ("MixtralModel", {"sliding_window": 5, "num_experts_per_tok": 1, "hidden_act": "gelu"}),
    ("Qwen2ForCausalLM", _SLIDING | {"max_window_layers": 1}),
    ("Qwen3Model", _SLIDING | {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    ("Qwen3ForCausalLM", {"attention_bias": True, "tie_word_embeddings": True}),
    ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1,
                                    "tie_word_embeddings": False}),
    ("T5Model", {"feed_forward_proj": "gated-silu", "d_kv": 4}),
    ("WhisperForConditionalGeneration", {"scale_embedding": True, "tie_word_embeddings": False,
                                         "activation_function": "relu"}),
    ("ViTModel", {"qkv_bias": False, "image_size": [12, 18], "patch_size": [4, 6],
                  "num_channels": 1}),
    ("Dinov2ForImageClassification", {"use_swiglu_ffn": True, "qkv_bias": False, "mlp_ratio": 3}),
    ("ResNetModel", {"layer_type": "basic", "hidden_sizes": [8, 12], "hidden_act": "silu"}),
    ("ResNetForImageClassification", {"downsample_in_first_stage": True, "depths": [1, 2],
                                      "downsample_in_bottleneck": True, "hidden_act": "gelu"}),
    ("ConvNextForImageClassification", {"layer_scale_init_value": 0.0, "patch_size": 2,
                                        "layer_norm_eps": 0.1}),
]
# fmt: on


def save_and_load(model, directory, **save_options):
    model.save_pretrained(directory, **save_options)
    return haibal_gui.load(directory)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [*((name, {}) for name in CLASS_NAMES), *OPTION_CASES],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_output_matches_transformers(class_name, options, tmp_path):
    if class_name.endswith("SequenceClassification") and class_name[:4] not in ("Robe", "T5Fo"):
        options = {"pad_token_id": 0} | options
    model = build_model(class_name, **options)
    assert_matches_reference(save_and_load(model, tmp_path), model)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("GPT2ForSequenceClassification", {"num_labels": 12, "pad_token_id": 0}),
        ("GPT2ForTokenClassification", {"num_labels": 12}),
        ("GPT2LMHeadModel", {"n_embd": 41, "n_head": 1, "tie_word_embeddings": False}),
    ],
)
def test_saved_rules_keep_the_orientation_of_a_square_head(class_name, options, tmp_path):
    model = build_model(class_name, n_layer=1, **options)
    diagram = save_and_load(model, tmp_path)
    haibal_gui.match(diagram, tmp_path / "model.safetensors", save=True)
    assert_matches_reference(diagram, model)


@pytest.mark.parametrize("class_name", ["BertModel", "GPT2Model", "LlamaModel", "RobertaModel"])
def test_left_padding_matches_transformers(class_name, tmp_path):
    model = build_model(class_name)
    inputs = {name: array[:, ::-1].copy() for name, array in generate_inputs(model).items()}
    assert_matches_reference(save_and_load(model, tmp_path), model, inputs)


@pytest.mark.parametrize("class_name", ["Dinov2Model", "ResNetModel", "ConvNextModel"])
def test_other_image_sizes_match_transformers(class_name, tmp_path):
    model = build_model(class_name)
    diagram = save_and_load(model, tmp_path)
    for image_size in ((27, 38), (12, 9)):
        assert_matches_reference(diagram, model, generate_inputs(model, image_size))


@pytest.mark.parametrize(
    "class_name", ["MixtralForCausalLM", "ViTForImageClassification", "Dinov2Model"]
)
def test_sharded_weights_with_new_key_names_match(class_name, tmp_path):
    model = build_model(class_name, **{"use_swiglu_ffn": True} if "Dino" in class_name else {})
    diagram = save_and_load(model, tmp_path, save_original_format=False, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_reference(diagram, model)


@pytest.mark.parametrize(
    ("class_name", "replacements"),
    [
        ("BertForMaskedLM", {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}),
        ("GPT2LMHeadModel", {"transformer.": ""}),
        ("LlamaModel", {"^": "model."}),
    ],
)
def test_old_key_names_match(class_name, replacements, tmp_path):
    model = build_model(class_name)
    model.save_pretrained(tmp_path)
    arrays = load_file(tmp_path / "model.safetensors")
    for pattern, new_text in replacements.items():
        arrays = {re.sub(pattern, new_text, key): array for key, array in arrays.items()}
    save_file(arrays, tmp_path / "model.safetensors")
    assert_matches_reference(haibal_gui.load(tmp_path), model)


def test_old_rope_keys_match(tmp_path):
    model = build_model("LlamaModel", head_dim=16, rope_parameters=_YARN | {"rope_theta": 70.0})
    model.save_pretrained(tmp_path)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6}
    path = update_config(tmp_path, ["rope_parameters"], rope_theta=70.0, rope_scaling=scaling)
    assert_matches_reference(haibal_gui.load(path), model)


def test_head_that_differs_from_the_embeddings_is_not_tied(tmp_path):
    model = build_model("LlamaForCausalLM", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    path = update_config(tmp_path, tie_word_embeddings=True)
    assert_matches_reference(haibal_gui.load(path), model)


def test_saved_diagram_reopens_with_its_weights(tmp_path):
    model = build_model("T5ForConditionalGeneration")
    diagram = save_and_load(model, tmp_path / "model")
    haibal_gui.export(diagram, tmp_path / "t5.haibal.json")
    assert_matches_reference(haibal_gui.load(tmp_path / "t5.haibal.json"), model)


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "ResNetForImageClassification"])
def test_config_alone_takes_weights_later(class_name, tmp_path):
    model = build_model(class_name)
    model.save_pretrained(tmp_path / "model")
    diagram = haibal_gui.load((tmp_path / "model/config.json").rename(tmp_path / "config.json"))
    assert_matches_reference(diagram, model, weights=tmp_path / "model/model.safetensors")


@pytest.mark.parametrize("model_type", list_model_types())
def test_config_defaults_are_those_of_transformers(model_type):
    transformers = pytest.importorskip("transformers")
    config_class, family = transformers.CONFIG_MAPPING[model_type], load_family(model_type)
    for key, default in family.config.items():
        expected = getattr(config_class, key, None)
        if isinstance(expected, int | float | str | tuple) and key != "pad_token_id":
            pair = [expected] * 2 if isinstance(default, list) else expected
            assert default == (list(expected) if isinstance(expected, tuple) else pair), key


@pytest.mark.parametrize(
    ("class_name", "options", "published_billions"),
    [
        (
            "LlamaForCausalLM",
            {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
            | {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256},
            70.6,
        ),
        ("MixtralForCausalLM", {}, 46.7),
    ],
)
def test_parameter_count_equals_the_meta_device(class_name, options, published_billions, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        expected = model_class(model_class.config_class(**options)).num_parameters()
    model_type = model_class.config_class.model_type
    path = write_config(tmp_path, model_type=model_type, architectures=[class_name], **options)
    assert haibal_gui.resolve(haibal_gui.load(path)).parameters == expected
    assert round(expected / 1e9, 1) == published_billions
