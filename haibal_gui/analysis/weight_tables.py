"""Records of the tied weights and the Define Weights nodes of one graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.layer.base import TiedWeight
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.tensors import WeightSpec
from haibal_gui.core.text_format import format_list
from haibal_gui.model.graph import Graph


class WeightTie(NamedTuple):
    """The validated reference from a node to the owner of its weights."""

    owner: NodePath
    is_valid: bool = False
    tied_weights: Mapping[str, TiedWeight] = {}  # Empty for an instance: all weights are tied.
    diagnostics: tuple[Diagnostic, ...] = ()


class WeightKey(NamedTuple):
    """One array of the model: the path of the layer that owns it, and the weight's name."""

    path: NodePath
    name: str


class SourceValidation(NamedTuple):
    """The result of validating the sources of a Define Weights node against its target layer."""

    layout_weights: Sequence[WeightSpec] = ()  # The layer's weights in the selected layout.
    source_descriptions: Mapping[str, str] = {}  # A description of each weight's source.
    invalid_names: frozenset[str] = frozenset()  # The weights whose source is invalid.
    defined_names: Sequence[str] = ()  # The Keras names of the weights that get values.
    diagnostics: Sequence[Diagnostic] = ()
    error_messages: Mapping[str, str] = {}  # The error message of each invalid source.
    # The file reference and key of each array that belongs to the layer and is not read. It is an
    # error unless another layer reads it, which takes the whole diagram to decide.
    companion_arrays: Sequence[tuple[str, str]] = ()
    is_ported: bool = False  # The arrays are from a PyTorch model that is not our export.


class WeightDefinition(NamedTuple):
    """The target layer of a Define Weights node, and the weights that it defines."""

    target: NodePath | None = None
    validation: SourceValidation = SourceValidation()
    keys: tuple[WeightKey, ...] = ()  # One array for each weight that the node defines.


class DefinitionTable:
    """The Define Weights nodes of one graph, and the conflicts between them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.by_node: dict[str, WeightDefinition] = {}
        self.pytorch_layout_nodes: set[str] = set()
        self._nodes_by_weight: dict[WeightKey, set[str]] = {}
        self._conflicts: dict[str, dict[WeightKey, frozenset[str]]] = {}
        self._sorted_conflicts: dict[tuple[frozenset[str], ...], list[str]] = {}  # A sort cache.

    def get_diagnostics(self, name: str) -> list[Diagnostic]:
        if name not in self.by_node:
            return []
        diagnostics = list(self.by_node[name].validation.diagnostics)
        if conflicts := self._conflicts.get(name):
            if (groups := tuple(conflicts.values())) not in self._sorted_conflicts:
                self._sorted_conflicts[groups] = sorted(frozenset().union(*groups))
            conflicting_nodes = self._sorted_conflicts[groups]
            others = format_list(
                (other for other in conflicting_nodes if other != name),
                total_count=len(conflicting_nodes) - 1,
            )
            weights = format_list(sorted(key.name for key in conflicts))
            message = (
                f"{others} on a parallel branch also defines {weights} of "
                f"{format_path(min(conflicts, key=str).path)}."
            )
            hint = "Keep one definition, or define it again after the branches join."
            diagnostics.append(Diagnostic("error", message, hint, "weights"))
        return diagnostics

    def find_effective_definitions(self, key: WeightKey) -> list[str]:
        """Return the Define Weights nodes that set `key` and are not overridden downstream.

        More than one is a conflict.
        """
        graph, effective_nodes, downstream_nodes = self._graph, list[str](), set[str]()
        for name in sorted(
            self._nodes_by_weight.get(key, ()),
            key=graph.topological_index.__getitem__,
            reverse=True,
        ):
            if not (effective_nodes and graph.has_path(name, effective_nodes[0], downstream_nodes)):
                effective_nodes.append(name)
            downstream_nodes.add(name)
        return [node.name for node in graph.list_in_file_order(effective_nodes)]

    def update_conflicts(self) -> set[str]:
        """Index the definitions by weight.

        Return the nodes that had a conflict, or that define the same weight as another node.
        """
        previous_conflicts = self._conflicts
        self._nodes_by_weight, self._conflicts, self._sorted_conflicts = {}, {}, {}
        for name, definition in self.by_node.items():
            for key in definition.keys:
                self._nodes_by_weight.setdefault(key, set()).add(name)
        redefined_weights = {
            key: names for key, names in self._nodes_by_weight.items() if len(names) > 1
        }
        for key in redefined_weights:
            conflicting_nodes = frozenset(self.find_effective_definitions(key))
            for name in conflicting_nodes if len(conflicting_nodes) > 1 else ():
                self._conflicts.setdefault(name, {})[key] = conflicting_nodes
        return set(previous_conflicts).union(*redefined_weights.values())
