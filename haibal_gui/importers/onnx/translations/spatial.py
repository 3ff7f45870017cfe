"""Convolution, pooling and resampling. ONNX's spatial operators are channels first."""

from collections.abc import Sequence
from typing import Any

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.rewriting import (
    Rewrite,
    get_elements,
    get_operand,
    get_shape,
    get_weight,
    require,
)

_CHANNELS_FIRST = {"data_format": "channels_first"}
_INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic_pytorch"}


def _collapse_sizes(sizes: Sequence[Any]) -> Any:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _get_spatial_rank(operator: Operator) -> int:
    rank = len(get_shape(operator.get_input(0))) - 2
    require(1 <= rank <= 3)
    return rank


def _get_axis_values(operator: Operator, name: str) -> list[int]:
    """Return the attribute `name`, which defaults to 1 on each spatial axis."""
    return list(operator.attributes.get(name, [1] * _get_spatial_rank(operator)))


def _get_pads(operator: Operator) -> tuple[list[int], list[int]]:
    """Return the pads before and after each spatial axis."""
    rank = _get_spatial_rank(operator)
    pads = operator.attributes.get("pads", [0] * 2 * rank)
    require(len(pads) == 2 * rank)
    return pads[:rank], pads[rank:]


def _is_same_padding(operator: Operator, kernel_size: Sequence[int]) -> bool:
    """Return whether the padding is that of Keras's `same`."""
    if (auto_pad := operator.attributes.get("auto_pad", "NOTSET")) != "NOTSET":
        require(auto_pad in ("VALID", "SAME_UPPER") and "pads" not in operator.attributes)
        return bool(auto_pad == "SAME_UPPER")
    strides, dilations = (_get_axis_values(operator, name) for name in ("strides", "dilations"))
    sizes = get_shape(operator.inputs[0])[2:]
    windows = zip(sizes, kernel_size, strides, dilations, *_get_pads(operator), strict=True)
    return all(
        after - before in (0, 1) and before + after == (kernel - 1) * dilation - (size - 1) % stride
        for size, kernel, stride, dilation, before, after in windows
    )


def _get_padding(operator: Operator, kernel_size: Sequence[int]) -> Any:
    """Return the `padding` parameter, or None if only explicit padding can represent the pads."""
    before, after = _get_pads(operator)
    is_same = _is_same_padding(operator, kernel_size)
    if before != after or operator.attributes.get("auto_pad") == "SAME_UPPER":
        return "same" if is_same else None
    return _collapse_sizes(before) if any(before) else "valid"


def _get_window_params(operator: Operator, kernel_size: Sequence[int]) -> dict[str, Any]:
    return {
        "kernel_size": _collapse_sizes(kernel_size),
        "strides": _collapse_sizes(_get_axis_values(operator, "strides")),
        "dilation_rate": _collapse_sizes(_get_axis_values(operator, "dilations")),
        "use_bias": operator.get_input(2) is not None,
        **_CHANNELS_FIRST,
    }


def translate_conv(rewrite: Rewrite, operator: Operator) -> Value:
    x, rank, bias = get_operand(operator), _get_spatial_rank(operator), operator.get_input(2)
    kernel = get_weight(operator.get_input(1), rank + 2).transpose(*range(2, rank + 2), 1, 0)
    *kernel_size, group_channels, filters = kernel.shape
    padding, groups = _get_padding(operator, kernel_size), operator.attributes.get("group", 1)
    if padding is None:
        x = rewrite.add_layer("Pad", x, {"padding": [*zip(*_get_pads(operator), strict=True)]})
    params = _get_window_params(operator, kernel_size) | {"padding": padding}
    if groups > 1 and group_channels == 1 and rank < 3:
        type_name, kernel = f"DepthwiseConv{rank}D", kernel.reshape(*kernel_size, groups, -1)
        params["depth_multiplier"] = kernel.shape[-1]
    else:
        type_name, params = f"Conv{rank}D", {"filters": filters, **params, "groups": groups}
    weights = {"kernel": kernel, "bias": get_weight(bias, 1) if bias else None}
    return rewrite.add_layer(type_name, x, params, weights)


def _compute_output_padding(operator: Operator, kernel_size: Sequence[int]) -> list[int]:
    """Return how far `output_shape` exceeds the unpadded output. Decline if it implies pads."""
    strides, dilations = (_get_axis_values(operator, name) for name in ("strides", "dilations"))
    sizes, output_sizes = (get_shape(x)[2:] for x in (operator.inputs[0], operator.output))
    axes = zip(sizes, output_sizes, kernel_size, strides, dilations, strict=True)
    padding = [
        int(output_size - (size - 1) * stride - (kernel - 1) * dilation - 1)
        for size, output_size, kernel, stride, dilation in axes
    ]
    require(all(0 <= amount < stride for amount, stride in zip(padding, strides, strict=True)))
    return padding


def translate_conv_transpose(rewrite: Rewrite, operator: Operator) -> Value:
    attributes, rank, bias = operator.attributes, _get_spatial_rank(operator), operator.get_input(2)
    kernel = get_weight(operator.get_input(1), rank + 2).transpose(*range(2, rank + 2), 1, 0)
    before, after = _get_pads(operator)
    require(attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and before == after)
    require(attributes.get("group", 1) == 1)
    output_padding = attributes.get("output_padding", ())
    if "output_shape" in attributes:
        require(not any(before) and not any(output_padding))
        output_padding = _compute_output_padding(operator, kernel.shape[:-2])
    params = {
        "filters": kernel.shape[-2],
        **_get_window_params(operator, kernel.shape[:-2]),
        "padding": _collapse_sizes(before),
        "output_padding": _collapse_sizes(output_padding) if any(output_padding) else None,
    }
    weights = {"kernel": kernel, "bias": get_weight(bias, 1) if bias else None}
    return rewrite.add_layer(f"Conv{rank}DTranspose", get_operand(operator), params, weights)


def translate_pooling(rewrite: Rewrite, operator: Operator) -> Value:
    attributes, rank = operator.attributes, _get_spatial_rank(operator)
    pool_size, strides = (_get_axis_values(operator, name) for name in ("kernel_shape", "strides"))
    require(set(_get_axis_values(operator, "dilations")) == {1})
    padding = _get_padding(operator, pool_size)
    if operator.is_onnx("AveragePool") and padding != "valid":
        # The layer counts numeric padding in the mean, and does not count `same` padding.
        if attributes.get("count_include_pad"):
            require(padding != "same")
        else:
            padding = "same" if _is_same_padding(operator, pool_size) else None
    require(padding is not None and not (padding == "same" and attributes.get("ceil_mode")))
    params = {
        "pool_size": _collapse_sizes(pool_size),
        "strides": None if strides == pool_size else _collapse_sizes(strides),
        "padding": padding,
        "ceil_mode": bool(attributes.get("ceil_mode")) or None,
        **_CHANNELS_FIRST,
    }
    return rewrite.add_layer(f"{operator.op_type}ing{rank}D", get_operand(operator), params)


def translate_global_pooling(rewrite: Rewrite, operator: Operator) -> Value:
    type_name = f"{operator.op_type}ing{_get_spatial_rank(operator)}D"
    return rewrite.add_layer(
        type_name, get_operand(operator), {"keepdims": True, **_CHANNELS_FIRST}
    )


def translate_resize(rewrite: Rewrite, operator: Operator) -> Value:
    x, get_attribute = get_operand(operator), operator.attributes.get
    shape, output_shape = get_shape(x), get_shape(operator.output)
    require(len(shape) == 4 and shape[:2] == output_shape[:2] and not get_attribute("antialias"))
    require(not get_attribute("exclude_outside") and get_attribute("cubic_coeff_a", -0.75) == -0.75)
    require(get_attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    if operator.get_input(3) is None:
        # A scale also sets the sampling positions, which differ from the sizes' if it is inexact.
        require(all(scale % 1 == 0 for scale in get_elements(operator.get_input(2))))
    mode = get_attribute("mode", "nearest")
    transformation = get_attribute("coordinate_transformation_mode", "half_pixel")
    pairs = list(zip(shape[2:], output_shape[2:], strict=True))
    factors = [new // old for old, new in pairs if isinstance(new // old, int) and new % old == 0]
    is_upsampling = len(factors) == 2 and operator.get_input(3) is None
    if mode == "nearest":
        rounding = get_attribute("nearest_mode", "round_prefer_floor")
        is_floor = transformation in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
        is_centered = transformation == "half_pixel" and rounding.startswith("round")
        # With other factors, ONNX Runtime's rounding errors select the pixels at ties.
        require(len(factors) == 2 and (is_floor or is_centered))
        interpolation = "nearest" if is_upsampling else "nearest_pytorch"
    else:
        is_centered = transformation == "pytorch_half_pixel" and 1 not in output_shape[2:]
        require(is_centered or transformation in ("half_pixel", "align_corners"))
        require(mode in _INTERPOLATIONS)
        interpolation = _INTERPOLATIONS[mode]
    params: dict[str, Any] = {"interpolation": interpolation, **_CHANNELS_FIRST}
    if is_upsampling and transformation != "align_corners":
        return rewrite.add_layer("UpSampling2D", x, {"size": _collapse_sizes(factors), **params})
    params["align_corners"] = transformation == "align_corners" or None
    height, width = output_shape[2:]
    return rewrite.add_layer("Resizing", x, {"height": height, "width": width, **params})


def translate_pixel_shuffle(rewrite: Rewrite, operator: Operator) -> Value:
    params = {
        "factor": operator.attributes.get("blocksize"),
        "channel_order": str(operator.attributes.get("mode", "DCR")).lower(),
        **_CHANNELS_FIRST,
    }
    type_name = "PixelShuffle" if operator.is_onnx("DepthToSpace") else "PixelUnshuffle"
    return rewrite.add_layer(type_name, get_operand(operator), params)


TRANSLATIONS = {
    "AveragePool": translate_pooling,
    "Conv": translate_conv,
    "ConvTranspose": translate_conv_transpose,
    "DepthToSpace": translate_pixel_shuffle,
    "GlobalAveragePool": translate_global_pooling,
    "GlobalMaxPool": translate_global_pooling,
    "MaxPool": translate_pooling,
    "Resize": translate_resize,
    "SpaceToDepth": translate_pixel_shuffle,
}
