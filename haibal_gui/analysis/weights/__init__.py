"""Tied weights, Define Weights nodes and validation of their sources."""
