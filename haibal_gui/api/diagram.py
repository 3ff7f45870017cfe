"""The public `Diagram`. A method that raises leaves the diagram unchanged."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haibal_gui.analysis.explanations import find_path
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.porting.defaults import DEFAULTS_KEY
from haibal_gui.analysis.shapes.context import AnalysisContext
from haibal_gui.analysis.weights.source_validation import validate_sources
from haibal_gui.api.handles import NodeHandle
from haibal_gui.api.node_refs import (
    NodeLocation,
    NodeRef,
    locate_node,
    locate_siblings,
    normalize_node_ref,
    require_same_graph,
)
from haibal_gui.api.nodes import NodeMapping, NodeView
from haibal_gui.api.quick_fixes import QuickFixView, list_quick_fixes
from haibal_gui.api.tensor_conversion import Weights, to_checkpoint_path
from haibal_gui.api.validation import check_argument_types, raise_first_error
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.sizes.traced import to_json
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing import freezing, node_edits, wiring
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model import diagram as engine
from haibal_gui.model import naming
from haibal_gui.model.diagram import GraphId, Transaction
from haibal_gui.model.file_references import TRAINING_KEY, update_fingerprints
from haibal_gui.model.layer_classes import SubnetInstance, UnknownLayer, get_layer_class
from haibal_gui.model.nodes import InputRef, Wire, replace
from haibal_gui.runtime.training.settings import update_settings
from haibal_gui.serialization.fingerprints import compute_reference_fingerprint
from haibal_gui.weights.file_analysis import analyze_diagram

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

StrPath = str | PathLike[str]
_TOP_LEVEL = NodeLocation(None, "", ())


def copy_as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return JSON copies of `values`: tuples and numpy values become lists and numbers."""
    copies = {}
    for name, value in values.items():
        try:
            copies[name] = json.loads(
                json.dumps(value, allow_nan=False, default=_encode_json_value)
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise EditError(
                f"{name} cannot be {value!r:.40}. Give a finite number, string, boolean or list."
            ) from error
    return copies


def _encode_json_value(value: Any) -> Any:
    return value.as_posix() if isinstance(value, Path) else value.tolist()


def _require_name(name: object) -> None:
    if not isinstance(name, str):
        raise EditError(f"A name is text, and {name!r:.40} is not.")


class Diagram:
    """Nodes and wires. A source is a node's name, or `"lstm.state_h"` for one of its outputs."""

    def __init__(self) -> None:
        self._model = engine.Diagram()
        # One for each graph, so that generating a name stays O(1).
        self._namers: dict[GraphId, naming.NodeNameGenerator] = {}

    @classmethod
    def copy_of(cls, diagram: AnyDiagram) -> Diagram:
        """Return an independent copy of `diagram`, which may be `window.editor.diagram`."""
        copy = cls()
        copy._model = unwrap_diagram(diagram).create_snapshot()
        return copy

    def __repr__(self) -> str:
        return f"<Diagram of {format_count(len(self._model.nodes), 'node')}>"

    def _repr_png_(self) -> bytes | None:
        from haibal_gui.api.notebook import render_diagram

        return render_diagram(analyze_diagram(self._model.create_snapshot()))

    @property
    def nodes(self) -> Mapping[str, NodeView]:
        """The top-level nodes by name, read-only."""
        return NodeMapping(self._model.nodes)

    @property
    def variables(self) -> dict[str, Any]:
        """A copy of the variables."""
        return copy_as_json(self._model.metadata.variables)

    def add(
        self, type_name: str, /, *sources: str, name: str | None = None, **keywords: Any
    ) -> NodeHandle:
        """Add a node, and return its name. Keywords are its parameters, or sources for its ports.

        `sources` go to its ports in order. A single one makes self-attention. The node is added to
        the graph that has its sources.
        """
        _require_name(type_name)
        if type_name not in LAYER_REGISTRY and type_name not in self._model.metadata.subnets:
            from haibal_gui.editing.layer_search import resolve_alias

            type_name, alias_params = resolve_alias(type_name)
            keywords = alias_params | keywords
        ports = get_layer_class(self._model, type_name).ports
        port_sources = {
            port: value if isinstance(value, list | tuple) else [value]
            for port, value in keywords.items()
            if port in ports and value is not None
        }
        all_sources = [*sources, *chain.from_iterable(port_sources.values())]
        location = self._parse_source(all_sources[0])[0] if all_sources else _TOP_LEVEL
        with self._begin_transaction(location.graph_id) as transaction:
            if name is None:
                if location.graph_id not in self._namers:
                    self._namers[location.graph_id] = naming.NodeNameGenerator(transaction.nodes)
                name = self._namers[location.graph_id](naming.to_snake_case(type_name))
            _require_name(name)
            name = str(name)
            node_edits.add_node(transaction, type_name, name=name)
            # Omitted parameters take Keras's defaults, not the palette's.
            transaction.put_node(replace(transaction.nodes[name], params={}))
            params = {key: value for key, value in keywords.items() if key not in ports}
            node_edits.set_params(transaction, name, copy_as_json(params))
            location = location._replace(name=name)
            raise_first_error(name, self._parse_config(location).errors)
            self._connect_sources(transaction, location, sources)
            for port, port_values in port_sources.items():
                for slot, source in enumerate(port_values):
                    wire = self._get_wire(source, location)
                    wiring.connect_wire(transaction, wire, InputRef(name, port, slot))
        return NodeHandle(location.get_sibling_path(name), self)

    @check_argument_types
    def connect(self, source: str, target: NodeRef, port: str | None = None) -> None:
        """Connect `source` to `port`, by default the main one. A list port appends the wire."""
        location = locate_node(self._model, target)
        with self._begin_transaction(location.graph_id) as transaction:
            node, wire = transaction.nodes[location.name], self._get_wire(source, location)
            if port is None:
                wiring.connect_to_node(transaction, wire, node.name)
            else:
                declared = get_layer_class(self._model, node.type).ports.get(port)
                slot = len(node.inputs.get(port, ())) if declared and declared.is_list else 0
                wiring.connect_wire(transaction, wire, InputRef(node.name, port, slot))

    def disconnect(self, source: NodeRef, target: NodeRef) -> None:
        """Remove every wire from one node to another."""
        location = locate_node(self._model, target)
        with self._begin_transaction(location.graph_id) as transaction:
            wires = list(transaction.nodes[location.name].iter_wires())
            # A broken wire names a node that does not exist.
            is_wired = any(wire.node == source for _, wire in wires)
            name = source if is_wired else locate_siblings(self._model, [source, target])[0].name
            if not (input_refs := [input_ref for input_ref, wire in wires if wire.node == name]):
                raise EditError(f"No wire leads from {source} to {target}.")
            wiring.disconnect_inputs(transaction, input_refs)

    def set(self, node: NodeRef, /, **params: Any) -> None:
        """Change parameters. None restores the default."""
        location = locate_node(self._model, node)
        previous_errors = self._parse_config(location).errors
        with self._begin_transaction(location.graph_id) as transaction:
            node_edits.set_params(transaction, location.name, copy_as_json(params))
            errors = self._parse_config(location).errors
            raise_first_error(
                location.get_sibling_path(location.name),
                (e for e in errors if e.param in params or e not in previous_errors),
            )

    def rename(self, old: NodeRef, new: str) -> None:
        """Rename a node, and update wires, Define Weights nodes, ties and checkpoint rules."""
        _require_name(new)
        location = locate_node(self._model, old)
        with self._begin_transaction(location.graph_id) as transaction:
            naming.rename_node(transaction, location.name, str(new))

    def remove(self, *nodes: NodeRef, rejoin: bool = False) -> None:
        """Remove `nodes`. With `rejoin`, connect each one's source to its consumers."""
        graph_id, names = self._locate_selection(nodes)
        with self._begin_transaction(graph_id) as transaction:
            wiring.delete_nodes(transaction, names, rejoin)

    def list_fixes(self, node: NodeRef | None = None) -> list[QuickFixView]:
        """Return the verified quick fixes for the problems of `node`, or of every node."""
        analysis = analyze_diagram(self._model.create_snapshot())
        path = () if node is None else find_path(analysis, normalize_node_ref(node))
        return list_quick_fixes(analysis, path)

    def apply_fix(self, fix: QuickFixView) -> None:
        """Apply one of the results of `list_fixes`."""
        if not isinstance(fix, QuickFixView):
            raise EditError(f"fix must be a result of list_fixes, not {fix!r:.40}.")
        with self._begin_transaction() as transaction:
            fix._apply(transaction, analyze_diagram(self._model))

    def set_variables(self, /, **variables: Any) -> None:
        """Add or change variables. None removes one."""
        merged = self._model.metadata.variables | copy_as_json(variables)
        with self._begin_transaction() as transaction:
            node_edits.set_variables(
                transaction, {k: v for k, v in merged.items() if v is not None}
            )

    def share(self, node: NodeRef, owner: NodeRef | None) -> None:
        """Tie the weights of `node` to those of `owner`, or untie them if it is None."""
        location, owner_path = locate_node(self._model, node), None
        if owner is not None:
            owner_path = find_path(analyze_diagram(self._model), normalize_node_ref(owner))
            depth = len(location.instance_path)
            if owner_path[:depth] != location.instance_path:
                raise EditError(f"owner must be inside {format_path(location.instance_path)}.")
            owner_path = owner_path[depth:]
        with self._begin_transaction(location.graph_id) as transaction:
            node_edits.tie_weights(transaction, location.name, owner_path)
            diagnostics = self._analyze_graph(location).weight_tying.get_diagnostics(location.name)
            raise_first_error(location.get_sibling_path(location.name), diagnostics)

    @check_argument_types
    def create_subnet(
        self, subnet: str, nodes: Iterable[NodeRef], params: Mapping[str, Any] | None = None
    ) -> NodeHandle:
        """Extract `nodes` into a new type that `add` accepts. Return the instance's name.

        `params` adds parameters to the type, each with its default.
        """
        from haibal_gui.editing.subnet_placement import place_extracted_subnet
        from haibal_gui.editing.subnets import extract_subnet

        _require_name(subnet)
        node_refs = list(nodes)
        graph_id, names = self._locate_selection(node_refs)
        location = locate_node(self._model, node_refs[0]) if node_refs else _TOP_LEVEL
        with self._begin_transaction(graph_id) as transaction:
            has_positions = all(transaction.nodes[name].position for name in names)
            instance = extract_subnet(transaction, self._analyze_graph(location), names, subnet)
            if params:
                all_params = self._model.metadata.subnets[subnet].params | copy_as_json(params)
                node_edits.set_variables(transaction.for_graph(subnet), all_params)
            if has_positions:
                instance_path = (*location.instance_path, instance)
                place_extracted_subnet(transaction, analyze_diagram(self._model), instance_path)
            else:  # The editor lays out the whole subnet when it opens the diagram.
                for node in self._model.get_graph(subnet).list_in_file_order():
                    transaction.for_graph(subnet).put_node(replace(node, position=None))
        return NodeHandle(location.get_sibling_path(instance), self)

    def fold(self) -> list[str]:
        """Replace repeated blocks by instances of new subnets. Return the names of the subnets."""
        from haibal_gui.weights.folding import fold_diagram

        with self._begin_transaction() as transaction:
            return fold_diagram(transaction).subnet_names

    @check_argument_types
    def define_weights(
        self,
        layer: NodeRef,
        arrays: Mapping[str, ArrayLike] | Sequence[ArrayLike],
        *,
        layout: str = "keras",
        defaults: str | None = None,
    ) -> str:
        """Set the weights of `layer`, by name or in order.

        Return the Define Weights node's name.
        """
        from haibal_gui.api.weights import define_layer_weights

        with self._begin_transaction() as transaction:
            block = define_layer_weights(transaction, normalize_node_ref(layer), arrays, layout)
            self._choose_defaults(transaction, defaults)
        return block

    @check_argument_types
    def use_checkpoint(self, file: Weights, *, defaults: str | None = None) -> None:
        """Match the arrays in `file` to the layers and save the rules. None removes them."""
        from haibal_gui.weights.matching.matcher import match_checkpoint

        with self._begin_transaction() as transaction:
            if (path := to_checkpoint_path(file)) is None:
                transaction.set_metadata(replace(self._model.metadata, checkpoint=None))
                return
            analysis = analyze_diagram(self._model)
            analysis.require_no_errors("match the checkpoint")
            matching = match_checkpoint(analysis, path.absolute())
            matching.require_resolved()
            matching.save_checkpoint(transaction)
            self._choose_defaults(transaction, defaults)

    def freeze(self, *nodes: NodeRef, upstream: bool = False) -> None:
        """Exclude layers or subnet instances from training, and with `upstream` their ancestors."""
        graph_id, names = self._locate_selection(nodes)
        with self._begin_transaction(graph_id) as transaction:
            freezing.set_trainable(transaction, names, False, upstream=upstream)

    def unfreeze(self, *nodes: NodeRef, upstream: bool = False) -> None:
        """Make layers or subnet instances trainable, and with `upstream` their ancestors."""
        graph_id, names = self._locate_selection(nodes)
        with self._begin_transaction(graph_id) as transaction:
            freezing.set_trainable(transaction, names, True, upstream=upstream)

    @property
    def training(self) -> dict[str, Any]:
        """A copy of the training settings that differ from their defaults."""
        return copy_as_json(self._model.metadata.extra.get(TRAINING_KEY, {}))

    def set_training(self, /, **settings: Any) -> None:
        """Change training settings. None restores the default."""
        with self._begin_transaction() as transaction:
            update_settings(transaction, copy_as_json(settings))

    @check_argument_types
    def use_run(self, directory: StrPath) -> None:
        """Make a run's best weights the checkpoint, in place of any Define Weights nodes."""
        from haibal_gui.runtime.training.runs import read_run, use_run_weights

        with self._begin_transaction() as transaction:
            use_run_weights(transaction, read_run(Path(directory)))

    def _choose_defaults(self, transaction: Transaction, defaults: str | None) -> None:
        """Save `defaults` as the answer, and apply it or the saved one to the ported layers."""
        from haibal_gui.weights.defaults import choose_defaults

        framework = self._model.metadata.extra.get(DEFAULTS_KEY) if defaults is None else defaults
        if framework is not None:
            choose_defaults(transaction, analyze_diagram(self._model), framework)

    def accept_weights(self) -> list[str]:
        """Accept the current content of each weight file that has changed. Return those files."""
        with self._begin_transaction() as transaction:
            return update_fingerprints(transaction, compute_reference_fingerprint)

    @contextmanager
    def _begin_transaction(self, graph_id: GraphId = None) -> Iterator[Transaction]:
        try:
            with Transaction(self._model, graph_id) as transaction:
                yield transaction
        except BaseException:
            self._namers.clear()  # The rollback may free a name that was generated.
            raise

    def _locate_selection(self, nodes: Sequence[NodeRef]) -> tuple[GraphId, list[str]]:
        """Return the graph that has all of `nodes`, and their names in it."""
        locations = locate_siblings(self._model, nodes)
        return locations[0].graph_id if locations else None, [each.name for each in locations]

    def _analyze_graph(self, location: NodeLocation) -> GraphAnalysis:
        graph_analysis = analyze_diagram(self._model).get_graph_analysis(location.instance_path)
        assert graph_analysis is not None
        return graph_analysis

    def _get_output_shape(self, node: str) -> tuple[int | str, ...]:
        analysis = analyze_diagram(self._model)
        resolved_node = analysis.locate(find_path(analysis, str(node)))
        if resolved_node is None or not resolved_node.result.outputs:
            cause = next(iter(analysis.list_errors()), "It has no output.")
            raise DiagramError(f"{node} has no shape. {cause}")
        return tuple(map(to_json, resolved_node.result.outputs[0].shape))

    def _parse_config(self, location: NodeLocation) -> LayerConfig:
        if location.graph_id is not None:  # Its parameters depend on those of the instance.
            return self._analyze_graph(location).results[location.name].config
        node = self._model.nodes[location.name]
        context = AnalysisContext(self._model, {}, validate_sources)
        layer_class = context.get_layer_class(node.type)
        is_instance = issubclass(layer_class, SubnetInstance)
        parse = context.parse_instance_config if is_instance else parse_config
        return parse(layer_class, node.params, context.scope)

    def _parse_source(self, source: str) -> tuple[NodeLocation, Wire]:
        """Return the node that `source` names, and the wire from the output that it names."""
        _require_name(source)
        try:
            location = locate_node(self._model, source)
        except EditError as error:
            node_ref, _, output = source.rpartition(".")
            try:
                location = locate_node(self._model, node_ref)
            except EditError:
                raise error from None
        else:
            return location, Wire(location.name)
        config = self._parse_config(location)
        if output not in config.outputs and not issubclass(config.layer_class, UnknownLayer):
            available = format_list(config.outputs) or "none"
            raise EditError(f'{node_ref} has no output "{output}". It has {available}.')
        return location, Wire(location.name, None if output in config.outputs[:1] else output)

    def _get_wire(self, source: str, target: NodeLocation) -> Wire:
        location, wire = self._parse_source(source)
        require_same_graph(location, target)
        return wire

    def _connect_sources(
        self, transaction: Transaction, target: NodeLocation, sources: Sequence[str]
    ) -> None:
        name, wires = target.name, [self._get_wire(source, target) for source in sources]
        if len(wires) == 1:
            wiring.connect_to_node(transaction, wires[0], name)
            return
        ports = get_layer_class(self._model, transaction.nodes[name].type).ports.values()
        input_refs = (
            InputRef(name, port.name, slot) for port in ports for slot in range(port.maximum)
        )
        if len(wires) > (maximum_wire_count := sum(port.maximum for port in ports)):
            raise EditError(
                f"{name} takes {format_count(maximum_wire_count, 'wire')}, not {len(wires):,}."
            )
        for wire, input_ref in zip(wires, input_refs, strict=False):
            wiring.connect_wire(transaction, wire, input_ref)


AnyDiagram = Diagram | engine.Diagram  # The second is the type of `window.editor.diagram`.


def unwrap_diagram(diagram: AnyDiagram) -> engine.Diagram:
    """Return the document model behind `diagram`, without copying it. For internal use."""
    if isinstance(diagram, Diagram):
        return diagram._model
    if isinstance(diagram, engine.Diagram):
        return diagram
    raise EditError(f"{diagram!r:.60} is not a diagram. haibal_gui.load reads one from a file.")
