import numpy as np
import onnx
import pytest

from haibal_gui.backends.onnx import exporter
from haibal_gui.core.errors import CancelledError
from haibal_gui.runtime.inference.runner import run_inference
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.onnx_harness import run_exported_model

TIED = analyze_nodes(
    make_input("ids", "T", dtype="int32"),
    make_node("table", "Embedding", "ids", input_dim=50, output_dim=20),
    make_node("mix", "Conv1D", "table", filters=20, kernel_size=2, use_bias=False),
    make_node("again", "Conv1D", "mix", shares="mix", filters=20, kernel_size=2, use_bias=False),
    make_node("head", "Dense", "again", shares="table", units=50, use_bias=False),
)


def test_export_keeps_symbolic_sizes_pins_versions_and_deduplicates_weights(tmp_path):
    exporter.write_onnx(TIED, tmp_path / "tied.onnx")
    model = onnx.load(tmp_path / "tied.onnx")
    assert (model.ir_version, [x.version for x in model.opset_import]) == (9, [20])
    sizes = [
        [size.dim_param or size.dim_value for size in value_info.type.tensor_type.shape.dim]
        for value_info in (*model.graph.input, *model.graph.output)
    ]
    assert sizes == [["batch", "T"], ["batch", "T - 2", 50]]
    assert sorted(list(x.dims) for x in model.graph.initializer) == [[20, 20, 2], [50, 20]]


def test_export_matches_protobuf_size_and_passes_checker(tmp_path):
    exporter.write_onnx(TIED, file := tmp_path / "tied.onnx")
    onnx.checker.check_model(file, full_check=True)
    model = onnx.load(file, load_external_data=False)
    assert file.stat().st_size == model.ByteSize()
    assert sorted(len(x.raw_data) for x in model.graph.initializer) == [4 * 800, 4 * 1000]


def test_large_weights_use_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "INLINE_WEIGHT_BYTES", 4000)
    result = run_inference(TIED, seed=0)
    (actual,) = run_exported_model(TIED, result.inputs, tmp_path / "tied.onnx")
    np.testing.assert_allclose(actual, result.outputs["head"], atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tied.onnx", "tied.onnx.data"]
    assert (tmp_path / "tied.onnx").stat().st_size < 3200  # The smaller weight's bytes.


def test_symbolic_size_is_solved_from_input_expression(tmp_path):
    analysis = analyze_nodes(
        make_input("x", "2 * T + 1"), make_node("copies", "RepeatVector", "x", n="T")
    )
    (actual,) = run_exported_model(
        analysis, {"x": np.zeros((1, 7), "float32")}, tmp_path / "model.onnx"
    )
    assert actual.shape == (1, 3, 7)


def test_cancelled_export_preserves_existing_file(tmp_path):
    def cancel(fraction, description):
        if fraction:
            raise CancelledError

    (path := tmp_path / "tied.onnx").write_text("old")
    with pytest.raises(CancelledError):
        exporter.write_onnx(TIED, path, progress=cancel)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
