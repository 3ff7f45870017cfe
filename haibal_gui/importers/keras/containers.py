"""Find the model in an .h5 or .keras file."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.importers.keras.config_parser import is_model
from haibal_gui.importers.keras.importer import import_model
from haibal_gui.importers.keras.version_semantics import KerasInfo
from haibal_gui.importers.unsupported_files import (
    CHECKPOINT_HINT,
    build_arrays_only_error,
    build_pytorch_error,
)
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.arrays.archives import open_member
from haibal_gui.serialization.arrays.array_file import (
    create_corruption_error,
    create_size_limit_error,
    translate_read_errors,
)
from haibal_gui.serialization.json_files import parse_json


def open_hdf5(path: Path) -> Diagram:
    from haibal_gui.serialization.arrays.hdf5 import read_root

    with translate_read_errors(path):
        attributes, members = read_root(path)
    if "model_config" not in attributes:
        if attributes.keys() & {"layer_names", "layer_names0"} or members & {"layers", "vars"}:
            raise FileError(
                f"{path} holds only the weights of a Keras model, not its architecture. Open a "
                "file from model.save or model.to_json, and then load this one as its checkpoint."
            )
        raise FileError(f"{path} is an HDF5 file with no Keras model in it. {CHECKPOINT_HINT}")
    data = parse_json("".join(attributes["model_config"]), f"The model_config of {path}")
    keras_info = KerasInfo(
        *("".join(attributes.get(key, ())) for key in ("keras_version", "backend"))
    )
    return _import_config(path, data, keras_info, "model_weights" in members)


def open_archive(path: Path) -> Diagram:
    with translate_read_errors(path), ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist()}
    names = {name.rpartition("/")[2] for name in members}
    if "data.pkl" in names or "archive_format" in names:
        raise build_pytorch_error(path)
    if "config.json" not in members:
        if any(name.endswith(".npy") for name in names):
            raise build_arrays_only_error(path)
        raise FileError(
            f"{path} is a zip file but not a .keras file, which has config.json at its top. "
            "Unpack it, and open the model that is in it."
        )
    metadata = (
        _read_json_member(path, members["metadata.json"]) if "metadata.json" in members else None
    )
    version = str(metadata.get("keras_version", "")) if isinstance(metadata, dict) else ""
    has_weights = any(name.startswith("model.weights.") for name in members)
    return _import_config(
        path, _read_json_member(path, members["config.json"]), KerasInfo(version), has_weights
    )


def _read_json_member(path: Path, member: ZipInfo) -> Any:
    if member.file_size > limits.MAX_JSON_BYTES:
        raise create_size_limit_error(path, member.filename, limits.MAX_JSON_BYTES)
    with translate_read_errors(path), open_member(path, member) as stream:
        content = stream.read(member.file_size)
    return parse_json(content, f"{member.filename} in {path}")


def _import_config(path: Path, data: Any, keras_info: KerasInfo, has_weights: bool) -> Diagram:
    if not is_model(data):
        raise create_corruption_error(path, "its configuration is not that of a Keras model")
    return import_model(data, path, keras_info, path if has_weights else None)
