"""Convert a Keras model's JSON to a diagram."""

from pathlib import Path
from typing import Any

from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.keras.config_parser import KerasConfigParser, detect_major_version
from haibal_gui.importers.keras.graph_translator import GraphTranslator
from haibal_gui.importers.keras.masks import convert_masks
from haibal_gui.importers.keras.reshapes import simplify_reshapes
from haibal_gui.importers.keras.unsupported import mark_unsupported
from haibal_gui.importers.keras.version_semantics import KerasInfo, apply_version_semantics
from haibal_gui.importers.keras.weights import bind_stored_weights, tie_shared_layers
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.referenced_files import build_file_record

_UNKNOWN_KERAS = KerasInfo()


def import_model(
    data: dict[str, Any],
    source: object,
    container_info: KerasInfo = _UNKNOWN_KERAS,
    weights_file: Path | None = None,
) -> Diagram:
    """Return the diagram for the model JSON `data`, with `weights_file` as its checkpoint.

    `source` names the model in messages. `container_info` is the Keras version and backend that the
    enclosing file states.
    """
    with pause_garbage_collection():
        keras_info = KerasInfo(
            container_info.version or str(data.get("keras_version", "")),
            container_info.backend or str(data.get("backend", "")),
        )
        major = detect_major_version(data, keras_info.version)
        builder = DiagramBuilder(source)
        translator = GraphTranslator(
            KerasConfigParser(major, keras_info, source).parse_model(data), builder
        )
        unmasked_types = ["MultiHeadAttention"] * keras_info.is_older_than(2, 10)
        convert_masks(translator, major, unmasked_types)
        apply_version_semantics(translator, keras_info, major)
        simplify_reshapes(builder)
        has_ties = any(node.shares for node in builder.nodes[None].values())
        if weights_file or has_ties or len(builder.nodes) > 1:
            builder.analyze_graphs()
            builder.fill_subnet_input_shapes()  # A nested Sequential need not state its input.
            tie_shared_layers(translator)
            if weights_file:
                bind_stored_weights(translator, weights_file)
        mark_unsupported(translator, keras_info, major)
        checkpoint = build_file_record(weights_file, weights_file.parent) if weights_file else None
        return builder.build_diagram(checkpoint)
