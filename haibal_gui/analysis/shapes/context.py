"""The state that all graph analyses of a diagram share, and inference of subnet instances."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult
from haibal_gui.analysis.shapes.incremental import IncrementalAnalysis
from haibal_gui.analysis.weights.source_validation import SourceValidator
from haibal_gui.core import limits
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.parsing import Scope, evaluate_variables
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import REPEAT, bind_subnet_params, get_layer_class


class AnalysisContext:
    """The variables, layer classes, subnet analyses and node limit of one diagram's analysis."""

    def __init__(
        self, diagram: Diagram, size_overrides: Mapping[str, Any], source_validator: SourceValidator
    ) -> None:
        self.diagram = diagram
        self.source_validator = source_validator
        self.variables_key = repr(
            variables := {**diagram.metadata.variables, **size_overrides}
        )  # A cache key.
        self.scope = evaluate_variables(variables, {})
        self.scheduled_count = 0  # The nodes that the latest pass has scheduled for inference.
        self._completed_count = 0
        self._progress: ProgressCallback = ignore_progress
        self._layer_classes: dict[str, type[Layer]] = {}
        # Weak, because results own the analyses in use, and those refer to this context.
        self._subnet_analyses: WeakValueDictionary[tuple[Any, ...], IncrementalAnalysis] = (
            WeakValueDictionary()
        )
        self._remaining_node_count = limits.MAX_NODE_COUNT

    @contextmanager
    def run_pass(self, progress: ProgressCallback = ignore_progress) -> Iterator[None]:
        """Run one inference pass, with its own node limit and counters."""
        self._progress, self._remaining_node_count = progress, limits.MAX_NODE_COUNT
        self.scheduled_count = self._completed_count = 0
        try:
            yield
        finally:
            self._progress = ignore_progress

    def report_progress(self, batch_size: int) -> None:
        """Report the progress of the pass before `batch_size` scheduled nodes are inferred."""
        self._progress(self._completed_count / self.scheduled_count, "")
        self._completed_count += batch_size

    def list_subnet_analyses(self) -> list[IncrementalAnalysis]:
        """Return the subnet analyses in use, each before any that could contain it."""
        return sorted(
            self._subnet_analyses.values(), key=lambda b: self._depths.get(b.graph_id, math.inf)
        )

    def has_same_interface(self, subnet: str, check_nesting: bool) -> bool:
        """Return whether `subnet` has unchanged ports and, if `check_nesting`, unchanged depths."""
        previous_class = self._layer_classes.get(subnet)
        if previous_class is None or _get_interface(previous_class) != _get_interface(
            get_layer_class(self.diagram, subnet)
        ):
            return False
        return not check_nesting or self._depths == compute_nesting_depths(self.diagram)

    def get_layer_class(self, type_name: str) -> type[Layer]:
        layer_class = self._layer_classes.get(type_name)
        if layer_class is None:
            layer_class = self._layer_classes[type_name] = get_layer_class(self.diagram, type_name)
        return layer_class

    def parse_instance_config(
        self, layer_class: type[Layer], raw_params: Mapping[str, Any], scope: Scope
    ) -> LayerConfig:
        """Parse the parameters of a subnet instance.

        Explicit values are evaluated in `scope`; defaults may refer to the other parameters.
        """
        config = parse_config(layer_class, raw_params, scope)
        defaults = self.diagram.metadata.subnets[layer_class.type_name].params
        config.values.update(bind_subnet_params(config, defaults, self.scope))
        if (
            self._depths.get(layer_class.type_name, limits.MAX_NESTING_DEPTH + 1)
            > limits.MAX_NESTING_DEPTH
        ):
            message = (
                f"{layer_class.title} nests more than {limits.MAX_NESTING_DEPTH} subnets deep."
                if layer_class.type_name in self._depths
                else f"{layer_class.title} contains itself, or a subnet that does."
            )
            config.errors = (
                *config.errors,
                Diagnostic("error", message, "Remove the inner instance."),
            )
        return config

    def get_subnet_analysis(
        self, config: LayerConfig, input_tensors: Mapping[str, TensorSpec]
    ) -> GraphAnalysis:
        """Return the analysis of an instance's subnet.

        An Input that is not in `input_tensors` keeps its own shape.
        """
        subnet_params = {name: value for name, value in config.values.items() if name != REPEAT}
        graph_id = config.layer_class.type_name
        key = (graph_id, repr(subnet_params), *input_tensors.items())
        graph_analysis = self._subnet_analyses.get(key)
        if graph_analysis is None:
            self._remaining_node_count -= len(self.diagram.get_graph(graph_id).nodes)
            graph_analysis = self._subnet_analyses[key] = IncrementalAnalysis(
                self, graph_id, {**self.scope, **subnet_params}, input_tensors
            )
        return graph_analysis

    def infer_instance(self, config: LayerConfig, inputs: Mapping[str, TensorSpec]) -> NodeResult:
        """Infer a subnet instance.

        The outputs of each repeat replace the first inputs of the next, and the remaining inputs
        are passed to every repeat.
        """
        graph_analyses: list[GraphAnalysis] = []
        outputs: list[TensorSpec] = []
        input_tensors, repeat = dict(inputs), config.values[REPEAT]
        while len(graph_analyses) < repeat:
            if self._remaining_node_count < 0:
                return _create_limit_result(
                    config, inputs, f"{limits.MAX_NODE_COUNT:,} distinct nodes"
                )
            graph_analyses.append(self.get_subnet_analysis(config, input_tensors))
            output_results = [graph_analyses[-1].results[name].outputs for name in config.outputs]
            outputs = [tensors[0] for tensors in output_results] if all(output_results) else []
            next_inputs = {
                **input_tensors,
                **dict(zip(config.layer_class.ports, outputs, strict=False)),
            }
            if not all(output_results):
                break
            if next_inputs == input_tensors:
                graph_analyses += graph_analyses[-1:] * (repeat - len(graph_analyses))
            input_tensors = next_inputs
        repeat_counts = Counter(graph_analyses)
        if (
            sum(
                graph_analysis.count_unfolded_nodes() * count
                for graph_analysis, count in repeat_counts.items()
            )
            > limits.MAX_EXPANDED_NODE_COUNT
        ):
            return _create_limit_result(config, inputs, f"{limits.MAX_EXPANDED_NODE_COUNT:,} nodes")
        parameters = sum(
            graph_analysis.costs.get_total().parameters * count
            for graph_analysis, count in repeat_counts.items()
        )
        return NodeResult(
            config, inputs, outputs, parameters=parameters, subnet_analyses=graph_analyses
        )

    @cached_property
    def _depths(self) -> Mapping[Any, int]:
        return compute_nesting_depths(self.diagram)


def _get_interface(instance: Any) -> tuple[list[str], tuple[str, ...]]:
    return list(instance.ports), instance.output_node_names


def compute_nesting_depths(diagram: Diagram) -> dict[str, int]:
    """Return the nesting depth of each subnet. Recursive subnets are omitted."""
    subnets = diagram.metadata.subnets
    inner = {
        name: {node.type for node in diagram.get_graph(name).nodes.values() if node.type in subnets}
        for name in subnets
    }
    parents: dict[str, list[str]] = {name: [] for name in subnets}
    for name, children in inner.items():
        for child in children:
            parents[child].append(name)
    ready = [name for name, children in inner.items() if not children]
    depths = dict.fromkeys(ready, 1)
    for name in ready:
        for parent in parents[name]:
            inner[parent].remove(name)
            if not inner[parent]:
                depths[parent] = depths[name] + 1
                ready.append(parent)
    return depths


def _create_limit_result(
    config: LayerConfig, inputs: Mapping[str, TensorSpec], limit: str
) -> NodeResult:
    message = f"With every repeat expanded, the subnets exceed {limit}."
    return NodeResult(
        config, inputs, diagnostics=[Diagnostic("error", message, "Use fewer repeats.", REPEAT)]
    )
