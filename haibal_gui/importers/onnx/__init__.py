"""The importer of ONNX models: operators become layers, and the rest OnnxOp nodes."""
