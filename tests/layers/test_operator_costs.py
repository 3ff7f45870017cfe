"""Costs per sample when the batch axis is merged or moved, and bytes by data type."""

import pytest

from tests.support.diagrams import analyze_nodes, make_input, make_node


def get_cost(analysis, name):
    return analysis.top.costs.get_node_cost(name)


@pytest.mark.parametrize("batch", ["batch", 1, 3])
@pytest.mark.parametrize(
    ("layer_type", "params"),
    [
        ("Identity", {}),
        ("ReshapeTensor", {"shape": [-1, 4]}),
        ("Transpose", {"axes": [1, 0, 2]}),
        ("ExpandDims", {"axis": 0}),
    ],
)
def test_costs_per_sample_ignore_the_batch_layout(layer_type, params, batch):
    analysis = analyze_nodes(
        make_node("x", "Input", shape=[batch, 7, 4]),
        make_node("moved", layer_type, "x", **params),
        make_node("dense", "Dense", "moved", units=5),
        make_node("product", "Einsum", ["dense", "dense"], equation="...i,...j->...ij"),
        make_node("restored", "ReshapeTensor", "dense", shape=[batch, 7, 5]),
        make_node("head", "Dense", "restored", units=2),
    )
    assert get_cost(analysis, "dense").macs == 7 * 4 * 5
    assert get_cost(analysis, "dense").activation_bytes == 7 * 5 * 4
    assert get_cost(analysis, "product").macs == 7 * 5 * 5
    assert get_cost(analysis, "head").macs == 7 * 5 * 2


def test_tensor_without_batch_axis_counts_in_full():
    analysis = analyze_nodes(
        make_node("ids", "Range", stop=6),
        make_node("classes", "OneHot", "ids", num_classes=4, dtype="float16"),
        make_node("dense", "Dense", "classes", units=5),
    )
    assert get_cost(analysis, "ids").activation_bytes == 6 * 8
    assert get_cost(analysis, "classes").activation_bytes == 6 * 4 * 2
    assert get_cost(analysis, "dense").macs == 6 * 4 * 5


@pytest.mark.parametrize(
    ("metadata", "params", "element_bytes"),
    [
        ({}, {}, 4),
        ({"weight_dtype": "bfloat16"}, {}, 2),
        ({"weight_dtype": "bfloat16"}, {"dtype_policy": "float64"}, 8),
        ({"weight_dtype": "int8"}, {"dtype_policy": "mixed_float16"}, 4),
    ],
)
def test_weight_bytes_follow_the_data_type(metadata, params, element_bytes):
    analysis = analyze_nodes(
        make_input("x", 4),
        make_node("dense", "Dense", "x", units=4, **params),
        make_node("tied", "Dense", "dense", shares="dense", units=4, **params),
        **metadata,
    )
    assert analysis.top.costs.get_total().weight_bytes == 20 * element_bytes
