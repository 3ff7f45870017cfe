"""Normalization layers."""

from haibal_gui.layers.normalization import non_trainable, trainable

__all__ = ["non_trainable", "trainable"]
