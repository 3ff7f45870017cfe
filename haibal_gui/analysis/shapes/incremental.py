"""Incremental shape inference for one graph."""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Iterable, Mapping
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult, SharedContext
from haibal_gui.analysis.weights.definitions import DefinitionValidator
from haibal_gui.analysis.weights.tying import update_ties
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.layer.config import SHAPE_NEUTRAL_ARGUMENTS, LayerConfig, parse_config
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import (
    find_closest_match,
    format_count,
    format_list,
    format_suggestion,
)
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.layer_classes import SubnetInstance, UnknownLayer
from haibal_gui.model.nodes import Node

_PROGRESS_INTERVAL_NODES = 64  # The number of nodes inferred between two progress reports.


class IncrementalAnalysis(GraphAnalysis):
    """A graph analysis that infers its own results, and updates them after edits."""

    def __init__(
        self,
        context: SharedContext,
        graph_id: GraphId,
        scope: Scope,
        input_tensors: Mapping[str, TensorSpec],
        previous: IncrementalAnalysis | None = None,
    ) -> None:
        """Infer every node. The caches of `previous`, an analysis of the same graph, are reused."""
        super().__init__(context, graph_id, scope, input_tensors)
        self._definition_validator = DefinitionValidator()
        self._config_cache: dict[tuple[str, str], LayerConfig] = {}
        self._result_cache: dict[tuple[Any, ...], NodeResult] = {}
        self._instance_cache_keys: list[tuple[Any, ...]] = []  # The cache keys of subnet instances.
        if (
            previous
            and previous.context.variables_key == context.variables_key
            and not previous._is_cache_full()
        ):
            self._copy_caches(previous)
        context.scheduled_count += len(self.graph.nodes)
        self._cyclic_nodes = self.graph.cyclic_nodes
        results, infer_node, order = (
            self.results,
            self._infer_node,
            self.graph.list_in_topological_order(),
        )
        for start in range(0, len(order), _PROGRESS_INTERVAL_NODES):
            context.report_progress(min(len(order) - start, _PROGRESS_INTERVAL_NODES))
            for node in order[start : start + _PROGRESS_INTERVAL_NODES]:
                results[node.name] = infer_node(node)
        self._evict_instances()
        self._validate_weights(
            {
                name
                for name, node in self.graph.nodes.items()
                if (result := results[name]).diagnostics
                or result.subnet_analyses
                or node.shares
                or node.extra
                or node.type == "DefineWeights"
                or node.type in context.diagram.metadata.subnets
            }
        )

    def refresh(self, edited_nodes: Iterable[str]) -> set[str]:
        """Infer `edited_nodes` and their affected descendants. Return the nodes that changed."""
        if self._is_cache_full():
            self._config_cache.clear()
            self._result_cache.clear()
        cyclic, self._cyclic_nodes = self._cyclic_nodes, self.graph.cyclic_nodes
        changed = set(edited_nodes) | (cyclic ^ self._cyclic_nodes)
        try:
            self._propagate_changes(changed)
        finally:
            self._evict_instances()
        return self._validate_weights(changed)

    def predict_changed_outputs(self, edited_nodes: Mapping[str, Node | None]) -> set[str]:
        """Return the `edited_nodes` whose consumers would see other outputs after the edit.

        The edit is not yet applied, and None is a removal. Only `edited_nodes` are inferred.
        Subnet instances are not, and always count as changed.
        """
        nodes = {name: node for name, node in edited_nodes.items() if node}
        preview, topological_index, changed = (
            copy.copy(self),
            self.graph.topological_index,
            edited_nodes.keys() - nodes,
        )
        sources = {source for node in nodes.values() for source in node.get_sources()} - changed
        preview.results = {name: self.results[name] for name in sources if name in self.results}
        for name in sorted(nodes, key=lambda name: topological_index.get(name, -math.inf)):
            if nodes[name].type in self.context.diagram.metadata.subnets:
                changed.add(name)
                continue
            result = preview.results[name] = preview._infer_node(nodes[name])
            if name not in self.results or _get_output_signature(
                self.results[name]
            ) != _get_output_signature(result):
                changed.add(name)
        return changed

    def _is_cache_full(self) -> bool:
        return len(self._result_cache) > 4 * len(self.results) + 4096

    def _copy_caches(self, previous: IncrementalAnalysis) -> None:
        """Copy the cache entries of built-in layers. Those of subnets may be stale."""
        layer_classes = {
            layer_class
            for name, layer_class in LAYER_REGISTRY.items()
            if self.context.get_layer_class(name) is layer_class
        }
        # Each cache is copied atomically, since the GUI thread may be modifying it.
        self._config_cache = {
            k: v for k, v in previous._config_cache.copy().items() if v.layer_class in layer_classes
        }
        self._result_cache = {
            k: v
            for k, v in previous._result_cache.copy().items()
            if v.config.layer_class in layer_classes
        }

    def _propagate_changes(self, changed: set[str]) -> None:
        """Infer `changed` and their affected descendants, and add those to `changed`."""
        graph, results, topological_index = self.graph, self.results, self.graph.topological_index
        queued = {name for name in changed if name in topological_index}
        for name in changed - queued:
            results.pop(name, None)
            queued.update(graph.get_consumers(name))
        heap = sorted((topological_index[name], name) for name in queued)
        while heap:
            name = heapq.heappop(heap)[1]
            previous_result = results.get(name)
            result = results[name] = self._infer_node(graph.nodes[name])
            if result is previous_result:
                continue
            changed.add(name)
            # Propagation stops where the state that consumers depend on is unchanged.
            if previous_result is None or _get_output_signature(
                previous_result
            ) != _get_output_signature(result):
                for consumer in graph.get_consumers(name):
                    if consumer not in queued:
                        queued.add(consumer)
                        heapq.heappush(heap, (topological_index[consumer], consumer))
        self.context.scheduled_count += len(queued)

    def _evict_instances(self) -> None:
        """Evict the cached results of instances.

        An edit inside a subnet would make them stale, and they keep graph analyses alive.
        """
        while self._instance_cache_keys:
            del self._result_cache[self._instance_cache_keys.pop()]

    def _validate_weights(self, changed: set[str]) -> set[str]:
        """Validate ties and definitions, which never changes a tensor.

        Return `changed`, extended by the nodes whose validation results changed.
        """
        changed |= update_ties(self, changed)
        changed |= self._definition_validator.refresh(self, changed)
        self._update_node_indexes(changed)
        self.costs.invalidate_nodes(changed)
        self._unfolded_node_count = None
        return changed

    def _infer_node(self, node: Node) -> NodeResult:
        params_repr = repr(node.params)
        if node.name in self.input_tensors:
            tensor = self.input_tensors[node.name]
            return NodeResult(
                parse_config(LAYER_REGISTRY["Input"], {}, {}), {}, [tensor], is_subnet_port=True
            )
        if node.name in self._cyclic_nodes:
            return self._create_blocked_result(node, params_repr)
        key: list[Any] = [node.type, params_repr]
        for port, wires in node.inputs.items():
            key.append(port)
            for wire in wires:
                input_tensor = self.get_tensor(wire)
                if input_tensor is None:
                    return self._create_blocked_result(node, params_repr)
                key.append(input_tensor)
        cache_key = tuple(key)
        result = self._result_cache.get(cache_key)
        if result is None:
            result = self._result_cache[cache_key] = self._compute_result(
                node, self._get_config(node, params_repr)
            )
            if result.config.layer_class.__base__ is SubnetInstance:
                self._instance_cache_keys.append(cache_key)
        return result

    def _get_config(self, node: Node, params_repr: str) -> LayerConfig:
        config = self._config_cache.get((node.type, params_repr))
        if config is None:
            layer_class = self.context.get_layer_class(node.type)
            if layer_class.__base__ is UnknownLayer:
                hint = format_suggestion(
                    node.type, [*LAYER_REGISTRY, *self.context.diagram.metadata.subnets]
                )
                message = f'This version has no layer or subnet of type "{node.type}".{hint}'
                config = LayerConfig(layer_class, node.params, {}, (Diagnostic("error", message),))
            elif layer_class.__base__ is SubnetInstance:
                config = self.context.parse_instance_config(layer_class, node.params, self.scope)
            else:
                config = parse_config(layer_class, node.params, self.scope)
            self._config_cache[node.type, params_repr] = config
        return config

    def _compute_result(self, node: Node, config: LayerConfig) -> NodeResult:
        wiring_errors = _diagnose_wiring(node, config)
        inputs = self._collect_inputs(node, config)
        diagnostics = [*config.errors, *config.non_blocking_diagnostics, *wiring_errors]
        shapeless_ports = (
            SHAPE_NEUTRAL_ARGUMENTS - config.layer_class.ports.keys() if wiring_errors else ()
        )
        if config.errors or any(error.port not in shapeless_ports for error in wiring_errors):
            return NodeResult(config, inputs, diagnostics=diagnostics)
        if config.layer_class.__base__ is SubnetInstance:
            result = self.context.infer_instance(config, inputs)
            result.diagnostics = [*diagnostics, *result.diagnostics]
            return result
        inference = infer_layer_shapes(config, inputs)
        diagnostics += inference.diagnostics
        return NodeResult(
            config,
            inputs,
            inference.outputs,
            inference.weights,
            diagnostics,
            inference.parameter_count,
            inference.macs,
        )

    def _collect_inputs(self, node: Node, config: LayerConfig) -> dict[str, Any]:
        ports, inputs = config.layer_class.ports, dict[str, Any]()
        for name, wires in node.inputs.items():
            if name in ports and wires:
                many = ports[name].is_list
                inputs[name] = (
                    tuple(map(self.get_tensor, wires)) if many else self.get_tensor(wires[0])
                )
        return inputs

    def _create_blocked_result(self, node: Node, params_repr: str) -> NodeResult:
        """Return the result of a node that is in a cycle or lacks an input tensor."""
        config = self._get_config(node, params_repr)
        diagnostics = [*config.errors, *_diagnose_wiring(node, config)]
        if node.name in self._cyclic_nodes:
            diagnostics.append(
                Diagnostic(
                    "error",
                    "This node is in a cycle: it feeds itself.",
                    "Remove a wire of the cycle.",
                )
            )
            return NodeResult(config, {}, diagnostics=diagnostics)
        waiting = None
        for input_ref, wire in node.iter_wires():
            source = self.results.get(wire.node)
            if source is None:
                message = f'{input_ref.port} is wired to "{wire.node}", which does not exist.'
            elif (
                source.get_output_index(wire.output) is None
                and source.config.layer_class.__base__ is not UnknownLayer
            ):
                output_text = f'output "{wire.output}"' if wire.output else "output"
                outputs_text = (
                    f" It has {format_list(source.config.outputs)}."
                    if source.config.outputs
                    else ""
                )
                message = f"{wire.node} has no {output_text} for {input_ref.port}.{outputs_text}"
            else:
                waiting = waiting or (None if source.outputs else source.blocked_by or wire.node)
                continue
            diagnostics.append(
                Diagnostic("error", message, "Reconnect the port.", port=input_ref.port)
            )
        if diagnostics:
            return NodeResult(
                config, {}, diagnostics=[*diagnostics, *config.non_blocking_diagnostics]
            )
        blocked = NodeResult(
            config, {}, diagnostics=config.non_blocking_diagnostics, blocked_by=waiting
        )
        return self._result_cache.setdefault((config, waiting), blocked)


def _get_output_signature(result: NodeResult) -> tuple[Any, ...]:
    """Return the part of `result` on which the results of its consumers depend."""
    return (
        result.outputs,
        result.blocked_by,
        result.config.outputs,
        result.config.layer_class.__base__ is UnknownLayer,
    )


def _diagnose_wiring(node: Node, config: LayerConfig) -> list[Diagnostic]:
    layer_class, errors, missing = config.layer_class, [], []
    for name, wires in node.inputs.items():
        port = layer_class.ports.get(name)
        if port is None and layer_class.__base__ is not UnknownLayer:
            closest_name = find_closest_match(name, layer_class.ports)
            hint = (
                f'Did you mean "{closest_name}"?'
                if closest_name
                else f"It has {format_list(layer_class.ports) or 'none'}."
            )
            errors.append(
                Diagnostic("error", f'{layer_class.title} has no port "{name}".', hint, port=name)
            )
        elif port and len(wires) > port.maximum:
            message = f"{name} takes {format_count(port.maximum, 'wire')}, but has {len(wires):,}."
            errors.append(Diagnostic("error", message, "Remove the extra wires.", port=name))
    for name, port in layer_class.ports.items():
        wire_count = len(node.inputs.get(name, ()))
        if wire_count < port.minimum:
            missing_text = f"{port.minimum - wire_count} {'more of ' * bool(wire_count)}{name}"
            missing.append(missing_text if port.is_list else port.label)
    if missing:
        errors.append(Diagnostic("error", f"connect {format_list(missing)}", is_unconnected=True))
    return errors
