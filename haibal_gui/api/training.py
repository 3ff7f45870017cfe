"""The training and evaluation functions of the public API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haibal_gui.api.diagram import AnyDiagram, StrPath, copy_as_json, unwrap_diagram
from haibal_gui.api.tensor_conversion import Weights, to_checkpoint_path
from haibal_gui.api.validation import check_argument_types
from haibal_gui.core.errors import EditError
from haibal_gui.core.text_format import format_list
from haibal_gui.importers.transformers.hub import fetch_missing_weights
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.weights.defaults import apply_defaults
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from haibal_gui.runtime.evaluation.evaluator import Evaluation
    from haibal_gui.runtime.training.process import EventCallback
    from haibal_gui.runtime.training.runs import TrainingRun

# One column or several for the only Input or output, or those of each by its name.
Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]]


@check_argument_types
def train(
    diagram: AnyDiagram,
    data: StrPath | None = None,
    output: StrPath | None = None,
    *,
    weights: Weights = None,
    defaults: str | None = None,
    on_event: EventCallback | None = None,
    **settings: Any,
) -> TrainingRun:
    """Train a copy of `diagram` in the directory `output`. `settings` override the saved ones."""
    from haibal_gui.runtime.training.process import execute_run

    (run,) = prepare_runs(diagram, data, output, {}, weights, defaults, settings)
    return execute_run(run.directory, on_event)


@check_argument_types
def sweep(
    diagram: AnyDiagram,
    values: Mapping[str, Sequence[Any]],
    data: StrPath | None = None,
    output: StrPath | None = None,
    *,
    weights: Weights = None,
    defaults: str | None = None,
    on_event: EventCallback | None = None,
    **settings: Any,
) -> list[TrainingRun]:
    """Train once for each combination of `values`, given by variable or setting name.

    A run that fails has the status "failed", and the others continue.
    """
    from haibal_gui.runtime.training.process import execute_run

    prepared = prepare_runs(diagram, data, output, values, weights, defaults, settings)
    return [execute_run(run.directory, on_event, check=False) for run in prepared]


@check_argument_types
def resume(directory: StrPath, *, on_event: EventCallback | None = None) -> TrainingRun:
    """Continue the stopped or killed run in `directory`."""
    from haibal_gui.runtime.training.process import execute_run

    return execute_run(Path(directory), on_event)


@check_argument_types
def list_runs(directory: StrPath) -> list[TrainingRun]:
    """Return the runs in `directory`, oldest first."""
    from haibal_gui.runtime.training import runs

    return runs.list_runs(Path(directory))


@check_argument_types
def evaluate(
    diagram: AnyDiagram,
    data: StrPath | None = None,
    *,
    weights: Weights = None,
    defaults: str | None = None,
    split: str = "all",
    **settings: Any,
) -> Evaluation:
    """Compare the model's outputs with the targets in `data`, through ONNX Runtime."""
    from haibal_gui.runtime.evaluation.evaluator import evaluate_model

    model, checkpoint = _override_settings(diagram, data, settings), to_checkpoint_path(weights)
    analysis = analyze_diagram(model if checkpoint else fetch_missing_weights(model))
    apply_defaults(analysis, defaults, checkpoint)
    return evaluate_model(analysis, None, checkpoint, split)


def prepare_runs(
    diagram: AnyDiagram,
    data: StrPath | None,
    output: StrPath | None,
    values: Mapping[str, Sequence[Any]],
    weights: Weights,
    defaults: str | None,
    settings: Mapping[str, Any],
) -> list[TrainingRun]:
    """Write one run, or with `values` the runs of a sweep."""
    from haibal_gui.runtime.training import preparation, process, runs, sweeps

    process.require_training_packages()
    model = _override_settings(diagram, data, settings)
    directory = (
        runs.allocate_run_directory(runs.get_runs_directory(model))
        if output is None
        else Path(output)
    )
    checkpoint = to_checkpoint_path(weights)
    model = model if checkpoint else fetch_missing_weights(model)
    if values:
        return sweeps.prepare_sweep(model, directory, copy_as_json(values), checkpoint, defaults)
    return [preparation.prepare_run(model, directory, checkpoint, defaults)]


def _override_settings(
    diagram: AnyDiagram, data: StrPath | None, settings: Mapping[str, Any]
) -> Diagram:
    """Return a copy of `diagram` with `data` and `settings`.

    `target` is short for `targets`, and both it and `inputs` take any form of `Columns`.
    """
    from haibal_gui.runtime.training.settings import read_settings, update_settings

    model, changes = unwrap_diagram(diagram).create_snapshot(), copy_as_json(settings)
    graph, saved = model.get_graph(), read_settings(model)
    if "target" in changes:
        changes["targets"] = changes.pop("target")
    for key, nodes in (
        ("inputs", graph.find_by_type("Input")),
        ("targets", find_model_outputs(graph)),
    ):
        if columns := changes.pop(key, None):
            names = [node.name for node in nodes]
            changes[key] = getattr(saved, key) | _normalize_columns(key, columns, names)
    if data is not None:
        changes["data"] = Path(data).absolute().as_posix()
    update_settings(Transaction(model), changes)
    return model


def _normalize_columns(key: str, columns: Columns, node_names: list[str]) -> dict[str, Any]:
    if not isinstance(columns, Mapping):
        if len(node_names) != 1:
            raise EditError(f"Give {key} by node name: {format_list(node_names) or 'it has none'}.")
        columns = {node_names[0]: columns}
    return {node: [x] if isinstance(x, str) else x for node, x in columns.items()}
