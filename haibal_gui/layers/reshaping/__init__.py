"""Layers that reshape, slice, pad or resize a tensor."""

from haibal_gui.layers.reshaping import axes, padding_cropping, pixel_shuffle, resizing, slicing

__all__ = ["axes", "padding_cropping", "pixel_shuffle", "resizing", "slicing"]
