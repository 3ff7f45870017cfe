"""Pool over windows of different lengths in ONNX, whose pooling operators cannot."""

import math

from haibal_gui.core.lowering.onnx_builder import OnnxValue
from haibal_gui.core.sizes.traced import (
    Size,
)
from haibal_gui.layers.onnx_helpers import create_range


def pool_windows(
    x: OnnxValue,
    axis: int,
    size: Size,
    bounds: tuple[OnnxValue, OnnxValue],
    max_length: Size,
    *,
    is_max: bool,
) -> OnnxValue:
    """Pool `axis` of `x`, which has `size` elements, over windows of at most `max_length`.

    `bounds` are the starts and the stops of the windows. Indices outside the axis are padding,
    which counts as zeros in a mean. `axis` is negative.
    """
    builder, end = x.graph, x.graph.get_size(size)
    starts, stops = bounds
    trailing_axes = range(2, 1 - axis)
    indices = starts.unsqueeze([1]) + create_range(builder, max_length)
    is_inside = builder.add_op("GreaterOrEqual", indices, 0) & builder.add_op(
        "Less", indices, builder.add_op("Min", stops, end).unsqueeze([1])
    )
    windows = builder.add_op("Gather", x, builder.add_op("Where", is_inside, indices, 0), axis=axis)
    windows = builder.add_op(
        "Where", is_inside.unsqueeze(trailing_axes), windows, -math.inf if is_max else 0
    )
    if is_max:
        return windows.reduce("Max", [axis], keep_dims=False)
    lengths = (stops - starts).cast(x.dtype).unsqueeze(range(1, -axis))
    return windows.reduce("Sum", [axis], keep_dims=False) / lengths
