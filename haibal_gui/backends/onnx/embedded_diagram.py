"""The copy of the diagram that an exported model carries, so that it reopens as the same layers."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.algebra import SymbolicSize
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.file_references import TRAINING_KEY
from haibal_gui.model.layer_classes import ANNOTATION_TYPES
from haibal_gui.model.matching_rules import MatchingRule
from haibal_gui.model.nodes import Node, RunSetup, replace
from haibal_gui.serialization import diagram_json
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.derived_arrays import ArrayExpression, list_expression_keys

PROPERTY_PREFIX = "haibal_gui."
_DIAGRAM_PROPERTY, _DIGEST_PROPERTY = f"{PROPERTY_PREFIX}diagram", f"{PROPERTY_PREFIX}digest"
_WEIGHTS_PROPERTY = f"{PROPERTY_PREFIX}weights"


def embed_diagram(
    proto: ModelProto, analysis: Analysis, expressions: Mapping[WeightKey, ArrayExpression | None]
) -> None:
    """Store the diagram in `proto`, unless an expression is None.

    `expressions` computes each exported weight from the initializers. Notes, file references,
    probes and training settings are private to the diagram file, and are left out.
    """
    if None in expressions.values():
        return
    arrays: dict[NodePath, dict[str, Any]] = {}
    for path, _, weight in iter_owned_weights(analysis.top):
        zeros = ["broadcast", list(weight.sizes), ["values", [0]]]  # No output depends on it.
        arrays.setdefault(path, {})[weight.name] = expressions.get(
            WeightKey(path, weight.name), zeros
        )
    exported_paths = {key.path for key in expressions}
    rules = [
        MatchingRule(path, f"{format_path(path)}.", "keras", arrays=layer_arrays)
        if path in exported_paths
        else MatchingRule(path, None)
        for path, layer_arrays in arrays.items()
    ]
    diagram = analysis.diagram
    sizes = {
        name: str(value) if isinstance(value, SymbolicSize) else value
        for name, value in analysis.size_overrides.items()
    }
    metadata = replace(
        diagram.metadata,
        variables=diagram.metadata.variables | sizes,
        checkpoint={"matching": [rule.to_json() for rule in rules]},
        run_setup=RunSetup(),
        extra={key: x for key, x in diagram.metadata.extra.items() if key != TRAINING_KEY},
    )
    graphs = {
        graph_id: [
            _remove_weight_sources(node)
            for node in diagram.get_graph(graph_id).nodes.values()
            if node.type not in ANNOTATION_TYPES
        ]
        for graph_id in diagram.get_graph_ids()
    }
    text = diagram_json.to_text(Diagram(metadata, graphs))
    names = {key for x in expressions.values() if x for key in list_expression_keys(x)}
    flags = "".join(str(int(tensor.name in names)) for tensor in proto.graph.initializer)
    digest = _compute_digest(proto.graph, text, flags, numpy_helper.to_array)
    properties = {_DIAGRAM_PROPERTY: text, _WEIGHTS_PROPERTY: flags, _DIGEST_PROPERTY: digest}
    for key, value in properties.items():
        proto.metadata_props.add(key=key, value=value)


def _remove_weight_sources(node: Node) -> Node:
    if node.type != "DefineWeights":
        return node
    return replace(node, params={k: x for k, x in node.params.items() if k in ("name", "index")})


def find_embedded_diagram(
    proto: ModelProto, read_tensor: Callable[[TensorProto], Array]
) -> str | None:
    """Return the diagram's JSON, or None if there is none or another tool changed the graph."""
    properties = {entry.key: entry.value for entry in proto.metadata_props}
    text, flags = properties.get(_DIAGRAM_PROPERTY), properties.get(_WEIGHTS_PROPERTY)
    if not isinstance(text, str) or not isinstance(flags, str):
        return None
    if len(flags) != len(proto.graph.initializer):
        return None
    digest = _compute_digest(proto.graph, text, flags, read_tensor)
    return text if digest == properties.get(_DIGEST_PROPERTY) else None


def _compute_digest(
    graph: GraphProto, text: str, weight_flags: str, read_tensor: Callable[[TensorProto], Array]
) -> str:
    """Hash all but the values of the initializers that have a "1" in `weight_flags`."""
    digest = sha256(text.encode())
    for message in (*graph.input, *graph.output, *graph.node):
        digest.update(message.SerializeToString(deterministic=True))
    for tensor, flag in zip(graph.initializer, weight_flags, strict=True):
        digest.update(repr((tensor.name, flag, tensor.data_type, list(tensor.dims))).encode())
        if flag != "1":
            array = read_tensor(tensor)
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
    return digest.hexdigest()
