"""The OnnxOp layer, and shape inference for ONNX operators."""

from haibal_gui.layers.onnx_op import layer

__all__ = ["layer"]
