"""ONNX lowering helpers that several layer categories share."""

from collections.abc import Sequence

from haibal_gui.core.lowering.onnx_builder import OnnxOps, OnnxValue
from haibal_gui.core.sizes.traced import Shape, Size, get_static_value

SLICE_END = 2**63 - 1  # As a Slice stop: the end of the axis, or its start if negated.


def get_numeric_dtype(dtype: str) -> str:
    """Return `dtype`, or int32 for bool, which arithmetic operators reject."""
    return "int32" if dtype == "bool" else dtype


def create_range(builder: OnnxOps, count: Size) -> OnnxValue:
    """Return 0 to `count` - 1 as int64."""
    return builder.add_op(
        "Range", builder.get_size(0), builder.get_size(count), builder.get_size(1)
    )


def create_filled(
    builder: OnnxOps, shape: Sequence[Size], number: float, dtype: str = "float32"
) -> OnnxValue:
    """Return a tensor of `shape` whose elements are all `number`."""
    return builder.add_op("Expand", builder.add_constant([number], (), dtype), shape)


def move_axis(x: OnnxValue, rank: int, source: int, target: int) -> OnnxValue:
    """Move the axis `source` of `x` to the index `target`."""
    order = [axis for axis in range(rank) if axis != source]
    order.insert(target, source)
    return x.transpose(order)


def expand_for_broadcast(x: OnnxValue, axes: Sequence[int], rank: int) -> OnnxValue:
    """Insert axes of size 1 so that `x` broadcasts along `axes` of a tensor of `rank`."""
    first_axis = min(axes, default=rank)
    return x.unsqueeze([axis - first_axis for axis in range(first_axis, rank) if axis not in axes])


def split_equally(x: OnnxValue, count: int, axis: int) -> list[OnnxValue]:
    """Split `x` into `count` equal parts along `axis`."""
    return x.graph.add_multi_output_op(count, "Split", x, axis=axis, num_outputs=count)


def repeat_elements(x: OnnxValue, shape: Shape, axis: int, repeat_count: Size) -> OnnxValue:
    """Repeat each element along `axis`, like `numpy.repeat`."""
    if repeat_count == 1:
        return x
    copies = [repeat_count if index == axis + 1 else 1 for index in range(len(shape) + 1)]
    expanded = x.graph.add_op("Expand", x.unsqueeze([axis + 1]), copies)
    return expanded.reshape([*[0] * axis, shape[axis] * repeat_count, *shape[axis + 1 :]])


def pad_tensor(x: OnnxValue, pads: Sequence[tuple[Size, Size]], fill: float = 0) -> OnnxValue:
    """Pad `x` with `fill`. `pads` has a (before, after) pair for each axis."""
    amounts = [pair[end] for end in (0, 1) for pair in pads]
    # Explicit axes keep ONNX Runtime before 1.32 from folding a zero Pad into a following pooling
    # operator, which makes MaxPool wrong for negative inputs and can make the model invalid.
    return x.graph.add_op(
        "Pad", x, amounts, x.graph.add_constant([fill], (), x.dtype), range(len(pads))
    )


def get_static_pads(pads: Sequence[tuple[Size, Size]]) -> list[int] | None:
    """Return the `pads` attribute of a windowed operator, or None if an amount is symbolic."""
    amounts = [pair[end] for end in (0, 1) for pair in pads]
    return None if None in map(get_static_value, amounts) else to_ints(amounts)


def to_ints(sizes: Sequence[Size]) -> list[int]:
    return [int(size) for size in sizes]


def isolate_nan(x: OnnxValue) -> OnnxValue:
    """Return NaN where `x` is NaN and 0 elsewhere. Unlike `x * 0`, it maps infinity to 0."""
    return x.graph.add_op("Clip", x, 0, 0)


def normalize_l2(x: OnnxValue, axes: Sequence[int], epsilon: float) -> OnnxValue:
    """Divide `x` by its L2 norm over `axes`, which is clamped to at least `epsilon`."""
    builder = x.graph
    return x / builder.add_op("Max", builder.add_op("Sqrt", (x * x).reduce("Sum", axes)), epsilon)
