"""Single operators become layers where that is exact, and otherwise stay as they are."""

import numpy as np
import pytest

from tests.support.onnx_models import assert_matches_source, list_layer_types, save_model

IMAGE, SEQUENCE, MATRIX = "N, 4, H, W", "N, T, 6", "N, 6"
KERNEL = {"w": (6, 4, 3, 3), "b": (6,)}
CHANNEL_VECTORS = {"g": (4,), "b": (4,), "m": (4,), "v": np.float32([1, 2, 3, 4])}
DOUBLE = {"s": np.float32([1, 1, 2, 2])}
FLOOR = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'

# fmt: off
# The input's shape, the operators, the initializers, the expected layers, and optionally the opset.
CASES = [
    (MATRIX, "y = Gemm<transB=1>(x, w, b)", {"w": (6, 6), "b": (6,)}, "Dense"),
    (MATRIX, "y = Gemm<alpha=2.0>(x, w, b)", {"w": (6, 5), "b": (5,)}, "OnnxOp:Gemm"),
    ("3, 6", "y = Gemm(x, w, b)", {"w": (6, 3), "b": (3, 1)},
     "Constant MatMul Constant Arithmetic"),
    (SEQUENCE, "p = MatMul(x, w) q = Add(b, p) y = Relu(q)", {"w": (6, 5), "b": (5,)}, "Dense"),
    (SEQUENCE, "t = Transpose(w) y = MatMul(x, t)", {"w": (900, 6)}, "Dense"),
    (SEQUENCE, "p = MatMul(x, w) q = Add(p, b) y = Mul(p, q)", {"w": (6, 5), "b": (5,)},
     "Dense Constant Arithmetic Multiply"),
    (IMAGE, "y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w, b)", KERNEL, "Conv2D"),
    (IMAGE, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', KERNEL, "Conv2D"),
    (IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)', KERNEL, "OnnxOp:Conv"),
    ("N, 4, 8, 8", "y = Conv<pads=[0,0,1,1], strides=[2,2]>(x, w)", KERNEL, "Conv2D"),
    (IMAGE, "y = Conv<pads=[2,0,0,1]>(x, w, b)", KERNEL, "Pad Conv2D"),
    (IMAGE, "y = Conv<group=4>(x, w)", {"w": (8, 1, 3, 2)}, "DepthwiseConv2D"),
    (IMAGE, "y = Conv<group=2, dilations=[2,1]>(x, w)", {"w": (6, 2, 3, 3)}, "Conv2D"),
    (IMAGE, "c = Conv(x, w) y = LogSoftmax(c)", KERNEL, "Conv2D Activation"),
    (IMAGE, "y = ConvTranspose<strides=[3,3]>(x, w)", {"w": (4, 5, 2, 2)}, "Conv2DTranspose"),
    (IMAGE, "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]>(x, w)",
     {"w": (4, 5, 3, 3)}, "Conv2DTranspose"),
    (IMAGE, "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}, "MaxPooling2D"),
    (IMAGE, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", {}, "MaxPooling2D"),
    (IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}, "AveragePooling2D"),
    (IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", {},
     "AveragePooling2D"),
    (IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)", {},
     "OnnxOp:AveragePool"),
    (IMAGE, "y = GlobalMaxPool(x)", {}, "GlobalMaxPooling2D"),
    (IMAGE, "y = BatchNormalization(x, g, b, m, v)", CHANNEL_VECTORS, "BatchNormalization"),
    (IMAGE, "y = InstanceNormalization(x, g, b)", CHANNEL_VECTORS, "GroupNormalization"),
    ("N, 5, 6", "y = LayerNormalization<axis=1>(x, g)", {"g": (5, 6)}, "LayerNormalization"),
    (IMAGE, "y = PRelu(x, a)", {"a": (4, 1, 1)}, "PReLU"),
    (IMAGE, f'y = Resize<{FLOOR}>(x, "", s)', DOUBLE, "UpSampling2D"),
    (IMAGE, 'y = Resize<mode="linear">(x, "", s)', DOUBLE, "UpSampling2D"),
    (IMAGE, 'y = Resize<mode="linear">(x, "", s)', {"s": np.float32([1, 1, 1.5, 1.5])},
     "OnnxOp:Resize"),
    (IMAGE, 'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", s)',
     DOUBLE, "Resizing"),
    (IMAGE, "y = DepthToSpace<blocksize=2>(x)", {}, "PixelShuffle"),
    ("N, 3, 4, 6", "y = SpaceToDepth<blocksize=2>(x)", {}, "PixelUnshuffle"),
    (MATRIX, "y = HardSigmoid<alpha=0.16666667>(x)", {}, "Activation"),
    (MATRIX, "y = HardSigmoid<alpha=0.17>(x)", {}, "OnnxOp:HardSigmoid"),
    (MATRIX, "y = Sub(c, x)", {"c": np.float32(1)}, "Arithmetic"),
    (MATRIX, "y = Mul(x, c)", {"c": np.float32([[[2]]])}, "InlineConstant Arithmetic"),
    ("3, 3, 3", "r = ReduceMax<axes=[0], keepdims=0>(x) y = Add(x, r)", {}, "Reduce Arithmetic"),
    (MATRIX, "m = Less(x, c) y = Where(m, n, x)", {"c": np.float32(0), "n": np.float32(-np.inf)},
     "Arithmetic Where"),
    (MATRIX, "y = Min(x, n)", {"n": np.float32(np.inf)}, "Constant Squeeze Arithmetic"),
    (SEQUENCE, "y = Gather<axis=1>(x, i)", {"i": np.int64(-1)}, "Slice"),
    (SEQUENCE, "y = Slice(x, a, b, c, d)",
     {"a": [-1], "b": [-(2**63)], "c": [1], "d": [-2]}, "Slice"),
    (SEQUENCE, "y = GatherND(x, i)", {"i": [[1, -1], [-2, 3]]},
     "InlineConstant InlineConstant Slice Slice SizeValue Arithmetic Arithmetic Arithmetic "
     "ReshapeTensor Gather"),
    (MATRIX, "y = GatherElements<axis=1>(x, i)", {"i": [[1, 0]]}, "OnnxOp:GatherElements"),
    (SEQUENCE, "y = ReduceL2<axes=[-1]>(x)", {}, "Math Reduce Math"),
    (IMAGE, "y = Flatten(x)", {}, "Flatten"),
    (IMAGE, "y = Flatten<axis=2>(x)", {}, "ReshapeTensor"),
    # Earlier opsets.
    (IMAGE, "y = Clip<min=0.0, max=6.0>(x)", {}, "Activation", 7),
    (IMAGE, "y = Clip<min=-0.5>(x)", {}, "Clip", 7),
    (IMAGE, 'y = Pad<pads=[0,0,1,2,0,0,2,1], value=3.0>(x)', {}, "Pad", 7),
    (IMAGE, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)", {}, "Slice", 9),
    (IMAGE, "y = Softmax(x)", {}, "Flatten Softmax Reshape", 11),
    (MATRIX, "y = Softmax(x)", {}, "Softmax", 11),
    (IMAGE, "a, b = Split<axis=1>(x) y = Sub(a, b)", {}, "Split Subtract", 11),
    (MATRIX, "y, i = TopK<k=2>(x)", {}, "TopK", 9),
    (IMAGE, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)", {}, "UpSampling2D", 7),
    (IMAGE, 'y = Upsample<mode="linear">(x, s)', DOUBLE, "OnnxOp:Resize", 9),
    (IMAGE, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 1.5])},
     "OnnxOp:Resize OnnxOp:Resize", 10),
    (IMAGE, "d, mask = Dropout<ratio=0.5>(x) y = Relu(d)", {}, "Dropout Activation", 7),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=[case[1] for case in CASES])
def test_operator_matches_onnx_runtime(tmp_path, case):
    shape, operators, initializers, expected_types, *opset = case
    text = f"g (float[{shape}] x) => (float[] y) {{ {operators} }}"
    path = save_model(tmp_path, text, *opset, **initializers)
    assert sorted(list_layer_types(path)) == sorted(expected_types.split())
    assert_matches_source(path, N=2, T=5, H=7, W=10)
