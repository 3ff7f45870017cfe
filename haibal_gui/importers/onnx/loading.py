"""The detector and the import function that the registry references for ONNX models."""

from haibal_gui.importers.import_source import ImportSource
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.arrays.signatures import is_onnx


def is_onnx_model(source: ImportSource) -> bool:
    # A TensorFlow SavedModel starts with the same fields.
    return is_onnx(source.header) and source.path.name != "saved_model.pb"


def import_onnx_model(source: ImportSource) -> Diagram:
    from haibal_gui.importers.onnx.importer import import_model  # Loads numpy and onnx.

    return import_model(source.path).diagram
