"""Inference with ONNX Runtime: inputs, sessions, outputs and comparison."""
