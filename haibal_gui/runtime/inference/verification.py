"""Compare a diagram with the ONNX file that it was imported from, at two input sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import ModelProto

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.input_sizes import find_small_sizes, get_input_tensors
from haibal_gui.core.errors import DiagramError, EditError, FileError
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.importers.onnx.importer import import_model
from haibal_gui.importers.onnx.loading import is_onnx_model
from haibal_gui.importers.onnx.output_substitutes import find_output_substitutes
from haibal_gui.runtime.inference.comparison import (
    DEFAULT_TOLERANCE,
    TensorDifference,
    compare_arrays,
)
from haibal_gui.runtime.inference.runner import Probe, run_inference
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.onnx_files import read_onnx_model
from haibal_gui.serialization.json_files import read_bytes
from haibal_gui.weights.file_analysis import analyze_diagram

_FATAL_LOG_LEVEL = 4


@dataclass(frozen=True)
class Verification:
    """The result of `verify_against_source`."""

    source: Path
    sizes: list[dict[str, int]]  # The symbolic sizes of each run. The last is the one that differs.
    output_count: int
    largest_difference: float
    first: TensorDifference | None  # The first layer that differs, if an output does.

    def __str__(self) -> str:
        runs = [_format_sizes(sizes) for sizes in self.sizes if sizes]
        if self.first:
            condition = f"With {runs[-1]}, the" if runs else "The"
            return f"{condition} first layer that differs from {self.source.name} is {self.first}"
        conditions = ", and with ".join(dict.fromkeys(runs)) or "two sets of random inputs"
        return (
            f"The diagram matches {self.source.name}: the largest difference in "
            f"{format_count(self.output_count, 'output')} is {self.largest_difference:.1e}, "
            f"with {conditions}."
        )


def verify_against_source(
    analysis: Analysis,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: ProgressCallback = ignore_progress,
) -> Verification:
    """Run the diagram, and its ONNX checkpoint in ONNX Runtime, on the same random inputs.

    Values agree if they differ by at most `tolerance` times the larger of 1 and the tensor's
    largest magnitude.
    """
    source = _get_source_path(analysis)
    analysis.require_no_errors("verify the model")
    graph = read_onnx_model(source)[0].graph
    value_names = {name: x.value_name for name, x in find_output_substitutes(graph).items()}
    output_probes = {
        Probe((output.name,)): value_names.get(output.name, output.name)
        for output in graph.output
        if analysis.locate((output.name,))
    }
    if not output_probes:
        names = format_list(output.name for output in graph.output)
        raise EditError(f"The diagram has none of the outputs of {source.name}: {names}.")
    run_sizes, largest_difference, first = [], 0.0, None
    for seed, sizes in enumerate(_choose_sizes(analysis, progress)):
        run_sizes.append(sizes)
        sized_analysis = analyze_diagram(analysis.diagram, analysis.size_overrides | sizes)
        try:
            differences = _compare_probes(
                sized_analysis, source, output_probes, seed, tolerance, progress
            )
        except DiagramError as error:
            if not sizes:
                raise
            # Shape inference does not see the size constraints inside an OnnxOp's subgraphs.
            example_name = min(sizes, key=lambda name: "batch" in name)
            raise DiagramError(
                f"{str(error).rstrip('.')}. The run had {_format_sizes(sizes)}. "
                f"If the model needs other sizes, give them, as with --set {example_name}=512."
            ) from error
        largest_difference = max(largest_difference, *[item.largest for item in differences])
        if not all(difference.agrees for difference in differences):
            computed_names = {name for node in graph.node for name in node.output}
            probes = {
                Probe(path, output): name
                for (path, output), name in import_model(source).source_names.items()
                if name in computed_names
                and (node := analysis.locate(path))
                and node.result.get_output_index(output) is not None
            }
            located = _compare_probes(sized_analysis, source, probes, seed, tolerance, progress)
            first = next(item for item in (*located, *differences) if not item.agrees)
            break
    return Verification(source, run_sizes, len(output_probes), largest_difference, first)


def _format_sizes(sizes: Mapping[str, int]) -> str:
    return format_list(f"{name} = {size}" for name, size in sizes.items())


def _get_source_path(analysis: Analysis) -> Path:
    reference = (analysis.diagram.metadata.checkpoint or {}).get("file")
    path = analysis.diagram.resolve_path(reference) if isinstance(reference, str) else None
    if path is None or not is_onnx_model(ImportSource(path)):
        raise EditError(
            "The diagram's checkpoint is not an ONNX file, so it has no source to verify against."
        )
    return path


def _choose_sizes(analysis: Analysis, progress: ProgressCallback) -> Iterator[dict[str, int]]:
    """Yield small valid sizes, and then others, which differ from each other where possible."""
    sizes = find_small_sizes(analysis, progress)
    yield sizes
    candidates = [
        {name: n + 1 + 2 * index for index, (name, n) in enumerate(sizes.items())},
        {name: n * (2 + index % 2) for index, (name, n) in enumerate(sizes.items())},
        {name: n * 2 for name, n in sizes.items()},
        *[sizes | {name: n + 1} for name, n in sizes.items()],
    ]
    for candidate in candidates:
        if not Analysis(analysis.diagram, analysis.size_overrides | candidate).list_model_errors():
            sizes = candidate
            break
    yield sizes


def _create_masks(analysis: Analysis) -> dict[str, Array]:
    """Return ones, with the last position excluded, for each Input that is named like a mask."""
    masks = {}
    for name, tensor in get_input_tensors(analysis).items():
        if "mask" in name.lower() and tensor.rank > 1 and tensor[-1] != 1:
            masks[name] = np.ones([int(size) for size in tensor.shape], np.uint8)
            masks[name][-1, ..., -1] = 0
    return masks


def _compare_probes(
    analysis: Analysis,
    source: Path,
    probes: Mapping[Probe, str],
    seed: int,
    tolerance: float,
    progress: ProgressCallback,
) -> list[TensorDifference]:
    """Compare each of `probes` with the source's value of that name, in topological order."""
    run = run_inference(
        analysis, _create_masks(analysis), probes=probes, seed=seed, progress=progress
    )
    progress(0.9, f"Running {source.name}")
    expected_arrays = _run_source(source, run.inputs, [*dict.fromkeys(probes.values())])
    differences = []
    for probe, actual in run.probed.items():
        expected = expected_arrays[probes[probe]]
        magnitudes = abs(expected.astype(np.float64))
        # A mask's fill value is not a magnitude.
        scale = float(magnitudes.max(initial=1, where=magnitudes < 1e4))
        label = format_path((probe.node,) if isinstance(probe.node, str) else probe.node)
        comparison = compare_arrays(actual, expected, tolerance, scale)
        differences.append(TensorDifference(label, probe, *comparison))
    return differences


def _run_source(source: Path, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
    """Run the unmodified file, and return its values with `names`."""
    proto, arrays = read_onnx_model(source)
    graph, extension = proto.graph, ModelProto()
    for name in sorted(set(names) - {output.name for output in graph.output}):
        extension.graph.output.add(name=name)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(source.parent)
    )
    # ONNX Runtime does not read a data file that is a link, as in a Hugging Face cache.
    linked_values = {
        tensor.name: ort.OrtValue.ortvalue_from_numpy(array)
        for tensor in graph.initializer
        if (lazy_array := arrays[tensor.doc_string]).source != source
        and lazy_array.source.is_symlink()
        and (array := lazy_array.load(None)).dtype.isbuiltin == 1
    }
    if linked_values:
        options.add_external_initializers(list(linked_values), list(linked_values.values()))
    # Protobuf merges concatenated messages, so this appends the outputs.
    model = read_bytes(source) + extension.SerializeToString() if extension.graph.output else source
    try:
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        inputs = {x.name: feeds[x.name] for x in session.get_inputs() if x.name in feeds}
        return dict(zip(names, session.run(names, inputs), strict=True))
    except Exception as error:  # The runtime's errors have no common base.
        reason = " ".join(str(error).split())[-200:]
        raise FileError(f"ONNX Runtime cannot run {source} on these inputs: {reason}") from error
