"""Strided views: the combined effect of reshapes, transposes, slices and broadcasts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from typing import NamedTuple

from haibal_gui.core.sizes.algebra import UntracedSize, list_symbols, substitute_symbols
from haibal_gui.importers.onnx.constant_folding import RESHAPING_OPERATORS
from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.rewriting import get_operand, get_shape, require, require_present
from haibal_gui.layers.onnx_op.shape_rules import Sizes, iter_slices

_RESHAPING_LAYERS = ("Reshape", "ReshapeTensor", "Squeeze", "ExpandDims", "Flatten")
# The value of each symbol that a reshape with a hard-coded size allows.
PinnedSizes = Mapping[str, int]


class Stride(NamedTuple):
    """`size` elements of the source, `step` apart in row-major order."""

    size: UntracedSize
    step: UntracedSize


Axis = tuple[Stride, ...]  # The outermost first. An axis of size 1 has none.


def create_axis(*strides: tuple[UntracedSize, UntracedSize]) -> Axis:
    """Return the canonical form of an axis, in which contiguous strides are merged."""
    merged: list[Stride] = []
    for size, step in strides:
        if merged and size != 1 and merged[-1].step == size * step:
            merged[-1] = Stride(merged[-1].size * size, step)
        elif size != 1:
            merged.append(Stride(size, step))
    return tuple(merged)


def count_elements(shape: Iterable[UntracedSize]) -> UntracedSize:
    return reduce(mul, shape, 1)


def _is_divisible(size: UntracedSize, divisor: UntracedSize) -> bool:
    return size // divisor * divisor == size


@dataclass(frozen=True, slots=True)
class View:
    """Where each element of a tensor is in its source. A method declines if strides cannot say."""

    axes: tuple[Axis, ...]
    offset: UntracedSize = 0

    @staticmethod
    def from_shape(shape: Sizes) -> View:
        steps = (count_elements(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(tuple(map(create_axis, zip(shape, steps, strict=True))))

    @property
    def shape(self) -> Sizes:
        return tuple(count_elements(stride.size for stride in axis) for axis in self.axes)

    def transpose(self, *order: int) -> View:
        require(sorted(order) == [*range(len(self.axes))])
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, *shape: UntracedSize) -> View:
        pending = [*create_axis(*[stride for axis in self.axes for stride in axis])][::-1]
        axes = []
        for remainder in shape:
            strides = []
            while remainder != 1:
                require(pending and remainder != 0)
                size, step = pending.pop()
                if not _is_divisible(remainder, size):
                    require(_is_divisible(size, remainder))
                    pending.append(Stride(size // remainder, step))
                    size, step = remainder, step * (size // remainder)
                strides.append((size, step))
                remainder //= size
            axes.append(create_axis(*strides))
        require(not pending)
        return replace(self, axes=tuple(axes))

    def broadcast(self, *shape: UntracedSize) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        result = replace(self, axes=tuple(axis or create_axis((size, 0)) for axis, size in pairs))
        require(result.shape == shape)
        return result

    def slice(self, axis: int, start: UntracedSize, size: UntracedSize) -> View:
        ((length, step),) = self.axes[axis] or (Stride(1, 0),)
        require(start in (0, -1) or -int(length) <= int(start) < int(length))
        axes = [*self.axes]
        axes[axis] = create_axis((size, step))
        return View(tuple(axes), self.offset + (start + length * (int(start) < 0)) * step)

    def project(self, input_width: int, output_width: int) -> View:
        """Return the view of `Dense(source)` that equals the same Dense applied to this view."""
        require(self.axes[-1] == create_axis((input_width, 1)) and self.offset == 0)
        steps = (step for axis in self.axes[:-1] for _, step in axis)
        require(all(_is_divisible(step, input_width) for step in steps))
        axes = [
            create_axis(*[(size, step // input_width * output_width) for size, step in axis])
            for axis in self.axes[:-1]
        ]
        return View((*axes, create_axis((output_width, 1))))

    def apply(self, outputs: Iterable[Value], pinned: PinnedSizes | None = None) -> View:
        """Apply the producers of `outputs`, in order. `is_view` holds for each."""
        view = self
        for output in outputs:
            view = view._apply_producer(output, get_pinned_shape(output, pinned or {}))
        return view

    def _apply_producer(self, output: Value, shape: Sizes) -> View:
        operator, view = require_present(output.producer), self
        axis = operator.attributes.get("axis", 0)
        if operator.is_onnx("Transpose") or operator.is_layer("Transpose"):
            order = operator.attributes.get("axes" if operator.layer else "perm")
            return self.transpose(*order or reversed(range(len(shape))))
        if operator.is_layer("Permute"):
            return self.transpose(0, *operator.attributes["dims"])
        if operator.is_onnx("Expand"):
            return self.broadcast(*shape)
        if operator.is_onnx("Split"):
            earlier = operator.outputs[: operator.outputs.index(output)]
            return self.slice(axis, sum(int(get_shape(x)[axis]) for x in earlier), shape[axis])
        if operator.is_onnx("Gather"):
            view = self.slice(axis, get_operand(operator, 1).scalar, 1)
        if operator.is_onnx("Slice"):
            for axis, start, _, step in iter_slices(operator.create_rule_context()):
                require(step == 1)
                view = view.slice(axis, start or 0, shape[axis])
        return view.reshape(*shape)


def is_reshape(operator: Operator) -> bool:
    return operator.is_onnx(*RESHAPING_OPERATORS) or operator.is_layer(*_RESHAPING_LAYERS)


def is_view(operator: Operator) -> bool:
    """Return whether `operator` only rearranges, selects or repeats elements of its first input."""
    if operator.is_onnx("Gather"):
        return get_operand(operator, 1).scalar is not None
    return (
        is_reshape(operator)
        or operator.is_layer("Transpose", "Permute")
        or (
            operator.is_onnx("Transpose", "Expand", "Split", "Slice")
            and all(value is None or value.is_constant for value in operator.inputs[1:])
        )
    )


def list_view_sources(value: Value) -> list[Value]:
    """Return the values that `value` is a view of, the farthest first, and then `value`."""
    chain = [value]
    while (producer := chain[-1].producer) and is_view(producer):
        chain.append(get_operand(producer))
    return chain[::-1]


def list_view_results(value: Value) -> list[Value]:
    """Return `value` and its successive views, as long as each has one consumer."""
    chain = [value]
    while (consumer := chain[-1].sole_consumer) and is_view(consumer):
        if consumer.inputs[0] is not chain[-1] or len(consumer.outputs) > 1:
            break
        chain.append(consumer.output)
    return chain


def list_producers(values: Iterable[Value]) -> list[Operator]:
    return [require_present(value.producer) for value in values]


def pin_sizes(shape: Sizes, pinned: PinnedSizes) -> Sizes:
    return tuple(substitute_symbols(size, pinned) for size in shape)


def get_pinned_shape(value: Value, pinned: PinnedSizes) -> Sizes:
    return pin_sizes(get_shape(value), pinned)


def find_pinned_sizes(operators: Sequence[Operator]) -> dict[str, int]:
    """Return the symbols for which a reshape among `operators` fails with all values but one."""
    pinned = {}
    for operator in filter(is_reshape, operators):
        before, after = (
            count_elements(get_shape(value)) for value in (get_operand(operator), operator.output)
        )
        for name in {*list_symbols([before])} ^ {*list_symbols([after])}:
            variable, fixed = (before, after) if name in list_symbols([before]) else (after, before)
            size = fixed // substitute_symbols(variable, {name: 1})
            if isinstance(size, int) and substitute_symbols(variable, {name: size}) == fixed:
                pinned[name] = size
    return pinned
