"""The outputs of a model, with the activation and the layer that determine each one's loss."""

from typing import NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.layers.activation import Softmax
from haibal_gui.layers.bases import ElementwiseLayer, IdentityBase
from haibal_gui.model.layer_classes import find_model_outputs

PROBABILITY_ACTIVATIONS = ("softmax", "sigmoid")


class Head(NamedTuple):
    """One output of the model."""

    name: str
    tensor: TensorSpec
    activation: str  # The last activation, or "linear".
    activation_path: NodePath  # The layer that computes the output.
    width_path: NodePath  # The layer that sets the size of the last axis.
    width_param: str | None  # The parameter of that layer that does, if any.

    @property
    def sample_sizes(self) -> tuple[int | None, ...]:
        """The sizes after the batch axis, with None for a symbolic size."""
        return tuple(map(get_static_value, self.tensor.shape[1:]))

    @property
    def width(self) -> int | None:
        return self.sample_sizes[-1] if self.sample_sizes else 1


def find_heads(analysis: Analysis) -> list[Head]:
    """Return the outputs of an error-free `analysis`, in the model's order."""
    graph, heads = UnfoldedGraph(analysis.top), []
    for node in find_model_outputs(analysis.top.graph):
        path = _find_producer(graph, (node.name,), analysis.top.locate((node.name,)))
        while _is_identity(graph.layers[path]):
            path = graph.get_operands(path)[0].source.path
        width_path = path
        while isinstance(graph.bind_layer(width_path), ElementwiseLayer):
            width_path = graph.get_operands(width_path)[0].source.path
        params = graph.layers[width_path].result.config.values
        width_param = next((name for name in ("units", "filters") if name in params), None)
        tensor = analysis.top.results[node.name].outputs[0]
        activation = _get_activation(graph, path)
        heads.append(Head(node.name, tensor, activation, path, width_path, width_param))
    return heads


def _find_producer(graph: UnfoldedGraph, path: NodePath, node: ResolvedNode | None) -> NodePath:
    """Return `path`, or for a subnet instance the path of the layer behind its first output."""
    assert node is not None
    if not (repeats := node.result.subnet_analyses):
        return path
    inner_name = find_model_outputs(repeats[-1].graph)[0].name
    inner_path = (*path, *[len(repeats) - 1] * (len(repeats) > 1), inner_name)
    return _find_producer(graph, inner_path, graph.root.locate(inner_path))


def _is_identity(layer: ResolvedNode) -> bool:
    layer_class = layer.result.config.layer_class
    return not layer_class.is_computational or issubclass(layer_class, IdentityBase)


def _get_activation(graph: UnfoldedGraph, path: NodePath) -> str:
    layer = graph.bind_layer(path)
    if isinstance(layer, Softmax):
        return "softmax"
    # Rearranged, pooled or averaged probabilities are still probabilities.
    is_averaging = layer.category in ("Reshaping", "Pooling") or layer.type_name == "Average"
    if is_averaging or _is_identity(graph.layers[path]):
        activations = {_get_activation(graph, x.source.path) for x in graph.get_operands(path)}
        return next((x for x in PROBABILITY_ACTIVATIONS if activations == {x}), "linear")
    return str(getattr(layer, "activation", "linear"))
