"""The canonical structural hash of nodes, blocks of nodes and whole diagrams.

A hash covers layer types, evaluated parameters with defaults filled in, inputs by port, weight ties
and the contents of subnets. It ignores the names of nodes, subnets and variables, positions, notes,
frames, key order and node order, except that the order of a graph's inputs and outputs counts.
Hashes are stable between processes, but not between versions, so they must not be saved.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from haibal_gui.core import limits
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.parsing import Scope, evaluate_variables
from haibal_gui.model.canonical_params import canonicalize_params
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.layer_classes import (
    ANNOTATION_TYPES,
    REPEAT,
    SubnetInstance,
    bind_subnet_params,
    find_model_outputs,
    get_layer_class,
)
from haibal_gui.model.nodes import Node, Wire


class CanonicalForm(NamedTuple):
    """Two forms with equal `digest` are isomorphic, and zipping their lists gives the mapping."""

    digest: str
    node_names: list[str]
    external_wires: list[Wire]  # The distinct wires from other nodes.


class _NodeLabel(NamedTuple):
    """What a node contributes to a hash, apart from its references to other nodes."""

    digest: str
    config: LayerConfig
    definition: GraphHasher | None  # For an instance: its subnet, with its arguments bound.


class StructuralHasher:
    """Hashes one state of `diagram`. Create a new hasher after an edit.

    With `include_params=False`, only types and connections count, which finds blocks that differ
    in sizes alone. Hashing raises DiagramError for a recursive or oversized subnet.
    """

    def __init__(self, diagram: Diagram, *, include_params: bool = True) -> None:
        self.diagram = diagram
        self.include_params = include_params
        self._variables = evaluate_variables(diagram.metadata.variables, {})
        self._layer_classes: dict[str, type[Layer]] = {}
        self._definitions: dict[tuple[str, str], GraphHasher] = {}
        self._subnet_stack: list[str] = []
        self._expanded_node_count = 0

    @cached_property
    def root(self) -> GraphHasher:
        """The hasher of the top-level graph."""
        return GraphHasher(self, None, self._variables)

    def create_label(self, node: Node, scope: Scope) -> _NodeLabel:
        """Hash the type and parameters of `node`, evaluated in `scope`."""
        if node.type not in self._layer_classes:
            self._layer_classes[node.type] = get_layer_class(self.diagram, node.type)
        config = parse_config(self._layer_classes[node.type], node.params, scope)
        params, definition = canonicalize_params(config), None
        layer_type: object = node.type
        if issubclass(config.layer_class, SubnetInstance):
            definition = self._get_definition(config)
            layer_type = ["subnet", definition.canonical_form.digest]
            # The arguments count through their effect on the definition.
            declared = self.diagram.metadata.subnets[node.type].params
            params = {name: value for name, value in params.items() if name not in declared}
        elif node.type == "DefineWeights" and config.values["name"]:
            del params["name"]  # A reference to a node, which the canonical form numbers.
        data = [layer_type, params if self.include_params else None, node.shares is not None]
        return _NodeLabel(_compute_digest(data), config, definition)

    def _get_definition(self, config: LayerConfig) -> GraphHasher:
        name = config.layer_class.type_name
        if name in self._subnet_stack or len(self._subnet_stack) >= limits.MAX_NESTING_DEPTH:
            raise DiagramError(
                f'Subnet "{name}" contains itself or is nested more than '
                f"{limits.MAX_NESTING_DEPTH} deep."
            )
        defaults = self.diagram.metadata.subnets[name].params
        arguments = bind_subnet_params(config, defaults, self._variables)
        key = name, repr(arguments)
        if key not in self._definitions:
            self._expanded_node_count += len(self.diagram.get_graph(name).nodes)
            if self._expanded_node_count > limits.MAX_NODE_COUNT:
                raise DiagramError(
                    f"The subnets expand to more than {limits.MAX_NODE_COUNT:,} nodes."
                )
            self._subnet_stack.append(name)
            try:
                self._definitions[key] = GraphHasher(self, name, {**self._variables, **arguments})
            finally:
                self._subnet_stack.pop()
        return self._definitions[key]


class GraphHasher:
    """The hashes of one graph: the top level, or a subnet with its arguments bound in `scope`."""

    def __init__(self, hasher: StructuralHasher, graph_id: GraphId, scope: Scope) -> None:
        self._graph = hasher.diagram.get_graph(graph_id)
        input_nodes = self._graph.find_by_type("Input")
        self._input_indexes = {node.name: index for index, node in enumerate(input_nodes)}
        self._labels: dict[str, _NodeLabel] = {}
        cache: dict[str, _NodeLabel] = {}
        for node in self._graph.nodes.values():
            if node.type in ANNOTATION_TYPES:
                continue
            # The shape of a subnet's Input is only an example: an instance supplies the tensor.
            is_port = graph_id is not None and node.type == "Input"
            source = Node(node.name, node.type) if is_port else node
            key = repr((source.type, source.params, source.shares is None))
            if key not in cache:
                cache[key] = hasher.create_label(source, scope)
            self._labels[node.name] = cache[key]

    def get_definition(self, instance_name: str) -> GraphHasher | None:
        """Return the hasher of the graph inside a subnet instance, or None for a layer."""
        return self._labels[instance_name].definition

    def get_output_names(self, node_name: str) -> tuple[str, ...]:
        return self._labels[node_name].config.outputs

    def normalize_wire(self, wire: Wire) -> Wire:
        """Return `wire` with None for the name of a first output, so that equal sources compare."""
        return Wire(wire.node, wire.output if self._get_output_key(wire) else None)

    def get_layer_hash(self, node_name: str) -> str:
        """Return the hash of the node's type and parameters, regardless of its inputs."""
        return self._labels[node_name].digest

    @cached_property
    def upstream_hashes(self) -> Mapping[str, str]:
        """For each node, the hash of it and all its ancestors. Parallel twins have equal hashes."""
        return self._hash_upstream(self._labels)

    @cached_property
    def canonical_form(self) -> CanonicalForm:
        """The form of the whole graph."""
        inputs = [node.name for node in self._graph.find_by_type("Input")]
        outputs = [node.name for node in find_model_outputs(self._graph)]
        return self._canonicalize(self.upstream_hashes, inputs, outputs)

    def canonicalize_block(self, node_names: Iterable[str]) -> CanonicalForm:
        """Return the form of the subgraph that `node_names` induce, regardless of its context."""
        block = {name for name in node_names if name in self._labels}
        return self._canonicalize(self._hash_upstream(block), [], [])

    def _hash_upstream(self, block: Collection[str]) -> dict[str, str]:
        """Compute Merkle hashes within `block`. A wire from outside it is a constant."""
        graph, hashes = self._graph, dict[str, str]()
        cyclic = graph.cyclic_nodes
        for name in sorted(block, key=graph.topological_index.__getitem__):
            inputs = [
                [port, self._get_output_key(wire), hashes[wire.node]]
                if wire.node in block and not (name in cyclic and wire.node in cyclic)
                else [port]
                for port, wire in self._list_inputs(name)
            ]
            hashes[name] = _compute_digest(
                [self._labels[name].digest, self._input_indexes.get(name), inputs]
            )
        return hashes

    def _canonicalize(
        self, upstream_hashes: Mapping[str, str], inputs: list[str], outputs: list[str]
    ) -> CanonicalForm:
        """Number the nodes of `upstream_hashes`, and hash the graph written with those numbers.

        Unlike a Merkle hash, this distinguishes one node used twice from two equal nodes.
        """
        indexes = self._number_nodes(upstream_hashes, [*inputs, *outputs])
        external_wires: dict[Wire, int] = {}
        external_paths: dict[NodePath, int] = {}

        def encode_wire(wire: Wire) -> object:
            output_key = self._get_output_key(wire)
            if wire.node in indexes:
                return [indexes[wire.node], output_key]
            return external_wires.setdefault(self.normalize_wire(wire), len(external_wires))

        def encode_path(path: NodePath | None) -> object:
            if not path:
                return None
            if isinstance(name := path[0], str) and name in indexes:
                return [indexes[name], *self._encode_inner_path(name, path[1:])]
            return external_paths.setdefault(path, len(external_paths))

        rows = []
        for name in indexes:
            node, label = self._graph.nodes[name], self._labels[name]
            target = label.config.values["name"] if node.type == "DefineWeights" else None
            wires = [[port, encode_wire(wire)] for port, wire in self._list_inputs(name)]
            rows.append([label.digest, wires, encode_path(node.shares), encode_path(target)])
        digest = _compute_digest([rows, [indexes[name] for name in outputs]])
        return CanonicalForm(digest, list(indexes), list(external_wires))

    def _number_nodes(self, upstream_hashes: Mapping[str, str], roots: list[str]) -> dict[str, int]:
        """Number nodes in depth-first preorder against the wires, which port order makes unique.

        After `roots` come the other sinks, sorted by hash and then by their numbered sources. File
        order breaks the remaining ties, so it can make isomorphic graphs differ, never the reverse.
        """
        indexes: dict[str, int] = {}

        def visit_ancestors(names: list[str]) -> None:
            stack = names[::-1]
            while stack:
                name = stack.pop()
                if name in upstream_hashes and name not in indexes:
                    indexes[name] = len(indexes)
                    stack += [wire.node for _, wire in reversed(self._list_inputs(name))]

        def get_sort_key(name: str) -> tuple[bool, str, list[int], float]:
            is_consumed = any(other in upstream_hashes for other in self._graph.get_consumers(name))
            sources = [indexes.get(wire.node, -1) for _, wire in self._list_inputs(name)]
            return is_consumed, upstream_hashes[name], sources, self._graph.nodes[name].order

        visit_ancestors(roots)
        visit_ancestors(sorted((n for n in upstream_hashes if n not in indexes), key=get_sort_key))
        return indexes

    def _list_inputs(self, name: str) -> list[tuple[int | str, Wire]]:
        """Return a node's wires, sorted by port. The ports of an instance are given by index."""
        label, inputs = self._labels[name], self._graph.nodes[name].inputs
        ports = enumerate(label.config.layer_class.ports if label.definition else ())
        port_indexes = {port: index for index, port in ports}
        return [
            (port_indexes.get(port, port), wire)
            for port in sorted(inputs, key=lambda port: (port_indexes.get(port, -1), port))
            for wire in inputs[port]
        ]

    def _get_output_key(self, wire: Wire) -> int | str:
        """Return the index of the output that `wire` reads, or its name if it is undeclared."""
        if wire.output is None:
            return 0
        outputs = self._labels[wire.node].config.outputs if wire.node in self._labels else ()
        return outputs.index(wire.output) if wire.output in outputs else wire.output

    @cached_property
    def _canonical_indexes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.canonical_form.node_names)}

    def _encode_inner_path(self, name: str, path: NodePath) -> list[int | str | None]:
        """Rewrite `path`, relative to the instance `name`, with indexes in place of node names."""
        label, repeat_index = self._labels[name], None
        if not path or label.definition is None:
            return list(path)
        if isinstance(path[0], int):
            repeat_index, path = path[0], path[1:]
        elif label.config.values[REPEAT] == 1:
            repeat_index = 0
        inner = label.definition
        if path and isinstance(head := path[0], str) and head in inner._canonical_indexes:
            rest = inner._encode_inner_path(head, path[1:])
            return [repeat_index, inner._canonical_indexes[head], *rest]
        return [repeat_index, *path]


def hash_diagram(diagram: Diagram) -> str:
    """Return the structural hash of the whole model. The checkpoint is not part of it."""
    return StructuralHasher(diagram).root.canonical_form.digest


def _compute_digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=16).hexdigest()
