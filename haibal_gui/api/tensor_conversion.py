"""Accept PyTorch tensors, state dicts, modules and Keras models, without importing a framework."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from haibal_gui.core.errors import EditError
from haibal_gui.importers.transformers.hub import resolve_weights_path

# A weights file, a state dict, a `torch.nn.Module` or a Keras model.
Weights = Any


def to_array_like(values: Any) -> Any:
    """Return `values`, detached and on the CPU if it is a PyTorch tensor."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    # numpy has no bfloat16, and float32 holds it exactly.
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def to_checkpoint_path(weights: Weights) -> Path | None:
    """Return the file that holds `weights`. Live weights are copied to a temporary file."""
    if weights is None or isinstance(weights, str | PathLike):
        return None if weights is None else resolve_weights_path(Path(weights))
    from haibal_gui.weights import temporary_files

    if hasattr(weights, "save_weights"):
        # Unlike a weights-only file, this has the layers' names.
        weights.save(path := temporary_files.create_temporary_directory() / "model.keras")
        return temporary_files.name_by_content(path)
    state_dict = weights.state_dict() if hasattr(weights, "state_dict") else weights
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise EditError(
            f"weights is {weights!r:.40}. Give a file, a state dict, a PyTorch module or a Keras "
            "model."
        )
    arrays = {key: to_array_like(tensor) for key, tensor in state_dict.items()}
    return Path(temporary_files.store_unsaved_arrays(arrays))
