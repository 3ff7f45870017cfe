"""Estimates of how many nodes an edit would make shape inference visit. Nothing is applied."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis, is_scope_edit
from haibal_gui.analysis.shapes.context import compute_nesting_depths
from haibal_gui.core.sizes.parsing import evaluate_value, evaluate_variables
from haibal_gui.model.diagram import Diagram, Edit
from haibal_gui.model.layer_classes import REPEAT
from haibal_gui.model.nodes import Node

_WIRES_PER_NODE = 4  # Tracing or drawing this many wires of a merge costs as much as one node.
_DEFINITION_COST = 2  # Validating a Define Weights node costs as much as this many nodes.
_INVALID_DEFINITION_COST = 20  # The same, if its error has to search for a layer to suggest.


class _CostModel:
    """The cost of each node, in units of one layer. An instance costs its unfolded size."""

    def __init__(self, diagram: Diagram, variables: Mapping[str, Any]) -> None:
        self._scope = evaluate_variables(variables, {})
        self._subnet_costs: dict[str, int] = {}
        for subnet in compute_nesting_depths(diagram):  # Inner subnets come first.
            nodes = diagram.get_graph(subnet).nodes.values()
            self._subnet_costs[subnet] = sum(map(self.get_cost, nodes))

    def get_cost(self, node: Node) -> int:
        cost = 1 + sum(map(len, node.inputs.values())) // _WIRES_PER_NODE
        if node.type in self._subnet_costs:
            repeat = evaluate_value(node.params.get(REPEAT, 1), self._scope)
            cost += self._subnet_costs[node.type] * (max(repeat, 1) if type(repeat) is int else 1)
        return cost

    def sum_costs(self, nodes: Iterable[Node], limit: int) -> int:
        """Return the total cost of `nodes`, or the first partial sum that exceeds `limit`."""
        total = 0
        for node in nodes:
            total += self.get_cost(node)
            if total > limit:
                break
        return total


def estimate_analysis_cost(diagram: Diagram, variables: Mapping[str, Any], limit: int) -> int:
    """Return the cost of analysing `diagram` with `variables`. Counting stops past `limit`."""
    if diagram.node_count > limit:
        return diagram.node_count
    return _CostModel(diagram, variables).sum_costs(diagram.nodes.values(), limit)


def estimate_edit_cost(analysis: Analysis, edit: Edit, limit: int) -> int:
    """Return the cost of `analysis.refresh(edit)`. Counting stops past `limit`.

    The cost is that of the edited nodes, of the descendants of those whose outputs change, and of
    validating ties and definitions. An edit of a subnet or a variable costs a full analysis.
    """
    diagram, top = analysis.diagram, analysis.top
    if edit.is_position_only:
        return 0
    if len(edit.changes) > limit:
        return len(edit.changes)
    changes = [change for change in edit.changes if not change.is_layout_only]
    if not changes and not edit.metadata_pair:
        return len(edit.changes)
    variables = {
        **(edit.metadata_pair[1] if edit.metadata_pair else diagram.metadata).variables,
        **analysis.size_overrides,
    }
    cost_model = _CostModel(diagram, variables)
    cost = cost_model.sum_costs((change.after for change in changes if change.after), limit)
    if is_scope_edit(edit) or any(change.graph_id is not None for change in changes):
        return cost + estimate_analysis_cost(diagram, variables, limit)
    cost += len(top.weight_tying.ties) + sum(
        _DEFINITION_COST if definition.target else _INVALID_DEFINITION_COST
        for definition in top.definitions.by_node.values()
    )
    if cost > limit:
        return cost
    graph, edited_nodes = top.graph, {change.name: change.after for change in changes}
    consumers = {
        consumer
        for name in analysis.predict_changed_outputs(edited_nodes)
        for consumer in graph.get_consumers(name)
        if consumer not in edited_nodes
    }
    descendants = map(graph.nodes.__getitem__, graph.iter_descendants(consumers))
    return cost + cost_model.sum_costs(descendants, limit - cost)
