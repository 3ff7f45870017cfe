"""Symbolic sizes: algebra, parsing, conditions and provenance tracing."""
