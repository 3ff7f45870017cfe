"""Import a PyTorch model, and verify the diagram against the model's own outputs."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from haibal_gui.core.errors import DiagramError, HaibalError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.importers.torch import child, process
from haibal_gui.importers.torch.importer import import_directory
from haibal_gui.importers.torch.manifest import read_manifest
from haibal_gui.model.diagram import Diagram
from haibal_gui.runtime.inference.runner import run_inference
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights import temporary_files
from haibal_gui.weights.file_analysis import analyze_diagram

# Relative to an output's largest magnitude. Rounding in a deep float32 model stays far below it.
_TOLERANCE = 1e-3
_MIN_OUTPUT_SCALE = 1e-3

ImportResult = tuple[Diagram, list[str]]  # The diagram, and notes for the user.


def import_module(module: Any, args: Any, **options: Any) -> ImportResult:
    """Import a live `torch.nn.Module`. `options` go to `export_module`."""
    if missing := [name for name in child.REQUIRED_PACKAGES if find_spec(name) is None]:
        raise HaibalError(
            f"from_torch needs {' and '.join(missing)}. Run: {process.INSTALL_COMMAND}"
        )
    from haibal_gui.importers.torch.tracing import errors, exporter

    try:
        return _import_exported(
            partial(exporter.export_module, module=module, args=args, **options)
        )
    except errors.ExportError as error:
        raise DiagramError(str(error)) from error.__cause__


def import_source(
    source: str,
    inputs: Sequence[str] = (),
    python: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ImportResult:
    """Import `FILE.py:FUNCTION` or `FILE.pt2`, whose code runs in the environment `python`."""
    parsed = process.parse_model_source(source, inputs)
    return _import_exported(
        lambda directory: process.export_in_child_process(directory, parsed, python, progress),
        progress,
    )


def _import_exported(
    export: Callable[[Path], None], progress: ProgressCallback = ignore_progress
) -> ImportResult:
    directory = temporary_files.create_temporary_directory()
    try:
        export(directory)
        progress(0.7, "Recovering layers")
        diagram, notes = import_directory(directory)
        progress(0.9, "Comparing with PyTorch")
        verify_outputs(diagram, directory)
        return diagram, notes
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _read_tensors(path: Path) -> list[Array]:
    with np.load(path) as archive:
        return list(archive.values())


def verify_outputs(diagram: Diagram, directory: Path) -> None:
    """Raise DiagramError unless `diagram` computes the outputs recorded in `directory`."""
    analysis, input_names = analyze_diagram(diagram), read_manifest(directory).inputs
    for index, outputs_path in enumerate(sorted(directory.glob("outputs*.npz"))):
        tensors = _read_tensors(directory / f"inputs{index}.npz")
        inputs = dict(zip(input_names, tensors, strict=True))
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        prefix = f"The diagram differs from the PyTorch model for {shapes}:"
        hint = (
            "The trace depends on the example's sizes. Declare fewer dynamic axes."
            if index
            else "forward must be deterministic in evaluation mode."
        )
        try:
            outputs = run_inference(analysis, inputs).outputs
        except HaibalError as error:
            raise DiagramError(f"{prefix} {error}" + f" {hint}" * index) from error
        pairs = zip(outputs.items(), _read_tensors(outputs_path), strict=True)
        for (name, actual), expected in pairs:
            if difference := _describe_difference(actual, expected):
                raise DiagramError(f"{prefix} {name} {difference}. {hint}")


def _describe_difference(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=_MIN_OUTPUT_SCALE)
    is_close = np.isclose(actual, expected, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
    if is_close.all():
        return None
    error = np.abs(actual[~is_close] - expected[~is_close]).max()
    return f"is off by {error:.3g}, where its largest magnitude is {scale:.3g}"
