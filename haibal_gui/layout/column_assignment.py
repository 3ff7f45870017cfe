"""Assign a column to each node, so that wires run from left to right."""

from collections.abc import Sequence

from haibal_gui.layout.nets import Link


def assign_columns(node_count: int, links: Sequence[Link]) -> tuple[list[int], list[range]]:
    """Return the column of each node, and the column range of each connected component.

    The components are in file order, and their ranges are disjoint.
    """
    predecessors: list[list[int]] = [[] for _ in range(node_count)]
    successors: list[list[int]] = [[] for _ in range(node_count)]
    for source, target, _, _ in links:
        predecessors[target].append(source)
        successors[source].append(target)

    order = _sort_topologically(predecessors, successors)
    column = [0] * node_count
    _enforce_column_order(order, successors, column)
    # Move each node next to its consumers, then move all but the sources left again. This puts a
    # secondary source and its chain directly before the node that consumes them.
    for node in reversed(order):
        if successors[node]:
            column[node] = min([column[target] for target in successors[node]]) - 1
    column = [0 if sources else index for index, sources in zip(column, predecessors, strict=True)]
    _enforce_column_order(order, successors, column)

    components: list[range] = []
    for nodes in _find_connected_components(predecessors, successors):
        start = components[-1].stop if components else 0
        used_columns = [column[node] for node in nodes]
        shift = start - min(used_columns)
        for node in nodes:
            column[node] += shift
        components.append(range(start, max(used_columns) + shift + 1))
    return column, components


def _sort_topologically(predecessors: list[list[int]], successors: list[list[int]]) -> list[int]:
    """Sort topologically, removing from `successors` the links that close a cycle."""
    state = bytearray(len(predecessors))  # 0 unseen, 1 on the current path, 2 done.
    order: list[int] = []
    for root in range(len(predecessors)):
        stack = [root]
        while stack:
            node = stack.pop()
            if node < 0:
                state[~node] = 2
                order.append(~node)
            elif not state[node]:
                state[node] = 1
                stack.append(~node)
                for source in predecessors[node]:
                    if not state[source]:
                        stack.append(source)
                    elif state[source] == 1:
                        successors[source].remove(node)
    return order


def _enforce_column_order(order: list[int], successors: list[list[int]], column: list[int]) -> None:
    for node in order:
        next_column = column[node] + 1
        for target in successors[node]:
            if column[target] < next_column:
                column[target] = next_column


def _find_connected_components(
    predecessors: list[list[int]], successors: list[list[int]]
) -> list[list[int]]:
    visited = bytearray(len(predecessors))
    components = []
    for root in range(len(predecessors)):
        if visited[root]:
            continue
        visited[root] = True
        nodes = [root]
        for node in nodes:
            for neighbour in predecessors[node] + successors[node]:
                if not visited[neighbour]:
                    visited[neighbour] = True
                    nodes.append(neighbour)
        components.append(nodes)
    return components
