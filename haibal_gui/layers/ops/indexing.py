"""Operators that read elements by index, or that produce indices."""

from collections.abc import Sequence
from dataclasses import replace

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Port
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    EnumParam,
    IntParam,
    SizeParam,
)
from haibal_gui.core.lowering.code_builder import (
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    SourceExpr,
    build_call,
    omit_default,
)
from haibal_gui.core.sizes.traced import (
    Shape,
    get_formula,
)
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec
from haibal_gui.layers.broadcasting import broadcast_shapes
from haibal_gui.layers.onnx_helpers import create_range
from haibal_gui.layers.ops.base import (
    AxisOperator,
    Operator,
    create_index_dtype_param,
    normalize_new_axis,
    replace_axis,
)


class Gather(Operator, category="Arithmetic"):
    """Takes slices along an axis. The axes of the indices replace that axis."""

    aliases = ("take", "index_select", "lookup")

    input = Port("The tensor to read.")
    indices = Port("The indices. A negative one counts from the end.")
    axis = IntParam("The axis to index.", default=0, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        axis = context.normalize_axis(self.axis, self.input)
        context.add_output(replace_axis(self.input.shape, axis, self.indices.shape))

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, self.input.dtype)
        return builder.add_op("Gather", x, builder.get_input(self.indices, "int64"), axis=self.axis)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        indices = _emit_keras_indices(code, self.indices)
        return code.call_function(
            "take", code.get_input(dtype=None), indices, axis=self.axis % self.input.rank
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        leading = [FULL_SLICE] * (self.axis % self.input.rank)
        return code.get_input(dtype=None).get_item(
            *leading, code.get_input("indices", dtype="int64")
        )


class GatherElements(Operator, category="Arithmetic"):
    """Takes one element along an axis for each index. The other axes broadcast."""

    aliases = ("take_along_axis", "take_along_dim", "torch.gather")

    input = Port("The tensor to read.")
    indices = Port("The indices, with the input's rank. A negative one counts from the end.")
    axis = IntParam("The axis to index.", default=-1, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        axis = context.normalize_axis(self.axis, self.input)
        context.require_axes("indices", [""] * self.input.rank)
        context.add_output(
            broadcast_shapes(context, self.indices.shape, replace_axis(self.input.shape, axis, [1]))
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        def expand_value(value: OnnxValue, shape: Shape, target: Shape) -> OnnxValue:
            return value if shape == target else builder.add_op("Expand", value, target)

        shape, axis = builder.outputs[0].shape, self.axis % self.input.rank
        x = builder.get_input(self.input, self.input.dtype)
        x = expand_value(x, self.input.shape, replace_axis(shape, axis, [self.input[axis]]))
        indices = expand_value(builder.get_input(self.indices, "int64"), self.indices.shape, shape)
        return builder.add_op("GatherElements", x, indices, axis=axis)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        indices = _emit_keras_indices(code, self.indices)
        return code.call_function(
            "take_along_axis", code.get_input(dtype=None), indices, axis=self.axis
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        indices = code.get_input("indices", dtype="int64")
        return build_call("take_along_axis", code.get_input(dtype=None), indices, self.axis)


def _emit_keras_indices(code: KerasCodeBuilder, indices: TensorSpec) -> SourceExpr:
    return code.get_input("indices", dtype=None if indices.dtype == "int64" else "int32")


class TopK(AxisOperator, category="Arithmetic"):
    """The k largest or smallest elements along an axis, sorted, and their indices."""

    aliases = ("top_k", "sort")

    k = SizeParam("The number of elements.", palette_default=2, is_static=True)
    axis = IntParam("The axis to search along.", default=-1, is_main=True)
    largest = BoolParam("Whether to take the largest elements, or the smallest.", default=True)
    dtype = create_index_dtype_param()

    def get_output_names(self) -> tuple[str, ...]:
        return ("values", "indices")

    def get_affected_axes(self) -> Sequence[int]:
        return [self.axis]

    def infer_shapes(self, context: InferenceContext) -> None:
        axis = context.normalize_axis(self.axis, self.input)
        size = self.input[axis]
        if not context.can_be_at_least(size, self.k):
            raise ShapeError(
                f"k is {self.k}, but {get_formula(size)} is only {size}.",
                "Use a smaller k, or another axis.",
                param="k",
                sizes=(size,),
            )
        shape = replace_axis(self.input.shape, axis, [self.k])
        context.add_output(shape, dtype=_get_ordered_dtype(self.input))
        context.add_output(shape, dtype=self.dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, _get_ordered_dtype(self.input))
        keys = x
        if x.dtype.startswith("float"):  # PyTorch ranks NaN highest. ONNX leaves its rank open.
            is_nan = replace(builder.add_op("IsNaN", x), dtype="bool")
            keys = builder.add_op("Where", is_nan, float("inf"), x)
        _, indices = builder.add_multi_output_op(
            2, "TopK", keys, [self.k], axis=self.axis, largest=int(self.largest)
        )
        indices = replace(indices, dtype="int64")
        return builder.add_op("GatherElements", x, indices, axis=self.axis), indices

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        def swap_axes(x: SourceExpr) -> SourceExpr:
            is_last = self.axis in (-1, self.input.rank - 1)
            return x if is_last else code.call_function("swapaxes", x, self.axis, -1)

        def negate_if_smallest(x: SourceExpr) -> SourceExpr:
            return x if self.largest else code.call_function("negative", x)

        x = negate_if_smallest(swap_axes(code.get_input(dtype=_get_ordered_dtype(self.input))))
        values, indices = code.unpack_values(
            code.call_function("top_k", x, self.k), "top_values", "top_indices"
        )
        return [
            swap_axes(negate_if_smallest(values)),
            code.cast_tensor(swap_axes(indices), self.dtype),
        ]

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=_get_ordered_dtype(self.input))
        result = x.call_method(
            "topk",
            self.k,
            dim=omit_default(self.axis, -1),
            largest=omit_default(self.largest, True),
        )
        if self.dtype == "int64":
            return result
        values, indices = code.unpack_values(result, "top_values", "top_indices")
        return [
            code.cast_tensor(values, _get_ordered_dtype(self.input)),
            code.cast_tensor(indices, self.dtype),
        ]


def _get_ordered_dtype(tensor: TensorSpec) -> str:
    """Return a signed data type that holds the values of `tensor`."""
    if tensor.dtype == "uint32":
        return "int64"
    return "int32" if tensor.dtype in ("bool", "uint8", "uint16") else tensor.dtype


class ArgExtremum(AxisOperator):
    """Base class of ArgMax and ArgMin."""

    axis = IntParam("The axis to search along.", default=-1, is_main=True)
    keepdims = BoolParam("Whether to keep that axis with size 1.", default=False, is_main=True)
    dtype = create_index_dtype_param()

    def get_affected_axes(self) -> Sequence[int]:
        return [self.axis]

    def infer_shapes(self, context: InferenceContext) -> None:
        axis = context.normalize_axis(self.axis, self.input)
        context.add_output(
            replace_axis(self.input.shape, axis, [1] * self.keepdims), dtype=self.dtype
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, _get_ordered_dtype(self.input))
        indices = builder.add_op(self.type_name, x, axis=self.axis, keepdims=int(self.keepdims))
        return replace(indices, dtype="int64")

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=_get_ordered_dtype(self.input))
        y = code.call_function(
            self.type_name.lower(), x, axis=self.axis, keepdims=omit_default(self.keepdims, False)
        )
        return y if self.dtype == "int32" else code.cast_tensor(y, self.dtype)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=_get_ordered_dtype(self.input))
        y = x.call_method(
            self.type_name.lower(), dim=self.axis, keepdim=omit_default(self.keepdims, False)
        )
        return y if self.dtype == "int64" else code.cast_tensor(y, self.dtype)


class ArgMax(ArgExtremum, category="Arithmetic"):
    """The index of the first maximum along an axis."""


class ArgMin(ArgExtremum, category="Arithmetic"):
    """The index of the first minimum along an axis."""


class OneHot(Operator, category="Arithmetic"):
    """One-hot encodes class indices. An index that is out of range gives zeros."""

    aliases = ("one_hot",)

    input = Port("The class indices.")
    num_classes = SizeParam("The size of the new axis.", palette_default=10)
    axis = IntParam("The index of the new axis in the output.", default=-1, is_main=True)
    dtype = EnumParam("The output data type.", DTYPE_BYTES, default="float32")

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = list(self.input.shape)
        shape.insert(normalize_new_axis(self.axis, len(shape) + 1), self.num_classes)
        context.add_output(shape, dtype=self.dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        rank = builder.outputs[0].rank
        axis = self.axis % rank
        classes = create_range(builder, self.num_classes).unsqueeze(range(1, rank - axis))
        return builder.add_op(
            "Equal", builder.get_input(self.input, "int64").unsqueeze([axis]), classes
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        axis = omit_default(self.axis if self.axis == -1 else self.axis % (self.input.rank + 1), -1)
        return code.call_function(
            "one_hot", code.get_input(dtype="int32"), self.num_classes, axis=axis, dtype=self.dtype
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        y = build_call(
            "one_hot",
            code.get_input(dtype="int64"),
            self.num_classes,
            dim=omit_default(self.axis, -1),
        )
        return code.cast_tensor(y, self.dtype)
