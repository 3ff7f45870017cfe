"""Convert a Hugging Face config, or the directory that contains it, to a diagram."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haibal_gui.core.errors import FileError
from haibal_gui.core.text_format import format_list
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.importers.transformers.checkpoints import CheckpointIndex, find_weights_file
from haibal_gui.importers.transformers.config_scope import (
    OTHER_IMPORT_HINT,
    ConfigScope,
    format_value,
)
from haibal_gui.importers.transformers.families import list_model_types, load_family
from haibal_gui.importers.transformers.templates import TemplateExpander
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.referenced_files import build_file_record, resolve_file_link

CONFIG_NAME = "config.json"


def is_transformers_model(source: ImportSource) -> bool:
    if source.is_directory and not os.path.lexists(source.path / CONFIG_NAME):
        return False
    config = _get_config_source(source).json_data
    return isinstance(config, dict) and not config.keys().isdisjoint(
        ("model_type", "architectures")
    )


def import_transformers_model(source: ImportSource) -> Diagram:
    config_source = _get_config_source(source)
    path = config_source.path
    # A renamed config need not describe the weights in its directory.
    weights_file = find_weights_file(path.parent) if path.name == CONFIG_NAME else None
    base_directory = (resolve_file_link(source.path.parent) / source.path.name).parent
    return import_config(config_source.json_data, path, weights_file, base_directory)


def _get_config_source(source: ImportSource) -> ImportSource:
    return ImportSource(source.path / CONFIG_NAME) if source.is_directory else source


def import_config(
    config: Mapping[str, Any],
    source: object,
    weights_file: Path | None = None,
    base_directory: Path | None = None,
) -> Diagram:
    """Return the diagram for `config`, which `source` names in error messages.

    `weights_file` becomes the checkpoint, with a reference relative to `base_directory`.
    """
    model_type, model_types = config.get("model_type"), list_model_types()
    if model_type not in model_types:
        raise FileError(
            f"{source} has model_type={format_value(model_type)}, and the supported types are "
            f"{format_list(model_types, maximum=50)}. {OTHER_IMPORT_HINT}"
        )
    family = load_family(model_type)
    scope = ConfigScope(family, config, CheckpointIndex(weights_file), source)
    scope.reject_unsupported_options()
    data = TemplateExpander(family, scope).build_diagram_data()
    if weights_file:
        data["checkpoint"] = build_file_record(weights_file, base_directory) | data["checkpoint"]
    return diagram_json.from_data(data, source)


def build_family_example(model_type: str) -> Diagram:
    """Return the starting point that the gallery offers for `model_type`."""
    return import_config({"model_type": model_type, **load_family(model_type).example}, model_type)
