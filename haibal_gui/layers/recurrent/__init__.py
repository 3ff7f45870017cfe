"""Recurrent layers and the wrappers that run a layer along time."""

from haibal_gui.layers.recurrent import cells, convolutional, wrappers

__all__ = ["cells", "convolutional", "wrappers"]
