"""Test cases for every registered layer. Sizes are computed by hand and checked against Keras."""

from typing import Any, NamedTuple

from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.sizes.parsing import parse_size
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers import LAYER_REGISTRY
from tests.support import transformer_cases
from tests.support.operator_cases import OPERATOR_CASES
from tests.support.spatial_cases import SPATIAL_CASES


class LayerCase(NamedTuple):
    type: str
    params: dict[str, Any]
    inputs: dict[str, list]  # A shape for each port, or a list of shapes for a list port.
    outputs: list[list[int]]
    weights: list[list[int]]
    expected_error: str = ""  # A substring of the error message, if one is expected.
    keras: bool = True  # False where Keras lacks an option, or accepts what cannot work.

    @property
    def id(self):
        return "-".join([self.type, *self.params, *["refused"] * bool(self.expected_error)])


def create_tensor(shape):
    if isinstance(shape, TensorSpec):
        return shape
    return TensorSpec(tuple(parse_size(size, {}) for size in shape))


def create_inputs(layer_type, inputs):
    ports = LAYER_REGISTRY[layer_type].ports
    return {
        port: tuple(map(create_tensor, input_shapes))
        if ports[port].is_list
        else create_tensor(input_shapes)
        for port, input_shapes in inputs.items()
    }


def infer_layer(layer_type, params, scope=None, **inputs):
    """Return the inference result of a layer with valid `params`."""
    config = parse_config(LAYER_REGISTRY[layer_type], params, scope or {})
    assert not config.errors
    return infer_layer_shapes(config, create_inputs(layer_type, inputs))


def get_shapes(items):
    return [list(item.shape) for item in items]


def _to_port_mapping(layer_type, input_shapes):
    return (
        input_shapes
        if isinstance(input_shapes, dict)
        else {next(iter(LAYER_REGISTRY[layer_type].ports)): input_shapes}
    )


def create_valid_case(
    layer_type, input_shapes, output, *weights, extra_outputs=(), keras=True, **params
):
    outputs = [] if output is None else [output, *extra_outputs]
    return LayerCase(
        layer_type,
        params,
        _to_port_mapping(layer_type, input_shapes),
        outputs,
        list(weights),
        "",
        keras,
    )


def create_error_case(layer_type, input_shapes, message, keras=True, **params):
    return LayerCase(
        layer_type, params, _to_port_mapping(layer_type, input_shapes), [], [], message, keras
    )


def create_layer_spec(layer_type, **params):
    return {"type": layer_type, "params": params}


VEC, SEQ, IMG, VOL = [2, 6], [2, 7, 4], [2, 8, 7, 4], [2, 5, 6, 7, 4]
CHANNELS_FIRST = {"data_format": "channels_first"}
SELF_ATTENTION_INPUTS = {"query": SEQ, "value": SEQ}
CROSS_ATTENTION_INPUTS = {"query": [2, 3, 4], "value": [2, 7, 6], "key": [2, 7, 2]}
SINGLE_HEAD_INPUTS = {"query": [2, 3, 4], "value": [2, 7, 6], "key": [2, 7, 4]}
HEADS = {"num_heads": 2, "key_dim": 3}
CONV = {"filters": 6, "kernel_size": 3}
GROUPED = {"head_dim": 3, "num_query_heads": 4}
LSTM_WEIGHTS = [[4, 12], [3, 12], [12]]
SHAPE_PRESERVING_LAYERS = {
    "Identity": {},
    "Masking": {},
    "Activation": {"activation": "gelu"},
    "ReLU": {"max_value": 0.8, "negative_slope": 0.1, "threshold": 0.2},
    "LeakyReLU": {},
    "ELU": {"alpha": 0.5},
    "ThresholdedReLU": {},
    "Softmax": {"axis": 1},
    "UnitNormalization": {},
    "Rescaling": {"scale": [1, 2, 3, 4], "offset": -1},
    "Dropout": {"rate": 0.5},
    "AlphaDropout": {"rate": 0.5},
    "GaussianDropout": {"rate": 0.5},
    "GaussianNoise": {"stddev": 0.5},
    "SpatialDropout1D": {"rate": 0.5},
    "ActivityRegularization": {"l1": 0.1},
    "Math": {"function": "square"},
    "Cast": {"dtype": "int32"},
    "Output": {},
    "DefineWeights": {"name": "dense"},
}
MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")

# fmt: off
CASES = [
    *[create_valid_case(layer_type, SEQ, SEQ, **params) for layer_type,
        params in SHAPE_PRESERVING_LAYERS.items()],
    create_valid_case("Input", {}, SEQ, shape=SEQ),
    create_valid_case("Note", {}, None, text="A remark"),
    create_valid_case("Frame", {}, None, text="A title"),
    create_error_case("DefineWeights", SEQ, "Both name and index", name="dense", index=0),
    create_valid_case("Placeholder", [SEQ], VEC, extra_outputs=[SEQ], class_name="Custom",
        output_shapes=[VEC, SEQ]),
    create_valid_case("OnnxOp", [SEQ], [2, 28], op_type="Flatten", attributes={"axis": 1}),
    create_valid_case("OnnxOp", [SEQ], SEQ, [1], op_type="Max",
        operands=["wire", {"dtype": "float32", "shape": [1]}]),
    create_error_case("OnnxOp", [SEQ, VEC], "Add is not valid", op_type="Add"),
    create_error_case("OnnxOp", [SEQ], "operands lists 2 wires", op_type="Add",
        operands=["wire", "wire"]),
    create_error_case("Placeholder", [SEQ], "Custom is not a known layer", class_name="Custom"),

    create_valid_case("Dense", SEQ, [2, 7, 3], [4, 3], [3], units=3),
    create_valid_case("Dense", VEC, [2, 2], [6, 4], units=4, use_bias=False, activation="glu"),
    create_error_case("Dense", VEC, "glu halves", units=3, activation="glu"),
    create_valid_case("EinsumDense", SEQ, [2, 7, 3, 5], [4, 3, 5], [3, 1],
          equation="abc,cde->abde", output_shape=[None, 3, 5], bias_axes="d"),
    create_valid_case("EinsumDense", IMG, [2, 8, 7, 3], [4, 3], equation="...x,xy->...y",
        output_shape=3),
    create_valid_case("EinsumDense", SEQ, [2, 3, 4], [7, 3], [3, 1],
          equation="ab...,bc->ac...", output_shape=3, bias_axes="c"),
    create_error_case("EinsumDense", VEC, "3 axes", equation="abc,cd->abd", output_shape=[None, 5]),
    create_valid_case("Embedding", VEC, [2, 6, 3], [10, 3], input_dim=10, output_dim=3),
    create_valid_case("Constant", {}, [4], [4], shape=[4]),
    create_valid_case("PositionEmbedding", SEQ, SEQ, [9, 4], max_length=9),
    LayerCase("PositionEmbedding", {"max_length": 9, "kind": "sinusoid"}, {"input": SEQ}, [SEQ],
        []),
    create_error_case("PositionEmbedding", SEQ, "max_length is 6", max_length=6),
    create_valid_case("ClassToken", SEQ, [2, 8, 4], [4]),

    create_valid_case("MultiHeadAttention", CROSS_ATTENTION_INPUTS, [2, 3, 4], [4, 2, 3], [2, 3],
        [2, 2, 3], [2, 3], [6, 2, 5],
          [2, 5], [2, 5, 4], [4], extra_outputs=[[2, 2, 3, 7]], **HEADS, value_dim=5,
          return_attention_scores=True),
    create_valid_case("MultiHeadAttention", {**SELF_ATTENTION_INPUTS, "attention_mask": [2, 7, 7]},
        [2, 7, 5], *[[4, 2, 3]] * 4,
          [2, 3, 5], **HEADS, use_bias=False, use_gate=True, output_shape=5, use_causal_mask=True),
    create_valid_case("MultiHeadAttention", {"query": IMG, "value": IMG}, IMG, *[[4, 2, 3]] * 3,
        [2, 3, 4],
          extra_outputs=[[2, 8, 2, 7, 7]], **HEADS, use_bias=False, attention_axes=-2,
          return_attention_scores=True),
    create_error_case("MultiHeadAttention", {**CROSS_ATTENTION_INPUTS, "key": [2, 6, 2]},
            "key[1] and value[1] must match on axis 1: 6 against 7", **HEADS),
    create_error_case("MultiHeadAttention", {**SELF_ATTENTION_INPUTS, "attention_mask": [2, 7, 5]},
        "not broadcast", **HEADS),
    create_error_case("MultiHeadAttention", {"query": IMG, "value": IMG}, "axis 1 alone", **HEADS,
            use_causal_mask=True),
    create_valid_case("GroupQueryAttention", CROSS_ATTENTION_INPUTS, [2, 3, 4], [4, 4, 3], [4, 3],
        [2, 2, 3], [2, 3], [6, 2, 3],
          [2, 3], [4, 3, 4], [4], **GROUPED, num_key_value_heads=2, sliding_window=2),
    create_error_case("GroupQueryAttention", SELF_ATTENTION_INPUTS, "3 equal groups", **GROUPED,
        num_key_value_heads=3),
    create_valid_case("Attention", SINGLE_HEAD_INPUTS, [2, 3, 6], [], [],
        extra_outputs=[[2, 3, 7]], use_scale=True,
          score_mode="concat", return_attention_scores=True),
    create_error_case("Attention", CROSS_ATTENTION_INPUTS,
        "query[2] and key[2] must match on axis 2: 4 against 2"),
    create_valid_case("AdditiveAttention", SINGLE_HEAD_INPUTS, [2, 3, 6], [4]),
    create_error_case("AdditiveAttention", {**SINGLE_HEAD_INPUTS, "key": [2, 5, 4]},
            "key[1] and value[1] must match on axis 1: 5 against 7"),

    create_valid_case("Conv1D", SEQ, [2, 7, 6], [3, 4, 6], [6], **CONV, padding="causal",
        dilation_rate=2),
    create_valid_case("Conv2D", IMG, [2, 4, 4, 6], [3, 3, 2, 6], [6], **CONV, strides=2,
        padding="same",
          groups=2),
    create_valid_case("Conv2D", IMG, [2, 6, 5, 2], [3, 3, 8, 6], [6], **CONV, **CHANNELS_FIRST),
    create_valid_case("Conv2D", IMG, [2, 4, 5, 6], [3, 3, 4, 6], [6], **CONV, strides=2,
        padding=[1, 2],
          keras=False),
    create_valid_case("Conv3D", VOL, [2, 2, 2, 3, 6], [3, 3, 3, 4, 6], **CONV, strides=2,
        use_bias=False),
    create_error_case("Conv1D", SEQ, "spans 9", **CONV, dilation_rate=4),
    create_error_case("Conv2D", SEQ, "4 axes", **CONV),
    create_error_case("Conv2D", IMG, "3 groups", **CONV, groups=3),
    create_error_case("Conv2D", IMG, "only one of them", **CONV, strides=2, dilation_rate=2),
    create_valid_case("Conv1DTranspose", SEQ, [2, 28, 6], [3, 6, 4], [6], **CONV, strides=4),
    create_valid_case("Conv1DTranspose", SEQ, [2, 14, 6], [3, 6, 4], [6], **CONV, strides=2,
        padding=1,
          output_padding=1, keras=False),
    create_valid_case("Conv2DTranspose", IMG, [2, 15, 14, 6], [3, 3, 6, 4], [6], **CONV, strides=2,
          padding="same", output_padding=[0, 1]),
    create_valid_case("Conv3DTranspose", VOL, [2, 10, 12, 14, 6], [3, 3, 3, 6, 4], [6], **CONV,
        strides=2,
          padding="same"),
    create_error_case("Conv2DTranspose", IMG, "below strides", **CONV, output_padding=1),
    create_valid_case("DepthwiseConv1D", SEQ, [2, 5, 8], [3, 4, 2], [8], kernel_size=3,
        depth_multiplier=2),
    create_valid_case("DepthwiseConv2D", IMG, [2, 3, 3, 4], [3, 3, 4, 1], [4], kernel_size=3,
        strides=2),
    create_valid_case("DepthwiseConv1D", SEQ, [2, 2, 4], [3, 4, 1], [4], kernel_size=3, strides=2,
          dilation_rate=2),
    create_valid_case("SeparableConv1D", SEQ, [2, 5, 6], [3, 4, 2], [1, 8, 6], [6], **CONV,
        depth_multiplier=2),
    create_valid_case("SeparableConv2D", IMG, [2, 6, 5, 6], [3, 3, 4, 1], [1, 1, 4, 6], [6],
        **CONV),

    create_valid_case("SimpleRNN", SEQ, [2, 7, 3], [4, 3], [3, 3], [3], units=3,
        return_sequences=True),
    create_valid_case("GRU", SEQ, [2, 3], [4, 9], [3, 9], [2, 9], units=3, go_backwards=True),
    create_valid_case("GRU", SEQ, [2, 3], [4, 9], [3, 9], [9], units=3, reset_after=False),
    create_valid_case("LSTM", {"input": SEQ, "initial_state": [[2, 3]] * 2}, [2, 3], *LSTM_WEIGHTS,
          extra_outputs=[[2, 3]] * 2, units=3, return_state=True),
    create_error_case("LSTM", VEC, "3 axes", units=3),
    create_error_case("LSTM", {"input": SEQ, "initial_state": [[2, 3]]}, "2 states", units=3),
    create_error_case("GRU", {"input": SEQ, "initial_state": [[2, 5]]}, "the state is [2, 3]",
        units=3),
    create_valid_case("ConvLSTM1D", IMG, [2, 8, 5, 6], [3, 4, 24], [3, 6, 24], [24], **CONV,
          return_sequences=True),
    create_valid_case("ConvLSTM2D", VOL, [2, 3, 4, 6], [3, 3, 4, 24], [3, 3, 6, 24], [24], **CONV,
        strides=2,
          padding="same"),
    create_valid_case("ConvLSTM3D", [2, 2, 3, 4, 5, 1], [2, 1, 2, 3, 6], [3, 3, 3, 1, 24],
        [3, 3, 3, 6, 24],
          [24], **CONV),
    create_valid_case("Bidirectional", SEQ, [2, 7, 6], *LSTM_WEIGHTS * 2,
          layer=create_layer_spec("LSTM", units=3, return_sequences=True)),
    create_valid_case("Bidirectional", {"input": SEQ, "initial_state": [[2, 3]] * 4}, [2, 3],
        *LSTM_WEIGHTS * 2,
          extra_outputs=[[2, 3]] * 5, layer=create_layer_spec("LSTM", units=3, return_state=True),
          merge_mode=None),
    create_valid_case("Bidirectional", SEQ, [2, 5], *LSTM_WEIGHTS, [4, 2], [2, 2], [2],
          layer=create_layer_spec("LSTM", units=3),
          backward_layer=create_layer_spec("SimpleRNN", units=2, go_backwards=True)),
    create_error_case("Bidirectional", SEQ, "one direction",
        layer=create_layer_spec("GRU", units=3, go_backwards=True)),
    create_error_case("Bidirectional", SEQ, "not a layer that can go here",
        layer=create_layer_spec("Dense", units=3)),
    create_valid_case("TimeDistributed", VOL, [2, 5, 4, 5, 6], [3, 3, 4, 6], [6],
          layer=create_layer_spec("Conv2D", **CONV)),
    create_error_case("TimeDistributed", IMG, "batch axis",
                      layer=create_layer_spec("Flip", axis=-3)),
    create_error_case("TimeDistributed", IMG, "batch axis",
                      layer=create_layer_spec("Slice", index="::-1")),
    create_error_case("TimeDistributed", IMG, "4 axes", layer=create_layer_spec("Conv2D", **CONV)),

    create_valid_case("BatchNormalization", IMG, IMG, *[[4]] * 4),
    create_valid_case("BatchNormalization", IMG, IMG, *[[8]] * 6, axis=1, center=False,
        renorm=True),
    create_error_case("BatchNormalization", VEC, "only 2 axes", axis=2),
    create_valid_case("LayerNormalization", SEQ, SEQ, [7, 4], [7, 4], axis=[1, 2]),
    create_valid_case("GroupNormalization", IMG, IMG, [4], [4], groups=2),
    create_error_case("GroupNormalization", IMG, "3 groups", groups=3),
    create_valid_case("RMSNormalization", SEQ, SEQ, [4]),
    create_error_case("RMSNormalization", SEQ, "last axes", axis=1),
    create_valid_case("Normalization", SEQ, SEQ, [4], [4], []),
    create_valid_case("Normalization", SEQ, SEQ, mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
    create_error_case("Normalization", SEQ, "does not broadcast", mean=[1, 2, 3],
        variance=[3, 2, 1]),
    create_error_case("Rescaling", SEQ, "does not broadcast", scale=[1, 2, 3]),
    create_valid_case("PReLU", IMG, IMG, [1, 1, 4], shared_axes=[1, 2]),
    create_valid_case("SpatialDropout2D", IMG, IMG, rate=0.5),
    create_valid_case("SpatialDropout3D", VOL, VOL, rate=0.5),
    create_valid_case("Augmentation", IMG, IMG, class_name="RandomRotation",
        arguments={"factor": 0.1}),
    create_error_case("Augmentation", IMG, 'no argument "angle"', class_name="RandomFlip",
            arguments={"angle": 1}),

    create_valid_case("MaxPooling1D", SEQ, [2, 3, 4]),
    create_valid_case("MaxPooling2D", IMG, [2, 4, 4, 4], pool_size=3, strides=2, padding=1,
        keras=False),
    create_valid_case("MaxPooling2D", IMG, [2, 8, 3, 2], **CHANNELS_FIRST),
    create_valid_case("MaxPooling3D", VOL, [2, 3, 3, 4, 4], padding="same"),
    create_valid_case("AveragePooling1D", SEQ, [2, 5, 4], pool_size=3, strides=1),
    create_valid_case("AveragePooling2D", IMG, [2, 3, 3, 4], pool_size=3, padding="same"),
    create_valid_case("AveragePooling3D", VOL, [2, 5, 3, 2, 4], pool_size=[1, 2, 3]),
    create_error_case("MaxPooling2D", IMG, "input[2] is only 7", pool_size=8, keras=False),
    create_error_case("AveragePooling1D", SEQ, "spans 9", pool_size=9, keras=False),
    *[create_valid_case(f"Global{layer_type}Pooling{rank}D", shape, [2, 4])
      for layer_type in ("Max", "Average") for rank, shape in enumerate((SEQ, IMG, VOL), 1)],
    create_valid_case("GlobalMaxPooling2D", IMG, [2, 8, 1, 1], **CHANNELS_FIRST, keepdims=True),

    create_valid_case("Flatten", IMG, [2, 224], **CHANNELS_FIRST),
    create_valid_case("Reshape", SEQ, [2, 14, 2], target_shape=[-1, 2]),
    create_error_case("Reshape", SEQ, "28 elements", target_shape=[5, 5]),
    create_valid_case("Permute", IMG, [2, 4, 8, 7], dims=[3, 1, 2]),
    create_error_case("Permute", IMG, "the input is", dims=[2, 1]),
    create_valid_case("RepeatVector", VEC, [2, 3, 6], n=3),
    create_valid_case("Split", SEQ, [2, 7, 2], extra_outputs=[[2, 7, 2]]),
    create_valid_case("Split", SEQ, [2, 3, 4], extra_outputs=[[2, 4, 4]], axis=1, sizes=[3, 4]),
    create_error_case("Split", SEQ, "2 equal parts", axis=1),
    create_error_case("Split", SEQ, "at most 256 outputs", count=10**9),
    create_valid_case("Slice", SEQ, [2, 4], index=":, 0"),
    create_valid_case("Slice", IMG, [2, 1, 8, 3, 4], index=":, None, ..., 1:-1:2, ::-1"),
    create_error_case("Slice", SEQ, "only 7", index=":, 7"),
    create_valid_case("Cropping1D", SEQ, [2, 4, 4], cropping=[1, 2]),
    create_valid_case("Cropping2D", IMG, [2, 6, 3, 4], cropping=[1, 2]),
    create_valid_case("Cropping3D", VOL, [2, 3, 4, 5, 4]),
    create_error_case("Cropping1D", SEQ, "leaves nothing", cropping=4),
    create_valid_case("ZeroPadding1D", SEQ, [2, 9, 4]),
    create_valid_case("ZeroPadding2D", IMG, [2, 9, 12, 4], padding=[[0, 1], [2, 3]]),
    create_valid_case("ZeroPadding3D", VOL, [2, 5, 8, 9, 6], **CHANNELS_FIRST),
    create_valid_case("UpSampling1D", SEQ, [2, 14, 4]),
    create_valid_case("UpSampling2D", IMG, [2, 16, 21, 4], size=[2, 3], interpolation="bilinear"),
    create_valid_case("UpSampling3D", VOL, [2, 10, 12, 14, 4]),
    create_valid_case("Resizing", IMG, [2, 3, 9, 4], height=3, width=9),
    create_error_case("Resizing", IMG, "both true", height=3, width=9, crop_to_aspect_ratio=True,
            pad_to_aspect_ratio=True),
    create_valid_case("CenterCrop", IMG, [2, 5, 4, 4], height=5, width=4),
    create_valid_case("CenterCrop", IMG, [2, 8, 3, 6], height=3, width=6, **CHANNELS_FIRST),

    *[create_valid_case(layer_type, [SEQ, [2, 4]], SEQ) for layer_type in MERGES],
    *[create_error_case(layer_type, [SEQ, [2, 7]], "axis 2: 4 against 7") for layer_type in MERGES],
    create_valid_case("Concatenate", [SEQ, [2, 3, 4]], [2, 10, 4], axis=1),
    create_error_case("Concatenate", [SEQ, [2, 3, 4]], "axis 1: 7 against 3"),
    create_valid_case("Dot", [SEQ, [2, 4, 3]], [2, 7, 3], axes=[2, 1]),
    create_valid_case("Dot", [VEC, VEC], [2, 1], axes=-1, normalize=True),
    create_error_case("Dot", [SEQ, VEC], "must match", axes=1),

    create_valid_case("Arithmetic", {"input": SEQ, "other": [7, 1]}, SEQ, operation="divide"),
    create_valid_case("Arithmetic", SEQ, SEQ, operation="subtract", constant=1,
        constant_first=True),
    create_error_case("Arithmetic", {"input": SEQ, "other": [2, 4]}, "7 against 2",
        operation="add"),
    create_error_case("Arithmetic", SEQ, "second operand", operation="add"),
    create_valid_case("MatMul", {"input": SEQ, "other": [2, 3, 4]}, [2, 7, 3], transpose_b=True),
    create_valid_case("MatMul", {"input": SEQ, "other": [4]}, [2, 7]),
    create_error_case("MatMul", {"input": SEQ, "other": SEQ}, "must match"),
    create_valid_case("Reduce", IMG, [2, 4], operation="mean", axis=[1, 2]),
    create_valid_case("Reduce", SEQ, [2, 7, 1], operation="max", axis=-1, keepdims=True),
    create_valid_case("ExpandDims", VEC, [2, 1, 6, 1], axis=[1, -1]),
    create_valid_case("Squeeze", [2, 1, 6], VEC, axis=1),
    create_error_case("Squeeze", SEQ, "size 1", axis=1),
    create_valid_case("ReshapeTensor", SEQ, [14, 4], shape=[-1, 4]),
    create_valid_case("ReshapeTensor", SEQ, [7, 8], shape=[7, 8]),
    create_error_case("ReshapeTensor", SEQ, "56 elements", shape=[-1, 5]),
]
# fmt: on
CASES += [
    create_error_case(layer_type, inputs, expected, keras=False, **params)
    if isinstance(expected, str)
    else create_valid_case(
        layer_type, inputs, expected[0], extra_outputs=expected[1:], keras=False, **params
    )
    for layer_type, inputs, params, expected in (*OPERATOR_CASES, *SPATIAL_CASES)
]
CASES += [
    create_valid_case(layer_type, inputs, output, *weights, keras=False, **params)
    for layer_type, inputs, output, weights, params in transformer_cases.VALID_CASES
]
CASES += [
    create_error_case(layer_type, inputs, message, keras=False, **params)
    for layer_type, inputs, message, params in transformer_cases.ERROR_CASES
]
