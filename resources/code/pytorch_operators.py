"""Tensor operators that PyTorch lacks, or restricts to certain ranks or indices."""

import torch
import torch.nn.functional as F


def pad_axes(x, padding, mode):
    """Pad the last axes like numpy.pad, with mode "reflect", "edge" or "wrap"."""
    for dim, (before, after) in enumerate(padding, -len(padding)):
        if before or after:
            last = x.shape[dim] - 1
            indices = torch.arange(-before, last + 1 + after, device=x.device)
            if mode == "reflect":
                indices = last - (last - indices.abs()).abs()
            indices = indices % (last + 1) if mode == "wrap" else indices.clamp(0, last)
            x = x.index_select(dim, indices)
    return x


def take_along_axis(x, indices, dim):
    return x.take_along_dim(
        torch.where(indices < 0, indices + x.size(dim), indices), dim
    )


def one_hot(indices, num_classes, dim=-1):
    """Unlike F.one_hot, an index that is out of range gives zeros."""
    classes = torch.arange(num_classes, device=indices.device)
    return (indices[..., None] == classes).movedim(-1, dim)


def pixel_shuffle_dcr(x, factor):
    """TensorFlow's depth_to_space: the channels are ordered (row, column, channel)."""
    x = x.unflatten(1, (factor * factor, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, factor)


def pixel_unshuffle_dcr(x, factor):
    """TensorFlow's space_to_depth: the channels are ordered (row, column, channel)."""
    y = F.pixel_unshuffle(x, factor)
    return y.unflatten(1, (-1, factor * factor)).transpose(1, 2).flatten(1, 2)
