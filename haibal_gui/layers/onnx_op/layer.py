"""The OnnxOp layer: any ONNX operator that no other layer represents."""

from collections.abc import Container, Mapping
from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, ListPort
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    IntParam,
    StringParam,
)
from haibal_gui.core.lowering.code_builder import CodeBuilder, EmitResult
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.onnx_operator import OPSET, UNKNOWN_SHAPE, OperatorSpec
from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize, list_symbols
from haibal_gui.core.sizes.traced import untrace_size
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.layers.onnx_op.params import (
    WIRE,
    ConstantOperand,
    MappingParam,
    NameListParam,
    OperandsParam,
    OutputTypesParam,
)
from haibal_gui.layers.onnx_op.shape_rules import PartialShape, Sizes, StaticOperand

_MAX_VERSION = 2**31 - 1
# The longest constant that shape inference reads.
MAX_INFERRED_VALUE_COUNT = 64


def get_weight_name(operand_index: int) -> str:
    return f"operand_{operand_index}"


class OnnxOp(Layer, category="Arithmetic"):
    """Any ONNX operator. It runs and exports to ONNX, but has no Keras or PyTorch code."""

    aliases = ("ONNX operator",)
    is_keras_layer = False
    feature_order = FeatureOrder.DEPENDS

    inputs = ListPort("The operands that are wires, in order.", minimum=0)
    op_type = StringParam("The operator's name.", palette_default="Identity")
    attributes = MappingParam("The operator's attributes, by name.", object)
    domain = StringParam("The operator's domain. Empty for ONNX's own.", default="")
    version = IntParam("The version of the domain's operator set.", default=OPSET, minimum=1)
    operands = OperandsParam(
        'For each operand: "wire", null if it is omitted, or a constant\'s dtype, shape and '
        "values. A constant without values is a weight. Defaults to the wires.",
        default=None,
    )
    outputs = OutputTypesParam(
        "Each output's dtype and shape. They are used only where inference gives none.",
        default=[{}],
    )
    captures = NameListParam(
        "The names by which subgraphs refer to the last operands.", default=[], is_advanced=True
    )
    imports = MappingParam("The versions of the domains that subgraphs use.", int, is_advanced=True)

    strict = BoolParam(
        "Whether operands that ONNX's shape inference rejects are an error, or a warning.",
        default=True,
        is_advanced=True,
    )

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        return str(raw.get("op_type", ""))

    def validate_params(self) -> None:
        if not all(
            0 < version <= _MAX_VERSION for version in (self.version, *self.imports.values())
        ):
            raise ShapeError(f"A version must be from 1 to {_MAX_VERSION}.", param="version")

    def get_output_names(self) -> tuple[str, ...]:
        return ("output", *[f"output_{index}" for index in range(1, len(self.outputs))])

    def get_spec(self) -> OperatorSpec:
        return OperatorSpec(
            self.op_type,
            self.attributes,
            len(self.outputs),
            self.domain,
            self.version,
            self.captures,
            self.imports,
        )

    def list_operands(self) -> list[TensorSpec | ConstantOperand | None]:
        operands = (WIRE,) * len(self.inputs) if self.operands is None else self.operands
        if operands.count(WIRE) != len(self.inputs) or len(operands) < len(self.captures):
            raise ShapeError(
                f"operands lists {format_count(operands.count(WIRE), 'wire')}, but inputs has "
                f"{len(self.inputs)}, and captures names {len(self.captures)}.",
                "Connect a wire for each of them, or change operands.",
                param="operands",
            )
        wires = iter(self.inputs)
        return [next(wires) if isinstance(operand, str) else operand for operand in operands]

    def infer_shapes(self, context: InferenceContext) -> None:
        from haibal_gui.layers.onnx_op import inference, protos  # They import onnx.

        spec, operands = self.get_spec(), self.list_operands()
        for index, operand in enumerate(operands):
            if isinstance(operand, ConstantOperand) and operand.values is None:
                context.add_weight(get_weight_name(index), operand.shape, trainable=False)
        try:
            protos.build_node(spec, ["operand"] * len(operands), ["output"])
        except ValueError as error:
            raise ShapeError(str(error), param="attributes") from None
        static_operands = [*map(_describe_operand, operands)]
        # The dtype of a tensor of unknown rank is not reliable either: it may be a sequence.
        use_schema = all(_untrace_shape(tensor) != UNKNOWN_SHAPE for tensor in self.inputs)
        try:
            types = inference.infer_operator_types(spec, static_operands, use_schema=use_schema)
        except inference.OperatorError as error:
            shapes = f" for {format_list(map(str, self.inputs))}" if self.inputs else ""
            message = f"{spec.title:.80} is not valid{shapes}. {error}"
            if self.strict:
                raise ShapeError(message, "Change its inputs, attributes or operands.") from None
            context.add_warning(message, "ONNX Runtime may still run it.")
            types = inference.infer_operator_types(spec, static_operands, use_schema=False)
        if protos.find_schema(spec.op_type, spec.version, spec.domain) is None:
            context.add_warning(
                f"{spec.title:.80} is not a standard ONNX operator. It runs only if ONNX Runtime "
                "has it, and its output shapes are not checked.",
                "Keep outputs consistent with its inputs, or replace it with other layers.",
                "op_type",
            )
        symbols = list_symbols(size for tensor in self.inputs for size in _untrace_shape(tensor))
        for (dtype, shape), declared in zip(types, self.outputs, strict=True):
            if dtype is None or dtype in DTYPE_BYTES:
                context.add_output(
                    _fill_shape(shape, declared.shape, symbols), dtype=dtype or declared.dtype
                )
            else:
                context.add_output(UNKNOWN_SHAPE, dtype=declared.dtype)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        operands = [
            None if operand is None else _lower_operand(builder, operand, index)
            for index, operand in enumerate(self.list_operands())
        ]
        if self.op_type == "Gather" and not self.attributes.get("axis"):
            match self.list_operands():
                case [ConstantOperand(shape=[row_count, _], values=None), _] if operands[1]:
                    builder.declare_index_range(operands[1], row_count)  # A quantized embedding.
        values = builder.add_verbatim_op(self.get_spec(), operands)
        for value, declared in zip(values, self.outputs, strict=True):
            builder.bind_sizes(declared.shape or (), value)
        return values

    def to_keras(self, code: CodeBuilder) -> EmitResult:
        code.raise_unsupported(
            f"The ONNX operator {self.get_spec().title:.80} has no Keras or PyTorch code. "
            "Replace it with other layers, or export the model as ONNX."
        )

    to_torch = to_keras


def _untrace_shape(tensor: TensorSpec) -> Sizes:
    return tuple(map(untrace_size, tensor.shape))


def _describe_operand(operand: TensorSpec | ConstantOperand | None) -> StaticOperand | None:
    if isinstance(operand, TensorSpec):
        shape = _untrace_shape(operand)
        return StaticOperand(operand.dtype, None if shape == UNKNOWN_SHAPE else shape)
    if operand is None:
        return None
    is_short = len(operand.values or ()) <= MAX_INFERRED_VALUE_COUNT
    return StaticOperand(operand.dtype, operand.shape, operand.values if is_short else None)


def _fill_shape(
    inferred: PartialShape | None, declared: Sizes | None, known_symbols: Container[str]
) -> Sizes:
    """Return `inferred`, with the size from `declared` in place of each unknown or empty one."""
    if inferred is None:
        return UNKNOWN_SHAPE if declared is None else declared
    sizes: list[UntracedSize] = []
    for axis, size in enumerate(inferred):
        declared_size = declared[axis] if declared and len(declared) == len(inferred) else None
        # Inference takes two symbolic sizes to be equal, though one may be 1 at run time.
        is_new_symbol = (
            str(declared_size).isidentifier() and str(declared_size) not in known_symbols
        )
        if declared_size and (not size or (is_new_symbol and isinstance(size, SymbolicSize))):
            size = declared_size
        if not size:
            return UNKNOWN_SHAPE
        sizes.append(size)
    return tuple(sizes)


def _lower_operand(
    builder: OnnxBuilder, operand: TensorSpec | ConstantOperand, index: int
) -> OnnxValue:
    if isinstance(operand, TensorSpec):
        return builder.get_exact_input(operand)
    dtype, shape, values = operand
    if values is None:
        return builder.get_weight(get_weight_name(index)).cast(dtype)
    if not any(isinstance(value, SymbolicSize) for value in values):
        return builder.add_constant(values, shape, dtype)
    elements = [builder.get_size(value).unsqueeze([0]) for value in values]
    return builder.add_op("Concat", *elements, axis=0).reshape(shape).cast(dtype)
