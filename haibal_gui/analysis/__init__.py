"""Results derived from a diagram. No module in this package modifies the diagram."""
