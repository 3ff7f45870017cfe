"""Both sides of a graph diff as one read-only graph, laid out for drawing."""

from collections import defaultdict
from collections.abc import Iterator

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.diffing.graph_diff import GraphDiff
from haibal_gui.diffing.matching import GraphSide
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.rows import SYMBOLS
from haibal_gui.editing.placement import place_unpositioned_nodes
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.nodes import InputRef, Node, Wire, replace


class MergedGraph:
    """The new graph, with the removed nodes and wires of the old one.

    It is not a valid model, so `analysis` is not inferred: each node has its own side's result.
    """

    def __init__(self, diff: GraphDiff, progress: ProgressCallback = ignore_progress) -> None:
        self.diff, self.analysis = diff, Analysis(Diagram())
        self.added_wires: list[InputRef] = []
        self.removed_wires: list[InputRef] = []
        self.merged_names = dict(diff.old.counterparts)  # By old name.
        for name in diff.old.list_unmatched():
            merged_name = name
            while merged_name in diff.new.nodes or (
                merged_name != name and merged_name in diff.old.nodes
            ):
                merged_name += " (old)"
            self.merged_names[name] = merged_name
        for old_name, new_name in diff.iter_pairs():
            old_node = diff.old.nodes[old_name] if old_name else None
            if new_name:
                self._add_node(diff.new, diff.new.nodes[new_name], new_name, old_node)
            elif old_node:
                self._add_node(diff.old, old_node, self.merged_names[old_node.name], old_node)
        place_unpositioned_nodes(self.analysis, progress)

    def _add_node(self, side: GraphSide, node: Node, name: str, old_node: Node | None) -> None:
        top, source = self.analysis.top, side.analysis
        inputs = self._merge_inputs(name, old_node, node if side is self.diff.new else None)
        shares = node.shares if side is self.diff.new else None
        order = len(top.results)
        top.graph.put_node(
            name, Node(name, node.type, node.params, inputs, None, shares, (), order)
        )
        top.results[name] = source.results[node.name]
        if node.name in source.instances:
            top.instances.add(name)
        if tie := source.weight_tying.ties.get(node.name):
            top.weight_tying.ties[name] = tie
        if definition := source.definitions.by_node.get(node.name):
            top.definitions.by_node[name] = definition

    def _merge_inputs(
        self, name: str, old_node: Node | None, new_node: Node | None
    ) -> dict[str, tuple[Wire, ...]]:
        """Return the new wires of each port, followed by the old ones that were removed."""
        old_inputs = dict(old_node.inputs) if old_node else {}
        if old_node and new_node:
            old_inputs = self.diff.get_old_inputs(old_node, new_node)
        new_inputs, inputs = new_node.inputs if new_node else {}, {}
        for port in new_inputs | old_inputs:
            wires, old_wires = list(new_inputs.get(port, ())), list(old_inputs.get(port, ()))
            for slot, wire in enumerate(wires):
                if same := [x for x in old_wires if self.diff.is_same_source(x, wire)]:
                    old_wires.remove(same[0])
                else:
                    self.added_wires.append(InputRef(name, port, slot))
            for wire in old_wires:
                self.removed_wires.append(InputRef(name, port, len(wires)))
                wires.append(replace(wire, node=self.merged_names.get(wire.node, wire.node)))
            inputs[port] = tuple(wires)
        return inputs

    def collect_marks(self, model_diff: ModelDiff, graph_path: NodePath) -> dict[str, list[str]]:
        """Return the kinds of change of each node, if this graph is the one at `graph_path`."""
        marks: dict[str, set[str]] = defaultdict(set)
        for change in self.diff.node_changes:
            name = str(change.path[0])
            if len(change.path) > 1:
                marks[name].add("inside")
            else:
                name = self.merged_names[name] if change.change == "removed" else name
                marks[name].add(change.change)
        paths = [(x.path, "incompatible") for x in model_diff.weights.incompatible]
        paths += [(x.path, "values") for x in model_diff.values if x.max_difference]
        for path, kind in paths:
            if path[: len(graph_path)] == graph_path and len(path) > len(graph_path):
                marks[str(path[len(graph_path)])].add(kind)
        return {name: [kind for kind in SYMBOLS if kind in kinds] for name, kinds in marks.items()}


def find_graph_diff(top: GraphDiff, graph_path: NodePath) -> GraphDiff | None:
    """Return the diff of the graph inside the instance at `graph_path`, which may be empty."""
    if not graph_path:
        return top
    name, *rest = graph_path
    index = int(rest.pop(0)) if rest and isinstance(rest[0], int) else 0
    repeats = top.repeats.get(str(name), ())
    return find_graph_diff(repeats[index].diff, tuple(rest)) if index < len(repeats) else None


def iter_changed_graphs(diff: ModelDiff) -> Iterator[tuple[NodePath, GraphDiff]]:
    """Yield the top level, and the first instance of each subnet whose own nodes changed."""
    yield (), diff.top
    visited = set()
    for graph_path in dict.fromkeys(change.path[:-1] for change in diff.nodes):
        graph_diff = find_graph_diff(diff.top, graph_path)
        if graph_path and graph_diff and graph_diff.new.analysis.graph_id not in visited:
            visited.add(graph_diff.new.analysis.graph_id)
            yield graph_path, graph_diff
