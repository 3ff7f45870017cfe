"""Keras's image resizing and cropping, for `[batch, channels, height, width]` tensors."""

import torch
import torch.nn.functional as F


def resize_image(x, size, interpolation, antialias=False):
    """Resize with Keras's "nearest", "bicubic", "lanczos3" or "lanczos5" kernel."""
    for dim, target_size in enumerate(size, 2):
        sources = torch.arange(x.shape[dim], device=x.device)
        targets = torch.arange(target_size, device=x.device)
        if interpolation == "nearest":
            indices = (2 * targets + 1) * len(sources) // (2 * target_size)
            x = x.index_select(dim, indices)
            continue
        step = len(sources) / target_size
        distance = ((targets + 0.5) * step - 0.5 - sources[:, None]).abs()
        distance = distance / max(step, 1) if antialias else distance
        if interpolation == "bicubic":
            inner = (1.5 * distance - 2.5) * distance * distance + 1
            outer = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
            weights = torch.where(distance < 1, inner, outer) * (distance < 2)
        else:
            radius = int(interpolation[-1])
            weights = distance.sinc() * (distance / radius).sinc() * (distance < radius)
        x = (x.movedim(dim, -1) @ (weights / weights.sum(0))).movedim(-1, dim)
    return x


def upsample_image(x, factors, interpolation):
    size = x.shape[2] * factors[0], x.shape[3] * factors[1]
    return resize_image(x, size, interpolation)


def slice_center(x, height, width):
    top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
    return x[:, :, top : top + height, left : left + width]


def crop_to_aspect_ratio(x, size):
    """Return the largest central region that has the aspect ratio of `size`."""
    height = min(x.shape[2], x.shape[3] * size[0] // size[1])
    width = min(x.shape[3], x.shape[2] * size[1] // size[0])
    return slice_center(x, max(height, 1), max(width, 1))


def pad_to_aspect_ratio(x, size, value):
    """Pad both ends of one axis with `value` to reach the aspect ratio of `size`."""
    rows = max(x.shape[3] * size[0] // size[1] - x.shape[2], 0) // 2
    columns = max(x.shape[2] * size[1] // size[0] - x.shape[3], 0) // 2
    return F.pad(x, (columns, columns, rows, rows), value=value)


def center_crop(x, size):
    """Crop the center. A smaller image is cropped to the aspect ratio and resized."""
    if x.shape[2] >= size[0] and x.shape[3] >= size[1]:
        return slice_center(x, *size)
    return F.interpolate(crop_to_aspect_ratio(x, size), size, mode="bilinear")
