"""Substitution of variables in node parameters, for pasting, inlining and renaming."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.params import KerasObjectParam, StringParam
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.editing.node_edits import set_variables
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.nodes import Node, replace

_IDENTIFIER_PATTERN = re.compile(r"(?<![\w.])[^\W\d]\w*")


def substitute_names(raw: Any, values: Mapping[str, Any]) -> Any:
    """Return `raw` with each name in `values` replaced by its raw value."""
    if isinstance(raw, list):
        return [substitute_names(item, values) for item in raw]
    if isinstance(raw, dict):
        return {k: v if k == "type" else substitute_names(v, values) for k, v in raw.items()}
    if not isinstance(raw, str) or collect_identifiers(raw).isdisjoint(values):
        return raw
    if raw in values:
        return values[raw]

    def format_operand(match: re.Match[str]) -> str:
        text = str(values.get(match[0], match[0]))
        return text if text.isidentifier() or text.isdecimal() else f"({text})"

    return _IDENTIFIER_PATTERN.sub(format_operand, raw)


def _iter_expression_params(node: Node) -> Iterator[tuple[str, Any]]:
    """Yield the parameters whose values are expressions, rather than text or an enum choice."""
    declared = LAYER_REGISTRY[node.type].params if node.type in LAYER_REGISTRY else {}
    for name, raw in node.params.items():
        param = declared.get(name)
        if node.type == "DefineWeights" and name != "index":
            continue
        if not isinstance(param, StringParam | KerasObjectParam) and not (
            param and raw in param.choices
        ):
            yield name, raw


def find_names_in_params(node: Node) -> set[str]:
    return collect_identifiers([raw for _, raw in _iter_expression_params(node)])


def substitute_params(node: Node, values: Mapping[str, Any]) -> Node:
    if not values:
        return node
    changed = {name: substitute_names(raw, values) for name, raw in _iter_expression_params(node)}
    return replace(node, params={**node.params, **changed})


def rename_variable(transaction: Transaction, old_name: str, new_name: str) -> None:
    """Rename a variable, or a parameter of the edited subnet, and update every reference to it."""
    diagram, renames = transaction.diagram, {old_name: new_name}
    metadata = diagram.metadata
    definitions = (
        metadata.variables
        if transaction.graph_id is None
        else metadata.subnets[transaction.graph_id].params
    )
    if new_name == old_name:
        return
    for graph_id in (
        diagram.get_graph_ids() if transaction.graph_id is None else [transaction.graph_id]
    ):
        params = metadata.subnets[graph_id].params if graph_id is not None else definitions
        nodes = diagram.get_graph(graph_id).list_in_file_order()
        if new_name in params or new_name in collect_identifiers(params).union(
            *map(find_names_in_params, nodes)
        ):
            raise EditError(f"The name {new_name} is already in use.")
        is_shadowed = graph_id != transaction.graph_id and old_name in params
        for node in () if is_shadowed else nodes:
            transaction.for_graph(graph_id).put_node(substitute_params(node, renames))
        if graph_id != transaction.graph_id:
            # If a parameter shadows the variable, only its own default can still refer to it.
            defaults = {
                k: raw if is_shadowed and k != old_name else substitute_names(raw, renames)
                for k, raw in params.items()
            }
            set_variables(transaction.for_graph(graph_id), defaults)
    renamed = {
        new_name if k == old_name else k: raw if k == old_name else substitute_names(raw, renames)
        for k, raw in definitions.items()
    }
    set_variables(transaction, renamed)
    for graph_id, node in diagram.iter_all_nodes():
        if node.type == transaction.graph_id and old_name in node.params:
            params = {new_name if key == old_name else key: raw for key, raw in node.params.items()}
            transaction.for_graph(graph_id).put_node(replace(node, params=params))
