"""Freeze and unfreeze layers and subnet instances."""

from collections.abc import Iterable
from typing import Any

from haibal_gui.editing.node_edits import set_params, set_variables
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import get_layer_class
from haibal_gui.model.nodes import Node

_TRAINABLE = "trainable"


def set_trainable(
    transaction: Transaction, names: Iterable[str], is_trainable: bool, *, upstream: bool = False
) -> None:
    """Freeze or unfreeze the nodes `names`, and with `upstream` all of their ancestors.

    Nodes that share weights change together. Other instances of a subnet are not affected.
    """
    selected = {transaction.get_node(name).name for name in names}
    if upstream:
        selected |= {x.name for name in selected for x in transaction.graph.iter_ancestors(name)}
    owners = {
        node.name: node.shares[0] if node.shares and len(node.shares) == 1 else node.name
        for node in transaction.nodes.values()
    }
    selected_owners = {owners[name] for name in selected}
    for name in [name for name, owner in owners.items() if owner in selected_owners]:
        defaults = _expose_trainable_params(transaction, transaction.nodes[name], ())
        changes = {key: None if x is is_trainable else is_trainable for key, x in defaults.items()}
        if changes:
            set_params(transaction, name, changes)


def _expose_trainable_params(
    transaction: Transaction, node: Node, enclosing_subnets: tuple[str, ...]
) -> dict[str, Any]:
    """Return the parameters of `node` that decide whether it is trained, with their defaults.

    A subnet gets a parameter for each distinct `trainable` value of its layers, so that each
    instance can differ.
    """
    diagram = transaction.diagram
    if node.type not in diagram.metadata.subnets:
        has_weights = _TRAINABLE in get_layer_class(diagram, node.type).params
        return {_TRAINABLE: True} if has_weights else {}
    if node.type in enclosing_subnets:  # The analysis reports the recursion.
        return {}
    inner = transaction.for_graph(node.type)
    params, exposed = dict(diagram.metadata.subnets[node.type].params), {}
    for child in list(inner.nodes.values()):
        defaults = _expose_trainable_params(inner, child, (*enclosing_subnets, node.type))
        for key, default in defaults.items():
            value = child.params.get(key, default)
            if not (isinstance(value, str) and value in params):
                name = _TRAINABLE
                while name in diagram.metadata.variables or params.get(name, value) != value:
                    name += "_"
                params[name] = value
                set_params(inner, child.name, {key: name})
                value = name
            exposed[value] = params[value]
    set_variables(inner, params)
    return exposed
