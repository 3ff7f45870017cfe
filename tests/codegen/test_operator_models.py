"""Models built from the general operators, in ONNX Runtime, Keras and PyTorch."""

import numpy as np
import pytest

from haibal_gui.runtime.inference.runner import run_inference
from tests.support.codegen_models import build_size_model, generate_random_array
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import (
    TARGETS,
    assert_close,
    assert_passes_ruff,
    build_generated_model,
    compute_outputs,
)
from tests.support.onnx_harness import build_define_weights, run_exported_model

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]


def assert_all_backends(analysis, arrays, expected, directory):
    assert_close(run_inference(analysis, arrays).outputs.values(), expected)
    assert_close(run_exported_model(analysis, arrays, directory / "model.onnx"), expected)
    for target in TARGETS:
        model = build_generated_model(analysis, target, directory)
        assert_close(compute_outputs(model, arrays.values()), expected)
    assert_passes_ruff(directory)


def test_subnet_reads_sizes_that_its_inputs_lack(tmp_path):
    analysis, (image, tokens) = build_size_model()
    rows = np.tile(image.reshape(-1, 3), (1, 2)).mean(0)
    expected = rows + 2 * (np.arange(5)[:, None] + 3) + tokens.sum()
    assert_all_backends(analysis, {"image": image, "tokens": tokens}, [expected], tmp_path)


def test_scalar_input(tmp_path):
    analysis = analyze_nodes(
        make_input("x", 3),
        make_node("scale", "Input", shape=[]),
        make_node("scaled", "Arithmetic", {"input": "x", "other": "scale"}, operation="multiply"),
        make_node("total", "Reduce", "scaled", operation="sum"),
    )
    arrays = {"x": generate_random_array(2, 3), "scale": np.array(2.5, "float32")}
    assert_all_backends(analysis, arrays, [arrays["x"].sum() * 2.5], tmp_path)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic_pytorch"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_resizing_to_symbolic_sizes(interpolation, align_corners, tmp_path):
    torch = pytest.importorskip("torch")
    options = {"interpolation": interpolation, "align_corners": align_corners}
    analysis = analyze_nodes(
        make_input("x", "H", "W", 3),
        make_node("resized", "Resizing", "x", height="2 * H", width="W - 1", **options),
    )
    x, mode = generate_random_array(2, 4, 6, 3), interpolation.removesuffix("_pytorch")
    image = torch.from_numpy(x).movedim(-1, 1)
    y = torch.nn.functional.interpolate(image, (8, 5), mode=mode, align_corners=align_corners)
    assert_all_backends(analysis, {"x": x}, [y.movedim(1, -1).numpy()], tmp_path)


def build_swin_nodes():
    """Return a block with 4 x 4 windows shifted by 2, 2 heads and 6 channels."""
    nodes = [make_input("x", "4 * rows", "4 * columns", 6)]

    def append(name, layer_type, sources=None, **params):
        source = nodes[-1]["name"] if sources is None else sources
        nodes.append(make_node(name, layer_type, source, **params))

    def append_arithmetic(name, operation, first, second):
        if isinstance(second, str):
            append(name, "Arithmetic", {"input": first, "other": second}, operation=operation)
        else:
            append(name, "Arithmetic", first, operation=operation, constant=second)

    def append_partition(name, batch, channels):
        append(f"{name} grid", "ReshapeTensor", shape=[batch, "rows", 4, "columns", 4, channels])
        append(f"{name} order", "Transpose", axes=[0, 1, 3, 2, 4, 5])
        append(name, "ReshapeTensor", shape=[-1, 16, channels])

    # Tokens that the shift wraps around attend only to each other.
    for name, size in ("row", "4 * rows"), ("column", "4 * columns"):
        append(name, "Range", {}, start=f"2 - {size}", stop=2, dtype="int32")
        append_arithmetic(f"{name} wraps", "greater_equal", name, 0)
    append("row region", "Where", {"condition": "row wraps"}, input_value=2, other_value=0)
    append("row regions", "ExpandDims", axis=1)
    append_arithmetic("region", "add", "row regions", "column wraps")
    append_partition("regions", 1, 1)
    append("regions transposed", "Transpose", axes=[0, 2, 1])
    append_arithmetic("is same", "equal", "regions", "regions transposed")
    append("mask", "Where", {"condition": "is same"}, input_value=0.0, other_value=-100.0)
    append("batch mask", "Tile", repeats=["batch", 1, 1])
    append("head mask", "ExpandDims", axis=1)
    offsets = [7 * row + column for row in range(4) for column in range(4)]
    append("index", "InlineConstant", {}, value=[[a - b + 24 for b in offsets] for a in offsets])
    append("table", "Constant", {}, shape=[49, 2])
    append("lookup", "Gather", {"input": "table", "indices": "index"})
    append("position bias", "Transpose", axes=[2, 0, 1])
    append_arithmetic("bias", "add", "head mask", "position bias")
    append("norm", "LayerNormalization", "x", epsilon=1e-5)
    append("shifted", "Roll", shift=-2, axis=[1, 2])
    append_partition("windows", "batch", 6)
    ports = {"query": "windows", "value": "windows", "attention_bias": "bias"}
    append("attention", "MultiHeadAttention", ports, num_heads=2, key_dim=3)
    append("grid", "ReshapeTensor", shape=["batch", "rows", "columns", 4, 4, 6])
    append("order", "Transpose", axes=[0, 1, 3, 2, 4, 5])
    append("image", "ReshapeTensor", shape=["batch", "4 * rows", "4 * columns", 6])
    append("unshifted", "Roll", shift=2, axis=[1, 2])
    append("sum", "Add", ["x", "unshifted"])
    append("norm 2", "LayerNormalization", epsilon=1e-5)
    append("up", "Dense", units=24, activation="gelu")
    append("down", "Dense", units=6)
    append("y", "Add", ["sum", "down"])
    return nodes


def test_swin_block_matches_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    swin = pytest.importorskip("transformers.models.swin.modeling_swin")
    torch.manual_seed(0)
    config = swin.SwinConfig(window_size=4, drop_path_rate=0.0)
    block = swin.SwinLayer(config, 6, (8, 12), num_heads=2, shift_size=2).eval()
    with torch.no_grad():
        arrays = [parameter.normal_(0, 0.5).numpy() for parameter in block.parameters()]
        x = generate_random_array(2, 8, 12, 6)
        expected = block(torch.from_numpy(x).flatten(1, 2), (8, 12))[0].numpy().reshape(x.shape)
    named = dict(zip(dict(block.named_parameters()), arrays, strict=True))

    def get_pair(*names):
        """Return the transposed weight and the bias. Versions of transformers differ in names."""
        prefix = next(
            key.removesuffix("weight")
            for key in named
            for name in names
            if key.endswith(f"{name}.weight")
        )
        return named[f"{prefix}weight"].T, named[f"{prefix}bias"]

    attention = {}
    for name in ("query", "key", "value"):
        kernel, bias = get_pair(name, f"{name[0]}_proj")
        attention |= {f"{name}_kernel": kernel.reshape(6, 2, 3), f"{name}_bias": bias.reshape(2, 3)}
    kernel, bias = get_pair("attention.output.dense", "o_proj")
    weights = {
        "attention": attention | {"output_kernel": kernel.reshape(2, 3, 6), "output_bias": bias},
        "table": {"value": next(array for key, array in named.items() if "table" in key)},
        "norm": dict(zip(("gamma", "beta"), get_pair("layernorm_before"), strict=True)),
        "norm 2": dict(zip(("gamma", "beta"), get_pair("layernorm_after"), strict=True)),
        "up": dict(zip(("kernel", "bias"), get_pair("intermediate.dense", "fc1"), strict=True)),
        "down": dict(zip(("kernel", "bias"), get_pair("fc2"), strict=True)),
    }
    definitions = [build_define_weights(name, **values) for name, values in weights.items()]
    analysis = analyze_nodes(*build_swin_nodes(), *definitions, make_node("output", "Output", "y"))
    assert_all_backends(analysis, {"x": x}, [expected], tmp_path)
    assert str(analysis.top.costs.get_node_cost("up").macs) in (
        "2304 * columns * rows",
        "2304 * rows * columns",
    )
