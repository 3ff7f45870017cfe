"""The Python source emitter shared by the Keras and PyTorch backends."""
