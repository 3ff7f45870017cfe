"""The detector and the import function that the registry references for Keras models."""

from typing import Any

from haibal_gui.importers.import_source import ImportSource
from haibal_gui.importers.keras.config_parser import is_model
from haibal_gui.importers.keras.importer import import_model
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.arrays.signatures import is_hdf5, is_npy, is_safetensors, is_zip
from haibal_gui.serialization.json_files import parse_json


def is_keras_model(source: ImportSource) -> bool:
    """True for every zip or HDF5 file: importing one reports what it holds if not a model."""
    if source.is_json:
        return is_model(_decode_json(source))
    header = source.header
    return (is_zip(header) or is_hdf5(header)) and not (is_safetensors(header) or is_npy(header))


def import_keras_model(source: ImportSource) -> Diagram:
    if source.is_json:
        return import_model(_decode_json(source), source.path)
    from haibal_gui.importers.keras.containers import open_archive, open_hdf5  # Loads numpy.

    return open_archive(source.path) if is_zip(source.header) else open_hdf5(source.path)


def _decode_json(source: ImportSource) -> Any:
    data = source.json_data
    # json.dump(model.to_json(), file) encodes the model twice.
    return parse_json(data, source.path) if isinstance(data, str) and data.startswith("{") else data
