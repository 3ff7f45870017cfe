"""Removal of the transposes that a channels-last model needs around ONNX's spatial operators."""

from contextlib import suppress
from typing import Any

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.patterns.views import View, is_view
from haibal_gui.importers.onnx.rewriting import (
    MATCH_ERRORS,
    Rewrite,
    get_elements,
    get_operand,
    get_shape,
    require,
    require_present,
)
from haibal_gui.layers import LAYER_REGISTRY

_ELEMENTWISE_LAYERS = (
    *("Activation", "ELU", "LeakyReLU", "ThresholdedReLU", "Clip", "Math", "Cast", "Arithmetic"),
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"),
)
_AXIS_LAYERS = (
    *("BatchNormalization", "GroupNormalization", "LayerScale"),
    *("Concatenate", "Softmax", "Split"),
)


def _is_channels_first(operator: Operator) -> bool:
    return bool(operator.layer) and operator.attributes.get("data_format") == "channels_first"


def _get_channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _convert_params(operator: Operator) -> dict[str, Any]:
    params, rank = dict(operator.attributes), len(get_shape(operator.output))
    order = _get_channels_last_order(rank)
    if _is_channels_first(operator):
        del params["data_format"]
    elif operator.is_layer(*_AXIS_LAYERS):
        default_axis: Any = LAYER_REGISTRY[operator.op_type].params["axis"].default
        axis = order.index(params.get("axis", default_axis) % rank)
        params["axis"] = -1 if axis == rank - 1 else axis
    elif operator.is_layer("Pad"):
        padding = [[0, 0]] * (rank - len(params["padding"])) + params["padding"]
        params["padding"] = [padding[axis] for axis in order[padding[0] == [0, 0] :]]
    else:
        require(operator.is_layer(*_ELEMENTWISE_LAYERS))
    require("softmax" not in params.get("activation", ""))
    return params


def _convert_constant(value: Value, rank: int) -> Value:
    require(value.is_constant and not value.is_symbolic)
    shape = [1] * (rank - len(get_shape(value))) + [*map(int, get_shape(value))]
    order = _get_channels_last_order(rank)
    array = None if value.array is None else value.array.reshape(shape).transpose(order)
    stored = value.stored and value.stored.reshape(*shape).transpose(*order)
    return Value(value.name, value.dtype, tuple(shape[axis] for axis in order), array, stored)


class _Conversion:
    """The channels-last counterparts of the layers between transposes."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._counterparts: dict[Value, Value] = {}  # By channels-first value.
        self.replacements: dict[Value, Value] = {}
        self.converted: list[Operator] = []

    def visit_operator(self, operator: Operator) -> None:
        variables = [value for value in operator.inputs if value and not value.is_constant]
        if variables and all(value in self._counterparts for value in variables):
            with suppress(*MATCH_ERRORS):
                self._convert_operator(operator)
                return
        with suppress(*MATCH_ERRORS):
            x, rank = get_operand(operator), len(get_shape(operator.output))
            require(is_view(operator) and rank >= 3)
            source = View.from_shape(get_shape(x))
            if source.apply([operator.output]).transpose(*_get_channels_last_order(rank)) == source:
                self._counterparts[operator.output] = self.replacements.get(x, x)

    def _convert_operator(self, operator: Operator) -> None:
        if is_view(operator):
            self.replacements[operator.output] = self._convert_view(operator)
        else:
            layer, rank = require_present(operator.layer), len(get_shape(operator.inputs[0]))
            require(all(value.rank in (rank, 2) for value in operator.outputs))
            inputs: dict[str, list[Value]] = {}
            for port, x in zip(layer.ports, map(require_present, operator.inputs), strict=True):
                x = self._counterparts.get(x) or _convert_constant(x, rank)
                require(x.rank == rank)
                inputs.setdefault(port, []).append(x)
            params = _convert_params(operator)
            y = self._rewrite.add_layer(operator.op_type, inputs, params, layer.weights)
            outputs = zip(operator.outputs, self._copy_origin(operator, y).outputs, strict=True)
            # Global pooling may leave only the batch and the channels.
            (self._counterparts if y.rank == rank else self.replacements).update(outputs)
        self.converted.append(operator)

    def _convert_view(self, operator: Operator) -> Value:
        """Return the output of `operator`, if it has the elements in channels-last order."""
        x, shape = self._counterparts[get_operand(operator)], get_shape(operator.output)
        source, rank = View.from_shape(get_shape(x)), len(get_shape(x))
        view = source.transpose(0, rank - 1, *range(1, rank - 1))
        view = view.apply([operator.output])
        require(view == source.reshape(*shape) and shape[0] == get_shape(x)[0])
        if shape == x.shape:
            return x
        if len(shape) == 2:
            y = self._rewrite.add_layer("Flatten", x)
        else:
            y = self._rewrite.add_layer("Reshape", x, {"target_shape": shape[1:]})
        return self._copy_origin(operator, y).output

    def _copy_origin(self, operator: Operator, output: Value) -> Operator:
        layer = require_present(output.producer)
        layer.scope, layer.position = operator.scope, operator.position
        return layer


def convert_to_channels_last(graph: OperatorGraph) -> None:
    """Make all spatial layers channels last, if transposes from and to that order enclose them."""
    operators = list(graph.iter_operators())
    if spatial_layers := [*filter(_is_channels_first, operators)]:
        rewrite = Rewrite(graph, spatial_layers[0])
        conversion = _Conversion(rewrite)
        for operator in operators:
            conversion.visit_operator(operator)
        with suppress(*MATCH_ERRORS):
            require({*spatial_layers} <= {*conversion.converted})
            rewrite.commit(conversion.replacements, conversion.converted)


def recover_global_pooling(rewrite: Rewrite, reduction: Operator) -> None:
    x = get_operand(reduction)
    rank = len(get_shape(x))
    axes = sorted(axis % rank for axis in get_elements(reduction.get_input(1)))
    is_channels_first = axes == [*range(2, rank)] and rank > 3
    require(is_channels_first or axes == [*range(1, rank - 1)])
    params = {
        "keepdims": bool(reduction.attributes.get("keepdims", 1)),
        "data_format": "channels_first" if is_channels_first else None,
    }
    kind = "Average" if reduction.is_onnx("ReduceMean") else "Max"
    y = rewrite.add_layer(f"Global{kind}Pooling{rank - 2}D", x, params)
    rewrite.commit({reduction.output: y}, [reduction])
