"""Write a model as an .onnx file."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.embedded_diagram import embed_diagram
from haibal_gui.backends.onnx.lowering import LoweredModel
from haibal_gui.backends.onnx.metadata import METADATA_KEY, write_model_metadata
from haibal_gui.backends.onnx.protos import ExecutionPlan
from haibal_gui.backends.side_files import check_not_link, seal_binary_file
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.onnx_files import encode_field_header
from haibal_gui.serialization.atomic_write import replace_atomically
from haibal_gui.serialization.referenced_files import check_overwrite_allowed
from haibal_gui.weights.store import WeightStore

# A protobuf message is limited to 2 GiB, including the operators.
INLINE_WEIGHT_BYTES = 2 * 10**9
_ALIGNMENT_BYTES = 2**16  # Lets a runtime map each weight from the file, on any system.
_OPERATION = "export the model"

_Chunk = bytes | memoryview


def write_onnx(
    analysis: Analysis,
    path: Path,
    checkpoint: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write the model and its weights to `path`, and return notes for the user."""
    analysis.require_no_errors(_OPERATION)
    model = LoweredModel(analysis)
    if not model.outputs:
        raise DiagramError(f"Cannot {_OPERATION}. The diagram has no layers. Add an Input first.")
    plan = ExecutionPlan(
        model, {output.value: output.shape for output in model.outputs.values()}, _OPERATION
    )
    data_path = (
        path.with_name(f"{path.name}.data") if plan.weight_bytes > INLINE_WEIGHT_BYTES else None
    )
    check_overwrite_allowed(
        analysis.diagram, *filter(None, (path, data_path)), input_paths=[checkpoint]
    )
    store = WeightStore(analysis, checkpoint)
    with ExitStack() as exit_stack:
        temporary_path = exit_stack.enter_context(replace_atomically(path))
        inline: dict[str, Array] = {}
        if data_path is None:

            def store_inline(name: str, array: Array) -> Mapping[str, str]:
                inline[name] = array
                return {}

            proto = plan.build_proto(store, store_inline, progress)
        else:
            check_not_link(path, data_path)
            temporary_data_path = exit_stack.enter_context(replace_atomically(data_path))
            with temporary_data_path.open("wb") as stream:

                def write_external(name: str, array: Array) -> Mapping[str, str]:
                    stream.write(bytes(-stream.tell() % _ALIGNMENT_BYTES))
                    location = {"location": data_path.name, "offset": str(stream.tell())}
                    return {**location, "length": str(stream.write(array.data))}

                proto = plan.build_proto(store, write_external, progress)
            seal_binary_file(temporary_data_path, data_path)
        write_model_metadata(proto, analysis.diagram.metadata.extra.get(METADATA_KEY))
        embed_diagram(proto, analysis, plan.weight_expressions)
        progress(1, f"Writing {path.name}")
        with temporary_path.open("wb") as file:
            file.writelines(_serialize_model(proto, inline))
    data_notes = (
        [f"The weights are in {data_path.name}. Keep it beside {path.name}."] if data_path else []
    )
    return [*store.collect_notes(), *data_notes]


def _serialize_model(proto: ModelProto, weights: Mapping[str, Array]) -> list[_Chunk]:
    """Serialize `proto` with `weights` embedded, as chunks that reference the arrays.

    Protobuf would copy every weight three times while holding the GIL.
    """
    graph, initializer_chunks = proto.graph, list[_Chunk]()
    for tensor in graph.initializer:
        raw = []
        if tensor.name in weights:
            tensor.ClearField("data_location")
            raw = _encode_field(
                TensorProto.RAW_DATA_FIELD_NUMBER,
                [weights[tensor.name].view("uint8").data.cast("B")],
            )
        initializer_chunks += _encode_field(
            GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *raw]
        )
    graph.ClearField("initializer")
    graph_chunks = _encode_field(
        ModelProto.GRAPH_FIELD_NUMBER, [graph.SerializeToString(), *initializer_chunks]
    )
    proto.ClearField("graph")
    return [proto.SerializeToString(), *graph_chunks]


def _encode_field(number: int, content: list[_Chunk]) -> list[_Chunk]:
    return [encode_field_header(number, sum(map(len, content))), *content]
