"""Evaluate a model on a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import replace
from haibal_gui.runtime.evaluation.metrics import Predictions, create_predictions, decode_batch
from haibal_gui.runtime.training.batches import iter_batch_results, make_batch_symbolic
from haibal_gui.runtime.training.data.dataset import Dataset
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.fields import DataMismatchError, check_finite
from haibal_gui.runtime.training.plan import DataPlan, get_data_path, plan_data
from haibal_gui.runtime.training.runs import read_checkpoint_settings
from haibal_gui.runtime.training.settings import TrainingSettings, read_settings
from haibal_gui.serialization.arrays.array_file import Array

SPLITS = ("all", "training", "validation")
_OPERATION = "evaluate the model"


@dataclass(frozen=True)
class Evaluation:
    """The predictions and metrics of each output."""

    outputs: dict[str, Predictions]
    plan: DataPlan  # `plan.inputs[name].read_rows(rows)` returns samples.
    notes: list[str]

    @property
    def metrics(self) -> dict[str, Any]:
        """The first output's metrics, and under "outputs" those of each, if there are several."""
        reports = {name: output.to_json() for name, output in self.outputs.items()}
        first = next(iter(self.outputs))
        summary = {"sample_count": len(self.outputs[first].rows), **reports[first]}
        return summary | ({"outputs": reports} if len(reports) > 1 else {})


def get_class_names(diagram: Diagram, checkpoint: Path | None = None) -> dict[str, list[str]]:
    """Return the class names of each output: those of the checkpoint, or else the diagram's."""
    trained = _read_trained_settings(diagram, checkpoint)
    return read_settings(diagram).class_names | (trained.class_names if trained else {})


def evaluate_model(
    analysis: Analysis,
    dataset: Dataset | None = None,
    checkpoint: Path | None = None,
    split: str = "all",
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Evaluate the model on one of the `SPLITS` of `dataset`, by default the diagram's data."""
    if split not in SPLITS:
        raise EditError(f'split is {split!r:.40}. Use "all", "training" or "validation".')
    analysis.require_no_errors(_OPERATION)
    dataset = dataset or open_dataset(get_data_path(analysis.diagram))
    settings = _merge_trained_settings(analysis.diagram, dataset, checkpoint)
    plan = plan_data(analysis, dataset, settings, is_training=False)
    plan.require_no_problems(_OPERATION)
    rows: Array = np.arange(plan.row_count)
    if split != "all" and not len(rows := plan.split_rows(settings)[split == "validation"]):
        raise EditError("The validation split is empty. Increase validation_fraction.")
    decoded: dict[str, list[tuple[Array, Array]]] = {name: [] for name in plan.targets}
    symbolic, notes = make_batch_symbolic(analysis), []
    for batch, run in iter_batch_results(symbolic, plan.inputs, rows, checkpoint, progress):
        notes = run.notes
        try:
            for name, item in plan.inputs.items():
                check_finite(name, item, batch, run.inputs[name])
        except DataMismatchError as error:
            raise DiagramError(f"Cannot {_OPERATION}. {error.problem}") from error
        for name, target in plan.targets.items():
            if not np.isfinite(run.outputs[name]).all():
                raise DiagramError(f"Cannot {_OPERATION}. {name} has NaN or infinite values.")
            decoded[name].append(decode_batch(target, batch, run.outputs[name]))
    outputs = {
        name: create_predictions(
            target, rows, *map(np.concatenate, zip(*decoded[name], strict=True))
        )
        for name, target in plan.targets.items()
    }
    return Evaluation(outputs, plan, plan.describe_mapping() + notes)


def _read_trained_settings(diagram: Diagram, checkpoint: Path | None) -> TrainingSettings | None:
    reference = (diagram.metadata.checkpoint or {}).get("file")
    if checkpoint is None and isinstance(reference, str):
        checkpoint = diagram.resolve_path(reference)
    return read_checkpoint_settings(checkpoint) if checkpoint and checkpoint.is_file() else None


def _merge_trained_settings(
    diagram: Diagram, dataset: Dataset, checkpoint: Path | None
) -> TrainingSettings:
    """Return the diagram's settings, completed by those that the checkpoint was trained with.

    Columns are then found by name, in any order, and the validation rows are those of the run.
    """
    settings, trained = read_settings(diagram), _read_trained_settings(diagram, checkpoint)
    if trained is None:
        return settings
    graph = diagram.get_graph()
    node_names = {x.name for x in (*graph.find_by_type("Input"), *find_model_outputs(graph))}
    inputs, targets = (
        {
            node: columns
            for node, columns in mapping.items()
            # A table that has only some of the columns is an error, and not another naming.
            if node in node_names and any(name in dataset.columns for name in columns)
        }
        for mapping in (trained.inputs, trained.targets)
    )
    inputs |= settings.inputs
    if not dataset.is_table and any(targets.get(k, x) != x for k, x in settings.targets.items()):
        # Other targets, such as y_test, have other inputs.
        inputs = {node: x for node, x in inputs.items() if x != trained.inputs.get(node)}
    has_losses = isinstance(trained.loss, dict) and node_names.issuperset(trained.loss)
    return replace(
        settings,
        inputs=inputs,
        targets=targets | settings.targets,
        class_names=settings.class_names | trained.class_names,
        loss=trained.loss if has_losses and settings.loss == "auto" else settings.loss,
        seed=trained.seed,
        validation_fraction=trained.validation_fraction,
    )
