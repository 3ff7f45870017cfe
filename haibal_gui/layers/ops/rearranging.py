"""Operators that move, repeat or pad elements without changing their values."""

from collections.abc import Sequence
from typing import Any, ClassVar

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import ListPort, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    EnumParam,
    IntParam,
    IntTupleParam,
    Param,
    ParamError,
    SizeTupleParam,
    parse_list,
)
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    build_call,
    omit_default,
)
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import (
    Shape,
    Size,
    SizeOrigin,
    format_shape,
    get_formula,
    start_trace,
)
from haibal_gui.layers.broadcasting import broadcast_shapes, promote_dtypes
from haibal_gui.layers.code_helpers import to_torch_pads
from haibal_gui.layers.onnx_helpers import SLICE_END, create_range, get_numeric_dtype, pad_tensor
from haibal_gui.layers.ops.base import (
    AxisOperator,
    Operator,
    ScalarParam,
    normalize_new_axis,
    promote_with_scalars,
)


class Transpose(Operator, category="Reshaping"):
    """Permutes all axes, including the batch axis."""

    aliases = ("ops.transpose", "swapaxes", "moveaxis")
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    axes = IntTupleParam(
        "The input axis of each output axis. Defaults to the reverse order.",
        default=None,
        is_main=True,
    )

    def get_permutation(self) -> tuple[int, ...]:
        rank = self.input.rank
        return tuple(axis % rank for axis in self.axes or reversed(range(rank)))

    def infer_shapes(self, context: InferenceContext) -> None:
        if (
            self.axes
            and len(context.normalize_axes(self.axes, self.input, "axes")) < self.input.rank
        ):
            raise ShapeError(
                f"axes is {list(self.axes)}, but {self.input} has {self.input.rank} axes.",
                "List each axis once, including axis 0.",
                param="axes",
            )
        context.add_output([self.input[axis] for axis in self.get_permutation()])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input, self.input.dtype).transpose(self.get_permutation())

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        return code.call_function("transpose", code.get_input(dtype=None), self.get_permutation())


class Expand(Operator, category="Reshaping"):
    """Broadcasts a tensor against a shape."""

    aliases = ("broadcast_to",)
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    shape = SizeTupleParam(
        "The sizes, aligned with the last axes. -1 or 1 keeps the input's size.",
        minimum=-1,
        palette_default=["batch", -1, -1],
    )

    def get_target_sizes(self) -> Shape:
        return tuple(1 if size == -1 else size for size in self.shape)

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = broadcast_shapes(context, self.input.shape, self.get_target_sizes())
        context.add_output(
            shape, batched=self.input.is_batched or format_shape(shape[:1]) == "[batch]"
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, self.input.dtype)
        return builder.add_op("Expand", x, self.get_target_sizes())

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        pairs = _align_sizes(self.input.shape, self.get_target_sizes())
        shape = tuple(size if target == 1 else target for size, target in pairs)
        return code.call_function("broadcast_to", code.get_input(dtype=None), shape)


class Tile(AxisOperator, category="Reshaping"):
    """Repeats the whole tensor along each axis."""

    aliases = ("repeat",)

    repeats = SizeTupleParam(
        "The number of copies along each of the last axes.", palette_default=[2]
    )

    def get_affected_axes(self) -> Sequence[int]:
        return [axis for axis in range(-len(self.repeats), 0) if self.repeats[axis] != 1]

    def infer_shapes(self, context: InferenceContext) -> None:
        pairs = _align_sizes(self.input.shape, self.repeats)
        context.add_output([size * count for size, count in pairs])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        counts = [count for _, count in _align_sizes(self.input.shape, self.repeats)]
        x = builder.get_input(self.input, self.input.dtype)
        x = x.unsqueeze(range(len(counts) - self.input.rank))
        return builder.add_op("Tile", x, counts) if counts else x

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        return code.call_function("tile", code.get_input(dtype=None), self.repeats)


def _align_sizes(left: Shape, right: Shape) -> list[tuple[Size, Size]]:
    """Pair the sizes from the last axis. The shorter shape gets leading sizes of 1."""
    return list(
        zip(
            (1,) * (len(right) - len(left)) + left,
            (1,) * (len(left) - len(right)) + right,
            strict=True,
        )
    )


class Stack(Operator, category="Reshaping"):
    """Joins tensors of one shape along a new axis."""

    inputs = ListPort("The tensors, in order.", minimum=1)
    axis = IntParam(
        "The index of the new axis in the output.", default=0, palette_default=1, is_main=True
    )

    def get_output_dtype(self) -> str:
        return promote_dtypes(tensor.dtype for tensor in self.inputs)

    def infer_shapes(self, context: InferenceContext) -> None:
        first, hint = self.inputs[0], "Give all inputs the same shape, or use Concatenate."
        shape = list(first.shape)
        for tensor in self.inputs[1:]:
            if tensor.rank != first.rank:
                raise ShapeError(f"Cannot stack {first} and {tensor}.", hint)
            shape = [
                context.require_equal(a, b, hint) for a, b in zip(shape, tensor.shape, strict=True)
            ]
        shape.insert(normalize_new_axis(self.axis, first.rank + 1), len(self.inputs))
        context.add_output(shape, dtype=self.get_output_dtype())

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        axis, dtype = self.axis % builder.outputs[0].rank, self.get_output_dtype()
        parts = [builder.get_input(tensor, dtype).unsqueeze([axis]) for tensor in self.inputs]
        return builder.add_op("Concat", *parts, axis=axis)

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        dtype = self.get_output_dtype()
        parts = [code.get_input("inputs", slot, dtype=dtype) for slot in range(len(self.inputs))]
        return code.call_function("stack", parts, axis=omit_default(self.axis, 0))


class PadWidthsParam(Param[tuple[Shape, ...]]):
    """A list of (before, after) pairs of sizes."""

    _pair = SizeTupleParam("", length=2, minimum=0)

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[Shape, ...]:
        pairs = parse_list(raw, scope)
        if not pairs or not all(isinstance(pair, list) for pair in pairs):
            raise ParamError("Give a [before, after] pair for each axis, as in [[1, 1], [0, 0]].")
        return tuple(PadWidthsParam._pair.parse_value(pair, scope, rank) for pair in pairs)

    def trace_value(self, value: tuple[Shape, ...], origin: SizeOrigin) -> tuple[Shape, ...]:
        return tuple(
            tuple(
                size if size == 0 else start_trace(size, f"{self.name}[{axis}][{end}]", origin)
                for end, size in enumerate(pair)
            )
            for axis, pair in enumerate(value)
        )


class Pad(AxisOperator, category="Reshaping"):
    """Pads any axes with a constant, a reflection, the edge element or the opposite end."""

    aliases = ("ReflectionPad2d", "ReplicationPad2d", "reflect", "edge padding", "circular")
    alias_params: ClassVar = {
        "ReflectionPad2d": {"mode": "reflect"},
        "ReplicationPad2d": {"mode": "edge"},
    }

    padding = PadWidthsParam(
        "A [before, after] pair for each of the last axes.", palette_default=[[1, 1], [0, 0]]
    )
    mode = EnumParam(
        "How the padding is filled, as in NumPy.",
        ("constant", "reflect", "edge", "wrap"),
        default="constant",
        is_main=True,
    )
    value = ScalarParam("The value of constant padding.", default=0)

    def get_pads(self) -> list[tuple[Size, Size]]:
        unpadded: list[tuple[Size, Size]] = [(0, 0)] * (self.input.rank - len(self.padding))
        return unpadded + [(before, after) for before, after in self.padding]

    def get_affected_axes(self) -> Sequence[int]:
        return [axis for axis, pair in enumerate(self.get_pads()) if pair != (0, 0)]

    def get_output_dtype(self) -> str:
        fill = self.value if self.mode == "constant" and self.value else None
        return promote_with_scalars([self.input.dtype], [fill])

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("...", *[""] * len(self.padding)))
        pairs = list(zip(self.input.shape, self.get_pads(), strict=True))
        for size, pair in pairs if self.mode == "reflect" else ():
            for amount in pair:
                if amount != 0 and not context.can_be_at_least(size, amount + 1):
                    raise ShapeError(
                        f"padding is {amount}, but {get_formula(size)} is only {size}.",
                        'Use less padding than the size of the axis, or mode="edge".',
                        param="padding",
                        sizes=(size,),
                    )
        context.add_output(
            [size + before + after for size, (before, after) in pairs],
            dtype=self.get_output_dtype(),
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, get_numeric_dtype(self.get_output_dtype()))
        pads = self.get_pads()
        if self.mode == "constant":
            return pad_tensor(x, pads, self.value)
        if self.mode != "wrap":
            return builder.add_op(
                "Pad", x, [pair[end] for end in (0, 1) for pair in pads], mode=self.mode
            )
        for axis in self.get_affected_axes():
            x = _gather_cyclically(
                x, axis, self.input[axis], pads[axis][0], builder.outputs[0][axis]
            )
        return x

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x, pads = code.get_input(dtype=self.get_output_dtype()), tuple(self.get_pads())
        if self.mode == "constant":
            return code.call_function("pad", x, pads, constant_values=self.value or OMITTED)
        if self.mode == "reflect":
            return code.call_function("pad", x, pads, mode=self.mode)
        return code.wrap_function(build_call("pad_axes", x, pads, mode=self.mode))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=self.get_output_dtype())
        if self.mode == "constant":
            pads = to_torch_pads(self.get_pads()[-len(self.padding) :])
            return build_call("F.pad", x, pads, value=self.value or OMITTED)
        return build_call("pad_axes", x, self.padding, self.mode)


def _gather_cyclically(x: OnnxValue, axis: int, size: Size, shift: Size, count: Size) -> OnnxValue:
    """Return `count` elements along `axis`. Element i is element (i - `shift`) mod `size`."""
    builder = x.graph
    indices = create_range(builder, count) - builder.get_size(shift)
    return builder.add_op(
        "Gather", x, builder.add_op("Mod", indices, builder.get_size(size)), axis=axis
    )


class Roll(AxisOperator, category="Reshaping"):
    """Shifts elements cyclically along axes."""

    aliases = ("cyclic shift",)

    shift = IntTupleParam("The shift along each axis, toward higher indices.", palette_default=1)
    axis = IntTupleParam("The axes to shift along.", palette_default=1)

    def validate_params(self) -> None:
        if len(self.shift) not in (1, len(self.axis)):
            raise ShapeError(
                f"shift is {list(self.shift)}, but axis is {list(self.axis)}.",
                "Give one shift, or one for each axis.",
                param="shift",
            )

    def get_affected_axes(self) -> Sequence[int]:
        return self.axis

    def get_shifts(self) -> tuple[int, ...]:
        return self.shift * (len(self.axis) // len(self.shift))

    def infer_shapes(self, context: InferenceContext) -> None:
        context.normalize_axes(self.axis, self.input)
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, self.input.dtype)
        for axis, shift in zip(self.axis, self.get_shifts(), strict=True):
            x = _gather_cyclically(x, axis, self.input[axis], shift, self.input[axis])
        return x

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        arguments = self.get_shifts(), self.axis
        return code.call_function(
            "roll", code.get_input(dtype=None), *[x[0] if len(x) == 1 else x for x in arguments]
        )


class Flip(AxisOperator, category="Reshaping"):
    """Reverses the order of the elements along axes."""

    aliases = ("reverse",)

    axis = IntTupleParam("The axes to reverse.", palette_default=1)

    def get_affected_axes(self) -> Sequence[int]:
        return self.axis

    def infer_shapes(self, context: InferenceContext) -> None:
        context.normalize_axes(self.axis, self.input)
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, count = builder.get_input(self.input, self.input.dtype), len(self.axis)
        return builder.add_op(
            "Slice", x, [-1] * count, [-SLICE_END] * count, self.axis, [-1] * count
        )

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        return code.call_function("flip", code.get_input(dtype=None), self.axis)
