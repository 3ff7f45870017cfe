"""Suggestions for a tensor with the wrong number of axes.

In order: a flag upstream, such as `return_sequences`; the layer's 1D, 2D or 3D variant; and a
Reshape, only where every axis that it keeps has the same meaning as before.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from haibal_gui.analysis.diagnosis.suggestions import (
    Suggestion,
    build_quick_fix,
    get_wrapped_configs,
    infer_output,
    iter_params,
)
from haibal_gui.analysis.graph_analysis import NodeLocator, ResolvedNode
from haibal_gui.analysis.provenance.axis_roles import infer_axis_role
from haibal_gui.analysis.provenance.tracing import (
    AxisRef,
    find_source_axes,
    get_derivation_step,
    iter_axis_steps,
)
from haibal_gui.core.diagnostics import (
    CompositeFix,
    InsertLayer,
    QuickFix,
    RankMismatch,
    SetParams,
    SetType,
)
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.layer.inference import InferenceContext, infer_layer_shapes
from haibal_gui.core.layer.params import BoolParam
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import Shape, SizeOrigin, format_shape, multiply_sizes, to_json
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_count, format_list, to_text
from haibal_gui.layers.reshaping.axes import Reshape
from haibal_gui.layers.spatial import find_variant

_MAX_UPSTREAM_NODES = 200
_FEATURE_AXES = ("channels", "features")


def suggest_for_rank(
    root: NodeLocator, path: NodePath, mismatch: RankMismatch
) -> Iterator[Suggestion]:
    """Yield suggestions for the node at `path`, the most likely first."""
    resolved_node = root.locate(path)
    axis_refs = find_source_axes(root, path, [SizeOrigin(mismatch.port, 0, mismatch.slot)])
    source = root.locate(axis_refs[0].path) if axis_refs else None
    if resolved_node is None or source is None or not source.result.outputs:
        return
    search = _RankSearch(root, path, resolved_node, mismatch, axis_refs[0], source)
    yield from search.suggest_flag()
    variants = list(search.suggest_variant())
    yield from search.suggest_reshape(has_variant=bool(variants))
    yield from variants
    yield from search.describe_rank_change()


class _RankSearch:
    """A search for fixes to the node at `path`, whose input from `source` has the wrong rank."""

    def __init__(
        self,
        root: NodeLocator,
        path: NodePath,
        resolved_node: ResolvedNode,
        mismatch: RankMismatch,
        axis_ref: AxisRef,
        source: ResolvedNode,
    ) -> None:
        self.root, self.path, self.resolved_node, self.mismatch, self.axis_ref = (
            root,
            path,
            resolved_node,
            mismatch,
            axis_ref,
        )
        self.tensor = source.result.outputs[axis_ref.output]
        self.rank_sources = list(self._find_rank_sources())

    def _find_rank_sources(self) -> Iterator[tuple[AxisRef, ResolvedNode]]:
        """Yield the nearest upstream layers that have no input of the tensor's rank."""
        queue = [self.axis_ref]
        for axis_ref in islice(queue, _MAX_UPSTREAM_NODES):
            resolved_node = self.root.locate(axis_ref.path)
            if resolved_node is None:
                continue
            if resolved_node.result.subnet_analyses or resolved_node.result.is_subnet_port:
                predecessors = get_derivation_step(self.root, axis_ref)[1]
            else:
                origins = [
                    SizeOrigin(input_ref.port, 0, input_ref.slot)
                    for input_ref, wire in islice(
                        resolved_node.node.iter_wires(), _MAX_UPSTREAM_NODES
                    )
                    if input_ref.port
                    == next(iter(resolved_node.result.config.layer_class.ports), None)
                    if (tensor := resolved_node.graph_analysis.get_tensor(wire))
                    and tensor.rank == self.tensor.rank
                ]
                predecessors = find_source_axes(self.root, axis_ref.path, origins)
                if not predecessors or self._find_flag(axis_ref, resolved_node):
                    yield axis_ref, resolved_node
                    continue
            queue += [other for other in dict.fromkeys(predecessors) if other not in queue]

    def _find_flag(self, axis_ref: AxisRef, resolved_node: ResolvedNode) -> tuple[str, bool] | None:
        """Return the flag and value that give the output at `axis_ref` the expected rank."""
        for param, value in iter_params(resolved_node.result.config):
            if isinstance(param, BoolParam) and not param.is_advanced:
                output = infer_output(resolved_node, axis_ref.output, param.name, not value)
                if output and output.rank == self.mismatch.expected_rank:
                    return param.name, not value
        return None

    def suggest_flag(self) -> Iterator[Suggestion]:
        paths_by_flag: dict[tuple[str, bool], list[NodePath]] = {}
        for axis_ref, resolved_node in self.rank_sources:
            if flag := self._find_flag(axis_ref, resolved_node):
                paths_by_flag.setdefault(flag, []).append(axis_ref.path)
        for (name, value), paths in paths_by_flag.items():
            nodes = format_list(map(format_path, paths), maximum=3)
            yield Suggestion(
                build_quick_fix(self.root, paths, name, value),
                f"The cause is {name}={to_text(not value)} on {nodes}.",
                f"Set it to {to_text(value)}.",
            )

    def describe_rank_change(self) -> Iterator[Suggestion]:
        """Name the upstream layer that received a tensor of the expected rank and reduced it."""
        for axis_ref, resolved_node in self.rank_sources[:1]:
            received = next(iter(resolved_node.result.inputs.values()), None)
            expected_rank = self.mismatch.expected_rank
            if (
                isinstance(received, TensorSpec)
                and received.rank == expected_rank > self.tensor.rank
            ):
                node, output = (
                    format_path(axis_ref.path),
                    resolved_node.result.outputs[axis_ref.output],
                )
                yield Suggestion(
                    None,
                    f"{node} turns {received} into {output}.",
                    f"Remove {node}, or move it after this layer.",
                )

    def suggest_variant(self) -> Iterator[Suggestion]:
        config = self.resolved_node.result.config
        converted = _convert_to_variant(config, self.tensor.rank - self.mismatch.expected_rank)
        if converted is None:
            return
        layer_class, raw_params, title = converted
        hint = f"Use {title} for {format_count(self.tensor.rank, 'axis', 'axes')}."
        variant = parse_config(layer_class, raw_params, self.resolved_node.graph_analysis.scope)
        if variant.errors:  # Its parameters have no equivalent, as with kernel_size [3, 5] in 1D.
            yield Suggestion(None, hint=hint)
            return
        axes = infer_layer_shapes(variant, self.resolved_node.result.inputs).axes.get(
            self.mismatch.port, ()
        )
        is_image = self._get_axis_role(1) in ("height", "depth") and not self._is_raw_input()
        if is_image and "time" in axes[1:2]:
            return
        changes = {
            name: raw_params.get(name)
            for name in config.raw_params
            if raw_params.get(name) != config.raw_params[name]
        }
        label = f"Replace with {title}"
        steps: list[QuickFix] = [SetType(label, layer_class.type_name), SetParams(label, changes)]
        compound_fix = CompositeFix(label, tuple((self.path, step) for step in steps))
        yield Suggestion(compound_fix if changes else steps[0], hint=hint)

    def suggest_reshape(self, has_variant: bool) -> Iterator[Suggestion]:
        tensor, expected_rank = self.tensor, self.mismatch.expected_rank
        shape: Shape | None = None
        if expected_rank == tensor.rank + 1:
            shape = self._add_feature_axis(has_variant) or self._add_broadcast_axis()
        elif expected_rank == 3 < tensor.rank and not has_variant:
            shape = self._flatten_time_steps()
        if shape:
            target = [to_json(size) for size in shape[1:]]
            label = f"Insert {Reshape.title} to {format_shape(target)}"
            params = {Reshape.target_shape.name: target}
            quick_fix = InsertLayer(
                label, Reshape.type_name, params, self.mismatch.port, self.mismatch.slot
            )
            yield Suggestion(quick_fix, hint=f"Reshape it to {format_shape(shape)} first.")

    def _add_feature_axis(self, has_variant: bool) -> Shape | None:
        """Return the shape of a single-channel image or a univariate series, if the tensor is one.

        Where a variant accepts the tensor as it is, only equal spatial sizes indicate an image.
        """
        tensor = self.tensor
        is_token_ids = tensor.rank == 2 and not tensor.is_float
        if is_token_ids or not self._is_raw_input() or (has_variant and tensor[-1] != tensor[-2]):
            return None
        for axis in range(tensor.rank, 0, -1):
            shape = (*tensor[:axis], 1, *tensor[axis:])
            inference = self._infer_with_shape(shape)
            axes = inference.axes.get(self.mismatch.port)
            # A layer without weights would pass the single channel on, and discard the features.
            if axes and axes[axis] in _FEATURE_AXES and inference.weights:
                return shape
        return None

    def _add_broadcast_axis(self) -> Shape | None:
        """Return the shape with a trailing 1, if its axes are another operand's leading axes."""
        meanings = [self._get_axis_role(axis) for axis in range(1, self.tensor.rank)]
        for input_ref, wire in islice(self.resolved_node.node.iter_wires(), _MAX_UPSTREAM_NODES):
            operand = self.resolved_node.graph_analysis.get_tensor(wire)
            if operand and operand[1:-1] == self.tensor[1:] and all(meanings):
                origins = [
                    SizeOrigin(input_ref.port, a, input_ref.slot)
                    for a in range(1, self.tensor.rank)
                ]
                axis_refs = find_source_axes(self.root, self.path, origins)
                if meanings == [infer_axis_role(self.root, axis_ref) for axis_ref in axis_refs]:
                    return (*self.tensor.shape, 1)
        return None

    def _flatten_time_steps(self) -> Shape | None:
        """Return `[batch, time, features]` with each step flattened, if axis 1 is already time."""
        shape = (*self.tensor[:2], multiply_sizes(self.tensor[2:]))
        return shape if self._get_axis_role(1) == "time" else None

    def _infer_with_shape(self, shape: Shape) -> InferenceContext:
        reshaped, result = TensorSpec(shape, self.tensor.dtype), self.resolved_node.result
        inputs = {port: reshaped if t == self.tensor else t for port, t in result.inputs.items()}
        return infer_layer_shapes(result.config, inputs)

    def _get_axis_role(self, axis: int) -> str:
        return (
            infer_axis_role(self.root, self.axis_ref._replace(axis=axis))
            if axis < self.tensor.rank
            else ""
        )

    def _is_raw_input(self) -> bool:
        """Return whether the last axis comes from an Input, and no layer has given it a meaning."""
        last_axis = self.axis_ref._replace(axis=self.tensor.rank - 1)
        for step in islice(iter_axis_steps(self.root, [last_axis]), _MAX_UPSTREAM_NODES):
            resolved_node = self.root.locate(step.axis_ref.path)
            if resolved_node and resolved_node.node.type == "Input":
                return resolved_node.result.outputs[0].rank == self.tensor.rank
            if resolved_node is None or not step.is_passthrough:
                break
            if any(
                set(axes) & {*_FEATURE_AXES}
                for axes in resolved_node.result.explain_shapes().axes.values()
            ):
                break
        return False


def _convert_to_variant(
    config: LayerConfig, rank_change: int
) -> tuple[type[Layer], dict[str, Any], str] | None:
    """Return the class, raw parameters and title of the variant with `rank_change` more axes.

    A wrapper keeps its class, and the layers that it wraps are converted.
    """
    if variant := find_variant(config.layer_class, config.layer_class.rank + rank_change):
        return (
            variant,
            _convert_params(config.layer_class, variant, config.raw_params),
            variant.title,
        )
    raw_params, title = dict(config.raw_params), ""
    for name, inner in get_wrapped_configs(config).items():
        if converted := _convert_to_variant(inner, rank_change):
            raw_params[name] = {"type": converted[0].type_name, "params": converted[1]}
            title = f"{config.layer_class.title}({converted[2]})"
    return (config.layer_class, raw_params, title) if title else None


def _convert_params(
    layer_class: type[Layer], variant: type[Layer], raw_params: Mapping[str, Any]
) -> dict[str, Any]:
    """Collapse per-axis lists of one repeated value, and drop defaults that `variant` lacks."""
    converted = {}
    for name, value in raw_params.items():
        if (
            name in variant.params
            or name not in layer_class.params
            or value != layer_class.params[name].default
        ):
            while isinstance(value, list) and value and value.count(value[0]) == len(value):
                value = value[0]
            converted[name] = value
    return converted
