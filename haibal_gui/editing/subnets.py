"""Structural edits of subnets: extract, inline, rename and remove.

They work on any graph of a diagram, and neither read nor assign positions.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core import limits
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.core.sizes.traced import to_json
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.editing.subnet_outputs import find_implicit_outputs, restore_output_ports
from haibal_gui.editing.substitution import (
    find_names_in_params,
    substitute_names,
    substitute_params,
)
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import (
    ANNOTATION_TYPES,
    REPEAT,
    SubnetInstance,
    find_model_outputs,
)
from haibal_gui.model.naming import (
    NodeNameGenerator,
    get_definition_target,
    map_paths,
    map_wires,
    rewrite_paths,
    to_snake_case,
)
from haibal_gui.model.nodes import Node, Subnet, Wire, replace


def _validate_subnet_name(transaction: Transaction, name: str) -> None:
    if not name.strip():
        raise EditError("A subnet needs a name.")
    if name in LAYER_REGISTRY or name in transaction.diagram.metadata.subnets:
        raise EditError(f'There is already a layer or subnet called "{name}".')


def extract_subnet(
    transaction: Transaction,
    graph_analysis: GraphAnalysis,
    node_names: Collection[str],
    subnet_name: str,
) -> str:
    """Replace `node_names` by one instance of a new subnet, and return the instance's name.

    Inputs and Outputs stay outside. The variables that the nodes use become its parameters.
    `graph_analysis` supplies the shapes of the new Inputs. The moved nodes keep their positions,
    and the new ones have none.
    """
    _validate_subnet_name(transaction, subnet_name)
    nodes = [
        n
        for n in transaction.graph.list_in_file_order(node_names)
        if n.type not in ("Input", "Output")
    ]
    selected_names = {node.name for node in nodes}
    _check_extractable(transaction, nodes, selected_names)
    implicit_outputs = find_implicit_outputs(transaction, graph_analysis)
    incoming = dict.fromkeys(
        w for n in nodes for w in n.list_wires() if w.node not in selected_names
    )
    namer = NodeNameGenerator(selected_names)
    inputs = {wire: namer(wire.node if index else "input") for index, wire in enumerate(incoming)}
    outputs = {
        wire: namer((wire.output or f"{wire.node}_out") if index else "output")
        for index, wire in enumerate(
            _find_outgoing_wires(transaction, nodes, selected_names, implicit_outputs.values())
        )
    }

    metadata = transaction.diagram.metadata
    enclosing_params = (
        metadata.subnets[transaction.graph_id].params if transaction.graph_id is not None else {}
    )
    visible = metadata.variables | enclosing_params
    used = set().union(*map(find_names_in_params, nodes))
    params = {name: raw for name, raw in visible.items() if name in used and name != REPEAT}
    define_subnet(
        transaction,
        subnet_name,
        Subnet(params),
        {name: graph_analysis.get_tensor(wire) for wire, name in inputs.items()},
        (map_wires(n, lambda w: Wire(inputs[w]) if w in inputs else w) for n in nodes),
        {name: wire for wire, name in outputs.items()},
    )

    instance = NodeNameGenerator(transaction.nodes)(to_snake_case(subnet_name))
    consumers = {
        name for node in nodes for name in transaction.graph.get_consumers(node.name)
    } - selected_names
    for node in nodes:
        transaction.remove_node(node.name)
    wires: dict[str, tuple[Wire, ...]] = {port: (wire,) for wire, port in inputs.items()}
    arguments = {name: name for name in params}
    transaction.put_node(Node(instance, subnet_name, arguments, wires, order=nodes[0].order))
    replacements = {
        wire: Wire(instance, port if index else None)
        for index, (wire, port) in enumerate(outputs.items())
    }

    def redirect_wire(wire: Wire) -> Wire:
        return replacements.get(wire, wire)

    for name in consumers:
        transaction.put_node(map_wires(transaction.nodes[name], redirect_wire))
    rewrite_paths(
        transaction,
        selected_names,
        lambda path: (instance, *path) if path[0] in selected_names else path,
    )
    restore_output_ports(
        transaction, graph_analysis, {n: redirect_wire(w) for n, w in implicit_outputs.items()}
    )
    return instance


def define_subnet(
    transaction: Transaction,
    name: str,
    subnet: Subnet,
    inputs: Mapping[str, TensorSpec | None],
    nodes: Iterable[Node],
    outputs: Mapping[str, Wire],
) -> None:
    """Add the subnet `name`, with an Input for each of `inputs` and an Output for each of
    `outputs` around `nodes`.
    """
    metadata, inner = transaction.diagram.metadata, transaction.for_graph(name)
    transaction.set_metadata(replace(metadata, subnets={**metadata.subnets, name: subnet}))
    definition = [
        *(Node(port, "Input", get_input_params(tensor)) for port, tensor in inputs.items()),
        *nodes,
        *(Node(port, "Output", {}, {"input": (wire,)}) for port, wire in outputs.items()),
    ]
    for order, node in enumerate(definition):
        inner.put_node(replace(node, order=order))


def get_input_params(tensor: TensorSpec | None) -> dict[str, Any]:
    """Return the parameters of an Input that produces `tensor`, or the palette's if it is None."""
    if tensor is None:
        return LAYER_REGISTRY["Input"].get_initial_params()
    params: dict[str, Any] = {"shape": [to_json(size) for size in tensor.shape]}
    return params if tensor.dtype == "float32" else params | {"dtype": tensor.dtype}


def _check_extractable(
    transaction: Transaction, nodes: list[Node], selected_names: set[str]
) -> None:
    """Raise EditError unless `nodes` form a convex subgraph with no weight references outside
    it.
    """
    if all(node.type in ANNOTATION_TYPES for node in nodes):
        raise EditError("Select the layers to extract into a subnet.")
    for node in nodes:
        for path in (node.shares, get_definition_target(node)):
            if path and path[0] not in selected_names:
                raise EditError(
                    f"{node.name} refers to {format_path(path)}. Select both of them, or neither."
                )
    queue = list(
        {c for name in selected_names for c in transaction.graph.get_consumers(name)}
        - selected_names
    )
    seen = set(queue)
    for name in queue:
        for consumer in transaction.graph.get_consumers(name):
            if consumer in selected_names:
                raise EditError(f"{name} lies between the selected nodes. Select it too.")
            if consumer not in seen:
                seen.add(consumer)
                queue.append(consumer)


def _find_outgoing_wires(
    transaction: Transaction,
    nodes: list[Node],
    selected_names: set[str],
    implicit_outputs: Iterable[Wire],
) -> list[Wire]:
    """Return the outputs of `nodes` that are consumed outside them or are `implicit_outputs`."""
    graph = transaction.graph
    external_consumers = graph.list_in_file_order(
        {c for name in selected_names for c in graph.get_consumers(name)} - selected_names
    )
    consumed_wires = [
        wire
        for node in external_consumers
        for _, wire in node.iter_wires()
        if wire.node in selected_names
    ]
    consumed_wires.sort(key=lambda wire: graph.nodes[wire.node].order)
    unconsumed_wires = [wire for wire in implicit_outputs if wire.node in selected_names]
    fallback = [Wire(node.name) for node in nodes if node.type not in ANNOTATION_TYPES][-1:]
    return list(dict.fromkeys(consumed_wires + unconsumed_wires)) or fallback


def inline_subnet(transaction: Transaction, graph_analysis: GraphAnalysis, name: str) -> list[str]:
    """Replace the instance `name` by a copy of its nodes for each repeat, without positions.

    Return the names of the new nodes, including any Output added to the enclosing graph.
    """
    instance, config = transaction.get_node(name), graph_analysis.results[name].config
    if not issubclass(config.layer_class, SubnetInstance):
        raise EditError(f'Cannot inline "{name}": its type "{instance.type}" is not a subnet.')
    if config.errors:
        raise EditError(f"Fix {name} first. {config.errors[0].message}")
    for _, other in transaction.diagram.iter_all_nodes():
        if other.shares and other.shares[-1] == name and other.type == instance.type:
            raise EditError(f"{other.name} shares the weights of {name}. Unpack it first.")
    graph, repeat = transaction.diagram.get_graph(instance.type), config.values[REPEAT]
    inner_nodes = [
        node for node in graph.list_in_file_order() if node.type not in ("Input", "Output")
    ]
    if len(transaction.nodes) + repeat * len(inner_nodes) > limits.MAX_NODE_COUNT:
        raise EditError(
            f"Unpacking {name} would exceed the limit of {limits.MAX_NODE_COUNT:,} nodes."
        )
    _check_no_shadowing(transaction, instance, inner_nodes)
    values, implicit_outputs = (
        _resolve_arguments(transaction, instance),
        find_implicit_outputs(transaction, graph_analysis),
    )
    input_wires = {port: instance.get_wire(port) for port in config.layer_class.ports}
    consumers = list(transaction.graph.get_consumers(name))
    transaction.remove_node(name)

    namer, paths, results = (
        NodeNameGenerator(transaction.nodes),
        dict[NodePath, str](),
        list[Wire | None](),
    )
    next_order = min(
        (n.order for n in transaction.nodes.values() if n.order > instance.order),
        default=instance.order + 1,
    )
    order_step = (next_order - instance.order) / (repeat * len(inner_nodes) + 1)
    for index in range(repeat):
        repeat_path: NodePath = (index,) if repeat > 1 else ()
        copy = _RepeatMapping(
            {n.name: namer(f"{n.name}_{index}" if repeat_path else n.name) for n in inner_nodes},
            input_wires,
        )
        for node in inner_nodes:
            new_node = map_paths(
                map_wires(substitute_params(node, values), copy.map_wire), copy.map_path
            )
            if (
                instance.shares
                and not node.shares
                and _has_weights(graph_analysis, name, index, node)
            ):
                new_node = replace(new_node, shares=(*instance.shares, *repeat_path, node.name))
            order = instance.order + order_step * len(paths)
            paths[*repeat_path, node.name] = copy.names[node.name]
            transaction.put_node(
                replace(new_node, name=copy.names[node.name], position=None, order=order)
            )
        output_wires = (
            n.get_wire("input") if n.type == "Output" else Wire(n.name)
            for n in find_model_outputs(graph)
        )
        results = [wire and copy.map_wire(wire) for wire in output_wires]
        input_wires = input_wires | dict(zip(input_wires, results, strict=False))

    by_output = dict(zip([None, *config.outputs], results[:1] + results, strict=False))

    def redirect_wire(wire: Wire) -> Wire | None:
        return by_output.get(wire.output) if wire.node == name else wire

    for consumer in consumers:
        transaction.put_node(map_wires(transaction.nodes[consumer], redirect_wire))

    def rewrite_path(path: NodePath) -> NodePath:
        rest = path[2:] if repeat == 1 and path[1:2] == (0,) else path[1:]
        depth = 1 + (repeat > 1)
        return (
            (paths[rest[:depth]], *rest[depth:])
            if path[0] == name and rest[:depth] in paths
            else path
        )

    rewrite_paths(transaction, [name], rewrite_path)
    sources = {output: redirect_wire(wire) for output, wire in implicit_outputs.items()}
    return [*paths.values(), *restore_output_ports(transaction, graph_analysis, sources)]


def _check_no_shadowing(transaction: Transaction, instance: Node, inner_nodes: list[Node]) -> None:
    """Raise if a parameter of the enclosing subnet hides a variable that `instance` reads."""
    if transaction.graph_id is None:
        return
    subnets = transaction.diagram.metadata.subnets
    params = subnets[instance.type].params
    defaults = {key: raw for key, raw in params.items() if instance.params.get(key) is None}
    variables = (
        collect_identifiers(defaults).union(*map(find_names_in_params, inner_nodes)) - params.keys()
    )
    variables |= {key for key, raw in defaults.items() if raw == key}
    callers = [
        node
        for _, node in transaction.diagram.iter_all_nodes()
        if node.type == transaction.graph_id
    ]
    for key, default in subnets[transaction.graph_id].params.items():
        arguments = [node.params.get(key) for node in callers] or [None]
        if key in variables and any((default if raw is None else raw) != key for raw in arguments):
            raise EditError(
                f'Cannot inline "{instance.name}": it reads the variable "{key}", which the '
                f'parameter "{key}" of {transaction.graph_id} would shadow. Rename one of them.'
            )


class _RepeatMapping:
    """Maps the wires and paths of a subnet to those of one inlined repeat."""

    def __init__(self, names: dict[str, str], input_wires: dict[str, Wire | None]) -> None:
        self.names, self._feeding = names, input_wires

    def map_wire(self, wire: Wire) -> Wire | None:
        if wire.node in self.names:
            return replace(wire, node=self.names[wire.node])
        return self._feeding.get(wire.node)

    def map_path(self, path: NodePath) -> NodePath:
        return (self.names.get(str(path[0]), path[0]), *path[1:])


def _has_weights(graph_analysis: GraphAnalysis, instance: str, index: int, node: Node) -> bool:
    bodies = graph_analysis.results[instance].subnet_analyses
    if index >= len(bodies):
        raise EditError(f"Connect {instance} first, so that its tied weights can be inferred.")
    return bodies[index].results[node.name].parameters > 0


def _resolve_arguments(transaction: Transaction, instance: Node) -> dict[str, Any]:
    """Return each subnet parameter of `instance` as an expression in the enclosing scope."""
    defaults = transaction.diagram.metadata.subnets[instance.type].params
    values = {k: raw for k, raw in instance.params.items() if k in defaults and raw is not None}
    for _ in defaults:
        for key, raw in defaults.items():
            if (
                key not in values
                and (collect_identifiers(raw) - {key}) & defaults.keys() <= values.keys()
            ):
                values[key] = substitute_names(raw, values)
    return values


def rename_subnet(transaction: Transaction, old: str, new: str) -> None:
    if new == old:
        return
    _validate_subnet_name(transaction, new)
    for graph_id, node in list(transaction.diagram.iter_all_nodes()):
        renamed = replace(node, type=new) if node.type == old else node
        if graph_id == old:
            transaction.for_graph(old).remove_node(node.name)
            transaction.for_graph(new).put_node(renamed)
        elif renamed is not node:
            transaction.for_graph(graph_id).put_node(renamed)
    metadata = transaction.diagram.metadata
    subnets = {new if name == old else name: subnet for name, subnet in metadata.subnets.items()}
    transaction.set_metadata(replace(metadata, subnets=subnets))


def remove_subnet(transaction: Transaction, name: str) -> None:
    """Remove the subnet `name`. Raise EditError if it still has an instance."""
    for graph_id, node in transaction.diagram.iter_all_nodes():
        if node.type == name and graph_id != name:
            raise EditError(f"{node.name} still uses {name}.")
    for inner in list(transaction.diagram.get_graph(name).nodes):
        transaction.for_graph(name).remove_node(inner)
    metadata = transaction.diagram.metadata
    subnets = {other: subnet for other, subnet in metadata.subnets.items() if other != name}
    transaction.set_metadata(replace(metadata, subnets=subnets))
