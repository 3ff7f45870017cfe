"""User preferences: window layout, view options and recent files.

QSettings is not used because it syncs to disk on every change, which can take seconds under heavy
disk load.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from haibal_gui.importers.transformers.hub import parse_repository
from haibal_gui.ui import library

T = TypeVar("T")

_FILE_NAME = "preferences.json"
_MAX_RECENT_FILES = 10


def _read_preferences() -> dict[str, Any]:
    try:
        stored = json.loads(library.get_data_path(_FILE_NAME).read_bytes())
    except (OSError, ValueError):
        return {}
    return stored if isinstance(stored, dict) else {}


def get_value(name: str, default: T) -> T:
    """Return preference `name`, or `default` if it is missing or has a different type."""
    value = _read_preferences().get(name)
    return value if isinstance(value, type(default)) else default


def set_values(**values: object) -> None:
    """Store `values`, ignoring write errors."""
    file, text = (
        library.get_data_path(_FILE_NAME),
        json.dumps(_read_preferences() | values, indent=2),
    )
    library.create_directory(file.parent)
    with suppress(OSError):
        file.write_text(text)


def get_recent_files() -> list[Path]:
    return [Path(str(name)) for name in get_value("recent", list[object]())]


def add_recent_file(path: Path) -> None:
    paths = dict.fromkeys(
        [path if parse_repository(path) else path.absolute(), *get_recent_files()]
    )
    set_values(recent=[str(recent_path) for recent_path in paths][:_MAX_RECENT_FILES])
