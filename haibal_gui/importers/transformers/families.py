"""The family files, `resources/families/MODEL_TYPE.json`. docs/hugging-face.md describes them."""

from functools import cache
from typing import Any

import msgspec

from haibal_gui.core.resources import RESOURCES

FAMILY_DIRECTORY = RESOURCES / "families"


class Family(msgspec.Struct, forbid_unknown_fields=True):
    """The diagram template of one `model_type`, and its mapping from the config."""

    title: str
    description: str
    architectures: dict[str, str]  # The head of each transformers class. The base model is first.
    example: dict[str, Any]  # The config that the gallery opens.
    config: dict[str, Any]  # The default of each key that is read.
    values: dict[str, Any]  # Named templates, which expressions can refer to.
    unsupported: dict[str, str | None]  # The condition under which each config key is rejected.
    variables: dict[str, Any]
    subnets: dict[str, dict[str, Any]]
    nodes: list[dict[str, Any]]
    fragments: dict[str, list[dict[str, Any]]] = {}  # Node lists for `include`.
    aliases: dict[str, str] = {}  # Other spellings of config keys, which take precedence.


def list_model_types() -> list[str]:
    return sorted(path.stem for path in FAMILY_DIRECTORY.glob("*.json"))


@cache
def load_family(model_type: str) -> Family:
    """Return the family of `model_type`, which must be in `list_model_types()`."""
    return msgspec.convert(_read_family_file(model_type), Family)


def _read_family_file(name: str) -> dict[str, Any]:
    """Return the file `name`, merged member by member into the files that it `extends`."""
    data = msgspec.json.decode((FAMILY_DIRECTORY / f"{name}.json").read_bytes())
    merged: dict[str, Any] = {}
    for part in [*map(_read_family_file, data.pop("extends", ())), data]:
        for key, section in part.items():
            merged[key] = merged.get(key, {}) | section if isinstance(section, dict) else section
    return merged
