"""The importer of PyTorch modules, through PyTorch's exporter and the ONNX importer."""
