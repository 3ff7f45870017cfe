"""Candidate quick fixes that depend on the whole diagram. `quick_fixes` verifies them."""

from collections.abc import Iterator
from itertools import permutations

from haibal_gui.analysis.diagnosis.suggestions import find_defining_param
from haibal_gui.analysis.diagram_analysis import Analysis, Problem
from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.provenance.tracing import find_origin_steps
from haibal_gui.core.diagnostics import (
    CompositeFix,
    QuickFix,
    SetOwner,
    SetParams,
    SetType,
    SetVariables,
)
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, format_path, parse_node_path
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.text_format import find_closest_match, format_list
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import UnknownLayer
from haibal_gui.model.matching_rules import MatchingRule
from haibal_gui.model.nodes import replace

_MAX_SIZE_DISTANCE = 64


def exclude_from_checkpoint(transaction: Transaction, layer: NodePath) -> None:
    """Replace the matching rule of `layer` by one whose `keys` is None.

    A rule with counters is kept for the other repeats, since an exact rule overrides it.
    """
    metadata = transaction.diagram.metadata
    rules = (metadata.checkpoint or {}).get("matching", [])
    if metadata.checkpoint is None or not isinstance(rules, list):
        raise EditError("This fix no longer applies.")
    other_rules = [
        rule
        for rule in rules
        if not isinstance(rule, dict) or parse_node_path(rule.get("layer")) != layer
    ]
    matching = [*other_rules, MatchingRule(layer, None).to_json()]
    transaction.set_metadata(
        replace(metadata, checkpoint=metadata.checkpoint | {"matching": matching})
    )


def iter_candidate_fixes(analysis: Analysis, problem: Problem) -> Iterator[QuickFix]:
    """Yield candidates for an invalid weight tie, an unknown type or a subnet parameter."""
    resolved_node = analysis.locate(problem.path)
    if resolved_node is None:
        return
    node, subnets = resolved_node.node, analysis.diagram.metadata.subnets
    if problem.diagnostic.param == "shares" and node.shares:
        head = str(node.shares[0])
        others = (name for name in resolved_node.graph_analysis.results if name != node.name)
        if head not in resolved_node.graph_analysis.results and (
            closest_name := find_closest_match(head, others)
        ):
            owner = (closest_name, *node.shares[1:])
            yield SetOwner(f"Share the weights of {format_path(owner)}", owner)
        yield SetOwner(f"Untie the weights of {node.name}", None)
    elif issubclass(resolved_node.result.config.layer_class, UnknownLayer):
        if closest_name := find_closest_match(node.type, [*LAYER_REGISTRY, *subnets]):
            yield SetType(f"Change the type to {closest_name}", closest_name)
    else:
        yield from _iter_instance_param_fixes(analysis, problem)


def _iter_instance_param_fixes(analysis: Analysis, problem: Problem) -> Iterator[SetParams]:
    """If a subnet parameter determines one of two mismatched sizes, yield a fix that sets it to the
    other.
    """
    for size, other in permutations(problem.diagnostic.sizes, 2):
        for step in find_origin_steps(analysis.top, problem.path, size)[:1]:
            for param in step.params if get_static_value(other) else ():
                path, name = find_defining_param(analysis.top, step.axis_ref.path, param)
                if path != step.axis_ref.path:
                    label = f"Set {name} of {format_path(path)} to {other}"
                    yield SetParams(label, {name: get_static_value(other)}, path)


def iter_input_searches(analysis: Analysis, problem: Problem) -> Iterator[Iterator[QuickFix]]:
    """Yield two candidate sequences, decreasing and increasing sizes, for each Input that
    determines a mismatched size.
    """
    axes: dict[NodePath, tuple[ResolvedNode, set[int]]] = {}
    for size in problem.diagnostic.sizes:
        for step in find_origin_steps(analysis.top, problem.path, size):
            resolved_node = analysis.locate(step.axis_ref.path)
            if (
                resolved_node
                and resolved_node.node.type == "Input"
                and step.axis_ref.axis
                and get_static_value(step.size)
            ):
                axes.setdefault(step.axis_ref.path, (resolved_node, set()))[1].add(
                    step.axis_ref.axis
                )
    for path, (resolved_node, selected_axes) in axes.items():
        for direction in (-1, 1):
            yield _iter_nearby_shape_fixes(path, resolved_node, selected_axes, direction)


def _iter_nearby_shape_fixes(
    path: NodePath, resolved_node: ResolvedNode, axes: set[int], direction: int
) -> Iterator[QuickFix]:
    raw_shape, sizes = resolved_node.node.params["shape"], resolved_node.result.outputs[0].shape
    if not isinstance(raw_shape, list):
        return
    # A square image must stay square, but its channel count must not change with it.
    equal_axes = {a for a in range(1, len(sizes)) if any(sizes[a] == sizes[b] for b in axes)}
    for distance in range(1, _MAX_SIZE_DISTANCE + 1):
        for selected_axes in (
            [equal_axes, axes] if equal_axes != axes and len(sizes) > 3 else [axes]
        ):
            values = {axis: int(sizes[axis]) + direction * distance for axis in selected_axes}
            # A size of 1 broadcasts, which would hide the mismatch instead of fixing it.
            if min(values.values()) > 1:
                yield from _iter_resize_fixes(path, resolved_node, values)


def _iter_resize_fixes(
    path: NodePath, resolved_node: ResolvedNode, sizes: dict[int, int]
) -> Iterator[QuickFix]:
    """Yield the fix that sets the axes of an Input to `sizes`, through its variables if any."""
    raw_shape, diagram_variables = (
        resolved_node.node.params["shape"],
        resolved_node.graph_analysis.context.diagram.metadata.variables,
    )
    shape, variables = list(raw_shape), dict[str, int]()
    for axis, size in sizes.items():
        if not isinstance(raw_shape[axis], str):
            shape[axis] = size
            continue
        name = raw_shape[axis].strip()
        if type(diagram_variables.get(name)) is not int or variables.setdefault(name, size) != size:
            return  # The size is an expression, which is never overwritten.
    steps: list[QuickFix] = []
    if variables:
        settings = format_list(f"{name} to {size}" for name, size in variables.items())
        steps.append(SetVariables(f"Set {settings}", variables))
    if shape != raw_shape:
        label = f"Set shape of {format_path(path)} to [{', '.join(map(str, shape))}]"
        steps.append(SetParams(label, {"shape": shape}, path))
    label = ". ".join(step.label for step in steps)
    yield (
        steps[0] if len(steps) == 1 else CompositeFix(label, tuple((path, step) for step in steps))
    )
