"""Decomposition of a graph into segments: runs of nodes between which only one tensor flows."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from haibal_gui.editing.folding.blocks import GraphIndex

Segment = list[str]  # In topological order, so the last node produces the output.


class Decomposition(NamedTuple):
    """The segments of one connected subgraph, along its longest path."""

    segments: list[Segment]
    side_names: list[str]  # The nodes that compute side inputs, such as an attention mask.


def iter_decompositions(index: GraphIndex, node_names: list[str]) -> Iterator[Decomposition]:
    """Decompose each connected component of `node_names`, which are in topological order."""
    component_ids: dict[str, str] = {}
    members = set(node_names)
    components: dict[str, list[str]] = defaultdict(list)
    for root in node_names:
        stack = [root]
        while stack:
            name = stack.pop()
            if name in members and name not in component_ids:
                component_ids[name] = root
                stack += index.sources[name] + index.consumers[name]
        components[component_ids[root]].append(root)
    return (_decompose_component(index, names) for names in components.values())


def _find_longest_path(index: GraphIndex, node_names: list[str]) -> list[str]:
    depths: dict[str, int] = {}
    for name in node_names:
        depths[name] = 1 + max((depths.get(source, 0) for source in index.sources[name]), default=0)
    path = [max(depths, key=depths.__getitem__)]
    while depths[path[-1]] > 1:
        path.append(max(index.sources[path[-1]], key=lambda source: depths.get(source, 0)))
    return path[::-1]


def _decompose_component(index: GraphIndex, node_names: list[str]) -> Decomposition:
    path = _find_longest_path(index, node_names)
    main_path = set(path)
    # Each other node takes the position of the first node on `path` that depends on it.
    positions = {name: position for position, name in enumerate(path)}
    side_names: set[str] = set()
    for name in reversed(node_names):
        if name in main_path:
            continue
        consumers = [other for other in index.consumers[name] if other in positions]
        if not consumers:
            if not side_names.isdisjoint(index.consumers[name]):
                side_names.add(name)
        elif any(len(group) > 1 for group in _group_uses(index, name, positions)):
            side_names.add(name)
        else:
            positions[name] = min(positions[other] for other in consumers)

    # The change, at each position, in the number of tensors that bypass `path`.
    live_changes = [0] * (len(path) + 1)
    for source in {source for name in positions for source in index.sources[name]}:
        uses = [positions[other] for other in index.consumers[source] if other in positions]
        start = positions[source] + (source in main_path) if source in positions else min(uses)
        end = max(uses)
        for group in _group_uses(index, source, positions) if len(uses) > 1 else ():
            # Equal uses along the path make it a side input, which prevents no later cut.
            main_uses = [position for position, name in group.items() if name in main_path]
            if len(group) > 2 or len(main_uses) > 1 or (len(group) > 1 and source in side_names):
                end = min(end, *group)
        if start < end:
            live_changes[start] += 1
            live_changes[end] -= 1
    segment_ids = [0, *accumulate(int(count == 0) for count in accumulate(live_changes))]
    segments: dict[int, Segment] = {segment_id: [] for segment_id in segment_ids[: len(path)]}
    for name in node_names:
        if name in positions:
            segments[segment_ids[positions[name]]].append(name)
    return Decomposition(
        list(segments.values()), [name for name in node_names if name not in positions]
    )


def _group_uses(index: GraphIndex, source: str, positions: dict[str, int]) -> list[dict[int, str]]:
    """Return the consumers of `source` by position, grouped by their type and port."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in index.consumers[source]:
        node = index.nodes[name]
        for port, wires in node.inputs.items() if name in positions else ():
            if any(wire.node == source for wire in wires):
                groups[node.type, port][positions[name]] = name
    return list(groups.values())
