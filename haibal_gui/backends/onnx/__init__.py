"""Lowering of a diagram to an ONNX model."""
