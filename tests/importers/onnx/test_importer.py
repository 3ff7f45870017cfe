"""Shape arithmetic, constants, control flow and the ways in which files store weights."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import haibal_gui
from haibal_gui.importers.onnx.scopes import parse_scope
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization.arrays import onnx_files
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.onnx_models import (
    assert_matches_source,
    build_model,
    list_layer_types,
    list_layers,
    save_model,
)

DENSE = "g (float[N, 64] x) => (float[N, 80] y) { y = MatMul(x, w) }"


def get_output_shape(path, name="y"):
    (tensor,) = analyze_diagram(load_diagram(path)).top.results[name].outputs
    return str(tensor)


def list_problems(path):
    return analyze_diagram(load_diagram(path)).list_problems()


def test_shape_arithmetic_becomes_size_expressions(tmp_path):
    text = """g (float[N, T, 6] x) => (float[] y) {
        s = Shape(x)  n = Gather(s, zero)  t = Gather(s, one)  rows = Mul(n, t)
        vector = Unsqueeze(rows, axes)  target = Concat<axis=0>(vector, rest)
        y = Reshape(x, target) }"""
    path = save_model(tmp_path, text, zero=np.int64(0), one=np.int64(1), axes=[0], rest=[2, -1])
    assert list_layer_types(path) == ["ReshapeTensor"]
    assert get_output_shape(path) == "[N * T, 2, 3]"
    assert_matches_source(path, N=2, T=5)


@pytest.mark.parametrize("length", [2, 9])
def test_size_division_rounds_toward_zero(tmp_path, length):
    text = """g (float[T] x) => (int64[1] y) { s = Shape(x)  d = Sub(s, five)  y = Div(d, two) }"""
    assert_matches_source(save_model(tmp_path, text, five=[5], two=[2]), T=length)


@pytest.mark.parametrize("length", [1, 4])
def test_comparison_that_depends_on_a_size_is_not_folded(tmp_path, length):
    text = "g (float[T] x) => (bool[1] y) { s = Shape(x)  y = Equal(s, one) }"
    assert_matches_source(save_model(tmp_path, text, one=[1]), T=length)


def test_data_dependent_size_is_a_new_symbol(tmp_path):
    text = """g (float[T] x) => (float[] y) {
        positive = Greater(x, zero)  indices = NonZero(positive)  s = Shape(indices)
        y = ConstantOfShape<value = float[1] {2}>(s) }"""
    path = save_model(tmp_path, text, zero=np.float32(0))
    assert get_output_shape(path) == "[1, N]"
    assert_matches_source(path, {"x": np.float32([1, -1, 2, 3, -4])})


@pytest.mark.parametrize("values", [[-1, -2], [1, -2], [3, 4]])
def test_data_dependent_size_may_be_0_or_1(tmp_path, values):
    text = """g (float[T] x) => (bool[] is_empty, int64[] size) {
        positive = Greater(x, zero)  indices = NonZero(positive)  count = Size(indices)
        is_empty = Less(count, one)
        all = NonZero(x)  part = Slice(all, begin, end, axes)  sum = Add(part, all)
        size = Size(sum) }"""
    constants = {"zero": np.float32(0), "one": np.int64(1), "begin": [0], "end": [1], "axes": [1]}
    assert_matches_source(save_model(tmp_path, text, **constants), {"x": np.float32(values)})


def test_unnamed_sizes_and_unusual_names(tmp_path):
    model = build_model("g (float[a, b, c, d] x) => (float[] y) { y = Relu(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_value, dims[1].dim_param, dims[2].dim_param = -1, "?", "frame count:0"
    dims[3].Clear()
    model.graph.input[0].name = model.graph.node[0].input[0] = "scope/x.1:0"
    model.graph.output[0].name = model.graph.node[0].output[0] = "17"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert get_output_shape(path, "17") == "[batch, C, frame_count_0, W]"
    assert_matches_source(path, {"scope/x.1:0": np.ones((1, 2, 3, 4), np.float32)})


def test_scalar_and_empty_inputs(tmp_path):
    text = """g (float[2, 3] x, float k, float[2, 0] past) => (float[] y) {
        c = Concat<axis=1>(past, x)  y = Mul(c, k) }"""
    assert_matches_source(save_model(tmp_path, text))


def test_wide_integers_keep_their_values(tmp_path):
    text = "g (int64[2, 3000] x) => (int64[2, 3000] y) { y = Add(x, c) }"
    path = save_model(tmp_path, text, c=np.arange(6000).reshape(2, 3000) + 2**60)
    outputs = haibal_gui.run(haibal_gui.load(path), {"x": np.ones((2, 3000), np.int64)}).outputs
    assert outputs["y"][1, 7] == 2**60 + 3008


@pytest.mark.parametrize("storage", ["raw", "float_data", "constant", "input", "external"])
def test_weights_are_read_lazily_from_any_storage(tmp_path, monkeypatch, storage):
    model, path = build_model(DENSE, w=(64, 80)), tmp_path / "model.onnx"
    (tensor,) = model.graph.initializer
    if storage == "float_data":
        tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
        tensor.ClearField("raw_data")
    elif storage == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
        del model.graph.initializer[:]
    elif storage == "input":
        model.graph.input.append(helper.make_tensor_value_info("w", tensor.data_type, [64, 80]))
    onnx.save(model, path, save_as_external_data=storage == "external", location="weights.bin")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_files, "read_raw_array", lambda *_: pytest.fail("A weight was read."))
        assert list_layer_types(path) == ["Dense"]
        assert not list_problems(path)
        assert onnx_files.read_onnx_model(path)[0].ByteSize() < 1000
    assert_matches_source(path)


def test_shared_matrices_are_tied(tmp_path):
    text = """g (int64[N, T] ids) => (float[] y) {
        e = Gather(table, ids)  a = MatMul(e, w)  b = MatMul(a, w)
        t = Transpose(table)  p = MatMul(b, t)  y = Add(p, bias) }"""
    path = save_model(tmp_path, text, table=(7, 4), w=(4, 4), bias=(7,))
    assert [node.shares for node in list_layers(path)] == [None, None, ("dense",), ("embedding",)]
    assert_matches_source(path)


@pytest.mark.parametrize("flag", [True, False])
def test_if_with_weights_and_outer_values(tmp_path, flag):
    text = """g (float[N, 64] x, bool flag) => (float[N, ?] y) {
        y = If(flag) <then_branch = a () => (float[N, 80] p) { p = MatMul(x, w) },
                      else_branch = b () => (float[N, 1] q) { q = ReduceSum<axes=[1]>(x) }> }"""
    model = build_model(text, 11, w=(64, 80))
    model.graph.node[0].attribute[0].g.initializer.append(model.graph.initializer.pop())
    onnx.save(model, path := tmp_path / "model.onnx")
    assert list_layer_types(path) == ["OnnxOp:If"]
    assert_matches_source(path, {"x": np.ones((2, 64), np.float32), "flag": np.array(flag)})
    assert (tmp_path / "saved.haibal.json").stat().st_size < 4000


def test_if_with_a_constant_condition_is_inlined(tmp_path):
    text = """g (float[N, 1] x) => (float[] y) { s = Shape<start=1>(x)  c = Equal(s, one)
        y = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                   else_branch = b () => (float[] q) { q = Identity(x) }> }"""
    path = save_model(tmp_path, text, one=[1])
    assert list_layer_types(path) == ["Squeeze"]
    assert_matches_source(path)


def test_loop_and_scan(tmp_path):
    text = """g (float[T, 4] x, float[4] h) => (float[T, 4] y, float[4] z) {
        last, y = Scan<num_scan_inputs=1, body = b (float[4] s, float[4] e)
            => (float[4] n, float[4] o) { m = MatMul(s, w)  n = Add(m, e)  o = Tanh(n) }>(h, x)
        count = Size(x)
        z = Loop<body = l (int64 i, bool c, float[4] s) => (bool d, float[4] n) {
            d = Identity(c)  n = Add(s, h) }>(count, "", last) }"""
    path = save_model(tmp_path, text, w=(4, 4))
    assert list_layer_types(path) == ["OnnxOp:Scan", "OnnxOp:Loop"]
    assert get_output_shape(path) == "[T, 4]"
    assert_matches_source(path, T=5)


def test_scan_of_opset_8_has_a_batch_axis(tmp_path):
    text = """g (float[N, 4] h, float[N, T, 4] x) => (float[N, 4] last, float[N, T, 4] y) {
        last, y = Scan<num_scan_inputs=1, directions=[1], body = b (float[4] s, float[4] e)
            => (float[4] n, float[4] o) { n = Sub(e, s)  o = Tanh(n) }>("", h, x) }"""
    assert_matches_source(save_model(tmp_path, text, 8), N=2, T=5)


def test_sequences_pass_between_operators(tmp_path):
    text = """g (int64[N, 6] x) => (int64[] y) {
        parts = SplitToSequence<axis=1>(x)  part = SequenceAt(parts, two)  y = Neg(part) }"""
    path = save_model(tmp_path, text, two=np.int64(2))
    assert_matches_source(path)


def test_local_functions_are_inlined(tmp_path):
    text = """g (float[N, 4] x) => (float[N, 4] y) { y = local.Block<slope=0.25>(x, w) }
        <domain: "local", opset_import: ["": 17]>
        Block <slope> (a, b) => (c) { m = MatMul(a, b)  c = LeakyRelu<alpha: float = @slope>(m) }"""
    path = save_model(tmp_path, text, domains=["local"], w=(4, 4))
    assert list_layer_types(path) == ["Dense", "LeakyReLU"]
    assert_matches_source(path)


def test_quantized_weights_keep_their_type(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 200] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, zero)
        f = Cast<to=1>(p)  y = Mul(f, scale) }"""
    weight = np.random.default_rng(0).integers(0, 256, (64, 200), np.uint8)
    assert_matches_source(save_model(tmp_path, text, w=weight))
    initializers = onnx.load(tmp_path / "exported.onnx").graph.initializer
    assert [tensor.data_type for tensor in initializers] == [onnx.TensorProto.UINT8]


def test_float16_weights_keep_their_type(tmp_path):
    text = "g (float16[N, 64] x) => (float16[N, 200] y) { y = MatMul(x, w) }"
    weight = np.random.default_rng(0).normal(size=(64, 200)).astype(np.float16)
    assert_matches_source(save_model(tmp_path, text, w=weight))
    initializers = onnx.load(tmp_path / "exported.onnx").graph.initializer
    assert [tensor.data_type for tensor in initializers] == [onnx.TensorProto.FLOAT16]


def test_unknown_domain_is_a_problem_and_the_rest_resolves(tmp_path):
    text = """g (float[N, 4] x) => (float[] y) <float[N, 5] c> {
        c = acme.Custom<mode="fast">(x)  y = MatMul(c, w) }"""
    path = save_model(tmp_path, text, domains=["acme"], w=(5, 2))
    (problem,) = list_problems(path)
    assert problem.path == ("custom",)
    assert "acme.Custom is not a standard ONNX operator" in problem.diagnostic.message
    assert get_output_shape(path) == "[N, 2]"
    with pytest.raises(haibal_gui.DiagramError, match="Custom"):
        haibal_gui.run(haibal_gui.load(path), seed=0)


def test_class_probabilities_replace_a_map_output(tmp_path):
    text = """g (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) by_class) {
        label, scores = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, 0.0, 2.0],
            intercepts=[0.0, 1.0], classlabels_ints=[5, 9]>(x)
        by_class = ai.onnx.ml.ZipMap<classlabels_int64s=[5, 9]>(scores) }"""
    diagram = haibal_gui.load(save_model(tmp_path, text, domains=["ai.onnx.ml"]))
    outputs = haibal_gui.run(diagram, {"x": np.float32([[3, 4]])}).outputs
    assert (outputs["label"].tolist(), outputs["by_class"].tolist()) == ([9], [[3, 9]])


def test_newer_operator_raises_the_exported_opset(tmp_path):
    text = "g (float[N, 4] x) => (float[N, 4] y) { y = Swish<alpha=2.0>(x) }"
    assert_matches_source(save_model(tmp_path, text, 24))
    assert onnx.load(tmp_path / "exported.onnx").opset_import[0].version == 24


@pytest.mark.parametrize(
    ("name", "scopes", "expected"),
    [
        ("/blocks/blocks.0/first/first.1/Conv", None, "blocks 0 first 1"),
        ("/encoder/layer.3/output/dense/MatMul", None, "encoder layer 3 output dense"),
        ("model/dense_1/MatMul;model/dense_1/BiasAdd", None, "model dense_1"),
        ("node_linear", "['', 'layers.2', 'layers.2.fc', 'linear']", "layers 2 fc"),
        ("Conv_12", None, ""),
    ],
)
def test_scope_of_each_exporter(name, scopes, expected):
    node = helper.make_node("Relu", ["x"], ["y"], name)
    if scopes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert parse_scope(node) == tuple(expected.split())
