"""Constructs that particular exporters write, compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import haibal_gui
from haibal_gui.io.importing import load_diagram
from haibal_gui.runtime.inference.verification import verify_against_source
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.onnx_models import (
    assert_matches_source,
    build_model,
    list_layer_types,
    save_model,
)


def analyze_file(path):
    return analyze_diagram(load_diagram(path), {})


def get_node_shape(path, name):
    return str(analyze_file(path).top.results[name].outputs[0])


def test_map_output_is_verified_in_class_order(tmp_path):
    text = """g (float[N, 2] x) => (seq(map(int64, float)) by_class) {
        scores = ai.onnx.ml.Normalizer<norm="L1">(x)
        by_class = ai.onnx.ml.ZipMap<classlabels_int64s=[9, 5]>(scores) }"""
    path = save_model(tmp_path, text, domains=["ai.onnx.ml"])
    assert get_node_shape(path, "normalizer") == "[N, 2]"
    assert verify_against_source(analyze_file(path)).first is None


def test_class_index_replaces_a_string_label(tmp_path):
    text = """g (float[N, 3] x) => (string[1, N] label) {
        index = ArgMax<axis=1>(x)
        label = ai.onnx.ml.ArrayFeatureExtractor(labels, index) }"""
    labels = np.array(["a", "b", "c"], object)
    path = save_model(tmp_path, text, domains=["ai.onnx.ml"], labels=labels)
    outputs = haibal_gui.run(haibal_gui.load(path), {"x": np.float32([[1, 2, 7]])}).outputs
    assert outputs["label"].tolist() == [[2]]
    (problem,) = analyze_file(path).list_problems()
    assert "This is its index" in problem.diagnostic.message
    assert verify_against_source(analyze_file(path)).first is None


@pytest.mark.parametrize(
    "operator",
    [
        "Affine<alpha=1.5, beta=0.0>",
        "Affine<alpha=1.5, beta=2.0>",
        "ImageScaler<scale=1.0, bias=[1.0, 2.0, 3.0]>",
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>",
        "Crop<border=[1, 2, 3, 0]>",
        "Crop<border=[1, 2, 0, 0], scale=[3, 4]>",
        "ScaledTanh<alpha=2.0, beta=0.5>",
        "ParametricSoftplus<alpha=2.0, beta=0.5>",
    ],
)
def test_removed_experimental_operator_becomes_layers(tmp_path, operator):
    text = f"g (float[N, 3, 7, 9] x) => (float[N, 3, ?, ?] y) {{ y = {operator}(x) }}"
    path = save_model(tmp_path, text, 7)
    assert not any(name.startswith("OnnxOp") for name in list_layer_types(path))
    assert_matches_source(path)


@pytest.mark.parametrize(
    ("output_shape", "expected"),
    [([10, 11], "Conv2DTranspose"), ([9, 11], "Conv2DTranspose"), ([8, 9], "OnnxOp:ConvTranspose")],
)
def test_conv_transpose_with_output_shape(tmp_path, output_shape, expected):
    text = f"""g (float[N, 2, 4, 5] x) => (float[N, 3, ?, ?] y) {{
        y = ConvTranspose<strides=[2, 2], output_shape={output_shape}>(x, w) }}"""
    path = save_model(tmp_path, text, w=(2, 3, 3, 3))
    assert list_layer_types(path) == [expected]
    assert_matches_source(path)


@pytest.mark.parametrize(("step", "expected"), [(1, "Range"), (0.5, "OnnxOp:Range")])
def test_float_range_over_a_symbolic_size(tmp_path, step, expected):
    text = """g (float[T] x) => (float[?] y) {
        size = Size(x)
        stop = Cast<to=1>(size)
        y = Range(start, stop, step) }"""
    path = save_model(tmp_path, text, start=np.float32(0), step=np.float32(step))
    assert expected in list_layer_types(path)
    assert_matches_source(path, T=5)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (["unk__1", "unk__2", "unk__3", 3], "[batch, H, W, 3]"),
        (["unk__1", 3, "unk__2", "unk__2"], "[batch, 3, H, H]"),
        (["p2o.DynamicDimension.0", 3, "?", "p2o.DynamicDimension.1"], "[batch, 3, H, W]"),
    ],
)
def test_generated_size_names_become_axis_symbols(tmp_path, sizes, expected):
    model = build_model("g (float[1] x) => (float[?, ?, ?, ?] y) { y = Relu(x) }")
    model.graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, sizes))
    onnx.save(model, tmp_path / "model.onnx")
    assert get_node_shape(tmp_path / "model.onnx", "x") == expected


def test_failed_verification_run_names_its_sizes(tmp_path):
    text = """g (float[T] x, bool condition) => (float[?] y) {
        y = If<then_branch = a () => (float[?] p) { p = Pad<mode="reflect">(x, pads) },
            else_branch = b () => (float[?] q) { q = Pad<mode="reflect">(x, pads) }>(condition) }"""
    diagram = load_diagram(save_model(tmp_path, text, pads=np.int64([96, 96])))
    with pytest.raises(haibal_gui.DiagramError, match=r"The run had T = 8\. .* --set T=512"):
        verify_against_source(analyze_diagram(diagram, {}))
    assert verify_against_source(analyze_diagram(diagram, {"T": 512})).first is None


def test_concat_of_a_symbolic_size_and_size_one(tmp_path):
    text = """g (float[N, 2, H] a, float[N, 3, 1] b) => (float[N, 5, 1] y) {
        y = Concat<axis=1>(a, b) }"""
    path = save_model(tmp_path, text)
    assert list_layer_types(path) == ["Concatenate"]
    assert get_node_shape(path, "concatenate") == "[N, 5, 1]"
    assert_matches_source(path, H=1)


@pytest.mark.parametrize("bounds", ["low", "low, high", '"", high', "high, low"])
def test_clip_with_computed_bounds(tmp_path, bounds):
    text = f"""g (float[N, 9] x) => (float[N, 9] y) {{
        low = ReduceMean<keepdims=0>(x)
        y = Clip(x, {bounds}) }}"""
    path = save_model(tmp_path, text, high=np.float32(0.5))
    assert "OnnxOp:Clip" not in list_layer_types(path)
    assert_matches_source(path)


@pytest.mark.parametrize(
    ("axis", "attributes", "kernel_shape", "expected"),
    [
        (2, "strides=[1, 2], pads=[0, 1, 0, 1]", (6, 4, 1, 3), "Conv1D"),
        (2, 'auto_pad="SAME_UPPER"', (6, 4, 1, 4), "Conv1D"),
        (3, "dilations=[2, 1]", (6, 4, 3, 1), "Conv1D"),
        (2, "group=2", (6, 2, 1, 3), "Conv1D"),
        (2, "pads=[1, 0, 1, 0]", (6, 4, 3, 3), "Conv2D"),
        (2, "strides=[3, 1], pads=[1, 0, 1, 0]", (6, 4, 1, 3), "Conv2D"),
    ],
)
def test_2d_convolution_over_a_unit_axis(tmp_path, axis, attributes, kernel_shape, expected):
    text = f"""g (float[N, 9, 4] x) => (float[N, ?, 6] y) {{
        transposed = Transpose<perm=[0, 2, 1]>(x)
        image = Unsqueeze(transposed, axes)
        convolved = Conv<{attributes}>(image, w)
        sequence = Squeeze(convolved, axes)
        biased = Add(sequence, b)
        y = Transpose<perm=[0, 2, 1]>(biased) }}"""
    path = save_model(tmp_path, text, axes=np.int64([axis]), w=kernel_shape, b=(1, 6, 1))
    layer_types = list_layer_types(path)
    assert layer_types == ["Conv1D"] if expected == "Conv1D" else expected in layer_types
    assert_matches_source(path)


@pytest.mark.parametrize(
    ("first_shape", "expected"),
    [([0, 6, 4], ["Reshape"]), ([-1, 3, 4], ["ReshapeTensor", "Reshape"])],
)
def test_consecutive_reshapes_merge_if_they_keep_the_batch(tmp_path, first_shape, expected):
    text = """g (float[N, 24] x) => (float[?, 2, 2, ?] y) {
        first = Reshape(x, first_shape)
        second = Unsqueeze(first, axes)
        y = Reshape(second, last_shape) }"""
    shapes = {"first_shape": np.int64(first_shape), "last_shape": np.int64([0, 2, 2, -1])}
    path = save_model(tmp_path, text, axes=np.int64([1]), **shapes)
    assert list_layer_types(path) == expected
    assert_matches_source(path)


@pytest.mark.parametrize(
    ("gamma", "beta", "scale_shape", "is_fused"),
    [
        (1, 0, (3, 1, 1), True),
        (2, 0, (3, 1, 1), False),
        (1, 1, (3, 1, 1), False),
        (1, 0, (3,), False),
    ],
)
def test_caffe_scale_joins_batch_normalization(tmp_path, gamma, beta, scale_shape, is_fused):
    text = """g (float[N, 3, 3, 3] x) => (float[N, 3, 3, 3] y) {
        normalized = BatchNormalization(x, gamma, beta, mean, variance)
        scaled = Mul(normalized, scale)
        y = Add(scaled, bias) }"""
    vectors = {"gamma": [gamma] * 3, "beta": [beta] * 3, "variance": [1, 2, 3]}
    arrays = {name: np.float32(values) for name, values in vectors.items()}
    path = save_model(tmp_path, text, mean=(3,), scale=scale_shape, bias=(3, 1, 1), **arrays)
    assert (list_layer_types(path) == ["BatchNormalization"]) == is_fused
    assert_matches_source(path)
