"""Generation of PyTorch `nn.Module` code."""
