"""Candidate blocks, and the signatures that decide which of them can share a subnet."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from haibal_gui.core.sizes.parsing import evaluate_variables
from haibal_gui.editing.folding.templates import NodeTemplate, TemplateCache
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.layer_classes import RESERVED_TYPES, find_model_outputs
from haibal_gui.model.nodes import Wire
from haibal_gui.model.structural_hash import GraphHasher, StructuralHasher


@dataclass(eq=False)
class Block:
    """A set of nodes that may become a subnet instance.

    The lists of two blocks with equal `signature` correspond item by item.
    """

    index: GraphIndex
    signature: Hashable
    node_names: list[str]
    inputs: list[Wire]
    outputs: list[Wire]
    label: str = ""  # The name prefix or module path that its nodes have in common.

    @cached_property
    def order(self) -> float:
        return min(self.index.nodes[name].order for name in self.node_names)


class GraphIndex:
    """The adjacency lists, hashes and templates of one graph. An edit of the graph outdates it."""

    def __init__(self, diagram: Diagram, graph_id: GraphId) -> None:
        self.graph_id = graph_id
        self.graph = graph = diagram.get_graph(graph_id)
        self.nodes = graph.nodes
        self._subnets = diagram.metadata.subnets
        params = {} if graph_id is None else self._subnets[graph_id].params
        self.scope = evaluate_variables(
            {name: raw for name, raw in params.items() if raw != name},
            evaluate_variables(diagram.metadata.variables, {}),
        )
        self.hasher = GraphHasher(
            StructuralHasher(diagram, include_params=False), graph_id, self.scope
        )
        self._template_cache = TemplateCache(self.scope)
        self._templates: dict[str, NodeTemplate] = {}
        self._blocks: dict[frozenset[str], Block | None] = {}
        self.sources = {
            name: list(dict.fromkeys(node.get_sources())) for name, node in self.nodes.items()
        }
        self.consumers: dict[str, list[str]] = {name: [] for name in self.nodes}
        for name, sources in self.sources.items():
            for source in sources:
                self.consumers.setdefault(source, []).append(name)
        self._tied_names: dict[str | int, list[str]] = {}  # By the owner of their weights.
        for name, node in self.nodes.items():
            if node.shares:
                self._tied_names.setdefault(node.shares[0], []).append(name)
        implicit_outputs = [n.name for n in find_model_outputs(graph) if n.type != "Output"]
        # An Output can take the name of a single moved tensor. Other implicit outputs stay.
        self.implicit_output = next(
            (
                name
                for name in implicit_outputs
                if len(implicit_outputs) == 1 and len(self.hasher.get_output_names(name)) == 1
            ),
            None,
        )
        pinned = {*implicit_outputs} - {self.implicit_output} | graph.cyclic_nodes
        # In topological order.
        self.movable_names = [
            node.name
            for node in graph.list_in_topological_order()
            if node.type not in RESERVED_TYPES and node.name not in pinned
        ]
        # A block that fills a subnet would only add a level of nesting.
        self._inner_node_count = None if graph_id is None else len(self.movable_names)

    def is_instance(self, name: str) -> bool:
        return self.nodes[name].type in self._subnets

    def is_trailing(self, name: str) -> bool:
        layer_class = None if self.is_instance(name) else LAYER_REGISTRY.get(self.nodes[name].type)
        return layer_class is not None and layer_class.is_trailing()

    def get_template(self, name: str) -> NodeTemplate:
        if name not in self._templates:
            self._templates[name] = self._template_cache.get_template(
                self.nodes[name], is_instance=self.is_instance(name)
            )
        return self._templates[name]

    def get_block(self, node_names: Iterable[str]) -> Block | None:
        """Return the block of `node_names`, or None if it cannot or need not be a subnet."""
        members = frozenset(node_names)
        if members not in self._blocks:
            self._blocks[members] = self._create_block(members)
        return self._blocks[members]

    def _create_block(self, members: frozenset[str]) -> Block | None:
        if not self._can_keep_ties(members):
            return None
        form = self.hasher.canonicalize_block(members)
        outputs = [
            (position, output)
            for position, name in enumerate(form.node_names)
            for output in self._list_used_outputs(name, members)
        ]
        if not outputs or len(members) == self._inner_node_count:
            return None
        keys = tuple(self.get_template(name).key for name in form.node_names)
        return Block(
            self,
            (form.digest, keys, tuple(outputs)),
            form.node_names,
            form.external_wires,
            [Wire(form.node_names[position], output) for position, output in outputs],
        )

    def _can_keep_ties(self, members: frozenset[str]) -> bool:
        """Whether the ties of `members` survive their move into a subnet.

        `shares` cannot point out of a subnet. Generated code reuses a layer inside a subnet only
        after that subnet has run, and with the same parameters.
        """
        for node in map(self.nodes.__getitem__, members):
            if node.shares and node.shares[0] not in members:
                return False
            for tied in map(self.nodes.__getitem__, self._tied_names.get(node.name, ())):
                is_different = tied.type == node.type and tied.params != node.params
                if tied.name not in members and (
                    is_different or not self.graph.has_path(node.name, tied.name)
                ):
                    return False
        return True

    def _list_used_outputs(self, name: str, members: Collection[str]) -> list[str | None]:
        """Return the outputs of node `name` that are used outside `members`. None is the first."""
        outputs = {
            self.hasher.normalize_wire(wire).output
            for consumer in self.consumers[name]
            if consumer not in members
            for wire in self.nodes[consumer].list_wires()
            if wire.node == name
        }
        if name == self.implicit_output:
            outputs.add(None)
        return sorted(outputs, key=lambda output: output or "")


def remove_cyclic_blocks(index: GraphIndex, blocks: list[Block]) -> list[Block]:
    """Return the disjoint `blocks` that can all be contracted without creating a cycle."""
    import networkx as nx

    vertices = {name: block for block in blocks for name in block.node_names}
    edges = {
        (vertices.get(source, source), vertices.get(name, name))
        for name, sources in index.sources.items()
        for source in sources
    }
    components = nx.strongly_connected_components(nx.DiGraph(list(edges)))
    cyclic = {vertex for component in components if len(component) > 1 for vertex in component}
    return [block for block in blocks if block not in cyclic]
