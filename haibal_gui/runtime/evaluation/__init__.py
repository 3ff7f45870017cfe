"""Evaluation of a model on labelled data, through ONNX Runtime."""
