"""Error messages that name the format of a file or directory that no importer accepts."""

import os
import re
from pathlib import Path

from haibal_gui.core.errors import FileError
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.arrays import pickles
from haibal_gui.serialization.arrays.signatures import is_npy, is_safetensors

CHECKPOINT_HINT = "Open or draw the model first, and then load this file as its checkpoint."
_SAVED_MODEL = (
    "a TensorFlow SavedModel, which holds a compiled graph and not layers. Load it with "
    'tf_keras.models.load_model, call model.save("model.h5"), and open that file.'
)


def diagnose_unsupported_file(source: ImportSource) -> FileError | None:
    """Return the error for `source`, or None if its format is not recognized."""
    path, header = source.path, source.header
    if source.is_directory:
        return _build_directory_error(path)
    if source.is_json:
        return FileError(
            f'{path} is not a diagram: it lacks "format": "{diagram_json.FORMAT}". Nor is it what '
            'Keras\'s model.to_json() gives, which has "class_name". Choose another file.'
        )
    if is_safetensors(header) or is_npy(header):
        return build_arrays_only_error(path)
    if pickles.is_torch(header):
        return build_pytorch_error(path)
    description = _describe_format(path, header)
    return FileError(f"{path} is {description}") if description else None


def build_arrays_only_error(path: Path) -> FileError:
    return FileError(f"{path} holds only arrays, not a model. {CHECKPOINT_HINT}")


def build_pytorch_error(path: Path) -> FileError:
    if path.suffix.lower() == ".pt2":
        return FileError(
            f"{path} is a PyTorch export archive, and loading it can run code. If you trust it, "
            "use haibal import, or File › Import PyTorch Model."
        )
    return FileError(
        f"{path} is a PyTorch file, which does not describe its layers. {CHECKPOINT_HINT}"
    )


def _describe_format(path: Path, header: bytes) -> str | None:
    extension = path.suffix.lower()
    if pickles.is_pickle(header):
        return (
            "a pickle, which could run code, so it is not opened. If it holds a Keras model that "
            'you trust, load it in Python, call model.save("model.keras"), and open that file.'
        )
    if path.name in ("saved_model.pb", "keras_metadata.pb"):
        return f"part of {_SAVED_MODEL}"
    if header[4:8] == b"TFL3":
        return "a TensorFlow Lite model. Open the Keras file that it was converted from."
    if header.startswith(b"version https://git-lfs"):
        return "only a Git LFS pointer. Fetch the file with: git lfs pull"
    if re.search(rb"^class_name: ", header, re.MULTILINE):
        return "a Keras model in YAML. Load it in Keras 2.5, and open what model.to_json() gives."
    if extension in (".h5", ".hdf5", ".keras", ".onnx"):
        return f"damaged: it does not begin as a {extension} file does. Copy or download it again."
    return None


def _build_directory_error(path: Path) -> FileError:
    if any(os.path.lexists(path / name) for name in ("saved_model.pb", "saved_model.pbtxt")):
        return FileError(f"{path} is {_SAVED_MODEL}")
    if os.path.lexists(path / "config.json"):
        return FileError(
            f"{path} is a directory. If it is an unpacked Keras model, open the config.json in it, "
            "and then load model.weights.h5 as its checkpoint."
        )
    return FileError(f"{path} is a directory. Choose a diagram or a Keras model in it.")
