"""Training on PyTorch, in a child process that runs a generated script."""
