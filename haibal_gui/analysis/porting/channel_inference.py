"""Infer whether a PyTorch model has the last axis of a tensor first, as the channels of an image.

Only a convolution or pooling layer is proof. Each function returns None if there is no evidence.
"""

from collections.abc import Iterator

from haibal_gui.analysis.porting.unfolded_graph import TensorRef, UnfoldedGraph
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.node_paths import NodePath

_IMAGE_CHANNEL_COUNTS = (2, 3, 4)
_MINIMUM_IMAGE_RANK = 4


def could_be_image(rank: int, channel_count: object) -> bool:
    """Return whether a tensor with this `rank` and last size is plausibly a channels-last image."""
    return rank >= _MINIMUM_IMAGE_RANK and channel_count in _IMAGE_CHANNEL_COUNTS


def infer_from_producers(
    graph: UnfoldedGraph, tensor: TensorRef, data_format: str = "channels_last"
) -> bool | None:
    """Return whether the layers that produce or share `tensor` prove that it has `data_format`."""
    worklist, visited, conclusion = [tensor], {tensor}, None
    for output in worklist:
        layer = graph.bind_layer(output.path)
        if proven_format := layer.get_proven_data_format():
            return proven_format == data_format
        if not _is_axis_preserving(graph, output):
            # A learned or explicitly permuted last axis is the last in PyTorch too.
            result = graph.layers[output.path].result
            conclusion = (
                False if result.weights or _is_last_axis_moved(graph, output) else conclusion
            )
            continue
        rank = graph.get_tensor(output).rank
        for operand in graph.get_operands(output.path):
            if operand.tensor.rank >= rank and operand.source not in visited:
                visited.add(operand.source)
                worklist.append(operand.source)
    for output in worklist:
        for consumer in graph.get_consumers(output):
            if proven_format := graph.bind_layer(consumer).get_proven_data_format():
                return proven_format == data_format
    return conclusion


def infer_from_consumers(graph: UnfoldedGraph, tensor: TensorRef) -> bool | None:
    """Return whether the layers downstream of `tensor` prove that it is channels last."""
    conclusion = None
    for path in _iter_final_consumers(graph, tensor):
        if proven_format := graph.bind_layer(path).get_proven_data_format():
            return proven_format == "channels_last"
        conclusion = False
    return conclusion


def _iter_final_consumers(graph: UnfoldedGraph, tensor: TensorRef) -> Iterator[NodePath]:
    """Yield the nearest layers downstream of `tensor` that interpret or rearrange its axes."""
    worklist, visited = [tensor], set[NodePath]()
    for output in worklist:
        for path in graph.get_consumers(output):
            if path in visited:
                continue
            visited.add(path)
            is_proof = graph.bind_layer(path).get_proven_data_format()
            if not is_proof and _is_axis_preserving(graph, TensorRef(path)):
                output_count = len(graph.layers[path].result.outputs)
                worklist += [TensorRef(path, index) for index in range(output_count)]
            else:
                yield path


def _is_axis_preserving(graph: UnfoldedGraph, output: TensorRef) -> bool:
    """Return whether the last axis of `output` has the same meaning as that of its input."""
    result, operands = graph.layers[output.path].result, graph.get_operands(output.path)
    if not operands:
        return False
    # The class attribute ignores parameters: slicing or gating channels still yields channels.
    feature_order = graph.bind_layer(output.path).feature_order
    if feature_order in (FeatureOrder.PRESERVES, FeatureOrder.CONCATENATES):
        return True
    if feature_order is FeatureOrder.FORWARDS:
        has_same_rank = graph.get_tensor(output).rank == operands[0].tensor.rank
        return graph.forwards_last_axis(output) or (
            has_same_rank and not _is_last_axis_moved(graph, output)
        )
    is_reshape = feature_order is FeatureOrder.REGROUPS
    return not is_reshape and not result.weights and graph.forwards_last_axis(output)


def _is_last_axis_moved(graph: UnfoldedGraph, output: TensorRef) -> bool:
    """Return whether the last size of `output` is copied from another axis of the input."""
    origin_axis = graph.find_last_axis_origin(output)
    return origin_axis is not None and not graph.forwards_last_axis(output)
