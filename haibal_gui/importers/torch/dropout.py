"""Restore dropout, which the exporter marks, after the layers are recovered."""

from contextlib import suppress
from typing import Any

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.rewriting import NoMatchError, Rewrite, get_operand
from haibal_gui.importers.torch.manifest import DropoutCall, Manifest
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.attention.base import AttentionBase

_Scope = tuple[str, ...]


def set_layer_params(operator: Operator, **params: Any) -> None:
    operator.spec = operator.spec._replace(attributes={**operator.attributes, **params})


def _is_attention_dropout(marker: Operator) -> bool:
    """Return whether `marker` is between a Softmax and a MatMul."""
    source = marker.inputs[0]
    while source and source.producer and source.producer.is_onnx("Where"):
        source = source.producer.inputs[2]
    consumer = marker.output.sole_consumer
    is_after_softmax = source and source.producer and source.producer.is_onnx("Softmax")
    return bool(is_after_softmax and consumer and consumer.is_onnx("MatMul"))


def _insert_dropout(
    graph: OperatorGraph, x: Value, call: DropoutCall, anchor: Operator, consumers: list[Operator]
) -> None:
    """Put a dropout layer between `x` and `consumers`."""
    rewrite = Rewrite(graph, anchor)
    with suppress(NoMatchError):
        y = _add_dropout_layer(rewrite, x, call)
        for consumer in consumers:
            x.consumers.remove(consumer)
            y.consumers.append(consumer)
            consumer.inputs[consumer.inputs.index(x)] = y
        rewrite.insert_layers()


def _add_dropout_layer(rewrite: Rewrite, x: Value, call: DropoutCall) -> Value:
    layer_type, params = call.layer_type, dict[str, Any](rate=call.rate)
    if layer_type == "SpatialDropout" and x.rank in (4, 5):
        layer_type, params["data_format"] = f"SpatialDropout{x.rank - 2}D", "channels_first"
    elif layer_type == "SpatialDropout":  # SpatialDropout1D has no data format.
        layer_type, params["noise_shape"] = "Dropout", [None, None, *[1] * ((x.rank or 2) - 2)]
    return rewrite.add_layer(layer_type, x, params)


class DropoutRestorer:
    """Converts the markers of `graph` to layers. Call `restore_rates` after the patterns."""

    def __init__(self, graph: OperatorGraph, manifest: Manifest) -> None:
        self._graph, self._module_rates = graph, manifest.module_rates
        # Markers that would keep attention from being recovered, by the scope of their MatMul.
        self._attention_calls: dict[_Scope, DropoutCall] = {}
        self._removed: list[tuple[Operator, DropoutCall]] = []
        self._marker_scopes: set[_Scope] = set()
        for marker in graph.iter_operators():
            if marker.is_onnx("Dropout") and "seed" in marker.attributes:
                self._convert_marker(marker, manifest.dropouts[marker.attributes["seed"]])

    def _convert_marker(self, marker: Operator, call: DropoutCall) -> None:
        x = y = get_operand(marker)
        rewrite = Rewrite(self._graph, marker)
        if _is_attention_dropout(marker):
            self._attention_calls[marker.output.consumers[0].scope] = call
            self._removed.append((marker, call))
        else:
            self._marker_scopes.add(marker.scope)
            with suppress(NoMatchError):
                y = _add_dropout_layer(rewrite, x, call)
        rewrite.insert_layers()
        self._graph.replace_uses(marker.output, y)
        self._graph.remove_unused([marker])

    def restore_rates(self) -> None:
        """Give attention layers their rates."""
        graph = self._graph
        softmaxes = {x.position: x for x in graph.iter_operators() if _is_softmax(x)}
        for marker, call in self._removed:  # Those whose attention was not recovered.
            source = marker.inputs[0]
            if source and source.producer and (kept := softmaxes.get(source.producer.position)):
                _insert_dropout(graph, kept.output, call, marker, list(kept.output.consumers))
        for operator in graph.iter_operators():
            layer_class = LAYER_REGISTRY[operator.op_type] if operator.layer else object
            if issubclass(layer_class, AttentionBase) and (
                rate := self._find_attention_rate(operator.scope)
            ):
                set_layer_params(operator, dropout=rate)

    def _find_attention_rate(self, scope: _Scope) -> float | None:
        """Return the rate of the module at `scope`, or of the outermost one inside it."""
        for call_scope, call in self._attention_calls.items():
            if call_scope[: len(scope)] == scope:
                return call.rate
        for path, rates in self._module_rates.items():
            module = tuple(filter(None, path.split(".")))
            if module[: len(scope)] == scope and len(module) <= len(scope) + 1:
                for name, rate in rates.items():
                    if (*module, name) not in self._marker_scopes:  # That one is a layer.
                        return rate
        return None


def _is_softmax(operator: Operator) -> bool:
    return operator.op_type == "Softmax" or operator.attributes.get("activation") == "softmax"
