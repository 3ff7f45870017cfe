"""Layers that merge several tensors into one."""

from haibal_gui.layers.merging import elementwise, per_axis
from haibal_gui.layers.merging.base import MergeBase

__all__ = ["MergeBase", "elementwise", "per_axis"]
