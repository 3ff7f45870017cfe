"""Benchmarks, not tests: run `python -m tests.benchmarks --help`."""
