"""Position encodings and feed-forward blocks of transformers."""

import torch
import torch.nn.functional as F
from torch import nn

from shared_positions import compute_position_buckets, compute_rotary_frequencies


class RotaryEmbedding(nn.Module):
    """Rotate the first `dim` features of [..., time, features] by position."""

    def __init__(self, dim, interleaved=False, **options):
        super().__init__()
        self.dim, self.interleaved = dim, interleaved
        # A list keeps its precision when the module is cast to 16 bits.
        self.frequencies, self.amplitude = compute_rotary_frequencies(dim, **options)

    def forward(self, x):
        positions = torch.arange(x.shape[-2], device=x.device)
        angles = positions[:, None] * torch.tensor(self.frequencies, device=x.device)
        cos = (angles.cos() * self.amplitude).to(x.dtype)
        sin = (angles.sin() * self.amplitude).to(x.dtype)
        pair_shape, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        a, b = x[..., : self.dim].unflatten(-1, pair_shape).unbind(axis)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
        return torch.cat([rotated.flatten(-2), x[..., self.dim :]], -1)


class RelativePositionBias(nn.Embedding):
    """T5's score bias, as [1, heads, query time, key time]."""

    def __init__(self, num_buckets, num_heads, max_distance, bidirectional=True):
        super().__init__(num_buckets, num_heads)
        self.max_distance = max_distance
        buckets = compute_position_buckets(num_buckets, max_distance, bidirectional)
        self.register_buffer("buckets", torch.tensor(buckets), persistent=False)

    def forward(self, query, key):
        rows, columns = (
            torch.arange(x.shape[1], device=x.device) for x in (query, key)
        )
        offsets = (columns - rows[:, None]).clamp(-self.max_distance, self.max_distance)
        bias = super().forward(self.buckets[offsets + self.max_distance])
        return bias.permute(2, 0, 1)[None]


class GatedMLP(nn.Module):
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, width, hidden_dim, units, activation=F.silu, bias=False):
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden_dim, bias)
        self.up_proj = nn.Linear(width, hidden_dim, bias)
        self.down_proj = nn.Linear(hidden_dim, units, bias)
        self.activation = activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class MixtureOfExperts(nn.Module):
    """Route each token to `top_k` gated MLPs, and sum their weighted outputs."""

    def __init__(
        self, width, hidden_dim, num_experts, top_k, activation=F.silu, normalize=True
    ):
        super().__init__()
        self.top_k, self.activation, self.normalize = top_k, activation, normalize
        self.gate = nn.Linear(width, num_experts, bias=False)
        gate_up = torch.randn(num_experts, 2 * hidden_dim, width) / width**0.5
        down = torch.randn(num_experts, width, hidden_dim) / hidden_dim**0.5
        self.experts = nn.ParameterDict({"gate_up_proj": gate_up, "down_proj": down})

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weights, selected = self.gate(tokens).softmax(-1).topk(self.top_k)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        y = torch.zeros_like(tokens)
        for expert, gate_up in enumerate(self.experts["gate_up_proj"]):
            rows, ranks = torch.where(selected == expert)
            gate, up = F.linear(tokens[rows], gate_up).chunk(2, -1)
            down = self.experts["down_proj"][expert]
            output = F.linear(self.activation(gate) * up, down)
            y = y.index_add(0, rows, (output * weights[rows, ranks, None]).to(y.dtype))
        return y.reshape(x.shape)
