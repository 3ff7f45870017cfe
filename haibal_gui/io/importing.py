"""Load a file or directory with the importer that recognizes its content."""

from pathlib import Path
from pkgutil import resolve_name

from haibal_gui.core.errors import FileError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_list
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.importers.transformers import hub
from haibal_gui.io import diagram_files, registry
from haibal_gui.model.diagram import Diagram


def load_diagram(
    path: Path, download_weights: bool = False, progress: ProgressCallback = ignore_progress
) -> Diagram:
    """Import `path`. `download_weights` and `progress` apply to `hf://owner/name`."""
    if repository := hub.parse_repository(path):
        return hub.import_repository(repository, download_weights, progress)
    source = ImportSource(path)
    importer = select_importer(source)
    diagram: Diagram = resolve_name(importer.function)(source)
    diagram_files.set_source_path(diagram, path, importer.has_saved_references)
    return diagram


def select_importer(source: ImportSource) -> registry.Importer:
    """Return the first importer that accepts `source`, or raise FileError naming its format."""
    for importer in registry.IMPORTERS:
        if resolve_name(importer.detector)(source):
            return importer
    from haibal_gui.importers.unsupported_files import diagnose_unsupported_file

    raise diagnose_unsupported_file(source) or FileError(
        f"{source.path} is not {registry.describe_importers()}. "
        f"Choose a {format_list(registry.list_import_extensions(), 'or', 20)} file."
    )
