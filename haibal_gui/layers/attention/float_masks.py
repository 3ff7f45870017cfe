"""Convert a floating-point `attention_mask` to a boolean one, in ONNX and in generated code.

A mask with a positive entry follows Keras: 0 excludes a position. Any other mask is additive, as in
PyTorch: 0 includes a position, and an entry of at most `EXCLUSION_BIAS` excludes it.
"""

from haibal_gui.core.lowering.code_builder import CodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call, build_infix

# The weakest bias in common use for exclusion (Swin). exp(-100) is below float32's normal range.
EXCLUSION_BIAS = -100.0
_INVALID_MASK_MESSAGE = (
    "attention_mask is neither non-negative (0 excludes a position) nor additive (0 includes a "
    f"position, {EXCLUSION_BIAS:g} or less excludes it). Pass a bool mask, or connect other "
    "score biases to attention_bias."
)


def lower_float_mask(builder: OnnxBuilder, mask: OnnxValue, rank: int) -> OnnxValue:
    """Return True where a query may attend. The graph fails on a mask of neither convention."""

    def reduce_all(condition: OnnxValue) -> OnnxValue:
        return condition.reduce("Min", range(rank), keep_dims=False)

    # Random inputs become a valid mask. Declaring only a slice leaves given arrays unrestricted.
    builder.declare_index_range(builder.add_op("Slice", mask, [0], [1]), 2)
    is_additive = reduce_all(
        builder.add_op("Equal", mask, 0) | builder.add_op("LessOrEqual", mask, EXCLUSION_BIAS)
    )
    is_valid = is_additive | reduce_all(builder.add_op("GreaterOrEqual", mask, 0))
    allowed = builder.add_op("Greater", mask, is_additive.cast(mask.dtype) * EXCLUSION_BIAS)
    return allowed & builder.add_assertion(
        is_valid, "attention_mask_is_valid", _INVALID_MASK_MESSAGE
    )


def emit_float_mask(code: CodeBuilder, port: str) -> SourceExpr:
    """Return the expression that is True where the mask on `port` lets a query attend."""
    if code.target == "pytorch":
        return build_call("convert_float_mask", code.get_input(port), EXCLUSION_BIAS)
    # Keras's symbolic operations cannot raise on a value, so the mask is not validated.
    mask = code.assign_variable("float_mask", code.get_input(port))
    has_positive_entry = build_infix(">", [code.call_function("max", mask), 0])
    threshold = code.call_function("where", has_positive_entry, 0.0, EXCLUSION_BIAS)
    return code.call_function("greater", mask, code.assign_variable("threshold", threshold))
