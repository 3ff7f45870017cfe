"""Output types of one ONNX operator, from ONNX's own inference and the symbolic rules."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto, checker, helper, numpy_helper, shape_inference

from haibal_gui.core.lowering.onnx_operator import OPSET, OperatorSpec
from haibal_gui.core.sizes.algebra import SymbolicSize, UntracedSize
from haibal_gui.layers.onnx_op import protos
from haibal_gui.layers.onnx_op.shape_rules import PartialShape, StaticOperand, apply_shape_rule


class InferredType(NamedTuple):
    """The type of one output. None means that inference does not determine it."""

    dtype: str | None = None
    shape: PartialShape | None = None


class OperatorError(ValueError):
    """ONNX rejects an operator with the given operands."""


def infer_operator_types(
    spec: OperatorSpec, operands: Sequence[StaticOperand | None], *, use_schema: bool = True
) -> list[InferredType]:
    """Return the type of each output, or raise OperatorError.

    Without `use_schema`, only the symbolic rules apply, and no dtype is inferred.
    """
    types = _run_onnx_inference(spec, operands) if use_schema else []
    types = types or [InferredType()] * spec.output_count
    for index, shape in enumerate(apply_shape_rule(spec, operands)[: spec.output_count]):
        if all(isinstance(size, int | SymbolicSize | None) for size in shape):
            pairs = zip_longest(shape, (types[index].shape or ())[: len(shape)])
            merged_shape = [other if size is None else size for size, other in pairs]
            types[index] = types[index]._replace(shape=merged_shape)
    return types


def _run_onnx_inference(
    spec: OperatorSpec, operands: Sequence[StaticOperand | None]
) -> list[InferredType]:
    schema = protos.find_schema(spec.op_type, spec.version, spec.domain)
    if schema is None or schema.deprecated:
        return []
    # The names cannot collide with those that a subgraph declares, or that ONNX generates.
    size_names: dict[UntracedSize, str] = {}
    names = [f"#{index}" if operand else "" for index, operand in enumerate(operands)]
    output_names = [f"#output{index}" for index in range(spec.output_count)]
    input_types: dict[str, TypeProto] = {}
    input_data: dict[str, TensorProto] = {}
    versions = {"": OPSET, **spec.imports, spec.domain: spec.version}
    try:
        for name, operand in zip(names, operands, strict=True):
            if operand is None:
                continue
            shape: Any = operand.shape and [
                size if isinstance(size, int) else size_names.setdefault(size, f"#{size}")
                for size in operand.shape
            ]
            input_types[name] = protos.encode_type(operand.dtype, shape)
            values = operand.values
            if values is not None and not any(isinstance(x, SymbolicSize) for x in values):
                array = np.array(values, operand.dtype).reshape(shape)
                input_data[name] = numpy_helper.from_array(array)
        node = protos.build_node(spec, names, output_names)
        opsets = [helper.make_opsetid(*item) for item in versions.items()]
        types = shape_inference.infer_node_outputs(
            schema, node, input_types, input_data, opset_imports=opsets
        )
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        if spec.captures:
            return []  # A branch that is not taken need not be valid for these operands.
        raise OperatorError(_shorten_message(error)) from error
    except (ValueError, TypeError, OverflowError, RuntimeError, IndexError) as error:
        raise OperatorError(_shorten_message(error)) from error
    sizes = {name: size for size, name in size_names.items()}
    return [_decode_type(types.get(name, TypeProto()), sizes) for name in output_names]


def _shorten_message(error: Exception) -> str:
    return " ".join(str(error).split()).rpartition("InferenceError] ")[2][:200].rstrip(".") + "."


def _decode_type(type_proto: TypeProto, sizes: dict[str, UntracedSize]) -> InferredType:
    dtype = protos.decode_dtype(type_proto)
    if not type_proto.tensor_type.HasField("shape"):
        return InferredType(dtype)
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else sizes.get(dim.dim_param)
        for dim in type_proto.tensor_type.shape.dim
    ]
    return InferredType(dtype, shape)
