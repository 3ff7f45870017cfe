"""Colour nodes by a per-node quantity, such as the parameter count."""

from collections.abc import Callable
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.sizes.algebra import UntracedSize
from haibal_gui.ui.documents.shape_rows import estimate_metric, format_bytes

LEVEL_COUNT = 12


class NodeMetric(NamedTuple):
    """A quantity that can colour the canvas."""

    title: str
    # Returns a node's value, and its text. The value is 0 for a node that has none.
    measure_node: Callable[[GraphAnalysis, str], tuple[float, str]]


def _create_cost_metric(
    title: str, field: str, format_value: Callable[[UntracedSize | None], str]
) -> NodeMetric:
    def measure_node(graph_analysis: GraphAnalysis, name: str) -> tuple[float, str]:
        value = getattr(graph_analysis.costs.get_node_cost(name), field)
        return estimate_metric(value), format_value(value)

    return NodeMetric(title, measure_node)


COST_METRICS = {
    "parameters": _create_cost_metric("Parameters", "parameters", format_cost),
    "macs": _create_cost_metric("MACs", "macs", format_cost),
    "activations": _create_cost_metric("Activation memory", "activation_bytes", format_bytes),
}


class MetricColouring:
    """The levels of a metric, on a linear scale over the nodes of one graph."""

    def __init__(self, metric: NodeMetric, graph_analysis: GraphAnalysis) -> None:
        self.metric = metric
        measurements = [metric.measure_node(graph_analysis, n) for n in graph_analysis.results]
        positive = [measurement for measurement in measurements if measurement[0] > 0]
        self.minimum, self.maximum = (pick(positive, default=(1, "0")) for pick in (min, max))
        self._levels: dict[tuple[GraphAnalysis, str], tuple[int, str]] = {}

    def get_level(self, graph_analysis: GraphAnalysis, name: str) -> tuple[int, str]:
        """Return the level of node `name`, from 1 to `LEVEL_COUNT`, and the text of its value.

        The level is 0 for a node without a value.
        """
        if (graph_analysis, name) not in self._levels:
            value, text = self.metric.measure_node(graph_analysis, name)
            self._levels[graph_analysis, name] = (
                (self._quantize(value), text) if value > 0 else (0, "")
            )
        return self._levels[graph_analysis, name]

    def _quantize(self, value: float) -> int:
        low, high = self.minimum[0], self.maximum[0]
        fraction = (value - low) / (high - low) if high > low else 1
        return 1 + round((LEVEL_COUNT - 1) * min(max(fraction, 0), 1))
