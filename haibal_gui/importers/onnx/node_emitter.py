"""Write an operator graph as the nodes and weight bindings of a flat diagram."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from haibal_gui.core.lowering.onnx_operator import EMPTY_SIZE, OPSET, UNKNOWN_SHAPE
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.onnx.constants import describe_constant
from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.rewriting import to_json_value
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers.onnx_op.layer import get_weight_name
from haibal_gui.layers.onnx_op.params import WIRE
from haibal_gui.model.naming import to_snake_case
from haibal_gui.model.nodes import Wire

_PARAMETER_KEY = re.compile(r"([\w.]+)\.(weight|bias|running_mean|gamma)", re.ASCII)


class NodeEmitter:
    """Adds the nodes of `graph`, whose layers have no constant inputs, to `builder`."""

    def __init__(self, graph: OperatorGraph, builder: DiagramBuilder) -> None:
        self.scope_paths: dict[str, tuple[str, ...]] = {}
        self.source_names: dict[Wire, str] = {}  # The source file's name for each output.
        self._graph, self._builder = graph, builder
        self._wires: dict[Value, Wire] = {}
        self._weight_owners: dict[str, str] = {}
        builder.reserve_node_names(None, [*(value.name for value in graph.inputs), *graph.outputs])
        for value in graph.inputs:
            self._add_input(value)
        operators = list(graph.iter_operators())
        for operator, name in zip(operators, _choose_names(operators), strict=True):
            self._add_operator(operator, builder.generate_node_name(None, name))
        for name, value in graph.outputs.items():
            is_taken = name in builder.nodes[None]
            node_name = builder.generate_node_name(None, name) if is_taken else name
            params = _describe_unsupported_dtype(value)
            if name in graph.output_cautions:
                params["caution"] = graph.output_cautions[name]
            builder.add_node(None, node_name, "Output", params, {"input": (self._wires[value],)})
            self.source_names[Wire(node_name)] = name

    def _add_input(self, value: Value) -> None:
        shape = UNKNOWN_SHAPE if value.shape is None else [x or EMPTY_SIZE for x in value.shape]
        params = {"shape": to_json_value(shape)} | _describe_unsupported_dtype(value)
        if value.dtype in DTYPE_BYTES.keys() - {"float32"}:
            params["dtype"] = value.dtype
        if value.shape is None:
            params["caution"] = "The file does not give this input's shape. Set shape."
        self._builder.add_node(None, value.name, "Input", params, {})
        self._wires[value] = Wire(value.name)

    def _add_operator(self, operator: Operator, name: str) -> None:
        wires = [self._wires[x] for x in operator.inputs if x and not x.is_constant]
        if layer := operator.layer:
            type_name, params, weights = operator.op_type, dict(operator.attributes), layer.weights
            ports, output_names = layer.ports, layer.output_names
        else:
            type_name, (params, weights) = "OnnxOp", self._describe_operator(operator)
            ports = ("inputs",) * len(wires)
            output_names = tuple(f"output_{index}" for index in range(len(operator.outputs)))
        inputs: dict[str, tuple[Wire, ...]] = {}
        for port, wire in zip(ports, wires, strict=True):
            inputs[port] = (*inputs.get(port, ()), wire)
        owner, own_weights = self._find_weight_owner(name, type_name, weights)
        self._builder.add_node(None, name, type_name, params, inputs, tied_to=owner)
        if own_weights:
            arrays = {key: array.expression for key, array in own_weights.items()}
            self._builder.bind_weights((name,), f"{name}.", "keras", arrays)
        self.scope_paths[name] = operator.scope
        for index, value in enumerate(operator.outputs):
            self._wires[value] = wire = Wire(name, output_names[index] if index else None)
            self.source_names[wire] = value.name

    def _find_weight_owner(
        self, name: str, type_name: str, weights: Mapping[str, StoredArray]
    ) -> tuple[str | None, Mapping[str, StoredArray]]:
        """Return the earlier node whose stored matrices this one uses, and its untied weights."""
        if type_name == "Dense":
            table = {"embeddings": weights["kernel"].transpose()}
            if owner := self._weight_owners.get(repr(("Embedding", table))):
                return owner, {key: array for key, array in weights.items() if key != "kernel"}
        # Exporters merge equal vectors, such as untrained biases, so those prove no sharing.
        has_matrix = any(x.keys and sum(n > 1 for n in x.shape) > 1 for x in weights.values())
        is_variable = any(self._graph.variable_keys.intersection(x.keys) for x in weights.values())
        if (has_matrix or is_variable) and type_name not in ("OnnxOp", "Constant"):
            owner = self._weight_owners.setdefault(repr((type_name, weights)), name)
            if owner != name:
                return owner, {}
        return None, weights

    def _describe_operator(
        self, operator: Operator
    ) -> tuple[dict[str, Any], dict[str, StoredArray]]:
        """Return the parameters and the weights of the OnnxOp for `operator`."""
        spec, operands, weights = operator.spec, list[Any](), {}
        for index, value in enumerate(operator.inputs):
            if value is None or not value.is_constant:
                operands.append(value and WIRE)
                continue
            operand, weight = describe_constant(self._graph, value)
            operands.append(operand)
            if weight:
                weights[get_weight_name(index)] = weight
        params = {
            "op_type": spec.op_type,
            "attributes": dict(spec.attributes),
            "domain": spec.domain,
            "version": (spec.domain or spec.version != OPSET) and spec.version,
            "operands": any(operand != WIRE for operand in operands) and operands,
            "outputs": [*map(self._describe_output, operator.outputs)],
            "captures": list(spec.captures),
            "imports": dict(spec.imports),
        }
        params = {key: value for key, value in params.items() if value}
        return params | ({"strict": False} if operator.is_rejected else {}), weights

    def _describe_output(self, value: Value) -> dict[str, Any]:
        if value.dtype not in DTYPE_BYTES:
            return {}
        if value.shape is None:
            return {"dtype": value.dtype}
        # A diagram has no empty axes.
        shape = [size or self._graph.create_runtime_size() for size in value.shape]
        return {"dtype": value.dtype, "shape": to_json_value(shape)}


def _describe_unsupported_dtype(value: Value) -> dict[str, Any]:
    if value.dtype in DTYPE_BYTES:
        return {}
    type_name = {"object": "string", "opaque": "map"}.get(value.dtype, value.dtype)
    return {"unsupported": f"Its ONNX type is {type_name}, and a diagram has only numeric tensors."}


def _find_common_prefix(paths: Sequence[Sequence[str]]) -> tuple[str, ...]:
    columns = zip(*paths, strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))


def assign_scopes(graph: OperatorGraph) -> None:
    """Complete the scopes from the names of weights, and remove the root that all have."""
    operators = list(graph.iter_operators())
    for operator in operators:
        weights = operator.layer.weights.values() if operator.layer and not operator.scope else ()
        matches = [_PARAMETER_KEY.fullmatch(key) for array in weights for key in array.keys]
        if modules := [match[1].split(".") for match in matches if match]:
            operator.scope = _find_common_prefix(modules)
    parents = [operator.scope[:-1] for operator in operators if len(operator.scope) > 1]
    root = _find_common_prefix(parents)
    # A numbered container, such as ("layers", "0"), keeps its name.
    while root and any("".join(x.scope[len(root) :][:1]).isdecimal() for x in operators):
        root = root[:-1]
    for operator in operators:
        if operator.scope[: len(root)] == root:
            operator.scope = operator.scope[len(root) :]


def _choose_names(operators: list[Operator]) -> list[str]:
    """Name a layer after its module if it is the only one there, or the only one with weights."""

    def has_weights(operator: Operator) -> bool:
        return bool(operator.layer and operator.layer.weights and operator.inputs)

    counts = Counter(x.scope[:length] for x in operators for length in range(len(x.scope) + 1))
    weighted_counts = Counter(operator.scope for operator in operators if has_weights(operator))
    names = []
    for operator in operators:
        scope, params = operator.scope, operator.attributes if operator.layer else {}
        is_module = counts[scope] == 1 or (has_weights(operator) and weighted_counts[scope] == 1)
        if scope and is_module:
            prefix = ["layer"] if scope[0].isdecimal() else []
            names.append("_".join([*prefix, *scope]))
        elif operator.is_layer("Activation", "Arithmetic", "Math", "Reduce"):
            names.append(params.get("activation") or params.get("operation") or params["function"])
        else:
            names.append(to_snake_case(operator.op_type))
    return names
