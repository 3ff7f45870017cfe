"""Export a script, and a side file with the weights that the diagram defines."""

from pathlib import Path
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.export_marker import MARKER_KEY, needs_marker
from haibal_gui.backends.side_files import check_not_link, write_side_arrays
from haibal_gui.codegen.scripts.generator import TARGETS, generate_script
from haibal_gui.codegen.torch.parameters import get_state_dict_mapping
from haibal_gui.core.errors import FileError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.serialization import atomic_write
from haibal_gui.serialization.referenced_files import check_overwrite_allowed

# Generated PyTorch code omits renorm, and its strict loading rejects other keys.
_RENORM_WEIGHTS = {"moving_stddev", "renorm_mean", "renorm_stddev"}
SIDE_FILE_NOTE = "The script reads its weights from"


def write_code(
    analysis: Analysis,
    path: Path,
    target: str,
    checkpoint: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write the script to `path`, and return notes for the user. The write is atomic."""
    if path.suffix.lower() != ".py":
        raise FileError(f"{path} is not a Python file name. Use the extension .py.")
    script = generate_script(analysis, target, checkpoint=checkpoint is not None)
    notes = script.notes
    if path.stem in ("keras", "torch", "numpy", "safetensors", "math", "pathlib"):
        notes = [*notes, f"Python would import {path.name} in place of {path.stem}. Rename it."]
    with atomic_write.replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(script.text.encode())
        if script.loads_weights:
            weights_path = path.with_suffix(TARGETS[target].weights_extension)
            check_not_link(path, weights_path)
            keys = script.get_weight_keys()
            notes = notes + _write_weights(
                analysis, weights_path, target, keys, checkpoint, progress
            )
    return notes


def _write_weights(
    analysis: Analysis,
    path: Path,
    target: str,
    keys: dict[NodePath, str],
    checkpoint: Path | None,
    progress: ProgressCallback,
) -> list[str]:
    import numpy as np

    from haibal_gui.weights.store import WeightStore

    store = WeightStore(analysis, checkpoint)
    arrays: dict[str, Any] = {}
    check_overwrite_allowed(analysis.diagram, path, input_paths=[checkpoint])
    for completed_count, (layer, prefix) in enumerate(keys.items()):
        progress(completed_count / len(keys), "Writing weights")
        resolved_node = analysis.locate(layer)
        assert resolved_node is not None
        tie = resolved_node.graph_analysis.weight_tying.ties.get(resolved_node.node.name)
        owned_names = [
            w.name
            for w in resolved_node.result.weights
            if not tie or w.name not in tie.tied_weights
        ]
        defined = {name for name in owned_names if store.is_defined(layer, name)}
        if target == "keras":
            numbered = ((index, name) for index, name in enumerate(owned_names) if name in defined)
            arrays |= {
                f"{prefix}{index}": store.read_weight(layer, name) for index, name in numbered
            }
        elif defined := defined - _RENORM_WEIGHTS:
            slots = get_state_dict_mapping(
                resolved_node.result, store.feature_orders.get_order(layer)
            ).arrays.values()
            defined_slots = (slot for slot in slots if not defined.isdisjoint(slot.weights))
            arrays |= {prefix + slot.name: store.read_slot(layer, slot) for slot in defined_slots}
    if target == "pytorch" and needs_marker(store.feature_orders):
        arrays[MARKER_KEY] = np.ones(1, np.float32)
    write_side_arrays(path, arrays)
    return [
        f"{SIDE_FILE_NOTE} {path.name}. Keep the two together.",
        *store.collect_notes(),
    ]
