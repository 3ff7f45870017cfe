"""Mark the imported nodes whose Keras result cannot be reproduced, so that each is an error."""

import re
from collections.abc import Iterator
from typing import Any

from haibal_gui.core.layer.config import UNSUPPORTED
from haibal_gui.importers.keras.graph_translator import GraphTranslator
from haibal_gui.importers.keras.masks import has_mask_source
from haibal_gui.importers.keras.normalized_model import NormalizedLayer
from haibal_gui.importers.keras.recurrent import get_cells
from haibal_gui.importers.keras.version_semantics import KerasInfo, iter_layers
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.nodes import Node, replace

_THEANO_PADDING = (
    'Theano aligns padding="same" differently for pooling, strides above 1 and even kernel sizes. '
    "Set padding to the amounts that Theano used."
)
_BILINEAR = (
    'The backend that saved this file may sample interpolation="bilinear" without half-pixel '
    "centers, as TensorFlow 1 does. Ignore this if the model ran on TensorFlow 2."
)
_RANDOM_CROP = (
    "This was RandomCrop, whose inference result depends on the Keras version. It is now a crop "
    "to the aspect ratio and a resize, as in Keras 2.7 to 2.15. Keep it, or use CenterCrop."
)
_STATEFUL = (
    "A layer with stateful=true is called more than once, and Keras starts each call from the "
    "final state of the previous one. Set return_state, and wire that state to initial_state."
)
_MASKED_STACK = (
    "Stacked cells with go_backwards=true receive a padding mask, which would have to be reversed "
    "for the cells after the first. Reverse the input instead of setting go_backwards."
)
_REVERSED_STATES = (
    "Keras before 2.2.3 lists the states of stacked cells from the last cell to the first. "
    "Rewire the state inputs and outputs, which are in cell order here."
)


def mark_unsupported(
    translator: GraphTranslator, keras_info: KerasInfo, major_version: int
) -> None:
    """Set the `unsupported` parameter to the reason, on each node that has one."""
    masked_stacks = set(_find_masked_backward_stacks(translator))
    for graph_id, nodes in translator.builder.nodes.items():
        for node in nodes.values():
            layer = translator.source_layers[graph_id].get(node.name)
            reasons = list(_find_backend_differences(node, keras_info))
            reasons += _find_version_differences(layer, keras_info, major_version) if layer else ()
            if (graph_id, node.name) in masked_stacks:
                reasons.append(_MASKED_STACK)
            if node.shares and _is_stateful(translator, node):
                reasons.append(_STATEFUL)
            if reasons:
                nodes[node.name] = replace(node, params=node.params | {UNSUPPORTED: reasons[0]})


def _find_backend_differences(node: Node, keras_info: KerasInfo) -> Iterator[str]:
    for type_name, params in iter_layers(node.type, node.params):
        if keras_info.backend == "theano" and params.get("padding") == "same":
            kernel_sizes = _to_list(params.get("kernel_size"))
            is_odd = all(isinstance(size, int) and size % 2 for size in kernel_sizes)
            if not is_odd or "strides" in params:
                yield _THEANO_PADDING
        is_tensorflow_2 = keras_info.version.startswith("2.3") and keras_info.version.endswith(
            "-tf"
        )
        is_bilinear = type_name == "UpSampling2D" and params.get("interpolation") == "bilinear"
        if is_bilinear and keras_info.is_older_than(2, 4) and not is_tensorflow_2:
            yield _BILINEAR


def _find_version_differences(
    layer: NormalizedLayer, keras_info: KerasInfo, major_version: int
) -> Iterator[str]:
    while isinstance(wrapped := layer.config.get("layer"), NormalizedLayer):
        layer = wrapped
    if layer.original_class_name == "RandomCrop" and (
        major_version > 2 or keras_info.is_older_than(2, 7)
    ):
        yield _RANDOM_CROP
    if layer.model and get_cells(layer):
        exposes_states = len(layer.model.inputs) > 1 or len(layer.model.outputs) > 1
        if exposes_states and (
            keras_info.is_older_than(2, 2) or re.match(r"2\.2\.[0-2]\b", keras_info.version)
        ):
            yield _REVERSED_STATES


def _find_masked_backward_stacks(translator: GraphTranslator) -> Iterator[tuple[GraphId, str]]:
    stacks = [
        (graph_id, name)
        for graph_id, layers in translator.source_layers.items()
        for name, layer in layers.items()
        if layer.model and layer.config.get("go_backwards")
    ]
    analyses = translator.builder.analyze_graphs() if stacks and has_mask_source(translator) else {}
    for graph_id, name in stacks:
        wires = (
            translator.builder.nodes[graph_id][name].list_wires() if graph_id in analyses else []
        )
        if any(
            (tensor := analyses[graph_id].get_tensor(wire)) and tensor.mask_rank for wire in wires
        ):
            yield graph_id, name


def _is_stateful(translator: GraphTranslator, node: Node) -> bool:
    """Whether the node's layer, or any layer in its subnet, keeps state between calls."""
    pending, visited_graphs = [node], set[str]()
    for current in pending:
        if any(params.get("stateful") for _, params in iter_layers(current.type, current.params)):
            return True
        if current.type in translator.builder.nodes and current.type not in visited_graphs:
            visited_graphs.add(current.type)
            pending += translator.builder.nodes[current.type].values()
    return False


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
