"""Inference results other than shapes: formulas, masks, dtypes, costs, warnings and quick fixes."""

import itertools

import numpy as np
import pytest

from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.inference import explain_layer
from haibal_gui.core.sizes.algebra import substitute_symbols
from haibal_gui.core.sizes.traced import format_shape, get_formula
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers import LAYER_REGISTRY
from tests.support.layer_cases import (
    CROSS_ATTENTION_INPUTS,
    IMG,
    SEQ,
    create_inputs,
    create_layer_spec,
    get_shapes,
    infer_layer,
)

MASKED = TensorSpec((2, 7, 4), mask_rank=2)


def get_formulas(layer_type, params, **inputs):
    result = explain_layer(
        parse_config(LAYER_REGISTRY[layer_type], params, {}), create_inputs(layer_type, inputs)
    )
    named = {weight.name: weight for weight in result.weights} | {"output": result.outputs[0]}
    return {name: format_shape(map(get_formula, item.shape)) for name, item in named.items()}


def bind_layer(layer_type, params, **inputs):
    return parse_config(LAYER_REGISTRY[layer_type], params, {}).bind_inputs(
        create_inputs(layer_type, inputs)
    )


def infer_self_attention(shape, **params):
    return infer_layer("MultiHeadAttention", {"num_heads": 2, **params}, query=shape, value=shape)


def test_attention_weight_shapes_have_formulas():
    actual = get_formulas(
        "MultiHeadAttention", {"num_heads": 8, "key_dim": 5}, query=SEQ, value=SEQ
    )
    assert actual == {
        "query_kernel": "[query[2], num_heads, key_dim]",
        "query_bias": "[num_heads, key_dim]",
        "key_kernel": "[key[2], num_heads, key_dim]",
        "key_bias": "[num_heads, key_dim]",
        "value_kernel": "[value[2], num_heads, value_dim]",
        "value_bias": "[num_heads, value_dim]",
        "output_kernel": "[num_heads, value_dim, query[2]]",
        "output_bias": "[query[2]]",
        "output": "[query[0], query[1], query[2]]",
    }


def test_formula_omits_unit_stride_and_dilation():
    actual = get_formulas("Conv1D", {"filters": 2, "kernel_size": 3}, input=SEQ)
    assert actual["output"] == "[input[0], input[1] - kernel_size[0] + 1, filters]"


@pytest.mark.parametrize(("key_dim", "parameters"), [(4, 288), (8, 568)])
def test_key_dim_is_per_head(key_dim, parameters):
    assert infer_self_attention(["b", 5, 8], key_dim=key_dim).parameter_count == parameters


def test_cross_attention_widths_may_differ():
    params = {"num_heads": 2, "key_dim": 3, "value_dim": 5}
    assert (
        infer_layer("MultiHeadAttention", params, **CROSS_ATTENTION_INPUTS).parameter_count == 162
    )


@pytest.mark.parametrize("axes", [2, -2])
def test_negative_attention_axes(axes):
    params = {"key_dim": 4, "attention_axes": axes, "return_attention_scores": True}
    assert str(infer_self_attention(["b", 3, 5, 8], **params).outputs[1]) == "[b, 3, 2, 5, 5]"


def test_attention_with_no_time_axis_warns():
    result = infer_self_attention(["b", 20], key_dim=4)
    (diagnostic,) = result.diagnostics
    assert str(result.outputs[0]) == "[b, 20]"
    assert diagnostic.severity == "warning" and "[b, 20, 1]" in diagnostic.hint


def test_lstm_names_gates_and_initializes_forget_bias_to_one():
    kernel, _, bias = infer_layer("LSTM", {"units": 2}, input=["b", 4, 3]).weights
    assert kernel.shape == (3, 8)
    assert (kernel.parts.axis, kernel.parts.names) == (1, ("input", "forget", "cell", "output"))
    assert bias.initializer["config"]["initializers"] == ["zeros", "ones", "zeros", "zeros"]


def test_batch_normalization_names_its_four_weights():
    weights = infer_layer("BatchNormalization", {}, input=SEQ).weights
    assert [weight.name for weight in weights if weight.trainable] == ["gamma", "beta"]
    assert [weight.name for weight in weights[2:]] == ["moving_mean", "moving_variance"]


def test_strided_same_padding_is_asymmetric():
    params = {"filters": 1, "kernel_size": 3, "strides": 2, "padding": "same"}
    assert bind_layer("Conv1D", params, input=[1, 4, 1]).get_pads() == [(0, 1)]
    assert bind_layer("Conv1D", params, input=[1, 5, 1]).get_pads() == [(1, 1)]
    assert bind_layer("Conv1DTranspose", params, input=[1, 4, 1]).get_pads() == [(0, 1)]


def test_concatenation_error_reports_both_sizes():
    (diagnostic,) = infer_layer(
        "Concatenate", {}, inputs=[["b", 6, 6, 1], ["b", 7, 7, 1]]
    ).diagnostics
    assert diagnostic.sizes == (6, 7)


def test_residual_mismatch_suggests_projection():
    (diagnostic,) = infer_layer("Add", {}, inputs=[IMG, [2, 4, 4, 9]]).diagnostics
    (quick_fix,) = diagnostic.quick_fixes
    assert quick_fix.slot == 0
    assert get_shapes(infer_layer(quick_fix.type, quick_fix.params, input=IMG).outputs) == [
        [2, 4, 4, 9]
    ]


@pytest.mark.parametrize("shape", [[4], [7, 4], [1, 7, 4]])
def test_constant_broadcasts_from_last_axis(shape):
    (constant,) = infer_layer("Constant", {"shape": shape}).outputs
    result = infer_layer("Add", {}, inputs=[constant, ["batch", 7, 4]])
    assert not result.diagnostics
    assert str(result.outputs[0]) == "[batch, 7, 4]" and result.outputs[0].is_batched


def test_slice_matches_numpy_for_static_and_symbolic_lengths():
    ends = [None, -9, -3, -1, 0, 2, 9]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3]):
        params = {"index": f"{start}:{stop}:{step}"}
        symbolic = infer_layer("Slice", params, input=["T"]).outputs
        for size in (1, 3, 12):
            length = len(np.zeros(size)[start:stop:step])
            fixed = infer_layer("Slice", params, input=[size]).outputs
            assert get_shapes(fixed) == ([[length]] if length else [])
            assert not length or substitute_symbols(symbolic[0][0], {"T": size}) == length


def test_slice_index_evaluates_variables():
    result = infer_layer("Slice", {"index": "..., :d // 2"}, {"d": 4}, input=SEQ)
    assert get_shapes(result.outputs) == [[2, 7, 2]]


@pytest.mark.parametrize(
    ("layer_type", "params", "inputs", "mask_rank", "dropped"),
    [
        ("Embedding", {"input_dim": 9, "output_dim": 4, "mask_zero": True}, [2, 7], 2, False),
        ("Masking", {}, SEQ, 2, False),
        ("LSTM", {"units": 3, "return_sequences": True}, MASKED, 2, False),
        ("LSTM", {"units": 3}, MASKED, 0, False),
        ("TimeDistributed", {"layer": create_layer_spec("Dense", units=3)}, MASKED, 2, False),
        ("Add", {}, [SEQ, MASKED], 2, False),
        ("GlobalAveragePooling1D", {}, MASKED, 0, False),
        ("GlobalMaxPooling1D", {}, MASKED, 0, True),
        ("Conv1D", {"filters": 2, "kernel_size": 1}, MASKED, 0, True),
    ],
)
def test_mask_propagation(layer_type, params, inputs, mask_rank, dropped):
    result = infer_layer(
        layer_type, params, **{next(iter(LAYER_REGISTRY[layer_type].ports)): inputs}
    )
    assert (result.outputs[0].mask_rank, bool(result.diagnostics)) == (mask_rank, dropped)


@pytest.mark.parametrize(
    ("layer_type", "params", "dtype"),
    [
        ("Flatten", {}, "int32"),
        ("Dense", {"units": 1}, "float32"),
        ("Arithmetic", {"operation": "add", "constant": 1}, "int32"),
        ("Arithmetic", {"operation": "add", "constant": 1.0}, "float32"),
        ("Arithmetic", {"operation": "divide", "constant": 2}, "float32"),
        ("Arithmetic", {"operation": "not_equal", "constant": 0}, "bool"),
        ("Reduce", {"operation": "mean"}, "float32"),
    ],
)
def test_output_dtype_for_integer_input(layer_type, params, dtype):
    assert (
        infer_layer(layer_type, params, input=TensorSpec((2, 7), "int32")).outputs[0].dtype == dtype
    )


def test_wrapper_nesting_depth_is_limited():
    inner = create_layer_spec("Dense", units=1)
    for _ in range(2000):
        inner = create_layer_spec("TimeDistributed", layer=inner)
    (error,) = parse_config(LAYER_REGISTRY["TimeDistributed"], inner["params"], {}).errors
    assert "nest at most" in error.message


class CostCounter:
    """Infers layers one at a time, and sums their parameters and MACs."""

    parameters = macs = 0

    def __call__(self, layer_type, input_shape, **params):
        result = infer_layer(layer_type, params, input=input_shape)
        self.parameters += result.parameter_count
        self.macs += result.macs
        return result.outputs[0]


def test_vgg16_cost_matches_published_values():
    counter, x = CostCounter(), [1, 224, 224, 3]
    for filters, repeats in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(repeats):
            x = counter("Conv2D", x, filters=filters, kernel_size=3, padding="same")
        x = counter("MaxPooling2D", x)
    x = counter("Flatten", x)
    for units in (4096, 4096, 1000):
        x = counter("Dense", x, units=units)
    assert (counter.parameters, round(counter.macs / 1e9, 2)) == (138_357_544, 15.47)


def test_resnet50_macs_match_torchvision():
    counter = CostCounter()

    def conv(x, filters, size, strides=1):
        window = {"kernel_size": size, "strides": strides, "padding": size // 2}
        return counter("Conv2D", x, filters=filters, **window)

    x = counter("MaxPooling2D", conv([1, 224, 224, 3], 64, 7, 2), pool_size=3, strides=2, padding=1)
    for width, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        conv(x, 4 * width, 1, first_stride)
        for strides in [first_stride] + [1] * (blocks - 1):
            x = conv(conv(conv(x, width, 1), width, 3, strides), 4 * width, 1)
    counter("Dense", counter("GlobalAveragePooling2D", x), units=1000)
    assert round(counter.macs / 1e9, 2) == 4.09
