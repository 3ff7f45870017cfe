"""Symbolic output shapes of the ONNX operators for which ONNX's inference only propagates names."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.sizes.algebra import UntracedSize, compute_bounds, compute_extremum
from haibal_gui.core.sizes.traced import select_simpler, untrace_size

Sizes = tuple[UntracedSize, ...]
PartialShape = Sequence[UntracedSize | None]  # None is a size that is known only at run time.

# Exporters write an open end of a slice as a large number. The smallest in use is tf2onnx's.
_OPEN_BOUND = 10**9
_MAX_SCALE_DENOMINATOR = 1024


class StaticOperand(NamedTuple):
    """What is known about an operand before a run."""

    dtype: str
    shape: Sizes | None
    values: tuple[Any, ...] | None = None  # In row-major order. Integers may be symbolic.


class UnknownOperandError(LookupError):
    """A rule needs a shape or values that are known only at run time."""


class RuleContext:
    """The operator and the operands that a rule reads."""

    def __init__(self, spec: OperatorSpec, operands: Sequence[StaticOperand | None]) -> None:
        self.attributes, self.output_count = spec.attributes, spec.output_count
        self.operands = operands

    def has_operand(self, index: int) -> bool:
        operand = self.operands[index] if index < len(self.operands) else None
        return operand is not None and operand.shape != (0,)

    def get_shape(self, index: int = 0) -> Sizes:
        if (operand := self.operands[index]) is None or operand.shape is None:
            raise UnknownOperandError(index)
        return operand.shape

    def get_values(self, index: int, default: Sequence[Any] | None = None) -> Sequence[Any]:
        if default is not None and not self.has_operand(index):
            return default
        if (operand := self.operands[index]) is None or operand.values is None:
            raise UnknownOperandError(index)
        return operand.values


def broadcast_sizes(*shapes: Sequence[UntracedSize]) -> list[UntracedSize]:
    """Broadcast `shapes`. As in the layers, two different symbolic sizes are taken to be equal."""
    result: list[UntracedSize] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                previous = size if result[axis] == 1 else result[axis]
                result[axis] = untrace_size(select_simpler(previous, size))
    return result


def _multiply_all(sizes: Sequence[Any]) -> UntracedSize:
    product: UntracedSize = math.prod(sizes)
    return product


def _replace_size(shape: PartialShape, axis: int, size: UntracedSize | None) -> PartialShape:
    sizes = list(shape)
    sizes[axis] = size
    return sizes


def _infer_broadcast(context: RuleContext) -> PartialShape:
    return broadcast_sizes(*map(context.get_shape, range(len(context.operands))))


def _infer_matmul(context: RuleContext, other_index: int = 1) -> PartialShape:
    left, right = context.get_shape(), context.get_shape(other_index)
    columns = right[-1:] if len(right) > 1 else ()
    return [*broadcast_sizes(left[:-2], right[:-2]), *left[-2:-1], *columns]


def _infer_reshape(context: RuleContext) -> PartialShape:
    copies_zeros = not context.attributes.get("allowzero")
    sizes = [
        context.get_shape()[axis] if size == 0 and copies_zeros else size
        for axis, size in enumerate(context.get_values(1))
    ]
    if -1 in sizes:
        explicit_count = _multiply_all([size for size in sizes if size != -1])
        sizes[sizes.index(-1)] = _multiply_all(context.get_shape()) // explicit_count
    return sizes


def _infer_flatten(context: RuleContext) -> PartialShape:
    shape, axis = context.get_shape(), context.attributes.get("axis", 1)
    return [_multiply_all(shape[:axis]), _multiply_all(shape[axis:])]


def _infer_concat(context: RuleContext) -> PartialShape:
    axis, shapes = (
        context.attributes["axis"],
        [*map(context.get_shape, range(len(context.operands)))],
    )
    # Concat does not broadcast, so a size of 1 also determines the other operands' size.
    sizes = [untrace_size(reduce(select_simpler, column)) for column in zip(*shapes, strict=True)]
    return _replace_size(sizes, axis, sum(shape[axis] for shape in shapes))


def _infer_split(context: RuleContext) -> list[PartialShape]:
    shape, axis, count = (
        context.get_shape(),
        context.attributes.get("axis", 0),
        context.output_count,
    )
    part_size = (shape[axis] + count - 1) // count
    equal_parts = [*[part_size] * (count - 1), shape[axis] - part_size * (count - 1)]
    return [_replace_size(shape, axis, size) for size in context.get_values(1, equal_parts)]


def iter_slices(
    context: RuleContext,
) -> Iterator[tuple[int, UntracedSize | None, UntracedSize | None, int]]:
    """Yield the axis, start, stop and step of a Slice operator, with None for an open end."""
    starts, stops = context.get_values(1), context.get_values(2)
    axes = context.get_values(3, range(len(starts)))
    steps = context.get_values(4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, map(int, steps), strict=True):
        direction = 1 if step > 0 else -1
        is_open_start = isinstance(start, int) and (
            -direction * start >= _OPEN_BOUND or start == min(direction, 0)
        )
        is_open_stop = isinstance(stop, int) and direction * stop >= _OPEN_BOUND
        yield (
            range(len(context.get_shape()))[axis],
            None if is_open_start else start,
            None if is_open_stop else stop,
            step,
        )


def _infer_slice(context: RuleContext) -> PartialShape:
    shape: list[Any] = list(context.get_shape())

    def is_negative(index: UntracedSize) -> bool:
        low, high = compute_bounds(index)
        return -low > high

    for axis, start, stop, step in iter_slices(context):
        size = shape[axis]
        if isinstance(size, int) and isinstance(start, int | None) and isinstance(stop, int | None):
            shape[axis] = len(range(size)[slice(start, stop, step)])
        elif step < 0:
            shape[axis] = (size - step - 1) // -step if start is stop is None else None
        else:
            first, end = start or 0, size
            if is_negative(first):
                first = compute_extremum("max", size + first, 0)
            if stop is not None:
                end = size + stop if is_negative(stop) else compute_extremum("min", stop, size)
            length = (end - first + step - 1) // step
            shape[axis] = max(length, 0) if isinstance(length, int) else length
    return shape


def _infer_pad(context: RuleContext) -> PartialShape:
    shape, pads = list(context.get_shape()), context.get_values(1)
    axes = context.get_values(3, range(len(shape)))
    for index, axis in enumerate(axes):
        shape[axis] += pads[index] + pads[index + len(axes)]
    return shape


def get_range_bounds(context: RuleContext) -> list[Any]:
    """Return the start, stop and step of a Range operator, with integral floats as integers."""
    bounds = [value for index in range(3) for value in context.get_values(index)]
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in bounds]


def _infer_range(context: RuleContext) -> PartialShape:
    start, stop, step = get_range_bounds(context)
    if not isinstance(step, int) or isinstance(stop - start, int):
        return [None]  # ONNX infers a static range.
    return [0 - (start - stop) // step]


def _infer_resize(context: RuleContext) -> PartialShape:
    shape: list[Any] = list(context.get_shape())
    attributes = context.attributes
    axes = attributes.get("axes", range(len(shape)))
    if (
        attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        return [None] * len(shape)
    if context.has_operand(3):
        for axis, size in zip(axes, context.get_values(3), strict=True):
            shape[axis] = size
        return shape
    for axis, scale in zip(axes, map(Fraction, context.get_values(2)), strict=True):
        is_exact = scale.denominator <= _MAX_SCALE_DENOMINATOR
        shape[axis] = shape[axis] * scale.numerator // scale.denominator if is_exact else None
    return shape


def _iter_windows(
    context: RuleContext, kernel: Sequence[Any]
) -> Iterator[tuple[UntracedSize, int, int, int, int]]:
    """Yield the input size, window extent, stride and both pads of each spatial axis."""
    rank, get_attribute = len(kernel), context.attributes.get
    strides, dilations = (get_attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = get_attribute("pads", [0] * 2 * rank)
    for axis, size in enumerate(context.get_shape()[2:]):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        yield size, extent, strides[axis], pads[axis], pads[axis + rank]


def _infer_windowed(context: RuleContext, weight_index: int | None = None) -> PartialShape:
    if weight_index is None:
        channels, kernel = context.get_shape()[1], context.attributes["kernel_shape"]
    else:
        channels, _, *kernel = context.get_shape(weight_index)
        if (x := context.operands[0]) and x.shape is None:
            return [None, channels, *[None] * len(kernel)]
    sizes = []
    for size, extent, stride, before, after in _iter_windows(context, kernel):
        last_start = size + before + after - extent
        if context.attributes.get("auto_pad", "").startswith("SAME"):
            last_start = size - 1
        elif context.attributes.get("ceil_mode"):
            # The last window must start before the end of the input.
            last_start = compute_extremum("min", last_start + stride - 1, size + before - 1)
        sizes.append(last_start // stride + 1)
    return [context.get_shape()[0], channels, *sizes]


def _infer_conv_transpose(context: RuleContext) -> PartialShape:
    attributes = context.attributes
    _, group_channels, *kernel = context.get_shape(1)
    extras = attributes.get("output_padding", [0] * len(kernel))
    sizes = [
        size * stride
        if attributes.get("auto_pad", "").startswith("SAME")
        else (size - 1) * stride + extent - before - after + extra
        for (size, extent, stride, before, after), extra in zip(
            _iter_windows(context, kernel), extras, strict=True
        )
    ]
    sizes = attributes.get("output_shape", sizes)[-len(kernel) :]
    return [context.get_shape()[0], group_channels * attributes.get("group", 1), *sizes]


def _infer_depth_to_space(context: RuleContext) -> PartialShape:
    (batch, channels, *sizes), block = context.get_shape(), context.attributes["blocksize"]
    return [batch, channels // block**2, *[size * block for size in sizes]]


def _infer_space_to_depth(context: RuleContext) -> PartialShape:
    (batch, channels, *sizes), block = context.get_shape(), context.attributes["blocksize"]
    return [batch, channels * block**2, *[size // block for size in sizes]]


def _infer_top_k(context: RuleContext) -> PartialShape:
    axis = context.attributes.get("axis", -1)
    return _replace_size(context.get_shape(), axis, context.get_values(1)[0])


def _infer_quantized_pooling(context: RuleContext) -> PartialShape:
    shape = context.get_shape()
    channel_axis = len(shape) - 1 if context.attributes.get("channels_last") else 1
    return [size if axis in (0, channel_axis) else 1 for axis, size in enumerate(shape)]


def _infer_quantized_lstm(context: RuleContext) -> list[PartialShape]:
    (length, batch, _), directions = context.get_shape(), context.get_shape(1)[0]
    state_shape = [directions, batch, context.attributes["hidden_size"]]
    return [[length, *state_shape], state_shape, state_shape]


def _infer_quantized_gemm(context: RuleContext) -> PartialShape:
    row_axis, column_axis = (context.attributes.get(name, 0) for name in ("transA", "transB"))
    return [context.get_shape()[row_axis], context.get_shape(3)[1 - column_axis]]


BROADCASTING_OPERATORS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
)
_SHAPE_PRESERVING_OPERATORS = (
    "SimplifiedLayerNormalization",
    *(f"ai.onnx.ml.{name}" for name in ("Imputer", "Normalizer", "Scaler")),
    *(
        f"com.microsoft.{name}"
        for name in (
            *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding"),
            *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
            *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
        )
    ),
)
# By `OperatorSpec.title`. The shape applies to every output.
_RULES: dict[str, Callable[[RuleContext], PartialShape]] = {
    **dict.fromkeys(BROADCASTING_OPERATORS, _infer_broadcast),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _infer_windowed),
    **dict.fromkeys(("Conv", "ConvInteger"), partial(_infer_windowed, weight_index=1)),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _infer_matmul),
    **dict.fromkeys(
        ("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"),
        lambda context: broadcast_sizes(context.get_shape(), context.get_shape(3)),
    ),
    "com.microsoft.MatMulNBits": lambda context: [
        *context.get_shape()[:-1],
        context.attributes["N"],
    ],
    "com.microsoft.QGemm": _infer_quantized_gemm,
    "com.microsoft.QLinearGlobalAveragePool": _infer_quantized_pooling,
    "QLinearConv": partial(_infer_windowed, weight_index=3),
    "QLinearMatMul": partial(_infer_matmul, other_index=3),
    "ConvTranspose": _infer_conv_transpose,
    "Concat": _infer_concat,
    "ConstantOfShape": lambda context: context.get_values(0),
    "DepthToSpace": _infer_depth_to_space,
    "Expand": lambda context: broadcast_sizes(context.get_shape(), context.get_values(1)),
    "Flatten": _infer_flatten,
    "Pad": _infer_pad,
    "Range": _infer_range,
    "Reshape": _infer_reshape,
    "Resize": _infer_resize,
    "Slice": _infer_slice,
    "STFT": lambda context: [context.get_shape()[0], None, None, 2],
    "SpaceToDepth": _infer_space_to_depth,
    "Tile": lambda context: [
        size * count for size, count in zip(context.get_shape(), context.get_values(1), strict=True)
    ],
    "TopK": _infer_top_k,
}


def apply_shape_rule(
    spec: OperatorSpec, operands: Sequence[StaticOperand | None]
) -> list[PartialShape]:
    """Return the shapes of the first outputs, or nothing if no rule applies to `operands`."""
    context = RuleContext(spec, operands)
    try:
        if spec.title == "Split":
            return _infer_split(context)
        if spec.title == "com.microsoft.DynamicQuantizeLSTM":
            return _infer_quantized_lstm(context)
        if spec.title in _SHAPE_PRESERVING_OPERATORS:
            return [context.get_shape()]
        rule = _RULES.get(spec.title)
        shape = rule(context) if rule else None
    except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError):
        return []  # An operand is unknown, or the operator is malformed and ONNX reports it.
    return [] if shape is None else [shape] * spec.output_count
