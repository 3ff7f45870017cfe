"""Build the operator graph of a model: infer types symbolically, and fold constants."""

import re
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.core.lowering.onnx_operator import OPSET, OperatorSpec
from haibal_gui.core.sizes.algebra import SizeError, UntracedSize, create_symbol, list_symbols
from haibal_gui.core.sizes.parsing import is_symbol_name, parse_size
from haibal_gui.importers.onnx.constant_folding import RESHAPING_OPERATORS, ConstantFolder
from haibal_gui.importers.onnx.graph import MAX_FOLDED_COUNT, Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.opsets import MIN_OPSET, convert_node, is_supported
from haibal_gui.importers.onnx.output_substitutes import find_output_substitutes
from haibal_gui.importers.onnx.scopes import parse_scope
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers.onnx_op import protos
from haibal_gui.layers.onnx_op.inference import InferredType, OperatorError, infer_operator_types
from haibal_gui.layers.onnx_op.shape_rules import (
    BROADCASTING_OPERATORS,
    PartialShape,
    Sizes,
    UnknownOperandError,
    iter_slices,
)
from haibal_gui.serialization.arrays.array_file import ArrayFile, create_corruption_error

_Scope = ChainMap[str, Value]
_UNNAMED_SIZES = ("", "?", "-1", "None", "none", "unk", "unknown", "dynamic")
# The names that tf2onnx and paddle2onnx generate for unnamed sizes.
_GENERATED_SIZE_NAME = re.compile(r"unk__\d+|(p2o\.)?DynamicDimension\.\d+")
# The default symbol of each axis after the batch axis, by rank, for channels-first data.
_AXIS_SYMBOLS = {2: "T", 3: "TC", 4: "CHW", 5: "CDHW"}
_CONSTANT_DTYPES = {"float": "float32", "int": "int64", "string": "object"}


class GraphReader:
    """Converts `model`, which it modifies, to `graph`. `file` has the model's arrays."""

    def __init__(
        self, model: ModelProto, file: ArrayFile, variable_keys: Iterable[str] = ()
    ) -> None:
        self.graph = OperatorGraph(file, variable_keys)
        self._path: Path = file.path
        self._versions = {_normalize_domain(x.domain): x.version for x in model.opset_import}
        self._opset = self._versions.setdefault("", OPSET)
        if not all(is_supported(node, self._opset) for node in model.graph.node):
            raise FileError(
                f"{self._path} uses ONNX opset {self._opset}, and the oldest supported is "
                f"{MIN_OPSET}. Convert it with onnx.version_converter, or export it again."
            )
        self._folder = ConstantFolder(self.graph)
        self._declared_types: dict[str, TypeProto] = {}
        self._named_sizes: dict[str, UntracedSize] = {}
        self._inferred_types: dict[Hashable, list[InferredType]] = {}
        self._node_count = 0
        scope: _Scope = ChainMap()
        self._read_inputs(model.graph, scope)
        substitutes = find_output_substitutes(model.graph)
        outputs = self._read_graph(model.graph, scope)
        for info, value in zip(model.graph.output, outputs, strict=True):
            if substitute := substitutes.get(info.name):
                self.graph.output_cautions[info.name] = substitute.caution
                value = self._find_value(scope, substitute.value_name)
            self.graph.outputs[self._check_name(info.name)], value.is_output = value, True
        self.graph.remove_unused(self.graph.iter_operators())

    def _check_name(self, name: Any) -> str:
        if not isinstance(name, str) or not name:
            raise create_corruption_error(self._path, f"{name!r:.60} is not a valid name")
        return name

    def _read_inputs(self, proto: GraphProto, scope: _Scope) -> None:
        initializer_names = {tensor.name for tensor in proto.initializer}
        infos = [info for info in proto.input if info.name not in initializer_names]
        for info in infos:
            for dim in info.type.tensor_type.shape.dim:
                is_generated = _GENERATED_SIZE_NAME.fullmatch(str(dim.dim_param))
                if not is_generated and dim.dim_param not in (*_UNNAMED_SIZES, *self._named_sizes):
                    self._named_sizes[dim.dim_param] = self._create_named_size(dim.dim_param)
        for info in infos:
            dtype, shape = self._decode_declared_type(info.type)
            symbols, dims = _list_axis_symbols(shape or ()), info.type.tensor_type.shape.dim
            sizes = [
                self._create_unnamed_size(dims[axis].dim_param, symbols[axis])
                if size is None
                else size
                for axis, size in enumerate(shape or ())
            ]
            name = self._check_name(info.name)
            if name in scope:
                raise create_corruption_error(self._path, f"it has two inputs named {name!r:.60}")
            value = Value(name, dtype or protos.OPAQUE_DTYPE, None if shape is None else (*sizes,))
            self.graph.inputs.append(value)
            scope[name] = value
            if value.element_count == 0 and dtype:
                scope[name] = Value(name, dtype, value.shape, np.zeros(value.shape, dtype))  # type: ignore[arg-type]

    def _create_unnamed_size(self, dim_param: str, symbol: str) -> UntracedSize:
        """Return a size named after `symbol`. Axes with the same generated `dim_param` share it."""
        if dim_param in self._named_sizes:
            return self._named_sizes[dim_param]
        size = create_symbol(self.graph.symbol_names.generate_name(symbol))
        if dim_param not in _UNNAMED_SIZES:
            self._named_sizes[dim_param] = size
        return size

    def _create_named_size(self, text: Any) -> UntracedSize:
        """Return the size for a `dim_param`, which may be an expression or any other text."""
        with suppress(SizeError):
            size = parse_size(text, {})
            # A hyphen is more often part of a name than a subtraction.
            if not isinstance(size, int) and not re.search(r"[^\W\d]-[^\W\d]", text):
                for name in list_symbols([size]):
                    if name not in self.graph.symbol_names:
                        self.graph.symbol_names.generate_name(name)
                return size
        name = re.sub(r"\W+", "_", str(text), flags=re.ASCII).strip("_")[:60]
        name = name if is_symbol_name(name) else f"size_{name}"
        return create_symbol(self.graph.symbol_names.generate_name(name))

    def _decode_declared_type(self, type_proto: TypeProto) -> InferredType:
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else self._named_sizes.get(dim.dim_param)
            for dim in type_proto.tensor_type.shape.dim
        ]
        has_shape = type_proto.tensor_type.HasField("shape")
        return InferredType(protos.decode_dtype(type_proto), shape if has_shape else None)

    def _read_graph(self, proto: GraphProto, scope: _Scope) -> list[Value]:
        """Add the operators of `proto`, and return its outputs."""
        self._declared_types |= {x.name: x.type for x in (*proto.value_info, *proto.output)}
        for tensor in proto.initializer:
            scope[tensor.name] = self._read_tensor(tensor.name, tensor)

        def describe_value(name: str) -> tuple[str | None, int | None, list[Any] | None]:
            value = scope.get(name)
            is_short = value and (value.element_count or 0) <= limits.MAX_RANK
            elements = value.elements if value and is_short and not value.is_symbolic else None
            return (value.dtype, value.rank, elements) if value else (None, None, None)

        for source_node in _sort_nodes(proto.node):
            self._node_count += 1
            if self._node_count > limits.MAX_NODE_COUNT:
                raise FileError(
                    f"{self._path} has more than the limit of {limits.MAX_NODE_COUNT:,} operators."
                )
            for node in convert_node(source_node, self._opset, describe_value):
                outputs = self._read_node(node, scope)
                scope.update(zip(node.output, outputs, strict=False))
        return [self._find_value(scope, info.name) for info in proto.output]

    def _find_value(self, scope: _Scope, name: str) -> Value:
        if name not in scope:
            raise create_corruption_error(self._path, f"nothing computes the value {name!r:.80}")
        return scope[name]

    def _read_tensor(self, name: str, tensor: TensorProto) -> Value:
        key, file = tensor.doc_string, self.graph.file
        if key not in file.entries:  # Opset conversion created it.
            array = numpy_helper.to_array(tensor)
            return Value(name, array.dtype.name, array.shape, array)
        shape, dtype = file.entries[key]
        value = Value(name, dtype, shape)
        is_variable = value.element_count and key in self.graph.variable_keys
        is_foldable = (value.element_count or 0) <= MAX_FOLDED_COUNT and not is_variable
        if is_foldable or dtype == "object":
            value.array = file.read_array(key)
        if value.element_count and dtype != "object":
            value.stored = StoredArray(key, shape)
        return value

    def _read_node(self, node: NodeProto, scope: _Scope) -> list[Value]:
        inputs = [self._find_value(scope, name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        output_names = list(node.output)
        while len(output_names) > 1 and not output_names[-1]:
            output_names.pop()
        if not output_names:
            return []
        op_type, domain = self._check_name(node.op_type), _normalize_domain(node.domain)
        if (domain, op_type) == ("", "Constant") and (value := self._read_constant(node)):
            return [value]
        if (
            (domain, op_type) == ("", "If")
            and inputs
            and inputs[0]
            and inputs[0].scalar is not None
        ):
            branch_name = "then_branch" if inputs[0].scalar else "else_branch"
            branch = helper.get_node_attr_value(node, branch_name)
            return self._read_graph(branch, scope.new_child())
        captures = self._prepare_subgraphs(node, scope)
        spec = OperatorSpec(
            op_type,
            {self._check_name(x.name): protos.decode_attribute(x) for x in node.attribute},
            len(output_names),
            domain and self._check_name(domain),
            self._select_version(node, domain),
            tuple(captures),
            self._collect_imports(node),
        )
        operator = Operator(
            spec, [*inputs, *captures.values()], [], parse_scope(node), self._node_count
        )
        operator.outputs = self._infer_outputs(operator, output_names)
        if not operator.is_rejected and _is_identity(operator):
            return [*filter(None, inputs[:1])]
        if operator.is_rejected or not self._folder.fold_operator(operator):
            self.graph.add_operator(operator)
        return operator.outputs

    def _read_constant(self, node: NodeProto) -> Value | None:
        """Return the value of a Constant operator, or None if it is sparse."""
        (attribute,), name = node.attribute, node.output[0]
        if attribute.HasField("t"):
            return self._read_tensor(name, attribute.t)
        dtype = _CONSTANT_DTYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
        if dtype is None:
            return None
        array = np.array(helper.get_attribute_value(attribute), dtype)
        return Value(name, dtype, array.shape, array)

    def _select_version(self, node: NodeProto, domain: str) -> int:
        """Return the oldest version, from `OPSET` on, in which `node` has its meaning."""
        version = self._versions.get(domain, 1)
        if domain or version <= OPSET:
            return version if domain else OPSET
        schema = protos.find_schema(node.op_type, version, domain)
        has_subgraphs = any(protos.iter_subgraphs(node))
        return max(OPSET, schema.since_version) if schema and not has_subgraphs else version

    def _collect_imports(self, node: NodeProto) -> dict[str, int]:
        domains = {inner.domain for graph in protos.iter_subgraphs(node) for inner in graph.node}
        return {name: self._versions[name] for name in sorted(domains & {*self._versions} - {""})}

    def _prepare_subgraphs(self, node: NodeProto, scope: _Scope) -> dict[str, Value]:
        """Convert the subgraphs of `node`, and return the outer values that they use.

        Their large tensors become outer values too, so that the data stays in the file.
        """
        captures: dict[str, Value] = {}
        for graph in protos.iter_subgraphs(node):
            nodes = [
                helper.make_node("Constant", [], [tensor.name], value=tensor)
                for tensor in graph.initializer
            ]
            for inner in graph.node:
                nodes += convert_node(inner, self._opset, lambda _: (None, None, None))
            for index, inner in enumerate(nodes):
                inner.domain = _normalize_domain(inner.domain)
                for field in ("name", "doc_string", "metadata_props"):
                    inner.ClearField(field)
                if inner.op_type == "Constant" and (tensor := inner.attribute[0].t).external_data:
                    name = f"stored {tensor.doc_string}"
                    captures[name] = self._read_tensor(name, tensor)
                    nodes[index] = helper.make_node("Identity", [name], inner.output)
            converted = GraphProto(name="body", node=nodes, input=graph.input, output=graph.output)
            graph.CopyFrom(converted)
        free_names = (name for name in _iter_free_names(node) if name not in captures)
        return captures | {self._check_name(x): self._find_value(scope, x) for x in free_names}

    def _infer_outputs(self, operator: Operator, names: list[str]) -> list[Value]:
        operands = operator.describe_operands()
        signature = (repr(operator.spec), *operands)  # Repeated blocks repeat it.
        try:
            types = self._inferred_types.get(signature) or infer_operator_types(
                operator.spec, operands
            )
            self._inferred_types[signature] = types
        except OperatorError:  # ONNX Runtime accepts some operators that ONNX rejects.
            operator.is_rejected = True
            types = infer_operator_types(operator.spec, operands, use_schema=False)
        spec, first = operator.spec, operator.get_input(0)
        is_standard = protos.find_schema(spec.op_type, spec.version, spec.domain) is not None
        outputs = []
        for name, (dtype, shape) in zip(names, types, strict=True):
            if shape is None or dtype is None:
                declared = self._decode_declared_type(self._declared_types.get(name, TypeProto()))
                dtype = dtype or declared.dtype
                if shape is None and declared.shape is not None:
                    # Exporters declare the sizes of their example, so those are a last resort.
                    shape = [None] * len(declared.shape) if is_standard else declared.shape
            sizes: Sizes | None = None
            if shape is not None and len(shape) <= limits.MAX_RANK:
                sizes = tuple(
                    self.graph.create_runtime_size(operator)
                    if size is None or self._is_assumed(operator, size, axis - len(shape))
                    else size
                    for axis, size in enumerate(shape)
                )
            outputs.append(Value(name, dtype or (first.dtype if first else "float32"), sizes))
        return outputs

    def _is_assumed(self, operator: Operator, size: UntracedSize, axis: int) -> bool:
        """Return whether the inferred `size` holds only for some values of a data-dependent size.

        `axis` is negative.
        """
        if not self.graph.runtime_symbols:
            return False
        shapes = [value.shape or () for value in operator.inputs if value]
        if operator.is_onnx("Slice"):
            is_data_dependent = len(shapes[0]) >= -axis and self.graph.list_runtime_symbols(
                shapes[0][axis]
            )
            return bool(is_data_dependent) and not self.graph.list_runtime_symbols(size)
        if operator.is_onnx("Expand"):
            shapes[1:] = [(*(value.elements or ()),) for value in operator.inputs[1:] if value]
        elif not operator.is_onnx(*BROADCASTING_OPERATORS) and not (
            operator.is_onnx("MatMul") and axis < -2
        ):
            return False
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        # Either of two different sizes may be 1.
        return (
            not isinstance(size, int)
            and len(sizes) > 1
            and bool(self.graph.list_runtime_symbols(*sizes))
        )


def _list_axis_symbols(shape: PartialShape) -> list[str]:
    """Return the default symbol of each axis of an input with `shape`."""
    symbols = _AXIS_SYMBOLS.get(len(shape), "N" * len(shape))
    is_channels_last = len(shape) > 3 and shape[1] is None and isinstance(shape[-1], int)
    return ["batch", *(symbols[1:] + symbols[0] if is_channels_last else symbols)]


def _normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _iter_free_names(node: NodeProto) -> Iterator[str]:
    """Yield the names that the subgraphs of `node` use and do not define."""
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        defined = {"", *[value.name for value in (*graph.input, *graph.initializer)]}
        defined.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in (*inner.input, *_iter_free_names(inner))]
        yield from (x for x in (*used, *[value.name for value in graph.output]) if x not in defined)


def _sort_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` with producers first. ONNX requires that order, but ONNX Runtime does not."""
    pending = list(nodes)[::-1]
    producers = {name: node for node in pending for name in node.output if name}
    visited, emitted = set[int](), set[int]()
    while pending:
        node = pending[-1]
        if id(node) not in visited:
            visited.add(id(node))
            used = (producers.get(name) for name in (*node.input, *_iter_free_names(node)))
            pending += [producer for producer in used if producer and id(producer) not in visited]
        elif id(pending.pop()) not in emitted:
            emitted.add(id(node))
            yield node


def _is_identity(operator: Operator) -> bool:
    """Return whether the only output of `operator` is its first input, at inference."""
    x, output = operator.get_input(0), operator.output
    if x is None or len(operator.outputs) > 1 or x.dtype != output.dtype:
        return False
    if operator.is_onnx("Dropout"):
        training_mode = operator.get_input(2)
        return training_mode is None or training_mode.scalar is False
    if operator.is_onnx(*RESHAPING_OPERATORS, "Expand", "Tile"):
        return x.shape is not None and x.shape == output.shape
    if operator.is_onnx("Slice"):
        with suppress(UnknownOperandError, IndexError, ValueError, TypeError):
            slices = iter_slices(operator.create_rule_context())
            return all(bounds == [None, None, 1] for _, *bounds in slices)
    is_unary = len(operator.inputs) == 1 and operator.is_onnx("Concat", "Sum", "Min", "Max", "Mean")
    # The dtype of a value of unknown rank may be only a guess.
    is_redundant_cast = operator.is_onnx("Cast", "CastLike") and x.shape is not None
    return is_unary or is_redundant_cast or operator.is_onnx("Identity")
