"""Published models match transformers to 1e-4 of their output scale."""

import pytest

import haibal_gui
from tests.support.transformers_models import assert_matches_reference, generate_inputs

pytestmark = [pytest.mark.download, pytest.mark.reference]


@pytest.mark.parametrize(
    "repository",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "openai/whisper-tiny",
        "facebook/dinov2-small",
        "microsoft/resnet-50",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_published_model_matches_transformers(repository):
    transformers = pytest.importorskip("transformers")
    diagram = haibal_gui.load(f"hf://{repository}", download_weights=True)
    class_name = transformers.AutoConfig.from_pretrained(repository).architectures[0]
    # In float32, transformers' own rounding error on SmolLM2 is close to the tolerance.
    dtype = "float64" if "SmolLM2" in repository else "float32"
    model = getattr(transformers, class_name).from_pretrained(repository, dtype=dtype).eval()
    assert_matches_reference(diagram, model, generate_inputs(model, image_size=224))
