"""Attention with Keras's masks and options."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class GeneralAttention(nn.Module):
    """nn.MultiheadAttention with free head widths, grouped heads and a gate.

    `bias` is a bool, or the names of the projections that have one. `norm`, a module
    class, and then `rotary`, a module, apply to each query and key head.
    """

    def __init__(
        self,
        widths,
        num_heads,
        key_dim,
        value_dim,
        *,
        value_heads=None,
        bias=True,
        scale=None,
        norm=None,
        eps=1e-6,
        rotary=None,
        gate=False,
        dropout=0.0,
    ):
        super().__init__()
        query, key, value, output = widths
        self.num_heads, self.value_heads = num_heads, value_heads or num_heads
        self.scale = key_dim**-0.5 if scale is None else scale

        def create_linear(name, *sizes):
            return nn.Linear(*sizes, name in bias if isinstance(bias, tuple) else bias)

        self.query = create_linear("query", query, num_heads * key_dim)
        self.key = create_linear("key", key, self.value_heads * key_dim)
        self.gate = (
            create_linear("gate", query, num_heads * value_dim) if gate else None
        )
        self.value = create_linear("value", value, self.value_heads * value_dim)
        self.output = create_linear("output", num_heads * value_dim, output)
        self.query_norm = norm(key_dim, eps) if norm else nn.Identity()
        self.key_norm = norm(key_dim, eps) if norm else nn.Identity()
        self.rotary = rotary or nn.Identity()
        self.dropout = nn.Dropout(dropout)

    @property
    def out_proj(self):
        return self.output

    def by_head(self, x, heads):
        x = x.unflatten(-1, (heads, -1)).transpose(1, 2)
        return x.repeat_interleave(self.num_heads // heads, dim=1)

    def forward(self, query, key, value, attn_mask=None, **_):
        queries = self.by_head(self.query(query), self.num_heads)
        keys = self.by_head(self.key(key), self.value_heads)
        queries = self.rotary(self.query_norm(queries))
        keys = self.rotary(self.key_norm(keys))
        scores = queries @ keys.mT * self.scale
        if attn_mask is not None:
            scores = scores + attn_mask.view_as(scores)
        scores = scores.softmax(-1)
        y = self.dropout(scores) @ self.by_head(self.value(value), self.value_heads)
        y = y.transpose(1, 2).flatten(2)
        if self.gate is not None:
            y = y * self.gate(query).sigmoid()
        return self.output(y), scores


def causal_mask(query, value):
    """True where a query does not come before a value."""
    shape = query.shape[1], value.shape[1]
    return query.new_ones(shape, dtype=torch.bool).tril()


def window_mask(query, value, window):
    """True where a query and a value are less than `window` steps apart."""
    shape = query.shape[1], value.shape[1]
    return query.new_ones(shape, dtype=torch.bool).tril(window - 1).triu(1 - window)


def convert_float_mask(mask, exclusion_bias):
    """Return True where a query may attend, from a 0/1 mask or an additive one."""
    is_additive = ((mask == 0) | (mask <= exclusion_bias)).all()
    # Unlike a Python `if`, this assertion also works under torch.export.
    torch._assert_async(
        is_additive | (mask >= 0).all(),
        "attention_mask is neither a 0/1 mask nor an additive mask of 0 and -inf.",
    )
    return mask > is_additive * exclusion_bias


def attend(attention, query, key, value, allowed=None, need_weights=False, bias=0):
    """Attend where `allowed` is true. A fully masked query gets uniform scores."""
    batch, steps = query.shape[:2]
    if allowed is not None:
        if allowed.dim() == 3:
            allowed = allowed[:, None]
        # Unlike -inf, a finite bias cannot give NaN.
        lowest = query.new_full((), torch.finfo(query.dtype).min / 2)
        bias = torch.where(allowed, bias, lowest)
    bias = bias.expand(batch, attention.num_heads, steps, key.shape[1]).flatten(0, 1)
    options = {"need_weights": need_weights, "average_attn_weights": False}
    output, scores = attention(query, key, value, attn_mask=bias, **options)
    return (output, scores) if need_weights else output


def attend_along(
    attention, query, key, value, allowed=None, axes=(1,), zeros=True, bias=0
):
    """Attend along `axes`. With `zeros`, a fully masked query gets zero scores."""
    other_axes = [axis for axis in range(query.dim() - 1) if axis not in axes]
    query, key, value = (x.permute(*other_axes, *axes, -1) for x in (query, key, value))
    count = len(other_axes)
    batch = torch.broadcast_shapes(query.shape[:count], value.shape[:count])
    steps = query.shape[count:-1]
    shape = (*batch, attention.num_heads, *steps, *value.shape[count:-1])
    if allowed is None:
        allowed = query.new_ones(shape, dtype=torch.bool)
    elif allowed.dim() == len(shape) - 1:
        allowed = allowed.unsqueeze(count)
    folded = math.prod(batch), attention.num_heads, math.prod(steps), -1
    allowed = allowed.expand(shape).reshape(folded)
    query, key, value = (
        x.expand(*batch, *x.shape[count:]).reshape(folded[0], -1, x.shape[-1])
        for x in (query, key, value)
    )
    output, scores = attend(attention, query, key, value, allowed, True, bias)
    has_key = allowed.any(-1, keepdim=True) | (not zeros)
    offset = attention.out_proj.bias
    is_masked = ~has_key.any(1) & ~output.isnan()
    output = torch.where(is_masked, 0 if offset is None else offset, output)
    output = output.view(*batch, *steps, -1)
    output = output.movedim(tuple(range(output.dim() - 1)), (*other_axes, *axes))
    return output, (scores * has_key).view(shape)


def weigh(scores, value, allowed=None, query_mask=None, dropout=0.0, training=False):
    """Return the attention output and the softmax of `scores`."""
    if allowed is not None:
        scores = torch.where(allowed, scores, scores - 1e9)
    weights = F.dropout(scores.softmax(-1), dropout, training)
    output = weights @ value
    if query_mask is not None:
        output = torch.where(query_mask[..., None], output, 0)
    return output, weights
