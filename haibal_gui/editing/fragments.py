"""Copy and paste of fragments, for the clipboard and snippets. A fragment is itself a Diagram."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from haibal_gui.analysis.shapes.context import compute_nesting_depths
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.editing.node_edits import check_no_recursion
from haibal_gui.editing.substitution import (
    find_names_in_params,
    substitute_names,
    substitute_params,
)
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram, GraphId, Transaction
from haibal_gui.model.naming import NodeNameGenerator, map_paths, map_wires
from haibal_gui.model.nodes import DiagramMetadata, Node, Wire, replace


def extract_fragment(diagram: Diagram, graph_id: GraphId, names: Collection[str]) -> Diagram:
    """Return the nodes `names` and their internal wires, with the subnets and variables they
    use.
    """
    selected_names = set(names)
    nodes = [
        node
        if selected_names.issuperset(node.get_sources())
        else map_wires(node, lambda wire: wire if wire.node in selected_names else None)
        for node in diagram.get_graph(graph_id).list_in_file_order(selected_names)
    ]
    metadata = diagram.metadata
    subnets = {name: metadata.subnets[name] for name in find_required_subnets(diagram, nodes)}
    graphs: dict[GraphId, list[Node]] = {
        name: diagram.get_graph(name).list_in_file_order() for name in subnets
    }
    fragment = Diagram(DiagramMetadata(subnets=subnets), {**graphs, None: nodes}, diagram.directory)
    # Taken out of a subnet, the nodes need its parameters as variables.
    subnet_params = metadata.subnets[graph_id].params if graph_id is not None else {}
    visible = metadata.variables | {name: raw for name, raw in subnet_params.items() if raw != name}
    needed = list(_find_free_names(fragment) & visible.keys()) if visible else []
    for name in needed:
        needed += (collect_identifiers(visible[name]) & visible.keys()).difference(needed)
    variables = {name: raw for name, raw in visible.items() if name in needed}
    fragment.metadata = replace(fragment.metadata, variables=variables)
    return fragment


def find_required_subnets(diagram: Diagram, nodes: Iterable[Node]) -> list[str]:
    """Return the subnets that `nodes` use transitively, in the diagram's order."""
    needed = list({node.type for node in nodes} & diagram.metadata.subnets.keys())
    for name in needed:
        inner = {node.type for node in diagram.get_graph(name).nodes.values()}
        needed += (inner & diagram.metadata.subnets.keys()).difference(needed)
    return [name for name in diagram.metadata.subnets if name in needed]


def _find_free_names(diagram: Diagram) -> set[str]:
    """Return the names in expressions that no subnet parameter binds."""
    free = collect_identifiers(diagram.metadata.variables)
    for graph_id in diagram.get_graph_ids():
        subnet_params = diagram.metadata.subnets[graph_id].params if graph_id is not None else {}
        distinct = {repr((n.type, n.params)): n for n in diagram.get_graph(graph_id).nodes.values()}
        used = collect_identifiers(subnet_params).union(
            *map(find_names_in_params, distinct.values())
        )
        free |= used - {name for name, raw in subnet_params.items() if raw != name}
    return free


def paste_fragment(
    transaction: Transaction, fragment: Diagram, offset: tuple[float, float]
) -> dict[str, str]:
    """Add the nodes of `fragment`, moved by `offset`. Return a map from old to new node names."""
    with pause_garbage_collection():
        variables = _import_variables(transaction, fragment)
        types = import_subnets(transaction, fragment, variables)
        nodes = fragment.get_graph().list_in_file_order()
        # Names that do not collide are kept, so they are reserved first.
        namer = NodeNameGenerator(transaction.nodes)
        names = {
            n.name: namer(n.name) for n in sorted(nodes, key=lambda n: n.name in transaction.nodes)
        }

        def rename_source(wire: Wire) -> Wire | None:
            return replace(wire, node=names[wire.node]) if wire.node in names else None

        def rename_path(path: NodePath) -> NodePath:
            return (names.get(str(path[0]), path[0]), *path[1:])

        for node in nodes:
            x, y = node.position or (0, 0)
            transaction.put_node(
                replace(
                    map_paths(
                        map_wires(substitute_params(node, variables), rename_source), rename_path
                    ),
                    name=names[node.name],
                    type=types.get(node.type, node.type),
                    position=(x + offset[0], y + offset[1]),
                    order=transaction.graph.last_order + 1,
                )
            )
    for type_name in types.values():
        check_no_recursion(transaction, type_name)
    return names


def _import_variables(transaction: Transaction, fragment: Diagram) -> dict[str, str]:
    """Add the variables of `fragment`, renaming conflicting ones. Return the renames."""
    metadata, fragment_variables = transaction.diagram.metadata, fragment.metadata.variables
    if not fragment_variables:
        return {}
    subnet_params = (
        metadata.subnets[transaction.graph_id].params if transaction.graph_id is not None else {}
    )
    existing_variables = metadata.variables | {
        name: raw for name, raw in subnet_params.items() if raw != name
    }
    reserved_names = (
        existing_variables.keys() | _find_free_names(transaction.diagram)
        if fragment_variables.keys() - existing_variables.keys()
        else existing_variables.keys()
    )
    conflicting_names = [
        n
        for n, raw in fragment_variables.items()
        if n in reserved_names and (n not in existing_variables or existing_variables[n] != raw)
    ]
    for name in conflicting_names:
        dependents = (
            n
            for n, raw in fragment_variables.items()
            if n in existing_variables and name in collect_identifiers(raw)
        )
        conflicting_names += [
            dependent for dependent in dependents if dependent not in conflicting_names
        ]
    used = _find_free_names(fragment) | fragment_variables.keys()
    namer, renames = NodeNameGenerator(reserved_names, used), dict[str, str]()
    for name in conflicting_names:
        # An earlier paste of this fragment may have added it under another name already.
        is_resolved = collect_identifiers(fragment_variables[name]).isdisjoint(
            set(conflicting_names) - renames.keys()
        )
        expected_value = repr(substitute_names(fragment_variables[name], renames))
        earlier = (
            n
            for n in existing_variables
            if re.fullmatch(rf"{re.escape(name)}_\d+", n) and n not in used
        )
        equal = (
            other
            for other in earlier
            if is_resolved and repr(existing_variables[other]) == expected_value
        )
        renames[name] = next(equal, "") or namer(name)
    added = {
        renames.get(name, name): substitute_names(raw, renames)
        for name, raw in fragment_variables.items()
        if renames.get(name, name) not in existing_variables
    }
    transaction.set_metadata(replace(metadata, variables=metadata.variables | added))
    return renames


def import_subnets(
    transaction: Transaction, fragment: Diagram, variables: Mapping[str, Any]
) -> dict[str, str]:
    """Add the subnets of `fragment`, reusing equal ones. Return a map from old to new names."""
    diagram, depths = transaction.diagram, compute_nesting_depths(fragment)
    types: dict[str, str] = {}
    for name in sorted(fragment.metadata.subnets, key=lambda name: depths.get(name, 0)):
        subnet = fragment.metadata.subnets[name]
        outer = {old: new for old, new in variables.items() if old not in subnet.params}
        defaults = {
            key: substitute_names(raw, variables if raw == key else outer)
            for key, raw in subnet.params.items()
        }
        subnet = replace(subnet, params=defaults)
        nodes = [
            replace(substitute_params(node, outer), type=types.get(node.type, node.type))
            for node in fragment.get_graph(name).list_in_file_order()
        ]
        existing_subnets = diagram.metadata.subnets
        equal = (
            other
            for other in sorted(existing_subnets, key=lambda other: other != name)
            if other.startswith(name)
            and existing_subnets[other].params == subnet.params
            and _get_comparison_key(diagram.get_graph(other).list_in_file_order())
            == _get_comparison_key(nodes)
        )
        types[name] = next(equal, "") or NodeNameGenerator(existing_subnets, LAYER_REGISTRY)(name)
        if types[name] not in existing_subnets:
            transaction.set_metadata(
                replace(diagram.metadata, subnets={**existing_subnets, types[name]: subnet})
            )
            for node in nodes:
                transaction.for_graph(types[name]).put_node(node)
    return types


def _get_comparison_key(nodes: Iterable[Node]) -> list[object]:
    return [(node.name, node.type, node.params, node.inputs, node.shares) for node in nodes]
