"""The differences between two models: nodes, shapes, costs and weights."""
