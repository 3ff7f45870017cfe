"""Element-wise arithmetic, mathematical functions and casts."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, OptionalPort, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call, build_infix
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec
from haibal_gui.core.text_format import to_text
from haibal_gui.layers.array_param import ArrayParam
from haibal_gui.layers.broadcasting import (
    BroadcastError,
    broadcast_shapes,
    create_merge_error,
    promote_dtypes,
    suggest_branch_fixes,
)
from haibal_gui.layers.onnx_helpers import get_numeric_dtype

NUMERIC_OPERATIONS = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "maximum",
    "minimum",
    "floor_divide",
    "mod",
)
COMPARISON_OPERATIONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGICAL_OPERATIONS = ("logical_and", "logical_or", "logical_xor")
# These return integers for an integer input.
DTYPE_PRESERVING_FUNCTIONS = ("abs", "negative", "square", "sign", "floor", "ceil", "round")
FLOAT_FUNCTIONS = ("sqrt", "rsqrt", "reciprocal", "exp", "log", "log1p", "sin", "cos", "erf")

_ONNX_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "equal": "Equal",
    "not_equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
}


_INFIX_OPERATORS = dict(
    zip(
        (*NUMERIC_OPERATIONS[:4], *COMPARISON_OPERATIONS),
        ("+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">="),
        strict=True,
    )
)


class Arithmetic(Layer, category="Arithmetic"):
    """Element-wise arithmetic or comparison with a tensor or a constant, as in NumPy."""

    is_titled_by_summary = True

    aliases = ("+", "-", "*", "/", "divide", "power", "compare", "equal", "greater", "less")
    is_keras_layer = False
    feature_order = FeatureOrder.PRESERVES

    input = Port("The first operand.")
    other = OptionalPort("The second operand, unless it is a constant.")
    operation = EnumParam(
        "The binary operation.",
        (*NUMERIC_OPERATIONS, *COMPARISON_OPERATIONS, *LOGICAL_OPERATIONS),
        palette_default="multiply",
    )
    constant = ArrayParam(
        "The second operand, if other is unconnected.", default=None, is_main=True
    )
    constant_first = BoolParam("Whether the constant comes first, as in 1 - x.", default=False)

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        operation = to_text(raw.get("operation"))
        if raw.get("constant") is None:
            return operation
        operands = ["x", f"{to_text(raw['constant'], nested=True):.24}"]
        return f"{operation}({', '.join(operands[:: -1 if raw.get('constant_first') else 1])})"

    def get_second_operand(self) -> TensorSpec:
        """Return the `other` input, or the shape and data type of `constant`."""
        if self.other is not None:
            return self.other
        integer_dtype = self.constant.is_integer and "int32"
        dtype = self.input.dtype if self.input.is_float else integer_dtype or "float32"
        return TensorSpec(self.constant.shape, dtype)

    def get_operand_dtype(self) -> str:
        """Return the data type that both operands are cast to."""
        if self.operation in LOGICAL_OPERATIONS:
            return "bool"
        dtype = promote_dtypes([self.input.dtype, self.get_second_operand().dtype])
        return "float32" if self.operation == "divide" and "float" not in dtype else dtype

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.other is None and self.constant is None:
            raise ShapeError(
                f"{self.operation} needs a second operand.",
                "Connect other, or set constant.",
                param="constant",
            )
        if self.other is not None and self.constant is not None:
            raise ShapeError(
                "other is connected and constant is set.",
                "Keep one of them.",
                param="constant",
                quick_fixes=[SetParams("Remove the constant", {"constant": None})],
            )
        first, second = self.input, self.get_second_operand()
        try:
            shape = broadcast_shapes(context, first.shape, second.shape)
        except BroadcastError as error:
            quick_fixes = self.other and [
                *suggest_branch_fixes(first, second, "input"),
                *suggest_branch_fixes(second, first, "other"),
            ]
            raise create_merge_error(error, first, second, quick_fixes or ()) from None
        if second.mask_rank:
            context.drop_mask()
        context.add_output(
            shape,
            dtype="bool" if self.operation in COMPARISON_OPERATIONS else self.get_operand_dtype(),
        )

    def get_feature_order(self) -> FeatureOrder:
        has_vector = self.constant is not None and self.constant.shape[-1:] not in ((), (1,))
        return FeatureOrder.DEPENDS if has_vector else self.feature_order

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        dtype = (
            "bool"
            if self.operation in LOGICAL_OPERATIONS
            else get_numeric_dtype(self.get_operand_dtype())
        )
        x = builder.get_input(self.input, dtype)
        if self.other is not None:
            operands = [x, builder.get_input(self.other, dtype)]
        else:
            constant = builder.add_constant(self.constant.values, self.constant.shape, x.dtype)
            operands = [constant, x] if self.constant_first else [x, constant]
        if self.operation in ("floor_divide", "mod"):
            return _lower_divmod(*operands)[self.operation == "mod"]
        y = builder.add_op(_ONNX_OPERATORS[self.operation], *operands)
        return ~y if self.operation == "not_equal" else y

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        x, dtype = code.get_input(dtype=self.get_operand_dtype()), self.get_operand_dtype()
        if self.other is not None:
            other = code.get_input("other", dtype=dtype)
        else:
            number = self.constant.to_nested_list()
            other = build_call("np.array", number, dtype) if self.constant.shape else number
        operands = [other, x] if self.constant_first and self.other is None else [x, other]
        if self.operation in NUMERIC_OPERATIONS[:4] and (self.other or not self.constant.shape):
            return build_infix(_INFIX_OPERATORS[self.operation], operands)
        return code.call_function(self.operation, *operands)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        dtype, second = self.get_operand_dtype(), self.get_second_operand()
        if self.other is not None:
            get_operand = (
                code.get_aligned_input if second.rank == self.input.rank else code.get_input
            )
            operands = [get_operand(port, dtype=dtype) for port in ("input", "other")]
        else:
            x = (
                code.get_input(dtype=dtype)
                if second.shape
                else code.get_elementwise_input(dtype=dtype)
            )
            constant = self.constant.emit_torch_operand(x)
            if not second.shape and self.operation not in _INFIX_OPERATORS:
                constant = x.call_method("new_tensor", constant)
            operands = [constant, x] if self.constant_first else [x, constant]
        if self.operation in _INFIX_OPERATORS:
            return build_infix(_INFIX_OPERATORS[self.operation], operands)
        return code.call_function(
            "remainder" if self.operation == "mod" else self.operation, *operands
        )


def _lower_divmod(dividend: OnnxValue, divisor: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    """Return the floored quotient, and the remainder with the sign of `divisor`."""
    builder = dividend.graph
    if "float" not in dividend.dtype:
        remainder = builder.add_op("Mod", dividend, divisor)
        return (dividend - remainder) / divisor, remainder
    remainder = builder.add_op("Mod", dividend, divisor, fmod=1)
    has_wrong_sign = builder.add_op("Less", remainder * builder.add_op("Sign", divisor), 0)
    remainder = builder.add_op("Where", has_wrong_sign, remainder + divisor, remainder)
    quotient = builder.add_op("Round", (dividend - remainder) / divisor)
    is_zero = builder.add_op("Equal", divisor, 0)
    return builder.add_op("Where", is_zero, dividend / divisor, quotient), remainder


class Math(Layer, category="Arithmetic"):
    """Element-wise mathematical function, such as sqrt, exp or abs."""

    is_titled_by_summary = True

    aliases = (*DTYPE_PRESERVING_FUNCTIONS, *FLOAT_FUNCTIONS)
    is_keras_layer = False
    feature_order = FeatureOrder.PRESERVES

    input = Port()
    function = EnumParam(
        "The function.",
        (*DTYPE_PRESERVING_FUNCTIONS, *FLOAT_FUNCTIONS, "logical_not"),
        palette_default="sqrt",
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        dtype = self.input.dtype
        if self.function == "logical_not":
            dtype = "bool"
        elif self.function in FLOAT_FUNCTIONS and not self.input.is_float:
            dtype = "float32"
        context.add_output(self.input.shape, dtype=dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        if self.function == "logical_not":
            return ~builder.get_input(self.input, "bool")
        # ONNX Runtime has erf in float32 only.
        x = builder.get_input(
            self.input,
            "float32" if self.function == "erf" else get_numeric_dtype(builder.outputs[0].dtype),
        )
        match self.function:
            case "negative":
                return -x
            case "square":
                return x * x
            case "rsqrt":
                return builder.add_op("Reciprocal", builder.add_op("Sqrt", x))
            case "log1p":
                return builder.add_op(
                    "Log", x.cast("float64") + 1
                )  # In float32 a small x would be lost.
            case "floor" | "ceil" | "round" if not self.input.is_float:
                return x
        return builder.add_op(self.function.capitalize(), x)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return self._emit_function(code, code.get_input(dtype=self._get_operand_dtype()))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return self._emit_function(
            code, code.get_elementwise_input(dtype=self._get_operand_dtype())
        )

    def _get_operand_dtype(self) -> str | None:
        return "float32" if self.function in FLOAT_FUNCTIONS and not self.input.is_float else None

    def _emit_function(self, code: CodeBuilder, x: SourceExpr) -> SourceExpr:
        is_identity = self.function in ("floor", "ceil", "round") and not self.input.is_float
        return x if is_identity else code.call_function(self.function, x)


class Cast(Layer, category="Arithmetic"):
    """Converts a tensor to another data type."""

    aliases = ("astype", "convert", "to float")
    is_keras_layer = False
    feature_order = FeatureOrder.PRESERVES

    input = Port()
    dtype = EnumParam("The output data type.", DTYPE_BYTES, palette_default="float32")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.input.shape, dtype=self.dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        # Without a dtype, get_input() widens the type, which would skip the rounding.
        return builder.get_input(self.input, self.input.dtype).cast(self.dtype)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.cast_tensor(code.get_input(dtype=None), self.dtype)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.cast_tensor(code.get_elementwise_input(dtype=None), self.dtype)
