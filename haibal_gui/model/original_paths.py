"""The paths that layers had before folding, which seed their weights and match their arrays."""

from collections.abc import Callable, Mapping

from haibal_gui.core.node_paths import NodePath, parse_node_path, path_to_json
from haibal_gui.model.nodes import DiagramMetadata, replace

ORIGINAL_PATHS_KEY = "original_paths"


def read_original_paths(metadata: DiagramMetadata) -> dict[NodePath, NodePath]:
    """Return the original path of each layer that has one. Malformed entries are ignored."""
    entries = metadata.extra.get(ORIGINAL_PATHS_KEY)
    return {
        path: original_path
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
        and (path := parse_node_path(entry.get("layer")))
        and (original_path := parse_node_path(entry.get("original")))
    }


def write_original_paths(
    metadata: DiagramMetadata, paths: Mapping[NodePath, NodePath], *, keep_unchanged: bool = False
) -> DiagramMetadata:
    """Return `metadata` with `paths`. Only `keep_unchanged` keeps a path that maps to itself."""
    entries = [
        {"layer": path_to_json(path), "original": path_to_json(original_path)}
        for path, original_path in paths.items()
        if keep_unchanged or path != original_path
    ]
    extra = {**metadata.extra, ORIGINAL_PATHS_KEY: entries}
    if not entries:
        del extra[ORIGINAL_PATHS_KEY]
    return replace(metadata, extra=extra)


def map_original_paths(
    metadata: DiagramMetadata, change: Callable[[NodePath], NodePath]
) -> DiagramMetadata:
    """Return `metadata` with `change` applied to the current path of each recorded layer."""
    paths = read_original_paths(metadata)
    changed = {change(path): original_path for path, original_path in paths.items()}
    if changed == paths:
        return metadata
    return write_original_paths(metadata, changed, keep_unchanged=True)
