"""The path from a Dense layer to the query, key or value heads of an attention."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from haibal_gui.core.sizes.algebra import UntracedSize
from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.regions import iter_operand_pairs
from haibal_gui.importers.onnx.patterns.rotary import find_rotation, match_rotary
from haibal_gui.importers.onnx.patterns.views import (
    PinnedSizes,
    View,
    count_elements,
    create_axis,
    get_pinned_shape,
    is_view,
    list_view_sources,
)
from haibal_gui.importers.onnx.rewriting import (
    NoMatchError,
    get_operand,
    require,
    require_present,
)
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.onnx_op.shape_rules import Sizes

# Each layer's `qk_norm`, and the attention's name for each of its weights.
_HEAD_NORMS = {
    "RMSNormalization": ("rms", {"scale": "norm_scale"}),
    "LayerNormalization": ("layer", {"gamma": "norm_scale", "beta": "norm_offset"}),
}


def match_scaling(operator: Operator) -> tuple[Value, float] | None:
    """Return the tensor that `operator` multiplies by a number, and that number."""
    if operator.is_onnx("Mul", "Div"):
        for x, factor in iter_operand_pairs(operator):
            if isinstance(factor.scalar, float) and x.shape == operator.output.shape:
                if operator.is_onnx("Mul"):
                    return x, factor.scalar
                return (x, 1 / factor.scalar) if x is operator.inputs[0] else None
    return None


@dataclass(slots=True)
class Heads:
    """A projection of `source`, which is `[batch, time, features]` or has time first."""

    source: Value
    is_time_major: bool
    count: int = 0  # Before any repetition for grouped queries.
    scale: float = 1.0
    params: dict[str, Any] = field(default_factory=dict)  # The normalization and the rotation.
    weights: dict[str, StoredArray] = field(default_factory=dict)


class HeadPath:
    """The operators from a Dense layer to `output`, which holds heads."""

    def __init__(self, output: Value) -> None:
        self.output, self.operators = output, list[Operator]()
        self._steps: list[Value] = []
        while not (operator := require_present(output.producer)).is_layer("Dense"):
            self._steps.insert(0, output)
            if scaling := match_scaling(operator):
                output, operators = scaling[0], [operator]
            elif is_view(operator) or operator.is_layer(*_HEAD_NORMS):
                output, operators = get_operand(operator), [operator]
            else:
                output, operators = find_rotation(output)
            self.operators += operators
        self.dense = operator
        self.operators.append(operator)

    def iter_matches(
        self,
        graph: OperatorGraph,
        order: Sequence[int],
        shape: Sizes,
        batch: UntracedSize | None,
        pinned: PinnedSizes,
    ) -> Iterator[tuple[UntracedSize, Heads]]:
        """Yield each batch size and projection that the path can be, with batch first if possible.

        The output, transposed by `order`, broadcasts to `shape`: `[..., time, head size]`.
        """
        sources = list_view_sources(get_operand(self.dense))
        for is_time_major in (False, True):
            for index, source in reversed([*enumerate(sources)]):
                with suppress(NoMatchError, ValueError):
                    source_shape = get_pinned_shape(source, pinned)
                    require(len(source_shape) == 3 and batch in (None, source_shape[is_time_major]))
                    view = View.from_shape(source_shape).apply(sources[index + 1 :], pinned)
                    heads = Heads(source, is_time_major)
                    self._match_heads(graph, heads, view, order, shape, pinned)
                    yield source_shape[is_time_major], heads

    def _match_heads(
        self,
        graph: OperatorGraph,
        heads: Heads,
        view: View,
        order: Sequence[int],
        shape: Sizes,
        pinned: PinnedSizes,
    ) -> None:
        weights = require_present(self.dense.layer).weights
        input_width, width = weights["kernel"].shape
        *leading_sizes, source_width = get_pinned_shape(heads.source, pinned)
        require(source_width == input_width and "activation" not in self.dense.attributes)
        projection = View.from_shape((*leading_sizes, width))
        if heads.is_time_major:
            projection = projection.transpose(1, 0, 2)
        (batch, length, _), head_size = projection.shape, int(shape[-1])
        view, feature_axis = view.project(input_width, width), create_axis((head_size, 1))
        rotation = None
        for step in self._steps:
            operator = require_present(step.producer)
            if scaling := match_scaling(operator):
                heads.scale *= scaling[1]
            elif is_view(operator):
                view = view.apply([step], pinned)
            elif operator.is_layer(*_HEAD_NORMS):
                require(view.axes[-1] == feature_axis and heads.scale == 1)
                require(not heads.params and not rotation)
                _match_head_norm(heads, operator)
            else:
                require(not rotation)
                # Pairs of features may have an axis of their own.
                is_paired = view.axes[-1] != feature_axis
                rotated = view.reshape(*view.shape[: -1 - is_paired], head_size)
                require(rotated.axes[-1] == feature_axis)
                rotation = step, rotated.shape, rotated.axes.index(projection.axes[1])
                view = view.reshape(*get_pinned_shape(step, pinned))
        head_count = int(count_elements(shape[:-2]) // batch)
        view = view.transpose(*order).broadcast(*shape)
        view = view.reshape(batch, head_count, length, head_size)
        batch_axis, head_axis, *inner_axes = view.axes
        require([batch_axis, *inner_axes] == [*projection.axes[:2], feature_axis])
        require(shape[-2] == length)
        # Consecutive heads may repeat one projection, with a step of 0.
        if head_axis and head_axis[-1].step == 0:
            head_axis = head_axis[:-1]
        ((count, head_step),) = head_axis or ((1, head_size),)
        heads.count = int(count)
        for name, weight in weights.items():
            heads.weights[name] = _select_heads(
                weight, int(view.offset), heads.count, int(head_step), head_size
            )
        if rotation:
            heads.params |= match_rotary(graph, *rotation, pinned)


def _match_head_norm(heads: Heads, operator: Operator) -> None:
    kind, names = _HEAD_NORMS[operator.op_type]
    weights = require_present(operator.layer).weights
    require(operator.attributes.get("axis", -1) == -1 and weights.keys() == names.keys())
    default_epsilon = LAYER_REGISTRY[operator.op_type].params["epsilon"].default
    epsilon = operator.attributes.get("epsilon", default_epsilon)
    heads.params |= {"qk_norm": kind, "qk_norm_epsilon": epsilon}
    heads.weights |= {names[name]: weight for name, weight in weights.items()}


def _select_heads(weight: StoredArray, start: int, count: int, step: int, size: int) -> StoredArray:
    """Return `count` runs of `size` columns of `weight`, `step` apart, as `[..., count, size]`."""
    *rows, width = weight.shape
    if step == size:
        is_whole = (start, count * size) == (0, width)
        weight = weight if is_whole else weight.slice(len(rows), start, start + count * size)
        return weight.reshape(*rows, count, size)
    require(count * step == width and start + size <= step)
    return weight.reshape(*rows, count, step).slice(len(rows) + 1, start, start + size)
