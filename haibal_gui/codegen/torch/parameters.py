"""Parameter containers for layers that have no PyTorch module."""

from collections.abc import Container
from typing import Any

from haibal_gui.analysis.graph_analysis import NodeResult
from haibal_gui.codegen.python.constant_names import name_size_by_formula
from haibal_gui.codegen.python.emitter import Emitter
from haibal_gui.core.layer.feature_order import UNPERMUTED
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping, build_weight_mapping
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call
from haibal_gui.core.sizes.traced import get_formula
from haibal_gui.core.tensors import WeightOrder


def get_state_dict_mapping(result: NodeResult, order: WeightOrder = UNPERMUTED) -> WeightMapping:
    """Return a layer's state dict mapping: the PyTorch layout if it has one, else the Keras
    layout.
    """
    try:
        return build_weight_mapping(
            result.config, result.inputs, result.weights, "pytorch", order=order
        )
    except LayoutError:
        return build_weight_mapping(result.config, result.inputs, result.weights, "keras")


def build_parameter_dict(emitter: Emitter, tied_names: Container[str]) -> SourceExpr:
    """Return an `nn.ParameterDict` expression for the weights that are not in `tied_names`."""
    mapping, layer_values = (
        get_state_dict_mapping(emitter.result),
        vars(emitter.bind_layer(emitter.config)),
    )
    explained = {weight.name: weight for weight in emitter.result.explain_shapes().weights}
    entries = {}
    for name, slot in mapping.arrays.items():
        weight = explained[slot.weights[0]]
        if weight.name not in tied_names:
            named_shape = tuple(
                name_size_by_formula(int(size), get_formula(size), layer_values)
                for size in weight.shape
            )
            entries[name] = _build_initial_value(
                weight.initializer, slot.shape if slot.conversion else named_shape
            )
    return build_call("nn.ParameterDict", entries)


def _build_initial_value(initializer: Any, shape: tuple[Any, ...]) -> SourceExpr:
    """Return an expression for a parameter's initial value."""
    class_name = initializer["class_name"] if isinstance(initializer, dict) else initializer
    config = initializer.get("config") if isinstance(initializer, dict) else None
    value = config.get("value") if isinstance(config, dict) else None
    if isinstance(value, int | float):
        return build_call("torch.full", shape, float(value))
    if class_name.lower() in ("zeros", "ones", "bypart") or not shape:
        return build_call(
            "torch.ones" if class_name.lower() == "ones" else "torch.zeros", *shape or [()]
        )
    return build_call("glorot", *shape)
