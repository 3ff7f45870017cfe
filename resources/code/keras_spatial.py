"""PyTorch's pooling, resizing and pixel shuffling, which Keras lacks."""

import keras
import numpy as np
from keras import ops


def get_first_spatial_axis(data_format):
    return 2 if data_format == "channels_first" else 1


def pool_windows(x, axis, starts, stops, max_length, is_max):
    """Pool over windows along `axis`. Padding counts as zeros in a mean."""
    x = ops.moveaxis(x, axis, -1)
    indices = starts[:, None] + ops.arange(max_length)
    ends = ops.minimum(stops, ops.shape(x)[-1])[:, None]
    is_inside = ops.logical_and(indices >= 0, indices < ends)
    windows = ops.take(x, ops.where(is_inside, indices, 0), axis=-1)
    if is_max:
        y = ops.max(ops.where(is_inside, windows, -np.inf), -1)
    else:
        total = ops.sum(ops.where(is_inside, windows, 0.0), -1)
        y = total / ops.cast(stops - starts, x.dtype)
    return ops.moveaxis(y, -1, axis)


@keras.saving.register_keras_serializable("haibal")
def adaptive_pool(x, output_size, is_max=False, data_format="channels_last"):
    for axis, count in enumerate(output_size, get_first_spatial_axis(data_format)):
        size = ops.shape(x)[axis]
        products = ops.arange(count) * size
        stops = (products + size + count - 1) // count
        x = pool_windows(x, axis, products // count, stops, size // count + 2, is_max)
    return x


@keras.saving.register_keras_serializable("haibal")
def ceil_pool(
    x, pool_size, strides, padding, is_max=False, data_format="channels_last"
):
    """Pool with PyTorch's ceil_mode=True."""
    windows = zip(pool_size, strides, padding, strict=True)
    first_axis = get_first_spatial_axis(data_format)
    for axis, (length, stride, amount) in enumerate(windows, first_axis):
        size = ops.shape(x)[axis]
        starts = ops.arange(-amount, size + min(amount - length + stride, 0), stride)
        stops = ops.minimum(starts + length, size + amount)
        x = pool_windows(x, axis, starts, stops, length, is_max)
    return x


def resample_axis(x, axis, count, interpolation, align_corners):
    """Resize `axis` to `count` elements, as PyTorch does."""
    size = ops.shape(x)[axis]
    if interpolation == "nearest_pytorch":
        return ops.take(x, ops.arange(count) * size // count, axis=axis)
    targets, length = ops.arange(count, dtype="float32"), ops.cast(size, "float32")
    if align_corners:
        centers = targets * (length - 1) / ops.maximum(targets[-1], 1)
    else:
        centers = (targets + 0.5) * length / (targets[-1] + 1) - 0.5
    x, y = ops.moveaxis(x, axis, -1), 0.0
    for offset in (0, 1) if interpolation == "bilinear" else (-1, 0, 1, 2):
        taps = ops.floor(centers) + offset
        d = ops.abs(centers - taps)
        near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2
        weights = 1 - d if interpolation == "bilinear" else ops.where(d <= 1, near, far)
        indices = ops.clip(ops.cast(taps, "int32"), 0, size - 1)
        y += ops.take(x, indices, axis=-1) * ops.cast(weights, x.dtype)
    return ops.moveaxis(y, -1, axis)


@keras.saving.register_keras_serializable("haibal")
def upsample_bicubic(x, size, data_format="channels_last"):
    for axis, factor in enumerate(size, get_first_spatial_axis(data_format)):
        x = resample_axis(
            x, axis, ops.shape(x)[axis] * factor, "bicubic_pytorch", False
        )
    return x


@keras.saving.register_keras_serializable("haibal")
def resize_image(
    x,
    size,
    interpolation="bilinear",
    align_corners=False,
    antialias=False,
    crop_to_aspect_ratio=False,
    pad_to_aspect_ratio=False,
    fill_value=0.0,
    data_format="channels_last",
):
    """Like layers.Resizing, with align_corners and PyTorch's interpolations."""
    dtype = keras.backend.standardize_dtype(x.dtype)
    y = ops.cast(x, "float32")
    y = ops.moveaxis(y, 1, -1) if data_format == "channels_first" else y
    height, width = ops.shape(y)[1:3]
    limits = width * size[0] // size[1], height * size[1] // size[0]
    for axis, length, limit in zip((1, 2), (height, width), limits, strict=True):
        if crop_to_aspect_ratio:
            kept = max(min(length, limit), 1)
            y = ops.take(y, ops.arange(kept) + (length - kept) // 2, axis=axis)
        elif pad_to_aspect_ratio:
            margin = (max(length, limit) - length) // 2
            pads = [(margin, margin) if i == axis else (0, 0) for i in range(4)]
            y = ops.pad(y, pads, constant_values=fill_value)
    if antialias and interpolation == "bicubic_pytorch":
        interpolation = "bicubic"  # PyTorch's antialiased kernel is Keras's.
    if align_corners or interpolation.endswith("_pytorch"):
        for axis, count in enumerate(size, 1):
            y = resample_axis(y, axis, count, interpolation, align_corners)
    else:
        y = ops.image.resize(
            y, size, interpolation, antialias, data_format="channels_last"
        )
    if "int" in dtype:
        y = ops.clip(
            ops.round(y), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
        )
    y = ops.moveaxis(y, -1, 1) if data_format == "channels_first" else y
    return ops.cast(y, dtype)


@keras.saving.register_keras_serializable("haibal")
def pixel_shuffle(x, factor, channel_order="crd", data_format="channels_last"):
    x = ops.moveaxis(x, 1, -1) if data_format == "channels_first" else x
    _, height, width, depth = ops.shape(x)
    channels = depth // factor**2
    if channel_order == "crd":
        x = ops.moveaxis(ops.reshape(x, (-1, channels, factor**2)), 1, 2)
    x = ops.swapaxes(ops.reshape(x, (-1, width, factor, factor * channels)), 1, 2)
    y = ops.reshape(x, (-1, height * factor, width * factor, channels))
    return ops.moveaxis(y, -1, 1) if data_format == "channels_first" else y


@keras.saving.register_keras_serializable("haibal")
def pixel_unshuffle(x, factor, channel_order="crd", data_format="channels_last"):
    x = ops.moveaxis(x, 1, -1) if data_format == "channels_first" else x
    _, height, width, channels = ops.shape(x)
    x = ops.reshape(x, (-1, factor, width // factor, factor * channels))
    x = ops.swapaxes(x, 1, 2)
    if channel_order == "crd":
        x = ops.moveaxis(ops.reshape(x, (-1, factor**2, channels)), 1, 2)
    y = ops.reshape(x, (-1, height // factor, width // factor, channels * factor**2))
    return ops.moveaxis(y, -1, 1) if data_format == "channels_first" else y
