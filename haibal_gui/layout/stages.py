"""Divide a large flat graph into stages: runs of blocks with one spatial size or name prefix."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import groupby, pairwise
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import Node

_NODE_COUNT_RANGE = range(40, 3000)  # Smaller graphs are legible node by node.
_MIN_STAGE_NODE_COUNT = 5
_MAX_STAGE_COUNT = 32
_MIN_LEVELLED_NODE_COUNT = 100  # For a graph whose blocks overlap, so that no node separates them.
_PREFIX = re.compile(r"\D*\d+[a-z]?(?=$|[_./])|[^_./]+")


class Stage(NamedTuple):
    """A title, and the stage's nodes in topological order."""

    title: str
    node_names: list[str]
    output_name: str  # The last node at the stage's most common spatial size.


def find_stages(graph_analysis: GraphAnalysis) -> list[Stage]:
    """Return the stages in order, or an empty list if the graph does not have several."""
    if len(graph_analysis.results) not in _NODE_COUNT_RANGE:
        return []
    blocks = _split_into_blocks(graph_analysis)

    def get_spatial_size(node: Node) -> Hashable:
        result = graph_analysis.results[node.name]
        is_channels_first = result.config.values.get("data_format") == "channels_first"
        axes = slice(2, None) if is_channels_first else slice(1, -1)
        return result.outputs[0].shape[axes] if result.outputs else None

    groups = _group_blocks(_join_named_blocks(blocks), lambda block: get_spatial_size(block[-1]))
    has_titles = True
    if len(groups) < 3:
        groups = _group_blocks(blocks, lambda block: _get_prefix(block[-1]))
    if len(groups) < 3 and len(graph_analysis.results) >= _MIN_LEVELLED_NODE_COUNT:
        levels = _split_into_levels([node for block in blocks for node in block])
        groups = _group_blocks(levels, lambda level: get_spatial_size(level[-1]))
        has_titles = False
    if not 3 <= len(groups) <= _MAX_STAGE_COUNT:
        return []
    stages = []
    for index, nodes in enumerate(groups):
        sizes = [get_spatial_size(node) for node in reversed(nodes)]
        output = nodes[-1 - sizes.index(Counter(sizes).most_common(1)[0][0])]
        default_title = "head" if nodes is groups[-1] else f"stage {index}" if index else "stem"
        title = (_build_title(nodes) if has_titles else "") or default_title
        stages.append(Stage(title, [node.name for node in nodes], output.name))
    return stages


def _split_into_blocks(graph_analysis: GraphAnalysis) -> list[list[Node]]:
    """Split the nodes after each one that every wire to a later node starts from."""
    graph = graph_analysis.graph
    nodes = [n for n in graph.list_in_topological_order() if n.type not in ANNOTATION_TYPES]
    last_uses = {source: index for index, node in enumerate(nodes) for source in node.get_sources()}
    blocks: list[list[Node]] = [[]]
    reach = 0
    for index, node in enumerate(nodes):
        blocks[-1].append(node)
        if reach <= index:
            blocks.append([])
        reach = max(reach, last_uses.get(node.name, 0))
    return [block for block in blocks if block]


def _join_named_blocks(blocks: list[list[Node]]) -> list[list[Node]]:
    """Join consecutive blocks with one numbered name prefix, such as `block2a`."""

    def get_key(block: list[Node]) -> Hashable:
        prefix = _get_prefix(block[-1])
        return prefix if re.search(r"\d", prefix) else id(block)

    return [[node for block in run for node in block] for _, run in groupby(blocks, get_key)]


def _split_into_levels(nodes: list[Node]) -> list[list[Node]]:
    """Group the topologically sorted `nodes` by depth. The longest path has each group's last."""
    depths: dict[str, int] = {}
    levels: list[list[Node]] = []
    for node in nodes:
        depth = depths[node.name] = 1 + max(
            [depths.get(s, -1) for s in node.get_sources()], default=-1
        )
        if depth == len(levels):
            levels.append([])
        levels[depth].append(node)
    for level, next_level in reversed(list(pairwise(levels))):
        sources = set(next_level[-1].get_sources())
        index = next(index for index, node in enumerate(level) if node.name in sources)
        level.append(level.pop(index))
    return levels


def _group_blocks(
    blocks: list[list[Node]], get_key: Callable[[list[Node]], Hashable]
) -> list[list[Node]]:
    """Join consecutive blocks with equal keys. A short run joins the next, except at the end."""
    groups: list[list[Node]] = []
    for _, run in groupby(blocks, get_key):
        if not groups or len(groups[-1]) >= _MIN_STAGE_NODE_COUNT:
            groups.append([])
        groups[-1] += [node for block in run for node in block]
    return groups


def _get_prefix(node: Node) -> str:
    """Return the start of the node's name up to its first number, or "" for an automatic name."""
    stem = re.sub(r"_\d+$", "", node.name).replace("_", "")
    match = _PREFIX.match(node.name)
    if match is None or node.type in ("Input", "Output") or stem == node.type.lower():
        return ""
    return match[0]


def _build_title(nodes: list[Node]) -> str:
    """Return the dominant name prefix, or the range of the numbered prefixes, as in `mixed0–2`."""
    counts = Counter(filter(None, map(_get_prefix, nodes)))
    if not counts:
        return ""
    prefix, count = counts.most_common(1)[0]
    if count >= 0.75 * counts.total():
        return prefix
    stem = re.split(r"\d", prefix)[0]
    numbers = [
        other[len(stem) :] for other in counts if re.fullmatch(rf"{re.escape(stem)}\d.*", other)
    ]
    if len(numbers) > 1:
        return f"{stem}{numbers[0]}–{numbers[-1]}"
    return prefix if numbers else ""
