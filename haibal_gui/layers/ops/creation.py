"""Operators with no input, which create a tensor from their parameters."""

from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    EnumParam,
    IntParam,
    SizeParam,
    SizeTupleParam,
)
from haibal_gui.core.lowering.code_builder import (
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    build_call,
    build_reference,
)
from haibal_gui.core.sizes.traced import (
    Shape,
    ceil_div,
    format_shape,
)
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.layers.array_param import ArrayParam
from haibal_gui.layers.broadcasting import broadcast_shapes
from haibal_gui.layers.ops.base import (
    Operator,
)


def _get_torch_options(code: TorchCodeBuilder, dtype: str, default_dtype: str) -> dict[str, Any]:
    return {
        "dtype": OMITTED if dtype == default_dtype else build_reference(f"torch.{dtype}"),
        "device": code.get_device(),
    }


class Range(Operator, category="Arithmetic"):
    """The integers from start up to, but excluding, stop."""

    aliases = ("arange", "position ids", "iota")

    stop = SizeParam(
        "The end, which may name a size such as T.", minimum=-limits.MAX_SIZE, palette_default=16
    )
    start = SizeParam("The first value.", minimum=-limits.MAX_SIZE, default=0, is_main=True)
    step = IntParam("The difference between consecutive values.", default=1, is_main=True)
    dtype = EnumParam(
        "The output data type.", [x for x in DTYPE_BYTES if x != "bool"], default="int64"
    )

    def validate_params(self) -> None:
        if self.step == 0:
            raise ShapeError("step is 0.", "Use a positive or a negative step.", param="step")

    def infer_shapes(self, context: InferenceContext) -> None:
        span = self.stop - self.start if self.step > 0 else self.start - self.stop
        if self.start == 0 and self.step > 0:
            span = self.stop
        length = span if abs(self.step) == 1 else ceil_div(span, abs(self.step))
        context.add_output([length], dtype=self.dtype, batched=False)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.add_op("Range", *map(builder.get_size, (self.start, self.stop, self.step)))

    def get_arguments(self) -> Shape:
        if self.step != 1:
            return self.start, self.stop, self.step
        return (self.stop,) if self.start == 0 else (self.start, self.stop)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.wrap_function(
            code.call_function("arange", *self.get_arguments(), dtype=self.dtype)
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.call_function(
            "arange", *self.get_arguments(), **_get_torch_options(code, self.dtype, "int64")
        )


class SizeValue(Operator, category="Arithmetic"):
    """A size expression as a scalar tensor."""

    aliases = ("shape", "length")

    size = SizeParam(
        "The expression, such as T - 1.", minimum=-limits.MAX_SIZE, palette_default="batch"
    )
    dtype = EnumParam("The output data type.", DTYPE_BYTES, default="int64")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output((), dtype=self.dtype, batched=False)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_size(self.size)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.wrap_function(code.call_function("array", self.size, dtype=self.dtype))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.call_function(
            "tensor", self.size, **_get_torch_options(code, self.dtype, "int64")
        )


class InlineConstant(Operator, category="Arithmetic"):
    """A fixed tensor whose values are in the diagram. Unlike Constant, it is not a weight."""

    aliases = ("literal", "scalar", "full", "zeros", "ones")

    value = ArrayParam("A number, or nested lists of numbers.", palette_default=1.0)
    shape = SizeTupleParam("A shape to broadcast the value against.", default=None, is_main=True)
    dtype = EnumParam(
        "The data type. Defaults to int32 for integers, and otherwise to float32.",
        DTYPE_BYTES,
        default=None,
    )

    def get_output_dtype(self) -> str:
        return self.dtype or ("int32" if self.value.is_integer else "float32")

    def validate_params(self) -> None:
        dtype = self.get_output_dtype()
        if "int" in dtype:
            count = 2 ** (8 * DTYPE_BYTES[dtype])
            minimum = 0 if dtype.startswith("u") else -count // 2
            for number in self.value.values:
                if number % 1 or not minimum <= number < minimum + count:
                    raise ShapeError(
                        f"value contains {number:g}, which {dtype} cannot hold.",
                        "Choose another dtype.",
                        param="dtype",
                    )

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = broadcast_shapes(context, self.shape or (), self.value.shape)
        context.add_output(
            shape, dtype=self.get_output_dtype(), batched=format_shape(shape[:1]) == "[batch]"
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        dtype = self.get_output_dtype().replace("bfloat16", "float32")
        constant = builder.add_constant(self.value.values, self.value.shape, dtype)
        return builder.add_op("Expand", constant, self.shape) if self.shape else constant

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        value, dtype = self.value.to_nested_list(), self.get_output_dtype()
        return code.wrap_function(
            build_call("inline_constant", value, self.shape or OMITTED, dtype=dtype)
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        options = _get_torch_options(code, self.get_output_dtype(), "")
        constant = code.call_function("tensor", self.value.to_nested_list(), **options)
        if not self.shape:
            return constant
        shape = (
            code.call_function("broadcast_shapes", self.shape, self.value.shape)
            if self.value.shape
            else self.shape
        )
        return constant.call_method("expand", shape)
