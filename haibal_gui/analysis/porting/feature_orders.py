"""Propagate PyTorch's feature order through a model, to find which weights must be permuted."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.channel_inference import (
    could_be_image,
    infer_from_consumers,
    infer_from_producers,
)
from haibal_gui.analysis.porting.unfolded_graph import Operand, TensorRef, UnfoldedGraph
from haibal_gui.analysis.weights.tying import find_weight_owner
from haibal_gui.core.layer.feature_order import (
    CHANNELS_FIRST,
    ORDER_PARAM,
    FeatureOrder,
    get_permutation,
)
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.tensors import Permutation, TensorSpec, WeightOrder

_MAXIMUM_FLAT_RANK = 3  # [batch, features] or [batch, time, features].


class Reordering(NamedTuple):
    """A permutation of a tensor's last axis, and the Flatten or Reshape that causes it."""

    permutation: Permutation
    cause: NodePath


class FeatureOrders:
    """The order of each layer's PyTorch weights, and the layers for which it cannot be decided."""

    def __init__(self, root: GraphAnalysis) -> None:
        self.graph = UnfoldedGraph(root)
        self.ambiguous_layers: list[NodePath] = []  # They need a `pytorch_order`.
        # The layers that no permutation of weights can correct, each with the cause.
        self.conflicts: dict[NodePath, NodePath] = {}
        self.causes: dict[NodePath, NodePath] = {}  # Of each layer whose weights are permuted.
        self._orders: dict[NodePath, WeightOrder] = {}
        self._reorderings: dict[TensorRef, Reordering] = {}
        self.unflattened: dict[NodePath, Permutation] = {}  # The order that a Reshape requires.
        for path, (_, _, result) in self.graph.layers.items():
            if ORDER_PARAM in result.config.values or result.config.layer_class.wrapped_param:
                self._decide_order(path)
        if self._reorderings or self.unflattened:
            self._assign_weight_orders(self._propagate_reorderings())

    def get_order(self, path: NodePath) -> WeightOrder:
        """Return the order of the PyTorch weights of the layer at `path`."""
        return self._orders.get(path, WeightOrder())

    def _decide_order(self, path: NodePath) -> None:
        """Record the permutation that starts or ends at a layer with a `pytorch_order`."""
        layer = self.graph.bind_layer(path)
        if ORDER_PARAM not in layer.params:
            return
        (operand,) = self.graph.get_operands(path)
        output = self.graph.get_tensor(TensorRef(path))
        data_format = vars(layer).get("data_format", "channels_last")
        if layer.feature_order is not FeatureOrder.REGROUPS:
            weight_axes = layer.get_indexed_axes()
            spans_image = len(weight_axes) > 1 and -1 in weight_axes
            has_weights = self.graph.layers[path].result.weights
            if spans_image and has_weights and self._is_channels_first(path, operand.tensor):
                self._set_order(path, path, channels_first=True)
        elif sizes := get_image_sizes(operand.tensor, output):
            if data_format == "channels_first":
                sizes.append(sizes.pop(0))
            permutation = get_permutation(sizes)
            if permutation and self._is_channels_first(path, operand.tensor, data_format):
                self._reorderings[TensorRef(path)] = Reordering(permutation, path)
        else:
            sizes = get_image_sizes(output, operand.tensor)
            # Splitting each time step into two axes yields attention heads, not an image.
            permutation = get_permutation(sizes) if len(sizes) >= operand.tensor.rank else ()
            if permutation and self._is_channels_first(path, output, is_output=True):
                self.unflattened[path] = permutation
                self._reorder_producers(operand.source, Reordering(permutation, path))

    def _is_channels_first(
        self,
        path: NodePath,
        image: TensorSpec,
        data_format: str = "channels_last",
        *,
        is_output: bool = False,
    ) -> bool:
        """Return whether PyTorch has the channels of `image`, at `path`, before its positions."""
        if chosen_order := getattr(self.graph.bind_layer(path), ORDER_PARAM):
            return bool(chosen_order == CHANNELS_FIRST)
        if is_output:
            is_channels_first = infer_from_consumers(self.graph, TensorRef(path))
        else:
            source = self.graph.get_operands(path)[0].source
            is_channels_first = infer_from_producers(self.graph, source, data_format)
        is_ambiguous = data_format == "channels_first" or could_be_image(image.rank, image[-1])
        if is_channels_first is None and is_ambiguous:
            self.ambiguous_layers.append(path)
        return bool(is_channels_first)

    def _reorder_producers(self, tensor: TensorRef, reordering: Reordering) -> None:
        """Permute the outputs of the layers that compute `tensor`, where their weights allow it."""
        width = self.graph.get_tensor(tensor)[-1]
        worklist, visited = [tensor], {tensor}
        for output in worklist:
            _, node, _ = self.graph.layers[output.path]
            if self._is_order_preserving(output):
                operands = self.graph.get_operands(output.path)
                sources = {x.source for x in operands if x.tensor[-1:] == (width,)}
                worklist += sources - visited
                visited |= sources
            elif self.graph.bind_layer(output.path).can_permute_output() and not node.shares:
                self._reorderings.setdefault(output, reordering)
                permutation, cause = self._reorderings[output]
                self._set_order(output.path, cause, output_features=permutation)

    def _is_order_preserving(self, output: TensorRef) -> bool:
        """Return whether the last axis of `output` has the order of the layer's input."""
        operands, tensor = self.graph.get_operands(output.path), self.graph.get_tensor(output)
        if not operands or not 2 <= tensor.rank <= _MAXIMUM_FLAT_RANK:
            return False
        match self.graph.bind_layer(output.path).get_feature_order():
            case FeatureOrder.PRESERVES:
                return True
            case FeatureOrder.FORWARDS:
                return self.graph.forwards_last_axis(output)
            case FeatureOrder.REGROUPS:
                return tensor[-1:] == operands[0].tensor[-1:]
        return False

    def _propagate_reorderings(self) -> list[NodePath]:
        """Extend `_reorderings` downstream. Return the layers that read a permuted tensor."""
        worklist, consumers = list(self._reorderings), dict.fromkeys(self.unflattened)
        for tensor in worklist:
            for path in self.graph.get_consumers(tensor):
                consumers[path] = None
                for index in range(len(self.graph.layers[path].result.outputs)):
                    output = TensorRef(path, index)
                    reordering = self._infer_output(output)
                    if reordering and reordering != self._reorderings.get(output):
                        self._reorderings[output] = reordering
                        worklist.append(output)
        return list(consumers)

    def _infer_output(self, output: TensorRef) -> Reordering | None:
        operands = self.graph.get_operands(output.path)
        reorderings = [self._reorderings.get(operand.source) for operand in operands]
        first = next(filter(None, reorderings), None)
        if first is None or self._is_order_preserving(output):
            return first
        if self.graph.bind_layer(output.path).get_feature_order() is not FeatureOrder.CONCATENATES:
            return None
        widths = [get_static_value(operand.tensor[-1]) for operand in operands]
        segments = [
            segment
            for reordering, width in zip(reorderings, widths, strict=True)
            for segment in (reordering.permutation if reordering else [(1, width or 0)])
        ]
        return None if None in widths else Reordering(tuple(segments), first.cause)

    def _assign_weight_orders(self, consumers: list[NodePath]) -> None:
        for path in consumers:
            operands = self.graph.get_operands(path)
            first = next(filter(None, (self._reorderings.get(x.source) for x in operands)), None)
            if not self._is_order_handled(path, operands):
                self.conflicts[path] = path if path in self.unflattened or not first else first[1]
            elif first and self._has_feature_weights(path):
                self._set_order(path, first.cause, input_features=first.permutation)
        self.conflicts |= dict(self._iter_tied_conflicts())

    def _is_order_handled(self, path: NodePath, operands: list[Operand]) -> bool:
        """Return whether the layer computes PyTorch's result once its weights are permuted."""
        permutations = [self._get_permutation(operand.source) for operand in operands]
        if path in self.unflattened:
            return permutations == [self.unflattened[path]]
        feature_order = self.graph.bind_layer(path).get_feature_order()
        if feature_order is FeatureOrder.CONSUMES:
            pairs = zip(operands, permutations, strict=True)
            return not any(permutation for operand, permutation in pairs if operand.port != "input")
        if feature_order is FeatureOrder.CONCATENATES:
            return TensorRef(path) in self._reorderings
        output = self.graph.get_tensor(TensorRef(path))
        pairs = zip(operands, permutations, strict=True)
        distinct = {permutation for x, permutation in pairs if x.tensor[-1:] == output[-1:]}
        return len(distinct) == 1 and self._is_order_preserving(TensorRef(path))

    def _get_permutation(self, tensor: TensorRef) -> Permutation:
        reordering = self._reorderings.get(tensor)
        return reordering.permutation if reordering else ()

    def _has_feature_weights(self, path: NodePath) -> bool:
        layer, weights = self.graph.bind_layer(path), self.graph.layers[path].result.weights
        if layer.get_feature_order() is FeatureOrder.CONSUMES:
            return bool(weights)
        return bool(weights) and layer.get_indexed_axes() == [-1]

    def _iter_tied_conflicts(self) -> Iterator[tuple[NodePath, NodePath]]:
        """Yield the layers that would need their shared weights in another order than the owner."""
        for path, (_, _, result) in self.graph.layers.items() if self._orders else ():
            if result.weights:
                owner = find_weight_owner(self.graph.root, path, result.weights[0].name)[0].path
                if self.get_order(path) != self.get_order(owner):
                    yield path, self.causes.get(path) or self.causes[owner]

    def _set_order(self, path: NodePath, cause: NodePath, **changes: Permutation | bool) -> None:
        self._orders[path] = self.get_order(path)._replace(**changes)  # type: ignore[arg-type]
        self.causes.setdefault(path, cause)


def get_image_sizes(image: TensorSpec, flat: TensorSpec) -> list[int]:
    """Return the trailing sizes of `image` that form the last axis of `flat`, if static."""
    first_axis = flat.rank - 1
    if not 2 <= flat.rank <= _MAXIMUM_FLAT_RANK or image.rank <= flat.rank:
        return []
    sizes = [size for size in image[first_axis:] if isinstance(size, int)]
    is_static = len(sizes) == image.rank - first_axis and prod(sizes) == flat[-1]
    return sizes if is_static and image[:first_axis] == flat[:-1] else []
