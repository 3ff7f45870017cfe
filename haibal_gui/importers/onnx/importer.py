"""Convert an ONNX file to a diagram, with the file as its checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from haibal_gui.backends.onnx.embedded_diagram import find_embedded_diagram
from haibal_gui.backends.onnx.metadata import METADATA_KEY, read_model_metadata
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath
from haibal_gui.editing.folding import fold_repeated_blocks
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.onnx.constants import add_constant_nodes
from haibal_gui.importers.onnx.graph import OperatorGraph
from haibal_gui.importers.onnx.graph_reader import GraphReader
from haibal_gui.importers.onnx.node_emitter import NodeEmitter, assign_scopes
from haibal_gui.importers.onnx.patterns import LAYER_PATTERNS, PATTERNS
from haibal_gui.importers.onnx.patterns.channels_last import convert_to_channels_last
from haibal_gui.importers.onnx.rewriting import apply_patterns
from haibal_gui.importers.onnx.translations import translate_operators
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.model.original_paths import read_original_paths, write_original_paths
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.arrays.array_file import ArrayFile, translate_read_errors
from haibal_gui.serialization.arrays.onnx_files import read_onnx_model
from haibal_gui.serialization.json_files import parse_json
from haibal_gui.serialization.referenced_files import build_file_record


class ImportedModel(NamedTuple):
    diagram: Diagram
    # The file's name for the value at each layer path and output. None is the first output.
    source_names: dict[tuple[NodePath, str | None], str]


def read_operator_graph(
    path: Path, variable_keys: Iterable[str] = ()
) -> tuple[ModelProto, OperatorGraph]:
    """Return the model without its weights, and its graph before any layer is recovered."""
    model, arrays = read_onnx_model(path)
    return model, _read_graph(model, ArrayFile(path, arrays.items()), variable_keys)


def _read_graph(
    model: ModelProto, file: ArrayFile, variable_keys: Iterable[str] = ()
) -> OperatorGraph:
    with translate_read_errors(file.path):
        if model.functions:
            from onnx.inliner import inline_local_functions

            model = inline_local_functions(model)
        return GraphReader(model, file, variable_keys).graph


def recover_layers(graph: OperatorGraph) -> None:
    """Replace the operators and constants of `graph` by layers, where layers exist."""
    apply_patterns(graph, PATTERNS)
    translate_operators(graph)
    convert_to_channels_last(graph)
    apply_patterns(graph, LAYER_PATTERNS)
    add_constant_nodes(graph)


def convert_graph(graph: OperatorGraph, *, fold: bool = True) -> ImportedModel:
    """Return the diagram of `graph`, whose layers are recovered."""
    path = graph.file.path
    assign_scopes(graph)
    builder = DiagramBuilder(path)
    with translate_read_errors(path):
        emitter = NodeEmitter(graph, builder)
    diagram = builder.build_diagram(build_file_record(path, path.parent))
    flat_paths: dict[NodePath, NodePath] = {(name,): (name,) for name in diagram.nodes}
    if fold:
        # Folding keeps these paths current, which tells where each node went.
        diagram.metadata = write_original_paths(diagram.metadata, flat_paths, keep_unchanged=True)
        fold_repeated_blocks(Transaction(diagram), emitter.scope_paths)
        flat_paths |= {old: new for new, old in read_original_paths(diagram.metadata).items()}
    diagram.metadata = write_original_paths(diagram.metadata, {})
    source_names = {
        (flat_paths[wire.node,], wire.output): name for wire, name in emitter.source_names.items()
    }
    return ImportedModel(diagram, source_names)


def _parse_embedded_diagram(text: str, path: Path) -> Diagram:
    diagram = diagram_json.from_data(parse_json(text, path), path)
    rules = (diagram.metadata.checkpoint or {}).get("matching", [])
    checkpoint = build_file_record(path, path.parent) | {"matching": rules}
    diagram.metadata = replace(diagram.metadata, checkpoint=checkpoint)
    return diagram


def import_model(path: Path, *, fold: bool = True) -> ImportedModel:
    with pause_garbage_collection():
        model, arrays = read_onnx_model(path)
        file = ArrayFile(path, arrays.items())
        if text := find_embedded_diagram(model, lambda tensor: file.read_array(tensor.doc_string)):
            imported = ImportedModel(_parse_embedded_diagram(text, path), {})
        else:
            graph = _read_graph(model, file)
            recover_layers(graph)
            imported = convert_graph(graph, fold=fold)
    metadata = imported.diagram.metadata
    extra = metadata.extra | {METADATA_KEY: read_model_metadata(model)}
    imported.diagram.metadata = replace(metadata, extra=extra)
    return imported
