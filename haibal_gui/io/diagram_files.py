"""Read, save and analyze diagram files and snippets."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haibal_gui.core.errors import EditError
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.core.text_format import format_suggestion
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization import atomic_write, diagram_json, png_snippets
from haibal_gui.serialization.json_files import parse_json, read_bytes
from haibal_gui.serialization.referenced_files import (
    check_overwrite_allowed,
    find_base_directory,
    rebase_references,
    resolve_file_link,
)

if TYPE_CHECKING:
    from haibal_gui.backends.exports import ExportRequest


def read_diagram_file(path: Path) -> Diagram:
    """Read a diagram file. `io.importing.load_diagram` reads every importable format."""
    diagram = import_diagram(ImportSource(path))
    set_source_path(diagram, path, has_saved_references=True)
    return diagram


def set_source_path(diagram: Diagram, path: Path, has_saved_references: bool) -> None:
    """Record that `diagram` was read from `path`, and the base directory of its references."""
    diagram.source = resolve_file_link(path.parent) / path.name
    # An imported model references its own file, by the name that it was opened with.
    diagram.directory = (
        find_base_directory(diagram, path) if has_saved_references else diagram.source.parent
    )


def is_diagram(source: ImportSource) -> bool:
    return diagram_json.is_diagram(source.json_data)


def import_diagram(source: ImportSource) -> Diagram:
    diagram = diagram_json.from_data(source.json_data, source.path)
    diagram.is_native = True
    return diagram


def is_snippet(source: ImportSource) -> bool:
    return source.header.startswith(png_snippets.SIGNATURE)


def import_snippet(source: ImportSource) -> Diagram:
    return read_snippet(read_bytes(source.path), source.path)


def read_snippet(png: bytes, source: object) -> Diagram:
    return parse_diagram(png_snippets.extract_diagram(png, source), source)


def parse_diagram(content: bytes | str, source: object) -> Diagram:
    return diagram_json.from_data(parse_json(content, source), source)


def write_diagram_file(diagram: Diagram, path: Path) -> None:
    """Write `diagram`, with its references relative to `path`. Only a diagram file is replaced."""
    from haibal_gui.weights.temporary_files import persist_unsaved_arrays

    check_overwrite_allowed(diagram, path, is_saving=diagram.is_native)
    real_path = resolve_file_link(path)
    relocated = persist_unsaved_arrays(rebase_references(diagram, real_path.parent), real_path)
    atomic_write.write_bytes(path, diagram_json.to_text(relocated).encode())


def export_diagram(request: "ExportRequest") -> list[str]:
    """Save the diagram of `request`, after positioning the nodes that have no position."""
    from haibal_gui.editing.placement import place_unpositioned_nodes

    place_unpositioned_nodes(request.analysis)
    write_diagram_file(request.analysis.diagram, request.path)
    return []


def validate_size_overrides(diagram: Diagram, size_overrides: Mapping[str, Any]) -> None:
    """Raise EditError for an override of a name that the diagram never uses."""
    if not size_overrides:
        return
    metadata = diagram.metadata
    used_names = {"batch", *metadata.variables} | collect_identifiers(metadata.variables)
    used_names |= collect_identifiers([subnet.params for subnet in metadata.subnets.values()])
    used_names |= collect_identifiers([node.params for _, node in diagram.iter_all_nodes()])
    for name in size_overrides:
        if name not in used_names:
            raise EditError(
                f'The diagram has no name "{name}".{format_suggestion(name, used_names)}'
            )
