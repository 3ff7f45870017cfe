"""Keras's initializers, regularizers and constraints, on weights in Keras's layout."""

import math

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def update_weight(function, *tensors, view=lambda w: w):
    """Set the Keras weight `view(*tensors)` to `function` of itself."""
    # `view` rearranges or sums elements, so its transpose puts the new values back.
    weight, transpose = torch.func.vjp(view, *tensors)
    values = function(weight) / view(*map(torch.ones_like, tensors))
    masks, updates = transpose(torch.ones_like(weight)), transpose(values)
    for tensor, mask, update in zip(tensors, masks, updates, strict=True):
        tensor.copy_(torch.where(mask != 0, update, tensor))


def reorder_gate_blocks(w, order):
    return w.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)


def sample_uniform(w, minval=-0.05, maxval=0.05):
    return minval + (maxval - minval) * torch.rand_like(w)


def sample_normal(w, mean=0.0, stddev=0.05):
    return mean + stddev * torch.randn_like(w)


def sample_truncated_normal(w, mean=0.0, stddev=0.05):
    return mean + stddev * nn.init.trunc_normal_(torch.empty_like(w))


def sample_orthogonal(w, gain=1.0):
    matrix = w.new_empty(math.prod(w.shape[:-1]), w.shape[-1])
    return nn.init.orthogonal_(matrix, gain).reshape(w.shape)


def create_identity(w, gain=1.0):
    return gain * torch.eye(*w.shape)


def sample_scaled(w, scale=1.0, mode="fan_in", distribution="normal", input_axes=None):
    """Keras's VarianceScaling, of which Glorot, He and LeCun are special cases."""
    if input_axes is not None:
        fan_in = math.prod(w.shape[axis] for axis in input_axes)
        fan_out = w.numel() // fan_in
    elif w.dim() < 2:
        fan_in = fan_out = w.numel()
    else:
        fan_in, fan_out = (math.prod(w.shape[:-2]) * size for size in w.shape[-2:])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    stddev = math.sqrt(scale / fans[mode])
    if distribution == "uniform":
        return sample_uniform(w, -stddev * math.sqrt(3), stddev * math.sqrt(3))
    if distribution == "untruncated_normal":
        return sample_normal(w, 0, stddev)
    return sample_truncated_normal(w, 0, stddev / 0.87962566103423978)


def compute_l1_l2(w, l1=0.0, l2=0.0):
    return l1 * w.abs().sum() + l2 * w.square().sum()


def compute_orthogonality(w, factor=0.01, mode="rows"):
    vectors = F.normalize(w if mode == "rows" else w.T, dim=1)
    pair_count = len(vectors) * (len(vectors) - 1) / 2
    return factor * (vectors @ vectors.T).triu(1).abs().sum() / pair_count


def constrain_sign(w):
    return w.clamp(min=0)


def constrain_norm(w, min_value=0.0, max_value=1.0, rate=1.0, axis=0):
    norms = w.square().sum(axis, keepdim=True).sqrt()
    expected = rate * norms.clamp(min_value, max_value) + (1 - rate) * norms
    return w * expected / (1e-7 + norms)


class ActivityPenalty(nn.Module):
    """Passes a tensor through, and records its regularizer's penalty per sample."""

    def __init__(self, function=compute_l1_l2, **options):
        super().__init__()
        self.function, self.options, self.penalty = function, options, 0

    def forward(self, x):
        self.penalty = self.penalty + self.function(x, **self.options) / len(x)
        return x


def reset_activity_penalties(model, inputs):
    for module in model.modules():
        if isinstance(module, ActivityPenalty):
            module.penalty = 0


def sum_activity_penalties(model):
    return sum(m.penalty for m in model.modules() if isinstance(m, ActivityPenalty))
