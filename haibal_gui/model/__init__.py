"""The diagram: nodes, the graph, transactions, history and structural identity."""
