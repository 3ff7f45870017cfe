"""Resolution of the target layer of each Define Weights node, and of their precedence."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice

from haibal_gui.analysis.graph_analysis import GraphAnalysis, ResolvedNode
from haibal_gui.analysis.weight_tables import SourceValidation, WeightDefinition, WeightKey
from haibal_gui.analysis.weights.tying import (
    find_weight_owner,
    iter_instance_weights,
    list_repeats,
    normalize_path,
)
from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.node_paths import NodePath, format_path, format_path_hint, path_to_json
from haibal_gui.core.text_format import find_closest_match, format_count, format_list
from haibal_gui.model.nodes import Node

_MAX_CANDIDATE_COUNT = 200


class DefinitionValidator:
    """Validates the Define Weights nodes of one graph, and caches the results between edits."""

    def __init__(self) -> None:
        # For each node with an `index`: the layer that it selects, or else the layer count.
        self._indexed_layers: dict[str, str | int] = {}
        # Validation reads files, so each node's last result is cached with its arguments.
        self._validation_cache: dict[str, tuple[object, SourceValidation]] = {}

    def refresh(self, graph_analysis: GraphAnalysis, changed: set[str]) -> set[str]:
        """Validate every definition, including new ones in `changed`.

        Return the nodes whose results may have changed.
        """
        nodes, table = graph_analysis.graph.nodes, graph_analysis.definitions
        previous_blocks = table.by_node
        names = (
            n for n in changed.union(previous_blocks) if n in nodes and is_define_weights(nodes[n])
        )
        define_nodes = graph_analysis.graph.list_in_file_order(names)
        values = {
            define_node.name: graph_analysis.results[define_node.name].config.values
            for define_node in define_nodes
        }
        indexes = {name: v["index"] for name, v in values.items() if v["index"] is not None}
        self._indexed_layers = _resolve_layer_indexes(graph_analysis, indexes)
        table.pytorch_layout_nodes = {
            name for name, v in values.items() if v["layout"] == "pytorch"
        }
        self._validation_cache = {
            name: self._validation_cache[name] for name in self._validation_cache.keys() & values
        }
        validation_cache = dict[object, SourceValidation]()
        table.by_node = {
            define_node.name: self._validate_definition(
                graph_analysis, define_node, validation_cache
            )
            for define_node in define_nodes
        }
        changed_nodes = {
            name for name in values if previous_blocks.get(name) != table.by_node[name]
        }
        return changed_nodes | table.update_conflicts()

    def _validate_definition(
        self,
        graph_analysis: GraphAnalysis,
        define_node: Node,
        validation_cache: dict[object, SourceValidation],
    ) -> WeightDefinition:
        result = graph_analysis.results[define_node.name]
        if result.diagnostics:
            return WeightDefinition()
        try:
            path = self._get_target_path(graph_analysis, define_node)
            layer = self._find_target_layer(graph_analysis, define_node, path) if path else None
        except ShapeError as error:
            # While an upstream error blocks the node, its target cannot be validated.
            return WeightDefinition(
                validation=SourceValidation(
                    diagnostics=[] if result.blocked_by else [error.diagnostic]
                )
            )
        if path is None or layer is None:
            return WeightDefinition(path)
        path = normalize_path(graph_analysis, path)
        arguments = result, path, layer.result, layer.node.inputs
        previous_arguments, validation = self._validation_cache.get(
            define_node.name, (None, SourceValidation())
        )
        if arguments != previous_arguments:
            # The path affects only messages, and which keys of a `file` are selected.
            values = result.config.values
            cache_key = layer.result, repr({**values, "name": None, "index": None})
            validation = validation_cache.get(cache_key) or graph_analysis.context.source_validator(
                values, path, layer
            )
            if not validation.diagnostics and values["file"] is None:
                validation_cache[cache_key] = validation
            self._validation_cache[define_node.name] = arguments, validation
        keys = tuple(
            find_weight_owner(graph_analysis, path, name)[0] for name in validation.defined_names
        )
        return WeightDefinition(path, validation, keys)

    def _get_target_path(self, graph_analysis: GraphAnalysis, define_node: Node) -> NodePath | None:
        values = graph_analysis.results[define_node.name].config.values
        if values["index"] is None:
            if values["name"] is None:
                raise self._create_target_error(
                    graph_analysis, define_node, "No layer is selected: set name or index."
                )
            path: NodePath = values["name"]
            return path
        layer_or_count = self._indexed_layers[define_node.name]
        if isinstance(layer_or_count, int):
            count = format_count(layer_or_count, "layer")
            raise self._create_target_error(
                graph_analysis,
                define_node,
                f"index is {values['index']}, but this wire has {count}.",
            )
        return (layer_or_count,)

    def _find_target_layer(
        self, graph_analysis: GraphAnalysis, define_node: Node, path: NodePath
    ) -> ResolvedNode | None:
        """Return the layer at `path`, or None while it has no outputs.

        Raise ShapeError if `define_node` cannot target it.
        """
        head, path_label = str(path[0]), format_path(path)
        if head not in graph_analysis.results:
            hint = format_path_hint(path, graph_analysis.results)
            raise self._create_target_error(
                graph_analysis, define_node, f'There is no layer "{path_label}".{hint}', path_label
            )
        if not graph_analysis.graph.has_path(head, define_node.name):
            raise self._create_target_error(
                graph_analysis, define_node, f"{path_label} is not upstream on this wire."
            )
        layer = graph_analysis.locate(path)
        if not (layer.result if layer else graph_analysis.results[head]).outputs:
            return None
        if layer is None:
            raise self._create_target_error(
                graph_analysis, define_node, f'There is no layer "{path_label}".', path_label
            )
        if layer.result.subnet_analyses:
            raise self._create_target_error(
                graph_analysis, define_node, f"{path_label} is a subnet, not one layer.", path_label
            )
        if not layer.result.weights:
            raise self._create_target_error(
                graph_analysis, define_node, f"{path_label} has no weights."
            )
        return layer

    def _create_target_error(
        self, graph_analysis: GraphAnalysis, define_node: Node, message: str, entered_name: str = ""
    ) -> ShapeError:
        candidate_paths = islice(
            iter_target_candidates(graph_analysis, define_node.name), _MAX_CANDIDATE_COUNT
        )
        paths = {format_path(path): path for path in candidate_paths}
        if not paths:
            return ShapeError(message, "No layer on this wire has weights.", param="name")
        best = find_closest_match(entered_name, paths) or next(iter(paths))
        names = format_list(dict.fromkeys([best, *paths]), "or")
        quick_fix = SetParams(f"Select {best}", {"name": path_to_json(paths[best]), "index": None})
        return ShapeError(message, f"Choose {names}.", param="name", quick_fixes=[quick_fix])


def is_define_weights(node: Node) -> bool:
    return node.type == "DefineWeights"


def list_upstream_layers(graph_analysis: GraphAnalysis, define_node: str) -> list[Node]:
    """Return the layers upstream of `define_node` in file order, as `index` counts them."""
    upstream = graph_analysis.graph.iter_ancestors(define_node)
    return graph_analysis.graph.list_in_file_order(
        node.name
        for node in upstream
        if graph_analysis.results[node.name].config.layer_class.is_computational
    )


def _resolve_layer_indexes(
    graph_analysis: GraphAnalysis, indexes: dict[str, int]
) -> dict[str, str | int]:
    """Return the layer that each index in `indexes` selects, or the upstream layer count if the
    index is out of range.

    One pass serves all nodes: the layers upstream of a node are represented as a bit set.
    """
    graph, selected = graph_analysis.graph, dict[str, str | int]()
    if len(indexes) < 2 or graph.cyclic_nodes:
        for name, index in indexes.items():
            upstream_layers = list_upstream_layers(graph_analysis, name)
            selected[name] = (
                upstream_layers[index].name
                if index < len(upstream_layers)
                else len(upstream_layers)
            )
        return selected
    layers = [
        n.name
        for n in graph.list_in_file_order()
        if graph_analysis.results[n.name].config.layer_class.is_computational
    ]
    layer_indexes = {name: layer_index for layer_index, name in enumerate(layers)}
    consumer_counts = Counter(
        source for node in graph.nodes.values() for source in node.get_sources()
    )
    upstream: dict[str, int] = {}
    for node in graph.list_in_topological_order():
        bits = 1 << layer_indexes[node.name] if node.name in layer_indexes else 0
        for source in node.get_sources():
            consumer_counts[source] -= 1
            bits |= upstream.get(source, 0) if consumer_counts[source] else upstream.pop(source, 0)
        if consumer_counts[node.name]:
            upstream[node.name] = bits
        if node.name in indexes:
            layer_index = _find_nth_set_bit(bits, indexes[node.name])
            selected[node.name] = (
                layers[layer_index] if layer_index < bits.bit_length() else bits.bit_count()
            )
    return selected


def _find_nth_set_bit(bits: int, index: int) -> int:
    bit_indexes = range(bits.bit_length())
    return bisect_right(
        bit_indexes, index, key=lambda bit_index: (bits & ((2 << bit_index) - 1)).bit_count()
    )


def iter_target_candidates(graph_analysis: GraphAnalysis, define_node: str) -> Iterator[NodePath]:
    """Yield the layers with weights upstream of `define_node`, the nearest first."""
    for node in graph_analysis.graph.iter_ancestors(define_node):
        result = graph_analysis.results[node.name]
        if result.weights:
            yield (node.name,)
        previous_path = None
        for path, _, _ in iter_instance_weights(result):
            if path != previous_path:
                yield (node.name, *path)
            previous_path = path


def collect_effective_definitions(
    graph_analysis: GraphAnalysis,
) -> dict[WeightKey, tuple[NodePath, NodePath, str]]:
    """Map each defined array to its effective Define Weights node, target layer and weight name.

    Paths are relative to `graph_analysis`. A definition outside a subnet overrides those inside it.
    """
    effective: dict[WeightKey, tuple[NodePath, NodePath, str]] = {}
    definitions, in_file_order = graph_analysis.definitions, graph_analysis.graph.list_in_file_order
    names = [node.name for node in in_file_order(graph_analysis.instances)]
    for name in sorted(
        names, key=lambda name: name not in graph_analysis.weight_tying.ties
    ):  # Tied instances first.
        nested_definitions: dict[
            GraphAnalysis, dict[WeightKey, tuple[NodePath, NodePath, str]]
        ] = {}
        for repeat_segment, inner in list_repeats(graph_analysis.results[name]):
            if inner not in nested_definitions:
                nested_definitions[inner] = collect_effective_definitions(inner)
            for define_node, layer, weight in nested_definitions[inner].values():
                layer = (name, *repeat_segment, *layer)
                effective[find_weight_owner(graph_analysis, layer, weight)[0]] = (
                    (name, *repeat_segment, *define_node),
                    layer,
                    weight,
                )
    find_effective = cache(definitions.find_effective_definitions)
    for name, definition in definitions.by_node.items():  # In file order.
        for key, weight in zip(definition.keys, definition.validation.defined_names, strict=True):
            if definition.target and find_effective(key)[0] == name:
                effective[key] = (name,), definition.target, weight
    return effective
