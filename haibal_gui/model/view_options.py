"""The saved options that affect only how a graph is drawn.

They are stored with the file's other optional keys, so readers that do not know them keep them.
"""

from typing import Any

from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.nodes import DiagramMetadata, Node, replace

FLIPPED = "flipped"  # The node's inputs and outputs swap sides, as in the second half of a U.
EXPANDED = "expanded"  # The subnet instance shows its nodes.
_DIRECTION, _DOWN = "direction", "down"


def is_vertical(diagram: Diagram, graph_id: GraphId) -> bool:
    """Return whether the graph `graph_id` runs from top to bottom instead of left to right."""
    owner = diagram.metadata if graph_id is None else diagram.metadata.subnets.get(graph_id)
    return owner is not None and owner.extra.get(_DIRECTION) == _DOWN


def replace_direction(
    metadata: DiagramMetadata, graph_id: GraphId, vertical: bool
) -> DiagramMetadata:
    """Return `metadata` with the direction of the graph `graph_id` set."""
    value = _DOWN if vertical else None
    if graph_id is None:
        return replace(metadata, extra=_replace_key(metadata.extra, _DIRECTION, value))
    subnet = metadata.subnets[graph_id]
    subnet = replace(subnet, extra=_replace_key(subnet.extra, _DIRECTION, value))
    return replace(metadata, subnets={**metadata.subnets, graph_id: subnet})


def has_flag(node: Node, flag: str) -> bool:
    return node.extra.get(flag) is True


def replace_flag(node: Node, flag: str, value: bool) -> Node:
    """Return `node` with `flag`, which is `FLIPPED` or `EXPANDED`, set to `value`."""
    if has_flag(node, flag) == value:
        return node
    return replace(node, extra=_replace_key(node.extra, flag, value or None))


def _replace_key(extra: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    if value is None:
        return {other: item for other, item in extra.items() if other != key}
    return {**extra, key: value}
