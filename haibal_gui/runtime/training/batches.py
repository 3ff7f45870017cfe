"""Run a model over the rows of a dataset in ONNX Runtime, one batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.backends.onnx.input_sizes import get_input_tensors, infer_input_sizes
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.editing.node_edits import set_params
from haibal_gui.model.diagram import Transaction
from haibal_gui.runtime.inference.runner import Probe, Run, run_inference
from haibal_gui.runtime.training.fields import Field
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights.file_analysis import analyze_diagram

_BATCH_ELEMENT_COUNT = 2**24  # The element count of the largest tensor of one batch.


def make_batch_symbolic(analysis: Analysis) -> Analysis:
    """Return the analysis of a copy of the diagram, whose Inputs take any batch size."""
    diagram = analysis.diagram.create_snapshot()
    for name, tensor in get_input_tensors(analysis).items():
        if get_static_value(tensor[0]) is not None:
            raw = diagram.nodes[name].params["shape"]
            sizes = raw[1:] if isinstance(raw, list) else [str(size) for size in tensor[1:]]
            set_params(Transaction(diagram), name, {"shape": ["sample_count", *sizes]})
    symbolic = analyze_diagram(diagram, analysis.size_overrides)
    if errors := symbolic.list_model_errors():
        raise DiagramError(f"The model must accept any batch size. {errors[0]}")
    return symbolic


def bind_sample_sizes(analysis: Analysis, inputs: Mapping[str, Field]) -> Analysis:
    """Return the analysis for one sample of `inputs`."""
    shapes = {name: (1, *item.sample_shape) for name, item in inputs.items()}
    sizes = infer_input_sizes(get_input_tensors(analysis), shapes)
    sized = analyze_diagram(analysis.diagram, analysis.size_overrides | sizes)
    if errors := sized.list_model_errors():
        raise DiagramError(f"The data does not suit the model. {errors[0]}")
    return sized


def iter_batch_results(
    analysis: Analysis,
    inputs: Mapping[str, Field],
    rows: Array,
    checkpoint: Path | None,
    progress: ProgressCallback,
    probes: Sequence[Probe] = (),
) -> Iterator[tuple[Array, Run]]:
    """Yield the row indices and the result of each batch. The batch size must be symbolic."""
    layers = UnfoldedGraph(bind_sample_sizes(analysis, inputs).top).layers.values()
    largest = max(
        prod(get_static_value(size) or 1 for size in tensor.shape)
        for layer in layers
        for tensor in layer.result.outputs
    )
    batches = np.array_split(rows, -(-len(rows) // max(_BATCH_ELEMENT_COUNT // largest, 1)))
    for index, batch in enumerate(batches):
        progress(index / len(batches), "Running the model")
        arrays = {name: item.read_rows(batch) for name, item in inputs.items()}
        yield batch, run_inference(analysis, arrays, probes=probes, checkpoint=checkpoint)
