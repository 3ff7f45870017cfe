"""Run a diagram on arrays."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from numpy.typing import ArrayLike

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.explanations import find_path
from haibal_gui.analysis.weights.tying import normalize_path
from haibal_gui.backends.onnx.input_sizes import (
    find_small_sizes,
    get_input_tensors,
    infer_input_sizes,
)
from haibal_gui.backends.onnx.lowering import LoweredModel
from haibal_gui.backends.onnx.protos import ExecutionPlan, format_gibibytes
from haibal_gui.core import limits
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.lowering.onnx_builder import OnnxValue
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.traced import Shape
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.core.text_format import format_list
from haibal_gui.layers.attention.base import AttentionBase
from haibal_gui.model.diagram import Diagram
from haibal_gui.runtime.inference import inputs as feeding
from haibal_gui.runtime.inference import session
from haibal_gui.runtime.inference.model_cache import ModelCache
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.store import WeightStore

_OPERATION = "run the model"


class Probe(NamedTuple):
    """A node's name or path, and one of its outputs: by default the first.

    A name may also be written as `find_probe` takes it.
    Every attention layer has "scores", whether or not it returns them.
    """

    node: str | NodePath
    output: str | None = None


def find_probe(analysis: Analysis, name: str) -> Probe | None:
    """Parse `name` as `layer`, `subnet/0/layer` or `layer.output`.

    Return None if nothing matches.
    """
    node, _, output = name.rpartition(".")
    for text, port in ((name, None), (node, output)):
        steps = tuple(int(step) if step.isdecimal() else step for step in text.split("/"))
        for path in ((text,), steps):
            resolved_node = analysis.locate(path)
            if resolved_node and resolved_node.result.config.outputs:
                is_scores = port == "scores" and issubclass(
                    resolved_node.result.config.layer_class, AttentionBase
                )
                if is_scores or resolved_node.result.get_output_index(port) is not None:
                    return Probe(path, port)
    return None


@dataclass(frozen=True)
class Run:
    """The inputs, outputs and probed tensors of one inference run."""

    inputs: dict[str, Array]  # After dtype conversion, including random inputs.
    outputs: dict[str, Array]  # In the model's order.
    probed: dict[Probe, Array]  # In topological order.
    sizes: dict[str, int]  # The value that each symbolic size took.
    notes: list[str]  # Messages about random inputs and randomly initialized weights.
    seconds: float  # Execution time, excluding weight loading and session creation.


class PreparedModel:
    """A model that is lowered for the shapes of `arrays`, with its weights and its sessions."""

    def __init__(
        self,
        analysis: Analysis,
        arrays: Mapping[str, Array],
        probes: Iterable[Probe],
        checkpoint: Path | None,
        seed: int | None,
        progress: ProgressCallback,
    ) -> None:
        analysis.require_no_errors(_OPERATION)
        sized_analysis, self._sizes = _bind_sizes(analysis, arrays, seed, progress)
        self.model = model = LoweredModel(sized_analysis)
        if not model.outputs:
            raise DiagramError(
                f"Cannot {_OPERATION}. The diagram has no layers. Add an Input first."
            )
        self._probed = _add_probes(model, probes)
        output_shapes: dict[OnnxValue, Shape | None] = {
            x.value: x.shape for x in model.outputs.values()
        }
        plan = ExecutionPlan(
            model, output_shapes | dict.fromkeys(self._probed.values()), _OPERATION
        )
        # A session holds a copy of the weights, and an arena for the activations.
        self.byte_count = 2 * plan.weight_bytes + 4 * _check_memory(model)
        self._full_lookups, self._partial_lookups = (
            feeding.find_input_lookups(model, include_partial=partly) for partly in (False, True)
        )
        store = WeightStore(sized_analysis, checkpoint)
        self._notes = store.collect_notes()
        self.executor = session.PlanExecutor(
            plan, store, keeps_sessions=self.byte_count <= PREPARED_MODELS.max_bytes
        )

    def run_model(
        self,
        arrays: Mapping[str, Array],
        seed: int | None,
        progress: ProgressCallback,
        run_stage: session.StageRunner | None = None,
    ) -> Run:
        model, sizes, notes = self.model, dict(self._sizes), list(self._notes)
        feeds = self._build_feeds(arrays, seed or 0)
        named = {model.inputs[name].value.name: array for name, array in feeds.items()}
        with _report_memory_error("the weights and the results"):
            results, seconds = self.executor.execute_plan(named, progress, run_stage)
        if random_inputs := [name for name in model.inputs if name not in arrays]:
            subject = format_list(random_inputs) + f", with {_format_sizes(sizes)}" * bool(sizes)
            notes.insert(0, f"Random values from seed {seed} stand in for {subject}.")
        outputs = dict(zip(model.outputs, results, strict=False))
        probed_arrays = dict(zip(self._probed, results[len(outputs) :], strict=True))
        return Run(feeds, outputs, probed_arrays, sizes, notes, seconds)

    def _build_feeds(self, arrays: Mapping[str, Array], seed: int) -> dict[str, Array]:
        feeds = {}
        for name, tensor in self.model.inputs.items():
            with _report_memory_error(f'the Input "{name}", which is {tensor}'):
                if name not in arrays:
                    feeds[name] = feeding.generate_random_input(
                        name, tensor, self._partial_lookups.get(name), seed
                    )
                    continue
                feeds[name] = feeding.cast_input(name, arrays[name], tensor)
                if name in self._full_lookups:
                    feeding.check_ids(name, feeds[name], self._full_lookups[name])
        return feeds


PREPARED_MODELS = ModelCache[PreparedModel](4, 2 * 2**30, lambda model: model.byte_count)
# For callers that would otherwise analyze an unchanged diagram before every run.
ANALYSES = ModelCache[Analysis](4)


def run_inference(
    analysis: Analysis,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    probes: Iterable[Probe] = (),
    checkpoint: Path | None = None,
    seed: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Run:
    """Compute the outputs and the probes. With a `seed`, Inputs that have no array are random.

    The sessions are reused while the model, its files, the probes and the shapes are unchanged.
    """
    progress(0, "Checking the inputs")
    arrays = {
        name: feeding.to_numeric_array(name, values) for name, values in (inputs or {}).items()
    }
    probes, shapes = list(probes), {name: array.shape for name, array in arrays.items()}
    key = repr(analysis.size_overrides), shapes, probes, seed is None, session.OPERATORS_PER_STAGE

    def prepare_model(snapshot: Diagram) -> PreparedModel:
        # The caller may edit `analysis` later, while the cached model still reads its weights.
        private_analysis = analyze_diagram(snapshot, analysis.size_overrides)
        return PreparedModel(private_analysis, arrays, probes, checkpoint, seed, progress)

    prepared = PREPARED_MODELS.get_or_create(analysis.diagram, checkpoint, key, prepare_model)
    return prepared.run_model(arrays, seed, progress)


def _bind_sizes(
    analysis: Analysis, arrays: Mapping[str, Array], seed: int | None, progress: ProgressCallback
) -> tuple[Analysis, dict[str, int]]:
    """Return the analysis at the sizes of `arrays`, and those sizes. Raise EditError if invalid."""
    tensors = get_input_tensors(analysis)
    if unknown_names := [name for name in arrays if name not in tensors]:
        raise EditError(feeding.describe_unknown_input(unknown_names[0], tensors))
    missing = [f'"{name}"' for name in tensors if name not in arrays]
    if missing and seed is None:
        raise EditError(f"There is no array for {format_list(missing)}. Give one for each Input.")
    sizes = infer_input_sizes(tensors, {name: array.shape for name, array in arrays.items()})
    sized_analysis = (
        analyze_diagram(analysis.diagram, analysis.size_overrides | sizes) if sizes else analysis
    )
    if errors := sized_analysis.list_model_errors():
        raise EditError(
            f"The inputs do not suit the model, with {_format_sizes(sizes)}. {errors[0]}"
        )
    if default_sizes := find_small_sizes(sized_analysis, progress):
        sized_analysis = analyze_diagram(
            analysis.diagram, sized_analysis.size_overrides | default_sizes
        )
    return sized_analysis, sizes | default_sizes


def _format_sizes(sizes: Mapping[str, int]) -> str:
    return format_list(f"{name} = {value}" for name, value in sizes.items())


def _add_probes(model: LoweredModel, probes: Iterable[Probe]) -> dict[Probe, OnnxValue]:
    program, topological_indices = model.program, {path: n for n, path in enumerate(model.values)}
    entries = []
    for probe in dict.fromkeys(probes):
        is_text = isinstance(probe.node, str) and probe.output is None
        node, output = (is_text and find_probe(model.analysis, str(probe.node))) or probe
        path = normalize_path(model.analysis.top, find_path(model.analysis, node))
        values = model.values.get(path, {})
        output = next(iter(values), "output") if output is None else output
        if output not in values:
            available = format_list(values) or "none"
            raise EditError(f'{format_path(path)} has no output "{output}". It has {available}.')
        program.layer = format_path(path)
        value = program.add_identity(
            values[output], program.generate_name(f"{program.layer}/probe")
        )
        entries.append((topological_indices[path], list(values).index(output), probe, value))
    return {probe: value for *_, probe, value in sorted(entries, key=lambda item: item[:2])}


def _check_memory(model: LoweredModel) -> int:
    """Return the bytes of the largest tensor. Raise DiagramError if they exceed the limit."""
    largest_bytes = 0
    for path, tensor in model.tensors:
        sizes = [size for size in tensor.shape if isinstance(size, int)]
        if (needed := math.prod(sizes) * DTYPE_BYTES[tensor.dtype]) > limits.MAX_ARRAY_BYTES:
            raise DiagramError(
                f"Cannot {_OPERATION}. {format_path(path)}: {tensor} takes "
                f"{format_gibibytes(needed)}, and the "
                f"limit is {format_gibibytes(limits.MAX_ARRAY_BYTES)}. Use smaller sizes."
            )
        largest_bytes = max(largest_bytes, needed)
    return largest_bytes


@contextmanager
def _report_memory_error(subject: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DiagramError(
            f"Cannot {_OPERATION}. There is not enough memory for {subject}. Use smaller sizes."
        ) from error
