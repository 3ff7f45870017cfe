"""The sequence of searches that folds a diagram."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.core.errors import EditError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import path_to_json
from haibal_gui.editing.folding.blocks import Block, GraphIndex, remove_cyclic_blocks
from haibal_gui.editing.folding.name_search import ScopePaths, find_named_blocks, find_stage_blocks
from haibal_gui.editing.folding.rewriting import Chain, create_subnet, replace_chains
from haibal_gui.editing.folding.structure_search import find_structural_blocks, find_unique_blocks
from haibal_gui.editing.placement import compute_clean_up
from haibal_gui.editing.subnets import get_input_params
from haibal_gui.model.diagram import Diagram, GraphId, Transaction
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.matching_rules import MatchingRuleIndex
from haibal_gui.model.nodes import replace
from haibal_gui.model.original_paths import read_original_paths, write_original_paths

_MAX_ROUND_COUNT = 4  # Each round of a structural search can add one level of nesting.
_READABLE_NODE_COUNT = 24  # A subnet up to this size is not searched on its own.
_MAX_UNSTAGED_NODE_COUNT = 40  # The blocks of a larger graph are grouped into stages.

BlockSearch = Callable[[GraphIndex], list[Block]]


class FoldResult(NamedTuple):
    """What `fold_repeated_blocks` changed. The lists are empty if it found no repeated block."""

    subnet_names: list[str]  # The new subnets.
    graph_ids: list[GraphId]  # The new and the edited graphs, which need a layout.


def fold_repeated_blocks(
    transaction: Transaction, scope_paths: ScopePaths | None = None
) -> FoldResult:
    """Replace the repeated blocks in every graph of the diagram by instances of new subnets.

    `scope_paths` maps top-level node names to module paths, as `("encoder", "layer.0")` or
    `"/encoder/layer.0/"`. Outputs, ties, Define Weights targets, checkpoint rules and initial
    weights are preserved.
    """
    with pause_garbage_collection():
        folder = _BlockFolder(transaction)
        folder.fold_blocks(
            lambda index: find_named_blocks(
                index, (scope_paths or {}) if index.graph_id is None else {}
            ),
            include_unique=True,
        )
        folder.fold_nested_blocks(partial(find_structural_blocks, require_branch=True))
        folder.wrap_blocks(find_unique_blocks, _READABLE_NODE_COUNT)
        folder.fold_nested_blocks(partial(find_structural_blocks, require_branch=False))
        folder.wrap_blocks(find_stage_blocks, _MAX_UNSTAGED_NODE_COUNT)
        return folder.finish_edit()


class _BlockFolder:
    """The state of one `fold_repeated_blocks` call."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction, self._diagram = transaction, transaction.diagram
        self._indexes: dict[GraphId, GraphIndex] = {}
        self._subnet_names: list[str] = []
        self._edited_graph_ids: dict[GraphId, None] = {}

    def fold_nested_blocks(self, search: BlockSearch) -> None:
        for _ in range(_MAX_ROUND_COUNT):
            if not self.fold_blocks(search):
                break

    def fold_blocks(self, search: BlockSearch, *, include_unique: bool = False) -> bool:
        """Fold the repeated results of `search`, and return whether there were any.

        With `include_unique`, a graph that has repeated blocks also has its other blocks folded.
        """
        large_subnets = {*self._list_large_graphs(_READABLE_NODE_COUNT)} - {None}
        graph_ids = [
            graph_id
            for graph_id in self._diagram.get_graph_ids()
            if graph_id is None or graph_id in large_subnets or graph_id in self._subnet_names
        ]
        # A small subnet changes only to use the blocks that a large one is made of.
        groups = [
            blocks
            if any(block.index.graph_id in large_subnets for block in blocks)
            else [block for block in blocks if block.index.graph_id is None]
            for blocks in self._group_blocks(search, graph_ids if large_subnets else [None])
        ]
        groups = [blocks for blocks in groups if blocks]
        indexes = {block.index for group in groups if len(group) > 1 for block in group}
        groups = [g for g in groups if len(g) > 1 or (include_unique and g[0].index in indexes)]
        self._replace_groups(groups)
        return bool(groups)

    def wrap_blocks(self, search: BlockSearch, node_count: int) -> None:
        """Fold every result of `search` in the edited graphs with more than `node_count` nodes."""
        graph_ids = [x for x in self._list_large_graphs(node_count) if x in self._edited_graph_ids]
        self._replace_groups(self._group_blocks(search, graph_ids))

    def _list_large_graphs(self, node_count: int) -> list[GraphId]:
        diagram = self._diagram
        return [x for x in diagram.get_graph_ids() if len(diagram.get_graph(x).nodes) > node_count]

    def _group_blocks(self, search: BlockSearch, graph_ids: list[GraphId]) -> list[list[Block]]:
        groups: dict[Hashable, list[Block]] = defaultdict(list)
        for graph_id in graph_ids:
            if graph_id not in self._indexes:
                self._indexes[graph_id] = GraphIndex(self._diagram, graph_id)
            index = self._indexes[graph_id]
            blocks = sorted(search(index), key=lambda block: block.order)
            for block in blocks and remove_cyclic_blocks(index, blocks):
                groups[block.signature].append(block)
        return list(groups.values())

    def _replace_groups(self, groups: list[list[Block]]) -> None:
        if groups and not self._subnet_names:
            _pin_references(self._transaction)
        chains: dict[GraphId, list[Chain]] = defaultdict(list)
        for blocks in groups:
            subnet_chains = create_subnet(self._transaction, blocks)
            self._subnet_names.append(subnet_chains[0].definition.name)
            for chain in subnet_chains:
                chains[chain.blocks[0].index.graph_id].append(chain)
        for graph_id, graph_chains in chains.items():
            replace_chains(self._transaction.for_graph(graph_id), graph_chains)
            self._edited_graph_ids[graph_id] = None
        if groups:
            self._indexes.clear()

    def finish_edit(self) -> FoldResult:
        """Give the new Inputs their shapes, and reset the layout of the edited graphs."""
        if not self._subnet_names:
            return FoldResult([], [])
        transaction, analyses = self._transaction, _analyze_graphs(self._diagram)
        for name in self._subnet_names:
            inner = transaction.for_graph(name)
            tensors = analyses[name].input_tensors if name in analyses else {}
            for node in inner.graph.find_by_type("Input"):
                inner.put_node(replace(node, params=get_input_params(tensors.get(node.name))))
        for graph_id in self._edited_graph_ids:
            _reset_layout(transaction.for_graph(graph_id), analyses.get(graph_id))
        metadata = self._diagram.metadata
        transaction.set_metadata(write_original_paths(metadata, read_original_paths(metadata)))
        graph_ids = list(dict.fromkeys([*self._edited_graph_ids, *self._subnet_names]))
        return FoldResult(self._subnet_names, graph_ids)


def _reset_layout(transaction: Transaction, analysis: GraphAnalysis | None) -> None:
    """Remove the positions of a graph. If it has frames, which need them, clean it up instead."""
    if analysis and any(node.position for node in transaction.graph.find_by_type("Frame")):
        nodes = compute_clean_up(analysis)
    else:
        nodes = [
            replace(node, position=None, lanes=())
            for node in transaction.nodes.values()
            if node.position and node.type not in ANNOTATION_TYPES
        ]
    for node in nodes:
        transaction.put_node(node)


def _analyze_graphs(diagram: Diagram) -> dict[GraphId, GraphAnalysis]:
    """Return the analysis of the first instance of each graph."""
    analyses: dict[GraphId, GraphAnalysis] = {}
    pending = [Analysis(diagram).top]
    for analysis in pending:
        if analyses.setdefault(analysis.graph_id, analysis) is analysis:
            for node in analysis.graph.list_in_file_order(analysis.instances):
                pending += analysis.results[node.name].subnet_analyses[:1]
    return analyses


def _pin_references(transaction: Transaction) -> None:
    """Record what depends on the current paths and order: seeds and Define Weights indexes."""
    diagram = transaction.diagram
    analyses, metadata = _analyze_graphs(diagram), diagram.metadata
    rules = MatchingRuleIndex((metadata.checkpoint or {}).get("matching", []))
    paths = {
        path: path
        for path, _, _ in iter_owned_weights(analyses[None])
        if not ((rule := rules.find_rule(path)) and rule.keys)
    }
    paths |= read_original_paths(metadata)
    transaction.set_metadata(write_original_paths(metadata, paths, keep_unchanged=True))
    for graph_id, analysis in analyses.items():
        for name, definition in analysis.definitions.by_node.items():
            node = analysis.graph.nodes[name]
            if node.params.get("index") is None:
                continue
            if definition.target is None:
                raise EditError(
                    f'Cannot fold: the index of "{name}" selects no layer. Fix it first.'
                )
            params = {key: raw for key, raw in node.params.items() if key != "index"}
            params["name"] = path_to_json(definition.target)
            transaction.for_graph(graph_id).put_node(replace(node, params=params))
