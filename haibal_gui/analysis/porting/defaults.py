"""Parameters whose default differs between Keras and PyTorch, which weights cannot decide."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from haibal_gui.analysis.graph_analysis import NodeResult
from haibal_gui.analysis.porting.ported_layers import PortedLayers
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.core.diagnostics import CompositeFix, Diagnostic, QuickFix, SetDefaults, SetParams
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_count, format_list, to_text

FRAMEWORKS = {"pytorch": "PyTorch", "keras": "Keras"}
DEFAULTS_KEY = "defaults"  # The diagram file's key for the saved answer.

_LISTED_LAYER_COUNT = 3


class DefaultMismatch(NamedTuple):
    """A layer, and the parameter values that the corresponding PyTorch module has by default."""

    path: NodePath
    config: LayerConfig
    pytorch_params: Mapping[str, Any]

    def __str__(self) -> str:
        differences = "; ".join(_describe_differences(self.config, self.pytorch_params))
        return f"{format_path(self.path)} ({differences})"


def iter_mismatches(graph: UnfoldedGraph) -> Iterator[DefaultMismatch]:
    """Yield each layer that computes something else than PyTorch's module does by default."""
    params_by_result: dict[NodeResult, dict[str, Any]] = {}
    for path, (_, _, result) in graph.layers.items():
        if result not in params_by_result:
            layer = result.config.bind_inputs(result.inputs)
            params_by_result[result] = layer.get_pytorch_params(result.config.raw_params)
        if params := params_by_result[result]:
            yield DefaultMismatch(path, result.config, params)


def find_unresolved_defaults(graph: UnfoldedGraph, ported: PortedLayers) -> list[DefaultMismatch]:
    """Return the ported mismatches, unless the saved answer keeps Keras's defaults."""
    is_answered = graph.root.context.diagram.metadata.extra.get(DEFAULTS_KEY) == "keras"
    return [] if is_answered else find_ported_mismatches(graph, ported)


def find_ported_mismatches(graph: UnfoldedGraph, ported: PortedLayers) -> list[DefaultMismatch]:
    """Return the mismatches in the ported part of the model, once for each node of a subnet."""
    mismatches: dict[object, DefaultMismatch] = {}
    for mismatch in iter_mismatches(graph):
        graph_analysis, node, _ = graph.layers[mismatch.path]
        if (graph_analysis.graph_id, node.name) not in mismatches and ported.is_in_ported_model(
            mismatch.path
        ):
            mismatches[graph_analysis.graph_id, node.name] = mismatch
    return list(mismatches.values())


def create_defaults_fix(framework: str, mismatches: list[DefaultMismatch]) -> CompositeFix:
    """Return the fix that saves `framework` as the answer, and applies it to `mismatches`."""
    label = f"Use {FRAMEWORKS[framework]}'s defaults"
    steps: list[tuple[NodePath, QuickFix]] = [((), SetDefaults(label, framework))]
    if framework == "pytorch":
        steps += [
            (mismatch.path, SetParams(label, mismatch.pytorch_params)) for mismatch in mismatches
        ]
    return CompositeFix(label, tuple(steps))


def describe_mismatches(mismatches: list[DefaultMismatch]) -> str:
    layers = format_list(
        map(str, mismatches), maximum=_LISTED_LAYER_COUNT, total_count=len(mismatches)
    )
    layer_count = format_count(len(mismatches), "layer")
    return f"The weights are from PyTorch, whose defaults differ in {layer_count}: {layers}."


def create_defaults_error(mismatches: list[DefaultMismatch]) -> Diagnostic:
    """Return the one error that asks which framework's defaults apply to `mismatches`."""
    return Diagnostic(
        "error",
        describe_mismatches(mismatches),
        "Choose the defaults that the model was trained with: pytorch or keras (--defaults in "
        "commands, defaults= in Python).",
        quick_fixes=tuple(create_defaults_fix(framework, mismatches) for framework in FRAMEWORKS),
    )


def _describe_differences(config: LayerConfig, pytorch_params: Mapping[str, Any]) -> Iterator[str]:
    for name, value in pytorch_params.items():
        current = config.values[name]
        if isinstance(current, LayerConfig):
            changes = {k: v for k, v in value["params"].items() if v != current.raw_params.get(k)}
            yield from _describe_differences(current, changes)
        else:
            keras_text, pytorch_text = to_text(current, nested=True), to_text(value, nested=True)
            yield f"{name}: {keras_text} in Keras, {pytorch_text} in PyTorch"
