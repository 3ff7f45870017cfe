"""Importing a live PyTorch module."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from haibal_gui.api.diagram import Diagram


def from_torch(
    module: Any,
    args: Any = (),
    input_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    output_names: Sequence[str] | None = None,
) -> Diagram:
    """Return a diagram with the layers and weights of `module`, verified against its outputs.

    The arguments are those of `torch.onnx.export`. `module` is left unchanged.
    """
    from haibal_gui.io.torch_import import import_module

    diagram, notes = import_module(
        module,
        args,
        kwargs=kwargs,
        input_names=input_names,
        output_names=output_names,
        dynamic_axes=dynamic_axes,
    )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Diagram.copy_of(diagram)
