"""Bind a dataset to a model: the mapping, the losses, the split, and any mismatches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.input_sizes import get_input_tensors
from haibal_gui.core.diagnostics import SetParams
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.sizes.traced import format_shape, get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing.node_edits import set_params
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.runtime.training.data.dataset import Dataset
from haibal_gui.runtime.training.data.images import ImageSamples
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.fields import DataMismatchError, DataProblem, Field, create_field
from haibal_gui.runtime.training.heads import find_heads
from haibal_gui.runtime.training.mapping import DataMapping, fit_sample_shape, infer_mapping
from haibal_gui.runtime.training.settings import TrainingSettings, read_settings
from haibal_gui.runtime.training.targets import Target, infer_target
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights.file_analysis import analyze_diagram


@dataclass
class DataPlan:
    """A dataset as a model reads it. An Input or output that has a problem has no entry."""

    dataset: Dataset
    mapping: DataMapping
    inputs: dict[str, Field] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    problems: list[DataProblem] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return next((item.row_count for item in self.list_fields()), 0)

    def list_fields(self) -> list[Field]:
        return [*self.inputs.values(), *(target.field for target in self.targets.values())]

    def require_no_problems(self, operation: str) -> None:
        if self.problems:
            raise DiagramError(f"Cannot {operation}. {self.problems[0]}")

    def describe_mapping(self) -> list[str]:
        """Return one sentence for each Input and output, and one for the unused columns."""
        lines = []
        for name, item in self.inputs.items():
            is_image = isinstance(item.sources[0], ImageSamples)
            suffix = f", resized to {format_shape(item.sample_shape)}, from 0 to 255" * is_image
            lines.append(f"{name} reads {item.title}{suffix}.")
        for name, target in self.targets.items():
            classes = format_count(len(target.class_names), "class", "classes")
            suffix = f" ({classes})" * target.is_classifier
            lines.append(f"{name} predicts {target.field.title}{suffix}, with {target.loss}.")
        used = {name for mapping in self.mapping for names in mapping.values() for name in names}
        unused = [name for name in self.dataset.columns if name not in used]
        return lines + [f"Not used: {format_list(unused)}."] * bool(unused)

    def split_rows(self, settings: TrainingSettings) -> tuple[Array, Array]:
        """Return the training rows and the validation rows, stratified by the first labels."""
        # RandomState, unlike Generator, has the same stream in every numpy version.
        rows = np.random.RandomState(settings.seed).permutation(self.row_count)
        for item in self.list_fields():
            if item.class_indices is not None and item.sample_shape in ((), (1,)):
                rows = rows[np.argsort(item.read_rows(rows).ravel(), kind="stable")]
                break
        count = round(len(rows) * settings.validation_fraction)
        count = min(max(count, settings.validation_fraction > 0), max(len(rows) - 1, 0))
        positions = ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(np.int64)
        return np.sort(np.delete(rows, positions)), np.sort(rows[positions])


def get_data_path(diagram: Diagram) -> Path:
    if not (reference := read_settings(diagram).data):
        raise EditError("No data is chosen. Give --data, or set data in the training settings.")
    return diagram.resolve_path(reference)


def plan_data(
    analysis: Analysis,
    dataset: Dataset | None = None,
    settings: TrainingSettings | None = None,
    *,
    is_training: bool = True,
) -> DataPlan:
    """Bind `dataset` to the model. `dataset` and `settings` default to the diagram's."""
    analysis.require_no_errors("train the model" if is_training else "evaluate the model")
    settings = settings or read_settings(analysis.diagram)
    tensors, heads = get_input_tensors(analysis), find_heads(analysis)
    if not tensors or not heads:
        raise DiagramError("The diagram has no Input. Add an Input and some layers.")
    dataset = dataset or open_dataset(get_data_path(analysis.diagram))
    losses = settings.loss if isinstance(settings.loss, dict) else {}
    output_names = [head.name for head in heads]
    for name in {*losses, *settings.loss_weights}.difference(output_names):
        raise EditError(f'The diagram has no output "{name}". It has {format_list(output_names)}.')
    mapping = infer_mapping(dataset, tensors, heads, DataMapping(settings.inputs, settings.targets))
    plan = DataPlan(dataset, mapping)
    for head in heads:
        loss = settings.loss if isinstance(settings.loss, str) else losses.get(head.name, "auto")
        try:
            item = create_field(dataset, head.name, mapping.targets[head.name], "--target")
            names = settings.class_names.get(head.name, ())
            plan.targets[head.name] = infer_target(head, item, loss, names, is_training=is_training)
        except DataMismatchError as error:
            plan.problems.append(error.problem)
    for name, tensor in tensors.items():
        try:
            item = create_field(dataset, name, mapping.inputs[name], "--input")
            plan.inputs[name] = _fit_input(name, tensor, item, dataset)
        except DataMismatchError as error:
            plan.problems.append(error.problem)
    if len({item.row_count for item in plan.list_fields()}) > 1:
        counts = format_list(f"{x.title} has {x.row_count:,}" for x in plan.list_fields())
        message = f"The sample counts differ: {counts}."
        plan.problems.append(DataMismatchError((heads[0].name,), message).problem)
    plan.problems = [_validate_fixes(analysis, problem) for problem in plan.problems]
    return plan


def _fit_input(name: str, tensor: TensorSpec, item: Field, dataset: Dataset) -> Field:
    if item.labels is not None:
        raise DataMismatchError(
            (name,), f"{item.title} contains text, but {name} takes numbers.", "Encode it first."
        )
    sizes = [get_static_value(size) for size in tensor[1:]]
    if isinstance(item.sources[0], ImageSamples):
        images = item.sources[0].fit_shape(sizes)
        item = replace(item, sources=[images], sample_shape=images.shape[1:])
    if (shape := fit_sample_shape(item.sample_shape, sizes)) is not None:
        return item.reshape_samples(shape)
    data_shape = ["batch", *(item.sample_shape or (1,))]
    text_columns = [key for key, column in dataset.columns.items() if column.labels]
    suffix = f" Text columns are not features: {format_list(text_columns)}."
    raise DataMismatchError(
        (name,),
        f"The samples of {item.title} are {format_shape(item.sample_shape or (1,))}, but {name} "
        f"is {tensor}.{suffix * (dataset.is_table and len(text_columns) > 1)}",
        quick_fixes=[
            SetParams(f"Set shape to [{', '.join(map(str, data_shape))}]", {"shape": data_shape})
        ],
    )


def _validate_fixes(analysis: Analysis, problem: DataProblem) -> DataProblem:
    """Return `problem` with only the quick fixes that leave the model free of errors."""
    node = analysis.locate(problem.path)
    assert node is not None

    def is_valid(params: Mapping[str, object]) -> bool:
        trial = analysis.diagram.create_snapshot()
        set_params(Transaction(trial, node.graph_analysis.graph_id), node.node.name, params)
        return params.keys() <= node.result.config.values.keys() and not (
            analyze_diagram(trial, analysis.size_overrides).list_model_errors()
        )

    quick_fixes = problem.diagnostic.quick_fixes
    valid = tuple(x for x in quick_fixes if isinstance(x, SetParams) and is_valid(x.params))
    return problem._replace(diagnostic=problem.diagnostic._replace(quick_fixes=valid))
