"""Conv1D layers that TensorFlow computes as 2D convolutions over an axis of size 1."""

from typing import Any

from haibal_gui.importers.onnx.graph import Operator
from haibal_gui.importers.onnx.patterns.views import list_view_results, list_view_sources
from haibal_gui.importers.onnx.rewriting import (
    Rewrite,
    get_operand,
    get_shape,
    require,
    require_present,
)

_AXIS_PARAMS = ("kernel_size", "strides", "dilation_rate", "padding")


def _select_axis_value(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list) else value


def recover_conv_1d(rewrite: Rewrite, conv: Operator) -> None:
    """Replace a channels-first 2D convolution between views of rank 3 by a 1D convolution.

    `merge_views` then cancels the added Squeeze and ExpandDims against those views.
    """
    x, weights = get_operand(conv), require_present(conv.layer).weights
    for views in list_view_sources(x), list_view_results(conv.output):
        require(any(value.rank == 3 for value in views))
    kernel, params = weights["kernel"], dict(conv.attributes)
    sizes = zip(get_shape(x)[2:], get_shape(conv.output)[2:], kernel.shape, strict=False)
    unit_index = [*sizes].index((1, 1, 1))
    require(_select_axis_value(params.get("padding", 0), unit_index) in (0, "same"))
    for name in params.keys() & _AXIS_PARAMS:
        params[name] = _select_axis_value(params[name], 1 - unit_index)
    kernel = kernel.reshape(kernel.shape[1 - unit_index], *kernel.shape[2:])
    view_params = {"axis": 2 + unit_index}
    y = rewrite.add_layer("Squeeze", x, view_params)
    y = rewrite.add_layer(
        conv.op_type.replace("2D", "1D"), y, params, {**weights, "kernel": kernel}
    )
    rewrite.commit({conv.output: rewrite.add_layer("ExpandDims", y, view_params)}, [conv])
