"""Matching of a checkpoint's arrays to a diagram's layers."""
