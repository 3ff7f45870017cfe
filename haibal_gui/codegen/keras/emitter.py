"""Emit a graph as a function on the Keras functional API."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.codegen.keras.arguments import build_constructor_arguments, build_keyword_arguments
from haibal_gui.codegen.keras.function_layers import build_function_layer
from haibal_gui.codegen.python.emitter import Emitter, SourceLine, TensorLayout, TensorVariable
from haibal_gui.codegen.python.identifiers import IdentifierGenerator, to_snake_case
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.codegen.python.statements import (
    ForLoop,
    Statement,
    build_bare_tuple,
    format_docstring,
    format_signature,
    format_statement,
)
from haibal_gui.codegen.python.subnet_calls import SubnetCallEmitter
from haibal_gui.core.layer.config import DTYPE_POLICY, LayerConfig
from haibal_gui.core.lowering.code_builder import EmitResult
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    Attribute,
    BinaryOp,
    FormattedString,
    LambdaExpr,
    Name,
    SourceExpr,
    build_call,
    collect_names,
    join_parts,
    omit_default,
    render_parts,
    to_expr,
)
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.activation_code import emit_keras_activation

# Separates subnet and layer names. Identifiers cannot contain it, so joined names are unique.
_NAME_SEPARATOR = "-"
# The Keras operation behind each operator, and behind functions that have another name.
_OPERATIONS = {
    "+": ("add",),
    "-": ("subtract",),
    "*": ("multiply",),
    "/": ("true_divide", "divide"),
    "!=": ("not_equal",),
    "&": ("logical_and",),
    "|": ("logical_or",),
    "abs": ("absolute",),
    "divide": ("true_divide",),
    "true_divide": ("divide",),
}


class KerasEmitter(SubnetCallEmitter):
    """Generates Keras code for one graph."""

    target, title = "keras", "Keras"
    imports = (
        {
            "ast": "import ast",
            "math": "import math",
            "operator": "import operator",
            "Path": "from pathlib import Path",
        },
        {
            "keras": "import keras",
            "np": "import numpy as np",
            **{
                name: f"from keras import {name}"
                for name in ("constraints", "initializers", "layers", "ops", "regularizers")
            },
        },
    )
    required_imports = ("keras",)
    reserved_names = frozenset(["name", "shared", "i", "t"])
    weight_loader, weights_extension = "load_weights", ".weights.npz"

    def __init__(
        self,
        program: ScriptProgram,
        graph_analysis: GraphAnalysis,
        path: NodePath,
        layouts: Sequence[TensorLayout],
    ) -> None:
        super().__init__(program, graph_analysis, path, layouts)
        self._layer_namer = IdentifierGenerator(() if path else program.avoided_names)
        self.layer_names = self._layer_namer.generate_identifiers(self.preferred_names)
        ties = graph_analysis.weight_tying.ties
        self._owners = {tie.owner[0] for tie in ties.values() if len(tie.owner) == 1}
        # If calls of a shared layer differ in activation, the activation is a separate layer.
        self._unfused = {
            ties[name].owner
            for name in ties
            if len(ties[name].owner) == 1 and self.find_differing_params(name) == ["activation"]
        }
        self._layer_variables: dict[str, SourceExpr] = {}
        self._is_reused = graph_analysis.graph_id in _find_shared_subnets(program)
        self._extractable: tuple[SourceExpr, SourceExpr] | None = None
        self._time_distributed_depth = 0  # The TimeDistributed nesting depth.
        self._layer_count = 0
        self._wrapped_call: SourceExpr | None = None
        self._model_inputs: dict[int, SourceExpr] = {}  # A subnet's parameters, by input index.
        for node, value in zip(self.dataflow.inputs, self.inputs, strict=True) if not path else ():
            self.node, self.node_inputs = node, {}
            shape = _get_static_shape(value.tensor)
            source = build_call(
                "keras.Input",
                shape[1:] if shape else OMITTED,
                batch_size=omit_default(shape[0], None) if shape else OMITTED,
                batch_shape=OMITTED if shape else (),
                dtype=omit_default(value.tensor.dtype, "float32"),
                name=self.layer_names[node.name],
            )
            self.emit_statement([value.name], source, value)

    @staticmethod
    def format_definition_name(name: str) -> str:
        return to_snake_case(name)

    def lower_layer(self, layer: Any) -> EmitResult:
        unfused = (
            self.get_owner_path() in self._unfused
            and layer.has_output_activation
            and "return_state" not in self.config.values
        )
        self.require_matching_params(*["activation"] * unfused)
        self._extractable = None
        inner = self.config.values.get(self.config.layer_class.wrapped_param, self.config)
        is_shared = self.node.name in self.graph_analysis.weight_tying.ties or self._is_reused
        if is_shared and inner.values.get("stateful"):
            self.raise_unsupported(
                "It has stateful=true and shared weights, so Keras would carry the state from one "
                "call to the next. Set stateful to false, or give it its own weights."
            )
        activation = inner.values.get("activation")
        if unfused:
            layer.activation = self.config.values["activation"] = "linear"
        result: SourceExpr = layer.to_keras(self)
        if unfused and activation != "linear":
            function = emit_keras_activation(activation)
            result = self.build_layer("layers.Activation", function, part="activation")(
                self.emit_intermediate(result)
            )
        return self.force_shape(result) if activation == "glu" else result

    def cast_tensor(self, tensor: SourceExpr, dtype: str) -> SourceExpr:
        return self.call_function("cast", tensor, dtype)

    def cast_if_needed(
        self, tensor: SourceExpr, value: TensorVariable, dtype: str | None
    ) -> SourceExpr:
        # Keras's layers convert between floats by themselves.
        automatic = dtype == "float32" and value.tensor.is_float
        return tensor if automatic else super().cast_if_needed(tensor, value, dtype)

    def call_function(self, name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        return build_call(f"ops.{name}", *arguments, **keywords)

    def build_declared_layer(
        self, config: LayerConfig | None = None, subclass: str = "", **changes: object
    ) -> SourceExpr:
        class_name, arguments, keywords = build_constructor_arguments(
            self, config or self.config, changes
        )
        if config:
            return build_call(
                subclass or class_name, *arguments, **keywords | _get_policy_argument(config)
            )
        return self.build_layer(subclass or class_name, *arguments, **keywords)

    def get_keyword_arguments(self, *names: str) -> dict[str, Any]:
        return build_keyword_arguments(self, self.config, names)

    def build_layer(
        self, class_name: str, /, *arguments: object, part: str = "", **keywords: object
    ) -> SourceExpr:
        owner = self.get_owner_path()
        local_owner = str(owner[0]) if len(owner) == 1 and not part else None
        if local_owner in self._layer_variables:
            return self._layer_variables[local_owner]
        self._layer_count += 1
        label = self.layer_names[self.node.name]
        name = self._build_layer_name(
            [self._layer_namer.generate_identifier(f"{label}_{part}")]
            if part
            else self.translate_path(owner)
        )
        policy = _get_policy_argument(self.config)
        keywords |= policy
        for _ in range(self._time_distributed_depth):
            arguments, keywords = (build_call(class_name, *arguments, **keywords),), policy
            class_name = "layers.TimeDistributed"
        constructor = build_call(class_name, *arguments, **keywords, name=name)
        if self._is_reused or (len(owner) > 1 and not part):
            constructor = build_call("reuse", Name("shared"), constructor)
        if local_owner:
            variable = self.names[local_owner]
            if self.variables.get(local_owner) == variable:
                variable = self.namer.generate_identifier(f"{variable}_layer")
            if local_owner in self._owners:
                self.emit_statement([Name(variable)], constructor).nodes.append(local_owner)
                return self._layer_variables.setdefault(local_owner, Name(variable))
            self._extractable = Name(variable), constructor
        return constructor

    def get_tied_embedding(self) -> SourceExpr | None:
        if not self.is_tied(self.node.name):
            return None
        owner = self.graph_analysis.weight_tying.ties[self.node.name].owner
        if len(owner) > 1:
            return Name("shared").get_item(self._build_layer_name(self.translate_path(owner)))
        if owner[0] not in self._layer_variables:
            self.raise_unsupported(
                f"It shares the table of {owner[0]}, which does not run before it."
            )
        return self._layer_variables[str(owner[0])]

    def emit_intermediate(self, value: SourceExpr) -> SourceExpr:
        variable = self.variables[self.node.name]
        has_single_input = (
            sum(map(len, self.node_inputs.values())) == 1 and not self._time_distributed_depth
        )
        if not has_single_input:
            return self.assign_variable(self.names[self.node.name], value)
        self.emit_statement([Name(variable)], value)
        return Name(variable)

    def is_input_non_negative(self) -> bool:
        source = self.graph_analysis.results[
            self.dataflow.get_node_sources(self.node)[0].node
        ].config
        if source.layer_class.type_name == "ReLU":
            return not source.values["negative_slope"] and not source.raw_params.get(
                "negative_slope"
            )
        rectified = source.raw_params.get("activation") in ("relu", "relu6")
        rectified = rectified and source.layer_class.has_output_activation
        return rectified and source.layer_class.category in ("Core", "Convolution", "Activation")

    def force_shape(self, value: SourceExpr, output: int = 0) -> SourceExpr:
        shape = _get_static_shape(self.result.outputs[output])
        return self.build_layer("Shaped", shape, part="shape")(
            self.assign_variable("result", value)
        )

    def get_anchor_tensor(self) -> SourceExpr:
        if not self.inputs:
            self.raise_unsupported(
                "Keras reaches a Constant only from an input. Add an Input to its graph."
            )
        return self._preserve_input(self.inputs[0])

    def apply_per_step(self, config: LayerConfig, step: TensorSpec) -> SourceExpr:
        outer_config, outer_inputs, previous_layer_count = (
            self.config,
            self.node_inputs,
            self._layer_count,
        )
        sequence = self.get_input_variable("input")
        self.config = config
        self.node_inputs = {
            "input": [
                TensorVariable(sequence.name, step, sequence.mask if step.mask_rank else None)
            ]
        }
        self._time_distributed_depth += 1
        result: SourceExpr = self.bind_layer(config).to_keras(self)
        self._time_distributed_depth -= 1
        self.config, self.node_inputs = outer_config, outer_inputs
        if (
            self._layer_count > previous_layer_count
            or self.get_owner_path()[0] in self._layer_variables
            or result == sequence.name
        ):
            return result
        if result is self._wrapped_call and not self.resolve_runtime_sizes(result):
            output = self.result.outputs[0]
            shape = (output[0], *output[self._time_distributed_depth + 2 :])
            step_output = TensorSpec(shape, output.dtype)
            result = build_function_layer(self, result, step_output, is_named=False) or result
        function = LambdaExpr("t", result.substitute_nodes({sequence.name: Name("t")}))
        inner = build_call(
            "build_step_model",
            function,
            _get_static_shape(step),
            dtype=omit_default(step.dtype, "float32"),
        )
        return self.build_layer("layers.TimeDistributed", inner)(sequence.name)

    def emit_statement(
        self,
        targets: Sequence[SourceExpr],
        value: SourceExpr,
        result_value: TensorVariable | None = None,
    ) -> Statement:
        statement = super().emit_statement(targets, value, result_value)
        statement.extractable, self._extractable = (
            (self._extractable, None) if result_value else (None, self._extractable)
        )
        return statement

    def read_size(self, name: str) -> SourceExpr:
        source = self.require_size_source(name, self.program.top.inputs)
        shape = build_call("ops.shape", self.get_size_argument(name))
        return source.solve_symbol(shape.get_item(source.axis))

    def get_size_argument(self, name: str) -> SourceExpr:
        """Return the model input that determines the size `name`. Symbolic tensors lack sizes."""
        inputs = self.program.top.inputs
        index = self.require_size_source(name, inputs).input_index
        if not self.path:
            return self._preserve_input(inputs[index])
        if index not in self._model_inputs:
            self._model_inputs[index] = Name(self.namer.generate_identifier("model_input"))
        return self.size_parameters.setdefault(name, self._model_inputs[index])

    def wrap_function(self, call: SourceExpr) -> SourceExpr:
        self._wrapped_call = call
        return call

    def substitute_runtime_sizes(
        self, source: SourceExpr, result_value: TensorVariable | None
    ) -> SourceExpr:
        """Wrap `source` in a layer if it reads sizes, or was passed to `wrap_function`."""
        sizes = self.resolve_runtime_sizes(source)
        if not sizes and source is not self._wrapped_call:
            return source
        if result_value and (call := build_function_layer(self, source, result_value.tensor)):
            return call
        if (
            result_value is None
            or "layers" in collect_names([source])
            or len(self.result.outputs) > 1
        ):
            self.raise_unsupported(
                "Keras needs fixed numbers in its parameters. Give their names a value."
            )
        tensors = sorted(
            {self.get_input_variable("input").name.text} | collect_names(sizes.values()) - {"ops"}
        )
        items: dict[SourceExpr, SourceExpr] = {
            Name(name): Name("t").get_item(i) for i, name in enumerate(tensors)
        }
        lambda_body = source.substitute_nodes(sizes).substitute_nodes(items)
        shape = _get_static_shape(result_value.tensor)[1:]
        function = self.build_layer(
            "layers.Lambda", LambdaExpr("t", lambda_body), output_shape=shape
        )
        return function([Name(name) for name in tensors])

    def build_subnet_call(
        self,
        inner: Emitter,
        tensors: Sequence[SourceExpr],
        settings: Mapping[str, Any],
        span: range,
    ) -> tuple[ForLoop | None, SourceExpr]:
        steps: list[str | int | SourceExpr] = [*self.translate_path(self.get_owner_path())]
        loop = None
        if len(span) > 1:
            is_full_range = len(span) == len(self.result.subnet_analyses)
            bounds = [self.config.values["repeat"]] if is_full_range else [span.start, span.stop]
            steps, loop = (
                [*steps, Name("i")],
                ForLoop("i", build_call("range", *bounds[not bounds[0] :])),
            )
        elif len(self.result.subnet_analyses) > 1:
            steps.append(span.start)
        assert isinstance(inner, KerasEmitter)
        shared = Name("shared") if inner._is_reused else OMITTED
        function = Name(self.program.register_definition(inner))
        return loop, function(
            *tensors, **settings, name=self._build_layer_name(steps), shared=shared
        )

    def get_path_component(self, node: str) -> str:
        return self.layer_names[node]

    def build_weight_key(self, steps: Sequence[str]) -> str:
        return _NAME_SEPARATOR.join(steps) + "/"

    def build_return_value(self) -> SourceExpr:
        flow = self.dataflow
        used_outputs = {
            *flow.outputs,
            *[source for node in flow.scheduled_nodes for source in flow.get_node_sources(node)],
        }
        # Keras would prune the layers that produce these tensors, and lose their weights.
        unused_tensors = [
            self._preserve_input(value) if source.node not in self.subnet_emitters else value.name
            for source, value in self.values.items()
            if source not in used_outputs
            and (source.node in self.subnet_emitters or source.node not in flow.live_nodes)
        ]
        outputs = [value.name for value in self.results]
        if unused_tensors:
            ignore = build_call(
                "Ignore",
                name=self._build_layer_name([self._layer_namer.generate_identifier("ignore")]),
            )
            ignore = build_call("reuse", Name("shared"), ignore) if self._is_reused else ignore
            outputs[0] = ignore(outputs[0], unused_tensors)
        if self.path:
            masks = [self.results[at].mask for at in self.get_returned_mask_indices()]
            return build_bare_tuple([*outputs, *masks])
        if not self.inputs:
            self.raise_unsupported("A Keras model needs an input. Add an Input.")
        sides = [value.name for value in self.inputs], outputs
        return build_call("keras.Model", *[side[0] if len(side) == 1 else side for side in sides])

    def iter_definition_lines(self) -> Iterator[SourceLine]:
        parameters = [*self.get_tensor_parameters(), "*", *self.get_used_parameters(), "name"]
        parameters += ["shared"] * self._is_reused
        inputs = [node.name for node in self.dataflow.inputs]
        yield from ((line, inputs) for line in format_signature(self.name, parameters, 0))
        yield from self._iter_body_lines(self.statements)

    def iter_main_lines(self, loads_weights: bool) -> Iterator[SourceLine]:
        *statements, last = self.statements
        if loads_weights:
            statements += [
                Statement([Name("model")], last.value, last.nodes),
                Statement(
                    [],
                    build_call("load_weights", Name("model"), Name("WEIGHTS")),
                    self.get_define_weights_names(),
                ),
            ]
            last = Statement([], Name("model"), is_return=True)
        yield "def build_model():", ()
        yield from self._iter_body_lines([*statements, last])

    def _iter_body_lines(self, statements: Iterable[Statement]) -> Iterator[SourceLine]:
        yield from ((line, ()) for line in format_docstring(self.get_description(), 1))
        if "shared" in self.used_names and not self._is_reused:
            yield "    shared = {}", ()
        for statement in statements:
            yield from ((line, statement.nodes) for line in format_statement(statement, 1))

    def _build_layer_name(self, steps: Sequence[str | int | SourceExpr]) -> SourceExpr:
        path = [Name("name"), *steps] if self.path else steps
        parts = join_parts(
            _NAME_SEPARATOR, [str(step) if isinstance(step, int) else step for step in path]
        )
        has_variable = any(isinstance(part, Name) for part in parts)
        return FormattedString(tuple(parts)) if has_variable else to_expr(render_parts(parts))

    def _preserve_input(self, value: TensorVariable) -> SourceExpr:
        """Return a variable that holds the input `value` and is never reassigned."""
        if value.name != Name("x"):
            return value.name
        if "" not in self._layer_variables:
            self._layer_variables[""] = Name(self.namer.generate_identifier("inputs"))
            self.statements.insert(0, Statement([self._layer_variables[""]], value.name))
        return self._layer_variables[""]


def _get_policy_argument(config: LayerConfig) -> dict[str, object]:
    """Return the `dtype` keyword argument for the layer's dtype policy, if it has one."""
    policy = config.raw_params.get(DTYPE_POLICY)
    return {"dtype": policy} if policy else {}


def _get_static_shape(tensor: TensorSpec) -> tuple[int | None, ...]:
    return tuple(map(get_static_value, tensor.shape))


def _find_shared_subnets(program: ScriptProgram) -> set[str]:
    """Return the subnets whose layers have several call sites, and so must be cached."""
    if program.shared_subnets is None:
        diagram, subnets = program.analysis.diagram, program.metadata.subnets
        pending = [
            owner.type
            for graph_id, node in diagram.iter_all_nodes()
            if node.shares and (owner := diagram.get_graph(graph_id).nodes.get(str(node.shares[0])))
        ]
        program.shared_subnets = set()
        for name in pending:
            if name in subnets and name not in program.shared_subnets:
                program.shared_subnets.add(name)
                pending += {node.type for node in diagram.get_graph(name).nodes.values()}
    return program.shared_subnets


def find_colliding_names(program: ScriptProgram) -> set[str]:
    """Return the layer names that collide with Keras's operation names, such as `add_7`."""
    emitters = [*program.definitions.values(), program.top]
    operations = {"get_item"}
    for statement in (statement for emitter in emitters for statement in emitter.statements):
        for node in statement.value.walk_nodes():
            match node:
                case Attribute(value=Name(identifier="ops"), name=name) | BinaryOp(operator=name):
                    operations.update([name, *_OPERATIONS.get(name, ())])
    assert isinstance(program.top, KerasEmitter)
    labels = program.top.layer_names.values()
    return {name for name in labels if re.sub(r"_\d+$", "", name) in operations}
