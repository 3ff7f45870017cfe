"""Inference of the role of an axis: batch, time, height, channels, heads."""

from itertools import islice

from haibal_gui.analysis.graph_analysis import NodeLocator, ResolvedNode
from haibal_gui.analysis.provenance.tracing import AxisRef, find_source_axes, get_derivation_step
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import Size, start_trace

_MAX_SEARCH_STEPS = 300

# The default roles by rank, for an Input whose consumers declare none.
_DEFAULT_ROLES_BY_RANK = {
    2: ("batch", "features"),
    3: ("batch", "time", "features"),
    4: ("batch", "height", "width", "channels"),
    5: ("batch", "depth", "height", "width", "channels"),
}


def infer_size_role(root: NodeLocator, path: NodePath, size: Size) -> str:
    """Return the role of the traced `size` of the node at `path`, or an empty string."""
    role, source_axes = _get_declared_role(root, path, size)
    return role or (infer_axis_role(root, source_axes[0]) if source_axes else "")


def infer_axis_role(root: NodeLocator, axis_ref: AxisRef) -> str:
    """Return the role of the output axis `axis_ref`, or an empty string."""
    for _ in range(_MAX_SEARCH_STEPS):
        step, source_axes = get_derivation_step(root, axis_ref)
        resolved_node = root.locate(axis_ref.path)
        if step and resolved_node:
            if resolved_node.node.type == "Input":
                return _infer_input_role(root, axis_ref, resolved_node)
            axis_roles = resolved_node.result.explain_shapes().axes.get(axis_ref.output)
            role, source_axes = _get_declared_role(root, axis_ref.path, step.size)
            if role := (axis_roles[axis_ref.axis] if axis_roles else "") or role:
                return role
        if not source_axes:
            break
        axis_ref = source_axes[0]
    return ""


def _get_declared_role(root: NodeLocator, path: NodePath, size: Size) -> tuple[str, list[AxisRef]]:
    """Return the role that the node at `path` declares for `size`, and the upstream axes to query
    if it declares none.
    """
    size, resolved_node = start_trace(size), root.locate(path)
    origins = [origin for origin in size.origins if origin.axis is not None]
    if size.meaning or resolved_node is None or len({origin.axis for origin in origins}) != 1:
        return size.meaning, []
    axis_roles = resolved_node.result.explain_shapes().axes.get(origins[0].name)
    return axis_roles[origins[0].axis or 0] if axis_roles else "", find_source_axes(
        root, path, origins[:1]
    )


def _infer_input_role(root: NodeLocator, axis_ref: AxisRef, resolved_node: ResolvedNode) -> str:
    tensor, axis = resolved_node.result.outputs[0], axis_ref.axis
    for input_ref, _ in islice(
        resolved_node.graph_analysis.graph.iter_outgoing_wires(resolved_node.node.name), 4
    ):
        consumer = root.locate((*axis_ref.path[:-1], input_ref.node))
        if consumer and consumer.result.outputs and not consumer.result.subnet_analyses:
            axis_roles = consumer.result.explain_shapes().axes.get(input_ref.port)
            if axis_roles and len(axis_roles) == tensor.rank and axis_roles[axis]:
                return axis_roles[axis]
    if tensor.rank == 2 and not tensor.is_float:
        return ("batch", "time")[axis]
    return (
        _DEFAULT_ROLES_BY_RANK[tensor.rank][axis]
        if tensor.rank in _DEFAULT_ROLES_BY_RANK
        else "batch" * (axis == 0)
    )
