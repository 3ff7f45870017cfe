"""The layers of a model as one graph, with every subnet instance and repeat inlined."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from haibal_gui.analysis.graph_analysis import GraphAnalysis, ResolvedNode
from haibal_gui.analysis.provenance.tracing import AxisRef, find_source_axes, get_derivation_step
from haibal_gui.analysis.weights.tying import list_repeats
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import SizeOrigin
from haibal_gui.core.tensors import TensorSpec

if TYPE_CHECKING:
    import networkx as nx


class TensorRef(NamedTuple):
    """One output of one layer."""

    path: NodePath
    output_index: int = 0


class Operand(NamedTuple):
    """A tensor on an input port, and the layer output that produces it."""

    port: str
    tensor: TensorSpec
    source: TensorRef


class UnfoldedGraph:
    """A snapshot of the resolved layers under `root`. Edges are computed on first use."""

    def __init__(self, root: GraphAnalysis) -> None:
        self.root = root
        self.layers = dict(_iter_layers(root))
        self._operands: dict[NodePath, list[Operand]] = {}

    def get_operands(self, path: NodePath) -> list[Operand]:
        """Return the inputs of the layer at `path`, in port order."""
        if path not in self._operands:
            graph_analysis, node, _ = self.layers[path]
            self._operands[path] = [
                Operand(
                    input_ref.port, tensor, self.find_source(path, input_ref.port, input_ref.slot)
                )
                for input_ref, wire in node.iter_wires()
                if (tensor := graph_analysis.get_tensor(wire))
            ]
        return self._operands[path]

    def find_source(self, path: NodePath, port: str, slot: int = 0) -> TensorRef:
        """Return the layer output that feeds `port` of `path`, across subnet boundaries."""
        (axis,) = find_source_axes(self.root, path, [SizeOrigin(port, 0, slot)])
        while axis.path not in self.layers:
            (axis,) = get_derivation_step(self.root, axis)[1]
        return TensorRef(axis.path, axis.output)

    def get_consumers(self, source: TensorRef) -> list[NodePath]:
        """Return the layers that read `source`."""
        edges = self.digraph.succ[source.path].items()
        return [path for path, edge in edges if source.output_index in edge["output_indices"]]

    def find_reachable(
        self, sources: Iterable[NodePath], is_barrier: Callable[[NodePath], bool], *, upstream: bool
    ) -> set[NodePath]:
        """Return `sources` and the layers reachable from them without entering a barrier."""
        neighbors = self.digraph.pred if upstream else self.digraph.succ
        reachable = set(worklist := list(sources))
        for path in worklist:
            unvisited = [x for x in neighbors[path] if x not in reachable and not is_barrier(x)]
            reachable.update(unvisited)
            worklist += unvisited
        return reachable

    def find_last_axis_origin(self, output: TensorRef) -> int | None:
        """Return the input axis that the shape rule copies to the last axis of `output`, if any."""
        rank = self.get_tensor(output).rank
        step = get_derivation_step(self.root, AxisRef(*output, rank - 1))[0] if rank else None
        return next(iter(step.size.origins)).axis if step and step.is_passthrough else None

    def forwards_last_axis(self, output: TensorRef) -> bool:
        """Return whether the shape rule copies the input's last axis to the last of `output`."""
        origin_axis = self.find_last_axis_origin(output)
        if origin_axis is None:
            return False
        return origin_axis == self.get_operands(output.path)[0].tensor.rank - 1

    def get_tensor(self, output: TensorRef) -> TensorSpec:
        return self.layers[output.path].result.outputs[output.output_index]

    def bind_layer(self, path: NodePath) -> Layer:
        """Return the layer at `path` bound to its inputs, without any TimeDistributed wrapper."""
        result = self.layers[path].result
        layer: Layer = result.config.bind_inputs(result.inputs)
        return layer.unwrap_layer()

    @cached_property
    def digraph(self) -> nx.DiGraph[NodePath]:
        import networkx as nx

        digraph: nx.DiGraph[NodePath] = nx.DiGraph()
        digraph.add_nodes_from(self.layers)
        for path in self.layers:
            for operand in self.get_operands(path):
                digraph.add_edge(operand.source.path, path)
                attributes = digraph[operand.source.path][path]
                attributes.setdefault("output_indices", set()).add(operand.source.output_index)
        return digraph


def _iter_layers(graph_analysis: GraphAnalysis) -> Iterator[tuple[NodePath, ResolvedNode]]:
    """Yield the resolved layers in file order. Subnet instances and their ports are omitted."""
    layers_by_graph: dict[GraphAnalysis, list[tuple[NodePath, ResolvedNode]]] = {}
    for node in graph_analysis.graph.list_in_file_order():
        result = graph_analysis.results[node.name]
        for repeat_index, inner_analysis in list_repeats(result) if result.subnet_analyses else ():
            if inner_analysis not in layers_by_graph:
                layers_by_graph[inner_analysis] = list(_iter_layers(inner_analysis))
            for path, layer in layers_by_graph[inner_analysis]:
                yield (node.name, *repeat_index, *path), layer
        if result.outputs and not result.subnet_analyses and not result.is_subnet_port:
            yield (node.name,), ResolvedNode(graph_analysis, node, result)
