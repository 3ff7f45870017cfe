"""Comparison of diagrams, to decide whether a derived result is still valid."""

from collections.abc import Container

from haibal_gui.model.diagram import Diagram, has_same_params, has_same_wires
from haibal_gui.model.nodes import Node, replace


def is_same_model(before: Diagram, after: Diagram, ignored: Container[str] = ()) -> bool:
    """Return whether two diagrams differ only in positions, run setup and `ignored` node types."""
    if before.metadata is not after.metadata and repr(before.metadata) != repr(
        replace(after.metadata, run_setup=before.metadata.run_setup)
    ):
        return False
    for graph_id in after.get_graph_ids():
        old, new = before.get_graph(graph_id).nodes, after.get_graph(graph_id).nodes
        removed = (old[name] for name in old.keys() - new.keys())
        changed = (
            node for name, node in new.items() if not _is_equivalent_node(old.get(name), node)
        )
        if any(node.type not in ignored for nodes in (removed, changed) for node in nodes):
            return False
    return True


def _is_equivalent_node(old: Node | None, new: Node) -> bool:
    return old is new or (
        old is not None
        and (old.type, old.shares, old.order) == (new.type, new.shares, new.order)
        and has_same_params(old, new)
        and has_same_wires(old, new)
    )
