"""Write a run directory: the diagram, the scripts, the data and the initial weights."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from numpy.lib import format as npy

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.export_marker import MARKER_KEY
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.backends.onnx.input_sizes import get_input_tensors
from haibal_gui.backends.onnx.lowering import LoweredModel
from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError, FileError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.editing.node_edits import change_type, set_params
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.runtime.inference.inputs import cast_input, check_ids, find_input_lookups
from haibal_gui.runtime.training import runs, script
from haibal_gui.runtime.training.batches import bind_sample_sizes, make_batch_symbolic
from haibal_gui.runtime.training.fields import DataMismatchError, check_finite
from haibal_gui.runtime.training.heads import PROBABILITY_ACTIVATIONS
from haibal_gui.runtime.training.initial_weights import InitialWeights
from haibal_gui.runtime.training.plan import DataPlan, get_data_path, plan_data
from haibal_gui.runtime.training.settings import TrainingSettings, read_settings, update_settings
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.referenced_files import list_referenced_files
from haibal_gui.weights.defaults import apply_defaults
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.store import WeightStore
from haibal_gui.weights.superseded_blocks import SUPERSEDED_KEY

_OPERATION = "train the model"


def prepare_run(
    diagram: Diagram,
    directory: Path,
    checkpoint: Path | None = None,
    defaults: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> runs.TrainingRun:
    """Write a run of `diagram`, with its saved settings, to the new or empty `directory`.

    `checkpoint` replaces the diagram's. A `directory` that already has this same run is kept.
    """
    analysis = analyze_diagram(diagram.create_snapshot())
    apply_defaults(analysis, defaults, checkpoint)
    # Weights that were trained with other parameters than `diagram` has must not be marked.
    is_marked = list(analysis.diagram.iter_all_nodes()) == list(diagram.iter_all_nodes())
    progress(0, "Reading the data")
    plan = plan_data(analysis)
    plan.require_no_problems(_OPERATION)
    if not any(weight.trainable for _, _, weight in iter_owned_weights(analysis.top)):
        raise DiagramError(f"Cannot {_OPERATION}. It has no trainable weights. Unfreeze a layer.")
    digest = _compute_digest(analysis.diagram, checkpoint)
    if (directory / runs.RECORD_FILE).exists():
        if (run := runs.read_run(directory)).record.digest == digest:
            return run
        raise FileError(
            f"{directory} contains a run with another diagram, other settings or other data. "
            "Choose a new directory."
        )
    store, settings = WeightStore(analysis, checkpoint), _resolve_settings(analysis.diagram, plan)
    trained = analysis.diagram.create_snapshot()
    trained.metadata = replace(trained.metadata, checkpoint=None)
    blocks = runs.remove_weight_definitions(Transaction(trained))
    update_settings(Transaction(trained), msgspec.to_builtins(settings))
    symbolic = make_batch_symbolic(analyze_diagram(trained))
    cost = bind_sample_sizes(symbolic, plan.inputs).top.costs.get_total()
    metadata = {MARKER_KEY: "true"} if is_marked else {}
    metadata |= {SUPERSEDED_KEY: json.dumps(blocks)} if blocks else {}
    with _create_directory(directory) as staging:
        notes = _write_program(staging, symbolic, plan, settings, store, metadata, progress)
        trained.metadata = replace(trained.metadata, checkpoint={"file": runs.BEST_FILE})
        (staging / runs.DIAGRAM_FILE).write_bytes(diagram_json.to_text(trained).encode())
        record = runs.RunRecord(
            datetime.now(UTC).isoformat(),
            digest,
            settings,
            trained.metadata.variables,
            cost.parameters,
            cost.trainable,
            None if cost.macs is None else get_static_value(cost.macs),
            plan.describe_mapping() + notes,
        )
        (staging / runs.RECORD_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
    return runs.read_run(directory)


def _resolve_settings(diagram: Diagram, plan: DataPlan) -> TrainingSettings:
    """Return the diagram's settings, with everything that `plan` inferred filled in."""
    return replace(
        read_settings(diagram),
        data=plan.dataset.path.absolute().as_posix(),
        inputs=plan.mapping.inputs,
        targets=plan.mapping.targets,
        loss={name: target.loss for name, target in plan.targets.items()},
        class_names={k: list(x.class_names) for k, x in plan.targets.items() if x.is_classifier},
    )


def _compute_digest(diagram: Diagram, checkpoint: Path | None) -> str:
    data_path = get_data_path(diagram)
    paths = [data_path, *sorted(data_path.rglob("*")), *list_referenced_files(diagram)]
    stats = [path.stat() for path in (*paths, checkpoint) if path and path.is_file()]
    identity = diagram_json.to_text(diagram), [(x.st_size, x.st_mtime_ns) for x in stats]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


@contextmanager
def _create_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move to `directory` if the block succeeds."""
    staging = directory / f".haibal-{os.urandom(6).hex()}"
    try:
        is_new = not directory.exists()
        if not is_new and any(not x.name.startswith(".") for x in directory.iterdir()):
            raise FileError(f"{directory} is not empty. Choose a new or empty directory.")
        (staging / "data").mkdir(parents=True)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(directory if is_new else staging, ignore_errors=True)
            raise
        for path in sorted(staging.iterdir(), key=lambda path: path.name == runs.RECORD_FILE):
            path.rename(directory / path.name)
        staging.rmdir()
    except OSError as error:
        raise FileError(f"{directory} could not be written: {error.strerror}.") from error


def _write_program(
    directory: Path,
    analysis: Analysis,
    plan: DataPlan,
    settings: TrainingSettings,
    store: WeightStore,
    metadata: dict[str, str],
    progress: ProgressCallback,
) -> list[str]:
    """Write train.py and the files that it reads. Return the notes on the generated code."""
    logits_diagram = analysis.diagram.create_snapshot()
    logit_outputs = _remove_final_activations(Transaction(logits_diagram), plan)
    model_script = generate_script(analyze_diagram(logits_diagram), "pytorch")
    (directory / "model.py").write_bytes(model_script.text.encode())
    inputs = [
        script.describe_input(index, name, tensor)
        for index, (name, tensor) in enumerate(get_input_tensors(analysis).items())
    ]
    targets = [
        script.describe_target(index, x, settings.loss_weights.get(name, 1), name in logit_outputs)
        for index, (name, x) in enumerate(plan.targets.items())
    ]
    text = script.generate_training_script(settings, inputs, targets, metadata)
    (directory / runs.SCRIPT_FILE).write_bytes(text.encode())
    paths = [directory / "data" / entry["file"] for entry in (*inputs, *targets)]
    try:
        _write_fields(paths, analysis, plan, progress)
    except DataMismatchError as error:
        raise DiagramError(f"Cannot {_OPERATION}. {error.problem}") from error
    training_rows, validation_rows = plan.split_rows(settings)
    np.save(directory / "data" / "training_rows.npy", training_rows)
    np.save(directory / "data" / "validation_rows.npy", validation_rows)
    progress(1, "Initializing the weights")
    weights = InitialWeights(analysis, store, model_script.get_weight_keys(), settings.seed)
    weights_path = directory / "initial.safetensors"
    weights.adapt_normalization(plan.inputs, training_rows, weights_path, progress)
    weights.write_file(weights_path)
    return model_script.notes


def _remove_final_activations(transaction: Transaction, plan: DataPlan) -> set[str]:
    """Remove each softmax or sigmoid that only a cross-entropy reads. Return those outputs.

    The loss is then computed from logits, whose gradient does not vanish when they saturate.
    """
    output_names = set()
    for name, target in plan.targets.items():
        node = transaction.nodes.get(str(target.head.activation_path[0]))
        if (
            node is None
            or len(target.head.activation_path) > 1
            or not target.loss.endswith("cross_entropy")
            or target.head.activation not in PROBABILITY_ACTIVATIONS
            or set(transaction.graph.get_consumers(node.name)) - {name}
            or node.shares
            or any(other.shares == (node.name,) for other in transaction.nodes.values())
        ):
            continue
        if node.type == "Softmax":
            change_type(transaction, node.name, "Activation", {"activation": "linear"})
        elif node.type in ("Activation", "Dense", "Conv1D", "Conv2D", "Conv3D"):
            set_params(transaction, node.name, {"activation": "linear"})
        else:
            continue
        output_names.add(name)
    return output_names


def _write_fields(
    paths: list[Path], analysis: Analysis, plan: DataPlan, progress: ProgressCallback
) -> None:
    """Validate the Inputs and the targets, and stream each to its .npy file in `paths`."""
    tensors = get_input_tensors(analysis)
    lookups = find_input_lookups(LoweredModel(analysis), include_partial=False)
    names = [*plan.inputs, *plan.targets]
    for index, (path, name, item) in enumerate(zip(paths, names, plan.list_fields(), strict=True)):
        with path.open("wb") as stream:
            for rows, values in item.iter_chunks():
                progress((index + rows[0] / item.row_count) / len(paths), "Preparing the data")
                check_finite(name, item, rows, values)
                if index < len(plan.inputs):
                    cast_values = cast_input(name, values, tensors[name])
                    if name in lookups:
                        check_ids(name, cast_values, lookups[name])
                    values = values if values.itemsize == 1 else cast_values
                elif values.itemsize > 1 and item.class_indices is None:
                    values = values.astype(np.float32)
                if not rows[0]:
                    shape = (item.row_count, *item.sample_shape)
                    header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
                    npy.write_array_header_1_0(stream, header)
                stream.write(values.tobytes())
