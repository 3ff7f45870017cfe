"""Configs without weights: examples, rejected options, bad values and the KV cache."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import haibal_gui
from haibal_gui.cli import commands
from haibal_gui.importers.transformers.families import list_model_types, load_family
from tests.support.transformers_models import list_faults, write_config

# The published sizes, in millions, of the models that the gallery's examples follow.
EXAMPLE_SIZES = {"bert": 109, "convnext": 29, "dinov2": 87, "distilbert": 67, "gpt2": 124}
EXAMPLE_SIZES |= {"llama": 8030, "mistral": 7242, "mixtral": 46703, "qwen2": 494, "qwen3": 596}
EXAMPLE_SIZES |= {"resnet": 26, "roberta": 125, "t5": 61, "vit": 87, "whisper": 38}


def load_config(directory, model_type, **config):
    return haibal_gui.load(write_config(directory, model_type=model_type, **config))


@pytest.mark.parametrize("model_type", list_model_types())
def test_example_has_its_published_size_and_reopens(model_type, tmp_path):
    diagram = load_config(tmp_path, model_type, **load_family(model_type).example)
    shapes = haibal_gui.resolve(diagram)
    assert (list_faults(shapes), round(shapes.parameters / 1e6)) == ([], EXAMPLE_SIZES[model_type])
    haibal_gui.export(diagram, tmp_path / "model.haibal.json")
    reopened = haibal_gui.load(tmp_path / "model.haibal.json")
    assert haibal_gui.resolve(reopened).report() == shapes.report()


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "add_cross_attention", True),
        ("bert", "pruned_heads", {"0": [1]}),
        ("bert", "num_attention_heads", 7),
        ("bert", "architectures", ["BertForMultipleChoice"]),
        ("distilbert", "activation", "prelu"),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_parameters", {"rope_type": "longrope"}),
        ("llama", "quantization_config", {"quant_method": "awq"}),
        ("llama", "hidden_act", "xielu"),
        ("llama", "hidden_size", "4096"),
        ("llama", "hidden_size", None),
        ("qwen2", "layer_types", ["linear_attention"] * 32),
        ("qwen2", "num_hidden_layers", 10**12),
        ("t5", "feed_forward_proj", "gated-relu2"),
        ("resnet", "layer_type", "preactivation"),
        ("resnet", "depths", "many"),
        ("gpt2", "n_head", 0),
    ],
)
def test_rejected_option_is_named(model_type, key, value, tmp_path):
    with pytest.raises(haibal_gui.FileError, match=f"config.json has .*{key}="):
        load_config(tmp_path, model_type, **{key: value})


@pytest.mark.parametrize("model_type", ["mamba", "shared/common", None, ["bert"]])
def test_unknown_model_type_says_how_else_to_import(model_type, tmp_path):
    with pytest.raises(haibal_gui.FileError, match=r"model_type=.*ONNX.*from_torch"):
        load_config(tmp_path, model_type)


@pytest.mark.parametrize("model_type", ["distilbert", "gpt2", "qwen3", "t5", "dinov2", "resnet"])
def test_any_value_gives_a_diagram_or_a_file_error(model_type, tmp_path):
    family, opened_count = load_family(model_type), 0
    for key in family.config:
        for value in (None, -1, "${1 / 0}", [], {"a": [1]}):
            try:
                diagram = load_config(tmp_path, model_type, **family.example | {key: value})
            except haibal_gui.FileError as error:
                assert key in str(error)
            else:
                opened_count += bool(diagram.nodes)
    assert opened_count


def test_unreadable_weights_are_a_problem_of_an_open_diagram(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    write_config(tmp_path, model_type="gpt2")
    (error,) = haibal_gui.resolve(haibal_gui.load(tmp_path)).errors()
    assert "Git LFS" in error.message


def test_config_opens_without_heavy_libraries(tmp_path):
    script = (
        "import sys, haibal_gui\n"
        "haibal_gui.resolve(haibal_gui.load(sys.argv[1])).report()\n"
        "print({'torch', 'transformers', 'huggingface_hub', 'numpy'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, write_config(tmp_path, model_type="mixtral")]
    assert subprocess.check_output(command, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("model_type", "config", "expected_elements"),
    [
        ("llama", {"num_key_value_heads": 8}, 32 * 2 * 8 * 128 * 5000),
        ("mistral", {}, 32 * 2 * 8 * 128 * 4096),
        ("qwen2", {"use_sliding_window": True}, 2 * 32 * 128 * (28 * 5000 + 4 * 4096)),
        ("t5", {"num_decoder_layers": 3}, 3 * 2 * 8 * 64 * 5000),
        ("bert", {}, 0),
    ],
)
def test_kv_cache_bytes(model_type, config, expected_elements, tmp_path):
    shapes = haibal_gui.resolve(load_config(tmp_path, model_type, **config))
    assert shapes.compute_kv_cache_bytes(3, 5000, "float16") == 3 * expected_elements * 2
    with pytest.raises(haibal_gui.EditError, match="length is 0"):
        shapes.compute_kv_cache_bytes(length=0)


def test_kv_cache_command_defaults_to_the_weight_dtype(tmp_path):
    path = write_config(tmp_path, model_type="llama", torch_dtype="bfloat16")
    result = CliRunner().invoke(commands, ["kv-cache", str(path), "--length", "1024", "--json"])
    assert json.loads(result.output) == {
        "kv_cache_bytes": 512 * 2**20,  # Llama 2 7B caches 512 KiB for each token.
        "batch": 1,
        "length": 1024,
        "dtype": "bfloat16",
    }
