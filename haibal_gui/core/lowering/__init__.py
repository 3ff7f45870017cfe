"""The interfaces that layers use to emit ONNX operators and Python source."""

from typing import Any, TypeAlias

# A wrapped layer's `LayerConfig`, passed through to the backend. It is opaque here, because
# `core.layer` depends on this package.
ConfigHandle: TypeAlias = Any
