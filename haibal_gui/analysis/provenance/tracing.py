"""Tracing of a size upstream, to the parameters and Inputs that determine it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import NodeLocator, ResolvedNode
from haibal_gui.analysis.weights.tying import list_repeats
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import Size, SizeOrigin, TracedSize, start_trace

_MAX_SEARCH_STEPS = 2000


class AxisRef(NamedTuple):
    """One axis of one output."""

    path: NodePath
    output: int
    axis: int


class DerivationStep(NamedTuple):
    """The derivation of one output size in one node."""

    axis_ref: AxisRef
    label: str  # Such as `output[1]`.
    size: TracedSize

    @property
    def is_passthrough(self) -> bool:
        """Whether the node copies the size from an input unchanged."""
        origins = self.size.origins
        return len(origins) == 1 and origins[0].axis is not None and " " not in self.size.formula

    @property
    def params(self) -> list[str]:
        return [origin.name for origin in self.size.origins if origin.axis is None]


def format_equation(size: TracedSize) -> str:
    """Return text such as `input[1] // 2 = 7 // 2 = 3`, without duplicate expressions."""
    numbers = size.numeric_formula if size.numeric_formula != f"({size.value})" else str(size.value)
    return " = ".join(dict.fromkeys([size.formula, numbers, str(size.value)]))


def iter_size_steps(root: NodeLocator, path: NodePath, size: Size) -> Iterator[DerivationStep]:
    """Yield the upstream steps that derive `size` of the node at `path`, the nearest first."""
    return iter_axis_steps(root, find_source_axes(root, path, start_trace(size).origins))


def iter_axis_steps(root: NodeLocator, axis_refs: Iterable[AxisRef]) -> Iterator[DerivationStep]:
    queue = list(axis_refs)
    visited = set(queue)
    for axis_ref in queue:
        step, source_axes = get_derivation_step(root, axis_ref)
        if step:
            yield step
        queue += [axis_ref for axis_ref in source_axes if axis_ref not in visited]
        visited.update(source_axes)


def find_source_axes(
    root: NodeLocator, path: NodePath, origins: Iterable[SizeOrigin]
) -> list[AxisRef]:
    """Return the output axes that are wired to the input axes `origins` of the node at `path`."""
    resolved_node = root.locate(path)
    return _get_wired_axes(resolved_node, path, origins) if resolved_node else []


def _get_wired_axes(
    resolved_node: ResolvedNode, path: NodePath, origins: Iterable[SizeOrigin]
) -> list[AxisRef]:
    axis_refs = []
    for origin in origins:
        wire = resolved_node.node.get_wire(origin.name, origin.slot)
        if wire and origin.axis is not None:
            index = (
                resolved_node.graph_analysis.results[wire.node].get_output_index(wire.output) or 0
            )
            axis_refs.append(AxisRef((*path[:-1], wire.node), index, origin.axis))
    return axis_refs


def get_derivation_step(
    root: NodeLocator, axis_ref: AxisRef
) -> tuple[DerivationStep | None, list[AxisRef]]:
    """Return the step that derives `axis_ref`, and its source axes.

    The step is None at a subnet boundary.
    """
    resolved_node = root.locate(axis_ref.path)
    if resolved_node is None or not resolved_node.result.outputs:
        return None, []
    result = resolved_node.result
    if result.subnet_analyses:
        inner = (
            *axis_ref.path,
            *list_repeats(result)[-1][0],
            result.config.outputs[axis_ref.output],
        )
        return None, [AxisRef(inner, 0, axis_ref.axis)]
    if result.is_subnet_port:
        return None, _find_subnet_input_source(root, axis_ref, resolved_node)
    size = start_trace(result.explain_shapes().outputs[axis_ref.output][axis_ref.axis])
    step = DerivationStep(
        axis_ref, f"{result.config.outputs[axis_ref.output]}[{axis_ref.axis}]", size
    )
    return step, _get_wired_axes(resolved_node, axis_ref.path, size.origins)


def _find_subnet_input_source(
    root: NodeLocator, axis_ref: AxisRef, port: ResolvedNode
) -> list[AxisRef]:
    """Return the source of a subnet's Input: the previous repeat, or the instance's wire."""
    path, repeat = axis_ref.path[:-1], 0
    if path and isinstance(segment := path[-1], int):
        path, repeat = path[:-1], segment
    instance = root.locate(path)
    if instance is None:
        return []
    config = instance.result.config
    index = list(config.layer_class.ports).index(port.node.name)
    if repeat and index < len(config.outputs):
        return [AxisRef((*path, repeat - 1, config.outputs[index]), 0, axis_ref.axis)]
    return _get_wired_axes(instance, path, [SizeOrigin(port.node.name, axis_ref.axis)])


def find_origin_steps(root: NodeLocator, path: NodePath, size: Size) -> list[DerivationStep]:
    """Return the upstream steps that set or change `size`, up to a fixed search limit."""
    return [
        s
        for s in islice(iter_size_steps(root, path, size), _MAX_SEARCH_STEPS)
        if not s.is_passthrough
    ]


def describe_size_origins(root: NodeLocator, path: NodePath, sizes: Iterable[Size]) -> str:
    """Return sentences that name the origin of each of `sizes`."""
    clauses = []
    for size in sizes:
        steps = find_origin_steps(root, path, size)
        if not steps:
            continue
        nearest = steps[0]
        clause = f"{nearest.size} comes from {format_path(nearest.axis_ref.path)}"
        if nearest.size.numeric_formula in (str(nearest.size), f"({nearest.size})"):
            possessive = "'" if clause.endswith("s") else "'s"
            clause += f"{possessive} {nearest.size.formula}" if nearest.params else ""
        else:
            clause += f" ({nearest.size.numeric_formula})"
        rounding = next((step for step in steps if step.size.rounding), None)
        if rounding is nearest:
            clause += f", which rounded {rounding.size.rounding}"
        elif rounding:
            clause += (
                f", after {format_path(rounding.axis_ref.path)} rounded "
                f"{rounding.size.numeric_formula} "
                f"{rounding.size.rounding} to {rounding.size}"
            )
        clauses.append(clause)
    return " ".join(f"The {clause}." for clause in islice(dict.fromkeys(clauses), 3))
