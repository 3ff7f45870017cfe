"""The changes between two graphs, and between the subnets of their matched instances."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath, parse_node_path, path_to_json
from haibal_gui.diffing.changes import NodeChange, ShapeChange
from haibal_gui.diffing.matching import GraphSide, match_nodes
from haibal_gui.model.layer_classes import REPEAT
from haibal_gui.model.nodes import Node, Wire, replace

_Change = TypeVar("_Change", bound=NodeChange | ShapeChange)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_INDEX_PARAMS = {"Input": "input_index", "Output": "output_index"}


class RepeatDiff(NamedTuple):
    """One repeat of a matched instance. A path segment is empty unless the instance repeats."""

    old_segment: NodePath
    new_segment: NodePath
    diff: GraphDiff


class GraphDiff:
    """The changes between two graph analyses, with paths relative to them.

    `changed_arguments` are the subnet parameters whose change the instance already reports.
    """

    def __init__(
        self,
        analyses: tuple[Analysis, Analysis],
        graph_analyses: tuple[GraphAnalysis, GraphAnalysis],
        changed_arguments: frozenset[str] = frozenset(),
        cache: dict[object, GraphDiff] | None = None,
    ) -> None:
        self._analyses, self._changed_arguments = analyses, changed_arguments
        self._cache = {} if cache is None else cache
        self.old, self.new = old, new = GraphSide(graph_analyses[0]), GraphSide(graph_analyses[1])
        match_nodes(old, new)
        self.repeats = {
            name: self._diff_repeats(old_name, name)
            for name, old_name in new.counterparts.items()
            if name in new.analysis.instances and old_name in old.analysis.instances
        }
        self._moved_ports = self._find_moved_ports()
        self.node_changes: list[NodeChange] = []
        self.shape_changes: list[ShapeChange] = []
        for old_name, name in self.iter_pairs():
            if name is None:
                path = (str(old_name),)
                self.node_changes.append(NodeChange(path, "removed", old.nodes[path[0]].type, path))
            elif old_name is None:
                self.node_changes.append(NodeChange((name,), "added", new.nodes[name].type))
            elif not self._is_identical(old_name, name):
                self.node_changes += self._iter_node_changes(old.nodes[old_name], new.nodes[name])
                self.shape_changes += self._iter_shape_changes(old_name, name)
                if name in self.repeats:
                    self.node_changes += self._lift_changes(name, lambda x: x.node_changes)
                    self.shape_changes += self._lift_changes(name, lambda x: x.shape_changes)

    def iter_pairs(self) -> Iterator[tuple[str | None, str | None]]:
        """Yield (old name, new name) in topological order. A removed node follows its source."""
        old, new = self.old, self.new
        removed: dict[str | None, list[str]] = {}
        if len(old.counterparts) < len(old.nodes):
            predecessor = None
            for node in old.graph.list_in_topological_order():
                if node.name in old.counterparts:
                    predecessor = old.counterparts[node.name]
                elif node.name in old.nodes:
                    removed.setdefault(predecessor, []).append(node.name)
        yield from ((name, None) for name in removed.get(None, ()))
        for node in new.graph.list_in_topological_order():
            if node.name in new.nodes:
                yield new.counterparts.get(node.name), node.name
                for name in removed.get(node.name, ()):
                    yield name, None

    def find_old_path(self, path: NodePath) -> NodePath | None:
        """Return the path that the node at the new `path` had, or None if it was added."""
        name, rest = str(path[0]), path[1:]
        if (old_name := self.new.counterparts.get(name)) is None:
            return None
        if not rest:
            return (old_name,)
        index, rest = (rest[0], rest[1:]) if isinstance(rest[0], int) else (0, rest)
        repeats = self.repeats.get(name, ())
        if not rest or not 0 <= index < len(repeats):
            return None
        inner_path = repeats[index].diff.find_old_path(rest)
        return inner_path and (old_name, *repeats[index].old_segment, *inner_path)

    def _is_identical(self, old_name: str, name: str) -> bool:
        """Return whether a layer is certainly unchanged, which is the fast path for most."""
        old, new = self.old, self.new
        old_node, node = old.nodes[old_name], new.nodes[name]
        return (
            old_name == name
            and old_node.inputs == node.inputs
            and old.get_layer_key(name) == new.get_layer_key(name)
            and old.analysis.results[name].outputs == new.analysis.results[name].outputs
            and not (old_node.shares or node.shares or node.type == "DefineWeights")
            and name not in self.repeats
            and name not in self._moved_ports
            and all(old.counterparts.get(source) == source for source in node.get_sources())
        )

    def _diff_repeats(self, old_name: str, name: str) -> list[RepeatDiff]:
        arguments = frozenset(
            _diff_values(self.old.get_params(old_name), self.new.get_params(name))
        )
        repeats = []
        for (old_segment, old_inner), (new_segment, new_inner) in zip(
            _list_repeats(self._analyses[0], self.old.analysis, old_name),
            _list_repeats(self._analyses[1], self.new.analysis, name),
            strict=False,
        ):
            key = old_inner, new_inner, arguments
            if key not in self._cache:
                self._cache[key] = GraphDiff(self._analyses, key[:2], arguments, self._cache)
            repeats.append(RepeatDiff(old_segment, new_segment, self._cache[key]))
        return repeats

    def _lift_changes(
        self, name: str, get_changes: Callable[[GraphDiff], Sequence[_Change]]
    ) -> list[_Change]:
        """Return the changes inside instance `name`. One that several repeats have occurs once."""
        groups: dict[GraphDiff, list[RepeatDiff]] = {}
        for repeat in self.repeats[name]:
            groups.setdefault(repeat.diff, []).append(repeat)
        lifted: dict[str, _Change] = {}
        for diff, repeats in groups.items():
            for change in get_changes(diff):
                key, count = repr(change), change.repeat_count * len(repeats)
                if key in lifted:
                    count += lifted[key].repeat_count
                first = lifted.get(key) or self._prefix_paths(change, name, repeats[0])
                lifted[key] = replace(first, repeat_count=count)
        return list(lifted.values())

    def _prefix_paths(self, change: _Change, name: str, repeat: RepeatDiff) -> _Change:
        paths: dict[str, NodePath] = {"path": (name, *repeat.new_segment, *change.path)}
        if old_path := getattr(change, "old_path", None):
            paths["old_path"] = (self.new.counterparts[name], *repeat.old_segment, *old_path)
        return replace(change, **paths)

    def _find_moved_ports(self) -> dict[str, dict[str, tuple[int, int]]]:
        """Return the indexes of the Inputs and Outputs whose relative order changed."""
        moved = {}
        for type_name, param in _INDEX_PARAMS.items():
            old_names = [
                self.old.counterparts.get(x.name) for x in self.old.graph.find_by_type(type_name)
            ]
            new_names = [node.name for node in self.new.graph.find_by_type(type_name)]
            common = set(old_names) & set(new_names)
            old_order = [name for name in old_names if name in common]
            for index, name in enumerate(name for name in new_names if name in common):
                if old_order[index] != name:
                    moved[name] = {param: (old_names.index(name), new_names.index(name))}
        return moved

    def _iter_node_changes(self, old_node: Node, node: Node) -> Iterator[NodeChange]:
        path, old_path = (node.name,), (old_node.name,)
        if path != old_path:
            yield NodeChange(path, "renamed", node.type, old_path)
        params = self._diff_params(old_node, node)
        old_type = old_node.type if old_node.type != node.type else None
        if params or old_type:
            yield NodeChange(path, "changed", node.type, old_path, old_type, params)
        if inputs := self._diff_inputs(old_node, node):
            yield NodeChange(path, "rewired", node.type, old_path, inputs=inputs)

    def _diff_params(self, old_node: Node, node: Node) -> dict[str, tuple[Any, Any]]:
        old_params, new_params = self.old.get_params(old_node.name), self.new.get_params(node.name)
        params = _diff_values(old_params, new_params)
        for key in list(params):
            raw = node.params.get(key)
            if self._changed_arguments and raw == old_node.params.get(key):
                is_omitted = not self._changed_arguments.isdisjoint(_IDENTIFIER.findall(str(raw)))
            else:  # Of another layer type, the defaults that the other lacks are no information.
                is_one_sided = key not in old_params or key not in new_params
                is_omitted = is_one_sided and raw is None and old_node.params.get(key) is None
            if is_omitted:
                del params[key]
        references = {"shares": (old_node.shares, node.shares)}
        if node.type == old_node.type == "DefineWeights":
            old_target, target = (parse_node_path(x.get("name")) for x in (old_params, new_params))
            if old_target and target:
                params.pop("name", None)
                references["name"] = old_target, target
        for key, (old_path, path) in references.items():
            if not self._is_same_reference(old_path, path):
                params[key] = old_path and path_to_json(old_path), path and path_to_json(path)
        return params | self._moved_ports.get(node.name, {})

    def _is_same_reference(self, old_path: NodePath | None, path: NodePath | None) -> bool:
        return old_path == (path and (self.find_old_path(path) or path))

    def _diff_inputs(self, old_node: Node, node: Node) -> dict[str, tuple[list[str], list[str]]]:
        old_inputs, new_inputs = self.get_old_inputs(old_node, node), node.inputs
        inputs = {}
        for port in new_inputs | old_inputs:
            old_wires, wires = old_inputs.get(port, ()), new_inputs.get(port, ())
            if len(old_wires) != len(wires) or not all(map(self.is_same_source, old_wires, wires)):
                inputs[port] = list(map(_format_wire, old_wires)), list(map(_format_wire, wires))
        return inputs

    def get_old_inputs(self, old_node: Node, node: Node) -> dict[str, tuple[Wire, ...]]:
        """Return the wires of `old_node`, by the name that each port has in `node`."""
        if old_node.type != node.type and len(old_node.inputs) == len(node.inputs) == 1:
            return dict(zip(node.inputs, old_node.inputs.values(), strict=True))
        if not (repeats := self.repeats.get(node.name)):
            return old_node.inputs
        new_ports = repeats[0].diff.old.counterparts
        return {new_ports.get(port, port): wires for port, wires in old_node.inputs.items()}

    def is_same_source(self, old_wire: Wire, wire: Wire) -> bool:
        """Return whether the two wires come from the same output of matched nodes."""
        if old_wire.node not in self.old.nodes:  # It dangles.
            return old_wire == wire and wire.node not in self.new.nodes
        if self.old.counterparts.get(old_wire.node) != wire.node:
            return False
        if old_wire.output == wire.output:
            return True
        return self.old.get_source_key(old_wire)[1] == self.new.get_source_key(wire)[1]

    def _iter_shape_changes(self, old_name: str, name: str) -> Iterator[ShapeChange]:
        old_result, result = self.old.analysis.results[old_name], self.new.analysis.results[name]
        is_port = (
            self.new.analysis.graph_id is not None and self.new.nodes[name].type in _INDEX_PARAMS
        )
        if is_port or old_result.outputs == result.outputs:
            return
        for index, output in enumerate(result.config.outputs[: len(old_result.config.outputs)]):
            old, new = (x.outputs[index] if x.outputs else None for x in (old_result, result))
            if (old and (old.shape, old.dtype)) != (new and (new.shape, new.dtype)):
                yield ShapeChange((name,), output, (old, new))


def _list_repeats(
    analysis: Analysis, graph_analysis: GraphAnalysis, name: str
) -> list[tuple[NodePath, GraphAnalysis]]:
    """Return the path segment and analysis of each repeat, also if an error blocks the instance."""
    result = graph_analysis.results[name]
    inner = list(result.subnet_analyses)
    if not inner and not result.config.errors:
        inner = [analysis.context.get_subnet_analysis(result.config, {})]
    has_index = result.config.values.get(REPEAT) != 1
    return [((index,) * has_index, repeat) for index, repeat in enumerate(inner)]


def _diff_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    if old == new:
        return {}
    pairs = ((key, (old.get(key), new.get(key))) for key in {**new, **old})
    return {key: pair for key, pair in pairs if pair[0] != pair[1]}


def _format_wire(wire: Wire) -> str:
    return wire.node if wire.output is None else f"{wire.node}.{wire.output}"
