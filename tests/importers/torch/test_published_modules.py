"""Published PyTorch models go through `from_torch` to Keras code."""

import os
import runpy

import numpy as np
import pytest

import haibal_gui

pytestmark = pytest.mark.download


def assert_keras_code_matches(model, inputs, dynamic_axes, directory):
    import torch

    os.environ.setdefault("KERAS_BACKEND", "jax")
    ((name, array),) = inputs.items()
    example = torch.from_numpy(array[:1])
    diagram = haibal_gui.from_torch(model, (example,), dynamic_axes={name: dynamic_axes})
    haibal_gui.export(diagram, directory / "model.py", to="keras")
    actual = runpy.run_path(str(directory / "model.py"))["build_model"]()(array)
    with torch.no_grad():
        expected = model(torch.from_numpy(array)).logits.numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_resnet_50(tmp_path):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    assert_keras_code_matches(model, {"pixel_values": images}, {0: "batch"}, tmp_path)


def test_distilgpt2(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    input_ids = np.random.default_rng(0).integers(50257, size=(2, 9))
    assert_keras_code_matches(model, {"input_ids": input_ids}, {0: "batch", 1: "length"}, tmp_path)
