"""Emit subnet calls, and loops over their repeats."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.codegen.python.constant_names import name_size_by_formula
from haibal_gui.codegen.python.dataflow import NodeOutput
from haibal_gui.codegen.python.emitter import Emitter, TensorVariable
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.core.lowering.source_expr import Name, SourceExpr, to_expr
from haibal_gui.core.sizes.traced import Size
from haibal_gui.model.nodes import replace


class SubnetCallEmitter(Emitter):
    """Adds subnet calls to `Emitter`. The Keras and PyTorch emitters extend this class."""

    program: ScriptProgram

    def emit_subnet_instance(self) -> None:
        """Emit the current node's calls. Consecutive identical repeats become one loop."""
        node, repeat_analyses = self.node, self.result.subnet_analyses
        inputs = [self.get_input_variable(port) for port in self.config.layer_class.ports]
        names = self.allocate_output_variables()
        masks: dict[int, SourceExpr] = {}
        if len(repeat_analyses) > 1:
            self._emit_loop_variables(inputs, names, masks)
        repeats: list[tuple[Emitter, dict[str, Any]]] = []
        calls: list[
            tuple[Emitter, list[SourceExpr], list[SourceExpr], dict[str, Any], list[TensorVariable]]
        ] = []
        for index, graph_analysis in enumerate(repeat_analyses):
            inner = self._get_subnet_emitter(graph_analysis, inputs, index)
            settings = self._get_subnet_arguments(inner, inputs)
            pairs = list(zip(inputs, inner.inputs, strict=True))
            tensors = [self.convert_layout(value, parameter.layout) for value, parameter in pairs]
            tensors += [
                to_expr(value.mask) for value, parameter in pairs if inner.is_mask_used(parameter)
            ]
            tensors += {
                parameter: self.get_size_argument(name)
                for name, parameter in inner.size_parameters.items()
            }.values()
            for slot in inner.get_returned_mask_indices():
                masks[slot] = masks.get(slot) or Name(
                    self.namer.generate_identifier(f"{names[slot]}_mask")
                )
            targets = names + [masks[slot] for slot in inner.get_returned_mask_indices()]
            outputs = _build_call_outputs(
                inner, names, masks, inputs, self.program.sizes | settings
            )
            passed = {name: settings[name] for name in inner.get_used_parameters()}
            repeats.append((inner, passed))
            calls.append((inner, targets, tensors, passed, outputs))
            inputs[: len(outputs)] = outputs[: len(inputs)]
        self.subnet_emitters[node.name] = [inner for inner, _ in repeats]
        self.declare_repeats(repeats, self.config.values["repeat"])

        def get_call_key(index: int) -> object:
            inner, targets, tensors, passed, _ = calls[index]
            return targets, self.build_subnet_call(inner, tensors, passed, range(len(calls)))

        for _, group in groupby(range(len(calls)), get_call_key):
            indices = list(group)
            inner, targets, tensors, passed, outputs = calls[indices[-1]]
            loop, source = self.build_subnet_call(
                inner, tensors, passed, range(indices[0], indices[-1] + 1)
            )
            statement = self.emit_statement(targets, source, outputs[0])
            statement.loop = loop
            if loop and calls[indices[0]][4][0].tensor != outputs[0].tensor:
                statement.shape = []
        self.values |= {NodeOutput(node.name, slot): value for slot, value in enumerate(outputs)}

    def _emit_loop_variables(
        self, inputs: list[TensorVariable], names: list[SourceExpr], masks: dict[int, SourceExpr]
    ) -> None:
        """Assign the loop-carried inputs to the variables that each repeat overwrites."""
        inner = self._get_subnet_emitter(self.result.subnet_analyses[0], inputs, 0)
        for slot, (name, value) in enumerate(zip(names, inputs, strict=False)):
            layout, mask = inner.inputs[slot].layout, value.mask
            if (source := self.convert_layout(value, layout)) != name:
                self.emit_statement([name], source)
            if mask and slot in inner.get_returned_mask_indices():
                mask = masks[slot] = self.unpack_values(mask, f"{name}_mask")[0]
            inputs[slot] = TensorVariable(name, value.tensor, mask, layout)

    def _get_subnet_emitter(
        self, graph_analysis: GraphAnalysis, inputs: list[TensorVariable], index: int
    ) -> Emitter:
        """Return the emitter of repeat `index`, for input layouts that avoid conversions."""
        step = (index,) if len(self.result.subnet_analyses) > 1 else ()
        path = (*self.path, self.node.name, *step)
        layouts = [value.layout for value in inputs]
        if (
            owner_emitters := self.subnet_emitters.get(str(self.get_owner_path()[0]))
            if len(self.get_owner_path()) == 1
            else None
        ):
            layouts = [value.layout for value in owner_emitters[index].inputs]
            return self.program.get_emitter(graph_analysis, path, layouts)
        candidate = self.program.get_emitter(graph_analysis, path, layouts)
        for slot, (parameter, result) in enumerate(
            zip(candidate.inputs, candidate.results, strict=False)
        ):
            if (
                parameter.name in candidate.converted_variables
                and parameter.tensor.rank == result.tensor.rank
            ):
                layouts[slot] = result.layout
        return self.program.get_emitter(graph_analysis, path, layouts)

    def _get_subnet_arguments(self, inner: Emitter, inputs: list[TensorVariable]) -> dict[str, Any]:
        """Return the value of each subnet parameter, in the calling graph's names."""
        config = self.config
        tensors = dict(
            zip(config.layer_class.ports, (value.tensor for value in inputs), strict=True)
        )
        defaults = self.program.metadata.subnets[config.layer_class.type_name].params
        passed = {
            key: config.values[key] for key in defaults if config.raw_params.get(key) is not None
        }
        settings = {}
        value: Any
        for name, source in inner.parameter_sources.items():
            if not isinstance(source, str):
                value = tensors[source[0]][source[1]]
            elif source in passed:
                value, raw = passed[source], config.raw_params[source]
                if (
                    isinstance(value, bool)
                    and isinstance(raw, str)
                    and raw in self.constant_namer.names
                ):
                    value = Name(self.constant_namer.names[raw])
            else:
                value = self._get_default_argument(source, defaults, passed)
            settings[name] = value
        return settings

    def _get_default_argument(
        self, name: str, defaults: dict[str, Any], passed: dict[str, Any]
    ) -> Any:
        value, raw = self.config.values[name], defaults[name]
        if not isinstance(raw, str):
            return value
        constants = self.program.constant_namer
        if raw == name or raw not in defaults:
            if raw in constants.names:
                return constants.name_value(value, raw)
            scope = {
                key: constants.name_value(constants.scope[key], key) for key in constants.names
            }
            scope |= {key: self.config.values[key] for key in defaults}
            return name_size_by_formula(value, raw, scope) if type(value) is int else value
        return passed.get(raw, value)


def _build_call_outputs(
    inner: Emitter,
    names: list[SourceExpr],
    masks: dict[int, SourceExpr],
    inputs: list[TensorVariable],
    settings: dict[str, Any],
) -> list[TensorVariable]:
    """Return the outputs of `inner`, with sizes expressed in the calling graph's names."""

    def rename_size(size: Size) -> Size:
        return name_size_by_formula(size, to_expr(size).text, settings)

    returned = inner.get_returned_mask_indices()
    return [
        TensorVariable(
            names[slot],
            replace(value.tensor, shape=tuple(map(rename_size, value.tensor.shape))),
            masks[slot] if slot in returned else value.mask and inputs[slot].mask,
            value.layout,
        )
        for slot, value in enumerate(inner.results)
    ]
