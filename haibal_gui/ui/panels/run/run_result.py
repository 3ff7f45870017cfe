"""Executes a run and stores its result. `execute_run` runs on a worker thread and imports ONNX."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.provenance.axis_roles import infer_axis_role
from haibal_gui.analysis.provenance.tracing import AxisRef
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.algebra import list_symbols
from haibal_gui.core.sizes.traced import untrace_size
from haibal_gui.model.comparison import is_same_model
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.nodes import ProbeRef
from haibal_gui.model.run_setup import drop_deleted_nodes
from haibal_gui.serialization.referenced_files import list_referenced_files
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import FileStamp, read_file_stamp
from haibal_gui.ui.panels.run.image_inputs import is_image, read_image
from haibal_gui.ui.panels.run.settings import (
    SCORES_OUTPUT,
    RunSettings,
    get_run_options,
    get_run_sizes,
    get_valid_probes,
)
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from haibal_gui.runtime.inference.comparison import Comparison
    from haibal_gui.runtime.inference.runner import Run
    from haibal_gui.serialization.arrays.array_file import Array


class RunRequest(NamedTuple):
    """A diagram snapshot and the settings to run it with."""

    diagram: Diagram
    settings: RunSettings


def get_effective_settings(controller: DocumentController) -> RunSettings:
    """Return the settings of a run, without deleted nodes and with the size overrides."""
    options, diagram = get_run_options(controller.document), controller.diagram
    inputs = drop_deleted_nodes(diagram).inputs
    return RunSettings(
        sizes={**get_run_sizes(controller.document)},
        seed=options.seed,
        expected_file=options.expected_file,
        input_files={name: diagram.resolve_path(entry.file) for name, entry in inputs.items()},
        input_keys={name: entry.key for name, entry in inputs.items()},
        probes=get_valid_probes(controller),
    )


@dataclass(frozen=True)
class RunResult:
    """The tensors of a finished run, and the state that it was computed from."""

    request: RunRequest
    analysis: Analysis
    run: Run
    comparison: Comparison | None
    output_refs: dict[str, ProbeRef]  # The source tensor of each output.
    random_inputs: list[str]  # The Inputs that got random values.
    notes: list[str]
    file_stamps: dict[Path, FileStamp]  # One for each file that was read.
    predictions: dict[str, str]  # The predicted classes of each output that has class names.
    _axis_names: dict[ProbeRef, list[str]] = field(default_factory=dict)

    def get_stale_reason(self, controller: DocumentController) -> str:
        """Return why this result is stale, or an empty string if it is current."""
        previous_settings, current_settings = (
            self.request.settings,
            get_effective_settings(controller),
        )
        if not is_same_model(self.request.diagram, controller.diagram, ANNOTATION_TYPES):
            return "the diagram has changed"
        if replace(previous_settings, probes=[], expected_file=None) != replace(
            current_settings, probes=[], expected_file=None
        ):
            return "the inputs have changed"
        changed = (
            file for file, stamp in self.file_stamps.items() if read_file_stamp(file) != stamp
        )
        return next((f"{file.name} has changed" for file in changed), "")

    def get_axis_names(self, probe_ref: ProbeRef, rank: int) -> list[str]:
        """Return a name for each of the `rank` axes of `probe_ref`, empty where unknown."""
        path, output = probe_ref
        if output == SCORES_OUTPUT and rank in (3, 4):
            return ["batch", *["heads"] * (rank - 3), "query", "key"]
        resolved_node = self.analysis.locate(path)
        index = resolved_node.result.get_output_index(output) if resolved_node else None
        if index is None:
            return [""] * rank
        if probe_ref not in self._axis_names:
            axis_refs = (AxisRef(path, index, axis) for axis in range(rank))
            self._axis_names[probe_ref] = [
                infer_axis_role(self.analysis.top, axis_ref) for axis_ref in axis_refs
            ]
        return self._axis_names[probe_ref]


class RunInputs(NamedTuple):
    analysis: Analysis  # With the size overrides of the random Inputs.
    arrays: dict[str, Array]
    notes: list[str]
    random_inputs: list[str]


def load_inputs(request: RunRequest, provided_names: Iterable[str] = ()) -> RunInputs:
    """Analyze the diagram and read its input files. Inputs in `provided_names` are not random."""
    from haibal_gui.backends.onnx.input_sizes import get_input_tensors
    from haibal_gui.runtime.inference.runner import ANALYSES

    diagram, settings = request

    def get_analysis(size_overrides: dict[str, int | None]) -> Analysis:
        analyze = partial(analyze_diagram, size_overrides=size_overrides)
        return ANALYSES.get_or_create(diagram, None, size_overrides, analyze)

    def list_input_symbols(names: Iterable[str]) -> set[str]:
        sizes = (untrace_size(size) for name in names for size in tensors[name].shape)
        return set(list_symbols(sizes))

    analysis = get_analysis({})
    analysis.require_no_errors("run the model")
    arrays, notes = _read_inputs(analysis, settings)
    provided_inputs, tensors = {*arrays, *provided_names}, get_input_tensors(analysis)
    # Input arrays bind their own symbols. Overrides apply to the remaining ones.
    free_symbols = list_input_symbols(tensors) - list_input_symbols(provided_inputs & set(tensors))
    analysis = get_analysis({name: x for name, x in settings.sizes.items() if name in free_symbols})
    return RunInputs(analysis, arrays, notes, [x for x in tensors if x not in provided_inputs])


def execute_run(request: RunRequest, progress: ProgressCallback) -> RunResult:
    """Read the inputs, run the model and, if expected arrays are set, compare with them."""
    progress(0, "Reading the inputs")
    from haibal_gui.runtime.inference import comparison as comparing
    from haibal_gui.runtime.inference import runner
    from haibal_gui.ui.panels.run.class_predictions import describe_predictions

    diagram, settings = request
    dependencies = [
        *list_referenced_files(diagram),
        *settings.input_files.values(),
        settings.expected_file,
    ]
    stamps = {file: read_file_stamp(file) for file in dependencies if file}
    expected = comparing.read_expected(settings.expected_file) if settings.expected_file else None
    analysis, arrays, notes, random_inputs = load_inputs(request, expected or ())
    probes, seed = [runner.Probe(*probe_ref) for probe_ref in settings.probes], settings.seed
    comparison = None
    if expected is None:
        run = runner.run_inference(analysis, arrays, probes=probes, seed=seed, progress=progress)
    else:
        comparison = comparing.compare_outputs(
            analysis, expected, arrays, probes=probes, seed=seed, progress=progress
        )
        run = comparison.run
    output_probes = {name: runner.find_probe(analysis, name) for name in run.outputs}
    output_refs = {
        name: to_probe_ref(probe or runner.Probe(name)) for name, probe in output_probes.items()
    }
    # The first note lists the random inputs. The table shows those, so only a comparison keeps it.
    notes = [*(comparison.notes if comparison else run.notes[bool(random_inputs) :]), *notes]
    predictions = describe_predictions(analysis, run.outputs)
    run_result = RunResult(
        request, analysis, run, comparison, output_refs, random_inputs, notes, stamps, predictions
    )
    # Precompute the first output's axis names: tracing a large merge would block the event loop.
    for name, array in islice(run.outputs.items(), 1):
        run_result.get_axis_names(output_refs[name], array.ndim)
    return run_result


def to_probe_ref(probe: tuple[str | tuple[str | int, ...], str | None]) -> ProbeRef:
    node, output = probe
    return (node,) if isinstance(node, str) else node, output


def _read_inputs(analysis: Analysis, settings: RunSettings) -> tuple[dict[str, Array], list[str]]:
    from haibal_gui.runtime.inference.inputs import fit_image, read_input

    arrays, notes = {}, []
    for name, file in settings.input_files.items():
        if is_image(file):
            pixels, precision_notes = read_image(file)
            arrays[name], resize_notes = fit_image(analysis, name, pixels)
            notes += [*precision_notes, *resize_notes]
        else:
            arrays[name] = read_input(analysis, name, file, settings.input_keys.get(name))
    return arrays, list(dict.fromkeys(notes))
