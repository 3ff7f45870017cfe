"""Export weights, in any layout, as .safetensors, .npz or a directory of LabVIEW tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from haibal_gui.analysis.porting.export_marker import MARKER_KEY, needs_marker
from haibal_gui.analysis.weights.tying import iter_owned_weights, normalize_path
from haibal_gui.backends.exports import SOURCE_LAYOUT, ExportRequest
from haibal_gui.backends.side_files import build_overwrite_error
from haibal_gui.backends.source_weights import collect_source_arrays
from haibal_gui.core.errors import DiagramError, EditError, FileError
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutArray
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.model.matching_rules import get_tied_keys
from haibal_gui.serialization.arrays import get_table_paths, write_arrays, write_tables
from haibal_gui.serialization.arrays.table_files import get_table_key
from haibal_gui.serialization.arrays.writer import is_exported_table
from haibal_gui.serialization.referenced_files import check_overwrite_allowed
from haibal_gui.weights.conversion import WeightArray
from haibal_gui.weights.matching.key_names import generate_export_prefixes
from haibal_gui.weights.store import WeightStore

_MAX_LISTED_ERRORS = 3


class _ExportedArrays(Mapping[str, WeightArray]):
    """The arrays to export, by key. Each is converted on access."""

    def __init__(self, request: ExportRequest, layout: str, *, tables: bool = False) -> None:
        if layout not in LAYOUTS:
            raise EditError(
                f'"{layout}" is not a weight layout. '
                f"Choose {format_list([*LAYOUTS, SOURCE_LAYOUT], 'or')}."
            )
        request.analysis.require_no_errors("export the weights")
        self.store = WeightStore(request.analysis, request.weights)
        self._slots: dict[str, tuple[NodePath, LayoutArray]] = {}
        errors = []
        for path, prefix, weights in _select_layers(request, tables):
            try:
                slots = self.store.get_mapping(path, layout).arrays.values()
            except DiagramError as error:
                errors.append(str(error))
                continue
            for slot in slots:
                if weights is None or weights.issuperset(slot.weights):
                    key = prefix + slot.name
                    if self._slots.setdefault(key, (path, slot))[0] != path:
                        raise DiagramError(f'Two arrays would be called "{key}". Rename a layer.')
        if errors:
            omitted_count = len(errors[_MAX_LISTED_ERRORS:])
            suffix = f" Nor can it hold {format_count(omitted_count, 'more layer')}." * bool(
                omitted_count
            )
            raise DiagramError(
                f"{' '.join(errors[:_MAX_LISTED_ERRORS])}{suffix} Use Keras's layout."
            )
        if not self._slots:
            subject = format_path(request.layer) if request.layer else "The diagram"
            raise DiagramError(f"{subject} has no weights to export.")

    def __getitem__(self, key: str) -> WeightArray:
        return self.store.read_slot(*self._slots[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


def _select_layers(
    request: ExportRequest, tables: bool
) -> list[tuple[NodePath, str, set[str] | None]]:
    """Return the path, key prefix and owned weights of each layer. A single layer has no prefix."""
    top = request.analysis.top
    selected_path = normalize_path(top, request.layer or ())
    resolved_node = top.locate(selected_path)
    if resolved_node and not resolved_node.result.subnet_analyses:
        return [(selected_path, "", None)]
    owned: dict[NodePath, set[str]] = {}
    for path, _, weight in iter_owned_weights(top):
        owned.setdefault(path, set()).add(weight.name)
    prefixes = generate_export_prefixes(owned, tables=tables)
    selected_layers = [path for path in owned if path[: len(selected_path)] == selected_path]
    if selected_path and not selected_layers and not resolved_node:
        names = format_list(map(format_path, owned), "or") or "one with weights"
        raise EditError(f'There is no layer "{format_path(selected_path)}". Choose {names}.')
    return [(path, prefixes[path], owned[path]) for path in selected_layers]


def _write_source_weights(request: ExportRequest) -> list[str]:
    if request.layer is not None:
        raise EditError(f'The layout "{SOURCE_LAYOUT}" has every layer. Select no layer.')
    request.analysis.require_no_errors("export the weights")
    store = WeightStore(request.analysis, request.weights)
    arrays = collect_source_arrays(request.analysis, store, request.weights, request.progress)
    write_arrays(request.path, arrays)
    return store.collect_notes()


def write_weights(request: ExportRequest) -> list[str]:
    if request.layout == SOURCE_LAYOUT:
        return _write_source_weights(request)
    is_imported_module = get_tied_keys(request.analysis.diagram.metadata.checkpoint) is not None
    if request.layout == "pytorch" and is_imported_module and request.layer is None:
        try:
            return _write_source_weights(request)
        except DiagramError:
            note = (
                "The layers no longer fit the imported module, so the keys are the layers' names."
            )
            return [note, *_write_layer_weights(request)]
    return _write_layer_weights(request)


def _write_layer_weights(request: ExportRequest) -> list[str]:
    arrays = _ExportedArrays(request, request.layout)
    converted = {}
    for completed_count, key in enumerate(arrays):
        request.progress(completed_count / len(arrays), f"Converting {key}")
        converted[key] = arrays[key]
    is_marked = request.layout == "pytorch" and needs_marker(arrays.store.feature_orders)
    write_arrays(request.path, converted, metadata={MARKER_KEY: "true"} if is_marked else None)
    return arrays.store.collect_notes()


def write_labview(request: ExportRequest) -> list[str]:
    arrays = _ExportedArrays(request, "haibal", tables=True)
    paths = set(get_table_paths(request.path, arrays, numbered=True).values())
    existing: set[Path] = set()
    with suppress(OSError):  # write_tables reports an unusable directory.
        existing = set(request.path.glob("*.txt")) | set(filter(Path.exists, paths))
    other_tables = existing - paths
    # The same weights under other numbers, from an earlier export, are replaced like the rest.
    keys = set(map(get_table_key, paths))
    replaced = {path for path in other_tables if get_table_key(path) in keys}
    check_overwrite_allowed(
        request.analysis.diagram, *paths, *replaced, input_paths=[request.weights]
    )
    for path in sorted((existing & paths) | replaced):
        request.progress(0, f"Checking {path.name}")
        if not is_exported_table(path):
            raise build_overwrite_error(path)
    write_tables(request.path, arrays, request.decimal_mark, request.progress, numbered=True)
    for path in replaced:
        try:
            path.unlink()
        except OSError as error:
            raise FileError(
                f"{path} could not be replaced: {error.strerror}. Delete it."
            ) from error
    other_tables -= replaced
    notes = arrays.store.collect_notes()
    if other_tables:
        notes.append(f"{request.path} also holds {format_count(len(other_tables), 'older table')}.")
    return notes
