"""Validation of tied weights, and enumeration of the weights that each layer owns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from haibal_gui.analysis.graph_analysis import GraphAnalysis, NodeResult, ResolvedNode
from haibal_gui.analysis.weight_tables import WeightKey, WeightTie
from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import TiedWeight
from haibal_gui.core.node_paths import NodePath, format_path, format_path_hint
from haibal_gui.core.tensors import WeightSpec
from haibal_gui.model.nodes import Node


def update_ties(graph_analysis: GraphAnalysis, changed: set[str]) -> set[str]:
    """Validate every tie, including new ones in `changed`. Return the nodes that may differ."""
    ties = graph_analysis.weight_tying.ties
    nodes, previous_ties = graph_analysis.graph.nodes, dict(ties)
    graph_analysis.weight_tying.clear_ties()
    for name in changed.union(previous_ties):
        if name in nodes and (owner := nodes[name].shares):
            ties[name] = _validate_tie(graph_analysis, nodes[name], owner)
    return {
        name
        for name, tie in ties.items()
        if tie != previous_ties.get(name) or tie.owner[0] in changed
    }


def _validate_tie(graph_analysis: GraphAnalysis, node: Node, path: NodePath) -> WeightTie:
    """Validate the tie from `node` to the owner at `path`."""
    owner_label = format_path(path)
    head = graph_analysis.graph.nodes.get(str(path[0]))
    result, owner = graph_analysis.results[node.name], graph_analysis.locate(path)
    try:
        if head is node:
            raise ShapeError("A layer cannot share its own weights.", "Select another layer.")
        if head and head.shares:
            raise ShapeError(
                f"{head.name} does not own its weights.",
                f"Share those of {format_path(head.shares)}.",
            )
        if head and not (result.outputs and graph_analysis.results[head.name].outputs):
            return WeightTie(path)
        if owner is None:
            if isinstance(path[-1], int):
                message = "It shares the weights of one repeat."
                raise ShapeError(message, "Share the whole instance, or a layer inside it.")
            hint = format_path_hint(path, graph_analysis.results)
            raise ShapeError(
                f'It shares the weights of "{owner_label}", which does not exist.{hint}'
            )
        return WeightTie(
            normalize_path(graph_analysis, path),
            True,
            _get_tied_weights(result, owner.result, owner_label),
        )
    except ShapeError as error:
        diagnostic = error.diagnostic._replace(param="shares")
        if owner and owner.node.type == node.type and owner.node.params != node.params:
            params = dict.fromkeys(node.params) | owner.node.params
            copy_fix = SetParams(f"Copy the parameters of {owner_label}", params)
            diagnostic = diagnostic._replace(quick_fixes=(*diagnostic.quick_fixes, copy_fix))
        return WeightTie(path, diagnostics=(diagnostic,))


def _get_tied_weights(
    result: NodeResult, owner: NodeResult, owner_label: str
) -> Mapping[str, TiedWeight]:
    """Return the weights that `result` takes from `owner`. Raise ShapeError if they mismatch."""
    if not result.subnet_analyses and not owner.subnet_analyses:
        if not owner.weights:
            raise ShapeError(f"{owner_label} has no weights to share.")
        return result.config.layer_class.get_tied_weights(
            result.weights, owner.config.layer_class, owner.weights
        )
    if result.config.layer_class.type_name != owner.config.layer_class.type_name:
        raise ShapeError(
            f"Only two instances of one subnet can share, and {owner_label} has a different type."
        )
    if list(result.subnet_analyses) != list(owner.subnet_analyses) and _list_weight_shapes(
        result
    ) != _list_weight_shapes(owner):
        raise ShapeError(
            f"The weights inside differ in shape from those of {owner_label}.",
            "Give both instances the same parameters and input widths.",
        )
    return {}


def _list_weight_shapes(instance: NodeResult) -> list[object]:
    return [
        (path, weight.name, weight.shape) for path, _, weight in iter_instance_weights(instance)
    ]


def normalize_path(graph_analysis: GraphAnalysis, path: NodePath) -> NodePath:
    """Return `path` without the repeat index after instances whose `repeat` is 1."""
    segments: list[str | int] = []
    for segment in path:
        resolved_node = graph_analysis.locate(tuple(segments)) if isinstance(segment, int) else None
        if resolved_node is None or resolved_node.result.config.values.get("repeat") != 1:
            segments.append(segment)
    return tuple(segments)


def list_repeats(instance: NodeResult) -> list[tuple[NodePath, GraphAnalysis]]:
    """Return the path segment and the graph analysis of each repeat of `instance`."""
    if instance.config.values.get("repeat") == 1:
        return [((), graph_analysis) for graph_analysis in instance.subnet_analyses]
    return [
        ((index,), graph_analysis) for index, graph_analysis in enumerate(instance.subnet_analyses)
    ]


def iter_instance_weights(
    instance: NodeResult, start: int = 0
) -> Iterator[tuple[NodePath, ResolvedNode, WeightSpec]]:
    """Yield the weights of every repeat of `instance`, skipping the first `start`."""
    for repeat_segment, graph_analysis in list_repeats(instance):
        if start < graph_analysis.weight_tying.count_weights():
            for path, resolved_node, weight in iter_owned_weights(graph_analysis, start):
                yield (*repeat_segment, *path), resolved_node, weight
        start = max(start - graph_analysis.weight_tying.count_weights(), 0)


def iter_owned_weights(
    graph_analysis: GraphAnalysis, start: int = 0
) -> Iterator[tuple[NodePath, ResolvedNode, WeightSpec]]:
    """Yield each weight of the graph once, in file order, with the path of its owner.

    The first `start` are skipped.
    """
    for node, weights, count in graph_analysis.weight_tying.list_owners():
        result = graph_analysis.results[node.name]
        for weight in weights[start:]:
            yield (node.name,), ResolvedNode(graph_analysis, node, result), weight
        if result.subnet_analyses and start < count:
            for path, resolved_node, weight in iter_instance_weights(result, start):
                yield (node.name, *path), resolved_node, weight
        start = max(start - count, 0)


def find_weight_owner(
    graph_analysis: GraphAnalysis, path: NodePath, weight: str
) -> tuple[WeightKey, bool]:
    """Return the key of the array behind `weight`, and whether the layer at `path` transposes
    it.
    """
    path, transposed, depth = normalize_path(graph_analysis, path), False, 0
    while depth < len(path):
        resolved_node = (
            graph_analysis.locate(path[: depth + 1]) if isinstance(path[depth], str) else None
        )
        tie = (
            resolved_node.graph_analysis.weight_tying.ties.get(resolved_node.node.name)
            if resolved_node
            else None
        )
        is_last = depth == len(path) - 1
        if tie and tie.is_valid and (not is_last or weight in tie.tied_weights):
            path = (*path[:depth], *tie.owner, *path[depth + 1 :])
            if is_last:
                weight, is_transposed = tie.tied_weights[weight]
                transposed ^= is_transposed
        depth += 1
    return WeightKey(path, weight), transposed
