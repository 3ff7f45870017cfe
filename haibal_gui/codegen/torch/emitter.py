"""Emit a graph as an `nn.Module` subclass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.export_marker import needs_marker
from haibal_gui.codegen.python.dataflow import NodeOutput
from haibal_gui.codegen.python.emitter import Emitter, SourceLine, TensorLayout, TensorVariable
from haibal_gui.codegen.python.identifiers import to_camel_case
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.codegen.python.size_sources import find_size_source
from haibal_gui.codegen.python.statements import (
    ForLoop,
    Statement,
    build_bare_tuple,
    format_docstring,
    format_signature,
    format_statement,
)
from haibal_gui.codegen.python.subnet_calls import SubnetCallEmitter
from haibal_gui.codegen.torch.keras_objects import UnsupportedObjectError, translate_object
from haibal_gui.codegen.torch.parameters import build_parameter_dict
from haibal_gui.codegen.torch.training_code import TrainingCode, build_training_code, iter_configs
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.feature_order import UNPERMUTED, FeatureOrder
from haibal_gui.core.lowering.code_builder import EmitResult
from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    OMITTED,
    Brackets,
    Comprehension,
    Name,
    SourceExpr,
    UnaryOp,
    build_call,
    build_reference,
    build_slice,
    to_expr,
)
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.algebra import create_symbol
from haibal_gui.core.sizes.traced import get_static_value, multiply_sizes
from haibal_gui.core.tensors import TensorSpec, WeightOrder

# Attribute names that nn.Module defines, and the methods of `TrainingCode`.
_MODULE_ATTRIBUTES = """
    add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches
    eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters
    parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook set_extra_state
    set_submodule share_memory smart_apply state_dict T_destination to to_empty train training type
    xpu zero_grad
    apply_constraints compute_penalty
"""
_SELF = Name("self")
_CASTS = {"float32": "float", "int64": "long", "int32": "int", "bool": "bool"}
_FUNCTIONS = {"concatenate": "cat", "power": "pow", "transpose": "permute"}


class TorchEmitter(SubnetCallEmitter):
    """Generates PyTorch code for one graph, and tracks the memory layout of each tensor."""

    target, title = "pytorch", "PyTorch"
    imports = (
        {
            "math": "import math",
            "OrderedDict": "from collections import OrderedDict",
            "Path": "from pathlib import Path",
        },
        {
            "torch": "import torch",
            "F": "import torch.nn.functional as F",
            "load_file": "from safetensors.torch import load_file",
            "nn": "from torch import nn",
        },
    )
    required_imports = ("nn",)
    reserved_names = frozenset(["self", "Model", "block", "t", *_MODULE_ATTRIBUTES.split()])
    weight_loader, weights_extension = "load_file", ".weights.safetensors"
    uses_weight_order = True

    def __init__(
        self,
        program: ScriptProgram,
        graph_analysis: GraphAnalysis,
        path: NodePath,
        layouts: Sequence[TensorLayout],
    ) -> None:
        super().__init__(program, graph_analysis, path, layouts)
        self.modules: dict[str, Statement] = {}
        self._penalty_modules: list[Statement] = []
        self._merge_layout: tuple[object, bool] = None, False

    @staticmethod
    def format_definition_name(name: str) -> str:
        return to_camel_case(name)

    def lower_layer(self, layer: Any) -> EmitResult:
        is_separate = layer.has_output_activation and "return_state" not in self.config.values
        self.require_matching_params(*["activation"] * is_separate)
        lowered: EmitResult = layer.to_torch(self)
        return lowered

    def _emit_layer(self) -> None:
        super()._emit_layer()
        regularizers = (x.values.get("activity_regularizer") for x in iter_configs(self.config))
        if regularizer := next(filter(None, regularizers), None):
            try:
                helper = translate_object("regularizer", regularizer)
            except UnsupportedObjectError as error:
                self.add_note(str(error))
                return
            name = self.namer.generate_identifier(f"{self.names[self.node.name]}_penalty")
            module = build_call("ActivityPenalty", Name(helper.name), **helper.options)
            self._penalty_modules.append(
                Statement([_SELF.get_attribute(name)], module, [self.node.name])
            )
            output = self.values[NodeOutput(self.node.name, 0)].name
            self.emit_statement([output], _SELF.call_method(name, output))

    # Layout conversion.

    def convert_layout(self, value: TensorVariable, layout: TensorLayout) -> SourceExpr:
        x, rank = value.name, value.tensor.rank
        if (layout or False) == (value.layout or False):
            return x
        self.converted_variables.add(x)
        if isinstance(value.layout, tuple) and value.layout:
            x = build_call("swap_features", x, *[run[::-1] for run in value.layout])
        elif value.layout and rank > 2:
            x = _permute_axes(x, (*range(2, rank), 1))
        if isinstance(layout, tuple) and layout:
            return build_call("swap_features", x, *layout)
        return _permute_axes(x, (rank - 1, *range(1, rank - 1))) if layout and rank > 2 else x

    def get_input(
        self, port: str = "input", slot: int = 0, *, dtype: str | None = "float32"
    ) -> SourceExpr:
        return self._consume_input(self.get_input_variable(port, slot), False, dtype)

    def get_channels_first_input(self, port: str = "input") -> SourceExpr:
        return self._consume_input(self.get_input_variable(port), True, "float32")

    def get_aligned_input(
        self, port: str = "input", slot: int = 0, *, dtype: str | None = "float32"
    ) -> SourceExpr:
        if self._merge_layout[0] is not self.node_inputs:  # Decide once for all inputs of a merge.
            self._merge_layout = (
                self.node_inputs,
                _should_merge_channels_first(list(chain(*self.node_inputs.values()))),
            )
        value, layout = self.get_input_variable(port, slot), self._merge_layout[1]
        converted = self._consume_input(value, layout and value.tensor.rank > 2, dtype)
        self.output_layout = layout
        return converted

    def get_elementwise_input(self, *, dtype: str | None = "float32") -> SourceExpr:
        value = self.get_input_variable("input")
        return self._consume_input(value, value.layout, dtype)

    def get_feature_input(self, *, preserves_features: bool = True) -> SourceExpr:
        input_order, output_order, _ = self.get_weight_order()
        x = self._consume_input(self.get_input_variable("input"), input_order, "float32")
        self.output_layout = self.output_layout if preserves_features else output_order
        return x

    def apply_channels_first(
        self, module: SourceExpr, axis: int, *, reorder: bool = True
    ) -> SourceExpr:
        rank = self.get_input_variable("input").tensor.rank
        if axis == 1:
            return module(self.get_feature_input() if reorder else self.get_input())
        if self.get_weight_order().input_features:
            return module(self.get_feature_input().call_method("transpose", 1, 2)).call_method(
                "transpose", 1, 2
            )
        if axis == rank - 1:
            return module(self.get_channels_first_input())
        return module(self.get_input().call_method("movedim", axis, 1)).call_method(
            "movedim", 1, axis
        )

    def flatten_input(self) -> SourceExpr:
        value, name = self.get_input_variable("input"), self.node.name
        shape = value.tensor.shape
        consumers = self._find_feature_consumers(name)
        orders = (
            self.program.get_weight_order_at((*self.path, consumer)).input_features
            for consumer in consumers
        )
        needs_permutation = any(orders) if consumers else value.layout is True
        is_static = len(shape) > 2 and None not in map(get_static_value, shape[1:])
        reordering = (
            needs_permutation and self.program.has_permuted_features
        ) or value.layout is True
        if not is_static or not reordering or (value.layout and value.layout is not True):
            return self.get_input(dtype=None).call_method("flatten", 1)
        run = int(multiply_sizes(shape[1:-1])), int(shape[-1])
        if min(run) == 1:
            return value.name.call_method("flatten", 1)
        is_channels_first = needs_permutation and self.program.has_permuted_features
        self.output_layout = is_channels_first and (run,)
        return self.convert_layout(value, is_channels_first).call_method("flatten", 1)

    def _find_feature_consumers(self, name: str) -> list[str]:
        """Return the consumers of `name`, past weightless layers that preserve feature order."""
        graph, pending, consumers = self.graph_analysis.graph, [name], []
        visited = {name}
        while pending:
            for consumer in graph.get_consumers(pending.pop()):
                result = self.graph_analysis.results[consumer]
                if consumer in visited or "input" not in result.inputs or result.subnet_analyses:
                    continue
                visited.add(consumer)
                preserves_order = result.config.layer_class.feature_order is FeatureOrder.PRESERVES
                if preserves_order and not result.weights and graph.get_consumers(consumer):
                    pending.append(consumer)
                else:
                    consumers.append(consumer)
        return consumers

    def unflatten_input(self, batch: SourceExpr) -> SourceExpr | None:
        value, (*positions, channels) = (
            self.get_input_variable("input"),
            self.result.outputs[0][1:] or (1,),
        )
        if value.tensor.rank != 2 or value.layout != ((multiply_sizes(positions), channels),):
            return None
        self.output_layout = True
        return value.name.call_method("reshape", batch, channels, *positions)

    def get_concatenation_inputs(self, port: str, dtype: str) -> list[SourceExpr]:
        values = self.node_inputs[port]
        widths = [get_static_value(value.tensor[1]) for value in values]
        if None in widths or not any(value.layout for value in values):
            return [self.get_input(port, slot, dtype=dtype) for slot in range(len(values))]
        self.output_layout = tuple(
            run
            for value in values
            for run in (value.layout if isinstance(value.layout, tuple) else ())
            or [(1, int(value.tensor[1]))]
        )
        return [self.cast_if_needed(value.name, value, dtype) for value in values]

    def map_axis(self, axis: int) -> int:
        if self.output_layout is not True:
            return axis
        rank = max(value.tensor.rank for wired in self.node_inputs.values() for value in wired)
        axis %= rank
        return 1 if axis == rank - 1 else axis + bool(axis)

    def mark_diagram_order(self) -> None:
        self.output_layout = False

    # Functions and modules.

    def cast_tensor(self, tensor: SourceExpr, dtype: str) -> SourceExpr:
        if dtype in _CASTS:
            return tensor.call_method(_CASTS[dtype])
        return tensor.call_method("to", build_reference(f"torch.{dtype}"))

    def call_function(self, name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        keywords = {"dim" if key == "axis" else key: value for key, value in keywords.items()}
        return build_call(f"torch.{_FUNCTIONS.get(name, name)}", *arguments, **keywords)

    def add_module(self, class_name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        return self.register_module(build_call(class_name, *arguments, **keywords))

    def register_module(self, module: SourceExpr) -> SourceExpr:
        owner = self.get_owner_path()
        if len(owner) == 1:
            name = str(owner[0])
            is_frozen = self.result.weights and not any(w.trainable for w in self.result.weights)
            source = module.call_method("requires_grad_", False) if is_frozen else module
            if self.resolve_runtime_sizes(source):
                self.raise_unsupported(
                    "PyTorch needs fixed numbers in its parameters. Give the names values."
                )
            assignment = Statement([_SELF.get_attribute(self.names[name])], source, [name])
            nodes = self.modules.setdefault(name, assignment).nodes
            nodes += [self.node.name] * (self.node.name not in (nodes[0], nodes[-1]))
        return self._build_module_reference(owner)

    def add_parameter_module(self) -> SourceExpr:
        tie = self.graph_analysis.weight_tying.ties.get(self.node.name)
        borrowed = tie.tied_weights if tie and self.is_tied(self.node.name) else ()
        return self.register_module(build_parameter_dict(self, borrowed))

    def get_weight(self, name: str) -> SourceExpr:
        return self.add_parameter_module().get_item(name)

    def get_tied_embedding(self) -> SourceExpr | None:
        if not self.is_tied(self.node.name):
            return None
        owner = self.graph_analysis.weight_tying.ties[self.node.name].owner
        if owner[0] not in self.dataflow.live_nodes:
            self.raise_unsupported(f"It shares the table of {owner[0]}, which leads to no output.")
        return self._build_module_reference(owner)

    def apply_per_step(self, config: LayerConfig, step: TensorSpec) -> SourceExpr:
        outer_config, wired, sequence = (
            self.config,
            self.node_inputs,
            self.get_input_variable("input"),
        )
        x = self.assign_variable("sequence", self.get_input(dtype=None))
        sizes = TensorSpec((sequence.tensor[0], *sequence.tensor[2:]), step.dtype, step.mask_rank)
        layer = config.bind_inputs({"input": sizes})
        if config.layer_class.type_name == "Dense":  # It accepts any leading axes.
            self.node_inputs = {"input": [TensorVariable(x, sequence.tensor)]}
            result: SourceExpr = layer.to_torch(self)
        else:
            mask = (
                sequence.mask.call_method("flatten", 0, 1)
                if sequence.mask and step.mask_rank
                else None
            )
            self.config = config
            self.node_inputs = {
                "input": [
                    TensorVariable(
                        self.assign_variable("steps", x.call_method("flatten", 0, 1)), sizes, mask
                    )
                ]
            }
            lowered = layer.to_torch(self)
            result = lowered[0] if isinstance(lowered, list) else lowered
            leading = x.get_attribute("shape").get_item(build_slice(stop=2))
            if self.output_layout is True and self.result.outputs[0].rank > 3:
                result = self.assign_variable("steps", result).call_method("movedim", 1, -1)
            result = self.assign_variable("steps", result).call_method("unflatten", 0, leading)
            self.output_layout = self.output_layout is not True and self.output_layout
            if self.output_mask:
                self.set_mask(self.output_mask.call_method("unflatten", 0, leading))
        self.config, self.node_inputs = outer_config, wired
        return result

    def read_size(self, name: str) -> SourceExpr:
        variable = Name(
            self.namer.generate_identifier(name if name.isascii() and name[0] != "_" else "size")
        )
        if self.path and not find_size_source(name, [value.tensor for value in self.inputs]):
            self.require_size_source(name, self.program.top.inputs)
            return self.size_parameters.setdefault(name, variable)
        source = self.require_size_source(name, self.inputs)
        value, axis = self.inputs[source.input_index], source.axis
        if axis and value.layout is True:
            axis = 1 if axis == value.tensor.rank - 1 else axis + 1
        size = value.name.get_attribute("shape").get_item(axis)
        self.statements.insert(0, Statement([variable], source.solve_symbol(size)))
        return variable

    def get_size_argument(self, name: str) -> SourceExpr:
        return to_expr(create_symbol(name))

    def get_device(self) -> object:
        return self.inputs[0].name.get_attribute("device") if self.inputs else OMITTED

    # Subnets.

    def declare_repeats(
        self, arguments: Sequence[tuple[Emitter, dict[str, Any]]], count: object
    ) -> None:
        constructors = [
            build_call(self.program.register_definition(inner), **settings)
            for inner, settings in arguments
        ]
        owner = self.get_owner_path()
        owner_emitters = self.subnet_emitters.get(str(owner[0])) if len(owner) == 1 else None
        if owner_emitters and [inner.name for inner in owner_emitters] != [
            inner.name for inner, _ in arguments
        ]:
            self.raise_unsupported(
                f"It shares the weights of {owner[0]}, so both become one module, but their "
                "inputs or parameters differ. Use the same values, and mask both or neither."
            )
        if len(constructors) == 1:
            self.register_module(constructors[0])
        elif len(set(constructors)) == 1:
            self.add_module(
                "nn.ModuleList", Comprehension(constructors[0], build_call("range", count))
            )
        else:
            runs = [(source, len(list(group))) for source, group in groupby(constructors)]
            items = [
                UnaryOp("*", Brackets((Comprehension(x, build_call("range", n)),))) if n > 1 else x
                for x, n in runs
            ]
            self.add_module("nn.ModuleList", items)

    def build_subnet_call(
        self,
        inner: Emitter,
        tensors: Sequence[SourceExpr],
        settings: Mapping[str, Any],
        span: range,
    ) -> tuple[ForLoop | None, SourceExpr]:
        module, count = (
            self._build_module_reference(self.get_owner_path()),
            len(self.result.subnet_analyses),
        )
        if len(span) == 1:
            return None, (module if count == 1 else module.get_item(span.start))(*tensors)
        part = build_slice(span.start or None, span.stop if span.stop < count else None)
        return ForLoop(
            "block", module if part == FULL_SLICE else module.get_item(part)
        ), build_call("block", *tensors)

    # The class definition.

    def build_weight_key(self, steps: Sequence[str]) -> str:
        return ".".join(steps) + "."

    def get_all_statements(self) -> list[Statement]:
        code = self._training_code
        return [
            *self._list_constructor_statements(),
            *self.statements,
            *code.penalties,
            *code.constraints,
        ]

    def _list_constructor_statements(self) -> list[Statement]:
        modules = [*self.modules.values(), *self._penalty_modules]
        return [*modules, *self._training_code.initializers, *self._marker_hooks]

    @cached_property
    def _training_code(self) -> TrainingCode:
        """The top-level module applies these settings for the layers of its subnets too."""
        if self.path:
            return TrainingCode()
        code = build_training_code(self.program)
        statements = [*self.modules.values(), *self._penalty_modules]
        names = {name for statement in statements for name in statement.collect_read_names()}
        names = names.union(*(emitter.used_names for emitter in self.program.definitions.values()))
        if "ActivityPenalty" in names:
            hook = _SELF.call_method("register_forward_pre_hook", Name("reset_activity_penalties"))
            code.initializers.append(Statement([], hook))
            code.penalties.append(Statement([], build_call("sum_activity_penalties", _SELF)))
        return code

    @cached_property
    def _marker_hooks(self) -> list[Statement]:
        """The statements that mark the top-level module's state dict, if the model needs that."""
        if self.path or not needs_marker(self.program.feature_orders):
            return []
        return [
            Statement([], _SELF.call_method("register_state_dict_post_hook", Name("add_marker"))),
            Statement(
                [], _SELF.call_method("register_load_state_dict_pre_hook", Name("remove_marker"))
            ),
        ]

    def build_return_value(self) -> SourceExpr:
        if self.path:
            return super().build_return_value()
        return build_bare_tuple([self.convert_layout(value, False) for value in self.results])

    def iter_definition_lines(self) -> Iterator[SourceLine]:
        yield f"class {self.name or 'Model'}(nn.Module):", ()
        if docstring_lines := format_docstring(self.get_description(), 1):
            yield from ((line, ()) for line in [*docstring_lines, ""])
        settings = self.get_used_parameters()
        read_names = {name for s in self.statements for name in s.collect_read_names()}
        attributes: dict[SourceExpr, SourceExpr] = {
            Name(name): _SELF.get_attribute(name) for name in settings if name in read_names
        }
        stored = [Statement([attribute], name) for name, attribute in attributes.items()]
        if stored or self.modules:
            header = format_signature("__init__", ["self", *settings], 1)
            yield from ((line, ()) for line in [*header, "        super().__init__()"])
            for statement in [*stored, *self._list_constructor_statements()]:
                yield from ((line, statement.nodes) for line in format_statement(statement, 2))
            yield "", ()
        header = format_signature("forward", ["self", *self.get_tensor_parameters()], 1)
        inputs = [node.name for node in self.dataflow.inputs]
        yield from ((line, inputs) for line in header)
        for node, value in zip(self.dataflow.inputs, self.inputs, strict=True):
            dtype_suffix = "" if value.tensor.dtype == "float32" else f", {value.tensor.dtype}"
            if not self.path:
                shape_text = ", ".join(self.format_shape(value))
                yield f"        # {value.name}: [{shape_text}]{dtype_suffix}", [node.name]
        for statement in self.statements:
            rewritten = replace(statement, value=statement.value.substitute_nodes(attributes))
            yield from ((line, statement.nodes) for line in format_statement(rewritten, 2))

    def iter_main_lines(self, loads_weights: bool) -> Iterator[SourceLine]:
        yield from self.iter_definition_lines()
        yield from self._training_code.iter_method_lines()
        yield from ((line, ()) for line in ("", "", "def build_model():"))
        if loads_weights:
            yield "    model = Model()", ()
            options = "" if self.program.defines_every_weight else ", strict=False"
            if options:
                yield "    # Weights that the file lacks keep their initial values.", ()
            yield (
                f"    model.load_state_dict(load_file(WEIGHTS){options})",
                self.get_define_weights_names(),
            )
        yield f"    return {'model' if loads_weights else 'Model()'}", ()

    def _consume_input(
        self, value: TensorVariable, layout: TensorLayout, dtype: str | None
    ) -> SourceExpr:
        self.output_layout = layout
        return self.cast_if_needed(self.convert_layout(value, layout), value, dtype)

    def get_weight_order(self) -> WeightOrder:
        tied = self.is_tied(self.node.name)
        return (
            UNPERMUTED
            if tied
            else self.program.get_weight_order_at((*self.path, *self.get_owner_path()))
        )

    def _build_module_reference(self, path: NodePath) -> SourceExpr:
        module: SourceExpr = _SELF
        for step in self.translate_path(path):
            module = module.get_item(step) if isinstance(step, int) else module.get_attribute(step)
        return module


def _should_merge_channels_first(values: list[TensorVariable]) -> bool:
    """Return whether the inputs of a merge layer should be converted to channels-first."""
    rank = max(value.tensor.rank for value in values)
    is_compatible = all(
        v.tensor.rank == rank or (v.tensor.rank == 2 and v.tensor.is_batched) for v in values
    )
    return is_compatible and any(value.layout is True for value in values)


def _permute_axes(x: SourceExpr, order: tuple[int, ...]) -> SourceExpr:
    return (
        x.call_method("transpose", 1, 2) if len(order) == 2 else x.call_method("permute", 0, *order)
    )
