"""Suggestions for two sizes that must be equal: change the upstream layer that made them differ."""

import re
from collections.abc import Iterator, Sequence
from itertools import permutations

from msgspec.structs import replace

from haibal_gui.analysis.diagnosis.suggestions import (
    Suggestion,
    build_quick_fix,
    infer_output,
    iter_params,
)
from haibal_gui.analysis.graph_analysis import NodeLocator
from haibal_gui.analysis.provenance.tracing import DerivationStep, find_origin_steps
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.layer.params import SizeParam
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import (
    Size,
    get_static_value,
    start_trace,
    sum_sizes,
    untrace_size,
)
from haibal_gui.core.text_format import format_list
from haibal_gui.layers.spatial import PaddingParam

_MAX_BRANCH_STEPS = 64


def suggest_for_sizes(
    root: NodeLocator, path: NodePath, sizes: Sequence[Size]
) -> Iterator[Suggestion]:
    """Yield suggestions for the node at `path`, whose two `sizes` differ."""
    if len(sizes) != 2:
        return
    traces = [find_origin_steps(root, path, size) for size in sizes]
    yield from _suggest_padding(root, sizes, traces)
    targets = [
        (steps[0], size, expected)
        for (steps, size), (_, expected) in permutations(zip(traces, sizes, strict=True), 2)
        if steps
    ]
    # In a residual block, the branch is changed before the layer that feeds both paths.
    if len(targets) == 2 and not _is_upstream(root, targets[1][0], targets[0][0]):
        targets.reverse()
    for step, size, expected in targets:
        if not _is_conditional(root, path, size, expected):
            yield from _suggest_count(root, step, size, expected)


def _is_conditional(root: NodeLocator, path: NodePath, size: Size, expected: Size) -> bool:
    """Return whether, with `size` corrected, the node would work only for some symbolic sizes."""
    resolved_node = root.locate(path)
    if resolved_node is None:
        return False
    inputs = dict(resolved_node.result.inputs)
    for origin in start_trace(size).origins:
        if origin.axis is not None:
            port_input = inputs[origin.name]
            tensors = list(port_input) if isinstance(port_input, tuple) else [port_input]
            shape = list(tensors[origin.slot].shape)
            shape[origin.axis] = untrace_size(expected)
            tensors[origin.slot] = replace(tensors[origin.slot], shape=tuple(shape))
            inputs[origin.name] = tuple(tensors) if isinstance(port_input, tuple) else tensors[0]
    diagnostics = infer_layer_shapes(resolved_node.result.config, inputs).diagnostics
    return any(diagnostic.severity == "note" for diagnostic in diagnostics)


def _is_upstream(root: NodeLocator, source: DerivationStep, target: DerivationStep) -> bool:
    """Return whether the node of `source` feeds that of `target`, through subnets and repeats."""
    for index, names in enumerate(zip(source.axis_ref.path, target.axis_ref.path, strict=False)):
        match names:
            case int(source_repeat), int(target_repeat) if source_repeat != target_repeat:
                return source_repeat < target_repeat
            case str(source_name), str(target_name) if source_name != target_name:
                resolved_node = root.locate(source.axis_ref.path[: index + 1])
                return resolved_node is not None and resolved_node.graph_analysis.graph.has_path(
                    source_name, target_name
                )
    return False


def _suggest_padding(
    root: NodeLocator, sizes: Sequence[Size], traces: Sequence[Sequence[DerivationStep]]
) -> Iterator[Suggestion]:
    """Use "same" padding on the windowed layers that are on only one of the two branches."""
    shared_axes = {step.axis_ref for step in traces[0]} & {step.axis_ref for step in traces[1]}
    paths: list[NodePath] = []
    unstrided_paths: list[NodePath] = []
    padded_sizes = []
    for size, steps in zip(sizes, traces, strict=True):
        differences: list[Size] = []
        for step in [s for s in steps if s.axis_ref not in shared_axes][:_MAX_BRANCH_STEPS][::-1]:
            resolved_node, axis = root.locate(step.axis_ref.path), step.axis_ref.axis
            if resolved_node is None or not any(
                isinstance(param, PaddingParam) and value != "same"
                for param, value in iter_params(resolved_node.result.config)
            ):
                continue
            padded = infer_output(resolved_node, step.axis_ref.output, "padding", "same")
            if padded is None or padded[axis] == untrace_size(step.size):
                continue
            paths.append(step.axis_ref.path)
            if "strides" not in step.size.formula:
                unstrided_paths.append(step.axis_ref.path)
                differences.append(padded[axis] - untrace_size(step.size))
        padded_sizes.append(untrace_size(size) + sum_sizes(differences))
    if unstrided_paths:
        quick_fix = build_quick_fix(root, unstrided_paths, "padding", "same")
        if padded_sizes[0] == padded_sizes[1]:
            nodes = format_list(map(format_path, unstrided_paths), maximum=3)
            yield Suggestion(quick_fix, hint=f'Set padding to "same" on {nodes} to keep the size.')
            return
        yield Suggestion(quick_fix)
    if paths != unstrided_paths:
        yield Suggestion(build_quick_fix(root, paths, "padding", "same"))


def _suggest_count(
    root: NodeLocator, step: DerivationStep, size: Size, expected: Size
) -> Iterator[Suggestion]:
    """Scale a size parameter in the formula of `step`, so that `size` becomes `expected`."""
    resolved_node, actual_count, expected_count = (
        root.locate(step.axis_ref.path),
        get_static_value(size),
        get_static_value(expected),
    )
    if resolved_node is None or not actual_count or not expected_count:
        return
    formula_names = re.findall(r"\w+", step.size.formula)
    values = {
        param.name: get_static_value(value)
        for param, value in iter_params(resolved_node.result.config)
        if isinstance(param, SizeParam) and param.name in formula_names and value is not None
    }
    for name, value in values.items():
        new_value = (value or 0) * expected_count // actual_count
        output = infer_output(resolved_node, step.axis_ref.output, name, new_value)
        if output and output[step.axis_ref.axis] == expected_count:
            quick_fix = build_quick_fix(root, [step.axis_ref.path], name, new_value)
            yield Suggestion(quick_fix, hint=f"{quick_fix.label}.")
