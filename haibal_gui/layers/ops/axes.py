"""Operators on axes. Unlike Keras layers, they treat the batch axis like any other."""

from typing import ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam, IntTupleParam
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    SourceExpr,
    build_infix,
    collapse_uniform,
    omit_default,
)
from haibal_gui.core.sizes.traced import Shape, get_formula, multiply_sizes
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.broadcasting import (
    BroadcastError,
    broadcast_shapes,
    create_merge_error,
    promote_dtypes,
)
from haibal_gui.layers.code_helpers import emit_expand_axes
from haibal_gui.layers.onnx_helpers import get_numeric_dtype, move_axis


class MatMul(Layer, category="Arithmetic"):
    """Matrix product over the last two axes. Leading axes broadcast."""

    aliases = ("@", "matrix product", "bmm")
    is_keras_layer = False
    feature_order = FeatureOrder.DEPENDS

    input = Port("The left matrices.")
    other = Port("The right matrices.")
    transpose_a = BoolParam(
        "Whether to transpose the last two axes of input.", default=False, is_main=True
    )
    transpose_b = BoolParam(
        "Whether to transpose the last two axes of other.", default=False, is_main=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("...", ""))
        context.require_axes("other", ("...", ""))
        left = _get_operand_shape(self.input, self.transpose_a)
        right = _get_operand_shape(self.other, self.transpose_b)
        # As in NumPy, a vector has no rows on the left and no columns on the right.
        rows, columns = left[-2:-1], right[-1:] if len(right) > 1 else ()
        inner = context.require_equal(
            left[-1],
            right[-2:][0],
            "The left matrices need as many columns as the right ones have rows.",
            [SetParams("Transpose the right matrices", {"transpose_b": not self.transpose_b})],
        )
        try:
            shape = (*broadcast_shapes(context, left[:-2], right[:-2]), *rows, *columns)
        except BroadcastError as error:
            raise create_merge_error(error, self.input, self.other) from None
        if self.other.mask_rank:
            context.drop_mask()
        context.add_output(shape, dtype=promote_dtypes([self.input.dtype, self.other.dtype]))
        context.add_macs(multiply_sizes(shape[1:]) * inner)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        def lower_operand(tensor: TensorSpec, is_transposed: bool) -> OnnxValue:
            x, rank = (
                builder.get_input(tensor, get_numeric_dtype(builder.outputs[0].dtype)),
                tensor.rank,
            )
            return move_axis(x, rank, rank - 1, rank - 2) if is_transposed and rank > 1 else x

        return lower_operand(self.input, self.transpose_a) @ lower_operand(
            self.other, self.transpose_b
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.call_function("matmul", *self._emit_operands(code))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_infix("@", self._emit_operands(code))

    def _emit_operands(self, code: CodeBuilder) -> list[SourceExpr]:
        dtype = promote_dtypes([self.input.dtype, self.other.dtype])
        sides = ("input", self.input, self.transpose_a), ("other", self.other, self.transpose_b)
        return [
            code.call_function("swapaxes", x, -1, -2) if is_transposed and tensor.rank > 1 else x
            for port, tensor, is_transposed in sides
            for x in [code.get_input(port, dtype=dtype)]
        ]


def _get_operand_shape(tensor: TensorSpec, is_transposed: bool) -> Shape:
    return (*tensor[:-2], *tensor[-2:][::-1]) if is_transposed else tensor.shape


class Reduce(Layer, category="Arithmetic"):
    """Reduction over axes: sum, mean, max, min, prod, any or all."""

    aliases = ("sum", "mean", "max", "min", "ReduceMean", "ReduceSum", "any", "all")
    alias_params: ClassVar = {
        "ReduceMean": {"operation": "mean"},
        "ReduceSum": {"operation": "sum"},
    }
    is_keras_layer = False
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    operation = EnumParam(
        "The reduction.",
        ("sum", "mean", "max", "min", "prod", "any", "all"),
        palette_default="mean",
    )
    axis = IntTupleParam(
        "The axes to reduce. Defaults to all, including the batch axis.",
        default=None,
        palette_default=1,
        is_main=True,
    )
    keepdims = BoolParam(
        "Whether to keep the reduced axes with size 1.", default=False, is_main=True
    )

    def get_reduced_axes(self) -> list[int]:
        rank = self.input.rank
        return sorted(axis % rank for axis in self.axis or range(rank))

    def get_output_dtype(self) -> str:
        dtype = self.input.dtype
        if self.operation in ("any", "all"):
            return "bool"
        if self.input.is_float or self.operation in ("max", "min"):
            return dtype
        return "float32" if self.operation == "mean" else promote_dtypes([dtype, "int32"])

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.axis is not None:
            context.normalize_axes(self.axis, self.input)
        axes = self.get_reduced_axes()
        shape = [
            1 if axis in axes else size
            for axis, size in enumerate(self.input.shape)
            if self.keepdims or axis not in axes
        ]
        context.add_output(shape, dtype=self.get_output_dtype())

    def get_feature_order(self) -> FeatureOrder:
        reduces_features = self.input.rank - 1 in self.get_reduced_axes()
        return FeatureOrder.CONSUMES if reduces_features else self.feature_order

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        reduction = {"any": "Max", "all": "Min"}.get(self.operation, self.operation.capitalize())
        x = builder.get_input(self.input, self.get_output_dtype())
        return x.reduce(reduction, self.get_reduced_axes(), keep_dims=self.keepdims)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x, keepdims = (
            code.get_input(dtype=self.get_output_dtype()),
            omit_default(self.keepdims, False),
        )
        axis = collapse_uniform(self.axis) if self.axis else OMITTED
        return code.call_function(self.operation, x, axis=axis, keepdims=keepdims)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        dtype, keepdims = self.get_output_dtype(), omit_default(self.keepdims, False)
        # Reducing all spatial axes, or with keepdims, works in either channel order.
        is_spatial = self.get_reduced_axes() == list(range(1, self.input.rank - 1))
        x = (
            code.get_aligned_input(dtype=dtype)
            if is_spatial or self.keepdims
            else code.get_input(dtype=dtype)
        )
        axes = sorted(map(code.map_axis, self.get_reduced_axes()))
        method = {"max": "amax", "min": "amin"}.get(self.operation, self.operation)
        if method != "prod":
            return (
                x.call_method(method, dim=collapse_uniform(axes), keepdim=keepdims) if axes else x
            )
        for axis in reversed(axes):
            x = x.call_method("prod", dim=axis, keepdim=keepdims)
        return x


class ExpandDims(Layer, category="Arithmetic"):
    """Inserts axes of size 1."""

    aliases = ("unsqueeze", "newaxis")
    is_keras_layer = False
    keeps_dtype = True
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    axis = IntTupleParam("The indices of the new axes in the output.", palette_default=-1)

    def infer_shapes(self, context: InferenceContext) -> None:
        rank = self.input.rank + len(self.axis)
        axes = {axis % rank for axis in self.axis if -rank <= axis < rank}
        if len(axes) < len(self.axis):
            raise ShapeError(
                f"axis is {list(self.axis)}, but the output has {rank} axes.",
                f"Choose axes from {-rank} to {rank - 1}, and none twice.",
                param="axis",
            )
        sizes = iter(self.input.shape)
        context.add_output([1 if axis in axes else next(sizes) for axis in range(rank)])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        axes = sorted(axis % builder.outputs[0].rank for axis in self.axis)
        return builder.get_input(self.input, self.input.dtype).unsqueeze(axes)

    def to_keras(self, code: CodeBuilder) -> EmitResult:
        rank = self.input.rank + len(self.axis)
        new_axes = {axis % rank for axis in self.axis}
        return emit_expand_axes(
            code.get_input(dtype=None), [a for a in range(rank) if a not in new_axes], rank
        )

    to_torch = to_keras


class Squeeze(Layer, category="Arithmetic"):
    """Removes axes of size 1."""

    keeps_dtype = True
    is_keras_layer = False
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    axis = IntTupleParam(
        "The axes to remove. Defaults to all of size 1.",
        default=None,
        palette_default=-1,
        is_main=True,
    )

    def get_squeezed_axes(self) -> list[int]:
        if self.axis is None:
            return [axis for axis, size in enumerate(self.input.shape) if size == 1]
        return sorted(axis % self.input.rank for axis in self.axis)

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.axis is not None:
            context.normalize_axes(self.axis, self.input)
        axes = self.get_squeezed_axes()
        for size in (self.input[axis] for axis in axes):
            if not context.can_be_equal(size, 1):
                raise ShapeError(
                    f"{get_formula(size)} is {size}, but only an axis of size 1 can be removed.",
                    "Choose another axis, or use Reduce or Slice.",
                    param="axis",
                    sizes=(size,),
                )
        context.add_output([size for axis, size in enumerate(self.input.shape) if axis not in axes])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input, self.input.dtype).squeeze(self.get_squeezed_axes())

    def to_keras(self, code: CodeBuilder) -> EmitResult:
        x, axes = code.get_input(dtype=None), self.get_squeezed_axes()
        return code.call_function("squeeze", x, axis=collapse_uniform(axes)) if axes else x

    to_torch = to_keras
