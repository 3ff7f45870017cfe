"""Layers with default names are matched by data flow, and equal candidates are never guessed."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui as hg
from haibal_gui.cli import commands

RESNET50_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


def build_resnet50():
    """Return torchvision's ResNet-50 with default node names, and each layer's module name."""
    diagram, modules = hg.Diagram(), {}

    def add_conv_norm(x, conv_name, norm_name, filters, size, strides=1):
        options = {"strides": strides, "padding": size // 2, "use_bias": False}
        conv = diagram.add("Conv2D", x, filters=filters, kernel_size=size, **options)
        norm = diagram.add("BatchNormalization", conv)
        modules.update({conv: conv_name, norm: norm_name})
        return norm

    x = diagram.add("Input", name="image", shape=["batch", 64, 64, 3])
    x = diagram.add("ReLU", add_conv_norm(x, "conv1", "bn1", 64, 7, 2))
    x = diagram.add("MaxPooling2D", x, pool_size=3, strides=2, padding=1)
    for stage, (width, block_count) in enumerate(RESNET50_STAGES, 1):
        for index in range(block_count):
            block, strides = f"layer{stage}.{index}.", 1 + (stage > 1 and index == 0)
            y = diagram.add("ReLU", add_conv_norm(x, f"{block}conv1", f"{block}bn1", width, 1))
            y = add_conv_norm(y, f"{block}conv2", f"{block}bn2", width, 3, strides)
            y = add_conv_norm(diagram.add("ReLU", y), f"{block}conv3", f"{block}bn3", 4 * width, 1)
            if index == 0:
                names = f"{block}downsample.0", f"{block}downsample.1"
                x = add_conv_norm(x, *names, 4 * width, 1, strides)
            x = diagram.add("ReLU", diagram.add("Add", x, y))
    modules[diagram.add("Dense", diagram.add("GlobalAveragePooling2D", x), units=1000)] = "fc"
    return diagram, modules


def get_modules(table):
    return {x.layer: x.keys["weight"].removesuffix(".weight") for x in table.layers if x.keys}


def test_resnet50_with_default_names_needs_no_decision():
    diagram, modules = build_resnet50()
    shapes, state = hg.resolve(diagram), {}
    for layer, module in modules.items():
        weights = shapes[layer].weights
        if "gamma" in weights:
            names = ("weight", "bias", "running_mean", "running_var")
            state |= {f"{module}.{name}": np.zeros(weights["gamma"], "f2") for name in names}
        else:
            *window, inputs, outputs = weights["kernel"]
            state[f"{module}.weight"] = np.zeros((outputs, inputs, *window), "f2")
    state["fc.bias"] = np.zeros(1000, "f2")
    assert get_modules(hg.match(diagram, state)) == modules


@pytest.mark.download
def test_published_resnet50_needs_no_decision():
    hub = pytest.importorskip("huggingface_hub")
    diagram, modules = build_resnet50()
    path = hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    assert get_modules(hg.match(diagram, path)) == modules


def build_mlp(widths):
    diagram = hg.Diagram()
    x = diagram.add("Input", name="x", shape=["batch", widths[0]])
    for width in widths[1:]:
        x = diagram.add("Dense", x, units=width, use_bias=False)
    return diagram


def build_state(widths, numbers):
    shapes = zip(widths[1:], widths, strict=False)
    return {f"up{n}.weight": np.ones(shape) for n, shape in zip(numbers, shapes, strict=True)}


def test_numbering_decides_only_if_the_shapes_confirm_its_direction():
    widths = [2, 4, 4, 4, 3]
    table = hg.match(build_mlp(widths), build_state(widths, [7, 8, 9, 10]))
    assert list(get_modules(table).values()) == ["up7", "up8", "up9", "up10"]
    for widths, numbers in (([4, 4, 4], [7, 8]), ([2, 4, 4, 4, 3], [10, 9, 8, 7])):
        table = hg.match(build_mlp(widths), build_state(widths, numbers))
        assert [layer.state for layer in table.layers].count("ambiguous") == 2


def test_command_prints_the_table_and_matches_in_order_on_request(tmp_path):
    hg.save(build_mlp([4, 4, 4]), path := tmp_path / "model.haibal.json")
    np.savez(checkpoint := tmp_path / "state.npz", **build_state([4, 4, 4], [9, 10]))
    arguments = ["match", str(path), str(checkpoint)]
    result = CliRunner().invoke(commands, arguments)
    assert (result.exit_code, result.output.count("ambiguous")) == (1, 4)
    result = CliRunner().invoke(commands, [*arguments, "--in-order"])
    assert result.exit_code == 0
    assert result.output.splitlines()[1].split() == ["dense", "matched", "order", "up9.weight"]
    rules = json.loads(path.read_text())["checkpoint"]["matching"]
    assert {rule["layer"]: rule["keys"] for rule in rules} == {"dense": "up9.", "dense_1": "up10."}


def test_block_supplies_a_weight_that_the_checkpoint_lacks():
    diagram = build_mlp([2, 3])
    diagram.set("dense", use_bias=True)
    diagram.define_weights("dense", {"bias": [1, 2, 3]})
    diagram.use_checkpoint({"fc.weight": np.ones((3, 2))})
    (output,) = hg.run(diagram, {"x": [[1, 1]]}).outputs.values()
    assert output.tolist() == [[3, 4, 5]]
