"""Replacement of equivalent blocks by instances of a new subnet, with `repeat` for chains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import Any, NamedTuple

from haibal_gui.core import limits
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.parsing import evaluate_value
from haibal_gui.editing.folding.blocks import Block
from haibal_gui.editing.folding.names import (
    name_inner_nodes,
    name_instances,
    name_ports,
    name_subnet,
)
from haibal_gui.editing.folding.parameters import infer_parameters
from haibal_gui.editing.subnets import define_subnet
from haibal_gui.editing.substitution import find_names_in_params
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.canonical_params import canonicalize_value
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import REPEAT
from haibal_gui.model.naming import map_paths, map_wires, rewrite_paths
from haibal_gui.model.nodes import Node, Subnet, Wire, replace


class Definition(NamedTuple):
    """A new subnet. Its lists correspond to those of its blocks."""

    name: str
    node_names: list[str]
    input_names: list[str]
    output_names: list[str]


class Chain(NamedTuple):
    """Consecutive blocks that become the repeats of one instance."""

    definition: Definition
    blocks: list[Block]
    arguments: dict[str, Any]


def create_subnet(transaction: Transaction, blocks: Sequence[Block]) -> list[Chain]:
    """Define the subnet of `blocks`, which have equal signatures, and return its instances."""
    blocks = _order_inputs(blocks)
    first, subnets = blocks[0], transaction.diagram.metadata.subnets
    index, inner_names = first.index, name_inner_nodes(blocks)
    input_names, output_names = name_ports(first, inner_names)
    used_names = set().union(*(find_names_in_params(index.nodes[name]) for name in inner_names))
    node_params, arguments = infer_parameters(
        blocks, inner_names, [REPEAT, *input_names, *used_names]
    )
    nodes = [
        replace(node, params=node.params | node_params.get(node.name, {}))
        for node in map(index.nodes.__getitem__, inner_names)
    ]
    # A subnet sees the diagram's variables, but not the parameters of the graphs that use it.
    enclosing_params = {
        name
        for block in blocks
        if block.index.graph_id is not None
        for name in subnets[block.index.graph_id].params
    }
    free_names = used_names & set().union(*map(find_names_in_params, nodes))
    forwarded = {name: name for name in sorted(free_names & enclosing_params)}
    arguments = [block_arguments | forwarded for block_arguments in arguments]
    defaults = {
        name: canonicalize_value(evaluate_value(raw, index.scope))
        for name, raw in arguments[0].items()
    }

    ports = dict(zip(first.inputs, input_names, strict=True))

    def rename_wire(wire: Wire) -> Wire:
        if wire.node in inner_names:
            return replace(wire, node=inner_names[wire.node])
        return Wire(ports[index.hasher.normalize_wire(wire)])

    def rename_node(node: Node) -> Node:
        node = map_paths(node, lambda path: (inner_names[str(path[0])], *path[1:]))
        return replace(
            map_wires(node, rename_wire), name=inner_names[node.name], position=None, lanes=()
        )

    name = name_subnet(blocks, subnets, LAYER_REGISTRY, {n.type for n in index.nodes.values()})
    define_subnet(
        transaction,
        name,
        Subnet(defaults),
        dict.fromkeys(input_names),
        map(rename_node, nodes),
        dict(zip(output_names, map(rename_wire, first.outputs), strict=True)),
    )
    node_names = [inner_names[node_name] for node_name in first.node_names]
    return _link_chains(Definition(name, node_names, input_names, output_names), blocks, arguments)


def _order_inputs(blocks: Sequence[Block]) -> list[Block]:
    """Put the loop-carried inputs first, in the order of the outputs, as `repeat` requires."""
    producers = {(block.index, wire): block for block in blocks for wire in block.outputs}
    orders = Counter(
        tuple(map(block.inputs.index, previous.outputs))
        for block in blocks
        for wire in block.inputs
        if (previous := producers.get((block.index, wire)))
        and set(previous.outputs) <= set(block.inputs)
    )
    carried = max(orders, key=orders.__getitem__, default=())
    order = list(dict.fromkeys([*carried, *range(len(blocks[0].inputs))]))
    return [replace_fields(block, inputs=[block.inputs[i] for i in order]) for block in blocks]


def _link_chains(
    definition: Definition, blocks: Sequence[Block], arguments: list[dict[str, Any]]
) -> list[Chain]:
    def get_rank(item: tuple[Block, object]) -> float:
        return item[0].index.graph.topological_index[item[0].outputs[0].node]

    chains: list[Chain] = []
    open_chains: dict[object, Chain] = {}  # By the graph, inputs and arguments of the next repeat.
    for block, block_arguments in sorted(zip(blocks, arguments, strict=True), key=get_rank):
        chain = open_chains.pop((block.index, repr(block_arguments), *block.inputs), None)
        if (
            chain is None
            or len(chain.blocks) == limits.MAX_REPEAT_COUNT
            or not _is_only_consumer(block, chain.blocks[-1])
        ):
            chains.append(chain := Chain(definition, [], block_arguments))
        chain.blocks.append(block)
        next_inputs = [*block.outputs, *block.inputs[len(block.outputs) :]]
        open_chains[block.index, repr(block_arguments), *next_inputs] = chain
    return chains


def _is_only_consumer(block: Block, previous: Block) -> bool:
    names = {*block.node_names, *previous.node_names}
    return all(
        names.issuperset(block.index.consumers[wire.node])
        and wire.node != block.index.implicit_output
        for wire in previous.outputs
    )


def replace_chains(transaction: Transaction, chains: list[Chain]) -> None:
    """Replace `chains`, which belong to the graph that `transaction` edits, by instances."""
    chains = sorted(chains, key=lambda chain: chain.blocks[0].order)
    index = chains[0].blocks[0].index
    moved_names = {name for chain in chains for block in chain.blocks for name in block.node_names}
    instance_names = name_instances(
        ((chain.definition.name, chain.blocks) for chain in chains),
        (index.consumers.keys() - moved_names) | {index.implicit_output or ""},
    )
    paths: dict[str | int, NodePath] = {}
    wires: dict[Wire, Wire] = {}
    instances = []
    for name, (definition, blocks, arguments) in zip(instance_names, chains, strict=True):
        for repeat_index, block in enumerate(blocks):
            prefix = (name, repeat_index) if len(blocks) > 1 else (name,)
            for old_name, new_name in zip(block.node_names, definition.node_names, strict=True):
                paths[old_name] = (*prefix, new_name)
        for wire, port in zip(
            blocks[-1].outputs, [None, *definition.output_names[1:]], strict=True
        ):
            wires[wire] = Wire(name, port)
        params = arguments | ({REPEAT: len(blocks)} if len(blocks) > 1 else {})
        inputs: dict[str, tuple[Wire, ...]] = {
            port: (wire,)
            for port, wire in zip(definition.input_names, blocks[0].inputs, strict=True)
        }
        position = index.nodes[blocks[0].node_names[0]].position
        instances.append(
            Node(name, definition.name, params, inputs, position, order=blocks[0].order)
        )

    def redirect_wire(wire: Wire) -> Wire:
        return wires[index.hasher.normalize_wire(wire)] if wire.node in moved_names else wire

    consumers = {other for wire in wires for other in index.consumers[wire.node]} - moved_names
    updated_nodes = [*instances, *transaction.graph.list_in_file_order(consumers)]
    if (output_name := index.implicit_output) in moved_names:
        assert output_name is not None
        output_inputs: dict[str, tuple[Wire, ...]] = {"input": (Wire(output_name),)}
        order = transaction.graph.last_order + 1
        updated_nodes.append(Node(output_name, "Output", {}, output_inputs, order=order))
    for node in transaction.graph.list_in_file_order(moved_names):
        transaction.remove_node(node.name)
    for node in updated_nodes:
        transaction.put_node(map_wires(node, redirect_wire))

    def rewrite_path(path: NodePath) -> NodePath:
        return (*paths.get(path[0], path[:1]), *path[1:])

    rewrite_paths(transaction, moved_names, rewrite_path)
