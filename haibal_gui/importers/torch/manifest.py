"""The files that `exporter.py` writes, possibly in another process."""

from pathlib import Path

import msgspec

MODEL_FILE = "model.onnx"
STATE_FILE = "state.pt"


class DropoutCall(msgspec.Struct, frozen=True):
    layer_type: str
    rate: float


class Manifest(msgspec.Struct, frozen=True):
    """What the ONNX file does not say about the model. Keys are those of its state dict."""

    inputs: dict[str, dict[int, str]]  # The symbol of each dynamic axis, by input name.
    output_names: list[str]
    dropouts: list[DropoutCall]  # Indexed by the `seed` of a Dropout operator.
    tied_keys: dict[str, str]  # The first key of the same tensor, for each later key.
    trainable_keys: frozenset[str]
    key_prefix: str = ""  # Precedes each key and module path in the ONNX file.
    module_rates: dict[str, dict[str, float]] = {}  # Dropout attributes by module path.


def read_manifest(directory: Path) -> Manifest:
    return msgspec.json.decode((directory / "manifest.json").read_bytes(), type=Manifest)
