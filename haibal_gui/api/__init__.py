"""The public Python API, which docs/python.md documents."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haibal_gui.analysis import explanations
from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.explanations import find_path
from haibal_gui.api.diagram import (
    AnyDiagram,
    Diagram,
    StrPath,
    copy_as_json,
    unwrap_diagram,
)
from haibal_gui.api.diffs import Diff, diff
from haibal_gui.api.matching import match
from haibal_gui.api.node_refs import NodeRef, normalize_node_ref
from haibal_gui.api.shapes import NodeShapes, Shapes
from haibal_gui.api.tensor_conversion import Weights, to_array_like, to_checkpoint_path
from haibal_gui.api.torch_models import from_torch
from haibal_gui.api.training import evaluate, list_runs, resume, sweep, train
from haibal_gui.api.validation import check_argument_types
from haibal_gui.backends import exports
from haibal_gui.core.errors import DiagramError, EditError, FileError, HaibalError
from haibal_gui.importers.transformers.hub import fetch_missing_weights
from haibal_gui.io import diagram_files
from haibal_gui.io.exporting import find_exporter, run_export
from haibal_gui.io.importing import load_diagram
from haibal_gui.weights.defaults import apply_defaults
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from haibal_gui.runtime.inference.comparison import Comparison
    from haibal_gui.runtime.inference.runner import Probe, Run
    from haibal_gui.ui.app.main_window import MainWindow
    from haibal_gui.weights.conversion import WeightArray

__all__ = [
    "Diagram",
    "DiagramError",
    "Diff",
    "EditError",
    "FileError",
    "HaibalError",
    "NodeShapes",
    "Shapes",
    "compare",
    "diff",
    "edit",
    "evaluate",
    "explain",
    "export",
    "from_torch",
    "list_runs",
    "load",
    "match",
    "read_weights",
    "resolve",
    "resume",
    "run",
    "save",
    "sweep",
    "train",
]

Arrays = Mapping[str, Any] | StrPath  # By name, or a file of them.


@check_argument_types
def load(path: StrPath, *, download_weights: bool = False) -> Diagram:
    """Read a diagram, or import a model in any supported format, or from `hf://owner/name`."""
    return Diagram.copy_of(load_diagram(Path(path), download_weights))


@check_argument_types
def save(diagram: AnyDiagram, path: StrPath) -> None:
    """Write a `.haibal.json` file. Arrays too large for it go into `NAME.weights/` beside it."""
    model = unwrap_diagram(diagram)
    if Path(path).suffix.lower() != ".json":
        raise FileError(f"{path} is not a diagram file name. End it with .haibal.json, or export.")
    diagram_files.write_diagram_file(model, Path(path))


@check_argument_types
def resolve(
    diagram: AnyDiagram, sizes: Mapping[str, Any] | None = None, *, defaults: str | None = None
) -> Shapes:
    """Infer every shape and problem. `sizes` overrides symbols without changing the diagram."""
    return Shapes(_analyze_diagram(diagram, sizes, None, defaults))


def _analyze_diagram(
    diagram: AnyDiagram,
    sizes: Mapping[str, Any] | None = None,
    checkpoint: Path | None = None,
    defaults: str | None = None,
) -> Analysis:
    """Analyze a snapshot of `diagram`, with `sizes` overriding its variables.

    `defaults`, or else the saved answer, is applied to the layers that get PyTorch weights.
    """
    size_overrides, model = copy_as_json(sizes or {}), unwrap_diagram(diagram)
    diagram_files.validate_size_overrides(model, size_overrides)
    analysis = analyze_diagram(model.create_snapshot(), size_overrides)
    apply_defaults(analysis, defaults, checkpoint)
    return analysis


def _analyze_with_weights(
    diagram: AnyDiagram,
    sizes: Mapping[str, Any] | None,
    checkpoint: Path | None,
    defaults: str | None,
) -> Analysis:
    """Like `_analyze_diagram`, but a model from `hf://` with no `checkpoint` gets its weights."""
    model = diagram if checkpoint else fetch_missing_weights(unwrap_diagram(diagram))
    return _analyze_diagram(model, sizes, checkpoint, defaults)


@check_argument_types
def explain(diagram: AnyDiagram, node: NodeRef, sizes: Mapping[str, Any] | None = None) -> str:
    """Describe every tensor of `node`, with each size traced back to its origin."""
    return explanations.explain_node(_analyze_diagram(diagram, sizes), normalize_node_ref(node))


@check_argument_types
def read_weights(
    diagram: AnyDiagram,
    layer: NodeRef,
    *,
    layout: str = "keras",
    weights: Weights = None,
    defaults: str | None = None,
) -> "dict[str, WeightArray]":
    """Return the float32 arrays that a run would use for `layer`, converted to `layout`."""
    from haibal_gui.api.weights import read_layer_weights

    checkpoint = to_checkpoint_path(weights)
    return read_layer_weights(
        _analyze_with_weights(diagram, None, checkpoint, defaults),
        normalize_node_ref(layer),
        layout,
        checkpoint,
    )


@check_argument_types
def export(
    diagram: AnyDiagram,
    path: StrPath,
    *,
    to: str | None = None,
    layout: str = "keras",
    layer: NodeRef | None = None,
    decimal_mark: str = ".",
    weights: Weights = None,
    defaults: str | None = None,
    sizes: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write the format that `to` or the extension of `path` selects. Return any notes."""
    checkpoint = to_checkpoint_path(weights)
    exporter = find_exporter(path := Path(path), to)
    analyze = (
        _analyze_with_weights if exporter and "weights" in exporter.options else _analyze_diagram
    )
    analysis = analyze(diagram, sizes, checkpoint, defaults)
    layer_path = None if layer is None else find_path(analysis, normalize_node_ref(layer))
    request = exports.ExportRequest(
        analysis, path, to, layout, layer_path, decimal_mark, checkpoint
    )
    if exporter and exporter.requires_qt:
        from haibal_gui.ui.app.launch import get_application

        get_application(headless=True)  # Reports missing Qt libraries before an import fails.
    return run_export(request)


@check_argument_types
def run(
    diagram: AnyDiagram,
    inputs: Arrays | None = None,
    *,
    probes: "Iterable[str | Probe]" = (),
    weights: Weights = None,
    defaults: str | None = None,
    seed: int | None = None,
    sizes: Mapping[str, Any] | None = None,
) -> "Run":
    """Run inference on `inputs`. With a `seed`, missing inputs are generated randomly."""
    from haibal_gui.runtime.inference import outputs, runner

    checkpoint = to_checkpoint_path(weights)
    analysis = runner.ANALYSES.get_or_create(
        unwrap_diagram(diagram),
        checkpoint,
        (repr(sizes), defaults),
        lambda snapshot: _analyze_with_weights(snapshot, sizes, checkpoint, defaults),
    )
    result = runner.run_inference(
        analysis, **_build_run_options(analysis, inputs, probes, checkpoint), seed=seed
    )
    return outputs.key_probes_by_name(result)


@check_argument_types
def compare(
    diagram: AnyDiagram,
    expected: Arrays,
    inputs: Arrays | None = None,
    *,
    tolerance: float = 1e-4,
    probes: "Iterable[str | Probe]" = (),
    weights: Weights = None,
    defaults: str | None = None,
    seed: int | None = None,
    sizes: Mapping[str, Any] | None = None,
) -> "Comparison":
    """Run the model, and find the first layer that differs from the array named after it."""
    from haibal_gui.runtime.inference import comparison, outputs

    checkpoint = to_checkpoint_path(weights)
    analysis = _analyze_with_weights(diagram, sizes, checkpoint, defaults)
    options = _build_run_options(analysis, inputs, probes, checkpoint)
    if isinstance(expected, str | PathLike):
        expected = comparison.read_expected(Path(expected))
    _require_mapping(expected, "expected arrays", "layer")
    expected = {name: to_array_like(values) for name, values in expected.items()}
    result = comparison.compare_outputs(
        analysis, expected, **options, tolerance=tolerance, seed=seed
    )
    return replace(result, run=outputs.key_probes_by_name(result.run))


def _require_mapping(arrays: object, description: str, key_description: str) -> None:
    if not isinstance(arrays, Mapping):
        raise EditError(
            f"Give the {description} as a file, or as a dict by each {key_description}'s name."
        )


def _build_run_options(
    analysis: Analysis,
    inputs: Arrays | None,
    probes: "Iterable[str | Probe]",
    checkpoint: Path | None,
) -> dict[str, Any]:
    from haibal_gui.runtime.inference.inputs import read_inputs
    from haibal_gui.runtime.inference.runner import Probe

    analysis.require_no_errors("run the model")
    if isinstance(inputs, str | PathLike):
        inputs = read_inputs(analysis, Path(inputs))
    if inputs is not None:
        _require_mapping(inputs, "inputs", "Input")
        inputs = {name: to_array_like(values) for name, values in inputs.items()}
    probe_list = [probes] if isinstance(probes, str | Probe) else probes
    return {
        "inputs": inputs,
        "probes": [
            probe if isinstance(probe, Probe) else Probe(normalize_node_ref(probe))
            for probe in probe_list
        ],
        "checkpoint": checkpoint,
    }


def edit(diagram: AnyDiagram | None = None) -> "MainWindow":
    """Open a copy in the editor. If a QApplication exists, return the window immediately."""
    from haibal_gui.ui.app.launch import launch_editor

    return launch_editor([] if diagram is None else [unwrap_diagram(diagram).create_snapshot()])
