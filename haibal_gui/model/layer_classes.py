"""The layer class of any node type: registered, or generated for a subnet or unknown type."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar

from haibal_gui.core import limits
from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.params import IntParam, Param
from haibal_gui.core.sizes.parsing import Scope, evaluate_value, evaluate_variables
from haibal_gui.core.text_format import to_text
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.graph import Graph
from haibal_gui.model.nodes import Node

REPEAT = "repeat"
ANNOTATION_TYPES = ("Note", "Frame")
# The analysis treats these types specially, so no subnet can take their names.
RESERVED_TYPES = ("Input", "Output", "DefineWeights", *ANNOTATION_TYPES)


class SubnetParam(Param[Any]):
    """A subnet parameter, of any type that the layers inside accept."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Any:
        return evaluate_value(raw, scope)


class SubnetInstance(Layer):
    """The base of the layer classes that are generated for subnets."""

    output_node_names: ClassVar[tuple[str, ...]]  # The names of the subnet's output nodes.

    repeat = IntParam(
        "How many copies run in a chain, each with its own weights.", default=1, minimum=1
    )

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        words = [
            f"{name}={to_text(value, nested=True)}" for name, value in raw.items() if name != REPEAT
        ]
        return " · ".join(words)

    def validate_params(self) -> None:
        if self.repeat > limits.MAX_REPEAT_COUNT:
            raise ShapeError(f"repeat can be at most {limits.MAX_REPEAT_COUNT:,}.", param=REPEAT)

    def get_output_names(self) -> tuple[str, ...]:
        return type(self).output_node_names


def bind_subnet_params(
    config: LayerConfig, defaults: Mapping[str, Any], variables: Scope
) -> dict[str, Any]:
    """Return the value of each subnet parameter for the instance that `config` describes.

    Omitted parameters take `defaults`, which may use other parameters and `variables`.
    """
    arguments = {
        name: config.values[name] for name in defaults if config.raw_params.get(name) is not None
    }
    omitted = {name: default for name, default in defaults.items() if name not in arguments}
    # A default of its own name, as in `"heads": "heads"`, means the diagram's variable.
    for name in [name for name, default in omitted.items() if default == name]:
        arguments[name] = evaluate_value(omitted.pop(name), variables)
    scope = evaluate_variables(omitted, {**variables, **arguments})
    return {name: scope[name] for name in defaults}


class UnknownLayer(Layer):
    """The base of the layer classes that are generated for unregistered types."""


def find_model_outputs(graph: Graph) -> list[Node]:
    """Return the Output nodes in file order, or if there are none, the nodes without consumers.

    A Define Weights node with an unconnected output is neither an output nor a consumer.
    """
    if output_nodes := graph.find_by_type("Output"):
        return output_nodes
    dangling: set[str] = set()
    output_names = []
    for node in reversed(graph.list_in_topological_order()):
        if node.type not in ANNOTATION_TYPES and dangling.issuperset(
            graph.get_consumers(node.name)
        ):
            if node.type == "DefineWeights":
                dangling.add(node.name)
            else:
                output_names.append(node.name)
    return graph.list_in_file_order(output_names)


def get_layer_class(diagram: Diagram, type_name: str) -> type[Layer]:
    """Return the class for `type_name`. Subnets shadow layers, so new layers break no diagram."""
    subnet = diagram.metadata.subnets.get(type_name)
    if subnet is None:
        return LAYER_REGISTRY.get(type_name) or _create_unknown_class(type_name)
    graph = diagram.get_graph(type_name)
    output_names = tuple(node.name for node in find_model_outputs(graph))
    layer_class = _create_layer_class(
        SubnetInstance,
        type_name,
        subnet.description or "A reusable subnet.",
        output_node_names=output_names,
    )
    layer_class.category = "Subnets"
    params = {
        name: SubnetParam(f"A parameter of {type_name}.", default=default)
        for name, default in subnet.params.items()
    }
    ports = {node.name: Port() for node in graph.find_by_type("Input")}
    _assign_names(layer_class, params.items(), ports.items())
    layer_class.declare_members(list(ports.values()), [SubnetInstance.repeat, *params.values()])
    return layer_class


def _assign_names(layer_class: type[Layer], *groups: Iterable[tuple[str, Any]]) -> None:
    for group in groups:
        for name, declared in group:
            declared.__set_name__(layer_class, name)


@lru_cache(maxsize=256)
def _create_unknown_class(type_name: str) -> type[Layer]:
    return _create_layer_class(UnknownLayer, type_name, "A type that this version does not have.")


def _create_layer_class(
    base: type[Layer], type_name: str, doc: str, **attributes: Any
) -> type[Layer]:
    layer_class: type[Layer] = type(base.__name__, (base,), {"__doc__": doc, **attributes})
    layer_class.type_name = layer_class.title = type_name
    return layer_class
