"""Wire a model's calls into nodes, with a subnet for each nested model."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from haibal_gui.core.layer.config import parse_config
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.importers.keras.calls import bind_arguments, order_dict_argument, translate_call
from haibal_gui.importers.keras.generated_layers import translate_generated_call
from haibal_gui.importers.keras.normalized_model import (
    PREVIOUS_OUTPUT,
    SECOND_PREVIOUS_OUTPUT,
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    NormalizedModel,
    PlannedNode,
    encode_value,
    iter_leaves,
)
from haibal_gui.importers.keras.parameters import convert_settings
from haibal_gui.importers.keras.time_distributed import distribute_nodes, get_distributed_layer
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.nodes import Wire


class CallOutputs(NamedTuple):
    """The last node of a call, and the wire for each Keras output index."""

    node: str
    wires: dict[int, Wire]


class GraphTranslator:
    """Translates a model into `builder`, and records the Keras layer that each node came from."""

    def __init__(self, model: NormalizedModel, builder: DiagramBuilder) -> None:
        self.builder = builder
        self.source_layers: dict[GraphId, dict[str, NormalizedLayer]] = {}
        self._input_shapes: dict[str, Any] = {}
        self._subnets: dict[object, str] = {}
        self._translate_model(None, model)

    def _translate_model(self, graph_id: GraphId, model: NormalizedModel) -> None:
        origins = self.source_layers[graph_id] = {}
        self.builder.reserve_node_names(graph_id, (layer.name for layer in model.layers))
        generate_name = partial(self.builder.generate_node_name, graph_id)
        uses: dict[tuple[str, int], list[KerasTensorRef]] = defaultdict(list)
        calls = (call for layer in model.layers for call in layer.calls)
        for ref in (*(ref for call in calls for ref in call.list_tensors()), *model.outputs):
            uses[ref.layer, ref.call].append(ref)

        call_outputs: dict[tuple[str, int], CallOutputs] = {}
        planned: list[tuple[str, PlannedNode, str | None]] = []
        for layer in _sort_inputs_first(model):
            for index, call in enumerate(layer.calls or [LayerCall([], {})]):
                name = generate_name(f"{layer.name}_call{index + 1}") if index else layer.name
                steps, outputs = self._plan_nodes(layer, call, uses[layer.name, index])
                wires: dict[int, Wire] = {}
                for step in steps:
                    node_name = generate_name(name + step.suffix) if step.suffix else name
                    owner = layer.name if index and node_name == name else None
                    planned.append((node_name, step, step.tied_to or owner))
                    if step.output_index is not None:
                        wires[step.output_index] = Wire(node_name)
                last_node = planned[-1][0]
                wires = wires or {key: Wire(last_node, port) for key, port in outputs.items()}
                call_outputs[layer.name, index] = CallOutputs(last_node, wires)
                origins[name] = layer
        for ref in model.outputs:
            name = "output" if len(model.outputs) == 1 else f"{ref.layer}_output"
            planned.append((generate_name(name), PlannedNode("Output", {}, {"input": [ref]}), None))

        for order, (name, step, owner) in enumerate(planned):
            earlier_wires = {
                PREVIOUS_OUTPUT: Wire(planned[order - 1][0]),
                SECOND_PREVIOUS_OUTPUT: Wire(planned[max(order - 2, 0)][0]),
            }
            inputs = {
                port: tuple(
                    earlier_wires.get(ref) or _create_wire(ref, call_outputs) for ref in refs
                )
                for port, refs in step.inputs.items()
            }
            self.builder.add_node(graph_id, name, step.type, step.params, inputs, tied_to=owner)

    def _plan_nodes(
        self, layer: NormalizedLayer, call: LayerCall, uses: list[KerasTensorRef]
    ) -> tuple[list[PlannedNode], dict[int, str | None]]:
        outputs: tuple[str, ...] = ("output",)
        if layer.model:
            subnet = self._ensure_subnet(layer, layer.model)
            call = order_dict_argument(layer.model, call)
            inputs, options = bind_arguments(
                dict.fromkeys(self.builder.list_node_names(subnet, "Input"), False), call
            )
            steps, outputs = (
                [PlannedNode(subnet, encode_value(options), inputs)],
                (*self.builder.list_node_names(subnet, "Output"),),
            )
        elif layer.class_name == "InputLayer":
            steps = [self._plan_input(layer)]
            self._input_shapes[layer.name] = steps[0].params.get("shape")
        elif (layer_steps := self._translate_call(layer, call)) is not None:
            steps = layer_steps
            if any(ref.output for ref in uses):
                outputs = parse_config(LAYER_REGISTRY[steps[-1].type], steps[-1].params, {}).outputs
        else:
            return self._plan_placeholder(layer, call, uses)
        return steps, {index: name if index else None for index, name in enumerate(outputs)}

    def _translate_call(self, layer: NormalizedLayer, call: LayerCall) -> list[PlannedNode] | None:
        if layer.origin == "generated":
            return translate_generated_call(layer, call, self._input_shapes)
        steps = translate_call(layer, call)
        if steps is None and (inner := get_distributed_layer(layer)):
            return distribute_nodes(self._translate_call(inner, call))
        return steps

    def _ensure_subnet(self, layer: NormalizedLayer, model: NormalizedModel) -> str:
        key = layer if layer.shared_object_id is None else layer.shared_object_id
        if key not in self._subnets:
            self._subnets[key] = self.builder.add_subnet(layer.name)
            self._translate_model(self._subnets[key], model)
        return self._subnets[key]

    def _plan_input(self, layer: NormalizedLayer) -> PlannedNode:
        settings = dict(layer.config)
        shape = encode_value(settings.pop("batch_shape", None))
        if isinstance(shape, list):
            shape = self.builder.symbolize_shape(shape)
        params = convert_settings(LAYER_REGISTRY["Input"], settings)
        return PlannedNode("Input", params if shape is None else {"shape": shape} | params, {})

    def _plan_placeholder(
        self, layer: NormalizedLayer, call: LayerCall, uses: list[KerasTensorRef]
    ) -> tuple[list[PlannedNode], dict[int, str | None]]:
        """Return a Placeholder for `call`. The file shows only the outputs that are in `uses`."""
        shapes = {ref.output: ref.shape for ref in uses if isinstance(ref.shape, list)}
        indexes = {ref.output for ref in uses} or {0}
        if layer.output_shape and indexes == {0}:
            shapes.setdefault(0, layer.output_shape)
        config, tensors = layer.saved_config, call.list_tensors()
        if call.kwargs or list(iter_leaves(call.args)) != tensors:
            config = config | {"call": encode_value(call._asdict())}
        params, outputs = self.builder.define_placeholder(
            _format_class_name(layer),
            config,
            {index: encode_value(shapes.get(index)) for index in indexes},
            {ref.dtype for ref in uses if isinstance(ref.dtype, str)},
        )
        return [PlannedNode("Placeholder", params, {"inputs": tensors} if tensors else {})], outputs


def _format_class_name(layer: NormalizedLayer) -> str:
    """Return a Placeholder's `class_name`, qualified if a supported layer has the same name."""
    if isinstance(inner := layer.config.get("layer"), NormalizedLayer):
        return f"{layer.class_name}({_format_class_name(inner)})"
    if layer.class_name in LAYER_REGISTRY:
        return f"{layer.class_name} ({'operation' if layer.origin == 'operation' else 'custom'})"
    return layer.class_name


def _sort_inputs_first(model: NormalizedModel) -> list[NormalizedLayer]:
    input_indexes = {ref.layer: index for index, ref in enumerate(model.inputs)}
    return sorted(model.layers, key=lambda layer: input_indexes.get(layer.name, len(model.inputs)))


def _create_wire(ref: KerasTensorRef, call_outputs: dict[tuple[str, int], CallOutputs]) -> Wire:
    """Return the wire for `ref`. A missing tensor gives a dangling wire, which is reported."""
    source = call_outputs.get((ref.layer, ref.call))
    if source is None:
        return Wire(f"{ref.layer}, call {ref.call}" if ref.call else ref.layer)
    return source.wires.get(ref.output, Wire(source.node, str(ref.output)))
