"""The framework-independent part of emitting one graph as a function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Protocol

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.codegen.python.constant_names import (
    ConstantNamer,
    is_nameable,
    name_size_by_formula,
)
from haibal_gui.codegen.python.dataflow import TEMPORARY_NAMES, Dataflow, NodeOutput
from haibal_gui.codegen.python.identifiers import IdentifierGenerator, to_identifier, to_snake_case
from haibal_gui.codegen.python.size_sources import SizeSource, find_size_source
from haibal_gui.codegen.python.statements import (
    ForLoop,
    Statement,
    build_bare_tuple,
    eliminate_dead_code,
)
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.lowering.code_builder import EmitResult
from haibal_gui.core.lowering.named_values import NamedSize
from haibal_gui.core.lowering.source_expr import RUNTIME_SIZE, Name, SourceExpr, collect_names
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.algebra import create_symbol
from haibal_gui.core.sizes.parsing import is_symbol_name
from haibal_gui.core.sizes.traced import get_formula
from haibal_gui.core.tensors import Permutation, TensorSpec
from haibal_gui.core.text_format import format_list
from haibal_gui.model.nodes import DiagramMetadata, Node, replace

# A tensor's memory layout in PyTorch code: False for the diagram's axis order, True for
# channels-first, or the permutation of features that were flattened channels-first.
TensorLayout = bool | Permutation
SourceLine = tuple[str, Sequence[str]]  # A source line, and the nodes that it implements.


@dataclass(slots=True)
class TensorVariable:
    """A tensor in generated code: its variable, type, mask and memory layout."""

    name: SourceExpr
    tensor: TensorSpec  # In the diagram's axis order, with named sizes.
    mask: SourceExpr | None = None
    layout: TensorLayout = False


class ScriptContext(Protocol):
    """The state that the emitters of one script share."""

    metadata: DiagramMetadata
    namer: IdentifierGenerator
    constants: dict[str, str]
    notes: dict[str, dict[str, None]]


class Emitter:
    """Generates the statements of one graph. It is the `CodeBuilder` that each layer receives."""

    target: ClassVar[str]
    title: ClassVar[str]
    imports: ClassVar[Sequence[Mapping[str, str]]]  # Per section, keyed by imported name.
    required_imports: ClassVar[tuple[str, ...]]
    reserved_names: ClassVar[frozenset[str]]
    weight_loader: ClassVar[str]  # The function that reads the weights.
    weights_extension: ClassVar[str]
    uses_weight_order: ClassVar[bool] = False  # Whether the code depends on `WeightOrder`.

    def __init__(
        self,
        program: ScriptContext,
        graph_analysis: GraphAnalysis,
        path: NodePath,
        layouts: Sequence[TensorLayout],
    ) -> None:
        self.program, self.graph_analysis, self.path = program, graph_analysis, path
        self.dataflow = Dataflow(graph_analysis)
        self.namer = IdentifierGenerator(program.namer)
        self.name = ""  # The function or class name, assigned after emission.
        self.statements: list[Statement] = []
        self.values: dict[NodeOutput, TensorVariable] = {}
        self.results: list[TensorVariable] = []
        self.subnet_emitters: dict[
            str, list[Emitter]
        ] = {}  # Per subnet instance, one emitter per repeat.
        self.converted_variables: set[SourceExpr] = (
            set()
        )  # Variables that needed a layout conversion.
        # The function's parameters: a subnet's own, or the size of an axis on a port.
        self.parameter_sources: dict[str, str | tuple[str, int]] = {}
        self.used_names: set[str] = set()
        self.output_mask: SourceExpr | None = None  # The output mask set by the current layer.
        self.output_layout: TensorLayout = False
        # The parameters through which a subnet receives the model's symbolic sizes, by symbol.
        self.size_parameters: dict[str, SourceExpr] = {}
        self._sizes: dict[str, SourceExpr] = {}
        self._assign_names()
        for node, layout in zip(self.dataflow.inputs, layouts, strict=True):
            self.values[NodeOutput(node.name, 0)] = self._create_input_variable(node, layout)
        self.inputs = list(self.values.values())

    def emit_graph(self) -> None:
        """Generate the statements of all live nodes, and eliminate dead code."""
        for node in self.dataflow.scheduled_nodes:
            self.node, self.result = node, self.graph_analysis.results[node.name]
            self.node_inputs = {
                port: [self.values[self.dataflow.resolve_wire(wire)] for wire in wires]
                for port, wires in node.inputs.items()
            }
            self.config = self.constant_namer.name_config(self.result.config)
            if self.result.subnet_analyses:
                self.emit_subnet_instance()
            else:
                self._emit_layer()
        self.results = [self.values[source] for source in self.dataflow.outputs]
        output_nodes = [node.name for node in self.dataflow.output_nodes if node.type == "Output"]
        self.statements.append(
            Statement([], self.build_return_value(), output_nodes, is_return=True)
        )
        self.statements = eliminate_dead_code(self.statements)
        if len(self.statements) > 1 and self.statements[-1].value.text in TEMPORARY_NAMES:
            previous, last = self.statements[-2:]
            if not previous.loop and [last.value] == previous.targets:
                previous.targets, previous.is_return = [], True
                previous.nodes += self.statements.pop().nodes
        self.used_names = {
            name for s in self.get_all_statements() for name in s.collect_read_names()
        }

    # The CodeBuilder interface.

    def get_input(
        self, port: str = "input", slot: int = 0, *, dtype: str | None = "float32"
    ) -> SourceExpr:
        value = self.get_input_variable(port, slot)
        return self.cast_if_needed(self.convert_layout(value, layout=False), value, dtype)

    def get_mask(self, port: str = "input", slot: int = 0) -> SourceExpr | None:
        return self.get_input_variable(port, slot).mask

    def set_mask(self, mask: SourceExpr) -> SourceExpr:
        self.output_mask = self.assign_variable("mask", mask)
        return self.output_mask

    def assign_variable(self, name: str, value: SourceExpr) -> SourceExpr:
        return value if isinstance(value, Name) else self.unpack_values(value, name)[0]

    def unpack_values(self, value: SourceExpr, *names: str) -> list[SourceExpr]:
        variables: list[SourceExpr] = [Name(self.namer.generate_identifier(name)) for name in names]
        self.emit_statement(variables, value)
        return variables

    def add_note(self, message: str) -> None:
        self.program.notes.setdefault(message, {})[self.node.name] = None

    def raise_unsupported(self, reason: str) -> NoReturn:
        location = format_path((*self.path, self.node.name))
        raise DiagramError(f"Cannot write {self.title} code. {location}: {reason}")

    # Framework-specific hooks.

    def lower_layer(self, layer: Any) -> EmitResult:
        raise NotImplementedError

    def cast_tensor(self, tensor: SourceExpr, dtype: str) -> SourceExpr:
        raise NotImplementedError

    def call_function(self, name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        raise NotImplementedError

    def convert_layout(self, value: TensorVariable, layout: TensorLayout) -> SourceExpr:
        """Return an expression that converts `value` to `layout`."""
        return value.name

    def read_size(self, name: str) -> SourceExpr:
        """Return an expression for the symbolic size `name`, valid in the whole function."""
        raise NotImplementedError

    def get_size_argument(self, name: str) -> SourceExpr:
        """Return the argument for a subnet's size parameter `name`."""
        raise NotImplementedError

    def declare_repeats(
        self, arguments: Sequence[tuple[Emitter, dict[str, Any]]], count: object
    ) -> None:
        """Declare the repeats of a subnet instance, given each one's emitter and arguments."""

    def build_subnet_call(
        self,
        inner: Emitter,
        tensors: Sequence[SourceExpr],
        settings: Mapping[str, Any],
        span: range,
    ) -> tuple[ForLoop | None, SourceExpr]:
        """Return the loop, if any, and the call for the repeats in `span`."""
        raise NotImplementedError

    def build_weight_key(self, steps: Sequence[str]) -> str:
        """Return the prefix of the saved weight keys of the layer at `steps`."""
        raise NotImplementedError

    def get_path_component(self, node: str) -> str:
        """Return the path component that `node` contributes to weight keys."""
        return self.names[node]

    @staticmethod
    def format_definition_name(name: str) -> str:
        raise NotImplementedError

    def emit_subnet_instance(self) -> None:
        raise NotImplementedError

    def iter_definition_lines(self) -> Iterable[SourceLine]:
        """Return the lines of the subnet's definition."""
        raise NotImplementedError

    def iter_main_lines(self, loads_weights: bool) -> Iterable[SourceLine]:
        """Return the lines of the top-level definition, which ends with `build_model`."""
        raise NotImplementedError

    def get_all_statements(self) -> list[Statement]:
        return self.statements

    def build_return_value(self) -> SourceExpr:
        masks = [self.results[index].mask for index in self.get_returned_mask_indices()]
        return build_bare_tuple([*[value.name for value in self.results], *masks])

    # Shared helpers.

    def get_description(self) -> str:
        metadata = self.program.metadata
        if self.graph_analysis.graph_id is not None:
            return metadata.subnets[self.graph_analysis.graph_id].description
        return text if isinstance(text := metadata.extra.get("description"), str) else ""

    def get_define_weights_names(self) -> list[str]:
        return [node.name for node in self.graph_analysis.graph.find_by_type("DefineWeights")]

    def get_input_variable(self, port: str, slot: int = 0) -> TensorVariable:
        return (
            self.node_inputs.get(port)
            or self.node_inputs[self.config.layer_class.ports[port].fallback]
        )[slot]

    def cast_if_needed(
        self, tensor: SourceExpr, value: TensorVariable, dtype: str | None
    ) -> SourceExpr:
        return (
            tensor if dtype in (None, value.tensor.dtype) else self.cast_tensor(tensor, str(dtype))
        )

    def get_returned_mask_indices(self) -> list[int]:
        """Return the indices of the outputs whose mask differs from that of the same input
        index.
        """
        input_masks = [value.mask for value in self.inputs]
        masks = enumerate(value.mask for value in self.results)
        return [index for index, mask in masks if mask and [mask] != input_masks[index : index + 1]]

    def is_mask_used(self, value: TensorVariable) -> bool:
        return value.mask is not None and value.mask.text in self.used_names

    def get_tensor_parameters(self) -> list[str]:
        masks = [value.mask for value in self.inputs if self.is_mask_used(value)]
        sizes = dict.fromkeys(self.size_parameters.values())
        return [*[value.name.text for value in self.inputs], *map(str, [*masks, *sizes])]

    def get_used_parameters(self) -> list[str]:
        """Return the subnet parameters that the code reads, those without a default first."""
        used = [name for name in self.parameter_sources if name in self.used_names]
        return sorted(used, key=lambda name: isinstance(self.parameter_sources[name], str))

    def get_owner_path(self) -> NodePath:
        """Return the path of the layer that owns the current node's weights."""
        tie = self.graph_analysis.weight_tying.ties.get(self.node.name)
        return tie.owner if tie and not self.is_tied(self.node.name) else (self.node.name,)

    def is_tied(self, name: str) -> bool:
        """Return whether node `name` uses another layer's weight transposed."""
        tie = self.graph_analysis.weight_tying.ties.get(name)
        return tie is not None and any(weight.transposed for weight in tie.tied_weights.values())

    def find_differing_params(self, name: str) -> list[str]:
        """Return the parameters in which node `name` differs from the layer that it shares."""
        tie = self.graph_analysis.weight_tying.ties.get(name)
        owner_node = tie and not self.is_tied(name) and self.graph_analysis.locate(tie.owner)
        if not owner_node:
            return []
        config, owner_config = self.graph_analysis.results[name].config, owner_node.result.config
        return [
            key
            for key, param in config.layer_class.params.items()
            if not param.is_advanced
            and param.keras_argument != "call"
            and _to_comparable(config.values[key]) != _to_comparable(owner_config.values[key])
        ]

    def require_matching_params(self, *exempt: str) -> None:
        if differing := [
            key for key in self.find_differing_params(self.node.name) if key not in exempt
        ]:
            self.raise_unsupported(
                f"It shares the weights of {format_path(self.get_owner_path())}, so both become "
                "one layer, "
                f"but they differ in {format_list(differing)}. Use the same values in both."
            )

    def translate_path(self, path: NodePath) -> list[str | int]:
        """Translate `path`, relative to this graph, to the script's names.

        It must be emitted already.
        """
        emitter, steps = self, list[str | int]()
        for depth, step in enumerate(path):
            if isinstance(step, int):
                steps.append(step)
                continue
            is_subnet = depth < len(path) - 1
            if (is_subnet and step not in emitter.subnet_emitters) or (
                depth and step not in emitter.dataflow.live_nodes
            ):
                self.raise_unsupported(
                    f"It shares the weights of {format_path(path)}, which does not run before it. "
                    "Unpack that subnet, or give this layer weights of its own."
                )
            steps.append(emitter.get_path_component(step))
            if is_subnet:
                index = path[depth + 1]
                emitter = emitter.subnet_emitters[step][index if isinstance(index, int) else 0]
        return steps

    def bind_layer(self, config: LayerConfig) -> Any:
        """Return the layer of `config`, bound to the current node's input tensors."""
        ports = config.layer_class.ports
        return config.bind_inputs(
            {
                port: tuple(v.tensor for v in values) if ports[port].is_list else values[0].tensor
                for port, values in self.node_inputs.items()
                if values
            }
        )

    def emit_statement(
        self,
        targets: Sequence[SourceExpr],
        value: SourceExpr,
        result_value: TensorVariable | None = None,
    ) -> Statement:
        """Append an assignment. `result_value` supplies the shape comment."""
        statement = Statement(
            list(targets), self.substitute_runtime_sizes(value, result_value), [self.node.name]
        )
        if result_value:
            first = next((values[0] for values in self.node_inputs.values() if values), None)
            previous = first and (first.tensor.shape, first.layout)
            if previous != (result_value.tensor.shape, result_value.layout):
                statement.shape = self.format_shape(result_value)
        self.statements.append(statement)
        return statement

    def format_shape(self, value: TensorVariable) -> list[str]:
        shape = value.tensor.shape
        sizes = (shape[0], shape[-1], *shape[1:-1]) if value.layout is True else shape
        # Inside a subnet, only symbols are valid for all instances. At top level, show numbers.
        return [str(getattr(size, "formula", size) if self.path else size) for size in sizes]

    def substitute_runtime_sizes(
        self, source: SourceExpr, result_value: TensorVariable | None
    ) -> SourceExpr:
        """Replace the symbolic sizes in `source` with reads of the input shapes."""
        return source.substitute_nodes(self.resolve_runtime_sizes(source))

    def resolve_runtime_sizes(self, source: SourceExpr) -> dict[SourceExpr, SourceExpr]:
        names = collect_names([source]) if RUNTIME_SIZE in source.text else ()
        markers = sorted(name for name in names if name.startswith(RUNTIME_SIZE))
        for marker in markers:
            if marker not in self._sizes:
                self._sizes[marker] = self.read_size(marker.removeprefix(RUNTIME_SIZE))
        return {Name(marker): self._sizes[marker] for marker in markers}

    def allocate_output_variables(self) -> list[SourceExpr]:
        extra_outputs = self.config.outputs[1:]
        name = self.names[self.node.name]
        extra_names = [
            self.namer.generate_identifier(f"{name}_{to_identifier(output, 'output')}")
            for output in extra_outputs
        ]
        return list(map(Name, [self.variables[self.node.name], *extra_names]))

    def require_size_source(self, name: str, inputs: Sequence[TensorVariable]) -> SizeSource:
        """Return the axis of `inputs` that determines the symbolic size `name`."""
        source = find_size_source(name, [value.tensor for value in inputs])
        if source is None:
            self.raise_unsupported(f"No axis of an input has the size {name}. Give {name} a value.")
        return source

    def _assign_names(self) -> None:
        program, graph_analysis = self.program, self.graph_analysis
        subnet = program.metadata.subnets.get(graph_analysis.graph_id or "")
        subnet_params = list(subnet.params) if subnet else []
        nameable_params = [
            name for name in subnet_params if is_nameable(graph_analysis.scope[name])
        ]
        params = self.namer.generate_identifiers(
            {name: to_identifier(name, "value") for name in nameable_params}
        )
        self.parameter_sources = {params[name]: name for name in nameable_params}
        constants = {name: c for name, c in program.constants.items() if name not in subnet_params}
        self.constant_namer = ConstantNamer(graph_analysis.scope, constants | params)
        nodes = [
            node
            for node in graph_analysis.graph.list_in_file_order()
            if node.type not in ("Note", "Frame")
        ]
        self.preferred_names = {
            n.name: to_identifier(n.name, to_snake_case(to_identifier(n.type, "layer")))
            for n in nodes
        }
        self.names = self.namer.generate_identifiers(self.preferred_names)
        for node in self.dataflow.inputs[:1]:
            if node.name in ("x", "input") or (self.path and len(self.dataflow.inputs) == 1):
                # keras.Model() reads the inputs last, so they must not be reassigned.
                must_persist = self.target == "keras" and not self.path
                self.names[node.name] = (
                    self.namer.generate_identifier("inputs") if must_persist else TEMPORARY_NAMES[0]
                )
        self.variables = self.dataflow.allocate_variables(self.names)

    def _create_input_variable(self, node: Node, layout: TensorLayout) -> TensorVariable:
        tensor = self.graph_analysis.results[node.name].outputs[0]
        raw = node.params.get("shape")
        raw_sizes = (
            raw if isinstance(raw, list) and len(raw) == tensor.rank else [None] * tensor.rank
        )
        shape = list(self.constant_namer.name_value(tensor.shape, raw_sizes))
        name = self.names[node.name]
        for axis in range(tensor.is_batched, tensor.rank if self.path else 0):
            if type(shape[axis]) is int:
                # Parameterize the size, so that instances with different inputs share a class.
                size_name, scope = raw_sizes[axis], self.graph_analysis.scope
                if not (
                    isinstance(size_name, str)
                    and is_symbol_name(size_name)
                    and size_name not in scope
                ):
                    last_axis_name = "channels" if tensor.rank > 3 else "features"
                    size_name = f"size{axis}" if axis < tensor.rank - 1 else last_axis_name
                    size_name = f"{'in' if name in TEMPORARY_NAMES else name}_{size_name}"
                size_name = self.namer.generate_identifier(to_identifier(size_name, "size"))
                self.parameter_sources[size_name] = node.name, axis
                shape[axis] = NamedSize(shape[axis], create_symbol(size_name))
        mask_name = "mask" if node is self.dataflow.inputs[0] else f"{name}_mask"
        mask = Name(self.namer.generate_identifier(mask_name)) if tensor.mask_rank else None
        return TensorVariable(Name(name), replace(tensor, shape=tuple(shape)), mask, layout)

    def _emit_layer(self) -> None:
        self.output_mask = None
        self.output_layout = False
        layer = self.bind_layer(self.config)
        lowered = self.lower_layer(layer)
        outputs = [
            TensorVariable(
                name, tensor, self._get_output_mask(tensor), self._get_output_layout(tensor)
            )
            for name, tensor in zip(
                self.allocate_output_variables(), self._get_named_outputs(layer), strict=True
            )
        ]
        if isinstance(lowered, list):
            for value, source in zip(outputs, lowered, strict=True):
                self._assign_outputs([value], source)
        else:
            self._assign_outputs(outputs, lowered)
        self.values |= {
            NodeOutput(self.node.name, index): value for index, value in enumerate(outputs)
        }

    def _get_output_layout(self, output: TensorSpec) -> TensorLayout:
        return (self.output_layout or False) if self.output_layout is not True else output.rank > 2

    def _assign_outputs(self, values: Sequence[TensorVariable], source: SourceExpr) -> None:
        names = [value.name for value in values]
        previous = self.statements[-1] if self.statements else None
        if previous and previous.nodes == [self.node.name] and source in previous.targets:
            # Rename the target of the layer's own assignment instead of emitting a copy.
            previous.targets[previous.targets.index(source)] = names[0]
            previous.shape = previous.shape or self.format_shape(values[0])
        elif names != [source]:
            self.emit_statement(names, source, values[0])

    def _get_output_mask(self, output: TensorSpec) -> SourceExpr | None:
        if not output.mask_rank or self.output_mask:
            return self.output_mask if output.mask_rank else None
        first = self.get_input_variable(next(iter(self.config.layer_class.ports)))
        if extra_axes := tuple(range(output.mask_rank, first.tensor.mask_rank)):
            return self.set_mask(self.call_function("any", first.mask, axis=extra_axes))
        return first.mask

    def _get_named_outputs(self, layer: Any) -> Sequence[TensorSpec]:
        """Return the layer's output tensors, with sizes named after its inputs and parameters."""
        tensors = [value.tensor for values in self.node_inputs.values() for value in values]
        named = any(isinstance(size, NamedSize) for tensor in tensors for size in tensor.shape)
        if not named and not self.constant_namer.names:
            return self.result.outputs
        inner = self.config.values.get(self.config.layer_class.wrapped_param)
        layer_values = vars(layer) | (inner.values if isinstance(inner, LayerConfig) else {})
        return [
            replace(
                tensor,
                shape=tuple(
                    name_size_by_formula(size, get_formula(traced), layer_values)
                    for size, traced in zip(tensor.shape, explained.shape, strict=True)
                ),
            )
            for tensor, explained in zip(
                self.result.outputs, self.result.explain_shapes().outputs, strict=True
            )
        ]


def _to_comparable(value: object) -> object:
    if isinstance(value, LayerConfig):
        return value.layer_class, {key: _to_comparable(item) for key, item in value.values.items()}
    return value
