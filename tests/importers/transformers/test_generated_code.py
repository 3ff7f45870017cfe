"""The Keras and PyTorch code of an imported model computes what transformers computes."""

import pytest

from haibal_gui.io.importing import load_diagram
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.generated_scripts import TARGETS, build_generated_model, compute_outputs
from tests.support.transformers_models import (
    assert_close,
    build_model,
    generate_inputs,
    run_reference,
)

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "class_name",
    [
        "BertForMaskedLM",
        "RobertaForSequenceClassification",
        "DistilBertForSequenceClassification",
        "GPT2LMHeadModel",
        "LlamaForCausalLM",
        "MistralForSequenceClassification",
        "MixtralForCausalLM",
        "Qwen2Model",
        "Qwen3ForCausalLM",
        "T5ForConditionalGeneration",
        "WhisperForConditionalGeneration",
        "ViTForImageClassification",
        "Dinov2ForImageClassification",
        "ResNetForImageClassification",
        "ConvNextForImageClassification",
    ],
)
def test_generated_code_matches_transformers(class_name, target, tmp_path):
    model = build_model(class_name, **{"pad_token_id": 0} if "Mistral" in class_name else {})
    model.save_pretrained(tmp_path / "model")
    analysis = analyze_diagram(load_diagram(tmp_path / "model"))
    inputs = generate_inputs(model, (24, 20) if "Dinov2" in class_name else None)
    if "CausalLM" in class_name:  # With left padding, the first queries are fully masked.
        inputs = {name: array[:, ::-1].copy() for name, array in inputs.items()}
    generated_model = build_generated_model(analysis, target, tmp_path)
    (actual,) = compute_outputs(generated_model, inputs.values())
    assert_close(actual, run_reference(model, inputs))
