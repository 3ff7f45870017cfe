"""Bundled subnets and examples, and the user data directory with its saved snippets."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from PySide6.QtCore import QStandardPaths

from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing.layer_search import PaletteEntry
from haibal_gui.importers.transformers.families import list_model_types
from haibal_gui.importers.transformers.importer import build_family_example
from haibal_gui.io import diagram_files
from haibal_gui.layers import CATEGORIES, LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import get_layer_class
from haibal_gui.serialization import atomic_write

# Ordered by size. The last one contains deliberate errors.
EXAMPLES = (
    "attention",
    "mnist",
    "forecaster",
    "unet",
    "resnet18",
    "minilm",
    "vit",
    "gpt",
    "broken",
)
_FAMILY_PREFIX = "families/"


def get_data_path(name: str) -> Path:
    """Return the path of `name` in the user data directory (`HAIBAL_DATA` if it is set)."""
    base = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.GenericDataLocation)
    return Path(os.environ.get("HAIBAL_DATA") or Path(base) / "haibal-gui") / name


def list_family_examples() -> list[str]:
    """Return the name, for `load_example`, of each Hugging Face model family."""
    return [_FAMILY_PREFIX + model_type for model_type in list_model_types()]


def load_example(name: str) -> Diagram:
    """Load example `name` without a source path, so that Save cannot overwrite the bundled file."""
    if name.startswith(_FAMILY_PREFIX):
        return build_family_example(name.removeprefix(_FAMILY_PREFIX))
    diagram = diagram_files.read_diagram_file(RESOURCES / "examples" / f"{name}.haibal.json")
    diagram.source, diagram.directory, diagram.is_native = None, None, False
    return diagram


def get_title(diagram: Diagram) -> str:
    return str(diagram.metadata.extra.get("title", ""))


@cache
def _load_bundled_subnets() -> list[PaletteEntry]:
    diagrams = map(
        diagram_files.read_diagram_file, sorted((RESOURCES / "subnets").glob("*.haibal.json"))
    )
    return [
        PaletteEntry(get_layer_class(d, next(iter(d.nodes.values())).type), d) for d in diagrams
    ]


def list_palette_entries(diagram: Diagram) -> list[PaletteEntry]:
    """Return the layer and subnet types that can be added to `diagram`, in palette order."""
    local_subnets = diagram.metadata.subnets
    entries = [
        PaletteEntry(layer_class)
        for name, layer_class in LAYER_REGISTRY.items()
        if name not in local_subnets
    ]
    subnets = [PaletteEntry(get_layer_class(diagram, name)) for name in local_subnets]
    subnets += [
        entry
        for entry in _load_bundled_subnets()
        if entry.layer_class.type_name not in local_subnets
    ]
    entries += sorted(subnets, key=lambda entry: entry.layer_class.title.lower())
    return sorted(entries, key=lambda entry: CATEGORIES.index(entry.layer_class.category))


def find_palette_entry(diagram: Diagram, type_name: str) -> PaletteEntry | None:
    return next(
        (
            entry
            for entry in list_palette_entries(diagram)
            if entry.layer_class.type_name == type_name
        ),
        None,
    )


def list_saved_snippets() -> list[Path]:
    return sorted(get_data_path("snippets").glob("*.png"))


def create_directory(directory: Path) -> None:
    with suppress(OSError):  # The subsequent write reports the error.
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)


def write_data_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating the parent directory if necessary."""
    create_directory(path.parent)
    atomic_write.write_bytes(path, content)
