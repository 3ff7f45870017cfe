"""The matching of a checkpoint, as plain data."""

from typing import NamedTuple

from haibal_gui.api.diagram import AnyDiagram, unwrap_diagram
from haibal_gui.api.tensor_conversion import Weights, to_checkpoint_path
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import format_path
from haibal_gui.model.diagram import Transaction
from haibal_gui.weights.file_analysis import analyze_diagram


class MatchedLayer(NamedTuple):
    layer: str
    state: str  # matched, ambiguous, misfit, missing, skipped or defined.
    method: str  # What decided a match: rule, name, structure, shape, graph or order.
    keys: dict[str, str]  # The file's key for each array of the layer.
    problem: str  # Empty unless the layer is unresolved.


class MatchingTable(NamedTuple):
    layers: list[MatchedLayer]
    unused_keys: list[str]


def match(
    diagram: AnyDiagram, weights: Weights, *, in_order: bool = False, save: bool = False
) -> MatchingTable:
    """Match `weights` to the layers, and return the table, also if it has unresolved layers.

    `in_order` pairs the ambiguous layers by position. `save` makes `weights` the diagram's
    checkpoint, with the rules of the resolved layers.
    """
    from haibal_gui.weights.matching.matcher import match_checkpoint

    model = unwrap_diagram(diagram)
    if (path := to_checkpoint_path(weights)) is None:
        raise EditError("weights is None. Give a file, a state dict or a model.")
    analysis = analyze_diagram(model)
    analysis.require_no_errors("match the checkpoint")
    matching = match_checkpoint(analysis, path.absolute(), in_order=in_order)
    layers = [
        MatchedLayer(
            format_path(layer.path),
            "defined" if layer.is_overridden else layer.state,
            layer.method,
            {name: str(key) for name, key in layer.binding.keys.items()} if layer.binding else {},
            matching.diagnose_layer(layer, infer_params=False).message
            if layer.is_unresolved
            else "",
        )
        for layer in matching.matches.values()
    ]
    if save:
        with Transaction(model) as transaction:
            matching.save_checkpoint(transaction)
    return MatchingTable(layers, matching.list_unused_keys())
