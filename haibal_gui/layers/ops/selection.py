"""Operators that select between values element by element."""

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import OptionalPort, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    IntParam,
)
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    omit_default,
)
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.broadcasting import broadcast_shapes
from haibal_gui.layers.onnx_helpers import get_numeric_dtype
from haibal_gui.layers.ops.base import (
    Operator,
    ScalarParam,
    promote_with_scalars,
)


class Where(Operator, category="Arithmetic"):
    """Takes each element from input where the condition is true, and from other elsewhere."""

    aliases = ("select", "masked_fill")
    feature_order = FeatureOrder.PRESERVES

    condition = Port("The condition. A nonzero number is true.")
    input = OptionalPort("The values where the condition is true.")
    other = OptionalPort("The values where the condition is false.")
    input_value = ScalarParam(
        "A number, inf or -inf, if input is unconnected.", default=None, is_main=True
    )
    other_value = ScalarParam(
        "A number, inf or -inf, if other is unconnected.", default=None, is_main=True
    )

    def list_branches(self) -> list[tuple[str, TensorSpec | None, float | None]]:
        """Return the port name, the tensor and the constant of both branches."""
        return [("input", self.input, self.input_value), ("other", self.other, self.other_value)]

    def get_output_dtype(self) -> str:
        dtypes = [tensor.dtype for tensor in (self.input, self.other) if tensor is not None]
        return promote_with_scalars(dtypes, [self.input_value, self.other_value])

    def infer_shapes(self, context: InferenceContext) -> None:
        shape = self.condition.shape
        for port, tensor, value in self.list_branches():
            if (tensor is None) == (value is None):
                raise ShapeError(
                    f"{port} is unconnected and {port}_value is not set."
                    if tensor is None
                    else f"{port} is connected and {port}_value is set.",
                    "Use exactly one of them.",
                    param=f"{port}_value",
                )
            if tensor is not None:
                shape = broadcast_shapes(context, shape, tensor.shape)
                if tensor.mask_rank:
                    context.drop_mask()
        context.add_output(shape, dtype=self.get_output_dtype())

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        dtype = get_numeric_dtype(self.get_output_dtype())
        branches = [
            value if tensor is None else builder.get_input(tensor, dtype)
            for _, tensor, value in self.list_branches()
        ]
        if self.input is None and self.other is None:
            return builder.add_op(
                "Where",
                builder.get_input(self.condition, "bool"),
                builder.add_constant([self.input_value], (), dtype),
                self.other_value,
            )
        return builder.add_op("Where", builder.get_input(self.condition, "bool"), *branches)

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        dtype = self.get_output_dtype()
        branches = [
            value if tensor is None else code.get_input(port, dtype=dtype)
            for port, tensor, value in self.list_branches()
        ]
        y = code.call_function("where", code.get_input("condition", dtype="bool"), *branches)
        return code.cast_tensor(y, dtype) if self.input is None and self.other is None else y


class Clip(Operator, category="Arithmetic"):
    """Limits each element to a range."""

    aliases = ("clamp", "clip_by_value")
    feature_order = FeatureOrder.PRESERVES

    input = Port()
    min_value = ScalarParam("The lower bound.", default=None, palette_default=0, is_main=True)
    max_value = ScalarParam("The upper bound.", default=None, palette_default=1, is_main=True)

    def validate_params(self) -> None:
        if None not in (self.min_value, self.max_value) and self.min_value > self.max_value:
            raise ShapeError(
                f"min_value is {self.min_value}, which exceeds max_value, {self.max_value}.",
                "Swap them.",
                param="min_value",
            )

    def get_output_dtype(self) -> str:
        return promote_with_scalars([self.input.dtype], [self.min_value, self.max_value])

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.input.shape, dtype=self.get_output_dtype())

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, get_numeric_dtype(self.get_output_dtype()))
        # An omitted bound of Clip is the largest finite number, which would change infinities.
        if None not in (self.min_value, self.max_value):
            return builder.add_op("Clip", x, self.min_value, self.max_value)
        for op_type, bound in ("Max", self.min_value), ("Min", self.max_value):
            x = x if bound is None else builder.add_op(op_type, x, bound)
        return x

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=self.get_output_dtype())
        if None not in (self.min_value, self.max_value):
            return code.call_function("clip", x, self.min_value, self.max_value)
        for function, bound in ("maximum", self.min_value), ("minimum", self.max_value):
            x = x if bound is None else code.call_function(function, x, bound)
        return x

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x, bounds = (
            code.get_elementwise_input(dtype=self.get_output_dtype()),
            (self.min_value, self.max_value),
        )
        return x.call_method("clamp", *bounds) if any(b is not None for b in bounds) else x


class Triangular(Operator, category="Arithmetic"):
    """Keeps the lower or upper triangle of the last two axes, and sets the rest to zero."""

    aliases = ("tril", "triu", "Trilu")

    input = Port()
    upper = BoolParam("Whether to keep the upper triangle.", default=False, is_main=True)
    diagonal = IntParam(
        "The last diagonal to keep. 0 is the main one, and 1 is above it.", default=0, is_main=True
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("...", "", ""))
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, self.input.dtype if self.input.is_float else "int64")
        return builder.add_op("Trilu", x, builder.get_size(self.diagonal), upper=int(self.upper))

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        return code.call_function(
            "triu" if self.upper else "tril",
            code.get_input(dtype=None),
            omit_default(self.diagonal, 0),
        )
