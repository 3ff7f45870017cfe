"""Edits to nodes and to the diagram's variables."""

from collections.abc import Iterable, Mapping
from typing import Any

from haibal_gui.analysis.shapes.context import compute_nesting_depths
from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.parsing import is_symbol_name
from haibal_gui.core.text_format import format_suggestion
from haibal_gui.editing.wiring import replace_input_wire
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, get_layer_class
from haibal_gui.model.naming import NodeNameGenerator, to_snake_case
from haibal_gui.model.nodes import Node, replace


def add_node(
    transaction: Transaction,
    type_name: str,
    params: Mapping[str, Any] | None = None,
    position: tuple[float, float] | None = None,
    name: str | None = None,
) -> str:
    """Add a node with its palette defaults, overridden by `params`. Return its name."""
    subnets = transaction.diagram.metadata.subnets
    if type_name not in LAYER_REGISTRY and type_name not in subnets:
        hint = format_suggestion(type_name, [*LAYER_REGISTRY, *subnets])
        raise EditError(f'There is no layer or subnet of type "{type_name}".{hint}')
    if name is not None and (name in transaction.nodes or not name):
        raise EditError(
            f'There is already a node named "{name}".' if name else "A node needs a name."
        )
    name = name or NodeNameGenerator(transaction.nodes)(to_snake_case(type_name))
    params = {
        **get_layer_class(transaction.diagram, type_name).get_initial_params(),
        **(params or {}),
    }
    transaction.put_node(
        Node(name, type_name, params, {}, position, order=transaction.graph.last_order + 1)
    )
    check_no_recursion(transaction, type_name)
    return name


def check_no_recursion(transaction: Transaction, type_name: str) -> None:
    """Raise EditError if an instance of `type_name` makes the edited subnet contain itself."""
    nested = transaction.graph_id is not None and type_name in transaction.diagram.metadata.subnets
    if nested and transaction.graph_id not in compute_nesting_depths(transaction.diagram):
        raise EditError(f"{transaction.graph_id} cannot contain itself.")


def set_params(transaction: Transaction, name: str, changes: Mapping[str, Any]) -> None:
    """Apply `changes` to the node `name`. None or the default value removes a parameter."""
    node = transaction.get_node(name)
    declared = (
        LAYER_REGISTRY[node.type].params
        if node.type not in transaction.diagram.metadata.subnets and node.type in LAYER_REGISTRY
        else {}
    )
    params = dict(node.params)
    if node.type == "DefineWeights" and "file" in changes and changes["file"] != params.get("file"):
        params.pop("fingerprint", None)  # It belongs to the previous file.
    for key, value in changes.items():
        param = declared.get(key)
        chosen_none = value is None and param is not None and None in param.choices
        if (param and repr(value) == repr(param.default)) or (value is None and not chosen_none):
            params.pop(key, None)
        else:
            params[key] = value
    transaction.put_node(replace(node, params=params))


def move_nodes(
    transaction: Transaction, names: Iterable[str], delta_x: float, delta_y: float
) -> None:
    for node in map(transaction.get_node, names):
        x, y = node.position or (0, 0)
        transaction.put_node(replace(node, position=(x + delta_x, y + delta_y)))


def tie_weights(transaction: Transaction, name: str, owner: NodePath | None) -> None:
    transaction.put_node(replace(transaction.get_node(name), shares=owner))


def change_type(
    transaction: Transaction, name: str, type_name: str, params: Mapping[str, Any] | None = None
) -> None:
    """Change the type of the node `name`, keeping its wires and its compatible parameters."""
    node = transaction.get_node(name)
    if node.type in ANNOTATION_TYPES or type_name in ANNOTATION_TYPES:
        raise EditError("Notes and frames cannot be swapped with layers.")
    old_class, new_class = (
        get_layer_class(transaction.diagram, node_type) for node_type in (node.type, type_name)
    )
    compatible_params = {
        key: value
        for key, value in node.params.items()
        if key in new_class.params
        and all(e.param != key for e in parse_config(new_class, {key: value}, {}).errors)
    }
    inputs = {
        p: wires[: new_class.ports[p].maximum]
        for p, wires in node.inputs.items()
        if p in new_class.ports
    }
    ports = dict.fromkeys([*old_class.ports, *node.inputs])
    unassigned_wires = [
        wire for port in ports if port not in inputs for wire in node.inputs.get(port, ())
    ]
    primary_wire = next(iter(unassigned_wires), None)
    for port in new_class.ports.values():
        if port.name not in inputs and primary_wire and (port.minimum or not inputs):
            inputs[port.name], unassigned_wires = (
                tuple(unassigned_wires[: port.maximum]) or (primary_wire,),
                unassigned_wires[port.maximum :],
            )
    merged = {**new_class.get_initial_params(), **compatible_params, **(params or {})}
    transaction.put_node(replace(node, type=type_name, params=merged, inputs=inputs))
    check_no_recursion(transaction, type_name)


def reorder_port(transaction: Transaction, name: str, step: int) -> None:
    """Swap an Input or an Output with the one before (-1) or after it (1) in the model's order."""
    node = transaction.get_node(name)
    siblings = transaction.graph.find_by_type(node.type)
    index = siblings.index(node) + step
    if 0 <= index < len(siblings):
        other = siblings[index]
        transaction.put_node(replace(node, order=other.order))
        transaction.put_node(replace(other, order=node.order))
        if node.type == "Output" and siblings[0] in (node, other):
            _qualify_first_output_wires(transaction, siblings[0].name)


def _qualify_first_output_wires(transaction: Transaction, output: str) -> None:
    """Name `output` explicitly on wires from the subnet's instances, as it is no longer first."""
    for graph_id, node in transaction.diagram.iter_all_nodes():
        outer = transaction.for_graph(graph_id)
        for input_ref, wire in node.iter_wires():
            source = outer.nodes.get(wire.node)
            if source and source.type == transaction.graph_id and wire.output is None:
                outer.put_node(
                    replace_input_wire(
                        outer.nodes[node.name], input_ref, replace(wire, output=output)
                    )
                )


def set_variables(transaction: Transaction, variables: Mapping[str, Any]) -> None:
    """Replace the diagram's variables, or the parameters of the edited subnet."""
    metadata = transaction.diagram.metadata
    for name in variables:
        if not is_symbol_name(name) or (name == "repeat" and transaction.graph_id is not None):
            raise EditError(f'"{name}" cannot be a name. Use letters, digits and _, as in d_model.')
    if transaction.graph_id is None:
        transaction.set_metadata(replace(metadata, variables=dict(variables)))
    else:
        subnet = replace(metadata.subnets[transaction.graph_id], params=dict(variables))
        transaction.set_metadata(
            replace(metadata, subnets={**metadata.subnets, transaction.graph_id: subnet})
        )
