"""Recurrent layers step by step, for masks and options that PyTorch's own lack."""

import torch
import torch.nn.functional as F

from pytorch_basics import pad_same


def scan(step, drives, states, mask=None, backwards=False, zero_padding=False):
    """Return all outputs, then the final states. A masked step keeps the states."""
    outputs = []
    steps = range(drives.shape[1])
    for t in reversed(steps) if backwards else steps:
        new = step(drives[:, t], *states)
        output = new[0]
        if mask is not None:
            valid = mask[:, t].view(-1, *[1] * (output.dim() - 1))
            new = [torch.where(valid, a, b) for a, b in zip(new, states, strict=True)]
            output = torch.where(valid, output, 0) if zero_padding else new[0]
        outputs.append(output)
        states = new
    return torch.stack(outputs, dim=1), *states


def cell_parts(rnn, x, suffix):
    """Return the input projections, the recurrent projection and a zero state."""
    names = "weight_ih", "bias_ih", "weight_hh", "bias_hh"
    w_ih, b_ih, w_hh, b_hh = (getattr(rnn, f"{n}_l0{suffix}", None) for n in names)
    zeros = x.new_zeros(len(x), w_hh.shape[1])
    return F.linear(x, w_ih, b_ih), lambda h: F.linear(h, w_hh, b_hh), zeros


def run_rnn(rnn, x, states=None, *, suffix="", activation=torch.tanh, **loop):
    """An nn.RNN step by step."""
    drives, recur, zeros = cell_parts(rnn, x, suffix)

    def step(drive, h):
        return [activation(drive + recur(h))]

    return scan(step, drives, states or [zeros], **loop)


def run_gru(
    gru, x, states=None, *, suffix="", activation=torch.tanh, gate=torch.sigmoid, **loop
):
    """An nn.GRU step by step."""
    drives, recur, zeros = cell_parts(gru, x, suffix)

    def step(drive, h):
        x_parts, h_parts = drive.chunk(3, -1), recur(h).chunk(3, -1)
        reset, update = gate(x_parts[0] + h_parts[0]), gate(x_parts[1] + h_parts[1])
        return [update * h + (1 - update) * activation(x_parts[2] + reset * h_parts[2])]

    return scan(step, drives, states or [zeros], **loop)


def run_early_reset_gru(
    gru, x, states=None, *, prefix="", activation=torch.tanh, gate=torch.sigmoid, **loop
):
    """A GRU that resets the state before the recurrent product, in Keras's layout."""
    drives = x @ gru[f"{prefix}kernel"] + gru.get(f"{prefix}bias", 0)
    recurrent = gru[f"{prefix}recurrent_kernel"].chunk(3, -1)

    def step(drive, h):
        x_parts = drive.chunk(3, -1)
        update, reset = (gate(x_parts[n] + h @ recurrent[n]) for n in (0, 1))
        candidate = activation(x_parts[2] + (reset * h) @ recurrent[2])
        return [update * h + (1 - update) * candidate]

    zeros = x.new_zeros(len(x), len(recurrent[0]))
    return scan(step, drives, states or [zeros], **loop)


def lstm_step(recur, activation=torch.tanh, gate=torch.sigmoid, dim=-1):
    def step(drive, h, c):
        i, f, g, o = (drive + recur(h)).chunk(4, dim)
        c = gate(f) * c + gate(i) * activation(g)
        return gate(o) * activation(c), c

    return step


def run_lstm(
    rnn, x, states=None, *, suffix="", activation=torch.tanh, gate=torch.sigmoid, **loop
):
    """An nn.LSTM step by step."""
    drives, recur, zeros = cell_parts(rnn, x, suffix)
    step = lstm_step(recur, activation, gate)
    return scan(step, drives, states or [zeros, zeros], **loop)


def run_conv_lstm(
    weights,
    x,
    states=None,
    *,
    stride,
    padding,
    dilation,
    channels_first=False,
    prefix="",
    activation=torch.tanh,
    gate=torch.sigmoid,
    **loop,
):
    """An LSTM whose products are convolutions, in Keras's layout."""
    rank = x.dim() - 3
    dim = -rank - 1 if channels_first else -1

    def convolve(images, name, bias, stride, padding, dilation):
        kernel = weights[prefix + name].movedim((-1, -2), (0, 1))
        images = images.movedim(dim, 1)
        if padding == "same":
            pairs = zip(kernel.shape[2:], dilation, strict=True)
            images = pad_same(images, [d * (k - 1) + 1 for k, d in pairs], stride)
            padding = 0
        function = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
        return function(images, kernel, bias, stride, padding, dilation).movedim(1, dim)

    def recur(h):
        return convolve(h, "recurrent_kernel", None, [1] * rank, "same", [1] * rank)

    bias = weights.get(f"{prefix}bias")
    drives = convolve(x.flatten(0, 1), "kernel", bias, stride, padding, dilation)
    drives = drives.unflatten(0, x.shape[:2])
    zeros = torch.zeros_like(drives[:, 0].chunk(4, dim)[0])
    step = lstm_step(recur, activation, gate, dim)
    return scan(step, drives, states or [zeros, zeros], **loop)
