"""Lowerings that avoid faults of older ONNX Runtime releases. CI also runs them on 1.23."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.backends.onnx.test_nan_propagation import compute_run_and_export
from tests.support.diagrams import analyze_nodes, make_input, make_node


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("pad_width", [1, 3])
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(
    ("layer_type", "reduce_window"), [("MaxPooling2D", np.nanmax), ("AveragePooling2D", np.nanmean)]
)
def test_zero_padding_counts_in_pooling(
    layer_type, reduce_window, padding, pad_width, data_format, tmp_path
):
    x = -np.random.default_rng(0).uniform(1, 2, (2, 4, 4, 4)).astype("float32")
    analysis = analyze_nodes(
        make_input("x", 4, 4, 4),
        make_node("pad", "ZeroPadding2D", "x", padding=pad_width, data_format=data_format),
        make_node(
            "pool",
            layer_type,
            "pad",
            pool_size=3,
            strides=1,
            padding=padding,
            data_format=data_format,
        ),
    )
    axes = (1, 2) if data_format == "channels_last" else (2, 3)
    padded = x
    for width, fill in ((pad_width, 0), (int(padding == "same"), np.nan)):
        widths = [(width * (axis in axes),) * 2 for axis in range(4)]
        padded = np.pad(padded, widths, constant_values=fill)
    expected = reduce_window(sliding_window_view(padded, (3, 3), axes), (-2, -1))
    for (actual,) in compute_run_and_export(analysis, {"x": x}, tmp_path):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("mean", [1_000, 10_000])
@pytest.mark.parametrize(
    ("layer_type", "params", "axes"),
    [("LayerNormalization", {}, (2,)), ("GroupNormalization", {"groups": 1}, (1, 2))],
)
def test_normalization_is_accurate_for_a_large_mean(layer_type, params, axes, mean, tmp_path):
    """The Add lets ONNX Runtime choose its fused residual normalization."""
    x = np.random.default_rng(0).normal(mean, 1, (2, 3, 64)).astype("float32")
    analysis = analyze_nodes(
        make_input("x", 3, 64),
        make_input("residual", 3, 64),
        make_node("sum", "Add", ["x", "residual"]),
        make_node("norm", layer_type, "sum", **params),
    )
    centered = x - x.mean(axes, "float64", keepdims=True)
    expected = centered / np.sqrt(centered.var(axes, keepdims=True) + 1e-3)
    arrays = {"x": x, "residual": np.zeros_like(x)}
    for (actual,) in compute_run_and_export(analysis, arrays, tmp_path):
        np.testing.assert_allclose(actual, expected, atol=4 * np.spacing(np.float32(mean)))
