"""A diagram's file references: in its checkpoint, Define Weights nodes and weight sources."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from haibal_gui.core.diagnostics import Diagnostic, SetFingerprint
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.nodes import replace

TRAINING_KEY = "training"  # The top-level key of the training settings, whose `data` is a file.
FileEntry = dict[str, Any]  # It has `file`, and perhaps the `fingerprint` that the file had.
# A file's fingerprint as it is now, or None if it cannot be read.
Fingerprinter = Callable[[Diagram, str], str | None]


def _is_file_entry(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("file"), str) and bool(value["file"])


def iter_file_entries(params: Mapping[str, Any]) -> Iterator[FileEntry]:
    """Yield the entries of a Define Weights node's `params` that reference a file."""
    return filter(_is_file_entry, (dict(params), *params["weights"].values()))


def map_file_entries(diagram: Diagram, change: Callable[[FileEntry], FileEntry]) -> Diagram:
    """Return a copy of `diagram` with `change` applied to each entry that references a file."""

    def transform_entry(entry: Any) -> Any:
        return change(entry) if _is_file_entry(entry) else entry

    copy = diagram.create_snapshot()
    copy.metadata = replace(copy.metadata, checkpoint=transform_entry(copy.metadata.checkpoint))
    for graph_id, node in copy.iter_all_nodes():
        if node.type == "DefineWeights":
            params = transform_entry(node.params)
            if isinstance(weights := params.get("weights"), dict):
                params = {**params, "weights": {k: transform_entry(v) for k, v in weights.items()}}
            copy.get_graph(graph_id).put_node(node.name, replace(node, params=params))
    return copy


def update_reference(transaction: Transaction, reference: str, changes: FileEntry) -> None:
    """Apply `changes` to every entry for `reference`, and drop its old fingerprint."""

    def update_entry(entry: FileEntry) -> FileEntry:
        if entry["file"] != reference:
            return entry
        return {key: value for key, value in entry.items() if key != "fingerprint"} | changes

    moved = map_file_entries(transaction.diagram, update_entry)
    transaction.set_metadata(moved.metadata)
    for graph_id, node in moved.iter_all_nodes():
        if node != transaction.diagram.get_graph(graph_id).nodes[node.name]:
            transaction.for_graph(graph_id).put_node(node)


def update_fingerprints(transaction: Transaction, read_fingerprint: Fingerprinter) -> list[str]:
    """Save the current fingerprint of each file that has changed. Return their references."""
    fingerprints = {}

    def record_change(entry: FileEntry) -> FileEntry:
        if check_fingerprint(transaction.diagram, entry, read_fingerprint):
            fingerprints[entry["file"]] = read_fingerprint(transaction.diagram, entry["file"])
        return entry

    map_file_entries(transaction.diagram, record_change)
    for reference, fingerprint in fingerprints.items():
        update_reference(transaction, reference, {"fingerprint": fingerprint})
    return list(fingerprints)


def check_fingerprint(
    diagram: Diagram, entry: FileEntry, read_fingerprint: Fingerprinter
) -> Diagnostic | None:
    """Return an error if the file's fingerprint differs from the one saved in `entry`."""
    reference, saved = entry["file"], entry.get("fingerprint")
    current = read_fingerprint(diagram, reference) if saved else None
    # A fingerprint of two fields is compared with the first two.
    if current is None or current == saved or current.startswith(f"{saved}:"):
        return None
    return Diagnostic(
        "error",
        f"{reference} has changed since it was chosen.",
        'Locate the original, or accept the change: click "Use the new values" in the editor, run '
        "`haibal accept-weights DIAGRAM`, or call diagram.accept_weights() in Python.",
        quick_fixes=(SetFingerprint("Use the new values", reference, current),),
        file=reference,
    )
