"""Convolution layers."""

from haibal_gui.layers.convolution import depthwise, standard, transposed

__all__ = ["depthwise", "standard", "transposed"]
