"""Arrays assigned from Python, stored in a temporary directory until the diagram is saved."""

import shutil
from collections.abc import Mapping
from functools import cache
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import atomic_write
from haibal_gui.serialization.diagram_json import DIAGRAM_EXTENSION
from haibal_gui.serialization.referenced_files import build_reference, map_references

_PREFIX = "haibal-unsaved-"


@cache
def _get_root_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)


def create_temporary_directory() -> Path:
    """Create a directory for unsaved arrays, which is deleted when the process exits."""
    return Path(mkdtemp(prefix=_PREFIX, dir=_get_root_directory().name))


def get_journal_directory(journal_path: Path) -> Path:
    """Return the directory of a recovery journal's arrays. They still count as unsaved there."""
    return journal_path.with_name(_PREFIX + journal_path.name.removesuffix(DIAGRAM_EXTENSION))


def store_unsaved_arrays(arrays: Mapping[str, Any]) -> str:
    """Write `arrays` to a temporary file named by its content hash, and return its reference."""
    from haibal_gui.serialization.arrays import write_arrays

    path = create_temporary_directory() / "arrays.safetensors"
    write_arrays(path, arrays)
    return build_reference(name_by_content(path), None)


def name_by_content(path: Path) -> Path:
    """Rename `path` after its content hash, so that it is unique once it is saved."""
    with path.open("rb") as stream:
        digest = file_digest(stream, "sha256").hexdigest()[:16]
    return path.rename(path.with_stem(digest))


def persist_unsaved_arrays(diagram: Diagram, path: Path) -> Diagram:
    """Copy unsaved arrays to `NAME.weights/` beside `path`, and return the updated diagram."""
    name = (
        path.name[: -len(DIAGRAM_EXTENSION)]
        if path.name.lower().endswith(DIAGRAM_EXTENSION)
        else path.stem
    )
    return copy_unsaved_arrays(diagram, path.absolute().with_name(f"{name}.weights"))


def copy_unsaved_arrays(diagram: Diagram, directory: Path) -> Diagram:
    """Copy unsaved arrays to `directory`, and return a diagram that references the copies."""

    def copy_file(reference: str) -> str:
        source = diagram.resolve_path(reference)
        target = directory / source.name
        if not source.parent.name.startswith(_PREFIX):
            return reference
        if not target.exists():
            if not source.is_file():
                return reference
            with atomic_write.replace_atomically(target) as temporary_path:
                directory.mkdir(exist_ok=True)
                shutil.copyfile(source, temporary_path)
        return build_reference(target, diagram.directory)

    return map_references(diagram, copy_file)
