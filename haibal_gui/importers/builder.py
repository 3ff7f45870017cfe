"""The builder through which every importer constructs a diagram."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.sizes.traced import to_json
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.bases import TrainableLayer
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.matching_rules import MatchingRule
from haibal_gui.model.nodes import DiagramMetadata, Node, Subnet, Wire, replace

# The default symbol of each axis after the batch axis, by the number of those axes.
_AXIS_SYMBOLS = {1: "T", 2: "TC", 3: "HWC", 4: "DHWC", 5: "TDHWC"}


class NodeLocation(NamedTuple):
    """A node's path from the top-level graph, and the graph that contains the node."""

    path: tuple[str, ...]
    graph_id: GraphId


class DiagramBuilder:
    """Collects the nodes, subnets, ties and weight bindings of one imported model.

    `source` names the model in error messages. The top-level graph is None. A pass may replace
    or delete entries of `nodes`, but adds them only through `add_node`.
    """

    def __init__(self, source: object) -> None:
        self.nodes: dict[GraphId, dict[str, Node]] = {}
        self._source = source
        self._node_count = 0
        self._reserved_names: dict[GraphId, set[str]] = {}
        self._node_names: dict[GraphId, UniqueNameGenerator] = {}
        self._subnet_names = UniqueNameGenerator(LAYER_REGISTRY, first_index=2)
        self._symbols = UniqueNameGenerator(first_index=2, separator="")
        self._matching_rules: list[dict[str, Any]] = []
        self._analyses: dict[GraphId, GraphAnalysis] = {}
        self._subnet_has_weights: dict[str, bool] = {}
        self._add_graph(None)

    def build_diagram(self, checkpoint: dict[str, Any] | None = None) -> Diagram:
        """Return the diagram. `checkpoint` references the file that `bind_weights` refers to."""
        subnets = {graph_id: Subnet() for graph_id in self.nodes if graph_id is not None}
        if checkpoint is not None:
            checkpoint = checkpoint | {"matching": list(self._matching_rules)}
        graphs = {graph_id: nodes.values() for graph_id, nodes in self.nodes.items()}
        return Diagram(DiagramMetadata({}, subnets, checkpoint), graphs)

    # Subnets and nodes

    def add_subnet(self, preferred_name: str) -> str:
        """Add an empty subnet and return its name, which is its graph id and its instances'
        type.
        """
        name = self._subnet_names.generate_name(preferred_name)
        self._add_graph(name)
        return name

    def _add_graph(self, graph_id: GraphId) -> None:
        self.nodes[graph_id], self._reserved_names[graph_id] = {}, set()
        self._node_names[graph_id] = UniqueNameGenerator(
            self.nodes[graph_id], self._reserved_names[graph_id], first_index=2
        )

    def reserve_node_names(self, graph_id: GraphId, names: Iterable[str]) -> None:
        """Exclude `names` from generated names, so that nodes can keep their source names."""
        self._reserved_names[graph_id].update(names)

    def generate_node_name(self, graph_id: GraphId, preferred_name: str) -> str:
        return self._node_names[graph_id].generate_name(preferred_name)

    def add_node(
        self,
        graph_id: GraphId,
        name: str,
        type_name: str,
        params: dict[str, Any],
        inputs: dict[str, tuple[Wire, ...]],
        *,
        tied_to: str | None = None,
        order: float | None = None,
    ) -> None:
        """Add a node under a reserved or generated `name`, by default last in file order.

        `tied_to` names the node on the same graph whose weights it uses.
        """
        self._node_count += 1
        if self._node_count > limits.MAX_NODE_COUNT:
            raise FileError(
                f"{self._source} has more than the limit of {limits.MAX_NODE_COUNT:,} nodes."
            )
        nodes = self.nodes[graph_id]
        shares = (tied_to,) if tied_to else None
        order = len(nodes) if order is None else order
        nodes[name] = Node(name, type_name, params, inputs, shares=shares, order=order)

    def list_node_names(self, graph_id: GraphId, type_name: str) -> list[str]:
        return [node.name for node in self.nodes[graph_id].values() if node.type == type_name]

    # Size symbols and placeholders

    def symbolize_shape(self, shape: Sequence[Any]) -> list[Any]:
        """Replace each None in `shape` with `batch` on axis 0, and a new symbol elsewhere."""
        if not shape:
            return []
        batch_size, *sizes = shape
        symbols = _AXIS_SYMBOLS.get(len(sizes), "N" * len(sizes))
        if len(sizes) > 1 and sizes[0] is not None and sizes[-1] is None:  # channels_first
            symbols = "C" + symbols[:-1]
        symbolic_sizes = [
            self._symbols.generate_name(symbol) if size is None else size
            for size, symbol in zip(sizes, symbols, strict=True)
        ]
        return ["batch" if batch_size is None else batch_size, *symbolic_sizes]

    def define_placeholder(
        self,
        class_name: str,
        config: dict[str, Any],
        output_shapes: Mapping[int, Sequence[Any] | None],
        dtypes: set[str],
    ) -> tuple[dict[str, Any], dict[int, str | None]]:
        """Return a Placeholder's parameters, and its output port for each source output index.

        `output_shapes` has the shape, or None if unknown, for each output index that is in use.
        `dtypes` are the known data types of those outputs.
        """
        indexes = sorted(output_shapes)[: limits.MAX_OUTPUT_COUNT]
        shapes = [shape for index in indexes if (shape := output_shapes[index]) is not None]
        params: dict[str, Any] = {"class_name": class_name}
        if len(shapes) == len(indexes):
            params["output_shapes"] = [self.symbolize_shape(shape) for shape in shapes]
        elif len(indexes) > 1:
            params["outputs"] = len(indexes)
        if len(dtypes) == 1 and dtypes <= DTYPE_BYTES.keys() - {"float32"}:
            (params["dtype"],) = dtypes
        ports = {index: f"output_{port}" if port else None for port, index in enumerate(indexes)}
        return params | {"config": config}, ports

    # Shape inference

    def analyze_graphs(self) -> dict[GraphId, GraphAnalysis]:
        """Infer shapes for the current nodes, and return the first instance of each graph.

        The methods below use the result of the latest call.
        """
        pending = [Analysis(self.build_diagram()).top]
        self._analyses, self._subnet_has_weights = {}, {}
        for graph_analysis in pending:
            if self._analyses.setdefault(graph_analysis.graph_id, graph_analysis) is graph_analysis:
                pending += [
                    inner
                    for result in graph_analysis.results.values()
                    for inner in result.subnet_analyses
                ]
        return self._analyses

    def fill_subnet_input_shapes(self) -> None:
        """Give each subnet Input that has no `shape` the shape that its first instance receives."""
        for graph_id, graph_analysis in self._analyses.items():
            nodes = self.nodes[graph_id]
            for name, tensor in graph_analysis.input_tensors.items():
                if "shape" not in nodes[name].params:
                    shape = [to_json(size) for size in tensor.shape]
                    nodes[name] = replace(nodes[name], params={"shape": shape} | nodes[name].params)

    # Weight bindings and ties

    def bind_weights(
        self,
        path: tuple[str, ...],
        key_prefix: str,
        layout: str,
        arrays: Mapping[str, Any] | None = None,
    ) -> None:
        """Match the layer at `path` to the checkpoint's arrays under `key_prefix`, in `layout`.

        `arrays` gives an array expression for each weight instead, and `key_prefix` is a label.
        """
        self._matching_rules.append(MatchingRule(path, key_prefix, layout, arrays=arrays).to_json())

    def iter_weight_owners(
        self, graph_id: GraphId = None, parent_path: tuple[str, ...] = ()
    ) -> Iterator[NodeLocation]:
        """Yield the layers and subnet instances that have weights and are not tied."""
        for node in self.nodes[graph_id].values():
            if not node.shares and self._has_weights(graph_id, node):
                path = (*parent_path, node.name)
                yield NodeLocation(path, graph_id)
                if node.type not in LAYER_REGISTRY and len(parent_path) < limits.MAX_NESTING_DEPTH:
                    yield from self.iter_weight_owners(node.type, path)

    def remove_weightless_ties(self) -> None:
        """Untie each node whose `tied_to` node has no weights. Call it before `tie_weights`."""
        for graph_id, nodes in self.nodes.items():
            for node in nodes.values():
                if node.shares and not self._has_weights(graph_id, nodes[str(node.shares[0])]):
                    nodes[node.name] = replace(node, shares=None)

    def tie_weights(self, locations: Iterable[NodeLocation]) -> None:
        """Make the nodes at `locations`, on any graphs, use one set of weights.

        `shares` can point into a subnet but not out of one, so the deepest node is the owner. A
        node that cannot reach it gets the unknown parameter `weights_shared_with`, to be reported.
        """
        untied = [location for location in locations if not self._is_tied(location.path)]
        if len(untied) < 2:
            return
        owner_path, owner_graph_id = max(untied, key=lambda location: len(location.path))
        for path, graph_id in untied:
            if (graph_id, path[-1]) == (owner_graph_id, owner_path[-1]):
                continue
            nodes, depth = self.nodes[graph_id], len(path) - 1
            if owner_path[:depth] != path[:depth]:
                params = nodes[path[-1]].params | {"weights_shared_with": format_path(owner_path)}
                nodes[path[-1]] = replace(nodes[path[-1]], params=params)
                continue
            for node in nodes.values():
                if node.name == path[-1] or node.shares == path[-1:]:
                    nodes[node.name] = replace(node, shares=owner_path[depth:])

    def _is_tied(self, path: tuple[str, ...]) -> bool:
        """Whether the node at `path`, or an instance that contains it, is tied."""
        graph_id: GraphId = None
        for name in path:
            node = self.nodes[graph_id][name]
            if node.shares:
                return True
            graph_id = node.type
        return False

    def _has_weights(self, graph_id: GraphId, node: Node) -> bool:
        if node.type not in LAYER_REGISTRY:
            if node.type not in self._subnet_has_weights:
                self._subnet_has_weights[node.type] = False  # Terminates a recursive subnet.
                self._subnet_has_weights[node.type] = any(
                    self._has_weights(node.type, inner) for inner in self.nodes[node.type].values()
                )
            return self._subnet_has_weights[node.type]
        result = (
            self._analyses[graph_id].results.get(node.name) if graph_id in self._analyses else None
        )
        if result and result.outputs:
            return bool(result.weights)
        return issubclass(LAYER_REGISTRY[node.type], TrainableLayer)
