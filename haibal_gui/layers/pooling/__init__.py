"""Pooling layers."""

from haibal_gui.layers.pooling import adaptive_pooling, global_pooling, windowed_pooling

__all__ = ["adaptive_pooling", "global_pooling", "windowed_pooling"]
