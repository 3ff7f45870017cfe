"""Exporters that lower an analyzed diagram to ONNX, source code, weights or a report."""
