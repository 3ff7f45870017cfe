"""Reproduce what older Keras versions and backends computed differently."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from haibal_gui.core.layer.config import DTYPE_POLICY
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.keras.graph_translator import GraphTranslator
from haibal_gui.importers.keras.masks import has_mask_source
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.nodes import Wire, replace


class KerasInfo(NamedTuple):
    """The Keras version and backend that a file states. Each may be empty."""

    version: str = ""
    backend: str = ""

    def is_older_than(self, *version: int) -> bool:
        version_match = re.match(r"(\d{1,9})\.(\d{1,9})", self.version)
        return bool(version_match and (int(version_match[1]), int(version_match[2])) < version)


def apply_version_semantics(translator: GraphTranslator, keras_info: KerasInfo, major: int) -> None:
    """Adjust the nodes whose results differ in the Keras version that saved the file."""
    has_masks = has_mask_source(translator)
    masked = has_masks and not keras_info.is_older_than(2, 10)
    # "2.2.4-tf" is TensorFlow 1 or 2. Standalone Keras kept TensorFlow 1's behaviour.
    is_standalone = keras_info.backend == "tensorflow" and not keras_info.version.endswith("-tf")
    for graph_id, nodes in translator.builder.nodes.items():
        upsampling_names = []
        for node in list(nodes.values()):
            extra_params: dict[str, Any] = {}
            is_bilinear = node.params.get("interpolation") == "bilinear"
            is_doubling = node.type == "UpSampling2D" and "size" not in node.params
            if is_bilinear and is_doubling and is_standalone and keras_info.is_older_than(2, 4):
                upsampling_names.append(node.name)
            policy = node.params.get(DTYPE_POLICY)
            # Identity only rounds to its dtype. A Cast does too, but would drop a mask.
            if node.type == "Identity" and policy in DTYPE_BYTES and not has_masks:
                nodes[node.name] = replace(node, type="Cast", params={"dtype": policy})
            can_mask_all_keys = masked or "attention_mask" in node.inputs
            if major == 2 and node.type == "MultiHeadAttention" and can_mask_all_keys:
                extra_params["zero_blind_queries"] = False
            if extra_params:
                nodes[node.name] = replace(node, params=node.params | extra_params)
        if upsampling_names:
            _emulate_tensorflow_1_upsampling(translator.builder, graph_id, upsampling_names)


def iter_layers(type_name: Any, params: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the type and parameters of a node's layer, and of the layers that it wraps."""
    while isinstance(type_name, str) and isinstance(params, dict):
        yield type_name, params
        inner = params.get("layer")
        type_name, params = (
            (inner.get("type"), inner.get("params")) if type(inner) is dict else (0, 0)
        )


def _emulate_tensorflow_1_upsampling(
    builder: DiagramBuilder, graph_id: GraphId, upsampling_names: list[str]
) -> None:
    """Express TensorFlow 1's 2x bilinear upsampling as nearest upsampling and average pooling."""
    nodes = builder.nodes[graph_id]
    pooling_names = {
        name: builder.generate_node_name(graph_id, f"{name}_bilinear") for name in upsampling_names
    }
    for node in nodes.values():
        if not pooling_names.keys().isdisjoint(node.get_sources()):
            inputs = {
                port: tuple(
                    Wire(pooling_names[w.node]) if w.node in pooling_names else w for w in wires
                )
                for port, wires in node.inputs.items()
            }
            nodes[node.name] = replace(node, inputs=inputs)
    for name, pooling_name in pooling_names.items():
        node = nodes[name]
        params = {key: value for key, value in node.params.items() if key != "interpolation"}
        nodes[name] = replace(node, params=params)
        pooling = {"pool_size": 2, "strides": 1, "padding": "same"}
        pooling |= {key: params[key] for key in params.keys() & {"data_format"}}
        pooling_inputs: dict[str, tuple[Wire, ...]] = {"input": (Wire(name),)}
        builder.add_node(
            graph_id,
            pooling_name,
            "AveragePooling2D",
            pooling,
            pooling_inputs,
            order=node.order + 0.25,
        )
