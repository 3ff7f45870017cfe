"""Which layers have weights that were trained in a PyTorch model other than our exported one."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.tying import find_weight_owner
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.matching_rules import MatchingRuleIndex

# The key, in the diagram's `checkpoint`, that says that the file came from our own export.
EXPORTED_KEY = "exported"

# Given a layer's path: True if the checkpoint has ported PyTorch weights for it, False if it has
# other weights for it, and None if it has none.
CheckpointLookup = Callable[[NodePath], bool | None]


class PortedLayers:
    """The layers with ported weights, and the layers around them that belong to the same model."""

    def __init__(self, graph: UnfoldedGraph, is_ported_in_checkpoint: CheckpointLookup) -> None:
        self._graph = graph
        self._is_ported: dict[NodePath, bool] = {}  # Only layers that have loaded weights.
        root, definitions = graph.root, collect_effective_definitions(graph.root)
        for path, (_, _, result) in graph.layers.items():
            ported_flags = set[bool | None]()
            for weight in result.weights:
                key, _ = find_weight_owner(root, path, weight.name)
                if key in definitions and (define_node := root.locate(definitions[key][0])):
                    ported_flags.add(
                        define_node.graph_analysis.definitions.by_node[
                            define_node.node.name
                        ].validation.is_ported
                    )
                else:
                    ported_flags.add(is_ported_in_checkpoint(key.path))
            if ported_flags - {None}:
                self._is_ported[path] = True in ported_flags

    def __bool__(self) -> bool:
        return any(self._is_ported.values())

    def has_ported_weights(self, path: NodePath) -> bool:
        return self._is_ported.get(path, False)

    def feeds_ported_weights(self, path: NodePath) -> bool:
        """Return whether `path`, or the next layer downstream with loaded weights, is ported."""
        return path in self._upstream_of_ported

    def follows_ported_weights(self, path: NodePath) -> bool:
        """Return whether `path`, or the next layer upstream with loaded weights, is ported."""
        return path in self._downstream_of_ported

    def is_in_ported_model(self, path: NodePath) -> bool:
        """Return whether the layer's parameters describe a layer of the PyTorch model."""
        if self._graph.layers[path].result.weights:
            return self.has_ported_weights(path)
        return self.follows_ported_weights(path) or (
            self.feeds_ported_weights(path) and path not in self._downstream_of_native
        )

    @cached_property
    def _upstream_of_ported(self) -> set[NodePath]:
        return self._find_reachable(is_ported=True, upstream=True)

    @cached_property
    def _downstream_of_ported(self) -> set[NodePath]:
        return self._find_reachable(is_ported=True, upstream=False)

    @cached_property
    def _downstream_of_native(self) -> set[NodePath]:
        return self._find_reachable(is_ported=False, upstream=False)

    def _find_reachable(self, *, is_ported: bool, upstream: bool) -> set[NodePath]:
        sources = (path for path, value in self._is_ported.items() if value == is_ported)
        return self._graph.find_reachable(sources, self._is_ported.__contains__, upstream=upstream)


def create_saved_lookup(root: GraphAnalysis) -> CheckpointLookup:
    """Return the lookup for the diagram's own checkpoint, which reads only the saved rules."""
    checkpoint = root.context.diagram.metadata.checkpoint or {}
    try:
        rules = MatchingRuleIndex(checkpoint.get("matching", []) if "file" in checkpoint else [])
    except DiagramError:  # Matching reports malformed rules.
        rules = MatchingRuleIndex([])
    is_from_pytorch = _has_pytorch_rule(checkpoint) and not checkpoint.get(EXPORTED_KEY)

    def is_ported(path: NodePath) -> bool | None:
        rule = rules.find_rule(path)
        return None if rule is None or rule.keys is None else is_from_pytorch

    return is_ported


def may_have_ported_weights(root: GraphAnalysis) -> bool:
    """Return False if no saved rule or definition has PyTorch's layout. No layer is visited."""
    if _has_pytorch_rule(root.context.diagram.metadata.checkpoint or {}):
        return True
    return any(
        x.definitions.pytorch_layout_nodes for x in (root, *root.context.list_subnet_analyses())
    )


def _has_pytorch_rule(checkpoint: Mapping[str, Any]) -> bool:
    rules = checkpoint.get("matching")
    return isinstance(rules, list) and any(
        isinstance(rule, dict) and rule.get("layout") == "pytorch" for rule in rules
    )
