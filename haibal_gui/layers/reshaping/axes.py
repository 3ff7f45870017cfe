"""Layers that rearrange, repeat or divide axes."""

from itertools import accumulate
from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder, create_order_param
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    IntParam,
    IntTupleParam,
    ParamError,
    SizeParam,
    SizeTupleParam,
)
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import FULL_SLICE, build_call
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import (
    Shape,
    format_shape,
    get_formula,
    get_static_value,
    multiply_sizes,
    sum_sizes,
    to_json,
)
from haibal_gui.layers.code_helpers import replace_unknown_size
from haibal_gui.layers.onnx_helpers import move_axis
from haibal_gui.layers.spatial import create_data_format_param


class ReshapingBase(Layer):
    """Base class of layers that rearrange elements and keep the data type."""

    keeps_dtype = True

    input = Port()

    def lower_input(self, builder: OnnxBuilder) -> OnnxValue:
        return builder.get_input(self.input, self.input.dtype)


class Flatten(ReshapingBase, category="Reshaping"):
    """Flattens all axes after the batch axis. With channels_first, channels move last first."""

    feature_order = FeatureOrder.REGROUPS
    is_vectorizer = True

    data_format = create_data_format_param()
    pytorch_order = create_order_param()

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "..."))
        context.add_output(
            [self.input[0], multiply_sizes(self.input[1:])], axes=("batch", "features")
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, rank = self.lower_input(builder), self.input.rank
        if self.data_format == "channels_first" and rank > 2:
            x = move_axis(x, rank, 1, rank - 1)
        return builder.add_op("Flatten", x, axis=1)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.input.rank < 2:
            return code.get_input(dtype=None).get_item(FULL_SLICE, None)
        if self.data_format == "channels_first":
            return (
                code.get_input(dtype=None).call_method("movedim", 1, -1).call_method("flatten", 1)
            )
        return code.flatten_input()


class Reshape(ReshapingBase, category="Reshaping"):
    """Reshapes each sample, in row-major order."""

    summary_terms = ()  # The label of its wire has the shape.

    aliases = ("view", "Unflatten")
    feature_order = FeatureOrder.REGROUPS

    target_shape = SizeTupleParam(
        "The shape without the batch axis. One size may be -1, which is inferred.",
        minimum=-1,
        palette_default=[-1],
    )
    pytorch_order = create_order_param()

    def validate_params(self) -> None:
        if 0 in self.target_shape or self.target_shape.count(-1) > 1:
            raise ShapeError(
                f"target_shape is {format_shape(self.target_shape)}.",
                "Use sizes of at least 1, and at most one -1, which is inferred.",
                param="target_shape",
            )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "..."))
        target = self.target_shape
        input_count, target_count = (
            multiply_sizes(self.input[1:]),
            multiply_sizes(size for size in target if size != -1),
        )
        if not (
            context.can_divide(target_count, input_count)
            if -1 in target
            else context.can_be_equal(input_count, target_count)
        ):
            target_sizes = [to_json(size) for size in target]
            candidate_shapes = [
                [*target_sizes[:axis], -1, *target_sizes[axis + 1 :]]
                for axis in range(len(target_sizes))
            ]
            raise ShapeError(
                f"Each sample of {self.input} has {input_count} elements, "
                f"but {format_shape(target)} requires "
                f"{'a multiple of ' if -1 in target else ''}{target_count}.",
                "Choose sizes with that product. A -1 is inferred.",
                param="target_shape",
                sizes=(input_count,),
                quick_fixes=[
                    SetParams(f"Reshape to {format_shape(shape)}", {"target_shape": shape})
                    for shape in candidate_shapes * (-1 not in target)
                ],
            )
        context.add_output(
            [
                self.input[0],
                *[input_count // target_count if size == -1 else size for size in target],
            ]
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return self.lower_input(builder).reshape([0, *builder.outputs[0][1:]])

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x, shape = code.get_input(dtype=None), tuple(replace_unknown_size(self.target_shape))
        if None in map(get_static_value, shape):
            return code.call_function("reshape", x, (self.input[0], *shape))
        return code.build_declared_layer(target_shape=shape)(x)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if len(self.target_shape) == 1 and self.input.rank > 2:
            return code.flatten_input()
        batch = build_call("len", code.get_elementwise_input(dtype=None))
        if image := code.unflatten_input(batch):
            return image
        return code.get_input(dtype=None).call_method(
            "reshape", batch, *replace_unknown_size(self.target_shape)
        )


class Permute(ReshapingBase, category="Reshaping"):
    """Permutes the axes after the batch axis."""

    aliases = ("transpose", "Permute3D", "swap axes")
    feature_order = FeatureOrder.FORWARDS

    dims = IntTupleParam(
        "The input axis, counted from 1, for each output axis.", palette_default=[2, 1]
    )

    def validate_params(self) -> None:
        if sorted(self.dims) != list(range(1, len(self.dims) + 1)):
            raise ShapeError(
                f"dims is {format_shape(self.dims)}.",
                f"Name each axis from 1 to {len(self.dims)} once.",
                param="dims",
            )

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.input.rank != len(self.dims) + 1:
            raise ShapeError(
                f"dims is {format_shape(self.dims)}, but the input is {self.input}.",
                "Name each axis after the batch once.",
                param="dims",
            )
        context.add_output([self.input[axis] for axis in (0, *self.dims)])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return self.lower_input(builder).transpose([0, *self.dims])

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_aligned_input(dtype=None)
        order = [code.map_axis(axis) for axis in (0, *self.dims)]
        code.mark_diagram_order()
        return x if order == sorted(order) else x.call_method("permute", *order)


class RepeatVector(ReshapingBase, category="Reshaping"):
    """Repeats a vector n times along a new time axis."""

    aliases = ("tile",)
    feature_order = FeatureOrder.FORWARDS

    n = SizeParam("The number of repetitions.", palette_default=4, axis_meaning="time")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "features"))
        context.add_output([self.input[0], self.n, self.input[1]])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("Expand", self.lower_input(builder).unsqueeze([1]), [1, self.n, 1])

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if get_static_value(self.n) is None:
            return code.call_function(
                "repeat", code.get_input(dtype=None).get_item(FULL_SLICE, None), self.n, axis=1
            )
        return super().to_keras(code)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return (
            code.get_input(dtype=None)
            .get_item(FULL_SLICE, None)
            .call_method("expand", -1, self.n, -1)
        )


class OutputCountParam(IntParam):
    """A number of outputs, up to `limits.MAX_OUTPUT_COUNT`."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> int:
        count = super().parse_value(raw, scope, rank)
        if count > limits.MAX_OUTPUT_COUNT:
            raise ParamError(
                f"A layer has at most {limits.MAX_OUTPUT_COUNT} outputs, not {count:,}."
            )
        return count


class Split(ReshapingBase, category="Reshaping"):
    """Splits a tensor along one axis."""

    aliases = ("chunk",)
    is_keras_layer = False
    feature_order = FeatureOrder.FORWARDS

    count = OutputCountParam(
        "The number of equal parts, if sizes is unset.", default=2, minimum=1, is_main=True
    )
    axis = IntParam("The axis to split along.", default=-1, is_main=True)
    sizes = SizeTupleParam("The size of each part.", default=None, is_main=True)

    def get_output_names(self) -> tuple[str, ...]:
        return tuple(f"part_{index}" for index in range(len(self.sizes or ()) or self.count))

    def get_part_sizes(self) -> Shape:
        return self.sizes or (self.input[self.axis] // self.count,) * self.count

    def infer_shapes(self, context: InferenceContext) -> None:
        axis = context.normalize_axis(self.axis, self.input)
        size = self.input[axis]
        if self.sizes and not context.can_be_equal(size, sum_sizes(self.sizes)):
            raise ShapeError(
                f"The sizes add up to {sum_sizes(self.sizes)}, but {get_formula(size)} is {size}.",
                f"Make them add up to {size}.",
                param="sizes",
                sizes=(size,),
            )
        if not self.sizes and not context.can_divide(self.count, size):
            raise ShapeError(
                f"{get_formula(size)} is {size}, which does not divide into {self.count} equal "
                "parts.",
                "Choose another count, or give the sizes.",
                param="count",
                sizes=(size,),
            )
        for part in self.get_part_sizes():
            context.add_output([*self.input[:axis], part, *self.input[axis + 1 :]])

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_multi_output_op(
            len(builder.outputs),
            "Split",
            self.lower_input(builder),
            self.get_part_sizes(),
            axis=self.axis,
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=None)
        if len(self.get_output_names()) == 1:
            return x
        sections = list(accumulate(self.sizes[:-1])) if self.sizes else self.count
        return code.call_function("split", x, sections, axis=self.axis)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_aligned_input(dtype=None)
        if len(self.get_output_names()) == 1:
            return x
        if self.sizes:
            return x.call_method("split", list(self.sizes), dim=code.map_axis(self.axis))
        return x.call_method("chunk", self.count, dim=code.map_axis(self.axis))
