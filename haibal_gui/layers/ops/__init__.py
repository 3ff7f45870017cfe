"""General tensor operators."""

from haibal_gui.layers.ops import (
    axes,
    contraction,
    creation,
    elementwise,
    indexing,
    masking,
    rearranging,
    reshape,
    selection,
)

__all__ = [
    "axes",
    "contraction",
    "creation",
    "elementwise",
    "indexing",
    "masking",
    "rearranging",
    "reshape",
    "selection",
]
