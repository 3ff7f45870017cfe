"""The state shared by all graphs of one script: constants, and function or class definitions."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.codegen.python.constant_names import ConstantNamer, is_nameable
from haibal_gui.codegen.python.dataflow import TEMPORARY_NAMES
from haibal_gui.codegen.python.emitter import Emitter, TensorLayout
from haibal_gui.codegen.python.helper_sources import load_helpers
from haibal_gui.codegen.python.identifiers import (
    PYTHON_RESERVED_NAMES,
    IdentifierGenerator,
    to_identifier,
)
from haibal_gui.codegen.python.statements import Statement
from haibal_gui.core.lowering.source_expr import Name, SourceExpr, collect_names, to_expr
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.tensors import WeightOrder


class ScriptProgram:
    """Emits the top-level graph and every subnet that it calls."""

    def __init__(
        self, analysis: Analysis, emitter_class: type[Emitter], avoided_names: set[str]
    ) -> None:
        self.analysis, self.emitter_class = analysis, emitter_class
        self.metadata = analysis.diagram.metadata
        # Layer names that collide with the framework's generated names.
        self.avoided_names = avoided_names
        imported = [name for section in emitter_class.imports for name in section]
        script_names = (
            "WEIGHTS",
            "build_model",
            "model",
            *TEMPORARY_NAMES,
            *load_helpers(emitter_class.target),
        )
        self.namer = IdentifierGenerator(
            PYTHON_RESERVED_NAMES | emitter_class.reserved_names | {*imported, *script_names}
        )
        scope = analysis.top.scope
        self.constants = self.namer.generate_identifiers(
            {
                name: to_identifier(name, "value").upper()
                for name in scope
                if is_nameable(scope[name])
            }
        )
        self.constant_namer = ConstantNamer(scope, self.constants)
        self.sizes = {
            c: self.constant_namer.name_value(scope[name], name)
            for name, c in self.constants.items()
        }
        # Reserve the subnet names before any graph names its variables.
        self._definition_names = {
            graph_id: self.namer.generate_identifier(
                emitter_class.format_definition_name(to_identifier(graph_id, "subnet"))
            )
            for graph_id in self.metadata.subnets
        }
        self.notes: dict[str, dict[str, None]] = {}  # The nodes that each message applies to.
        self.shared_subnets: set[str] | None = None
        self.definitions: dict[str, Emitter] = {}  # By name, callees before callers.
        self._emitters: dict[tuple[Any, ...], Emitter] = {}
        self._emitters_by_code: dict[tuple[Any, ...], Emitter] = {}
        self._variant_counts: dict[str, int] = {}
        self.defines_every_weight = False  # Whether the script's weights file is complete.
        self.top = emitter_class(
            self, analysis.top, (), [False] * len(analysis.top.graph.find_by_type("Input"))
        )
        self.top.emit_graph()

    def get_emitter(
        self, graph_analysis: GraphAnalysis, path: NodePath, layouts: Sequence[TensorLayout]
    ) -> Emitter:
        """Return the cached emitter of `graph_analysis` for these input layouts."""
        orders = (
            self.get_weight_orders(graph_analysis, path)
            if self.emitter_class.uses_weight_order
            else None
        )
        key = graph_analysis, tuple(layouts), orders
        if key not in self._emitters:
            self._emitters[key] = self.emitter_class(self, graph_analysis, path, layouts)
            self._emitters[key].emit_graph()
        return self._emitters[key]

    @cached_property
    def feature_orders(self) -> FeatureOrders:
        return FeatureOrders(self.analysis.top)

    def get_weight_order_at(self, path: NodePath) -> WeightOrder:
        """Return the feature order of the PyTorch weights of the layer at `path`."""
        return self.feature_orders.get_order(path)

    def get_weight_orders(
        self, graph_analysis: GraphAnalysis, path: NodePath
    ) -> tuple[WeightOrder, ...]:
        layers = (
            (x for x, _, _ in iter_owned_weights(graph_analysis))
            if self.feature_orders.causes
            else ()
        )
        return tuple(
            self.get_weight_order_at((*path, *relative_path))
            for relative_path in dict.fromkeys(layers)
        )

    @cached_property
    def has_permuted_features(self) -> bool:
        return any(
            orders.input_features for orders in self.get_weight_orders(self.analysis.top, ())
        )

    def register_definition(self, emitter: Emitter) -> str:
        """Return the name of the definition of `emitter`.

        Emitters with identical code share one definition, which keeps the parts of their shape
        comments that are equal.
        """
        if emitter.name:
            return emitter.name
        graph_id, statements = str(emitter.graph_analysis.graph_id), emitter.get_all_statements()
        signature = *emitter.get_tensor_parameters(), *emitter.get_used_parameters()
        key = graph_id, signature, *[(s.loop, *s.build_parts()) for s in statements]
        first = self._emitters_by_code.setdefault(key, emitter)
        if first is emitter:
            count = self._variant_counts[graph_id] = self._variant_counts.get(graph_id, 0) + 1
            emitter.name = (
                self._generate_variant_name(graph_id, count)
                if count > 1
                else self._definition_names[graph_id]
            )
            self.definitions[emitter.name] = emitter
        emitter.name = first.name
        for statement, other in zip(first.get_all_statements(), statements, strict=True):
            pairs = zip(statement.shape, other.shape, strict=False)
            has_same_rank = len(statement.shape) == len(other.shape)
            statement.shape = [a if a == b else "_" for a, b in pairs] if has_same_rank else []
        return emitter.name

    def _generate_variant_name(self, graph_id: str, count: int) -> str:
        """Return a name for variant `count` of a subnet that shadows no local variable."""
        base_name = self._definition_names[graph_id]
        name = f"{base_name}{'V' if base_name[0].isupper() else '_v'}{count}"
        while name in self._local_identifiers:
            name += "_"
        return self.namer.generate_identifier(name)

    @cached_property
    def _local_identifiers(self) -> set[str]:
        names = [node.name for _, node in self.analysis.diagram.iter_all_nodes()]
        names += [name for subnet in self.metadata.subnets.values() for name in subnet.params]
        return {to_identifier(name, "") for name in names}

    def build_constant_statements(self, used: set[str]) -> list[Statement]:
        """Return assignments of the constants in `used`, in dependency order."""
        variables = self.metadata.variables | self.analysis.size_overrides
        values = {
            constant: to_expr(
                self.constant_namer.name_value(self.constant_namer.scope[name], variables[name])
            )
            for name, constant in self.constants.items()
        }
        ordered: dict[str, SourceExpr] = {}
        stack = [constant for constant in values if constant in used][::-1]
        visited: set[str] = set()
        while stack:
            if stack[-1] in visited:
                ordered.setdefault(stack[-1], values[stack.pop()])
            else:
                visited.add(stack[-1])
                stack += sorted(collect_names([values[stack[-1]]]) & values.keys() - visited)
        return [Statement([Name(constant)], value) for constant, value in ordered.items()]

    def get_weight_keys(self) -> dict[NodePath, str]:
        return {
            path: self.top.build_weight_key(steps) for path, steps in _iter_weight_owners(self.top)
        }


def _iter_weight_owners(emitter: Emitter) -> Iterator[tuple[NodePath, tuple[str, ...]]]:
    """Yield the diagram path and the script path of each layer that owns weights."""
    ties = emitter.graph_analysis.weight_tying.ties
    owners: dict[str, str] = {}  # The first emitted node for each weight owner.
    for node in emitter.dataflow.scheduled_nodes:
        tie = None if emitter.is_tied(node.name) else ties.get(node.name)
        if tie is None or len(tie.owner) == 1:
            owners.setdefault(str(tie.owner[0]) if tie else node.name, node.name)
    for owner, emitted_node in owners.items():
        step = emitter.get_path_component(owner)
        if emitter.graph_analysis.results[owner].weights:
            yield (owner,), (step,)
        repeats = emitter.subnet_emitters.get(emitted_node, ())
        for index, inner in enumerate(repeats):
            repeat_index = (index,) if len(repeats) > 1 else ()
            for path, steps in _iter_weight_owners(inner):
                yield (owner, *repeat_index, *path), (step, *map(str, repeat_index), *steps)
