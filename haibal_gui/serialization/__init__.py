"""Conversion between bytes and diagrams or arrays."""
