"""Modules and functions that PyTorch lacks. A generated script copies those it uses."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def glorot(*shape):
    """Return Glorot uniform values for a kernel whose last axes are [in, out]."""
    fans = (sum(shape[-2:]) if len(shape) > 1 else 2 * shape[0]) * math.prod(shape[:-2])
    return (2 * torch.rand(shape) - 1) * math.sqrt(6 / fans)


def without(module, name):
    """Remove the parameter `name` from `module`, and return `module`."""
    module.register_parameter(name, None)
    return module


class FrozenBatchNorm(nn.BatchNorm1d):
    """Batch normalization of any rank that stays in inference mode during training."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


def hard_sigmoid_keras2(x):
    return (0.2 * x + 0.5).clamp(0, 1)


def sparse_plus(x):
    return torch.where(x < 1, F.relu(x + 1).square() / 4, x)


def sparse_sigmoid(x):
    return (0.5 * x + 0.5).clamp(0, 1)


def squareplus(x):
    return (x + torch.sqrt(x * x + 4)) / 2


def sparsemax(x, dim=-1):
    """As Keras computes it, with a threshold from the sum of the running sums."""
    ranked = x.sort(dim, descending=True).values
    sums = ranked.cumsum(dim)
    support = ranked > (sums - 1) / torch.ones_like(x).cumsum(dim)
    total = (sums * support).sum(dim, keepdim=True)
    return F.relu(x - (total - 1) / support.sum(dim, keepdim=True))


def damped_relu(x, max_value=None, negative_slope=0.0, threshold=0.0):
    """Keras's ReLU with all of its options."""
    above = F.threshold(x, threshold, 0.0).clamp(0, max_value)
    return above - negative_slope * F.relu(threshold - x)


def gaussian_noise(x, stddev, training):
    return x + stddev * torch.randn_like(x) if training else x


def gaussian_dropout(x, rate, training):
    if not training or rate == 1:
        return x
    return x * (1 + math.sqrt(rate / (1 - rate)) * torch.randn_like(x))


def shaped_dropout(x, rate, noise_shape, training):
    """Dropout whose mask is shared along each axis where `noise_shape` is 1."""
    sizes = zip(noise_shape, x.shape[-len(noise_shape) :], strict=True)
    return x * F.dropout(x.new_ones([a or b for a, b in sizes]), rate, training)


def sinusoids(x):
    """Sines of the position for even features of `x`, and cosines for odd ones."""
    steps, features = (torch.arange(size, device=x.device) for size in x.shape[1:])
    angles = steps[:, None] / 10_000 ** (features // 2 * 2 / len(features))
    return torch.where(features % 2 == 0, angles.sin(), angles.cos()).to(x.dtype)


def pad_same(x, window, stride, value=0.0):
    """Pad as Keras's "same" does, which can add more at the end than at the start."""
    amounts = []
    for size, span, step in zip(x.shape[2:], window, stride, strict=True):
        total = max(span - 1 - (size - 1) % step, 0)
        amounts = [total // 2, total - total // 2, *amounts]
    return F.pad(x, amounts, value=value)


def average_same(pool, x):
    """Average pooling with Keras's "same" padding, which is left out of the mean."""
    shape = pool.kernel_size, pool.stride
    return pool(pad_same(x, *shape)) / pool(
        pad_same(torch.ones_like(x[:1, :1]), *shape)
    )


def masked_mean(x, mask, dim, keepdim=False):
    """The mean of the steps that are not padding."""
    total = torch.where(mask, x, 0).sum(dim, keepdim=keepdim)
    return total / mask.expand_as(x).sum(dim, keepdim=keepdim)


def swap_features(x, *runs):
    """Transpose runs of flat features, each given as (rows, columns)."""
    parts = x.split([rows * columns for rows, columns in runs], dim=-1)
    pairs = zip(parts, runs, strict=True)
    return torch.cat(
        [part.unflatten(-1, run).mT.flatten(-2) for part, run in pairs], -1
    )


def take(x, dim, start, stop, step):
    """A slice with a negative step, which PyTorch's indexing lacks."""
    indices = range(x.shape[dim])[start:stop:step]
    return x.index_select(dim, torch.tensor(indices, device=x.device))


def add_marker(module, state_dict, prefix, metadata):
    """Tell haibal-gui that these weights were trained with this script's parameters."""
    state_dict[prefix + "_haibal_as_drawn"] = torch.ones(1)


def remove_marker(module, state_dict, prefix, *arguments):
    state_dict.pop(prefix + "_haibal_as_drawn", None)
