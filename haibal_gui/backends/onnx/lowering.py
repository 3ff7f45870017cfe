"""Lower an analyzed diagram to one ONNX program, with subnets inlined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.analysis.weights.tying import find_weight_owner, list_repeats
from haibal_gui.backends.onnx.program import VERBATIM, OnnxProgram
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxValue, Operand, ScanFunction
from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.algebra import SymbolicSize
from haibal_gui.core.sizes.traced import Size
from haibal_gui.core.tensors import Inputs, TensorSpec, WeightSpec
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import Node

# ONNX Runtime has few operators for the narrow types.
_COMPUTE_DTYPES = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32"),
    "uint32": "int64",
}


def get_storage_dtype(dtype: str) -> str:
    """Return the storage dtype for `dtype`. ONNX Runtime cannot exchange bfloat16 with numpy."""
    return "float32" if dtype == "bfloat16" else dtype


class LoweredTensor(TensorSpec, frozen=True, kw_only=True):
    """A tensor type with its ONNX value and mask."""

    value: OnnxValue
    mask: OnnxValue | None = None


def attach_value(
    tensor: TensorSpec, value: OnnxValue, mask: OnnxValue | None = None
) -> LoweredTensor:
    return LoweredTensor(
        tensor.shape, tensor.dtype, tensor.mask_rank, tensor.is_batched, value=value, mask=mask
    )


class EmbeddingLookup(NamedTuple):
    """An embedding lookup: the indices, the table's row count and the layer's path."""

    ids: OnnxValue
    row_count: int
    layer: str


class LoweredModel:
    """The ONNX program of an error-free analysis, with its inputs and outputs."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.program = program = OnnxProgram()
        self.inputs: dict[str, LoweredTensor] = {}
        self.outputs: dict[str, LoweredTensor] = {}
        self.values: dict[NodePath, dict[str, OnnxValue]] = {}  # By output, in flow order.
        self.tensors: list[tuple[NodePath, TensorSpec]] = []
        self.lookups: list[EmbeddingLookup] = []
        top = analysis.top
        for node in top.graph.find_by_type("Input"):
            (tensor,) = top.results[node.name].outputs
            value = OnnxValue(
                program.weak_proxy,
                program.generate_name(node.name),
                get_storage_dtype(tensor.dtype),
            )
            self.inputs[node.name] = attach_value(tensor, value)
        self._measure_inputs()
        with pause_garbage_collection():
            lowered_tensors = self._lower_graph(top, (), self.inputs)
        for node in find_model_outputs(top.graph):
            names = top.results[node.name].config.outputs
            for index, (output, lowered_tensor) in enumerate(
                zip(names, lowered_tensors.get(node.name, ()), strict=True)
            ):
                name = f"{node.name}.{output}" if index else node.name
                while name in self.outputs:
                    name += "_"
                self.outputs[name] = attach_value(
                    lowered_tensor,
                    program.add_identity(lowered_tensor.value, program.generate_name(name)),
                )

    def _measure_inputs(self) -> None:
        sizes = [
            (size, lowered_tensor.value, axis)
            for lowered_tensor in self.inputs.values()
            for axis, size in enumerate(lowered_tensor.shape)
            if isinstance(size, SymbolicSize)
        ]
        for size, value, axis in sorted(sizes, key=lambda item: not item[0].text.isidentifier()):
            self.program.layer = value.name
            self.program.bind_size(size, value, axis)

    def _lower_graph(
        self,
        graph_analysis: GraphAnalysis,
        parent_path: NodePath,
        graph_inputs: Mapping[str, LoweredTensor],
    ) -> dict[str, Sequence[LoweredTensor]]:
        lowered_tensors: dict[str, Sequence[LoweredTensor]] = {}
        for node in graph_analysis.graph.list_in_topological_order():
            path, result = (*parent_path, node.name), graph_analysis.results[node.name]
            if not result.outputs:
                continue
            exposed: dict[str, OnnxValue] = {}
            inputs = _collect_inputs(graph_analysis, node, lowered_tensors)
            if node.name in graph_inputs:
                outputs: Sequence[LoweredTensor] = [graph_inputs[node.name]]
            elif result.subnet_analyses:
                outputs = self._lower_subnet_instance(result, path, inputs)
            else:
                self.program.layer = format_path(path)
                graph = LayerOnnxBuilder(self, path, result.outputs, result.weights, exposed)
                outputs = graph.lower_layer(result.config, inputs)
            lowered_tensors[node.name] = outputs
            self.tensors += [(path, tensor) for tensor in result.outputs]
            named = zip(result.config.outputs, outputs, strict=True)
            self.values[path] = {name: output.value for name, output in named} | exposed
        return lowered_tensors

    def _lower_subnet_instance(
        self, result: NodeResult, path: NodePath, inputs: dict[str, Any]
    ) -> list[LoweredTensor]:
        outputs: list[LoweredTensor] = []
        for step, graph_analysis in list_repeats(result):
            inputs |= zip(result.config.layer_class.ports, outputs, strict=False)
            lowered_tensors = self._lower_graph(graph_analysis, (*path, *step), inputs)
            outputs = [lowered_tensors[name][0] for name in result.config.outputs]
        return outputs


def _collect_inputs(
    graph_analysis: GraphAnalysis,
    node: Node,
    lowered_tensors: Mapping[str, Sequence[LoweredTensor]],
) -> dict[str, Any]:
    ports, inputs = graph_analysis.results[node.name].config.layer_class.ports, dict[str, Any]()
    for port, wires in node.inputs.items():
        connected = [
            lowered_tensors[w.node][graph_analysis.results[w.node].get_output_index(w.output) or 0]
            for w in wires
        ]
        if connected:
            inputs[port] = tuple(connected) if ports[port].is_list else connected[0]
    return inputs


class LayerOnnxBuilder:
    """The `OnnxBuilder` implementation for one layer."""

    def __init__(
        self,
        model: LoweredModel,
        path: NodePath,
        outputs: Sequence[TensorSpec],
        weights: Sequence[WeightSpec],
        exposed: dict[str, OnnxValue],
        prefix: str = "",
    ) -> None:
        self.outputs = outputs
        self._model, self._program = model, model.program
        self._path, self._weights, self._prefix = path, weights, prefix
        self._exposed = exposed
        self._mask: OnnxValue | None = None

    def lower_layer(self, config: LayerConfig, inputs: Inputs) -> list[LoweredTensor]:
        lowered = config.layer_class.to_onnx(config.bind_inputs(inputs), self)
        values = [lowered] if isinstance(lowered, OnnxValue) else lowered
        first = inputs.get(next(iter(config.layer_class.ports), ""))
        lowered_tensors = []
        for tensor, value in zip(self.outputs, values, strict=True):
            mask = self._mask if tensor.mask_rank else None
            if tensor.mask_rank and mask is None:
                source, rank = first[0] if isinstance(first, tuple) else first, tensor.mask_rank
                assert source is not None
                mask = self.get_mask(source, rank)
                if source[: source.mask_rank] != tensor[:rank]:
                    mask = self.add_op("Expand", mask, tensor[:rank])
            lowered_tensors.append(
                attach_value(
                    tensor, value.cast(tensor.dtype).cast(get_storage_dtype(tensor.dtype)), mask
                )
            )
        return lowered_tensors

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> OnnxValue:
        return self._program.add_op(op_type, *operands, **attributes)

    def add_multi_output_op(
        self, count: int, op_type: str, *operands: Operand, **attributes: Any
    ) -> list[OnnxValue]:
        return self._program.add_multi_output_op(count, op_type, *operands, **attributes)

    def add_constant(
        self, values: Sequence[float], shape: Sequence[int], dtype: str = "float32"
    ) -> OnnxValue:
        return self._program.add_constant(values, shape, dtype)

    def get_size(self, size: Size) -> OnnxValue:
        return self._program.get_size(size)

    def add_scan(
        self,
        step: ScanFunction,
        states: Sequence[OnnxValue],
        sequences: Sequence[OnnxValue],
        *,
        backwards: bool,
    ) -> tuple[Sequence[OnnxValue], OnnxValue]:
        return self._program.add_scan(step, states, sequences, backwards=backwards)

    def get_input(self, tensor: TensorSpec, dtype: str = "float32") -> OnnxValue:
        assert isinstance(tensor, LoweredTensor)
        return tensor.value.cast(_COMPUTE_DTYPES.get(dtype, dtype))

    def get_exact_input(self, tensor: TensorSpec) -> OnnxValue:
        assert isinstance(tensor, LoweredTensor)
        return tensor.value.cast(tensor.dtype)

    def add_verbatim_op(
        self, spec: OperatorSpec, operands: Sequence[OnnxValue | None]
    ) -> list[OnnxValue]:
        program = self._program
        outputs = [program.create_value(spec.op_type, tensor.dtype) for tensor in self.outputs]
        inputs = tuple(operand.name if operand else "" for operand in operands)
        program.append_operator(VERBATIM, inputs, outputs, {"spec": spec})
        return outputs

    def bind_sizes(self, shape: Sequence[Size], value: OnnxValue) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, SymbolicSize) and size.text.isidentifier():
                self._program.bind_size(size, value, axis)

    def get_mask(self, tensor: TensorSpec, rank: int) -> OnnxValue | None:
        assert isinstance(tensor, LoweredTensor)
        if tensor.mask is None:
            return None
        mask = tensor.mask.reduce("Max", range(rank, tensor.mask_rank), keep_dims=False)
        return mask.unsqueeze(range(tensor.mask_rank, rank))

    def set_mask(self, mask: OnnxValue) -> None:
        self._mask = mask

    def get_weight(self, name: str) -> OnnxValue:
        name = self._prefix + name
        key, transposed = find_weight_owner(self._model.analysis.top, self._path, name)
        count = next(weight.element_count for weight in self._weights if weight.name == name)
        value = self._program.add_weight(key, count)
        return value.transpose([1, 0]) if transposed else value

    def expose_value(self, name: str, value: OnnxValue) -> None:
        self._exposed[name] = value

    def declare_index_range(self, ids: OnnxValue, rows: int) -> None:
        self._model.lookups.append(EmbeddingLookup(ids, rows, format_path(self._path)))

    def add_assertion(self, condition: OnnxValue, name: str, message: str) -> OnnxValue:
        return self._program.require(condition, name, message)

    def bind_tensor(
        self, tensor: TensorSpec, value: OnnxValue, mask: OnnxValue | None
    ) -> TensorSpec:
        return attach_value(tensor, value, mask if tensor.mask_rank else None)

    def lower_wrapped_layer(
        self, inner: LayerConfig, inputs: Inputs, prefix: str = ""
    ) -> Sequence[TensorSpec]:
        outputs = infer_layer_shapes(inner, inputs).outputs
        prefix = self._prefix + prefix
        graph = LayerOnnxBuilder(
            self._model, self._path, outputs, self._weights, self._exposed, prefix
        )
        return graph.lower_layer(inner, inputs)

    def mark_unsupported(self, reason: str) -> LoweredOutputs:
        return [
            self._program.add_unsupported(reason, get_storage_dtype(tensor.dtype))
            for tensor in self.outputs
        ]
