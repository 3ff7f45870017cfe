"""Small transformers models with random weights, and their outputs, as references."""

import inspect
import json

import numpy as np
import pytest

import haibal_gui

_ENCODER = {"vocab_size": 41, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
_ENCODER |= {"intermediate_size": 20, "max_position_embeddings": 24}
_DECODER = _ENCODER | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
_VISION = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
_VISION |= {"image_size": 16, "patch_size": 4}
# fmt: off
SMALL_CONFIGS = {
    "Bert": _ENCODER,
    "Roberta": _ENCODER,
    "DistilBert": {"vocab_size": 41, "dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20},
    "GPT2": {"vocab_size": 41, "n_embd": 12, "n_layer": 3, "n_head": 3, "n_positions": 24,
             "bos_token_id": 1, "eos_token_id": 2},
    "Llama": _DECODER,
    "Mistral": _DECODER,
    "Mixtral": _DECODER | {"num_local_experts": 3},
    "Qwen2": _DECODER,
    "Qwen3": _DECODER | {"head_dim": 6},
    "T5": {"vocab_size": 41, "d_model": 12, "d_kv": 5, "d_ff": 20, "num_layers": 2, "num_heads": 3,
           "relative_attention_num_buckets": 8, "relative_attention_max_distance": 9,
           "decoder_start_token_id": 0},
    "Whisper": {"vocab_size": 41, "num_mel_bins": 6, "d_model": 12, "encoder_layers": 2,
                "decoder_layers": 1, "encoder_attention_heads": 3, "decoder_attention_heads": 2,
                "encoder_ffn_dim": 20, "decoder_ffn_dim": 16, "max_source_positions": 8,
                "max_target_positions": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
                "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    "ViT": _VISION | {"intermediate_size": 20},
    "Dinov2": _VISION,
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [2, 3]},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [6, 10], "depths": [1, 2]},
}
# fmt: on


def build_model(class_name, **options):
    """Return the transformers model `class_name`, with no weight left at its initial constant."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_class = getattr(transformers, class_name)
    family = next(name for name in SMALL_CONFIGS if class_name.startswith(name))
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**SMALL_CONFIGS[family] | options)).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.normal_(float("norm" in name.lower() and name.endswith("weight")), 0.3)
    return model


def generate_inputs(model, image_size=None):
    """Return two samples. The second text is padded, and each ends with the end token."""
    config, random = model.config, np.random.default_rng(0)
    argument_names = inspect.signature(model.forward).parameters
    if "pixel_values" in argument_names:
        size = image_size or getattr(config, "image_size", 32)
        shape = (2, config.num_channels, *np.broadcast_to(size, 2))
        return {"pixel_values": random.normal(size=shape).astype("float32")}
    if "input_features" in argument_names:
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": random.normal(size=shape).astype("float32")}
    else:
        mask = (np.arange(11) < np.array([[11], [8]])).astype("int64")
        ids = random.integers(3, config.vocab_size, mask.shape)
        ids[[0, 1], [10, 7]] = config.eos_token_id or 2
        inputs = {
            "input_ids": np.where(mask, ids, config.pad_token_id or 0),
            "attention_mask": mask,
        }
    if "decoder_input_ids" in argument_names and "Classification" not in type(model).__name__:
        inputs["decoder_input_ids"] = random.integers(3, config.vocab_size, (2, 6))
    return inputs


def run_reference(model, inputs):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(**{name: torch.from_numpy(x) for name, x in inputs.items()})[0].numpy()


def assert_close(actual, expected):
    """Compare to 1e-4 of the scale of `expected`."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def list_faults(shapes):
    """Return the errors and warnings. Notes state conditions, such as the maximum length."""
    return [str(problem) for problem in shapes.problems() if problem.severity != "note"]


def assert_matches_reference(diagram, model, inputs=None, **run_options):
    inputs = inputs or generate_inputs(model)
    assert list_faults(haibal_gui.resolve(diagram)) == []
    (actual,) = haibal_gui.run(diagram, inputs, **run_options).outputs.values()
    assert_close(actual, run_reference(model, inputs))


def write_config(directory, **config):
    path = directory / "config.json"
    path.write_text(json.dumps(config))
    return path


def update_config(directory, removed_keys=(), **changes):
    config = json.loads((directory / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in removed_keys}
    return write_config(directory, **kept | changes)
