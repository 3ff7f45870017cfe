"""Explanations of how each size of a tensor was derived, as formulas and as text."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.analysis.provenance.axis_roles import infer_axis_role, infer_size_role
from haibal_gui.analysis.provenance.tensor_entries import TensorEntry, iter_entries
from haibal_gui.analysis.provenance.tracing import (
    AxisRef,
    DerivationStep,
    format_equation,
    iter_axis_steps,
    iter_size_steps,
)
from haibal_gui.analysis.weights.tying import normalize_path
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import Size, TracedSize, start_trace
from haibal_gui.core.tensors import TensorSpec, WeightSpec
from haibal_gui.core.text_format import format_count, format_list, format_suggestion

_MAX_PRINTED_STEPS = 12
# The unit of each axis role, if it differs from the role's name.
_UNIT_BY_ROLE = {
    "batch": "samples",
    "time": "steps",
    "height": "rows",
    "width": "columns",
    "depth": "slices",
}


class ExplainedAxis(NamedTuple):
    """The role and the size of one axis of an explained tensor."""

    role: str
    size: Size  # A TracedSize if this node's shape rule computed it.
    source_axis: AxisRef | None  # Otherwise, the output axis to trace.

    @property
    def equation(self) -> str:
        return format_equation(self.size) if isinstance(self.size, TracedSize) else str(self.size)


class Explanation:
    """The derivation of one tensor `entry`.

    `subnet_path` leads from `root` to the entry's graph.
    """

    def __init__(self, root: GraphAnalysis, subnet_path: NodePath, entry: TensorEntry) -> None:
        self.root, self.entry = root, entry
        self.path = (*subnet_path, *entry.path)
        self.axes = [self._explain_axis(axis) for axis in range(len(entry.shape))]

    def _explain_axis(self, axis: int) -> ExplainedAxis:
        entry, root = self.entry, self.root
        sizes, axis_ref = entry.traced_shape, AxisRef(self.path, entry.tensor_index, axis)
        if entry.wire:
            source = root.locate((*self.path[:-1], entry.wire.node))
            output = source.result.get_output_index(entry.wire.output) if source else 0
            axis_ref = AxisRef((*self.path[:-1], entry.wire.node), output or 0, axis)
        if sizes is None:
            return ExplainedAxis(infer_axis_role(root, axis_ref), entry.shape[axis], axis_ref)
        if entry.role == "weight":
            return ExplainedAxis(
                infer_size_role(root, self.path, sizes[axis]), start_trace(sizes[axis]), None
            )
        return ExplainedAxis(infer_axis_role(root, axis_ref), start_trace(sizes[axis]), None)

    def iter_steps(self, axis: int) -> Iterator[DerivationStep]:
        """Yield the upstream steps that produced or forwarded the size of `axis`, the nearest
        first.
        """
        selected_axis = self.axes[axis]
        if selected_axis.source_axis:
            return iter_axis_steps(self.root, [selected_axis.source_axis])
        return iter_size_steps(self.root, self.path, selected_axis.size)

    @property
    def summary(self) -> str:
        spec, name = self.entry.spec, self.entry.name
        sizes = " by ".join(map(_describe_axis, self.axes)) or "no axes"
        if isinstance(spec, TensorSpec):
            mask_text = ", with a padding mask" if spec.mask_rank else ""
            return f"{name} holds {spec.dtype} values{mask_text}: {sizes}."
        noun = "parameter" if spec.trainable else "non-trainable parameter"
        return f"{name} holds {format_count(spec.element_count, noun)}: {sizes}."

    @property
    def packing_description(self) -> str:
        """A description of the gates or heads that a weight packs, or an empty string."""
        weight = self.entry.spec
        if not isinstance(weight, WeightSpec) or weight.parts is None:
            return ""
        axis, names = weight.parts.axis % len(weight.shape), weight.parts.names
        length = weight.sizes[axis]
        if not names:
            part_count = format_count(length, weight.parts.part_label)
            return f"Axis {axis} has one slice for each of {part_count}."
        part_size = length // len(names)
        spans = (
            f"{name} {index * part_size}:{(index + 1) * part_size}"
            for index, name in enumerate(names)
        )
        part_count = format_count(len(names), weight.parts.part_label)
        return f"Axis {axis} packs {part_count}: {', '.join(spans)}."


def _describe_axis(axis: ExplainedAxis) -> str:
    size = axis.size
    unit = _UNIT_BY_ROLE.get(axis.role, axis.role)
    text = f"{size} {unit.removesuffix('s') if size == 1 else unit}".strip()
    if not isinstance(size, TracedSize) or not size.origins:
        return text
    sources = [o.name if o.axis is None else f"axis {o.axis} of {o.name}" for o in size.origins]
    return f"{text} (from {format_list(dict.fromkeys(sources))})"


def format_step(step: DerivationStep) -> str:
    return f"{format_path(step.axis_ref.path)}: {step.label} = {format_equation(step.size)}"


def find_path(analysis: Analysis, node_ref: str | NodePath) -> NodePath:
    """Return the path of `node_ref`: a path, a node name, or a slash-separated path if no node has
    that name.

    Raise EditError if the node does not exist.
    """
    path = (node_ref,) if isinstance(node_ref, str) else tuple(node_ref)
    if isinstance(node_ref, str) and node_ref not in analysis.top.results:
        path = tuple(int(step) if step.isdecimal() else step for step in node_ref.split("/"))
    if analysis.locate(path) is None:
        path_label = format_path(path)
        raise EditError(
            f'There is no node "{path_label}".{format_suggestion(path_label, analysis.top.results)}'
        )
    return path


def explain_node(analysis: Analysis, node_ref: str | NodePath) -> str:
    """Return a report of every tensor of `node_ref`, with each size traced to its origin."""
    path = find_path(analysis, node_ref)
    resolved_node = analysis.locate(path)
    assert resolved_node is not None
    lines = [f"{format_path(path)} ({resolved_node.result.config.layer_class.title})"]
    if resolved_node.result.blocked_by:
        lines.append(f"  waiting for {resolved_node.result.blocked_by}")
    for entry in iter_entries(resolved_node.graph_analysis, resolved_node.node.name):
        if entry.role == "input" or (
            entry.role == "weight" and resolved_node.result.subnet_analyses
        ):
            lines.append(f"  {entry}")
            continue
        explanation = Explanation(analysis.top, path[:-1], entry)
        lines += ["", f"  {entry}", f"    {explanation.summary}"]
        lines += [f"    {explanation.packing_description}"] * bool(explanation.packing_description)
        for index, axis in enumerate(explanation.axes):
            lines.append(f"    axis {index}{axis.role and f' ({axis.role})'}: {axis.equation}")
            origin_steps = (
                step for step in explanation.iter_steps(index) if not step.is_passthrough
            )
            steps = list(islice(origin_steps, _MAX_PRINTED_STEPS + 1))
            lines += [f"      from {format_step(step)}" for step in steps[:_MAX_PRINTED_STEPS]]
            lines += ["      and further upstream"] * (len(steps) > _MAX_PRINTED_STEPS)
    orders = FeatureOrders(analysis.top) if resolved_node.result.weights else None
    if orders and (cause := orders.causes.get(normalize_path(analysis.top, path))):
        reordering = "PyTorch weights are reordered from channels first to channels last"
        lines += ["", f"  {reordering}, for the image at {format_path(cause)}."]
    for problem in analysis.list_problems():
        if problem.path[: len(path)] == path:
            lines += ["", f"  {problem.severity}: {problem}"]
    return "\n".join(lines)
