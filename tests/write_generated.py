"""Write the files that are generated from the source: `python -m tests.write_generated`."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec

from haibal_gui.editing.layer_reference import generate_layers_page
from haibal_gui.serialization.diagram_json import DiagramRecord

ROOT = Path(__file__).parents[1]


def build_shortcuts_page() -> str:
    from haibal_gui.ui.app import (
        shortcuts,  # Only this page needs Qt's system libraries.
    )

    return shortcuts.build_shortcuts_page()


def build_schema_text() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(DiagramRecord), indent=2) + "\n"


GENERATED: dict[str, Callable[[], str]] = {
    "docs/layers.md": generate_layers_page,
    "docs/shortcuts.md": build_shortcuts_page,
    "resources/diagram.schema.json": build_schema_text,
}

if __name__ == "__main__":
    for name, write in GENERATED.items():
        (ROOT / name).write_text(write(), "utf-8", newline="\n")
        print(name)
