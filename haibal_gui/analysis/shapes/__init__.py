"""Incremental shape inference and cost accounting."""
