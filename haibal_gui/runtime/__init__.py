"""Execution of diagrams."""
