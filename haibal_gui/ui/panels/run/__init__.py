"""The Run panel: inputs, probes, results and comparisons."""
