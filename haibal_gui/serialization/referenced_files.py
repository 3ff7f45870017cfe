"""The files that a diagram reads its weights, inputs and training data from."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from haibal_gui.core.errors import FileError
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.file_references import (
    TRAINING_KEY,
    FileEntry,
    map_file_entries,
    update_reference,
)
from haibal_gui.model.nodes import replace
from haibal_gui.serialization.diagram_json import DIAGRAM_EXTENSION
from haibal_gui.serialization.fingerprints import compute_fingerprint, iter_source_files


def map_references(diagram: Diagram, change: Callable[[str], str]) -> Diagram:
    """Return a copy of `diagram` with `change` applied to every file reference."""
    copy = map_file_entries(
        diagram, lambda file_record: {**file_record, "file": change(file_record["file"])}
    )
    run_setup = copy.metadata.run_setup
    inputs = {name: replace(f, file=change(f.file)) for name, f in run_setup.inputs.items()}
    extra = copy.metadata.extra
    settings = extra.get(TRAINING_KEY)
    if isinstance(settings, dict) and isinstance(data := settings.get("data"), str) and data:
        extra = {**extra, TRAINING_KEY: settings | {"data": change(data)}}
    copy.metadata = replace(copy.metadata, run_setup=replace(run_setup, inputs=inputs), extra=extra)
    return copy


def build_file_record(file: Path, directory: Path | None) -> FileEntry:
    """Return the reference to `file` and its fingerprint, as a block or the checkpoint stores
    them.
    """
    file_record = {
        "file": build_reference(file, directory),
        "fingerprint": compute_fingerprint(file),
    }
    return {key: value for key, value in file_record.items() if value}


def relocate_reference(transaction: Transaction, reference: str, file: Path) -> None:
    """Point every use of `reference` at `file`."""
    update_reference(transaction, reference, build_file_record(file, transaction.diagram.directory))


def list_referenced_files(diagram: Diagram) -> list[Path]:
    """Return the weight files of `diagram`."""
    paths: dict[Path, None] = {}

    def record_entry(entry: FileEntry) -> FileEntry:
        paths[diagram.resolve_path(entry["file"])] = None
        return entry

    map_file_entries(diagram, record_entry)
    return list(paths)


def build_reference(file: Path, directory: Path | None) -> str:
    """Return the reference to `file`, relative to `directory` where possible."""
    # Only directory links are resolved, because `..` leads to the real parent of a linked one.
    real = Path(os.path.realpath(file.parent)) / file.name
    with suppress(ValueError):  # On Windows there is no relative path between drives.
        if directory is not None:
            return Path(os.path.relpath(real, os.path.realpath(directory))).as_posix()
    return real.as_posix()


def resolve_file_link(path: Path) -> Path:
    """Return the absolute path of the real file. References are relative to its directory."""
    try:
        return Path(os.path.realpath(path))
    except ValueError:  # Reading or writing reports the invalid name.
        return path.absolute()


def find_base_directory(diagram: Diagram, path: Path) -> Path:
    """Return the directory that the references of a diagram loaded from `path` are relative to.

    That is the real file's directory, unless `path` is a symbolic link that has more of the
    referenced files beside it, as in a Hugging Face cache or a git-annex repository.
    """
    real_directory, link_directory = resolve_file_link(path).parent, resolve_file_link(path.parent)
    if real_directory == link_directory:
        return real_directory

    def count_existing_files(directory: Path) -> int:
        candidate = diagram.create_snapshot()
        candidate.directory = directory
        return sum(_get_file_id(file) is not None for file in list_referenced_files(candidate))

    return max((real_directory, link_directory), key=count_existing_files)


def rebase_references(diagram: Diagram, directory: Path | None) -> Diagram:
    """Return `diagram` with its references made relative to `directory`."""
    if directory is not None and directory == diagram.directory:
        return diagram

    def rebase_reference(reference: str) -> str:
        return (
            reference
            if "\0" in reference
            else build_reference(diagram.resolve_path(reference), directory)
        )

    copy = map_references(diagram, rebase_reference)
    copy.directory = directory
    return copy


def _get_file_id(path: Path | None) -> tuple[int, int] | None:
    try:
        status = path and path.stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status else None


def is_same_file(one: Path, other: Path) -> bool:
    identity = _get_file_id(one)
    return identity is not None and identity == _get_file_id(other)


def _collect_file_ids(files: Iterable[Path | None]) -> set[tuple[int, int] | None]:
    """Return the (device, inode) pairs of `files` and of their shards and tables."""
    file_ids = set()
    for file in filter(None, files):
        file_ids.add(_get_file_id(file))
        with suppress(OSError, ValueError, FileError):
            file_ids.update(map(_get_file_id, iter_source_files(file)))
    return file_ids - {None}


def check_overwrite_allowed(
    diagram: Diagram, *paths: Path, input_paths: Iterable[Path | None] = (), is_saving: bool = False
) -> None:
    """Raise FileError if one of `paths` is the diagram's source, a weight file or an input file.

    Only saving the diagram may replace its source.
    """
    existing = {path: identity for path in paths if (identity := _get_file_id(path))}
    if not existing:
        return
    source = _get_file_id(diagram.source)
    weight_ids, input_ids = (
        _collect_file_ids(list_referenced_files(diagram)),
        _collect_file_ids(input_paths),
    )
    for path, identity in existing.items():
        if identity == source and not is_saving:
            raise FileError(f"{path} is the file that this diagram came from. Choose another name.")
        # A diagram may be saved in the directory that it reads tables from.
        is_diagram = identity == source or path.name.lower().endswith(DIAGRAM_EXTENSION)
        affected_ids = {identity} if is_diagram else {identity, _get_file_id(path.parent)}
        if affected_ids & weight_ids:
            raise FileError(
                f"{path} contains weights that this diagram reads. Choose another name."
            )
        if affected_ids & input_ids:
            raise FileError(f"{path} is read to compute the result. Choose another name.")
