"""Inference of the layer parameters that would match the shapes of given arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from haibal_gui.analysis.graph_analysis import NodeResult, ResolvedNode
from haibal_gui.core.diagnostics import SetParams
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.layer.params import BoolParam, SizeParam
from haibal_gui.core.layer.weight_layouts import StaticShape
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.text_format import format_list, to_text

_MAX_CANDIDATE_COUNT = 400
_PACKING_FACTORS = (1, 2, 3, 4)  # The possible numbers of gates or projections on one axis.


def infer_params_from_weights(
    path: NodePath,
    layer: ResolvedNode,
    shapes: Collection[StaticShape],
    is_match: Callable[[ResolvedNode], bool],
) -> tuple[str, list[SetParams]]:
    """Return a hint, and a quick fix for each single parameter change that `is_match` accepts."""
    config, inputs = layer.result.config, layer.result.inputs
    quick_fixes: dict[str, SetParams] = {}
    descriptions = []
    for name, value, params in islice(_iter_param_changes(config, shapes), _MAX_CANDIDATE_COUNT):
        candidate_config = parse_config(
            config.layer_class, {**config.raw_params, **params}, layer.graph_analysis.scope
        )
        if candidate_config.errors or name in quick_fixes:
            continue
        inference = infer_layer_shapes(candidate_config, inputs)
        result = NodeResult(candidate_config, inputs, inference.outputs, inference.weights)
        if (
            inference.weights
            and inference.weights != layer.result.weights
            and is_match(layer._replace(result=result))
        ):
            descriptions.append(f"{name} {to_text(value, nested=True)}")
            label = f"Set {name} to {to_text(value, nested=True)}"
            quick_fixes[name] = SetParams(label, params, path)
    return f"These arrays imply {format_list(descriptions, 'or')}." * bool(descriptions), list(
        quick_fixes.values()
    )


def _iter_param_changes(
    config: LayerConfig, shapes: Collection[StaticShape]
) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Yield candidate changes: the parameter's name, its value, and the raw parameters to set."""
    params, values = config.layer_class.params, config.values
    size_params = [name for name, param in params.items() if isinstance(param, SizeParam)]
    divisors = {1, *(values[name] for name in size_params if type(values[name]) is int)}
    sizes = {size for shape in shapes for size in shape}
    quotients = {
        s // (d * n) for s in sizes for d in divisors for n in _PACKING_FACTORS if s % (d * n) == 0
    }
    for name, param in params.items():
        if isinstance(param, BoolParam) and not param.is_advanced:
            yield name, not values[name], {name: not values[name]}
    # A wrong head size is more common than a wrong head count, so it is tried first.
    for name in sorted(size_params, key=lambda name: "dim" not in name):
        yield from ((name, size, {name: size}) for size in sorted(quotients - {0}))
    if name := config.layer_class.kernel_size_param:
        rank = config.layer_class.rank
        for window in sorted({w for s in shapes if len(s) > rank for w in (s[:rank], s[-rank:])}):
            yield name, list(window), {name: list(window)}
    if isinstance(inner := values.get(config.layer_class.wrapped_param), LayerConfig):
        for name, value, changed in _iter_param_changes(inner, shapes):
            wrapped = {
                "type": inner.layer_class.type_name,
                "params": {**inner.raw_params, **changed},
            }
            yield name, value, {config.layer_class.wrapped_param: wrapped}
