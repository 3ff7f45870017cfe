"""Restore the order and form of one layer's weights in a legacy .h5 file.

The file lists trainable weights first, so freezing part of a layer reorders them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from haibal_gui.serialization.arrays.array_file import LazyArray
from haibal_gui.serialization.arrays.keras_conversions import flip_kernel, merge_lora
from haibal_gui.serialization.arrays.keras_outline import KerasLayer

# Every built-in layer creates its variables, and an attention layer its sublayers, in this order.
_VARIABLE_ORDER = (
    *("embeddings", "depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance"),
)
_ATTENTION_SUBLAYERS = ("query", "key", "gate", "value", "attention_output")


def restore_weights(
    layer: KerasLayer, weights: Mapping[str, LazyArray], backend: str
) -> list[LazyArray]:
    """Return `weights`, given by path in file order, in the order of the unfrozen layer."""
    scopes: dict[tuple[str, ...], dict[str, LazyArray]] = defaultdict(dict)
    for path, lazy_array in weights.items():
        *scope, name = path.split("/")
        variables = scopes[tuple(scope)]
        short_name = name.partition(":")[0]
        variables[name if short_name in variables else short_name] = lazy_array
    return [
        lazy_array
        for scope in _sort_scopes(layer, list(scopes))
        for lazy_array in _restore_variables(layer, scopes[scope], backend)
    ]


def _sort_scopes(layer: KerasLayer, scopes: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    sublayer_names = [inner.name for inner in _iter_leaf_layers(layer)]
    for order in (sublayer_names, _ATTENTION_SUBLAYERS):
        if all(scope and scope[-1] in order for scope in scopes):
            scopes = [
                scope for name in dict.fromkeys(order) for scope in scopes if scope[-1] == name
            ]
    # Bidirectional prefixes the name of its forward layer. The sort is stable.
    return sorted(scopes, key=lambda scope: -sum(name.startswith("forward_") for name in scope))


def _iter_leaf_layers(layer: KerasLayer) -> Iterator[KerasLayer]:
    if not layer.layers:
        yield layer
    for inner in layer.layers:
        yield from _iter_leaf_layers(inner)


def _restore_variables(
    layer: KerasLayer, variables: dict[str, LazyArray], backend: str
) -> list[LazyArray]:
    config = next(_iter_leaf_layers(layer)).config
    for name in ("kernel", "embeddings"):
        factor_names = [f"lora_{name}_a", f"lora_{name}_b"]
        if (rank := config.get("lora_rank")) and variables.keys() >= {name, *factor_names}:
            factor_a, factor_b = map(variables.pop, factor_names)
            alpha = config.get("lora_alpha")
            scale = 1.0 if alpha is None else alpha / rank
            variables[name] = merge_lora(variables[name], factor_a, factor_b, scale)
    if backend == "theano" and not layer.class_name.startswith("LocallyConnected"):
        for name in variables.keys() & {"kernel", "recurrent_kernel"}:
            variables[name] = flip_kernel(variables[name])
    if variables.keys() <= set(_VARIABLE_ORDER):
        return [variables[name] for name in _VARIABLE_ORDER if name in variables]
    return list(variables.values())
