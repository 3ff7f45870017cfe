"""Trace recurrent modules as ONNX operators. PyTorch's own tracing fixes the sequence length."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The ONNX operator, PyTorch's index of each of its gates, and its attributes.
_OPERATORS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {}),
}
_ARGUMENT_COUNT = 9


class RecurrentOperatorMode(TorchFunctionMode):  # type: ignore[misc]
    """Replaces the calls of nn.LSTM, nn.GRU and nn.RNN, except packed and projected ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _OPERATORS and len(args) == _ARGUMENT_COUNT and isinstance(args[3], bool):
            states = list(args[1]) if name == "lstm" else [args[1]]
            if states[0].shape[-1] == states[-1].shape[-1]:
                return _emit_levels(name, args[0], states, *args[2:])
        return func(*args, **(kwargs or {}))


def _stack_directions(tensors: list[Any], gate_order: tuple[int, ...]) -> Any:
    size = tensors[0].shape[0] // len(gate_order)
    reordered = (torch.cat([x[i * size : (i + 1) * size] for i in gate_order]) for x in tensors)
    return torch.cat([x.unsqueeze(0) for x in reordered])


def _emit_levels(
    name: str,
    x: Any,
    states: list[Any],
    weights: list[Any],
    has_biases: bool,
    level_count: int,
    dropout_rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Any, ...]:
    op_type, gate_order, attributes = _OPERATORS[name]
    direction_count, units = 1 + is_bidirectional, int(states[0].shape[-1])
    direction = "bidirectional" if is_bidirectional else "forward"
    attributes = attributes | {"hidden_size": units, "direction": direction}
    if name == "rnn_relu":
        attributes["activations"] = ["Relu"] * direction_count
    weight_count, final_states = 4 if has_biases else 2, []
    x = x.transpose(0, 1) if is_batch_first else x
    for level in range(level_count):
        if level and dropout_rate:  # Batch first, as the diagram's recurrent layers are.
            x = torch.dropout(x.transpose(0, 1), dropout_rate, is_training).transpose(0, 1)
        start, stop = level * direction_count, (level + 1) * direction_count
        level_weights = weights[start * weight_count : stop * weight_count]
        kernel, recurrent_kernel, *biases = (
            _stack_directions(level_weights[index::weight_count], gate_order)
            for index in range(weight_count)
        )
        bias = torch.cat(biases, 1) if biases else None
        length, batch_size = x.shape[:2]
        state_shape = [direction_count, batch_size, units]
        y, *level_states = torch.onnx.ops.symbolic_multi_out(
            op_type,
            [x, kernel, recurrent_kernel, bias, None, *[state[start:stop] for state in states]],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[[length, *state_shape], *[state_shape] * len(states)],
        )
        x = y.transpose(1, 2).flatten(2) if is_bidirectional else y.squeeze(1)
        final_states.append(level_states)
    x = x.transpose(0, 1) if is_batch_first else x
    return x, *map(torch.cat, zip(*final_states, strict=True))
