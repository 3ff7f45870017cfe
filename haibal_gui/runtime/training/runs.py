"""The run directories that training writes, and how their results return to a diagram."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from haibal_gui.core.errors import EditError, FileError
from haibal_gui.editing.wiring import delete_nodes
from haibal_gui.importers.transformers.hub import parse_repository
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.runtime.training.settings import TrainingSettings, update_settings
from haibal_gui.serialization.arrays.array_file import translate_read_errors
from haibal_gui.serialization.arrays.writer import read_metadata
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.matching.matcher import match_checkpoint

RECORD_FILE, DIAGRAM_FILE, BEST_FILE = "run.json", "diagram.haibal.json", "best.safetensors"
SCRIPT_FILE, STATUS_FILE, STOP_FILE, LOG_FILE = "train.py", "status.json", "STOP", "train.log"
METADATA_KEY = "haibal_training"  # A checkpoint has the `CHECKPOINT_SETTINGS` here, as JSON.
CHECKPOINT_SETTINGS = ("inputs", "targets", "class_names", "loss", "seed", "validation_fraction")


class RunRecord(msgspec.Struct, frozen=True):
    """What is known about a run before it starts."""

    created: str  # In ISO 8601.
    digest: str  # Identifies the diagram, the settings and the files that the run reads.
    settings: TrainingSettings  # With the mapping, the losses and the class names filled in.
    variables: dict[str, Any]
    parameters: int
    trainable_parameters: int
    macs: int | None  # For one sample.
    notes: list[str]


@dataclass(frozen=True)
class TrainingRun:
    """The state of a run directory when it was read."""

    directory: Path
    record: RunRecord
    status: str  # "pending", "running", "stopped", "failed" or "finished".
    message: str  # Why it failed.
    metrics: list[dict[str, float]]  # The rows of metrics.csv.

    @property
    def weights(self) -> Path:
        return self.directory / BEST_FILE

    @property
    def diagram_path(self) -> Path:
        """The diagram that was trained, with the best weights as its checkpoint."""
        return self.directory / DIAGRAM_FILE

    @property
    def best_metrics(self) -> dict[str, float]:
        """The metrics of the epoch with the lowest validation loss. Empty before the first."""
        return min(self.metrics, key=lambda row: row.get("val_loss", row["loss"]), default={})


def read_run(directory: Path) -> TrainingRun:
    if not (directory / RECORD_FILE).is_file():
        raise FileError(f"{directory} is not a training run: it has no {RECORD_FILE}.")
    with translate_read_errors(directory):
        record = msgspec.json.decode((directory / RECORD_FILE).read_bytes(), type=RunRecord)
        status, message, metrics = "pending", "", []
        if (directory / "metrics.csv").exists():
            with (directory / "metrics.csv").open(encoding="utf-8", newline="") as stream:
                metrics = [{k: float(v) for k, v in row.items()} for row in csv.DictReader(stream)]
        if _is_running(directory):
            status = "running"
        elif (directory / STATUS_FILE).exists():
            outcome = json.loads((directory / STATUS_FILE).read_bytes())
            status, message = outcome["status"], outcome["message"]
        elif (directory / "state.pt").exists():  # The process was killed.
            status = "stopped"
    return TrainingRun(directory, record, status, message, metrics)


def _is_running(directory: Path) -> bool:
    if (directory / STATUS_FILE).exists() or not (directory / ".lock").exists():
        return False
    try:
        with FileLock(directory / ".lock", timeout=0):
            return False
    except Timeout:
        return True


def list_runs(directory: Path) -> list[TrainingRun]:
    """Return the runs in `directory` and up to two levels below it, oldest first."""
    records = [path for depth in range(3) for path in directory.glob("*/" * depth + RECORD_FILE)]
    return sorted((read_run(path.parent) for path in records), key=lambda run: run.record.created)


def get_runs_directory(diagram: Diagram) -> Path:
    """Return `NAME.runs` beside the file of `diagram`."""
    if diagram.source is None or parse_repository(diagram.source):
        raise EditError("The diagram has no file. Save it, or choose an output directory.")
    return diagram.source.with_name(f"{diagram.source.stem.removesuffix('.haibal')}.runs")


def allocate_run_directory(parent: Path) -> Path:
    """Return the path of the next numbered run in `parent`."""
    numbers = [int(path.name[4:]) for path in parent.glob("run-*") if path.name[4:].isdecimal()]
    return parent / f"run-{max(numbers, default=0) + 1:03}"


def read_checkpoint_settings(checkpoint: Path) -> TrainingSettings | None:
    """Return the `CHECKPOINT_SETTINGS` of `checkpoint`, or None if no run wrote it."""
    with translate_read_errors(checkpoint):
        text = read_metadata(checkpoint).get(METADATA_KEY)
        return msgspec.json.decode(text, type=TrainingSettings) if text else None


def remove_weight_definitions(transaction: Transaction) -> list[str]:
    """Delete every Define Weights node, since it would override a checkpoint. Return the names."""
    blocks = [x for x in transaction.diagram.iter_all_nodes() if x[1].type == "DefineWeights"]
    for graph_id, node in blocks:
        delete_nodes(transaction.for_graph(graph_id), [node.name], True)
    return [node.name for _, node in blocks]


def use_run_weights(transaction: Transaction, run: TrainingRun) -> None:
    """Make the best weights of `run` the diagram's checkpoint, and save its class names."""
    if not run.weights.exists():
        raise EditError(f"{run.directory} has no weights yet: no epoch has finished.")
    remove_weight_definitions(transaction)
    analysis = analyze_diagram(transaction.diagram)
    analysis.require_no_errors("use the trained weights")
    matching = match_checkpoint(analysis, run.weights.absolute(), rules=[])
    matching.require_resolved()
    matching.save_checkpoint(transaction)
    update_settings(transaction, {"class_names": run.record.settings.class_names})
