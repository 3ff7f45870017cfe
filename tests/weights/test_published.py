"""The examples on their published checkpoints, against those models written out in PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

from haibal_gui.core.resources import RESOURCES
from tests.support.weight_models import make_random_array

pytestmark = [pytest.mark.download, pytest.mark.reference]


class TorchReference:
    def __init__(self, file):
        self.torch = pytest.importorskip("torch")
        self.F = self.torch.nn.functional
        self.weights = pytest.importorskip("safetensors.torch").load_file(file)

    def apply_linear(self, x, key):
        return self.F.linear(x, self.weights[f"{key}.weight"], self.weights[f"{key}.bias"])

    def apply_layer_norm(self, x, key, epsilon):
        scale, shift = self.weights[f"{key}.weight"], self.weights[f"{key}.bias"]
        return self.F.layer_norm(x, x.shape[-1:], scale, shift, epsilon)

    def apply_attention(self, projections, **options):
        heads = (x.unflatten(-1, (12, -1)).transpose(1, 2) for x in projections)
        return self.F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)

    def apply_self_attention(self, x, prefix, inner, **options):
        projections = [
            self.apply_linear(x, f"{prefix}.{inner}.{n}") for n in ("query", "key", "value")
        ]
        return self.apply_linear(
            self.apply_attention(projections, **options), f"{prefix}.output.dense"
        )

    def apply_feed_forward(self, x, prefix):
        hidden = self.F.gelu(self.apply_linear(x, f"{prefix}.intermediate.dense"))
        return self.apply_linear(hidden, f"{prefix}.output.dense")

    def minilm(self, ids):
        words, positions, types = (
            self.weights[f"embeddings.{n}_embeddings.weight"]
            for n in ("word", "position", "token_type")
        )
        x = self.apply_layer_norm(
            words[ids] + positions[: ids.shape[1]] + types[0], "embeddings.LayerNorm", 1e-12
        )
        token_mask = ids != 0
        for prefix in (f"encoder.layer.{i}" for i in range(6)):
            x = x + self.apply_self_attention(
                x, f"{prefix}.attention", "self", attn_mask=token_mask[:, None, None]
            )
            x = self.apply_layer_norm(x, f"{prefix}.attention.output.LayerNorm", 1e-12)
            x = self.apply_layer_norm(
                x + self.apply_feed_forward(x, prefix), f"{prefix}.output.LayerNorm", 1e-12
            )
        return self.F.normalize((x * token_mask[..., None]).sum(1))

    def gpt(self, ids):
        def project(x, key):
            return x @ self.weights[f"{key}.weight"] + self.weights[f"{key}.bias"]

        table = self.weights["transformer.wte.weight"]
        x = table[ids] + self.weights["transformer.wpe.weight"][: ids.shape[1]]
        for prefix in (f"transformer.h.{i}" for i in range(6)):
            packed = project(
                self.apply_layer_norm(x, f"{prefix}.ln_1", 1e-5), f"{prefix}.attn.c_attn"
            )
            x = x + project(
                self.apply_attention(packed.chunk(3, -1), is_causal=True), f"{prefix}.attn.c_proj"
            )
            hidden = project(self.apply_layer_norm(x, f"{prefix}.ln_2", 1e-5), f"{prefix}.mlp.c_fc")
            x = x + project(self.F.gelu(hidden, approximate="tanh"), f"{prefix}.mlp.c_proj")
        return self.apply_layer_norm(x, "transformer.ln_f", 1e-5) @ table.T

    def vit(self, image):
        prefix = "vit.embeddings.patch_embeddings.projection"
        x = self.F.conv2d(
            image.movedim(-1, 1),
            self.weights[f"{prefix}.weight"],
            self.weights[f"{prefix}.bias"],
            16,
        )
        x = self.torch.cat(
            [self.weights["vit.embeddings.cls_token"], x.flatten(2).transpose(1, 2)], 1
        )
        x = x + self.weights["vit.embeddings.position_embeddings"]
        for prefix in (f"vit.encoder.layer.{i}" for i in range(12)):
            before = self.apply_layer_norm(x, f"{prefix}.layernorm_before", 1e-12)
            x = x + self.apply_self_attention(before, f"{prefix}.attention", "attention")
            x = x + self.apply_feed_forward(
                self.apply_layer_norm(x, f"{prefix}.layernorm_after", 1e-12), prefix
            )
        return self.apply_linear(
            self.apply_layer_norm(x, "vit.layernorm", 1e-12)[:, 0], "classifier"
        )

    def resnet18(self, image):
        def convolve(x, conv, norm, stride=1):
            kernel = self.weights[f"{conv}.weight"]
            x = self.F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
            names = ("running_mean", "running_var", "weight", "bias")
            return self.F.batch_norm(x, *[self.weights[f"{norm}.{name}"] for name in names])

        x = self.F.max_pool2d(convolve(image.movedim(-1, 1), "conv1", "bn1", 2).relu(), 3, 2, 1)
        for prefix in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            downsamples = f"{prefix}.downsample.0.weight" in self.weights
            y = convolve(x, f"{prefix}.conv1", f"{prefix}.bn1", 1 + downsamples).relu()
            x = (
                convolve(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", 2)
                if downsamples
                else x
            )
            x = (x + convolve(y, f"{prefix}.conv2", f"{prefix}.bn2")).relu()
        return self.apply_linear(x.mean((2, 3)), "fc")


IDS = np.array([[101, 7592, 2088, 2003, 2307, 102], [101, 4937, 102, 0, 0, 0]], "i4")
IMAGE = make_random_array(1, 224, 224, 3)


@pytest.mark.parametrize(
    ("example", "repository", "name", "input_array", "tolerance"),
    [
        ("minilm", "sentence-transformers/all-MiniLM-L6-v2", "input_ids", IDS, 1e-5),
        ("gpt", "distilbert/distilgpt2", "input_ids", IDS, 1e-3),
        ("vit", "google/vit-base-patch16-224", "pixel_values", IMAGE, 1e-4),
        ("resnet18", "timm/resnet18.a1_in1k", "image", IMAGE, 1e-4),
    ],
    ids=["minilm", "gpt", "vit", "resnet18"],
)
def test_haibal_run_agrees_with_pytorch(
    tmp_path, example, repository, name, input_array, tolerance
):
    file = pytest.importorskip("huggingface_hub").hf_hub_download(repository, "model.safetensors")
    np.savez(tmp_path / "in.npz", **{name: input_array})
    diagram = RESOURCES / "examples" / f"{example}.haibal.json"
    options = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz", "--weights", file]
    subprocess.run([sys.executable, "-m", "haibal_gui", "run", diagram, *options], check=True)
    reference = TorchReference(file)
    expected = getattr(reference, example)(reference.torch.from_numpy(input_array)).numpy()
    (actual,) = np.load(tmp_path / "out.npz").values()
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
