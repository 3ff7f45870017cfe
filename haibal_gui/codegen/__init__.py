"""Generation of Keras and PyTorch source code. It needs no weight values."""
