"""Name the results of a run, and write them to an array file."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from haibal_gui.core.node_paths import format_path
from haibal_gui.runtime.inference.runner import Probe, Run
from haibal_gui.serialization.arrays import write_arrays


def format_probe_name(probe: Probe) -> str:
    """Return the array key of `probe`, in the syntax that `find_probe` parses."""
    node = probe.node if isinstance(probe.node, str) else format_path(probe.node)
    return node if probe.output is None else f"{node}.{probe.output}"


def key_probes_by_name(result: Run) -> Run:
    """Return `result` with `probed` keyed by name, as the public API and files have it."""
    probed: dict[Any, Any] = {format_probe_name(probe): x for probe, x in result.probed.items()}
    return replace(result, probed=probed)


def write_run(result: Run, path: Path, probe_names: Iterable[Any] = ()) -> None:
    """Write the outputs, and then the arrays of `probe_names`. `result` is keyed by name."""
    write_arrays(path, result.outputs | {name: result.probed[name] for name in probe_names})
