"""Convert a program to ONNX protobuf messages."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.numpy_helper import from_array

from haibal_gui import __version__
from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.backends.onnx.lowering import LoweredModel
from haibal_gui.backends.onnx.program import (
    BLOCKED,
    CONSTANT,
    VERBATIM,
    WEIGHT,
    OnnxOperator,
    ScanBody,
)
from haibal_gui.core import limits
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.lowering.onnx_builder import OnnxValue
from haibal_gui.core.lowering.onnx_operator import EMPTY_SIZE, OPSET, UNKNOWN_SHAPE
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.traced import Shape, to_json
from haibal_gui.layers.onnx_op.protos import build_node, get_element_type
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.derived_arrays import ArrayExpression
from haibal_gui.weights.store import WeightStore

_IR_VERSION = 9  # onnx's default is newer than ONNX Runtime accepts.
_INLINE_BYTES = 1024
_FOLDABLE_OPERATORS: dict[str, Callable[..., Array]] = {
    "Transpose": lambda array, perm: array.transpose(perm),
    "Reshape": lambda array, shape: array.reshape(shape),
    "Unsqueeze": lambda array, axes: np.expand_dims(array, tuple(axes)),
    "Gather": lambda array, indices, axis: array.take(indices, axis),
    "Cast": lambda array, to: array.astype(to),
}

# Stores a weight outside the ModelProto, and returns its external_data entries.
ExternalDataWriter = Callable[[str, Array], Mapping[str, str]]


class ExecutionPlan:
    """The operators and weights that compute `outputs`. `operation` is named in error messages."""

    def __init__(
        self, model: LoweredModel, outputs: Mapping[OnnxValue, Shape | None], operation: str
    ) -> None:
        self._model, self.outputs = model, outputs
        # `build_proto` records how each weight is computed from its initializer, if it can be.
        self.weight_expressions: dict[WeightKey, ArrayExpression | None] = {}
        self.inputs: dict[OnnxValue, Shape | None] = {
            x.value: x.shape for x in model.inputs.values()
        }
        self.ops = model.program.find_required_operators(outputs)
        if blocked := [op for op in self.ops if op.op_type == BLOCKED]:
            first = blocked[0]
            raise DiagramError(f"Cannot {operation}. {first.layer}: {first.attributes['reason']}")
        weights = [op for op in self.ops if op.op_type == WEIGHT]
        self.weight_bytes = _count_weight_bytes(weights)
        if self.weight_bytes > limits.MAX_ARRAY_BYTES:
            largest = max(weights, key=lambda op: op.attributes["count"])
            raise DiagramError(
                f"Cannot {operation}. Its weights take {format_gibibytes(self.weight_bytes)}, "
                f"and the limit is {format_gibibytes(limits.MAX_ARRAY_BYTES)}. "
                f"Make it smaller, starting at {largest.layer}."
            )

    def split_stages(self, length: int) -> list["ExecutionPlan"]:
        """Split into sequential plans of about `length` operators, each with only its own
        weights.
        """
        program = self._model.program
        partitions, in_loop = [list[OnnxOperator]()], False
        for op in (op for op in self.ops if op.op_type not in (WEIGHT, CONSTANT)):
            if len(partitions[-1]) >= length and not in_loop:
                partitions.append([])
            partitions[-1].append(op)
            in_loop = op.outputs[0].name in program.loop_values or (
                in_loop and op.op_type != "Scan"
            )
        values = {x.name: x for x in (*self.inputs, *(x for op in self.ops for x in op.outputs))}
        shapes = {value.name: shape for value, shape in self.outputs.items()}
        needed_later, stages = set(shapes), []
        for ops in reversed(partitions):
            produced = {value.name: value for op in ops for value in op.outputs}
            needed = {
                n: None
                for op in ops
                for n in op.get_dependencies()
                if n in values and n not in produced
            }
            sources = (program.producers.get(name) for name in needed)
            stored = [op for op in sources if op and op.op_type in (WEIGHT, CONSTANT)]
            for op in stored:
                del needed[op.outputs[0].name]
            stage = copy(self)
            stage.ops, stage.inputs = stored + ops, {values[name]: None for name in needed}
            stage.outputs = {
                x: shapes.get(name) for name, x in produced.items() if name in needed_later
            }
            stage.weight_bytes = _count_weight_bytes(stored)
            needed_later.update(needed)
            stages.append(stage)
        return stages[::-1]

    def build_proto(
        self, store: WeightStore, write_external: ExternalDataWriter, progress: ProgressCallback
    ) -> ModelProto:
        """Build the ModelProto. `write_external` receives all but the smallest weights."""
        opsets = [helper.make_opsetid(*item) for item in self._collect_opsets().items()]
        proto = ModelProto(
            ir_version=max(
                _IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True)
            ),
            opset_import=opsets,
            producer_name="haibal-gui",
            producer_version=__version__,
        )
        graph = proto.graph
        graph.name = "model"
        graph.input.extend(_build_value_info(value, shape) for value, shape in self.inputs.items())
        graph.output.extend(
            _build_value_info(value, shape) for value, shape in self.outputs.items()
        )
        folded = self._add_weights(graph, store, write_external, progress)
        remaining = [op for op in self.ops if op not in folded]
        used = {name for op in remaining for name in op.inputs}
        body: list[NodeProto] = []
        for op in remaining:
            name = op.outputs[0].name
            if op.op_type == CONSTANT:
                if name in used:
                    graph.initializer.append(from_array(_build_constant_array(op), name))
            elif name in self._model.program.loop_values:
                body.append(_build_node(op, ()))
            else:
                graph.node.append(_build_node(op, body))
                if op.op_type == "Scan":
                    body = []
        return proto

    def _collect_opsets(self) -> dict[str, int]:
        """Return the version of each domain. It exceeds `OPSET` only if an OnnxOp requires that."""
        versions = {"": OPSET}
        for spec in (op.attributes["spec"] for op in self.ops if op.op_type == VERBATIM):
            for domain, version in (*spec.imports.items(), (spec.domain, spec.version)):
                versions[domain] = max(version, versions.get(domain, 1))
        return versions

    def _add_weights(
        self,
        graph: GraphProto,
        store: WeightStore,
        write_external: ExternalDataWriter,
        progress: ProgressCallback,
    ) -> set[OnnxOperator]:
        """Add the initializers, constant-folding layout operators. Return the folded operators."""
        producers = self._model.program.producers
        uses = Counter(name for op in self.ops for name in op.get_dependencies())
        uses.update(value.name for value in self.outputs)
        consumers = {name: op for op in self.ops for name in op.inputs}
        folded, bytes_read = set[OnnxOperator](), 0
        for op in (op for op in self.ops if op.op_type == WEIGHT):
            name = op.outputs[0].name
            progress(bytes_read / self.weight_bytes, f"Reading {name}")
            array = store.read_weight(*op.attributes["key"])
            bytes_read += array.nbytes
            folded.add(op)
            inverses: list[list[Any] | None] = []
            while (
                uses[name] == 1
                and name in consumers
                and (consumer := consumers[name]).op_type in _FOLDABLE_OPERATORS
            ):
                others = [producers.get(other) for other in consumer.inputs[1:]]
                constants = [
                    _build_constant_array(x) for x in others if x and x.op_type == CONSTANT
                ]
                # In ONNX a 0 in a new shape copies the input size, unlike in numpy.
                has_zero_size = consumer.op_type == "Reshape" and any(
                    0 in shape for shape in constants
                )
                if len(constants) < len(others) or has_zero_size:
                    break
                inverses.append(_invert_operator(consumer, array.shape, constants))
                array = _FOLDABLE_OPERATORS[consumer.op_type](
                    array, *constants, **consumer.attributes
                )
                folded.add(consumer)
                name = consumer.outputs[0].name
            expression: ArrayExpression | None = name
            for inverse in reversed(inverses):
                expression = expression and inverse and [*inverse, expression]
            self.weight_expressions[op.attributes["key"]] = expression
            _store_tensor(
                graph.initializer.add(), name, np.asarray(array, order="C"), write_external
            )
        return folded


def _invert_operator(
    op: OnnxOperator, input_shape: Sequence[int], constants: Sequence[Array]
) -> list[Any] | None:
    """Return the array operation and arguments that undo the foldable `op`, if there are any."""
    if op.op_type == "Transpose":
        return ["transpose", np.argsort(op.attributes["perm"]).tolist()]
    if op.op_type != "Gather":
        return ["reshape", list(input_shape)]
    axis, indices = op.attributes["axis"], constants[0]
    if indices.ndim != 1 or not np.array_equal(np.sort(indices), np.arange(input_shape[axis])):
        return None
    block_size = int(np.gcd.reduce([len(indices), *np.flatnonzero(np.diff(indices) != 1) + 1]))
    return ["reorder", [axis, *np.argsort(indices[::block_size]).tolist()]]


def _count_weight_bytes(ops: Iterable[OnnxOperator]) -> int:
    return sum(4 * op.attributes["count"] for op in ops if op.op_type == WEIGHT)


def format_gibibytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count < 2**80 else "over a billion GiB"


def _store_tensor(
    tensor: TensorProto, name: str, array: Array, write_external: ExternalDataWriter
) -> None:
    # ONNX Runtime takes only numpy's own dtypes from memory, and ONNX packs 4-bit types.
    if array.nbytes < _INLINE_BYTES or array.dtype.isbuiltin != 1:
        tensor.CopyFrom(from_array(array, name))
        return
    tensor.name, tensor.data_type = name, get_element_type(array.dtype.name)
    tensor.dims.extend(array.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in write_external(name, array).items():
        tensor.external_data.add(key=key, value=value)


def _build_constant_array(op: OnnxOperator) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(op.attributes["values"]).astype(op.outputs[0].dtype)
    return array.reshape(op.attributes["shape"])


def _build_value_info(value: OnnxValue, shape: Shape | None) -> ValueInfoProto:
    sizes = None
    if shape is not None and tuple(shape) != UNKNOWN_SHAPE:
        sizes = [0 if size is EMPTY_SIZE else to_json(size) for size in shape]
    return helper.make_tensor_value_info(value.name, get_element_type(value.dtype), sizes)


def _build_node(op: OnnxOperator, body: Sequence[NodeProto]) -> NodeProto:
    attributes: dict[str, Any] = dict(op.attributes)
    outputs = [value.name for value in op.outputs]
    if op.op_type == VERBATIM:
        return build_node(attributes["spec"], op.inputs, outputs)
    if op.op_type == "Cast":
        attributes["to"] = get_element_type(attributes["to"])
    elif op.op_type == "Scan":
        loop: ScanBody = attributes["body"]
        attributes["body"] = helper.make_graph(
            body, "step", _build_unshaped_infos(loop.inputs), _build_unshaped_infos(loop.outputs)
        )
    return helper.make_node(op.op_type, op.inputs, outputs, outputs[0], **attributes)


def _build_unshaped_infos(values: Iterable[OnnxValue]) -> list[ValueInfoProto]:
    return [_build_value_info(value, None) for value in values]
