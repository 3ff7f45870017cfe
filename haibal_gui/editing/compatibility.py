"""Shape compatibility of a proposed wire, and the parameters that a new wire implies."""

import time
from collections.abc import Mapping
from typing import Any

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.analysis.weights.definitions import iter_target_candidates
from haibal_gui.core.errors import CancelledError
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.node_paths import path_to_json
from haibal_gui.core.sizes.traced import to_json
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.editing.wiring import replace_input_wire
from haibal_gui.model.diagram import Edit, GraphId
from haibal_gui.model.layer_classes import REPEAT, SubnetInstance
from haibal_gui.model.nodes import InputRef, Node, Wire

# Limits on inferring a subnet while a wire is dragged. Small subnets never time out.
_TIMEOUT_SECONDS = 0.025
_MINIMUM_NODE_COUNT = 200


def find_connection_error(
    graph_analysis: GraphAnalysis, wire: Wire, input_ref: InputRef
) -> str | None:
    """Return the error that connecting `wire` to `input_ref` would cause, or None if none is known.

    Required ports that are still unconnected are given the same tensor.
    """
    tensor, config = graph_analysis.get_tensor(wire), graph_analysis.results[input_ref.node].config
    if tensor is None or config.errors or input_ref.port not in config.layer_class.ports:
        return None
    node = replace_input_wire(graph_analysis.graph.nodes[input_ref.node], input_ref, wire)
    single_inputs: dict[str, TensorSpec] = {}
    list_inputs: dict[str, tuple[TensorSpec, ...]] = {}
    for name, port in config.layer_class.ports.items():
        connected_tensors = [
            graph_analysis.get_tensor(other) for other in node.inputs.get(name, ())
        ][: port.maximum]
        tensors = [t for t in connected_tensors if t] + [tensor] * (
            port.minimum - len(connected_tensors)
        )
        if None in connected_tensors:
            return None
        if port.is_list and tensors:
            list_inputs[name] = tuple(tensors)
        elif tensors:
            single_inputs[name] = tensors[0]
    if issubclass(config.layer_class, SubnetInstance):
        params = node.params | infer_instance_params(graph_analysis, node)
        config = graph_analysis.context.parse_instance_config(
            config.layer_class, params, graph_analysis.scope
        )
        deadline = time.monotonic() + _TIMEOUT_SECONDS

        def check_timeout(*_: object) -> None:
            if (
                graph_analysis.context.scheduled_count > _MINIMUM_NODE_COUNT
                and time.monotonic() > deadline
            ):
                raise CancelledError(f"Inferring {input_ref.node} timed out.")

        try:
            with graph_analysis.context.run_pass(check_timeout):
                outputs = graph_analysis.context.infer_instance(config, single_inputs).outputs
        except CancelledError:
            return None
        return None if outputs else f"{tensor} does not fit the layers inside {input_ref.node}."
    diagnostics = infer_layer_shapes(config, {**single_inputs, **list_inputs}).diagnostics
    return next(
        (diagnostic.message for diagnostic in diagnostics if diagnostic.severity == "error"), None
    )


def find_rewired_nodes(edit: Edit, graph_id: GraphId) -> list[Node]:
    """Return the nodes of `graph_id` whose inputs `edit` added or changed."""
    return [
        change.after
        for change in edit.changes
        if change.graph_id == graph_id and change.after and change.after.inputs
        if not change.before or change.before.inputs != change.after.inputs
    ]


def infer_default_target(graph_analysis: GraphAnalysis, block: Node) -> Mapping[str, Any]:
    """Return parameters that target the nearest layer, if `block` is an unconfigured
    DefineWeights.
    """
    is_unconfigured = (
        block.params.keys() <= {"name"}
        and not graph_analysis.definitions.by_node[block.name].target
    )
    layer = (
        next(iter_target_candidates(graph_analysis, block.name), None) if is_unconfigured else None
    )
    return {"name": path_to_json(layer)} if layer else {}


def infer_instance_params(graph_analysis: GraphAnalysis, node: Node) -> dict[str, int | str]:
    """Infer the unset parameters of a subnet instance from its input shapes.

    An Input shape that names a parameter, such as [batch, T, width], binds it to that size.
    """
    config = graph_analysis.results[node.name].config
    params: dict[str, int | str] = {}
    for port in config.layer_class.ports if issubclass(config.layer_class, SubnetInstance) else ():
        wire = node.get_wire(port)
        tensor = graph_analysis.get_tensor(wire) if wire else None
        declared_shape = (
            graph_analysis.context.diagram.get_graph(node.type).nodes[port].params.get("shape")
        )
        if tensor and isinstance(declared_shape, list) and len(declared_shape) == tensor.rank:
            for declared_size, size in zip(declared_shape, tensor.shape, strict=True):
                is_unset = (
                    isinstance(declared_size, str)
                    and declared_size not in node.params
                    and declared_size != REPEAT
                )
                if is_unset and config.values.get(declared_size, size) != size:
                    params.setdefault(declared_size, to_json(size))
    return params
