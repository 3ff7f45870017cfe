"""The complete comparison of two analyzed models."""

from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import HaibalError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_count
from haibal_gui.diffing.changes import ValueDifference
from haibal_gui.diffing.graph_diff import GraphDiff
from haibal_gui.diffing.weight_diff import compare_weight_values, diff_weights
from haibal_gui.model.canonical_params import canonicalize_value
from haibal_gui.model.diagram import Diagram


class ModelDiff:
    """The changes from `old` to `new`. Neither diagram may be edited afterwards."""

    def __init__(
        self,
        old: Analysis,
        new: Analysis,
        *,
        compare_values: bool = True,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.old, self.new = old, new
        with pause_garbage_collection():
            self.top = GraphDiff((old, new), (old.top, new.top))
            self.weights = diff_weights(old, new, self.top)
        self.nodes, self.shapes = self.top.node_changes, self.top.shape_changes
        self.costs = old.top.costs.get_total(), new.top.costs.get_total()
        self.variables = _diff_variables(old, new) if self.nodes else {}
        self.values: list[ValueDifference] = []
        self.notes = [
            f"The {label} model has {format_count(len(errors), 'error')}, so its shapes, costs "
            f"and weights are incomplete. {errors[0]}"
            for label, analysis in (("old", old), ("new", new))
            if (errors := analysis.list_model_errors())
        ]
        if compare_values and not self.notes:
            self._compare_values(progress)

    @property
    def is_equal(self) -> bool:
        return not (self.nodes or self.shapes or any(x.max_difference for x in self.values))

    def _compare_values(self, progress: ProgressCallback) -> None:
        old_has_values, new_has_values = (
            has_weight_values(x.diagram) for x in (self.old, self.new)
        )
        if old_has_values != new_has_values and self.weights.compatible:
            self.notes.append(
                f"Only the {'old' if old_has_values else 'new'} model has weight values."
            )
        if not (old_has_values and new_has_values):
            return
        from haibal_gui.weights.store import WeightStore

        try:
            stores = WeightStore(self.old), WeightStore(self.new)
            self.values = compare_weight_values(*stores, self.weights.compatible, progress)
        except HaibalError as error:
            self.notes.append(f"Weight values were not compared. {error}")


def has_weight_values(diagram: Diagram) -> bool:
    """Return whether `diagram` has a checkpoint or a Define Weights node."""
    return bool((diagram.metadata.checkpoint or {}).get("file")) or any(
        diagram.get_graph(graph_id).find_by_type("DefineWeights")
        for graph_id in diagram.get_graph_ids()
    )


def _diff_variables(old: Analysis, new: Analysis) -> dict[str, tuple[Any, Any]]:
    """Return the variables of both models whose values differ."""
    pairs = {
        name: (canonicalize_value(old.top.scope[name]), canonicalize_value(value))
        for name, value in new.top.scope.items()
        if name in old.top.scope
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
