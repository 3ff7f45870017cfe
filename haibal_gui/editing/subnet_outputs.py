"""Keeps the outputs of a model or subnet stable while its graph is restructured.

A graph without Output nodes takes its outputs from its unconsumed nodes. Extraction and inlining
replace such nodes, which would otherwise reorder, add or drop outputs.
"""

from collections.abc import Mapping

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.layer.config import parse_config
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import find_model_outputs, get_layer_class
from haibal_gui.model.naming import NodeNameGenerator, map_wires
from haibal_gui.model.nodes import Node, Wire, replace


def find_implicit_outputs(
    transaction: Transaction, graph_analysis: GraphAnalysis
) -> dict[str, Wire]:
    """Return the outputs of the edited graph by name, or nothing if it has Output nodes.

    A subnet exposes the first output of each unconsumed node, and the top level all of them.
    `graph_analysis` supplies only the variable scope, so it may predate the edits in `transaction`.
    """
    outputs: dict[str, Wire] = {}
    namer = NodeNameGenerator(transaction.nodes)
    for node in find_model_outputs(transaction.graph):
        if node.type != "Output":
            outputs[node.name] = Wire(node.name)
            for output in (
                _list_output_names(transaction, graph_analysis, node)[1:]
                if transaction.graph_id is None
                else ()
            ):
                outputs[namer(f"{node.name}_{output}")] = Wire(node.name, output)
    return outputs


def _list_output_names(
    transaction: Transaction, graph_analysis: GraphAnalysis, node: Node
) -> list[str]:
    if node.type in transaction.diagram.metadata.subnets:
        return [end.name for end in find_model_outputs(transaction.diagram.get_graph(node.type))]
    return list(
        parse_config(
            get_layer_class(transaction.diagram, node.type), node.params, graph_analysis.scope
        ).outputs
    )


def restore_output_ports(
    transaction: Transaction, graph_analysis: GraphAnalysis, sources: Mapping[str, Wire | None]
) -> list[str]:
    """Give the graph that `transaction` edits one output for each of `sources`, in order.

    `sources` maps each former implicit output to the wire that now carries its tensor. Output
    nodes are added only if the unconsumed nodes no longer match, and their names are returned.
    Wires from a subnet's instances follow any renamed port.
    """
    if not sources:
        return []
    implicit_outputs = find_implicit_outputs(transaction, graph_analysis)
    port_names, added_names = list(implicit_outputs), []
    if list(implicit_outputs.values()) != list(sources.values()):
        namer = NodeNameGenerator(transaction.nodes)
        added_names = [
            namer(f"{name}_out" if name in transaction.nodes else name) for name in sources
        ]
        port_names = added_names
        for name, wire in zip(port_names, sources.values(), strict=True):
            inputs: dict[str, tuple[Wire, ...]] = {"input": (wire,)} if wire else {}
            transaction.put_node(
                Node(name, "Output", {}, inputs, order=transaction.graph.last_order + 1)
            )
    if transaction.graph_id is not None:
        renames = dict(zip(sources, port_names, strict=True))
        for outer in map(transaction.for_graph, transaction.diagram.get_graph_ids()):
            _rename_outputs(outer, transaction.graph_id, renames)
    return added_names


def _rename_outputs(outer: Transaction, subnet_name: str, renames: Mapping[str, str]) -> None:
    instances = {node.name for node in outer.graph.find_by_type(subnet_name)}

    def rename_output(wire: Wire) -> Wire:
        if wire.node in instances and wire.output is not None and wire.output in renames:
            return replace(wire, output=renames[wire.output])
        return wire

    for consumer in {
        name for instance in instances for name in outer.graph.get_consumers(instance)
    }:
        outer.put_node(map_wires(outer.nodes[consumer], rename_output))
