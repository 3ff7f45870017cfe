"""Attention layers."""

from haibal_gui.layers.attention import multi_head, relative_bias, single_head

__all__ = ["multi_head", "relative_bias", "single_head"]
