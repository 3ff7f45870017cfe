"""Change a module for the duration of its export."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def to_cpu_float32(tensor: Any) -> Any:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _restore_entries(entries: dict[str, Any], saved: dict[str, Any]) -> None:
    entries.clear()
    entries.update(saved)


@contextmanager
def use_evaluation_mode(module: Any) -> Iterator[None]:
    """Put `module` in evaluation mode, in float32 on the CPU, and restore all its state after."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        # The fused kernel cannot be exported, and gives other values at padded positions.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        for child in module.modules():
            for entries in (vars(child), child._buffers, child._parameters):
                stack.callback(_restore_entries, entries, dict(entries))
            # A transformers model would otherwise build a key-value cache.
            if getattr(config := getattr(child, "config", None), "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False  # type: ignore[union-attr]
        for tensor in (*module.parameters(), *module.buffers()):
            stack.callback(setattr, tensor, "data", tensor.data)
            data = to_cpu_float32(tensor)
            tensor.data = data if isinstance(tensor, torch.nn.Parameter) else data.clone()
        module.eval()
        yield
