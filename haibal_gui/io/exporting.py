"""Run the exporter that an export request selects, after validating its options."""

from pathlib import Path
from pkgutil import resolve_name

from haibal_gui.backends.exports import DEFAULT_LAYOUT, ExportRequest
from haibal_gui.core.errors import EditError, FileError
from haibal_gui.core.text_format import format_list
from haibal_gui.io import registry
from haibal_gui.io.registry import Exporter, ExportOption
from haibal_gui.serialization.referenced_files import check_overwrite_allowed


def find_exporter(path: Path, to: str | None = None) -> Exporter | None:
    """Return the exporter named `to`, or else the one with the longest extension of `path`."""
    if to:
        return next((e for e in registry.EXPORTERS if e.is_selected_by_name and e.name == to), None)
    matches = [
        exporter
        for exporter in registry.EXPORTERS
        if not exporter.is_selected_by_name and path.name.lower().endswith(exporter.extension)
    ]
    return max(matches, key=lambda exporter: len(exporter.extension), default=None)


def require_exporter(path: Path, to: str | None) -> Exporter:
    """Return the result of `find_exporter`, or raise FileError listing the formats."""
    if exporter := find_exporter(path, to):
        return exporter
    raise _build_selection_error(path, to)


def run_export(request: ExportRequest) -> list[str]:
    """Write `request.path` and return notes for the user. The caller starts Qt if required."""
    exporter = require_exporter(request.path, request.to)
    _validate_options(request, exporter)
    check_overwrite_allowed(request.analysis.diagram, request.path, input_paths=[request.weights])
    notes: list[str] = resolve_name(exporter.function)(request)
    return notes


def _build_selection_error(path: Path, to: str | None) -> FileError:
    names = format_list(registry.list_exporter_names(), "or")
    if to:
        return FileError(f'"{to}" is not an export format. Choose {names}.')
    suffix = path.suffix.lower()
    if candidates := [e.name for e in registry.EXPORTERS if suffix and e.extension == suffix]:
        return FileError(
            f"{path} can be code for {' or for '.join(candidates)}. "
            f"Say which, as --to {candidates[0]}."
        )
    extensions = [e.extension for e in registry.EXPORTERS if not e.is_selected_by_name]
    return FileError(
        f"The extension of {path} does not select a format. Use "
        f"{format_list(extensions, 'or', 20)}, or name the format: {names}."
    )


def _validate_options(request: ExportRequest, exporter: Exporter) -> None:
    """Raise EditError for an option that is set and that `exporter` would ignore."""
    options: tuple[tuple[ExportOption, str, bool], ...] = (
        ("layer", "layer", request.layer is not None),
        ("layout", "layout", request.layout not in (DEFAULT_LAYOUT, exporter.fixed_layout)),
        ("decimal_mark", "decimal mark", request.decimal_mark != "."),
        ("weights", "weights file", request.weights is not None),
    )
    for option, label, is_set in options:
        if is_set and option not in exporter.options:
            selectors = format_list(e.selector for e in registry.list_exporters_with_option(option))
            raise EditError(f"{request.path} takes no {label}, which is for {selectors}.")
    if request.analysis.size_overrides and "sizes" not in exporter.options:
        raise EditError(f"{request.path} takes no sizes: it keeps the diagram's own.")
