"""Resizing with PyTorch's interpolation modes equals `F.interpolate`."""

import pytest

from tests.codegen.test_layers import build_all_outputs_diagram
from tests.support import generated_scripts
from tests.support.layer_cases import IMG
from tests.support.onnx_harness import LayerHarness


@pytest.mark.reference
@pytest.mark.parametrize(
    ("mode", "antialias"), [("nearest", False), ("bicubic", False), ("bicubic", True)]
)
def test_pytorch_interpolation_matches_pytorch(mode, antialias, tmp_path):
    torch = pytest.importorskip("torch")
    params = {"height": 5, "width": 17, "interpolation": f"{mode}_pytorch", "antialias": antialias}
    harness = LayerHarness("Resizing", params, {"input": IMG})
    image = torch.from_numpy(harness.arrays["input"]).movedim(-1, 1)
    resized = torch.nn.functional.interpolate(image, (5, 17), mode=mode, antialias=antialias)
    expected = [resized.movedim(1, -1).numpy()]
    harness.assert_outputs(expected, tmp_path)
    analysis, arrays = build_all_outputs_diagram(harness)
    for target in generated_scripts.TARGETS:
        generated = generated_scripts.build_generated_model(analysis, target, tmp_path)
        generated_scripts.assert_close(
            generated_scripts.compute_outputs(generated, arrays.values()), expected
        )
