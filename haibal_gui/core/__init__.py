"""Foundations with no dependency on diagrams: sizes, the layer API and lowering."""
